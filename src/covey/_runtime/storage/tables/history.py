"""Conversations' histories. A row is one passage, and never changes once it is written."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._runtime.definitions.messages import Cut, Message, Passage
from covey._runtime.definitions.tokens import shortened
from covey._runtime.storage import operations as op
from covey._runtime.storage.tables.database import ALL, Database

_OF_CONVERSATION = "team = ?1 AND conversation = ?2"
_TOKENS_WITHOUT_ROOM = 500
_decode_messages = msgspec.json.Decoder(tuple[Message, ...]).decode
_decode_rows = msgspec.json.Decoder(list[tuple[Message, ...]]).decode
_decode_cut = msgspec.json.Decoder(Cut).decode


def append(db: Database, new: op.AppendHistory) -> None:
    for passage in new.passages:
        db.query(
            "INSERT INTO messages (team, conversation, private_to, run, kind, tag, messages) "
            "VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            *(new.group, new.conversation, passage.private_to, new.run, passage.kind, passage.tag),
            msgspec.json.encode(passage.cut or passage.messages),
        )


def _read(db: Database, read: op.ReadHistory) -> list[Passage]:
    where = f"{_OF_CONVERSATION} AND number <= ?3"
    rows = db.query(
        f"SELECT messages, private_to, kind, number FROM messages WHERE {where} AND number > "
        f"coalesce((SELECT number FROM messages WHERE {where} AND private_to IS NULL "
        "ORDER BY number DESC LIMIT 1 OFFSET ?4), 0) "
        "AND (kind IS NULL OR kind != 'cut') ORDER BY number",
        *(read.group, read.conversation, read.until, min(read.window, ALL)),
    )
    if not rows:
        return []
    cuts = _latest_cuts(db, read)
    if read.room is not None:
        rows = _within(rows, read.room)
    # One call to decode them all takes half the time of a call for each.
    decoded = _decode_rows(b"[%b]" % b",".join([row[0] for row in rows]))
    return cuts + [
        Passage(messages, row[1], row[2], None, None, row[3])
        for messages, row in zip(decoded, rows, strict=True)
    ]


def _within(rows: list[Any], room: int) -> list[Any]:
    """The newest stay whole. Of the rest, private ones are dropped and public ones shortened."""
    kept = []
    for data, owner, *rest in reversed(rows):
        if len(data) <= room:
            room -= len(data)
            kept.append((data, owner, *rest))
        elif owner is None:
            messages = _decode_messages(data)
            short = [replace(m, text=shortened(m.text, _TOKENS_WITHOUT_ROOM)) for m in messages]
            kept.append((msgspec.json.encode(short), owner, *rest))
    return kept[::-1]


def _latest_cuts(db: Database, read: op.ReadHistory) -> list[Passage]:
    """From member to member down the index, so that it takes no longer as cuts add up."""
    cuts: list[Passage] = []
    # With a bare `number`, SQLite may choose the index of all the conversation's messages.
    while rows := db.query(
        f"SELECT private_to, messages FROM messages WHERE kind = 'cut' AND {_OF_CONVERSATION} "
        "AND number + 0 <= ?3 AND private_to > ?4 ORDER BY private_to, number DESC LIMIT 1",
        *(read.group, read.conversation, read.until, cuts[-1].private_to if cuts else ""),
    ):
        cuts.append(Passage((), rows[0][0], "cut", None, _decode_cut(rows[0][1])))
    return cuts


def _read_transcript(db: Database, read: op.ReadTranscript) -> list[Message]:
    rows = db.query(
        f"SELECT messages FROM messages WHERE {_OF_CONVERSATION} AND private_to IS NULL "
        "AND coalesce(kind, '') != 'aside' ORDER BY number DESC LIMIT ?3",
        *(read.group, read.conversation, ALL if read.latest is None else min(read.latest, ALL)),
    )
    return [message for (data,) in reversed(rows) for message in _decode_messages(data)]


def forget(db: Database, conversation: str) -> int:
    """Gives how many passages of messages there were."""
    kinds = db.query("DELETE FROM messages WHERE conversation = ? RETURNING kind", conversation)
    return sum(kind != "cut" for (kind,) in kinds)


def drop_older_messages(db: Database) -> bool:
    """Delete the older half of all messages. False if there were too few."""
    count = db.value("SELECT count(*) FROM messages")
    oldest = "SELECT number FROM messages ORDER BY number LIMIT ?"
    db.query(f"DELETE FROM messages WHERE number IN ({oldest})", count // 2)
    return bool(count >= 2)


HANDLERS: dict[type, Callable[[Database, Any], Any]] = {
    op.AppendHistory: append,
    op.ReadHistory: _read,
    op.ReadTranscript: _read_transcript,
}
