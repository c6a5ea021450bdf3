"""The SQLite file that holds runs, their journals, conversations, state and memory."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from covey._errors import CoveyError, UsageError
from covey._runtime.locks import Locks, locks_at

if TYPE_CHECKING:
    from covey._runtime.home import Home
    from covey._runtime.shared import Operation

T = TypeVar("T")

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"covy")
_BUSY_SECONDS = 60

_SCHEMA = """
CREATE TABLE runs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    team TEXT NOT NULL,
    conversation TEXT,
    status TEXT NOT NULL,
    created REAL NOT NULL,
    updated REAL NOT NULL,
    opening BLOB NOT NULL,
    outcome BLOB
);
CREATE TABLE journal (
    number INTEGER PRIMARY KEY,
    run INTEGER NOT NULL,
    entries BLOB NOT NULL
);
CREATE INDEX journal_by_run ON journal (run);
CREATE TABLE messages (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    team TEXT NOT NULL,
    conversation TEXT NOT NULL,
    private_to TEXT,
    run TEXT NOT NULL,
    messages BLOB NOT NULL
);
CREATE INDEX messages_by_conversation ON messages (team, conversation);
CREATE TABLE state (
    team TEXT NOT NULL,
    holder TEXT NOT NULL,
    name TEXT NOT NULL,
    revision INTEGER NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (team, holder, name)
) WITHOUT ROWID;
CREATE INDEX state_by_holder ON state (holder);
CREATE TABLE claims (
    holder TEXT NOT NULL,
    tool TEXT NOT NULL,
    use TEXT NOT NULL,
    effect TEXT NOT NULL,
    run TEXT NOT NULL,
    PRIMARY KEY (holder, tool, use, effect)
) WITHOUT ROWID;
CREATE INDEX claims_by_effect ON claims (effect);
CREATE TABLE retired (digest BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE pauses (team TEXT, member TEXT, PRIMARY KEY (team, member)) WITHOUT ROWID;
CREATE TABLE blocks (
    id INTEGER PRIMARY KEY,
    place TEXT NOT NULL,
    holder TEXT NOT NULL,
    label TEXT NOT NULL,
    spec BLOB NOT NULL,
    revision INTEGER NOT NULL,
    size INTEGER NOT NULL,
    UNIQUE (place, holder, label)
);
CREATE TABLE passages (
    id INTEGER PRIMARY KEY,
    block INTEGER NOT NULL,
    text TEXT NOT NULL,
    appended_in TEXT
);
CREATE INDEX passages_by_block ON passages (block);
CREATE VIRTUAL TABLE passages_fts USING fts5 (
    text, content = passages, content_rowid = id, tokenize = 'porter unicode61'
);
CREATE TRIGGER passage_added AFTER INSERT ON passages BEGIN
    INSERT INTO passages_fts (rowid, text) VALUES (new.id, new.text); END;
CREATE TRIGGER passage_removed AFTER DELETE ON passages BEGIN
    INSERT INTO passages_fts (passages_fts, rowid, text) VALUES ('delete', old.id, old.text); END;
CREATE TABLE block_writes (
    block INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    action TEXT NOT NULL,
    agent TEXT NOT NULL,
    run TEXT NOT NULL,
    time REAL NOT NULL,
    text TEXT NOT NULL,
    made_in TEXT NOT NULL,
    PRIMARY KEY (block, revision)
);
CREATE TRIGGER block_removed AFTER DELETE ON blocks BEGIN
    DELETE FROM passages WHERE block = old.id; DELETE FROM block_writes WHERE block = old.id; END;
CREATE TABLE shares (
    agent TEXT NOT NULL,
    holder TEXT NOT NULL,
    label TEXT NOT NULL,
    spec BLOB NOT NULL,
    PRIMARY KEY (agent, holder, label)
) WITHOUT ROWID;
CREATE TABLE sources (
    name TEXT PRIMARY KEY,
    cursor BLOB,
    dropped INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE TABLE inbox (
    number INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    run TEXT NOT NULL UNIQUE,
    conversation TEXT,
    message TEXT NOT NULL,
    facts BLOB NOT NULL
);
CREATE INDEX inbox_by_source ON inbox (source);
CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    run TEXT NOT NULL,
    data TEXT NOT NULL
);
CREATE INDEX events_by_run ON events (run);
CREATE TRIGGER run_removed AFTER DELETE ON runs BEGIN DELETE FROM events WHERE run = old.id; END
"""

_copying = threading.Lock()


def _make_folder(store: Path) -> None:
    """A store holds customers' messages, so in covey's own folder it is kept out of git."""
    store.parent.mkdir(parents=True, exist_ok=True)
    ignored = store.with_name(".gitignore")
    if store.parent.name == ".covey" and not (store.exists() or ignored.exists()):
        ignored.write_text("/.gitignore\n/*.db\n/*.db-*\n")


def _make_tables(db: sqlite3.Connection) -> None:
    for statement in _SCHEMA.split(";\n"):
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


@functools.cache
def _blank() -> sqlite3.Connection:
    """Copying the tables takes a quarter of the time of making them."""
    db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    atexit.register(db.close)
    _make_tables(db)
    return db


class StoreError(CoveyError):
    """The store cannot be read or written. What was recorded before is safe."""


class Store:
    """One connection, to a file or to memory."""

    home: Home | None = None

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._mutex = threading.RLock()
        # Journals in memory skip SQLite, which would be a fifth of a turn's cost.
        self._journals: dict[int, list[bytes]] = {}
        try:
            if path is not None:
                _make_folder(path)
            self._db = sqlite3.connect(
                path or ":memory:",
                timeout=_BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            self.close = weakref.finalize(self, self._db.close)
            self._prepare()
            self.locks = Locks() if path is None else locks_at(Path(f"{path.resolve()}-locks"))
        except (OSError, sqlite3.Error, StoreError) as error:
            raise UsageError(f"{path}: cannot be opened as a covey store: {error}") from None

    def _prepare(self) -> None:
        if self.path is None:
            with _copying:
                _blank().backup(self._db)
        elif self._is_empty():
            self._switch_to_wal()
            with self.transaction():
                if self._is_empty():
                    _make_tables(self._db)
        if self._db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise UsageError(f"{self.path}: is another program's database. Choose another file.")
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.path}: was written by a newer covey (store format {version}; this one "
                f"reads up to {FORMAT_VERSION}). Upgrade covey. The file was not changed."
            )
        # A commit then survives the process's death without an fsync. Only the start of a side
        # effect must also survive the machine's, and asks for that.
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.execute("PRAGMA wal_autocheckpoint = 200")
        self._db.execute("PRAGMA secure_delete = ON")

    def _is_empty(self) -> bool:
        return self._db.execute("SELECT 1 FROM sqlite_schema").fetchone() is None

    def _switch_to_wal(self) -> None:
        # This pragma ignores the busy timeout when two processes create the store at once.
        give_up = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)
            else:
                return

    def apply(self, operation: Operation[T]) -> T:
        """From outside a run, wherever the data lives."""
        return operation.apply(self) if self.home is None else self.home.apply(operation)

    async def visit(self, act: Callable[[Store], T]) -> T:
        """Temporal answers over the network, and its worker may be in the caller's own loop."""
        return await asyncio.to_thread(act, self) if self.home else act(self)

    def require_embedded(self, feature: str) -> None:
        if self.home is not None:
            raise UsageError(f"{feature} needs the embedded store, and this group is on Temporal.")

    def query(self, sql: str, *values: Any) -> list[Any]:
        """Run one statement and return its rows. Outside a transaction it commits at once."""
        with self._mutex:
            try:
                return self._db.execute(sql, values).fetchall()
            except sqlite3.Error as error:
                raise StoreError(f"{self.path or 'The store'}: {error}") from error

    @contextlib.contextmanager
    def transaction(self, *, synced: bool = False) -> Iterator[None]:
        """All or nothing. With `synced`, it is on the disk when this returns."""
        with self._mutex:
            if self._db.in_transaction:
                yield
                return
            synced = synced and self.path is not None
            if synced:
                self.query("PRAGMA synchronous = FULL")
            try:
                self.query("BEGIN IMMEDIATE")
                yield
                self.query("COMMIT")
            finally:
                self._db.rollback()
                if synced:
                    self.query("PRAGMA synchronous = NORMAL")

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Reads inside see the store at one moment, and keep no writer waiting."""
        with self._mutex:
            self.query("SAVEPOINT reading")
            try:
                yield
            finally:
                if self._db.in_transaction:
                    self.query("RELEASE reading")

    def read_run(self, run_id: str) -> Sequence[Any] | None:
        return next(iter(self.query("SELECT * FROM runs WHERE id = ?", run_id)), None)

    def add_run(
        self, run_id: str, team: str, conversation: str | None, now: float, opening: bytes
    ) -> int:
        [(number,)] = self.query(
            "INSERT INTO runs (id, team, conversation, status, created, updated, opening) "
            "VALUES (?, ?, ?, 'running', ?, ?, ?) RETURNING number",
            *(run_id, team, conversation, now, now, opening),
        )
        return int(number)

    def update_run(
        self, number: int, status: str, now: float, opening: bytes, outcome: bytes | None
    ) -> bool:
        """False, and nothing is written, if the run was cancelled."""
        return bool(
            self.query(
                "UPDATE runs SET status = ?, updated = ?, opening = ?, outcome = ? "
                "WHERE number = ? AND status != 'cancelled' RETURNING 1",
                *(status, now, opening, outcome, number),
            )
        )

    def append_journal(self, run: int, entries: bytes) -> None:
        """In a transaction, do this last: in memory it is not rolled back."""
        if self.path is None:
            self._journals.setdefault(run, []).append(entries)
        else:
            self.query("INSERT INTO journal (run, entries) VALUES (?, ?)", run, entries)

    def delete_journal(self, run: int) -> None:
        self._journals.pop(run, None)
        self.query("DELETE FROM journal WHERE run = ?", run)

    def read_journal(self, run: int) -> Sequence[bytes]:
        if self.path is None:
            return tuple(self._journals.get(run, ()))
        rows = self.query("SELECT entries FROM journal WHERE run = ? ORDER BY number", run)
        return [row[0] for row in rows]
