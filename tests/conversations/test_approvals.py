import asyncio
import json

import pytest
from support import covey_command, run, scripted

import covey
from covey import Contract, Group, Limits, Pipeline
from covey.testing import call


def desk(paid, heard, *replies, key=("charge",), approval=lambda amount: amount > 50):
    @covey.tool(side_effecting=True, key=key, approval=approval)
    async def refund(charge: str, amount: int) -> str:
        paid.append((charge, amount))
        return f"paid {amount}"

    replies = replies or [call("refund", charge="ch_1", amount=80)]
    return scripted("clerk", *replies, "done", tools=[refund], heard=heard)


def last_call(result):
    return [e for e in result.trace.events if e.tool_call or e.detail("refused")][-1]


def test_a_function_chooses_the_calls_that_need_approval_and_an_edit_is_what_runs(on):
    paid, heard = [], []
    small, large = (call("refund", charge=f"ch_{n}", amount=n) for n in (50, 80))
    group = on.group(Pipeline(["clerk"]), [desk(paid, heard, small, large)])

    async def story():
        [request] = (await group.run("go", run_id="r")).pending
        assert (paid, request.arguments["amount"]) == ([("ch_50", 50)], 80)
        for wrong, said in [({"amount": "lots"}, "Expected `int`"), ({"amont": 5}, "Did you")]:
            with pytest.raises(covey.UsageError, match=said):
                await group.approve("r", request.id, arguments=wrong)
        return await group.approve("r", request.id, arguments={"amount": 60}, by="dana")

    event = last_call(on.run(group, story()))
    assert paid == [("ch_50", 50), ("ch_80", 60)]
    assert 'changed its arguments to {"amount":60}' in heard[-1].messages[-1].text
    assert (event.detail("by"), event.detail("asked_with")["amount"]) == ("dana", 80)
    assert event.tool_call.input_parameters["amount"] == 60


def test_an_edit_is_held_to_the_contract():
    def under_100(trace):
        calls = (e.tool_call for e in trace.events if e.tool_call)
        return all(each.input_parameters["amount"] < 100 for each in calls)

    paid, heard, rules = [], [], Contract(checks=[under_100], enforce=True)
    group = Group("g", Pipeline(["clerk"]), [desk(paid, heard)], contract=rules)
    run(group.run("go", run_id="r"))
    result = run(group.approve("r", arguments={"amount": 500}, by="dana"))
    assert (paid, last_call(result).detail("code")) == ([], "CONTRACT")
    assert '{"amount":500}' in heard[-1].messages[-1].text


def test_an_edit_into_an_effect_that_is_done_does_not_repeat_it():
    paid = []
    calls = call("refund", charge="ch_1", amount=5), call("refund", charge="ch_2", amount=80)
    group = Group("g", Pipeline(["clerk"]), [desk(paid, [], *calls)])
    run(group.run("go", run_id="r"))
    assert run(group.approve("r", arguments={"charge": "ch_1"})).output == "done"
    assert paid == [("ch_1", 5)]


@pytest.mark.parametrize("key", [None, ["charge"], ["charge", "amount"]])
def test_another_attempt_finds_the_edited_call_done(key):
    paid, heard, asked = [], [], call("refund", charge="ch_1", amount=80)
    clerk = desk(paid, heard, asked, covey.testing.ModelError(status=400), asked, key=key)
    group = Group("g", Pipeline(["clerk"], on_failure="retry"), [clerk])
    run(group.run("go", run_id="r"))
    assert run(group.approve("r", arguments={"amount": 60})).output == "done"
    assert (paid, '{"amount":60}' in heard[-1].messages[-1].text) == ([("ch_1", 60)], True)


def test_nobody_is_asked_about_a_use_that_another_run_has_made(on):
    paid, once = [], {"refund": {"arguments": ["charge"], "scope": "store"}}
    rules = Contract(at_most_once=once, enforce=True)
    group = on.group(Pipeline(["clerk"]), [desk(paid, [])], contract=rules)

    async def story():
        await group.run("go", run_id="first")
        await group.approve("first")
        return await group.run("go")

    result = on.run(group, story())
    assert (result.status, last_call(result).detail("code")) == ("completed", "CONTRACT")
    assert len(paid) == 1


def test_an_approval_that_is_not_given_in_time_is_denied(on):
    paid, heard, limits = [], [], Limits(approval_timeout=10 * on.second)
    group = on.group(Pipeline(["clerk"]), [desk(paid, heard)], limits=limits)

    async def story():
        await group.run("go", run_id="r")  # On Temporal, it may expire before this returns.
        await asyncio.sleep(11 * on.second)
        with pytest.raises(covey.UsageError, match=r"has expired|is not waiting"):
            await group.approve("r")
        while "temporal" in on.place and (await group.result("r")).status != "completed":
            await asyncio.sleep(0.1)  # its workflow goes on by itself
        return await group.resume("r")

    result = on.run(group, story())
    assert (result.output, paid, last_call(result).detail("expired")) == ("done", [], True)
    assert "nobody approved it in time" in heard[-1].messages[-1].text


def test_resuming_does_not_extend_the_time_to_approve():
    group = Group("g", Pipeline(["clerk"]), [desk([], [])], limits=Limits(approval_timeout=10))

    async def story():
        first = await group.run("go", run_id="r")
        await asyncio.sleep(6)
        return first, await group.resume("r")

    first, second = run(story())
    assert first.pending == second.pending
    assert first.pending[0].expires is not None


def test_a_rule_may_read_the_facts_and_one_that_raises_asks():
    def unless_vip(ctx, charge):
        return not ctx.facts["vip"]

    group = Group("g", Pipeline(["clerk"]), [desk([], [], approval=unless_vip)])
    facts = [{"vip": True}, {"vip": False}, {}]
    ended = [run(group.run("go", facts=each)).status for each in facts]
    assert ended == ["completed", "waiting", "waiting"]
    with pytest.raises(covey.UsageError, match='Did you mean "amount"'):
        desk([], [], approval=lambda amont: True)


def test_a_write_to_memory_can_be_edited():
    agent = scripted("a", call("memory_append", label="notes", text="rude"), "done")
    group = Group("g", Pipeline(["a"]), [agent], memory=[covey.Memory("notes", permission="human")])
    run(group.run("go", run_id="r"))
    run(group.approve("r", arguments={"text": "terse"}, by="dana"))
    assert group.memory.read("notes").content == "terse"


MODULE = """
import covey

@covey.tool(side_effecting=True, approval=lambda amount: amount > 50)
def refund(amount: int) -> int:
    return amount

@covey.agent(tools=[refund])
async def clerk(ctx, message):
    return await ctx.call(refund, amount=80)

group = covey.Group("g", covey.Pipeline(["clerk"]), [clerk], store="s.db")
"""


def test_the_approve_command_edits_arguments_and_records_who_approved(tmp_path):
    (tmp_path / "desk.py").write_text(MODULE)

    def command(*arguments):
        return covey_command(*arguments, "--store", "s.db", cwd=tmp_path)

    assert command("run", "desk:group", "go", "--run-id", "r").returncode == 3
    wrong = command("runs", "approve", "r", "--arguments", '{"amount": "x"}')
    assert (wrong.returncode, "still waits" in wrong.stderr) == (2, True)
    command("runs", "approve", "r", "--arguments", '{"amount": 60}', "--by", "dana")
    shown = command("runs", "show", "r", "--json").stdout
    assert (json.loads(shown)["output"], '"dana"' in shown) == (60, True)
    assert 'edited to {"amount":60} by dana' in command("runs", "show", "r").stdout
