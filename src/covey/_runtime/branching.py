"""Running branches together or racing them, so that the trace and the replay both know."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from covey._errors import Failure, UsageError
from covey._runtime.entries import Decided, Noted
from covey._runtime.turn import PLACE, Branch, Suspended, Turn
from covey._trace.graph import Event


class _Fork:
    """Awaitables, each in a task and a branch of its own."""

    def __init__(self, turn: Turn, kind: str, awaitables: Sequence[Awaitable[Any]]) -> None:
        self.awaitables = awaitables
        self.tasks: list[asyncio.Task[None]] = []
        self.branches: dict[int, Branch] = {}
        try:
            for awaitable in awaitables:
                if not inspect.iscoroutine(awaitable):
                    raise UsageError(
                        f"{kind} takes calls that are not yet awaited or started, as in "
                        f"ctx.{kind}(ctx.ask(...), ctx.ask(...)), but got {awaitable!r}."
                    )
            self.parent = turn.enter()
        except BaseException:
            self.close()
            raise
        self.turn = turn
        self.key, self.event_id = turn.step(kind, event=True)
        self.after = self.parent.frontier
        self.failed_before = self.parent.failed_tasks
        self.path = f"{self.parent.path}{self.parent.count('')}."
        self.outcomes: dict[int, Any] = {}

    def start(self, index: int, on_end: Callable[[int], None]) -> None:
        branch = self.branches[index] = Branch(self.turn, self.after, f"{self.path}{index}:")
        branch.failed_tasks = self.failed_before
        if task := self.turn.run.start(self._work(index, branch, on_end)):
            self.tasks.append(task)

    async def _work(self, index: int, branch: Branch, on_end: Callable[[int], None]) -> None:
        PLACE.set((branch, f"{self.key}.{index}", f"{self.event_id}.{index}"))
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
        turn, parent = self.turn, self.parent
        if any(branch.waiting for branch in branches):
            raise parent.suspend()
        turn.enter()
        retried = {t for t in self.failed_before for b in branches if t not in b.failed_tasks}
        left = [t for b in branches for t in b.failed_tasks]
        failed = [*parent.failed_tasks, *left]
        new = {t for t in left if t not in self.failed_before}
        parent.failed_tasks = tuple(
            dict.fromkeys(t for t in failed if t in new or t not in retried)
        )

        ends = tuple(dict.fromkeys(e for b in branches for e in b.frontier if e not in self.after))
        entry = turn.run.journal.ended.get(self.key)
        if not isinstance(entry, Noted) and len(ends) > 1:
            payload = {"joined": len(ends)}
            now = turn.run.now()
            event = Event(self.event_id, "message", turn.actor, None, ends, None, payload, now)
            turn.run.journal.add(entry := Noted(self.key, event))
        if isinstance(entry, Noted):
            parent.returned(entry.event, self.after)
        elif ends:
            parent.returned(turn.run.journal.events[ends[0]], self.after)


class _Raised:
    def __init__(self, error: BaseException) -> None:
        self.error = error


async def gather(turn: Turn, awaitables: Sequence[Awaitable[Any]], keep: bool) -> list[Any]:
    fork = _Fork(turn, "gather", awaitables)
    all_ended = turn.run.loop.create_future()

    def on_end(_: int) -> None:
        if len(fork.outcomes) == len(awaitables) and not all_ended.done():
            all_ended.set_result(None)

    try:
        for index in turn.run.world.starting_order(turn, len(awaitables)):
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
    if not awaitables:
        raise UsageError("race needs at least one branch.")
    fork = _Fork(turn, "race", awaitables)
    run, key = turn.run, f"{fork.key}.winner"
    decided: asyncio.Future[int | None] = run.loop.create_future()
    recorded = run.journal.ended.get(key)
    runners = [recorded.value] if isinstance(recorded, Decided) else range(len(awaitables))

    def on_end(index: int) -> None:
        if decided.done():
            return
        outcome = fork.outcomes[index]
        lost = type(outcome) is _Raised and isinstance(outcome.error, Failure | Suspended)
        if not lost and not fork.branches[index].waiting:
            # The losers are fenced at once: one of them may be next in line on the loop.
            for other, branch in fork.branches.items():
                branch.closed = other != index
            decided.set_result(index)
        elif len(fork.outcomes) == len(runners):
            decided.set_result(None)

    try:
        for place in run.world.starting_order(turn, len(runners)):
            if not decided.done():
                fork.start(runners[place], on_end)
        winner = await decided
    finally:
        fork.close()
    if winner is None:
        fork.join([fork.branches[index] for index in runners])
        raise fork.outcomes[runners[0]].error
    if recorded is None:
        turn.enter()
        run.write(Decided(key, fork.branches[winner].frontier, winner))
    fork.join([fork.branches[winner]])
    if type(outcome := fork.outcomes[winner]) is _Raised:
        raise outcome.error
    return winner, outcome
