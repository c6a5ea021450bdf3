"""Removing what is no longer wanted: runs, and all that is known of one conversation."""

import contextlib
import re

import msgspec

from covey import _clock
from covey._errors import UsageError
from covey._runtime import records
from covey._runtime.driver import sole_driver
from covey._runtime.entries import Began
from covey._runtime.journal import Journal
from covey._runtime.records import RunRecord
from covey._runtime.store import Store


class Forgotten(msgspec.Struct, frozen=True):
    """`review` names lasting blocks that were rewritten, and so may still hold some of it."""

    runs: int
    messages: int
    review: list[str]


def seconds_in(age: str) -> float:
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw]?)", age.strip())):
        raise UsageError(f'An age is a number with s, m, h, d or w, such as 30d, not "{age}".')
    return float(found[1]) * units[found[2]]


def unsettled(store: Store, record: RunRecord) -> str | None:
    """Why someone may still need this run."""
    if record.status in ("running", "waiting"):
        return f"is {records.status_of(store, record)}"
    if record.status != "completed":
        if any(type(e) is Began for e in Journal.read(store, record.number).effects.values()):
            return "has a call in doubt"
    return None


def delete(store: Store, run_ids: list[str], *, force: bool = False) -> None:
    """All of them or none."""
    store.require_embedded("Deleting a run")
    with contextlib.ExitStack() as held, store.transaction():
        for run_id in dict.fromkeys(run_ids):
            record = records.get_run(store, run_id)
            if not force and (reason := unsettled(store, record)):
                raise UsageError(f'Run "{run_id}" {reason}. Settle it first, or pass --force.')
            held.enter_context(sole_driver(store, run_id))
            records.retire_run(store, record)


def prune(
    store: Store, *, older_than: float | None, keep: int, team: str | None, dry_run: bool = False
) -> list[str]:
    """Delete the settled runs that are that old, beyond the newest `keep`. Gives their ids."""
    store.require_embedded("Pruning")
    rows = store.query(
        "SELECT id FROM (SELECT id, updated FROM runs WHERE coalesce(? = team, 1) "
        "ORDER BY number DESC LIMIT -1 OFFSET ?) WHERE coalesce(updated <= ?, 1)",
        *(team, keep, None if older_than is None else _clock.now() - older_than),
    )
    pruned = []
    for (run_id,) in rows:
        with store.transaction():  # one each, so that live runs are not kept waiting
            record = records.find_run(store, run_id)
            if record and not unsettled(store, record):
                pruned.append(run_id)
                if not dry_run:
                    records.retire_run(store, record)
    return pruned


def forget(store: Store, conversation: str) -> Forgotten:
    """In every group: its runs, messages, state, blocks, and what it added to lasting blocks."""
    store.require_embedded("Forgetting a conversation")
    place = f"conversation:{conversation}"
    with contextlib.ExitStack() as held, store.transaction(synced=True):
        # An intervention quotes the message that set it off.
        runs = store.query(
            "SELECT id FROM runs WHERE conversation = ?1 OR EXISTS (SELECT 1 FROM json_each("
            "CAST(opening AS TEXT), '$.facts.sleeptime.conversations') WHERE value = ?1)",
            conversation,
        )
        for (run_id,) in runs:
            held.enter_context(sole_driver(store, run_id))
            records.retire_run(store, records.get_run(store, run_id))
        said = store.query("DELETE FROM messages WHERE conversation = ? RETURNING 1", conversation)
        store.query("DELETE FROM inbox WHERE conversation = ?", conversation)
        store.query("DELETE FROM state WHERE holder = ?", place)
        store.query("DELETE FROM blocks WHERE place = ?", place)
        review = _forget_writes(store, place)
    # The index and the log would otherwise keep the words until they are next written over.
    store.query("INSERT INTO passages_fts (passages_fts) VALUES ('rebuild')")
    store.query("PRAGMA wal_checkpoint(TRUNCATE)")
    return Forgotten(len(runs), len(said), review)


def _forget_writes(store: Store, place: str) -> list[str]:
    review = []
    for block, holder, label, first in store.query(
        "SELECT id, holder, label, min(w.revision) FROM block_writes w JOIN blocks ON id = block "
        "WHERE made_in = ? GROUP BY id",
        place,
    ):
        store.query("DELETE FROM passages WHERE block = ? AND appended_in = ?", block, place)
        [(revision,)] = store.query(
            "UPDATE blocks SET revision = revision + 1, size = (SELECT coalesce(sum(length(text) "
            "+ 1) - 1, 0) FROM passages WHERE block = ?1) WHERE id = ?1 RETURNING revision",
            block,
        )
        rewritten = "SELECT 1 FROM block_writes WHERE block = ? AND revision >= ? AND action = ?"
        if store.query(rewritten, block, first, "replace"):
            review.append(f"{label} ({holder})")
        store.query(
            "INSERT INTO block_writes VALUES (?, ?, 'forget', '', '', ?, '', '')",
            *(block, revision, _clock.now()),
        )
    store.query("DELETE FROM block_writes WHERE made_in = ?", place)
    return review
