"""Answering a call to a tool without running it, and under faults."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from covey._errors import NotDone
from covey._runtime.codec import ANY, TEXT, as_text
from covey._runtime.context import Context
from covey._runtime.tool import Tool
from covey.sim._faults import unit

if TYPE_CHECKING:
    from covey.sim._members import Members
    from covey.sim._world import SimWorld


class Tools:
    def __init__(self, world: SimWorld, members: Members) -> None:
        self._world = world
        self._members = members
        self._outages: dict[str, float] = {}

    def heal(self) -> None:
        self._outages.clear()

    async def call(self, tool: Tool[Any], ctx: Context, arguments: Mapping[str, Any]) -> Any:
        world, turn, name = self._world, ctx._turn, tool.name
        if tool.pure and name not in world.cast.tool_fakes:
            world.answered[name] = "pure"
            return await tool._invoke(ctx, arguments)
        limit, now = tool.timeout or turn.timeout, turn.run.loop.time()
        if now < self._outages.get(name, 0):
            # A refusal takes time too, or a loop that tries again would never outlast the outage.
            await asyncio.sleep(min(0.2, limit / 100))
            raise ConnectionError("the service is down (a simulated fault)")
        fault = world.dice.roll("tool", name, limit)
        latency = unit(world.seed, ctx.idempotency_key) * min(0.2, limit / 100)
        if fault:
            world.dice.fire(fault)
            if fault.name == "tool.error":
                self._outages[name] = now + fault.seconds
                sure = tool.side_effecting and fault.variant % 2
                raise (NotDone if sure else ConnectionError)("a simulated fault")
            if fault.name == "tool.slow":
                latency = fault.seconds
        # The effect falls at the start of the call or at its end, which matters to a kill.
        early = int(latency * 1e6) % 2 if fault is None else fault.variant % 2
        if not early:
            await asyncio.sleep(latency)
        output = await self._take_effect(tool, ctx, arguments)
        if early:
            await asyncio.sleep(latency)
        if fault and fault.name == "tool.timeout":
            if fault.variant % 4 < 2:
                raise TimeoutError("a simulated fault")
            await turn.run.loop.create_future()
        return output

    async def _take_effect(
        self, tool: Tool[Any], ctx: Context, arguments: Mapping[str, Any]
    ) -> Any:
        world, ledger, key = self._world, self._world.ledger, ctx.idempotency_key
        world.require_alive()
        if not tool.side_effecting:
            return await self._output(tool, ctx, arguments)
        if tool.idempotent and key in ledger.by_key:
            return ledger.by_key[key].output
        output = await self._output(tool, ctx, arguments)
        if not (tool.idempotent and key in ledger.by_key):
            ledger.apply(ctx._turn, tool, arguments, key, output)
        return output

    async def _output(self, tool: Tool[Any], ctx: Context, arguments: Mapping[str, Any]) -> Any:
        world, name = self._world, tool.name
        if ctx._turn.agent._is_remote:
            return as_text(ANY.dump(await self._members.answer(ctx, ctx._turn.message)))
        if fake := world.cast.tool_fakes.get(name):
            world.answered[name] = "fake"
            with world.guard.lifted():
                output = fake(ctx, tool._parameters.load(arguments))
                return await output if inspect.isawaitable(output) else output
        if name in world.cast.recording.outputs:
            world.answered[name] = "recording"
            return world.cast.recording.output(name, arguments)
        world.answered[name] = "seeded"
        if tool._returns in (ANY, TEXT):
            return f"{name}'s stand-in result"
        return world.values.fitting(tool._returns.schema, name)
