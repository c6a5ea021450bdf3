"""The first page of runs and the inbox, by the size of the store: `python benchmarks/console.py`.

Real runs are made once and their rows copied. The 20 that wait are the oldest, as are a rare
group's, conversation's and caller's. Each figure is the median CPU time of a request.
"""

import asyncio
import contextlib
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path

import httpx2

import covey
from covey.serve import Caller, app

SIZES, TIMED = (1_000, 100_000), 40
PAGES = {
    "first page": ("dana", "/runs"),
    "inbox": ("dana", "/console/inbox"),
    "a rare group": ("dana", "/runs?group=rare"),
    "a conversation": ("dana", "/runs?conversation=c"),
    "a caller's own": ("ann", "/runs"),
}


@covey.agent
async def clerk(ctx, message):
    return await ctx.ask_person("Who is it?") if message == "ask" else message


def auth(request):
    return Caller(name := request.headers["who"], operator=name == "dana")


async def client_for(path, size):
    desk, rare = (
        covey.Group(name, covey.RoundRobin(), [clerk], store=path) for name in ("desk", "rare")
    )
    for n in range(20):
        await rare.run("ask", run_id=f"@ann:{n}", conversation="c")
    await desk.run("Where is my order?", run_id="last")
    columns = "team, status, created, updated, opening, outcome, epoch"
    copy = f"INSERT INTO runs (id, {columns}) SELECT ?, {columns} FROM runs WHERE id = 'last'"
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.executemany(copy, ([f"@customer{n % 999}:{n}"] for n in range(size - 21)))
    transport = httpx2.ASGITransport(app([desk, rare], auth=auth))
    return httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1")


async def cost(client, who, path):
    started = time.process_time()
    page = (await client.get(path, headers={"who": who})).json()
    assert len(page.get("runs") or page["requests"]) >= 20
    return time.process_time() - started


async def main(folder):
    clients = [await client_for(folder / f"{size}.db", size) for size in SIZES]
    for name, page in PAGES.items():
        rounds = [[await cost(client, *page) for client in clients] for _ in range(TIMED)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:15} {small * 1e3:5.2f} ms, {large * 1e3:5.2f} ms: {large / small:.2f} times")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
