"""One suite for every framework, each with its real client against a loopback model."""

import asyncio
import json
import os
import signal
import traceback

import pytest
from adopt.desks import DESKS, RULES, Receipt, alone, clerk, offered, results_in

import covey
from covey._runtime.storage.sqlite.storage import SQLiteStorage

ASK, ANSWER = "Refund ch_1", "The risk is low. Refunded 80"


@pytest.fixture(params=DESKS)
def make(request):
    return DESKS[request.param]


@pytest.fixture
def desk(make, server, bank, tmp_path):
    def desk(options=None, store="runs.db", **settings):
        agent = make(server.url, bank.tools())
        member = covey.adopt(agent, name="desk", side_effecting=["refund"], options=options)
        pattern = covey.Pipeline(["desk"])
        return covey.Group("support", pattern, [member], store=tmp_path / store, **settings)

    return desk


def in_a_fork(work):
    """Its exit code. A new process would take seconds to import the frameworks."""
    if not (child := os.fork()):
        try:
            asyncio.run(work())
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_it_answers_as_it_does_alone_and_is_left_as_it_was(make, server, bank):
    async def both():
        agent = make(server.url, bank.tools())
        member = covey.adopt(agent, name="desk", side_effecting=["refund"])
        result = await covey.Group("support", covey.Pipeline(["desk"]), [member]).run(ASK)
        return result, await alone(agent, ASK)

    result, own = asyncio.run(both())
    assert (result.error, result.text, own) == (None, ANSWER, ANSWER)
    assert bank.lines == ["ch_1 80"] * 2
    half = len(server.requests) // 2
    for adopted, unadopted in zip(server.requests[:half], server.requests[half:], strict=True):
        assert (adopted["tools"], results_in(adopted)) == (
            unadopted["tools"],
            results_in(unadopted),
        )
    assert result.total_usage.requests == half
    assert result.total_usage.tokens > 0 and result.total_usage.cost > 0


def test_its_trace_is_that_of_coveys_own_agent(desk, server, bank):
    *reads, refund = bank.tools()
    tools = [*reads, covey.tool(refund, side_effecting=True)]
    own = covey.Agent("desk", model=covey.Model("openai:gpt-4o", base_url=server.url), tools=tools)

    def shape(group):
        events = asyncio.run(group.run(ASK)).trace.events
        names = {e.event_id: e.tool_call.name if e.tool_call else e.kind for e in events}
        return sorted(
            (names[e.event_id], e.actor_id, e.status, sorted(names[d] for d in e.depends_on))
            for e in events
        )

    assert shape(desk()) == shape(covey.Group("support", covey.Pipeline(["desk"]), [own]))


@pytest.mark.slow
def test_a_kill_before_and_after_every_write(desk, server, bank):
    asyncio.run(desk().run(ASK))
    requests, doubts = len(server.requests), 0

    async def killed(store, place):
        commit, passed = SQLiteStorage.commit, iter(range(1000))

        async def fatal(*arguments, **options):
            if next(passed) == place:
                os.kill(os.getpid(), signal.SIGKILL)
            result = await commit(*arguments, **options)
            if next(passed) == place:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        SQLiteStorage.commit = fatal
        await desk(store=store).run(ASK, run_id="r")

    for place in range(1000):
        bank.ledger.unlink()
        server.requests.clear()
        if (code := in_a_fork(lambda: killed(f"{place}.db", place))) == 0:  # noqa: B023
            break
        assert code == -signal.SIGKILL
        group = desk(store=f"{place}.db")
        recorded = asyncio.run(group.result("r")).total_usage.requests
        server.requests.clear()

        async def resume(group=group):
            result = await group.run(ASK, run_id="r")
            if result.status != "waiting":
                return result, 0
            (doubt,) = result.pending
            assert (doubt.kind, doubt.tool) == ("doubt", "refund")
            done = {"done": True, "result": "Refunded 80"} if bank.lines else {"done": False}
            return await group.resolve("r", doubt.id, **done), 1

        result, asked = asyncio.run(resume())
        doubts += asked
        assert (result.text, bank.lines) == (ANSWER, ["ch_1 80"]), place
        assert len(server.requests) == requests - recorded, place
    assert place >= 2 * (requests + 4) and doubts == 2


def test_an_approval_is_answered_and_edited_from_another_process(desk, server, bank):
    options = {"refund": {"approval": lambda amount: amount > 50}}
    assert in_a_fork(lambda: desk(options).run(ASK, run_id="r")) == 0
    group, asked = desk(options), len(server.requests)
    (request,) = asyncio.run(group.result("r")).pending
    assert (request.arguments, bank.lines) == ({"charge_id": "ch_1", "amount": 80}, [])

    result = asyncio.run(group.approve("r", request.id, arguments={"amount": 50}))
    assert bank.lines == ["ch_1 50"]
    assert "changed its arguments" in result.text and result.text.endswith("Refunded 50")
    assert len(server.requests) == asked + 1


def test_parallel_approvals_wait_together_and_a_denial_reaches_the_model(desk, server, bank):
    async def run():
        group = desk({"look_up": {"approval": True}, "assess": {"approval": True}})
        waiting = await group.run(ASK, run_id="r")
        requests = {request.tool: request.id for request in waiting.pending}
        assert sorted(requests) == ["assess", "look_up"]
        await group.approve("r", requests["look_up"])
        return await group.deny("r", requests["assess"])

    assert "denied" in asyncio.run(run()).text


def test_an_error_in_a_side_effect_is_a_doubt_that_the_framework_cannot_swallow(desk, bank):
    bank.trouble = "raises"
    result = asyncio.run(desk().run(ASK))
    assert [(each.kind, each.tool) for each in result.pending] == [("doubt", "refund")]
    assert bank.lines == ["ch_1 80"]


def test_an_enforced_contract_refuses_a_call(desk, server, bank):
    contract = covey.Contract(order=[("assess", "refund")], enforce=True)
    refund = {"calls": [("refund", {"charge_id": "ch_1"})]}

    def hasty(body):
        if "transfer_to_billing" in offered(body):
            return clerk(body)
        return {"text": results[0]} if (results := results_in(body)) else refund

    server.replies[:] = [hasty]
    assert "break the contract" in asyncio.run(desk(contract=contract).run(ASK)).text
    assert bank.lines == []


def test_a_key_holds_however_the_model_words_the_call(desk, server, bank):
    wordings = [{"charge_id": "ch_1"}, {"charge_id": "ch_1", "amount": "80"}]

    def insistent(body):
        if "transfer_to_billing" in offered(body):
            return clerk(body)
        done = results_in(body)
        return {"calls": [("refund", wordings[len(done)])]} if len(done) < 2 else {"text": done[1]}

    server.replies[:] = [insistent]
    result = asyncio.run(desk({"refund": {"key": ["charge_id", "amount"]}}).run(ASK))
    assert (result.text, bank.lines) == ("Refunded 80", ["ch_1 80"])


def test_bad_arguments_go_back_to_the_model_and_leave_no_doubt(desk, server, bank):
    def clumsy(body):
        if "transfer_to_billing" in offered(body):
            return clerk(body)
        tries = [{"amount": "lots"}, {"charge_id": "ch_1"}]
        done = results_in(body)
        return {"calls": [("refund", tries[len(done)])]} if len(done) < 2 else {"text": done[1]}

    server.replies[:] = [clumsy]
    assert (asyncio.run(desk().run(ASK)).text, bank.lines) == ("Refunded 80", ["ch_1 80"])


@pytest.mark.parametrize(
    ("limits", "reply", "code"),
    [
        ({"max_steps": 2}, clerk, "MAX_STEPS"),
        ({"max_tokens": 1}, clerk, "MAX_TOKENS"),
        ({"turn_timeout": 0.3}, {"text": "I will see", "stall": True}, "TIMEOUT"),
        (
            {"model_timeout": 0.3, "retries": 0},
            {"text": "I will see", "stall": True},
            "MODEL_ERROR",
        ),
        ({}, {"status": 401, "text": "bad key"}, "MODEL_ERROR"),
    ],
)
def test_limits_and_errors_end_it(desk, server, limits, reply, code):
    server.replies[:] = [reply]
    assert asyncio.run(desk(limits=covey.Limits(**limits)).run(ASK)).error.code == code


def test_a_cancelled_run_makes_no_more_calls(desk, server, bank):
    async def run():
        group, loop = desk(), asyncio.get_running_loop()

        def cancelling(body):
            if len(results_in(body)) == 2:
                asyncio.run_coroutine_threadsafe(group.cancel("r"), loop).result()
            return clerk(body)

        server.replies[:] = [cancelling]
        return await group.run(ASK, run_id="r")

    assert (asyncio.run(run()).error.code, bank.lines) == ("CANCELLED", [])


def test_text_is_streamed_and_the_conversation_goes_on(desk, server):
    async def talk():
        group = desk()
        events = [event async for event in group.stream(ASK, conversation="c")]
        server.replies[:] = [{"text": "You are welcome."}]
        await group.run("Thanks", conversation="c")
        return events

    events = asyncio.run(talk())
    chunks = [event.text for event in events if isinstance(event, covey.events.TextChunk)]
    assert len(chunks) > 3 and "".join(chunks) == ANSWER
    started = [event for event in events if isinstance(event, covey.events.ToolCallStarted)]
    assert len(started) == 3
    sent = json.dumps(server.requests[-1])
    assert all(text in sent for text in (RULES, ASK, ANSWER, '"low"', "Thanks"))


def test_roles_alternate_after_another_member_and_after_a_failed_run(make, server, bank):
    @covey.agent
    async def first(ctx, message):
        return "It is a duplicate."

    member = covey.adopt(make(server.url, bank.tools()), name="desk")
    group = covey.Group("g", covey.Pipeline(["first", "desk"]), [first, member])
    server.replies[:] = [{"status": 401}, {"text": "Done"}]

    async def talk():
        return [await group.run(text, conversation="c") for text in (ASK, "Try again")]

    failed, second = asyncio.run(talk())
    assert (failed.status, second.text) == ("failed", "Done")
    body = server.requests[-1]
    (said,) = (each for each in body.get("messages") or body["input"] if each["role"] == "user")
    assert all(text in said["content"] for text in (ASK, "It is a duplicate.", "Try again"))


def test_a_file_reaches_the_model(desk, server):
    server.replies[:] = [{"text": "A receipt."}]
    scan = covey.File(b"\x89PNG\r\n\x1a\n", media_type="image/png")
    assert asyncio.run(desk().run("What is this?", files=[scan])).text == "A receipt."
    assert "data:image/png;base64,iVBORw0KGgo=" in json.dumps(server.requests[0])


def test_a_text_file_from_a_lent_tool_is_bounded_now_and_in_the_history(make, server, bank):
    @covey.tool
    async def log() -> covey.File:
        return covey.File(b"line\n" * 100_000 + b"the end", name="log.txt")

    class Lending:
        async def run(self, ctx, message):
            return await ctx.ask("desk", message, tools=[log])

    server.replies[:] = [{"calls": [("log", {})]}, {"text": "Read"}]
    member = covey.adopt(make(server.url, bank.tools()), name="desk")
    group = covey.Group("g", Lending(), [member], limits=covey.Limits(max_result_tokens=500))

    async def talk():
        return [(await group.run(text, conversation="c")).text for text in "ab"]

    assert asyncio.run(talk()) == ["Read", "Read"]
    for sent in map(json.dumps, server.requests[1:]):
        assert "the end" in sent and len(sent) < 6000


@pytest.mark.parametrize("kind", ["pydantic_ai", "create_agent", "openai_agents"])
def test_a_typed_answer_passes_through_a_resume_and_a_simulation(kind, server, bank):
    agent = DESKS[kind](server.url, bank.tools(), Receipt)
    member = covey.adopt(agent, name="desk", options={"refund": {"approval": True}})
    group = covey.Group("support", covey.Pipeline(["desk"]), [member])

    async def run():
        waiting = await group.run(ASK, run_id="r")
        return await group.approve("r", waiting.pending[0].id)

    assert asyncio.run(run()).output == Receipt(charge_id="ch_1", amount=80)
    assert covey.sim.simulate(group, ASK, seeds=3).passed


def test_any_of_them_can_lead_the_others_in_one_group(make, server, bank):
    names = ["pydantic_ai", "state_graph", "handoff"]

    def lead(body):
        if "delegate" not in offered(body) or "transfer_to_billing" in offered(body):
            return clerk(body)
        if results := results_in(body):
            return {"text": " ".join(results)}
        return {"calls": [("delegate", {"member": name, "task": ASK}) for name in names]}

    server.replies[:] = [lead]
    members = [
        covey.adopt(DESKS[name](server.url, bank.tools()), name=name, side_effecting=["refund"])
        for name in names
    ]
    leader = covey.adopt(make(server.url, bank.tools()[:1]), name="lead")
    result = asyncio.run(covey.Group("all", covey.Supervisor("lead"), [leader, *members]).run(ASK))
    assert (result.error, result.text.count(ANSWER), len(bank.lines)) == (None, 3, 3)
    assert {e.actor_id for e in result.trace.events if e.tool_call} == set(names)


def test_the_simulator_finds_the_doubled_refund_only_without_covey(desk, server, bank, tmp_path):
    group = desk()
    (found,) = covey.sim.simulate(group, ASK, seeds=20, unprotected=True).failures
    assert found.check == "double_effect" and "refund(" in found.message
    assert [fault.name.partition(".")[0] for fault in found.faults] == ["process"]
    found.save(tmp_path / "found.json")
    assert not covey.sim.replay(group, tmp_path / "found.json").passed

    report = covey.sim.simulate(group, ASK, seeds=20)
    assert report.passed, report.failures[0]
    assert report.completed > 5 and not report.unreached_tools
    assert (server.connections, bank.lines) == (0, [])


def test_a_recorded_run_can_be_simulated(desk):
    group = desk()
    asyncio.run(group.run(ASK, run_id="r"))
    report = covey.sim.simulate(group, from_run="r", seeds=5)
    assert report.passed and set(report.stand_ins.values()) == {"recording"}


def test_a_fork_keeps_replies_until_a_setting_changes(desk, server, bank, monkeypatch):
    async def run():
        await desk().run(ASK, run_id="r")
        asked = len(server.requests)
        assert ((await desk().fork("r")).text, len(server.requests)) == (ANSWER, asked)
        monkeypatch.setattr("adopt.desks.SETTINGS", {"temperature": 0.25})
        assert (await desk().fork("r")).text == ANSWER
        assert [body["temperature"] for body in server.requests[asked:]] == [0.25] * asked

    asyncio.run(run())
    assert bank.lines == ["ch_1 80"]
