"""The events of `Group.stream`."""

from covey._runtime import (
    AgentCompleted,
    AgentStarted,
    Complete,
    Error,
    GroupEvent,
    ReasoningChunk,
    Started,
    TextChunk,
    ToolCallCompleted,
    ToolCallStarted,
)

__all__ = [
    "AgentCompleted",
    "AgentStarted",
    "Complete",
    "Error",
    "GroupEvent",
    "ReasoningChunk",
    "Started",
    "TextChunk",
    "ToolCallCompleted",
    "ToolCallStarted",
]
