"""Telling a hook or a webhook that a run has begun to wait for a person, at least once.

A run's row says which of its waits has been announced, and that is written after the delivery.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

import msgspec

from covey._errors import UsageError, describe
from covey._runtime import Pending, RunRecord, RunService, StoreUnavailable, backoff, digest
from covey._runtime import operations as op
from covey._serve.callers import owner_of
from covey._serve.hooks import call_hook

_log = logging.getLogger("covey")

_POLL_SECONDS = 1
_DELIVERY_SECONDS = 30
_AT_ONCE = 20


class Wait(msgspec.Struct, frozen=True):
    """A run has begun to wait for a person. A webhook gets this as JSON.

    Attributes:
        id: The same if this is delivered again.
        run_id: The run's full id, as an operator names it.
        group: Its group's name.
        conversation: Its conversation, if it has one.
        caller: The name of the `Caller` who owns the run, if any.
        pending: What it waits for.
    """

    id: str
    run_id: str
    group: str
    conversation: str | None
    caller: str | None
    pending: tuple[Pending, ...]


Deliver = Callable[[Wait], Awaitable[Any]]


def make_deliver(on_wait: Callable[[Wait], Any] | str) -> Deliver:
    """Raises `UsageError` unless it is a function or a URL."""
    if callable(on_wait):
        return lambda wait: call_hook(on_wait, wait)
    if not (isinstance(on_wait, str) and on_wait.startswith(("http://", "https://"))):
        raise UsageError("on_wait must be a function, or a URL that starts with http(s)://.")
    return lambda wait: _post(on_wait, wait)


async def _post(url: str, wait: Wait) -> None:
    import httpx2

    # Any other part of a webhook's URL may be its secret.
    host = urlsplit(url).hostname
    headers = {"Content-Type": "application/json", "Idempotency-Key": wait.id}
    async with httpx2.AsyncClient(timeout=_DELIVERY_SECONDS) as client:
        try:
            reply = await client.post(url, content=msgspec.json.encode(wait), headers=headers)
        except httpx2.HTTPError as error:
            raise ConnectionError(f"{host}: {type(error).__name__}") from None
    if not reply.is_success:
        raise ConnectionError(f"{host} answered {reply.status_code}")


class Announcer:
    """For one group. A delivery that fails is tried again for as long as its run waits."""

    def __init__(self, store: RunService, group: str, deliver: Deliver) -> None:
        self.news = asyncio.Event()
        self._store = store
        self._group = group
        self._deliver = deliver
        # For each run whose delivery has failed: how often, and when to try again.
        self._retries: dict[str, tuple[int, float]] = {}

    async def watch(self) -> None:
        while True:
            self.news.clear()
            with contextlib.suppress(StoreUnavailable):
                await self._announce_all()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.news.wait(), _POLL_SECONDS)

    async def _announce_all(self) -> None:
        page, owed = op.ListRuns(self._group, limit=_AT_ONCE, unannounced=True), set[str]()
        while records := await self._store.apply(page):
            page = msgspec.structs.replace(page, before=records[-1].number)
            owed.update(record.id for record in records)
            delivered = await asyncio.gather(*map(self._announce, records))
            for record in itertools.compress(records, delivered):
                await self._store.apply(op.MarkAnnounced(record.id, record.epoch))
        self._retries = {key: retry for key, retry in self._retries.items() if key in owed}

    async def _announce(self, record: RunRecord) -> bool:
        failures, due = self._retries.get(record.id, (0, 0))
        if time.monotonic() < due:
            return False
        pending = record.outcome.pending if record.outcome else ()
        name = digest(repr([record.id, record.epoch]))
        about = record.id, record.group, record.conversation, owner_of(record.id)
        try:
            async with asyncio.timeout(_DELIVERY_SECONDS):
                await self._deliver(Wait(name, *about, pending))
        except Exception as error:
            pause = backoff(failures + 1)
            self._retries[record.id] = failures + 1, time.monotonic() + pause
            said = describe(error)
            _log.warning('on_wait, run "%s": %s; trying again in %g s.', record.id, said, pause)
            return False
        return True
