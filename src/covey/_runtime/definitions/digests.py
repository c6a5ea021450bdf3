"""The digests that stored runs hold. For the same input, none of these may ever change."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

from covey._stored_names import stored_name

_MAX_DEPTH = 6
# Copying a hash is quicker than setting one up, and every step of a run needs two.
_EMPTY_HASHES = {size: blake2b(digest_size=size) for size in range(1, 17)}


def digest(text: str, size: int = 8) -> str:
    """`size` bytes of the text's BLAKE2b hash, in hexadecimal."""
    state = _EMPTY_HASHES[size].copy()
    state.update(text.encode())
    return state.hexdigest()


def describe_code(value: Any, depth: int = 0) -> Any:
    """A pattern, a function or a setting as plain data that is the same in every process."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if type(value) is types.FunctionType:
        if own_name := stored_name(value):
            return own_name
        if not hasattr(value, "__wrapped__"):
            return _source(value.__code__)
    if depth > _MAX_DEPTH:
        return None
    if isinstance(value, dict):
        return [[str(key), describe_code(item, depth + 1)] for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(str(describe_code(item, depth + 1)) for item in value)
    if isinstance(value, list | tuple):
        return [item if type(item) is str else describe_code(item, depth + 1) for item in value]
    if isinstance(value, functools.partial):
        return describe_code(value.func, depth + 1)
    if inspect.isroutine(value):
        code = getattr(inspect.unwrap(value), "__code__", None)
        return _source(code) if code else getattr(value, "__qualname__", "")
    if isinstance(value, type):
        return stored_name(value) or value.__qualname__
    kind = type(value)
    # Only declared fields count. Other attributes may be counters or clients that change in use.
    fields: Iterable[dataclasses.Field[Any]] = (
        dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    )
    settings = {field.name: getattr(value, field.name) for field in fields if field.compare}
    if own_name := stored_name(kind):
        # Defaults are left out, so that a release which adds an option changes no digest.
        defaults = {field.name: field.default for field in fields}
        settings = {name: item for name, item in settings.items() if item != defaults[name]}
        body = None
    else:
        body = getattr(kind, "run", None) or (kind.__call__ if callable(value) else None)
    name = own_name or kind.__name__
    return [name, describe_code(settings, depth + 1), describe_code(body, depth + 1)]


@functools.lru_cache(maxsize=1024)
def _source(code: types.CodeType) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, SyntaxError):  # typed at a prompt
        return code.co_qualname
