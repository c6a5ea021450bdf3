"""A state machine of operators and accidents, against a real store and a ledger outside it.

Several "processes" share one store and one virtual clock. Each reaches the store through a
`Process`, which can die, pause or fail at any write. test_crash.py kills real ones.

For a long search: COVEY_MACHINE_STEPS=100000 pytest tests/core/test_promise_machine.py -s
"""

import asyncio
import contextlib
import os
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import Own

import covey
from covey._clock import VirtualLoop
from covey._runtime import StoreUnavailable
from covey._runtime.executor import LocalExecutor
from covey._runtime.local_service import LocalRunService
from covey._runtime.storage import lifecycle
from covey._runtime.storage import operations as op
from covey._runtime.storage.base import Storage
from covey._runtime.storage.places import PostgresAddress
from covey._runtime.storage.sqlite.storage import SQLiteStorage
from covey.testing import ScriptedModel, call
from covey.types import StoreError

STEPS = int(os.environ.get("COVEY_MACHINE_STEPS", "1500"))


async def effect(ctx, order):
    process = ctx.deps
    await asyncio.sleep(0.3)
    await process.reach_write()
    process.world.ledger.append((ctx.run_id, order))
    await process.reach_write()
    await asyncio.sleep(3 if order == "slow" else 0.3)
    return "paid"


@covey.tool(side_effecting=True)
async def pay(ctx, order: str) -> str:
    return await effect(ctx, order)


@covey.tool(side_effecting=True, approval=True)
async def wire(ctx, order: str) -> str:
    return await effect(ctx, order)


@covey.tool
async def stumble(ctx, times: int) -> None:
    ctx.deps.world.stumbles[ctx.run_id] += 1
    if ctx.deps.world.stumbles[ctx.run_id] <= times:
        raise RuntimeError("not yet")


def payer(name, *orders, tool=pay, stumbles=0, after=0):
    async def respond(ctx, message):
        await ctx.sleep(after)
        for order in orders:
            await ctx.call(tool, order=order)
        if stumbles:
            await ctx.call(stumble, times=stumbles)
        return "yes"

    return covey.agent(respond, name=name, tools=[tool, stumble])


def by_model(name, *calls, tools=()):
    def reply(request):
        return "done" if request.messages[-1].role == "tool" else list(calls)

    return covey.Agent(name, model=ScriptedModel(reply), tools=tools)


async def hedge(ctx, message):
    async def later():
        await ctx.sleep(1)
        return await ctx.ask("b", message, task="answer")

    await ctx.race(ctx.ask("a", message, task="answer"), later())
    return await ctx.ask("c", message)


async def race(ctx, message):
    await ctx.race(ctx.ask("a", message), ctx.ask("b", message))
    return await ctx.ask("c", message)


def retrying(*stages):
    return covey.Pipeline(stages, on_failure="retry")


def voters():
    return [payer("a", "1"), payer("b", "2", tool=wire)]


# Each shape's pattern and members, and the orders that a completed run of it has paid.
SHAPES = {
    "retry": (retrying("a", "b"), [payer("a", "1", "2", stumbles=1), payer("b", "3")], "1 2 3"),
    "fails": (covey.Pipeline(["a"]), [payer("a", "1", stumbles=2)], "1"),
    "approvals": (covey.RoundRobin(), [payer("a", "1", "2", tool=wire)], "1 2"),
    "vote": (covey.Voting(2), voters(), "1 2"),
    "supervisor": (
        covey.Supervisor("lead"),
        [
            by_model("lead", *(call("delegate", task="Pay", member=name) for name in "ab")),
            by_model("a", call("pay", order="1"), call("pay", order="2"), tools=[pay]),
            payer("b", "3"),
        ],
        "1 2 3",
    ),
    "handoff": (
        covey.Handoff("a"),
        [by_model("a", call("handoff", to="b")), payer("b", "1")],
        "1",
    ),
    "bids": (covey.ContractNet(bids={"a": 1, "b": 0.5}), [payer("a", "1"), payer("b", "1")], "1"),
    "hedge": (Own(hedge), [payer("a", "slow"), payer("b", "slow"), payer("c", "1")], "1 slow"),
    "late hedge": (
        Own(hedge),
        [payer("a", "1", after=1.1), payer("b", "1"), payer("c", "2")],
        "1 2",
    ),
    "race": (Own(race), [payer("a", "slow"), payer("b", "1"), payer("c", "2")], "2"),
    "nested": (
        retrying("inner", "c"),
        [covey.Group("inner", covey.Voting(2), voters()), payer("c", "3", stumbles=1)],
        "1 2 3",
    ),
}
# These differ from the others in that they wait for as long as a pause lasts.
LIMITS = covey.Limits(turn_timeout=10_000, queue_timeout=10_000)


class Process(Storage):
    """One process's way to the store. What befalls it at a write is set by `accident`."""

    def __init__(self, world):
        super().__init__()
        self.store = world.open_store()
        self.locks_expire = self.store.locks_expire
        self.world, self.service = world, LocalRunService(self, LocalExecutor())
        self.accident, self.writes_left = None, 0
        self.dead, self.awake = False, asyncio.Event()
        self.awake.set()
        self.locks, self.task, self.run_id = set(), None, None

    def group(self, shape):
        group = covey.Group(shape, *SHAPES[shape][:2], limits=LIMITS)
        group._service = self.service
        return group

    def is_in_step(self):
        return False  # as on a real loop, other tasks run while a commit is under way

    async def reach_write(self):
        self.writes_left -= 1
        if self.writes_left == 0 and self.accident == "pause":
            self.awake.clear()
        if self.writes_left == 0 and self.accident == "kill":
            await self.kill()
        await self.go_on()

    async def go_on(self):
        await asyncio.sleep(0)
        await self.awake.wait()
        if self.dead:
            raise StoreError("this process is dead")

    async def kill(self):
        self.dead = True
        self.awake.set()
        await self.lose_locks()

    async def lose_locks(self):
        while self.locks:
            await self.store.unlock(self.locks.pop())

    async def _write(self, write):
        await self.reach_write()
        if self.accident == "fail" and -4 < self.writes_left <= 0:
            raise StoreUnavailable("the disk is full")
        result = await write()
        await self.reach_write()
        return result

    async def apply(self, operation, **options):
        if not operation.writes:
            await self.go_on()
            return await self.store.apply(operation, **options)

        async def write():
            deleted = [r.id for r in operation.seen] if type(operation) is op.DeleteRuns else []
            under_way = {run_id: await self.world.under_way(run_id) for run_id in deleted}
            result = await self.store.apply(operation, **options)
            if type(operation) is op.CreateRun:
                self.world.accepted.add(result.id)
            self.world.deleted.update(deleted)
            self.world.may_still_pay.update(under_way)
            return result

        return await self._write(write)

    async def commit(self, *arguments, **options):
        return await self._write(lambda: self.store.commit(*arguments, **options))

    async def try_lock(self, name):
        await self.go_on()
        if taken := await self.store.try_lock(name):
            self.locks.add(name)
        return taken

    async def is_locked(self, name):
        return await self.store.is_locked(name)

    async def unlock(self, name):
        if name in self.locks:
            self.locks.remove(name)
            await self.store.unlock(name)


class Loop(VirtualLoop):
    def step(self, main):
        """Like `run`, but what `main` started goes on in the next step."""
        asyncio._set_running_loop(self)
        try:
            task = self.create_task(main)
            self._run_until(task)
            return task.result()
        finally:
            asyncio._set_running_loop(None)


picks = st.integers(0, 11)
accidents = st.tuples(st.sampled_from([None, "kill", "pause", "pause", "fail"]), st.integers(1, 24))


class Machine(RuleBasedStateMachine):
    tally = Counter()  # noqa: RUF012

    def __init__(self, new_store):
        super().__init__()
        self.cleanup, self.loop = contextlib.ExitStack(), Loop()
        self.open_store = self.cleanup.enter_context(new_store())
        self.ledger, self.stumbles, self.processes = [], Counter(), []
        self.shapes, self.requests, self.approved, self.answered = {}, [], set(), set()
        self.accepted, self.cancelled, self.deleted = set(), set(), set()
        # For a run that was cancelled or deleted, the orders that were paid or under way by then.
        self.may_still_pay = {}
        self.observer = Process(self)

    async def under_way(self, run_id):
        stored = await self.observer.service.read(run_id)
        calls = stored.result(None).pending if stored else []
        paid = {order for run, order in self.ledger if run == run_id}
        return paid | {each.arguments["order"] for each in calls if each.kind == "doubt"}

    def spawn(self, run_id, act, accident=(None, 0)):
        """Do `act(group, process)` in a new process, and let it get going."""
        process = Process(self)
        process.accident, process.writes_left = accident
        process.run_id = run_id

        async def main():
            with contextlib.suppress(covey.UsageError, StoreError):
                await act(process.group(self.shapes[run_id]), process)

        process.task = self.loop.create_task(main())
        self.processes.append(process)
        self.loop.step(asyncio.sleep(0.1))

    def live(self, run_id=None):
        return [p for p in self.processes if not p.task.done() and run_id in (None, p.run_id)]

    def pick(self, pick):
        return list(self.shapes)[-1 - pick % len(self.shapes)]

    def record(self, run_id):
        return self.loop.step(self.observer.service.find(run_id))

    @initialize(shape=st.sampled_from(list(SHAPES)), accident=accidents)
    def first(self, shape, accident):
        self.start(shape, None, accident)

    @precondition(lambda self: len(self.shapes.keys() - self.deleted - self.cancelled) < 3)
    @rule(
        shape=st.sampled_from(list(SHAPES)),
        conversation=st.sampled_from([None, "c"]),
        accident=accidents,
    )
    def start(self, shape, conversation, accident):
        run_id = f"r{len(self.shapes)}"
        self.shapes[run_id] = shape
        options = {"run_id": run_id, "conversation": conversation}
        self.spawn(run_id, lambda group, p: group.run("go", deps=p, **options), accident)

    @rule(seconds=st.sampled_from([0.2, 0.5, 1, 4]))
    def wait(self, seconds):
        self.loop.step(asyncio.sleep(seconds))

    @rule(pick=picks, accident=accidents)
    def resume(self, pick, accident):
        run_id = self.pick(pick)
        self.spawn(run_id, lambda group, p: group.resume(run_id, deps=p), accident)

    @rule(pick=picks, accident=accidents)
    def second_driver(self, pick, accident):
        for process in self.live(self.pick(pick)):
            self.loop.step(process.lose_locks())
            self.tally["locks lost"] += 1
        self.resume(pick, accident)

    @precondition(lambda self: self.live())
    @rule(pick=picks, what=st.sampled_from(["kill", "pause", "wake", "wake"]))
    def signal(self, pick, what):
        process = self.live()[pick % len(self.live())]
        if what == "kill":
            self.loop.step(process.kill())
        elif what == "wake":
            process.awake.set()
        elif not process.dead:
            process.awake.clear()

    @rule(pick=picks, accident=accidents)
    def answer(self, pick, accident):
        run_id = self.pick(pick)
        record = self.record(run_id)
        if record is None or record.status != "waiting":
            return
        pending = self.loop.step(self.observer.service.get(run_id)).result(None).pending
        request = pending[pick % len(pending)]
        order = run_id, request.arguments["order"]
        if request.kind == "approval":
            self.approved.add(order)
            act = lambda group, p: group.approve(run_id, request.id, deps=p)  # noqa: E731
        elif order in self.ledger or not self.live(run_id):
            # Nobody can truly say "not done" while a stalled process may be inside the call.
            verdict = {"done": True, "result": "paid"} if order in self.ledger else {"done": False}
            act = lambda group, p: group.resolve(run_id, request.id, deps=p, **verdict)  # noqa: E731
        else:
            return
        self.tally[request.kind] += 1
        self.requests.append((run_id, act))
        self.spawn(run_id, act, accident)

    @precondition(lambda self: self.requests)
    @rule(pick=picks)
    def answer_again(self, pick):
        """Someone follows an old link. Unless its request is still open, it must settle nothing."""
        self.spawn(*self.requests[pick % len(self.requests)])

    @rule(pick=picks)
    def cancel(self, pick):
        run_id = self.pick(pick)
        with contextlib.suppress(covey.UsageError):
            self.loop.step(self.observer.service.cancel(run_id))
            self.cancelled.add(run_id)
            self.may_still_pay.setdefault(run_id, self.loop.step(self.under_way(run_id)))

    @rule(accident=accidents)
    def prune(self, accident):
        options = {"older_than": None, "keep": 0, "group": None}
        self.spawn(self.pick(0), lambda _, p: p.service.prune(**options), accident)

    @rule(pick=picks, force=st.booleans(), accident=accidents)
    def delete(self, pick, force, accident):
        run_id = self.pick(pick)
        self.spawn(run_id, lambda _, p: p.service.delete([run_id], force=force), accident)

    @invariant()
    def no_effect_is_doubled(self):
        assert [order for order, count in Counter(self.ledger).items() if count > 1] == [], "twice"

    @invariant()
    def nothing_is_paid_without_leave(self):
        for run_id, order in self.ledger:
            assert order in self.may_still_pay.get(run_id, [order]), "begun after its run's end"
            shape = self.shapes[run_id]
            if shape == "approvals" or (shape in ("vote", "nested") and order == "2"):
                assert (run_id, order) in self.approved, "never approved"

    @invariant()
    def runs_are_as_people_left_them(self):
        self.tally["steps"] += 1

        async def look():
            """At one instant, since other processes go on while the loop runs."""
            return await self.observer.service.list_runs(), self.accepted - self.deleted

        runs, expected = self.loop.step(look())
        status = {run.id: run.status for run in runs}
        assert status.keys() == expected
        assert {status.get(run_id, "cancelled") for run_id in self.cancelled} <= {"cancelled"}
        for process in self.processes:
            if process.task.done():
                process.task.result()  # Any error but a refusal is a fault.
        self.processes = self.live()

    def finish(self, run_id):
        """With no more accidents, a run that was accepted comes to its end."""
        for _ in range(12):
            if (status := self.record(run_id).status) == "completed":
                paid = {order for run, order in self.ledger if run == run_id}
                assert paid >= set(SHAPES[self.shapes[run_id]][2].split())
                self.tally["completed"] += 1
                return
            pick = list(reversed(self.shapes)).index(run_id)
            (self.answer if status == "waiting" else self.resume)(pick, (None, 0))
            self.settle()
        raise AssertionError(f"{run_id} is stuck: {self.record(run_id)}")

    def settle(self):
        for process in self.live():
            process.accident = None
            process.awake.set()
        for _ in range(100):
            if self.live():
                self.wait(2)
        assert not self.live()

    def teardown(self):
        try:
            self.settle()
            for run_id in sorted(self.accepted - self.deleted - self.cancelled):
                self.finish(run_id)
            self.no_effect_is_doubled()
            self.nothing_is_paid_without_leave()
            self.tally.update(effects=len(self.ledger), cancelled=len(self.cancelled))
            self.tally.update(deleted=len(self.deleted))
        finally:
            self.loop.run(asyncio.sleep(0))
            self.cleanup.close()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def new_store(request):
    """Each use makes an empty store, and gives the function by which a process opens it."""

    @contextlib.contextmanager
    def on_sqlite():
        in_memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
        with tempfile.TemporaryDirectory(dir=in_memory) as folder:
            yield lambda: SQLiteStorage(Path(folder, "state.db"))

    @contextlib.contextmanager
    def on_postgres():
        from covey._runtime.storage.postgres.storage import PostgresStorage

        url = server.empty_store()
        yield lambda: PostgresStorage(PostgresAddress(url))

    server = request.param == "postgres" and request.getfixturevalue("postgres")
    return on_postgres if server else on_sqlite


def search(new_store, steps, phases=(Phase.generate,)):
    Machine.tally.clear()
    options = settings(
        max_examples=25,
        stateful_step_count=30,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    number = int(os.environ.get("COVEY_MACHINE_SEED", "0"))
    while Machine.tally["steps"] < steps:
        run_state_machine_as_test(seed(number)(lambda: Machine(new_store)), settings=options)
        number += 1
    return Machine.tally


@pytest.mark.timeout(max(180, STEPS // 10))
def test_no_operator_or_accident_doubles_an_effect_or_brings_a_run_back(new_store):
    tally = search(new_store, STEPS)
    print(dict(tally))
    reached = ("effects", "completed", "cancelled", "deleted", "doubt", "approval", "locks lost")
    assert all(tally[each] for each in reached)


def test_the_machine_notices_a_store_that_does_not_check_the_epoch(new_store, monkeypatch):
    refusal_of = lifecycle.refusal_of

    def any_epoch_will_do(*arguments):
        reason = refusal_of(*arguments)
        return None if reason == "taken over" else reason

    monkeypatch.setattr(lifecycle, "refusal_of", any_epoch_will_do)
    with pytest.raises(AssertionError, match="twice"):
        search(new_store, 5000)
