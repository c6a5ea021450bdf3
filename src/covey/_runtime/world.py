"""The far side of the door. This one makes calls for real; a simulation puts its own there."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from covey._errors import UsageError
from covey._runtime.entries import Entry
from covey._runtime.guards import CircuitBreaker, RateLimit
from covey._runtime.journal import Journal
from covey._runtime.messages import LanguageModel, ModelReply, ModelRequest, OnChunk
from covey._runtime.shared import Operation
from covey._runtime.store import Store
from covey._runtime.team import Team
from covey._runtime.tool import Tool, Toolset

if TYPE_CHECKING:
    from covey._runtime.context import Context
    from covey._runtime.turn import Turn

T = TypeVar("T")


class World:
    """Lasts as long as its group, so breakers and rate limits span the group's runs."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.breakers: dict[object, CircuitBreaker] = {}
        self.rate_limits: dict[object, RateLimit] = {}

    @functools.cached_property
    def random(self) -> random.Random:
        return random.Random()

    async def connect(
        self, team: Team, resources: contextlib.AsyncExitStack
    ) -> Mapping[str, Mapping[str, Tool[Any]]]:
        """Ready every model and toolset for a run. Gives the tools of agents with toolsets.

        A missing key or a broken server is found here, before anything is done.
        """
        sys.audit("covey.run", team.name)  # which a simulation refuses
        connected: dict[int, Sequence[Tool[Any]]] = {}
        tools: dict[str, dict[str, Tool[Any]]] = {}
        for agent in team._everyone.values():
            for part in (agent, *agent._models):
                if connect := getattr(part, "_connect", None):
                    await resources.enter_async_context(connect())
            for toolset in agent._toolsets:
                if id(toolset) not in connected:
                    connected[id(toolset)] = await self.open_toolset(toolset, resources)
                own = tools.setdefault(agent.name, dict(agent._tools))
                for tool in connected[id(toolset)]:
                    if own.setdefault(tool.name, tool) is not tool:
                        raise UsageError(
                            f'{agent.name}: {toolset.name} has a tool "{tool.name}", and so does '
                            "something else in its tools. Leave one out, or give a prefix."
                        )
        return tools

    async def open_toolset(
        self, toolset: Toolset, resources: contextlib.AsyncExitStack
    ) -> Sequence[Tool[Any]]:
        return await resources.enter_async_context(toolset.connect())

    def run_member(self, ctx: Context, message: str) -> Coroutine[Any, Any, Any]:
        return ctx._turn.agent._respond(ctx, message)

    def run_tool(
        self, tool: Tool[Any], ctx: Context, arguments: Mapping[str, Any]
    ) -> Coroutine[Any, Any, Any]:
        return tool._invoke(ctx, arguments)

    def run_model(
        self, model: LanguageModel, ctx: Context, request: ModelRequest, on_chunk: OnChunk
    ) -> Awaitable[ModelReply]:
        return model.complete(request, on_chunk)

    def hears(self, turn: Turn) -> bool:
        """Whether signs of life from this turn's member reach whoever watches it."""
        return True

    async def probe(self, turn: Turn) -> bool:
        return await turn.agent._answers_probe(turn.run.context_for(turn))

    def starting_order(self, turn: Turn, branches: int) -> Iterable[int]:
        return range(branches)

    async def read(self, operation: Operation[T]) -> T:
        return operation.apply(self.store)

    async def commit(
        self,
        operation: Operation[T] | None,
        journal: Journal,
        record: Callable[[T], Entry],
        *,
        synced: bool = False,
    ) -> None:
        """Apply `operation` and journal what came of it, both or neither."""
        with self.store.transaction(synced=synced):
            result: Any = operation and operation.apply(self.store)
            journal.write(record(result))
