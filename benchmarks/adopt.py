"""What adoption costs, beside each framework alone: `python benchmarks/adopt.py [FRAMEWORK...]`.

The agent and the loopback model are those of `models.py`: three tool calls one after another, and
an answer. Adopted, every step is stored in SQLite and the tool is side-effecting. Alone, the agent
is run both with its replies streamed, as they are when it is adopted, and without.
"""

import asyncio
import os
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

RUNS, ROUNDS, SEEDS = 10, 9, 1000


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


async def compare(group, alone):
    """CPU milliseconds a step. The ways take turns, so that other load falls on all alike."""

    async def adopted():
        return (await group.run(QUESTION)).text

    ways = {"adopted": adopted, "streamed": lambda: alone(True), "unstreamed": lambda: alone(False)}
    costs = {name: [] for name in ways}
    for _ in range(1 + ROUNDS):
        for name, run in ways.items():
            start = time.process_time()
            for _ in range(RUNS):
                assert await run() == ANSWER
            costs[name].append((time.process_time() - start) * 1000 / RUNS / STEPS)
    return {name: statistics.median(each[1:]) for name, each in costs.items()}


def main():
    os.environ.update(QUIET)
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, started(SCRIPT, "model", port, 1, port=port):
        for name in sys.argv[1:] or FRAMEWORKS:
            agent, alone = FRAMEWORKS[name](f"http://127.0.0.1:{port}/v1")
            member = covey.adopt(agent, name="desk", side_effecting=["locate"])
            store = Path(folder) / f"{name}.db"
            group = covey.Group("parcels", covey.Pipeline(["desk"]), [member], store=store)
            costs = asyncio.run(compare(group, alone))
            own = costs.pop("adopted")
            beside = (f"{way} {cost:.2f} ms ({own / cost:.2f}x)" for way, cost in costs.items())
            print(f"{name}: adopted {own:.2f} ms a step; alone, {', '.join(beside)}", flush=True)
            start = time.process_time()
            assert covey.sim.simulate(group, QUESTION, seeds=SEEDS).passed
            print(f"  simulated: {SEEDS / (time.process_time() - start):.0f} runs a CPU second")


if __name__ == "__main__":
    main()
