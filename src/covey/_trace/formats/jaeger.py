"""The JSON that Jaeger's UI downloads, and that its /api/traces answers with."""

import sys
from collections.abc import Iterator, Set
from typing import Any

from covey._trace.json_file import Node
from covey._trace.spans import Span, SpanEvent, optional, reading, required


def recognises(keys: Set[str]) -> bool:
    """Whether an object with these keys is one of Jaeger's traces or spans."""
    return "traceID" in keys and ("spans" in keys or "spanID" in keys)


def read(node: Node) -> Iterator[Span]:
    """The spans of a trace, or a single span.

    Raises:
        UsageError: A span lacks its ids or its times.
    """
    with reading(node.place, "a Jaeger trace"):
        processes = (node.get("processes") or {}).items()
        resources = {
            name: {"service.name": process.get("serviceName"), **_tags(process.get("tags"))}
            for name, process in processes
        }
    for item in node.items("spans") if "spans" in node.fields else [node]:
        place, fields = item.place, item.value()
        with reading(place, "a Jaeger span"):
            tags, trace_id = _tags(fields.get("tags")), str(required(fields, "traceID"))
            links = sorted(fields.get("references") or (), key=lambda r: r["refType"] != "CHILD_OF")
            parents = [
                link["spanID"] for link in links if link.get("traceID", trace_id) == trace_id
            ]
            parent = parents[0] if parents else optional(fields, "parentSpanID")
            failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
            logs = [_tags(log.get("fields")) for log in fields.get("logs") or ()]
            start = int(required(fields, "startTime"))
            span = Span(
                trace_id,
                str(required(fields, "spanID")),
                None if parent is None else str(parent),
                str(fields.get("operationName") or "span"),
                start * 1000,
                (start + int(required(fields, "duration"))) * 1000,
                tags,
                place,
                str(tags.get("otel.status_description", "")) if failed else None,
                [SpanEvent(str(log.get("event", "")), log) for log in logs] or (),
                resources.get(fields.get("processID")),
            )
        yield span


def _tags(tags: list[dict[str, Any]] | None) -> dict[str, Any]:
    return {sys.intern(str(tag["key"])): tag.get("value") for tag in tags or ()}
