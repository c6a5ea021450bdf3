"""Workflows that the first release began are replayed, and carried on, by today's workers."""

import asyncio
import base64
import json
import shutil
from pathlib import Path

import pytest
import released
from backends import OnTemporal
from samples import ENDINGS, carry_on, sample
from temporalio.client import Client, WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from covey._runtime import group_spec
from covey._temporal.executor import WorkerGroup
from covey._temporal.shared_state import SharedStateWorkflow
from covey._temporal.workflow import WORKER_GROUPS, RunWorkflow

# The oldest first. Those of the runs that were killed end in mid-flight.
HISTORIES = sample("temporal")


def started(history):
    return history["events"][0]["workflowExecutionStartedEventAttributes"]


def arguments(given):
    for payload in given["payloads"]:
        data = base64.b64decode(payload.get("data", ""))
        is_json = base64.b64decode(payload["metadata"]["encoding"]).startswith(b"json")
        yield json.loads(data) if is_json else data


@pytest.mark.parametrize(
    ("workflow_id", "history"), HISTORIES, ids=[workflow_id for workflow_id, _ in HISTORIES]
)
def test_a_history_replays(workflow_id, history, monkeypatch):
    queue = started(history)["taskQueue"]["name"]
    if "/" in queue:
        shared, _, name = queue.partition("/")
        served = WorkerGroup(group_spec(released.GROUPS[name]()), shared, {}, None)
        monkeypatch.setitem(
            WORKER_GROUPS, "replay-today", served
        )  # The queue that a Replayer names.
    monkeypatch.delenv("RECORDING", raising=False)
    replayer = Replayer(
        workflows=[RunWorkflow, SharedStateWorkflow],
        workflow_runner=UnsandboxedWorkflowRunner(),
        build_id="today",
    )
    asyncio.run(replayer.replay_workflow(WorkflowHistory.from_json(workflow_id, history)))


@pytest.mark.parametrize("run_id", ["failed", "approval", "question", "doubt", "reworded", "team"])
def test_a_stopped_run_goes_on(run_id, temporal_address, tmp_path, monkeypatch):
    """A history cannot be imported. So its workflows are started again on their stored inputs."""
    ledger = shutil.copy(Path(__file__).with_name("format-1") / "ledger.txt", tmp_path)
    monkeypatch.setenv("LEDGER", str(ledger))
    on, before = OnTemporal(temporal_address), released.ledger()
    group = released.GROUPS.get(run_id, released.desk)(**on.place)
    queue = on.place["temporal"].rpartition("/")[2]

    async def restore_and_carry_on():
        client = await Client.connect(temporal_address)
        for workflow_id, history in dict(HISTORIES).items():
            old_queue, _, name = workflow_id.partition("/")
            if old_queue == "covey" and (name == f"run/{run_id}" or not name.startswith("run/")):
                start = started(history)
                handle = await client.start_workflow(
                    start["workflowType"]["name"],
                    args=list(arguments(start["input"])),
                    id=f"{queue}/{name}",
                    task_queue=start["taskQueue"]["name"].replace("covey", queue, 1),
                )
                for event in history["events"]:
                    if update := event.get("workflowExecutionUpdateAcceptedEventAttributes"):
                        sent = update["acceptedRequest"]["input"]
                        await handle.execute_update(sent["name"], args=[*arguments(sent["args"])])
        log = await asyncio.to_thread(released.desk(**on.place).memory.read, "log")
        return log, await carry_on(group, run_id)

    log, result = on.run(group, restore_and_carry_on())
    assert (result.status, log.content.split()[:2]) == ("completed", ["completed", "failed"])
    assert released.ledger() == before + ENDINGS[run_id]
