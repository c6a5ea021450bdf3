"""A JSON file, decoded a part at a time, so that a large one is cheap and each part has a line."""

import json
import re
from collections.abc import Iterator, KeysView
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from covey._errors import UsageError
from covey._files import is_deeper_than, pasting_fixes, read_text

MAX_BYTES = 256_000_000
MAX_DEPTH = 100

_DOCUMENTS = msgspec.json.Decoder(msgspec.Raw)
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_VALUE = msgspec.json.Decoder()
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels."


class Place(NamedTuple):
    """A line of a file."""

    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class _Source:
    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        self.data = data
        self._offset, self._line = 0, 1

    def line_at(self, offset: int) -> int:
        """The line of a byte. It counts on from the last call, so a full pass is linear."""
        if offset >= self._offset:
            self._line += self.data.count(b"\n", self._offset, offset)
        else:
            self._line -= self.data.count(b"\n", offset, self._offset)
        self._offset = offset
        return self._line


class Node:
    """One JSON value in a file, not yet decoded."""

    def __init__(self, source: _Source, raw: msgspec.Raw, offset: int, depth: int) -> None:
        self._source = source
        self._raw = raw
        self._offset = offset
        self._depth = depth
        self._fields: dict[str, msgspec.Raw] | None = None
        if depth > MAX_DEPTH:
            raise UsageError(f"{source.path}: {_TOO_DEEP}")

    @property
    def place(self) -> Place:
        """Where the value begins."""
        return Place(self._source.path, self._source.line_at(self._offset))

    @property
    def is_list(self) -> bool:
        """Whether the value is an array."""
        return self._source.data.startswith(b"[", self._offset)

    @property
    def fields(self) -> KeysView[str]:
        """An object's keys. Any other value has none."""
        if self._fields is None:
            is_object = self._source.data.startswith(b"{", self._offset)
            self._fields = self._decoded(_FIELDS) if is_object else {}
        return self._fields.keys()

    def field(self, *names: str) -> "Node | None":
        """The value under the first of `names` that this object has, if it has any."""
        name = next((name for name in names if name in self.fields), None)
        if name is None or self._fields is None:
            return None
        raw, data = self._fields[name], self._source.data
        after_key = max(self._offset, data.find(f'"{name}"'.encode(), self._offset))
        return Node(self._source, raw, max(data.find(raw, after_key), after_key), self._depth + 1)

    def items(self, *names: str) -> Iterator["Node"]:
        """The members of this array or, given `names`, of the array in that field."""
        if names:
            if (holder := self.field(*names)) is not None:
                yield from holder.items()
        elif self.is_list:
            members = self._decoded(_ITEMS)
            yield from _nodes(self._source, members, self._offset + 1, self._depth + 1)

    def get(self, *names: str) -> Any:
        """The decoded value of a field, or `None`."""
        node = self.field(*names)
        return None if node is None else node.value()

    def value(self) -> Any:
        """The value as plain data.

        Raises:
            UsageError: It is nested too deep, or holds a number or a character that is not legal.
        """
        value = self._decoded(_VALUE)
        if is_deeper_than([value], MAX_DEPTH - self._depth):
            raise UsageError(f"{self._source.path}: {_TOO_DEEP}")
        return value

    def _decoded(self, decoder: msgspec.json.Decoder[Any]) -> Any:
        try:
            return decoder.decode(self._raw)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _explained(
                self._source, f"in the value on line {self.place.line}, {error}"
            ) from None


def read_json(path: Path) -> list[Node]:
    """One JSON value, or several in a row as in JSON Lines.

    Raises:
        UsageError: The file cannot be read or is not JSON. The message has the line and the cause.
    """
    source = _Source(path, read_text(path, max_bytes=MAX_BYTES).encode())
    try:
        documents = _DOCUMENTS.decode_lines(source.data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _explained(source, str(error)) from None
    if not documents:
        raise UsageError(f"{path}: is empty.")
    return list(_nodes(source, documents, 0, 0))


def _nodes(source: _Source, values: list[msgspec.Raw], offset: int, depth: int) -> Iterator[Node]:
    """Wrap `values` with their offsets.

    Only commas and spaces lie between them, so a search from the last one finds the right place.
    """
    for raw in values:
        offset = source.data.find(raw, offset)
        yield Node(source, raw, offset, depth)
        offset += len(raw)


def _explained(source: _Source, fallback: str) -> UsageError:
    """An error with the line and the cause.

    msgspec reports at most a byte offset, so the file is parsed again with `json`.
    """
    text = source.data.decode().rstrip()
    decoder, space = json.JSONDecoder(parse_constant=_refuse_constant), re.compile(r"\s*")
    problem, at = f"is not valid JSON: {fallback}.", 0
    try:
        while at < len(text):
            at = gap.end() if (gap := space.match(text, at)) else at
            document, at = decoder.raw_decode(text, at)
            msgspec.json.encode(document)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        problem = f"line {error.lineno}, column {error.colno} is not valid JSON: {reason}."
        in_last_word = error.pos >= len(text) - 5 > 0 and text[-1] not in "]}"
        if error.pos >= len(text) or in_last_word or reason.startswith("Unterminated"):
            problem += " The file ends in the middle of a value, so it may be truncated."
        elif reason.startswith("Invalid control") and text[error.pos] in "\r\n":
            problem += " The line ends in the middle of a text, so it may be truncated."
        # Only where it broke off: a model's words inside may hold any of these marks.
        problem = " ".join([problem, *pasting_fixes(text[error.pos : error.pos + 3])])
    except UnicodeEncodeError as error:
        half, line = ascii(error.object[error.start]), text.count("\n", 0, at) + 1
        problem = (
            f"in the value that ends on line {line}, {half} is half of a character. Remove it."
        )
    except ValueError as error:
        line = text.count("\n", 0, at) + 1
        problem = f"is not valid JSON: in the value that begins on line {line}, {error}"
    except RecursionError:
        problem = _TOO_DEEP
    return UsageError(f"{source.path}: {problem}")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number. Write null.")
