"""Real worker processes, each in a folder of its own, so that they share no disk."""

import contextlib
import json
import os
import signal
import subprocess

import pytest
from ports import free_port
from support import COVEY, covey_command, wait_until

CODE = """
import asyncio, os
from pathlib import Path
import covey

OUTSIDE = Path(os.environ["OUTSIDE"])

async def act(name, key):
    with (OUTSIDE / "ledger").open("a") as file:
        print(name, key, os.getpid(), file=file)
    while (OUTSIDE / f"hold-{name}").exists():
        await asyncio.sleep(0.02)

@covey.tool(side_effecting=True)
async def email(ctx) -> str:
    await act("email", ctx.idempotency_key)
    return "sent"

@covey.tool(side_effecting=True, idempotent=True)
async def refund(ctx) -> str:
    await act("refund", ctx.idempotency_key)
    return "refunded"

@covey.tool(side_effecting=True)
async def ship(ctx) -> str:
    await act("ship", ctx.idempotency_key)
    return "shipped"

@covey.agent(tools=[email, refund, ship])
async def clerk(ctx, message):
    first = await ctx.call(email)
    return [first, *await ctx.gather(ctx.call(refund), ctx.call(ship))]
"""


@contextlib.contextmanager
def worker(folder, config):
    folder.mkdir()
    (folder / "covey.toml").write_text(config)
    (folder / "mine.py").write_text(CODE)
    with subprocess.Popen([*COVEY, "worker"], cwd=folder, stdout=subprocess.PIPE) as process:
        try:
            assert b"Serving desk" in process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_run_survives_the_death_of_one_of_two_workers(temporal_address, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIDE", str(tmp_path))
    config = f"""
    runtime = {{ temporal = "{temporal_address}", task_queue = "kill-{os.getpid()}" }}
    [[groups]]
    name = "desk"
    pattern = {{ type = "pipeline", stages = ["clerk"], on_failure = "retry" }}
    members = [{{ name = "clerk", function = "mine:clerk" }}]
    """
    (tmp_path / "covey.toml").write_text(config)
    (tmp_path / "mine.py").write_text(CODE)
    ledger, holds = tmp_path / "ledger", [tmp_path / "hold-refund", tmp_path / "hold-ship"]
    for file in (ledger, *holds):
        file.touch()

    def acts():
        return [line.split() for line in ledger.read_text().splitlines()]

    command = [*COVEY, "run", "desk", "go", "--run-id", "r", "--json"]
    with (
        worker(tmp_path / "one", config) as doomed,
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as client,
    ):
        wait_until(lambda: len(acts()) == 3)
        with worker(tmp_path / "two", config) as survivor:
            doomed.send_signal(signal.SIGKILL)
            for file in holds:
                file.unlink()
            [doubt] = json.loads(client.communicate()[0])["pending"]
            assert (client.returncode, doubt["tool"]) == (3, "ship")
            assert "waiting" in covey_command("runs", "list", cwd=tmp_path).stdout
            settle = ["runs", "resolve", "r", "--done", "--result", "shipped", "--json"]
            last = covey_command(*settle, cwd=tmp_path)
            assert json.loads(last.stdout)["output"] == ["sent", "refunded", "shipped"]
            survivor.terminate()
            assert survivor.wait() == 0
    assert sorted(name for name, _, _ in acts()) == ["email", "refund", "refund", "ship"]
    assert len({key for name, key, _ in acts() if name == "refund"}) == 1
    assert not list(tmp_path.rglob("state.db"))


@pytest.mark.parametrize("command", [["run", "desk", "go"], ["worker"]])
def test_a_service_that_is_down_is_one_clear_message(tmp_path, command):
    (tmp_path / "covey.toml").write_text(f"""
    runtime.temporal = "127.0.0.1:{free_port()}"
    model = {{ provider = "scripted", replies = ["ok"] }}
    groups = [{{ name = "desk", pattern = "round_robin", members = ["a"] }}]
    """)
    ran = covey_command(*command, cwd=tmp_path)
    assert (ran.returncode, "No Temporal service answers" in ran.stderr) == (2, True)
