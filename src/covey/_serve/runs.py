"""What a client may do with runs, whichever protocol it speaks."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal

import msgspec

from covey._checks.contract import Violation
from covey._errors import CoveyError, UsageError, suggest
from covey._runtime import people, records, stream
from covey._runtime.driver import Request, check_request, check_same_run
from covey._runtime.group import Group
from covey._runtime.journal import Journal
from covey._runtime.limits import Usage
from covey._runtime.reading import result_of
from covey._runtime.records import RunRecord
from covey._runtime.result import Pending, Result
from covey._runtime.store import Store
from covey._serve import inbox
from covey._serve.events import EventLog
from covey._serve.service import Service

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
    def __init__(self, service: Service, *, max_runs: int) -> None:
        self.service = service
        self.events = service.events = EventLog(service.store)
        self._max_runs = max_runs
        project = service.project
        self._store = project.open_store(create=True) if project.temporal else service.store

    def group(self, name: str) -> Group:
        """Only groups are offered. An agent may be safe only under its group's contract."""
        groups = self.service.project.groups
        if name not in groups:
            raise Refusal(404, "NO_GROUP", f'No group "{name}". {suggest(name, groups)}')
        return groups[name]

    async def _find(self, run_id: str) -> RunRecord | None:
        return await self._store.visit(lambda store: records.find_run(store, run_id))

    def _not_begun(self, run_id: str) -> tuple[str, Request] | None:
        """The target and the request of a run that is accepted and has no record yet."""
        if live := self.service.live.get(run_id):
            return live.target, live.request
        if (queued := inbox.find(self.service.store, run_id)) is None:
            return None
        source = self.service.project.sources.get(queued[0])
        return source.target if source else queued[0].removeprefix(inbox.ASKED), queued[1]

    async def read(self, run_id: str) -> Run:
        early = self._not_begun(run_id)
        if record := await self._find(run_id):
            return self._view(record)
        if early is None:
            raise Refusal(404, "NO_RUN", f'No run "{run_id}".')
        return Run(run_id, early[0], early[1].conversation, "queued")

    def _result(self, record: RunRecord) -> Result:
        return result_of(record, Journal.read(self._store, record.number))

    def _view(self, record: RunRecord) -> Run:
        data = self._result(record).to_dict()
        live = self.service.live.get(record.id)
        # One that is about to be taken up again still has its last outcome in the store.
        again = live and not live.begun.done() and record.status in ("waiting", "failed")
        status = "running" if again else records.status_of(self._store, record)
        if status == "interrupted" and live:
            status = "running"
        if status in ("running", "interrupted"):
            data.update(error=None, error_code=None, pending=[])
        data.update(group=record.team, conversation=record.conversation, status=status)
        return msgspec.convert(data, Run)

    def _require_room(self) -> None:
        if self.service.stopping:
            raise Refusal(503, "STOPPING", "The server is stopping, and starts no more runs.")
        if len(self.service.live) >= self._max_runs:
            message = f"{self._max_runs} runs are under way, which is the limit (--max-runs)."
            raise Refusal(429, "TOO_MANY_RUNS", f"{message} Nothing was started. Try again soon.")

    async def submit(self, name: str, request: Request) -> str:
        """Gives the run's id once the run would survive this process. A repeat starts nothing."""
        group = self.group(name)
        check_request(request)
        if not (request.message or "").strip():
            raise UsageError("The message is empty.")
        record = await self._find(request.run_id) if request.run_id else None
        run_id = request.run_id = request.run_id or f"run-{secrets.token_hex(8)}"
        if record is not None:
            self._check(group, record, request)
            if record.status in ("completed", "cancelled", "waiting"):
                return run_id
        elif early := self._not_begun(run_id):
            asked = [(r.message, r.conversation, r.facts or {}) for r in (early[1], request)]
            if early[0] != name or asked[0] != asked[1]:
                raise Refusal(409, "CONFLICT", f'Run "{run_id}" was started by another request.')
            if inbox.find(self.service.store, run_id):
                return run_id
        elif records.is_retired(self._store, run_id):
            raise Refusal(409, "CONFLICT", f'Run "{run_id}" was deleted. Use a new run id.')
        if run_id not in self.service.live:
            self._require_room()
        if record is None and self.service.must_queue(name, request):
            self.service.queue(name, request)
        else:
            await self._begin(name, request)
        return run_id

    def _check(self, group: Group, record: RunRecord, request: Request) -> None:
        try:
            check_same_run(group, record, request)
        except UsageError as error:
            raise Refusal(409, "CONFLICT", str(error)) from None

    async def _begin(self, target: str, request: Request) -> None:
        live = self.service.launch(target, request)
        either: list[asyncio.Future[Any]] = [live.begun, live.task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not live.begun.done():
            if live.task.cancelled():
                raise Refusal(503, "STOPPING", "The server stopped before the run could begin.")
            live.task.result()

    async def carry_on(
        self, run_id: str, answer: Callable[[Store], None] | None, *, allow_changed: bool = False
    ) -> None:
        """Record a person's answer, if there is one, and take the run up again."""
        run = await self.read(run_id)
        record = await self._find(run_id)
        if record is None or run_id in self.service.live:
            if answer is None:
                return
            raise Refusal(409, "CONFLICT", f'Run "{run_id}" is not waiting: it is {run.status}.')
        request = Request(
            run_id=run_id, conversation=record.conversation, allow_changed=allow_changed
        )
        self._check(self.service.project.group(record.team), record, request)
        if answer is None and record.status in ("completed", "cancelled"):
            return
        self._require_room()
        if answer is not None:
            await self._as_person(answer)
        if self.service.must_queue(record.team, request) and answer is not None:
            self.service.launch(record.team, request)  # the answer is stored, so it is safe
        else:
            await self._begin(record.team, request)

    async def _as_person(self, act: Callable[[Store], None]) -> None:
        try:
            await self._store.visit(act)
        except UsageError as error:
            raise Refusal(409, "CONFLICT", str(error)) from None

    async def cancel(self, run_id: str) -> None:
        await self.read(run_id)
        if await self._find(run_id) is None and (early := self._not_begun(run_id)):
            self.service.withdraw(*early)
        await self._as_person(lambda store: people.cancel(store, run_id))

    async def stopped(self, run_id: str) -> Run:
        """Wait until the run ends, or waits for a person."""
        while True:
            if live := self.service.live.get(run_id):
                await asyncio.wait([live.task])
            run = await self.read(run_id)
            if run.status == "interrupted" or (run.under_way and self.service.stopping):
                message = f'Run "{run_id}" was cut short. It goes on when the server next starts.'
                raise Refusal(503, "INTERRUPTED", message)
            if not run.under_way:
                return run
            if run_id not in self.service.live:
                await asyncio.sleep(_LOOK_SECONDS)

    async def follow(self, run_id: str, after: int = 0) -> AsyncIterator[tuple[int, str] | None]:
        """Numbered events as JSON, until the run stops. `None` marks a long silence."""
        clock = asyncio.get_running_loop().time
        heard = clock()
        await self._listen_to(run_id)
        while True:
            more = await self.has_more_to_come(run_id)
            if page := self.events.after(run_id, after):
                for event in page:
                    yield event
                after, heard = page[-1][0], clock()
                continue
            if not more:
                return
            here = run_id in self.service.live
            await self.events.wait(run_id, _KEEP_ALIVE_SECONDS if here else _LOOK_SECONDS)
            if clock() - heard >= _KEEP_ALIVE_SECONDS:
                heard = clock()
                yield None

    async def _listen_to(self, run_id: str) -> None:
        """A run on Temporal goes on without this process, and its events come only if followed."""
        if self._store.home and run_id not in self.service.live:
            if (record := await self._find(run_id)) and record.status == "running":
                with contextlib.suppress(CoveyError):
                    self.service.launch(record.team, Request(run_id=run_id))

    async def has_more_to_come(self, run_id: str) -> bool:
        """A run that stopped elsewhere, or just before a crash, gets its last event here."""
        if run_id in self.service.live:
            return True
        record = await self._find(run_id)
        if run_id in self.service.live:
            return True
        if record is None:
            return self._not_begun(run_id) is not None and not self.service.stopping
        if record.status == "running":
            driven = records.status_of(self._store, record) == "running"
            return driven and not self.service.stopping
        result = self._result(record)
        if self.events.last(run_id)[1].get("result") != json.loads(json.dumps(result.to_dict())):
            group = self.service.project.groups.get(record.team)
            about = record.team, group._pattern_name if group else ""
            self.events.add(
                run_id, stream.Complete(*about, record.updated - record.created, result, {})
            )
        return False
