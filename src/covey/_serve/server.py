"""What `covey serve` runs: it owns the groups, starts their runs, and stops cleanly."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib.util
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from pathlib import Path
from typing import Any

from covey._config.project import Project
from covey._config.sources import BlueskyFeed, FileFeed, PythonFeed, WebhookFeed
from covey._errors import CoveyError, UsageError, describe, missing_extra
from covey._patterns.sleeptime.pattern import Sleeptime
from covey._patterns.sleeptime.watcher import Watcher
from covey._runtime import (
    Group,
    Result,
    RunRequest,
    StoreError,
    StoreUnavailable,
    backoff,
    events,
    group_spec,
    open_service,
    service_of,
)
from covey._runtime import operations as op
from covey._serve.bluesky import read_bluesky
from covey._serve.events import EventLog
from covey._serve.following import read_file
from covey._serve.generators import read_generator
from covey._serve.inbox import ASKED, Inbox, patiently, request_for

_log = logging.getLogger("covey")

# How long a client's request waits for a locked store before it is refused.
CLIENT_PATIENCE = 2.0
_RETRY_SECONDS = 0.5
# Once the runs have stopped, the time for last replies and events to go out.
_FAREWELL_SECONDS = 0.5


@dataclasses.dataclass
class Live:
    """A run that this process has in hand.

    Attributes:
        accepted: It is safe in the store, so trouble with the store only delays it.
        begun: Done once this process drives it.
        delayed: Done if it must first wait, for its conversation or for the store.
        withdrawn: It was cancelled before it had begun.
    """

    target: str
    request: RunRequest
    accepted: bool
    begun: asyncio.Future[None]
    delayed: asyncio.Future[None]
    task: asyncio.Task[Result] = dataclasses.field(init=False)
    withdrawn: bool = False


class Server:
    """`on_result` hears of every run that stops. `origin` is recorded with each new run."""

    def __init__(
        self,
        project: Project,
        *,
        grace: float = 10,
        deps: Any = None,
        origin: dict[str, str] | None = None,
        on_result: Callable[[Group, Result], None] | None = None,
    ) -> None:
        self.project = project
        self._deps = deps
        timed = {
            n: g.pattern for n, g in project.groups.items() if isinstance(g.pattern, Sleeptime)
        }
        self.runs = project.open_service(create=True)
        local = [*map(project.group_table, timed), *(s.table for s in project.sources.values())]
        if self.runs.place is None and local:
            raise local[0].error(
                "timers and data sources need the embedded store, and this file is on Temporal. "
                "Move this to a file without [runtime], where a remote member can reach the rest."
            )
        # The server's own queues and events are in this file, wherever the runs live.
        self.store = self.runs if self.runs.place else open_service(project.store)
        self.inboxes = {name: Inbox(self.store, source) for name, source in project.sources.items()}
        self._watchers = {
            name: Watcher(pattern, project.groups[name], deps) for name, pattern in timed.items()
        }
        feeds = [source.feed for source in project.sources.values()]
        if any(isinstance(feed, BlueskyFeed) for feed in feeds):
            if importlib.util.find_spec("websockets") is None:
                raise missing_extra("serve", "A Bluesky source")
        home = project.store.parent if isinstance(project.store, Path) else project.file.parent
        config = os.path.relpath(project.file.resolve(), home.resolve())
        self._origin = {"config": config, **(origin or {})}
        self.grace = grace
        self._on_result = on_result
        self.live: dict[str, Live] = {}
        self.events: EventLog | None = None
        self.stopping = False
        self._helpers: set[asyncio.Task[None]] = set()

    @property
    def watched(self) -> list[str]:
        """The groups that have a timer."""
        return list(self._watchers)

    def start(self, target: str, request: RunRequest) -> asyncio.Future[Result]:
        """Run what is owed. The run is the server's: giving up on this does not end it."""
        return asyncio.shield(self.launch(target, request, accepted=True).task)

    def launch(self, target: str, request: RunRequest, *, accepted: bool) -> Live:
        """The request must name its run. If that is in hand already, it is not started again."""
        run_id = request.run_id
        assert run_id is not None
        if run_id in self.live:
            return self.live[run_id]
        if self.stopping:
            raise UsageError("The server is stopping, and starts no more runs.")
        group, loop = self.project.group(target), asyncio.get_running_loop()
        request.origin, request.deps = {**self._origin, "group": target}, self._deps
        request.patience = CLIENT_PATIENCE
        live = Live(target, request, accepted, loop.create_future(), loop.create_future())
        live.task = asyncio.create_task(self._drive(group, run_id, live))
        live.task.add_done_callback(functools.partial(self._report, run_id, live))
        self.live[run_id] = live
        return live

    async def _drive(self, group: Group, run_id: str, live: Live) -> Result:
        def listen(event: events.GroupEvent) -> None:
            live.accepted = True
            _settle(live.begun)
            if self.events is not None:
                self.events.add(run_id, event)

        start = functools.partial(service_of(group).start, group_spec(group), live.request, listen)
        try:
            while True:
                try:
                    result = await start(lambda: _settle(live.delayed))
                    break
                except asyncio.CancelledError:
                    if not live.withdrawn:
                        raise
                    live.withdrawn = False  # now it finds its record, and gives its last events
                except StoreUnavailable:
                    if not live.accepted:
                        raise
                    _settle(live.delayed)
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self.live[run_id]
            if self.events is not None:
                self.events.wake(run_id)
        if self._on_result is not None:
            self._on_result(group, result)
        return result

    def _report(self, run_id: str, live: Live, task: asyncio.Task[Result]) -> None:
        """Whoever asked for the run may have had their answer, and left."""
        if self.live.get(run_id) is live:  # it was cancelled before its first line
            del self.live[run_id]
        if not task.cancelled() and (error := task.exception()) and live.accepted:
            _log.warning('Run "%s" stays unfinished: %s', run_id, describe(error))

    async def keep_queued(self, live: Live) -> None:
        """Keep the request of a new run that must wait in the store, until the run has begun."""
        request = live.request
        run = op.QueuedRun(
            ASKED + live.target,
            request.run_id or "",
            request.conversation,
            request.message or "",
            dict(request.facts or {}),
        )
        try:
            await self.store.apply(op.Enqueue(run), patience=CLIENT_PATIENCE)
        except StoreError:
            if live.accepted:
                return
            live.task.cancel()  # its client is told that nothing was started
            raise
        live.accepted = True
        self._see_through(live.target, run, live.task)

    def _see_through(self, target: str, run: op.QueuedRun, first_try: Awaitable[Result]) -> None:
        async def see_through() -> None:
            with contextlib.suppress(UsageError):
                await asyncio.shield(first_try)
            await self._run_owed(target, target, run)

        self._helpers.add(helper := asyncio.create_task(see_through()))
        helper.add_done_callback(self._helpers.discard)

    async def withdraw(self, target: str, request: RunRequest) -> None:
        """Cancel a run that has not begun."""
        request.origin, request.patience = {**self._origin, "group": target}, CLIENT_PATIENCE
        await self.runs.cancel_unstarted(group_spec(self.project.group(target)), request)
        if (live := self.live.get(request.run_id or "")) and not live.begun.done():
            live.withdrawn = True
            live.task.cancel()

    async def _take_up_unfinished(self) -> None:
        """The oldest first. A run from another file, or from a program, is not this one's."""
        for record in reversed(await self.store.list_runs(status="interrupted")):
            origin = record.opening.origin
            if origin.get("config") == self._origin["config"] and "group" in origin:
                request = RunRequest(run_id=record.id, conversation=record.conversation)
                with _or_warn(record.id):
                    self.launch(record.group, request, accepted=True)
        for queue in await self.store.apply(op.ListQueues()):
            if queue.startswith(ASKED):
                for run in await self.store.apply(op.ReadQueue(queue)):
                    await self._take_up_queued(queue.removeprefix(ASKED), run)
            elif queue not in self.inboxes:
                _log.warning(
                    'Items wait for the source "%s", which is no longer in the file.', queue
                )

    async def _take_up_queued(self, target: str, run: op.QueuedRun) -> None:
        if not await self._is_owed(run.id):
            await self.store.apply(op.Dequeue(run.id))
            return
        with _or_warn(run.id):  # it starts now, so that it keeps its place in its conversation
            self._see_through(target, run, self.start(target, request_for(run)))

    async def serve(
        self,
        *also: Callable[[], Coroutine[Any, Any, None]],
        on_ready: Callable[[], None] | None = None,
    ) -> None:
        """Run the timers, the sources and `also`, until this is cancelled or one of them fails.

        It then stops within `grace` seconds, whatever its runs and its clients do. The runs that
        are cut short go on at the next start.
        """
        refusal = f"{self.store.place}: another `covey serve` is using this store."
        async with self.store.alone("serve", refusal):
            tasks: list[asyncio.Task[None]] = []
            try:
                for inbox in self.inboxes.values():
                    await inbox.load()
                await self._take_up_unfinished()
                tasks += map(asyncio.create_task, [*(job() for job in also), *self._jobs()])
                if on_ready is not None:
                    on_ready()
                # Unlike `gather`, this does not wait for the jobs when it is cancelled.
                never: asyncio.Future[None] = asyncio.get_running_loop().create_future()
                done, _ = await asyncio.wait([never, *tasks], return_when=asyncio.FIRST_EXCEPTION)
                for task in done:
                    task.result()
            finally:
                await self._stop(tasks)

    async def _stop(self, jobs: list[asyncio.Task[None]]) -> None:
        """Runs may finish, but the last of the time is kept for side effects under way."""
        self.stopping = True
        for task in (*jobs, *self._helpers):
            task.cancel()
        runs = [live.task for live in self.live.values()]
        graces = (self.project.group(live.target).limits.grace for live in self.live.values())
        for_effects = min(max(graces, default=0), self.grace / 2)
        await _wait_for_all(runs, self.grace - for_effects)
        for run in runs:
            run.cancel()
        await _wait_for_all(runs, for_effects)
        writer = self.events.writer if self.events else None
        await _wait_for_all([*jobs, *runs, *filter(None, [writer])], _FAREWELL_SECONDS)

    def _jobs(self) -> Iterator[Coroutine[Any, Any, None]]:
        for name, watcher in self._watchers.items():
            yield watcher.watch(functools.partial(self.start, name))
        for inbox in self.inboxes.values():
            if not isinstance(feed := inbox.source.feed, WebhookFeed):
                yield self._read(feed, inbox)
            yield from (self._work(inbox) for _ in range(inbox.source.concurrency))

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
                await _wait_after(inbox.source.name, error, failures)

    async def _work(self, inbox: Inbox) -> None:
        while True:
            run = await inbox.take()
            await self._run_owed(inbox.source.name, inbox.source.target, run)
            inbox.done(run.id)

    async def _run_owed(self, source: str, target: str, run: op.QueuedRun) -> None:
        failures = 0
        while await patiently(lambda: self._is_owed(run.id)):
            try:
                await self.start(target, request_for(run))
            except UsageError as error:
                if await patiently(lambda: self.store.find(run.id)) is None:
                    # It could not begin, say for want of a key, and keeps its place.
                    await _wait_after(source, error, failures := failures + 1)
                    continue
            break
        await patiently(lambda: self.store.apply(op.Dequeue(run.id)))

    async def _is_owed(self, run_id: str) -> bool:
        record = await self.store.find(run_id)
        return record.status == "running" if record else not await self.store.is_retired(run_id)


def _settle(flag: asyncio.Future[None]) -> None:
    if not flag.done():
        flag.set_result(None)


async def _wait_for_all(tasks: Collection[asyncio.Task[Any]], seconds: float) -> None:
    if tasks:
        await asyncio.wait(tasks, timeout=seconds)


@contextlib.contextmanager
def _or_warn(run_id: str) -> Iterator[None]:
    try:
        yield
    except CoveyError as error:
        _log.warning('Run "%s" stays unfinished: %s', run_id, error)


async def _wait_after(source: str, error: Exception, failures: int) -> None:
    wait = backoff(failures)
    _log.warning("%s: %s; trying again in %g s.", source, describe(error), wait)
    await asyncio.sleep(wait)
