"""Each bug is found within 1,000 seeds and cut to three faults. Its corrected twin passes."""

import asyncio
import contextlib
import itertools
import os

import pytest
from sim_groups import MESSAGE, assess_risk, email, llm, refund
from support import Own, says

import covey
from covey import Contract, Group, Pipeline
from covey.sim import simulate

TWIN_SEEDS = int(os.environ.get("COVEY_SEEDS", 250))
ORDER = Contract(order=[("assess_risk", "refund")])
BUGS = {}


def bug(check):
    return lambda make: BUGS.setdefault(make.__name__, (make, check))


@covey.agent(tools=[assess_risk])
async def risk(ctx, message):
    return await ctx.call(assess_risk, charge_id="ch_104")


@covey.agent(tools=[refund])
async def billing(ctx, message):
    return await ctx.call(refund, charge_id="ch_104", amount=5)


@covey.agent(tools=[email])
async def mailer(ctx, message):
    return await ctx.call(email, text="Hello")


@bug("order")
def a_check_is_skipped_on_failure(fixed):
    pattern = Pipeline(["risk", "billing"], on_failure="abort" if fixed else "skip")
    return Group("g", pattern, [llm("risk", assess_risk), llm("billing", refund)], contract=ORDER)


@bug("order")
def an_agent_swallows_a_failed_check(fixed):
    @covey.agent(tools=[assess_risk, refund])
    async def clerk(ctx, message):
        with contextlib.suppress(*(() if fixed else [covey.Failure])):
            await ctx.call(assess_risk, charge_id="ch_104")
        return await ctx.call(refund, charge_id="ch_104", amount=5)

    return Group("g", Pipeline(["clerk"]), [clerk], contract=ORDER)


@bug("required")
def the_fallback_cannot_do_the_job(fixed):
    spare = covey.agent(billing.function, name="spare", tools=[refund]) if fixed else says("spare")
    pattern = Pipeline(["billing"], on_failure="fallback", fallback="spare")
    return Group("g", pattern, [billing, spare], contract=Contract(required=["refund"]))


@bug("at_most_once")
def nothing_stops_a_model_repeating_itself(fixed):
    contract = Contract(at_most_once={"email": []}, enforce=fixed)
    return Group("g", Pipeline(["a"]), [llm("a", email)], contract=contract)


@bug("double_effect")
def a_pattern_renames_the_task_on_each_try(fixed):
    async def retry(ctx, message):
        for number in range(3):
            with contextlib.suppress(covey.Failure):
                return await ctx.ask("mailer", message, task="mail" if fixed else f"try {number}")
        raise covey.Failure("no luck")

    return Group("g", Own(retry), [mailer])


@bug("at_most_once")
def a_hedged_request_runs_both_copies(fixed):
    @covey.tool(side_effecting=True, key=["order"] if fixed else None)
    def ship(order: str) -> str: ...

    async def ship_it(ctx, message):
        return await ctx.call(ship, order="o1")

    async def hedge(ctx, message):
        async def later():
            await ctx.sleep(5)
            return await ctx.ask("b", message)

        return (await ctx.race(ctx.ask("a", message), later()))[1]

    members = [covey.agent(ship_it, name=name, tools=[ship]) for name in "ab"]
    return Group("g", Own(hedge), members, contract=Contract(at_most_once={"ship": ["order"]}))


@bug("lost_update")
def two_members_read_and_then_write(fixed):
    async def count(ctx, message):
        if fixed:
            return await ctx.update_state("count", lambda n: n + 1, 0)
        return await ctx.set_state("count", await ctx.get_state("count", 0) + 1)

    members = [covey.agent(count, name=name) for name in "ab"]
    return Group("g", Pipeline(["a", "b"], parallel_stages=True), members)


@bug("deadlock")
def a_pattern_forgets_to_signal_on_failure(fixed):
    async def meet(ctx, message):
        assessed = asyncio.Event()

        async def assess():
            try:
                await ctx.ask("risk", message)
                assessed.set()
            finally:
                if fixed:
                    assessed.set()

        async def report():
            await assessed.wait()

        await ctx.gather(assess(), report())

    return Group("g", Own(meet), [risk])


@bug("deadlock")
def locks_are_taken_in_opposite_orders(fixed):
    async def both(ctx, message):
        locks = asyncio.Lock(), asyncio.Lock()

        async def work(first, second, wait):
            await ctx.sleep(wait)
            async with first:
                await ctx.call(assess_risk, charge_id=str(wait))
                async with second:
                    pass

        await ctx.gather(work(*locks, 0), work(*(locks if fixed else locks[::-1]), 5))

    return Group("g", Own(both), [risk])


@bug("stuck")
def a_flag_is_left_set_after_a_failure(fixed):
    async def guarded(ctx, message):
        if await ctx.get_state("busy", False) and not fixed:
            ctx.abort("another run is at work")
        await ctx.set_state("busy", True)
        [answer] = await ctx.gather(ctx.ask("risk", message), keep_failures=True)
        if isinstance(answer, covey.Failure):
            await ctx.set_state("last_error", answer.code)
            raise answer
        await ctx.set_state("busy", False)

    return Group("g", Own(guarded), [risk])


@bug("stuck")
def a_pattern_polls_for_an_answer_that_never_comes(fixed):
    async def poll(ctx, message):
        [answer] = await ctx.gather(ctx.ask("risk", message), keep_failures=True)
        while isinstance(answer, covey.Failure) and not fixed:
            await ctx.sleep(60)

    return Group("g", Own(poll), [risk], limits=covey.Limits(max_turns=5))


@bug("limit")
def a_failure_sends_the_pattern_round_for_ever(fixed):
    async def review(ctx, message):
        [verdict] = await ctx.gather(ctx.ask("risk", message), keep_failures=True)
        for _ in range(2) if fixed else itertools.count():
            if isinstance(verdict, covey.Failure):
                await ctx.ask("writer", "Try again")
            else:
                break

    return Group("g", Own(review), [risk, says("writer")], limits=covey.Limits(max_turns=20))


@bug("one_reply")
def a_users_own_rule_is_broken_by_a_late_answer(fixed):
    async def impatient(ctx, message):
        asked = ctx.ask("mailer", message, timeout=10)
        [answer] = await ctx.gather(asked, keep_failures=True)
        if isinstance(answer, covey.Failure):
            if fixed:
                raise answer
            await ctx.call(email, text="Sorry, we could not write to you")

    def one_reply(trace):
        return sum(event.status == "ok" for event in trace.calls("email")) <= 1

    return Group("g", Own(impatient), [mailer], contract=Contract(checks=[one_reply]))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", BUGS)
def test_the_bug_is_found_and_its_twin_is_clean(name):
    make, check = BUGS[name]
    for first in range(0, 1000, 50):
        report = simulate(make(False), MESSAGE, seeds=50, first_seed=first)
        if not report.passed:
            break
    # The twin sees a doubled effect too, whatever the contract says of it.
    assert {failure.check for failure in report.failures} - {"double_effect"} <= {check}
    assert check in {failure.check for failure in report.failures}
    assert all(1 <= len(failure.faults) <= 3 for failure in report.failures)
    assert any(failure.misbehaviour for failure in report.failures) == ("model" in name)
    assert simulate(make(True), MESSAGE, seeds=TWIN_SEEDS).passed


def test_a_deadlock_says_who_waits_on_whom():
    signals = {}

    def waiter(name, other):
        async def respond(ctx, message):
            await signals[other].wait()
            signals[name].set()

        return covey.agent(respond, name=name)

    async def both(ctx, message):
        signals.update(a=asyncio.Event(), b=asyncio.Event())
        await ctx.gather(ctx.ask("a", message), ctx.ask("b", message))

    [failure] = simulate(Group("g", Own(both), [waiter("a", "b"), waiter("b", "a")]), "x").failures
    assert failure.check == "deadlock"
    assert "g waits for a" in failure.message
    assert "b waits at test_planted_bugs.py" in failure.message
    assert "await signals[other].wait()" in failure.message


def test_the_ledger_and_the_limit_checks_would_notice_a_broken_runtime(monkeypatch):
    retrying = Group("g", Pipeline(["mailer"], on_failure="retry"), [mailer])
    with monkeypatch.context() as patch:
        identity = "covey._runtime.engine.effect_identity.EffectIdentity"
        patch.setattr(f"{identity}.key_for", lambda self, turn, tool, arguments: turn.key)
        patch.setattr(f"{identity}.possible_original", lambda *_: None)
        assert simulate(retrying, "x", seeds=100).failures[0].check == "double_effect"
    monkeypatch.setattr("covey._runtime.engine.slots.Slots.take_now", lambda self: True)
    pattern = Pipeline(["a", "b"], parallel_stages=True)
    members = [says(name, after=1) for name in "ab"]
    crowded = Group("g", pattern, members, limits=covey.Limits(max_concurrency=1))
    assert simulate(crowded, "x", seeds=1).failures[0].check == "limit"
