"""Agents that are plain functions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, overload

from covey._clock import in_thread
from covey._errors import UsageError
from covey._runtime.blocks import Memory
from covey._runtime.codec import ANY, codec_for, hints_of
from covey._runtime.context import Context
from covey._runtime.member import Participant, describe_code
from covey._runtime.result import Response
from covey._runtime.tool import is_async
from covey._runtime.watchdog import interruptible


class AgentOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    tools: Sequence[Any]
    capabilities: Sequence[str]
    memory: Sequence[Memory]


class FunctionAgent(Participant):
    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        tools: Sequence[Any] = (),
        capabilities: Sequence[str] = (),
        memory: Sequence[Memory] = (),
    ) -> None:
        if not callable(function):
            raise UsageError(f"@covey.agent takes keywords only. Write name={function!r}.")
        super().__init__(
            name or getattr(function, "__name__", type(function).__name__),
            description=description or (inspect.getdoc(function) or "").partition("\n")[0],
            capabilities=capabilities,
            tools=tools,
            memory=memory,
        )
        try:
            inspect.signature(function).bind("ctx", "message")
        except TypeError:
            raise UsageError(
                f"{self.name}: an agent's function takes the context and the message. "
                "Write `async def name(ctx: covey.Context, message: str)`."
            ) from None
        self.function = function
        self._is_async = is_async(function)
        returns = hints_of(function).get("return", Any)
        self._output = ANY if returns is Response else codec_for(returns)

    @interruptible
    async def _respond(self, ctx: Context, message: str) -> Any:
        if self._is_async:
            return await self.function(ctx, message)
        value = await in_thread(functools.partial(self.function, ctx, message))
        return await value if inspect.isawaitable(value) else value

    def _describe(self) -> list[Any]:
        return [*super()._describe(), describe_code(self.function)]


@overload
def agent(function: Callable[..., Any], /, **options: Unpack[AgentOptions]) -> FunctionAgent: ...
@overload
def agent(**options: Unpack[AgentOptions]) -> Callable[[Callable[..., Any]], FunctionAgent]: ...
def agent(function: Callable[..., Any] | None = None, /, **options: Unpack[AgentOptions]) -> Any:
    """Make an agent from a function of `(ctx, message)`. Its return annotation is its output type.

    The body is run again on resume and in simulation, so I/O belongs in its `tools`.
    """
    if function is None:
        return functools.partial(FunctionAgent, **options)
    return FunctionAgent(function, **options)
