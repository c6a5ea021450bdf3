"""OpenTelemetry spans, from OTLP JSON or from the flat lists that exporters write."""

import datetime
from collections.abc import Iterator
from typing import Any

import msgspec

from covey._errors import UsageError


class Span(msgspec.Struct, eq=False):
    """Times are nanoseconds. `error` is `None` unless the span failed."""

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    start: int
    end: int
    attributes: dict[str, Any]
    error: str | None


def looks_like_spans(document: Any) -> bool:
    marks = {"resourceSpans", "resource_spans", "batches", "spans", "span_id", "spanId", "context"}
    return isinstance(document, list) or (
        isinstance(document, dict) and bool(marks & set(document))
    )


def read_spans(documents: list[Any]) -> list[Span]:
    spans = {}
    for number, raw in enumerate(_raw_spans(documents), 1):
        try:
            span = _span(raw)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            fault = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"span {number} is not an OpenTelemetry span: {fault}.") from None
        spans[span.trace_id, span.span_id] = span  # an exporter that retries sends one twice
    return list(spans.values())


_WRAPPERS = ("resourceSpans", "resource_spans", "batches", "scopeSpans", "scope_spans", "spans")


def _raw_spans(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _raw_spans(item)
    elif isinstance(value, dict) and (key := next((k for k in _WRAPPERS if k in value), None)):
        yield from _raw_spans(value[key])
    elif not (isinstance(value, dict) and value.keys() <= {"resource", "scope", "schemaUrl"}):
        yield value


def _span(raw: dict[str, Any]) -> Span:
    fields = {**raw, **(raw.get("context") or {})}

    def field(*names: str, required: bool = True) -> Any:
        for name in names:
            if fields.get(name) not in (None, ""):
                return fields[name]
        if required:
            raise KeyError(names[0])
        return None

    attributes = fields.get("attributes") or {}
    if isinstance(attributes, list):
        attributes = _pairs(attributes)
    status = fields.get("status") or {}
    status = status if isinstance(status, dict) else {"code": status}
    code = str(status.get("code", status.get("status_code", fields.get("status_code")))).upper()
    error = None
    if code == "2" or code.endswith("ERROR") or attributes.get("error.type"):
        said = status.get("message") or status.get("description") or attributes.get("error.type")
        error = str(said or "error")
    parent = field("parent_span_id", "parentSpanId", "parent_id", required=False)
    return Span(
        str(field("trace_id", "traceId")),
        str(field("span_id", "spanId")),
        None if parent is None else str(parent),
        str(fields.get("name") or "span"),
        _nanoseconds(field("start_time", "startTimeUnixNano", "start_time_unix_nano")),
        _nanoseconds(field("end_time", "endTimeUnixNano", "end_time_unix_nano")),
        attributes,
        error,
    )


def _nanoseconds(time: Any) -> int:
    if isinstance(time, str) and not time.isdecimal():
        return round(datetime.datetime.fromisoformat(time).timestamp() * 1e6) * 1000
    # Only the order matters, and a fraction means that the unit is seconds.
    return round(time * 1e9) if isinstance(time, float) and time < 1e11 else int(time)


def _pairs(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    return {str(pair["key"]): _any_value(pair.get("value") or {}) for pair in pairs}


def _any_value(value: dict[str, Any]) -> Any:
    for kind, content in value.items():
        if kind.startswith("array"):
            return [_any_value(item) for item in content.get("values", ())]
        if kind.startswith("kvlist"):
            return _pairs(content.get("values", ()))
        return int(content) if kind.startswith("int") else content
    return None
