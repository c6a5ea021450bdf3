"""A long conversation under a window that nobody announces: `python benchmarks/conversation.py`.

A loopback server, which is no language model, speaks chat completions and refuses any request of
more than 8,000 tokens, at three bytes each. For every message it has the agent read a page of up to
1 MB. Nothing here is timed.
"""

import asyncio
import itertools
import json
import random
import sys
import tempfile
from pathlib import Path

import covey

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from model_server import ModelServer

MESSAGES, WINDOW = 1000, 8000
SIZES = {
    "100 B to 1 MB": lambda rng: int(10 ** rng.uniform(2, 6)),
    "all 1 MB": lambda rng: 1_000_000,
}


@covey.tool
async def page(size: int) -> str:
    return ("lorem " * (size // 6 + 1))[:size]


def tokens_in(body):
    return len(json.dumps([body["messages"], body.get("tools")])) // 3


def reply(body):
    last = body["messages"][-1]
    if tokens_in(body) > WINDOW:
        return {"status": 400, "code": "context_length_exceeded", "text": "too long"}
    if not body.get("tools"):
        return {"text": "A summary. " * 50}
    if last["role"] == "tool":
        return {"text": "I have read it. " * 10}
    return {"calls": [("page", {"size": int(last["content"].split()[-1])})]}


async def converse(name, size, summarize, store):
    rng, answered = random.Random(0), 0
    with ModelServer(reply) as server:
        model = covey.Model("openai:m", base_url=server.url)
        agent = covey.Agent("a", model=model, tools=[page], summarize=summarize)
        group = covey.Group("g", covey.Pipeline(["a"]), [agent], store=store)
        for n in range(MESSAGES):
            result = await group.run(f"Message {n}: read {size(rng)}", conversation="c")
            answered += result.status == "completed"
    sent = [body["messages"] for body in server.requests]
    extending = sum(later[: len(sooner)] == sooner for sooner, later in itertools.pairwise(sent))
    refused = sum(tokens_in(body) > WINDOW for body in server.requests) + len(server.refusals)
    print(
        f"{name}{', summarized' * summarize}: {answered:,} of {MESSAGES:,} answered; "
        f"{len(sent):,} requests, {refused} refused, "
        f"{extending / len(sent):.1%} begin with the whole of the one before"
    )


for name, summarize in [*itertools.product(SIZES, [False]), ("100 B to 1 MB", True)]:
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(converse(name, SIZES[name], summarize, Path(scratch, "s.db")))
