"""Events and the causal graph that they form."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import msgspec

EventKind = Literal["delegation", "message", "tool_call", "agent_result", "state_update"]


# `array_like` keeps field names out of the journal, where they would be a third of its size.
class ToolCall(msgspec.Struct, frozen=True, array_like=True):
    """A tool's name, the arguments that it was given, and what it returned."""

    name: str
    input_parameters: dict[str, Any] = {}
    output: Any = None
    description: str | None = None


class Event(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One thing that happened. docs/traces.md lists the payload of each kind."""

    event_id: str
    kind: EventKind
    actor_id: str
    target_agent_id: str | None = None
    depends_on: tuple[str, ...] = ()
    tool_call: ToolCall | None = None
    payload: Any = None
    started: float | None = None
    ended: float | None = None

    def detail(self, name: str, default: Any = None) -> Any:
        """A field of the payload. Traces from elsewhere may have any payload, or none.

        Args:
            name: The field's key.
            default: What to return if there is no such field.

        Returns:
            The field's value, or `default`.
        """
        return self.payload.get(name, default) if isinstance(self.payload, dict) else default

    @property
    def status(self) -> str:
        """One of "ok", "failed", and "in_doubt" for a call that started and has no result."""
        return str(self.detail("status", "ok"))

    def to_dict(self) -> dict[str, Any]:
        """The event as plain data.

        Returns:
            Its fields by name, as a suite file has them.
        """
        fields = msgspec.structs.asdict(self)
        fields["depends_on"] = list(self.depends_on)
        fields["tool_call"] = self.tool_call and msgspec.structs.asdict(self.tool_call)
        return fields


class Trace(msgspec.Struct, frozen=True):
    """The events of one run. Their order comes from `depends_on`, not from `events`."""

    events: tuple[Event, ...] = ()

    def calls(self, tool: str | None = None) -> list[Event]:
        """List tool calls, whatever their status.

        Args:
            tool: Only this tool's.

        Returns:
            Their events.
        """
        return [
            event
            for event in self.events
            if event.tool_call is not None and tool in (None, event.tool_call.name)
        ]

    def before(self, event: Event) -> list[Event]:
        """List an event's causes.

        Args:
            event: One of `events`.

        Returns:
            Every event that had to come before it, directly or not.
        """
        return list(ancestors(event.depends_on, {known.event_id: known for known in self.events}))


def ancestors(start: Iterable[str], events: Mapping[str, Event]) -> Iterator[Event]:
    """The events named in `start` and all that they depend on, each once."""
    stack = list(dict.fromkeys(start))
    seen = set(stack)
    while stack:
        event = events.get(stack.pop())
        if event is None:
            continue
        yield event
        for earlier in event.depends_on:
            if earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)


def canonical(value: Any) -> bytes:
    """JSON that is equal exactly when the values are."""
    return msgspec.json.encode(value, order="sorted")
