"""What adoption costs, beside each framework alone: `python benchmarks/adopt.py [FRAMEWORK...]`.

The agent and the loopback model are those of `models.py`: three tool calls one after another, and
an answer. Adopted, every step is stored in SQLite. It is measured with a tool that only reads, and
with every call a side effect. Alone, it is measured with its replies streamed, as they are when it
is adopted, and without. The simulator's digest must be the same whenever this is run.
"""

import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from models import (
    ANSWER,
    INSTRUCTIONS,
    MODEL,
    QUESTION,
    QUIET,
    SCRIPT,
    STEPS,
    free_port,
    locate,
    started,
)

import covey

ROUNDS, WARM_UP, SEEDS = 200, 3, 1000


def with_pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[locate])

    async def listen(_, events):
        async for _ in events:
            pass

    async def alone(streamed):
        return (await agent.run(QUESTION, event_stream_handler=listen if streamed else None)).output

    return agent, alone


def with_langgraph(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    def make(**settings):
        model = ChatOpenAI(model=MODEL, base_url=url, use_responses_api=False, **settings)
        return create_agent(model, [locate], system_prompt=INSTRUCTIONS)

    graphs = {False: make(), True: make(streaming=True, stream_usage=True)}

    async def alone(streamed):
        state = await graphs[streamed].ainvoke({"messages": [("user", QUESTION)]})
        return state["messages"][-1].text

    return graphs[False], alone


def with_openai_agents(url):
    import agents
    import openai

    model = agents.OpenAIChatCompletionsModel(MODEL, openai.AsyncOpenAI(base_url=url))
    tools = [agents.function_tool(locate)]
    agent = agents.Agent("desk", instructions=INSTRUCTIONS, model=model, tools=tools)

    async def alone(streamed):
        if not streamed:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return agent, alone


FRAMEWORKS = {
    "pydantic-ai": with_pydantic_ai,
    "langgraph": with_langgraph,
    "openai-agents": with_openai_agents,
}


async def compare(reading, acting, alone):
    """For each way, CPU milliseconds a step, and its ratio to the first way in the same round.

    The ways take turns in shuffled order, so that other load and warm caches fall on all alike.
    """

    async def adopted(group):
        return (await group.run(QUESTION)).text

    ways = {
        "alone, streamed": lambda: alone(True),
        "alone, not streamed": lambda: alone(False),
        "adopted": lambda: adopted(reading),
        "adopted, all side effects": lambda: adopted(acting),
    }
    costs = {name: [] for name in ways}
    shuffler = random.Random(0)
    for _ in range(WARM_UP + ROUNDS):
        for name in shuffler.sample(list(ways), len(ways)):
            start = time.process_time()
            assert await ways[name]() == ANSWER
            costs[name].append((time.process_time() - start) * 1000 / STEPS)
    costs = {name: each[WARM_UP:] for name, each in costs.items()}
    own, median = costs["alone, streamed"], statistics.median
    return {
        name: (median(each), median(a / b for a, b in zip(each, own, strict=True)))
        for name, each in costs.items()
    }


def group_of(agent, store=None, side_effecting=()):
    member = covey.adopt(agent, name="desk", side_effecting=side_effecting)
    return covey.Group("parcels", covey.Pipeline(["desk"]), [member], store=store)


def simulate(agent):
    group, start = group_of(agent, side_effecting=["locate"]), time.process_time()
    report = covey.sim.simulate(group, QUESTION, seeds=SEEDS)
    assert report.passed, report.failures[0]
    rate = SEEDS / (time.process_time() - start)
    print(f"  simulated: {rate:.0f} runs a CPU second; digest {report.digest}", flush=True)


def main():
    os.environ.update(QUIET)
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, started(SCRIPT, "model", port, 1, port=port):
        # All are kept to the end: a client that is collected tries to close on a loop that is gone.
        url = f"http://127.0.0.1:{port}/v1"
        made = {name: FRAMEWORKS[name](url) for name in sys.argv[1:] or FRAMEWORKS}
        for name, (agent, alone) in made.items():
            reading = group_of(agent, Path(folder) / f"{name}-reading.db")
            acting = group_of(agent, Path(folder) / f"{name}-acting.db", ["locate"])
            costs = asyncio.run(compare(reading, acting, alone))
            print(name)
            for way, (cost, ratio) in costs.items():
                print(f"  {way}: {cost:.2f} ms a step, {ratio:.2f}x")
            simulate(agent)


if __name__ == "__main__":
    main()
