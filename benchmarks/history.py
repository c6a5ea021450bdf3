"""The cost of a message, by how many came before it: `python benchmarks/history.py`.

One conversation on a store file, with a scripted model that also writes to memory.
Every earlier message is a real run. Each figure is the median CPU time of a message.
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import covey
from covey.testing import ScriptedModel, call

EARLIER, TIMED = 100_000, 300


def reply(request):
    if request.index == 0 and request.messages[-1].text == "remember":
        return call("memory_append", label="archive", text="Something to remember.")
    return "x" * 200


def make(store):
    memory = [covey.Memory("notes", "Be brief."), covey.Memory("archive", memory_type="archival")]
    agent = covey.Agent("a", model=ScriptedModel(reply), memory=memory)
    return covey.Group("g", covey.RoundRobin(), [agent], store=store)


async def cost(group, conversation="c"):
    started = time.process_time()
    result = await group.run("remember", conversation=conversation)
    assert result.status == "completed"
    return time.process_time() - started


async def main(folder):
    new, young, old = (make(folder / f"{name}.db") for name in ("new", "young", "old"))
    for group, messages in ((young, 100), (old, EARLIER)):
        # A run adds two messages to the conversation: the user's and the reply.
        for n in range(messages // 2):
            await group.run("remember" if n % 10 == 0 else "hello", conversation="c")
    rounds = [(await cost(new, f"c{n}"), await cost(young), await cost(old)) for n in range(TIMED)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for earlier, seconds in zip((0, 100, EARLIER), medians, strict=True):
        print(f"{earlier:>7,} earlier: {seconds * 1000:.2f} ms, {seconds / medians[0]:.2f} x")


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(Path(scratch)))
