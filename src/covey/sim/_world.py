"""What one seed's stand-ins share. It outlives the simulated process, as the real world does."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from covey._checks.contract import Violation
from covey._runtime import Journal, Lineage, StoreError, TurnInfo, TurnView, current_turn, entries
from covey.sim._fakes import Fakes
from covey.sim._faults import FaultSchedule
from covey.sim._guard import Guard
from covey.sim._ledger import Ledger
from covey.sim._values import Values

_A_MOMENT = 1e-3


class SimWorld:
    """The stand-ins' shared state.

    Args:
        fakes: What the user gave to answer for tools and members.
        facts: The run's facts, from which stand-ins take values.
        seed: Gives the stand-ins' values.
        faults: Says which faults strike.
        unanimous: Whether members always give the same values. If not, some seeds have ties.
        timing_seed: Gives the latencies and the random draws.
    """

    def __init__(
        self,
        fakes: Fakes,
        facts: Mapping[str, Any],
        seed: int,
        faults: FaultSchedule,
        *,
        unanimous: bool,
        timing_seed: int,
    ) -> None:
        self.fakes = fakes
        self.facts = facts
        self.seed = seed
        self.timing_seed = timing_seed
        self.faults = faults
        self.unanimous = unanimous
        self.values = Values(seed, facts)
        self.guard = Guard(timing_seed)
        self.ledger = Ledger()
        self.violations: list[Violation] = []
        # What kind of stand-in answered for each tool and agent.
        self.answered: dict[str, str] = {}
        # Which task the cooperative stand-in lets use a tool that may be used only once.
        self.once_holders: dict[tuple[str, str], Lineage] = {}
        # Who waited on whom when only deadlines could move the run on.
        self.standstill: str | None = None
        # By run id, the outermost turn of its latest drive.
        self.roots: dict[str, TurnView] = {}
        self.process_is_dead = False
        # How many members' turns may be struck by a fault at their next wait.
        self.watched_turns = 0

    def was_abandoned(self, turn: TurnInfo) -> bool:
        """Whether this turn failed, timed out or lost a race, or was part of one that did."""
        return has_failed(self.roots[turn.run.id].journal, turn.lineage)

    def require_alive(self) -> None:
        if self.process_is_dead:
            raise StoreError("the process is dead")

    async def give_way(self, actor: str) -> None:
        """Here another branch may overtake the running one."""
        if fault := self.faults.roll("schedule.preempt", actor):
            self.faults.fire(fault)
            await asyncio.sleep(_A_MOMENT)


async def take_time(seconds: float) -> None:
    """The latency of a stand-in."""
    loop: Any = asyncio.get_running_loop()
    if not loop.skip(seconds):
        await asyncio.sleep(seconds)


def has_failed(journal: Journal, lineage: Sequence[tuple[str, str]]) -> bool:
    """Whether this turn, or one that it was part of, has failed."""
    ends = (journal.ended.get(key) for _, key in lineage)
    return any(type(end) is entries.Answered and end.event.status != "ok" for end in ends)


def running_turn() -> TurnView:
    """The turn of the call that an executor is making."""
    turn = current_turn()
    assert turn is not None
    return turn
