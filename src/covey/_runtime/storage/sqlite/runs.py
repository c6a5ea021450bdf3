"""The tables of runs and journals."""

import hashlib
from typing import Any

import msgspec

from covey._runtime.definitions.result import Outcome
from covey._runtime.storage.base import StoreError
from covey._runtime.storage.operations import ListRuns
from covey._runtime.storage.records import Opening, RunRecord
from covey._runtime.storage.sqlite.connection import Connection

_COLUMNS = (
    "number, id, team, conversation, status, created, updated, opening, outcome, epoch, driven"
)
_decode_opening = msgspec.json.Decoder(Opening).decode
_decode_outcome = msgspec.json.Decoder(Outcome).decode


class SQLiteRuns:
    """A `RunTable` on a connection that is inside a transaction."""

    def __init__(self, db: Connection) -> None:
        self._db = db

    def _where(self, condition: str, *values: Any) -> list[RunRecord]:
        rows = self._db.query(f"SELECT {_COLUMNS} FROM runs WHERE {condition}", *values)
        return [_from_row(row) for row in rows]

    def find(self, run_id: str) -> RunRecord | None:
        return next(iter(self._where("id = ?", run_id)), None)

    def find_driven(self, group: str, conversation: str) -> RunRecord | None:
        found = self._where("driven AND team = ? AND conversation = ?", group, conversation)
        return next(iter(found), None)

    def epoch_and_status(self, number: int) -> tuple[int, str] | None:
        lease = "SELECT epoch, status FROM runs INDEXED BY runs_leases WHERE number = ?"
        return next(iter(self._db.query(lease, number)), None)

    def select(self, wanted: ListRuns) -> list[RunRecord]:
        return self._where(
            "coalesce(? = team, 1) AND coalesce(? = status, 1) AND number < ? "
            "ORDER BY number DESC LIMIT ? OFFSET ?",
            wanted.group,
            wanted.status,
            2**63 - 1 if wanted.before is None else wanted.before,
            -1 if wanted.limit is None else min(wanted.limit, 2**63 - 1),
            min(wanted.skip, 2**63 - 1),
        )

    def select_after(self, number: int, limit: int) -> list[RunRecord]:
        return self._where("number > ? ORDER BY number LIMIT ?", number, limit)

    def select_conversation(self, conversation: str) -> list[RunRecord]:
        return self._where(
            "conversation = ?1 OR EXISTS (SELECT 1 FROM json_each(CAST(opening AS TEXT), "
            "'$.facts.sleeptime.conversations') WHERE value = ?1)",
            conversation,
        )

    def insert(self, record: RunRecord) -> RunRecord:
        number = self._db.value(
            f"INSERT INTO runs ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) "
            "RETURNING number",
            *(record.number or None, record.id, record.group, record.conversation, record.status),
            *(record.created, record.updated, *_encoded(record), record.epoch, record.driven),
        )
        return msgspec.structs.replace(record, number=number)

    def update(self, record: RunRecord) -> None:
        self._db.query(
            "UPDATE runs SET status = ?, updated = ?, opening = ?, outcome = ?, epoch = ?, "
            "driven = ? WHERE number = ?",
            *(record.status, record.updated, *_encoded(record), record.epoch, record.driven),
            record.number,
        )

    def retire(self, record: RunRecord) -> None:
        self.remove(record)
        self._db.query("INSERT OR IGNORE INTO retired VALUES (?)", _digest(record.id))

    def remove(self, record: RunRecord) -> None:
        """Delete the run, its journal, and the state and blocks that were its alone."""
        self._db.query("DELETE FROM journal WHERE run = ?", record.number)
        self._db.query("DELETE FROM state WHERE holder = ?", f"run:{record.id}")
        self._db.query("DELETE FROM blocks WHERE place = ?", f"run:{record.id}")
        self._db.query("DELETE FROM runs WHERE number = ?", record.number)

    def take_all(self) -> list[RunRecord]:
        """Remove the rows of all runs, and nothing else, and give them."""
        records = self._where("1 ORDER BY number")
        self._db.query("DELETE FROM runs")
        return records

    def is_retired(self, run_id: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM retired WHERE digest = ?", _digest(run_id)))

    def append_journal(self, number: int, row: bytes) -> None:
        self._db.query("INSERT INTO journal (run, entries) VALUES (?, ?)", number, row)

    def read_journal(self, number: int) -> list[bytes]:
        rows = self._db.query("SELECT entries FROM journal WHERE run = ? ORDER BY number", number)
        return [entries for (entries,) in rows]

    def end_of_history(self) -> int:
        return int(self._db.value("SELECT coalesce(max(number), 0) FROM messages"))


def _encoded(record: RunRecord) -> tuple[bytes, bytes | None]:
    outcome = None if record.outcome is None else msgspec.json.encode(record.outcome)
    return msgspec.json.encode(record.opening), outcome


def _from_row(row: Any) -> RunRecord:
    *first, opening, outcome, epoch, driven = row
    try:
        decoded = _decode_opening(opening), _decode_outcome(outcome) if outcome else None
    except (msgspec.DecodeError, TypeError) as error:
        raise StoreError(f'The record of run "{row[1]}" is damaged: {error}') from None
    fields: Any = (*first, *decoded, epoch, bool(driven))
    return RunRecord(*fields)


def _digest(run_id: str) -> bytes:
    """A deleted run's id may name a customer, so only this is kept of it."""
    return hashlib.blake2b(run_id.encode(), digest_size=16).digest()
