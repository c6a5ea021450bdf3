"""A server's life cycle: resume unfinished runs, run the timers and sources, and stop cleanly.

Any number of servers may share a store. Each job runs on one of them, and the others stand by.
"""

import asyncio
import contextlib
import functools
import importlib.util
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from covey._config.sources import BlueskyFeed, FileFeed, PythonFeed, WebhookFeed
from covey._errors import UsageError, missing_extra
from covey._patterns.sleeptime.pattern import Sleeptime
from covey._patterns.sleeptime.watcher import Watcher
from covey._runtime import StoreError, StoreUnavailable, Taken
from covey._serve.announcing import Announcer, Deliver
from covey._serve.bluesky_source import read_bluesky
from covey._serve.drives import Drives, RunStop, back_off, wait_for_all
from covey._serve.expiry import Expiry, shortest_timeout
from covey._serve.file_source import read_file
from covey._serve.generator_source import read_generator
from covey._serve.inbox import Inbox
from covey._serve.served import Served
from covey._serve.takeover import Takeover

Job = Callable[[], Coroutine[Any, Any, None]]

_STANDBY_SECONDS = 1
# Once the runs have stopped, the time for last replies and events to go out. It is part of grace.
_FLUSH_SECONDS = 0.5


class Server:
    """It lives on one event loop, and serves once."""

    def __init__(
        self,
        served: Served,
        *,
        grace: float,
        max_runs: int,
        deps: Any = None,
        on_wait: Deliver | None = None,
    ) -> None:
        self.served, self.grace, self.max_runs = served, grace, max_runs
        self.drives = Drives(served, deps)
        self.takeover = Takeover(self.drives, max_runs)
        self._store = store = served.store
        self.inboxes = {name: Inbox(store, source) for name, source in served.sources.items()}
        self.watchers = {
            name: Watcher(group.pattern, group, deps, store)
            for name, group in served.groups.items()
            if isinstance(group.pattern, Sleeptime)
        }
        if any(isinstance(source.feed, BlueskyFeed) for source in served.sources.values()):
            if importlib.util.find_spec("websockets") is None:
                raise missing_extra("serve", "A Bluesky source")
        if on_wait and store is not served.runs:
            raise UsageError("on_wait needs a store, and these groups are on Temporal.")
        self._announcers = {n: Announcer(store, n, on_wait) for n in served.targets if on_wait}
        self.drives.on_stop.append(self._tell_announcer)

    def _tell_announcer(self, stop: RunStop) -> None:
        if stop.status == "waiting" and (announcer := self._announcers.get(stop.group.name)):
            announcer.news.set()

    async def serve(self, *also: Job, on_ready: Callable[[], None]) -> None:
        """Run the timers, the sources and `also`, until this is cancelled or one of them fails.

        It then stops within `grace` seconds, whatever its runs and its clients do. The runs that
        are cut short go on at another server, or at the next start.
        """
        tasks: list[asyncio.Task[None]] = []
        try:
            await self.takeover.at_start()
            jobs = [self._run_as_leader(name, job) for name, job in self._jobs()]
            tasks += map(asyncio.create_task, [*(job() for job in also), *jobs])
            tasks.append(asyncio.create_task(self.takeover.watch()))
            on_ready()
            await _first_failure(tasks)
        finally:
            self.drives.stopping = True
            for task in tasks:
                task.cancel()
            clock = asyncio.get_running_loop().time
            end = clock() + self.grace
            await self.drives.stop(self.grace, spare=min(_FLUSH_SECONDS, self.grace / 4))
            if self.drives.events and (writer := self.drives.events.writer):
                tasks.append(writer)
            runs = [live.task for live in self.drives.active.values()]
            await wait_for_all([*tasks, *runs], min(_FLUSH_SECONDS, end - clock()))

    def _jobs(self) -> Iterator[tuple[str, Job]]:
        for name, watcher in self.watchers.items():
            start = functools.partial(self.drives.start, name)
            yield watcher.job, functools.partial(watcher.keep_time, start)
        for name, inbox in self.inboxes.items():
            yield f"source:{name}", functools.partial(self._run_source, inbox)
        for name, announcer in self._announcers.items():
            yield f"announce:{name}", announcer.watch
        if self._store is self.served.runs:  # on Temporal, each run's workflow keeps its own time
            for group in filter(shortest_timeout, map(self.served.target, self.served.targets)):
                yield f"expire:{group.name}", Expiry(self.drives, group, self.max_runs).watch

    async def _run_as_leader(self, name: str, job: Job) -> None:
        """Run a job whenever this process holds its lock, so that one server at a time runs it."""
        while True:
            with contextlib.suppress(Taken, StoreUnavailable):
                async with self._store.alone(name, ""):
                    await self._run_while_leader(name, asyncio.create_task(job()))
            await asyncio.sleep(_STANDBY_SECONDS)

    async def _run_while_leader(self, name: str, job: asyncio.Task[None]) -> None:
        try:
            while not (await asyncio.wait([job], timeout=_STANDBY_SECONDS))[0]:
                with contextlib.suppress(StoreUnavailable):
                    if not await self._store.is_still_alone(name):
                        return
            job.result()
        finally:
            job.cancel()

    async def _run_source(self, inbox: Inbox) -> None:
        await inbox.load()
        tasks = [asyncio.create_task(self._work(inbox)) for _ in range(inbox.source.concurrency)]
        if not isinstance(feed := inbox.source.feed, WebhookFeed):
            tasks.append(asyncio.create_task(self._read(feed, inbox)))
        try:
            await _first_failure(tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _read(self, feed: BlueskyFeed | FileFeed | PythonFeed, inbox: Inbox) -> None:
        """A source that breaks off is opened again from its cursor, after a growing wait."""
        failures = 0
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
                await back_off(inbox.source.name, error, failures)

    async def _work(self, inbox: Inbox) -> None:
        while True:
            run = await inbox.take()
            await self.drives.run_queued(inbox.source.name, inbox.source.target, run)
            inbox.done(run.id)


async def _first_failure(tasks: list[asyncio.Task[None]]) -> None:
    """Unlike `gather`, this does not wait for the tasks when it is cancelled."""
    never: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    done, _ = await asyncio.wait([never, *tasks], return_when=asyncio.FIRST_EXCEPTION)
    for task in done:
        task.result()
