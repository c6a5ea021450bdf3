"""Files, each stored once under its hash, for as long as a run or a conversation holds it."""

from collections.abc import Callable
from typing import Any

from covey._runtime.storage import operations as op
from covey._runtime.storage.tables.database import Database


def _store(db: Database, new: op.StoreFile) -> None:
    if not db.value("SELECT 1 FROM files WHERE sha256 = ?", new.sha256):
        db.query("INSERT INTO files VALUES (?, ?)", new.sha256, new.data)
    for holder in new.holders:
        db.query("INSERT INTO file_uses VALUES (?, ?) ON CONFLICT DO NOTHING", holder, new.sha256)


def release(db: Database, holder: str) -> None:
    """Delete the files that this holder was the last to need."""
    for (sha256,) in db.query("DELETE FROM file_uses WHERE holder = ? RETURNING sha256", holder):
        db.query(
            "DELETE FROM files WHERE sha256 = ?1 "
            "AND NOT EXISTS (SELECT 1 FROM file_uses WHERE sha256 = ?1)",
            sha256,
        )


HANDLERS: dict[type, Callable[[Database, Any], Any]] = {
    op.StoreFile: _store,
    op.ReadFile: lambda db, read: db.value("SELECT data FROM files WHERE sha256 = ?", read.sha256),
}
