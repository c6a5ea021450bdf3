"""Ways in which a report could pass while it missed a bug, ran real code or tested nothing."""

import asyncio
import json

import pytest
from support import alone

import covey
from covey import Contract, Group, Pipeline, UsageError
from covey.sim import replay, simulate
from covey.testing import VirtualClock


@covey.tool
def level(account: str) -> str:
    return "high"


@covey.tool(side_effecting=True, idempotent=True)
def pay(account: str) -> str:
    return "paid"


@covey.agent
async def fine(ctx, message):
    return "fine"


def skipping(agent):
    return Group("g", Pipeline([agent.name, "fine"], on_failure="skip"), [agent, fine])


@pytest.mark.parametrize("way", ["plain function", "for real"])
def test_no_way_round_the_context_runs_a_real_body(way):
    ran = []

    @covey.tool
    def charge() -> None:
        ran.append(1)

    @covey.agent(tools=[charge])
    async def proper(ctx, message):
        await ctx.call(charge)

    @covey.agent(tools=[charge])
    async def a(ctx, message):
        charge() if way == "plain function" else await alone(proper).run(message)

    [failure] = simulate(skipping(a), "x", seeds=5).failures
    assert (failure.check, way in failure.message, ran) == ("real_io", True, [])
    VirtualClock().run(alone(a).run("x"))
    assert ran == [1]


def test_a_member_who_never_works_is_not_hidden_by_skipping():
    @covey.agent(tools=[level])
    async def parser(ctx, message):
        return json.loads(await ctx.call(level, account="a"))

    [failure] = simulate(skipping(parser), "x", seeds=5).failures
    assert failure.check == "no_fault_run"
    assert all(word in failure.message for word in ("parser fails", "fake", "level"))
    assert simulate(skipping(parser), "x", seeds=5, fakes={level: "{}"}).passed
    on_purpose = simulate(skipping(parser), "x", seeds=5, fakes={level: lambda: 1 / 0})
    assert (on_purpose.passed, "parser always fails" in on_purpose.notes[0]) == (True, True)


def test_a_member_who_fails_on_only_some_seeded_values_raises_no_alarm():
    @covey.tool
    def allowed() -> bool: ...

    @covey.agent(tools=[allowed])
    async def gate(ctx, message):
        if not await ctx.call(allowed):
            raise ValueError("not allowed")

    assert all(simulate(skipping(gate), "x", seeds=1, first_seed=n).passed for n in range(6))


def test_a_deadlock_is_not_hidden_by_skipping():
    @covey.agent
    async def a(ctx, message):
        await asyncio.Event().wait()

    [failure] = simulate(skipping(a), "x", seeds=5).failures
    assert (failure.check, failure.faults) == ("deadlock", ())


@pytest.mark.parametrize("in_a_branch", ["read", "write"])
def test_a_lost_update_is_found_across_a_fork(in_a_branch):
    @covey.agent
    async def adder(ctx, message):
        await ctx.update_state("n", lambda n: (n or 0) + 10)

    class Counting:
        async def run(self, ctx, message):
            read = ctx.get_state("n", 0)
            n = (await ctx.gather(read))[0] if in_a_branch == "read" else await read
            await ctx.ask("adder", message)
            write = ctx.set_state("n", n + 1)
            await (ctx.gather(write) if in_a_branch == "write" else write)

    [failure] = simulate(Group("g", Counting(), [adder]), "x", seeds=5).failures
    assert failure.check == "lost_update"
    assert failure.story[1:3] == ("then:  adder set g.n to 10", "then:  g set g.n to 1")


def test_a_loop_that_tries_again_at_once_outlasts_an_outage():
    @covey.agent(tools=[level])
    async def a(ctx, message):
        while True:
            try:
                return await ctx.call(level, account="a")
            except covey.Failure as failure:
                if failure.code != "TOOL_ERROR":
                    raise

    report = simulate(alone(a), "x", seeds=4, faults=["tool.error"])
    assert (report.passed, report.seeds, report.max_seconds > 10) == (True, 4, True)


def test_a_repeated_call_is_told_twice():
    @covey.agent(tools=[pay])
    async def a(ctx, message):
        return [await ctx.call(pay, account="a") for _ in range(2)]

    group = alone(a, contract=Contract(at_most_once={"pay": ["account"]}))
    assert "a called pay(account='a') again" in str(simulate(group, "x", seeds=1).failures[0])


def test_the_report_shows_an_uncaught_exception_and_an_unused_fake():
    class Careless:
        async def run(self, ctx, message):
            [answer] = await ctx.gather(ctx.ask("fine", message), keep_failures=True)
            return answer.text

    report = simulate(Group("g", Careless(), [fine]), "x", seeds=30, fakes={level: "low"})
    assert "AttributeError" in report.notes[0]
    assert report.notes[1] == "Fakes never used: level"


@pytest.mark.parametrize("fault", ["model", "member.recover"])
def test_faults_that_can_strike_nowhere_are_refused(fault):
    with pytest.raises(UsageError, match="test nothing"):
        simulate(alone(fine), "x", seeds=5, faults=[fault])


def test_a_replay_needs_its_fakes_but_not_the_store_of_its_recording(tmp_path):
    @covey.agent(tools=[level, pay])
    async def a(ctx, message):
        if await ctx.call(level, account="a") == "high":
            await ctx.call(pay, account="a")

    def desk(**options):
        return alone(a, contract=Contract(checks=[unpaid]), **options)

    def unpaid(trace):
        return not trace.calls("pay")

    recorded, file = desk(store=tmp_path / "state.db"), tmp_path / "bug.json"
    VirtualClock().run(recorded.run("x", run_id="real"))
    simulate(recorded, from_run="real", seeds=1).failures[0].save(file)
    assert replay(desk(), file).failures[0].check == "unpaid"

    simulate(desk(), "x", seeds=1, fakes={level: "high"}).failures[0].save(file)
    with pytest.raises(UsageError, match="made with fakes for level"):
        replay(desk(), file)
    assert not replay(desk(), file, fakes={"level": "high"}).passed


def test_breaking_out_of_a_stream_on_virtual_time_stops_the_run():
    stopped = []

    @covey.agent
    async def slow(ctx, message):
        try:
            await asyncio.sleep(100)
        finally:
            stopped.append(asyncio.get_running_loop().time())

    async def watch():
        async for event in alone(slow).stream("x"):
            if isinstance(event, covey.events.AgentStarted):
                break
        await asyncio.sleep(50)

    VirtualClock().run(watch())
    assert stopped == [0]


def test_a_dropped_generator_may_await_as_it_cleans_up():
    cleaned = []

    async def numbers():
        try:
            yield 1
        finally:
            await asyncio.sleep(1)
            cleaned.append(True)

    async def main():
        async for _ in numbers():
            break

    VirtualClock().run(main())
    assert cleaned == [True]
