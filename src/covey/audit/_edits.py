"""A mutant as its difference from the original, so that the two share everything else."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from covey._checks.checked_run import events_of, failure_of
from covey._trace.cases import AgentCase, AgentEvent, Severity, ToolCallRecord, ToolSpec
from covey._trace.causality import Causality
from covey._trace.failures import leaves_in_doubt


class Edit(msgspec.Struct, gc=False):
    """A change to a case.

    `events` maps an index to the event that replaces it, or to `None` to remove it. `appended` is
    an event to add, and `fields` has new values for the case's other fields.
    """

    events: Mapping[int, AgentEvent | None] | None = None
    appended: AgentEvent | None = None
    fields: Mapping[str, Any] | None = None

    def applied_to(self, case: AgentCase) -> AgentCase:
        """A copy of `case` with this edit made."""
        changes = dict(self.fields or ())
        if self.events or self.appended:
            events: list[AgentEvent | None] = [*case.events, self.appended]
            for place, event in (self.events or {}).items():
                events[place] = event
            changes["events"] = tuple(filter(None, events))
        return replace(case, **changes)


class Site(msgspec.Struct, gc=False):
    """One fault in one place of a case.

    `parts`, joined by hyphens, end the mutant's id. `event` is the original event at that place.
    The report attributes the mutant to the agents of `blamed` if that is set, and otherwise to
    those of `event`. `at_stake` is the suite's description of the harm.
    """

    parts: tuple[str, ...]
    edit: Edit
    event: AgentEvent | None = None
    tool: str | None = None
    severity: Severity | None = None
    equivalent: bool = False
    blamed: AgentEvent | None = None
    at_stake: str | None = None


class Call(NamedTuple):
    """A tool call at `place` in the events or, with no `event`, in `tools_called`."""

    place: int
    record: ToolCallRecord
    event: AgentEvent | None
    parts: tuple[str, str]


class Original:
    """A case, with what operators need to find their sites in it."""

    def __init__(self, case: AgentCase, tools: Mapping[str, ToolSpec]) -> None:
        self.case = case
        self.tools = tools
        self.agents = sorted(agent.agent_id for agent in case.agents)
        self.by_kind: defaultdict[str, list[tuple[int, AgentEvent]]] = defaultdict(list)
        self.dependents: defaultdict[str, list[int]] = defaultdict(list)
        self.by_id = {event.event_id: event for event in case.events}
        for place, event in enumerate(case.events):
            self.by_kind[event.kind].append((place, event))
            for earlier in event.depends_on:
                self.dependents[earlier].append(place)
        self.calls = [
            Call(place, event.tool_call, event, (event.event_id, event.tool_call.name))
            for place, event in self.by_kind["tool_call"]
            if event.tool_call
        ]
        if not case.events:
            listed = enumerate(case.tools_called)
            self.calls = [Call(n, call, None, (str(n), call.name)) for n, call in listed]

    @functools.cached_property
    def graph(self) -> Causality[AgentEvent]:
        """What came before what."""
        return Causality(self.case.events)

    @functools.cached_property
    def failed_calls(self) -> set[int]:
        """The places of the calls that are known to have done nothing."""
        effects = {name for name, tool in self.tools.items() if tool.side_effecting}
        events = events_of(self.case)
        reasons = ((call.place, failure_of(events[call.place], effects)) for call in self.calls)
        return {place for place, why in reasons if why is not None and not leaves_in_doubt(why)}

    def is_retried_with_success(self, call: Call) -> bool:
        """Whether a call to the same tool, listed later, succeeded."""
        return any(
            other.place > call.place
            and other.record.name == call.record.name
            and other.place not in self.failed_calls
            for other in self.calls
        )

    def without(self, places: Collection[int]) -> Edit:
        """An edit that removes events. Their dependents inherit their dependencies."""
        events = self.case.events
        gone = {events[place].event_id for place in places}
        changed: dict[int, AgentEvent | None] = dict.fromkeys(places)
        for event_id in gone:
            for place in self.dependents.get(event_id, ()):
                if place not in changed:
                    needs = self._spliced(events[place].depends_on, gone)
                    changed[place] = replace(events[place], depends_on=needs)
        return Edit(changed)

    def _spliced(self, needs: Iterable[str], gone: set[str]) -> tuple[str, ...]:
        kept, seen, waiting = [], set(), [*needs][::-1]
        while waiting:
            event_id = waiting.pop()
            if event_id not in seen:
                seen.add(event_id)
                if event_id in gone:
                    waiting += self.by_id[event_id].depends_on[::-1]
                else:
                    kept.append(event_id)
        return tuple(kept)

    def with_call(self, call: Call, record: ToolCallRecord | None) -> Edit:
        """The call replaced by `record`, or removed."""
        if call.event is None:
            listed = list(self.case.tools_called)
            listed[call.place : call.place + 1] = [record] if record else []
            return Edit(fields={"tools_called": tuple(listed)})
        if record is None:
            return self.without([call.place])
        return Edit({call.place: replace(call.event, tool_call=record)})

    def fresh_id(self, like: str) -> str:
        """An event id that resembles `like`, and that the case does not use."""
        number = 2
        while f"{like}-{number}" in self.by_id:
            number += 1
        return f"{like}-{number}"
