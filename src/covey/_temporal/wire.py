"""What crosses between clients, workflows and activities. Histories keep it: only add fields."""

import functools
import importlib
import sqlite3
import typing
import zlib
from typing import Any, TypeVar

import msgspec

from covey._errors import Failure, UsageError
from covey._runtime.home import Temporal
from covey._runtime.messages import Message, ModelReply
from covey._runtime.records import RunRecord
from covey._runtime.shared import Operation
from covey._runtime.store import FORMAT_VERSION, Store, StoreError

T = TypeVar("T")

RUN, KEEPER = "covey.run", "covey.keeper"
# Temporal refuses a payload of 2 MB.
MAX_PAYLOAD = 1_500_000

encode = msgspec.json.encode


def decode(data: bytes, kind: type[T]) -> T:
    return msgspec.json.decode(data, type=kind)


def run_workflow_id(place: Temporal, run_id: str) -> str:
    return f"{place.task_queue}/run/{run_id}"


def queue_of(place: Temporal, group: str) -> str:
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

    def open(self, kind: Any = Any) -> Any:
        if self.problem is not None:
            raise self.problem.as_error()
        return decode(bytes(self.value), kind)


def reply_with(value: Any) -> bytes:
    return encode(Reply(msgspec.Raw(encode(value))))


class Order(msgspec.Struct):
    """A request to start or resume a run, from a client whose group has this `definition`."""

    definition: str
    message: str | None
    conversation: str | None
    facts: dict[str, Any] | None
    allow_changed: bool
    origin: dict[str, str] | None


class View(msgspec.Struct):
    """A run's record, and its journal and stream from where the reader had got to."""

    record: RunRecord | None = None
    rows: list[msgspec.Raw] = []
    events: list[msgspec.Raw] = []
    busy: bool = False
    more: bool = False
    problem: Problem | None = None


class Place(msgspec.Struct):
    """What an activity's `Context` knows."""

    agent: str
    run_id: str
    conversation: str | None
    message: str
    facts: dict[str, Any]
    key: str
    task: str
    instructions: str
    group: str


class ToolJob(msgspec.Struct):
    place: Place
    tool: str
    # "module:name", or ".name" for a method of the group's pattern, or empty if it has no name.
    source: str
    arguments: dict[str, Any]
    side_effecting: bool


class ToolSpec(msgspec.Struct):
    name: str
    description: str
    schema: dict[str, Any]
    ends_turn: bool


class ModelJob(msgspec.Struct):
    agent: str
    model: int
    instructions: str
    messages: list[Message]
    tools: list[ToolSpec]
    output_schema: dict[str, Any] | None
    index: int
    timeout: float


class ModelOutcome(msgspec.Struct):
    reply: ModelReply | None = None
    error: str = ""
    status: int | None = None
    retry_after: float | None = None


class Errand(msgspec.Struct):
    """An operation for a keeper. With an `id` it is a write, and is applied once however sent."""

    keeper: str
    kind: str
    operation: msgspec.Raw
    id: str | None = None
    # A read by a run that lost a race to write, and is about to try again.
    to_write: bool = False

    @classmethod
    def of(cls, keeper: str, operation: Operation[Any], id: str | None) -> "Errand":
        kind = f"{type(operation).__module__}:{type(operation).__name__}"
        return cls(keeper, kind, msgspec.Raw(encode(operation)), id)

    def apply(self, store: Store) -> bytes:
        module, _, name = self.kind.partition(":")
        try:
            if not module.startswith("covey."):
                raise UsageError(f"{self.kind} is not one of covey's operations.")
            operation = decode(
                bytes(self.operation), getattr(importlib.import_module(module), name)
            )
            with store.transaction():
                return reply_with(operation.apply(store))
        except (UsageError, Failure) as error:
            return encode(Reply(problem=Problem.of(error)))


@functools.cache
def result_type(operation: type) -> Any:
    return typing.get_type_hints(operation.apply)["return"]  # type: ignore[attr-defined]


def pack(store: Store) -> bytes:
    store.query("VACUUM")
    return zlib.compress(store._db.serialize())


def unpack(packed: bytes) -> Store:
    store = Store()
    if packed:
        image = sqlite3.connect(":memory:")
        image.deserialize(zlib.decompress(packed))
        image.backup(store._db)
        image.close()
        if store.query("PRAGMA user_version")[0][0] > FORMAT_VERSION:
            raise StoreError("This workflow's data is from a newer covey. Upgrade this worker.")
    return store
