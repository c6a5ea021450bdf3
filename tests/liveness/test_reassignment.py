import asyncio
import contextlib

import pytest
from support import says, scripted

import covey
from covey import ContractNet, Group, RoundRobin, Supervisor, Voting
from covey.testing import ScriptedModel, VirtualClock, call


def timed(pattern, members, message="Refund it", **options):
    clock = VirtualClock()
    return clock.run(Group("g", pattern, members, **options).run(message)), clock.elapsed


def worker(name, *, dies=False, paid=None, late=None):
    @covey.tool(side_effecting=True)
    def pay(part: int) -> None:
        paid.append((name, part))

    async def respond(ctx, message):
        for second in range(20):
            if paid is not None and second in (5, 15):
                try:
                    await ctx.call("pay", part=second)
                except covey.Failure as failure:
                    late.append(failure.code)
            if dies and second == 10:
                with contextlib.suppress(*([asyncio.CancelledError] if late is not None else [])):
                    await asyncio.sleep(1e6)
            ctx.progress()
            await asyncio.sleep(0 if dies and second >= 10 else 1)
        return "yes"

    return covey.agent(respond, name=name, tools=[pay], capabilities=["refunds"])


def test_the_job_is_awarded_again_and_the_old_winner_is_fenced():
    paid, late = [], []
    members = [worker("a", dies=True, paid=paid, late=late), worker("b", paid=paid)]
    result, seconds = timed(ContractNet(), members)
    assert ([r.agent for r in result.responses], result.failures[0].code) == (["b"], "SUSPECTED")
    assert (paid, late) == ([("a", 5), ("b", 15)], ["FENCED"])
    assert seconds < 45


def test_with_deadlines_alone_it_takes_the_whole_turn():
    result, seconds = timed(ContractNet(), [worker("a", dies=True), worker("b")], liveness=False)
    assert (result.failures[0].code, seconds) == ("TIMEOUT", 320)


def test_models_bid_without_their_tools_and_the_best_bid_wins():
    heard = []

    @covey.tool
    def look() -> None: ...

    members = [
        scripted("meek", call("bid", confidence=0.2), "meek did it"),
        scripted("keen", call("bid", confidence=0.9), "keen did it", tools=[look], heard=heard),
        says("plain"),
    ]
    assert timed(ContractNet(), members)[0].output == "keen did it"
    assert [[tool.name for tool in request.tools] for request in heard] == [["bid"], ["look"]]
    assert (
        timed(ContractNet(bids={"plain": lambda job: 1}), members)[0].output == "plain(Refund it)"
    )
    assert timed(ContractNet(bids={"plain": 0}), members[2:])[0].error.code == "NO_MEMBER"


def test_awards_are_bounded():
    result, _ = timed(ContractNet(max_awards=2), [worker(name, dies=True) for name in "abc"])
    assert (result.error.code, len(result.failures)) == ("SUSPECTED", 2)


@pytest.mark.parametrize("pattern", [Supervisor("lead"), RoundRobin(), Voting(1)], ids=repr)
def test_other_patterns_use_the_verdict(pattern):
    members = [worker("a", dies=True), worker("b")]
    if isinstance(pattern, Supervisor):
        lead = scripted("lead", call("delegate", task="Do it", member="a"), "yes")
        members = [lead, members[0], says("toolless", capabilities=["refunds"]), members[1]]
    result, seconds = timed(pattern, members, liveness=True)
    assert (result.output, result.responses[0].agent) == ("yes", "b")
    assert seconds < 45


def test_a_slow_model_a_slow_tool_and_a_sleep_are_not_death():
    @covey.tool(timeout=100)
    async def dig() -> None:
        await asyncio.sleep(90)

    async def ponder(request):
        await asyncio.sleep(100)
        return "thought"

    members = [
        covey.Agent("silent", model=ScriptedModel(ponder)),
        covey.Agent("streaming", model=ScriptedModel(["word " * 28], delay=280)),
        scripted("digger", call("dig"), "dug", tools=[dig]),
        says("sleeper", after=250),
    ]
    result, _ = timed(RoundRobin(4), members, liveness=True)
    assert (result.status, result.failures) == ("completed", [])


def test_a_model_that_hangs_is_gone_after_its_own_timeout():
    async def never(request):
        await asyncio.Event().wait()

    limits = covey.Limits(model_timeout=70)
    members = [covey.Agent("a", model=ScriptedModel(never))]
    result, seconds = timed(RoundRobin(), members, liveness=True, limits=limits)
    assert (result.error.code, seconds) == ("SUSPECTED", 70)


def test_a_group_chooses_its_detector():
    liveness = covey.liveness.Liveness(
        detector="fixed_timeout", settings={"timeout": 100}, probes=0
    )
    assert timed(RoundRobin(), [worker("a", dies=True)], liveness=liveness)[1] == 110


@pytest.mark.parametrize("offer", [2, -1, float("nan"), "high"])
def test_a_bid_outside_0_to_1_is_refused_by_name(offer):
    @covey.agent
    async def a(ctx, message):
        return "done"

    with pytest.raises(covey.UsageError, match=r"bids\.a must be"):
        ContractNet(bids={"a": offer})
    result = timed(ContractNet(bids={"a": lambda job: offer}), [a])[0]
    assert "bids.a must be" in result.error.message
