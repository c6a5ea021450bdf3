"""Applying any operation to a database, inside a transaction that the caller has begun."""

from typing import Any, TypeVar

from covey._runtime.storage import lifecycle
from covey._runtime.storage.lifecycle import RunTable
from covey._runtime.storage.operations import ForgetConversation, Forgotten, Operation
from covey._runtime.storage.tables import blocks, files, history, queues, shared
from covey._runtime.storage.tables.database import Database

T = TypeVar("T")

_HANDLERS = shared.HANDLERS | history.HANDLERS | files.HANDLERS | blocks.HANDLERS | queues.HANDLERS


def apply_to(db: Database, runs: RunTable, operation: Operation[T]) -> T:
    """`runs` is the table of runs. A store in memory keeps that outside its database."""
    result: Any
    if on_runs := lifecycle.HANDLERS.get(type(operation)):
        result = on_runs(runs, operation)
    elif isinstance(operation, ForgetConversation):
        result = _forget(db, runs, operation)
    else:
        result = _HANDLERS[type(operation)](db, operation)
    return result  # type: ignore[no-any-return]


def _forget(db: Database, runs: RunTable, forget: ForgetConversation) -> Forgotten:
    name, place = forget.conversation, f"conversation:{forget.conversation}"
    records = runs.select_conversation(name)
    for record in records:
        runs.retire(record)
    said = history.forget(db, name)
    files.release(db, place)
    db.query("DELETE FROM inbox WHERE conversation = ?", name)
    db.query("DELETE FROM state WHERE holder = ?", place)
    return Forgotten(len(records), said, blocks.forget_place(db, place, forget.now))
