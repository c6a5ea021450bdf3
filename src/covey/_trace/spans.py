"""The one span model that every trace format is read into."""

import contextlib
import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from covey._errors import UsageError
from covey._trace.json_file import Place


class SpanEvent(msgspec.Struct, gc=False):
    """An event of a span. A log record is one too, with the fields of its body as attributes."""

    name: str
    attributes: dict[str, Any]


class Span(msgspec.Struct, gc=False):
    """One operation, as OpenTelemetry describes it.

    Attributes:
        start: Nanoseconds, as is `end`. Only the order of times matters.
        error: `None` unless the status is an error. Empty if the status gives no reason.
        resource: The attributes of the process that made the span.
        message_lines: For a transcript, the line on which each of its messages begins.
    """

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    start: int
    end: int
    attributes: dict[str, Any]
    place: Place
    error: str | None = None
    events: Sequence[SpanEvent] = ()
    resource: Mapping[str, Any] | None = None
    message_lines: Sequence[int] = ()

    def first(self, *keys: str) -> Any:
        """The value of the first of these attributes that the span has, or `None`."""
        attributes = self.attributes
        for key in keys:
            if (value := attributes.get(key)) is not None:
                return value
        return None


class LogRecord(msgspec.Struct, gc=False):
    """An event that was exported apart from its span. The ids are empty if it had none."""

    trace_id: str
    span_id: str
    time: int
    event: SpanEvent
    place: Place


def required(fields: Mapping[str, Any], *names: str) -> Any:
    """The first of these spellings of a field that has a value.

    Raises:
        KeyError: None has. `reading` turns it into a message.
    """
    value = optional(fields, *names)
    if value is None:
        raise KeyError(names[0])
    return value


def optional(fields: Mapping[str, Any], *names: str) -> Any:
    """The first of these spellings of a field that has a value, or `None`."""
    for name in names:
        if (value := fields.get(name)) is not None and value != "":
            return value
    return None


def nanoseconds(time: Any) -> int:
    """A time from a number or from ISO 8601 text. A small number with a fraction is seconds."""
    if isinstance(time, str) and not time.isdecimal():
        moment = datetime.datetime.fromisoformat(time)
        return round(moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() * 1e6) * 1000
    return round(time * 1e9) if isinstance(time, float) and time < 1e11 else int(time)


def log_event(name: Any, body: Any, attributes: Mapping[str, Any]) -> SpanEvent:
    """A log record's name, body and attributes as an event."""
    fields = body if isinstance(body, dict) else {"content": body}
    return SpanEvent(str(name or attributes.get("event.name") or ""), {**attributes, **fields})


@contextlib.contextmanager
def reading(place: Place, what: str) -> Iterator[None]:
    """Report a record of the wrong shape as the user's error.

    Args:
        place: Where the record is.
        what: What it should have been, such as "a Jaeger span".

    Raises:
        UsageError: The block met a missing field, or a value of the wrong type.
    """
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else f"{error}"
        if isinstance(error, AttributeError):
            fault = "it has a plain value or a list where an object belongs"
        raise UsageError(f"{place.file}: line {place.line} is not {what}: {fault}.") from None
