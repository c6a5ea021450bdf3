import asyncio
import contextlib
import time

import pytest
from support import Own, hangs, run, says, scripted

import covey
from covey import Group, Limits, Pipeline, RoundRobin
from covey.testing import ModelError, ScriptedModel, VirtualClock, call


def alone(agent, **limits):
    return Group("g", Pipeline([agent.name]), [agent], limits=Limits(**limits))


def timed(group):
    clock = VirtualClock()
    return clock.run(group.run("go")), clock.elapsed


def test_a_member_or_a_tool_that_hangs_meets_its_deadline():
    @covey.tool
    async def stuck():
        await asyncio.Event().wait()

    for agent in (hangs("a"), scripted("a", call("stuck"), tools=[stuck])):
        result, seconds = timed(alone(agent, turn_timeout=3600))
        assert (result.error.code, seconds) == ("TIMEOUT", 3600)
    assert "while waiting for stuck" in result.error.message


def test_a_member_that_swallows_its_cancellation_is_fenced():
    calls = []

    @covey.tool(side_effecting=True)
    def pay():
        calls.append("paid")

    @covey.agent(tools=[pay])
    async def zombie(ctx, message):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)
        try:
            await ctx.call(pay)
        except covey.Failure as failure:
            calls.append(failure.code)
        return "late"

    pattern = Pipeline(["zombie"], stage_timeout=5, on_failure="fallback", fallback="b")
    result = run(Group("g", pattern, [zombie, says("b", after=2)]).run("go"))
    assert ([r.agent for r in result.responses], calls) == (["b"], ["FENCED"])


async def swallows_everything(ctx, message):
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)


async def blocks_the_loop(ctx, message):
    time.sleep(1000)


async def spins(ctx, message):
    await asyncio.sleep(0)
    while True:
        pass


def blocks_its_thread(ctx, message):
    time.sleep(1000)


@pytest.mark.parametrize("body", [swallows_everything, blocks_the_loop, spins, blocks_its_thread])
def test_the_deadline_holds_on_a_real_loop(body):
    result = asyncio.run(alone(covey.agent(body), turn_timeout=0.1).run("go"))
    assert result.error.code == "TIMEOUT"


def test_a_members_own_timeouts_and_task_groups_are_its_own():
    @covey.agent
    async def a(ctx, message):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.sleep(10)
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(asyncio.sleep(0.001, "done"))
        return task.result()

    group = Group("g", RoundRobin(3), [a])
    assert asyncio.run(group.run("go")).output == run(group.run("go")).output == "done"


def test_members_that_never_wait_still_share_the_loop():
    async def main():
        other = asyncio.ensure_future(asyncio.sleep(0))
        await Group("g", RoundRobin(500), [says("a")], limits=Limits(max_turns=500)).run("go")
        return other.done()

    assert asyncio.run(main())


def test_max_turns_cannot_be_caught():
    async def stubborn(ctx, message):
        while True:
            with contextlib.suppress(covey.Failure):
                await ctx.ask("a", message)

    result = run(Group("g", Own(stubborn), [says("a")], limits=Limits(max_turns=7)).run("go"))
    assert (result.error.code, len(result.responses)) == ("MAX_TURNS", 7)


def test_max_depth_names_the_chain():
    def passer(name, other):
        async def respond(ctx, message):
            return await ctx.ask(other, message)

        return covey.agent(respond, name=name)

    members = [passer("a", "b"), passer("b", "a")]
    error = run(Group("g", Pipeline(["a"]), members, limits=Limits(max_depth=3)).run("go")).error
    assert error.code == "MAX_DEPTH"
    assert error.message.endswith("a -> b -> a -> b")


def test_max_concurrency_queues_without_using_up_deadlines():
    members = [says(f"m{n}", after=10) for n in range(6)]
    pattern = Pipeline([member.name for member in members], parallel_stages=True)
    result, seconds = timed(
        Group("g", pattern, members, limits=Limits(max_concurrency=2, turn_timeout=11))
    )
    assert (result.status, seconds) == ("completed", 30)


def test_tokens_and_steps_are_bounded_and_usage_is_by_agent():
    @covey.tool
    def look() -> str:
        return "x" * 400

    agent = scripted("a", call("look"), tools=[look])
    assert run(alone(agent, max_tokens=500).run("go")).error.code == "MAX_TOKENS"
    result = run(alone(agent, max_steps=4).run("go"))
    assert (result.error.code, result.usage["a"].requests) == ("MAX_STEPS", 4)


def test_retries_back_off_and_honour_retry_after():
    result, seconds = timed(alone(scripted("a", ModelError(status=429, retry_after=42), "ok")))
    assert (result.output, seconds) == ("ok", 42)
    result, seconds = timed(alone(scripted("a", ModelError(status=500))))
    assert "tried 4 times" in result.error.message
    assert 0.75 * 3.5 <= seconds <= 3.5


def test_a_fallback_model_answers():
    down, up = ScriptedModel([ModelError(status=401)]), ScriptedModel(["ok"], name="spare")
    assert run(alone(covey.Agent("a", model=down, fallback_models=[up])).run("go")).output == "ok"


def test_the_breaker_opens_and_closes_again():
    heard, clock = [], VirtualClock()

    def reply(request):
        heard.append(request)
        return ModelError(status=503) if len(heard) <= 2 else "ok"

    group = alone(covey.Agent("a", model=ScriptedModel(reply)), breaker_failures=2, retries=0)
    codes = [clock.run(group.run("go")).error.code for _ in range(3)]
    assert (codes, len(heard)) == (["MODEL_ERROR", "MODEL_ERROR", "CIRCUIT_BREAKER_OPEN"], 2)
    clock.run(asyncio.sleep(31))
    assert clock.run(group.run("go")).output == "ok"


@pytest.mark.parametrize("status", [400, 429])
def test_a_refusal_shows_that_the_service_is_up_and_closes_the_breaker(status):
    replies, clock = iter([ModelError(status=503), ModelError(status=status), "ok"]), VirtualClock()
    model = ScriptedModel(lambda request: next(replies))
    group = alone(covey.Agent("a", model=model), breaker_failures=1, retries=0)
    clock.run(group.run("go"))
    clock.run(asyncio.sleep(31))
    assert clock.run(group.run("go")).error.code != "CIRCUIT_BREAKER_OPEN"
    assert clock.run(group.run("go")).output == "ok"


def test_the_rate_limit_spaces_requests_or_says_that_it_cannot():
    def paced(**limits):
        limits = Limits(requests_per_minute=6, **limits)
        return timed(Group("g", RoundRobin(3), [scripted("a", "ok")], limits=limits))

    assert paced()[1] == 20
    assert paced(turn_timeout=5)[0].error.code == "RATE_LIMITED"


@pytest.mark.parametrize(
    "bad", [{"max_turns": 0}, {"turn_timeout": "9"}, {"max_cost": float("nan")}]
)
def test_a_senseless_limit_is_refused(bad):
    with pytest.raises(covey.UsageError, match=next(iter(bad))):
        Limits(**bad)


def test_the_virtual_clock_raises_on_deadlock_and_real_io():
    with pytest.raises(covey.CoveyError, match="Every task is waiting"):
        run(asyncio.Event().wait())
    with pytest.raises(covey.CoveyError, match="A thread"):
        run(asyncio.to_thread(print))


def test_a_pattern_may_sleep_but_not_hang():
    async def pattern(ctx, message):
        await ctx.sleep(1.1)
        await ctx.ask("a", message, timeout=60)
        await asyncio.Event().wait()

    group = Group("g", Own(pattern), [says("a")], limits=Limits(turn_timeout=0.3, grace=0))
    result = asyncio.run(group.run("go"))
    assert (result.error.code, len(result.responses)) == ("TIMEOUT", 1)
    assert "its pattern did nothing" in result.error.message
