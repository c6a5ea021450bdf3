"""SIGKILL of a real process at every point of a parallel run, and then the same run id again."""

import json
import signal
import subprocess
import sys
from collections import Counter

import pytest
from model_server import ModelServer
from support import COVEY, covey_command

# It forks once for each point, so that starting Python is paid for once.
PROGRAM = """
import asyncio, itertools, json, os, signal, sqlite3, sys
from pathlib import Path
import covey
from covey.testing import ScriptedModel, call

left = 0

def point(*_):
    global left
    left -= 1
    if left == 0:
        os.kill(os.getpid(), signal.SIGKILL)

connect = sqlite3.connect
def connect_with_points(*args, **options):
    db = connect(*args, **options)
    db.set_trace_callback(point)
    return db
sqlite3.connect = connect_with_points

def applied(folder):
    file = folder / "ledger"
    return [line.split() for line in file.read_text().splitlines()] if file.exists() else []

async def apply(ctx, what):
    point()
    await asyncio.sleep(0.001)
    with (ctx.deps / "ledger").open("a") as file:
        print(what, ctx.idempotency_key, file=file)
    point()
    await asyncio.sleep(0.001)

@covey.tool(side_effecting=True, idempotent=True)
async def refund(ctx, charge: str) -> str:
    if ctx.idempotency_key not in [key for _, key in applied(ctx.deps)]:
        await apply(ctx, f"refund-{charge}")
    return "refunded"

@covey.tool(side_effecting=True)
async def email(ctx, to: str) -> str:
    await apply(ctx, f"email-{to}")
    return "sent"

def worker(name):
    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return f"{name}: {[m.text for m in request.messages if m.role == 'tool']}"
        return [call("refund", charge=name), call("email", to=name)]
    return covey.Agent(name, model=ScriptedModel(reply), tools=[refund, email])

def lead(request):
    if request.messages[-1].role == "tool":
        return "; ".join(m.text for m in request.messages if m.role == "tool")
    return [call("delegate", task="Do it", member=name) for name in "abc"]

async def finish(folder):
    members = [covey.Agent("lead", model=ScriptedModel(lead)), *map(worker, "abc")]
    group = covey.Group("g", covey.Supervisor("lead"), members, store=folder / "state.db")
    result = await group.run("go", run_id="r", conversation="c", deps=folder)
    while result.status == "waiting":
        doubt = result.pending[0]
        assert doubt.tool == "email"
        done = f"email-{doubt.arguments['to']}" in [what for what, _ in applied(folder)]
        output = "sent" if done else None
        result = await group.resolve("r", doubt.id, done=done, result=output, deps=folder)
    print(json.dumps([result.output, sorted(what for what, _ in applied(folder))]), flush=True)

def child(folder, points):
    global left
    if os.fork() == 0:
        left = points
        asyncio.run(finish(folder))
        os._exit(0)
    return os.waitstatus_to_exitcode(os.wait()[1])

for points in itertools.count(1):
    folder = Path(str(points))
    folder.mkdir()
    if child(folder, points) == 0:
        break
    if child(folder, points // 2) != 0:  # the resume may be killed too
        assert child(folder, -1) == 0
"""


@pytest.mark.slow
def test_the_same_answer_and_no_effect_twice_wherever_it_is_killed(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    ran = subprocess.run(
        [sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    [(outcome, runs)] = Counter(ran.stdout.splitlines()).items()
    answer, effects = json.loads(outcome)
    assert answer == "; ".join(f"{name}: ['refunded', 'sent']" for name in "abc")
    assert effects == [f"{kind}-{name}" for kind in ("email", "refund") for name in "abc"]
    assert runs > 60


def test_a_new_users_first_day(tmp_path):
    stalled = []

    def reply(request):
        [tool] = [each["function"]["name"] for each in request["tools"]]
        if request["messages"][-1]["role"] != "tool":
            return {"calls": [(tool, {"charge_id": "ch_104"})]}
        if tool == "refund" and not stalled:
            stalled.append(True)
            return {"text": "I have now paid you", "stall": True}
        return {"text": f"Done with {tool}."}

    command = ["run", "support", "Refund ch_104", "--run-id", "order-104"]
    with ModelServer(reply) as server:
        covey_command("init", "--model", "openai:mine", "--base-url", server.url, cwd=tmp_path)
        with subprocess.Popen([*COVEY, *command], cwd=tmp_path, stdout=subprocess.PIPE) as first:
            shown = b""
            while b"I have" not in shown:
                shown += (piece := first.stdout.read1())
                assert piece, shown
            assert "already running" in covey_command(*command, cwd=tmp_path).stderr
            first.send_signal(signal.SIGKILL)
        assert "interrupted" in covey_command("runs", "list", cwd=tmp_path).stdout
        second = covey_command(*command, "--json", cwd=tmp_path)
    assert json.loads(second.stdout)["output"] == "Done with refund."
    assert (tmp_path / "refunds.txt").read_text() == "ch_104\n"
    assert len(server.requests) == 5
