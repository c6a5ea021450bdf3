"""Refusing real I/O from agents and patterns. An audit hook sees what the loop cannot."""

import contextlib
import contextvars
import functools
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from covey._checks.contract import Violation
from covey._clock import RealIO
from covey._runtime import current_turn

# Ways round the Context by which a tool's real body would run.
_BYPASSES = {
    "covey.tool": "called {0} as a plain function, which would run its real body. "
    "Write `await ctx.call({0}, ...)`, or declare the tool pure",
    "covey.run": 'ran the group "{0}" for real from its own body. '
    "Make that group a member, and use ctx.ask",
}
_REFUSED = {
    **_BYPASSES,
    **dict.fromkeys(["socket.connect", "socket.bind", "socket.sendto"], "a socket"),
    **dict.fromkeys(["socket.getaddrinfo", "socket.gethostbyname"], "a socket"),
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.exec", "os.fork"], "a subprocess"),
    **dict.fromkeys(["os.posix_spawn", "os.spawn", "os.forkpty"], "a subprocess"),
    **dict.fromkeys(["_thread.start_new_thread", "_thread.start_joinable_thread"], "a thread"),
    **dict.fromkeys(["open", "os.remove", "os.rename", "os.mkdir", "os.rmdir"], "a file write"),
    **dict.fromkeys(["os.truncate", "os.link", "os.symlink", "sqlite3.connect"], "a file write"),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
# CPU time after which one run is taken to be in an endless loop that never waits.
_BUSY_SECONDS = 10.0

_guard: contextvars.ContextVar["Guard | None"] = contextvars.ContextVar("guard", default=None)
# The guard over the running code, if that is a pattern's or a member's.
current_guard = _guard.get


class Busy(BaseException):
    """Code kept the CPU and never let the simulation go on."""


class Guard:
    """What it refuses is noted as well as raised, so that catching the error hides nothing."""

    def __init__(self, seed: int) -> None:
        self.violations: list[Violation] = []
        # Uses of the real clock or of real chance. A stand-in answers, so the run goes on.
        self.ambient_uses: dict[Violation, None] = {}
        self._seed = seed
        _install_hook()

    @functools.cached_property
    def random(self) -> random.Random:
        """Stands in for `random` and `uuid`. As in life, a restart does not rewind it."""
        return random.Random(f"ambient {self._seed}")

    def enforced(self) -> "_Setting":
        return _Setting(self)

    def suspended(self) -> "_Setting":
        """For a user's fake, which may do as it likes."""
        return _Setting(None)

    def refuse(self, what: str) -> NoReturn:
        if _guard.get() is None:
            self.stop(f"a fake that {who()} called used {what.lower()}, which needs real time")
        self.stop(
            f"{who()} used {what.lower()} in its own body, which is run again on every resume. "
            "Move that into a tool that is not pure"
        )

    def stop(self, message: str) -> NoReturn:
        self.violations.append(Violation("real_io", message))
        raise RealIO(message)


def who() -> str:
    turn = current_turn()
    return turn.info.actor if turn else "the group"


class _Setting:
    __slots__ = ("_token", "_value")

    def __init__(self, value: Guard | None) -> None:
        self._value = value

    def __enter__(self) -> None:
        self._token = _guard.set(self._value)

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ValueError):  # a dropped coroutine is closed in another context
            _guard.reset(self._token)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)
    if sys.version_info < (3, 12):  # which starts threads without telling the hooks
        start = threading._start_new_thread  # type: ignore[attr-defined]

        def announce_and_start(*arguments: Any) -> Any:
            _audit("_thread.start_new_thread", arguments)
            return start(*arguments)

        threading._start_new_thread = announce_and_start  # type: ignore[attr-defined]


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    what = _REFUSED.get(event)
    if what is None or (guard := _guard.get()) is None:
        return
    if event in _BYPASSES:
        guard.stop(f"{who()} {what.format(*arguments)}")
    if event == "open" and (isinstance(arguments[0], int) or not arguments[2] & _WRITING):
        return
    if what == "a file write" and arguments[0] in (":memory:", os.devnull):
        return
    frame: Any = sys._getframe(1)
    while frame is not None:  # an import may write its cache, and happens once
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return
        frame = frame.f_back
    guard.refuse(what)


class CpuWatchdog:
    """Breaks into a run that has used far more CPU than any run needs. Main thread only."""

    def __init__(self) -> None:
        self.trials_begun = 0
        self.tripped = False
        self._trials_seen = -1

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        earlier = signal.signal(signal.SIGVTALRM, self._check_progress)
        signal.setitimer(signal.ITIMER_VIRTUAL, _BUSY_SECONDS / 2, _BUSY_SECONDS / 2)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, earlier)

    def _check_progress(self, *_: object) -> None:
        stuck, self._trials_seen = self._trials_seen == self.trials_begun, self.trials_begun
        if stuck and (guard := _guard.get()) and current_turn():
            self.tripped = True
            message = f"{who()} ran for seconds on end without waiting for anything"
            guard.violations.append(Violation("stuck", message))
            raise Busy
