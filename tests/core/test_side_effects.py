"""The promise: a recorded call never runs again, and no side effect is repeated on a guess."""

import asyncio
import dataclasses
import datetime

import pytest
from support import Own, delegate, run, says, scripted

import covey
from covey import Contract, Group, Pipeline
from covey.testing import ModelError, call

RETRY = Pipeline(["a"], on_failure="retry")


def payments(trouble=(), **options):
    """A tool, and its ledger. Each item of `trouble` is raised once, after the payment."""
    paid, trouble = [], list(trouble)

    @covey.tool(side_effecting=True, **options)
    async def pay(ctx: covey.Context, charge: str, note: str = "") -> str:
        paid.append((charge, ctx.idempotency_key))
        if trouble:
            raise trouble.pop(0)
        return f"receipt {len(paid)}"

    return pay, paid


def payer(pay, name="a"):
    async def respond(ctx, message):
        return await ctx.call(pay, charge="c1")

    return covey.agent(respond, name=name, tools=[pay])


async def interrupt(group, seconds, **options):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(group.run("go", run_id="r", **options), seconds)


def test_a_retried_stage_does_not_pay_again():
    pay, paid = payments()
    down = ModelError(status=400)
    agent = scripted(
        "a", call("pay", charge="c1"), down, call("pay", charge="c1"), "ok", tools=[pay]
    )
    assert run(Group("g", RETRY, [agent]).run("go")).output == "ok"
    assert len(paid) == 1


@pytest.mark.parametrize("next_move", [delegate("Please pay c1", "b"), call("pay", charge="c1")])
def test_a_failed_delegation_is_not_paid_again_by_anyone_in_any_words(next_move):
    pay, paid = payments()
    leader = scripted("lead", delegate("Pay c1", "a"), next_move, "done", tools=[pay])
    first = scripted("a", call("pay", charge="c1"), ModelError(status=400), tools=[pay])
    group = Group("g", covey.Supervisor("lead"), [leader, first, payer(pay, "b")])
    assert run(group.run("go", run_id="r")).pending[0].kind == "doubt"
    assert (run(group.resolve("r", done=True)).output, len(paid)) == ("done", 1)


@pytest.mark.parametrize(("strategy", "member"), [("capability", "w0"), ("round_robin", None)])
def test_a_repeated_delegation_pays_once_and_stops_soon(strategy, member):
    pay, paid = payments()
    members = [scripted("lead", delegate("Pay", member)), *(payer(pay, f"w{n}") for n in range(9))]
    pattern = covey.Supervisor("lead", delegation_strategy=strategy)
    result = run(Group("g", pattern, members).run("go"))
    assert (result.error.code, result.total_usage.turns, len(paid)) == ("LOOP", 4, 1)


def test_one_task_for_each_of_several_members_is_several_effects():
    pay, paid = payments()
    leader = scripted("lead", *(delegate("Pay", name) for name in "abcde"), "done")
    group = Group("g", covey.Supervisor("lead"), [leader, *(payer(pay, name) for name in "abcde")])
    assert (run(group.run("go")).output, len(paid)) == ("done", 5)


def test_hand_offs_do_not_pay_again():
    pay, paid = payments()
    first = scripted("a", call("pay", charge="c1"), call("handoff", to="b"), tools=[pay])
    result = run(Group("g", covey.Handoff("a"), [first, payer(pay, "b")]).run("go"))
    assert (result.output, len(paid)) == ("receipt 1", 1)


def test_a_supervisor_that_only_chooses_cannot_act():
    pay, paid = payments()
    chooser = scripted("s", call("pay", charge="c1"), call("choose", members=["a"]), tools=[pay])
    members = [covey.Member(chooser, role="supervisor"), payer(pay)]
    assert run(Group("g", covey.Dynamic("supervisor"), members).run("go")).output == "receipt 1"
    assert len(paid) == 1


def test_an_effect_cannot_be_made_behind_the_journals_back():
    pay, paid = payments()

    @covey.tool(side_effecting=True)
    async def pay_all(ctx: covey.Context) -> str:
        return await pay(ctx, "c1")

    async def directly(ctx, message):
        return await pay(ctx, "c1")

    async def properly(ctx, message):
        return await ctx.call(pay_all)

    result = run(Group("g", RETRY, [covey.agent(directly, name="a", tools=[pay])]).run("go"))
    assert ("await ctx.call(pay, ...)" in result.error.message, paid) == (True, [])
    result = run(Group("g", RETRY, [covey.agent(properly, name="a", tools=[pay_all])]).run("go"))
    assert result.output == "receipt 1"


def reworded(pay):
    first, second = (call("pay", charge="c1", note=note) for note in ("dup", "a duplicate"))
    return Group(
        "g", RETRY, [scripted("a", first, ModelError(status=400), second, "ok", tools=[pay])]
    )


def test_with_a_key_a_reworded_call_gets_the_first_result():
    pay, paid = payments(key=["charge"])
    result = run(reworded(pay).run("go"))
    assert [event.tool_call.output for event in result.trace.calls()] == ["receipt 1"] * 2
    assert len(paid) == 1


@pytest.mark.parametrize(("done", "count"), [(True, 1), (False, 2)])
def test_without_a_key_a_reworded_call_waits_for_a_person(done, count):
    pay, paid = payments()
    group = reworded(pay)
    result = run(group.run("go", run_id="r"))
    assert (result.status, result.pending[0].kind, len(paid)) == ("waiting", "doubt", 1)
    assert run(group.resolve("r", done=done)).output == "ok"
    assert len(paid) == count


def test_a_fallback_member_shares_the_tasks_effects():
    pay, paid = payments()
    first = scripted("a", call("pay", charge="c1"), ModelError(status=400), tools=[pay])
    pattern = Pipeline(["a"], on_failure="fallback", fallback="b")
    assert run(Group("g", pattern, [first, payer(pay, "b")]).run("go")).output == "receipt 1"
    assert len(paid) == 1


def test_one_attempt_may_ask_for_the_same_effect_twice():
    pay, paid = payments()
    agent = scripted("a", call("pay", charge="c1"), call("pay", charge="c1"), "ok", tools=[pay])
    run(Group("g", RETRY, [agent]).run("go"))
    assert len({key for _, key in paid}) == 2


@pytest.mark.parametrize("on_failure", ["abort", "skip", "retry"])
def test_a_call_in_doubt_waits_whatever_on_failure_says(on_failure):
    pay, paid = payments([ConnectionError("reset")])
    group = Group("g", Pipeline(["a", "b"], on_failure=on_failure), [payer(pay), says("b")])
    for _ in range(2):
        result = run(group.run("go", run_id="r"))
        assert (result.status, result.responses, len(paid)) == ("waiting", [], 1)
    with pytest.raises(covey.Failure, match="may or may not have happened"):
        _ = result.output
    assert run(group.resolve("r", done=True, result="by hand")).output == "b(by hand)"
    assert len(paid) == 1


def test_an_agent_cannot_swallow_a_doubt():
    pay, paid = payments([ConnectionError("reset")])

    @covey.agent(tools=[pay])
    async def a(ctx, message):
        for _ in range(3):
            try:
                return await ctx.call(pay, charge="c1")
            except BaseException:
                continue
        return "never mind"

    assert (run(Group("g", RETRY, [a]).run("go")).status, len(paid)) == ("waiting", 1)


def test_an_idempotent_call_in_doubt_is_repeated_with_the_same_key():
    pay, paid = payments([ConnectionError("reset")], idempotent=True)
    assert run(Group("g", RETRY, [payer(pay)]).run("go")).status == "completed"
    assert paid == [paid[0]] * 2


def test_a_tool_that_raises_not_done_fails_with_no_doubt():
    pay, paid = payments([covey.NotDone("declined")])
    result = run(Group("g", RETRY, [payer(pay)]).run("go"))
    assert (result.status, result.failures[0].code, len(paid)) == ("completed", "NOT_DONE", 2)


def test_a_side_effect_that_hangs_is_in_doubt_and_a_late_one_is_recorded():
    def outcome(seconds):
        @covey.tool(side_effecting=True)
        async def pay(charge: str) -> str:
            await asyncio.sleep(seconds)
            return "paid"

        group = Group("g", Pipeline(["a"], stage_timeout=10), [payer(pay)])
        result = run(group.run("go"))
        return result.status, result.trace.calls()[0].status

    assert outcome(1e6) == ("waiting", "in_doubt")
    assert outcome(10.5) == ("failed", "ok")


@pytest.mark.parametrize("gather", ["context", "asyncio"])
def test_identical_calls_in_two_branches_keep_their_own_results_on_resume(gather):
    tickets = iter(range(100))

    @covey.tool
    async def wait(seconds: int) -> None:
        await asyncio.sleep(seconds)

    @covey.tool
    def ticket() -> int:
        return next(tickets)

    @covey.agent(tools=[wait, ticket])
    async def a(ctx, message):
        async def branch(seconds):
            await ctx.call(wait, seconds=seconds)
            return await ctx.call(ticket)

        drawn = await (ctx if gather == "context" else asyncio).gather(branch(2), branch(1))
        await ctx.sleep(100)
        return drawn

    group = Group("g", RETRY, [a])
    run(interrupt(group, 50))
    assert run(group.resume("r")).output == [1, 0]


def test_decisions_are_recorded_and_not_made_again():
    seen = []

    async def decide(ctx, message):
        winner, _ = await ctx.race(ctx.ask("slow", "x"), ctx.ask("quick", "x"))
        seen.append((winner, ctx.random(), ctx.now()))
        await ctx.sleep(100)

    group = Group("g", Own(decide), [says("slow", after=5), says("quick", after=1)])
    run(interrupt(group, 50))
    assert [response.agent for response in run(group.resume("r")).responses] == ["quick"]
    assert seen[0] == seen[1]
    assert seen[0][0] == 1


def test_a_run_knows_its_message_and_definition(tmp_path):
    pay, paid = payments()

    def group(instructions):
        agent = scripted(
            "a", call("pay", charge="c1"), "ok", tools=[pay], delay=10, instructions=instructions
        )
        return Group("g", RETRY, [agent], store=tmp_path / "s.db")

    run(interrupt(group("old"), 15))
    with pytest.raises(covey.UsageError, match="another message"):
        run(group("old").run("other", run_id="r"))
    with pytest.raises(covey.UsageError, match="--allow-changed"):
        run(group("new").resume("r"))
    assert run(group("new").resume("r", allow_changed=True)).output == "ok"
    assert len(paid) == 1


@dataclasses.dataclass
class Receipt:
    day: datetime.date
    parts: tuple[int, ...]


def test_live_and_replayed_values_and_errors_are_alike():
    seen = []

    @covey.tool
    def typed() -> Receipt:
        return Receipt(datetime.date(2030, 1, 2), [1, 2])

    @covey.tool
    def untyped():
        return {1: (2, 3)}

    @covey.tool
    def broken():
        raise KeyError("k")

    @covey.agent(tools=[typed, untyped, broken])
    async def a(ctx, message):
        with pytest.raises(covey.Failure) as error:
            await ctx.call(broken)
        seen.append((await ctx.call(typed), await ctx.call(untyped), error.value.args))
        await ctx.sleep(100)

    group = Group("g", RETRY, [a])
    run(interrupt(group, 50))
    run(group.resume("r"))
    assert seen[0] == seen[1]
    assert seen[0][0] == Receipt(datetime.date(2030, 1, 2), (1, 2))


def test_a_run_has_one_driver():
    group = Group("g", RETRY, [says("a", after=5)])

    async def twice():
        runs = (group.run("go", run_id="r") for _ in range(2))
        return await asyncio.gather(*runs, return_exceptions=True)

    first, second = run(twice())
    assert first.status == "completed"
    assert "already running" in str(second)


def test_a_completed_run_gives_its_answer_again_and_a_failed_one_tries_the_rest():
    pay, paid = payments()
    moods = ["bad", "good"]

    @covey.agent
    async def b(ctx, message):
        assert moods.pop(0) == "good"
        return "fine"

    group = Group("g", Pipeline(["a", "b"]), [payer(pay), b])
    statuses = [run(group.run("go", run_id="r")).status for _ in range(3)]
    assert (statuses, len(paid)) == (["failed", "completed", "completed"], 1)


class TestPeople:
    def test_approval_and_denial(self):
        pay, paid = payments(approval=True)
        group = Group("g", Pipeline(["a"]), [payer(pay)])
        for run_id in ("yes", "no"):
            [pending] = run(group.run("go", run_id=run_id)).pending
            assert (pending.kind, pending.arguments["charge"], paid) == ("approval", "c1", [])
        assert "too much" in run(group.deny("no", reason="too much")).error.message
        assert run(group.approve("yes")).output == "receipt 1"

    def test_a_question_waits_while_the_other_branch_finishes(self):
        @covey.agent
        async def a(ctx, message):
            return await ctx.ask_person("Which card?")

        group = Group("g", Pipeline(["a", "b"], parallel_stages=True), [a, says("b", after=9)])
        result = run(group.run("go", run_id="r"))
        assert (result.pending[0].text, result.responses[0].agent) == ("Which card?", "b")
        assert run(group.resolve("r", answer="Visa")).output == "a: Visa\n\nb: b(go)"

    def test_a_cancelled_run_stays_cancelled(self):
        pay, paid = payments(approval=True)
        group = Group("g", RETRY, [payer(pay)])
        run(group.run("go", run_id="r"))
        run(group.cancel("r"))
        with pytest.raises(covey.UsageError, match="cancelled"):
            run(group.approve("r"))
        assert (run(group.resume("r")).error.code, paid) == ("CANCELLED", [])


class TestContract:
    @staticmethod
    @covey.tool
    def assess(charge: str) -> str:
        if charge == "bad":
            raise ValueError("unknown")
        return "low"

    def checks(self, contract, *calls):
        pay, paid = payments()
        agent = scripted("a", *calls, "ok", tools=[self.assess, pay])
        result = run(Group("g", RETRY, [agent], contract=contract).run("go"))
        return [violation.check for violation in result.violations], len(paid)

    def test_required(self):
        contract = Contract(required=["assess"])
        assert self.checks(contract, call("assess", charge="bad")) == (["required"], 0)
        assert self.checks(contract, call("assess", charge="c1")) == ([], 0)

    def test_order_needs_an_earlier_success_with_the_same_arguments(self):
        contract, pay = Contract(order=[("assess", "pay", ["charge"])]), call("pay", charge="c1")
        assert self.checks(contract, call("assess", charge="c1"), pay) == ([], 1)
        assert self.checks(contract, call("assess", charge="c2"), pay) == (["order"], 1)
        assert self.checks(contract, [call("assess", charge="c1"), pay]) == (["order"], 1)

    def test_a_users_own_check(self):
        def no_payments(trace):
            return not trace.calls("pay")

        pay = call("pay", charge="c1")
        assert self.checks(Contract(checks=[no_payments]), pay) == (["no_payments"], 1)
        assert self.checks(Contract(checks=[no_payments], enforce=True), pay) == ([], 0)

    @pytest.mark.parametrize(("enforce", "count", "found"), [(False, 2, 1), (True, 1, 0)])
    def test_at_most_once_between_parallel_members(self, enforce, count, found):
        pay, paid = payments()
        group = Group(
            "g",
            Pipeline(["a", "b"], parallel_stages=True),
            [payer(pay), payer(pay, "b")],
            contract=Contract(at_most_once={"pay": ["charge"]}, enforce=enforce),
        )
        assert (len(run(group.run("go")).violations), len(paid)) == (found, count)

    @pytest.mark.parametrize(("scope", "count"), [("run", 3), ("conversation", 2), ("store", 1)])
    def test_at_most_once_has_a_scope(self, scope, count):
        pay, paid = payments()
        rule = {"pay": {"arguments": ["charge"], "scope": scope}}
        group = Group("g", RETRY, [payer(pay)], contract=Contract(at_most_once=rule, enforce=True))
        for conversation in "xxy":
            run(group.run("go", conversation=conversation))
        assert len(paid) == count
