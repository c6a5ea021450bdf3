"""All that can be asked of a store, as plain values.

A value can be applied here or sent to wherever the data lives. Each is applied whole or not at all.
Temporal's histories hold those under "What runs share": add fields only with defaults.
"""

from typing import Any, ClassVar, Generic, Literal, TypeVar

import msgspec

from covey._runtime.definitions.files import File
from covey._runtime.definitions.memory import Block, Change, Grant, Write
from covey._runtime.definitions.messages import Message, Passage
from covey._runtime.definitions.result import Outcome
from covey._runtime.definitions.turn import Overrides
from covey._runtime.storage.records import Lease, Opening, RunRecord

T = TypeVar("T", covariant=True)

# A metric is a piece of a group's state whose name starts with this.
METRIC = "metric."


class Operation(msgspec.Struct, Generic[T], frozen=True, rename={"group": "team"}):
    """Something to do to a store, which gives a `T`."""

    writes: ClassVar[bool] = True


class Query(Operation[T], frozen=True):
    """An operation that changes nothing, and so never waits for a writer."""

    writes: ClassVar[bool] = False


# Runs


class FindRun(Query[RunRecord | None], frozen=True):
    id: str


class ReadRun(Query[tuple[RunRecord, list[bytes]] | None], frozen=True):
    """The record and the journal's rows, as they were at one moment."""

    id: str


class ListRuns(Query[list[RunRecord]], frozen=True):
    """The newest first, after the first `skip`, and only those with a number below `before`."""

    group: str | None = None
    status: str | None = None
    limit: int | None = None
    skip: int = 0
    before: int | None = None
    # Only those that wait, and whose wait has not been announced.
    unannounced: bool = False
    conversation: str | None = None
    # Only those whose ids start with this, which is "@", a name with no colon, and ":".
    prefix: str | None = None


class ListRunning(Query[list[str]], frozen=True):
    """The ids of the runs that are running or interrupted, oldest first."""


class CountUnfinished(Query[list[tuple[str, str, int, float]]], frozen=True):
    """Each group and status, running or waiting, with its count and its earliest change."""


class ListRunsAfter(Query[list[RunRecord]], frozen=True):
    """The oldest first."""

    number: int
    limit: int


class ListRunsOfConversation(Query[list[RunRecord]], frozen=True):
    """In every group, with the sleeptime interventions that quote it."""

    conversation: str


class IsRetired(Query[bool], frozen=True):
    """Whether a run with this id was deleted."""

    id: str


class FindDrivenRun(Query[RunRecord | None], frozen=True):
    """The run that has this conversation's turn."""

    group: str
    conversation: str


class CheckLeases(Query[list[str | None]], frozen=True):
    """For each lease, why a write under it would be refused, or `None` if it is good."""

    leases: list[Lease]


class CreateRun(Operation[RunRecord], frozen=True):
    """Add a run, and begin its first drive unless it is `cancelled` from the start.

    It takes its conversation's turn, from nobody or from the drive named in `displaces`, which is
    then fenced off. If someone else has the turn or the id, it raises `Conflict`.
    """

    id: str
    group: str
    conversation: str | None
    opening: Opening
    now: float
    displaces: Lease | None = None
    # If false, the run sees its conversation up to `opening.history_until`.
    sees_all_history: bool = True
    cancelled: bool = False


class ResumeRun(Operation[tuple[RunRecord, list[bytes]]], frozen=True):
    """Begin the next drive, if the run is still as `seen`. Otherwise it raises `Conflict`.

    It takes the turn as `CreateRun` does, adds `entries` if there are any, and gives the journal.
    """

    seen: RunRecord
    definition: str
    entries: bytes
    now: float
    displaces: Lease | None = None
    outline: str = ""


class ReviseMessage(Operation[None], frozen=True):
    """Keep of a run's message only what its input guardrails have left."""

    id: str
    message: str


class FinishDrive(Operation[RunRecord], frozen=True):
    """Store how a drive ended. A run that was cancelled meanwhile stays so."""

    id: str
    outcome: Outcome
    now: float


class AnswerRequest(Operation[None], frozen=True):
    """Journal a person's answer, if the run still waits for that request. Else `Conflict`."""

    id: str
    request: str
    entries: bytes
    now: float


class MarkAnnounced(Operation[None], frozen=True):
    """The wait with which a run's drive of this epoch ended has been announced."""

    id: str
    epoch: int


class CancelRun(Operation[RunRecord | None], frozen=True):
    """Cancel a run unless it has completed. Gives its record afterwards."""

    id: str
    now: float
    # What its conversation's history is told, if this does cancel it.
    note: "AppendHistory | None" = None


class DeleteRuns(Operation[None], frozen=True):
    """Delete runs and retire their ids, if each is still as `seen`. Otherwise `Conflict`.

    Their claims stay: deleting a run must not allow its side effects a second time.
    """

    seen: list[RunRecord]


class Forgotten(msgspec.Struct, frozen=True):
    """What `Group.forget` removed.

    Attributes:
        runs: How many runs.
        messages: How many stored messages.
        review: The shared memory blocks that were rewritten since, and so may still hold some of
            it.
    """

    runs: int
    messages: int
    review: list[str]


class ForgetConversation(Operation[Forgotten], frozen=True):
    """In every group: its runs, messages, state, blocks, and what it added to lasting blocks."""

    conversation: str
    now: float


# What runs share


class AppendHistory(Operation[None], frozen=True):
    group: str
    conversation: str
    run: str
    passages: list[Passage]


class ReadHistory(Query[list[Passage]], frozen=True):
    """The last `window` public passages up to `until`, and the private ones among them.

    Before them comes each member's latest cut. Past `room` bytes, the older messages are shortened.
    """

    group: str
    conversation: str
    until: int
    window: int
    room: int | None = None


class ReadTranscript(Query[list[Message]], frozen=True):
    """What the customer said and was told, or the `latest` so many messages of that."""

    group: str
    conversation: str
    latest: int | None = None


class StoreFile(Operation[None], frozen=True):
    """Store a file unless it is there. It is deleted with the last of all its `holders`."""

    sha256: str
    data: bytes
    holders: list[str]


def holders_of(run_id: str, conversation: str | None) -> list[str]:
    """A history outlasts its runs, so a conversation holds their files too."""
    return [f"run:{run_id}", *([] if conversation is None else [f"conversation:{conversation}"])]


class ReadFile(Query[bytes | None], frozen=True):
    sha256: str


class StoreTexts(Operation[None], frozen=True):
    """Store the parts of prompts by their hashes. They are held and deleted as files are.

    Each holder gets its `tops` and all that is under them by `children`. A part that it has
    already, or that is not among `texts`, is passed over with all that is under it.
    """

    texts: dict[str, bytes]
    children: dict[str, list[str]]
    tops: dict[str, list[str]]


class ReadTexts(Query[dict[str, bytes]], frozen=True):
    hashes: list[str]


class EndOfHistory(Query[int], frozen=True):
    """The number of the latest stored message."""


class PassTurn(Operation[str], frozen=True):
    """In a store of one conversation: pass its turn from `old` to `new`. Gives who has it."""

    old: str = ""
    new: str = ""


class ReadState(Query[tuple[int, Any]], frozen=True):
    """Gives the revision and the value. Revision 0 means that it was never written.

    `holder` is "store", "conversation:NAME" or "run:ID".
    """

    group: str
    holder: str
    name: str


class ReadLastingState(Query[dict[str, Any]], frozen=True):
    """All of a group's state that belongs to no one run or conversation."""

    group: str


class WriteState(Operation[int | None], frozen=True):
    """Gives the new revision, or `None` if the value is no longer at revision `expected`."""

    group: str
    holder: str
    name: str
    value: Any
    expected: int | None = None


class Claim(Operation[str | None], frozen=True):
    """Book one use of a tool. Gives the other run that already made it, if one did."""

    holder: str
    tool: str
    use: bytes
    effect: str
    run: str
    exclusive: bool


class FindEarlierUse(Query[str | None], frozen=True):
    """What `claim` would give, without booking it."""

    claim: Claim


class FindClaim(Query[str | None], frozen=True):
    """The holder under which an effect has booked a use."""

    effect: str


class ReleaseClaim(Operation[None], frozen=True):
    effect: str


class ReadOverrides(Query[Overrides], frozen=True):
    """For these groups and agents."""

    names: list[str]


class SetPaused(Operation[None], frozen=True):
    group: str
    member: str
    paused: bool


# In the operations on memory, `place` is "conversation:NAME", or "run:ID" for a run that has none.


class ReadBlocks(Query[list[Block]], frozen=True):
    """Of an archival block only the last `archived` passages are given; with -1, all."""

    grants: list[Grant]
    place: str
    archived: int


class SearchBlocks(Operation[list[tuple[int, str]]], frozen=True):
    """The best passages, each after its grant's index. It writes, to index initial content."""

    grants: list[Grant]
    place: str
    query: str
    limit: int


class Written(msgspec.Struct, frozen=True):
    """The block's revision afterwards. With a `code`, the write was refused for `reason`."""

    revision: int
    code: str = ""
    reason: str = ""


class WriteBlock(Operation[Written], frozen=True):
    """With `old`, a replacement is of that text alone. With `expected`, only at that revision."""

    grant: Grant
    place: str
    action: Change
    text: str
    old: str
    expected: int | None
    agent: str
    run: str
    time: float


class ReadGrants(Query[list[Grant]], frozen=True):
    """The stored blocks that last, and those of one place."""

    place: str


class ReadWrites(Query[list[Write]], frozen=True):
    grant: Grant
    place: str


class ReadShares(Query[list[dict[str, str]]], frozen=True):
    """For each block, the agents that it is shared with, and their permissions."""

    grants: list[Grant]


class Share(Operation[None], frozen=True):
    grant: Grant
    to: str


class Unshare(Operation[None], frozen=True):
    """Raises `UsageError` if the block was not shared with that agent."""

    grant: Grant
    to: str


# The server's queues and events


class QueuedRun(msgspec.Struct, frozen=True):
    """A run that is accepted. It stays in its queue until it has stopped for the first time."""

    queue: str
    id: str
    conversation: str | None
    message: str
    facts: dict[str, Any]
    # Their bytes are stored already.
    files: tuple[File, ...] = ()


class Enqueue(Operation[None], frozen=True):
    run: QueuedRun


OfferResult = Literal["queued", "duplicate", "full", "dropped_oldest", "dropped_newest"]


class OfferItem(Operation[OfferResult], frozen=True):
    """Queue a source's item and move its cursor on, unless the result is "full".

    `size` bounds the items that wait: those that have no run yet and are not among `taken`.
    """

    run: QueuedRun
    cursor: Any
    size: int
    when_full: str
    taken: list[str]


class Dequeue(Operation[None], frozen=True):
    id: str


class FindQueued(Query[QueuedRun | None], frozen=True):
    id: str


class ReadQueue(Query[list[QueuedRun]], frozen=True):
    """The oldest first."""

    queue: str
    limit: int | None = None


class FindQueuedAhead(Query[str | None], frozen=True):
    """The latest run of a conversation that was queued before the run `id` and has not begun."""

    queue: str
    conversation: str
    id: str


class ListNextQueued(Query[list[str]], frozen=True):
    """The ids in these queues, oldest first, but for those that have another queued ahead."""

    queues: list[str]


class ListQueues(Query[list[str]], frozen=True):
    """Those that hold something."""


class ReadBacklog(Query[tuple[int, int]], frozen=True):
    """How many of a source's items are queued or running, and how many were ever dropped."""

    source: str


class ReadCursor(Query[Any], frozen=True):
    source: str


class WriteCursor(Operation[None], frozen=True):
    source: str
    cursor: Any


class AppendEvents(Operation[None], frozen=True):
    """Each is a run's id and an event as JSON. Those of a run that is gone are left out."""

    events: list[tuple[str, str]]
    # Where the runs live in another service, this store holds only their events.
    runs_are_elsewhere: bool


class ReadEvents(Query[list[tuple[int, str]]], frozen=True):
    """A run's events after a number, each with its own. It stops once it has `characters`."""

    run: str
    after: int
    limit: int
    characters: int


class ReadLastEvent(Query[tuple[int, str] | None], frozen=True):
    run: str
