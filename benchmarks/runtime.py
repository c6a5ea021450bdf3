"""The cost of a turn, beside LangGraph: `python benchmarks/runtime.py`.

Agents are instant and reply with 200 characters, so only the framework's own work is measured.
Each figure is the least CPU time of several runs, the two frameworks taking turns.
"""

import asyncio
import functools
import gc
import operator
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, TypedDict

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")

from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

import covey

TURNS, WIDTH, REPEATS = 3000, 1000, 5
EFFECTS = 300, 3000
NAMES = ["a", "b", "c"]
ROOMY = covey.Limits(max_turns=10**6, max_concurrency=10**6)
_replies = iter(range(10**12))


def reply():
    return f"{next(_replies):x>200}"  # no two alike, so that neither store can share them


async def instant(ctx, message):
    return reply()


async def covey_turns(turns, store=None):
    members = [covey.agent(instant, name=name) for name in NAMES]
    group = covey.Group("g", covey.RoundRobin(turns), members, limits=ROOMY, store=store)
    started = time.process_time()
    result = await group.run("go")
    assert len(result.responses) == turns
    return time.process_time() - started


async def covey_fan_out(width):
    members = [covey.agent(instant, name=f"m{n}") for n in range(width)]
    pattern = covey.Pipeline([member.name for member in members], parallel_stages=True)
    group = covey.Group("g", pattern, members, limits=ROOMY)
    started = time.process_time()
    result = await group.run("go")
    assert len(result.responses) == width
    return time.process_time() - started


class Scatter:
    async def run(self, ctx, message):
        await ctx.gather(*(ctx.ask("worker", "go") for _ in range(int(message))))


async def covey_scatter(width):
    group = covey.Group("g", Scatter(), [covey.agent(instant, name="worker")], limits=ROOMY)
    started = time.process_time()
    result = await group.run(str(width))
    assert len(result.responses) == width
    return time.process_time() - started


async def look_up(order: int) -> str:
    return "found"


async def pay(order: int) -> str:
    return "paid"


async def covey_effects(count, store=None, *, guarded=False):
    """One agent pays for `count` orders. Guarded, it looks each up first, under a contract."""
    effect = covey.tool(pay, side_effecting=True, key=["order"] if guarded else None)

    @covey.agent(tools=[look_up, effect])
    async def clerk(ctx, message):
        for order in range(count):
            if guarded:
                await ctx.call(look_up, order=order)
            await ctx.call(effect, order=order)
        return "done"

    rules = {"order": [("look_up", "pay", ["order"])], "at_most_once": {"pay": ["order"]}}
    contract = covey.Contract(**rules, enforce=True) if guarded else None
    limits = covey.Limits(turn_timeout=3600)
    pattern = covey.Pipeline(["clerk"])
    group = covey.Group("g", pattern, [clerk], contract=contract, limits=limits, store=store)
    started = time.process_time()
    result = await group.run("go")
    assert len(result.trace.calls("pay")) == count and not result.violations
    return time.process_time() - started


def extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


class Plain(TypedDict):
    replies: Annotated[list, operator.add]


class Delta(TypedDict):
    replies: Annotated[list, DeltaChannel(extend)]


async def node(state):
    return {"replies": [reply()]}


async def timed(graph, count):
    config = {"recursion_limit": 10**6, "configurable": {"thread_id": "1"}}
    started = time.process_time()
    state = await graph.ainvoke({"replies": []}, config)
    assert len(state["replies"]) == count
    return time.process_time() - started


def round_robin(turns, saver=None):
    builder = StateGraph(Delta if saver else Plain)
    for name, following in zip(NAMES, NAMES[1:] + NAMES[:1], strict=True):

        async def route(state, following=following):
            return END if len(state["replies"]) >= turns else following

        builder.add_node(name, node)
        builder.add_conditional_edges(name, route)
    builder.add_edge(START, NAMES[0])
    return builder.compile(checkpointer=saver)


async def langgraph_turns(turns, store=None):
    if store is None:
        return await timed(round_robin(turns), turns)
    async with AsyncSqliteSaver.from_conn_string(str(store)) as saver:
        return await timed(round_robin(turns, saver), turns)


async def langgraph_fan_out(width):
    builder = StateGraph(Plain)
    for n in range(width):
        builder.add_node(f"m{n}", node)
        builder.add_edge(START, f"m{n}")
    return await timed(builder.compile(), width)


async def langgraph_scatter(width):
    async def fan(state):
        return [Send("worker", {"replies": []}) for _ in range(width)]

    builder = StateGraph(Plain)
    builder.add_node("worker", node)
    builder.add_conditional_edges(START, fan)
    return await timed(builder.compile(), width)


def once(work, count, on_disk):
    """Milliseconds of CPU a turn, and megabytes on disk."""
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        store = [Path(folder, "state.db")] if on_disk else []
        seconds = asyncio.run(work(count, *store))
        gc.collect()  # which closes covey's store, as the peer's is closed
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    return seconds / count * 1000, size / 1e6


def compare(label, ours, theirs, count, on_disk=False):
    runs = [
        (once(ours, count, on_disk), once(theirs, count, on_disk), once(ours, 10 * count, on_disk))
        for _ in range(REPEATS)
    ]
    (own, own_size), (peer, peer_size), (large, _) = map(min, zip(*runs, strict=True))
    sizes = f"; {own_size:.1f} MB against {peer_size:.1f} MB" if on_disk else ""
    print(
        f"{label}: {own:.3f} ms a turn against {peer:.3f}, {peer / own:.1f} times cheaper; "
        f"{large:.3f} at ten times the size{sizes}"
    )


def effects(label, on_disk=False, **options):
    work = functools.partial(covey_effects, **options)
    runs = [[once(work, count, on_disk)[0] for count in EFFECTS] for _ in range(REPEATS)]
    few, many = map(min, zip(*runs, strict=True))
    print(
        f"an effect {label}: {few:.3f} ms in a run of {EFFECTS[0]}, {many:.3f} in one of "
        f"{EFFECTS[1]}, {many / few:.2f} times as much"
    )


def start_up(*command):
    def children():
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime

    times = []
    for _ in range(REPEATS):
        before = children()
        subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
        times.append(children() - before)
    return min(times)


if __name__ == "__main__":
    gc.freeze()  # or each side's collections would also pay for the other's imports
    compare(f"{TURNS} turns in memory", covey_turns, langgraph_turns, TURNS)
    compare(f"fan-out to {WIDTH} agents", covey_fan_out, langgraph_fan_out, WIDTH)
    compare(f"fan-out of {WIDTH} tasks to one agent", covey_scatter, langgraph_scatter, WIDTH)
    compare(f"{TURNS} turns on SQLite", covey_turns, langgraph_turns, TURNS, on_disk=True)
    effects("in memory")
    effects("on SQLite", on_disk=True)
    effects("under an enforced contract", guarded=True)
    print(f"import covey: {start_up('-c', 'import covey'):.2f} s of CPU")
    print(f"covey --help: {start_up('-m', 'covey', '--help'):.2f} s of CPU")
