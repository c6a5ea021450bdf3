"""What `covey serve` runs: it owns the groups, starts their runs, and stops cleanly."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from covey._config.project import Project
from covey._config.sources import BlueskyFeed, FileFeed, PythonFeed, WebhookFeed
from covey._errors import CoveyError, UsageError, describe, missing_extra
from covey._patterns.sleeptime.pattern import Sleeptime
from covey._runtime import records, stream
from covey._runtime.driver import Request, check_same_run, create_record, drive
from covey._runtime.group import Group
from covey._runtime.limits import backoff
from covey._runtime.result import Result
from covey._runtime.store import Store, StoreError
from covey._serve.bluesky import read_bluesky
from covey._serve.events import EventLog
from covey._serve.following import read_file
from covey._serve.generators import read_generator
from covey._serve.inbox import ASKED, Inbox, enqueue, queued, remove, sources_with_items

_log = logging.getLogger("covey")


@dataclasses.dataclass
class Live:
    """A run that this process has in hand. It has `begun` once it is in the store."""

    target: str
    request: Request
    begun: asyncio.Future[None]
    task: asyncio.Task[Result] = dataclasses.field(init=False)
    withdrawn: bool = False


class Service:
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
        local = [*map(project.group_table, timed), *(s.table for s in project.sources.values())]
        if project.temporal and local:
            raise local[0].error(
                "timers and data sources need the embedded store, and this file is on Temporal. "
                "Move this to a file without [runtime], where a remote member can reach the rest."
            )
        # On Temporal, this holds only the events that clients may come back for.
        self.store = Store(project.store)
        self.inboxes = {name: Inbox(self.store, source) for name, source in project.sources.items()}
        self._watchers = {
            name: pattern._watcher(project.groups[name], deps) for name, pattern in timed.items()
        }
        feeds = [source.feed for source in project.sources.values()]
        if any(isinstance(feed, BlueskyFeed) for feed in feeds):
            if importlib.util.find_spec("websockets") is None:
                raise missing_extra("serve", "A Bluesky source")
        config = os.path.relpath(project.file.resolve(), project.store.parent.resolve())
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

    def start(self, target: str, request: Request) -> asyncio.Future[Result]:
        """Run a group or an agent. The run is the service's: giving up on this does not end it."""
        return asyncio.shield(self.launch(target, request).task)

    def launch(self, target: str, request: Request) -> Live:
        """The request must name its run. If that is in hand already, it is not started again."""
        run_id = request.run_id
        assert run_id is not None
        if run_id in self.live:
            return self.live[run_id]
        if self.stopping:
            raise UsageError("The service is stopping, and starts no more runs.")
        group = self.project.group(target)
        request.origin, request.deps = {**self._origin, "group": target}, self._deps
        live = self.live[run_id] = Live(target, request, asyncio.get_running_loop().create_future())
        live.task = asyncio.create_task(self._drive(group, run_id, live))
        return live

    async def _drive(self, group: Group, run_id: str, live: Live) -> Result:
        def listen(event: stream.GroupEvent) -> None:
            if not live.begun.done():
                live.begun.set_result(None)
            if self.events is not None:
                self.events.add(run_id, event)

        try:
            try:
                result = await drive(group, group._world, live.request, listen)
            except asyncio.CancelledError:
                if not live.withdrawn:
                    raise
                result = await drive(group, group._world, live.request, listen)
        except CoveyError as error:
            if live.begun.done():  # whoever asked for it may have had their answer, and left
                _log.warning('Run "%s" was cut short: %s', run_id, error)
            raise
        finally:
            del self.live[run_id]
            if self.events is not None:
                self.events.wake(run_id)
        if self._on_result is not None:
            self._on_result(group, result)
        return result

    def must_queue(self, target: str, request: Request) -> bool:
        """Whether a run would have to wait for its turn in its conversation."""
        place = target, request.conversation
        return (
            request.conversation is not None
            and not self.project.temporal
            and any((x.target, x.request.conversation) == place for x in self.live.values())
        )

    def queue(self, target: str, request: Request) -> None:
        """Start a run that cannot begin yet, and keep the request in the store until it has."""
        enqueue(self.store, ASKED + target, request)
        self._see_through(target, request)

    def _see_through(self, target: str, request: Request) -> None:
        first = self.start(target, request)  # now, so that it keeps its place in the conversation

        async def see_through() -> None:
            with contextlib.suppress(UsageError):
                await first
            await self._run_owed(target, target, request)

        self._helpers.add(helper := asyncio.create_task(see_through()))
        helper.add_done_callback(self._helpers.discard)

    def withdraw(self, target: str, request: Request) -> None:
        """Record a run that has not begun as cancelled."""
        group, run_id = self.project.group(target), request.run_id or ""
        if group._world.store.home:
            raise UsageError(f'Run "{run_id}" is being handed to Temporal. Try again in a moment.')
        request.origin = {**self._origin, "group": target}
        with self.store.transaction():
            record = create_record(group, self.store, run_id, request)
            record.status = "cancelled"
            records.save_run(self.store, record, record.created)
        if live := self.live.get(run_id):
            live.withdrawn = True
            asyncio.get_running_loop().call_soon(live.task.cancel)

    def _take_up_unfinished(self) -> None:
        """The oldest first. A run from another file, or from a program, is not this one's."""
        for record in reversed(records.list_runs(self.store, status="interrupted")):
            origin = record.opening.origin
            if origin.get("config") == self._origin["config"] and "group" in origin:
                request = Request(run_id=record.id, conversation=record.conversation)
                with _or_warn(record.id):
                    check_same_run(self.project.group(record.team), record, request)
                    resumed = self.start(record.team, request)
                    resumed.add_done_callback(functools.partial(_report, record.id))
        for source, request in queued(self.store, ASKED):
            run_id = request.run_id or ""
            if self._is_owed(run_id):
                with _or_warn(run_id):
                    self._see_through(source.removeprefix(ASKED), request)
            else:
                remove(self.store, run_id)
        for name in sources_with_items(self.store):
            if name not in self.inboxes:
                _log.warning(
                    'Items wait for the source "%s", which is no longer in the file.', name
                )

    async def serve(
        self,
        *also: Callable[[], Coroutine[Any, Any, None]],
        on_ready: Callable[[], None] | None = None,
    ) -> None:
        """Run the timers, the sources and `also`, until this is cancelled or one of them fails.

        Runs under way then get `grace` seconds. Those cut short go on at the next start.
        """
        with self._alone():
            self._take_up_unfinished()
            jobs = [*(job() for job in also), *self._jobs()]
            tasks = [asyncio.create_task(job) for job in jobs]
            try:
                if on_ready is not None:
                    on_ready()
                await asyncio.gather(*tasks)
                await asyncio.Event().wait()
            finally:
                self.stopping = True
                for task in (*tasks, *self._helpers):
                    task.cancel()
                runs = [live.task for live in self.live.values()]
                if runs:
                    await asyncio.wait(runs, timeout=self.grace)
                for run in runs:
                    run.cancel()
                if left := [*tasks, *runs]:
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
            request = await inbox.take()
            await self._run_owed(inbox.source.name, inbox.source.target, request)
            inbox.done(request.run_id or "")

    async def _run_owed(self, source: str, target: str, request: Request) -> None:
        run_id, failures = request.run_id or "", 0
        while self._is_owed(run_id):
            try:
                await self.start(target, request)
            except UsageError as error:
                if records.find_run(self.store, run_id) is None:
                    # It could not begin, say for want of a key, and keeps its place.
                    await _wait_after(source, error, failures := failures + 1)
                    continue
                _log.warning("%s: %s", source, error)
            break
        remove(self.store, run_id)

    def _is_owed(self, run_id: str) -> bool:
        record = records.find_run(self.store, run_id)
        return record.status == "running" if record else not records.is_retired(self.store, run_id)


@contextlib.contextmanager
def _or_warn(run_id: str) -> Iterator[None]:
    try:
        yield
    except CoveyError as error:
        _log.warning('Run "%s" stays unfinished: %s', run_id, error)


def _report(run_id: str, resumed: asyncio.Future[Result]) -> None:
    with _or_warn(run_id), contextlib.suppress(asyncio.CancelledError):
        resumed.result()


async def _wait_after(source: str, error: Exception, failures: int) -> None:
    wait = backoff(failures)
    _log.warning("%s: %s; trying again in %g s.", source, describe(error), wait)
    await asyncio.sleep(wait)
