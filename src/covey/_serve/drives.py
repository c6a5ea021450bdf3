"""The runs that one server has in hand. They are the server's: no client's leaving ends one."""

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
from covey._serve.inbox import ASKED, patiently, queued_run, request_for
from covey._serve.served import Served

_log = logging.getLogger("covey")

# How long a client's request waits for a locked store before it is refused.
CLIENT_PATIENCE = 2.0
# In a run's origin: a server began it, so any server of its group may take it over.
SERVED = "served"
_RETRY_SECONDS = 0.5
_LINE_POLL_SECONDS = 0.1


@dataclasses.dataclass
class Live:
    """A run that this process has in hand.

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
class Stop:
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
    def __init__(self, served: Served, deps: Any) -> None:
        self.served = served
        self.live: dict[str, Live] = {}
        self.events: EventLog | None = None
        self.on_stop: list[Callable[[Stop], None]] = []
        self.stopping = False
        self._deps = deps
        self._store = served.store
        self._helpers: set[asyncio.Task[None]] = set()

    def start(self, target: str, request: RunRequest) -> asyncio.Future[Result]:
        """Run what is owed. Giving up on this does not end the run."""
        return asyncio.shield(self.launch(target, request, accepted=True).task)

    def launch(
        self, target: str, request: RunRequest, *, accepted: bool, is_new: bool = False
    ) -> Live:
        """The request must name its run. If that is in hand already, it is not started again."""
        run_id = request.run_id
        assert run_id is not None
        if run_id in self.live:
            return self.live[run_id]
        if self.stopping:
            raise UsageError("The server is stopping, and starts no more runs.")
        group, loop = self.served.target(target), asyncio.get_running_loop()
        self._prepare(target, request)
        live = Live(target, request, accepted, is_new, loop.create_future(), loop.create_future())
        # A run must not inherit what the application keeps in the context of one request.
        drive = self._drive(group, run_id, live)
        live.task = asyncio.create_task(drive, context=contextvars.Context())
        live.task.add_done_callback(functools.partial(self._report, run_id, live))
        self.live[run_id] = live
        return live

    def _prepare(self, target: str, request: RunRequest) -> None:
        request.origin = {**self.served.origin_of(target), SERVED: "yes"}
        request.deps, request.patience = self._deps, CLIENT_PATIENCE

    async def _drive(self, group: Group, run_id: str, live: Live) -> Result:
        started = _clock.now()
        try:
            while True:
                try:
                    return await self._try_drive(group, run_id, live, started)
                except asyncio.CancelledError:
                    if not live.withdrawn:
                        raise
                    # Now it finds its record, and gives its last events.
                    live.withdrawn = False
                except StoreUnavailable:
                    if not live.accepted:
                        raise
                    _settle(live.delayed)
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self.live[run_id]
            if self.events is not None:
                self.events.wake(run_id)

    async def _try_drive(self, group: Group, run_id: str, live: Live, started: float) -> Result:
        def listen(event: events.GroupEvent) -> None:
            live.accepted, live.is_new = True, False
            _settle(live.begun)
            if self.events is not None:
                self.events.add(run_id, event)

        runs, request = self.served.runs, live.request
        before = None if live.is_new else await runs.read(run_id)
        if before is None:
            await self._wait_in_line(run_id, live)
        result = await runs.start(group_spec(group), request, listen, lambda: _settle(live.delayed))
        if before is None or not before.record.is_final:
            message = before.record.opening.message if before else request.message
            used = _beyond(result.total_usage, before.journal.usage.values() if before else ())
            self._report_stop(Stop(group, message, result, _clock.now() - started, used))
        return result

    def _report_stop(self, stop: Stop) -> None:
        if group_spec(stop.group).input_guardrails:  # what they removed must not reach a log
            stop = dataclasses.replace(stop, message=None)
        for hear in self.on_stop:
            hear(stop)

    async def report_cancelled(self, run_id: str) -> None:
        """For a run that had no driver when it was cancelled, and so took no more time."""
        stored = await self.served.runs.read(run_id)
        if stored and (record := stored.record).group in self.served.targets:
            group = self.served.target(record.group)
            self._report_stop(Stop(group, record.opening.message, stored.result(), 0, Usage()))

    async def _wait_in_line(self, run_id: str, live: Live) -> None:
        """Until the conversation's earlier requests have begun, whichever server took them."""
        conversation = live.request.conversation
        if conversation is None or live.request.fork or self.served.runs.place is None:
            return
        query = op.FindQueuedAhead(ASKED + live.target, conversation, run_id)
        while ahead := await self._store.apply(query):
            _settle(live.delayed)
            if (other := self.live.get(ahead)) and not other.begun.done():
                any_of: list[asyncio.Future[Any]] = [other.begun, other.task]
                await asyncio.wait(any_of, return_when=asyncio.FIRST_COMPLETED)
            else:
                await asyncio.sleep(_LINE_POLL_SECONDS)

    def _report(self, run_id: str, live: Live, task: asyncio.Task[Result]) -> None:
        """Whoever asked for the run may have had their answer, and left."""
        if self.live.get(run_id) is live:  # it was cancelled before its first line
            del self.live[run_id]
        error = None if task.cancelled() else task.exception()
        if error and live.accepted and not isinstance(error, Taken):
            _log.warning('Run "%s" is not finished by this server: %s', run_id, describe(error))

    async def keep_queued(self, live: Live) -> None:
        """Keep the request of a new run that must wait in the store, until the run has begun."""
        run = queued_run(ASKED + live.target, live.request)
        try:
            await self.served.runs.store_files(run.id, live.request)
            await self._store.apply(op.Enqueue(run), patience=CLIENT_PATIENCE)
        except StoreError:
            if live.accepted:
                return
            live.task.cancel()  # its client is told that nothing was started
            raise
        live.accepted = True
        self.see_through(live.target, run, live.task)

    def see_through(self, target: str, run: op.QueuedRun, first_try: Awaitable[Result]) -> None:
        """Have a queued run stop once, and then take it out of its queue."""

        async def see_through() -> None:
            try:
                await asyncio.shield(first_try)
            except Taken:
                return  # the server that has it will
            except UsageError:
                pass
            await self.run_owed(target, target, run)

        helper = asyncio.create_task(see_through(), context=contextvars.Context())
        self._helpers.add(helper)
        helper.add_done_callback(self._helpers.discard)

    async def withdraw(self, target: str, request: RunRequest) -> None:
        """Cancel a run that has not begun."""
        self._prepare(target, request)
        await self.served.runs.cancel_unstarted(group_spec(self.served.target(target)), request)
        if (live := self.live.get(request.run_id or "")) and not live.begun.done():
            live.withdrawn = True
            live.task.cancel()

    async def run_owed(self, source: str, target: str, run: op.QueuedRun) -> None:
        failures = 0
        while await patiently(lambda: self.is_owed(run.id)):
            try:
                await self.start(target, request_for(run))
            except Taken:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            except UsageError as error:
                if await patiently(lambda: self._store.find(run.id)) is None:
                    # It could not begin, say for want of a key, and keeps its place.
                    await wait_after(source, error, failures := failures + 1)
                    continue
            break
        await patiently(lambda: self._store.apply(op.Dequeue(run.id)))

    async def is_owed(self, run_id: str) -> bool:
        record = await self._store.find(run_id)
        return record.status == "running" if record else not await self._store.is_retired(run_id)

    async def stop(self, grace: float, *, spare: float) -> None:
        """Runs may finish, then side effects under way, and `spare` seconds are left over."""
        self.stopping = True
        for helper in self._helpers:
            helper.cancel()
        runs = [live.task for live in self.live.values()]
        graces = (self.served.target(live.target).limits.grace for live in self.live.values())
        for_effects = min(max(graces, default=0), grace / 2)
        await wait_for_all(runs, grace - for_effects - spare)
        for run in runs:
            run.cancel()
        await wait_for_all(runs, for_effects)


def _beyond(total: Usage, earlier: Collection[Usage]) -> Usage:
    pairs = zip(*map(msgspec.structs.astuple, (total, sum(earlier, Usage()))), strict=True)
    return Usage(*(max(0, now - before) for now, before in pairs))


def _settle(flag: asyncio.Future[None]) -> None:
    if not flag.done():
        flag.set_result(None)


async def wait_for_all(tasks: Collection[asyncio.Task[Any]], seconds: float) -> None:
    if tasks:
        await asyncio.wait(tasks, timeout=seconds)


async def wait_after(source: str, error: Exception, failures: int) -> None:
    wait = backoff(failures)
    _log.warning("%s: %s; trying again in %g s.", source, describe(error), wait)
    await asyncio.sleep(wait)
