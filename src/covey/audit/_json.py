"""Reading the audit's JSON files, with errors that give the place."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from covey._errors import UsageError
from covey._files import is_deeper_than, pasting_fixes, read_text

T = TypeVar("T")

MAX_BYTES = 256_000_000
MAX_DEPTH = 100

_SPACE = re.compile(r"\s*")


def read_documents(path: Path) -> list[Any]:
    """One JSON value, or several in a row as in JSON Lines."""
    text = read_text(path, max_bytes=MAX_BYTES).rstrip()
    if not text:
        raise UsageError(f"{path}: is empty.")
    decoder = json.JSONDecoder(parse_constant=_refuse_constant)
    documents, at = [], 0
    too_deep = UsageError(f"{path}: is nested deeper than the limit of {MAX_DEPTH} levels.")
    try:
        while at < len(text):
            space = _SPACE.match(text, at)
            document, at = decoder.raw_decode(text, space.end() if space else at)
            documents.append(document)
        if is_deeper_than(documents, MAX_DEPTH):
            raise too_deep
        msgspec.json.encode(documents)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        problem = f"{path}: {place} is not valid JSON: {error.msg}."
        # Only where it broke off: a model's words inside may hold any of these marks.
        fixes = pasting_fixes(text[error.pos : error.pos + 3])
        raise UsageError(" ".join([problem, *fixes])) from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise UsageError(f"{path}: {half} is half of a character. Remove it.") from None
    except ValueError as error:
        raise UsageError(f"{path}: is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    return documents


def read_as(path: Path, kind: type[T], what: str) -> T:
    document, *more = read_documents(path)
    if more:
        raise UsageError(f"{path}: is not {what}: it holds several JSON values.")
    if isinstance(document, dict):
        document.pop("$schema", None)
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: is not {what}: {error}.") from None


def pretty(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number. Write null.")
