"""`Storage` on PostgreSQL: the fence, and a commit that counts once even if its reply is lost."""

import dataclasses
import itertools
import os
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from covey._runtime.storage.base import PATIENCE, Storage, StoreError, StoreUnavailable
from covey._runtime.storage.lifecycle import require_lease
from covey._runtime.storage.operations import Operation
from covey._runtime.storage.places import PostgresAddress
from covey._runtime.storage.postgres.connection import Connection
from covey._runtime.storage.postgres.isolation import beginning_of
from covey._runtime.storage.postgres.locks import Locks
from covey._runtime.storage.postgres.pool import Pool
from covey._runtime.storage.records import Lease
from covey._runtime.storage.tables.dispatch import apply_to
from covey._runtime.storage.tables.runs import SQLRuns

T = TypeVar("T")

# A turn's commit in one round trip. If it changes nothing, the long way finds out why.
_APPEND = (
    "WITH fenced AS (UPDATE runs SET receipt = ARRAY[?2, ?3]::BIGINT[] "
    "WHERE number = ?1 AND epoch = ?2 AND status != 'cancelled' "
    "AND receipt < ARRAY[?2, ?3]::BIGINT[] AND (SELECT id FROM store) = ?4 RETURNING number) "
    "INSERT INTO journal (run, entries) SELECT number, ?5 FROM fenced RETURNING 1"
)
_FOR_UPDATE = " FOR NO KEY UPDATE"
_LOCK_PATIENCE = 2


@dataclasses.dataclass
class _Commit:
    """One commit, through all tries at it.

    Once it is made, its run's `receipt` is its epoch and its serial. Receipts only rise, so a try
    that was held up in the network changes nothing.
    """

    entries: Callable[[Any], bytes]
    serial: int
    # What the latest try wrote and gave. `row` is `None` until a try has got that far.
    row: bytes | None = None
    result: Any = None


class _Process:
    """What all of a process's groups on one database share."""

    def __init__(self, address: PostgresAddress) -> None:
        self.pool = Pool(address)
        self.locks = Locks(self.pool)


_processes = weakref.WeakValueDictionary[tuple[int, PostgresAddress], _Process]()


class PostgresStorage(Storage):
    """The tables are made or upgraded at the first call. Every commit is synced."""

    locks_expire = True

    def __init__(self, address: PostgresAddress) -> None:
        super().__init__()
        self.place = self._address = address
        self._kept: dict[int, _Process] = {}
        self._serials = itertools.count(1)
        # Commits that may or may not have been made, until they are tried again.
        self._unsettled: dict[Lease, _Commit] = {}

    @property
    def _process(self) -> _Process:
        if (pid := os.getpid()) not in self._kept:
            self._kept[pid] = _processes.setdefault((pid, self._address), _Process(self._address))
        return self._kept[pid]

    async def _counted(self, call: Awaitable[T]) -> T:
        try:
            return await call
        except StoreError:
            self.failures += 1
            raise

    def _begin(self, db: Connection, operation: Operation[Any] | None) -> None:
        beginning = "BEGIN" if operation is None else beginning_of(operation)
        self._process.pool.require_same_store(db.script(f"{beginning}; SELECT id FROM store"))
        db.for_update = _FOR_UPDATE if operation is None or operation.writes else ""

    async def apply(self, operation: Operation[T], *, patience: float = PATIENCE) -> T:
        def work(db: Connection) -> T:
            self._begin(db, operation)
            result = apply_to(db, SQLRuns(db), operation)
            db.script("COMMIT")
            return result

        pool = self._process.pool
        worker = pool.writers if operation.writes else pool.readers
        return await self._counted(pool.run(worker, work, patience))

    async def commit(
        self,
        lease: Lease,
        operation: Operation[T] | None,
        entries: Callable[[T], bytes],
        *,
        synced: bool = False,
        closing: bool = False,
        patience: float = PATIENCE,
    ) -> T:
        commit, pool = self._unsettled.pop(lease, None), self._process.pool
        if commit is None or commit.entries is not entries:
            commit = _Commit(entries, next(self._serials))

        def work(db: Connection) -> None:
            if operation is None and commit.row is None:
                commit.row = commit.entries(None)  # fixed, since this try may yet land
            if operation is not None or not (
                commit.row and db.query(_APPEND, *lease, commit.serial, pool.store_id, commit.row)
            ):
                self._commit_in_full(db, lease, operation, commit, closing)

        try:
            await self._counted(pool.run(pool.writers, work, patience))
        except StoreUnavailable:
            self._unsettled[lease] = commit
            raise
        result: T = commit.result
        return result

    def _commit_in_full(
        self,
        db: Connection,
        lease: Lease,
        operation: Operation[Any] | None,
        commit: _Commit,
        closing: bool,
    ) -> None:
        runs, receipt = SQLRuns(db), [lease.epoch, commit.serial]
        self._begin(db, operation)
        # This waits for the end of any earlier try that is still open.
        latest = db.value(f"SELECT receipt FROM runs WHERE number = ?{_FOR_UPDATE}", lease.run)
        if latest != receipt:
            require_lease(runs, lease, closing=closing)
            if operation is not None:
                commit.result = apply_to(db, runs, operation)
                commit.row = commit.entries(commit.result)
            if commit.row:
                runs.append_journal(lease.run, commit.row)
            db.query("UPDATE runs SET receipt = ?::BIGINT[] WHERE number = ?", receipt, lease.run)
        db.script("COMMIT")

    async def try_lock(self, name: str) -> bool:
        return await self._counted(self._process.locks.try_take(name, _LOCK_PATIENCE))

    async def unlock(self, name: str) -> None:
        await self._process.locks.release(name)

    async def is_locked(self, name: str) -> bool:
        return bool(await self.locked_among([name]))

    async def locked_among(self, names: Sequence[str]) -> set[str]:
        return await self._counted(self._process.locks.held_among(names))

    async def still_has(self, name: str) -> bool:
        return await self._counted(self._process.locks.is_own(name))

    def is_in_step(self) -> bool:
        return False
