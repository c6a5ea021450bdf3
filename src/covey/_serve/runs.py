"""Starting, reading, answering and following runs by their full ids. `Access` says who may."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Literal

import msgspec

from covey import _clock
from covey._checks.contract import Violation
from covey._errors import CoveyError, UsageError
from covey._runtime import (
    Answer,
    File,
    Group,
    Listed,
    Message,
    Pending,
    RunFilter,
    RunRecord,
    RunRequest,
    StoredRun,
    StoreUnavailable,
    Taken,
    Usage,
    events,
    group_spec,
    page_of_runs,
)
from covey._runtime import operations as op
from covey._serve.drives import CLIENT_PATIENCE, SERVED, ActiveRun
from covey._serve.events import EventLog
from covey._serve.inbox import REQUEST_QUEUE, request_for
from covey._serve.refusal import Refusal
from covey._serve.server import Server

# How often to look at a run that something else drives.
_POLL_SECONDS = 0.25
# The server that drove a run has this long to store its last events.
_LAST_EVENT_SECONDS = 2
# A driver may hold its lock for a moment after its run has stopped.
_LOCK_RELEASE_SECONDS = 0.05
_KEEP_ALIVE_SECONDS = 15
# A search looks at this many runs for one page, so that no request holds the server for long.
_RUNS_SEARCHED = 5000


class Reply(msgspec.Struct):
    agent: str
    text: str


class Run(msgspec.Struct):
    """How a run stands."""

    run_id: str
    group: str
    conversation: str | None
    status: Literal[
        "queued", "running", "interrupted", "waiting", "completed", "failed", "cancelled"
    ]
    output: Any = None
    responses: list[Reply] = []
    error: str | None = None
    error_code: str | None = None
    pending: list[Pending] = []
    violations: list[Violation] = []
    usage: dict[str, dict[str, int | float]] = {}

    @property
    def under_way(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def total_usage(self) -> Usage:
        return sum((msgspec.convert(used, Usage) for used in self.usage.values()), Usage())


class Runs:
    def __init__(self, server: Server, *, max_runs_per_caller: int) -> None:
        self.server, self._drives = server, server.drives
        self._service, self._store = server.served.runs, server.served.store
        elsewhere = self._service.place is None  # on Temporal, or outside a memory store's tables
        self.events = self._drives.events = EventLog(self._store, runs_are_elsewhere=elsewhere)
        self._max_runs_per_caller = max_runs_per_caller

    async def _not_begun(self, run_id: str) -> tuple[str, RunRequest] | None:
        """The target and the request of a run that is accepted and may have no record yet."""
        if live := self._drives.active.get(run_id):
            return live.target, live.request
        if (queued := await self._store.apply(op.FindQueued(run_id))) is None:
            return None
        source = self.server.served.sources.get(queued.queue)
        return source.target if source else queued.queue.removeprefix(REQUEST_QUEUE), request_for(
            queued
        )

    async def read(self, run_id: str) -> Run:
        if (stored := await self._service.read(run_id)) is None:
            if early := await self._not_begun(run_id):
                return Run(run_id, early[0], early[1].conversation, "queued")
            # It may have left its queue, and even ended, between the two looks.
            if (stored := await self._service.read(run_id)) is None:
                raise Refusal(404, "NO_RUN", f'No run "{run_id:.200}".')
        return await self._view(stored)

    async def _view(self, stored: StoredRun) -> Run:
        record, data = stored.record, stored.result().to_dict()
        status = await self._status_of(record)
        if status in ("running", "interrupted"):
            data.update(error=None, error_code=None, pending=[])
        data.update(group=record.group, conversation=record.conversation, status=status)
        return msgspec.convert(data, Run)

    async def _status_of(self, record: RunRecord) -> str:
        # An active run that is stored as stopped is about to resume, or is just finishing.
        active = record.id in self._drives.active and not record.is_final
        return "running" if active else await self._service.status_of(record)

    async def record(self, run_id: str) -> tuple[StoredRun, str]:
        if (stored := await self._service.read(run_id)) is None:
            state = (await self.read(run_id)).status
            raise Refusal(409, "CONFLICT", f'Run "{run_id}" is {state}, and has no record yet.')
        return stored, await self._status_of(stored.record)

    async def list_runs(
        self, wanted: RunFilter, limit: int, cursor: str | None
    ) -> tuple[list[Listed], str | None]:
        return await page_of_runs(
            self._service, wanted, limit, cursor, look_at=_RUNS_SEARCHED, active=self._drives.active
        )

    async def fork(self, parent: str, at: str | None, run_id: str, by: str | None) -> None:
        name = (await self.record(parent))[0].record.group
        with _as_conflict():
            group = group_spec(self.server.served.target(name))
            request = await self._service.fork_request(group, parent, at, run_id)
        assert request.fork is not None
        request.fork = msgspec.structs.replace(request.fork, by=by)
        await self.submit(name, request, {}, is_new=False, prefix="")

    def _require_room(self, prefix: str) -> None:
        """Refuse another run if the server is full, or the caller with this prefix has enough.

        Operators have no prefix and no share, so they can answer a busy caller's runs.
        """
        live = self._drives.active
        if self._drives.stopping:
            raise Refusal(503, "STOPPING", "The server is stopping, and starts no more runs.")
        if len(live) >= self.server.max_runs:
            message = f"{self.server.max_runs} runs are under way, which is the limit (--max-runs)."
        elif prefix and sum(each.startswith(prefix) for each in live) >= self._max_runs_per_caller:
            message = f"{self._max_runs_per_caller} of your runs are under way, the limit for one."
        else:
            return
        raise Refusal(429, "TOO_MANY_RUNS", f"{message} Nothing was started. Try again soon.")

    async def submit(
        self,
        name: str,
        request: RunRequest,
        facts: Mapping[str, Any],
        *,
        is_new: bool,
        prefix: str,
    ) -> None:
        """Returns once the run would survive this process. A repeat starts nothing.

        Args:
            name: The group.
            request: It names its run.
            facts: More facts for a new run. They may have changed by the time of a repeat.
            is_new: The run's id was made just now.
            prefix: That of the caller's run ids. An operator's is empty.
        """
        if not ((request.message or "").strip() or request.files or request.fork):
            raise UsageError("The message is empty.")
        give_up = _clock.now() + CLIENT_PATIENCE
        while True:
            try:
                return await self._submit(name, dataclasses.replace(request), facts, is_new, prefix)
            except Taken:  # another server has the same request, and is about to store it
                if _clock.now() > give_up:
                    message = "Another server is starting this run. Send the request again."
                    raise Refusal(503, "INTERRUPTED", message) from None
            await asyncio.sleep(_LOCK_RELEASE_SECONDS)

    async def _submit(
        self,
        name: str,
        request: RunRequest,
        facts: Mapping[str, Any],
        is_new: bool,
        prefix: str,
    ) -> None:
        run_id, record = request.run_id or "", None
        if is_new:
            pass
        elif record := await self._service.find(run_id):
            if request.facts is not None:
                request.facts = {**request.facts, **_only(record.opening.facts, facts)}
            self._check(self.server.served.target(name), record, request)
            if record.is_final or record.status == "waiting" or await self._is_driven(record):
                return
        elif await self._service.is_retired(run_id):
            raise Refusal(409, "CONFLICT", f'Run "{run_id}" was deleted. Use a new run id.')
        elif run_id not in self._drives.active and (queued := await self._not_begun(run_id)):
            _require_same(queued, name, request, facts)
            return
        # Nothing is awaited from here to the launch, so that a twin request cannot come between.
        if (live := self._drives.active.get(run_id)) is None:
            if record is None:
                request.facts = {**(request.facts or {}), **facts} if facts else request.facts
                request.check_size()
            self._require_room(prefix)
            live = self._drives.launch(name, request, accepted=False, is_new=record is None)
        elif record is None:
            _require_same((live.target, live.request), name, request, facts)
        await self._until_begun_or_delayed(live)
        if record is None and not live.accepted:
            await self._drives.keep_queued(live)
        live.accepted = True

    async def _is_driven(self, record: RunRecord) -> bool:
        """Whether another process is driving the run, so that this one need not."""
        if self._service.runs_outlive_caller or record.id in self._drives.active:
            return False
        return await self._service.status_of(record) == "running"

    def _check(self, group: Group, record: RunRecord, request: RunRequest) -> None:
        with _as_conflict():
            request.check_against(group_spec(group), record)

    async def _until_begun_or_delayed(self, live: ActiveRun) -> None:
        any_of: list[asyncio.Future[Any]] = [live.begun, live.delayed, live.task]
        await asyncio.wait(any_of, return_when=asyncio.FIRST_COMPLETED)
        if live.task.done() and not live.begun.done():
            if live.task.cancelled():
                raise Refusal(503, "STOPPING", "The server stopped before the run could begin.")
            live.task.result()

    async def resume(
        self, run_id: str, answer: Answer | None, *, allow_changed: bool, prefix: str
    ) -> None:
        """Record a person's answer, if there is one, and take the run up again."""
        run, record = await self.read(run_id), await self._service.find(run_id)
        live = self._drives.active.get(run_id)
        if live and live.begun.done() and record and record.status == "waiting":
            await asyncio.wait([live.task])  # its drive is just finishing
        if record is None or run_id in self._drives.active:
            if answer is None:
                return
            raise Refusal(409, "CONFLICT", f'Run "{run_id}" is not waiting: it is {run.status}.')
        request = RunRequest(
            run_id=run_id, conversation=record.conversation, allow_changed=allow_changed
        )
        self._check(group := self.server.served.target(record.group), record, request)
        if answer is not None and answer.arguments:
            with _as_conflict():
                answer.entry_for(record)
            answer.check_edit(group_spec(group), record)
        if answer is None and (record.is_final or await self._is_driven(record)):
            return
        self._require_room(prefix)
        if answer is not None:
            with _as_conflict():
                await self._service.answer(run_id, answer, patience=CLIENT_PATIENCE)
        await self._enqueue_for_takeover(record)
        await self._resume(record.group, request, accepted=answer is not None)

    async def _enqueue_for_takeover(self, record: RunRecord) -> None:
        """A run that began outside a server is taken over too, once a server has accepted it."""
        if SERVED not in record.opening.origin and self._service is self._store:
            opening = record.opening
            asked = record.id, record.conversation, opening.message, opening.facts, opening.files
            run = op.QueuedRun(REQUEST_QUEUE + record.group, *asked)
            with contextlib.suppress(StoreUnavailable):
                await self._store.apply(op.Enqueue(run), patience=CLIENT_PATIENCE)

    async def _resume(self, target: str, request: RunRequest, *, accepted: bool) -> None:
        """If its lock stays taken, another process drives it, or it will be taken over."""
        for _ in range(3):
            live = self._drives.launch(target, request, accepted=accepted)
            with contextlib.suppress(Taken):
                await self._until_begun_or_delayed(live)
                live.accepted = True
                return
            await asyncio.sleep(_LOCK_RELEASE_SECONDS)

    async def file(self, run_id: str, sha256: str, *, of_tools: bool) -> tuple[File, bytes]:
        """Only a file that the run names is given. To know a hash is not enough."""
        stored = await self._service.read(run_id)
        file = stored and stored.file(sha256, of_tools=of_tools)
        if file is None or (data := await self._service.apply(op.ReadFile(sha256))) is None:
            raise Refusal(404, "NO_FILE", f'No run "{run_id:.200}" has the file "{sha256:.64}".')
        return file, data

    async def history(self, group: str, conversation: str, latest: int) -> list[Message]:
        return await self._service.apply(op.ReadTranscript(group, conversation, latest))

    async def cancel(self, run_id: str) -> None:
        was = (await self.read(run_id)).status
        if was == "queued" and (early := await self._not_begun(run_id)):
            await self._drives.withdraw(*early)
            return
        with _as_conflict():
            await self._service.cancel(run_id, patience=CLIENT_PATIENCE)
        if was in ("waiting", "interrupted", "failed"):  # it has no driver to tell of it
            await self._drives.report_cancelled(run_id)

    async def stopped(self, run_id: str) -> Run:
        """Wait until the run ends, or waits for a person."""
        while True:
            if live := self._drives.active.get(run_id):
                await asyncio.wait([live.task])
            elif (record := await self._service.find(run_id)) and await self._goes_on(record):
                await asyncio.sleep(_POLL_SECONDS)
                continue
            run = await self.read(run_id)
            if run_id in self._drives.active:
                continue
            if not (run.under_way or run.status == "interrupted"):
                return run
            if self._drives.stopping or (live is None and run.status == "interrupted"):
                message = f'Run "{run_id}" was cut short. It goes on when a server takes it up.'
                raise Refusal(503, "INTERRUPTED", message)
            await asyncio.sleep(_POLL_SECONDS)

    async def _goes_on(self, record: RunRecord) -> bool:
        """Whether a run that is not active in this process is worth waiting for."""
        if record.status != "running" or self._drives.stopping:
            return False
        if self._service is self._store and self.server.takeover.will_take_over(record):
            return True
        return await self._service.status_of(record) == "running"

    async def follow(self, run_id: str, after: int = 0) -> AsyncIterator[tuple[int, str] | None]:
        """Numbered events as JSON, until the run stops. `None` marks a long silence."""
        clock = asyncio.get_running_loop().time
        heard = clock()
        await self._listen_to(run_id)
        with self.events.listening(run_id) as news:
            while True:
                news.clear()
                more = await self.has_more_to_come(run_id)
                if page := await self.events.after(run_id, after):
                    for event in page:
                        yield event
                    after, heard = page[-1][0], clock()
                    continue
                if not more:
                    return
                longest = _KEEP_ALIVE_SECONDS if run_id in self._drives.active else _POLL_SECONDS
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), longest)
                if clock() - heard >= _KEEP_ALIVE_SECONDS:
                    heard = clock()
                    yield None

    async def _listen_to(self, run_id: str) -> None:
        """The events of a run that goes on without this process come only if it is followed."""
        if self._service.runs_outlive_caller and run_id not in self._drives.active:
            if (record := await self._service.find(run_id)) and record.status == "running":
                with contextlib.suppress(CoveyError):
                    self._drives.launch(record.group, RunRequest(run_id=run_id), accepted=False)

    def _is_active_here(self, run_id: str) -> bool:
        return run_id in self._drives.active or self.events.has_unwritten(run_id)

    async def has_more_to_come(self, run_id: str) -> bool:
        """Whether the run may yet have more events.

        If it stopped elsewhere or just before a crash, its last event is missing, and is added now.
        """
        if self._is_active_here(run_id):
            return True
        record = await self._service.find(run_id)
        if record is None:
            expected = await self._not_begun(run_id) or await self._service.find(run_id)
            return bool(expected) and not self._drives.stopping
        if record.status == "running":
            return await self._goes_on(record) or self._is_active_here(run_id)
        if (stored := await self._service.read(run_id)) is None:
            return False
        last, result = await self.events.last(run_id), stored.result()
        if last[1].get("result") == json.loads(json.dumps(result.to_dict())):
            return self._is_active_here(run_id)
        if (
            SERVED in record.opening.origin
            and 0 <= _clock.now() - record.updated < _LAST_EVENT_SECONDS
        ):
            return True
        # The run may have been taken up, or another reader may have done this, meanwhile.
        is_same = await self._service.find(run_id) == stored.record == record
        if is_same and await self.events.last(run_id) == last and not self._is_active_here(run_id):
            group = self.server.served.groups.get(record.group)
            about = record.group, group_spec(group).pattern_name if group else ""
            took = record.updated - record.created
            self.events.add(run_id, events.Complete(*about, took, result, {}))
        return True


def _only(facts: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if name in names}


def _require_same(
    earlier: tuple[str, RunRequest], name: str, request: RunRequest, added: Mapping[str, Any]
) -> None:
    target, first = earlier
    facts = {**(request.facts or {}), **_only(first.facts or {}, added)}
    was = target, first.message, first.conversation, first.facts or {}, first.files or ()
    if first.fork != request.fork or was != (
        name,
        request.message,
        request.conversation,
        facts,
        request.files or (),
    ):
        raise Refusal(409, "CONFLICT", f'Run "{request.run_id}" was started by another request.')


@contextlib.contextmanager
def _as_conflict() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise Refusal(409, "CONFLICT", str(error)) from None
