"""The events of served runs, kept in the store so that a reader can come back for the rest."""

import asyncio
import contextlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from covey._runtime import RunService, StoreError, StoreUnavailable, events
from covey._runtime import operations as op

_log = logging.getLogger("covey")

# Events are too many to commit one by one, so each write is followed by this pause.
_GATHER_SECONDS = 0.02
# A reader holds one page at a time, however slowly it reads.
_PAGE, _PAGE_CHARACTERS = 500, 250_000


def _as_json(event: events.GroupEvent) -> str:
    changes: dict[str, Any] = {}
    if isinstance(event, events.Complete):
        changes["result"] = event.result.to_dict()
    elif isinstance(event, events.AgentCompleted):
        changes["response"] = {"agent": event.response.agent, "text": event.response.text}
    return json.dumps(msgspec.to_builtins(msgspec.structs.replace(event, **changes)))


class EventLog:
    """A reader gets only what is stored, so an event's number means the same after a restart.

    Events wait in memory while the store is unavailable. Their runs pause too, which bounds that.
    """

    def __init__(self, store: RunService, *, runs_are_elsewhere: bool) -> None:
        self._store = store
        self._runs_are_elsewhere = runs_are_elsewhere
        self._unwritten: list[tuple[str, str]] = []
        self._unwritten_of = Counter[str]()
        self._readers: dict[str, set[asyncio.Event]] = {}
        self.writer: asyncio.Task[None] | None = None

    def add(self, run_id: str, event: events.GroupEvent) -> None:
        self._unwritten.append((run_id, _as_json(event)))
        self._unwritten_of[run_id] += 1
        if self.writer is None:
            self.writer = asyncio.create_task(self._write())

    def has_unwritten(self, run_id: str) -> bool:
        return run_id in self._unwritten_of

    async def _write(self) -> None:
        while batch := self._unwritten.copy():
            try:
                append = op.AppendEvents(batch, self._runs_are_elsewhere)
                await self._store.apply(append, patience=0)
            except StoreUnavailable:
                await asyncio.sleep(_GATHER_SECONDS)
                continue
            except StoreError as error:  # the runs' own writes will stop them, and say why
                _log.debug("events are dropped: %s", error)
            del self._unwritten[: len(batch)]
            written = Counter(run_id for run_id, _ in batch)
            self._unwritten_of -= written
            for run_id in written:
                self.wake(run_id)
            await asyncio.sleep(_GATHER_SECONDS)
        self.writer = None

    async def after(self, run_id: str, number: int) -> list[tuple[int, str]]:
        return await self._store.apply(op.ReadEvents(run_id, number, _PAGE, _PAGE_CHARACTERS))

    async def last(self, run_id: str) -> tuple[int, dict[str, Any]]:
        found = await self._store.apply(op.ReadLastEvent(run_id))
        return (found[0], json.loads(found[1])) if found else (0, {})

    def wake(self, run_id: str) -> None:
        for reader in self._readers.get(run_id, ()):
            reader.set()

    @contextlib.contextmanager
    def listening(self, run_id: str) -> Iterator[asyncio.Event]:
        """Gives a flag that is set whenever there is news of this run."""
        readers = self._readers.setdefault(run_id, set())
        readers.add(news := asyncio.Event())
        try:
            yield news
        finally:
            readers.discard(news)
            if not readers:
                del self._readers[run_id]
