"""Cases as the JSON that an evaluator reads. An event that a mutant keeps is encoded once."""

import json
import re
from typing import Any

import msgspec

from covey._trace.cases import AgentCase, AgentEvent
from covey.audit._edits import Edit

_GRAPH_FIELDS = ("agents", "events", "expected_events", "root_agent_id")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_encode = msgspec.json.Encoder().encode


def plain(case: AgentCase) -> dict[str, Any]:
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


def _plain_event(event: AgentEvent) -> dict[str, Any]:
    fields = msgspec.structs.asdict(event)
    del fields["started"], fields["ended"]
    if event.tool_call is None:
        del fields["tool_call"]
    return fields


def _ascii(value: Any) -> bytes:
    data = _encode(value)
    if data.isascii():
        return data
    return _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], data.decode()).encode()


class Encoder:
    """Encodes one case and its mutants, each as a few pieces to write one after another."""

    def __init__(self, case: AgentCase) -> None:
        self.case = case
        self._events = [_ascii(_plain_event(event)) for event in case.events]
        self._expected = msgspec.Raw(_ascii([_plain_event(e) for e in case.expected_events]))
        self._head = self._before_events(case)

    def pieces(self, edit: Edit) -> tuple[bytes, ...]:
        fields = edit.fields
        if not self.case.events or (fields and not fields.keys().isdisjoint(_GRAPH_FIELDS)):
            return (_ascii(plain(edit.applied_to(self.case))),)
        head = self._before_events(self.case.with_changes(**fields)) if fields else self._head
        events, removed = self._events.copy(), False
        for place, event in edit.events.items() if edit.events else ():
            events[place] = _ascii(_plain_event(event)) if event else b""
            removed = removed or event is None
        if edit.appended:
            events.append(_ascii(_plain_event(edit.appended)))
        return head, b",".join(filter(None, events) if removed else events), b"]}"

    def _before_events(self, case: AgentCase) -> bytes:
        fields = _fields(case)
        fields.pop("events", None)
        fields["expected_events"] = self._expected
        return _ascii(fields)[:-1] + b',"events":['
