"""Catches the real clock and real chance in an agent's body, at the moment of use.

Python has no audit events for them, so while a simulation runs their functions are replaced: in
their own modules, and wherever users' modules have imported them by name. Outside a simulated body,
and on any other thread, each replacement just calls the original.
"""

import asyncio
import contextlib
import ctypes
import datetime
import functools
import gc
import inspect
import os
import random
import secrets
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from covey._adopt.member import has_adopted
from covey._checks.contract import Violation
from covey._clock import VirtualLoop, now
from covey._importing import LIBRARY_FOLDERS, is_coveys_own
from covey._runtime import Context, GroupSpec
from covey.sim._guard import Guard, current_guard, who

F = TypeVar("F", bound=Callable[..., Any])

_CLOCK, _CHANCE = "ctx.now()", "ctx.random() or ctx.choice(options)"
_ID = "ctx.decide(lambda: uuid.uuid4().hex), or ctx.idempotency_key in a tool"

# What these functions come to is journaled, so the code that they call may use anything.
_recorders: set[CodeType] = {Context.decide.__code__}
# Installed packages that define a simulated group's members, and so are their user's own code.
_own_packages: set[str] = set()


def recorded_whole(function: F) -> F:
    """Mark a function under which the real clock and real chance are no mistake."""
    _recorders.add(function.__code__)
    return function


def _is_users(module: str, file: str) -> bool:
    if is_coveys_own(module) or file.startswith("<frozen"):
        return False
    return not file.startswith(LIBRARY_FOLDERS) or module.partition(".")[0] in _own_packages


class _Source(NamedTuple):
    """A function that gives something else each time, and what a body should use instead."""

    owner: Any
    name: str
    instead: str
    # Takes the guard and then the call's arguments. The same seed always gives the same.
    stand_in: Callable[..., Any]
    # Whether libraries get the stand-in too, so that the ids which they make up repeat.
    for_libraries: bool = False
    # With this many arguments it is given the time or a seed, and so always gives the same.
    pure_with: int | None = None

    def __str__(self) -> str:
        if self.name == "__init__":
            return f"{self.owner.__module__}.{self.owner.__name__}"
        return f"{self.owner.__name__}.{self.name}"


def _sources() -> Iterator[_Source]:
    yield _Source(time, "sleep", "await ctx.sleep(seconds)", lambda _, seconds: None)
    for name in ("time", "monotonic"):
        yield _Source(time, name, _CLOCK, lambda _: now())
        yield _Source(time, f"{name}_ns", _CLOCK, lambda _: int(now() * 1e9))
    for name in ("gmtime", "localtime", "ctime"):
        real = getattr(time, name)
        yield _Source(time, name, _CLOCK, lambda _, real=real: real(now()), pure_with=1)
    yield _Source(
        time,
        "strftime",
        _CLOCK,
        lambda _, form: time.strftime(form, time.gmtime(now())),
        pure_with=2,
    )
    moment = datetime.datetime
    yield _Source(moment, "now", _CLOCK, lambda _, cls, tz=None: cls.fromtimestamp(now(), tz))
    yield _Source(
        moment,
        "utcnow",
        _CLOCK,
        lambda _, cls: cls.fromtimestamp(now(), datetime.UTC).replace(tzinfo=None),
    )
    yield _Source(datetime.date, "today", _CLOCK, lambda _, cls: cls.fromtimestamp(now()))
    for name in random.__all__:
        if name.islower() and name not in ("seed", "getstate", "setstate"):
            yield _Source(random, name, _CHANCE, functools.partial(_draw, name), True)
    yield _Source(random.Random, "__init__", _CHANCE, _seed_generator, True, pure_with=2)
    for name in ("uuid1", "uuid4", "uuid6", "uuid7"):
        if hasattr(uuid, name):
            yield _Source(uuid, name, _ID, _make_uuid, True)
    yield _Source(os, "urandom", _ID, lambda guard, size: guard.random.randbytes(size))
    yield _Source(secrets, "token_bytes", _ID, _token)
    for name in ("token_hex", "token_urlsafe"):
        yield _Source(secrets, name, _ID, lambda *given, **named: _token(*given, **named).hex())
    yield _Source(secrets, "choice", _CHANCE, functools.partial(_draw, "choice"))
    yield _Source(secrets, "randbelow", _CHANCE, functools.partial(_draw, "randrange"))


def _draw(name: str, guard: Guard, *arguments: Any, **keywords: Any) -> Any:
    return getattr(guard.random, name)(*arguments, **keywords)


def _seed_generator(guard: Guard, generator: random.Random) -> None:
    random.Random.__init__(generator, guard.random.random())


def _make_uuid(guard: Guard, *_: Any, **__: Any) -> uuid.UUID:
    return uuid.UUID(int=guard.random.getrandbits(128), version=4)


def _token(guard: Guard, nbytes: int | None = None) -> bytes:
    return guard.random.randbytes(32 if nbytes is None else nbytes)


_UUID4 = uuid.uuid4.__code__
_UUID_SOURCE = _Source(uuid, "uuid4", _ID, _make_uuid, True)


def _watched(source: _Source, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        guard = current_guard()
        if guard is None or len(arguments) + len(keywords) == source.pure_with:
            return real(*arguments, **keywords)
        if not isinstance(asyncio._get_running_loop(), VirtualLoop):
            return real(*arguments, **keywords)
        caller, blamed = sys._getframe(1), source
        if caller.f_code is _UUID4 and caller.f_back:  # by a name that was not replaced
            caller, blamed = caller.f_back, _UUID_SOURCE
        # Generated code, such as a dataclass's `__init__`, has no file but its module's.
        module = caller.f_globals.get("__name__", "")
        file = caller.f_globals.get("__file__") or caller.f_code.co_filename
        if _is_users(module, file):
            if not _is_recorded(caller):
                place = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
                message = (
                    f"{who()} called {blamed} at {place}, "
                    f"which a resumed run does anew. Use {blamed.instead}"
                )
                guard.ambient_uses[Violation("nondeterminism", message)] = None
        elif not (blamed.for_libraries or (is_coveys_own(module) and _is_recorded(caller))):
            return real(*arguments, **keywords)
        return source.stand_in(guard, *arguments, **keywords)

    return watched


def _is_recorded(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code not in _recorders:
        frame = frame.f_back
    return frame is not None


def _asyncio_replacements() -> Iterator[tuple[Any, str, Any]]:
    """What is right in one process on one loop, but not over thousands of simulated ones."""
    mixin: Any = asyncio.mixins._LoopBoundMixin  # noqa: SLF001
    bound_loop, as_completed = mixin._get_loop, asyncio.as_completed  # noqa: SLF001

    def get_loop(primitive: Any) -> Any:
        """A module's lock, semaphore or queue would stay bound to the first run's loop."""
        return bound_loop(primitive) if current_guard() is None else asyncio.get_running_loop()

    @functools.wraps(as_completed)
    def in_order(awaitables: Iterable[Any], **options: Any) -> Any:
        """It would start its coroutines in the order of their addresses."""
        if current_guard() is not None:
            awaitables = [asyncio.ensure_future(each) for each in dict.fromkeys(awaitables)]
        return as_completed(awaitables, **options)

    yield mixin, "_get_loop", get_loop
    yield asyncio, "as_completed", in_order


@functools.cache
def _replacements() -> list[tuple[Any, str, Any, Any]]:
    """Each is an owner, a name, the original and its replacement."""
    found = list(_asyncio_replacements())
    for source in _sources():
        real = vars(source.owner)[source.name]
        watched = _watched(source, real)
        is_method = isinstance(source.owner, type) and not inspect.isfunction(real)
        found.append((source.owner, source.name, classmethod(watched) if is_method else watched))
    return [(owner, name, vars(owner)[name], new) for owner, name, new in found]


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    elif owner in (datetime.datetime, datetime.date):
        # A class written in C refuses `setattr`. A subclass in its place would break every library
        # that goes by exact types, so the class's own table is changed, and CPython is told.
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, value)


def _users_functions(group: GroupSpec) -> Iterator[Any]:
    bodies = [inner.pattern.run for inner in group.groups()]
    for body in (*bodies, *(agent.respond for agent in group.everyone.values())):
        body = getattr(getattr(body, "__self__", None), "function", body)
        body = getattr(body, "__func__", body)
        if inspect.isfunction(body) and not is_coveys_own(body.__module__ or ""):
            yield body


def _imported_names(group: GroupSpec) -> Iterator[tuple[Any, str, Any]]:
    """Every place where users' code may hold a function by a name of its own."""
    for function in _users_functions(group):
        _own_packages.add((function.__module__ or "").partition(".")[0])
        # Sent to another process, a function may have globals that belong to no module.
        space = function.__globals__
        yield from ((space, key, value) for key, value in list(space.items()))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                yield cell, "cell_contents", cell.cell_contents
    for name, module in list(sys.modules.items()):
        space = getattr(module, "__dict__", {})
        if _is_users(name, space.get("__file__") or "<frozen>"):
            yield from ((space, key, value) for key, value in list(space.items()))


_lock = threading.Lock()
_simulations = 0
_to_restore: list[tuple[Any, str, Any]] = []


@contextlib.contextmanager
def watching_ambient(group: GroupSpec) -> Iterator[None]:
    """The originals are back once the last of the process's simulations has left this."""
    global _simulations
    with _lock:
        known = _replacements()
        changes = [] if _simulations else list(known)
        by_id = {id(old): new for _, _, old, new in known}
        for owner, name, value in _imported_names(group):
            if id(value) in by_id:
                changes.append((owner, name, value, by_id[id(value)]))
        for owner, name, old, new in changes:
            _assign(owner, name, new)
            _to_restore.append((owner, name, old))
        _simulations += 1
    try:
        yield
    finally:
        with _lock:
            _simulations -= 1
            while _to_restore and not _simulations:
                _assign(*_to_restore.pop())


@contextlib.contextmanager
def dropping_quietly(group: GroupSpec) -> Iterator[None]:
    """A simulated kill drops tasks that a framework has yet to begin. That is nobody's mistake."""
    if not has_adopted(group):
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
        yield
        gc.collect(1)
