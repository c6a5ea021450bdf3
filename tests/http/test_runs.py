"""covey's own routes."""

import itertools
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import httpx2
import jsonschema
import pytest
from support import covey_command, covey_in_process, wait_until

TOKEN = "a-token-for-tests-only"


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_run_is_started_and_read_and_a_repeated_request_starts_nothing(server):
    asked = {"run_id": "order/1 ü", "facts": {"account": "a1"}}
    accepted = server.start("hold first", **asked)
    assert (accepted.status_code, accepted.json()["status"]) == (202, "running")
    assert server.start("hold first", **asked).status_code == 202
    assert refusal(server.start("another", **asked)) == (409, "CONFLICT")
    server.release("hold first")
    run = server.http.get(accepted.headers["Location"], params={"wait": "true"}).json()
    assert (run["status"], run["output"]) == ("completed", "done hold first a1")
    assert server.start("hold first", **asked).json() == run
    assert server.noted("hold first") == 1


@pytest.mark.parametrize("run_id", ["order/events", "two\nlines", "100%25"])
def test_a_run_of_any_name_can_be_read(server, run_id):
    saved = json.dumps({"group": "desk", "message": "x", "run_id": run_id}).encode("utf-8-sig")
    place = server.http.post("/runs?wait=true", content=saved).headers["Location"]
    assert server.http.get(place).json()["run_id"] == run_id
    assert "event: complete" in server.http.get(f"{place}/events").text


def test_a_conversation_has_one_name_in_a_header_and_in_a_body(server):
    chat = {"model": "desk", "messages": [{"role": "user", "content": "one"}]}
    server.http.post(
        "/v1/chat/completions", json=chat, headers={"Covey-Conversation": "Zoë".encode()}
    )
    assert server.start("recall", "true", conversation="Zoë").json()["output"] == "one|done one"


def test_the_description_fits_what_is_answered(server):
    described = server.http.get("/openapi.json").json()
    assert {"/runs", "/sources/{source}", "/v1/chat/completions"} < set(described["paths"])
    responses = described["paths"]["/runs"]["post"]["responses"]
    for kind, message in (("2XX", "pay"), ("2XX", "break"), ("default", "")):
        schema = responses[kind]["content"]["application/json"]["schema"]
        jsonschema.validate(server.start(message, wait="true").json(), {**described, **schema})


def test_a_reader_that_leaves_after_every_event_misses_none(server):
    run_id = server.start("Write", group="two/step ü").json()["run_id"]
    pieces, last = [], None
    while taken := list(itertools.islice(server.events(run_id, last), 1)):
        pieces += taken
        last = taken[0][0]
    assert pieces == list(server.events(run_id))
    assert (pieces[0][1]["type"], pieces[-1][1]["result"]["output"]) == ("started", "The answer.")
    chunks = [event["text"] for _, event in pieces if event["type"] == "text_chunk"]
    assert chunks == ["a ", "rough ", "draft", "", "The answer.", ""]
    assert server.http.get(f"/runs/{run_id}/events?after={last}").status_code == 204


@pytest.mark.parametrize(
    ("message", "act", "body", "ends"),
    [
        ("pay", "approve", {}, ("completed", "paid")),
        ("pay", "deny", {"reason": "No."}, ("failed", None)),
        ("ask", "resolve", {"answer": "Zoë"}, ("completed", "hello Zoë")),
        ("wire", "resolve", {"done": True, "result": "sent"}, ("completed", "sent")),
        ("pay", "cancel", {}, ("cancelled", None)),
    ],
)
def test_a_person_answers(server, message, act, body, ends):
    waiting = server.start(message, wait="true").json()
    run_id = waiting["run_id"]
    assert (waiting["status"], len(waiting["pending"])) == ("waiting", 1)
    *_, (last, _) = server.events(run_id)
    run = server.http.post(f"/runs/{run_id}/{act}?wait=true", json=body).json()
    assert (run["status"], run["output"]) == ends
    assert list(server.events(run_id, last))[-1][1]["result"]["error"] == run["error"]
    assert refusal(server.http.post(f"/runs/{run_id}/approve")) == (409, "CONFLICT")


def test_a_conversation_takes_turns_and_a_queued_run_can_be_cancelled(server):
    texts = ["hold talk", "never", "recall"]
    _, dropped, last = (server.start(text, conversation="c1").json() for text in texts)
    assert dropped["status"] == last["status"] == "queued"
    assert refusal(server.start("other", run_id=last["run_id"])) == (409, "CONFLICT")
    cancelled = server.http.post(f"/runs/{dropped['run_id']}/cancel?wait=true")
    assert cancelled.json()["status"] == "cancelled"
    server.release("hold talk")
    assert server.ended(last["run_id"])["output"] == "hold talk|done hold talk"
    assert server.start("recall", wait="true").json()["output"] == ""
    assert server.noted("never") == 0


def test_a_webhook_runs_each_item_once_and_says_when_it_is_full(server):
    def post(text, identity):
        return server.http.post(
            "/sources/desk.hook", content=text, headers={"X-Delivery": identity}
        )

    first = post("hold hook", "1").json()
    wait_until(lambda: server.noted("hold hook"))
    assert post("hold hook", "1").json() == {**first, "status": "duplicate"}
    second = post('{"any": "body"}', "2").json()["run_id"]
    assert server.http.get(f"/runs/{second}").json()["status"] == "queued"
    assert refusal(post("third", "3")) == (429, "QUEUE_FULL")
    server.release("hold hook")
    assert server.ended(second)["output"] == 'done {"any": "body"} desk.hook'
    assert refusal(post(b"\xff", "4")) == (400, "BAD_REQUEST")


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        ("/runs", b'{"group": "dsek", "message": "x"}', 404, 'Did you mean "desk"?'),
        ("/runs", b'{"group": "clerk", "message": "x"}', 404, "No group"),
        ("/runs", b'{"group": "desk", "mesage": "x"}', 400, "mesage"),
        ("/runs", b'{"group": "desk", "message": "x", "run_id": " "}', 400, "run_id is empty"),
        ("/runs", b'{"group": "desk", "message": "\\ud800"}', 400, "does not fit"),
        ("/runs", b'{"facts": {"a": ' + b"[" * 100_000, 400, "does not fit"),
        ("/runs", b"\xff", 400, "does not fit"),
        ("/runs?wait=yes", b"{}", 400, "wait cannot be"),
        ("/runs", b" " * 1_000_001, 413, "--max-body"),
        ("/runs/none/approve", b"", 404, 'No run "none"'),
        ("/sources/hook", b"x", 404, "desk.hook"),
        ("/nowhere", b"", 404, "/openapi.json"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(server, path, body, status, says):
    response = server.http.post(path, content=iter([body]))
    assert response.status_code == status
    assert says in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://page.example"}, "FROM_A_PAGE"),
        ({"Origin": "null"}, "FROM_A_PAGE"),
        ({"Origin": "http://localhost:3000"}, "FROM_A_PAGE"),
        ({"Sec-Fetch-Site": "cross-site"}, "FROM_A_PAGE"),
        ({"Host": "page.example:8350"}, "BAD_HOST"),
        ({"Host": "127.0.0.1.page.example"}, "BAD_HOST"),
    ],
)
def test_a_web_page_cannot_drive_it(server, headers, code):
    for path in ("/runs", "/sources/desk.hook", "/v1/chat/completions", "/a2a/desk"):
        response = server.http.post(path, json={"group": "desk", "message": "x"}, headers=headers)
        assert refusal(response) == (403, code)
    for host in ("localhost:1", "[::1]:1"):
        assert server.http.get("/groups", headers={"Host": host}).status_code == 200


def test_another_address_needs_a_token_and_a_port_must_be_free(server):
    for options, says in (
        (["--host", "0.0.0.0"], "needs a token"),
        (["--port", server.port], "Change --host or --port"),
    ):
        ran = covey_command("serve", *options, cwd=server.folder, env={"COVEY_TOKEN": ""})
        assert ran.returncode == 2 and says in ran.stderr


def test_a_token_the_limit_on_runs_a_kill_and_a_clean_stop(serve):
    server = serve("--max-runs", "2", token=TOKEN).ready()
    for wrong in ("", "Bearer wrong", TOKEN, "Bearer é".encode()):
        response = server.http.get("/groups", headers={"Authorization": wrong})
        assert refusal(response) == (401, "BAD_TOKEN")
    assert server.http.get("/groups", headers={"Host": "proxy.example"}).status_code == 200
    held, queued = (
        server.start(m, conversation="c").json()["run_id"] for m in ("hold a", "recall")
    )
    assert refusal(server.start("one more")) == (429, "TOO_MANY_RUNS")
    before = list(itertools.islice(server.events(held), 4))
    assert before[-1][1]["type"] == "tool_call_completed"
    server.kill()

    server.release("hold a")
    server.spawn().ready()
    after = list(server.events(held, before[-1][0]))
    assert after[0][1]["resumed"] and after[-1][1]["result"]["output"] == "done hold a"
    assert before + after == list(server.events(held))
    assert server.ended(queued)["output"] == "hold a|done hold a"
    assert (server.noted("hold a"), server.noted("one more")) == (1, 0)

    with ThreadPoolExecutor() as threads:
        endless = threads.submit(server.start, "hold b", "true")
        wait_until(lambda: server.noted("hold b"))
        server.process.terminate()
        assert refusal(endless.result()) == (503, "INTERRUPTED")
    assert server.process.wait() == 0
    assert TOKEN not in server.printed and "Traceback" not in server.printed

    assert covey_in_process("runs", "delete", held, cwd=server.folder).returncode == 0
    store = sqlite3.connect(server.folder / ".covey" / "state.db")
    assert not store.execute("SELECT * FROM events WHERE run = ?", [held]).fetchall()
    assert not store.execute("SELECT * FROM inbox").fetchall()
    store.close()


def test_a_run_that_ends_within_the_grace_is_answered(serve):
    server = serve("--grace", "600").ready()

    def is_stopping():
        try:
            return server.start("late").status_code == 503
        except httpx2.TransportError:
            return True

    with ThreadPoolExecutor() as threads:
        held = threads.submit(server.start, "hold it", "true")
        wait_until(lambda: server.noted("hold it"))
        server.process.terminate()
        wait_until(is_stopping)
        server.release("hold it")
        assert held.result().json()["output"] == "done hold it"
    assert server.process.wait() == 0
