"""A worker: it serves groups' workflows and activities until it is cancelled."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from typing import Any

from temporalio.worker import Worker

from covey._runtime import Group, LocalExecutor, TemporalAddress, group_spec
from covey._temporal import wire
from covey._temporal.activities import Activities
from covey._temporal.executor import WorkerGroup
from covey._temporal.runner import Runner
from covey._temporal.service import connect
from covey._temporal.shared_state import SharedStateWorkflow
from covey._temporal.workflow import WORKER_GROUPS, RunWorkflow

# How long calls under way may take to finish when a worker is told to stop.
_GRACE = timedelta(seconds=10)


@contextlib.asynccontextmanager
async def working(
    place: TemporalAddress, groups: Sequence[Group], deps: Any = None
) -> AsyncIterator[None]:
    client = await connect(place)
    options: dict[str, Any] = {
        "workflow_runner": Runner(),
        "unsandboxed_workflow_runner": Runner(),
        "sticky_queue_schedule_to_start_timeout": timedelta(seconds=2),
        "graceful_shutdown_timeout": _GRACE,
    }
    async with contextlib.AsyncExitStack() as stack:
        workers = [
            Worker(client, task_queue=place.task_queue, workflows=[SharedStateWorkflow], **options)
        ]
        for group in map(group_spec, groups):
            tools = await LocalExecutor().connect(group, stack)
            queue = wire.queue_of(place, group.name)
            WORKER_GROUPS[queue] = served = WorkerGroup(group, place.task_queue, tools, deps)
            activities = Activities(client, served).all()
            workers.append(
                Worker(
                    client,
                    task_queue=queue,
                    workflows=[RunWorkflow],
                    activities=activities,
                    # Runs wait for one another in activities, so a small pool could deadlock.
                    max_concurrent_activities=10_000,
                    **options,
                )
            )
        # The shared state stops last: the runs' activities call on them.
        for worker in workers:
            await stack.enter_async_context(worker)
        yield


async def work(place: TemporalAddress, groups: Sequence[Group], deps: Any, on_ready: Any) -> None:
    async with working(place, groups, deps):
        on_ready()
        await asyncio.Event().wait()
