"""Cases as the JSON that an evaluator reads. An event that a mutant keeps is encoded once."""

import json
import re
from typing import Any

import msgspec

from covey._trace.cases import AgentCase, AgentEvent, ToolCallRecord
from covey.audit._edits import Edit

_GRAPH_FIELDS = ("agents", "events", "expected_events", "root_agent_id")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_encode = msgspec.json.Encoder().encode


def plain(case: AgentCase) -> dict[str, Any]:
    """A case with the keys that a suite file gives it."""
    fields = _fields(case)
    if case.is_multi_agent:
        fields["events"] = [_plain_event(event) for event in case.events]
        fields["expected_events"] = [_plain_event(event) for event in case.expected_events]
    return fields


def _fields(case: AgentCase) -> dict[str, Any]:
    fields = msgspec.structs.asdict(case)
    if case.outcome is None:
        del fields["outcome"]
    if not case.is_multi_agent:
        for name in _GRAPH_FIELDS:
            del fields[name]
    return fields


class _Event(msgspec.Struct, gc=False):
    """An event as an evaluator gets it: with no times, and `tool_call` only for a call."""

    event_id: str
    kind: str
    actor_id: str
    target_agent_id: str | None
    depends_on: tuple[str, ...]
    tool_call: ToolCallRecord | msgspec.UnsetType
    payload: Any


def _plain_event(event: AgentEvent) -> _Event:
    return _Event(
        event.event_id,
        event.kind,
        event.actor_id,
        event.target_agent_id,
        event.depends_on,
        event.tool_call or msgspec.UNSET,
        event.payload,
    )


def _ascii(value: Any) -> bytes:
    data = _encode(value)
    if data.isascii():
        return data
    return _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], data.decode()).encode()


class Encoder:
    """Encodes one case and its mutants, each as three pieces to write one after another."""

    def __init__(self, case: AgentCase) -> None:
        self.case = case
        self._events = [_ascii(_plain_event(event)) for event in case.events]
        self._expected = msgspec.Raw(_ascii([_plain_event(e) for e in case.expected_events]))
        self._head = self._before_events(case)

    def pieces(self, edit: Edit) -> tuple[bytes, bytes, bytes]:
        """The JSON of the case with `edit` made, in parts that are to be written in a row."""
        head, fields = self._head, edit.fields
        if not self._events or (fields and not fields.keys().isdisjoint(_GRAPH_FIELDS)):
            return _ascii(plain(edit.applied_to(self.case))), b"", b""
        if fields:
            head = self._before_events(msgspec.structs.replace(self.case, **fields))
        events = self._events.copy()
        if edit.events:
            for place, event in edit.events.items():
                events[place] = _ascii(_plain_event(event)) if event else b""
        if edit.appended:
            events.append(_ascii(_plain_event(edit.appended)))
        return head, b",".join(events if all(events) else filter(None, events)), b"]}"

    def _before_events(self, case: AgentCase) -> bytes:
        fields = _fields(case)
        fields.pop("events", None)
        fields["expected_events"] = self._expected
        return _ascii(fields)[:-1] + b',"events":['
