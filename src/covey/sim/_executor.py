"""The executor of one seed: stand-ins answer every call, under that seed's faults."""

import contextlib
import functools
import random
from collections.abc import Awaitable, Coroutine, Iterable, Mapping
from typing import Any

from covey._checks.contract import Violation
from covey._runtime import (
    AnyTool,
    ConnectedTools,
    Executor,
    GroupSpec,
    MemberCall,
    ModelCall,
    ModelReply,
    ToolCall,
    TurnInfo,
    TurnView,
)
from covey.sim._faults import shuffled
from covey.sim._ledger import origin_of
from covey.sim._members import Members
from covey.sim._models import Models
from covey.sim._tools import Tools
from covey.sim._world import SimWorld, running_turn


class SimExecutor(Executor):
    """It is its own `Scheduler` too."""

    explains = False

    def __init__(self, world: SimWorld) -> None:
        super().__init__()
        self.scheduler = self
        self._world = world
        self._members, self._models = Members(world), Models(world)
        self._tools = Tools(world, self._members)

    @functools.cached_property
    def random(self) -> random.Random:
        return random.Random(f"chance {self._world.timing_seed}")

    def restart(self) -> None:
        """A new process remembers nothing."""
        self._members.restart()
        self.breakers.clear()
        self.rate_limits.clear()

    def heal(self) -> None:
        """End every outage, crash and partition."""
        for part in (self._members, self._models, self._tools):
            part.heal()

    async def connect(
        self, group: GroupSpec, resources: contextlib.AsyncExitStack
    ) -> ConnectedTools:
        return dict(self._world.fakes.toolset_tools)

    async def run_member(self, call: MemberCall) -> Any:
        world, turn = self._world, running_turn()
        if call.turn.asker is None:
            world.roots[call.turn.run.id] = turn
            with world.guard.enforced():
                return await call.respond(call.context, call.turn.message)
        self._check_limits(turn)
        if turn.may_have_siblings:
            await world.give_way(call.turn.actor)
        return await self._members.play(call, turn)

    def run_tool(self, call: ToolCall) -> Coroutine[Any, Any, Any]:
        return self._tools.call(call)

    def run_model(self, call: ModelCall) -> Awaitable[ModelReply]:
        return self._models.reply(running_turn(), call.model.name, call.request, call.on_chunk)

    async def probe(self, turn: TurnInfo) -> bool:
        return self.hears(turn)

    def asks_for_effect(self, turn: TurnInfo, tool: AnyTool, arguments: Mapping[str, Any]) -> None:
        world = self._world
        world.ledger.ask(tool, arguments, origin_of(turn, len(world.faults.fired)))

    def hears(self, turn: TurnInfo) -> bool:
        return self._members.is_reachable(turn)

    def starting_order(self, turn: TurnInfo, branches: int) -> Iterable[int]:
        faults = self._world.faults
        if branches > 1 and (fault := faults.roll("schedule.shuffle", turn.actor, branches)):
            order = shuffled(branches, fault.variant)
            if order != sorted(order):
                faults.fire(fault)
                return order
        return range(branches)

    def _check_limits(self, turn: TurnView) -> None:
        """Counted here anew, so that a runtime which broke a limit would be caught."""
        limits, violations = turn.info.run.group.limits, self._world.violations
        if turn.bodies_running > limits.max_concurrency:
            if (working := turn.members_at_work()) > limits.max_concurrency:
                message = f"{working} members worked at once, but max_concurrency is lower"
                violations.append(Violation("limit", message))
        if len(events := turn.journal.events) > limits.max_turns:
            turns = sum(event.kind == "delegation" for event in events.values())
            if turns > limits.max_turns:
                message = f"{turns} turns were begun, but max_turns is {limits.max_turns}"
                violations.append(Violation("limit", message))
