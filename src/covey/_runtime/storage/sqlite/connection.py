"""One connection to SQLite: its statements, its transactions, and its errors as covey's."""

import sqlite3
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from covey._runtime.storage.base import StoreError, StoreUnavailable

T = TypeVar("T")

_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_UNWRITABLE = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_NOMEM,
)


class StoreLocked(StoreUnavailable):
    """Another connection is writing."""


class Connection:
    """Any thread may use it, one at a time. It never waits for another connection's lock."""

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
        """Run one statement and return its rows."""
        try:
            return self.raw.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._translated(error) from error

    def value(self, sql: str, *values: Any) -> Any:
        """The first column of the first row, or `None` if there is no row."""
        rows = self.query(sql, *values)
        return rows[0][0] if rows else None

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
