"""A store's file: opening and upgrading it, and noticing when it is no longer there."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from covey._errors import UsageError
from covey._runtime.storage.base import StoreError, StoreLocked, StoreUnavailable
from covey._runtime.storage.locks import LOCKS_SURVIVE_A_CLOSE, identity_of, lock_range, locks_at
from covey._runtime.storage.sqlite.connection import Connection
from covey._runtime.storage.sqlite.schema import FORMAT_VERSION, format_of, upgrade

T = TypeVar("T")

_RETRY_SECONDS = 0.002
# A log that has grown past this is folded into the file, and cut back to this as it starts anew.
_LOG_BYTES = 1_000_000
# The bytes on which SQLite holds a shared lock for as long as it has a database in WAL mode open:
# by the suffix of the file, where they start and how many they are.
_IN_USE_BYTES = {"": (0x40000002, 510), "-shm": (128, 1)}


class WouldBlock(Exception):
    """The work is for a thread that can wait."""


class StoreFile:
    """One process's hold on a store: a connection that writes, one that reads, and the locks.

    Its methods block, so all but `at_once` are for worker threads.
    """

    def __init__(self, path: Path, give_up: float) -> None:
        self.process = os.getpid()
        self._path = path
        _make_folder(path)
        self._real_path = real = path.resolve()
        self.locks = locks_at(Path(f"{real}-locks"))
        self._writer, self._reader = (Connection(real.as_uri(), str(path)) for _ in range(2))
        self._guards: list[int] = []
        connections = self._reader, self._writer
        self._finalizer = weakref.finalize(self, _close, self.process, connections, self._guards)
        try:
            _retrying(self._prepare, give_up)
        except BaseException:
            self._finalizer()
            raise
        self.identity = identity_of(real)
        self._file, self._log = str(real), f"{real}-wal"
        self._log_identity = identity_of(self._log)
        self._guard_against_lost_locks()

    def _prepare(self) -> None:
        db = self._writer
        version = db.transaction(lambda: format_of(db, self._path), writes=False)
        # A commit then survives the process's death without a sync. Only the start of a side
        # effect must also survive the machine's, and asks for that.
        db.query("PRAGMA synchronous = NORMAL")
        self._reader.query("PRAGMA checkpoint_fullfsync = ON")
        db.query("PRAGMA fullfsync = ON")  # on macOS, a plain fsync leaves it in the drive's cache
        db.query("PRAGMA wal_autocheckpoint = 0")
        db.query(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
        db.query("PRAGMA secure_delete = ON")
        if version < FORMAT_VERSION or os.access(self._real_path, os.W_OK):
            db.query("PRAGMA journal_mode = WAL")
        if version < FORMAT_VERSION:
            self._upgrade()
        db.value("SELECT 1 FROM runs")  # which opens the log

    def _upgrade(self) -> None:
        db = self._writer

        def work() -> None:
            version = format_of(db, self._path)  # another process may have been quicker
            if version == FORMAT_VERSION:
                return
            with self.locks.all_taken() as alone:
                if version and not alone:
                    raise UsageError(
                        f"{self._path}: must be upgraded to store format {FORMAT_VERSION}, but an "
                        "older covey is running or serving in it. Stop that, and try again. "
                        "The file was not changed."
                    )
                upgrade(db, version)

        db.transaction(work, writes=True, synced=True)

    def _guard_against_lost_locks(self) -> None:
        """Hold SQLite's "in use" locks a second time, in a way that no `close` can drop.

        If any code in this process reads the store as a plain file, SQLite loses its own. The next
        process to leave would then take itself for the last, and delete the log under this one.
        """
        for suffix, (start, length) in _IN_USE_BYTES.items() if LOCKS_SURVIVE_A_CLOSE else ():
            if (file := Path(f"{self._real_path}{suffix}")).exists():
                self._guards.append(os.open(file, os.O_RDONLY))
                lock_range(self._guards[-1], "shared", start, length)

    def is_present(self) -> bool:
        """SQLite would go on writing to a deleted file, where nobody could find it again."""
        return self._size_of_log() is not None

    def _size_of_log(self) -> int | None:
        """`None` if the store or its log is no longer the one that was opened."""
        try:
            status = os.stat(self._file)  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            return None
        if (status.st_dev, status.st_ino) != self.identity or not status.st_size:
            return None
        try:
            log = os.stat(self._log)  # noqa: PTH116
        except FileNotFoundError:
            return 0 if self._log_identity is None else None
        return log.st_size if (log.st_dev, log.st_ino) == self._log_identity else None

    def at_once(self, work: Callable[[Connection], T], *, writes: bool) -> T:
        """Do `work` if that needs no wait for a lock and no sync.

        A write syncs only when it starts the log anew. The log is then empty, or past its size.

        Raises:
            WouldBlock: Nothing was done. Use `transaction`.
        """
        db, size = self._writer if writes else self._reader, self._size_of_log()
        if size is None or (writes and not 0 < size <= _LOG_BYTES):
            raise WouldBlock
        if not db.mutex.acquire(blocking=False):
            raise WouldBlock
        try:
            return db.transaction(lambda: work(db), writes=writes)
        except StoreLocked:
            raise WouldBlock from None
        finally:
            db.mutex.release()

    def transaction(
        self, work: Callable[[Connection], T], *, writes: bool, synced: bool, give_up: float
    ) -> T:
        """Do `work`, trying until the time `give_up` while another connection has the lock."""
        db = self._writer if writes else self._reader

        def attempt() -> T:
            if (size := self._size_of_log()) is None:
                raise StoreError(
                    f"{self._path}: was deleted, emptied or replaced while this process had it "
                    "open, so it no longer says what has been done. Put it back if you can, and "
                    "restart."
                )
            with db.mutex:
                if writes and size > _LOG_BYTES:
                    self._fold_log()
                return db.transaction(lambda: work(db), writes=writes, synced=synced)

        return _retrying(attempt, give_up)

    def _fold_log(self) -> None:
        """Copy the log into the file, so that the next write can start it anew.

        Before SQLite 3.51.3, a checkpoint that begins just as another process starts the log anew
        loses that process's commits. So the writer keeps all others out while the reader does it.
        """

        def checkpoint() -> None:
            with contextlib.suppress(StoreError):  # the write that follows says what matters
                self._reader.query("PRAGMA wal_checkpoint(PASSIVE)")

        with self._reader.mutex:
            self._writer.transaction(checkpoint, writes=True)

    def erase_log(self, give_up: float) -> None:
        """The log keeps deleted text until it is next written over."""

        def checkpoint() -> None:
            with (db := self._writer).mutex:
                # Unless it waits for the writers, it goes ahead beside them: see `_fold_log`.
                db.query("PRAGMA busy_timeout = 5000")
                try:
                    if db.value("PRAGMA wal_checkpoint(TRUNCATE)"):
                        raise StoreLocked(f"{self._path}: a reader keeps deleted text in its log")
                finally:
                    db.query("PRAGMA busy_timeout = 0")

        _retrying(checkpoint, give_up)


# All groups of a process share one for each file, so that closing one drops no other's locks.
_open_files = weakref.WeakValueDictionary[tuple[int, tuple[int, int] | None], StoreFile]()
_opening = threading.Lock()
# Closing a connection in a forked child could delete the log that its parent is writing.
_inherited: list[object] = []


def open_file(path: Path, give_up: float) -> StoreFile:
    """Open the store at `path`, making or upgrading it if need be.

    Raises:
        UsageError: It cannot be a store, or cannot be upgraded now.
        StoreUnavailable: It is locked or full.
    """
    with _opening:
        try:
            file = _open_files.get((os.getpid(), identity_of(path)))
            if file is None or not file.is_present():
                file = StoreFile(path, give_up)
                _open_files[file.process, file.identity] = file
            else:
                check = functools.partial(format_of, name=path)
                file.transaction(check, writes=False, synced=False, give_up=give_up)
        except (OSError, StoreError) as error:
            if isinstance(error, StoreUnavailable) and path.is_file():
                raise
            reason = str(error).removeprefix(f"{path}: ")
            raise UsageError(f"{path}: cannot be opened as a covey store: {reason}") from None
        return file


def _retrying(attempt: Callable[[], T], give_up: float) -> T:
    while True:
        try:
            return attempt()
        except StoreLocked:
            if time.monotonic() >= give_up:
                raise
            time.sleep(_RETRY_SECONDS)


def _make_folder(store: Path) -> None:
    """A store holds customers' messages, so in covey's own folder it is kept out of git."""
    store.parent.mkdir(parents=True, exist_ok=True)
    ignored = store.with_name(".gitignore")
    if store.parent.name == ".covey" and not (store.exists() or ignored.exists()):
        ignored.write_text("/.gitignore\n/*.db\n/*.db-*\n")


def _close(process: int, connections: tuple[Connection, ...], guards: list[int]) -> None:
    if process != os.getpid():
        _inherited.append(connections)
        return
    # The guards go first, or SQLite could not fold the log into the file as it leaves.
    for guard in guards:
        lock_range(guard, "none", 0, 0)
    for connection in connections:
        connection.close()
    for guard in guards:
        os.close(guard)
