"""A trace as the rows and lanes that `assets/graph.js` draws."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from covey._report.captions import caption
from covey._runtime import Usage, entries
from covey._trace.graph import Event, Trace

_LONGEST_VALUE = 20_000

# An event's id, "fault", "broke" or "fork", and the words that go with it.
Mark = tuple[str | None, str, str]


def graph_of(
    trace: Trace, *, marks: Iterable[Mark] = (), replies: Iterable[entries.Replied] = ()
) -> dict[str, Any]:
    """The data for drawing `trace`. Its events must each come after their dependencies."""
    events = trace.events
    row_of = {event.event_id: row for row, event in enumerate(events)}
    names = (name for e in events for name in (e.actor_id, e.target_agent_id) if name is not None)
    lane_of = {name: lane for lane, name in enumerate(dict.fromkeys(names))}
    origin = min((t for e in events for t in (e.started, e.ended) if t is not None), default=0)
    spent = _spent_by_event(events, replies)
    rows = []
    for event in events:
        request = row_of.get(event.detail("request_id"))
        began = event.started if request is None else events[request].started
        at = event.started if event.ended is None else event.ended
        rows.append(
            {
                "id": event.event_id,
                "kind": event.kind,
                "status": event.status,
                "lane": lane_of[event.actor_id],
                "to": lane_of.get(event.target_agent_id or ""),
                "after": [row_of[earlier] for earlier in event.depends_on if earlier in row_of],
                "at": None if at is None else round(at - origin, 6),
                "took": None if began is None or at is None else round(at - began, 6),
                "used": spent.get(event.event_id),
                "caption": caption(event),
                "fields": [(name, in_full(value)) for name, value in _fields(event)],
            }
        )
    placed = [(row_of[at], kind, words) for at, kind, words in marks if at and at in row_of]
    return {"lanes": list(lane_of), "rows": rows, "marks": placed}


def _spent_by_event(
    events: Iterable[Event], replies: Iterable[entries.Replied]
) -> Mapping[str, Usage]:
    """Usage by event. A model's reply is not an event, so its agent's next one gets it."""
    next_step: dict[tuple[str, str], str] = {}
    for event in events:
        for earlier in event.depends_on:
            next_step.setdefault((event.actor_id, earlier), event.event_id)
    spent: defaultdict[str, Usage] = defaultdict(Usage)
    for reply in (each for each in replies if not each.kept):
        steps = (next_step.get((reply.agent, earlier)) for earlier in reversed(reply.after))
        if step := next(filter(None, steps), None):
            spent[step] += reply.reply.usage
    return spent


def _fields(event: Event) -> Iterator[tuple[str, object]]:
    if call := event.tool_call:
        yield "tool", call.name
        yield "arguments", call.input_parameters
        if event.status == "ok":
            yield "result", call.output
    yield from (field for field in event.payload.items() if field[0] != "status")


def in_full(value: object) -> str:
    """`value` as text of bounded length. As JSON, JavaScript would round large integers."""
    if not isinstance(value, str):
        value = msgspec.json.format(msgspec.json.encode(value)).decode()
    if (more := len(value) - _LONGEST_VALUE) > 0:
        return f"{value[:_LONGEST_VALUE]}\n... and {more:,} more characters"
    return value
