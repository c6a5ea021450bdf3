"""Taking up the runs that were accepted and have no driver: their server stopped, died or hangs.

Several servers may try at once. The run's lock lets one through, and its epoch fences the rest.
"""

import asyncio
import logging
import time

from covey._errors import CoveyError, UsageError
from covey._runtime import RunRecord, RunRequest, StoreUnavailable, Taken, group_spec
from covey._runtime import operations as op
from covey._serve.drives import SERVED, Drives, Live
from covey._serve.inbox import ASKED, request_for

_log = logging.getLogger("covey")

_LOOK_SECONDS = 1
# The others may have been cut off from the store too, and need this long to be heard again.
_AFTER_AN_OUTAGE_SECONDS = 3
# A run that could not be taken up, or is not this server's, is looked at again after this long.
_LEAVE_SECONDS = 30


class Takeover:
    def __init__(self, drives: Drives, max_runs: int) -> None:
        self._drives = drives
        self._served = drives.served
        self._store = drives.served.store
        self._max_runs = max_runs
        self._queues = [ASKED + target for target in self._served.groups]
        self._left_until: dict[str, float] = {}

    def will_take_up(self, record: RunRecord) -> bool:
        """Should it be interrupted."""
        return self._is_served(record) and record.id not in self._left_until

    def _is_served(self, record: RunRecord) -> bool:
        return SERVED in record.opening.origin and record.group in self._served.targets

    async def at_start(self) -> None:
        """The oldest first. Now, and only now, it also takes what `covey run` left of its file."""
        for record in reversed(await self._store.list_runs(status="interrupted")):
            origin, own = record.opening.origin, self._served.origin_of(record.group)
            is_from_its_file = "group" in origin and origin.get("config") == own.get("config", "")
            if is_from_its_file or self._is_served(record):
                self._resume(record)
        for queue in await self._store.apply(op.ListQueues()):
            if queue.startswith(ASKED):
                for run in await self._store.apply(op.ReadQueue(queue)):
                    await self._start_queued(run)
            elif queue not in self._served.sources:
                _log.warning('Items wait for the source "%s", which is not served here.', queue)

    async def watch(self) -> None:
        """A run must be found twice, since it also has no driver between an answer and a resume."""
        suspects: set[str] = set()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                found = await self._without_driver()
                for run_id in found:
                    if run_id in suspects and len(self._drives.live) < self._max_runs:
                        await self._take_up(run_id)
                suspects = set(found)
            except StoreUnavailable:
                suspects = set()
                await asyncio.sleep(_AFTER_AN_OUTAGE_SECONDS)

    async def _without_driver(self) -> list[str]:
        running = await self._store.apply(op.ListRunning())
        owed = dict.fromkeys([*running, *await self._store.apply(op.ListNextQueued(self._queues))])
        now = time.monotonic()
        self._left_until = {key: at for key, at in self._left_until.items() if key in owed}
        due = [key for key in owed if self._left_until.get(key, now) <= now]
        return await self._store.without_driver([k for k in due if k not in self._drives.live])

    async def _take_up(self, run_id: str) -> None:
        queued = await self._store.apply(op.FindQueued(run_id))
        record = await self._store.find(run_id)
        if queued and queued.queue in self._queues and not (record and record.status == "running"):
            await self._start_queued(queued)
        elif record and record.status == "running":
            if self._is_served(record) or (queued and queued.queue in self._queues):
                self._resume(record)
            else:
                self._left_until[run_id] = time.monotonic() + _LEAVE_SECONDS

    def _resume(self, record: RunRecord) -> None:
        request = RunRequest(run_id=record.id, conversation=record.conversation)
        try:
            request.check_against(group_spec(self._served.target(record.group)), record)
            self._leave_if_it_fails(record.id, self._launch(record.group, request))
        except CoveyError as error:
            self._leave(record.id, error)

    async def _start_queued(self, run: op.QueuedRun) -> None:
        if not await self._drives.is_owed(run.id):
            await self._store.apply(op.Dequeue(run.id))
            return
        target = run.queue.removeprefix(ASKED)
        try:  # it starts now, so that it keeps its place in its conversation
            live = self._launch(target, request_for(run))
        except UsageError as error:
            self._leave(run.id, error)
        else:
            self._leave_if_it_fails(run.id, live)
            self._drives.see_through(target, run, live.task)

    def _launch(self, target: str, request: RunRequest) -> Live:
        return self._drives.launch(target, request, accepted=True)

    def _leave_if_it_fails(self, run_id: str, live: Live) -> None:
        def ended(task: asyncio.Task[object]) -> None:
            error = None if task.cancelled() else task.exception()
            if error and not live.begun.done() and not isinstance(error, Taken):
                self._left_until[run_id] = time.monotonic() + _LEAVE_SECONDS

        self._left_until.pop(run_id, None)
        live.task.add_done_callback(ended)

    def _leave(self, run_id: str, error: CoveyError) -> None:
        """In a rolling deploy, a server that still has the old definition may yet take it."""
        if run_id not in self._left_until:
            _log.warning('Run "%s" stays unfinished: %s', run_id, error)
        self._left_until[run_id] = time.monotonic() + _LEAVE_SECONDS
