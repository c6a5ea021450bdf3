"""A session as ADK's web UI exports it and `--save_session` writes it: events, each with content.

It is read as a transcript. ADK's spans are OpenTelemetry's, and are read as such.
"""

from collections.abc import Iterator, Set

from covey._trace.formats import transcript
from covey._trace.json_file import Node
from covey._trace.spans import Span


def recognises(keys: Set[str]) -> bool:
    """Whether an object with these keys is a session."""
    return "events" in keys and ("appName" in keys or "app_name" in keys)


def read(node: Node) -> Iterator[Span]:
    """The span of a session. Its state serves as its metadata.

    Raises:
        UsageError: No event has content.
    """
    whole = (event for event in node.items("events") if not event.get("partial"))
    contents = [each for event in whole if (each := event.field("content")) and each.fields]
    fields = {"id": node.get("id"), "metadata": node.get("state")}
    yield transcript.from_messages(contents, node.place, fields)
