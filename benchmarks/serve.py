"""One server under load, beside LangGraph: `python benchmarks/serve.py [RUNS]`.

Every request is sent at once, each on its own connection. No language model is used: a stand-in
takes 1 s to reply. The peer is a graph of one such node, with its SQLite checkpointer, behind the
same Starlette and uvicorn.
"""

import asyncio
import contextlib
import json
import os
import resource
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from ports import free_port

REPLY = "The parcel left on Monday."
SCRIPTED = f'{{ provider = "scripted", replies = ["{REPLY}"], delay = 1 }}'
OVER_HTTP = '{{ provider = "openai", model = "stand-in", base_url = "http://127.0.0.1:{}/v1" }}'
FILE = """
[[groups]]
name = "desk"
pattern = "round_robin"
members = [{{ name = "clerk", model = {} }}]
"""


async def serve_langgraph(port):
    os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
    import uvicorn
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import START, MessagesState, StateGraph
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def clerk(state):
        await asyncio.sleep(1)
        return {"messages": [("assistant", REPLY)]}

    async def run(request):
        body = await request.json()
        thread = {"configurable": {"thread_id": body["run_id"]}}
        state = await graph.ainvoke({"messages": [body["message"]]}, thread)
        return JSONResponse({"output": state["messages"][-1].content})

    async with AsyncSqliteSaver.from_conn_string("graph.db") as saver:
        graph = StateGraph(MessagesState).add_node(clerk).add_edge(START, "clerk").compile(saver)
        app = Starlette(routes=[Route("/runs", run, methods=["POST"])])
        config = uvicorn.Config(app, port=port, backlog=4096, log_level="error")
        await uvicorn.Server(config).serve()


async def stand_in_model(reader, writer):
    """OpenAI's streamed chat protocol, on a connection of its own each time."""
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
    await asyncio.sleep(1)
    choice = {"index": 0, "delta": {"role": "assistant", "content": REPLY}, "finish_reason": "stop"}
    chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "stand-in"}
    writer.write(
        "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
        f"data: {json.dumps({**chunk, 'choices': [choice]})}\n\ndata: [DONE]\n\n".encode()
    )
    writer.close()


async def request(port, path, body=None):
    """A client that costs next to nothing, since it shares the machine with the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body) if body else ""
    writer.write(
        f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    with contextlib.closing(writer):
        return json.loads((await reader.read()).partition(b"\r\n\r\n")[2])


def start_run(port, run_id, *, wait):
    body = {"group": "desk", "message": "Where is my parcel?", "run_id": run_id}
    return request(port, "/runs?wait=true" if wait else "/runs", body)


@contextlib.asynccontextmanager
async def serving(folder, model):
    """With no `model`, the peer."""
    port = free_port()
    command = [str(Path(__file__).absolute()), "langgraph", str(port)]
    if model:
        Path(folder, "covey.toml").write_text(FILE.format(model))
        command = ["-m", "covey", "serve", "--port", str(port), "--max-runs", "100000"]
    env = {**os.environ, "COVEY_TOKEN": ""}
    server = psutil.Popen(
        [sys.executable, *command], cwd=folder, env=env, stdout=subprocess.DEVNULL
    )
    try:
        while server.poll() is None:
            with (
                contextlib.suppress(ConnectionError),
                socket.create_connection(("127.0.0.1", port)),
            ):
                break
            await asyncio.sleep(0.05)
        yield server, port
    finally:
        if server.poll() is None:
            server.kill()
        server.wait()


def stored(folder, query):
    with contextlib.closing(sqlite3.connect(Path(folder, ".covey", "state.db"))) as store:
        return store.execute(query).fetchone()[0]


async def under_load(name, model, count):
    async def timed(number):
        started = time.monotonic()
        answer = await start_run(port, f"run-{number}", wait=True)
        return time.monotonic() - started, answer.get("output") == REPLY

    with tempfile.TemporaryDirectory() as folder:
        async with serving(folder, model) as (server, port):
            await start_run(port, "warm-up", wait=True)
            idle = peak = server.memory_info().rss
            cpu = -sum(server.cpu_times()[:2])
            load = asyncio.gather(*map(timed, range(count)))
            while not load.done():
                peak = max(peak, server.memory_info().rss)
                await asyncio.sleep(0.05)
            cpu += sum(server.cpu_times()[:2])
        at_once = model and stored(
            folder,
            "SELECT max((SELECT count(*) FROM runs b WHERE b.created <= a.created "
            "AND a.created < b.updated)) FROM runs a",
        )
    seconds, right = zip(*load.result(), strict=True)
    cuts = statistics.quantiles(seconds, n=100)
    print(
        f"{name:24} lost {count - sum(right)}, median {cuts[49]:.2f} s, p99 {cuts[98]:.2f} s, "
        f"CPU {1000 * cpu / count:.1f} ms a run, memory {idle / 1e6:.0f} -> {peak / 1e6:.0f} MB"
        + (f", {at_once} runs at once" if at_once else "")
    )
    return count - sum(right), cuts[49], cpu


async def killed_under_load(count):
    accepted = []

    async def submit(number):
        with contextlib.suppress(OSError, ValueError):
            accepted.append((await start_run(port, f"run-{number}", wait=False))["run_id"])
            if len(accepted) == count * 9 // 10:
                server.kill()

    with tempfile.TemporaryDirectory() as folder:
        async with serving(folder, SCRIPTED) as (server, port):
            await asyncio.gather(*map(submit, range(count)))
        unfinished = stored(folder, "SELECT count(*) FROM runs WHERE status = 'running'")
        started = time.monotonic()
        async with serving(folder, SCRIPTED) as (server, port):
            runs = await asyncio.gather(
                *(request(port, f"/runs/{id}?wait=true") for id in accepted)
            )
    finished = sum(run.get("output") == REPLY for run in runs)
    print(
        f"SIGKILL with {len(accepted)} accepted and {unfinished} unfinished: {finished} had "
        f"completed {time.monotonic() - started:.1f} s after the restart"
    )
    return len(accepted) - finished


async def main(count):
    print(f"{count} runs at once")
    lost, median, cpu = await under_load("covey", SCRIPTED, count)
    _, their_median, their_cpu = await under_load("LangGraph", None, count)
    print(f"LangGraph / covey: median {their_median / median:.1f}x, CPU {their_cpu / cpu:.1f}x")
    async with await asyncio.start_server(stand_in_model, "127.0.0.1", 0, backlog=4096) as model:
        remote = OVER_HTTP.format(model.sockets[0].getsockname()[1])
        lost += (await under_load("covey, model over HTTP", remote, count))[0]
    return lost + await killed_under_load(count)


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000) if most > 0 else 10_000, most))
    if sys.argv[1:2] == ["langgraph"]:
        asyncio.run(serve_langgraph(int(sys.argv[2])))
    else:
        sys.exit(1 if asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 1000)) else 0)
