"""The caller's side: a `RunService` that starts runs in Temporal and follows them there."""

import asyncio
import contextlib
import functools
import secrets
import time
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import msgspec
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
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
from covey._runtime import (
    PATIENCE,
    Answer,
    GroupSpec,
    Journal,
    Result,
    RunRecord,
    RunRequest,
    RunService,
    StoredRun,
    StoreError,
    TemporalAddress,
    announce_end,
    entries,
    events,
    new_run_id,
    nothing_to_cancel,
    response_of,
    started_event,
)
from covey._runtime import operations as op
from covey._temporal import shared_state, wire
from covey._temporal.queries import query
from covey._temporal.workflow import RunWorkflow

T = TypeVar("T")

_WORKER_PATIENCE = 10
_QUERY_TIMEOUT = timedelta(seconds=20)
_QUICK_POLL, _SLOW_POLL = 0.02, 0.25
# For all of a caller's runs together. Each poll takes a worker's time from the runs themselves.
_POLLS_A_SECOND = 20
_MOST_LISTED = 200
# More than any journal has, so that a view brings the record alone.
_ALL_ROWS = 2**31
_TRANSIENT = (
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.FAILED_PRECONDITION,
    RPCStatusCode.RESOURCE_EXHAUSTED,
)

_StreamedEvent = (
    events.AgentStarted
    | events.TextChunk
    | events.ReasoningChunk
    | events.ToolCallStarted
    | events.ToolCallCompleted
    | events.AgentCompleted
    | events.Error
)


async def connect(place: TemporalAddress) -> Client:
    """TLS, API keys and a namespace left out come from Temporal's own variables and profile."""
    options: Any = ClientConfig.load_client_connect_config()
    namespace = place.namespace or options.get("namespace") or "default"
    options.update(target_host=place.address, namespace=namespace)
    try:
        return await Client.connect(**options)
    except RuntimeError:
        raise UsageError(
            f"No Temporal service answers at {place.address}. For a local one, run: "
            "temporal server start-dev"
        ) from None


class TemporalRunService(RunService):
    """It keeps nothing itself. Each run's workflow answers for that run."""

    runs_outlive_caller = True

    def __init__(self, place: TemporalAddress) -> None:
        self._place = place
        self._client: Client | None = None
        self._followed = 0

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        self._client = self._client or await connect(self._place)
        try:
            yield self._client
        except WorkflowUpdateFailedError as error:
            raise UsageError(getattr(error.cause, "message", str(error.cause))) from None
        except RPCError as error:
            hint = " Is `covey worker` running?" if error.status in _TRANSIENT else ""
            raise StoreError(f"Temporal at {self._place.address}: {error}.{hint}") from None

    def _handle(self, client: Client, run_id: str) -> WorkflowHandle[Any, Any]:
        return client.get_workflow_handle(wire.run_workflow_id(self._place, run_id))

    async def start(
        self,
        group: GroupSpec,
        request: RunRequest,
        listener: events.Listener | None = None,
        on_queued: Callable[[], None] | None = None,
    ) -> Result:
        """A run waits for its conversation inside its workflow, so `on_queued` is never called."""
        request.check()
        if request.deps is not None:
            raise UsageError("On Temporal, tools run in the workers. Use `covey worker --deps`.")
        started, run_id = time.time(), request.run_id or new_run_id()
        async with self._connected() as client:
            await self._require_worker(client, group)
            record = (await self._view(client, run_id, _ALL_ROWS, None)).record
            if record is not None:
                request.check_against(group, record)
            elif request.message is None:
                raise await self.no_such_run(run_id)
            else:
                request.check_size()
                await self.store_files(run_id, request)
            is_final = record is not None and record.is_final
            if not is_final:
                await self._order(client, group, run_id, request)
            if listener:
                listener(started_event(group, run_id, record is not None))
            self._followed += 1
            try:
                stored = await self._follow(client, group, run_id, None if is_final else listener)
            finally:
                self._followed -= 1
        result = stored.result(group)
        if listener:
            announce_end(group, result, time.time() - started, listener)
        return result

    async def _require_worker(self, client: Client, group: GroupSpec) -> None:
        question = DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=wire.queue_of(self._place, group.name)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        give_up = time.monotonic() + _WORKER_PATIENCE
        while not (await client.workflow_service.describe_task_queue(question)).pollers:
            if time.monotonic() > give_up:
                raise UsageError(f'No worker serves "{group.name}". Start one with: covey worker')
            await asyncio.sleep(0.05)

    async def _order(
        self, client: Client, group: GroupSpec, run_id: str, request: RunRequest
    ) -> None:
        order = wire.StartRequest(
            group.digest,
            request.message,
            request.conversation,
            None if request.facts is None else dict(request.facts),
            request.allow_changed,
            None if request.origin is None else dict(request.origin),
            None if request.files is None else tuple(request.files),
            request.version,
        )
        if len(data := wire.encode(order)) > wire.MAX_PAYLOAD // 2:
            raise UsageError("The message and its facts are too large for Temporal to carry.")
        start: WithStartWorkflowOperation[RunWorkflow, str | None] = WithStartWorkflowOperation(
            RunWorkflow.run,
            args=[run_id, b""],
            id=wire.run_workflow_id(self._place, run_id),
            task_queue=wire.queue_of(self._place, group.name),
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
        )
        with contextlib.suppress(WorkflowAlreadyStartedError):  # it has just finished
            await client.execute_update_with_start_workflow(
                RunWorkflow.order, data, start_workflow_operation=start
            )

    async def _follow(
        self, client: Client, group: GroupSpec, run_id: str, listener: events.Listener | None
    ) -> StoredRun:
        rows: list[bytes] = []
        events_read, pause = 0, _QUICK_POLL
        while True:
            try:
                view = await self._view(
                    client, run_id, len(rows), events_read if listener else None
                )
            except RPCError as error:
                if error.status not in _TRANSIENT:
                    raise
                await asyncio.sleep(_SLOW_POLL)  # a worker died, and another will take over
                continue
            rows += map(bytes, view.rows)
            events_read = (view.first_event or events_read) + len(view.events)
            if listener:
                _pass_on(view.events, rows, group, listener)
            if view.problem is not None and not (view.record and view.record.is_final):
                raise view.problem.as_error()
            if view.record is not None and not view.busy:
                return StoredRun(view.record, Journal.from_rows(rows))
            handle = self._handle(client, run_id)
            if pause == _SLOW_POLL and (await handle.describe()).close_time and view.busy:
                if (await self._view(client, run_id, _ALL_ROWS, None)).busy:
                    raise UsageError(f'Run "{run_id}" was terminated in Temporal.')
            pause = min(1.2 * pause, _SLOW_POLL)
            await asyncio.sleep(max(pause, self._followed / _POLLS_A_SECOND))

    async def _view(
        self, client: Client, run_id: str, rows_read: int, events_read: int | None
    ) -> wire.View:
        """All that is new of a run, in as many queries as that takes."""
        handle = self._handle(client, run_id)
        rows: list[msgspec.Raw] = []
        new_events: list[msgspec.Raw] = []
        is_large = False
        while True:
            try:
                view = await _read_page(
                    handle, rows_read + len(rows), events_read, is_large=is_large
                )
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND and not _is_about_namespace(error):
                    return wire.View()
                raise
            rows += view.rows
            new_events += view.events
            is_large = view.in_parts
            if events_read is not None:
                events_read = (view.first_event or events_read) + len(view.events)
            if not view.more:
                view.rows, view.events = rows, new_events
                view.first_event = events_read and events_read - len(new_events)
                return view

    async def find(self, run_id: str) -> RunRecord | None:
        async with self._connected() as client:
            return (await self._view(client, run_id, _ALL_ROWS, None)).record

    async def read(self, run_id: str) -> StoredRun | None:
        async with self._connected() as client:
            view = await self._view(client, run_id, 0, None)
        if view.record is None:
            return None
        return StoredRun(view.record, Journal.from_rows(map(bytes, view.rows)))

    async def no_such_run(self, run_id: str) -> UsageError:
        return UsageError(f'Temporal at {self._place.address} has no run "{run_id}".')

    async def is_retired(self, run_id: str) -> bool:
        return False

    async def status_of(self, record: RunRecord) -> str:
        return record.status  # Temporal finishes what it began, so no run is ever "interrupted"

    async def list_runs(
        self, *, group: str | None = None, status: str | None = None, limit: int | None = None
    ) -> list[RunRecord]:
        """With a `status`, only the latest 200 are looked at, since each takes a query."""
        prefix = wire.run_workflow_id(self._place, "")
        wanted = f"WorkflowType = '{wire.RUN}' AND ExecutionStatus != 'ContinuedAsNew'"
        most = limit if limit and status is None else _MOST_LISTED
        run_ids: dict[str, None] = {}
        async with self._connected() as client:
            async for each in client.list_workflows(wanted):
                fits = group is None or each.task_queue == wire.queue_of(self._place, group)
                if fits and each.id.startswith(prefix):
                    run_ids[each.id.removeprefix(prefix)] = None
                if len(run_ids) == most:
                    break
        records = [await self.find(run_id) for run_id in run_ids]
        return [record for record in records if record and status in (None, record.status)][:limit]

    async def answer(self, run_id: str, answer: Answer, *, patience: float = PATIENCE) -> None:
        entry = wire.encode(answer.entry_for(await self.get_record(run_id)))
        async with self._connected() as client:
            reply = await self._handle(client, run_id).execute_update(RunWorkflow.answer, entry)
        wire.decode(reply, wire.Reply).unwrap()

    async def cancel(self, run_id: str, *, patience: float = PATIENCE) -> None:
        status = (await self.get_record(run_id)).status
        if status == "completed":
            raise nothing_to_cancel(run_id)
        if status != "cancelled":
            async with self._connected() as client:
                await self._handle(client, run_id).execute_update(RunWorkflow.cancel)

    async def cancel_unstarted(self, group: GroupSpec, request: RunRequest) -> None:
        raise UsageError(f'Run "{request.run_id}" is being handed to Temporal. Try again soon.')

    async def apply(self, operation: op.Operation[T], *, patience: float = PATIENCE) -> T:
        target = shared_state.workflow_for(operation) or "shared"
        once = secrets.token_hex(16) if operation.writes else None
        async with self._connected() as client:
            sent = wire.SentOperation.of(target, operation, once)
            sending = shared_state.send(client, self._place.task_queue, sent)
            try:
                reply = await asyncio.wait_for(sending, _QUERY_TIMEOUT.total_seconds())
            except TimeoutError:
                raise StoreError("No worker answers. Start one with: covey worker") from None
        value: T = wire.decode(reply, wire.Reply).unwrap(wire.result_type(type(operation)))
        return value

    async def delete(self, run_ids: Sequence[str], *, force: bool = False) -> NoReturn:
        _refuse("Deleting a run")

    async def prune(
        self, *, older_than: float | None, keep: int, group: str | None, dry_run: bool = False
    ) -> NoReturn:
        _refuse("Pruning")

    async def forget(self, conversation: str) -> NoReturn:
        _refuse("Forgetting a conversation")

    def alone(self, job: str, refusal: str) -> NoReturn:
        _refuse("Sleeptime's timer")


async def _read_page(
    handle: WorkflowHandle[Any, Any], rows_read: int, events_read: int | None, *, is_large: bool
) -> wire.View:
    ask = functools.partial(query, handle, timeout=_QUERY_TIMEOUT)
    if not is_large:
        view = wire.decode(await ask("view", rows_read, events_read), wire.View)
        if not view.in_parts:
            return view
    data, digest = b"", ""
    while True:
        sent = await ask("view_part", rows_read, events_read, len(data))
        part = wire.decode(sent, wire.ViewPart)
        if data and part.digest != digest:  # the run has moved on meanwhile
            data = b""
            continue
        data, digest = data + part.data, part.digest
        if part.is_last:
            view = wire.decode(zlib.decompress(data), wire.View)
            return msgspec.structs.replace(view, in_parts=True)


def _refuse(feature: str) -> NoReturn:
    raise UsageError(f"{feature} needs SQLite or PostgreSQL, and this group is on Temporal.")


def _is_about_namespace(error: RPCError) -> bool:
    details = error.grpc_status.details if error.raw_grpc_status else ()
    return any(detail.Is(NamespaceNotFoundFailure.DESCRIPTOR) for detail in details)


def _pass_on(
    sent: list[msgspec.Raw], rows: list[bytes], group: GroupSpec, listener: events.Listener
) -> None:
    """Only here are the members' types known, so each typed answer is made again."""
    answers: dict[str, entries.Answered] | None = None
    for data in sent:
        event = msgspec.json.decode(data, type=_StreamedEvent)
        if isinstance(event, events.AgentCompleted):
            if answers is None:
                ended = Journal.from_rows(rows).ended.values()
                answers = {e.event.event_id: e for e in ended if isinstance(e, entries.Answered)}
            answered = answers.get(event.response.event_id)
            if answered and "withheld" not in answered.event.payload:
                event = msgspec.structs.replace(event, response=response_of(answered, group))
        listener(event)
