"""One run as a workflow. It drives the same runtime, over a journal that its history rebuilds."""

import asyncio
import contextlib
import hashlib
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
from temporalio import workflow

from covey import _clock
from covey._clock import run_now
from covey._errors import Failure, UsageError
from covey._runtime import (
    Answer,
    LocalRunService,
    Outcome,
    Problem,
    RunRecord,
    RunRequest,
    StoreError,
    entries,
    events,
    history_note,
)
from covey._runtime import operations as op
from covey._temporal import wire
from covey._temporal.budget import HistoryBudget, limits_apply
from covey._temporal.executor import TemporalExecutor, WorkerGroup, run_activity
from covey._temporal.shared_state import conversation_workflow
from covey._temporal.storage import WorkflowStorage

# A failed run stays open this long, so that it can be resumed. One that waits stays for good.
_KEEP_FAILED = timedelta(days=30)
_TOO_LONG = (
    "its history is near Temporal's limit, and its journal is too large to hand to a new "
    "execution. Keep large data outside, and let tools return a reference to it"
)
# In Base64, this fits a payload.
_PART_BYTES = wire.MAX_PAYLOAD * 3 // 4
# Past this, a run that stops hands on only its latest events.
_LARGE_JOURNAL = 10_000_000

# A replayed result is in the journal already, so it is encoded only for a reader.
_Event = msgspec.Raw | events.GroupEvent

# By task queue. The worker fills this in before it polls.
WORKER_GROUPS: dict[str, WorkerGroup] = {}


class _Continuation(msgspec.Struct):
    """What one execution hands to the next."""

    store: bytes = b""
    rows: list[msgspec.Raw] = []
    events: list[msgspec.Raw] = []
    problem: wire.Problem | None = None
    # If the run was handed on in mid-drive: what drives it, and how many events were left behind.
    order: wire.StartRequest | None = None
    events_before: int = 0


@workflow.defn(name=wire.RUN, sandboxed=False)
class RunWorkflow:
    """At every stop it starts anew from its journal, so no old code is needed to replay it."""

    @workflow.init
    def __init__(self, run_id: str, packed: bytes) -> None:
        carried = wire.decode(zlib.decompress(packed), _Continuation) if packed else _Continuation()
        self._run_id = run_id
        self._worker_group = WORKER_GROUPS[workflow.info().task_queue]
        self._budget = HistoryBudget()
        self._storage = WorkflowStorage(self._budget)
        wire.unpack(carried.store, self._storage, map(bytes, carried.rows))
        self._executor = TemporalExecutor(self._worker_group, self._budget)
        self._service = LocalRunService(self._storage, self._executor)
        self._events: list[_Event] = [*carried.events]
        self._problem = carried.problem
        self._has_continued = False
        self._order, self._events_before = carried.order, carried.events_before

    def _record(self) -> RunRecord | None:
        return run_now(self._service.find(self._run_id))

    def _status(self) -> str | None:
        record = self._record()
        return record.status if record else None

    @workflow.run
    async def run(self, run_id: str, packed: bytes) -> str | None:
        _clock.REPLAYED.set(True)
        while self._status() not in ("completed", "cancelled"):
            try:
                await workflow.wait_condition(
                    lambda: self._order is not None or self._status() == "cancelled",
                    timeout=self._longest_wait(),
                )
            except TimeoutError:
                record = self._record()
                if record is None or record.status == "failed":
                    break
                # An approval has expired. The drive denies it, and goes on.
                self._take(
                    wire.StartRequest(
                        self._worker_group.group.digest, None, None, None, False, None
                    )
                )
            if self._order is not None:
                await self._drive_within_limits(self._order)
                self._order = None
                await workflow.wait_condition(workflow.all_handlers_finished)
                if self._order is None:
                    self._continue_as_new(None)
        await self._note_if_cancelled()
        return self._status()

    async def _note_if_cancelled(self) -> None:
        """A run that is cancelled as it waits has no drive to tell its conversation."""
        stored = await self._service.read(self._run_id) if self._status() == "cancelled" else None
        if stored and (note := history_note(*stored, "CANCELLED")):
            with contextlib.suppress(StoreError):
                await self._storage.apply(note)

    def _longest_wait(self) -> timedelta | None:
        record = self._record()
        if record is None or record.status == "failed":
            return _KEEP_FAILED
        if record.expires is None or record.opening.definition != self._worker_group.group.digest:
            return None
        return timedelta(seconds=max(record.expires - workflow.time(), 0.001))

    def _take(self, order: wire.StartRequest) -> None:
        self._order, self._events, self._events_before, self._problem = order, [], 0, None

    def _continue_as_new(self, order: wire.StartRequest | None) -> None:
        """Go on in a new execution. This returns only if the run is too large for that."""
        rows = self._rows()
        size = sum(map(len, rows))
        # Each query of a finished run replays this, so what is hopeless is given up early.
        if size > wire.MAX_PAYLOAD and not wire.compressed(rows):
            return
        if order is not None:  # the next drive gives the events again, as replayed
            kept = []
        elif size > _LARGE_JOURNAL and limits_apply():
            kept = _latest(self._events)
        else:
            kept = list(map(_encoded, self._events))
        left = self._events_before + len(self._events) - len(kept)
        carried = _Continuation(wire.pack(self._storage), rows, kept, self._problem, order, left)
        if packed := wire.compressed([wire.encode(carried)]):
            self._has_continued = True
            workflow.continue_as_new(args=[self._run_id, packed])

    def _rows(self) -> list[msgspec.Raw]:
        found = run_now(self._storage.apply(op.ReadRun(self._run_id)))
        return list(map(msgspec.Raw, found[1])) if found else []

    async def _drive_within_limits(self, order: wire.StartRequest) -> None:
        budget, drive = self._budget, asyncio.create_task(self._drive(order))
        try:
            while True:
                await workflow.wait_condition(lambda: drive.done() or budget.needs_new_execution())
                if drive.done():
                    return drive.result()
                if limits_apply() and self._status() == "running":
                    self._continue_as_new(
                        wire.StartRequest(order.definition, None, None, None, False, None)
                    )
                if budget.is_exhausted and limits_apply():
                    drive.cancel()
                    await workflow.wait_condition(drive.done)
                    await self._fail(Failure(_TOO_LONG, "TOO_LARGE"))
                    return await self._release()
                budget.stay_in_this_execution()
        except asyncio.CancelledError:
            drive.cancel()
            raise

    async def _fail(self, failure: Failure) -> None:
        """End a run whose drive broke off. Nothing else would, and its effects must stay known."""
        stored = await self._service.read(self._run_id)
        if stored is None or stored.record.status != "running":
            return
        record, journal = stored
        doubts = tuple(map(journal.effects.doubt_about, journal.effects.in_doubt.values()))
        outcome = Outcome("failed", error=Problem.of(failure), pending=doubts)
        await self._storage.apply(op.FinishDrive(record.id, outcome, workflow.time()))
        self._problem = None
        if note := history_note(record, journal, failure.code):
            with contextlib.suppress(StoreError, Failure):
                await self._storage.apply(note)

    async def _drive(self, order: wire.StartRequest) -> None:
        group, storage = self._worker_group.group, self._storage
        if order.definition != group.digest:
            # This fails the workflow's task, not the workflow, and Temporal offers it again.
            raise RuntimeError(
                f'Run "{self._run_id}" needs a worker with the older "{group.name}".'
            )
        request, record = self._request(order), self._record()
        conversation = record.conversation if record else order.conversation
        shared = None if conversation is None else conversation_workflow(conversation)
        try:
            if shared:
                await run_activity(self._budget, "covey.take_turn", [shared, self._run_id], tries=0)
                request.history_until = await storage.send(shared, op.EndOfHistory())
            await self._service.start(group, request, self._listen)
        except (UsageError, StoreError, Failure) as error:
            self._problem = wire.Problem("usage", str(error))
            if self._status() == "running" and limits_apply():
                as_failure = Failure(str(error), "STORE_ERROR")
                await self._fail(error if isinstance(error, Failure) else as_failure)
        await self._release()

    async def _release(self) -> None:
        self._executor.withdraw_calls()
        run = self._record() or self._order
        if run and run.conversation is not None:
            with contextlib.suppress(StoreError):
                turn = op.PassTurn(self._run_id, "")
                await self._storage.send(conversation_workflow(run.conversation), turn)

    def _request(self, order: wire.StartRequest) -> RunRequest:
        return RunRequest(
            message=order.message,
            run_id=self._run_id,
            conversation=order.conversation,
            facts=order.facts,
            deps=self._worker_group.deps,
            allow_changed=order.allow_changed,
            origin=order.origin,
            files=order.files,
            files_are_stored=True,
            version=order.version,
        )

    def _listen(self, event: events.GroupEvent) -> None:
        # The client makes the first event and the last ones itself.
        final = isinstance(event, events.Error) and not event.recoverable
        if not (final or isinstance(event, events.Started | events.Complete)):
            if isinstance(event, events.AgentCompleted):
                untyped = msgspec.structs.replace(event.response, output=None)
                event = msgspec.structs.replace(event, response=untyped)
            is_old = isinstance(event, events.ToolCallCompleted) and event.replayed
            self._events.append(event if is_old else _encoded(event))

    @workflow.update(name="order")
    def order(self, data: bytes) -> bytes:
        """Start or resume the run. If it is under way, the caller just follows it."""
        order = wire.decode(data, wire.StartRequest)
        if self._order is None:
            self._take(order)
        return b""

    @order.validator
    def _check_order(self, data: bytes) -> None:
        order, group = wire.decode(data, wire.StartRequest), self._worker_group.group
        if order.definition != group.digest:
            raise UsageError(
                f'The workers have another definition of "{group.name}" than this process has. '
                "Restart them with the same files and the same --model."
            )
        if record := self._record():
            self._request(order).check_against(group, record)
            if record.status == "failed" and self._budget.is_exhausted:
                raise UsageError(f'Run "{record.id}" cannot go on: {_TOO_LONG}.')

    @workflow.update(name="answer")
    def answer(self, data: bytes) -> bytes:
        _clock.REPLAYED.set(True)
        given = wire.decode(data, entries.Resolved)
        kinds = ["approval", "question", "doubt"]
        answer = Answer(given.key, kinds, given.yes, given.value, given.by, given.arguments)
        try:
            run_now(self._service.answer(self._run_id, answer))
        except UsageError as error:
            return wire.encode(wire.Reply(problem=wire.Problem.of(error)))
        return wire.reply_with(None)

    @workflow.update(name="cancel")
    def cancel(self) -> None:
        _clock.REPLAYED.set(True)
        if self._status() not in (None, "completed"):
            run_now(self._service.cancel(self._run_id))

    @workflow.query(name="view")
    def view(self, rows_read: int, events_read: int | None) -> bytes:
        page = self._read_page(rows_read, events_read, len)
        page.in_parts = page.more
        data = wire.encode(page)
        return data if len(data) <= wire.MAX_PAYLOAD else wire.encode(wire.View(in_parts=True))

    @workflow.query(name="view_part")
    def view_part(self, rows_read: int, events_read: int | None, start: int) -> bytes:
        """Compressed, since a finished run is replayed for each query, and so needs few."""
        data = zlib.compress(wire.encode(self._read_page(rows_read, events_read, _packed_size)), 1)
        end = start + _PART_BYTES
        part = wire.ViewPart(hashlib.sha256(data).hexdigest(), data[start:end], end >= len(data))
        return wire.encode(part)

    def _read_page(
        self, rows_read: int, events_read: int | None, size_of: Callable[[Any], int]
    ) -> wire.View:
        """It has at least one row or event, however large. Only the last page has the record."""
        # A query may arrive just too late, and be answered by a replay, in which a validator's
        # default has come out differently. What counts is what the next execution was handed.
        if self._has_continued:
            return wire.View(more=True)
        view, room = wire.View(), _PART_BYTES
        unread: list[_Event] = []
        if events_read is not None:
            view.first_event = max(events_read, self._events_before)
            unread = self._events[view.first_event - self._events_before :]
        for new, sent in ((self._rows()[rows_read:], view.rows), (unread, view.events)):
            for piece in map(_encoded, new):
                if (room := room - size_of(piece) - 1) < 0 and (view.rows or view.events):
                    view.more = True
                    return view
                sent.append(piece)
        view.record, view.problem = self._record(), self._problem
        view.busy = self._order is not None
        return view


def _encoded(piece: _Event) -> msgspec.Raw:
    return piece if isinstance(piece, msgspec.Raw) else msgspec.Raw(wire.encode(piece))


def _packed_size(piece: msgspec.Raw) -> int:
    """The floor bounds the work of one query, which Temporal ends after two seconds."""
    return max(len(zlib.compress(piece, 1)), len(piece) // 16)


def _latest(every: list[_Event]) -> list[msgspec.Raw]:
    """What a reader who keeps up may not have read yet."""
    kept, room = list[msgspec.Raw](), wire.MAX_PAYLOAD
    for piece in map(_encoded, reversed(every)):
        if (room := room - len(piece)) < 0:
            break
        kept.append(piece)
    return kept[::-1]
