"""Pattern state, at-most-once claims and operators' overrides."""

import hashlib
from collections.abc import Callable
from typing import Any

import msgspec

from covey._runtime.definitions.memory import Grant
from covey._runtime.definitions.turn import Overrides
from covey._runtime.storage import operations as op
from covey._runtime.storage.tables.database import Database
from covey._runtime.storage.tables.runs import SQLRuns


def _pass_turn(db: Database, turn: op.PassTurn) -> str:
    """Only Temporal's stores, which are SQLite in memory, are asked this."""
    current = "SELECT value FROM state WHERE team = '' AND holder = '' AND name = 'turn'"
    holder: str = db.value(current) or ""
    if holder != turn.old or holder == turn.new:
        return holder
    db.query("REPLACE INTO state VALUES ('', '', 'turn', 1, ?)", turn.new)
    return turn.new


def _read_state(db: Database, read: op.ReadState) -> tuple[int, Any]:
    rows = db.query(
        "SELECT revision, value FROM state WHERE team = ? AND holder = ? AND name = ?",
        *(read.group, read.holder, read.name),
    )
    return (rows[0][0], msgspec.json.decode(rows[0][1])) if rows else (0, None)


def _read_lasting_state(db: Database, read: op.ReadLastingState) -> dict[str, Any]:
    lasting = "SELECT name, value FROM state WHERE team = ? AND holder = 'store'"
    return {name: msgspec.json.decode(value) for name, value in db.query(lasting, read.group)}


def _write_state(db: Database, write: op.WriteState) -> int | None:
    revision: int | None = db.value(
        "INSERT INTO state VALUES (?, ?, ?, 1, ?) ON CONFLICT (team, holder, name) DO UPDATE "
        "SET revision = state.revision + 1, value = excluded.value "
        "WHERE coalesce(state.revision = ?, TRUE) RETURNING revision",
        *(write.group, write.holder, write.name, msgspec.json.encode(write.value), write.expected),
    )
    return revision


def _row_of(claim: op.Claim) -> tuple[str, ...]:
    # Claims outlive their runs, so they keep a digest and not the customer's data.
    return claim.holder, claim.tool, hashlib.sha256(claim.use).hexdigest(), claim.effect, claim.run


def _earlier_use(db: Database, claim: op.Claim) -> str | None:
    other: str | None = db.value(
        "SELECT run FROM claims WHERE holder = ? AND tool = ? AND use = ? AND effect != ? "
        "AND run != ? LIMIT 1",
        *_row_of(claim),
    )
    return other


def _claim(db: Database, claim: op.Claim) -> str | None:
    other = _earlier_use(db, claim)
    if other is None or not claim.exclusive:
        book = "INSERT INTO claims VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        db.query(book, *_row_of(claim))
    return other


def _find_claim(db: Database, find: op.FindClaim) -> str | None:
    holder: str | None = db.value("SELECT holder FROM claims WHERE effect = ?", find.effect)
    return holder


def _release_claim(db: Database, release: op.ReleaseClaim) -> None:
    db.query("DELETE FROM claims WHERE effect = ?", release.effect)


def _read_overrides(db: Database, read: op.ReadOverrides) -> Overrides:
    found = Overrides()
    for name, member, grant in db.query(
        "SELECT team, member, NULL FROM pauses UNION ALL SELECT agent, NULL, spec FROM shares"
    ):
        if name in read.names and grant is None:
            found.paused.setdefault(name, []).append(member)
        elif name in read.names:
            found.shares.setdefault(name, []).append(msgspec.json.decode(grant, type=Grant))
    return found


def _set_paused(db: Database, change: op.SetPaused) -> None:
    if change.paused:
        pause = "INSERT INTO pauses VALUES (?, ?) ON CONFLICT DO NOTHING"
        db.query(pause, change.group, change.member)
    else:
        db.query("DELETE FROM pauses WHERE team = ? AND member = ?", change.group, change.member)


HANDLERS: dict[type, Callable[[Database, Any], Any]] = {
    op.EndOfHistory: lambda db, _: SQLRuns(db).end_of_history(),
    op.PassTurn: _pass_turn,
    op.ReadState: _read_state,
    op.ReadLastingState: _read_lasting_state,
    op.WriteState: _write_state,
    op.Claim: _claim,
    op.FindEarlierUse: lambda db, find: _earlier_use(db, find.claim),
    op.FindClaim: _find_claim,
    op.ReleaseClaim: _release_claim,
    op.ReadOverrides: _read_overrides,
    op.SetPaused: _set_paused,
}
