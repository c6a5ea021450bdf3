"""Answering a call to a tool without running it, and under faults."""

import asyncio
import inspect
from typing import Any

from covey._errors import NotDone
from covey._runtime import ANY, TEXT, ToolCall, as_text, invoke, signature_of
from covey.sim._ambient import recorded_whole
from covey.sim._faults import unit
from covey.sim._members import Members
from covey.sim._world import SimWorld, take_time


@recorded_whole
async def _run_pure(call: ToolCall) -> Any:
    return await invoke(call.tool, call.context, call.arguments)


class Tools:
    def __init__(self, world: SimWorld, members: Members) -> None:
        self._world = world
        self._members = members
        self._outages: dict[str, float] = {}

    def heal(self) -> None:
        self._outages.clear()

    async def call(self, call: ToolCall) -> Any:
        world, tool, name, loop = self._world, call.tool, call.tool.name, asyncio.get_running_loop()
        if tool.pure and name not in world.fakes.tool_fakes:
            world.answered[name] = "pure"
            return await _run_pure(call)
        limit, now = tool.timeout or call.turn.timeout, loop.time()
        if now < self._outages.get(name, 0):
            # A refusal takes time too, or a loop that tries again would never outlast the outage.
            await asyncio.sleep(min(0.2, limit / 100))
            raise ConnectionError("the service is down (a simulated fault)")
        fault = world.faults.roll("tool", name, limit, "effect" if tool.side_effecting else "")
        latency = unit(world.timing_seed, call.idempotency_key) * min(0.2, limit / 100)
        if fault:
            world.faults.fire(fault, name)
            if fault.name == "tool.error":
                self._outages[name] = now + fault.seconds
                sure = tool.side_effecting and fault.variant % 2
                raise (NotDone if sure else ConnectionError)("a simulated fault")
            if fault.name == "tool.slow":
                latency = fault.seconds
        # The effect falls at the start of the call or at its end, which matters to a kill.
        early = int(latency * 1e6) % 2 if fault is None else fault.variant % 2
        if not early:
            await take_time(latency)
        output = await self._take_effect(call)
        if early:
            await take_time(latency)
        if fault and fault.name == "tool.timeout":
            if fault.variant % 4 < 2:
                raise TimeoutError("a simulated fault")
            await loop.create_future()
        return output

    async def _take_effect(self, call: ToolCall) -> Any:
        tool = call.tool
        world, ledger, key = self._world, self._world.ledger, call.idempotency_key
        world.require_alive()
        if not tool.side_effecting:
            return await self._output(call)
        if tool.idempotent and key in ledger.outputs:
            return ledger.outputs[key]
        output = await self._output(call)
        if not (tool.idempotent and key in ledger.outputs):
            ledger.apply(call.turn.run.id, tool, call.arguments, key, output)
        return output

    async def _output(self, call: ToolCall) -> Any:
        world, name, signature = self._world, call.tool.name, signature_of(call.tool)
        if call.turn.agent.is_remote:
            return as_text(ANY.dump(await self._members.answer(call.turn, call.context)))
        if fake := world.fakes.tool_fakes.get(name):
            world.answered[name] = "fake"
            with world.guard.suspended():
                output = fake(call.context, signature.parameters.load(call.arguments))
                return await output if inspect.isawaitable(output) else output
        if name in world.fakes.recording.outputs:
            world.answered[name] = "recording"
            return world.fakes.recording.output(name, call.arguments)
        world.answered[name] = "seeded"
        if signature.returns in (ANY, TEXT):
            return f"{name}'s stand-in result"
        return world.values.fitting(signature.returns.schema, name)
