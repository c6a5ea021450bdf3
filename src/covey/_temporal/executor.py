"""The executor inside a workflow: every call becomes an activity."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import random
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

from covey._agents.model import Model
from covey._errors import CoveyError, Failure, NotDone, describe
from covey._runtime import (
    MAY_STILL_LAND,
    AnyTool,
    ConnectedTools,
    ErrorResult,
    Executor,
    GroupSpec,
    LocalExecutor,
    MemberSpec,
    ModelCall,
    ModelError,
    ModelReply,
    Stored,
    ToolCall,
    TurnInfo,
    exact_of,
    invoke,
    signature_of,
)
from covey._temporal import wire
from covey._temporal.budget import HistoryBudget, limits_apply
from covey._temporal.turns import describe_tool, listed_tool, reference_to

# A worker that is silent for this long is taken to be dead, and its activities to be lost.
WORKER_SILENCE = timedelta(seconds=8)
# covey's own deadlines end calls. This one is only there because Temporal demands it.
_LONG = timedelta(days=30)
_TRIES_IF_A_WORKER_DIES = 5
_TOOL_ERRORS = {"not_done": NotDone, "error_result": ErrorResult, "raised": CoveyError}


@dataclasses.dataclass
class WorkerGroup:
    """A group as one worker has it: with the tools of the toolsets that it has connected."""

    group: GroupSpec
    task_queue: str
    tools: ConnectedTools
    deps: Any


class _WorkerLost(CoveyError):
    """An activity ended with no word from covey's own code."""


async def run_activity(
    budget: HistoryBudget, name: str, job: Any, *, tries: int, is_call: bool = False
) -> bytes:
    """Activities return their errors, so Temporal retries one only when its worker has died.

    Raises:
        NotDone: It is a call to a tool or a model, and there is no room for it.
        Failure: It is anything else, and too large.
    """
    if len(data := wire.encode(job)) > wire.MAX_PAYLOAD and limits_apply():
        failure = wire.too_large("The call" if is_call else "What is to be stored", len(data))
        raise NotDone(failure.message) if is_call else failure
    retries = RetryPolicy(maximum_attempts=tries, maximum_interval=timedelta(seconds=5))
    try:
        async with budget.scheduling(len(data), is_call=is_call):
            reply: bytes = await workflow.execute_activity(
                name,
                data,
                result_type=bytes,
                start_to_close_timeout=_LONG,
                heartbeat_timeout=WORKER_SILENCE,
                retry_policy=retries,
            )
    except ActivityError as error:
        if isinstance(error.cause, CancelledError):
            raise asyncio.CancelledError from None
        raise _WorkerLost(f"its worker was lost ({describe(error.cause or error)})") from None
    return reply


class TemporalExecutor(Executor):
    relays_progress = False

    def __init__(self, served: WorkerGroup, budget: HistoryBudget) -> None:
        super().__init__()
        self._run_activity = functools.partial(run_activity, budget)
        self._budget = budget
        self._worker_group = served
        self._callers: dict[asyncio.Task[Any] | None, None] = {}

    def withdraw_calls(self) -> None:
        """A call that no worker has begun must not begin after a person has said it never did."""
        for task in filter(None, list(self._callers)):
            task.cancel()

    @functools.cached_property
    def random(self) -> random.Random:
        return workflow.random()

    async def connect(
        self, group: GroupSpec, resources: contextlib.AsyncExitStack
    ) -> ConnectedTools:
        with_toolsets = [agent for agent in group.everyone.values() if agent.toolsets]
        if not with_toolsets or workflow.patched("covey.list_tools"):
            return {}
        # The first release's histories have no activity for this. A server that is slow to start
        # fails the workflow task, and is ready when Temporal tries that again.
        return {agent.name: _list_outside_history(agent) for agent in with_toolsets}

    async def list_tools(self, agent: MemberSpec) -> Mapping[str, AnyTool]:
        try:
            data = await self._run_activity(
                "covey.list_tools", agent.name, tries=_TRIES_IF_A_WORKER_DIES
            )
        except _WorkerLost as error:
            raise Failure(str(error), "UNAVAILABLE", agent.name) from None
        listed = wire.decode(data, wire.Reply).unwrap(list[wire.ListedTool])
        return {**agent.tools, **{tool.name: tool for tool in map(listed_tool, listed)}}

    async def probe(self, turn: TurnInfo) -> bool:
        with contextlib.suppress(_WorkerLost):
            job = reference_to(turn, turn.key, with_details=False)
            reply = await self._run_activity("covey.probe", job, tries=1)
            return bool(wire.decode(reply, wire.Reply).unwrap())
        return False

    async def run_tool(self, call: ToolCall) -> Any:
        tool, signature = call.tool, signature_of(call.tool)
        if tool.pure:
            return await invoke(tool, call.context, call.arguments)
        takes_context = signature.context_parameter is not None
        turn = reference_to(call.turn, call.idempotency_key, with_details=takes_context)
        job = wire.ToolJob(
            turn,
            tool.name,
            _source(call),
            dict(call.arguments),
            tool.side_effecting,
            exact_of(call.arguments),
        )
        # A lost side effect is in doubt. covey's own rules say whether to repeat it, not Temporal.
        tries = 1 if tool.side_effecting else _TRIES_IF_A_WORKER_DIES
        self._callers[caller := asyncio.current_task()] = None
        try:
            if not tool.side_effecting:
                await self._budget.before_a_step()
            data = await self._run_activity("covey.tool", job, tries=tries, is_call=True)
        except _WorkerLost as error:
            warning = f". {MAY_STILL_LAND}" if tool.side_effecting else ""
            raise _WorkerLost(f"an error, as {error}{warning}") from None
        finally:
            self._callers.pop(caller, None)
        reply = wire.decode(data, wire.Reply)
        if (problem := reply.problem) and problem.kind in _TOOL_ERRORS:
            raise _TOOL_ERRORS[problem.kind](problem.message)
        return Stored(reply.unwrap(), reply.exact, reply.files)

    async def run_model(self, call: ModelCall) -> ModelReply:
        request = call.request
        job = wire.ModelJob(
            agent=request.agent,
            model=0,
            instructions=request.instructions,
            messages=list(request.messages),
            tools=[describe_tool(tool) for tool in request.tools],
            output_schema=request.output_schema,
            index=request.index,
            timeout=request.timeout,
        )
        _name_the_model(job, call)
        if len(wire.encode(job)) > wire.MAX_PAYLOAD:
            raise ModelError(
                "the request is too large for Temporal to carry", status=413, kind="too_long"
            )
        await self._budget.before_a_step()
        try:
            tries = _TRIES_IF_A_WORKER_DIES
            data = await self._run_activity("covey.model", job, tries=tries, is_call=True)
        except NotDone as error:
            raise ModelError(str(error), status=400) from None
        except _WorkerLost as error:
            raise ModelError(str(error)) from None
        outcome = wire.decode(data, wire.ModelOutcome)
        if outcome.reply is None:
            raise ModelError(
                outcome.error,
                status=outcome.status,
                retry_after=outcome.retry_after,
                kind=outcome.kind,
                usage=outcome.usage,
            )
        for thought in outcome.reply.message.reasoning:
            call.on_chunk(thought.text, True)
        call.on_chunk(outcome.reply.message.text, False)
        return outcome.reply


def _list_outside_history(agent: MemberSpec) -> Mapping[str, AnyTool]:
    with ThreadPoolExecutor(1) as thread:
        listing = thread.submit(asyncio.run, LocalExecutor().list_tools(agent))
    if error := listing.exception():
        raise RuntimeError(f"this run cannot be replayed without its tools: {error}")
    return listing.result()


def _name_the_model(job: wire.ModelJob, call: ModelCall) -> None:
    """Any worker may get the job, so it must be able to find the model or to make it."""
    for agent in (call.turn.agent, *call.turn.run.group.everyone.values()):
        if call.model in agent.all_models:
            job.owner, job.model = agent.name, agent.all_models.index(call.model)
            return
    if type(call.model) is not Model:
        reason = "on Temporal a model must be a name, a covey.Model or some member's own"
        raise ModelError(reason, status=400)
    job.settings = dataclasses.asdict(call.model)


def _source(call: ToolCall) -> str:
    function: Any = call.tool.function
    if inspect.ismethod(function):
        return f".{function.__name__}" if function.__self__ is call.turn.group.pattern else ""
    return f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
