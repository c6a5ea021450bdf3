"""What a client may do with runs, whichever protocol it speaks."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

import msgspec

from covey._checks.contract import Violation
from covey._errors import CoveyError, UsageError, suggest
from covey._runtime import (
    Answer,
    Group,
    Pending,
    RunRecord,
    RunRequest,
    StoredRun,
    Usage,
    events,
    group_spec,
)
from covey._runtime import operations as op
from covey._serve.events import EventLog
from covey._serve.inbox import ASKED, request_for
from covey._serve.server import CLIENT_PATIENCE, Live, Server

# How often to look at a run that something else drives.
_LOOK_SECONDS = 1
_KEEP_ALIVE_SECONDS = 15


class Refusal(CoveyError):
    """A request that is not carried out, with the HTTP status that says why."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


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
    def __init__(self, server: Server, *, max_runs: int) -> None:
        self.server = server
        self._service = server.runs
        elsewhere = server.runs is not server.store
        self.events = server.events = EventLog(server.store, runs_are_elsewhere=elsewhere)
        self._max_runs = max_runs

    def group(self, name: str) -> Group:
        """Only groups are offered. An agent may be safe only under its group's contract."""
        groups = self.server.project.groups
        if name not in groups:
            raise Refusal(404, "NO_GROUP", f'No group "{name}". {suggest(name, groups)}')
        return groups[name]

    async def _not_begun(self, run_id: str) -> tuple[str, RunRequest] | None:
        """The target and the request of a run that is accepted and may have no record yet."""
        if live := self.server.live.get(run_id):
            return live.target, live.request
        if (queued := await self.server.store.apply(op.FindQueued(run_id))) is None:
            return None
        source = self.server.project.sources.get(queued.queue)
        return source.target if source else queued.queue.removeprefix(ASKED), request_for(queued)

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
        # One that is in hand is about to be taken up again, or has not quite let go.
        in_hand = record.id in self.server.live and not record.is_final
        status = "running" if in_hand else await self._service.status_of(record)
        if status in ("running", "interrupted"):
            data.update(error=None, error_code=None, pending=[])
        data.update(group=record.group, conversation=record.conversation, status=status)
        return msgspec.convert(data, Run)

    def _require_room(self) -> None:
        if self.server.stopping:
            raise Refusal(503, "STOPPING", "The server is stopping, and starts no more runs.")
        if len(self.server.live) >= self._max_runs:
            message = f"{self._max_runs} runs are under way, which is the limit (--max-runs)."
            raise Refusal(429, "TOO_MANY_RUNS", f"{message} Nothing was started. Try again soon.")

    async def submit(self, name: str, request: RunRequest) -> str:
        """Gives the run's id once the run would survive this process. A repeat starts nothing."""
        group = self.group(name)
        request.check()
        if not (request.message or "").strip():
            raise UsageError("The message is empty.")
        record = None
        if (run_id := request.run_id) is None:
            run_id = request.run_id = f"run-{secrets.token_hex(8)}"
        elif record := await self._service.find(run_id):
            self._check(group, record, request)
            if record.is_final or record.status == "waiting":
                return run_id
        elif await self._service.is_retired(run_id):
            raise Refusal(409, "CONFLICT", f'Run "{run_id}" was deleted. Use a new run id.')
        elif run_id not in self.server.live and (queued := await self._not_begun(run_id)):
            _require_same(queued, name, request)
            return run_id
        if record is None:
            request.check_size()
        # Nothing is awaited from here to the launch, so that a twin request cannot come between.
        if (live := self.server.live.get(run_id)) is None:
            self._require_room()
            live = self.server.launch(name, request, accepted=False)
        elif record is None:
            _require_same((live.target, live.request), name, request)
        await self._until_begun_or_delayed(live)
        if record is None and not live.accepted:
            await self.server.keep_queued(live)
        live.accepted = True
        return run_id

    def _check(self, group: Group, record: RunRecord, request: RunRequest) -> None:
        with _as_conflict():
            request.check_against(group_spec(group), record)

    async def _until_begun_or_delayed(self, live: Live) -> None:
        any_of: list[asyncio.Future[Any]] = [live.begun, live.delayed, live.task]
        await asyncio.wait(any_of, return_when=asyncio.FIRST_COMPLETED)
        if live.task.done() and not live.begun.done():
            if live.task.cancelled():
                raise Refusal(503, "STOPPING", "The server stopped before the run could begin.")
            live.task.result()

    async def carry_on(
        self, run_id: str, answer: Answer | None, *, allow_changed: bool = False
    ) -> None:
        """Record a person's answer, if there is one, and take the run up again."""
        run, record = await self.read(run_id), await self._service.find(run_id)
        if record is None or run_id in self.server.live:
            if answer is None:
                return
            raise Refusal(409, "CONFLICT", f'Run "{run_id}" is not waiting: it is {run.status}.')
        request = RunRequest(
            run_id=run_id, conversation=record.conversation, allow_changed=allow_changed
        )
        self._check(self.server.project.group(record.group), record, request)
        if answer is None and record.is_final:
            return
        self._require_room()
        if answer is not None:
            with _as_conflict():
                await self._service.answer(run_id, answer, patience=CLIENT_PATIENCE)
        live = self.server.launch(record.group, request, accepted=answer is not None)
        await self._until_begun_or_delayed(live)
        live.accepted = True

    async def cancel(self, run_id: str) -> None:
        is_queued = (await self.read(run_id)).status == "queued"
        if is_queued and (early := await self._not_begun(run_id)):
            await self.server.withdraw(*early)
            return
        with _as_conflict():
            await self._service.cancel(run_id, patience=CLIENT_PATIENCE)

    async def stopped(self, run_id: str) -> Run:
        """Wait until the run ends, or waits for a person."""
        while True:
            if live := self.server.live.get(run_id):
                await asyncio.wait([live.task])
            run = await self.read(run_id)
            if run_id in self.server.live:
                continue
            if run.status == "interrupted" or (run.under_way and self.server.stopping):
                message = f'Run "{run_id}" was cut short. It goes on when the server next starts.'
                raise Refusal(503, "INTERRUPTED", message)
            if not run.under_way:
                return run
            await asyncio.sleep(_LOOK_SECONDS)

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
                longest = _KEEP_ALIVE_SECONDS if run_id in self.server.live else _LOOK_SECONDS
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), longest)
                if clock() - heard >= _KEEP_ALIVE_SECONDS:
                    heard = clock()
                    yield None

    async def _listen_to(self, run_id: str) -> None:
        """The events of a run that goes on without this process come only if it is followed."""
        if self._service.runs_outlive_caller and run_id not in self.server.live:
            if (record := await self._service.find(run_id)) and record.status == "running":
                with contextlib.suppress(CoveyError):
                    self.server.launch(record.group, RunRequest(run_id=run_id), accepted=False)

    def _is_in_hand(self, run_id: str) -> bool:
        return run_id in self.server.live or self.events.has_unwritten(run_id)

    async def has_more_to_come(self, run_id: str) -> bool:
        """A run that stopped elsewhere, or just before a crash, gets its last event here."""
        if self._is_in_hand(run_id):
            return True
        stored = await self._service.read(run_id)
        if stored is None:
            expected = await self._not_begun(run_id) or await self._service.find(run_id)
            return bool(expected) and not self.server.stopping
        record = stored.record
        if record.status == "running":
            driven = await self._service.status_of(record) == "running"
            return self._is_in_hand(run_id) or (driven and not self.server.stopping)
        last, result = await self.events.last(run_id), stored.result()
        if last[1].get("result") == json.loads(json.dumps(result.to_dict())):
            return self._is_in_hand(run_id)
        # The run may have been taken up, or another reader may have done this, meanwhile.
        is_same = await self._service.find(run_id) == record
        if is_same and await self.events.last(run_id) == last and not self._is_in_hand(run_id):
            group = self.server.project.groups.get(record.group)
            about = record.group, group_spec(group).pattern_name if group else ""
            took = record.updated - record.created
            self.events.add(run_id, events.Complete(*about, took, result, {}))
        return True


def _require_same(earlier: tuple[str, RunRequest], name: str, request: RunRequest) -> None:
    asked = [(r.message, r.conversation, r.facts or {}) for r in (earlier[1], request)]
    if earlier[0] != name or asked[0] != asked[1]:
        raise Refusal(409, "CONFLICT", f'Run "{request.run_id}" was started by another request.')


@contextlib.contextmanager
def _as_conflict() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise Refusal(409, "CONFLICT", str(error)) from None
