"""A source's bounded queue, kept in the store together with its cursor.

An item's run id comes from its identity, so one that is met again finds its run and starts none.
"""

import asyncio
import logging
import re
from typing import Any, Literal

import msgspec

from covey._config.sources import Source
from covey._runtime import records
from covey._runtime.driver import Request
from covey._runtime.store import Store
from covey._runtime.turn import digest

_log = logging.getLogger("covey")

# Before a group's name, the queue of requests that wait for their turn in a conversation.
ASKED = "\nasked of "

Fate = Literal["queued", "duplicate", "dropped"]
_WHEN_FULL = {
    "wait": "new items must wait",
    "drop_oldest": "it drops the oldest",
    "drop_newest": "it drops the newest",
}
_COLUMNS = "source, run, conversation, message, facts"


class Item(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`cursor` is where the source is to go on from, once this item is safe."""

    id: str | int
    text: str
    cursor: Any = None
    facts: dict[str, Any] = {}
    conversation: str | None = None


def backlog(store: Store, source: str) -> tuple[int, int]:
    """How many items are queued or running, and how many were ever dropped."""
    [(queued, dropped)] = store.query(
        "SELECT count(*), (SELECT dropped FROM sources WHERE name = ?1) FROM inbox "
        "WHERE source = ?1",
        source,
    )
    return queued, dropped or 0


def enqueue(store: Store, source: str, request: Request) -> None:
    store.query(
        f"INSERT OR IGNORE INTO inbox ({_COLUMNS}) VALUES (?, ?, ?, ?, ?)",
        *(source, request.run_id, request.conversation, request.message),
        msgspec.json.encode(request.facts or {}),
    )


def _select(store: Store, condition: str, *values: Any) -> list[tuple[str, Request]]:
    rows = store.query(f"SELECT {_COLUMNS} FROM inbox WHERE {condition}", *values)
    decode = msgspec.json.decode
    return [
        (source, Request(message=text, run_id=id, conversation=conversation, facts=decode(facts)))
        for source, id, conversation, text, facts in rows
    ]


def find(store: Store, run_id: str) -> tuple[str, Request] | None:
    return next(iter(_select(store, "run = ?", run_id)), None)


def queued(store: Store, prefix: str) -> list[tuple[str, Request]]:
    return _select(store, "instr(source, ?) = 1 ORDER BY number", prefix)


def sources_with_items(store: Store) -> list[str]:
    names = store.query("SELECT DISTINCT source FROM inbox")
    return [name for (name,) in names if not name.startswith(ASKED)]


def remove(store: Store, run_id: str) -> None:
    store.query("DELETE FROM inbox WHERE run = ?", run_id)


class Inbox:
    def __init__(self, store: Store, source: Source) -> None:
        self.source = source
        self._store = store
        self._taken: set[str] = set()
        self._arrived, self._room = asyncio.Event(), asyncio.Event()
        self._told_full = False
        store.query("INSERT OR IGNORE INTO sources (name) VALUES (?)", source.name)

    @property
    def cursor(self) -> Any:
        [(saved,)] = self._store.query(
            "SELECT cursor FROM sources WHERE name = ?", self.source.name
        )
        return saved and msgspec.json.decode(saved)

    def advance(self, cursor: Any) -> None:
        if cursor is not None:
            saved = msgspec.json.encode(cursor)
            self._store.query(
                "UPDATE sources SET cursor = ? WHERE name = ?", saved, self.source.name
            )

    def run_id(self, item: Item) -> str:
        name = re.sub(r"\W+", "-", self.source.name).strip("-").casefold()[:30]
        return f"{name}-{digest(repr([self.source.name, str(item.id)]), 12)}"

    async def put(self, item: Item) -> Fate:
        while (fate := self.offer(item)) is None:
            self._room.clear()
            await self._room.wait()
        await asyncio.sleep(0)
        return fate

    def offer(self, item: Item) -> Fate | None:
        """`None` if the item must wait for a place."""
        store, source, run_id = self._store, self.source, self.run_id(item)
        with store.transaction():
            fate: Fate = "duplicate"
            if not self._was_met(run_id):
                if (room := self._make_room()) is None:
                    return None
                fate = "queued" if room else "dropped"
            if fate == "queued":
                request = Request(
                    message=item.text,
                    run_id=run_id,
                    conversation=item.conversation or source.conversation,
                    facts={**item.facts, "source": source.name},
                )
                enqueue(store, source.name, request)
            self.advance(item.cursor)
        self._arrived.set()
        return fate

    def _was_met(self, run_id: str) -> bool:
        known = "SELECT 1 FROM inbox WHERE run = ?1 UNION ALL SELECT 1 FROM runs WHERE id = ?1"
        return bool(self._store.query(known, run_id)) or records.is_retired(self._store, run_id)

    def _make_room(self) -> bool | None:
        """Whether a new item gets a place; `None` if it must wait for one."""
        store, source = self._store, self.source
        [(count, oldest)] = store.query(
            "SELECT count(*), min(number) FROM inbox WHERE source = ? "
            "AND run NOT IN (SELECT value FROM json_each(?)) "
            "AND NOT EXISTS (SELECT 1 FROM runs WHERE id = inbox.run)",
            *(source.name, msgspec.json.encode(self._taken).decode()),
        )
        if count < source.queue_size:
            self._told_full = self._told_full and count > source.queue_size // 2
            return True
        if not self._told_full:
            self._told_full = True
            size, does = source.queue_size, _WHEN_FULL[source.when_full]
            _log.warning("%s: its queue of %d is full, so %s.", source.name, size, does)
        if source.when_full == "wait":
            return None
        store.query("UPDATE sources SET dropped = dropped + 1 WHERE name = ?", source.name)
        if source.when_full == "drop_oldest":
            store.query("DELETE FROM inbox WHERE number = ?", oldest)
        return source.when_full == "drop_oldest"

    async def take(self) -> Request:
        """The oldest item that nobody has. It stays in the store until it is removed."""
        while True:
            first = "source = ? ORDER BY number LIMIT ?"
            for _, request in _select(self._store, first, self.source.name, len(self._taken) + 1):
                if request.run_id and request.run_id not in self._taken:
                    self._taken.add(request.run_id)
                    self._room.set()
                    return request
            self._arrived.clear()
            self._room.set()
            await self._arrived.wait()

    def done(self, run_id: str) -> None:
        self._taken.discard(run_id)
