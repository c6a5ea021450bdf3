"""Tools: typed functions that agents may call, and what is promised about their side effects."""

from __future__ import annotations

import copy
import functools
import inspect
import re
import sys
import typing
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Protocol, TypedDict, TypeVar, Unpack, overload, runtime_checkable

from covey._clock import in_thread
from covey._errors import UsageError, require_flags, require_names, require_seconds, suggest
from covey._runtime.codec import ANY, Codec, Misfit, codec_for, hints_of
from covey._runtime.watchdog import SPENDING, interruptible

T = TypeVar("T")

# The strictest rule among the providers.
_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    side_effecting: bool
    idempotent: bool
    key: Sequence[str] | None
    approval: bool
    pure: bool
    timeout: float | None
    ends_turn: bool


class Parameters(Protocol):
    """What a tool takes."""

    @property
    def schema(self) -> dict[str, Any]: ...

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments as plain data in one canonical form. Raises `Misfit`."""

    def load(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Checked arguments as the function expects them."""


class Tool(Generic[T]):
    """A function that agents may call. Made with `@covey.tool`, and still callable as before."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        side_effecting: bool = False,
        idempotent: bool = False,
        key: Sequence[str] | None = None,
        approval: bool = False,
        pure: bool = False,
        timeout: float | None = None,
        ends_turn: bool = False,
    ) -> None:
        if not callable(function):
            raise UsageError(f"A tool is made from a function, not from {function!r}.")
        self.function = function
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.side_effecting = side_effecting
        self.idempotent = idempotent
        self.key = None if key is None else require_names(f"{self.name}: key", key)
        self.approval = approval
        self.pure = pure
        self.timeout = timeout
        self.ends_turn = ends_turn
        reading = self._read_signature()
        self._parameters, self._returns, self._context_parameter, self._is_async = reading[:4]
        self.description = description or reading.docstring
        self._check_options()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.side_effecting or self.approval:
            caller = SPENDING.get()
            if caller is not None and not getattr(caller, "is_effect", False):
                raise UsageError(
                    f"{self.name} was called directly, where nothing would record or guard it. "
                    f"In an agent, write `await ctx.call({self.name}, ...)`; a tool that calls it "
                    "must be side_effecting itself."
                )
        if not self.pure:
            sys.audit("covey.tool", self.name)  # which a simulation refuses
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""
        return self._parameters.schema

    def _read_signature(self) -> Reading:
        method = getattr(self.function, "__func__", None)
        # Patterns make tools of their methods on every run, and reading a signature is slow.
        if (known := _method_readings.get(method) if method else None) is not None:
            return known
        try:
            reading = _read(self.function)
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None
        if method:
            _method_readings[method] = reading
        return reading

    def _check_options(self) -> None:
        require_flags(self, "side_effecting", "idempotent", "approval", "pure", "ends_turn")
        if not _TOOL_NAME.fullmatch(self.name):
            raise UsageError(
                f'Models cannot call a tool named "{self.name}". Pass name=, with at most 64 '
                'letters, digits, "_" and "-".'
            )
        if not self.side_effecting and (self.idempotent or self.key is not None):
            raise UsageError(f"{self.name}: idempotent and key need side_effecting=True.")
        if self.side_effecting and self.pure:
            raise UsageError(f"{self.name}: a tool cannot be both pure and side_effecting.")
        if self.timeout is not None:
            require_seconds(f"{self.name}: timeout", self.timeout)
        arguments = self.schema.get("properties", {})
        for name in self.key or ():
            if name not in arguments:
                raise UsageError(
                    f'{self.name}: key names "{name}", which is not an argument. '
                    f"{suggest(name, arguments)}"
                )

    @interruptible
    async def _invoke(self, ctx: object, arguments: Mapping[str, Any]) -> Any:
        keywords = self._parameters.load(arguments)
        if self._context_parameter:
            keywords[self._context_parameter] = ctx
        if self._is_async:
            return await self.function(**keywords)
        value = await in_thread(functools.partial(self.function, **keywords))
        return await value if inspect.isawaitable(value) else value

    def _without_body(self) -> Tool[T]:
        """For a simulation, which needs to know a connected tool after the connection is closed."""
        twin = copy.copy(self)
        twin.function, twin.pure = _no_body, False
        return twin

    def _describe(self) -> list[Any]:
        """What a resumed run relies on. The body is not in it: bodies are never replayed."""
        flags = [self.side_effecting, self.idempotent, self.key, self.approval, self.ends_turn]
        return [self.name, self.schema, flags]


def _no_body(**_: Any) -> None:
    raise UsageError("This tool is no longer connected.")


@runtime_checkable
class Toolset(Protocol):
    """A source of tools that are known only once it is connected, such as an MCP server."""

    name: str

    def connect(self) -> AbstractAsyncContextManager[Sequence[Tool[Any]]]: ...


class Reading(typing.NamedTuple):
    parameters: Parameters
    returns: Codec
    context_parameter: str | None
    is_async: bool
    docstring: str


_method_readings: weakref.WeakKeyDictionary[object, Reading] = weakref.WeakKeyDictionary()


def _read(function: Callable[..., Any]) -> Reading:
    hints = hints_of(function)
    fields: dict[str, _Field] = {}
    context_parameter = None
    for name, parameter in inspect.signature(function).parameters.items():
        hint = hints.get(name, Any)
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(
                f'a tool is called by keyword, so it cannot take "{parameter}". '
                "Give each argument a name and a type."
            )
        if getattr(hint, "_is_covey_context", False) or (name == "ctx" and hint is Any):
            context_parameter = name
        else:
            fields[name] = _Field.of(hint, parameter.default)
    parameters, returns = _Signature(fields), codec_for(hints.get("return", Any))
    _ = parameters.schema, returns.schema  # a type that JSON cannot hold is refused now
    docstring = inspect.getdoc(function) or ""
    return Reading(parameters, returns, context_parameter, is_async(function), docstring)


class _Field(typing.NamedTuple):
    codec: Codec
    default: Any
    description: str | None

    @classmethod
    def of(cls, hint: Any, default: Any) -> _Field:
        notes = [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]
        return cls(codec_for(hint), default, notes[0] if notes else None)


class _Signature:
    def __init__(self, fields: dict[str, _Field]) -> None:
        self._fields = fields

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        properties: dict[str, Any] = {}
        definitions: dict[str, Any] = {}
        required = []
        for name, field in self._fields.items():
            properties[name] = own = dict(field.codec.schema)
            definitions.update(own.pop("$defs", {}))
            if field.description:
                own["description"] = field.description
            if field.default is inspect.Parameter.empty:
                required.append(name)
            else:
                own["default"] = self._default(name)
        schema = {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }
        return {**schema, "$defs": definitions} if definitions else schema

    def _default(self, name: str) -> Any:
        field = self._fields[name]
        try:
            codec = ANY if field.default is None else field.codec
            return codec.dump(field.default, in_order=True)
        except Misfit as error:
            raise UsageError(f'the default of "{name}" does not fit its type: {error}') from None

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        for name in arguments:
            if name not in self._fields:
                raise Misfit(f'there is no argument "{name}". {suggest(name, self._fields)}')
        checked = {}
        for name, field in self._fields.items():
            if name not in arguments or (arguments[name] is None and field.default is None):
                if field.default is inspect.Parameter.empty:
                    raise Misfit(f'the argument "{name}" is missing.')
                checked[name] = self._default(name)
                continue
            try:
                checked[name] = field.codec.dump(arguments[name], in_order=True)
            except Misfit as error:
                raise Misfit(f'the argument "{name}" is wrong: {error}.') from None
        return checked

    def load(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: None if value is None else self._fields[name].codec.load(value)
            for name, value in data.items()
        }


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def as_tools(owner: str, given: Sequence[Any]) -> tuple[dict[str, Tool[Any]], tuple[Toolset, ...]]:
    """Sort what a user listed into tools by name and toolsets. Plain functions become tools."""
    if isinstance(given, str) or callable(given):
        raise UsageError(f"{owner}: tools must be a list.")
    tools: dict[str, Tool[Any]] = {}
    toolsets = []
    for item in given:
        if isinstance(item, Tool) or callable(item):
            made = item if isinstance(item, Tool) else Tool(item)
            if tools.setdefault(made.name, made) is not made:
                raise UsageError(f'{owner}: two tools are named "{made.name}". Pass name= to one.')
        elif isinstance(item, Toolset):
            toolsets.append(item)
        else:
            raise UsageError(f"{owner}: {item!r} is not a tool. Pass the function itself.")
    return tools, tuple(toolsets)


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[..., Awaitable[T]], /) -> Tool[T]: ...
    @overload
    def __call__(self, function: Callable[..., T], /) -> Tool[T]: ...


@overload
def tool(function: Callable[..., Awaitable[T]], /, **options: Unpack[ToolOptions]) -> Tool[T]: ...
@overload
def tool(function: Callable[..., T], /, **options: Unpack[ToolOptions]) -> Tool[T]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool from a typed function, sync or async. The schema comes from the signature.

    - `side_effecting`: it changes the world, so it is never repeated on a guess.
    - `idempotent`: it honours `ctx.idempotency_key`, so a call in doubt may be repeated.
    - `key`: the arguments that identify the effect; a later call with them gets the first result.
    - `approval`: a person must approve each call.
    - `pure`: it does no I/O, so a simulation may run its real body.
    - `timeout`: seconds that one call may take; by default, as long as the turn.
    - `ends_turn`: calling it is the agent's answer, and comes back as `Response.action`.
    """
    if function is None:
        return functools.partial(Tool, **options)
    return Tool(function, **options)
