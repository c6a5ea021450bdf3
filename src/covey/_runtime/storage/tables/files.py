"""Files and parts of prompts, each stored once by its hash, while a run or conversation has it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from covey._runtime.storage import operations as op
from covey._runtime.storage.tables.database import Database, marks

_AT_ONCE = 400


def _store(db: Database, new: op.StoreFile) -> None:
    if not db.value("SELECT 1 FROM files WHERE sha256 = ?", new.sha256):
        db.query("INSERT INTO files VALUES (?, ?)", new.sha256, new.data)
    for holder in new.holders:
        db.query("INSERT INTO file_uses VALUES (?, ?) ON CONFLICT DO NOTHING", holder, new.sha256)


def _batches(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[start : start + _AT_ONCE] for start in range(0, len(items), _AT_ONCE))


def _store_texts(db: Database, new: op.StoreTexts) -> None:
    uses: set[tuple[str, str]] = set()
    for holder, level in new.tops.items():
        while level:
            unheld = {name for name in level if name in new.texts}
            # Only a node is worth asking about: a leaf costs no more to insert.
            for batch in _batches([name for name in unheld if name in new.children]):
                held = f"SELECT sha256 FROM file_uses WHERE holder = ? AND sha256 IN {marks(batch)}"
                unheld.difference_update(name for (name,) in db.query(held, holder, *batch))
            uses.update((holder, name) for name in unheld)
            level = [child for name in unheld for child in new.children.get(name, ())]
    texts = {(name, new.texts[name]) for _, name in uses}
    # In one order everywhere, so that no two transactions wait for each other's rows.
    for table, rows in (("files", sorted(texts)), ("file_uses", sorted(uses))):
        for batch in _batches(rows):
            pairs = ", ".join(["(?, ?)"] * len(batch))
            values = (value for row in batch for value in row)
            db.query(f"INSERT INTO {table} VALUES {pairs} ON CONFLICT DO NOTHING", *values)


def _read_texts(db: Database, read: op.ReadTexts) -> dict[str, bytes]:
    wanted = "SELECT sha256, data FROM files WHERE sha256 IN "
    return dict(
        row for some in _batches(read.hashes) for row in db.query(wanted + marks(some), *some)
    )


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
    op.StoreTexts: _store_texts,
    op.ReadTexts: _read_texts,
    op.ReadFile: lambda db, read: db.value("SELECT data FROM files WHERE sha256 = ?", read.sha256),
}
