"""Virtual time: a small event loop that jumps to the next timer instead of waiting for it."""

from __future__ import annotations

import asyncio
import contextvars
import heapq
import logging
import math
import sys
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import msgspec

from covey._errors import CoveyError

T = TypeVar("T")

# Where virtual wall time starts: 2030-01-01 00:00 UTC.
EPOCH = 1_893_456_000.0

# Rounds of cancelling before a task that keeps swallowing its cancellation is left behind.
_CANCEL_ROUNDS = 4
_STEPS_PER_ROUND = 100_000

# Set under another framework's loop, which sends every plain function to an executor. Such a job
# then runs on the loop, where any I/O of its own is refused like the rest.
THREADS_IN_PLACE = contextvars.ContextVar("threads_in_place", default=False)

_log = logging.getLogger("covey")


class Deadlock(CoveyError):
    """Every task is waiting and no timer is set."""


class Spinning(CoveyError):
    """Tasks keep running without ever letting virtual time pass."""


class RealIO(CoveyError):
    """Code on virtual time reached for a socket, a subprocess or a thread."""


class _Handle(msgspec.Struct, eq=False):
    callback: Callable[..., object] | None
    args: tuple[Any, ...]
    context: contextvars.Context
    due: float = 0

    def when(self) -> float:
        return self.due

    def cancel(self) -> None:
        self.callback = None
        self.args = ()

    def cancelled(self) -> bool:
        return self.callback is None


class _Task(asyncio.Task[Any]):
    """Task groups and `asyncio.wait` keep tasks in sets, whose order must not be by address."""

    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        return self.number


if TYPE_CHECKING:
    # Only the scheduling half of the loop interface exists here, with lighter handles.
    _LoopBase = object
else:
    _LoopBase = asyncio.AbstractEventLoop


class VirtualLoop(_LoopBase):
    """Runs ready callbacks in order, then moves the clock to the earliest timer.

    Timers that tie fire in the order they were set, so a run repeats exactly in any process.
    """

    def __init__(self, now: float = 0.0, *, max_steps_at_once: int = 5_000_000) -> None:
        self.now = now
        self.tasks: list[asyncio.Task[Any]] = []
        self._max_steps_at_once = max_steps_at_once
        self._ready: deque[_Handle] = deque()
        self._timers: list[tuple[float, int, _Handle]] = []
        self._timers_set = 0
        self._tasks_made = 0
        self._task_factory: Callable[..., asyncio.Task[Any]] | None = None
        self._exception_handler: Callable[..., object] | None = None
        self._sweep_at = 64
        self._closed = False
        self._closing_generators: list[asyncio.Task[None]] = []

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """Run `main` to its end, then cancel whatever it left behind."""
        outer, outer_hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(None, self._close_generator)
        asyncio._set_running_loop(cast(asyncio.AbstractEventLoop, self))
        try:
            task = self.create_task(main)
            self._run_until(task)
            while self._closing_generators:
                self._run_until(self._closing_generators.pop())
            return task.result()
        finally:
            try:
                self._cancel_leftovers()
            finally:
                self._closed = True
                asyncio._set_running_loop(outer)
                sys.set_asyncgen_hooks(*outer_hooks)

    def _close_generator(self, generator: AsyncGenerator[Any]) -> None:
        """One that was dropped half way, as by `break`, may need to await as it cleans up."""

        async def close() -> None:
            await generator.aclose()

        if not self._closed:
            self._closing_generators.append(self.create_task(close()))

    def _run_until(self, task: asyncio.Task[Any]) -> None:
        ready, timers = self._ready, self._timers
        steps_left = self._max_steps_at_once
        while not task.done():
            steps_left -= self._run_ready(min(steps_left, 1000))
            if steps_left <= 0:
                raise Spinning(
                    f"{self._max_steps_at_once:,} steps ran while no virtual time passed. "
                    "Something polls in a loop; make it sleep."
                )
            if ready or task.done():
                continue
            while timers and timers[0][2].callback is None:
                heapq.heappop(timers)
            self.on_idle()
            if timers[0][0] > self.now:
                self.now = timers[0][0]
                steps_left = self._max_steps_at_once
            while timers and timers[0][0] <= self.now:
                ready.append(heapq.heappop(timers)[2])

    def _run_ready(self, most: int) -> int:
        ready = self._ready
        for step in range(most):
            if not ready:
                return step
            handle = ready.popleft()
            if handle.callback is not None:
                handle.context.run(handle.callback, *handle.args)
        return most

    def skip(self, seconds: float) -> bool:
        """Move the clock on at once, if nothing else would happen while the caller slept so long.

        That saves suspending and resuming every coroutine in the running task's chain of awaits.
        """
        timers, until = self._timers, self.now + seconds
        while timers and timers[0][2].callback is None:
            heapq.heappop(timers)
        if self._ready or (timers and timers[0][0] <= until) or until == math.inf:
            return False
        self.now = until
        return True

    def on_idle(self) -> None:
        """Nothing is ready, so the clock is about to move to the first timer."""
        if not self._timers:
            raise Deadlock("Every task is waiting, and no timer is set that could wake one.")

    def next_timer(self) -> Callable[..., object] | None:
        """While idle: the callback of the first timer."""
        return self._timers[0][2].callback if self._timers else None

    def timers(self) -> list[Callable[..., object]]:
        """The callbacks of all timers that are set."""
        return [timer.callback for _, _, timer in self._timers if timer.callback]

    def _cancel_leftovers(self) -> None:
        for _ in range(_CANCEL_ROUNDS):
            left = [task for task in self.tasks if not task.done()]
            if not left:
                break
            for task in left:
                task.cancel()
            self._run_ready(_STEPS_PER_ROUND)
        self.tasks.clear()
        self._ready.clear()
        self._timers.clear()

    def time(self) -> float:
        return self.now

    def call_soon(
        self,
        callback: Callable[..., object],
        *args: Any,
        context: contextvars.Context | None = None,
    ) -> _Handle:
        handle = _Handle(callback, args, contextvars.copy_context() if context is None else context)
        self._ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_at(
        self,
        when: float,
        callback: Callable[..., object],
        *args: Any,
        context: contextvars.Context | None = None,
    ) -> _Handle:
        context = contextvars.copy_context() if context is None else context
        handle = _Handle(callback, args, context, when)
        if when != math.inf:
            self._timers_set += 1
            heapq.heappush(self._timers, (when, self._timers_set, handle))
        return handle

    def call_later(
        self,
        delay: float,
        callback: Callable[..., object],
        *args: Any,
        context: contextvars.Context | None = None,
    ) -> _Handle:
        return self.call_at(self.now + delay, callback, *args, context=context)

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)  # type: ignore[arg-type]

    def create_task(self, coro: Coroutine[Any, Any, T], **options: Any) -> asyncio.Task[T]:
        task: asyncio.Task[T]
        if self._task_factory is None:
            task = _Task.__new__(_Task)
            task.number = self._tasks_made = self._tasks_made + 1  # before asyncio hashes it
            _Task.__init__(task, coro, loop=self, **options)  # type: ignore[arg-type]
        else:
            name = options.pop("name", None)
            task = self._task_factory(self, coro, **options)
            if name is not None:
                task.set_name(name)
        if len(self.tasks) >= self._sweep_at:
            self.tasks = [kept for kept in self.tasks if not kept.done()]
            self._sweep_at = 64 + 2 * len(self.tasks)
        self.tasks.append(task)
        return task

    def get_task_factory(self) -> Callable[..., asyncio.Task[Any]] | None:
        return self._task_factory

    def set_task_factory(self, factory: Callable[..., asyncio.Task[Any]] | None) -> None:
        self._task_factory = factory

    get_debug = staticmethod(bool)  # False, without the cost of a frame for every future

    def is_running(self) -> bool:
        return not self._closed

    def is_closed(self) -> bool:
        return self._closed

    def get_exception_handler(self) -> Callable[..., object] | None:
        return self._exception_handler

    def set_exception_handler(self, handler: Callable[..., object] | None) -> None:
        self._exception_handler = handler

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if self._exception_handler is None:
            self.default_exception_handler(context)
        else:
            self._exception_handler(self, context)

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        _log.debug("%s", context["message"], exc_info=context.get("exception"))

    def refuse(self, what: str) -> NoReturn:
        raise RealIO(f"{what} cannot run on virtual time. Move it into a tool, and fake that.")

    def run_in_executor(self, _: object, job: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        if not THREADS_IN_PLACE.get():
            self.refuse("A thread")

        async def in_place() -> T:
            return job(*args)

        return self.create_task(in_place())

    def _socket(self, *_: Any, **__: Any) -> NoReturn:
        self.refuse("A socket")

    def _subprocess(self, *_: Any, **__: Any) -> NoReturn:
        self.refuse("A subprocess")

    getaddrinfo = create_connection = create_server = create_datagram_endpoint = _socket
    create_unix_connection = create_unix_server = sock_connect = add_reader = add_writer = _socket
    subprocess_exec = subprocess_shell = _subprocess


class VirtualClock:
    """Runs async code on virtual time, so that an hour of timeouts takes a millisecond."""

    def __init__(self) -> None:
        self._elapsed = 0.0

    @property
    def elapsed(self) -> float:
        """Virtual seconds that have passed, over all calls of `run`."""
        return self._elapsed

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """Like `asyncio.run`, on virtual time. If nothing can ever wake `main`, it raises.

        Args:
            main: The coroutine.

        Returns:
            What it returns.

        Examples:
            >>> VirtualClock().run(asyncio.sleep(3600, "woke"))
            'woke'
        """
        loop = VirtualLoop(self._elapsed)
        try:
            return loop.run(main)
        finally:
            self._elapsed = loop.now


# Set where another engine replays the running loop, whose time is then seconds since 1970.
REPLAYED = contextvars.ContextVar("replayed", default=False)


def is_virtual() -> bool:
    """Whether real time, threads and signals must be left alone."""
    return isinstance(asyncio._get_running_loop(), VirtualLoop) or REPLAYED.get()


def now() -> float:
    """Seconds since 1970, on whichever clock is running."""
    loop: object = asyncio._get_running_loop()
    return EPOCH + loop.now if isinstance(loop, VirtualLoop) else wall_clock()()


def wall_clock() -> Callable[[], float]:
    """`now`, for many readings on the running loop."""
    loop: object = asyncio._get_running_loop()
    if isinstance(loop, VirtualLoop):
        return lambda: EPOCH + loop.now
    return asyncio.get_running_loop().time if REPLAYED.get() else time.time


async def until_done(task: asyncio.Task[Any], seconds: float) -> None:
    """`asyncio.wait` for one task, without its sets. It neither cancels it nor raises."""
    loop = task.get_loop()
    woken = loop.create_future()

    def wake(_: object = None) -> None:
        if not woken.done():
            woken.set_result(None)

    timer = None if seconds == math.inf else loop.call_later(seconds, wake)
    task.add_done_callback(wake)
    try:
        await woken
    finally:
        task.remove_done_callback(wake)
        if timer is not None:
            timer.cancel()


def run_now(main: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never waits, such as a call to a store in memory."""
    try:
        main.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    main.close()
    raise RuntimeError("The coroutine waited, so it needs an event loop.")
