"""Crossing between threads and event loops."""

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from covey._clock import is_virtual
from covey._errors import NotDone

T = TypeVar("T")

# Python cannot stop a thread. Past this many left behind by one function, it gets no new one.
MAX_ABANDONED_THREADS = 64
_IDLE_SECONDS = 2

# By function name: for each of its live threads, whether anybody still wants the result.
_running: dict[str, dict[object, Callable[[], bool]]] = {}
_running_mutex = threading.Lock()
# The queues of threads that wait for a job. A forked child has none of those threads.
_spare: dict[queue.SimpleQueue[Any], bool] = {}
os.register_at_fork(after_in_child=_spare.clear)


async def in_thread(
    function: Callable[[], T], name: str, abandoned: Callable[[], bool] = lambda: False
) -> T:
    """Run a user's blocking function off the loop. On virtual time, run it in place.

    The thread is a daemon, unlike an executor's, so a call that hangs cannot hold up exit.

    Args:
        function: What to call.
        name: Whose function it is. Threads that are left behind are counted by this.
        abandoned: Tells that the call has been given up, though it is still awaited.

    Raises:
        NotDone: Too many earlier calls never returned, so this one was not made.
    """
    if is_virtual():
        return function()
    outcome = _new_outcome()
    with _running_mutex:
        earlier = _running.setdefault(name, {})
        if len(earlier) >= MAX_ABANDONED_THREADS:
            if sum(given_up() for given_up in earlier.values()) >= MAX_ABANDONED_THREADS:
                raise NotDone(
                    f"{MAX_ABANDONED_THREADS} earlier calls to {name} have hung and still hold "
                    "their threads. Give its I/O a timeout, or make it async"
                )
        earlier[outcome] = lambda: outcome.cancelled() or abandoned()

    def forget() -> None:
        with _running_mutex:
            del earlier[outcome]
            if not earlier:
                del _running[name]

    def work() -> T:
        try:
            return function()
        finally:
            forget()

    context = contextvars.copy_context()
    try:
        _on_spare_thread(lambda: context.run(work), outcome)
    except RuntimeError:  # the system has no more threads to give
        forget()
        raise
    value: T = _unpack(await outcome)
    return value


def _on_spare_thread(job: Callable[[], Any], outcome: "_Outcome") -> None:
    """Starting a thread costs more than most calls do, so one that is done waits for another."""
    try:
        jobs = _spare.popitem()[0]
    except KeyError:
        jobs = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), daemon=True).start()
    jobs.put((job, outcome))


def _serve(jobs: queue.SimpleQueue[Any]) -> None:
    while True:
        try:
            job, outcome = jobs.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            if _spare.pop(jobs, False):  # or else it has just been taken, and a job is coming
                return
            continue
        ended = _try(job)
        _spare[jobs] = True
        _deliver(ended, outcome)
        del job, outcome, ended


class Worker:
    """Threads that begin jobs in the order given. Each ends when idle, and starts when needed.

    `ThreadPoolExecutor` would refuse work once the main thread has returned, and hang in a fork.
    """

    def __init__(self, name: str, threads: int = 1) -> None:
        self._name = name
        self._most = threads
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], _Outcome]] = queue.SimpleQueue()
        self._mutex = threading.Lock()
        self._alive = 0
        self._unfinished = 0

    async def run(self, job: Callable[[], T]) -> T:
        """Run `job` after those before it. On virtual time, run it in place.

        If the caller is cancelled, a job that has begun still runs to its end.
        """
        if is_virtual():
            return job()
        if self._process != os.getpid():
            self._reset()
        outcome = _new_outcome()
        with self._mutex:
            if self._alive < min(self._unfinished + 1, self._most):
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._alive += 1
            self._unfinished += 1
            self._jobs.put((job, outcome))
        value: T = _unpack(await outcome)
        return value

    def _work(self) -> None:
        while True:
            try:
                job, outcome = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._mutex:
                    if self._jobs.empty():
                        self._alive -= 1
                        return
                continue
            ended = None if outcome.cancelled() else _try(job)
            with self._mutex:
                self._unfinished -= 1
            if ended is not None:
                _deliver(ended, outcome)
            del job, outcome, ended  # an idle thread must not keep its last caller's objects alive


def blocking(main: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from code that is not async, whether or not a loop runs in this thread."""
    ended: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    threading.Thread(target=lambda: ended.put(_try(lambda: asyncio.run(main))), daemon=True).start()
    value: T = _unpack(ended.get())
    return value


# A value and an error. A future's own exception could not hold `StopIteration` or `SystemExit`.
_Outcome = asyncio.Future[tuple[Any, BaseException | None]]


def _new_outcome() -> _Outcome:
    return asyncio.get_running_loop().create_future()


def _try(function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return function(), None
    except BaseException as error:
        return None, error


def _unpack(ended: tuple[Any, BaseException | None]) -> Any:
    value, error = ended
    if error is not None:
        raise error
    return value


def _deliver(ended: tuple[Any, BaseException | None], outcome: _Outcome) -> None:
    def wake() -> None:
        if not outcome.done():
            outcome.set_result(ended)

    with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
        outcome.get_loop().call_soon_threadsafe(wake)
