"""What a model step costs, beside three peers: `python benchmarks/models.py`.

An agent makes three tool calls, one after another, and then answers: four model steps a run. The
model is a stand-in for chat completions on loopback, in a process of its own, whose CPU is not
counted. Each library runs in a fresh process, as its own quick start has it. covey streams its
replies and stores every step in SQLite; the peers do not stream, and store nothing.
"""

import asyncio
import contextlib
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from ports import free_port

RUNS, WARM_UP, ROUNDS, STEPS = 40, 3, 5, 4
AT_ONCE = 1000
MODEL = "gpt-5.5"
INSTRUCTIONS, QUESTION = "Answer questions about parcels.", "Where are my three parcels?"
ANSWER = "All three parcels left on Monday."
QUIET = {
    "OPENAI_API_KEY": "none",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "DO_NOT_TRACK": "1",
}


def locate(parcel: str) -> str:
    """Where a parcel is."""
    return f"{parcel} left on Monday"


def reply_to(body):
    """The content type and the body of the stand-in's reply."""
    done = sum(message["role"] == "tool" for message in body["messages"])
    head = {"id": f"reply-{done}", "created": 1, "model": MODEL}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    if done < STEPS - 1:
        function = {"name": "locate", "arguments": json.dumps({"parcel": f"p{done}"})}
        call = {"id": f"call_{done}", "type": "function", "function": function}
        message, finish = {"content": None, "tool_calls": [call]}, "tool_calls"
        deltas = [
            {"tool_calls": [{**call, "index": 0, "function": {**function, "arguments": ""}}]},
            {"tool_calls": [{"index": 0, "function": {"arguments": function["arguments"]}}]},
        ]
    else:
        message, finish = {"content": ANSWER}, "stop"
        deltas = [{"content": f" {word}" if n else word} for n, word in enumerate(ANSWER.split())]
    if not body.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        whole = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
        return "application/json", json.dumps(whole)
    deltas[0]["role"], head["object"] = "assistant", "chat.completion.chunk"
    chunks = [{"choices": [{"index": 0, "delta": each, "finish_reason": None}]} for each in deltas]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}]
    chunks += [{"choices": [], "usage": usage}]
    events = [*(json.dumps({**head, **chunk}) for chunk in chunks), "[DONE]"]
    return "text/event-stream", "".join(f"data: {event}\n\n" for event in events)


async def serve_model(port, together):
    """No first reply is given until `together` runs wait for one, so all are under way at once."""
    everyone, waiting = asyncio.Event(), 0

    async def converse(reader, writer):
        nonlocal waiting
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                length = int(head.partition(b"content-length:")[2].split()[0])
                kind, text = reply_to(json.loads(await reader.readexactly(length)))
                waiting += 1
                if waiting >= int(together):
                    everyone.set()
                await everyone.wait()
                head = f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(text)}"
                writer.write(f"{head}\r\n\r\n{text}".encode())
        writer.close()

    server = await asyncio.start_server(converse, "127.0.0.1", int(port), backlog=4096)
    await server.serve_forever()


def with_covey(url):
    import covey

    model = covey.Model(f"openai:{MODEL}", base_url=url)
    agent = covey.Agent("clerk", model=model, instructions=INSTRUCTIONS, tools=[locate])
    group = covey.Group("desk", covey.Pipeline(["clerk"]), [agent], store="state.db")

    async def run():
        return (await group.run(QUESTION)).output

    return run


def with_pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[locate])

    async def run():
        return (await agent.run(QUESTION)).output

    return run


def with_langgraph(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=url, use_responses_api=False)
    agent = create_agent(model, [locate], system_prompt=INSTRUCTIONS)

    async def run():
        return (await agent.ainvoke({"messages": [QUESTION]}))["messages"][-1].content

    return run


def with_agents_sdk(url):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url))
    agent = Agent("clerk", instructions=INSTRUCTIONS, model=model, tools=[function_tool(locate)])

    async def run():
        return (await Runner.run(agent, QUESTION)).final_output

    return run


LIBRARIES = {
    "covey": with_covey,
    "pydantic-ai": with_pydantic_ai,
    "LangGraph": with_langgraph,
    "Agents SDK": with_agents_sdk,
}


async def measure(library, url):
    """For each line read, print a step's CPU time over one batch of runs, all threads together."""
    run = LIBRARIES[library](url)
    for _ in range(WARM_UP):
        await run()
    print("ready", flush=True)
    for _ in sys.stdin:
        started = time.process_time()
        for _ in range(RUNS):
            assert await run() == ANSWER
        print((time.process_time() - started) / RUNS / STEPS * 1000, flush=True)


@contextlib.contextmanager
def started(*arguments, port=None, **options):
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            while port and process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield process
        finally:
            process.kill()


def compare_steps(folder):
    """The libraries take turns, so that whatever else the machine is doing falls on all alike."""
    port, pipes = free_port(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": folder}
    url, costs = f"http://127.0.0.1:{port}/v1", {name: [] for name in LIBRARIES}
    with contextlib.ExitStack() as stack:
        stack.enter_context(started(SCRIPT, "model", port, 1, port=port))
        workers = {
            n: stack.enter_context(started(SCRIPT, "measure", n, url, **pipes)) for n in costs
        }
        for worker in workers.values():
            while (line := worker.stdout.readline()) != "ready\n":
                assert line, "a library did not start"
        for _ in range(ROUNDS):
            for name, worker in workers.items():
                print(file=worker.stdin, flush=True)
                costs[name].append(float(worker.stdout.readline()))
    medians = {name: statistics.median(each) for name, each in costs.items()}
    for name, each in costs.items():
        print(f"{name:12} {medians[name]:5.2f} ms a step ({min(each):.2f} to {max(each):.2f})")
    own = medians.pop("covey")
    print(f"covey costs {own / min(medians.values()):.2f} of the cheapest peer")


async def post_runs(port):
    async def post():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = json.dumps({"group": "desk", "message": QUESTION})
        head = f"POST /runs?wait=true HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close"
        head += f"\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        reply = await reader.read()
        writer.close()
        assert ANSWER.encode() in reply, reply

    await asyncio.gather(*(post() for _ in range(AT_ONCE)))


def many_at_once(folder):
    model_port, port = free_port(), free_port()
    Path(folder, "parcels.py").write_text(
        'def locate(parcel: str) -> str:\n    return f"{parcel} left on Monday"\n'
    )
    Path(folder, "covey.toml").write_text(
        f'model = {{ model = "openai:{MODEL}", base_url = "http://127.0.0.1:{model_port}/v1" }}\n'
        '[[groups]]\nname = "desk"\npattern = "round_robin"\n'
        'members = [{ name = "clerk", tools = ["parcels:locate"] }]\n'
    )
    serve = ["-m", "covey", "serve", "--port", port]
    with (
        started(SCRIPT, "model", model_port, AT_ONCE, port=model_port),
        started(*serve, port=port, cwd=folder, stdout=subprocess.DEVNULL) as server,
    ):
        asyncio.run(post_runs(port))
        status = Path(f"/proc/{server.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    print(f"{AT_ONCE:,} runs at once on `covey serve`: {peak:.1f} MB at the peak")


SCRIPT = Path(__file__).resolve()

if __name__ == "__main__":
    os.environ.update(QUIET)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    match sys.argv[1:]:
        case ["model", *details]:
            asyncio.run(serve_model(*details))
        case ["measure", *details]:
            asyncio.run(measure(*details))
        case wanted:
            for name, part in {"steps": compare_steps, "memory": many_at_once}.items():
                if name in wanted or not wanted:
                    with tempfile.TemporaryDirectory() as folder:
                        part(folder)
