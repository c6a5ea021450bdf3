"""Operations on what runs share: conversations, pattern state and at-most-once claims.

Each is a plain value, so that it can be applied here or sent to wherever the data lives. One is
always committed together with the journal entry that records it.
"""

import hashlib
from typing import Any, Protocol, TypeVar

import msgspec

from covey._runtime.messages import Message
from covey._runtime.store import Store

T_co = TypeVar("T_co", covariant=True)

# A metric is a piece of a group's state whose name starts with this.
METRIC = "metric."

_decode_messages = msgspec.json.Decoder(tuple[Message, ...]).decode


class Operation(Protocol[T_co]):
    def apply(self, store: Store) -> T_co: ...


class Passage(msgspec.Struct, frozen=True):
    """Messages that belong together, which all members see or only one."""

    messages: tuple[Message, ...]
    private_to: str | None = None


class AppendHistory(msgspec.Struct, frozen=True):
    team: str
    conversation: str
    run: str
    passages: list[Passage]

    def apply(self, store: Store) -> None:
        for passage in self.passages:
            store.query(
                "INSERT INTO messages (team, conversation, private_to, run, messages) "
                "VALUES (?, ?, ?, ?, ?)",
                *(self.team, self.conversation, passage.private_to, self.run),
                msgspec.json.encode(passage.messages),
            )


class ReadHistory(msgspec.Struct, frozen=True):
    """The last `window` public passages up to `until`, and the private ones among them."""

    team: str
    conversation: str
    until: int
    window: int

    def apply(self, store: Store) -> list[Passage]:
        where = "team = ?1 AND conversation = ?2 AND number <= ?3"
        rows = store.query(
            f"SELECT messages, private_to FROM messages WHERE {where} AND number > coalesce("
            f"(SELECT number FROM messages WHERE {where} AND private_to IS NULL "
            "ORDER BY number DESC LIMIT 1 OFFSET ?4), 0) ORDER BY number",
            *(self.team, self.conversation, self.until, self.window),
        )
        return [Passage(_decode_messages(messages), owner) for messages, owner in rows]


def end_of_history(store: Store) -> int:
    return int(store.query("SELECT coalesce(max(number), 0) FROM messages")[0][0])


class ReadState(msgspec.Struct, frozen=True):
    """Gives the revision and the value. Revision 0 means that it was never written."""

    team: str
    holder: str
    name: str

    def apply(self, store: Store) -> tuple[int, Any]:
        rows = store.query(
            "SELECT revision, value FROM state WHERE team = ? AND holder = ? AND name = ?",
            *(self.team, self.holder, self.name),
        )
        return (rows[0][0], msgspec.json.decode(rows[0][1])) if rows else (0, None)


class ReadLastingState(msgspec.Struct, frozen=True):
    """All of a group's state that belongs to no one run or conversation."""

    team: str

    def apply(self, store: Store) -> dict[str, Any]:
        lasting = "SELECT name, value FROM state WHERE team = ? AND holder = 'store'"
        return {name: msgspec.json.decode(value) for name, value in store.query(lasting, self.team)}


class WriteState(msgspec.Struct, frozen=True):
    """Gives the new revision, or `None` if the value is no longer at revision `expected`."""

    team: str
    holder: str
    name: str
    value: Any
    expected: int | None = None

    def apply(self, store: Store) -> int | None:
        rows = store.query(
            "INSERT INTO state VALUES (?, ?, ?, 1, ?) ON CONFLICT DO UPDATE "
            "SET revision = revision + 1, value = excluded.value "
            "WHERE coalesce(revision = ?, 1) RETURNING revision",
            *(self.team, self.holder, self.name, msgspec.json.encode(self.value), self.expected),
        )
        return rows[0][0] if rows else None


class Claim(msgspec.Struct, frozen=True):
    """Book one use of a tool. Gives the other run that already made it, if one did."""

    holder: str
    tool: str
    use: bytes
    effect: str
    run: str
    exclusive: bool

    def apply(self, store: Store) -> str | None:
        # Claims outlive their runs, so they keep a digest and not the customer's data.
        use = hashlib.sha256(self.use).hexdigest()
        others = store.query(
            "SELECT run FROM claims WHERE holder = ? AND tool = ? AND use = ? AND effect != ? "
            "AND run != ? LIMIT 1",
            *(self.holder, self.tool, use, self.effect, self.run),
        )
        if not (others and self.exclusive):
            store.query(
                "INSERT OR IGNORE INTO claims VALUES (?, ?, ?, ?, ?)",
                *(self.holder, self.tool, use, self.effect, self.run),
            )
        return others[0][0] if others else None


class ReleaseClaim(msgspec.Struct, frozen=True):
    effect: str

    def apply(self, store: Store) -> None:
        store.query("DELETE FROM claims WHERE effect = ?", self.effect)
