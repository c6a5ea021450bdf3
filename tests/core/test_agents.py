import asyncio
import dataclasses
import sqlite3
from typing import Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import alone, fails, run, says, scripted

import covey
from covey import Group, Limits, Pipeline, RoundRobin, events
from covey.testing import ScriptedModel, call


@covey.tool
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def test_a_tools_schema_comes_from_its_signature_and_it_stays_callable():
    assert add(2) == 3
    assert add.description == "Add two numbers."
    assert add.schema["required"] == ["a"]
    assert add.schema["properties"]["b"] == {"type": "integer", "default": 1}


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        (call("ad", a=1), 'Did you mean "add"?'),
        (call("add"), 'the argument "a" is missing'),
        (call("add", a="one"), 'the argument "a" is wrong'),
        (call("add", a=1, c=2), 'no argument "c"'),
        (type(call("add"))("add", '{"a": '), "not a JSON object"),
        ("", "it is empty"),
    ],
)
def test_a_models_mistake_is_told_and_retried_a_bounded_number_of_times(mistake, told):
    heard = []
    assert (
        run(alone(scripted("a", mistake, "ok", tools=[add], heard=heard)).run("go")).output == "ok"
    )
    assert told in heard[1].messages[-1].text
    result = run(alone(scripted("a", mistake, tools=[add])).run("go"))
    assert (result.error.code, result.usage["a"].requests) == ("BAD_REPLY", 4)


def test_an_empty_tool_list_means_none():
    @covey.agent
    async def a(ctx, message):
        return await ctx.call(add, a=1)

    group = Group("g", Pipeline(["a"]), [a, says("b", tools=[add])])
    assert run(group.run("go")).error.code == "UNKNOWN_TOOL"


def test_tools_see_facts_and_deps():
    @covey.tool
    def whose(ctx: covey.Context) -> str:
        return f"{ctx.facts['account']} {ctx.deps}"

    agent = scripted("a", call("whose"), "ok", tools=[whose])
    result = run(alone(agent).run("go", facts={"account": "007"}, deps="live"))
    assert (result.trace.calls()[0].tool_call.output, whose.schema["properties"]) == (
        "007 live",
        {},
    )


@dataclasses.dataclass
class Plain:
    risk: Literal["low", "high"]


class Checked(pydantic.BaseModel):
    risk: Literal["low", "high"]


@pytest.mark.parametrize("kind", [Plain, Checked])
def test_structured_output_is_typed_also_when_read_back(kind):
    group = alone(scripted("a", {"risk": "none"}, '```json\n{"risk": "low"}\n```', output=kind))
    assert run(group.run("go", run_id="r")).output == kind(risk="low")
    assert run(group.result("r")).output == kind(risk="low")


def test_conversations_never_mix_and_without_one_nothing_is_kept():
    heard = []
    group = alone(scripted("a", "noted", heard=heard))
    for message, conversation in [
        ("x1", "x"),
        ("y1", "y"),
        ("none", None),
        ("x2", "x"),
        ("n2", None),
    ]:
        run(group.run(message, conversation=conversation))
    assert [message.text for message in heard[3].messages] == ["x1", "noted", "x2"]
    assert [message.text for message in heard[4].messages] == ["n2"]


def test_two_messages_in_one_conversation_take_turns():
    heard = []
    group = alone(scripted("a", "noted", heard=heard, delay=5))

    async def both():
        await asyncio.gather(*(group.run(text, conversation="x") for text in ("one", "two")))

    run(both())
    assert [message.text for message in heard[1].messages] == ["one", "noted", "two"]


@settings(max_examples=40)
@given(window=st.integers(1, 12), calls=st.lists(st.integers(0, 3), min_size=1, max_size=6))
def test_history_alternates_and_never_parts_a_call_from_its_result(window, calls):
    requests = []

    def reply(request):
        requests.append(request)
        count = calls[len(requests) % len(calls)]
        wanted = request.messages[-1].role == "user" and count
        return [call("add", a=n) for n in range(count)] if wanted else "done"

    members = [covey.Agent(name, model=ScriptedModel(reply), tools=[add]) for name in "ab"]
    group = Group("g", RoundRobin(3), members, limits=Limits(max_messages=window))
    for number in range(4):
        assert run(group.run(f"message {number}", conversation="x")).status == "completed"
    for request in requests:
        roles, open_calls = [], set()
        for message in request.messages:
            if message.role == "tool":
                open_calls.remove(message.call_id)
            else:
                assert not open_calls
                open_calls = {each.id for each in message.calls}
            if not roles or (roles[-1], message.role) != ("tool", "tool"):
                roles.append(message.role)
        assert not open_calls
        assert all((role == "assistant") == bool(n % 2) for n, role in enumerate(roles))
        assert len(request.messages) <= window + 2 + max(calls) + 2


def test_all_nine_events_are_streamed():
    @covey.agent
    async def thinker(ctx, message):
        ctx.progress("thinking")
        await ctx.sleep(1)
        return "thought"

    members = [
        scripted("a", call("add", a=1), "two it is", tools=[add], delay=1),
        fails("b"),
        thinker,
    ]
    group = Group("g", Pipeline(["a", "b", "thinker"], on_failure="skip"), members)

    async def collect():
        return [event async for event in group.stream("go")]

    seen = run(collect())
    assert {type(event).__name__ for event in seen} == set(events.__all__) - {"GroupEvent"}
    assert (type(seen[0]), seen[-1].result.output) == (events.Started, "thought")
    chunks = [e.text for e in seen if isinstance(e, events.TextChunk) and e.agent == "a"]
    assert chunks == ["two ", "it ", "is", ""]


def test_the_trace_is_causal_and_its_ids_do_not_depend_on_results_or_time():
    def trace(text, delay):
        members = [says("a", text, after=delay), says("b", after=2), says("c")]
        inner = Group("both", Pipeline(["a", "b"], parallel_stages=True), members[:2])
        return run(Group("g", Pipeline(["both", "c"]), [inner, members[2]]).run("go")).trace

    first, second = trace("x", 1), trace("y", 3)
    assert {e.event_id: set(e.depends_on) for e in first.events} == {
        e.event_id: set(e.depends_on) for e in second.events
    }
    results = {e.actor_id: e for e in first.events if e.kind == "agent_result"}
    assert results["a"] not in first.before(results["b"])
    assert all(results[name] in first.before(results["c"]) for name in "ab")


def test_a_newer_store_and_a_strangers_file_are_refused_unchanged(tmp_path):
    path, other = tmp_path / "state.db", tmp_path / "notes.txt"
    run(alone(says("a"), store=path).run("go"))
    db = sqlite3.connect(path)
    db.execute("PRAGMA user_version = 999")
    db.close()
    with pytest.raises(covey.UsageError, match="newer covey"):
        run(alone(says("a"), store=path).run("go"))
    other.write_text("my notes " * 100)
    with pytest.raises(covey.UsageError, match="cannot be opened"):
        run(alone(says("a"), store=other).run("go"))
    assert other.read_text() == "my notes " * 100


@pytest.mark.parametrize("mistake", ["", call("subtract")])
def test_resuming_after_bad_replies_asks_the_model_again(mistake):
    group = alone(scripted("a", *[mistake] * 4, "fine"))
    assert run(group.run("go", run_id="r")).error.code == "BAD_REPLY"
    assert run(group.resume("r")).output == "fine"


def test_a_delegation_is_streamed():
    leader = scripted("lead", call("delegate", task="Add", member="a"), "done")
    group = Group("g", covey.Supervisor("lead"), [leader, says("a", "3")])

    async def collect():
        return [event async for event in group.stream("go") if hasattr(event, "call_id")]

    started, completed = run(collect())
    assert (started.tool, started.arguments["task"], completed.result) == ("delegate", "Add", "3")
    assert started.call_id == completed.call_id


async def async_check(trace):
    return False


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: alone(says("a"), limits={"max_turns": 1}), "covey.Limits"),
        (lambda: alone(says("a"), contract={"required": []}), "covey.Contract"),
        (lambda: alone(says("a"), contract=covey.Contract(checks=[async_check])), "without async"),
        (lambda: covey.Member(says("a"), active="false"), "true or false"),
        (lambda: covey.tool(add.function, side_effecting="no"), "true or false"),
        (lambda: RoundRobin(skip_unavailable="false"), "true or false"),
        (lambda: Pipeline(["a"], max_attempts=5), "only with on_failure"),
        (lambda: Pipeline([{"agent": "a", "max_attempts": 5}]), "only with on_failure"),
        (lambda: Pipeline(5), "must be a list"),
        (lambda: covey.Voting(1, voting_rules=3), "must be a table"),
        (lambda: covey.Dynamic(lambda ctx, message, members: "a"), "async def"),
        (lambda: scripted("a", "hi", instructions=["Be brief."]), "must be text"),
    ],
)
def test_a_value_that_could_not_act_is_refused(make, said):
    with pytest.raises(covey.UsageError, match=said):
        make()
