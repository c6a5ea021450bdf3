"""The row that the store keeps for each run. `Opening` and `RunRecord` are stored formats."""

from typing import Any, Literal, NamedTuple

import msgspec

from covey._runtime.definitions.result import Outcome

StoredStatus = Literal["running", "waiting", "completed", "failed", "cancelled"]


class Opening(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a run was started with."""

    message: str
    definition: str
    facts: dict[str, Any] = {}
    # The last message of the conversation that this run may see.
    history_until: int = 0
    # Whether the caller chose the id, and so may come back with it.
    named: bool = True
    # How the command found the group, so that another process can find it again.
    origin: dict[str, str] = {}


class Lease(NamedTuple):
    """The right to write a run's journal. It is good until the run's next drive begins."""

    run: int
    epoch: int


class RunRecord(msgspec.Struct, frozen=True, rename={"group": "team"}):
    # Counts up, and is never given twice, so a lease on a deleted run fits no later one.
    number: int
    id: str
    group: str
    conversation: str | None
    status: StoredStatus
    created: float
    updated: float
    opening: Opening
    outcome: Outcome | None = None
    # How many drives have begun, or been fenced off.
    epoch: int = 0
    # Whether a drive began and has not finished. If so, it has its conversation's turn.
    driven: bool = False
    # The latest epoch whose wait for a person a server's hook has been told of.
    announced: int = -1

    @property
    def lease(self) -> Lease:
        return Lease(self.number, self.epoch)

    @property
    def is_final(self) -> bool:
        """Whether it can never be driven again."""
        return self.status in ("completed", "cancelled")
