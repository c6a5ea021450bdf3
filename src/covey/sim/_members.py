"""A member's turn: the message there, the work, and the message back, each under faults."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import math
import types
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, cast

from covey._network import Mishap, Network
from covey._runtime.codec import ANY, TEXT
from covey._runtime.context import Context
from covey._runtime.team import Team
from covey._runtime.turn import PLACE, Branch, Turn
from covey.sim._faults import Fault, unit

if TYPE_CHECKING:
    from covey.sim._world import SimWorld

_STEPS_BEFORE_A_FAULT = (0, 0, 1, 1, 2, 3, 4, 5, 6, 8, 11, 15, 20, 30, 50, 100)


class Members:
    def __init__(self, world: SimWorld) -> None:
        self._world = world
        self._network = Network()
        # When each crashed member is back, and the turns that its crash or pause has stopped.
        self._down: dict[str, float] = {}
        self._stopped: dict[Turn, None] = {}

    def heal(self) -> None:
        self._down.clear()
        self._network.heal()

    def restart(self) -> None:
        self._network.lose_held()

    def is_audible(self, turn: Turn) -> bool:
        return turn not in self._stopped and self._network.reaches(turn.actor)

    async def play(self, ctx: Context, message: str) -> Any:
        turn, dice = ctx._turn, self._world.dice
        assert turn.parent is not None
        name, asker = turn.actor, turn.parent.actor
        twice, timeout, network = False, turn.timeout, self._network
        if (fault := dice.roll("message", f"from {asker} to {name}", timeout)) or not network.calm:
            twice = await self._carry(turn, asker, name, fault)
        if self._down and turn.run.loop.time() < self._down.get(name, 0):
            await self._stop(turn, math.inf)
        body = self._body(ctx, message)
        if blow := dice.roll("member", name, timeout):
            steps = _STEPS_BEFORE_A_FAULT[blow.variant % len(_STEPS_BEFORE_A_FAULT)]
            answer = await _interrupted(turn, body, steps, lambda: self._strike(turn, blow))
        else:
            answer = await body
        if twice and not (turn.over or turn.branch.waiting):
            _rewind(turn)
            answer = await self._body(ctx, message)
        if (fault := dice.roll("message", f"from {name} to {asker}", timeout)) or not network.calm:
            await self._carry(turn, name, asker, fault)
        return answer

    def _body(self, ctx: Context, message: str) -> Coroutine[Any, Any, Any]:
        agent = ctx._turn.agent
        # A remote member's job is a tool's call, and is answered there.
        if agent.name in self._world.cast.member_fakes and not agent._is_remote:
            return self._stand_in(ctx, message)
        return agent._respond(ctx, message)

    async def _stand_in(self, ctx: Context, message: str) -> Any:
        turn = ctx._turn
        await asyncio.sleep(unit(self._world.seed, turn.key) * min(2, turn.timeout / 100))
        return await self.answer(ctx, message)

    async def answer(self, ctx: Context, message: str) -> Any:
        world, turn, name = self._world, ctx._turn, ctx.agent
        if fake := world.cast.member_fakes.get(name):
            world.answered[name] = "fake"
            with world.guard.lifted():
                answer = fake(ctx, {"message": message})
                return await answer if inspect.isawaitable(answer) else answer
        if name in world.cast.recording.answers:
            world.answered[name] = "recording"
            return world.cast.recording.answers[name]
        world.answered[name] = "seeded"
        if turn.output in (ANY, TEXT):
            return f"{name}'s stand-in answer"
        return world.values.fitting(turn.output.schema, "answer")

    async def _carry(self, turn: Turn, source: str, target: str, fault: Fault | None) -> bool:
        """Wait for one message to arrive, if it ever does. True if it arrives twice."""
        dice, network, loop = self._world.dice, self._network, turn.run.loop
        mishap = fault and fault.name.partition(".")[2]
        if mishap == "duplicate" and not (target == turn.actor and _can_run_twice(turn)):
            fault = mishap = None
        if fault is None and network.calm:
            return False
        if fault:
            dice.fire(fault)
            if mishap == "partition":
                network.partition(turn.actor, until=loop.time() + fault.seconds)
        arrivals: list[None] = []
        arrived = loop.create_future()

        def deliver() -> None:
            arrivals.append(None)
            if not arrived.done():
                arrived.set_result(None)

        seconds = fault.seconds if fault else 0
        network.send(source, target, deliver, mishap=cast(Mishap, mishap), seconds=seconds)
        self._stopped[turn] = None  # nothing of this turn is anywhere that could answer a probe
        await arrived
        del self._stopped[turn]
        return len(arrivals) > 1

    async def _strike(self, turn: Turn, fault: Fault) -> None:
        dice = self._world.dice
        dice.fire(fault)
        if fault.name == "member.pause":
            # If it loses its turn meanwhile, it wakes knowing nothing of that, and carries on.
            with contextlib.suppress(asyncio.CancelledError):
                await self._stop(turn, fault.seconds)
            return
        self._down[turn.actor] = math.inf
        if recovery := dice.roll("member.recover", turn.actor, turn.timeout):
            dice.fire(recovery)
            self._down[turn.actor] = turn.run.loop.time() + recovery.seconds
        await self._stop(turn, math.inf)

    async def _stop(self, turn: Turn, seconds: float) -> None:
        self._stopped[turn] = None
        try:
            await asyncio.sleep(seconds)
        finally:
            del self._stopped[turn]


def _can_run_twice(turn: Turn) -> bool:
    """A pattern's state is made anew when it is really run again, but would not be here."""
    return not isinstance(turn.agent, Team) and all(tool.ends_turn for tool in turn.lent.values())


def _rewind(turn: Turn) -> None:
    """A second copy of a message starts the body again, and its calls meet their own record."""
    turn.occurrences, turn.action = {}, None
    turn.branch = Branch(turn, (turn.event_id,))
    PLACE.set((turn.branch, "", ""))
    for effect in turn.run.effects.all.values():
        effect.unclaimed |= effect.lineage == turn.lineage


@types.coroutine
def _interrupted(
    turn: Turn,
    body: Coroutine[Any, Any, Any],
    steps: int,
    strike: Callable[[], Coroutine[Any, Any, None]],
) -> Generator[Any, Any, Any]:
    """Await `body`, with `strike` after it has waited `steps` times, or else as it returns."""
    step: Callable[[Any], Any] = body.send
    value: Any = None
    struck = False
    while True:
        try:
            # While it waits for another member, it is the runtime that runs here, not the member.
            if steps <= 0 and not struck and step == body.send and not turn.children:
                struck = True
                yield from strike().__await__()
        except BaseException as error:
            step, value = body.throw, error
        steps -= 1
        try:
            waiting_for = step(value)
        except StopIteration as stop:
            answer = stop.value
            break
        try:
            step, value = body.send, (yield waiting_for)
        except BaseException as error:
            step, value = body.throw, error
    if not struck:
        yield from strike().__await__()
    return answer
