"""Tools: typed functions that agents may call, and what is promised about their side effects."""

from __future__ import annotations

import abc
import contextvars
import copy
import dataclasses
import functools
import inspect
import re
import sys
import typing
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import (
    Any,
    Generic,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
    runtime_checkable,
)

from covey._errors import UsageError, require_flags, require_names, require_seconds, suggest
from covey._runtime.definitions.codec import ANY, Codec, TypeMismatch, codec_for, hints_of
from covey._stored_names import stored_as
from covey._threads import in_thread
from covey._watchdog import interruptible

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")

# False during a run, but for the body of a side effect, which is recorded and guarded as a whole.
DIRECT_CALLS_ALLOWED = contextvars.ContextVar("direct_calls_allowed", default=True)

# The strictest rule among the providers.
_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class BaseContext:
    """What tools know of `Context`: a parameter of this type gets it, and no model sees that."""

    __slots__ = ()

    @property
    def cancelled(self) -> bool:
        """Whether the turn has been given up."""
        return False


class NotATool:
    """The base of what may be callable, but must not be taken for a tool's function."""


class ToolOptions(TypedDict, total=False):
    """The keywords of `@covey.tool`."""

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
        """The arguments as plain data in one canonical form. Raises `TypeMismatch`."""

    def load(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Checked arguments as the function expects them."""


class ToolSignature(typing.NamedTuple):
    parameters: Parameters
    returns: Codec
    context_parameter: str | None
    is_async: bool
    docstring: str


@dataclasses.dataclass(frozen=True)
class DescribedFunction:
    """A function whose signature is given, not read: one that an MCP server offers, say."""

    function: Callable[..., Any]
    signature: ToolSignature

    def __call__(self, **arguments: Any) -> Any:
        return self.function(**arguments)


@stored_as("Tool")
class Tool(Generic[P, R]):
    """A function that agents may call. `@covey.tool` makes it, and describes the options.

    Outside a run it can be called like the function itself.
    """

    def __init__(
        self,
        function: Callable[P, R],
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
        try:
            self._signature = _signature_of_function(function)
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None
        self.description = description or self._signature.docstring
        self._check_options()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if (self.side_effecting or self.approval) and not DIRECT_CALLS_ALLOWED.get():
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
        return self._signature.parameters.schema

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


AnyTool = Tool[..., Any]


class MergingTool(Tool[..., Any], abc.ABC):
    """An `ends_turn` tool that can stand for several calls of one reply, since only one ends it."""

    @abc.abstractmethod
    def merge_calls(self, calls: Sequence[Any], tools: Sequence[AnyTool]) -> tuple[Any, ...]:
        """The calls to make in place of a reply's `calls`, given what the member may call."""


def signature_of(tool: AnyTool) -> ToolSignature:
    """How a tool's arguments and result are checked. It is no attribute, so it is not public."""
    return tool._signature  # noqa: SLF001


@interruptible
async def invoke(tool: AnyTool, ctx: BaseContext, arguments: Mapping[str, Any]) -> Any:
    """Run the tool's body on checked arguments: in a thread, unless it is async."""
    signature = signature_of(tool)
    keywords = signature.parameters.load(arguments)
    if signature.context_parameter:
        keywords[signature.context_parameter] = ctx
    if signature.is_async:
        return await tool.function(**keywords)
    body = functools.partial(tool.function, **keywords)
    value = await in_thread(body, tool.name, lambda: ctx.cancelled)
    return await value if inspect.isawaitable(value) else value


def describe_tool(tool: AnyTool) -> list[Any]:
    """What a resumed run relies on. The body is not in it: bodies are never replayed."""
    flags = [tool.side_effecting, tool.idempotent, tool.key, tool.approval, tool.ends_turn]
    return [tool.name, tool.schema, flags]


def without_body(tool: AnyTool) -> AnyTool:
    """A copy that can be described and not run, for use after its connection is closed."""
    twin = copy.copy(tool)
    twin.function, twin.pure = _no_body, False
    return twin


def _no_body(**_: Any) -> None:
    raise UsageError("This tool is no longer connected.")


@runtime_checkable
class Toolset(Protocol):
    """A source of tools that are known only once it is connected, such as an MCP server."""

    name: str

    def connect(self) -> AbstractAsyncContextManager[Sequence[AnyTool]]:
        """Open the connection.

        Returns:
            A context manager that gives the tools. They work until it is left.
        """


# Patterns make tools of their methods on every run, and reading a signature is slow.
_method_signatures = weakref.WeakKeyDictionary[object, ToolSignature]()


def _signature_of_function(function: Callable[..., Any]) -> ToolSignature:
    if isinstance(function, DescribedFunction):
        return function.signature
    method = getattr(function, "__func__", None)
    if method is None:
        return _read_signature(function)
    if method not in _method_signatures:
        _method_signatures[method] = _read_signature(function)
    return _method_signatures[method]


def _read_signature(function: Callable[..., Any]) -> ToolSignature:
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
        if _is_context(hint) or (name == "ctx" and hint is Any):
            context_parameter = name
        else:
            fields[name] = _Field.of(hint, parameter.default)
    parameters, returns = _TypedParameters(fields), codec_for(hints.get("return", Any))
    _ = parameters.schema, returns.schema  # a type that JSON cannot hold is refused now
    docstring = inspect.getdoc(function) or ""
    return ToolSignature(parameters, returns, context_parameter, is_async(function), docstring)


def _is_context(hint: Any) -> bool:
    if typing.get_origin(hint) is typing.Annotated:
        hint = typing.get_args(hint)[0]
    return type(hint) is type and issubclass(hint, BaseContext)


class _Field(typing.NamedTuple):
    codec: Codec
    default: Any
    description: str | None

    @classmethod
    def of(cls, hint: Any, default: Any) -> _Field:
        notes = [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]
        return cls(codec_for(hint), default, notes[0] if notes else None)


class _TypedParameters:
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
        except TypeMismatch as error:
            raise UsageError(f'the default of "{name}" does not fit its type: {error}') from None

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        for name in arguments:
            if name not in self._fields:
                raise TypeMismatch(f'there is no argument "{name}". {suggest(name, self._fields)}')
        checked = {}
        for name, field in self._fields.items():
            if name not in arguments or (arguments[name] is None and field.default is None):
                if field.default is inspect.Parameter.empty:
                    raise TypeMismatch(f'the argument "{name}" is missing.')
                checked[name] = self._default(name)
                continue
            try:
                checked[name] = field.codec.dump(arguments[name], in_order=True)
            except TypeMismatch as error:
                raise TypeMismatch(f'the argument "{name}" is wrong: {error}.') from None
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


def as_tools(owner: str, given: Sequence[Any]) -> tuple[dict[str, AnyTool], tuple[Toolset, ...]]:
    """Sort what a user listed into tools by name and toolsets. Plain functions become tools."""
    if isinstance(given, str) or callable(given):
        raise UsageError(f"{owner}: tools must be a list.")
    tools: dict[str, AnyTool] = {}
    toolsets = []
    for item in given:
        if isinstance(item, NotATool):
            raise UsageError(f"{owner}: {item!r} is not a tool. Make it a member, and ask it.")
        if isinstance(item, Tool) or callable(item):
            made = item if isinstance(item, Tool) else Tool(item)
            if tools.setdefault(made.name, made) is not made:
                raise UsageError(f'{owner}: two tools are named "{made.name}". Pass name= to one.')
        elif isinstance(item, Toolset):
            toolsets.append(item)
        else:
            raise UsageError(f"{owner}: {item!r} is not a tool. Pass the function itself.")
    return tools, tuple(toolsets)


class ToolDecorator(Protocol):
    """What `@covey.tool(...)` gives when it has options and no function yet."""

    def __call__(self, function: Callable[P, T], /) -> Tool[P, T]: ...


@overload
def tool(function: Callable[P, T], /, **options: Unpack[ToolOptions]) -> Tool[P, T]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> ToolDecorator: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool from a typed function, sync or async. The schema comes from the signature.

    A parameter of the type `covey.Context` is given the context, and is hidden from models.

    Args:
        function: The tool's body. Left out, this gives a decorator.
        **options: Any of the following.
        name: What agents call it. By default, the function's name.
        description: What models are told of it. By default, the docstring.
        side_effecting: It changes the world, so it is never repeated on a guess.
        idempotent: It honours `ctx.idempotency_key`, so a call in doubt may be repeated.
        key: The arguments that identify the effect. A later call with them gets the first result.
        approval: A person must approve each call.
        pure: It does no I/O, so a simulation may run its real body.
        timeout: Seconds that one call may take. By default, as long as the turn.
        ends_turn: Calling it is the agent's answer, and comes back as `Response.action`.

    Returns:
        The tool, which keeps the function's signature.

    Raises:
        UsageError: A type cannot be stored as JSON, or the options do not fit together.

    Example:
        >>> @tool(side_effecting=True, key=["charge_id"])
        ... def refund(charge_id: str) -> str:
        ...     "Pay a charge back."
        ...     return f"Refunded {charge_id}."
        >>> refund.schema["required"]
        ['charge_id']
    """
    if function is None:
        return functools.partial(Tool, **options)
    return Tool(function, **options)
