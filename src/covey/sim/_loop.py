"""The virtual loop, watching for runs that wait for ever or never end."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from covey._clock import Deadlock, Spinning, VirtualLoop
from covey._runtime.pulse import Pulse
from covey._runtime.turn import Turn
from covey.sim._faults import SILENCES

if TYPE_CHECKING:
    from covey.sim._world import SimWorld

_DEADLINES = (Turn._expire, Pulse.check)
_MOST_SHOWN = 8


class SimLoop(VirtualLoop):
    def __init__(self, world: SimWorld, now: float, max_waits: int) -> None:
        super().__init__(now, max_steps_at_once=20 * max_waits)
        self._world = world
        self._max_waits = self._waits_left = max_waits

    def refuse(self, what: str) -> NoReturn:
        self._world.guard.refuse(what)

    def on_idle(self) -> None:
        if not self._timers:
            raise Deadlock(self._who_waits())
        if getattr(self._timers[0][2].callback, "__func__", None) not in _DEADLINES:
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
        if any(fault.name in SILENCES for fault in world.dice.fired):
            return False
        for _, _, timer in self._timers:
            if timer.callback and getattr(timer.callback, "__func__", None) not in _DEADLINES:
                return False
        events = world.run.journal.events.values() if world.run else ()
        return not any(e.kind == "agent_result" and e.status != "ok" for e in events)

    def _who_waits(self) -> str:
        waits: dict[str, None] = {}
        for task in self.tasks:
            turn, frame = None, None
            for each in () if task.done() else _frames(task.get_coro()):
                if each.f_code.co_name == "_work" and (owner := each.f_locals.get("self")):
                    turn = owner if isinstance(owner, Turn) else getattr(owner, "turn", turn)
                elif not each.f_globals.get("__name__", "").startswith(("covey.", "asyncio.")):
                    frame = each
                elif each.f_code is Turn.play.__code__ and turn is not None:
                    waits[f"{turn.actor} waits for {each.f_locals['self'].actor}"] = None
                    turn = None
                elif each.f_code.co_name in ("gather", "race"):
                    turn = None  # its branches speak for it
            if turn is not None and frame is not None:
                file, line = frame.f_code.co_filename, frame.f_lineno
                source = linecache.getline(file, line).strip()
                where = f"{os.path.split(file)[1]}:{line}"
                waits[f"{turn.actor} waits at {where}{source and f' (`{source}`)'}"] = None
        return "; ".join(list(waits)[:_MOST_SHOWN]) or "every task is waiting"


def _frames(waiting: Any) -> Iterator[FrameType]:
    """From a task's outermost frame to the one that it is suspended in."""
    waiting = getattr(waiting, "body", waiting)
    while frame := getattr(waiting, "cr_frame", None) or getattr(waiting, "gi_frame", None):
        yield frame
        inner = getattr(waiting, "cr_await", None) or getattr(waiting, "gi_yieldfrom", None)
        # covey's own wrappers drive their `body` by hand.
        waiting = inner or (hasattr(waiting, "gi_frame") and frame.f_locals.get("body"))
