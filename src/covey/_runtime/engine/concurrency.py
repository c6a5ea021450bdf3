"""Running branches together or racing them, so that the trace and the replay both know."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from covey._errors import Failure, UsageError
from covey._runtime.engine.recorder import Suspended
from covey._runtime.engine.steps import Step
from covey._runtime.engine.turn import POSITION, Branch, Turn
from covey._runtime.journal.entries import Decided, Noted
from covey._trace.graph import Event


class _Raised:
    def __init__(self, error: BaseException) -> None:
        self.error = error


class _Fork:
    """Awaitables, each in a task and a branch of its own."""

    def __init__(self, turn: Turn, kind: str, awaitables: Sequence[Awaitable[Any]]) -> None:
        self.awaitables = awaitables
        self.tasks: list[asyncio.Task[None]] = []
        self.branches: dict[int, Branch] = {}
        self.outcomes: dict[int, Any] = {}
        try:
            for awaitable in awaitables:
                if not inspect.iscoroutine(awaitable):
                    raise UsageError(
                        f"{kind} takes calls that are not yet awaited or started, as in "
                        f"ctx.{kind}(ctx.ask(...), ctx.ask(...)), but got {awaitable!r}."
                    )
            self.step = Step(turn, kind, has_event=True)
        except BaseException:
            self.close()
            raise
        parent = self.step.branch
        self.failed_before = parent.failed
        self.path = f"{parent.path}{parent.count('')}."

    def starting_order(self, count: int) -> Iterable[int]:
        turn = self.step.turn
        scheduler = turn.run.executor.scheduler
        return range(count) if scheduler is None else scheduler.starting_order(turn.info, count)

    def start(self, index: int, on_end: Callable[[int], None]) -> None:
        turn = self.step.turn
        branch = self.branches[index] = Branch(turn, self.step.after, f"{self.path}{index}:")
        branch.failed = self.failed_before
        if task := turn.run.start(self._work(index, branch, on_end)):
            self.tasks.append(task)

    async def _work(self, index: int, branch: Branch, on_end: Callable[[int], None]) -> None:
        POSITION.set((branch, f"{self.step.key}.{index}", f"{self.step.event_id}.{index}"))
        try:
            self.outcomes[index] = await self.awaitables[index]
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            self.outcomes[index] = _Raised(error)
        on_end(index)

    def close(self) -> None:
        for branch in self.branches.values():
            branch.closed = True
        for task in self.tasks:
            task.cancel()
        for awaitable in self.awaitables:
            if inspect.iscoroutine(awaitable) and not (
                awaitable.cr_suspended or awaitable.cr_running
            ):
                awaitable.close()

    def join(self, branches: Sequence[Branch]) -> None:
        """Give the parent what these branches came to: their last events and their failed asks."""
        step, parent = self.step, self.step.branch
        if any(branch.suspended for branch in branches):
            raise parent.suspend()
        step.turn.enter()
        retried = {ask for ask in self.failed_before for b in branches if ask not in b.failed}
        left = [ask for branch in branches for ask in branch.failed]
        new = {ask for ask in left if ask not in self.failed_before}
        parent.failed = tuple(
            dict.fromkeys(a for a in (*parent.failed, *left) if a in new or a not in retried)
        )

        run, actor = step.turn.run, step.turn.info.actor
        ends = tuple(dict.fromkeys(e for b in branches for e in b.frontier if e not in step.after))

        def joining() -> Noted:
            payload, now = {"joined": len(ends)}, run.clock.wall_time()
            event = Event(step.event_id, "message", actor, None, ends, None, payload, now)
            return Noted(step.key, event)

        if len(ends) > 1 or step.recorded():
            parent.returned(step.remember(joining).event, step.after)
        elif ends:
            parent.returned(run.journal.events[ends[0]], step.after)


async def gather(turn: Turn, awaitables: Sequence[Awaitable[Any]], keep: bool) -> list[Any]:
    fork = _Fork(turn, "gather", awaitables)
    all_ended = turn.run.clock.loop.create_future()

    def on_end(_: int) -> None:
        if len(fork.outcomes) == len(awaitables) and not all_ended.done():
            all_ended.set_result(None)

    try:
        for index in fork.starting_order(len(awaitables)):
            fork.start(index, on_end)
        if awaitables:
            await all_ended
    except BaseException:
        fork.close()
        raise
    fork.join([fork.branches[index] for index in range(len(awaitables))])
    results = [fork.outcomes[index] for index in range(len(awaitables))]
    for index, result in enumerate(results):
        if type(result) is _Raised:
            if not (keep and isinstance(result.error, Failure)):
                raise result.error
            results[index] = result.error
    return results


async def race(turn: Turn, awaitables: Sequence[Awaitable[Any]]) -> tuple[int, Any]:
    """Once the winner is recorded, a replay runs that branch alone."""
    if not awaitables:
        raise UsageError("race needs at least one branch.")
    fork = _Fork(turn, "race", awaitables)
    winner_step, losers_step = fork.step.part(".winner"), fork.step.part(".losers")
    recorded = winner_step.inherit().recorded()
    if isinstance(losers := losers_step.recorded(), Decided):
        for step in losers.value:
            turn.run.identity.skip(step, turn.info.key)
    runners = [recorded.value] if isinstance(recorded, Decided) else range(len(awaitables))
    if turn.raced is None:
        turn.raced = []
    first_step = len(turn.raced)

    winner = await _first_to_succeed(fork, runners)
    if winner is None:
        fork.join([fork.branches[index] for index in runners])
        raise fork.outcomes[runners[0]].error
    branch = fork.branches[winner]
    if not isinstance(recorded, Decided):
        turn.enter()
        # A replay will not come to the losers' side effects, and must not take that for a change.
        lost = [
            step
            for path, step in turn.raced[first_step:]
            if path.startswith(fork.path) and not path.startswith(branch.path)
        ]
        if lost:
            losers_step.remember(lambda: Decided(losers_step.key, branch.frontier, lost))
        winner_step.remember(lambda: Decided(winner_step.key, branch.frontier, winner))
        await turn.run.recorder.flush()
    fork.join([branch])
    if type(outcome := fork.outcomes[winner]) is _Raised:
        raise outcome.error
    return winner, outcome


async def _first_to_succeed(fork: _Fork, runners: Sequence[int]) -> int | None:
    decided: asyncio.Future[int | None] = fork.step.turn.run.clock.loop.create_future()

    def on_end(index: int) -> None:
        if decided.done():
            return
        outcome = fork.outcomes[index]
        lost = type(outcome) is _Raised and isinstance(outcome.error, Failure | Suspended)
        if not lost and not fork.branches[index].suspended:
            # The losers are fenced at once: one of them may be next in line on the loop.
            for other, branch in fork.branches.items():
                branch.closed = other != index
            decided.set_result(index)
        elif len(fork.outcomes) == len(runners):
            decided.set_result(None)

    try:
        for place in fork.starting_order(len(runners)):
            if not decided.done():
                fork.start(runners[place], on_end)
        return await decided
    finally:
        fork.close()
