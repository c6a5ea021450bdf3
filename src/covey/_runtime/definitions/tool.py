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
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import (
    Any,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
    runtime_checkable,
)

from covey._errors import (
    CoveyError,
    UsageError,
    require_flags,
    require_names,
    require_seconds,
    suggest,
)
from covey._runtime.definitions.digests import describe_code
from covey._runtime.definitions.signature import BaseContext as BaseContext
from covey._runtime.definitions.signature import ToolSignature, is_async, name_of, read_signature
from covey._stored_names import stored_as
from covey._threads import in_thread
from covey._watchdog import interruptible

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")

# Whether a person must approve a call: always, never, or if a function of its arguments says so.
Approval = bool | Callable[..., object]

# False during a run, but for the body of a side effect, which is recorded and guarded as a whole.
DIRECT_CALLS_ALLOWED = contextvars.ContextVar("direct_calls_allowed", default=True)

# The strictest rule among the providers.
_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class ErrorResult(CoveyError):
    """A tool answered with an error, as an MCP server's does with `isError`.

    The caller hears it and may correct the call. But it does not say that nothing was done, so a
    side effect that is then asked for again with the same arguments is in doubt.
    """


class NotATool:
    """The base of what may be callable, but must not be taken for a tool's function."""


class ToolOptions(TypedDict, total=False):
    """The keywords of `@covey.tool`."""

    name: str | None
    description: str | None
    side_effecting: bool
    idempotent: bool
    key: Sequence[str] | None
    approval: Approval
    pure: bool
    timeout: float | None
    ends_turn: bool


@dataclasses.dataclass(frozen=True)
class DescribedFunction:
    """A function whose signature is given, not read: one that an MCP server offers, say."""

    function: Callable[..., Any]
    signature: ToolSignature

    def __call__(self, /, **arguments: Any) -> Any:
        return self.function(**arguments)


@stored_as("Tool")
class Tool(Generic[P, R]):
    """A function that agents may call. `@covey.tool` makes it, and describes the options.

    Outside a run it can be called like the function itself.

    Args:
        function: Any typed callable.
        name, description, side_effecting, idempotent, key: As for `covey.tool`.
        approval, pure, timeout, ends_turn: Likewise.

    Raises:
        UsageError: The callable cannot be a tool, or the options do not fit together.
    """

    function: Callable[P, R]
    description: str
    side_effecting: bool
    idempotent: bool
    key: tuple[str, ...] | None
    approval: Approval
    pure: bool
    timeout: float | None
    ends_turn: bool

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        side_effecting: bool = False,
        idempotent: bool = False,
        key: Sequence[str] | None = None,
        approval: Approval = False,
        pure: bool = False,
        timeout: float | None = None,
        ends_turn: bool = False,
    ) -> None:
        if not callable(function):
            raise UsageError(f"A tool is made from a function, not from {function!r}.")
        function, inner = _without_tool(function)
        if inner is not None:  # binding an argument must not take a tool's guards away
            name, description = name or inner.name, description or inner.description
            side_effecting, approval = (
                side_effecting or inner.side_effecting,
                approval or inner.approval,
            )
            idempotent, ends_turn = idempotent or inner.idempotent, ends_turn or inner.ends_turn
            key, timeout = inner.key if key is None else key, timeout or inner.timeout
            pure = pure or (inner.pure and not side_effecting)
        self.function = function
        self.name: str = name or name_of(function)
        self.side_effecting = side_effecting
        self.idempotent = idempotent
        self.key = None if key is None else require_names(f"{self.name}: key", key)
        self.approval = approval
        self.pure = pure
        self.timeout = timeout
        self.ends_turn = ends_turn
        self._is_unbound = _needs_instance(function)
        try:
            self._signature = _signature_of_function(
                types.MethodType(function, self) if self._is_unbound else function
            )
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None
        self.description = description or self._signature.docstring
        self._check_options()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function itself.

        Args:
            *args: The function's own.
            **kwargs: Likewise.

        Returns:
            What it returns.

        Raises:
            UsageError: It has a side effect or needs approval, and a run would not record it.
        """
        if (self.side_effecting or self.approval) and not DIRECT_CALLS_ALLOWED.get():
            raise UsageError(
                f"{self.name} was called directly, where nothing would record or guard it. "
                f"In an agent, write `await ctx.call({self.name}, ...)`; a tool that calls it "
                "must be side_effecting itself."
            )
        if not self.pure:
            sys.audit("covey.tool", self.name)  # which a simulation refuses
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        """A tool that decorates a method is bound to its object, as the method would be."""
        if instance is None or not self._is_unbound:
            return self
        bound: Tool[..., R] = copy.copy(self)
        bound.function, bound._is_unbound = types.MethodType(self.function, instance), False
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""
        return self._signature.parameters.schema

    def _check_options(self) -> None:
        require_flags(self, "side_effecting", "idempotent", "pure", "ends_turn")
        if callable(self.approval):
            self._check_approval(self.approval)
        else:
            require_flags(self, "approval")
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
        arguments = {**self.schema.get("properties", {}), **self._signature.bound}
        for name in self.key or ():
            if name not in arguments:
                raise UsageError(
                    f'{self.name}: key names "{name}", which is not an argument. '
                    f"{suggest(name, arguments)}"
                )

    def _check_approval(self, rule: Callable[..., object]) -> None:
        if is_async(rule):
            raise UsageError(f"{self.name}: approval only reads the call. Write it without async.")
        known = ["ctx", *self.schema.get("properties", {}), *self._signature.bound]
        for name, parameter in inspect.signature(rule).parameters.items():
            is_needed = parameter.default is parameter.empty
            if is_needed and name not in known and parameter.kind is not parameter.VAR_KEYWORD:
                raise UsageError(
                    f'{self.name}: approval takes "{name}", which is not an argument. '
                    f"{suggest(name, known)}"
                )


AnyTool = Tool[..., Any]


def needs_approval(tool: AnyTool, ctx: BaseContext, arguments: Mapping[str, Any]) -> bool:
    """What the tool's `approval` says of a call with these checked arguments."""
    if not callable(tool.approval):
        return tool.approval
    signature, wanted = signature_of(tool), inspect.signature(tool.approval).parameters
    values = {**signature.bound, **signature.parameters.load(arguments)}
    if not any(each.kind is each.VAR_KEYWORD for each in wanted.values()):
        # An MCP tool's optional argument may be left out.
        needed = (name for name, each in wanted.items() if each.default is each.empty)
        values = dict.fromkeys(needed) | {name: values[name] for name in wanted if name in values}
    if "ctx" in wanted and "ctx" not in tool.schema.get("properties", {}):
        values["ctx"] = ctx
    return bool(tool.approval(**values))


def _needs_instance(function: Callable[..., Any]) -> bool:
    """Whether it is a method as its class's body has it, with `self` still to be given."""
    if not inspect.isfunction(function):
        return False
    owner = function.__qualname__.rpartition(".")[0]
    if not owner or owner.endswith("<locals>"):
        return False
    return next(iter(inspect.signature(function).parameters), None) in ("self", "cls")


def _without_tool(function: Any) -> tuple[Any, AnyTool | None]:
    """For a partial or a method made of a tool: the same made of its function, and the tool."""
    if isinstance(function, functools.partial) and isinstance(function.func, Tool):
        inner = function.func
        return functools.partial(inner.function, *function.args, **function.keywords), inner
    if inspect.ismethod(function) and isinstance(function.__func__, Tool):
        return types.MethodType(function.__func__.function, function.__self__), function.__func__
    return function, None


class MergingTool(Tool[..., Any], abc.ABC):
    """An `ends_turn` tool that can stand for several calls of one reply, since only one ends it."""

    @abc.abstractmethod
    def merge_calls(self, calls: Sequence[Any], tools: Sequence[AnyTool]) -> tuple[Any, ...]:
        """The calls to make in place of a reply's `calls`, given what the member may call."""


class LeavingTool(Tool[..., Any]):
    """An `ends_turn` tool by which a member gives up its work.

    A group that is lent one passes it on to its own members, and whoever calls it ends the group's
    turn with it.
    """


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
    leading = [keywords.pop(name) for name in signature.positional]
    if signature.is_async:
        return await tool.function(*leading, **keywords)
    body = functools.partial(tool.function, *leading, **keywords)
    value = await in_thread(body, tool.name, lambda: ctx.cancelled)
    return await value if inspect.isawaitable(value) else value


def describe_tool(tool: AnyTool) -> list[Any]:
    """What a resumed run relies on. The body is not in it: bodies are never replayed."""
    approval = describe_code(tool.approval)
    flags = [tool.side_effecting, tool.idempotent, tool.key, approval, tool.ends_turn]
    return [tool.name, signature_of(tool).whole_schema or tool.schema, flags]


def without_body(tool: AnyTool) -> AnyTool:
    """A copy that can be described and not run."""
    twin = copy.copy(tool)
    twin.function, twin.pure = _no_body, False
    return twin


def _no_body(**_: Any) -> None:
    raise UsageError("This copy of the tool cannot be run.")


@runtime_checkable
class Toolset(Protocol):
    """A source of tools that are known only once it is connected, such as an MCP server."""

    name: str

    def connect(self) -> AbstractAsyncContextManager[Sequence[AnyTool]]:
        """Open the connection, unless it is open.

        Returns:
            A context manager that gives the tools. They go on working after it is left.
        """


# Patterns make tools of their methods on every run, and reading a signature is slow.
_method_signatures = weakref.WeakKeyDictionary[object, ToolSignature]()


def _signature_of_function(function: Callable[..., Any]) -> ToolSignature:
    if isinstance(function, DescribedFunction):
        return function.signature
    method = getattr(function, "__func__", None)
    if method is None:
        return read_signature(function)
    if method not in _method_signatures:
        _method_signatures[method] = read_signature(function)
    return _method_signatures[method]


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
            if made._is_unbound:  # noqa: SLF001
                raise UsageError(f"{owner}: {made.name} is a method. Take it from an instance.")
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
    """Make a tool from any typed callable, sync or async. The schema comes from the signature.

    A parameter of the type `covey.Context` is given the context. Models see neither it, nor a
    method's `self`, nor what a partial has bound.

    Args:
        function: The tool's body. Left out, this gives a decorator.
        **options: Any of the following.
        name: What agents call it. By default, the function's name.
        description: What models are told of it. By default, the docstring.
        side_effecting: It changes the world, so it is never repeated on a guess.
        idempotent: It honours `ctx.idempotency_key`, so a call in doubt may be repeated.
        key: The arguments that identify the effect. A later call with them gets the first result.
        approval: A person must approve each call. A function that takes any of the arguments by
            name, and `ctx`, says which calls: `lambda amount: amount > 50`.
        pure: It does no I/O, so a simulation may run its real body.
        timeout: Seconds that one call may take. By default, as long as the turn.
        ends_turn: Calling it is the agent's answer, and comes back as `Response.action`.

    Returns:
        The tool, which keeps the function's signature.

    Raises:
        UsageError: A type cannot be stored as JSON, or the options do not fit together.

    Examples:
        >>> @tool(side_effecting=True, key=["charge_id"])
        ... def refund(charge_id: str) -> str:
        ...     "Pay a charge back."
        ...     return f"Refunded {charge_id}."
        >>> print(*refund.schema["required"])
        charge_id
    """
    if function is None:
        return functools.partial(Tool, **options)
    return Tool(function, **options)
