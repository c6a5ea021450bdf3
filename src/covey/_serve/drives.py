"""The runs that are active on one server. They go on even if their clients disconnect."""

import asyncio
import contextvars
import dataclasses
import functools
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Any

import msgspec

from covey import _clock
from covey._errors import UsageError, describe
from covey._runtime import (
    Group,
    Result,
    RunRecord,
    RunRequest,
    StoreError,
    StoreUnavailable,
    Taken,
    Usage,
    backoff,
    events,
    group_spec,
)
from covey._runtime import operations as op
from covey._serve.events import EventLog
from covey._serve.inbox import REQUEST_QUEUE, queued_run, request_for, retrying_the_store
from covey._serve.served import Served

_log = logging.getLogger("covey")

# How long a client's request waits for a locked store before it is refused.
CLIENT_PATIENCE = 2.0
# In a run's origin: a server began it, so any server of its group may take it over.
SERVED = "served"
_RETRY_SECONDS = 0.5
_LINE_POLL_SECONDS = 0.1


@dataclasses.dataclass
class ActiveRun:
    """A run that this process is driving, or is about to.

    Attributes:
        accepted: It is safe in the store, so trouble with the store only delays it.
        is_new: The store is known to have no record of it.
        begun: Done once this process drives it.
        delayed: Done if it must first wait, for its conversation or for the store.
        withdrawn: It was cancelled before it had begun.
    """

    target: str
    request: RunRequest
    accepted: bool
    is_new: bool
    begun: asyncio.Future[None]
    delayed: asyncio.Future[None]
    task: asyncio.Task[Result] = dataclasses.field(init=False)
    withdrawn: bool = False


@dataclasses.dataclass(frozen=True)
class RunStop:
    """A run has ended, or begun to wait. `seconds` and `used` count from when it last went on."""

    group: Group
    message: str | None
    result: Result
    seconds: float
    used: Usage

    @property
    def status(self) -> str:
        error = self.result.error
        return "cancelled" if error and error.code == "CANCELLED" else self.result.status


class Drives:
    """Starts runs as tasks of the server, at most one task for each run.

    Attributes:
        active: By run id. A run is here from `launch` until it ends or waits for a person.
        on_stop: Functions that are told of each run that ends or begins to wait.
    """

    def __init__(self, served: Served, deps: Any) -> None:
        self.served = served
        self.active: dict[str, ActiveRun] = {}
        self.events: EventLog | None = None
        self.on_stop: list[Callable[[RunStop], None]] = []
        self.stopping = False
        self._deps = deps
        self._store = served.store
        self._helpers: set[asyncio.Task[None]] = set()

    def start(self, target: str, request: RunRequest) -> asyncio.Future[Result]:
        """Launch a run that is already accepted. Cancelling the future does not end the run."""
        return asyncio.shield(self.launch(target, request, accepted=True).task)

    def launch(
        self, target: str, request: RunRequest, *, accepted: bool, is_new: bool = False
    ) -> ActiveRun:
        """The request must name its run. If that is active already, it is not started again."""
        run_id = request.run_id
        assert run_id is not None
        if run_id in self.active:
            return self.active[run_id]
        if self.stopping:
            raise UsageError("The server is stopping, and starts no more runs.")
        group, loop = self.served.target(target), asyncio.get_running_loop()
        self._prepare(target, request)
        live = ActiveRun(
            target, request, accepted, is_new, loop.create_future(), loop.create_future()
        )
        # A run must not inherit what the application keeps in the context of one request.
        drive = self._drive(group, run_id, live)
        live.task = asyncio.create_task(drive, context=contextvars.Context())
        live.task.add_done_callback(functools.partial(self._report, run_id, live))
        self.active[run_id] = live
        return live

    def resume(self, record: RunRecord) -> ActiveRun:
        """Launch a stored run. Raises `UsageError` if its group has gone or changed."""
        request = RunRequest(run_id=record.id, conversation=record.conversation)
        request.check_against(group_spec(self.served.target(record.group)), record)
        return self.launch(record.group, request, accepted=True)

    def _prepare(self, target: str, request: RunRequest) -> None:
        request.origin = {**self.served.origin_of(target), SERVED: "yes"}
        request.deps, request.patience = self._deps, CLIENT_PATIENCE

    async def _drive(self, group: Group, run_id: str, live: ActiveRun) -> Result:
        started = _clock.now()
        try:
            while True:
                try:
                    return await self._try_drive(group, run_id, live, started)
                except asyncio.CancelledError:
                    if not live.withdrawn:
                        raise
                    # The next try finds the cancelled record, and emits the run's last events.
                    live.withdrawn = False
                except StoreUnavailable:
                    if not live.accepted:
                        raise
                    _set_once(live.delayed)
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self.active[run_id]
            if self.events is not None:
                self.events.wake(run_id)

    async def _try_drive(
        self, group: Group, run_id: str, live: ActiveRun, started: float
    ) -> Result:
        def listen(event: events.GroupEvent) -> None:
            live.accepted, live.is_new = True, False
            _set_once(live.begun)
            if self.events is not None:
                self.events.add(run_id, event)

        runs, request = self.served.runs, live.request
        before = None if live.is_new else await runs.read(run_id)
        if before is None:
            await self._wait_in_line(run_id, live)
        result = await runs.start(
            group_spec(group), request, listen, lambda: _set_once(live.delayed)
        )
        if before is None or not before.record.is_final:
            message = before.record.opening.message if before else request.message
            used = _used_since(result.total_usage, before.journal.usage.values() if before else ())
            self._report_stop(RunStop(group, message, result, _clock.now() - started, used))
        return result

    def _report_stop(self, stop: RunStop) -> None:
        if group_spec(stop.group).input_guardrails:  # what they removed must not reach a log
            stop = dataclasses.replace(stop, message=None)
        for hear in self.on_stop:
            hear(stop)

    async def report_cancelled(self, run_id: str) -> None:
        """For a run that had no driver when it was cancelled, and so took no more time."""
        stored = await self.served.runs.read(run_id)
        if stored and (record := stored.record).group in self.served.targets:
            group = self.served.target(record.group)
            self._report_stop(RunStop(group, record.opening.message, stored.result(), 0, Usage()))

    async def _wait_in_line(self, run_id: str, live: ActiveRun) -> None:
        """Until the conversation's earlier requests have begun, whichever server took them."""
        conversation = live.request.conversation
        if conversation is None or live.request.fork or self.served.runs.place is None:
            return
        query = op.FindQueuedAhead(REQUEST_QUEUE + live.target, conversation, run_id)
        while ahead := await self._store.apply(query):
            _set_once(live.delayed)
            if (other := self.active.get(ahead)) and not other.begun.done():
                any_of: list[asyncio.Future[Any]] = [other.begun, other.task]
                await asyncio.wait(any_of, return_when=asyncio.FIRST_COMPLETED)
            else:
                await asyncio.sleep(_LINE_POLL_SECONDS)

    def _report(self, run_id: str, live: ActiveRun, task: asyncio.Task[Result]) -> None:
        """Log a run that broke off, since its client may have had its response already."""
        if self.active.get(run_id) is live:  # it was cancelled before its first line
            del self.active[run_id]
        error = None if task.cancelled() else task.exception()
        if error and live.accepted and not isinstance(error, Taken):
            _log.warning('Run "%s" is not finished by this server: %s', run_id, describe(error))

    async def keep_queued(self, live: ActiveRun) -> None:
        """Keep the request of a new run that must wait in the store, until the run has begun."""
        run = queued_run(REQUEST_QUEUE + live.target, live.request)
        try:
            await self.served.runs.store_files(run.id, live.request)
            await self._store.apply(op.Enqueue(run), patience=CLIENT_PATIENCE)
        except StoreError:
            if live.accepted:
                return
            live.task.cancel()  # its client is told that nothing was started
            raise
        live.accepted = True
        self.dequeue_when_stopped(live.target, run, live.task)

    def dequeue_when_stopped(
        self, target: str, run: op.QueuedRun, first_try: Awaitable[Result]
    ) -> None:
        """In the background, see that a queued run ends or waits, and then dequeue it."""

        async def finish() -> None:
            try:
                await asyncio.shield(first_try)
            except Taken:
                return  # another server drives it, and will dequeue it
            except UsageError:
                pass
            await self.run_queued(target, target, run)

        helper = asyncio.create_task(finish(), context=contextvars.Context())
        self._helpers.add(helper)
        helper.add_done_callback(self._helpers.discard)

    async def withdraw(self, target: str, request: RunRequest) -> None:
        """Cancel a run that has not begun."""
        self._prepare(target, request)
        await self.served.runs.cancel_unstarted(group_spec(self.served.target(target)), request)
        if (live := self.active.get(request.run_id or "")) and not live.begun.done():
            live.withdrawn = True
            live.task.cancel()

    async def run_queued(self, source: str, target: str, run: op.QueuedRun) -> None:
        """Drive a queued run until it ends or waits, retrying if it cannot start. Dequeue it."""
        failures = 0
        while await retrying_the_store(lambda: self.is_unfinished(run.id)):
            try:
                await self.start(target, request_for(run))
            except Taken:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            except UsageError as error:
                if await retrying_the_store(lambda: self._store.find(run.id)) is None:
                    # It could not begin, say for want of a key, and keeps its place.
                    await back_off(source, error, failures := failures + 1)
                    continue
            break
        await retrying_the_store(lambda: self._store.apply(op.Dequeue(run.id)))

    async def is_unfinished(self, run_id: str) -> bool:
        record = await self._store.find(run_id)
        return record.status == "running" if record else not await self._store.is_retired(run_id)

    async def stop(self, grace: float, *, spare: float) -> None:
        """Let runs finish, then interrupt the rest and wait for their side effects.

        It returns at least `spare` seconds before `grace` is over.
        """
        self.stopping = True
        for helper in self._helpers:
            helper.cancel()
        runs = [live.task for live in self.active.values()]
        graces = (self.served.target(live.target).limits.grace for live in self.active.values())
        for_effects = min(max(graces, default=0), grace / 2)
        await wait_for_all(runs, grace - for_effects - spare)
        for run in runs:
            run.cancel()
        await wait_for_all(runs, for_effects)


def _used_since(total: Usage, earlier: Collection[Usage]) -> Usage:
    pairs = zip(*map(msgspec.structs.astuple, (total, sum(earlier, Usage()))), strict=True)
    return Usage(*(max(0, now - before) for now, before in pairs))


def _set_once(flag: asyncio.Future[None]) -> None:
    if not flag.done():
        flag.set_result(None)


async def wait_for_all(tasks: Collection[asyncio.Task[Any]], seconds: float) -> None:
    if tasks:
        await asyncio.wait(tasks, timeout=seconds)


async def back_off(source: str, error: Exception, failures: int) -> None:
    wait = backoff(failures)
    _log.warning("%s: %s; trying again in %g s.", source, describe(error), wait)
    await asyncio.sleep(wait)
