"""The caller's side: it starts runs in Temporal, follows them, and mirrors them into a store."""

import asyncio
import contextlib
import secrets
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowHandle,
    WorkflowUpdateFailedError,
)
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from covey._errors import UsageError
from covey._runtime import records, stream
from covey._runtime.driver import Request, announce_end, announce_start, check_same_run
from covey._runtime.entries import Answered, Resolved
from covey._runtime.home import Temporal
from covey._runtime.journal import Journal
from covey._runtime.locks import Locks
from covey._runtime.reading import result_of, typed
from covey._runtime.records import RunRecord
from covey._runtime.result import Result
from covey._runtime.shared import Operation
from covey._runtime.store import Store, StoreError
from covey._runtime.team import Team
from covey._temporal import keeper, wire
from covey._temporal.workflow import RunWorkflow

T = TypeVar("T")

_WORKER_PATIENCE = 10
_QUERY_TIMEOUT = timedelta(seconds=20)
_QUICK_POLL, _SLOW_POLL = 0.02, 0.25
# For all of a caller's runs together. Each poll takes a worker's time from the runs themselves.
_POLLS_A_SECOND = 20
_MOST_LISTED = 200
# Longer than any query takes, so that no run is dropped from the mirror while it is being copied.
_MIRRORED_SECONDS = 300
_PASSING = (
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.FAILED_PRECONDITION,
    RPCStatusCode.RESOURCE_EXHAUSTED,
)

_Midstream = (
    stream.AgentStarted
    | stream.TextChunk
    | stream.ReasoningChunk
    | stream.ToolCallStarted
    | stream.ToolCallCompleted
    | stream.AgentCompleted
    | stream.Error
)


async def connect(place: Temporal) -> Client:
    """TLS and API keys come from Temporal's own environment variables and profile."""
    options: Any = ClientConfig.load_client_connect_config()
    options.update(target_host=place.address, namespace=place.namespace)
    try:
        return await Client.connect(**options)
    except RuntimeError:
        raise UsageError(
            f"No Temporal service answers at {place.address}. For a local one, run: "
            "temporal server start-dev"
        ) from None


class _AlwaysDriven(Locks):
    def is_held(self, name: str) -> bool:
        return True  # Temporal finishes what it began, so no run is ever "interrupted"


class Mirror(Store):
    def __init__(self, place: Temporal) -> None:
        super().__init__()
        self.home = TemporalHome(place, self)
        self.locks = _AlwaysDriven()


class TemporalHome:
    def __init__(self, place: Temporal, mirror: Store) -> None:
        self._place = place
        self._mirror = mirror
        self._client: Client | None = None
        self._followed = 0
        self._last_seen: OrderedDict[str, float] = OrderedDict()

    @contextlib.asynccontextmanager
    async def _calling(self) -> AsyncIterator[Client]:
        self._client = self._client or await connect(self._place)
        try:
            yield self._client
        except WorkflowUpdateFailedError as error:
            raise UsageError(getattr(error.cause, "message", str(error.cause))) from None
        except RPCError as error:
            hint = " Is `covey worker` running?" if error.status in _PASSING else ""
            raise StoreError(f"Temporal at {self._place.address}: {error}.{hint}") from None

    def _handle(self, client: Client, run_id: str) -> WorkflowHandle[Any, Any]:
        return client.get_workflow_handle(wire.run_workflow_id(self._place, run_id))

    async def drive(self, team: Team, request: Request, listener: stream.Listener | None) -> Result:
        if request.deps is not None:
            raise UsageError("On Temporal, tools run in the workers. Use `covey worker --deps`.")
        started, run_id = time.time(), request.run_id or f"run-{secrets.token_hex(6)}"
        async with self._calling() as client:
            await self._require_worker(client, team)
            record = (await self._view(client, run_id, None)).record
            if record is not None:
                check_same_run(team, record, request)
            elif request.message is None:
                raise UsageError(f'Temporal at {self._place.address} has no run "{run_id}".')
            if record is None or record.status not in ("completed", "cancelled"):
                await self._order(client, team, run_id, request)
            if listener:
                announce_start(team, run_id, record is not None, listener)
            finished = record is not None and record.status in ("completed", "cancelled")
            if record is None or not finished:
                self._followed += 1
                try:
                    record = await self._follow(client, team, run_id, listener)
                finally:
                    self._followed -= 1
        result = result_of(record, Journal.read(self._mirror, record.number), team)
        if listener:
            announce_end(team, result, time.time() - started, listener)
        return result

    async def _require_worker(self, client: Client, team: Team) -> None:
        question = DescribeTaskQueueRequest(
            namespace=self._place.namespace,
            task_queue=TaskQueue(name=wire.queue_of(self._place, team.name)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        give_up = time.monotonic() + _WORKER_PATIENCE
        while not (await client.workflow_service.describe_task_queue(question)).pollers:
            if time.monotonic() > give_up:
                raise UsageError(f'No worker serves "{team.name}". Start one with: covey worker')
            await asyncio.sleep(0.05)

    async def _order(self, client: Client, team: Team, run_id: str, request: Request) -> None:
        order = wire.Order(
            team._digest,
            request.message,
            request.conversation,
            None if request.facts is None else dict(request.facts),
            request.allow_changed,
            None if request.origin is None else dict(request.origin),
        )
        if len(data := wire.encode(order)) > wire.MAX_PAYLOAD // 2:
            raise UsageError("The message and its facts are too large for Temporal to carry.")
        start: WithStartWorkflowOperation[RunWorkflow, str | None] = WithStartWorkflowOperation(
            RunWorkflow.run,
            args=[run_id, b""],
            id=wire.run_workflow_id(self._place, run_id),
            task_queue=wire.queue_of(self._place, team.name),
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
        )
        with contextlib.suppress(WorkflowAlreadyStartedError):  # it has just finished
            await client.execute_update_with_start_workflow(
                RunWorkflow.order, data, start_workflow_operation=start
            )

    async def _follow(
        self, client: Client, team: Team, run_id: str, listener: stream.Listener | None
    ) -> RunRecord:
        events_read, pause = 0, _QUICK_POLL
        while True:
            try:
                view = await self._view(client, run_id, events_read if listener else None)
            except RPCError as error:
                if error.status not in _PASSING:
                    raise
                await asyncio.sleep(_SLOW_POLL)  # a worker died, and another will take over
                continue
            events_read += len(view.events)
            for data in view.events if listener else ():
                event = msgspec.json.decode(data, type=_Midstream)
                if listener:
                    listener(self._with_output(team, view, event))
            if view.problem is not None:
                raise view.problem.as_error()
            if view.record is not None and not view.busy:
                return view.record
            handle = self._handle(client, run_id)
            if pause == _SLOW_POLL and (await handle.describe()).close_time and view.busy:
                if (await self._view(client, run_id, None)).busy:
                    raise UsageError(f'Run "{run_id}" was terminated in Temporal.')
            pause = min(1.2 * pause, _SLOW_POLL)
            await asyncio.sleep(max(pause, self._followed / _POLLS_A_SECOND))

    def _with_output(self, team: Team, view: wire.View, event: Any) -> Any:
        """Only here are the members' types known, so a typed answer is made again."""
        if not isinstance(event, stream.AgentCompleted) or view.record is None:
            return event
        for entry in Journal.read(self._mirror, view.record.number).ended.values():
            if type(entry) is Answered and entry.event.event_id == event.response.event_id:
                typed_by = event.agent if entry.typed_by is None else entry.typed_by
                output = typed(team, entry.event.payload["output"], typed_by)
                response = msgspec.structs.replace(event.response, output=output)
                return msgspec.structs.replace(event, response=response)
        return event

    async def _view(self, client: Client, run_id: str, events_read: int | None) -> wire.View:
        """Copy what is new of a run into the mirror. The view has the mirror's record."""
        store, events = self._mirror, list[msgspec.Raw]()
        while True:
            self._keep(run_id)
            known = store.query("SELECT number FROM runs WHERE id = ?", run_id)
            rows_read = len(store.read_journal(known[0][0])) if known else 0
            read = [rows_read, None if events_read is None else events_read + len(events)]
            try:
                data = await self._handle(client, run_id).query(
                    RunWorkflow.view, args=read, rpc_timeout=_QUERY_TIMEOUT
                )
            except RPCError as error:
                if (
                    error.status == RPCStatusCode.NOT_FOUND
                    and "namespace" not in str(error).lower()
                ):
                    return wire.View()
                raise
            view = wire.decode(data, wire.View)
            events += view.events
            if view.record is not None:
                self._copy(view.record, view.rows, rows_read)
            if not view.more:
                return msgspec.structs.replace(view, events=events)

    def _keep(self, run_id: str) -> None:
        """Drop the runs that nobody has looked at lately, or a server would grow for ever."""
        store, seen, now = self._mirror, self._last_seen, time.monotonic()
        with store.transaction():
            seen[run_id] = now
            seen.move_to_end(run_id)
            while seen[oldest := next(iter(seen))] < now - _MIRRORED_SECONDS:
                del seen[oldest]
                for (number,) in store.query(
                    "DELETE FROM runs WHERE id = ? RETURNING number", oldest
                ):
                    store.delete_journal(number)

    def _copy(self, record: RunRecord, rows: list[msgspec.Raw], first: int) -> None:
        store = self._mirror
        with store.transaction():
            known = store.query("SELECT number FROM runs WHERE id = ?", record.id)
            if not known:
                about = record.id, record.team, record.conversation, record.opening, record.created
                known = [(records.create_run(store, *about).number,)]
            record.number = known[0][0]
            records.save_run(store, record, record.updated)
            # Another caller may have copied some of them meanwhile.
            for row in rows[len(store.read_journal(record.number)) - first :]:
                store.append_journal(record.number, bytes(row))

    def _wait_for(self, call: Coroutine[Any, Any, T]) -> T:
        with ThreadPoolExecutor(1) as thread:  # the caller may be inside a running loop
            return thread.submit(asyncio.run, call).result()

    def refresh(self, run_id: str) -> None:
        async def look() -> None:
            async with self._calling() as client:
                await self._view(client, run_id, None)

        self._wait_for(look())

    def refresh_latest(self, team: str | None, limit: int) -> None:
        prefix = wire.run_workflow_id(self._place, "")
        wanted = f"WorkflowType = '{wire.RUN}' AND ExecutionStatus != 'ContinuedAsNew'"

        async def look() -> None:
            async with self._calling() as client:
                found: list[str] = []
                async for each in client.list_workflows(wanted):
                    mine = team is None or each.task_queue == wire.queue_of(self._place, team)
                    if mine and each.id.startswith(prefix):
                        found.append(each.id.removeprefix(prefix))
                    if len(found) == (limit if limit > 0 else _MOST_LISTED):
                        break
                for run_id in reversed(found):
                    await self._view(client, run_id, None)

        self._wait_for(look())

    def answer(self, run_id: str, resolved: Resolved) -> None:
        async def tell() -> bytes:
            async with self._calling() as client:
                handle = self._handle(client, run_id)
                return await handle.execute_update(RunWorkflow.answer, wire.encode(resolved))

        wire.decode(self._wait_for(tell()), wire.Reply).open()

    def cancel(self, run_id: str) -> None:
        async def tell() -> None:
            async with self._calling() as client:
                await self._handle(client, run_id).execute_update(RunWorkflow.cancel)

        self._wait_for(tell())

    def apply(self, operation: Operation[T]) -> T:
        target = keeper.keeper_of(operation) or "shared"
        only_reads = type(operation).__name__.startswith("Read")
        errand = wire.Errand.of(target, operation, None if only_reads else secrets.token_hex(16))

        async def send() -> bytes:
            async with self._calling() as client:
                sending = keeper.send(client, self._place.task_queue, errand)
                try:
                    return await asyncio.wait_for(sending, _QUERY_TIMEOUT.total_seconds())
                except TimeoutError:
                    raise StoreError("No worker answers. Start one with: covey worker") from None

        reply = wire.decode(self._wait_for(send()), wire.Reply)
        value: T = reply.open(wire.result_type(type(operation)))
        return value
