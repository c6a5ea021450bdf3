"""Watching a turn for signs of life, and saying when its member is gone."""

import asyncio
from collections.abc import Callable

from covey._detectors.monitor import Liveness, monitor_for
from covey._runtime.definitions.turn import TurnInfo
from covey._runtime.engine.deadlines import RunClock
from covey._runtime.executor import Executor


class Heartbeat:
    """Heartbeats come only from the work. The timer here just looks at them.

    Args:
        allowed_silence: Gives the seconds for which the member now has a reason to be silent.
        on_gone: Is told, once, for how long a member that is taken to be gone was silent.
    """

    def __init__(
        self,
        turn: TurnInfo,
        liveness: Liveness,
        clock: RunClock,
        executor: Executor,
        allowed_silence: Callable[[], float],
        on_gone: Callable[[float], None],
    ) -> None:
        self._turn = turn
        self._clock = clock
        self._executor = executor
        self._allowed_silence = allowed_silence
        self._on_gone = on_gone
        self._interval = liveness.interval
        self._monitor = monitor_for(liveness, self._probe)
        self._learned = self._heard = clock.time()
        self._probes: list[asyncio.Task[None]] = []
        self._monitor.heartbeat(turn.actor, now=self._heard)
        self._timer = clock.loop.call_later(self._interval, self._check)

    def _is_heard(self) -> bool:
        scheduler = self._executor.scheduler
        return scheduler is None or scheduler.hears(self._turn)

    def beat(self) -> None:
        if not self._is_heard():
            return
        now = self._heard = self._clock.time()
        # A burst, such as a stream's chunks, would teach the detector an absurd pace.
        if now - self._learned < self._interval:
            self._monitor.answered(self._turn.actor, now=now)
        else:
            self._learned = now
            self._monitor.heartbeat(self._turn.actor, now=now)

    def _check(self) -> None:
        now = self._clock.time()
        excused = now - self._heard < self._allowed_silence() and self._is_heard()
        if not self._monitor.check(now=now) or excused:
            self._timer = self._clock.loop.call_later(self._interval, self._check)
        else:
            self._on_gone(now - self._heard)

    def _probe(self, _: str) -> None:
        """A member in this process cannot be asked. It gets the same time to show a sign."""
        if self._turn.agent.is_remote:
            self._probes = [task for task in self._probes if not task.done()]
            self._probes.append(self._clock.loop.create_task(self._ask_remote()))

    async def _ask_remote(self) -> None:
        if await self._executor.probe(self._turn):
            self._heard = self._clock.time()
            self._monitor.answered(self._turn.actor, now=self._heard)

    def stop(self) -> None:
        self._timer.cancel()
        for task in self._probes:
            task.cancel()
