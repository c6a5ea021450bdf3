"""One connection to SQLite: its statements, its transactions, and its errors as covey's."""

import sqlite3
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from covey._runtime.storage.base import StoreError, StoreLocked, StoreUnavailable
from covey._runtime.storage.tables.database import Database, marks

T = TypeVar("T")

_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_UNWRITABLE = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_NOMEM,
)


class Connection(Database):
    """Any thread may use it, one at a time. It never waits for another connection's lock."""

    runs_by_number = "runs INDEXED BY runs_leases"
    id_prefix = "substr(id, 1, instr(id, ':'))"
    quotes_conversation = (
        "EXISTS (SELECT 1 FROM json_each(CAST(opening AS TEXT), "
        "'$.facts.sleeptime.conversations') WHERE value = ?1)"
    )

    def __init__(self, target: str, name: str) -> None:
        self._name = name
        self.mutex = threading.RLock()
        try:
            self.raw = sqlite3.connect(
                target, timeout=0, isolation_level=None, check_same_thread=False, uri=True
            )
        except sqlite3.Error as error:
            raise self._translated(error) from error

    def query(self, sql: str, *values: Any) -> list[Any]:
        try:
            return self.raw.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._translated(error) from error

    def search_passages(
        self, blocks: Sequence[int], words: Sequence[str], limit: int
    ) -> list[tuple[int, str]]:
        return self.query(
            "SELECT block, passages.text FROM passages_fts JOIN passages "
            "ON passages.id = passages_fts.rowid WHERE passages_fts MATCH ? "
            f"AND block IN {marks(blocks)} ORDER BY rank, passages.id DESC LIMIT ?",
            *(" OR ".join(f'"{word}"' for word in words), *blocks, limit),
        )

    def purge_search_index(self) -> None:
        self.query("INSERT INTO passages_fts (passages_fts) VALUES ('rebuild')")

    def transaction(self, work: Callable[[], T], *, writes: bool, synced: bool = False) -> T:
        """Do all of `work` or none. With `synced`, it is on the disk when this returns."""
        with self.mutex:
            if synced:
                self.query("PRAGMA synchronous = FULL")
            try:
                self.query("BEGIN IMMEDIATE" if writes else "BEGIN")
                result = work()
                self.query("COMMIT")
                return result
            finally:
                if self.raw.in_transaction:
                    self.query("ROLLBACK")
                if synced:
                    self.query("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        with self.mutex:
            self.raw.close()

    def _translated(self, error: sqlite3.Error) -> StoreError:
        code = (getattr(error, "sqlite_errorcode", 0) or 0) & 0xFF
        if code in _LOCKED:
            return StoreLocked(f"{self._name}: another process has it locked")
        return (StoreUnavailable if code in _UNWRITABLE else StoreError)(f"{self._name}: {error}")
