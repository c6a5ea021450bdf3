"""Watching a turn for signs of life, and ending it when its member is gone."""

from __future__ import annotations

import asyncio
import math
from typing import TYPE_CHECKING

from covey._detectors.monitor import Liveness
from covey._errors import Failure

if TYPE_CHECKING:
    from covey._runtime.turn import Turn

SUSPECTED = "SUSPECTED"


class Pulse:
    """Heartbeats come only from the work. The timer here just looks at them."""

    def __init__(self, turn: Turn, liveness: Liveness) -> None:
        self.patience = liveness.patience
        self._turn = turn
        self._loop = turn.run.loop
        self._interval = liveness.interval
        self._monitor = liveness._monitor(self._probe)
        self._learned = self._heard = self._loop.time()
        # For each call under way, how long it may be silent by its own rules.
        self._allowances: dict[object, float] = {}
        self._probes: list[asyncio.Task[None]] = []
        self._monitor.heartbeat(turn.actor, now=self._heard)
        self._timer = self._loop.call_later(self._interval, self.check)

    def beat(self) -> None:
        if self._turn.over or not self._turn.run.world.hears(self._turn):
            return
        now = self._heard = self._loop.time()
        # A burst, such as a stream's chunks, would teach the detector an absurd pace.
        if now - self._learned < self._interval:
            self._monitor.answered(self._turn.actor, now=now)
        else:
            self._learned = now
            self._monitor.heartbeat(self._turn.actor, now=now)

    def allow(self, call: object, seconds: float) -> None:
        if not self._turn.agent._is_remote:  # which can be asked, so its silence has no excuse
            self._allowances[call] = seconds

    def release(self, call: object) -> None:
        self._allowances.pop(call, None)

    def check(self) -> None:
        turn, now = self._turn, self._loop.time()
        allowed = math.inf if turn.children else max(self._allowances.values(), default=0)
        # A member that waits for a call which is not yet overdue has a reason to be silent.
        excused = now - self._heard < allowed and turn.run.world.hears(turn)
        if not self._monitor.check(now=now) or excused:
            self._timer = self._loop.call_later(self._interval, self.check)
            return
        doing = f", while waiting for {turn.doing}" if turn.doing else ""
        reason = f"it is taken to be gone: no sign of life for {now - self._heard:.0f} s{doing}"
        turn.finish(Failure(reason, SUSPECTED, turn.actor))

    def _probe(self, _: str) -> None:
        """A member in this process cannot be asked. It gets the same time to show a sign."""
        if self._turn.agent._is_remote:
            self._probes = [task for task in self._probes if not task.done()]
            self._probes.append(self._loop.create_task(self._ask_remote()))

    async def _ask_remote(self) -> None:
        if await self._turn.run.world.probe(self._turn):
            self._heard = self._loop.time()
            self._monitor.answered(self._turn.actor, now=self._heard)

    def stop(self) -> None:
        self._timer.cancel()
        for task in self._probes:
            task.cancel()
