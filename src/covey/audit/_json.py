"""Reading the audit's JSON files, with errors that give the place."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from covey._errors import UsageError
from covey._trace.json_file import read_json

T = TypeVar("T")


def read_as(path: Path, kind: type[T], what: str) -> T:
    """The one JSON value in a file, as a `kind`.

    Raises:
        UsageError: The file is not JSON, or is not `what`, such as "a baseline".
    """
    node, *more = read_json(path)
    document = node.value()
    if more:
        raise UsageError(f"{path}: is not {what}: it holds several JSON values.")
    if isinstance(document, dict):
        document.pop("$schema", None)
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: is not {what}: {error}.") from None


def pretty(value: Any) -> bytes:
    """`value` as the content of a JSON file."""
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"
