"""Readers of trace files. Each turns one format into spans, and is chosen by an object's keys."""

from collections.abc import Iterator, Sequence

from covey._errors import UsageError
from covey._trace.formats import adk, jaeger, langfuse, otel, transcript
from covey._trace.json_file import Node
from covey._trace.spans import LogRecord, Span

# Keys under which an API or a viewer puts the records.
_ENVELOPES = ("spans", "trace", "traces", "data", "result")
_KNOWN = (
    "OpenTelemetry spans or log records, an export from Jaeger, Tempo, Langfuse or ADK, a chat "
    'transcript {"messages": [...]}, or a suite with schema_version and cases'
)


def read_records(documents: Sequence[Node]) -> Iterator[Span | LogRecord]:
    """The spans and log records of one file.

    Args:
        documents: The file's JSON values.

    Raises:
        UsageError: A value is in no known format, or lacks what its format requires.
    """
    if transcript.is_message(documents[0]):
        yield transcript.from_messages(documents, documents[0].place, {})
        return
    for document in documents:
        yield from _read(document)


def _read(node: Node) -> Iterator[Span | LogRecord]:
    if node.is_list:
        if items := list(node.items()):
            items.reverse()  # so that each is let go once it is read
            if transcript.is_message(items[-1]):
                yield transcript.from_messages(items[::-1], node.place, {})
                return
        while items:
            yield from _read(items.pop())
        return
    for reader in (adk, jaeger, langfuse, otel, transcript):
        if reader.recognises(node.fields):
            yield from reader.read(node)
            return
    inner = node.field(*_ENVELOPES)
    if inner is not None and (inner.is_list or inner.fields):
        yield from _read(inner)
    elif node.fields or node.value() != {}:  # a collector writes {} for an empty batch
        keys = ", ".join(list(node.fields)[:6])
        what = f"an object with the keys {keys:.200}" if keys else "a plain value"
        file, line = node.place
        raise UsageError(f"{file}: line {line} holds {what}, which is not a trace. Give {_KNOWN}.")
