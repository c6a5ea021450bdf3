"""Writes the samples in format-1/. It runs only under covey's code as of commit 096670e:

git worktree add ../format-1 096670e
PYTHONPATH=../format-1/src python tests/compatibility/record_format_1.py 127.0.0.1:7233

The address is that of a new `temporal server start-dev`.
"""

import asyncio
import contextlib
import gzip
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import released
from temporalio.client import Client

import covey

SAMPLES = Path(__file__).absolute().with_name("format-1")
RUNS = [
    *(("desk", name) for name in ("completed", "failed", "approval", "question", "doubt")),
    *(("desk", name) for name in ("memory", "deleted")),
    ("reworded", "cancelled"),
    *(("desk", name) for name in ("killed", "killed-idempotent", "killed-parallel")),
    *((name, name) for name in ("reworded", "team", "hedge")),
]


def command(*arguments):
    subprocess.run([sys.executable, *arguments], check=False, stdout=subprocess.DEVNULL)


async def run_one(group_name, run_id, address=None):
    place = {"temporal": address} if address else {"store": "state.db"}
    group = released.GROUPS[group_name](**place)
    async with contextlib.AsyncExitStack() as stack:
        if address:
            from covey._temporal.worker import working

            await stack.enter_async_context(working(group._temporal, [group]))
        if run_id == "completed":
            await asyncio.to_thread(group.pause_member, "spare")
            await asyncio.to_thread(group.memory.share, "log", "spare")
        conversation = "c" if run_id in ("completed", "failed", "approval") else None
        await group.run(run_id, run_id=run_id, conversation=conversation, facts={"who": "Zoë"})
        if run_id == "cancelled":
            await group.cancel(run_id)
        await asyncio.sleep(2 if address else 0)


def record_store():
    for group, run_id in RUNS:
        command(__file__, "--run", group, run_id)
    command("-m", "covey", "runs", "delete", "deleted", "--store", "state.db")
    Path("covey.toml").write_text(released.PROJECT)
    Path("lines.txt").write_text("line 1\nkilled line\nline 3\n")
    command("-m", "covey", "serve", "--port", "0", "--store", "state.db")
    with contextlib.closing(sqlite3.connect(SAMPLES / "state.db")) as sample:
        sqlite3.connect("state.db").backup(sample)
    shutil.move("ledger", SAMPLES / "ledger.txt")
    results = {}
    for group, run_id in RUNS:
        if run_id != "deleted":
            group = released.GROUPS[group](store="state.db")
            result = asyncio.run(group.result(run_id))
            results[run_id] = result.to_dict() | {
                "events": [event.to_dict() for event in result.trace.events]
            }
    write("results.json.gz", results)


async def record_temporal(address):
    """Each run that is killed has a queue of its own, so that no later worker takes it up."""
    for group, run_id in RUNS:
        queue = run_id if run_id.startswith("killed") or run_id == "hedge" else "covey"
        place = f"{address}/default/{queue}"
        if run_id not in ("cancelled", "deleted"):
            if run_id.startswith("killed"):
                await asyncio.to_thread(command, __file__, "--run", group, "completed", place)
            await asyncio.to_thread(command, __file__, "--run", group, run_id, place)
    client, histories = await Client.connect(address), []
    async for each in client.list_workflows():
        history = await client.get_workflow_handle(each.id, run_id=each.run_id).fetch_history()
        histories.append([each.start_time.timestamp(), each.id, history.to_json_dict()])
    write("temporal.json.gz", [each[1:] for each in sorted(histories, key=lambda each: each[0])])


def record_simulations():
    """A file for each kind of fault, with the events that its replay gave."""
    group, replays = released.simulated(), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "replay.json")
        covey.sim.simulate(group, "go", seeds=1).failures[0].save(path)
        blank = json.loads(path.read_text())
        for name, target, occurrences in [
            ("process.kill_before", "journal", range(1, 30, 2)),
            ("process.kill_after", "journal", range(2, 30, 2)),
            *((name, "pay", (1, 2)) for name in ("tool.error", "tool.timeout", "tool.slow")),
            *((n, "worker", (1, 2)) for n in covey.sim.FAULTS if n.startswith("model.")),
            *((name, "a", (1,)) for name in ("member.crash", "member.pause", "schedule.preempt")),
            *((n, "from inner to a", (1,)) for n in covey.sim.FAULTS if n.startswith("message.")),
            ("schedule.shuffle", "lead", (1,)),
        ]:
            for occurrence in occurrences:
                fault = {"name": name, "target": target, "occurrence": occurrence}
                file = blank | {"faults": [fault | {"seconds": 20, "variant": occurrence}]}
                path.write_text(json.dumps(file))
                found = covey.sim.replay(group, path).failures
                seen = [[e.event_id, e.status] for e in found[0].trace.events]
                replays.append([file, sorted(f.check for f in found), len(found[0].faults), seen])
    write("replays.json.gz", replays)


def write(name, data):
    text = json.dumps(data).replace(f"@{socket.gethostname()}", "@host")
    (SAMPLES / name).write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    if sys.argv[1] == "--run":
        asyncio.run(run_one(*sys.argv[2:]))
        sys.exit()
    SAMPLES.mkdir()
    path = [os.path.abspath(os.environ["PYTHONPATH"]), str(SAMPLES.parent)]  # noqa: PTH100
    os.environ.update(RECORDING="1", LEDGER="ledger", PYTHONPATH=os.pathsep.join(path))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record_store()
        asyncio.run(record_temporal(sys.argv[1]))
    record_simulations()
    write("definitions.json.gz", [group._digest for group in released.every_pattern()])
