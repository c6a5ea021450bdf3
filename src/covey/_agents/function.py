"""Agents that are plain functions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from covey._errors import UsageError
from covey._runtime import (
    ANY,
    Context,
    MemberSpec,
    Memory,
    Participant,
    Response,
    codec_for,
    describe_code,
    hints_of,
    is_async,
)
from covey._stored_names import stored_as
from covey._threads import in_thread
from covey._watchdog import interruptible

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")


class AgentOptions(TypedDict, total=False):
    """The keywords of `@covey.agent`."""

    name: str | None
    description: str | None
    tools: Sequence[Any]
    capabilities: Sequence[str]
    memory: Sequence[Memory]


@stored_as("FunctionAgent")
class FunctionAgent(Participant, Generic[P, R]):
    """An agent that is a function. `@covey.agent` makes it, and describes the options.

    Calling it calls the function, as a part of the caller's own turn. `ctx.ask` gives it a turn.

    Args:
        function: A function of the context and the message.
        name, description, tools, capabilities, memory: As for `covey.agent`.

    Raises:
        UsageError: The function does not take those two, or is an agent already.
    """

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        tools: Sequence[Any] = (),
        capabilities: Sequence[str] = (),
        memory: Sequence[Memory] = (),
    ) -> None:
        if not callable(function):
            raise UsageError(f"@covey.agent takes keywords only. Write name={function!r}.")
        if isinstance(function, Participant):
            raise UsageError(f"{function.name} is an agent already. Pass its `function`.")
        name = name or str(getattr(function, "__name__", type(function).__name__))
        try:
            inspect.signature(function).bind("ctx", "message")
        except TypeError:
            raise UsageError(
                f"{name}: an agent's function takes the context and the message. "
                "Write `async def name(ctx: covey.Context, message: str)`."
            ) from None
        self.function = function
        self._is_async = is_async(function)
        returns = hints_of(function).get("return", Any)
        super().__init__(
            MemberSpec(
                name,
                self._respond,
                description=description or (inspect.getdoc(function) or "").partition("\n")[0],
                capabilities=capabilities,
                tools=tools,
                memory=memory,
                output=ANY if returns is Response else codec_for(returns),
                settings=self._settings,
            )
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function itself.

        Args:
            *args: The function's own.
            **kwargs: Likewise.

        Returns:
            What it returns.
        """
        return self.function(*args, **kwargs)

    @interruptible
    async def _respond(self, ctx: Context, message: str) -> Any:
        function: Callable[..., Any] = self.function
        if self._is_async:
            return await function(ctx, message)
        value = await in_thread(functools.partial(function, ctx, message), self.name)
        return await value if inspect.isawaitable(value) else value

    def _settings(self) -> list[Any]:
        return [describe_code(self.function)]


class AgentDecorator(Protocol):
    """What `@covey.agent(...)` gives when it has options and no function yet."""

    def __call__(self, function: Callable[P, T], /) -> FunctionAgent[P, T]: ...


@overload
def agent(function: Callable[P, T], /, **options: Unpack[AgentOptions]) -> FunctionAgent[P, T]: ...
@overload
def agent(**options: Unpack[AgentOptions]) -> AgentDecorator: ...
def agent(function: Callable[..., Any] | None = None, /, **options: Unpack[AgentOptions]) -> Any:
    """Make an agent from a function of `(ctx, message)`. Its return annotation is its output type.

    The body is run again on resume and in simulation, so I/O belongs in its `tools`.

    Args:
        function: The agent's body, sync or async. Left out, this gives a decorator.
        **options: Any of the following.
        name: What patterns and other members call it. By default, the function's name.
        description: What a leader is told of it. By default, its docstring's first line.
        tools: What it may call with `ctx.call`: tools, plain functions and MCP servers.
        capabilities: What it is good at.
        memory: Its own blocks.

    Returns:
        The agent, which keeps the function's signature.

    Raises:
        UsageError: The function does not take those two arguments, or an option is wrong.

    Examples:
        >>> @agent(capabilities=["greetings"])
        ... async def greeter(ctx: Context, message: str) -> str:
        ...     return f"Hello from {ctx.agent}."
        >>> greeter.name
        'greeter'
    """
    if function is None:
        return functools.partial(FunctionAgent, **options)
    return FunctionAgent(function, **options)
