"""The virtual loop, watching for runs that wait for ever or never end."""

import asyncio
import inspect
import linecache
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from covey._clock import Deadlock, Spinning, VirtualLoop
from covey._runtime import TurnView, is_deadline
from covey._watchdog import is_users_frame
from covey.sim._faults import SILENCES
from covey.sim._world import SimWorld

_MOST_SHOWN = 8


class SimLoop(VirtualLoop):
    def __init__(self, world: SimWorld, now: float, max_waits: int) -> None:
        super().__init__(now, max_steps_at_once=20 * max_waits)
        self._world = world
        self._max_waits = self._waits_left = max_waits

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
        events = world.journal.events.values() if world.journal else ()
        return not any(e.kind == "agent_result" and e.status != "ok" for e in events)

    def _who_waits(self) -> str:
        waits = dict.fromkeys(_waits_of(self._world.root) if self._world.root else ())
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
