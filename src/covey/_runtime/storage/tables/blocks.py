"""Memory blocks. A block is kept as passages, so an append costs only its text."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from covey._errors import UsageError
from covey._runtime.definitions.memory import Block, Grant, Write
from covey._runtime.storage import operations as op
from covey._runtime.storage.operations import Written
from covey._runtime.storage.tables.database import ALL, Database, marks
from covey._words import folded, has_marks, is_unspaced, pieces_of, words_in

_MAX_QUERY_WORDS = 32
_decode_grant = msgspec.json.Decoder(Grant).decode


def _key(grant: Grant, place: str) -> tuple[str, str, str]:
    """A block that lasts has no place. One of several copies has."""
    return grant.place_for(place), grant.holder, grant.label


def _find(db: Database, grant: Grant, place: str) -> tuple[int, int, int] | None:
    """The block's id, revision and size."""
    found = "SELECT id, revision, size FROM blocks WHERE place = ? AND holder = ? AND label = ?"
    return next(iter(db.query(found, *_key(grant, place))), None)


def _first_passages(grant: Grant) -> list[str]:
    parts = grant.initial.split("\n\n") if grant.memory_type == "archival" else [grant.initial]
    return [part for part in parts if part]


def _size(passages: list[str]) -> int:
    return len("\n".join(passages))


def _find_or_add(db: Database, grant: Grant, place: str) -> tuple[int, int, int]:
    """As `_find`. Until a block's first write, its content follows its definition."""
    found, encoded = _find(db, grant, place), msgspec.json.encode(grant)
    unchanged = "SELECT 1 FROM blocks WHERE id = ? AND spec = ?"
    if found and (found[1] or db.value(unchanged, found[0], encoded)):
        return found
    first = _first_passages(grant)
    block = db.value(
        "INSERT INTO blocks (place, holder, label, spec, revision, size) VALUES (?, ?, ?, ?, 0, ?) "
        "ON CONFLICT (place, holder, label) DO UPDATE "
        "SET spec = excluded.spec, size = excluded.size RETURNING id",
        *(*_key(grant, place), encoded, _size(first)),
    )
    db.query("DELETE FROM passages WHERE block = ?", block)
    for text in first:
        db.query("INSERT INTO passages (block, text) VALUES (?, ?)", block, text)
    return block, 0, _size(first)


def _passages(db: Database, block: int, last: int = -1) -> list[str]:
    latest = "SELECT text FROM passages WHERE block = ? ORDER BY id DESC LIMIT ?"
    return [text for (text,) in reversed(db.query(latest, block, ALL if last < 0 else last))]


def _read_block(db: Database, grant: Grant, read: op.ReadBlocks) -> Block:
    last = read.archived if grant.memory_type == "archival" else -1
    block, revision, size = _find(db, grant, read.place) or (0, 0, 0)
    if revision:
        passages = _passages(db, block, last)
    else:
        passages = _first_passages(grant)
        size = _size(passages)
        passages = passages if last < 0 else passages[max(0, len(passages) - last) :]
    kind, _, conversation = _key(grant, read.place)[0].partition(":")
    return Block(
        label=grant.label,
        owner=grant.owner,
        content="\n".join(passages),
        revision=revision,
        permission=grant.permission,
        memory_type=grant.memory_type,
        description=grant.description,
        size=size,
        char_limit=grant.char_limit,
        conversation=conversation if kind == "conversation" else None,
    )


def _search(db: Database, search: op.SearchBlocks) -> list[tuple[int, str]]:
    # Only words are passed on, so the query stays text whatever operators it seems to hold.
    words = list(dict.fromkeys(words_in(search.query)))[:_MAX_QUERY_WORDS]
    if not words:
        return []
    index = {_find_or_add(db, grant, search.place)[0]: n for n, grant in enumerate(search.grants)}
    # The databases' own indexes take an unspaced run for one word, and break a word at its marks.
    indexed = [word for word in words if not (is_unspaced(word) or has_marks(word))]
    rows = db.search_passages(list(index), indexed, search.limit) if indexed else []
    # They also differ on accents, and miss a Latin word that stands inside an unspaced run.
    if not rows or not search.query.isascii():
        found = _scan(db, list(index), words, search.limit)
        both = [row for row in found if row in rows]
        in_turn = (row for pair in itertools.zip_longest(found, rows) for row in pair if row)
        rows = list(dict.fromkeys([*both, *in_turn]))[: search.limit]
    return [(index[block], text) for block, text in rows]


def _scan(db: Database, blocks: list[int], words: list[str], limit: int) -> list[tuple[int, str]]:
    """The passages that have any of the words, best first. A rare word counts for more."""
    terms = {term for word in words for term in (pieces_of(word) if is_unspaced(word) else [word])}
    newest_first = (
        f"SELECT block, text FROM passages WHERE block IN {marks(blocks)} ORDER BY id DESC"
    )
    hits = []
    for block, text in db.query(newest_first, *blocks):
        plain = "" if text.isascii() else folded(text)  # the index has dealt with those
        if held := [term for term in terms if term in plain]:
            whole = words_in(text) if not all(map(is_unspaced, held)) else ()
            hits += [((block, text), [t for t in held if is_unspaced(t) or t in whole])]
    counts = Counter(term for _, held in hits for term in held)
    ranked = sorted(hits, key=lambda hit: -sum(sorted(1 / counts[term] for term in hit[1])))
    return [row for row, held in ranked if held][:limit]


def _write(db: Database, write: op.WriteBlock) -> Written:
    block, revision, size = _find_or_add(db, write.grant, write.place)
    if write.expected not in (None, revision):
        reason = f"was changed meanwhile: it is at revision {revision}, not {write.expected}"
        return Written(revision, "STALE", f"{reason}. Make the change on what it holds now.")
    text, replaced = write.text, None
    if write.action == "append":
        new_size = size + bool(size) + len(text)
    elif write.old:
        parts = _parts_to_search(db, block, write)
        if (count := sum(part.count(write.old) for _, part in parts)) != 1:
            reason = f"holds the old text {count} times. Quote a part that it holds just once."
            return Written(revision, "NO_MATCH", reason)
        replaced, text = parts[0][0], parts[0][1].replace(write.old, text)
        new_size = size - len(write.old) + len(write.text)
    else:
        new_size = len(text)
    if new_size > max(write.grant.char_limit, size):
        reason = f"would have {new_size:,} characters, of at most {write.grant.char_limit:,}"
        return Written(revision, "TOO_LARGE", f"{reason}. Shorten it.")

    if replaced is None and write.action != "append":
        db.query("DELETE FROM passages WHERE block = ?", block)
    if replaced is not None:  # it is put back under its id, which keeps its place
        db.query("DELETE FROM passages WHERE id = ?", replaced)
        if text:
            again = "INSERT INTO passages (id, block, text) VALUES (?, ?, ?)"
            db.query(again, replaced, block, text)
    elif text:
        db.query(
            "INSERT INTO passages (block, text, appended_in) VALUES (?, ?, ?)",
            *(block, text, write.place if write.action == "append" else None),
        )
    db.query(
        "UPDATE blocks SET revision = ?, size = ?, spec = ? WHERE id = ?",
        *(revision + 1, new_size, msgspec.json.encode(write.grant), block),
    )
    db.query(
        "INSERT INTO block_writes VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        *(block, revision + 1, write.action, write.agent, write.run, write.time, write.text),
        write.place,
    )
    return Written(revision + 1)


def _parts_to_search(db: Database, block: int, write: op.WriteBlock) -> list[tuple[Any, str]]:
    """Where the old text may be: in one passage of an archive, or anywhere in another block."""
    if write.grant.memory_type != "archival":
        return [(None, "\n".join(_passages(db, block)))]
    holding = "SELECT id, text FROM passages WHERE block = ? AND replace(text, ?, '') != text"
    return db.query(holding, block, write.old)


def _read_grants(db: Database, read: op.ReadGrants) -> list[Grant]:
    stored = "SELECT spec FROM blocks WHERE place IN ('', ?) ORDER BY id"
    return [_decode_grant(spec) for (spec,) in db.query(stored, read.place)]


def _read_writes(db: Database, read: op.ReadWrites) -> list[Write]:
    rows = db.query(
        "SELECT w.revision, action, agent, run, time, text FROM block_writes w JOIN blocks "
        "ON id = block WHERE place = ? AND holder = ? AND label = ? ORDER BY w.revision",
        *_key(read.grant, read.place),
    )
    return [Write(*row) for row in rows]


def _read_shares(db: Database, read: op.ReadShares) -> list[dict[str, str]]:
    given = "SELECT agent, spec FROM shares WHERE holder = ? AND label = ?"
    rows = (db.query(given, grant.holder, grant.label) for grant in read.grants)
    return [{agent: _decode_grant(spec).permission for agent, spec in each} for each in rows]


def _share(db: Database, share: op.Share) -> None:
    db.query(
        "INSERT INTO shares VALUES (?, ?, ?, ?) "
        "ON CONFLICT (agent, holder, label) DO UPDATE SET spec = excluded.spec",
        *(share.to, share.grant.holder, share.grant.label, msgspec.json.encode(share.grant)),
    )


def _unshare(db: Database, share: op.Unshare) -> None:
    if not db.query(
        "DELETE FROM shares WHERE agent = ? AND holder = ? AND label = ? RETURNING 1",
        *(share.to, share.grant.holder, share.grant.label),
    ):
        raise UsageError(f'The block "{share.grant.label}" was not shared with "{share.to}".')


def forget_place(db: Database, place: str, now: float) -> list[str]:
    """Delete a conversation's blocks, and what it appended to lasting ones.

    Gives the lasting blocks that were rewritten since, and so may still hold some of it.
    """
    db.query("DELETE FROM blocks WHERE place = ?", place)
    review = []
    for block, holder, label, first in db.query(
        "SELECT id, holder, label, min(w.revision) FROM block_writes w JOIN blocks ON id = block "
        "WHERE made_in = ? GROUP BY id ORDER BY id",
        place,
    ):
        db.query("DELETE FROM passages WHERE block = ? AND appended_in = ?", block, place)
        revision = db.value(
            "UPDATE blocks SET revision = revision + 1, size = (SELECT coalesce(sum(length(text) "
            "+ 1) - 1, 0) FROM passages WHERE block = ?1) WHERE id = ?1 RETURNING revision",
            block,
        )
        rewritten = "SELECT 1 FROM block_writes WHERE block = ? AND revision >= ? AND action = ?"
        if db.value(rewritten, block, first, "replace"):
            review.append(f"{label} ({holder})")
        db.query(
            "INSERT INTO block_writes VALUES (?, ?, 'forget', '', '', ?, '', '')",
            *(block, revision, now),
        )
    db.query("DELETE FROM block_writes WHERE made_in = ?", place)
    db.purge_search_index()
    return review


HANDLERS: dict[type, Callable[[Database, Any], Any]] = {
    op.ReadBlocks: lambda db, read: [_read_block(db, grant, read) for grant in read.grants],
    op.SearchBlocks: _search,
    op.WriteBlock: _write,
    op.ReadGrants: _read_grants,
    op.ReadWrites: _read_writes,
    op.ReadShares: _read_shares,
    op.Share: _share,
    op.Unshare: _unshare,
}
