"""The table of runs."""

import hashlib
from typing import Any, Literal

import msgspec

from covey._errors import UsageError, suggest
from covey._runtime.result import Outcome
from covey._runtime.store import Store

State = Literal["running", "waiting", "completed", "failed", "cancelled"]


class Opening(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a run was started with."""

    message: str
    definition: str
    facts: dict[str, Any] = {}
    # The last message of the conversation that this run may see.
    history_until: int = 0
    # Whether the caller chose the id, and so may come back with it.
    named: bool = True
    # How the command found the group, so that another process can find it again.
    origin: dict[str, str] = {}


class RunRecord(msgspec.Struct):
    number: int
    id: str
    team: str
    conversation: str | None
    status: State
    created: float
    updated: float
    opening: Opening
    outcome: Outcome | None = None


_decode_opening = msgspec.json.Decoder(Opening).decode
_decode_outcome = msgspec.json.Decoder(Outcome).decode


def _from_row(row: Any) -> RunRecord:
    number, run_id, team, conversation, status, created, updated, opening, outcome = row
    return RunRecord(
        *(number, run_id, team, conversation, status, created, updated),
        opening=_decode_opening(opening),
        outcome=_decode_outcome(outcome) if outcome else None,
    )


def find_run(store: Store, run_id: str) -> RunRecord | None:
    if store.home:
        store.home.refresh(run_id)
    row = store.read_run(run_id)
    return _from_row(row) if row else None


def get_run(store: Store, run_id: str) -> RunRecord:
    record = find_run(store, run_id)
    if record is None:
        known = [row[0] for row in store.query("SELECT id FROM runs ORDER BY number DESC LIMIT 99")]
        place = f"{store.path}: " if store.path else ""
        raise UsageError(f'{place}no run "{run_id}". {suggest(run_id, known)}')
    return record


def status_of(store: Store, record: RunRecord) -> str:
    """Its state, with "interrupted" for an unfinished run that no process is driving."""
    idle = record.status == "running" and not store.locks.is_held(run_lock(record.id))
    return "interrupted" if idle else record.status


def list_runs(
    store: Store, *, team: str | None = None, status: str | None = None, limit: int = -1
) -> list[RunRecord]:
    """The newest first. `status` is as `status_of` gives it."""
    if store.home:
        store.home.refresh_latest(team, limit if status is None else -1)
    unfinished = status in ("running", "interrupted")
    rows = store.query(
        "SELECT * FROM runs WHERE coalesce(? = team, 1) AND coalesce(? = status, 1) "
        "ORDER BY number DESC LIMIT ?",
        *(team, "running" if unfinished else status, -1 if unfinished else limit),
    )
    found = [r for r in map(_from_row, rows) if not unfinished or status_of(store, r) == status]
    return found if limit < 0 else found[:limit]


def create_run(
    store: Store, run_id: str, team: str, conversation: str | None, opening: Opening, now: float
) -> RunRecord:
    if opening.named and is_retired(store, run_id):
        raise UsageError(
            f'Run "{run_id}" was deleted, and running it again could repeat what it did. '
            "Use a new run id."
        )
    number = store.add_run(run_id, team, conversation, now, msgspec.json.encode(opening))
    return RunRecord(number, run_id, team, conversation, "running", now, now, opening)


def save_run(store: Store, record: RunRecord, now: float) -> bool:
    """Write the record back, unless the run was cancelled meanwhile."""
    record.updated = now
    outcome = None if record.outcome is None else msgspec.json.encode(record.outcome)
    opening = msgspec.json.encode(record.opening)
    return store.update_run(record.number, record.status, now, opening, outcome)


def is_cancelled(store: Store, number: int) -> bool:
    return store.query("SELECT status FROM runs WHERE number = ?", number) == [("cancelled",)]


def delete_run(store: Store, record: RunRecord) -> None:
    """Its claims stay: deleting a run must not allow its side effects a second time."""
    with store.transaction():
        store.delete_journal(record.number)
        holder = f"run:{record.id}"
        store.query("DELETE FROM state WHERE holder = ?", holder)
        store.query("DELETE FROM blocks WHERE place = ?", holder)
        store.query("DELETE FROM runs WHERE number = ?", record.number)


def retire_run(store: Store, record: RunRecord) -> None:
    """Delete a run, and keep a digest of its id so that nothing can start it again."""
    with store.transaction():
        delete_run(store, record)
        store.query("INSERT OR IGNORE INTO retired VALUES (?)", _digest(record.id))


def is_retired(store: Store, run_id: str) -> bool:
    return bool(store.query("SELECT 1 FROM retired WHERE digest = ?", _digest(run_id)))


def _digest(run_id: str) -> bytes:
    return hashlib.blake2b(run_id.encode(), digest_size=16).digest()


def runs_after(store: Store, number: int, limit: int) -> list[RunRecord]:
    """The oldest first."""
    rows = store.query("SELECT * FROM runs WHERE number > ? ORDER BY number LIMIT ?", number, limit)
    return [_from_row(row) for row in rows]


def forget_unnamed(store: Store, *, before: int) -> None:
    """Delete the finished runs that nobody can come back to by an id of their own."""
    finished = "SELECT * FROM runs WHERE number < ? AND status IN ('completed', 'failed')"
    for record in map(_from_row, store.query(finished, before)):
        if not record.opening.named:
            delete_run(store, record)


def run_lock(run_id: str) -> str:
    return f"run:{run_id}"
