"""The tables of runs and journals."""

import hashlib
from typing import Any

import msgspec

from covey._runtime.definitions.result import Outcome
from covey._runtime.storage.base import StoreError
from covey._runtime.storage.operations import AppendHistory, ListRuns
from covey._runtime.storage.records import Opening, RunRecord
from covey._runtime.storage.tables import files, history
from covey._runtime.storage.tables.database import ALL, Database, marks

_COLUMNS = (
    "id, team, conversation, status, created, updated, opening, outcome, epoch, driven, announced"
)
_PAGE = 1000
# As the indexes on them have them.
_HAS_PREFIX = "substr(id, 1, 1) = '@'"
_UNANNOUNCED = "status = 'waiting' AND announced < epoch"
_decode_opening = msgspec.json.Decoder(Opening).decode
_decode_outcome = msgspec.json.Decoder(Outcome).decode


class SQLRuns:
    """A `RunTable` on a connection that is inside a transaction."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def _where(self, condition: str, *values: Any) -> list[RunRecord]:
        rows = self._db.query(f"SELECT number, {_COLUMNS} FROM runs WHERE {condition}", *values)
        return [_from_row(row) for row in rows]

    def find(self, run_id: str) -> RunRecord | None:
        return next(iter(self._where(f"id = ?{self._db.for_update}", run_id)), None)

    def find_driven(self, group: str, conversation: str) -> RunRecord | None:
        driven = f"driven AND team = ? AND conversation = ?{self._db.for_update}"
        return next(iter(self._where(driven, group, conversation)), None)

    def epoch_and_status(self, number: int) -> tuple[int, str] | None:
        db = self._db
        lease = f"SELECT epoch, status FROM {db.runs_by_number} WHERE number = ?{db.for_update}"
        return next(iter(db.query(lease, number)), None)

    def epochs_and_statuses(self, numbers: list[int]) -> dict[int, tuple[int, str]]:
        leases = f"SELECT number, epoch, status FROM {self._db.runs_by_number} WHERE number IN "
        pages = (numbers[start : start + _PAGE] for start in range(0, len(numbers), _PAGE))
        rows = (row for page in pages for row in self._db.query(leases + marks(page), *page))
        return {number: (epoch, status) for number, epoch, status in rows}

    def select(self, wanted: ListRuns) -> list[RunRecord]:
        given = {
            "conversation": wanted.conversation,
            self._db.id_prefix: wanted.prefix,
            "status": wanted.status,
            "team": wanted.group,
        }
        # The first of these narrows the most. `|| ''` keeps the others' indexes from being chosen.
        used = [(column, value) for column, value in given.items() if value is not None]
        conditions = {
            f"{sql} || '' = ?" if n else f"{sql} = ?": v for n, (sql, v) in enumerate(used)
        }
        flags = [_UNANNOUNCED] * wanted.unannounced + [_HAS_PREFIX] * bool(wanted.prefix)
        return self._where(
            " AND ".join([*conditions, *flags, "number < ? ORDER BY number DESC LIMIT ? OFFSET ?"]),
            *conditions.values(),
            ALL if wanted.before is None else wanted.before,
            ALL if wanted.limit is None else min(wanted.limit, ALL),
            min(wanted.skip, ALL),
        )

    def running_ids(self) -> list[str]:
        rows = self._db.query("SELECT id FROM runs WHERE status = 'running' ORDER BY number")
        return [run_id for (run_id,) in rows]

    def count_unfinished(self) -> list[tuple[str, str, int, float]]:
        return self._db.query(
            "SELECT team, status, count(*), min(updated) FROM runs "
            "WHERE status IN ('running', 'waiting') GROUP BY team, status"
        )

    def select_after(self, number: int, limit: int) -> list[RunRecord]:
        return self._where("number > ? ORDER BY number LIMIT ?", number, limit)

    def select_conversation(self, conversation: str) -> list[RunRecord]:
        return self._where(f"conversation = ?1 OR {self._db.quotes_conversation}", conversation)

    def insert(self, record: RunRecord) -> RunRecord:
        number = self._db.value(
            f"INSERT INTO runs ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) "
            "RETURNING number",
            *(record.id, record.group, record.conversation, record.status, record.created),
            *_changing(record),
        )
        return msgspec.structs.replace(record, number=number)

    def update(self, record: RunRecord) -> None:
        self._db.query(
            "UPDATE runs SET status = ?, updated = ?, opening = ?, outcome = ?, epoch = ?, "
            "driven = ?, announced = ? WHERE number = ?",
            *(record.status, *_changing(record), record.number),
        )

    def retire(self, record: RunRecord) -> None:
        self.remove(record)
        self._db.query("INSERT INTO retired VALUES (?) ON CONFLICT DO NOTHING", _digest(record.id))

    def remove(self, record: RunRecord) -> None:
        """Delete the run, its journal, and the state, blocks and files that were its alone."""
        self._db.query("DELETE FROM journal WHERE run = ?", record.number)
        self._db.query("DELETE FROM state WHERE holder = ?", f"run:{record.id}")
        self._db.query("DELETE FROM blocks WHERE place = ?", f"run:{record.id}")
        files.release(self._db, f"run:{record.id}")
        self._db.query("DELETE FROM runs WHERE number = ?", record.number)

    def take_all(self) -> list[RunRecord]:
        """Remove the rows of all runs, and nothing else, and give them."""
        records = self._where("TRUE ORDER BY number")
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

    def add_to_history(self, new: AppendHistory) -> None:
        history.append(self._db, new)


def _changing(record: RunRecord) -> tuple[Any, ...]:
    opening = msgspec.json.encode(record.opening)
    outcome = None if record.outcome is None else msgspec.json.encode(record.outcome)
    return record.updated, opening, outcome, record.epoch, record.driven, record.announced


def _from_row(row: Any) -> RunRecord:
    *first, opening, outcome, epoch, driven, announced = row
    try:
        decoded = _decode_opening(opening), _decode_outcome(outcome) if outcome else None
    except (msgspec.DecodeError, TypeError) as error:
        raise StoreError(f'The record of run "{row[1]}" is damaged: {error}') from None
    fields: Any = (*first, *decoded, epoch, bool(driven), announced)
    return RunRecord(*fields)


def _digest(run_id: str) -> bytes:
    """A deleted run's id may name a customer, so only this is kept of it."""
    return hashlib.blake2b(run_id.encode(), digest_size=16).digest()
