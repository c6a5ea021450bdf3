"""Chat transcripts: {"messages": [...]}, or the messages alone.

A transcript is what a model would be sent next, so it is read as one model span with that input.
"""

from collections.abc import Iterator, Sequence, Set
from typing import Any

from covey._errors import UsageError
from covey._trace.json_file import Node, Place
from covey._trace.messages import message_from
from covey._trace.spans import Span

# tau-bench calls its messages "traj".
_KEYS = ("messages", "traj")


def recognises(keys: Set[str]) -> bool:
    """Whether an object with these keys is a transcript."""
    return not keys.isdisjoint(_KEYS)


def is_message(node: Node) -> bool:
    """Whether this is one message, so that those beside it are the rest of a transcript."""
    return "role" in node.fields and not recognises(node.fields)


def read(node: Node) -> Iterator[Span]:
    """The span of a transcript. The fields beside its messages become attributes.

    Raises:
        UsageError: It has no messages, or one of them is not a message.
    """
    others = {name: node.get(name) for name in node.fields if name not in _KEYS}
    yield from_messages(list(node.items(*_KEYS)), node.place, others)


def from_messages(nodes: Sequence[Node], place: Place, fields: dict[str, Any]) -> Span:
    """The span of a list of messages.

    Args:
        nodes: The messages.
        place: Where the transcript begins. It names a transcript that has no id.
        fields: What else is known of it, such as its `id` and its `tools`.

    Raises:
        UsageError: There are no messages, or one of them is not a message.
    """
    if not nodes:
        raise UsageError(f"{place.file}: line {place.line}: there is no list of messages.")
    messages, lines = [], []
    for node in nodes:
        message = message_from(node.value())
        if message is None:
            raise UsageError(
                f"{place.file}: line {node.place.line} is not a chat message: it needs a role, "
                "as in OpenAI's and Anthropic's."
            )
        messages.append(message)
        lines.append(node.place.line)
    attributes = {
        **fields,
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": messages,
        "gen_ai.tool.definitions": fields.get("tools", fields.get("functions")),
    }
    name = str(fields.get("id") or f"line-{place.line}")
    return Span(name, "message", None, "transcript", 0, 0, attributes, place, message_lines=lines)
