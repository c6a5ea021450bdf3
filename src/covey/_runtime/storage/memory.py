"""A store that lasts as long as its process.

Runs and journals are in dictionaries, since SQLite would be a third of the cost of a turn. What
runs share is in a SQLite database in memory, which is made when it is first written.
"""

import atexit
import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from covey._runtime.storage import lifecycle
from covey._runtime.storage.base import PATIENCE, Storage
from covey._runtime.storage.locks import Locks
from covey._runtime.storage.operations import AppendHistory, ListRuns, Operation
from covey._runtime.storage.records import Lease, RunRecord
from covey._runtime.storage.sqlite.connection import Connection
from covey._runtime.storage.sqlite.schema import format_of, upgrade
from covey._runtime.storage.tables.dispatch import apply_to
from covey._runtime.storage.tables.history import drop_older_messages
from covey._runtime.storage.tables.runs import SQLRuns

T = TypeVar("T")

# Of the finished runs that nobody can come back to by an id of their own, this many are kept.
_UNNAMED_RUNS_KEPT = 1000
_NAME = "The store in memory"


@functools.cache
def _empty_database() -> Connection:
    db = Connection(":memory:", _NAME)
    atexit.register(db.close)
    upgrade(db, 0)
    return db


class _Database:
    """The shared data. Until it is written, it is the one empty database of the process."""

    def __init__(self) -> None:
        self._own: Connection | None = None

    def __del__(self) -> None:
        if self._own is not None:
            self._own.raw.close()

    @property
    def is_written(self) -> bool:
        return self._own is not None

    def connection(self, *, writes: bool) -> Connection:
        if writes and self._own is None:
            own, empty = Connection(":memory:", _NAME), _empty_database()
            with empty.mutex:
                empty.raw.backup(own.raw)  # a quarter of the time of making the tables
            self._own = own
        return self._own or _empty_database()


class _Runs:
    """A `RunTable`. Nothing here is rolled back, so a transaction changes it last."""

    def __init__(self, database: _Database) -> None:
        self._database = database
        self._count = 0
        self._records: dict[int, RunRecord] = {}
        self._numbers: dict[str, int] = {}
        self._driven: dict[tuple[str, str | None], int] = {}
        self._journals: dict[int, list[bytes]] = {}
        # By run, the epoch that the fence lets through. A cancelled run has none.
        self.open_epochs: dict[int, int | None] = {}

    def _tables(self, *, writes: bool) -> SQLRuns:
        return SQLRuns(self._database.connection(writes=writes))

    def find(self, run_id: str) -> RunRecord | None:
        return self._records.get(self._numbers.get(run_id, 0))

    def find_driven(self, group: str, conversation: str) -> RunRecord | None:
        record = self._records.get(self._driven.get((group, conversation), 0))
        return record if record and record.driven else None

    def epoch_and_status(self, number: int) -> tuple[int, str] | None:
        record = self._records.get(number)
        return None if record is None else (record.epoch, record.status)

    def epochs_and_statuses(self, numbers: list[int]) -> dict[int, tuple[int, str]]:
        return {number: found for number in numbers if (found := self.epoch_and_status(number))}

    def select(self, wanted: ListRuns) -> list[RunRecord]:
        fitting = (
            record
            for record in reversed(self._records.values())
            if wanted.group in (None, record.group)
            and wanted.status in (None, record.status)
            and wanted.conversation in (None, record.conversation)
            and record.id.startswith(wanted.prefix or "")
            and (wanted.before is None or record.number < wanted.before)
            and (not wanted.unannounced or _is_unannounced(record))
        )
        end = None if wanted.limit is None else wanted.skip + wanted.limit
        return list(itertools.islice(fitting, wanted.skip, end))

    def running_ids(self) -> list[str]:
        return [record.id for record in self._records.values() if record.status == "running"]

    def count_unfinished(self) -> list[tuple[str, str, int, float]]:
        changes: dict[tuple[str, str], list[float]] = {}
        for record in self._records.values():
            if record.status in ("running", "waiting"):
                changes.setdefault((record.group, record.status), []).append(record.updated)
        return [(*key, len(times), min(times)) for key, times in changes.items()]

    def select_after(self, number: int, limit: int) -> list[RunRecord]:
        later = map(self._records.get, range(number + 1, self._count + 1))
        return list(itertools.islice(filter(None, later), limit))

    def select_conversation(self, conversation: str) -> list[RunRecord]:
        def quotes(facts: Any) -> bool:
            return isinstance(facts, dict) and conversation in facts.get("conversations", ())

        return [
            record
            for record in self._records.values()
            if record.conversation == conversation or quotes(record.opening.facts.get("sleeptime"))
        ]

    def insert(self, record: RunRecord) -> RunRecord:
        self._count += 1
        record = replace(record, number=self._count)
        self._numbers[record.id], self._journals[record.number] = record.number, []
        self.update(record)
        if record.number % _UNNAMED_RUNS_KEPT == 0:
            for old in self.select(ListRuns(before=record.number - _UNNAMED_RUNS_KEPT)):
                if old.status in ("completed", "failed") and not old.opening.named:
                    self._remove(old)
        return record

    def update(self, record: RunRecord) -> None:
        self._records[record.number] = record
        self.open_epochs[record.number] = None if record.status == "cancelled" else record.epoch
        place = record.group, record.conversation
        if record.driven:
            self._driven[place] = record.number
        elif self._driven.get(place) == record.number:
            del self._driven[place]

    def retire(self, record: RunRecord) -> None:
        self._tables(writes=True).retire(record)
        self._remove(record)

    def _remove(self, record: RunRecord) -> None:
        if self._database.is_written:
            self._tables(writes=True).remove(record)
        del self._records[record.number], self._numbers[record.id], self._journals[record.number]
        del self.open_epochs[record.number]

    def is_retired(self, run_id: str) -> bool:
        return self._database.is_written and self._tables(writes=False).is_retired(run_id)

    def append_journal(self, number: int, row: bytes) -> None:
        self._journals[number].append(row)

    def read_journal(self, number: int) -> list[bytes]:
        return list(self._journals[number])

    def end_of_history(self) -> int:
        return self._tables(writes=False).end_of_history() if self._database.is_written else 0

    def add_to_history(self, new: AppendHistory) -> None:
        self._tables(writes=True).add_to_history(new)


def _is_unannounced(record: RunRecord) -> bool:
    return record.status == "waiting" and record.announced < record.epoch


class MemoryStorage(Storage):
    """No call ever waits, so `covey._clock.run_now` can make one from code that is not async."""

    def __init__(self) -> None:
        super().__init__()
        self._mutex = threading.RLock()
        self._database = _Database()
        self._runs = _Runs(self._database)
        self._locks = Locks()

    async def apply(self, operation: Operation[T], *, patience: float = PATIENCE) -> T:
        with self._mutex:
            return self._apply(operation, lambda _: None)

    async def commit(
        self,
        lease: Lease,
        operation: Operation[T] | None,
        entries: Callable[[Any], bytes],
        *,
        synced: bool = False,
        closing: bool = False,
        patience: float = PATIENCE,
    ) -> Any:
        with self._mutex:
            return self._commit(lease, operation, entries, closing)

    def _commit(
        self,
        lease: Lease,
        operation: Operation[T] | None,
        entries: Callable[[Any], bytes],
        closing: bool,
    ) -> Any:
        if self._runs.open_epochs.get(lease.run) != lease.epoch:
            lifecycle.require_lease(self._runs, lease, closing=closing)
        if operation is None:
            return self._append(lease, entries(None))
        return self._apply(operation, lambda result: self._append(lease, entries(result)))

    def _append(self, lease: Lease, row: bytes) -> None:
        if row:
            self._runs.append_journal(lease.run, row)

    def _apply(self, operation: Operation[T], then: Callable[[T], None]) -> T:
        """If `then` raises, the operation's changes to the shared data are undone."""
        if on_runs := lifecycle.HANDLERS.get(type(operation)):
            result: T = on_runs(self._runs, operation)
            then(result)
            return result
        db = self._database.connection(writes=operation.writes)

        def work() -> T:
            result = apply_to(db, self._runs, operation)
            then(result)
            return result

        return db.transaction(work, writes=operation.writes)

    async def try_lock(self, name: str) -> bool:
        return self._locks.try_take(name)

    async def unlock(self, name: str) -> None:
        self._locks.release(name)

    async def is_locked(self, name: str) -> bool:
        return self._locks.is_held(name)

    def is_in_step(self) -> bool:
        return True

    def to_image(self) -> bytes:
        """All but the journals, as the bytes of a SQLite file."""
        with self._mutex:
            db = self._database.connection(writes=True)
            table = SQLRuns(db)
            for record in reversed(self._runs.select(ListRuns())):
                table.insert(replace(record, epoch=record.epoch or 1))
            db.query("VACUUM")
            image = db.raw.serialize()
            table.take_all()
            return image

    def load_image(self, image: bytes, journal: Iterable[bytes] = ()) -> None:
        """Fill a new store from an image of any format. `journal` is that of its one run.

        Raises:
            UsageError: The image is from a newer covey.
        """
        with self._mutex:
            db, source = self._database.connection(writes=True), Connection(":memory:", _NAME)
            source.raw.deserialize(image)
            source.raw.backup(db.raw)
            source.close()
            upgrade(db, format_of(db, "This workflow's data"))
            for record in SQLRuns(db).take_all():
                number = self._runs.insert(record).number
                for row in journal:
                    self._runs.append_journal(number, row)

    def drop_older_messages(self) -> bool:
        """Make room by deleting the older half of all messages. False if there were too few."""
        with self._mutex:
            return drop_older_messages(self._database.connection(writes=True))
