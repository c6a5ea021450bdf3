"""Performs model calls, tool calls and member turns. The simulator and Temporal replace this.

An executor gets frozen values and never the live turn. It records nothing: the engine does that.
"""

import abc
import contextlib
import functools
import random
import sys
from collections.abc import Awaitable, Coroutine, Hashable, Iterable, Mapping
from typing import Any, Protocol

import msgspec

from covey._errors import Failure, UsageError
from covey._runtime.definitions.group import GroupSpec
from covey._runtime.definitions.member import MemberSpec, Respond
from covey._runtime.definitions.messages import (
    HostedModel,
    LanguageModel,
    ModelReply,
    ModelRequest,
    OnChunk,
)
from covey._runtime.definitions.tool import AnyTool, BaseContext, invoke
from covey._runtime.definitions.turn import ConnectedTools, TurnInfo
from covey._throttling import CircuitBreaker, RateLimit


class MemberCall(msgspec.Struct, frozen=True):
    """A turn of a member or of a pattern: `respond(context, turn.message)`."""

    turn: TurnInfo
    context: BaseContext
    respond: Respond


class ToolCall(msgspec.Struct, frozen=True):
    """One try at a tool's body. `arguments` are checked plain data."""

    turn: TurnInfo
    context: BaseContext
    tool: AnyTool
    arguments: Mapping[str, Any]
    idempotency_key: str


class ModelCall(msgspec.Struct, frozen=True):
    """One try at one reply."""

    turn: TurnInfo
    model: LanguageModel
    request: ModelRequest
    on_chunk: OnChunk


class Scheduler(Protocol):
    """The simulator's say in what a real run leaves to chance."""

    def starting_order(self, turn: TurnInfo, branches: int) -> Iterable[int]:
        """The order in which the branches of a `gather` or a `race` start."""

    def asks_for_effect(self, turn: TurnInfo, tool: AnyTool, arguments: Mapping[str, Any]) -> None:
        """Told from the caller's own stack, before it is known whether the effect is a new one."""

    def hears(self, turn: TurnInfo) -> bool:
        """Whether signs of life from this turn's member reach whoever watches it."""


class Executor(abc.ABC):
    """It lasts as long as its group, so breakers and rate limits span the group's runs."""

    scheduler: Scheduler | None = None
    # Whether a call's progress is seen as it is made. If not, its silence means nothing.
    relays_progress = True
    # Whether prompts, retries, waits and restarts are recorded. Nobody reads a simulated run's.
    explains = True

    def __init__(self) -> None:
        self.breakers: dict[Hashable, CircuitBreaker] = {}
        self.rate_limits: dict[Hashable, RateLimit] = {}

    @functools.cached_property
    def random(self) -> random.Random:
        return random.Random()

    @abc.abstractmethod
    async def connect(
        self, group: GroupSpec, resources: contextlib.AsyncExitStack
    ) -> ConnectedTools:
        """Ready every model for a drive, so that a missing key is found before anything is done.

        Gives the tools of those agents with toolsets for which `list_tools` need not be asked.
        """

    async def list_tools(self, agent: MemberSpec) -> Mapping[str, AnyTool]:
        """All of an agent's tools, with its toolsets connected. Raises `Failure`."""
        tools = dict(agent.tools)
        try:
            for toolset in agent.toolsets:
                async with toolset.connect() as listed:
                    for tool in listed:
                        if tools.setdefault(tool.name, tool) is not tool:
                            raise UsageError(
                                f'{toolset.name} has a tool "{tool.name}", and so does something '
                                "else in its tools. Leave one out, or give a prefix."
                            )
        except UsageError as error:
            raise Failure(str(error), "UNAVAILABLE", agent.name) from None
        return tools

    def run_member(self, call: MemberCall) -> Coroutine[Any, Any, Any]:
        return call.respond(call.context, call.turn.message)

    @abc.abstractmethod
    def run_tool(self, call: ToolCall) -> Coroutine[Any, Any, Any]:
        """The tool's result. Any error but `NotDone` leaves a side effect in doubt."""

    @abc.abstractmethod
    def run_model(self, call: ModelCall) -> Awaitable[ModelReply]:
        """Raises `ModelError`."""

    @abc.abstractmethod
    async def probe(self, turn: TurnInfo) -> bool:
        """Whether this turn's remote member answers now."""


class LocalExecutor(Executor):
    """Makes every call for real, in this process."""

    async def connect(
        self, group: GroupSpec, resources: contextlib.AsyncExitStack
    ) -> ConnectedTools:
        sys.audit("covey.run", group.name)  # which a simulation refuses
        for agent in group.everyone.values():
            if agent.remote is not None:
                await resources.enter_async_context(agent.remote.connect())
            for model in agent.all_models:
                if isinstance(model, HostedModel):
                    await resources.enter_async_context(model.connect())
        return {}

    def run_tool(self, call: ToolCall) -> Coroutine[Any, Any, Any]:
        return invoke(call.tool, call.context, call.arguments)

    def run_model(self, call: ModelCall) -> Awaitable[ModelReply]:
        return call.model.complete(call.request, call.on_chunk)

    async def probe(self, turn: TurnInfo) -> bool:
        return turn.agent.remote is not None and await turn.agent.remote.probe()
