"""One run as a workflow. It drives the same runtime, over a journal that its history rebuilds."""

import contextlib
import zlib
from datetime import timedelta

import msgspec
from temporalio import workflow

from covey import _clock
from covey._errors import UsageError
from covey._runtime import people, records, stream
from covey._runtime.driver import Request, check_same_run, drive
from covey._runtime.entries import Resolved
from covey._runtime.records import RunRecord
from covey._runtime.store import StoreError
from covey._temporal import wire
from covey._temporal.keeper import EndOfHistory, Turnstile, conversation_keeper
from covey._temporal.world import Served, TemporalWorld, run_activity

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
        self._store = wire.unpack(carried.store)
        self._world = TemporalWorld(self._store, self._served)
        self._events, self._problem = carried.events, carried.problem
        self._order: wire.Order | None = None
        if record := self._record():
            for row in carried.rows:
                self._store.append_journal(record.number, bytes(row))

    def _record(self) -> RunRecord | None:
        return records.find_run(self._store, self._run_id)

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
                    timeout=_KEEP_FAILED if self._status() in ("failed", None) else None,
                )
            except TimeoutError:
                break
            if self._order is not None:
                await self._drive(self._order)
                self._order = None
                await workflow.wait_condition(workflow.all_handlers_finished)
                if self._order is None and len(packed := self._pack()) <= wire.MAX_PAYLOAD:
                    workflow.continue_as_new(args=[run_id, packed])
        return self._status()

    def _pack(self) -> bytes:
        carried = _Carried(wire.pack(self._store), self._rows(), self._events, self._problem)
        return zlib.compress(wire.encode(carried))

    def _rows(self) -> list[msgspec.Raw]:
        record = self._record()
        return list(map(msgspec.Raw, self._store.read_journal(record.number))) if record else []

    async def _drive(self, order: wire.Order) -> None:
        team, world = self._served.team, self._world
        if order.definition != team._digest:
            # This fails the workflow's task, not the workflow, and Temporal offers it again.
            raise RuntimeError(f'Run "{self._run_id}" needs a worker with the older "{team.name}".')
        request, record = self._request(order), self._record()
        conversation = record.conversation if record else order.conversation
        keeper = None if conversation is None else conversation_keeper(conversation)
        try:
            if keeper:
                await run_activity("covey.take_turn", [keeper, self._run_id], tries=0)
                request.history_until = await world.send(keeper, EndOfHistory(), writes=False)
            await drive(team, world, request, self._listen)
        except (UsageError, StoreError) as error:
            self._problem = wire.Problem("usage", str(error))
        world.withdraw_calls()
        if keeper:
            with contextlib.suppress(StoreError):
                await world.send(keeper, Turnstile(self._run_id, ""), writes=True)

    def _request(self, order: wire.Order) -> Request:
        return Request(
            message=order.message,
            run_id=self._run_id,
            conversation=order.conversation,
            facts=order.facts,
            deps=self._served.deps,
            allow_changed=order.allow_changed,
            origin=order.origin,
        )

    def _listen(self, event: stream.GroupEvent) -> None:
        # The client makes the first event and the last ones itself.
        final = isinstance(event, stream.Error) and not event.recoverable
        if not (final or isinstance(event, stream.Started | stream.Complete)):
            if isinstance(event, stream.AgentCompleted):
                untyped = msgspec.structs.replace(event.response, output=None)
                event = msgspec.structs.replace(event, response=untyped)
            self._events.append(msgspec.Raw(wire.encode(event)))

    @workflow.update
    def order(self, data: bytes) -> bytes:
        """Start or resume the run. If it is under way, the caller just follows it."""
        order = wire.decode(data, wire.Order)
        if self._order is None:
            self._order, self._events, self._problem = order, [], None
        return b""

    @order.validator
    def _check_order(self, data: bytes) -> None:
        order, team = wire.decode(data, wire.Order), self._served.team
        if order.definition != team._digest:
            raise UsageError(
                f'The workers have another definition of "{team.name}" than this process has. '
                "Restart them with the same files and the same --model."
            )
        if record := self._record():
            check_same_run(team, record, self._request(order))

    @workflow.update
    def answer(self, data: bytes) -> bytes:
        _clock.REPLAYED.set(True)
        try:
            people.settle(self._store, self._run_id, wire.decode(data, Resolved))
        except UsageError as error:
            return wire.encode(wire.Reply(problem=wire.Problem.of(error)))
        return wire.reply_with(None)

    @workflow.update
    def cancel(self) -> None:
        _clock.REPLAYED.set(True)
        if self._status() not in (None, "completed"):
            people.cancel(self._store, self._run_id)
            if self._order is not None and self._world.run is not None:
                self._world.run.stop_if_cancelled()

    @workflow.query
    def view(self, rows_read: int, events_read: int | None) -> bytes:
        view = wire.View(self._record(), [], [], self._order is not None, problem=self._problem)
        room = wire.MAX_PAYLOAD
        events = [] if events_read is None else self._events[events_read:]
        for new, sent in ((self._rows()[rows_read:], view.rows), (events, view.events)):
            for piece in new:
                view.more = view.more or room <= 0
                if not view.more:
                    sent.append(piece)
                    room -= len(piece)
        return wire.encode(view)
