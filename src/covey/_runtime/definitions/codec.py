"""Values cross the journal as JSON, shaped by a type annotation."""

import contextlib
import functools
import inspect
import sys
import typing
import weakref
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import msgspec

from covey._errors import UsageError


class TypeMismatch(ValueError):
    """A value does not fit its annotation."""


def _encode_other(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")


def _decode_other(kind: type, value: Any) -> Any:
    if issubclass(kind, PurePath) and isinstance(value, str):
        return kind(value)
    raise TypeError(f"Expected `{kind.__name__}`, got `{type(value).__name__}`")


def _describe_other(kind: type) -> dict[str, Any]:
    if issubclass(kind, PurePath):
        return {"type": "string"}
    raise NotImplementedError


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode
# Sets have no order of their own, and a key made from one must be the same in every process.
_encode_in_order = msgspec.json.Encoder(enc_hook=_encode_other, order="deterministic").encode
_decode = msgspec.json.Decoder().decode


class Codec:
    """Checks a value against an annotation, and turns it into plain JSON data and back."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._adapter: Any = None
        try:
            if _needs_pydantic(annotation, set()):
                self._adapter = sys.modules["pydantic"].TypeAdapter(annotation)
            else:
                self._decoder = msgspec.json.Decoder(
                    annotation, strict=False, dec_hook=_decode_other
                )
        except (TypeError, NameError) as error:
            raise UsageError(f"{annotation!r} cannot be stored as JSON: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return codec_for, (self.annotation,)

    def dump(self, value: Any, *, in_order: bool = False) -> Any:
        """`value` as plain data in the annotation's own form: 10 for a float becomes 10.0."""
        if type(value) is str and value.isascii() and self.annotation in (str, Any):
            return value
        encode = _encode_in_order if in_order else _encode
        try:
            data = encode(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeMismatch(str(error)) from None
        return _decode(data if self.annotation is Any else encode(self._parse(data)))

    def load(self, data: Any) -> Any:
        """A fresh value, so that changing it cannot change the record."""
        if type(data) is str and self.annotation in (str, Any):
            return data
        return self._parse(_encode(data))

    def _parse(self, text: bytes) -> Any:
        try:
            if self._adapter is not None:
                return self._adapter.validate_json(text)
            return self._decoder.decode(text)
        except msgspec.ValidationError as error:
            raise TypeMismatch(str(error)) from None
        except ValueError as error:
            problems = error.errors() if hasattr(error, "errors") else []
            lines = [f"{'.'.join(map(str, p['loc']))} {p['msg']}".strip() for p in problems]
            raise TypeMismatch("; ".join(lines) or str(error)) from None

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        try:
            if self._adapter is not None:
                return dict(self._adapter.json_schema())
            schema = msgspec.json.schema(self.annotation, schema_hook=_describe_other)
        except TypeError:
            raise UsageError(
                f"{self.annotation!r} cannot be stored as JSON. Use plain values, a dataclass, "
                "a TypedDict, a msgspec.Struct or a pydantic model."
            ) from None
        if "$ref" in schema:  # providers want the outermost object spelled out
            name = schema["$ref"].rpartition("/")[2]
            definitions = schema["$defs"]
            schema = dict(definitions[name])
            if b'"$ref"' in _encode(definitions):
                schema["$defs"] = definitions
        return schema


def _needs_pydantic(annotation: Any, seen: set[int]) -> bool:
    if "pydantic" not in sys.modules or id(annotation) in seen:
        return False
    if type(annotation).__module__.startswith(("pydantic", "annotated_types")):
        return True
    inner = list(typing.get_args(annotation))
    if isinstance(annotation, type):
        seen.add(id(annotation))
        if annotation.__module__.startswith("pydantic"):
            return True
        with contextlib.suppress(NameError, TypeError):
            inner += typing.get_type_hints(annotation, include_extras=True).values()
    return any(_needs_pydantic(part, seen) for part in inner)


ANY = Codec(Any)
TEXT = Codec(str)
_codecs = weakref.WeakValueDictionary[int, Codec]()


def codec_for(annotation: Any) -> Codec:
    """Raises `UsageError` for a type that JSON cannot hold."""
    if annotation is str:
        return TEXT
    if annotation in (Any, object, inspect.Signature.empty):
        return ANY
    # By identity, since equal annotations, such as `A | B` and `B | A`, have different schemas.
    # A codec keeps its annotation alive, so the id is not reused while the entry is here.
    codec = _codecs.get(id(annotation))
    if codec is None:
        codec = _codecs[id(annotation)] = Codec(annotation)
    return codec


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations of a function, a partial or a callable object, with strings resolved."""
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    try:
        return typing.get_type_hints(function, include_extras=True)
    except NameError as error:
        raise UsageError(
            f"{function.__name__}: an annotation cannot be resolved: {error}. "
            "Define or import that name at the top level of the module."
        ) from None


def as_text(data: Any) -> str:
    """Plain data as a model or a person reads it."""
    if isinstance(data, str):
        return data
    return "" if data is None else _encode(data).decode()
