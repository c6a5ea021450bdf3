"""The far side of the door for one seed: stand-ins, faults, and its own account of the truth."""

import asyncio
import contextlib
import functools
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from covey._checks.contract import Violation
from covey._runtime.context import Context
from covey._runtime.entries import Answered, Entry, Lineage
from covey._runtime.journal import Journal
from covey._runtime.messages import LanguageModel, ModelReply, ModelRequest, OnChunk
from covey._runtime.run import Run
from covey._runtime.shared import Operation, ReadState, WriteState
from covey._runtime.store import StoreError
from covey._runtime.team import Team
from covey._runtime.tool import Tool
from covey._runtime.turn import PLACE, Turn
from covey._runtime.world import World
from covey.sim._cast import Cast
from covey.sim._faults import Dice, unit
from covey.sim._guard import Guard
from covey.sim._ledger import Ledger
from covey.sim._members import Members
from covey.sim._models import Models
from covey.sim._store import SimStore
from covey.sim._tools import Tools
from covey.sim._values import Values

T = TypeVar("T")

_A_MOMENT = 1e-3


class SimWorld(World):
    """It outlives the simulated process, as the real world does. With `plain`, members agree."""

    store: SimStore

    def __init__(
        self,
        store: SimStore,
        cast: Cast,
        facts: Mapping[str, Any],
        seed: int,
        dice: Dice,
        *,
        plain: bool,
    ) -> None:
        super().__init__(store)
        self.cast = cast
        self.facts = facts
        self.seed = seed
        self.dice = dice
        self.plain = plain
        self.values = Values(seed, facts)
        self.guard = Guard()
        self.ledger = Ledger()
        self.violations: list[Violation] = []
        # What kind of stand-in answered for each tool and agent.
        self.answered: dict[str, str] = {}
        # Which task the cooperative stand-in lets use a tool that may be used only once.
        self.once_holders: dict[tuple[str, str], Lineage] = {}
        # Who waited on whom when only deadlines could move the run on.
        self.standstill: str | None = None
        self.run: Run | None = None
        self._members, self._models = Members(self), Models(self)
        self._tools = Tools(self, self._members)
        # In order: the path of each branch that read it and the revision, or None for a write.
        self._revisions_seen: dict[tuple[Turn, ReadState], list[tuple[str, int | None]]] = {}

    @functools.cached_property
    def random(self) -> random.Random:
        return random.Random(f"chance {self.seed}")

    def restart(self) -> None:
        """A new process remembers nothing."""
        self.store.restart()
        self._members.restart()
        self.breakers.clear()
        self.rate_limits.clear()

    def stop_faults(self) -> None:
        self.dice.stopped = True
        for part in (self._members, self._models, self._tools):
            part.heal()

    def require_alive(self) -> None:
        if self.store.dead:
            raise StoreError("the process is dead")

    @staticmethod
    def has_failed(journal: Journal, lineage: Sequence[tuple[str, str]]) -> bool:
        """Whether this turn, or one that it was part of, has failed."""
        ends = (journal.ended.get(key) for _, key in lineage)
        return any(type(end) is Answered and end.event.status != "ok" for end in ends)

    async def connect(
        self, team: Team, resources: contextlib.AsyncExitStack
    ) -> Mapping[str, Mapping[str, Tool[Any]]]:
        return self.cast.toolset_tools

    def run_member(self, ctx: Context, message: str) -> Coroutine[Any, Any, Any]:
        turn = ctx._turn
        if turn.parent is None:
            self.run = turn.run
            return self._run_guarded(ctx, message)
        self._check_limits(turn)
        if len(turn.run.live) > 2 or turn.parent.branch.counts.get(""):
            return self._run_among_others(ctx, message)
        return self._members.play(ctx, message)

    async def _run_guarded(self, ctx: Context, message: str) -> Any:
        with self.guard.raised():
            return await ctx._turn.agent._respond(ctx, message)

    async def _run_among_others(self, ctx: Context, message: str) -> Any:
        await self._give_way(ctx._turn)
        return await self._members.play(ctx, message)

    def run_tool(
        self, tool: Tool[Any], ctx: Context, arguments: Mapping[str, Any]
    ) -> Coroutine[Any, Any, Any]:
        return self._tools.call(tool, ctx, arguments)

    def run_model(
        self, model: LanguageModel, ctx: Context, request: ModelRequest, on_chunk: OnChunk
    ) -> Awaitable[ModelReply]:
        return self._models.reply(ctx._turn, model.name, request, on_chunk)

    def hears(self, turn: Turn) -> bool:
        return self._members.is_audible(turn)

    async def probe(self, turn: Turn) -> bool:
        return self._members.is_audible(turn)

    def starting_order(self, turn: Turn, branches: int) -> Iterable[int]:
        if branches > 1 and (fault := self.dice.roll("schedule.shuffle", turn.actor)):
            order = sorted(range(branches), key=lambda n: unit(fault.variant, n))
            if order != sorted(order):
                self.dice.fire(fault)
                return order
        return range(branches)

    async def _give_way(self, turn: Turn) -> None:
        if fault := self.dice.roll("schedule.preempt", turn.actor):
            self.dice.fire(fault)
            await asyncio.sleep(_A_MOMENT)

    async def read(self, operation: Operation[T]) -> T:
        found = operation.apply(self.store)
        if place := PLACE.get(None):
            if isinstance(operation, ReadState):
                seen = self._revisions_seen.setdefault((place[0].turn, operation), [])
                seen.append((place[0].path, operation.apply(self.store)[0]))
            await self._give_way(place[0].turn)
        return found

    async def commit(
        self,
        operation: Operation[T] | None,
        journal: Journal,
        record: Callable[[T], Entry],
        *,
        synced: bool = False,
    ) -> None:
        if operation is None:
            journal.write(record(None))  # type: ignore[arg-type]
            return
        self.store.shared_data = True
        state, revision = None, 0
        if isinstance(operation, WriteState):
            state = ReadState(operation.team, operation.holder, operation.name)
            revision = state.apply(self.store)[0]
        await super().commit(operation, journal, record, synced=synced)
        if state is not None and isinstance(operation, WriteState):
            self._check_write(state, revision, blind=operation.expected is None)

    def _check_write(self, state: ReadState, replaced: int, *, blind: bool) -> None:
        branch = PLACE.get()[0]
        path, history = branch.path, self._revisions_seen.setdefault((branch.turn, state), [])
        # A value passes between a branch and those that it forks, but not between siblings.
        known = (r for p, r in reversed(history) if p.startswith(path) or path.startswith(p))
        stale = blind and next(known, None) not in (None, replaced)
        history.append((path, None))
        if stale:
            message = (
                f'{branch.turn.actor} read "{state.name}" and later set it, over a write that '
                "came between. Use ctx.update_state"
            )
            self.violations.append(Violation("lost_update", message))

    def _check_limits(self, turn: Turn) -> None:
        run = turn.run
        limits = run.team.limits
        if len(run.live) > limits.max_concurrency:
            working = sum(
                isinstance(each, Turn)
                and each.parent is not None
                and not (each.over or each.children)
                for each in run.live
            )
            if working > limits.max_concurrency:
                message = f"{working} members worked at once, but max_concurrency is lower"
                self.violations.append(Violation("limit", message))
        if len(run.journal.events) > limits.max_turns:
            turns = sum(event.kind == "delegation" for event in run.journal.events.values())
            if turns > limits.max_turns:
                message = f"{turns} turns were begun, but max_turns is {limits.max_turns}"
                self.violations.append(Violation("limit", message))
