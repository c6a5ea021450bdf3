"""`covey.serve.app` inside FastAPI, under uvicorn: callers, operators, and what on-call sees."""

import asyncio
import base64
import contextlib
import contextvars
import json
import logging
import socket
import threading
import tracemalloc
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import openai
import pytest
import uvicorn
from fastapi import FastAPI, HTTPException
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient
from support import covey_in_process, scripted, wait_until

import covey
from covey._runtime import RunRequest
from covey._serve.served import Served
from covey._serve.server import Server
from covey.serve import Caller, app
from covey.testing import VirtualClock, call

PREFIX = "/api/é agents"
released = set()
login = contextvars.ContextVar("login", default="nobody's")


@covey.tool(side_effecting=True, approval=True)
async def pay() -> str:
    return "paid"


@covey.tool(side_effecting=True)
async def wire() -> str:
    raise ConnectionError("reset")


@covey.agent(tools=[pay, wire])
async def clerk(ctx, message):
    while message.startswith("hold") and message not in released:
        await asyncio.sleep(0.01)
    if message == "ask":
        return "hello " + await ctx.ask_person("Who is it?")
    if message in ("pay", "wire"):
        return await ctx.call(message)
    if message == "recall":
        return "|".join(each.text for each in ctx.history)
    if message in ("look", ""):
        return " ".join(f"{file.name}:{len(file.data)}" for file in ctx.files)
    if message == "spend":
        return await ctx.ask("writer", "Write") and await ctx.call("pay")
    if message == "flood":
        for _ in range(400):
            ctx.progress("x" * 100_000)
            await asyncio.sleep(0.001)
    return f"{message} for {ctx.facts.get('customer')}, {login.get()}"


def desk(store=None):
    members = [clerk, scripted("writer", "Some words.")]
    return covey.Group("desk", covey.Pipeline(["clerk"]), members, store=store)


async def auth(request):
    name = request.headers.get("authorization", "").removeprefix("Bearer ")
    login.set(name)
    if name == "banned":
        raise HTTPException(403, "Banned.")
    if name in ("broken", "sloppy"):
        return {"sloppy": True}[name]
    facts = {"customer": name, "request": uuid.uuid4().hex}
    return Caller(name, facts, operator=name == "dana") if name else None


@contextlib.contextmanager
def mounted(group, **options):
    """Gives a function that makes a client for a caller. The app gets no lifespan events."""
    site = FastAPI()
    site.mount(PREFIX, app([group], auth=auth, **options))
    server = uvicorn.Server(uvicorn.Config(site, log_level="error", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as clients:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{PREFIX}"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()

        def as_caller(name):
            headers = {"A2A-Version": "1.0"} | ({"Authorization": f"Bearer {name}"} if name else {})
            return clients.enter_context(httpx2.Client(base_url=url, headers=headers, timeout=60))

        try:
            yield as_caller
        finally:
            clients.close()
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with mounted(desk(tmp_path_factory.mktemp("site") / "state.db"), max_runs=20) as as_caller:
        yield as_caller


def start(client, message, wait="true", **more):
    return client.post(f"/runs?wait={wait}", json={"group": "desk", "message": message, **more})


def rpc(client, method, **params):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return client.post("/a2a/desk", json=body)


def a2a_message(text, message_id, **more):
    return {"messageId": message_id, "role": "ROLE_USER", "parts": [{"text": text}], **more}


PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
UPLOAD, SHA256 = {"data": base64.b64encode(PNG).decode(), "name": "a.png"}, covey.File(PNG).sha256
CHAT = {"model": "desk", "messages": [{"role": "user", "content": "hi"}]}
# For each route: what the owner's run is asked, the body, and the status for its owner, a stranger,
# an operator and nobody. A 2 stands for any success.
EVERYONE, OWNER, OPERATOR = (2, 2, 2, 401), (2, 404, 2, 401), (403, 403, 2, 401)
ROUTES = {
    "get /health": (None, None, (2, 2, 2, 2)),
    "get /metrics": (None, None, OPERATOR),
    "get /openapi.json": (None, None, EVERYONE),
    "get /groups": (None, None, EVERYONE),
    "post /runs": (None, {"group": "desk", "message": "hi"}, EVERYONE),
    "get /runs": (None, None, EVERYONE),
    "get /runs/{run_id}": ("hi", None, OWNER),
    "get /runs/{run_id}/model_calls": ("hi", None, (403, 404, 2, 401)),
    "post /runs/{run_id}/fork": ("hi", {}, (403, 404, 2, 401)),
    "get /console": (None, None, OPERATOR),
    "get /console/inbox": (None, None, OPERATOR),
    "get /console/runs/{run_id}": ("hi", None, OPERATOR),
    "get /groups/{group}/history/{conversation}": (None, None, EVERYONE),
    "get /runs/{run_id}/files/{sha256}": ("hi", None, OWNER),
    "get /runs/{run_id}/events": ("hi", None, OWNER),
    "post /runs/{run_id}/approve": ("pay", {}, (403, 404, 2, 401)),
    "post /runs/{run_id}/deny": ("pay", {}, (403, 404, 2, 401)),
    "post /runs/{run_id}/resolve": ("wire", {"done": True}, (403, 404, 2, 401)),
    "post /runs/{run_id}/resume": ("ask", {}, OWNER),
    "post /runs/{run_id}/cancel": ("ask", None, OWNER),
    "post /sources/{source}": (None, None, (403, 403, 404, 401)),
    "get /v1/models": (None, None, EVERYONE),
    "get /v1/models/{group}": (None, None, EVERYONE),
    "post /v1/chat/completions": (None, CHAT, EVERYONE),
    "get /a2a/{group}/.well-known/agent-card.json": (None, None, EVERYONE),
    "post /a2a/{group}": (None, {}, EVERYONE),
}


def test_every_route_as_owner_stranger_operator_and_nobody(site):
    owner = site("ann")
    described = owner.get("/openapi.json").json()["paths"]
    assert {f"{verb} {path}" for path in described for verb in described[path]} == set(ROUTES)
    for route, (message, body, wanted) in ROUTES.items():
        verb, path = route.split()
        for name, status in zip(("ann", "bob", "dana", None), wanted, strict=True):
            run_id = message and start(owner, message, files=[UPLOAD]).json()["run_id"]
            names = {"group": "desk", "source": "hook", "conversation": "none", "sha256": SHA256}
            filled = path.format(run_id=run_id, **names)
            reply = site(name).request(verb, filled, json=body)
            assert (2 if reply.is_success else reply.status_code) == status, (route, name)
            if message and not reply.is_success:
                untouched = "completed" if message == "hi" else "waiting"
                assert owner.get(f"/runs/{run_id}").json()["status"] == untouched


@pytest.mark.parametrize("names", [("ann", "bob"), ("a", "a:b"), ("a:", "a~-"), ("x/y", "x")])
def test_two_callers_can_use_the_same_names(site, names):
    same = {"run_id": "b:1", "conversation": "c"}
    runs = [start(site(name), f"I am {name}", **same).json() for name in names]
    for name, own, other in zip(names, runs, reversed(runs), strict=True):
        client = site(name)
        assert own["output"] == f"I am {name} for {name}, nobody's"
        assert client.get("/runs/b:1").json() == own == start(client, f"I am {name}", **same).json()
        assert site("dana").get(f"/runs/{own['run_id']}").json()["output"] == own["output"]
        assert client.get(f"/runs/{other['run_id']}").status_code == 404
        assert start(client, "hi", run_id=other["run_id"]).json()["output"].startswith("hi for")
        recalled = start(client, "recall", conversation="c").json()
        assert (recalled["output"], recalled["conversation"]) == (
            f"I am {name}|{own['output']}",
            "c",
        )


def test_openai_and_a2a_keep_callers_apart_too(site):
    tasks = {}
    for name in ("cy", "di"):
        headers = {"Idempotency-Key": "k", "Covey-Conversation": "c"}
        with openai.OpenAI(base_url=f"{site(name).base_url}v1", api_key=name) as client:
            answer = client.chat.completions.create(**CHAT, extra_headers=headers)
        assert answer.choices[0].message.content == f"hi for {name}, nobody's"
        sent = rpc(site(name), "SendMessage", message=a2a_message("recall", "m", contextId="c"))
        task = sent.json()["result"]["task"]
        assert task["artifacts"][0]["parts"][0]["text"] == f"hi|hi for {name}, nobody's"
        assert task["contextId"] == "c"
        asked = rpc(site(name), "SendMessage", message=a2a_message("ask", "m2"))
        tasks[name] = asked.json()["result"]["task"]["id"]
    answer = {"message": a2a_message("Cy", "m3", taskId=tasks["cy"])}
    for method in ("GetTask", "CancelTask", "SubscribeToTask", "SendMessage"):
        params = answer if method == "SendMessage" else {"id": tasks["cy"]}
        assert "No run" in rpc(site("di"), method, **params).text
    assert "hello Cy" in rpc(site("cy"), "SendMessage", **answer).text


def test_a_refused_repeat_does_not_name_another_callers_run():
    once = covey.Contract(at_most_once={"wire": {"arguments": [], "scope": "store"}}, enforce=True)
    with mounted(covey.Group("desk", covey.RoundRobin(), [clerk], contract=once)) as site:
        start(site("ann"), "wire", run_id="private")
        refused = start(site("bob"), "wire")
        said = refused.text + site("bob").get(f"/runs/{refused.json()['run_id']}/events").text
    assert "more than once" in said and "private" not in said and "@ann" not in said


def test_facts_come_from_the_login_alone(site):
    for name, facts in (("ann", {"customer": "bob"}), ("ann", {"x": 1}), ("dana", {"customer": 1})):
        assert start(site(name), "hi", facts=facts).status_code == 403
    for _ in range(2):
        assert start(site("dana"), "hi", run_id="own", facts={"ticket": 1}).status_code == 200


def test_a_caller_answers_their_own_questions(site):
    ann = site("ann")
    for how, body, status in (("resolve", {"answer": "Ann"}, "completed"), ("deny", {}, "failed")):
        path = f"/runs/{start(ann, 'ask').json()['run_id']}/{how}?wait=true"
        assert ann.post(path, json={**body, "allow_changed": True}).status_code == 403
        assert ann.post(path, json=body).json()["status"] == status
    waiting = start(ann, "pay").json()
    body = {"request": waiting["pending"][0]["id"], "answer": "yes"}
    assert ann.post(f"/runs/{waiting['run_id']}/resolve", json=body).status_code == 403


def test_one_caller_cannot_take_every_place(site):
    statuses = [start(site("eve"), "hold eve", "false").status_code for _ in range(3)]
    assert (statuses, start(site("bob"), "hi").status_code) == ([202, 202, 429], 200)
    released.add("hold eve")
    wait_until(lambda: start(site("eve"), "hi").status_code == 200)


def test_a_caller_who_has_taken_their_places_cannot_keep_an_operator_out(site):
    run_id = start(site("fay"), "pay").json()["run_id"]
    assert [start(site("fay"), "hold fay", "false").status_code for _ in range(3)][-1] == 429
    answered = site("dana").post(f"/runs/{run_id}/approve?wait=true")
    released.add("hold fay")
    assert answered.json()["output"] == "paid"


def test_a_forks_record_names_the_operator_who_made_it(tmp_path):
    with mounted(desk(store := tmp_path / "state.db")) as site:
        start(site("ann"), "hi", run_id="r")
        assert site("dana").post("/runs/@ann:r/fork?wait=true", json={"run_id": "f"}).is_success
    shown = covey_in_process("runs", "show", "f", "--store", str(store)).stdout
    assert "A fork of @ann:r, made by dana." in shown


def test_an_auth_function_that_fails_lets_nobody_in(site):
    statuses = [site(name).get("/groups").status_code for name in ("banned", "broken", "sloppy")]
    assert statuses == [403, 500, 500]


def test_links_have_the_prefix(site):
    ann = site("ann")
    made = start(ann, "hi", run_id="a/b")
    assert ann.get(ann.base_url.join(made.headers["location"])).json() == made.json()
    card = ann.get("/a2a/desk/.well-known/agent-card.json").json()
    assert card["supportedInterfaces"][0]["url"] == f"{ann.base_url}a2a/desk"
    assert ann.get("/openapi.json").json()["servers"] == [{"url": "/api/%C3%A9%20agents"}]


def test_only_pages_of_its_own_origin_and_of_listed_ones_get_in():
    with mounted(desk(), origins=["https://shop.example"]) as site:
        ann = site("ann")
        own = f"http://{ann.base_url.netloc.decode()}"
        for origin, fetch_site, status in (
            (own, "same-origin", 200),
            ("https://shop.example", "cross-site", 200),
            ("https://blog.shop.example", "same-site", 403),
        ):
            for headers in ({"Origin": origin}, {"Origin": origin, "Sec-Fetch-Site": fetch_site}):
                assert ann.get("/groups", headers=headers).status_code == status
        asking = {"Origin": "https://shop.example", "Access-Control-Request-Method": "POST"}
        allowed = site(None).options("/runs", headers=asking).headers
        assert allowed["access-control-allow-origin"] == "https://shop.example"


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ([desk()], {}, "Give auth"),
        (desk(), {"auth": auth}, "a list of covey.Group"),
        ([desk(), desk()], {"auth": auth}, "Two groups"),
        (
            [desk("a.db"), covey.Group("b", covey.RoundRobin(), [clerk])],
            {"auth": auth},
            "same store",
        ),
        ([desk()], {"auth": "me"}, "a function"),
        ([desk()], {"auth": auth, "origins": ["*"]}, "wildcard"),
        ([desk()], {"auth": auth, "on_wait": "hooks.example"}, "a URL"),
        ([desk()], {"auth": auth, "max_runs_per_caller": 0}, "1 or more"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(groups, options, message):
    with pytest.raises(covey.UsageError, match=message):
        app(groups, **options)


def test_it_works_with_lifespan_events_and_with_a_new_loop_for_each_request(tmp_path):
    made = app([desk(tmp_path / "state.db")], auth=lambda _: Caller("ann"), grace=30)
    assert start(TestClient(made), "ask", run_id="r").json()["status"] == "waiting"
    answered = TestClient(made).post("/runs/r/resolve?wait=true", json={"answer": "Ann"})
    assert answered.json()["output"] == "hello Ann"
    with TestClient(made) as client:
        start(client, "hold on", "false", run_id="late")
        threading.Timer(0.2, released.add, ["hold on"]).start()
    assert asyncio.run(desk(tmp_path / "state.db").result("@ann:late")).status == "completed"


def test_the_time_for_last_replies_is_part_of_the_grace():
    async def stuck():  # as a client that never finishes its request
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(100)
        await asyncio.sleep(100)

    @covey.tool(side_effecting=True)
    async def slow() -> str:
        await asyncio.sleep(100)

    @covey.agent(tools=[slow])
    async def payer(ctx, message):
        return await ctx.call(slow)

    async def seconds_to_stop():
        group = covey.Group("desk", covey.Pipeline(["payer"]), [payer])
        server = Server(Served.of_groups([group]), grace=2, max_runs=1)
        serving = asyncio.create_task(server.serve(stuck, on_ready=lambda: None))
        server.drives.launch("desk", RunRequest(message="pay", run_id="r"), accepted=True)
        await asyncio.sleep(1)
        serving.cancel()
        clock = asyncio.get_running_loop().time
        began = clock()
        await asyncio.wait([serving])
        return clock() - began

    assert VirtualClock().run(seconds_to_stop()) == pytest.approx(2)


def test_metrics_and_the_log_count_each_token_once_and_hold_no_text(store, caplog):
    def metrics():
        families = text_string_to_metric_families(site("dana").get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([s.name, *s.labels.values()]): s.value for s in samples}

    with caplog.at_level(logging.INFO, "covey.runs"), mounted(desk(store)) as site:
        run_id = start(site("ann"), "spend").json()["run_id"]
        waiting = metrics()
        used = site("dana").post(f"/runs/{run_id}/approve?wait=true").json()["usage"]["writer"]
        done = metrics()
    assert (waiting["covey_runs desk waiting"], done["covey_runs desk waiting"]) == (1, 0)
    assert waiting["covey_oldest_wait_seconds desk"] > done["covey_oldest_wait_seconds desk"] == 0
    assert done["covey_tokens_total output desk"] == used["output_tokens"] > 0
    assert done["covey_runs_stopped_total desk completed"] == 1
    assert (done["covey_run_seconds_count desk"], done["covey_store_errors_total"]) == (2, 0)
    lines = [json.loads(each.message) for each in caplog.records if each.name == "covey.runs"]
    said = [(line["caller"], line["status"], line["output_tokens"]) for line in lines]
    assert said == [("ann", "waiting", used["output_tokens"]), ("ann", "completed", 0)]
    assert "spend" not in caplog.text and "paid" not in caplog.text


def test_a_cancelled_run_is_logged_and_counted_once_whatever_it_was_doing(tmp_path, caplog):
    def cancelled():
        lines = [json.loads(each.message) for each in caplog.records if each.name == "covey.runs"]
        return sorted(line["run_id"] for line in lines if line["status"] == "cancelled")

    with caplog.at_level(logging.INFO, "covey.runs"), mounted(desk(tmp_path / "s.db")) as site:
        ann = site("ann")
        start(ann, "ask", run_id="waiting")
        for status in ("running", "queued"):
            begun = start(ann, "hold for good", "false", run_id=status, conversation="c")
            assert begun.json()["status"] == status
        for run_id in ("waiting", "queued", "running") * 2:
            assert ann.post(f"/runs/{run_id}/cancel?wait=true").json()["status"] == "cancelled"
        assert 'group="desk",status="cancelled"} 3.0' in site("dana").get("/metrics").text
    assert cancelled() == ["@ann:queued", "@ann:running", "@ann:waiting"]


def test_without_its_database_it_says_so_and_tells_customers_no_address(own_postgres):
    with mounted(desk(own_postgres.url())) as site:
        assert site(None).get("/health").status_code == 200
        own_postgres.crash()
        assert site(None).get("/health").status_code == 503
        refused = start(site("ann"), "hi")
        assert refused.status_code == 503 and "127.0.0.1" not in refused.text
        scraped = site("dana").get("/metrics").text
        assert "covey_store_up 0.0" in scraped and "covey_store_errors_total 0.0" not in scraped
        own_postgres.start()
        wait_until(lambda: start(site("ann"), "hi").status_code == 200)


def test_a_wait_is_announced_until_the_webhook_takes_it_even_after_a_restart(store, caplog):
    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            got.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204 if is_up else 500)
            self.end_headers()

    got, is_up, heard = [], False, []
    with HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{hook.server_port}/a-secret"
        with mounted(desk(store), on_wait=url) as site:
            run = start(site("ann"), "pay").json()
            wait_until(lambda: len(got) >= 2)
        is_up, failed = True, len(got)
        with mounted(desk(store), on_wait=url) as site:
            start(site("ann"), "ask")
            wait_until(lambda: len({each["id"] for each in got[failed:]}) == 2)
            start(site("ann"), "wire")  # by the time that this is announced, the others are marked
            wait_until(lambda: len({each["id"] for each in got[failed:]}) == 3)
        hook.shutdown()
    assert got[0] in got[failed:] and (got[0]["caller"], got[0]["pending"]) == (
        "ann",
        run["pending"],
    )
    assert "answered 500" in caplog.text
    assert not any("a-secret" in each.message for each in caplog.records if each.name == "covey")
    with mounted(desk(store), on_wait=heard.append) as site:
        last = start(site("bob"), "pay").json()["run_id"]
        wait_until(lambda: last in [wait.run_id for wait in heard])
    assert run["run_id"] not in [wait.run_id for wait in heard]


def test_a_client_that_stops_reading_holds_little_memory(site):
    ann = site("ann")
    path = f"/runs/{start(ann, 'flood').json()['run_id']}/events"
    tracemalloc.start()
    try:
        with site("ann").stream("GET", path) as stalled:
            next(pieces := stalled.iter_bytes())
            with ann.stream("GET", path) as reader:  # by its end, the other has had its chance
                size = sum(map(len, reader.iter_bytes()))
            peak = tracemalloc.get_traced_memory()[1]
            pieces.close()
    finally:
        tracemalloc.stop()
    assert size > 40_000_000 > 8 * peak


def test_files_come_by_every_protocol_and_each_caller_gets_only_their_own(site):
    eve, seen = site("eve"), f"a.png:{len(PNG)}"
    start(eve, "hold files", wait="false", conversation="f")
    queued = start(eve, "look", wait="false", conversation="f", files=[UPLOAD]).json()
    assert queued["status"] == "queued"
    released.add("hold files")
    assert eve.get(f"/runs/{queued['run_id']}?wait=true").json()["output"] == seen

    got = eve.get(f"/runs/{queued['run_id']}/files/{SHA256}")
    assert (got.content, got.headers["content-type"]) == (PNG, "image/png")
    own_run = start(site("fay"), "hi").json()["run_id"]
    assert site("fay").get(f"/runs/{own_run}/files/{SHA256}").status_code == 404
    history = eve.get("/groups/desk/history/f?latest=2").json()
    assert [(each["text"], len(each["files"])) for each in history] == [("look", 1), (seen, 0)]
    assert site("dana").get("/groups/desk/history/@eve:f?latest=2").json() == history
    for name in ("f", "@eve:f"):
        assert site("fay").get(f"/groups/desk/history/{name}").json() == []

    url = f"data:image/png;base64,{UPLOAD['data']}"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "file", "file": {"file_data": url, "filename": "a.png"}},
    ]
    with openai.OpenAI(base_url=f"{eve.base_url}v1", api_key="eve") as client:
        messages = [{"role": "user", "content": parts}]
        answer = client.chat.completions.create(model="desk", messages=messages)
    assert answer.choices[0].message.content == f":{len(PNG)} {seen}"
    parts = [{"text": "look"}, {"raw": UPLOAD["data"], "filename": "a.png"}]
    sent = rpc(eve, "SendMessage", message=a2a_message("", "with a file", parts=parts)).json()
    assert sent["result"]["task"]["artifacts"][0]["parts"][0]["text"] == seen
    assert start(eve, "look", files=[{"data": "AAAA"}]).status_code == 400


def guarded_desk(store, **limits):
    @covey.tool(side_effecting=True, approval=True)
    async def refund(amount: int, note: str) -> int:
        return amount

    asks = ["SECRET", call("refund", amount=80, note="SECRET")]
    clerk = scripted("clerk", asks, "SECRET draft", tools=[refund])
    options = {"limits": covey.Limits(**limits), "store": store}
    checks = [lambda ctx, text: "Checked."]
    return covey.Group("desk", covey.RoundRobin(), [clerk], output_guardrails=checks, **options)


def test_an_operator_edits_a_call_and_its_customer_sees_no_unchecked_text(tmp_path):
    group = guarded_desk(tmp_path / "s.db")
    with mounted(group) as site:
        ann, dana = site("ann"), site("dana")
        waiting = start(ann, "hi", conversation="c")
        path = f"/runs/{waiting.json()['run_id']}"
        assert dana.get(path).json()["pending"][0]["arguments"]["note"] == "SECRET"
        assert dana.post(f"{path}/approve", json={"arguments": {"amount": "x"}}).status_code == 400
        edit = {"arguments": {"amount": 50}, "by": "someone else"}
        assert dana.post(f"{path}/approve?wait=true", json=edit).json()["output"] == "Checked."
        replies = [
            waiting,
            *(ann.get(each) for each in (path, f"{path}/events", "/groups/desk/history/c")),
            ann.post("/v1/chat/completions", json={**CHAT, "stream": True}),
            rpc(ann, "SendStreamingMessage", message=a2a_message("hi", "m")),
        ]
    assert all(each.is_success and each.text and "SECRET" not in each.text for each in replies)
    [made] = asyncio.run(group.result(waiting.json()["run_id"])).trace.calls("refund")
    assert (made.tool_call.output, made.detail("by")) == (50, "dana")


def test_the_server_carries_on_a_run_whose_approval_expires(store):
    with mounted(guarded_desk(store, approval_timeout=0.5)) as site:
        path = f"/runs/{start(site('ann'), 'hi').json()['run_id']}"
        ann = site("ann")
        wait_until(lambda: ann.get(path).json()["output"] == "Checked.")
        assert site("dana").post(f"{path}/approve").status_code == 409
