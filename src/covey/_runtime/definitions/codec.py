"""Values cross the journal as JSON, shaped by a type annotation.

A value is validated once, when it is stored. Whoever reads it, live or on resume, gets a fresh copy
of what that validation gave.
"""

import contextlib
import dataclasses
import functools
import inspect
import json
import sys
import typing
import weakref
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import msgspec

from covey._errors import UsageError
from covey._runtime.definitions import plain
from covey._runtime.definitions.files import File, files_in
from covey._runtime.definitions.plain import TypeMismatch as TypeMismatch
from covey._runtime.definitions.plain import as_text as as_text
from covey._runtime.definitions.set_order import with_sorted_sets
from covey._runtime.definitions.snapshots import NoSnapshot, Snapshots

_PYDANTIC_MODULES = ("pydantic", "annotated_types")
_FILE = b'"type":"file"'
_STEADY_FACTORIES = (list, dict, set, frozenset, tuple, str, int, float)


class Stored(msgspec.Struct, frozen=True, gc=False):
    """A value that has been validated.

    Attributes:
        data: It as plain data, which is what the record shows.
        exact: Its snapshot in a list, if reading `data` back might give something else.
        files: The files in it, of which `data` has only the hashes.
    """

    data: Any
    exact: list[Any] | None = None
    files: tuple[File, ...] = ()


def _decode_other(kind: type, value: Any) -> Any:
    if issubclass(kind, PurePath) and isinstance(value, str | PurePath):
        return kind(value)
    raise TypeError(f"Expected `{kind.__name__}`, got `{type(value).__name__}`")


def _describe_other(kind: type) -> dict[str, Any]:
    if issubclass(kind, PurePath):
        return {"type": "string"}
    raise NotImplementedError


class Codec:
    """Checks a value against an annotation, and turns it into plain JSON data and back.

    pydantic validates what mentions any of its types, and the unions that msgspec cannot tell
    apart. msgspec validates the rest.

    Attributes:
        runs_own_code: Whether validating may run a validator or a `__post_init__`.
        may_vary: Whether validating the same data twice may give two values.
    """

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        parts = list(_parts_of(annotation))
        classes = [part for part in parts if isinstance(part, type)]
        self._snapshots = Snapshots(classes)
        self._adapter: Any = None
        # The first release left pydantic's dataclasses to msgspec, and digests hold that schema.
        self._has_pydantic_schema = any(map(_is_pydantic, parts))
        if self._has_pydantic_schema or any(map(_has_pydantic_hooks, classes)):
            self._adapter = _adapter_for(annotation)
        else:
            try:
                self._decoder = msgspec.json.Decoder(
                    annotation, strict=False, dec_hook=_decode_other
                )
            except (TypeError, NameError) as error:
                self._adapter = _adapter_for(annotation, error)
        self.runs_own_code = self._adapter is not None or any(map(_has_post_init, classes))
        self.may_vary = self.runs_own_code or any(map(_has_varying_default, classes))

    def __reduce__(self) -> tuple[Any, ...]:
        return codec_for, (self.annotation,)

    def validate(self, given: Any) -> Any:
        """What the type's own library makes of `given`. Raises `TypeMismatch`."""
        try:
            return self._validate(given)
        except TypeMismatch:
            if not hasattr(given, "tolist"):
                raise
            return self._validate(given.tolist())  # a Series where a list is declared

    def _validate(self, given: Any) -> Any:
        if self.runs_own_code and not plain.is_plain(given):
            # An instance was validated when it was made, and both libraries leave it alone.
            with contextlib.suppress(ValueError, msgspec.ValidationError):
                if self._adapter is not None:
                    return self._adapter.validate_python(given)
                return self._convert(given)
        given = with_sorted_sets(given)
        text = plain.encode(given)
        data = plain.with_non_finite(given, text)
        with _as_mismatch():
            if self._adapter is not None:
                return self._adapter.validate_json(text if data is None else json.dumps(data))
            return self._decoder.decode(text) if data is None else self._convert(data)

    def _convert(self, value: Any) -> Any:
        return msgspec.convert(
            value, self.annotation, strict=False, str_keys=True, dec_hook=_decode_other
        )

    def store(self, given: Any, *, in_order: bool = False) -> Stored:
        """Validate `given`, unless it is `Stored` already. Raises `TypeMismatch`."""
        if type(given) is str and given.isascii() and self.annotation in (str, Any):
            return Stored(given)
        if type(given) is Stored:
            return given
        return self.pack(given if self is ANY else self.validate(given), in_order=in_order)

    def pack(self, value: Any, *, in_order: bool = False) -> Stored:
        """Store a value that is known to be valid. Raises `TypeMismatch` if JSON cannot hold it."""
        shown = with_sorted_sets(value)
        try:
            text = plain.encode(shown, in_order)
        except TypeMismatch:
            if self._adapter is None:
                raise
            with _as_mismatch():  # the annotation may bring a serializer
                text = self._adapter.dump_json(shown, by_alias=True, warnings=False)
        non_finite = plain.with_non_finite(shown, text)
        if non_finite is not None:
            text = plain.encode(plain.spell_infinity(non_finite), in_order)
        exact = None
        if self.runs_own_code or non_finite is not None:
            with contextlib.suppress(NoSnapshot, RecursionError):
                exact = [self._snapshots.take(_as_json_gives(non_finite) if self is ANY else value)]
        with _as_mismatch():
            return Stored(plain.decode(text), exact, files_in(value) if _FILE in text else ())

    def dump(self, value: Any, *, in_order: bool = False) -> Any:
        """`value` as plain data in the annotation's own form: 10 for a float becomes 10.0."""
        if type(value) is str and value.isascii() and self.annotation in (str, Any):
            return value
        if self is not ANY or type(value) is Stored:
            return self.store(value, in_order=in_order).data
        text = plain.encode(with_sorted_sets(value), in_order)
        try:
            return plain.decode(text)
        except msgspec.ValidationError as error:
            raise TypeMismatch(str(error)) from None

    def load(self, data: Any, exact: list[Any] | None = None) -> Any:
        """A fresh value, so that changing it cannot change the record."""
        # Where no type is declared the value is plain data, whatever type it had when stored.
        if exact is not None and not (self is ANY and b'"class":' in plain.encode(exact)):
            with contextlib.suppress(NoSnapshot):
                return self._snapshots.restore(exact[0])
        if type(data) is str and self.annotation in (str, Any):
            return data
        return plain.decode(plain.encode(data)) if self is ANY else self._validate(data)

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        if not self._has_pydantic_schema:
            with contextlib.suppress(TypeError, NameError):
                return _msgspec_schema(self.annotation)
        if self._adapter is not None:
            with contextlib.suppress(TypeError, RuntimeError):
                return dict(self._adapter.json_schema())
        raise UsageError(
            f"{self.annotation!r} cannot be stored as JSON. Use plain values, a dataclass, "
            "a TypedDict, a msgspec.Struct or a pydantic model."
        )


def _as_json_gives(data: Any) -> Any:
    """With lists for its tuples. Python's own JSON keeps NaN and infinity."""
    return json.loads(json.dumps(data))


@contextlib.contextmanager
def _as_mismatch() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise TypeMismatch(str(error)) from None
    except ValueError as error:
        problems = error.errors() if hasattr(error, "errors") else []
        lines = [f"{'.'.join(map(str, p['loc']))} {p['msg']}".strip() for p in problems]
        raise TypeMismatch("; ".join(lines) or str(error)) from None


def _adapter_for(annotation: Any, refusal: Exception | None = None) -> Any:
    """`refusal` is msgspec's reason for not taking the annotation."""
    import pydantic

    try:
        if not isinstance(refusal, NameError):
            return pydantic.TypeAdapter(annotation)
    except (TypeError, NameError, pydantic.PydanticUserError) as error:
        refusal = refusal or error
    raise UsageError(f"{annotation!r} cannot be stored as JSON: {refusal}")


def _msgspec_schema(annotation: Any) -> dict[str, Any]:
    schema = msgspec.json.schema(annotation, schema_hook=_describe_other)
    if "$ref" in schema:  # providers want the outermost object spelled out
        definitions = schema["$defs"]
        schema = dict(definitions[schema["$ref"].rpartition("/")[2]])
        if b'"$ref"' in plain.encode(definitions):
            schema["$defs"] = definitions
    return schema


def _parts_of(annotation: Any) -> Iterator[Any]:
    """The annotation, and every type and note in it or in the fields of its classes."""
    pending, seen = [annotation], dict[int, Any]()
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        pending += filter(None, [typing.get_origin(part), *typing.get_args(part)])
        if type(part).__name__ in ("NewType", "TypeAliasType"):
            pending.append(getattr(part, "__supertype__", None) or part.__value__)
        elif isinstance(part, type) and hasattr(part, "__pydantic_fields__"):
            pending += [field.annotation for field in part.__pydantic_fields__.values()]
        elif isinstance(part, type):
            with contextlib.suppress(NameError, TypeError):
                pending += typing.get_type_hints(part, include_extras=True).values()


def _is_pydantic(part: Any) -> bool:
    if "pydantic" not in sys.modules:
        return False
    own_module = part.__module__ if isinstance(part, type) else ""
    return type(part).__module__.startswith(_PYDANTIC_MODULES) or own_module.startswith("pydantic")


def _has_pydantic_hooks(kind: type) -> bool:
    return hasattr(kind, "__pydantic_validator__") or hasattr(kind, "__get_pydantic_core_schema__")


def _has_post_init(kind: type) -> bool:
    if kind is File:  # whose own only finds its bytes
        return False
    return hasattr(kind, "__post_init__") or hasattr(kind, "__attrs_attrs__")


def _has_varying_default(kind: type) -> bool:
    factories: list[Any] = []
    if dataclasses.is_dataclass(kind):
        factories = [field.default_factory for field in dataclasses.fields(kind)]
    elif issubclass(kind, msgspec.Struct):
        factories = [getattr(default, "factory", None) for default in kind.__struct_defaults__]
    return any(callable(each) and each not in _STEADY_FACTORIES for each in factories)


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


def codec_for_result(annotation: Any) -> Codec:
    """A frame or an array has no schema, so what declares one is stored as plain data."""
    pending = [annotation]
    while pending:
        part = pending.pop()
        if str(getattr(part, "__module__", "")).partition(".")[0] in ("pandas", "numpy"):
            return ANY
        pending += typing.get_args(part)
    return codec_for(annotation)
