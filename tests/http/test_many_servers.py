"""Real servers on one PostgreSQL, against a ledger outside it.

At full length: COVEY_CHAOS_RUNS=2000 pytest -s tests/http/test_many_servers.py
"""

import asyncio
import json
import os
import random
import signal
import time
from collections import Counter

import httpx2
import pytest
from support import covey_command, wait_until

RUNS = int(os.environ.get("COVEY_CHAOS_RUNS", "150"))
APP = """
import asyncio, os, pathlib, covey
from covey.serve import Caller

def write(name, line):
    with open(pathlib.Path("..", name), "a") as file:
        print(line, file=file)

@covey.tool(side_effecting=True)
async def pay(order: str) -> str:
    await asyncio.sleep(0.05)
    write("ledger", order)
    while order == "stuck":
        await asyncio.sleep(1)
    return "paid"

@covey.agent(tools=[pay])
async def payer(ctx, message):
    for part in "ab":
        await ctx.call(pay, order=f"{message}{part}")
        await ctx.sleep(0.2)
    return len(ctx.history) // 2

@covey.agent(tools=[pay])
async def stuck(ctx, message):
    return await ctx.call(pay, order="stuck")

async def numbers(cursor):
    write("readers", os.getpid())
    while True:
        cursor = (cursor or 0) + 1
        yield {"id": cursor, "text": f"item{cursor}", "cursor": cursor}
        await asyncio.sleep(0.5)

def auth(request):
    return Caller(name) if (name := request.headers.get("x-user")) else None

groups = [covey.Group(name, covey.RoundRobin(), [payer]) for name in ("one", "two")]
"""
FILE = """
[[groups]]
name = "desk"
pattern = "round_robin"
members = [{ name = "clerk", function = "desk:clerk" }]

[[groups]]
name = "pay"
pattern = "round_robin"
members = [{ name = "payer", function = "app:payer" }]

[[groups]]
name = "stuck"
pattern = "round_robin"
members = [{ name = "stuck", function = "app:stuck" }]
"""
SOURCE = """
[[groups]]
name = "fed"
pattern = "round_robin"
members = [{ name = "payer", function = "app:payer" }]
data_sources.feed = { type = "python", function = "app:numbers" }
"""


@pytest.fixture
def servers(serve, tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def start(count, *options, file=FILE):
        return [each.ready() for each in [serve(*options, file=file) for _ in range(count)]]

    return start


def lines(file):
    return file.read_text().split() if file.exists() else []


def test_any_server_follows_answers_and_cancels_any_run(servers, postgres):
    a, b = servers(2, "--store", postgres.empty_store())
    a.start("hold 1", run_id="held")
    assert b.start("hold 1", run_id="held").json()["status"] == "running"
    events = b.events("held")
    assert next(events)[1]["type"] == "started"
    a.release("hold 1")
    assert [event["type"] for _, event in events].count("complete") == 1
    assert (a.noted("hold 1"), b.noted("hold 1")) == (1, 0)

    a.start("pay", "true", run_id="paid")
    assert b.http.post("/runs/paid/approve?wait=true").json()["output"] == "paid"
    assert a.http.post("/runs/paid/approve").status_code == 409

    a.start("hold 2", run_id="cancelled", conversation="c")
    for number, server in enumerate([b, a, b, b, a]):
        queued = server.start(f"m{number}", run_id=f"m{number}", conversation="c")
        assert queued.json()["status"] == "queued"
    assert a.http.post("/runs/m2/cancel").json()["status"] == "cancelled"
    assert b.http.post("/runs/cancelled/cancel").json()["status"] == "cancelled"
    said = b.start("recall", "true", conversation="c").json()["output"].split("|")
    assert [text for text in said if text.startswith("done")] == [f"done m{n}" for n in "0134"]


@pytest.mark.slow
@pytest.mark.parametrize("accident", [signal.SIGKILL, signal.SIGSTOP])
def test_another_server_takes_over_runs_queues_and_sources(servers, postgres, tmp_path, accident):
    options = "--store", postgres.empty_store()
    [old] = servers(1, *options, file=FILE + SOURCE)
    wait_until(lambda: lines(tmp_path / "readers"))
    [new] = servers(1, *options, file=FILE + SOURCE)
    old.start("hold on", run_id="held", conversation="c")
    old.start("next", run_id="queued", conversation="c")
    old.start("go", run_id="doubt", group="stuck")
    wait_until(lambda: old.noted("hold on") and "stuck" in lines(tmp_path / "ledger"))
    assert lines(tmp_path / "readers") == [str(old.process.pid)]
    new.release("hold on")
    old.process.send_signal(accident)
    began = time.monotonic()

    assert new.ended("held")["output"] == "done hold on"
    print(f"taken over after {time.monotonic() - began:.1f} s")
    assert new.ended("queued")["output"] == "done next"
    [doubt] = new.ended("doubt")["pending"]
    assert "may still land" in doubt["text"]
    wait_until(lambda: str(new.process.pid) in lines(tmp_path / "readers"))
    old.release("hold on")
    old.process.send_signal(signal.SIGCONT)
    so_far = len(lines(tmp_path / "ledger"))
    wait_until(lambda: len(lines(tmp_path / "ledger")) > so_far + 8)
    assert max(Counter(lines(tmp_path / "ledger")).values()) == 1
    assert (new.noted("hold on"), old.noted("next"), new.noted("next")) == (0, 0, 1)


@pytest.mark.slow
@pytest.mark.timeout(300 + RUNS)
def test_kills_pauses_and_restarts_double_no_effect_and_lose_no_run(
    servers, own_postgres, tmp_path
):
    fleet, dice = servers(3, "--store", own_postgres.url()), random.Random(0)
    accepted, accidents, ledger = [], Counter(), tmp_path / "ledger"

    async def send(client, method, path, body=None):
        """As a client behind a load balancer would, until some server answers."""
        while True:
            try:
                reply = await client.request(method, dice.choice(fleet).url + path, json=body)
                if reply.status_code < 429:
                    return reply
            except httpx2.TransportError:
                pass
            await asyncio.sleep(0.1)

    async def customer(client, numbers):
        for number in numbers:
            talk = {"conversation": f"c{number // 20}"} if number % 4 == 0 else {}
            body = {"group": "pay", "message": f"o{number}", "run_id": f"o{number}", **talk}
            assert (await send(client, "POST", "/runs", body)).is_success
            accepted.append(f"o{number}")
            await asyncio.sleep(0.3)

    async def pause(server):
        server.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(14)
        server.process.send_signal(signal.SIGCONT)

    async def kill(server):
        server.kill()
        await asyncio.to_thread(server.spawn().ready)

    async def restart(_):
        own_postgres.crash()
        await asyncio.sleep(1)
        await asyncio.to_thread(own_postgres.start)

    async def trouble():
        """The accidents are spread over the requests, however quickly those go."""
        planned = [kill, restart, pause] * max(1, RUNS // 500)
        async with asyncio.TaskGroup() as pausing:
            for done, accident in enumerate(planned):
                while len(accepted) < RUNS * (done + 0.5) / len(planned):
                    await asyncio.sleep(0.01)
                accidents[accident.__name__] += 1
                if accident is pause:
                    pausing.create_task(pause(fleet[0]))
                else:
                    await accident(dice.choice(fleet[1:]))

    async def settle(client, run_id):
        """Every process is awake or dead by now, so the ledger tells the truth about each doubt."""
        while True:
            run = (await send(client, "GET", f"/runs/{run_id}?wait=true")).json()
            if run["status"] != "waiting":
                return run["status"]
            [doubt] = run["pending"]
            accidents["doubts"] += 1
            await asyncio.sleep(1)
            verdict = {"request": doubt["id"], "done": doubt["arguments"]["order"] in lines(ledger)}
            await send(client, "POST", f"/runs/{run_id}/resolve", verdict)

    async def main():
        async with httpx2.AsyncClient(timeout=3) as client:
            numbers = iter(range(RUNS))
            await asyncio.gather(trouble(), *(customer(client, numbers) for _ in range(15)))

            async def settle_some(run_ids):
                return [await settle(client, run_id) for run_id in run_ids]

            shares = await asyncio.gather(*(settle_some(accepted[n::15]) for n in range(15)))
        return Counter(status for share in shares for status in share)

    assert asyncio.run(main()) == {"completed": RUNS}
    print(dict(accidents))
    assert sorted(lines(ledger)) == sorted(f"o{n}{part}" for n in range(RUNS) for part in "ab")
    assert not any("Traceback" in server.printed for server in fleet)


def test_the_command_serves_groups_from_python_to_the_callers_of_its_file(servers, tmp_path):
    [server] = servers(1, "app:groups", file='[serve]\nauth = "app:auth"')
    assert server.start("x", group="two").status_code == 401
    server.http.headers["X-User"] = "ann"
    assert [group["name"] for group in server.http.get("/groups").json()] == ["one", "two"]
    assert server.start("private", "true", group="two", run_id="r").json()["output"] == 0
    line = json.loads(wait_until(lambda: server.printed.partition("\n{")[2]).join("{ "))
    assert (line["run_id"], line["status"], "private" in server.printed) == (
        "@ann:r",
        "completed",
        False,
    )
    again = covey_command("runs", "resume", "@ann:r", cwd=server.folder)
    assert (again.returncode, lines(tmp_path / "ledger")) == (0, ["privatea", "privateb"])
