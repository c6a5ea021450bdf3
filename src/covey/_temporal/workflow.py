"""One run as a workflow. It drives the same runtime, over a journal that its history rebuilds."""

import contextlib
import zlib
from datetime import timedelta

import msgspec
from temporalio import workflow

from covey import _clock
from covey._clock import run_now
from covey._errors import UsageError
from covey._runtime import (
    Answer,
    LocalRunService,
    RunRecord,
    RunRequest,
    StoreError,
    entries,
    events,
    history_note,
)
from covey._runtime import operations as op
from covey._temporal import wire
from covey._temporal.executor import Served, TemporalExecutor, run_activity
from covey._temporal.shared_state import conversation_workflow
from covey._temporal.storage import WorkflowStorage

# A failed run stays open this long, so that it can be resumed. One that waits stays for good.
_KEEP_FAILED = timedelta(days=30)

# By task queue. The worker fills this in before it polls.
SERVED: dict[str, Served] = {}


class _Carried(msgspec.Struct):
    """What one execution hands to the next."""

    store: bytes = b""
    rows: list[msgspec.Raw] = []
    events: list[msgspec.Raw] = []
    problem: wire.Problem | None = None


@workflow.defn(name=wire.RUN, sandboxed=False)
class RunWorkflow:
    """At every stop it starts anew from its journal, so no old code is needed to replay it."""

    @workflow.init
    def __init__(self, run_id: str, packed: bytes) -> None:
        carried = wire.decode(zlib.decompress(packed), _Carried) if packed else _Carried()
        self._run_id = run_id
        self._served = SERVED[workflow.info().task_queue]
        self._storage = WorkflowStorage()
        wire.unpack(carried.store, self._storage, map(bytes, carried.rows))
        self._executor = TemporalExecutor(self._served)
        self._service = LocalRunService(self._storage, self._executor)
        self._events, self._problem = carried.events, carried.problem
        self._order: wire.Order | None = None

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
                self._order = wire.Order(self._served.group.digest, None, None, None, False, None)
                self._events, self._problem = [], None
            if self._order is not None:
                await self._drive(self._order)
                self._order = None
                await workflow.wait_condition(workflow.all_handlers_finished)
                if self._order is None and len(packed := self._pack()) <= wire.MAX_PAYLOAD:
                    workflow.continue_as_new(args=[run_id, packed])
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
        if record.expires is None or record.opening.definition != self._served.group.digest:
            return None
        return timedelta(seconds=max(record.expires - workflow.time(), 0.001))

    def _pack(self) -> bytes:
        carried = _Carried(wire.pack(self._storage), self._rows(), self._events, self._problem)
        return zlib.compress(wire.encode(carried))

    def _rows(self) -> list[msgspec.Raw]:
        found = run_now(self._storage.apply(op.ReadRun(self._run_id)))
        return list(map(msgspec.Raw, found[1])) if found else []

    async def _drive(self, order: wire.Order) -> None:
        group, storage = self._served.group, self._storage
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
                await run_activity("covey.take_turn", [shared, self._run_id], tries=0)
                request.history_until = await storage.send(shared, op.EndOfHistory())
            await self._service.start(group, request, self._listen)
        except (UsageError, StoreError) as error:
            self._problem = wire.Problem("usage", str(error))
        self._executor.withdraw_calls()
        if shared:
            with contextlib.suppress(StoreError):
                await storage.send(shared, op.PassTurn(self._run_id, ""))

    def _request(self, order: wire.Order) -> RunRequest:
        return RunRequest(
            message=order.message,
            run_id=self._run_id,
            conversation=order.conversation,
            facts=order.facts,
            deps=self._served.deps,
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
            self._events.append(msgspec.Raw(wire.encode(event)))

    @workflow.update(name="order")
    def order(self, data: bytes) -> bytes:
        """Start or resume the run. If it is under way, the caller just follows it."""
        order = wire.decode(data, wire.Order)
        if self._order is None:
            self._order, self._events, self._problem = order, [], None
        return b""

    @order.validator
    def _check_order(self, data: bytes) -> None:
        order, group = wire.decode(data, wire.Order), self._served.group
        if order.definition != group.digest:
            raise UsageError(
                f'The workers have another definition of "{group.name}" than this process has. '
                "Restart them with the same files and the same --model."
            )
        if record := self._record():
            self._request(order).check_against(group, record)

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
        view = wire.View(self._record(), [], [], self._order is not None, problem=self._problem)
        room = wire.MAX_PAYLOAD
        unread = [] if events_read is None else self._events[events_read:]
        for new, sent in ((self._rows()[rows_read:], view.rows), (unread, view.events)):
            for piece in new:
                view.more = view.more or room <= 0
                if not view.more:
                    sent.append(piece)
                    room -= len(piece)
        return wire.encode(view)
