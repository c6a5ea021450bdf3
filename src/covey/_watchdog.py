"""Holds deadlines against code that blocks the event loop or swallows its cancellation."""

import asyncio
import contextlib
import contextvars
import signal
import threading
import time
import types
from collections.abc import Callable, Collection, Coroutine, Generator, Iterator
from typing import Any, Protocol, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_TICK = 0.1
# How long cancelled code may go on cleaning up before it is dropped.
_CLEANUP_SECONDS = 5.0


class Timed(Protocol):
    """Work that has a deadline. It is `over` once nobody waits for it any longer."""

    over: bool

    def seconds_left(self) -> float: ...


# The deadline that applies to the code now running.
CURRENT_DEADLINE: contextvars.ContextVar[Timed | None] = contextvars.ContextVar(
    "deadline", default=None
)

# An interrupt that landed in covey's own bookkeeping, or the loop's, could leave it half done.
_PROTECTED_PACKAGES = (__name__.partition(".")[0], asyncio.__name__)

_callers_of_user_code: set[types.CodeType] = set()
_watched: dict[int, Collection[Timed]] = {}
_busy = threading.Event()
_thread: threading.Thread | None = None


def interruptible(function: F) -> F:
    """Mark a function as one that calls users' code, which may be interrupted when overdue."""
    _callers_of_user_code.add(function.__code__)
    return function


@types.coroutine
def run_under(
    owner: Timed, body: Coroutine[Any, Any, Any], running: dict[Timed, None]
) -> Generator[Any, Any, Any]:
    """Await `body` on `owner`'s time, with `owner` among `running` meanwhile.

    Once `owner` is over, the body gets one cancellation; at the second it is dropped. Otherwise a
    body that swallows every cancellation would keep `asyncio.run` from returning.
    """
    step: Callable[[Any], Any] = body.send
    value: Any = None
    warned = False
    last_call: asyncio.TimerHandle | None = None
    CURRENT_DEADLINE.set(owner)
    running[owner] = None
    try:
        while True:
            try:
                waiting_for = step(value)
            except StopIteration as stop:
                return stop.value
            if warned and last_call is None and (task := asyncio.current_task()):
                last_call = task.get_loop().call_later(_CLEANUP_SECONDS, task.cancel)
            try:
                value = yield waiting_for
                step = body.send
            except GeneratorExit:
                _drop(body)
                raise
            except BaseException as error:
                if owner.over and isinstance(error, asyncio.CancelledError):
                    if warned:
                        _drop(body)
                        raise
                    warned = True
                step, value = body.throw, error
    finally:
        del running[owner]


def _drop(body: Coroutine[Any, Any, Any]) -> None:
    with contextlib.suppress(Exception):  # it may swallow this too, or fail in its clean-up
        body.close()


@contextlib.contextmanager
def watching(live: Collection[Timed]) -> Iterator[None]:
    """While inside, interrupt any of `live` that blocks the loop past its deadline.

    Only a signal can break into blocking code, and Python delivers signals to the main thread
    alone. Elsewhere the late result is still refused, but only once the code returns.
    """
    if not _install():
        yield
        return
    _watched[id(live)] = live
    _busy.set()
    try:
        yield
    finally:
        del _watched[id(live)]
        if not _watched:
            _busy.clear()


def _install() -> bool:
    global _thread
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGURG"):
        return False
    # SIGURG is ignored by default and all but unused, so a stray one does no harm.
    handler = signal.getsignal(signal.SIGURG)
    if handler is signal.SIG_DFL:
        signal.signal(signal.SIGURG, _interrupt)
    elif handler is not _interrupt:
        return False
    if _thread is None or not _thread.is_alive():
        _thread = threading.Thread(target=_watch, name="covey-watchdog", daemon=True)
        _thread.start()
    return True


def _watch() -> None:
    main = threading.main_thread().ident
    while main is not None and _busy.wait():
        time.sleep(_TICK)
        if any(_overdue(timed) for live in list(_watched.values()) for timed in list(live)):
            signal.pthread_kill(main, signal.SIGURG)


def _overdue(timed: Timed) -> bool:
    return timed.seconds_left() < -_TICK


def _interrupt(_: int, frame: types.FrameType | None) -> None:
    timed = CURRENT_DEADLINE.get()
    if timed is not None and _overdue(timed) and _is_in_user_code(frame):
        raise asyncio.CancelledError


def is_users_frame(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _PROTECTED_PACKAGES


def _is_in_user_code(frame: types.FrameType | None) -> bool:
    """Whether an exception raised here would unwind only users' code on its way to its owner.

    The owner is an `interruptible` function, or a task that the user's code started itself.
    """
    try:
        task = asyncio.current_task()
    except RuntimeError:  # the loop has stopped since the signal was sent
        return False
    task_start = getattr(task and task.get_coro(), "cr_frame", None)
    depth = 0
    while frame is not None:
        if not is_users_frame(frame):
            return depth > 0 and frame.f_code in _callers_of_user_code
        if frame is task_start:
            return True
        frame, depth = frame.f_back, depth + 1
    return False
