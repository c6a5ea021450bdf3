"""The far side of the door inside a workflow: every call becomes an activity."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import math
import random
from collections.abc import Callable, Coroutine, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

from covey._errors import CoveyError, NotDone, describe
from covey._runtime.block_store import Written
from covey._runtime.codec import ANY
from covey._runtime.context import Context
from covey._runtime.entries import Entry
from covey._runtime.journal import Journal
from covey._runtime.messages import LanguageModel, ModelError, ModelReply, ModelRequest, OnChunk
from covey._runtime.run import Run
from covey._runtime.shared import Claim, Operation, ReleaseClaim, WriteState
from covey._runtime.store import Store, StoreError
from covey._runtime.team import Team
from covey._runtime.tool import Tool
from covey._runtime.turn import Turn, digest
from covey._runtime.world import World
from covey._temporal import wire
from covey._temporal.keeper import keeper_of

T = TypeVar("T")

# A worker that is silent for this long is taken to be dead, and its activities to be lost.
WORKER_SILENCE = timedelta(seconds=8)
# covey's own deadlines end calls. This one is only there because Temporal demands it.
_LONG = timedelta(days=30)
_TRIES_IF_A_WORKER_DIES = 5


@dataclasses.dataclass
class Served:
    """A group as one worker has it: connected, and with its tools' live objects."""

    team: Team
    task_queue: str
    tools: Mapping[str, Mapping[str, Tool[Any]]]
    deps: Any


class _Lost(CoveyError):
    """An activity ended with no word from covey's own code."""


async def run_activity(name: str, job: Any, *, tries: int) -> bytes:
    """Activities return their errors, so Temporal retries one only when its worker has died."""
    try:
        reply: bytes = await workflow.execute_activity(
            name,
            wire.encode(job),
            result_type=bytes,
            start_to_close_timeout=_LONG,
            heartbeat_timeout=WORKER_SILENCE,
            retry_policy=RetryPolicy(maximum_attempts=tries, maximum_interval=timedelta(seconds=5)),
        )
    except ActivityError as error:
        if isinstance(error.cause, CancelledError):
            raise asyncio.CancelledError from None
        raise _Lost(f"its worker was lost ({describe(error.cause or error)})") from None
    return reply


class TemporalWorld(World):
    def __init__(self, store: Store, served: Served) -> None:
        super().__init__(store)
        self.run: Run | None = None
        self._served = served
        self._lost_a_race = False
        self._in_order = asyncio.Lock()
        self._calls: dict[asyncio.Task[Any] | None, None] = {}

    def withdraw_calls(self) -> None:
        """A call that no worker has begun must not begin after a person has said it never did."""
        for task in filter(None, list(self._calls)):
            task.cancel()

    @functools.cached_property
    def random(self) -> random.Random:
        return workflow.random()

    async def connect(
        self, team: Team, resources: contextlib.AsyncExitStack
    ) -> Mapping[str, Mapping[str, Tool[Any]]]:
        return self._served.tools

    def run_member(self, ctx: Context, message: str) -> Coroutine[Any, Any, Any]:
        self.run = ctx._turn.run
        return super().run_member(ctx, message)

    async def probe(self, turn: Turn) -> bool:
        with contextlib.suppress(_Lost):
            job = _place(turn, None)
            return bool(
                wire.decode(await run_activity("covey.probe", job, tries=1), wire.Reply).open()
            )
        return False

    async def run_tool(self, tool: Tool[Any], ctx: Context, arguments: Mapping[str, Any]) -> Any:
        if tool.pure:
            return await tool._invoke(ctx, arguments)
        turn = ctx._turn
        place, source = _place(turn, ctx.idempotency_key), _source(tool, turn)
        job = wire.ToolJob(place, tool.name, source, dict(arguments), tool.side_effecting)
        # A lost side effect is in doubt. covey's own rules say whether to repeat it, not Temporal.
        tries = 1 if tool.side_effecting else _TRIES_IF_A_WORKER_DIES
        self._calls[caller := asyncio.current_task()] = None
        try:
            with turn.waiting_for(tool.name, math.inf):  # its progress is not seen from here
                reply = wire.decode(await run_activity("covey.tool", job, tries=tries), wire.Reply)
        finally:
            self._calls.pop(caller, None)
        if reply.problem and reply.problem.kind in ("not_done", "raised"):
            raise (NotDone if reply.problem.kind == "not_done" else CoveyError)(
                reply.problem.message
            )
        return tool._returns.load(reply.open())

    async def run_model(
        self, model: LanguageModel, ctx: Context, request: ModelRequest, on_chunk: OnChunk
    ) -> ModelReply:
        job = wire.ModelJob(
            request.agent,
            list(ctx._turn.agent._models).index(model),
            request.instructions,
            list(request.messages),
            [wire.ToolSpec(t.name, t.description, t.schema, t.ends_turn) for t in request.tools],
            request.output_schema,
            request.index,
            request.timeout,
        )
        if len(wire.encode(job)) > wire.MAX_PAYLOAD:
            raise ModelError("the request is too large for Temporal to carry", status=413)
        try:
            with ctx._turn.waiting_for("its model", math.inf):
                data = await run_activity("covey.model", job, tries=_TRIES_IF_A_WORKER_DIES)
        except _Lost as error:
            raise ModelError(str(error)) from None
        outcome = wire.decode(data, wire.ModelOutcome)
        if outcome.reply is None:
            raise ModelError(outcome.error, status=outcome.status, retry_after=outcome.retry_after)
        for thought in outcome.reply.message.reasoning:
            on_chunk(thought.text, True)
        on_chunk(outcome.reply.message.text, False)
        return outcome.reply

    async def read(self, operation: Operation[T]) -> T:
        return await self.send(keeper_of(operation), operation, writes=False)

    async def commit(
        self,
        operation: Operation[T] | None,
        journal: Journal,
        record: Callable[[T], Entry],
        *,
        synced: bool = False,
    ) -> None:
        result: Any = None
        if isinstance(operation, ReleaseClaim):
            if keeper := self._keeper_of_claim(operation.effect):
                await self.send(keeper, operation, writes=True)
        elif operation is not None:
            keeper = keeper_of(operation)
            if isinstance(operation, Claim):
                self.store.query(
                    "INSERT OR IGNORE INTO claims VALUES (?, '', '', ?, '')",
                    keeper,
                    operation.effect,
                )
            result = await self.send(keeper, operation, writes=True)
        journal.write(record(result))
        stale_block = isinstance(result, Written) and result.code == "STALE"
        self._lost_a_race = stale_block or (isinstance(operation, WriteState) and result is None)

    def _keeper_of_claim(self, effect: str) -> str | None:
        rows = self.store.query("SELECT holder FROM claims WHERE effect = ?", effect)
        return rows[0][0] if rows else None

    async def send(self, keeper: str | None, operation: Operation[T], *, writes: bool) -> T:
        if keeper is None:
            return operation.apply(self.store)
        async with self._in_order:
            errand = wire.Errand.of(keeper, operation, str(workflow.uuid4()) if writes else None)
            errand.to_write, self._lost_a_race = self._lost_a_race and not writes, False
            reply = wire.decode(await run_activity("covey.keep", errand, tries=0), wire.Reply)
        if reply.problem and reply.problem.kind == "store":
            raise StoreError(reply.problem.message)
        value: T = reply.open(wire.result_type(type(operation)))
        return value


def _source(tool: Tool[Any], turn: Turn) -> str:
    function: Any = tool.function
    if inspect.ismethod(function):
        return f".{function.__name__}" if function.__self__ is turn.scene.team.pattern else ""
    return f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"


def _place(turn: Turn, key: str | None) -> wire.Place:
    record = turn.run.record
    return wire.Place(
        turn.agent.name,
        record.id,
        record.conversation,
        turn.scene.message,
        ANY.load(record.opening.facts),
        key or digest(f"{record.id}|{turn.key}", 16),
        turn.task,
        turn.instructions,
        turn.scene.team.name,
    )
