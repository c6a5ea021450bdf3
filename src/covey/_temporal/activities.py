"""The calls themselves, made on whichever worker Temporal picks."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any

from temporalio import activity
from temporalio.client import Client, WorkflowUpdateFailedError
from temporalio.service import RPCError, RPCStatusCode

from covey._agents.model import Model
from covey._errors import Failure, NotDone, UsageError, describe
from covey._importing import import_object
from covey._runtime import (
    AnyTool,
    Arguments,
    Context,
    ErrorResult,
    File,
    LanguageModel,
    LocalExecutor,
    ModelError,
    ModelRequest,
    Tool,
    TurnInfo,
    hold,
    invoke,
    signature_of,
)
from covey._runtime import operations as op
from covey._temporal import shared_state, wire
from covey._temporal.executor import WORKER_SILENCE, WorkerGroup
from covey._temporal.turns import as_listed, described_tool, turn_from

_POLL_SECONDS = 0.1
# How long a run's write is waited for. It may have gone to another worker.
_WRITE_SECONDS = 2


class Activities:
    def __init__(self, client: Client, served: WorkerGroup) -> None:
        self._client = client
        self._worker_group = served
        # Side effects that nobody waits for any longer. They are never cancelled.
        self._unattended: set[asyncio.Task[bytes]] = set()
        self._writers = weakref.WeakValueDictionary[str, asyncio.Event]()
        self._last_in_line = weakref.WeakValueDictionary[str, asyncio.Event]()

    def all(self) -> list[Callable[..., Any]]:
        named = {
            "covey.tool": self._tool,
            "covey.model": self._model,
            "covey.list_tools": self._list_tools,
            "covey.probe": self._probe,
            "covey.keep": self._apply,
            "covey.take_turn": self._take_turn,
        }
        return [activity.defn(name=name)(_with_heartbeats(work)) for name, work in named.items()]

    def _turn(self, ref: wire.TurnRef) -> TurnInfo:
        return turn_from(
            ref, self._worker_group.group, self._worker_group.tools, self._worker_group.deps
        )

    async def _list_tools(self, data: bytes) -> bytes:
        agent = self._worker_group.group.everyone[wire.decode(data, str)]

        async def listed() -> list[wire.ListedTool]:
            tools = self._worker_group.tools[agent.name] = await LocalExecutor().list_tools(agent)
            return [as_listed(tool) for name, tool in tools.items() if name not in agent.tools]

        return await _as_reply(listed())

    async def _connect(self, job: wire.ToolJob) -> None:
        """It may have been another worker that listed the agent's tools."""
        agent, served = self._worker_group.group.everyone.get(job.turn.agent), self._worker_group
        if agent and agent.toolsets and job.tool not in served.tools.get(agent.name, agent.tools):
            try:
                served.tools[agent.name] = await LocalExecutor().list_tools(agent)
            except Failure as failure:
                raise NotDone(failure.message) from None

    def _find_tool(self, job: wire.ToolJob, turn: TurnInfo) -> AnyTool:
        if listed := turn.run.tools_of(turn.agent).get(job.tool):
            return listed
        if job.source.startswith("."):
            method = getattr(turn.group.pattern, job.source[1:])
            return method if isinstance(method, Tool) else Tool(method, name=job.tool)
        with contextlib.suppress(UsageError):
            found = import_object(job.source, Path.cwd())
            return found if isinstance(found, Tool) else Tool(found, name=job.tool)
        raise NotDone(
            "on Temporal any worker may get a call, so a tool must be on its member's list, at "
            "the top level of a module, or a method of the pattern"
        )

    async def _tool(self, data: bytes) -> bytes:
        job = wire.decode(data, wire.ToolJob)

        async def call() -> Any:
            await self._connect(job)
            turn = self._turn(job.turn)
            tool = self._find_tool(job, turn)
            context = Context(turn, None, job.turn.key)
            async with self._holding(turn.files):
                value = await invoke(tool, context, Arguments(job.arguments, job.exact))
                result = signature_of(tool).returns.store(value)
                for file in result.files:
                    await self._file_operation(op.StoreFile(file.sha256, file.data, []))
            return result

        if not job.side_effecting:
            return await _as_reply(call())
        self._unattended.add(task := asyncio.ensure_future(_as_reply(call())))
        task.add_done_callback(self._unattended.discard)
        return await asyncio.shield(task)

    @contextlib.asynccontextmanager
    async def _holding(self, files: Iterable[File]) -> AsyncIterator[list[object]]:
        """A job names files by their hashes. Inside this, their bytes can be read."""
        held: list[object] = []
        for sha256 in {file.sha256 for file in files}:
            if data := await self._file_operation(op.ReadFile(sha256)):
                held.append(hold(sha256, data))
        yield held

    async def _file_operation(self, operation: op.ReadFile | op.StoreFile) -> Any:
        sent = wire.SentOperation.of(shared_state.workflow_for(operation) or "", operation, None)
        return wire.decode(await self._send(sent), wire.Reply).unwrap(bytes | None)

    async def _probe(self, data: bytes) -> bytes:
        return await _as_reply(LocalExecutor().probe(self._turn(wire.decode(data, wire.TurnRef))))

    def _find_model(self, job: wire.ModelJob) -> LanguageModel:
        if job.settings is not None:
            return Model(**job.settings)
        return self._worker_group.group.everyone[job.owner or job.agent].all_models[job.model]

    async def _model(self, data: bytes) -> bytes:
        job = wire.decode(data, wire.ModelJob)
        tools = [described_tool(spec) for spec in job.tools]
        request = ModelRequest(
            job.agent,
            job.instructions,
            job.messages,
            tools,
            job.output_schema,
            job.index,
            job.timeout,
        )
        try:
            async with self._holding(file for message in job.messages for file in message.files):
                reply = await self._find_model(job).complete(request, lambda *_: None)
            outcome = wire.ModelOutcome(reply)
        except ModelError as error:
            outcome = wire.ModelOutcome(
                None, str(error), error.status, error.retry_after, error.kind, error.usage
            )
        except Exception as error:  # a script of the user's own
            outcome = wire.ModelOutcome(None, describe(error), 400)
        return wire.encode(outcome)

    async def _apply(self, data: bytes) -> bytes:
        sent, run = wire.decode(data, wire.SentOperation), activity.info().workflow_id or ""
        if sent.to_write:
            await self._wait_to_write(run, sent.workflow)
        try:
            return await self._send(sent)
        except WorkflowUpdateFailedError as error:
            return wire.encode(wire.Reply(problem=wire.Problem("store", str(error.cause))))
        finally:
            if not sent.to_write and (written := self._writers.get(run)):
                written.set()

    async def _wait_to_write(self, run: str, target: str) -> None:
        """Let runs that lost a race to write try again one at a time, not all at once.

        This only saves work: revisions keep the data right, also across workers.
        """
        loop = asyncio.get_running_loop()
        before = self._last_in_line.get(target)
        written = self._last_in_line[target] = self._writers[run] = asyncio.Event()
        try:
            if before is not None:
                await before.wait()
        finally:
            loop.call_later(_WRITE_SECONDS, written.set)

    def _send(self, sent: wire.SentOperation) -> Coroutine[Any, Any, bytes]:
        return shared_state.send(self._client, self._worker_group.task_queue, sent)

    async def _take_turn(self, data: bytes) -> bytes:
        """Wait until no other run is at work in this conversation."""
        conversation, run_id = wire.decode(data, tuple[str, str])

        async def turn(old: str, new: str, id: str | None) -> str:
            sent = wire.SentOperation.of(conversation, op.PassTurn(old, new), id)
            return str(wire.decode(await self._send(sent), wire.Reply).unwrap())

        info, tries = activity.info(), 0
        holder = await turn("", "", None)
        while holder != run_id:
            if holder and await self._is_open(holder):
                await asyncio.sleep(_POLL_SECONDS)
                holder = await turn("", "", None)
            else:
                tries += 1
                id = f"{info.workflow_run_id}.{info.activity_id}.{info.attempt}.{tries}"
                holder = await turn(holder, run_id, id)
        return b""

    async def _is_open(self, run_id: str) -> bool:
        """A run that someone terminated in Temporal never passes its turn on."""
        handle = self._client.get_workflow_handle(f"{self._worker_group.task_queue}/run/{run_id}")
        try:
            return (await handle.describe()).close_time is None
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return False


async def _as_reply(call: Awaitable[Any]) -> bytes:
    try:
        reply = wire.reply_with(await call)
        if len(reply) <= wire.MAX_RESULT:
            return reply
        problem = wire.Problem("raised", "a result too large for Temporal to carry")
    except NotDone as error:
        problem = wire.Problem("not_done", describe(error))
    except ErrorResult as error:
        problem = wire.Problem("error_result", describe(error))
    except Failure as failure:
        problem = wire.Problem.of(failure)
    except (Exception, SystemExit) as error:
        problem = wire.Problem("raised", describe(error))
    return wire.encode(wire.Reply(problem=problem))


def _with_heartbeats(
    work: Callable[[bytes], Awaitable[bytes]],
) -> Callable[[bytes], Awaitable[bytes]]:
    """These heartbeats tell Temporal that the worker lives. Deadlines judge the work itself."""

    async def beat() -> None:
        while True:
            await asyncio.sleep(WORKER_SILENCE.total_seconds() / 8)
            activity.heartbeat()

    async def run(data: bytes) -> bytes:
        beating = asyncio.ensure_future(beat())
        try:
            return await work(data)
        finally:
            beating.cancel()

    return run
