"""A case, prepared for the built-in checks. What several of them need is computed once."""

import bisect
import functools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Generic, TypeVar

from covey._checks.arguments import ArgumentSchema, closed
from covey._trace.cases import (
    KEY_ARGUMENTS,
    PATTERN_ROLE,
    AgentCase,
    AgentEvent,
    ToolCallRecord,
    ToolSpec,
    run_status,
)
from covey._trace.causality import Causality
from covey._trace.failures import error_in
from covey._trace.graph import canonical

T = TypeVar("T")

# What is wrong, and the event at fault.
Finding = tuple[str, str | None]

# The payload keys by which a result names its request, the most specific first.
REQUEST_KEYS = ("correlation_id", "request_id", "task_id")


class _PerEvent(Generic[T]):
    """Caches a function of an event by identity. A case's mutants share most event objects."""

    def __init__(self, function: Callable[[AgentEvent], T]) -> None:
        self._function = function
        self._known: dict[int, T] = {}
        self._kept: list[AgentEvent] = []  # kept alive, so that no id() is reused

    def of(self, events: list[AgentEvent]) -> list[T]:
        """The function's value for each of `events`."""
        known = self._known
        for event in [event for event in events if id(event) not in known]:
            known[id(event)] = self._function(event)
            self._kept.append(event)
        return [known[id(event)] for event in events]


class DeclaredTools:
    """The declared tools."""

    def __init__(self, tools: Mapping[str, ToolSpec], side_effecting: Iterable[str]) -> None:
        self.specs = tools
        self.side_effecting = {name for name, tool in tools.items() if tool.side_effecting}
        self.side_effecting.update(side_effecting)
        self._schemas: dict[str, ArgumentSchema] = {}
        self._schema_errors: dict[bytes, list[str]] = {}

    def schema_errors(self, event: AgentEvent) -> list[str]:
        """How a call's arguments break its tool's schema.

        Raises:
            UsageError: The schema is not usable.
        """
        call = call_in(event)
        spec = self.specs.get(call.name)
        if spec is None or not spec.input_schema or not has_named_arguments(event):
            return []
        if call.name not in self._schemas:
            self._schemas[call.name] = ArgumentSchema(call.name, closed(spec.input_schema))
        # Validation is slow, and runs of one task repeat their calls.
        request = canonical([call.name, call.input_parameters])
        if request not in self._schema_errors:
            self._schema_errors[request] = self._schemas[call.name].problems(call.input_parameters)
        return self._schema_errors[request]


class EventCache:
    """Facts about single events, which a case and all of its mutants can share."""

    def __init__(self, tools: DeclaredTools) -> None:
        self.schema_errors = _PerEvent(tools.schema_errors)
        self.failed = _PerEvent(lambda event: failure_of(event, tools.side_effecting) is not None)
        self.requests = _PerEvent(_request)
        self.tags = _PerEvent(_tags)
        self.revisions = _PerEvent(revision_of)


class CheckedRun:
    """One case being checked.

    The properties that use `graph` are complete only if no dependency is unknown or circular.
    `Checker` makes sure of that before it runs the checks that need them.
    """

    def __init__(self, case: AgentCase, tools: DeclaredTools, cache: EventCache) -> None:
        self.case = case
        self.tools = tools
        self.cache = cache
        self.status = run_status(case)
        self.finished = self.status in ("completed", "failed")
        self.events = events_of(case)

    @functools.cached_property
    def calls(self) -> list[AgentEvent]:
        """The tool calls, as they are listed."""
        return [event for event in self.events if event.tool_call is not None]

    @functools.cached_property
    def graph(self) -> Causality[AgentEvent]:
        """What came before what."""
        return Causality(self.events)

    @functools.cached_property
    def delegations(self) -> list[AgentEvent]:
        """The delegations, in causal order."""
        return [event for event in self.graph.ordered if event.kind == "delegation"]

    @functools.cached_property
    def results(self) -> list[AgentEvent]:
        """The members' results, in causal order."""
        return [event for event in self.graph.ordered if event.kind == "agent_result"]

    @functools.cached_property
    def effects(self) -> list[AgentEvent]:
        """The calls to tools that have side effects, whatever their status."""
        names = self.tools.side_effecting
        return [event for event in self.calls if event.tool_call and event.tool_call.name in names]

    @functools.cached_property
    def successful_effects(self) -> list[AgentEvent]:
        """The calls in `effects` that did not fail."""
        return [event for event in self.effects if not self.has_failed(event)]

    @functools.cached_property
    def patterns(self) -> set[str]:
        """The names of the actors that are patterns, and not agents."""
        return {agent.agent_id for agent in self.case.agents if agent.role == PATTERN_ROLE}

    @functools.cached_property
    def result_of(self) -> dict[str, AgentEvent]:
        """Results by the `request_id` that they name."""
        return {str(result.detail("request_id")): result for result in self.results}

    @functools.cached_property
    def addressed(self) -> dict[str, list[int]]:
        """For each agent, the places in the graph's order at which it was given a turn."""
        places: dict[str, list[int]] = {}
        for place, event in enumerate(self.graph.ordered):
            if event.target_agent_id and event.kind != "agent_result":
                places.setdefault(event.target_agent_id, []).append(place)
        return places

    @functools.cached_property
    def earlier_answers(self) -> list[AgentEvent]:
        """In a session, the message that ends each of the user's turns but the last."""
        return [e for e in self.graph.ordered if e.kind == "message" and _ends_a_turn(e)]

    def has_failed(self, call: AgentEvent) -> bool:
        """Whether a call failed, by its status or its output."""
        return self.cache.failed.of([call])[0]

    def turn_of(self, event: AgentEvent) -> int:
        """How many of the user's turns had ended before `event`."""
        place = self.graph.place
        return bisect.bisect_left(
            self.earlier_answers, place[event.event_id], key=lambda end: place[end.event_id]
        )


def _ends_a_turn(event: AgentEvent) -> bool:
    return event.detail("turn") is not None and event.event_id.startswith("end-")


def events_of(case: AgentCase) -> tuple[AgentEvent, ...]:
    """The case's events, or a single agent's calls as events, each after the one before."""
    actor = case.root_agent_id or "the agent"
    return case.events or tuple(
        AgentEvent(str(n), "tool_call", actor, None, (str(n - 1),) if n else (), call)
        for n, call in enumerate(case.tools_called)
    )


def call_in(event: AgentEvent) -> ToolCallRecord:
    """The event's call, or an empty one."""
    return event.tool_call or ToolCallRecord("")


def has_named_arguments(event: AgentEvent) -> bool:
    """Whether the trace has the call's arguments, with their names."""
    return not (event.detail("unrecorded") or event.detail("unnamed"))


def arguments_of(event: AgentEvent) -> dict[str, Any]:
    """A call's arguments, without its idempotency key."""
    arguments = call_in(event).input_parameters
    if event.detail("key") is None:
        return arguments
    return {name: value for name, value in arguments.items() if name not in KEY_ARGUMENTS}


def normalised(value: Any) -> Any:
    """A value in the form that is compared: 40.0 equals 40, and null equals left out."""
    if isinstance(value, dict):
        return {key: normalised(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(normalised, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def identifiers_of(event: AgentEvent) -> dict[str, Any]:
    """The arguments that name a record, such as `id`, `charge_id` or `orderId`."""
    return {
        name: value
        for name, value in call_in(event).input_parameters.items()
        if f"_{name}".lower().endswith("_id") or name.endswith("Id")
    }


def failure_of(event: AgentEvent, side_effecting: Container[str] = ()) -> str | None:
    """Why a call or a member's turn failed, by its status or its output. `None` if it did not.

    The reason begins with the event's code, if it has one.

    Args:
        event: A call or a result.
        side_effecting: The names of the tools that have side effects.
    """
    call = call_in(event)
    reported = error_in(call.output, side_effecting=call.name in side_effecting)
    if event.status in ("failed", "error"):
        said = (event.detail("code"), event.detail("error") or reported)
        return ": ".join(str(each) for each in said if each)
    return reported


def revision_of(event: AgentEvent) -> tuple[str, int] | None:
    """The payload key that numbers a state update, and the number."""
    for key in ("revision", "version"):
        if type(number := event.detail(key)) is int:
            return key, number
    return None


def _request(event: AgentEvent) -> bytes:
    """A key that is equal for calls or delegations that ask for the same thing."""
    if event.detail("unrecorded") or (event.tool_call is None and event.payload is None):
        return event.event_id.encode()  # unique, so that it matches no other request
    if event.tool_call is not None:
        return canonical([event.tool_call.name, normalised(arguments_of(event))])
    if isinstance(event.payload, dict):
        return canonical({k: v for k, v in event.payload.items() if k not in REQUEST_KEYS})
    return canonical(event.payload)


def _tags(event: AgentEvent) -> tuple[str, ...]:
    values = (event.detail(key) for key in REQUEST_KEYS)
    return tuple(dict.fromkeys(str(value) for value in values if value is not None))
