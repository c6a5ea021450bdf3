"""OpenTelemetry's spans and log records.

They come in OTLP's JSON, which Tempo also answers with, or one by one as the SDK's console
exporter and ADK's web server write them.
"""

import sys
from collections.abc import Iterator, Set
from typing import Any

from covey._trace.json_file import Node
from covey._trace.spans import (
    LogRecord,
    Span,
    SpanEvent,
    log_event,
    nanoseconds,
    optional,
    reading,
    required,
)

_RESOURCES = ("resourceSpans", "resource_spans", "batches", "resourceLogs", "resource_logs")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "scopeLogs", "scope_logs")
_RECORDS = ("spans", "logRecords", "log_records")
_SPAN_IDS = ("span_id", "spanId", "context.span_id")
_TRACE_IDS = ("trace_id", "traceId", "context.trace_id")
_STARTS = ("start_time", "startTimeUnixNano", "start_time_unix_nano")
_LOG_TIMES = ("timeUnixNano", "time_unix_nano", "timestamp", "observedTimeUnixNano")
_MARKS = frozenset((*_RESOURCES, *_SCOPES, *_SPAN_IDS))


def recognises(keys: Set[str]) -> bool:
    """Whether an object with these keys is an OTLP request, a part of one, or a record."""
    return not _MARKS.isdisjoint(keys) or ("context" in keys and "start_time" in keys)


def read(node: Node) -> Iterator[Span | LogRecord]:
    """The records in an object that `recognises` accepts.

    Raises:
        UsageError: A span lacks its ids or its times.
    """
    if node.fields.isdisjoint((*_RESOURCES, *_SCOPES)):
        yield _record(node, None)
        return
    batches = [batch for key in _RESOURCES for batch in node.items(key)] or [node]
    for batch in batches:
        with reading(batch.place, "an OpenTelemetry resource"):
            resource = _attributes(batch.get("resource") or {})
        for scope in batch.items(*_SCOPES):
            for record in scope.items(*_RECORDS):
                yield _record(record, resource)


def _record(node: Node, resource: dict[str, Any] | None) -> Span | LogRecord:
    place, fields = node.place, node.value()
    with reading(place, "an OpenTelemetry span"):
        fields.update(fields.get("context") or ())
        attributes = _attributes(fields)
        time = optional(fields, *_LOG_TIMES, "observed_timestamp")
        if fields.keys().isdisjoint(_STARTS) and (time is not None or "body" in fields):
            trace, span = optional(fields, *_TRACE_IDS), optional(fields, *_SPAN_IDS)
            event = _log(fields, attributes)
            return LogRecord(
                str(trace or ""), str(span or ""), nanoseconds(time or 0), event, place
            )
        if "span_kind" in fields:  # Phoenix moves this attribute out
            attributes.setdefault("openinference.span.kind", fields["span_kind"])
        events = [
            _log(event, _attributes(event))
            for key in ("events", "span_events", "logs")
            for event in fields.get(key) or ()
        ]
        parent = optional(fields, "parent_span_id", "parentSpanId", "parent_id")
        return Span(
            sys.intern(str(required(fields, *_TRACE_IDS))),
            str(required(fields, *_SPAN_IDS)),
            None if parent is None else str(parent),
            str(fields.get("name") or "span"),
            nanoseconds(required(fields, *_STARTS)),
            nanoseconds(required(fields, "end_time", "endTimeUnixNano", "end_time_unix_nano")),
            attributes,
            place,
            _error(fields),
            events or (),
            resource or _attributes(fields.get("resource") or {}) or None,
        )


def _log(fields: dict[str, Any], attributes: dict[str, Any]) -> SpanEvent:
    name, body = optional(fields, "name", "eventName", "event_name"), fields.get("body")
    if isinstance(body, dict) and len(body) == 1 and next(iter(body)).lower().endswith("value"):
        body = _any_value(body)
    return log_event(name, {} if body is None else body, attributes)


def _error(fields: dict[str, Any]) -> str | None:
    status = fields.get("status") or {}
    status = status if isinstance(status, dict) else {"code": status}
    code = str(optional(status, "code", "status_code") or fields.get("status_code")).upper()
    if code != "2" and not code.endswith("ERROR"):
        return None
    return str(optional(status, "message", "description") or fields.get("status_message") or "")


def _attributes(holder: dict[str, Any]) -> dict[str, Any]:
    attributes = holder.get("attributes") or {}
    return _pairs(attributes) if isinstance(attributes, list) else dict(attributes.items())


def _pairs(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    return {sys.intern(str(pair["key"])): _any_value(pair.get("value") or {}) for pair in pairs}


def _any_value(value: dict[str, Any]) -> Any:
    for kind, content in value.items():
        if kind.startswith("array"):
            return [_any_value(item) for item in content.get("values", ())]
        if kind.startswith("kvlist"):
            return _pairs(content.get("values", ()))
        return int(content) if kind.startswith("int") else content
    return None
