"""The virtual loop, watching for runs that wait for ever or never end."""

import asyncio
import contextlib
import contextvars
import inspect
import linecache
import logging
from collections.abc import Coroutine, Iterator
from pathlib import Path
from types import CoroutineType, FrameType
from typing import Any, NoReturn, TypeVar

from covey._clock import Deadlock, Spinning, VirtualLoop
from covey._runtime import TurnView, is_deadline
from covey._watchdog import is_users_frame
from covey.sim._faults import SILENCES
from covey.sim._world import SimWorld

T = TypeVar("T")

_MOST_SHOWN = 8

# The running code's drive, and after it a mark for each task that was started on the way here.
TASK_PATH: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("path", default=())


def _is_outside_a_simulation(record: logging.LogRecord) -> bool:
    """A warning about a simulated outage would read like one about a real store."""
    return record.levelno < logging.WARNING or not isinstance(asyncio._get_running_loop(), SimLoop)


logging.getLogger("covey").addFilter(_is_outside_a_simulation)


class SimLoop(VirtualLoop):
    def __init__(self, world: SimWorld, now: float, max_waits: int) -> None:
        super().__init__(now, max_steps_at_once=20 * max_waits)
        self._world = world
        self._max_waits = self._waits_left = max_waits
        self._tasks_of: dict[object, list[asyncio.Task[Any]]] = {}

    def create_task(self, coro: Coroutine[Any, Any, T], **options: Any) -> asyncio.Task[T]:
        path = TASK_PATH.get()
        if path and type(coro) is CoroutineType and options.get("context") is None:
            options["context"] = context = contextvars.copy_context()
            context.run(TASK_PATH.set, (*path, object()))
        task = super().create_task(coro, **options)
        if path and (own := self._tasks_of.get(path[0])) is not None:
            own.append(task)
        return task

    async def drive(self, body: Coroutine[Any, Any, T]) -> T:
        """Await one drive of a run, and then stop what it left running, as its exit would.

        So a call that is still under way never lands after a person has said that it did not.
        """
        mark = object()
        self._tasks_of[mark], self._waits_left = [], self._max_waits
        token = TASK_PATH.set((mark,))
        try:
            return await body
        finally:
            for task in self._tasks_of.pop(mark):
                task.cancel()
            with contextlib.suppress(ValueError):  # a dropped coroutine ends in another context
                TASK_PATH.reset(token)

    def skip(self, seconds: float) -> bool:
        """It counts as a wait. One that a cancellation or a member's fault may strike is real."""
        task = asyncio.current_task()
        if task is None or task.cancelling() or self._world.watched_turns or self._waits_left <= 0:
            return False
        is_skipped = seconds > 0 and super().skip(seconds)
        self._waits_left -= is_skipped
        return is_skipped

    def refuse(self, what: str) -> NoReturn:
        self._world.guard.refuse(what)

    def on_idle(self) -> None:
        first = self.next_timer()
        if first is None:
            raise Deadlock(self._who_waits())
        if not is_deadline(first):
            self._waits_left -= 1
            if self._waits_left < 0:
                raise Spinning(
                    f"it was still going after {self._max_waits:,} waits: {self._who_waits()}"
                )
        elif self._world.standstill is None and self._only_deadlines_can_help():
            self._world.standstill = self._who_waits()

    def _only_deadlines_can_help(self) -> bool:
        """And no fault or failure explains why."""
        world = self._world
        if any(fault.name in SILENCES for fault in world.faults.fired):
            return False
        if not all(map(is_deadline, self.timers())):
            return False
        events = (e for root in self._live_roots() for e in root.journal.events.values())
        return not any(e.kind == "agent_result" and e.status != "ok" for e in events)

    def _live_roots(self) -> list[TurnView]:
        return [root for root in self._world.roots.values() if not root.is_over]

    def _who_waits(self) -> str:
        waits = dict.fromkeys(wait for root in self._live_roots() for wait in _waits_of(root))
        return "; ".join(list(waits)[:_MOST_SHOWN]) or "every task is waiting"


def _waits_of(turn: TurnView) -> Iterator[str]:
    actor = turn.info.actor
    for child in turn.children:
        yield f"{actor} waits for {child.info.actor}"
        yield from _waits_of(child)
    if not turn.children and turn.task is not None:
        if frame := next(filter(is_users_frame, reversed(list(_frames(turn.task)))), None):
            file, line = frame.f_code.co_filename, frame.f_lineno
            source = linecache.getline(file, line).strip()
            yield f"{actor} waits at {Path(file).name}:{line}{source and f' (`{source}`)'}"


def _frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """From a task's outermost frame to the one that it is suspended in. They go into a message."""
    waiting: Any = task.get_coro()
    waiting = getattr(waiting, "body", waiting)
    while frame := getattr(waiting, "cr_frame", None) or getattr(waiting, "gi_frame", None):
        yield frame
        inner = getattr(waiting, "cr_await", None) or getattr(waiting, "gi_yieldfrom", None)
        # A wrapper that drives a coroutine by hand holds it in a variable.
        held = (value for value in frame.f_locals.values() if inspect.iscoroutine(value))
        waiting = inner or (hasattr(waiting, "gi_frame") and next(held, None))
