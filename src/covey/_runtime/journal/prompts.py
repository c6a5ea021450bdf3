"""A model's request as parts that are named by their hashes, so that each is stored once.

The instructions, the tools and each message are a part. A long list of messages is a tree of parts,
whose nodes end wherever a hash happens to. So a request that adds messages at one end, or drops
them at the other, shares all but a few nodes with the one before, even one of another run.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from covey._runtime.definitions.messages import Message, ModelRequest
from covey._runtime.journal.entries import Prompt

# A node ends at a hash that ends in one of these, which makes it about this long.
_LAST_DIGITS, _USUAL_NODE, _LONGEST_NODE = "08", 8, 32
_encode = msgspec.json.Encoder().encode
_decode_message = msgspec.json.Decoder(Message).decode


def _named(value: Any) -> tuple[str, bytes]:
    text = _encode(value)
    return hashlib.sha256(text).hexdigest()[:32], text


class Parts:
    """JSON texts by their hashes, and for each that is a node, the hashes in it."""

    def __init__(self) -> None:
        self.texts: dict[str, bytes] = {}
        self.children: dict[str, list[str]] = {}

    def add(self, value: Any) -> str:
        name, text = _named(value)
        self.texts[name] = text
        return name

    def add_tree(self, level: list[str]) -> list[str]:
        """Over these parts. Gives its top."""
        while len(level) > _USUAL_NODE:
            nodes: list[list[str]] = [[]]
            for name in level:
                last = nodes[-1]
                if len(last) == _LONGEST_NODE or (len(last) > 1 and last[-1][-1] in _LAST_DIGITS):
                    nodes.append([])
                nodes[-1].append(name)
            level = [self.add(node) for node in nodes]
            self.children.update(zip(level, nodes, strict=True))
        return level


class Splitter:
    """A request mostly has the very objects that the last one had, and those are hashed once."""

    def __init__(self) -> None:
        # By `id`: the message, which keeps that its own, with its hash and its text.
        self._last: dict[int, tuple[Message, str, bytes]] = {}

    def split(self, request: ModelRequest) -> tuple[Prompt, Parts, Parts]:
        """The request by its hashes, the parts that its agent brings, and its messages' parts."""
        own, said, last = Parts(), Parts(), self._last
        messages = [last.get(id(each)) or (each, *_named(each)) for each in request.messages]
        self._last = {id(each[0]): each for each in messages}
        said.texts = {name: text for _, name, text in messages}
        tools = [
            {"name": tool.name, "description": tool.description, "schema": tool.schema}
            for tool in request.tools
        ]
        prompt = Prompt(
            request.instructions and own.add(request.instructions),
            said.add_tree([name for _, name, _ in messages]),
            own.add({"tools": tools}) if tools else "",
            own.add(request.output_schema) if request.output_schema else "",
        )
        return prompt, own, said


def names_in(prompt: Prompt) -> list[str]:
    return [*filter(None, (prompt.instructions, prompt.tools, prompt.output)), *prompt.messages]


def children_of(text: bytes) -> list[str]:
    """Only a node is a JSON array."""
    return msgspec.json.decode(text, type=list[str]) if text.startswith(b"[") else []


class Request(msgspec.Struct, frozen=True):
    """What a model was sent, put together again."""

    instructions: str
    messages: list[Message]
    tools: list[dict[str, Any]]
    output_schema: dict[str, Any] | None


class Joiner:
    """Puts requests together. They share one object for each part."""

    def __init__(self, texts: Mapping[str, bytes]) -> None:
        self._texts = texts
        self._values: dict[str, Any] = {}

    def request(self, prompt: Prompt) -> Request | None:
        """`None` if a part is not there."""
        try:
            return Request(
                prompt.instructions and self._value(prompt.instructions),
                self._messages(prompt.messages),
                self._value(prompt.tools)["tools"] if prompt.tools else [],
                self._value(prompt.output) if prompt.output else None,
            )
        except KeyError:
            return None

    def _value(self, name: str, decode: Any = msgspec.json.decode) -> Any:
        if name not in self._values:
            self._values[name] = decode(self._texts[name])
        return self._values[name]

    def _messages(self, top: list[str]) -> list[Message]:
        messages, todo = [], top[::-1]
        while todo:
            if children := children_of(self._texts[name := todo.pop()]):
                todo += reversed(children)
            else:
                messages.append(self._value(name, _decode_message))
        return messages
