"""A source's bounded queue, kept in the store together with its cursor.

An item's run id comes from its identity, so one that is met again finds its run and starts none.
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

import msgspec

from covey._config.sources import Source
from covey._errors import UsageError
from covey._runtime import PATIENCE, RunRequest, RunService, StoreUnavailable, backoff, digest
from covey._runtime import operations as op

T = TypeVar("T")

_log = logging.getLogger("covey")

# With a group's name added: the queue of requests that wait for their turn in a conversation.
# Stores hold this text.
REQUEST_QUEUE = "\nasked of "

OfferStatus = Literal["queued", "duplicate", "dropped"]
_STATUS_OF_RESULT: dict[op.OfferResult, OfferStatus | None] = {
    "queued": "queued",
    "duplicate": "duplicate",
    "full": None,
    "dropped_oldest": "queued",
    "dropped_newest": "dropped",
}
_WHEN_FULL = {
    "wait": "new items must wait",
    "drop_oldest": "it drops the oldest",
    "drop_newest": "it drops the newest",
}
_WARN_EVERY_SECONDS = 60
_LONGEST_PAUSE = 2
_POLL_SECONDS = 0.5


class Item(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`cursor` is where the source is to go on from, once this item is safe."""

    id: str | int
    text: str
    cursor: Any = None
    facts: dict[str, Any] = {}
    conversation: str | None = None


def request_for(run: op.QueuedRun) -> RunRequest:
    return RunRequest(
        message=run.message,
        run_id=run.id,
        conversation=run.conversation,
        facts=run.facts,
        files=run.files or None,
        files_are_stored=True,
    )


def queued_run(queue: str, request: RunRequest) -> op.QueuedRun:
    run_id, message = request.run_id or "", request.message or ""
    given = dict(request.facts or {}), tuple(request.files or ())
    return op.QueuedRun(queue, run_id, request.conversation, message, *given)


async def retrying_the_store(call: Callable[[], Awaitable[T]]) -> T:
    """For work that no client waits for: try again for as long as the store is unavailable."""
    failures = 0
    while True:
        try:
            return await call()
        except StoreUnavailable as error:
            if (failures := failures + 1) == 1:
                _log.warning("%s. Trying again until it clears.", error)
        await asyncio.sleep(min(backoff(failures), _LONGEST_PAUSE))


class Inbox:
    """Any server may offer items. One at a time reads the source and takes them, after `load`."""

    def __init__(self, store: RunService, source: Source) -> None:
        self.source = source
        self.cursor: Any = None
        self._store = store
        self._taken: set[str] = set()
        self._arrived, self._room = asyncio.Event(), asyncio.Event()
        self._taking = asyncio.Lock()
        # An item must not be dropped as the oldest that waits while it is being taken.
        self._changing = asyncio.Lock()
        self._warned_at: float | None = None

    async def load(self) -> None:
        self._taken.clear()
        self.cursor = await self._store.apply(op.ReadCursor(self.source.name))

    async def advance(self, cursor: Any) -> None:
        if cursor is not None:
            write = op.WriteCursor(self.source.name, cursor)
            await retrying_the_store(lambda: self._store.apply(write))
            self._remember(cursor)

    def _remember(self, cursor: Any) -> None:
        """As a restart would find it."""
        self.cursor = msgspec.json.decode(msgspec.json.encode(cursor))

    def run_id(self, item: Item) -> str:
        name = re.sub(r"\W+", "-", self.source.name).strip("-").casefold()[:30]
        return f"{name}-{digest(repr([self.source.name, str(item.id)]), 12)}"

    async def put(self, item: Item) -> OfferStatus:
        """Wait for a place. An item that could never run is left out, so that the rest can."""
        try:
            self._as_run(item)
        except UsageError as error:
            _log.warning("%s: the item %.60r is left out: %s", self.source.name, item.id, error)
            await self.advance(item.cursor)
            return "dropped"
        while True:
            self._room.clear()
            if status := await retrying_the_store(lambda: self.offer(item)):
                await asyncio.sleep(0)
                return status
            await self._room.wait()

    def _as_run(self, item: Item) -> op.QueuedRun:
        name, conversation = self.source.name, item.conversation or self.source.conversation
        facts = {**item.facts, "source": name}
        run = op.QueuedRun(name, self.run_id(item), conversation, item.text, facts)
        request = request_for(run)
        request.check()
        request.check_size()
        return run

    async def offer(self, item: Item, patience: float = PATIENCE) -> OfferStatus | None:
        """`None` if the item must wait for a place."""
        source, run = self.source, self._as_run(item)
        async with self._changing:
            offer = op.OfferItem(
                run, item.cursor, source.queue_size, source.when_full, [*self._taken]
            )
            result = await self._store.apply(offer, patience=patience)
        if result not in ("queued", "duplicate"):
            self._warn_that_it_is_full()
        if result != "full" and item.cursor is not None:
            self._remember(item.cursor)
        self._arrived.set()
        return _STATUS_OF_RESULT[result]

    def _warn_that_it_is_full(self) -> None:
        now, source = asyncio.get_running_loop().time(), self.source
        if self._warned_at is None or now - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = now
            does = _WHEN_FULL[source.when_full]
            _log.warning(
                "%s: its queue of %d is full, so %s.", source.name, source.queue_size, does
            )

    async def take(self) -> op.QueuedRun:
        """The oldest item that nobody has. It stays in the store until it is dequeued."""
        async with self._taking:
            while True:
                self._arrived.clear()
                run = await retrying_the_store(self._take_next)
                self._room.set()
                if run is not None:
                    return run
                with contextlib.suppress(TimeoutError):  # another server may have queued one
                    await asyncio.wait_for(self._arrived.wait(), _POLL_SECONDS)

    async def _take_next(self) -> op.QueuedRun | None:
        async with self._changing:
            taken = set(self._taken)
            first = await self._store.apply(op.ReadQueue(self.source.name, len(taken) + 1))
            run = next((each for each in first if each.id not in taken), None)
            if run is not None:
                self._taken.add(run.id)
            return run

    def done(self, run_id: str) -> None:
        self._taken.discard(run_id)
