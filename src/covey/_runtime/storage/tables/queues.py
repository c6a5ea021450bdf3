"""The server's tables: runs that are accepted, its sources' cursors, and the events of its runs."""

import itertools
from collections.abc import Callable
from typing import Any

import msgspec

from covey._runtime.definitions.files import File
from covey._runtime.storage import operations as op
from covey._runtime.storage.tables.database import ALL, Database, marks
from covey._runtime.storage.tables.runs import SQLRuns

_COLUMNS = "source, run, conversation, message, facts, files"
_NOT_BEGUN = "NOT EXISTS (SELECT 1 FROM runs WHERE id = inbox.run)"
_EVENTS_A_STATEMENT = 400
_decode_files = msgspec.json.Decoder(tuple[File, ...]).decode


def _select(db: Database, condition: str, *values: Any) -> list[op.QueuedRun]:
    rows = db.query(f"SELECT {_COLUMNS} FROM inbox WHERE {condition}", *values)
    return [
        op.QueuedRun(
            queue,
            run_id,
            conversation,
            message,
            msgspec.json.decode(facts),
            _decode_files(files or b"[]"),
        )
        for queue, run_id, conversation, message, facts, files in rows
    ]


def _enqueue(db: Database, run: op.QueuedRun) -> None:
    db.query(
        f"INSERT INTO inbox ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        *(run.queue, run.id, run.conversation, run.message, msgspec.json.encode(run.facts)),
        msgspec.json.encode(run.files),
    )


def _offer(db: Database, offer: op.OfferItem) -> op.OfferResult:
    run = offer.run
    known = "SELECT 1 FROM inbox WHERE run = ?1 UNION ALL SELECT 1 FROM runs WHERE id = ?1"
    is_new = not (db.value(known, run.id) or SQLRuns(db).is_retired(run.id))
    result = _make_room(db, offer) if is_new else "duplicate"
    if result in ("queued", "dropped_oldest"):
        _enqueue(db, run)
    if result != "full" and offer.cursor is not None:
        _write_cursor(db, op.WriteCursor(run.queue, offer.cursor))
    return result


def _make_room(db: Database, offer: op.OfferItem) -> op.OfferResult:
    taken = f"AND run NOT IN {marks(offer.taken)}" if offer.taken else ""
    [(waiting, oldest)] = db.query(
        f"SELECT count(*), min(number) FROM inbox WHERE source = ? {taken} AND {_NOT_BEGUN}",
        *(offer.run.queue, *offer.taken),
    )
    if waiting < offer.size:
        return "queued"
    if offer.when_full == "wait":
        return "full"
    db.query(
        "INSERT INTO sources (name, dropped) VALUES (?, 1) "
        "ON CONFLICT (name) DO UPDATE SET dropped = sources.dropped + 1",
        offer.run.queue,
    )
    if offer.when_full == "drop_newest":
        return "dropped_newest"
    db.query("DELETE FROM inbox WHERE number = ?", oldest)
    return "dropped_oldest"


def _dequeue(db: Database, run: op.Dequeue) -> None:
    db.query("DELETE FROM inbox WHERE run = ?", run.id)


def _read_queue(db: Database, read: op.ReadQueue) -> list[op.QueuedRun]:
    limit = ALL if read.limit is None else read.limit
    return _select(db, "source = ? ORDER BY number LIMIT ?", read.queue, limit)


def _find_ahead(db: Database, find: op.FindQueuedAhead) -> str | None:
    found: str | None = db.value(
        f"SELECT run FROM inbox WHERE source = ? AND conversation = ? AND {_NOT_BEGUN} "
        "AND number < coalesce((SELECT number FROM inbox WHERE run = ?), ?) "
        "ORDER BY number DESC LIMIT 1",
        *(find.queue, find.conversation, find.id, ALL),
    )
    return found


def _list_next(db: Database, wanted: op.ListNextQueued) -> list[str]:
    rows = db.query(
        f"SELECT run, source, conversation, {_NOT_BEGUN} FROM inbox "
        f"WHERE source IN {marks(wanted.queues)} ORDER BY number",
        *wanted.queues,
    )
    first: dict[object, str] = {}
    for run, queue, conversation, waits in rows:
        first.setdefault((queue, conversation) if waits and conversation else run, run)
    return list(first.values())


def _read_backlog(db: Database, read: op.ReadBacklog) -> tuple[int, int]:
    queued = db.value("SELECT count(*) FROM inbox WHERE source = ?", read.source)
    return queued, db.value("SELECT dropped FROM sources WHERE name = ?", read.source) or 0


def _read_cursor(db: Database, read: op.ReadCursor) -> Any:
    saved = db.value("SELECT cursor FROM sources WHERE name = ?", read.source)
    return saved and msgspec.json.decode(saved)


def _write_cursor(db: Database, write: op.WriteCursor) -> None:
    db.query(
        "INSERT INTO sources (name, cursor) VALUES (?, ?) "
        "ON CONFLICT (name) DO UPDATE SET cursor = excluded.cursor",
        *(write.source, msgspec.json.encode(write.cursor)),
    )


def _append_events(db: Database, new: op.AppendEvents) -> None:
    # Events hold what was said, so they must not outlive a run that was deleted or forgotten.
    for start in range(0, len(new.events), _EVENTS_A_STATEMENT):
        events = new.events[start : start + _EVENTS_A_STATEMENT]
        if not new.runs_are_elsewhere:
            ids = list({run_id for run_id, _ in events})
            found = db.query(f"SELECT id FROM runs WHERE id IN {marks(ids)}", *ids)
            kept = {run_id for (run_id,) in found}
            events = [event for event in events if event[0] in kept]
        if events:
            rows = ", ".join(["(?, ?)"] * len(events))
            db.query(f"INSERT INTO events (run, data) VALUES {rows}", *itertools.chain(*events))


def _read_events(db: Database, read: op.ReadEvents) -> list[tuple[int, str]]:
    return db.query(
        "SELECT number, data FROM events WHERE number IN (SELECT number FROM ("
        "SELECT number, sum(size) OVER (ORDER BY number) - size AS earlier FROM ("
        "SELECT number, length(data) AS size FROM events WHERE run = ? AND number > ? "
        "ORDER BY number LIMIT ?) AS page) AS sized WHERE earlier < ?) ORDER BY number",
        *(read.run, read.after, read.limit, read.characters),
    )


def _read_last_event(db: Database, read: op.ReadLastEvent) -> tuple[int, str] | None:
    last = "SELECT number, data FROM events WHERE run = ? ORDER BY number DESC LIMIT 1"
    return next(iter(db.query(last, read.run)), None)


HANDLERS: dict[type, Callable[[Database, Any], Any]] = {
    op.Enqueue: lambda db, new: _enqueue(db, new.run),
    op.OfferItem: _offer,
    op.Dequeue: _dequeue,
    op.FindQueued: lambda db, find: next(iter(_select(db, "run = ?", find.id)), None),
    op.ReadQueue: _read_queue,
    op.FindQueuedAhead: _find_ahead,
    op.ListNextQueued: _list_next,
    op.ListQueues: lambda db, _: [
        name for (name,) in db.query("SELECT DISTINCT source FROM inbox")
    ],
    op.ReadBacklog: _read_backlog,
    op.ReadCursor: _read_cursor,
    op.WriteCursor: _write_cursor,
    op.AppendEvents: _append_events,
    op.ReadEvents: _read_events,
    op.ReadLastEvent: _read_last_event,
}
