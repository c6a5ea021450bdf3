"""A member's turn: the message there, the work, and the message back, each under faults."""

import asyncio
import inspect
import math
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, cast

from covey._network import MessageFault, Network
from covey._runtime import ANY, TEXT, MemberCall, TurnInfo, TurnView
from covey.sim._faults import Fault, unit
from covey.sim._world import SimWorld

_STEPS_BEFORE_A_FAULT = (0, 0, 1, 1, 2, 3, 4, 5, 6, 8, 11, 15, 20, 30, 50, 100)

# Given how often a body has waited, and whether it is returning: what strikes it now, if anything.
_Striker = Callable[[int, bool], Coroutine[Any, Any, None] | None]


class Members:
    def __init__(self, world: SimWorld) -> None:
        self._world = world
        self._network = Network()
        # When each crashed member is back, and the turns that its crash or pause has stopped.
        self._down: dict[str, float] = {}
        self._stopped: dict[TurnInfo, None] = {}

    def heal(self) -> None:
        self._down.clear()
        self._network.heal()

    def restart(self) -> None:
        self._network.lose_held()

    def is_reachable(self, turn: TurnInfo) -> bool:
        return turn not in self._stopped and self._network.reaches(turn.actor)

    async def play(self, call: MemberCall, view: TurnView) -> Any:
        turn, faults, network = call.turn, self._world.faults, self._network
        assert turn.asker is not None
        name, asker, timeout, twice = turn.actor, turn.asker, turn.timeout, False
        fault = faults.roll("message", f"from {asker} to {name}", timeout)
        if fault or not network.is_healthy:
            twice = await self._deliver(turn, asker, name, fault)
        if self._down and asyncio.get_running_loop().time() < self._down.get(name, 0):
            await self._stop(turn, math.inf)
        body = self._body(call)
        due_fault = faults.roll("member", name, timeout)
        if due_fault or faults.counts_steps:
            self._world.watched_turns += 1
            try:
                answer = await _interrupted(view, body, self._striker(view, due_fault))
            finally:
                self._world.watched_turns -= 1
        else:
            answer = await body
        if twice and not view.has_stopped:
            view.restart()
            answer = await self._body(call)
        fault = faults.roll("message", f"from {name} to {asker}", timeout)
        if fault or not network.is_healthy:
            await self._deliver(turn, name, asker, fault)
        return answer

    def _body(self, call: MemberCall) -> Coroutine[Any, Any, Any]:
        agent = call.turn.agent
        # A remote member's job is a tool's call, and is answered there.
        if agent.name in self._world.fakes.member_fakes and not agent.is_remote:
            return self._stand_in(call)
        return call.respond(call.context, call.turn.message)

    async def _stand_in(self, call: MemberCall) -> Any:
        await asyncio.sleep(
            unit(self._world.timing_seed, call.turn.key) * min(2, call.turn.timeout / 100)
        )
        return await self.answer(call.turn, call.context)

    async def answer(self, turn: TurnInfo, ctx: object) -> Any:
        world, name = self._world, turn.agent.name
        if fake := world.fakes.member_fakes.get(name):
            world.answered[name] = "fake"
            with world.guard.suspended():
                answer = fake(ctx, {"message": turn.message})
                return await answer if inspect.isawaitable(answer) else answer
        if name in world.fakes.recording.answers:
            world.answered[name] = "recording"
            return world.fakes.recording.answers[name]
        world.answered[name] = "seeded"
        if turn.output in (ANY, TEXT):
            return f"{name}'s stand-in answer"
        return world.values.fitting(turn.output.schema, "answer")

    async def _deliver(self, turn: TurnInfo, source: str, target: str, fault: Fault | None) -> bool:
        """Wait for one message to arrive, if it ever does. True if it arrives twice."""
        faults, network, loop = self._world.faults, self._network, asyncio.get_running_loop()
        kind = fault and fault.name.partition(".")[2]
        if kind == "duplicate" and not (target == turn.actor and _can_run_twice(turn)):
            fault = kind = None
        if fault is None and network.is_healthy:
            return False
        if fault:
            faults.fire(fault, turn.actor)
            if kind == "partition":
                network.partition(turn.actor, until=loop.time() + fault.seconds)
        arrivals: list[None] = []
        arrived = loop.create_future()

        def deliver() -> None:
            arrivals.append(None)
            if not arrived.done():
                arrived.set_result(None)

        seconds = fault.seconds if fault else 0
        network.send(source, target, deliver, fault=cast(MessageFault, kind), seconds=seconds)
        self._stopped[turn] = None  # nothing of this turn is anywhere that could answer a probe
        await arrived
        del self._stopped[turn]
        return len(arrivals) > 1

    def _striker(self, view: TurnView, due_fault: Fault | None) -> _Striker:
        faults, turn = self._world.faults, view.info
        occurrence, due = faults.chances.get(("member", turn.actor), 0), math.inf
        if due_fault is not None:
            by_variant = _STEPS_BEFORE_A_FAULT[due_fault.variant % len(_STEPS_BEFORE_A_FAULT)]
            due = by_variant if due_fault.step is None else due_fault.step

        def strike_at(step: int, is_last: bool) -> Coroutine[Any, Any, None] | None:
            faults.roll_step(turn.actor, occurrence, turn.timeout, step)
            return self._strike(view, due_fault) if due_fault and (is_last or step >= due) else None

        return strike_at

    async def _strike(self, view: TurnView, fault: Fault) -> None:
        faults, turn = self._world.faults, view.info
        faults.fire(fault, turn.actor)
        if fault.name == "member.pause":
            try:
                await self._stop(turn, fault.seconds)
            except asyncio.CancelledError:
                # If it lost its turn meanwhile, it wakes knowing nothing of that, and carries on.
                # Any other cancellation is its own task group's or timeout's, and must arrive.
                if not view.is_over:
                    raise
            return
        self._down[turn.actor] = math.inf
        if recovery := faults.roll("member.recover", turn.actor, turn.timeout):
            faults.fire(recovery)
            self._down[turn.actor] = asyncio.get_running_loop().time() + recovery.seconds
        await self._stop(turn, math.inf)

    async def _stop(self, turn: TurnInfo, seconds: float) -> None:
        self._stopped[turn] = None
        try:
            await asyncio.sleep(seconds)
        finally:
            del self._stopped[turn]


def _can_run_twice(turn: TurnInfo) -> bool:
    """A pattern's state is made anew when it is really run again, but would not be here."""
    return not turn.is_pattern and all(tool.ends_turn for tool in turn.options.lent.values())


@types.coroutine
def _interrupted(
    turn: TurnView, body: Coroutine[Any, Any, Any], strike_at: _Striker
) -> Generator[Any, Any, Any]:
    """Await `body`, and offer `strike_at` each wait and the return, until it has struck once."""
    step: Callable[[Any], Any] = body.send
    value: Any = None
    struck, waits = False, 0
    while True:
        try:
            # While it waits for another member, it is the runtime that runs here, not the member.
            if not struck and step == body.send and not turn.children:
                if strike := strike_at(waits, False):
                    struck = True
                    yield from strike.__await__()
        except BaseException as error:
            step, value = body.throw, error
        waits += 1
        try:
            waiting_for = step(value)
        except StopIteration as stop:
            answer = stop.value
            break
        try:
            step, value = body.send, (yield waiting_for)
        except BaseException as error:
            step, value = body.throw, error
    if not struck and (strike := strike_at(waits, True)):
        yield from strike.__await__()
    return answer
