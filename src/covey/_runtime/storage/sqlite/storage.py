"""A store in one SQLite file, which the processes of one machine can share."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from covey._clock import is_virtual
from covey._runtime.storage import operations as op
from covey._runtime.storage.base import PATIENCE, Storage, StoreError, StoreUnavailable
from covey._runtime.storage.lifecycle import require_lease
from covey._runtime.storage.locks import Locks
from covey._runtime.storage.operations import Operation
from covey._runtime.storage.records import Lease
from covey._runtime.storage.sqlite.connection import Connection
from covey._runtime.storage.sqlite.file import StoreFile, WouldBlock, open_file
from covey._runtime.storage.tables.dispatch import apply_to
from covey._runtime.storage.tables.runs import SQLRuns
from covey._threads import Worker

T = TypeVar("T")

# A person who is told that these are done must be able to rely on it after a loss of power.
_ALWAYS_SYNCED = (op.AnswerRequest, op.CancelRun, op.ForgetConversation)
# Each touches a few rows, however large the store is.
_SMALL = {
    *(op.FindRun, op.FindDrivenRun, op.IsRetired, op.CreateRun, op.FinishDrive, op.ReadOverrides),
    *(op.ReadHistory, op.AppendHistory, op.ReadState, op.WriteState, op.ReadBlocks, op.WriteBlock),
    op.StoreTexts,
}


class SQLiteStorage(Storage):
    """The file is opened, made or upgraded at the first call.

    Reads and writes each have a thread, so a lock or a sync holds up neither the event loop nor
    those who only read. Going to a thread and back costs more than the small steps of a run do, so
    those are made in place whenever they need neither.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.place = self.path = path
        self._file: StoreFile | None = None
        self._reader, self._writer = Worker("covey-store-reader"), Worker("covey-store-writer")

    def _open(self, give_up: float) -> StoreFile:
        if self._file is None or self._file.process != os.getpid():
            self._file = open_file(self.path, give_up)
        return self._file

    async def apply(self, operation: Operation[T], *, patience: float = PATIENCE) -> T:
        def work(db: Connection) -> T:
            return apply_to(db, SQLRuns(db), operation)

        def job() -> T:
            file, synced = self._open(give_up), isinstance(operation, _ALWAYS_SYNCED)
            result = file.transaction(work, writes=operation.writes, synced=synced, give_up=give_up)
            if isinstance(operation, op.ForgetConversation):
                file.erase_log(give_up)
            return result

        give_up = time.monotonic() + patience
        return await self._run(job, work if type(operation) in _SMALL else None, operation.writes)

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
        give_up = time.monotonic() + patience

        def work(db: Connection) -> Any:
            runs = SQLRuns(db)
            require_lease(runs, lease, closing=closing)
            result: Any = None if operation is None else apply_to(db, runs, operation)
            if row := entries(result):
                runs.append_journal(lease.run, row)
            return result

        def job() -> Any:
            file = self._open(give_up)
            return file.transaction(work, writes=True, synced=synced, give_up=give_up)

        is_small = not synced and (operation is None or type(operation) in _SMALL)
        result: T = await self._run(job, work if is_small else None, True)
        return result

    async def _run(
        self, job: Callable[[], T], in_place: Callable[[Connection], T] | None, writes: bool
    ) -> T:
        try:
            if in_place and (file := self._file) and file.process == os.getpid():
                with contextlib.suppress(WouldBlock):
                    return file.at_once(in_place, writes=writes)
            return await (self._writer if writes else self._reader).run(job)
        except StoreError:
            self.failures += 1
            raise

    async def _with_locks(self, act: Callable[[Locks], T]) -> T:
        file = self._file
        if file is None or file.process != os.getpid():
            file = await self._reader.run(lambda: self._open(time.monotonic() + PATIENCE))
        try:
            return act(file.locks)  # these calls never wait, so they need no thread
        except OSError as error:
            raise StoreUnavailable(f"{self.path}: its lock file: {error.strerror}") from None

    async def try_lock(self, name: str) -> bool:
        return await self._with_locks(lambda locks: locks.try_take(name))

    async def unlock(self, name: str) -> None:
        await self._with_locks(lambda locks: locks.release(name))

    async def is_locked(self, name: str) -> bool:
        return await self._with_locks(lambda locks: locks.is_held(name))

    def is_in_step(self) -> bool:
        return is_virtual()  # where a worker runs each job in place
