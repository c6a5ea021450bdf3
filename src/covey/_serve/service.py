"""What `covey serve` runs: it owns the groups, starts their runs, and stops cleanly."""

import asyncio
import contextlib
import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from covey._config.project import Project
from covey._config.sources import BlueskyFeed, FileFeed
from covey._errors import UsageError, describe, missing_extra
from covey._patterns.sleeptime.pattern import Sleeptime
from covey._runtime import records, stream
from covey._runtime.driver import Request, drive
from covey._runtime.group import Group
from covey._runtime.limits import backoff
from covey._runtime.result import Result
from covey._runtime.store import Store, StoreError
from covey._serve.bluesky import read_bluesky
from covey._serve.following import read_file
from covey._serve.generators import read_generator
from covey._serve.inbox import Inbox

_log = logging.getLogger("covey")


class Service:
    """`on_result` hears of every run that stops. `origin` is recorded with each new run."""

    def __init__(
        self,
        project: Project,
        *,
        grace: float = 10,
        origin: dict[str, str] | None = None,
        on_result: Callable[[Group, Result], None] | None = None,
    ) -> None:
        self.project = project
        self.store = Store(project.store)
        self.inboxes = {name: Inbox(self.store, source) for name, source in project.sources.items()}
        self._watchers = {
            name: group.pattern._watcher(group, None)
            for name, group in project.groups.items()
            if isinstance(group.pattern, Sleeptime)
        }
        feeds = [source.feed for source in project.sources.values()]
        if any(isinstance(feed, BlueskyFeed) for feed in feeds):
            if importlib.util.find_spec("websockets") is None:
                raise missing_extra("serve", "A Bluesky source")
        config = os.path.relpath(project.file.resolve(), project.store.parent.resolve())
        self._origin = {"config": config, **(origin or {})}
        self._grace = grace
        self._on_result = on_result
        self._runs: dict[asyncio.Task[Result], None] = {}
        self._stopping = False

    @property
    def watched(self) -> list[str]:
        """The groups that have a timer."""
        return list(self._watchers)

    def start(
        self, target: str, request: Request, listener: stream.Listener | None = None
    ) -> asyncio.Future[Result]:
        """Run a group or an agent. The run is the service's: giving up on this does not end it."""
        if self._stopping:
            raise UsageError("The service is stopping, and starts no more runs.")
        group = self.project.group(target)
        request.origin = {**self._origin, "group": target}

        async def run() -> Result:
            result = await drive(group, group._world, request, listener)
            if self._on_result is not None:
                self._on_result(group, result)
            return result

        task = asyncio.create_task(run())
        self._runs[task] = None
        task.add_done_callback(self._runs.pop)
        return asyncio.shield(task)

    async def serve(
        self, *also: Coroutine[Any, Any, None], on_ready: Callable[[], None] | None = None
    ) -> None:
        """Run the timers, the sources and `also`, until this is cancelled or one of them fails.

        Runs under way then get `grace` seconds. Those cut short go on at the next start.
        """
        with self._alone():
            jobs = [*also, *self._jobs()]
            tasks = [asyncio.create_task(job) for job in jobs]
            try:
                if on_ready is not None:
                    on_ready()
                await asyncio.gather(*tasks)
                await asyncio.Event().wait()
            finally:
                self._stopping = True
                for task in tasks:
                    task.cancel()
                if self._runs:
                    await asyncio.wait(list(self._runs), timeout=self._grace)
                for run in self._runs:
                    run.cancel()
                if left := [*tasks, *self._runs]:
                    await asyncio.wait(left, timeout=2)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self.store.locks.try_take("serve"):
            raise UsageError(f"{self.store.path}: another `covey serve` is using this store.")
        try:
            yield
        finally:
            self.store.locks.release("serve")

    def _jobs(self) -> Iterator[Coroutine[Any, Any, None]]:
        for name, watcher in self._watchers.items():
            yield watcher.watch(functools.partial(self.start, name))
        for inbox in self.inboxes.values():
            yield self._read(inbox)
            yield from (self._work(inbox) for _ in range(inbox.source.concurrency))

    async def _read(self, inbox: Inbox) -> None:
        """A source that breaks off is opened again from its cursor, after a growing wait."""
        feed, failures = inbox.source.feed, 0
        while True:
            before = inbox.cursor
            try:
                if isinstance(feed, BlueskyFeed):
                    return await read_bluesky(feed, inbox)
                if isinstance(feed, FileFeed):
                    return await read_file(feed, inbox)
                return await read_generator(feed, inbox)
            except StoreError:
                raise
            except Exception as error:
                failures = failures + 1 if inbox.cursor == before else 1
                await _wait_after(inbox, error, failures)

    async def _work(self, inbox: Inbox) -> None:
        while True:
            request = await inbox.take()
            run_id, failures = request.run_id or "", 0
            while self._is_owed(run_id):
                try:
                    await self.start(inbox.source.target, request)
                except UsageError as error:
                    if records.find_run(self.store, run_id) is None:
                        # It could not begin, say for want of a key, and keeps its place.
                        await _wait_after(inbox, error, failures := failures + 1)
                        continue
                    _log.warning("%s: %s", inbox.source.name, error)
                break
            inbox.done(run_id)

    def _is_owed(self, run_id: str) -> bool:
        record = records.find_run(self.store, run_id)
        return record.status == "running" if record else not records.is_retired(self.store, run_id)


async def _wait_after(inbox: Inbox, error: Exception, failures: int) -> None:
    wait = backoff(failures)
    _log.warning("%s: %s; trying again in %g s.", inbox.source.name, describe(error), wait)
    await asyncio.sleep(wait)
