"""A case as the built-in checks look at it. What several of them need is worked out once."""

import functools
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from covey._checks.arguments import ArgumentSchema, closed
from covey._trace.cases import AgentCase, AgentEvent, ToolCallRecord, ToolSpec, run_status
from covey._trace.causality import Causality
from covey._trace.graph import canonical

T = TypeVar("T")

# What is wrong, and the event at fault.
Finding = tuple[str, str | None]

# The payload keys by which a result names its request, the most specific first.
REQUEST_KEYS = ("correlation_id", "request_id", "task_id")


class _PerEvent(Generic[T]):
    """A function of an event that runs once for each. A case's mutants share most of its events."""

    def __init__(self, function: Callable[[AgentEvent], T]) -> None:
        self._function = function
        self._known: dict[int, T] = {}
        self._kept: list[AgentEvent] = []  # so that no other object takes a known address

    def of(self, events: list[AgentEvent]) -> list[T]:
        known = self._known
        for event in [event for event in events if id(event) not in known]:
            known[id(event)] = self._function(event)
            self._kept.append(event)
        return [known[id(event)] for event in events]


class Toolbox:
    """The declared tools."""

    def __init__(self, tools: Mapping[str, ToolSpec]) -> None:
        self.specs = tools
        self.side_effecting = {name for name, tool in tools.items() if tool.side_effecting}
        self._schemas: dict[str, ArgumentSchema] = {}

    def misfits(self, event: AgentEvent) -> list[str]:
        call = call_in(event)
        spec = self.specs.get(call.name)
        if spec is None or not spec.input_schema:
            return []
        if call.name not in self._schemas:
            self._schemas[call.name] = ArgumentSchema(call.name, closed(spec.input_schema))
        return self._schemas[call.name].problems(call.input_parameters)


class Memory:
    """What stays true of an event in whichever case it appears."""

    def __init__(self, tools: Toolbox) -> None:
        self.misfits = _PerEvent(tools.misfits)
        self.failed = _PerEvent(has_failed)
        self.requests = _PerEvent(_request)
        self.tags = _PerEvent(_tags)
        self.revisions = _PerEvent(revision_of)


class Subject:
    def __init__(self, case: AgentCase, tools: Toolbox, memory: Memory) -> None:
        self.case = case
        self.tools = tools
        self.memory = memory
        self.status = run_status(case)
        self.finished = self.status in ("completed", "failed")
        self.events = case.events or _chain(case)

    @functools.cached_property
    def calls(self) -> list[AgentEvent]:
        return [event for event in self.events if event.tool_call is not None]

    @functools.cached_property
    def graph(self) -> Causality[AgentEvent]:
        return Causality(self.events)

    @functools.cached_property
    def delegations(self) -> list[AgentEvent]:
        return [event for event in self.graph.ordered if event.kind == "delegation"]

    @functools.cached_property
    def results(self) -> list[AgentEvent]:
        return [event for event in self.graph.ordered if event.kind == "agent_result"]


def _chain(case: AgentCase) -> tuple[AgentEvent, ...]:
    """A single agent's calls as events, each after the one before."""
    actor = case.root_agent_id or "the agent"
    return tuple(
        AgentEvent(str(n), "tool_call", actor, None, (str(n - 1),) if n else (), call)
        for n, call in enumerate(case.tools_called)
    )


def call_in(event: AgentEvent) -> ToolCallRecord:
    return event.tool_call or ToolCallRecord("")


def has_failed(event: AgentEvent) -> bool:
    output = call_in(event).output
    return event.status in ("failed", "error") or (
        isinstance(output, dict) and bool(output.get("error"))
    )


def revision_of(event: AgentEvent) -> tuple[str, int] | None:
    """The payload key that numbers a state update, and the number."""
    for key in ("revision", "version"):
        if type(number := event.detail(key)) is int:
            return key, number
    return None


def _request(event: AgentEvent) -> bytes:
    """What a call or a delegation asks for, whoever asks and under whichever id."""
    if event.detail("unrecorded") or (event.tool_call is None and event.payload is None):
        return event.event_id.encode()  # not known to be like any other
    if event.tool_call is not None:
        return canonical([event.tool_call.name, event.tool_call.input_parameters])
    if isinstance(event.payload, dict):
        return canonical({k: v for k, v in event.payload.items() if k not in REQUEST_KEYS})
    return canonical(event.payload)


def _tags(event: AgentEvent) -> tuple[str, ...]:
    values = (event.detail(key) for key in REQUEST_KEYS)
    return tuple(dict.fromkeys(str(value) for value in values if value is not None))
