"""A turn on PostgreSQL, beside LangGraph's checkpointer: `python benchmarks/postgres.py`.

It starts a server of its own on loopback, with syncs on. Agents are instant, as in runtime.py.
"""

import asyncio
import contextlib
import gc
import sys
import time
from pathlib import Path

import psutil
import runtime
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

import covey

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from postgres_server import PostgresServer

TURNS, REPEATS, AT_ONCE = 1000, 3, 1000


def database_cpu(server):
    """Of all its processes, also those that have ended."""
    main = psutil.Process(server.pid)
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):  # one has just ended
            return sum(sum(process.cpu_times()[:4]) for process in (main, *main.children()))


async def langgraph_turns(turns, url):
    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()
        return await runtime.timed(runtime.round_robin(turns, saver), turns)


def once(server, work):
    """Milliseconds of CPU a turn: in this process, and in the database."""
    server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    url = server.empty_store()
    gc.collect()
    before = database_cpu(server)
    own = asyncio.run(work(TURNS, url))
    return own / TURNS * 1000, (database_cpu(server) - before) / TURNS * 1000


async def connections(server):
    """The most that are open while this many runs, each with a side effect, are under way."""
    begun, all_begun, most = 0, asyncio.Event(), 0

    @covey.agent(tools=[pay := covey.tool(runtime.pay, side_effecting=True)])
    async def clerk(ctx, message):
        nonlocal begun
        if (begun := begun + 1) == AT_ONCE:
            all_begun.set()
        await all_begun.wait()
        return await ctx.call(pay, order=1)

    group = covey.Group("g", covey.Pipeline(["clerk"]), [clerk], store=server.empty_store())
    started = time.monotonic()
    runs = asyncio.gather(*(group.run("go", conversation=str(n)) for n in range(AT_ONCE)))
    count = "SELECT count(*) FROM pg_stat_activity WHERE application_name = '{}'"
    while not runs.done():
        name = group.store.url.rpartition("=")[2]
        most = max(most, (await asyncio.to_thread(server.sql, count.format(name)))[0][0])
        await asyncio.sleep(0.05)
    assert {result.output for result in runs.result()} == {"paid"}
    print(f"{AT_ONCE} runs at once: {most} connections, {time.monotonic() - started:.1f} s")


if __name__ == "__main__":
    server = PostgresServer()
    try:
        gc.freeze()
        sides = runtime.covey_turns, langgraph_turns
        runs = [[once(server, work) for work in sides] for _ in range(REPEATS)]
        ours, theirs = (min(side, key=sum) for side in zip(*runs, strict=True))
        print(f"a turn: {ours[0]:.3f} ms against {theirs[0]:.3f}, {ours[0] / theirs[0]:.2f} of it")
        print(
            f"with the database's CPU: {sum(ours):.3f} ms against {sum(theirs):.3f}, "
            f"{sum(ours) / sum(theirs):.2f} of it"
        )
        asyncio.run(connections(server))
    finally:
        server.close()
