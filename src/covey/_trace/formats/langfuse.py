"""Langfuse's traces and observations: the UI's download, its exports, and its API's answers."""

from collections.abc import Iterator, Set
from typing import Any

from covey._trace.json_file import Node
from covey._trace.messages import parsed, unquoted
from covey._trace.spans import Span, nanoseconds, optional, reading, required

_KINDS = {"GENERATION": "LLM", "TOOL": "TOOL", "AGENT": "AGENT", "RETRIEVER": "RETRIEVER"}
_TRACE_IDS, _STARTS = ("traceId", "trace_id"), ("startTime", "start_time")


def recognises(keys: Set[str]) -> bool:
    """Whether an object with these keys is an observation, a trace, or a trace's download."""
    return "observations" in keys or _is_observation(keys) or _is_trace(keys)


def _is_observation(keys: Set[str]) -> bool:
    return "id" in keys and "type" in keys and not keys.isdisjoint(_TRACE_IDS)


def _is_trace(keys: Set[str]) -> bool:
    named = "sessionId" in keys or "session_id" in keys
    return named and "id" in keys and "timestamp" in keys and "messages" not in keys


def read(node: Node) -> Iterator[Span]:
    """A span for each observation, under one for the trace if that is there.

    Raises:
        UsageError: An observation lacks its ids or its start.
    """
    if _is_observation(node.fields):
        yield _observation(node, None)
        return
    trace, trace_id = node.field("trace") or node, None
    if "id" in trace.fields:
        fields = {name: trace.get(name) for name in trace.fields if name != "observations"}
        with reading(trace.place, "a Langfuse trace"):
            trace_id, time = str(fields["id"]), nanoseconds(fields.get("timestamp") or 0)
            name, attributes = str(fields.get("name") or "trace"), _attributes(fields)
        yield Span(trace_id, f"trace {trace_id}", None, name, time, time, attributes, trace.place)
    for item in (node if "observations" in node.fields else trace).items("observations"):
        if item.fields:  # a list of traces has only their observations' ids
            yield _observation(item, trace_id)


def _observation(node: Node, trace_id: str | None) -> Span:
    place, fields = node.place, node.value()
    with reading(place, "a Langfuse observation"):
        trace_id = trace_id or str(required(fields, *_TRACE_IDS))
        attributes = _attributes(fields)
        if kind := _KINDS.get(str(fields.get("type")).upper()):
            attributes.setdefault("openinference.span.kind", kind)
        start = required(fields, *_STARTS)
        parent = optional(fields, "parentObservationId", "parent_observation_id")
        reason = str(optional(fields, "statusMessage", "status_message") or "")
        return Span(
            trace_id,
            str(required(fields, "id")),
            str(parent or f"trace {trace_id}"),
            str(fields.get("name") or "span"),
            nanoseconds(start),
            nanoseconds(optional(fields, "endTime", "end_time") or start),
            attributes,
            place,
            reason if fields.get("level") == "ERROR" else None,
        )


def _attributes(fields: dict[str, Any]) -> dict[str, Any]:
    metadata = parsed(fields.get("metadata"))
    metadata = metadata if isinstance(metadata, dict) else {}
    # What came in through OpenTelemetry keeps its attributes here.
    original = parsed(metadata.pop("attributes", None))
    own = {
        "langfuse.id": fields["id"],
        "metadata": metadata,
        "session.id": optional(fields, "sessionId", "session_id"),
        "input.value": unquoted(fields.get("input")),
        "output.value": unquoted(fields.get("output")),
    }
    kept = {key: value for key, value in own.items() if value is not None}
    return {**(original if isinstance(original, dict) else {}), **kept}
