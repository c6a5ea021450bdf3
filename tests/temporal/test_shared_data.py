"""Each call of `on.run` has a new worker, so whatever lasts between two is Temporal's."""

import asyncio
import dataclasses

import pytest
from backends import OnTemporal
from support import says, scripted

import covey
from covey import Contract, Pipeline, events
from covey.testing import ModelError, call

ALONE = Pipeline(["a"], on_failure="retry")


@pytest.fixture
def on(temporal_address):
    return OnTemporal(temporal_address)


def payments(**options):
    paid = []

    @covey.tool(side_effecting=True, **options)
    async def pay(ctx: covey.Context, charge: str) -> str:
        paid.append((ctx.run_id, ctx.facts.get("account")))
        return "paid"

    return pay, paid


def test_history_lasts_and_messages_take_turns_while_their_workflow_starts_anew(on, monkeypatch):
    monkeypatch.setattr("covey._temporal.shared_state.WRITES_IN_A_HISTORY", 3)
    heard = []
    group = on.group(ALONE, [scripted("a", "noted", heard=heard, delay=0.2)])

    async def talk():
        await asyncio.gather(*(group.run(text, conversation="x") for text in ("one", "two")))
        await group.run("elsewhere", conversation="y")

    on.run(group, talk())
    on.run(group, group.run("three", conversation="x"))
    assert sorted(m.text for m in heard[-1].messages) == ["noted", "noted", "one", "three", "two"]
    assert sorted(len(request.messages) for request in heard) == [1, 1, 3, 5]


def test_memory_and_pauses_last(on):
    @covey.agent
    async def a(ctx, message):
        await ctx.gather(*(ctx.memory.update("notes", lambda old: old + "x") for _ in range(3)))

    group = on.group(covey.Dynamic(), [a, says("b")], memory=[covey.Memory("notes")])

    async def twice():
        await group.run("@a")
        await asyncio.to_thread(group.pause_member, "b")
        result = await group.run("@all")
        return result, await asyncio.to_thread(lambda: group.memory.read("notes"))

    result, notes = on.run(group, twice())
    assert ([response.agent for response in result.responses], notes.content) == (["a"], "x" * 6)


def test_a_retry_pays_once_and_so_does_another_run(on):
    pay, paid = payments()
    once = Contract(at_most_once={"pay": {"arguments": ["charge"], "scope": "store"}}, enforce=True)
    twins = [call("pay", charge="c1")] * 2
    agent = scripted("a", twins, ModelError(status=400), twins[0], "ok", tools=[pay])
    group = on.group(ALONE, [agent], contract=once)
    for run_id in ("first", "first", "second"):
        assert (
            on.run(group, group.run("go", run_id=run_id, facts={"account": "007"})).output == "ok"
        )
    assert paid == [("first", "007")]


def test_a_waiting_run_outlives_a_change_of_code_and_is_answered_from_elsewhere(on):
    pay, paid = payments(approval=True)

    def desk(instructions):
        agent = scripted(
            "a", call("pay", charge="c1"), "ok", tools=[pay], instructions=instructions
        )
        return on.group(ALONE, [agent])

    old, new = desk("old"), desk("new")
    assert on.run(old, old.run("go", run_id="r")).status == "waiting"
    with pytest.raises(covey.UsageError, match="another definition"):
        on.run(new, old.resume("r"))
    assert on.run(new, new.approve("r", allow_changed=True)).output == "ok"
    assert len(paid) == 1


def test_a_run_is_cancelled_and_a_failed_one_resumed(on):
    moods = [ModelError(status=400), "fine"]
    moody = covey.Agent("a", model=covey.testing.ScriptedModel(lambda request: moods.pop(0)))
    group = on.group(covey.Dynamic(), [moody, says("b", after=1000)])

    async def main():
        assert (await group.run("@a", run_id="failing")).status == "failed"
        assert (await group.resume("failing")).output == "fine"
        async for event in group.stream("@b", run_id="long"):
            if isinstance(event, events.AgentStarted):
                await group.cancel("long")
        return event.result

    assert on.run(group, main()).error.code == "CANCELLED"


@dataclasses.dataclass
class Verdict:
    risk: str


def test_the_stream_has_the_same_events(on):
    pay, _ = payments()
    agent = scripted("a", call("pay", charge="c1"), {"risk": "low"}, tools=[pay], output=Verdict)
    group = on.group(ALONE, [agent])

    async def collect(group):
        return [event async for event in group.stream("go")]

    there, here = (
        on.run(group, collect(group)),
        asyncio.run(collect(covey.Group("g", ALONE, [agent]))),
    )
    assert list(map(type, there)) == list(map(type, here))
    assert there[-2].response.output == there[-1].result.output == Verdict("low")


def test_deps_and_forget_are_refused_on_temporal(on):
    group = on.group(ALONE, [says("a")])
    with pytest.raises(covey.UsageError, match="covey worker --deps"):
        asyncio.run(group.run("go", deps=object()))
    with pytest.raises(covey.UsageError, match="Temporal"):
        group.forget("x")


def test_a_method_of_the_pattern_is_a_tool(on):
    heard = []
    trigger = {"name": "t", "condition": {"type": "pattern_detected", "pattern_name": "all"}}
    pattern = covey.Sleeptime([trigger], patterns={"all": "."}, notify=heard.append)
    assert on.answer(pattern, [says("a", "Awake.")]).status == "completed"
    assert [notice.text for notice in heard] == ["Awake."]


class Mailer:
    def send(self) -> None: ...

    async def run(self, ctx, message):
        await ctx.call(covey.tool(Mailer().send, side_effecting=True))


def test_a_method_of_another_object_is_refused_and_not_in_doubt(on):
    assert "any worker may get a call" in on.answer(Mailer(), [says("a")]).error.message


def test_a_finished_run_is_read_again_and_not_run_again(on):
    group = on.group(ALONE, [says("a")])

    async def in_turn():
        return [await group.run(name, run_id=name) for name in ("one", "two", "one")]

    assert [each.output for each in on.run(group, in_turn())] == ["a(one)", "a(two)", "a(one)"]


def test_runs_that_race_for_one_value_try_again_in_turn(on, monkeypatch):
    from covey._temporal import activities, shared_state

    writes, send = set(), shared_state.send

    def counting(client, task_queue, sent):
        writes.update([sent.id] if sent.kind.endswith("WriteState") else [])
        return send(client, task_queue, sent)

    monkeypatch.setattr(shared_state, "send", counting)
    monkeypatch.setattr(activities, "_WRITE_SECONDS", 3600)  # so no turn is lost to a slow machine

    @covey.agent
    async def a(ctx, message):
        return await ctx.update_state("count", lambda old: old + 1, 0)

    group = on.group(ALONE, [a])

    async def together():
        return await asyncio.gather(*(group.run("go") for _ in range(8)))

    assert sorted(each.output for each in on.run(group, together())) == list(range(1, 9))
    # A second try can lose only to another's first. A round for each winner would be 36.
    assert 8 <= len(writes) <= 15
