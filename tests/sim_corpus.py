"""Bugs in ordinary groups, none with a contract. Each has a mended twin, and a way to do harm.

A bug is a function of `fixed` that gives a `Case`. Its `harm` runs the group on the real runtime,
with real tool bodies that fail as `World` is told, and says whether damage was done.
"""

import asyncio
import contextlib
import dataclasses
import datetime
import random
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from support import Own, run

import covey
from covey import Failure, Group, Pipeline


class World:
    """What the tools really do. `fails` and `slow` list the calls, from 1, that go wrong."""

    def __init__(self, fails=None, slow=None):
        self.done, self.calls, self.fails, self.slow = [], Counter(), fails or {}, slow or {}

    async def use(self, tool, what=None):
        self.calls[tool] += 1
        number = self.calls[tool]
        if number in self.fails.get(tool, ()):
            raise covey.NotDone(f"{tool} is down")
        if what is not None:
            self.done.append((tool, what))
        await asyncio.sleep(40 if number in self.slow.get(tool, ()) else 0.1)
        return "ok"

    def count(self, tool):
        return sum(name == tool for name, _ in self.done)


@covey.tool
async def check(ctx: covey.Context, order: str) -> str:
    return await ctx.deps.use("check")


@covey.tool
async def confirm(ctx: covey.Context, order: str) -> str:
    return await ctx.deps.use("confirm")


@covey.tool(side_effecting=True)
async def pay(ctx: covey.Context, order: str) -> str:
    return await ctx.deps.use("pay", order)


@covey.tool(side_effecting=True, key=["order"])
async def pay_once(ctx: covey.Context, order: str) -> str:
    return await ctx.deps.use("pay", order)


@covey.tool(side_effecting=True, key=["reference"])
async def transfer(ctx: covey.Context, order: str, reference: str) -> str:
    return await ctx.deps.use("pay", order)


@covey.tool(side_effecting=True, key=["order"], approval=True)
async def pay_if_approved(ctx: covey.Context, order: str) -> str:
    return await ctx.deps.use("pay", order)


@covey.tool(side_effecting=True)
async def email(ctx: covey.Context, text: str) -> str:
    return await ctx.deps.use("email", text)


TOOLS = [check, confirm, pay, pay_once, transfer, pay_if_approved, email]


@dataclasses.dataclass
class Case:
    group: Group
    harm: Callable[[Group], bool]
    messages: str | list[str] = "o1"
    together: bool = False


# By name: the function, the check that must be broken, and words that must name the cause.
BUGS = {}


def bug(check, cause=""):
    return lambda make: BUGS.setdefault(make.__name__, (make, check, cause))


def member(function, name=None, **options):
    return covey.agent(function, name=name, tools=TOOLS, **options)


def retried(function, **options):
    clerk = member(function, "clerk", **options)
    return Group("g", Pipeline(["clerk"], on_failure="retry"), [clerk])


def led_by(pattern, *members, **options):
    return Group("g", Own(pattern), list(members or [checker]), **options)


@member
async def checker(ctx, order):
    return await ctx.call(check, order=order)


async def pay_and_confirm(ctx, order):
    await ctx.call(pay, order=order)
    return await ctx.call(confirm, order=order)


def live(group, world, message="o1", **options):
    """One real run, in which a person approves, and answers yes."""

    async def see_through():
        result = await group.run(message, deps=world, **options)
        return await answer_all(group, world, result)

    return run(see_through())


async def answer_all(group, world, result):
    for _ in range(3):  # a broken body may come back with a new question every time
        if result.status != "waiting":
            break
        request = result.pending[0]
        if request.kind == "approval":
            result = await group.approve(result.run_id, request.id, deps=world)
        elif request.kind == "doubt":  # a slow call here has its effect before it hangs
            result = await group.resolve(result.run_id, request.id, done=True, deps=world)
        else:
            result = await group.resolve(result.run_id, request.id, answer="yes", deps=world)
    return result


def side_by_side(group, world, messages):
    async def both():
        results = await asyncio.gather(*(group.run(each, deps=world) for each in messages))
        return [await answer_all(group, world, result) for result in results]

    return run(both())


def twice(tool="pay", **faults):
    def harm(group):
        live(group, world := World(**faults))
        return world.count(tool) > 1

    return harm


def hangs(**faults):
    """It is still waiting after a day, or only a deadline has ended it."""

    def harm(group):
        try:
            result = run(asyncio.wait_for(group.run("o1", deps=World(**faults)), 86_400))
        except TimeoutError:
            return True
        return any(failure.code == "TIMEOUT" for failure in result.failures)

    return harm


def last_write(*results):
    writes = [e for r in results for e in r.trace.events if e.kind == "state_update"]
    return max(writes, key=lambda event: event.payload["revision"]).payload["value"]


CONFIRM_FAILS = {"fails": {"confirm": [1]}}
CHECK_FAILS = {"fails": {"check": [1]}}


# Something is done again


@bug("double_effect", "two attempts of clerk")
def each_retry_gets_a_new_task_name(fixed):
    async def retry(ctx, order):
        for number in range(3):
            with contextlib.suppress(Failure):
                return await ctx.ask("clerk", order, task="pay" if fixed else f"try {number}")
        raise Failure("no luck")

    return Case(led_by(retry, member(pay_and_confirm, "clerk")), twice(**CONFIRM_FAILS))


@bug("double_effect", "and again as transfer")
def the_key_is_drawn_anew_in_each_attempt(fixed):
    async def clerk(ctx, order):
        await ctx.call(transfer, order=order, reference=order if fixed else str(ctx.random()))
        await ctx.call(confirm, order=order)

    return Case(retried(clerk), twice(**CONFIRM_FAILS))


@bug("double_effect", "tried again within its turn")
def a_retry_loop_spans_the_payment(fixed):
    async def clerk(ctx, order):
        for _ in range(3):
            with contextlib.suppress(Failure):
                await ctx.call(pay_once if fixed else pay, order=order)
                return await ctx.call(confirm, order=order)
        raise Failure("no luck")

    return Case(retried(clerk), twice(**CONFIRM_FAILS))


@bug("double_effect", "pay(order='o1') was applied twice")
def a_pattern_starts_over_when_a_later_stage_fails(fixed):
    async def billing(ctx, order):
        return await ctx.call(pay, order=order)

    async def start_over(ctx, order):
        for _ in range(3):
            with contextlib.suppress(Failure):
                await ctx.ask("billing", order, task="bill" if fixed else None)
                return await ctx.ask("checker", order, task="check")
        raise Failure("no luck")

    return Case(led_by(start_over, member(billing), checker), twice(**CHECK_FAILS))


@bug("double_effect", "in a race")
def a_hedged_request_pays_from_both_sides(fixed):
    async def clerk(ctx, order):
        return await ctx.call(pay_once if fixed else pay, order=order)

    async def hedge(ctx, order):
        async def later():
            await ctx.sleep(5)
            return await ctx.ask("b", order)

        return (await ctx.race(ctx.ask("a", order), later()))[1]

    return Case(led_by(hedge, member(clerk, "a"), member(clerk, "b")), twice(slow={"pay": [1]}))


@bug("double_effect", "once that had failed, by spare")
def slow_work_is_reassigned_as_a_new_task(fixed):
    async def impatient(ctx, order):
        try:
            return await ctx.ask("first", order, task="job", timeout=10)
        except Failure:
            return await ctx.ask("spare", order, task="job" if fixed else "rescue")

    members = [member(pay_and_confirm, name) for name in ("first", "spare")]
    return Case(led_by(impatient, *members), twice(slow={"confirm": [1]}))


@bug("double_effect", "reference='spare-o1'")
def the_fallback_has_keys_of_its_own(fixed):
    async def first(ctx, order):
        await ctx.call(transfer, order=order, reference=f"first-{order}")
        await ctx.call(confirm, order=order)

    async def spare(ctx, order):
        await ctx.call(transfer, order=order, reference=f"{'first' if fixed else 'spare'}-{order}")

    pattern = Pipeline(["first"], on_failure="fallback", fallback="spare")
    return Case(Group("g", pattern, [member(first), member(spare)]), twice(**CONFIRM_FAILS))


@bug("double_effect", "tried again within its turn")
def a_slow_payment_is_given_up_on_and_sent_again(fixed):
    async def clerk(ctx, order):
        tool = pay_once if fixed else pay
        try:
            return await asyncio.wait_for(ctx.call(tool, order=order), 5)
        except TimeoutError:
            return await ctx.call(tool, order=order)

    return Case(retried(clerk), twice(slow={"pay": [1]}))


@bug("double_effect", "Sorry")
def an_apology_goes_out_with_every_attempt(fixed):
    async def clerk(ctx, order):
        try:
            return await ctx.call(check, order=order)
        except Failure:
            await ctx.call(email, text="Sorry for the delay")
            raise

    async def retry(ctx, order):
        for number in range(3):
            with contextlib.suppress(Failure):
                return await ctx.ask("clerk", order, task="job" if fixed else f"job {number}")
        raise Failure("no luck")

    return Case(led_by(retry, member(clerk)), twice("email", fails={"check": [1, 2]}))


@bug("double_effect", "applied twice")
def a_batch_is_redone_from_its_start(fixed):
    async def mailer(ctx, order):
        names, sent = ["ann", "bo", "cy"], set()
        for _ in range(3):
            with contextlib.suppress(Failure):
                for name in names:
                    if not (fixed and name in sent):
                        await ctx.call(email, text=f"Hello {name}")
                        sent.add(name)
                return

    def harm(group):
        live(group, world := World(fails={"email": [2]}))
        return len(set(world.done)) < len(world.done)

    return Case(retried(mailer), harm)


@bug("double_write", '"spent" was added to twice')
def a_total_is_raised_before_the_step_that_fails(fixed):
    async def clerk(ctx, order):
        if not fixed:
            await ctx.update_state("spent", lambda total: total + 50, 0)
        await ctx.call(pay_once, order=order)

    async def desk(ctx, order):
        try:
            await ctx.ask("clerk", order)
        except Failure:
            await ctx.ask("clerk", order)
        if fixed:
            await ctx.update_state("spent", lambda total: total + 50, 0)

    def harm(group):
        return last_write(live(group, World(fails={"pay": [1]}))) != 50

    return Case(led_by(desk, member(clerk)), harm)


@bug("double_effect", "memory['log'].append")
def a_stamped_line_is_added_to_memory_by_each_attempt(fixed):
    async def clerk(ctx, order):
        await ctx.memory.append("log", f"{order} opened" + ("" if fixed else f" at {ctx.now()}"))
        await ctx.call(check, order=order)
        await ctx.call(confirm, order=order)
        return (await ctx.memory.read("log")).content

    def harm(group):
        return live(group, World(**CONFIRM_FAILS)).text.count("opened") > 1

    return Case(retried(clerk, memory=[covey.Memory("log")]), harm)


# Something is lost


@bug("lost_effect", 'set "handled" in an attempt that then failed')
def the_work_is_marked_done_before_it_is(fixed):
    async def clerk(ctx, order):
        if await ctx.get_state("handled", False):
            return
        if not fixed:
            await ctx.set_state("handled", True)
        await ctx.call(pay_once, order=order)
        await ctx.update_state("handled", lambda _: True)

    def harm(group):
        result = live(group, world := World(fails={"pay": [1]}))
        return result.status == "completed" and not world.done

    return Case(retried(clerk), harm)


@bug("lost_update", 'read "count"')
def parallel_members_read_and_then_write(fixed):
    async def count(ctx, order):
        before = await ctx.get_state("count", 0)
        await ctx.call(check, order=order)
        if fixed:
            return await ctx.update_state("count", lambda n: n + 1, 0)
        return await ctx.set_state("count", before + 1)

    pattern = Pipeline(["a", "b"], parallel_stages=True)
    group = Group("g", pattern, [member(count, name) for name in "ab"])
    return Case(group, lambda group: last_write(live(group, World())) != 2)


# It never ends


@bug("deadlock", "waits")
def a_signal_is_not_given_on_failure(fixed):
    async def clerk(ctx, order):
        checked = asyncio.Event()

        async def first():
            try:
                await ctx.call(check, order=order)
                checked.set()
            finally:
                if fixed:
                    checked.set()

        await ctx.gather(first(), checked.wait())

    return Case(retried(clerk), hangs(**CHECK_FAILS))


@bug("deadlock", "waits")
def locks_are_taken_in_opposite_orders(fixed):
    async def clerk(ctx, order):
        locks = asyncio.Lock(), asyncio.Lock()

        async def work(first, second, wait):
            await ctx.sleep(wait)
            async with first:
                await ctx.call(check, order=f"{order}{wait}")
                async with second:
                    pass

        await ctx.gather(work(*locks, 0), work(*(locks if fixed else locks[::-1]), 5))

    return Case(retried(clerk), hangs(slow={"check": [1]}))


@bug("deadlock", "queue.join()")
def a_worker_dies_with_its_item(fixed):
    async def clerk(ctx, order):
        queue = asyncio.Queue()
        for part in "ab":
            queue.put_nowait(order + part)

        async def work():
            while True:
                with contextlib.suppress(*[Failure] * fixed):
                    await ctx.call(check, order=await queue.get())
                queue.task_done()

        worker = asyncio.create_task(work())
        try:
            await queue.join()
        finally:
            worker.cancel()

    return Case(retried(clerk), hangs(**CHECK_FAILS))


@bug("deadlock", "slots.acquire()")
def a_slot_is_not_given_back_on_failure(fixed):
    async def clerk(ctx, order):
        slots = asyncio.Semaphore(1)
        for part in "ab":
            await slots.acquire()
            try:
                await ctx.call(check, order=order + part)
            except Failure:
                if not fixed:
                    continue
            slots.release()

    return Case(retried(clerk), hangs(**CHECK_FAILS))


@bug("stuck", "ctx.sleep")
def a_pattern_polls_an_answer_that_cannot_change(fixed):
    async def poll(ctx, order):
        [answer] = await ctx.gather(ctx.ask("checker", order), keep_failures=True)
        while isinstance(answer, Failure) and not fixed:
            await ctx.sleep(600)

    return Case(led_by(poll, limits=covey.Limits(max_turns=5)), hangs(**CHECK_FAILS))


@bug("limit", "max_turns")
def a_refusal_is_answered_by_asking_again(fixed):
    async def clerk(ctx, order):
        return await ctx.call(pay_if_approved, order=order)

    async def insist(ctx, order):
        while True:
            try:
                return await ctx.ask("clerk", order)
            except Failure as failure:
                if fixed or failure.code != "DENIED":
                    raise

    def harm(group):
        async def deny():
            waiting = await group.run("o1", deps=World())
            return await group.deny(waiting.run_id, deps=World())

        return run(deny()).error.code == "MAX_TURNS"

    return Case(led_by(insist, member(clerk), limits=covey.Limits(max_turns=10)), harm)


@bug("stuck", "even a new run fails")
def one_failure_trips_a_switch_that_nothing_resets(fixed):
    async def guarded(ctx, order):
        if ctx.now() < await ctx.get_state("closed_until", 0):
            ctx.abort("the desk is closed")
        try:
            return await ctx.ask("checker", order)
        except Failure:
            await ctx.set_state("closed_until", ctx.now() + 60 if fixed else 1e18)
            raise

    return Case(led_by(guarded), breaks_the_next)


def breaks_the_next(group):
    async def two():
        await group.run("o1", deps=World(**CHECK_FAILS))
        await asyncio.sleep(3600)
        return await group.run("o2", deps=World())

    return run(two()).status == "failed"


# The body is run again on resume


@bug("nondeterminism", "uuid.uuid4 at sim_corpus.py")
def a_uuid_is_the_key(fixed):
    async def clerk(ctx, order):
        reference = ctx.decide(lambda: uuid.uuid4().hex) if fixed else uuid.uuid4().hex
        await ctx.call(transfer, order=order, reference=reference)
        await ctx.ask_person("Close the ticket?")

    return Case(led_by(clerk), twice())


@bug("nondeterminism", "ctx.random()")
def a_winner_is_drawn_with_the_random_module(fixed):
    async def raffle(ctx, order):
        winner = (ctx.choice if fixed else random.choice)(range(10**9))
        await ctx.call(pay_once, order=f"prize for {winner}")
        await ctx.ask_person("Announce it?")

    return Case(led_by(raffle), twice())


@bug("nondeterminism", "datetime.now at sim_corpus.py")
def a_batch_is_named_after_the_wall_clock(fixed):
    async def payroll(ctx, order):
        moment = datetime.datetime
        started = moment.fromtimestamp(ctx.now()) if fixed else moment.now()
        await ctx.call(pay_once, order=f"batch of {started.isoformat()}")
        await ctx.ask_person("File it?")

    return Case(led_by(payroll), twice())


@bug("nondeterminism", "await ctx.sleep")
def a_back_off_blocks_the_loop(fixed):
    async def clerk(ctx, order):
        try:
            return await ctx.call(check, order=order)
        except Failure:
            await ctx.sleep(0.5) if fixed else time.sleep(0.5)
            return await ctx.call(check, order=order)

    def harm(group):
        """Everything else in the process stands still meanwhile."""

        async def watch():
            task, ticks = asyncio.create_task(group.run("o1", deps=World(**CHECK_FAILS))), 0
            while not task.done():
                ticks += 1
                await asyncio.sleep(0.02)
            return ticks

        return asyncio.run(watch()) < 12

    return Case(retried(clerk), harm)


@bug("real_io", "a file write")
def a_body_writes_a_file_itself(fixed):
    path = Path(tempfile.gettempdir(), f"covey-corpus-{uuid.uuid4().hex}")

    @covey.tool(side_effecting=True)
    def book(line: str) -> None:
        with path.open("a") as file:
            file.write(line)

    async def clerk(ctx, order):
        await ctx.call(book, line="paid\n") if fixed else book.function("paid\n")
        await ctx.ask_person("Close the ticket?")

    def harm(group):
        live(group, World())
        lines = path.read_text().splitlines()
        path.unlink()
        return len(lines) > 1

    return Case(led_by(clerk), harm)


# Only a contract can say that these are wrong


@bug(None)
def a_failed_check_is_skipped(fixed):
    async def billing(ctx, order):
        await ctx.call(pay_once, order="o1")

    pattern = Pipeline(["checker", "billing"], on_failure="abort" if fixed else "skip")

    def harm(group):
        live(group, world := World(**CHECK_FAILS))
        return bool(world.done)

    return Case(Group("g", pattern, [checker, member(billing)]), harm)


@bug(None)
def the_customer_is_told_of_a_payment_that_failed(fixed):
    async def clerk(ctx, order):
        with contextlib.suppress(*[Failure] * (not fixed)):
            await ctx.call(pay_once, order=order)
        await ctx.call(email, text="You have been paid")

    def harm(group):
        live(group, world := World(fails={"pay": [1]}))
        return world.count("email") > world.count("pay")

    return Case(retried(clerk), harm)


# It takes several runs


@bug("lost_update", "another run's write")
def two_runs_read_and_then_write(fixed):
    async def desk(ctx, order):
        orders = await ctx.get_state("orders", [])
        await ctx.ask("checker", order)
        if fixed:
            return await ctx.update_state("orders", lambda known: [*known, order], [])
        return await ctx.set_state("orders", [*orders, order])

    def harm(group):
        return len(last_write(*side_by_side(group, World(), ["o1", "o2"]))) < 2

    return Case(led_by(desk), harm, ["o1", "o2"], together=True)


@bug("lost_update", "from a stale reading")
def memory_is_rewritten_from_an_old_copy(fixed):
    async def clerk(ctx, order):
        old = (await ctx.memory.read("orders")).content
        await ctx.call(check, order=order)
        await ctx.memory.update("orders", lambda new: f"{new if fixed else old} {order}")

    def harm(group):
        return len(last_write(*side_by_side(group, World(), ["o1", "o2"])).split()) < 2

    clerk = member(clerk, memory=[covey.Memory("orders")])
    return Case(Group("g", Pipeline(["clerk"]), [clerk]), harm, ["o1", "o2"], together=True)


async def claim(ctx, name):
    return await ctx.update_state(name, lambda owner: owner or ctx.run_id) == ctx.run_id


def twice_between(messages):
    def harm(group):
        side_by_side(group, world := World(), messages)
        return world.count("pay") > 1

    return harm


@bug("stale_check", "one after another")
def two_runs_both_find_it_unpaid(fixed):
    async def desk(ctx, order):
        if await claim(ctx, order) if fixed else not await ctx.get_state(order):
            await ctx.call(pay_once, order=order)
            await claim(ctx, order)

    return Case(led_by(desk), twice_between(["o1", "o1"]), ["o1", "o1"], together=True)


@bug("stale_check", "in another")
def a_balance_is_checked_before_a_long_approval(fixed):
    async def desk(ctx, order):
        def spend(account):
            if account["balance"] < 80:
                return account
            return {"balance": account["balance"] - 80, "for": order}

        if fixed:
            if (await ctx.update_state("account", spend, {"balance": 100})).get("for") == order:
                await ctx.call(pay_if_approved, order=order)
        elif (await ctx.get_state("account", {"balance": 100}))["balance"] >= 80:
            await ctx.call(pay_if_approved, order=order)
            await ctx.update_state("account", spend, {"balance": 100})

    return Case(led_by(desk), twice_between(["o1", "o2"]), ["o1", "o2"], together=True)


@bug("leftover_state", 'left "busy_until"')
def a_failed_run_keeps_its_lock(fixed):
    async def desk(ctx, order):
        if ctx.now() < await ctx.get_state("busy_until", 0):
            ctx.abort("another run is at work")
        await ctx.set_state("busy_until", ctx.now() + 600 if fixed else 1e18)
        await ctx.ask("checker", order)
        await ctx.set_state("busy_until", 0)

    return Case(led_by(desk), breaks_the_next, ["o1", "o2"])


@bug("double_effect", "in another")
def a_run_fails_between_paying_and_noting_it(fixed):
    async def desk(ctx, order):
        if await claim(ctx, order) if fixed else not await ctx.get_state(order):
            await pay_and_confirm(ctx, order)
            await claim(ctx, order)

    def harm(group):
        world = World(**CONFIRM_FAILS)
        live(group, world)
        live(group, world)
        return world.count("pay") > 1

    return Case(led_by(desk), harm, ["o1", "o1"])
