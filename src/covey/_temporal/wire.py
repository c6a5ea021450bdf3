"""What crosses between clients, workflows and activities. Histories keep it: only add fields."""

import functools
import typing
import zlib
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from covey._clock import run_now
from covey._errors import Failure, UsageError
from covey._runtime import (
    File,
    MemoryStorage,
    Message,
    ModelReply,
    Passage,
    RunRecord,
    Stored,
    TemporalAddress,
    Usage,
)
from covey._runtime import operations as op

T = TypeVar("T")

RUN, SHARED_STATE = "covey.run", "covey.keeper"
# Temporal refuses a payload of 2 MB.
MAX_PAYLOAD = 1_500_000
MAX_RESULT = MAX_PAYLOAD // 2
MAX_FILE_BYTES = 1_000_000

# What can be sent to a shared-state workflow, by the names that histories know each under. They
# are only names: no module of that path need exist.
_OPERATIONS: dict[str, type[op.Operation[Any]]] = {
    "covey._runtime.shared:AppendHistory": op.AppendHistory,
    "covey._runtime.shared:ReadHistory": op.ReadHistory,
    "covey._runtime.shared:ReadState": op.ReadState,
    "covey._runtime.shared:ReadLastingState": op.ReadLastingState,
    "covey._runtime.shared:WriteState": op.WriteState,
    "covey._runtime.shared:Claim": op.Claim,
    "covey._runtime.shared:ReleaseClaim": op.ReleaseClaim,
    "covey._runtime.standing:ReadStanding": op.ReadOverrides,
    "covey._runtime.standing:SetPaused": op.SetPaused,
    "covey._runtime.block_store:ReadBlocks": op.ReadBlocks,
    "covey._runtime.block_store:SearchBlocks": op.SearchBlocks,
    "covey._runtime.block_store:WriteBlock": op.WriteBlock,
    "covey._runtime.shelf:ReadGrants": op.ReadGrants,
    "covey._runtime.shelf:ReadWrites": op.ReadWrites,
    "covey._runtime.shelf:ReadShares": op.ReadShares,
    "covey._runtime.shelf:Share": op.Share,
    "covey._runtime.shelf:Unshare": op.Unshare,
    "covey._temporal.keeper:Turnstile": op.PassTurn,
    "covey._temporal.keeper:EndOfHistory": op.EndOfHistory,
    "transcript": op.ReadTranscript,
    "earlier use": op.FindEarlierUse,
    "store file": op.StoreFile,
    "read file": op.ReadFile,
}
_NAMES = {kind: name for name, kind in _OPERATIONS.items()}

encode = msgspec.json.encode


def decode(data: bytes, kind: type[T]) -> T:
    return msgspec.json.decode(data, type=kind)


def too_large(what: str, size: int) -> Failure:
    said = f"{what} has {size:,} bytes, and Temporal carries at most {MAX_PAYLOAD:,} at once"
    return Failure(said, "TOO_LARGE")


def compressed(pieces: Iterable[bytes | msgspec.Raw]) -> bytes | None:
    """`None` as soon as it is too large to carry, since a workflow may not compute for long."""
    packer, packed = zlib.compressobj(), bytearray()
    for piece in pieces:
        for start in range(0, len(piece), MAX_PAYLOAD):
            packed += packer.compress(memoryview(piece)[start : start + MAX_PAYLOAD])
            if len(packed) > MAX_PAYLOAD:
                return None
    packed += packer.flush()
    return bytes(packed) if len(packed) <= MAX_PAYLOAD else None


def run_workflow_id(place: TemporalAddress, run_id: str) -> str:
    return f"{place.task_queue}/run/{run_id}"


def queue_of(place: TemporalAddress, group: str) -> str:
    """Each group has its own, so that a worker gets only the runs that it has the code for."""
    return f"{place.task_queue}/{group}"


class Problem(msgspec.Struct):
    """An error as data. Raised in an activity or an update, Temporal would retry or wrap it."""

    kind: str
    message: str
    code: str = "FAILED"

    def as_error(self) -> Exception:
        return (
            UsageError(self.message) if self.kind == "usage" else Failure(self.message, self.code)
        )

    @classmethod
    def of(cls, error: UsageError | Failure) -> "Problem":
        if isinstance(error, Failure):
            return cls("failure", error.message, error.code)
        return cls("usage", str(error))


class Reply(msgspec.Struct):
    value: msgspec.Raw = msgspec.Raw(b"null")
    problem: Problem | None = None
    # For a tool's result: its snapshot, if it needs one.
    exact: list[Any] | None = None
    files: tuple[File, ...] = ()

    def unwrap(self, kind: Any = Any) -> Any:
        if self.problem is not None:
            raise self.problem.as_error()
        return decode(bytes(self.value), kind)


def reply_with(value: Any) -> bytes:
    stored = value if isinstance(value, Stored) else Stored(value)
    return encode(Reply(msgspec.Raw(encode(stored.data)), exact=stored.exact, files=stored.files))


class StartRequest(msgspec.Struct):
    """A request to start or resume a run, from a client whose group has this `definition`."""

    definition: str
    message: str | None
    conversation: str | None
    facts: dict[str, Any] | None
    allow_changed: bool
    origin: dict[str, str] | None
    files: tuple[File, ...] | None = None
    # As in `RunRequest`. The first release's clients did not send it.
    version: int = 1


class View(msgspec.Struct):
    """A run's record, and its journal and stream from where the reader had got to.

    With `more`, ask again from where this ends. With `in_parts`, it is large, and is better
    or only to be had from the query `view_part`.
    """

    record: RunRecord | None = None
    rows: list[msgspec.Raw] = []
    events: list[msgspec.Raw] = []
    busy: bool = False
    more: bool = False
    problem: Problem | None = None
    in_parts: bool = False
    # The number of the first of `events`, where those before it were left in an earlier execution.
    first_event: int | None = None


class ViewPart(msgspec.Struct):
    """Some of a compressed `View`. The parts belong together only if `digest` is the same."""

    digest: str
    data: bytes
    is_last: bool


class ToolSpec(msgspec.Struct):
    name: str
    description: str
    schema: dict[str, Any]
    ends_turn: bool


class ListedTool(msgspec.Struct):
    """A toolset's tool, as a worker found it. `options` are those of `@covey.tool`."""

    schema: dict[str, Any]
    options: dict[str, Any]


class TurnDetails(msgspec.Struct):
    """The rest of what a tool's `Context` can tell. It is sent only to a tool that takes one."""

    actor: str
    message: str
    asker: str | None
    asked_by_member: bool
    # The group whose limits hold.
    limits_of: str
    paused: dict[str, list[str]]
    # Pairs of an agent and its answer.
    seen: list[tuple[str, str]]
    lent: list[ToolSpec]
    own_tools: bool
    # `None` if it is too large to carry.
    history: list[Passage] | None
    files: tuple[File, ...] = ()


class TurnRef(msgspec.Struct):
    """Which turn a call belongs to. `message` is its group's, and `key` the idempotency key."""

    agent: str
    run_id: str
    conversation: str | None
    message: str
    facts: dict[str, Any]
    key: str
    task: str
    instructions: str
    group: str
    details: TurnDetails | None = None


class ToolJob(msgspec.Struct, rename={"turn": "place"}):
    turn: TurnRef
    tool: str
    # "module:name", or ".name" for a method of the group's pattern, or empty if it has no name.
    source: str
    arguments: dict[str, Any]
    side_effecting: bool
    # By name, the snapshots of the arguments that need one.
    exact: dict[str, Any] | None = None


class ModelJob(msgspec.Struct):
    agent: str
    # An index into the models of the agent `owner`, or by default of the one that asks.
    model: int
    instructions: str
    messages: list[Message]
    tools: list[ToolSpec]
    output_schema: dict[str, Any] | None
    index: int
    timeout: float
    owner: str | None = None
    # For a `covey.Model` that is no agent's own: its fields.
    settings: dict[str, Any] | None = None


class ModelOutcome(msgspec.Struct):
    reply: ModelReply | None = None
    error: str = ""
    status: int | None = None
    retry_after: float | None = None
    kind: Any = None
    usage: Usage | None = None


class SentOperation(msgspec.Struct, rename={"workflow": "keeper"}):
    """An operation for a shared-state workflow. One with an `id` is applied once however sent."""

    workflow: str
    kind: str
    operation: msgspec.Raw
    id: str | None = None
    # A read by a run that lost a race to write, and is about to try again.
    to_write: bool = False

    @classmethod
    def of(cls, workflow: str, operation: op.Operation[Any], id: str | None) -> "SentOperation":
        if isinstance(operation, op.StoreFile):
            if len(operation.data) > MAX_FILE_BYTES:
                raise UsageError(f"On Temporal, a file has at most {MAX_FILE_BYTES:,} bytes.")
            id = operation.sha256  # nothing is deleted there, so the first write is all it needs
        return cls(workflow, _NAMES[type(operation)], msgspec.Raw(encode(operation)), id)

    def apply(self, storage: MemoryStorage) -> bytes:
        try:
            if self.kind not in _OPERATIONS:
                raise UsageError(f"{self.kind} is not one of covey's operations.")
            operation = decode(bytes(self.operation), _OPERATIONS[self.kind])
            reply = reply_with(run_now(storage.apply(operation)))
            if len(reply) > MAX_PAYLOAD:
                raise too_large("What was asked of the shared data", len(reply))
            return reply
        except (UsageError, Failure) as error:
            return encode(Reply(problem=Problem.of(error)))


def is_shared(operation: op.Operation[Any]) -> bool:
    """Whether it is about data that a shared-state workflow may hold."""
    return type(operation) in _NAMES


@functools.cache
def result_type(operation: type) -> Any:
    """The `T` of an `Operation[T]`."""
    return typing.get_args(operation.__orig_bases__[0])[0]  # type: ignore[attr-defined]


def pack(storage: MemoryStorage) -> bytes:
    return zlib.compress(storage.to_image())


def unpack(packed: bytes, into: MemoryStorage, journal: Iterable[bytes] = ()) -> None:
    if packed:
        into.load_image(zlib.decompress(packed), journal)
