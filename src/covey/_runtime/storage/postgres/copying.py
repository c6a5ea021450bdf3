"""Copying a SQLite store into an empty database, whole or not at all."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from covey._errors import UsageError
from covey._runtime.storage.base import PATIENCE
from covey._runtime.storage.places import PostgresAddress
from covey._runtime.storage.postgres.connection import Connection
from covey._runtime.storage.postgres.isolation import LOCK_WHOLE_STORE
from covey._runtime.storage.postgres.schema import prepare
from covey._runtime.storage.sqlite.connection import Connection as SQLiteConnection
from covey._runtime.storage.sqlite.file import open_file

# In the order in which they were made, so that a row comes after those that it refers to.
_TABLES = (
    "SELECT relname FROM pg_class WHERE relnamespace = 'covey'::regnamespace AND relkind = 'r' "
    "ORDER BY oid"
)


def copy_store(source: Path, target: PostgresAddress) -> int:
    """Gives the number of runs. This blocks.

    Raises:
        UsageError: A process is at work in the file, or the database has covey's data already.
        StoreError: Either of them cannot be used. Nothing was copied.
    """
    give_up = time.monotonic() + PATIENCE
    file = open_file(source, give_up)
    with file.locks.all_taken() as alone, contextlib.closing(Connection(target)) as db:
        if not alone:
            raise UsageError(f"{source}: a run or a server is using it. Stop that first.")
        prepare(db, target)
        db.script(f"{LOCK_WHOLE_STORE}; SET LOCAL idle_in_transaction_session_timeout = 0")
        file.transaction(lambda old: _copy(old, db, target), writes=False, synced=False, give_up=0)
        runs: int = db.value("SELECT count(*) FROM runs")
        db.script("COMMIT")
    return runs


def _copy(old: SQLiteConnection, new: Connection, target: PostgresAddress) -> None:
    for (table,) in new.query(_TABLES):
        columns = [name for (name,) in old.query("SELECT name FROM pragma_table_info(?)", table)]
        if not columns:  # one that only PostgreSQL needs
            continue
        if new.value(f"SELECT 1 FROM {table} LIMIT 1"):
            raise UsageError(f"{target}: has covey's data already. Copy into an empty database.")
        new.copy_in(table, ", ".join(f'"{name}"' for name in columns), _rows(old, table, columns))
        for key in {"number", "id"}.intersection(columns):
            # A number that a deleted row had must not be given again, as in SQLite.
            last = old.value("SELECT seq FROM sqlite_sequence WHERE name = ?", table) or 0
            if counter := new.value("SELECT pg_get_serial_sequence(?, ?)", table, key):
                highest = max(last, old.value(f"SELECT max({key}) FROM {table}") or 0)
                new.query("SELECT setval(?, ?, false)", counter, highest + 1)


def _rows(old: SQLiteConnection, table: str, columns: list[str]) -> Iterator[Any]:
    """One at a time, since a store may be larger than memory."""
    listed = ", ".join(f'"{name}"' for name in columns)
    # A server of groups on Temporal keeps the events of runs that are not in its file.
    kept = " WHERE run IN (SELECT id FROM runs)" if table == "events" else ""
    yield from old.raw.execute(f"SELECT {listed} FROM {table}{kept}")
