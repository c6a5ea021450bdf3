"""The types that appear in covey's public signatures, for annotations and `isinstance`."""

import importlib
from typing import TYPE_CHECKING, Any

from covey._agents.function import AgentOptions, FunctionAgent
from covey._checks.contract import Violation
from covey._error_codes import ErrorCode
from covey._patterns.role_ports.network import Explanation, Network, Outlook, Step
from covey._patterns.role_ports.pattern import Move, QueuedCall, State
from covey._patterns.selectors import Selector
from covey._patterns.sleeptime.pattern import Intervention
from covey._patterns.sleeptime.triggers import Check
from covey._runtime import (
    Action,
    Block,
    Forgotten,
    GroupMemory,
    HistoryWindow,
    Hit,
    LanguageModel,
    Message,
    ModelReply,
    Participant,
    Pattern,
    Pending,
    PostgresAddress,
    Reasoning,
    StoreError,
    Tool,
    ToolOptions,
    ToolRequest,
    TurnMemory,
    Usage,
    Write,
)
from covey._trace.graph import Event, ToolCall

if TYPE_CHECKING:
    from covey.lab._contract import Allocator, Router, Scheduler
    from covey.lab._policy import Policy as LabPolicy
    from covey.lab._replica import Replica
    from covey.lab._study.judging import Summary as LabSummary

__all__ = [
    "Action",
    "AgentOptions",
    "Allocator",
    "Block",
    "Check",
    "ErrorCode",
    "Event",
    "Explanation",
    "Forgotten",
    "FunctionAgent",
    "GroupMemory",
    "HistoryWindow",
    "Hit",
    "Intervention",
    "LabPolicy",
    "LabSummary",
    "LanguageModel",
    "Message",
    "ModelReply",
    "Move",
    "Network",
    "Outlook",
    "Participant",
    "Pattern",
    "Pending",
    "PostgresAddress",
    "QueuedCall",
    "Reasoning",
    "Replica",
    "Router",
    "Scheduler",
    "Selector",
    "State",
    "Step",
    "StoreError",
    "Tool",
    "ToolCall",
    "ToolOptions",
    "ToolRequest",
    "TurnMemory",
    "Usage",
    "Violation",
    "Write",
]

# These need the "lab" extra, so they load at first use.
_OF_THE_LAB = {
    "Allocator": ("_contract", "Allocator"),
    "LabPolicy": ("_policy", "Policy"),
    "LabSummary": ("_study.judging", "Summary"),
    "Replica": ("_replica", "Replica"),
    "Router": ("_contract", "Router"),
    "Scheduler": ("_contract", "Scheduler"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _OF_THE_LAB:
            raise AttributeError(f"module 'covey.types' has no attribute {name!r}")
        module, attribute = _OF_THE_LAB[name]
        return getattr(importlib.import_module(f"covey.lab.{module}"), attribute)
