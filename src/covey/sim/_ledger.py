"""What really happened in the simulated world. It never takes the journal's word for that."""

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from covey._checks.contract import Violation
from covey._clock import now
from covey._runtime import AnyTool, TurnInfo, spell
from covey._trace.graph import ToolCall
from covey._watchdog import is_users_frame

_AWAITABLE = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Origin(NamedTuple):
    """Who asked for a change to the world, and from where."""

    turn: TurnInfo
    # The lines of users' code that led to it, innermost first. A model's call has none.
    lines: tuple[tuple[CodeType, int], ...]
    # The exception whose `except` block it is in, if any.
    handling: BaseException | None
    # The virtual time, and how many faults had struck by then.
    time: float
    faults_before: int

    @property
    def site(self) -> object:
        """Equal for two calls that are one statement run twice."""
        return self.lines or self.turn.actor

    def __str__(self) -> str:
        if not self.lines:
            return self.turn.actor
        code, line = self.lines[0]
        return f"{self.turn.actor} at {Path(code.co_filename).name}:{line}"


def origin_of(turn: TurnInfo, faults_before: int) -> Origin:
    """Read from the stack: the chain of awaits that the running task is in."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_flags & _AWAITABLE:
        frame = frame.f_back
    lines = []
    while frame is not None and frame.f_code.co_flags & _AWAITABLE:
        if is_users_frame(frame):
            lines.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return Origin(turn, tuple(lines), sys.exception(), now(), faults_before)


class Act(NamedTuple):
    """A change that cannot be taken back: a side effect, or a line added to memory."""

    call: ToolCall
    # The arguments that its tool names as its key.
    key: tuple[str, ...]
    origin: Origin


class Write(NamedTuple):
    """A new value for a piece of state, or for a whole memory block."""

    value: Any
    # Whether the writer had read the value, so that the new one may build on the old.
    after_reading: bool
    origin: Origin


class Shared(NamedTuple):
    """Which piece of state or memory block."""

    name: str
    owner: str
    holder: str


class Handover(NamedTuple):
    """One turn read what another had written."""

    what: Shared
    write: Write
    reader: TurnInfo


class Ledger:
    # Whether a run starts afresh after a crash, so that its effects get their keys again.
    unprotected = False

    def __init__(self) -> None:
        # By tool, and by piece of state, in the order in which they happened.
        self.acts: dict[str, list[Act]] = {}
        self.writes: dict[Shared, list[Write]] = {}
        self.handovers: list[Handover] = []
        # Each value that a run set over another run's write. It is lost if the twins say so.
        self.overwrites: list[tuple[Shared, Any, Violation]] = []
        # What each effect returned, by its idempotency key.
        self.outputs: dict[str, Any] = {}
        self.violations: list[Violation] = []
        self._asked: dict[tuple[str, str], list[Act]] = {}

    def ask(self, tool: AnyTool, arguments: Mapping[str, Any], origin: Origin) -> None:
        act = Act(ToolCall(tool.name, dict(arguments)), tuple(tool.key or ()), origin)
        self._asked.setdefault((origin.turn.run.id, tool.name), []).append(act)

    def asked(self, run_id: str, tool: str, arguments: Mapping[str, Any]) -> Act:
        """The latest request for this call."""
        requests = self._asked[run_id, tool]
        alike = (act for act in reversed(requests) if act.call.input_parameters == arguments)
        return next(alike, requests[-1])  # NaN equals nothing

    def was_asked_by(self, turn: TurnInfo, tool: str) -> bool:
        requests = self._asked.get((turn.run.id, tool), ())
        return any(act.origin.turn.key == turn.key for act in requests)

    def apply(
        self, run_id: str, tool: AnyTool, arguments: Mapping[str, Any], key: str, output: Any
    ) -> None:
        act = self.asked(run_id, tool.name, arguments)
        if key in self.outputs:
            how = "before and after a restart" if self.unprotected else "under one key"
            message = f"{spell(act.call)} was applied twice, {how}"
            self.violations.append(Violation("double_effect", message))
        else:
            self.add(act)
        self.outputs[key] = output

    def add(self, act: Act) -> None:
        self.acts.setdefault(act.call.name, []).append(act)
