"""Taking over accepted runs that have no driver, because their server stopped, died or hangs.

Several servers may try at once. The run's lock lets one through, and its epoch fences the rest.
"""

import asyncio
import logging
import time

from covey._errors import CoveyError, UsageError
from covey._runtime import RunRecord, StoreUnavailable, Taken
from covey._runtime import operations as op
from covey._serve.drives import SERVED, ActiveRun, Drives
from covey._serve.inbox import REQUEST_QUEUE, request_for

_log = logging.getLogger("covey")

_POLL_SECONDS = 1
# The others may have been cut off from the store too, and need this long to be heard again.
_AFTER_AN_OUTAGE_SECONDS = 3
# A run that could not be taken up, or is not this server's, is looked at again after this long.
_SKIP_SECONDS = 30


class Takeover:
    def __init__(self, drives: Drives, max_runs: int) -> None:
        self._drives = drives
        self._served = drives.served
        self._store = drives.served.store
        self._max_runs = max_runs
        self._queues = [REQUEST_QUEUE + target for target in self._served.groups]
        self._skipped_until: dict[str, float] = {}

    def will_take_over(self, record: RunRecord) -> bool:
        """Whether this server would take the run over if its driver were lost."""
        return self._is_served(record) and record.id not in self._skipped_until

    def _is_served(self, record: RunRecord) -> bool:
        return SERVED in record.opening.origin and record.group in self._served.targets

    async def at_start(self) -> None:
        """Resume interrupted runs, oldest first, and start queued ones.

        Only at the start does this include runs that `covey run` began from the same covey.toml.
        """
        for record in reversed(await self._store.list_runs(status="interrupted")):
            origin, own = record.opening.origin, self._served.origin_of(record.group)
            is_from_its_file = "group" in origin and origin.get("config") == own.get("config", "")
            if is_from_its_file or self._is_served(record):
                self._resume(record)
        for queue in await self._store.apply(op.ListQueues()):
            if queue.startswith(REQUEST_QUEUE):
                for run in await self._store.apply(op.ReadQueue(queue)):
                    await self._start_queued(run)
            elif queue not in self._served.sources:
                _log.warning('Items wait for the source "%s", which is not served here.', queue)

    async def watch(self) -> None:
        """Take over each run that has no driver at two polls in a row.

        One poll is not enough: a run also has none between a person's answer and its resume.
        """
        suspects: set[str] = set()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                found = await self._without_driver()
                for run_id in found:
                    if run_id in suspects and len(self._drives.active) < self._max_runs:
                        await self._take_over(run_id)
                suspects = set(found)
            except StoreUnavailable:
                suspects = set()
                await asyncio.sleep(_AFTER_AN_OUTAGE_SECONDS)

    async def _without_driver(self) -> list[str]:
        running = await self._store.apply(op.ListRunning())
        unfinished = dict.fromkeys(
            [*running, *await self._store.apply(op.ListNextQueued(self._queues))]
        )
        now = time.monotonic()
        self._skipped_until = {
            key: at for key, at in self._skipped_until.items() if key in unfinished
        }
        due = [key for key in unfinished if self._skipped_until.get(key, now) <= now]
        return await self._store.without_driver([k for k in due if k not in self._drives.active])

    async def _take_over(self, run_id: str) -> None:
        queued = await self._store.apply(op.FindQueued(run_id))
        record = await self._store.find(run_id)
        if queued and queued.queue in self._queues and not (record and record.status == "running"):
            await self._start_queued(queued)
        elif record and record.status == "running":
            if self._is_served(record) or (queued and queued.queue in self._queues):
                self._resume(record)
            else:
                self._skipped_until[run_id] = time.monotonic() + _SKIP_SECONDS

    def _resume(self, record: RunRecord) -> None:
        try:
            self._skip_if_it_fails(record.id, self._drives.resume(record))
        except CoveyError as error:
            self._skip(record.id, error)

    async def _start_queued(self, run: op.QueuedRun) -> None:
        if not await self._drives.is_unfinished(run.id):
            await self._store.apply(op.Dequeue(run.id))
            return
        target = run.queue.removeprefix(REQUEST_QUEUE)
        try:  # it starts now, so that it keeps its place in its conversation
            live = self._drives.launch(target, request_for(run), accepted=True)
        except UsageError as error:
            self._skip(run.id, error)
        else:
            self._skip_if_it_fails(run.id, live)
            self._drives.dequeue_when_stopped(target, run, live.task)

    def _skip_if_it_fails(self, run_id: str, live: ActiveRun) -> None:
        def ended(task: asyncio.Task[object]) -> None:
            error = None if task.cancelled() else task.exception()
            if error and not live.begun.done() and not isinstance(error, Taken):
                self._skipped_until[run_id] = time.monotonic() + _SKIP_SECONDS

        self._skipped_until.pop(run_id, None)
        live.task.add_done_callback(ended)

    def _skip(self, run_id: str, error: CoveyError) -> None:
        """In a rolling deploy, a server that still has the old definition may yet take it."""
        if run_id not in self._skipped_until:
            _log.warning('Run "%s" stays unfinished: %s', run_id, error)
        self._skipped_until[run_id] = time.monotonic() + _SKIP_SECONDS
