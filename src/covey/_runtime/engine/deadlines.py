"""The clock that members' time is measured on, and deadlines on it."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from covey import _clock
from covey._errors import Failure
from covey._watchdog import Timed, run_under

T = TypeVar("T")


class RunClock:
    """The loop's time, less the time in which the store was unavailable.

    The runs of one store on one loop share a clock. It never goes backwards, and it is stopped
    only a moment at a time, so code that blocks the loop cannot keep it stopped.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.wall_time = _clock.wall_clock()
        # Seconds that do not count, up to the loop time at which the clock goes on.
        self.lost = 0.0
        self._stopped_until = -math.inf

    def time(self) -> float:
        now = self.loop.time()
        return (now if now > self._stopped_until else self._stopped_until) - self.lost

    def stop_for(self, seconds: float) -> None:
        now = self.loop.time()
        if now + seconds > self._stopped_until:
            self.lost += now + seconds - max(now, self._stopped_until)
            self._stopped_until = now + seconds

    async def wait_for(self, task: asyncio.Task[Any], seconds: float) -> None:
        """Until the task is done or `seconds` have passed. It neither cancels it nor raises."""
        end = self.time() + seconds
        while True:
            lost = self.lost
            await _clock.until_done(task, seconds)
            if task.done() or self.lost == lost or (seconds := end - self.time()) <= 0:
                return


class Deadline:
    """When some work must end. It is `over` once nobody waits for that work any longer."""

    __slots__ = ("at", "clock", "over")

    def __init__(self, clock: RunClock, seconds: float) -> None:
        self.clock = clock
        self.at = clock.time() + seconds
        self.over = False

    def seconds_left(self) -> float:
        return self.at - self.clock.time()


class TurnDeadline(Deadline):
    """A deadline that can be paused, and that calls back when it passes. It starts paused."""

    __slots__ = ("_left", "_on_expiry", "_timer")

    def __init__(self, clock: RunClock, seconds: float) -> None:
        self.clock = clock
        self.at = math.inf
        self.over = False
        self._left = seconds
        self._on_expiry: Callable[[], None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def has_passed(self) -> bool:
        return self.at != math.inf and self.clock.time() > self.at

    def resume(self) -> None:
        self.at = self.clock.time() + self._left
        if self._on_expiry is not None:
            self._set_timer()

    def pause(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._left, self.at = self.seconds_left(), math.inf

    def call_on_expiry(self, callback: Callable[[], None]) -> None:
        """A turn that never waits needs no timer, so it is set only now."""
        self._on_expiry = callback
        self._set_timer()

    def close(self) -> None:
        self.over = True
        self._on_expiry = None
        if self._timer is not None:
            self._timer.cancel()

    def _set_timer(self) -> None:
        if self.at != math.inf and not self.over:
            lost = self.clock.lost
            self._timer = self.clock.loop.call_at(self.at + lost, self._fire, lost)

    def _fire(self, lost_before: float) -> None:
        if self.clock.lost != lost_before:
            self._set_timer()
        elif self._on_expiry is not None:
            self._on_expiry()


class RunningWork:
    """The deadlines of all of a run's code that is running, which the watchdog enforces."""

    def __init__(self, clock: RunClock) -> None:
        self._clock = clock
        self.deadlines: dict[Timed, None] = {}

    def under(self, deadline: Deadline, body: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Await users' code, in a task of its own, so that it can be interrupted or dropped."""
        return run_under(deadline, body, self.deadlines)

    async def within(self, seconds: float, body: Coroutine[Any, Any, T], what: str) -> T:
        """Await `body` under a deadline that holds even if it will not be cancelled."""
        deadline = Deadline(self._clock, seconds)

        async def work() -> tuple[Any, BaseException | None]:
            try:
                return await self.under(deadline, body), None
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                return None, error

        task = self._clock.loop.create_task(work())
        try:
            await self._clock.wait_for(task, seconds)
        finally:
            deadline.over = True
            task.cancel()
            if inspect.getcoroutinestate(body) == inspect.CORO_CREATED:  # and now it never starts
                body.close()
        if not task.done() or deadline.seconds_left() < 0:
            raise Failure(f"{what} timed out after {seconds:g} s", "TIMEOUT")
        value: T
        value, error = task.result()
        if error is not None:
            raise error
        return value
