"""The nine events of a run in progress. `turn` tells apart an agent's parallel turns."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._runtime.definitions.result import Response, Result


class Started(msgspec.Struct, frozen=True, tag="started"):
    """Always the first event. By now the run is in the store."""

    run_id: str
    group: str
    pattern: str
    agent_count: int
    resumed: bool


class AgentStarted(msgspec.Struct, frozen=True, tag="agent_started"):
    """`replayed` means that the answer is read from the journal, and nothing runs."""

    agent: str
    turn: str
    role: str
    replayed: bool = False


class TextChunk(msgspec.Struct, frozen=True, tag="text_chunk"):
    """More text. The last chunk of each reply has `is_final`, and may be empty."""

    agent: str
    turn: str
    text: str
    is_final: bool = False


class ReasoningChunk(msgspec.Struct, frozen=True, tag="reasoning_chunk"):
    """More of a model's reasoning, or a note from `ctx.progress`."""

    agent: str
    turn: str
    text: str
    is_final: bool = False


class ToolCallStarted(msgspec.Struct, frozen=True, tag="tool_call_started"):
    """A member has asked for a call. It may yet be refused, or wait for approval."""

    agent: str
    turn: str
    call_id: str
    tool: str
    arguments: dict[str, Any]


class ToolCallCompleted(msgspec.Struct, frozen=True, tag="tool_call_completed"):
    """`replayed` means that the result was already recorded, and the tool did not run."""

    agent: str
    turn: str
    call_id: str
    tool: str
    result: Any = None
    error: str | None = None
    replayed: bool = False


class AgentCompleted(msgspec.Struct, frozen=True, tag="agent_completed"):
    """A member has answered."""

    agent: str
    turn: str
    response: Response


class Complete(msgspec.Struct, frozen=True, tag="complete"):
    """Always the last event, however the run ended."""

    group: str
    pattern: str
    execution_time: float
    result: Result
    state_changes: dict[str, Any]


class Error(msgspec.Struct, frozen=True, tag="error"):
    """Something failed. If it is `recoverable`, the run goes on; drop that turn's unfinal text."""

    agent: str | None
    turn: str | None
    message: str
    code: str
    recoverable: bool


GroupEvent = (
    Started
    | AgentStarted
    | TextChunk
    | ReasoningChunk
    | ToolCallStarted
    | ToolCallCompleted
    | AgentCompleted
    | Complete
    | Error
)
Listener = Callable[[GroupEvent], None]


def without_text(listener: Listener) -> Listener:
    """Tells `listener` what is going on, and nothing that a model or a tool has written."""

    def hear(event: GroupEvent) -> None:
        match event:
            case AgentStarted():
                listener(event)
            case AgentCompleted(response=answer):
                blank = Response(answer.agent, "", event_id=answer.event_id)
                listener(replace(event, response=blank))
            case ToolCallStarted():
                listener(replace(event, arguments={}))
            case ToolCallCompleted():
                listener(replace(event, result=None, error=event.error and "it failed"))
            case Error():
                listener(replace(event, message="it failed"))

    return hear
