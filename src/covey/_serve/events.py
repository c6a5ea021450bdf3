"""The events of served runs, kept in the store so that a reader can come back for the rest."""

import asyncio
import json
import logging
from typing import Any

import msgspec

from covey._runtime import stream
from covey._runtime.store import Store, StoreError

_log = logging.getLogger("covey")

_GATHER_SECONDS = 0.05
_PAGE = 500


def _as_json(event: stream.GroupEvent) -> str:
    changes: dict[str, Any] = {}
    if isinstance(event, stream.Complete):
        changes["result"] = event.result.to_dict()
    elif isinstance(event, stream.AgentCompleted):
        changes["response"] = {"agent": event.response.agent, "text": event.response.text}
    return json.dumps(msgspec.to_builtins(msgspec.structs.replace(event, **changes)))


class EventLog:
    """A reader gets only what is stored, so an event's number means the same after a restart."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unwritten: list[tuple[str, str]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._readers: dict[str, set[asyncio.Event]] = {}

    def add(self, run_id: str, event: stream.GroupEvent) -> None:
        self._unwritten.append((run_id, _as_json(event)))
        # The pieces of a reply are too many to commit one by one.
        if not isinstance(event, stream.TextChunk | stream.ReasoningChunk):
            self._write()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._write)

    def _write(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        try:
            with self._store.transaction():
                for row in self._unwritten:
                    self._store.query("INSERT INTO events (run, data) VALUES (?, ?)", *row)
        except StoreError as error:
            # Raised here, it would look like a member's failure. The run's own write will stop it.
            _log.debug("events are held back: %s", error)
            return
        for run_id, _ in self._unwritten:
            self.wake(run_id)
        self._unwritten.clear()

    def after(self, run_id: str, number: int) -> list[tuple[int, str]]:
        return self._store.query(
            "SELECT number, data FROM events WHERE run = ? AND number > ? ORDER BY number LIMIT ?",
            *(run_id, number, _PAGE),
        )

    def last(self, run_id: str) -> tuple[int, dict[str, Any]]:
        rows = self._store.query(
            "SELECT number, data FROM events WHERE run = ? ORDER BY number DESC LIMIT 1", run_id
        )
        return (rows[0][0], json.loads(rows[0][1])) if rows else (0, {})

    def wake(self, run_id: str) -> None:
        for reader in self._readers.get(run_id, ()):
            reader.set()

    async def wait(self, run_id: str, seconds: float) -> None:
        """Until there is news of this run, or for `seconds`."""
        readers = self._readers.setdefault(run_id, set())
        readers.add(news := asyncio.Event())
        timer = asyncio.get_running_loop().call_later(seconds, news.set)
        try:
            await news.wait()
        finally:
            timer.cancel()
            readers.discard(news)
            if not readers:
                del self._readers[run_id]
