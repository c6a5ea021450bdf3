"""What a callable takes and gives, as a model sees it, and the check of a call's arguments."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, Protocol

from covey._errors import UsageError, suggest
from covey._runtime.definitions import plain
from covey._runtime.definitions.codec import ANY, TEXT, Codec, Stored, codec_for, codec_for_result
from covey._runtime.definitions.plain import TypeMismatch

_EMPTY = inspect.Parameter.empty


class BaseContext:
    """What tools know of `Context`: a parameter of this type gets it, and no model sees that."""

    __slots__ = ()

    @property
    def cancelled(self) -> bool:
        """Whether the turn has been given up."""
        return False


class Arguments(dict[str, Any]):
    """A call's checked arguments, as plain data in one canonical form.

    Attributes:
        exact: By name, the snapshots of those that need one. See `Stored`.
        live: By name, those that need one and can have none. They do not leave this process.
    """

    def __init__(self, data: Mapping[str, Any], exact: Mapping[str, Any] | None = None) -> None:
        super().__init__(data)
        self.exact = dict(exact or {})
        self.live: dict[str, Any] = {}


def exact_of(arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    return arguments.exact or None if isinstance(arguments, Arguments) else None


class Parameters(Protocol):
    """What a tool takes."""

    @property
    def schema(self) -> dict[str, Any]: ...

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Validate, and give plain data or `Arguments`. Raises `TypeMismatch`."""

    def load(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Checked arguments as the function expects them."""


class ToolSignature(NamedTuple):
    parameters: Parameters
    returns: Codec
    context_parameter: str | None
    is_async: bool
    docstring: str
    # Whether checking the same arguments again may come out otherwise.
    may_vary: bool = False
    # The parameters that can be given only by position.
    positional: tuple[str, ...] = ()
    # What a partial has bound by keyword. No model sees it, but it is part of a call's identity.
    bound: Mapping[str, Any] = types.MappingProxyType({})
    # With those, the schema that stored runs hold the digest of.
    whole_schema: dict[str, Any] | None = None


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def _without_partials(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _declaration_of(function: Callable[..., Any]) -> Any:
    """The function that holds a callable's annotations, under all partials and decorators."""
    while True:
        inner: Any = inspect.unwrap(_without_partials(function))
        if inspect.isclass(inner):
            return inner.__init__
        if not inspect.isroutine(inner) and not isinstance(inner, functools.partial):
            return inspect.unwrap(type(inner).__call__)
        if inner is function:
            return inner
        function = inner


def _resolve(annotation: Any, declaration: Any) -> Any:
    """Each is resolved alone, so that of a hidden parameter may be for type checkers only."""
    if annotation is _EMPTY:
        return Any
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    names = getattr(declaration, "__globals__", {})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["it"]
    except NameError as error:
        raise UsageError(
            f"{declaration.__name__}: an annotation cannot be resolved: {error}. "
            "Define or import that name at the top level of the module."
        ) from None


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations of any callable, with strings resolved."""
    declaration = _declaration_of(function)
    written = getattr(declaration, "__annotations__", {})
    return {name: _resolve(annotation, declaration) for name, annotation in written.items()}


def _as_named(function: Any) -> Any:
    """The outermost layer that has a name and a docstring of its own."""
    while True:
        if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
            function = function.func
        elif isinstance(getattr(function, "__wrapped__", None), functools.partial):
            function = function.__wrapped__
        else:
            return function


def name_of(function: Callable[..., Any]) -> str:
    inner = _as_named(function)
    return str(getattr(inner, "__name__", type(inner).__name__))


def _docstring_of(function: Callable[..., Any]) -> str:
    function = _as_named(function)
    text = inspect.getdoc(function) or ""
    owner = function if inspect.isclass(function) else type(function)
    if dataclasses.is_dataclass(owner) and text.startswith(f"{owner.__name__}("):
        text = ""  # the one that `dataclass` writes
    if text or inspect.isroutine(function) or inspect.isclass(function):
        return text
    return inspect.cleandoc(type(function).__call__.__doc__ or "")


def read_signature(function: Callable[..., Any]) -> ToolSignature:
    """Raises `UsageError` if a model could not call it."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise UsageError("its signature cannot be read. Wrap it in a typed function.") from None
    declaration, bound = _declaration_of(function), _bound_keywords(function)
    fields: dict[str, _Field] = {}
    context_parameter, positional, variadic = None, [], None
    for name, parameter in signature.parameters.items():
        if name in bound:
            with contextlib.suppress(UsageError):  # a connection, say, is no part of an identity
                hint = _resolve(parameter.annotation, declaration)
                if hint is not Any or plain.is_plain(bound[name]):
                    fields[name] = _Field.of(name, hint, bound[name])
            continue
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            variadic = parameter
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            positional.append(name)
        hint = _resolve(parameter.annotation, declaration)
        if _is_context(hint) or (name == "ctx" and hint is Any):
            context_parameter = name
        else:
            fields[name] = _Field.of(name, hint, parameter.default)
    if variadic is not None and not (fields or bound):
        raise UsageError(
            f'a tool is called by keyword, so it cannot take only "{variadic}". Give each '
            "argument a name and a type; a decorator must use functools.wraps."
        )
    parameters = _TypedParameters({n: field for n, field in fields.items() if n not in bound})
    declared = function if inspect.isclass(function) else signature.return_annotation
    returns = codec_for_result(_resolve(declared, declaration))
    _ = parameters.schema, returns.schema  # a type that JSON cannot hold is refused now
    return ToolSignature(
        parameters,
        returns,
        context_parameter,
        is_async(function),
        _docstring_of(function),
        any(f.codec.may_vary or f.factory for n, f in fields.items() if n not in bound),
        tuple(positional),
        {name: fields[name].default_data for name in bound if name in fields},
        _TypedParameters(fields).schema if bound else None,
    )


def _bound_keywords(function: Callable[..., Any]) -> dict[str, Any]:
    """Python lets a caller replace these. A model must not."""
    bound: dict[str, Any] = {}
    layer: Any = function
    while layer is not None:
        if isinstance(layer, functools.partial):
            bound, layer = {**layer.keywords, **bound}, layer.func
        else:
            layer = getattr(layer, "__wrapped__", None)
    return bound


def _is_context(hint: Any) -> bool:
    if typing.get_origin(hint) in (Annotated, typing.Union, types.UnionType):
        return _is_context(typing.get_args(hint)[0])
    return type(hint) is type and issubclass(hint, BaseContext)


@dataclasses.dataclass
class _Field:
    codec: Codec
    description: str | None
    default: Any = _EMPTY
    default_data: Any = None
    factory: Callable[[], Any] | None = None

    @classmethod
    def of(cls, name: str, hint: Any, default: Any) -> _Field:
        factory = None
        if isinstance(default, getattr(sys.modules.get("pydantic.fields"), "FieldInfo", ())):
            # `count: int = Field(5, gt=0)`, as pydantic's `validate_call` takes it.
            info: Any = default
            factory = info.default_factory
            default = _EMPTY if info.is_required() or factory else info.default
            rules = sys.modules["pydantic"].Field(description=info.description)
            hint = Annotated[hint, rules, *info.metadata]
        notes = [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]
        field = cls(codec_for(hint), notes[0] if notes else None, factory=factory)
        _ = field.codec.schema
        if default is not _EMPTY:
            try:
                field._set_default(default)
            except TypeMismatch as error:
                message = f'the default of "{name}" does not fit its type: {error}'
                raise UsageError(message) from None
        return field

    def _set_default(self, default: Any) -> None:
        """It takes the type's own form, such as 1.0 for 1, but no validator may change it."""
        if default is not None:
            try:
                valid = self.codec.validate(default)
            except TypeMismatch:
                if not self.codec.runs_own_code:
                    raise
            else:
                if not self.codec.runs_own_code or ANY.dump(valid) == ANY.dump(default):
                    default = valid
        self.default = default
        self.default_data = self.codec.pack(default, in_order=True).data

    def value_for(self, name: str, arguments: Mapping[str, Any]) -> Any:
        if name in arguments:
            try:
                return self.codec.validate(arguments[name])
            except TypeMismatch:
                if not (arguments[name] is None and self.default is None):
                    raise
        return self.factory() if self.factory else copy.deepcopy(self.default)


class _TypedParameters:
    def __init__(self, fields: dict[str, _Field]) -> None:
        self._fields = fields

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        properties: dict[str, Any] = {}
        definitions: dict[str, Any] = {}
        required = []
        for name, field in self._fields.items():
            properties[name] = own = _apart_from(definitions, field.codec.schema, name)
            definitions.update(own.pop("$defs", {}))
            if field.description:
                own["description"] = field.description
            if field.default is not _EMPTY:
                own["default"] = field.default_data
            elif field.factory is None:
                required.append(name)
        schema = {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }
        return {**schema, "$defs": definitions} if definitions else schema

    def check(self, arguments: Mapping[str, Any]) -> Arguments:
        for name in arguments:
            if name not in self._fields:
                raise TypeMismatch(f'there is no argument "{name}". {suggest(name, self._fields)}')
        checked = Arguments({})
        for name, field in self._fields.items():
            if field.codec is TEXT and type(text := arguments.get(name)) is str and text.isascii():
                checked[name] = text  # as most arguments are, and there is nothing to check
                continue
            if name not in arguments and field.default is _EMPTY and field.factory is None:
                raise TypeMismatch(f'the argument "{name}" is missing.')
            try:
                value = field.value_for(name, arguments)
                stored = Stored(None) if value is None else field.codec.pack(value, in_order=True)
            except TypeMismatch as error:
                raise TypeMismatch(f'the argument "{name}" is wrong: {error}.') from None
            checked[name] = stored.data
            if stored.exact is not None:
                checked.exact[name] = stored.exact
            elif field.codec.runs_own_code and value is not None:
                checked.live[name] = value
        return checked

    def load(self, data: Mapping[str, Any]) -> dict[str, Any]:
        exact, values = exact_of(data) or {}, dict(getattr(data, "live", {}))
        for name, item in data.items():
            if name not in values and name in self._fields:
                is_none = item is None and name not in exact
                codec = self._fields[name].codec
                values[name] = None if is_none else codec.load(item, exact.get(name))
        return values


def _apart_from(taken: dict[str, Any], schema: dict[str, Any], suffix: str) -> dict[str, Any]:
    """A copy of an argument's schema. If another class has the name of one in it, it is renamed."""
    own = schema.get("$defs", {})
    clashes = [
        name for name in own if name in taken and _outline(taken[name]) != _outline(own[name])
    ]
    if not clashes:
        return dict(schema)
    renamed = {f"{name}_{suffix}" if name in clashes else name: own[name] for name in own}
    text = plain.encode({**schema, "$defs": renamed}).decode()
    for name in clashes:
        text = text.replace(f'"#/$defs/{name}"', f'"#/$defs/{name}_{suffix}"')
    return dict(plain.decode(text))


def _outline(definition: dict[str, Any]) -> Any:
    """What pydantic and msgspec agree on, when both describe one class."""
    kinds = {name: each.get("type") for name, each in definition.get("properties", {}).items()}
    return kinds, set(map(str, definition.get("enum", ())))
