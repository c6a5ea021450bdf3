"""The groups whose runs are in the samples.

The source of an agent or a pattern is part of its group's definition, and the samples hold that.
So add to this file, and change nothing that is in it.
"""

import asyncio
import os
import signal
from pathlib import Path

import covey
from covey.testing import ModelError, ScriptedModel, call


def ledger():
    file = Path(os.environ["LEDGER"])
    return file.read_text().splitlines() if file.exists() else []


def recording():
    """Whether the samples are being made. Only then does anything crash or fail."""
    return "RECORDING" in os.environ


async def act(what):
    with Path(os.environ["LEDGER"]).open("a") as file:
        print(what, file=file)
    await asyncio.sleep(0.2)
    if recording() and what.startswith("killed"):
        os.kill(os.getpid(), signal.SIGKILL)
    if recording() and what == "doubt":
        raise ConnectionError("reset")
    return f"did {what}"


@covey.tool(side_effecting=True)
async def pay(what: str) -> str:
    return await act(what)


@covey.tool(side_effecting=True, key=["what"], approval=True)
async def close(what: str) -> str:
    return await act(what)


@covey.tool(side_effecting=True, idempotent=True)
async def charge(ctx: covey.Context, what: str) -> str:
    line = f"{what} {ctx.idempotency_key}"
    return f"did {line}" if line in ledger() else await act(line)


@covey.tool(side_effecting=True)
async def book(what: str) -> str:
    return await act(what)


@covey.tool
async def ship() -> str:
    if recording():
        raise ConnectionError("the warehouse is down")
    return "shipped"


@covey.agent(tools=[pay, close, charge, book, ship])
async def clerk(ctx, message):
    await ctx.call(book, what=f"booked {message}")
    await ctx.memory.append("log", message)
    await ctx.update_state("seen", lambda old: [*old, message], [], scope="conversation")
    count = await ctx.update_state("count", lambda n: n + 1, 0)
    if message == "approval":
        await ctx.call(close, what=message)
    elif message == "question":
        await ctx.call(pay, what=await ctx.ask_person("Which card?"))
    elif message == "memory":
        await ctx.memory.append("rules", "Be kind.")
    elif message == "killed-idempotent":
        await ctx.call(charge, what=message)
    elif message == "killed-parallel":
        await ctx.gather(ctx.call(pay, what="beside"), ctx.call(pay, what=message))
    else:
        await ctx.call(pay, what=message)
    if message == "failed":
        await ctx.call(ship)
    return {"count": count, "history": [each.text for each in ctx.history]}


def desk(**place):
    once = {"book": {"arguments": ["what"], "scope": "store"}}
    return covey.Group(
        "desk",
        covey.RoundRobin(),
        [clerk, covey.Agent("spare", model=ScriptedModel(["spare"]))],
        contract=covey.Contract(at_most_once=once, enforce=True),
        memory=[covey.Memory("log"), covey.Memory("rules", permission="human")],
        **place,
    )


def reworded(**place):
    script = [call("pay", what="reworded"), ModelError(status=400), call("pay", what="again"), "ok"]
    agent = covey.Agent("writer", model=ScriptedModel(script), tools=[pay])
    return covey.Group("reworded", covey.Pipeline(["writer"], on_failure="retry"), [agent], **place)


class Hedge:
    async def run(self, ctx, message):
        async def later():
            await ctx.sleep(0.05)
            return await ctx.ask("spare", message, task="answer")

        return (await ctx.race(ctx.ask("main", message, task="answer"), later()))[1]


async def hedged(ctx, message):
    await ctx.call(pay, what=message)
    if recording():
        os.kill(os.getpid(), signal.SIGKILL)
    await ctx.sleep(0.3)
    return "ok"


def hedge(**place):
    members = [covey.agent(hedged, name=name, tools=[pay]) for name in ("main", "spare")]
    return covey.Group("hedge", Hedge(), members, **place)


def team(**place):
    """Models, a delegation in parallel, a group inside a group, and a call that needs approval."""

    def worker(name, tool):
        script = [call(tool.name, what=f"team {name}"), f"{name} is done"]
        return covey.Agent(name, model=ScriptedModel(script), tools=[tool])

    inner = covey.Group("inner", covey.Pipeline(["b"]), [worker("b", close)])
    tasks = [call("delegate", task="Do it", member=name) for name in ("a", "inner")]
    lead = covey.Agent("lead", model=ScriptedModel([tasks, "all done"]))
    return covey.Group("team", covey.Supervisor("lead"), [lead, worker("a", pay), inner], **place)


GROUPS = {"desk": desk, "reworded": reworded, "hedge": hedge, "team": team}

PROJECT = """
[[groups]]
name = "feed"
pattern = "round_robin"
members = [{ name = "reader", function = "released:reader" }]
data_sources.lines = { type = "file", path = "lines.txt", concurrency = 1 }
"""


@covey.agent(tools=[pay])
async def reader(ctx, message):
    return await ctx.call(pay, what=message)


def every_pattern():
    """One group for each built-in pattern, with options that are not the defaults."""
    trigger = {"name": "t", "condition": {"type": "pattern_detected", "pattern_name": "p"}}
    patterns = [
        covey.Pipeline(["a", {"agent": "b", "timeout": 5}], on_failure="skip"),
        covey.Supervisor("a", delegation_strategy="round_robin"),
        covey.RoundRobin(2),
        covey.Voting(2),
        covey.Dynamic(),
        covey.Dynamic("capability"),
        covey.Handoff("a"),
        covey.Sleeptime([trigger], patterns={"p": "x"}),
        covey.ContractNet(),
        covey.RolePorts("s", states={"s": "a"}, roles={"a": {"actions": {"go": "e"}}}, end=["e"]),
    ]
    members = [
        covey.Agent("a", model="openai:m", tools=[pay], memory=[covey.Memory("m", "x")]),
        covey.Agent("b", model=ScriptedModel(["x"]), output=list[int], max_messages=3),
        covey.Agent("c", model="ollama:m", instructions="Be brief."),
        covey.Member(reader, role="specialist", domain="files"),
        covey.Remote("far", url="http://127.0.0.1:1/a2a/far", side_effecting=True),
    ]
    options = {
        "limits": covey.Limits(max_turns=7),
        "liveness": covey.liveness.Liveness(detector=covey.liveness.PhiAccrual, probes=2),
        "contract": covey.Contract(required=["pay"], at_most_once={"pay": ["what"]}),
    }
    return [covey.Group("g", pattern, members, **options) for pattern in patterns]


@covey.tool
async def look(what: str) -> str:
    return "found"


async def counts(ctx, message):
    count = await ctx.get_state("count", 0)
    await ctx.call(look, what=message)
    await ctx.call(pay, what=ctx.agent)
    await ctx.set_state("count", count + 1)
    await ctx.call(close, what=ctx.agent)
    return "ok"


def never_satisfied(trace):
    return False


def simulated():
    """Every run of it breaks its contract, so a replay file can be made for any fault."""
    plain = [covey.agent(counts, name=name, tools=[look, pay, close]) for name in "ab"]
    inner = covey.Group("inner", covey.Pipeline(["a", "b"], parallel_stages=True), plain)
    lead = covey.Agent("lead", model="openai:m", tools=[look], memory=[covey.Memory("notes")])
    worker = covey.Agent("worker", model="openai:m", tools=[look, charge])
    contract = covey.Contract(checks=[never_satisfied])
    return covey.Group("sim", covey.Supervisor("lead"), [lead, worker, inner], contract=contract)
