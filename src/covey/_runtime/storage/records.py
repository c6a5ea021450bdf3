"""The row that the store keeps for each run. `Opening` and `RunRecord` are stored formats."""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from covey._runtime.definitions.digests import digest
from covey._runtime.definitions.files import File
from covey._runtime.definitions.messages import Message, Passage
from covey._runtime.definitions.result import Outcome, Pending

StoredStatus = Literal["running", "waiting", "completed", "failed", "cancelled"]


class ForkPoint(msgspec.Struct, frozen=True):
    """The run that a fork was made from, and, if they were named, the event and the operator."""

    parent: str
    at: str | None = None
    by: str | None = None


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
    files: tuple[File, ...] = ()
    # Of the rules by which it writes its history. Those of the first release are 1.
    version: int = 1
    # Whether its message was put in its conversation's history along with this.
    in_history: bool = False
    # Whether input guardrails have yet to pass the message, so that no model may be shown it.
    unchecked: bool = False
    # If they changed it, the digest of the original, by which a caller's repeat is known.
    original: str = ""
    # `GroupSpec.outline`, to tell what has changed if `definition` no longer fits.
    outline: str = ""
    # A fork reads its parent's conversation, but never has its turn and never adds to it.
    fork: ForkPoint | None = None

    def has_message(self, message: str) -> bool:
        return message == self.message or bool(self.original and digest(message) == self.original)

    def revised(self, message: str) -> "Opening":
        """With the message as input guardrails have left it."""
        original = "" if message == self.message else digest(self.message)
        return replace(self, message=message, unchecked=False, original=original)

    def as_passage(self) -> Passage:
        return Passage((Message("user", self.message, files=self.files),), tag="message")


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

    @property
    def pending(self) -> tuple[Pending, ...]:
        """What it waits for."""
        return self.outcome.pending if self.outcome and self.status == "waiting" else ()

    @property
    def expires(self) -> float | None:
        """When the first approval that it waits for is denied, if any has a timeout."""
        return min(
            (each.expires for each in self.pending if each.expires is not None), default=None
        )
