"""Runs that would outgrow a payload or a history, on a real Temporal with its usual limits."""

import asyncio
import os
import random
import subprocess
import time
from collections import Counter

import pytest
from backends import OnTemporal
from support import Own

import covey
from covey._temporal import budget
from covey.testing import ScriptedModel, call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ledger = Counter()


@pytest.fixture
def on(temporal_address):
    ledger.clear()
    return OnTemporal(temporal_address)


@covey.tool(side_effecting=True)
async def pay(order: int) -> str:
    ledger[order] += 1
    return "paid"


@covey.tool
async def page(number: int, size: int, noisy: bool = False) -> str:
    ledger["page", number] += 1
    return random.Random(number).randbytes(size // 2).hex() if noisy else "x" * size


@covey.tool(side_effecting=True)
async def upload(text: str) -> int:
    ledger["upload"] += 1
    return len(text)


def group_of(on, respond):
    clerk = covey.agent(respond, name="clerk", tools=[pay, page, upload])
    limits = covey.Limits(turn_timeout=600, max_turns=1000)
    return on.group(covey.Pipeline(["clerk"]), [clerk], limits=limits)


def run_and_read(on, respond, **options):
    """A result is read from the workflow, as it is by anyone who asks later."""
    return on.run(group := group_of(on, respond), group.run("go", **options))


def effects_of(result):
    calls = (event.tool_call for event in result.trace.events if event.tool_call)
    return [call.output for call in calls if call.name == "pay"]


def test_a_long_history_goes_on_in_new_executions_with_no_call_repeated(on, monkeypatch):
    monkeypatch.setattr(budget, "_LARGE", budget._LARGE._replace(events=40))

    async def respond(ctx, message):
        for n in range(8):
            await ctx.gather(ctx.call(pay, order=n), ctx.call(page, number=n, size=1))
            await ctx.sleep(0.01)
            await ctx.update_state("n", lambda count: (count or 0) + 1)
        return await ctx.get_state("n")

    async def follow():
        return [event async for event in group.stream("go", conversation="c")]

    *events, last = on.run(group := group_of(on, respond), follow())
    assert last.result.output == 8
    assert any(getattr(event, "replayed", False) for event in events)
    assert (len(ledger), set(ledger.values())) == (16, {1})


def test_a_history_of_more_than_50_mb_completes(on):
    # The history has every request whole, and the journal has each text once. A journal of 50 MB
    # would test the machine: Temporal stops a workflow that computes for two seconds.
    sent = []

    def script(request):
        sent.append(sum(len(message.text) for message in request.messages))
        return call("pay", order=len(sent)) if len(sent) < 72 else "done"

    clerk = covey.Agent("clerk", model=ScriptedModel(script), tools=[pay])
    limits = covey.Limits(turn_timeout=600, max_steps=100, max_tokens=10**8)
    group = on.group(covey.Pipeline(["clerk"]), [clerk], limits=limits)
    result = on.run(group, group.run("x" * 740_000))
    assert (result.output, len(sent), sum(sent) > 53_000_000) == ("done", 72, True)
    assert (len(ledger), set(ledger.values())) == (71, {1})


def test_a_journal_that_cannot_be_handed_on_fails_its_run_cleanly(on):
    async def respond(ctx, message):
        await ctx.call(pay, order=1)
        for batch in range(2):
            numbers = range(70 * batch, 70 * (batch + 1))
            await ctx.gather(*(ctx.call(page, number=n, size=740_000, noisy=True) for n in numbers))

    result = run_and_read(on, respond, conversation="c")
    assert (result.status, effects_of(result), ledger[1]) == ("failed", ["paid"], 1)
    assert "Temporal" in str(result.error)


def test_a_fan_out_of_more_than_4_mb_goes_out_and_comes_back(on):
    async def respond(ctx, message):
        await ctx.gather(*(ctx.call(upload, text=str(n) * 600_000) for n in range(10)))
        calls = (ctx.call(page, number=n, size=500_000, noisy=True) for n in range(9))
        return "".join(await ctx.gather(*calls))

    assert (len(run_and_read(on, respond).output), ledger["upload"]) == (4_500_000, 10)


@pytest.mark.parametrize("pause", [3, 0.01], ids=["in-one-long-call", "in-many-short-calls"])
def test_a_run_is_read_whole_after_temporal_has_interrupted_its_replay(on, pause):
    replays_to_hold_up = []

    async def respond(ctx, message):
        # Too much to hand to a new execution, so this code is replayed for a reader.
        await ctx.gather(*(ctx.call(page, number=n, size=740_000, noisy=True) for n in range(5)))
        if replays_to_hold_up and replays_to_hold_up.pop():
            while True:
                time.sleep(pause)
        return await ctx.call(pay, order=1)

    group = group_of(on, respond)
    on.run(group, group.run("go", run_id="r"))
    replays_to_hold_up.append(True)
    result = on.run(group, group.result("r"))
    assert (result.status, result.output, replays_to_hold_up) == ("completed", "paid", [])
    assert set(ledger.values()) == {1}


@pytest.mark.parametrize("what", ["call", "state", "answer"])
def test_what_no_payload_can_hold_fails_the_run_with_its_effects_known(on, what):
    async def respond(ctx, message):
        await ctx.call(pay, order=1)
        text = "x" * 2_500_000
        if what == "call":
            await ctx.call(upload, text=text)
        if what == "state":
            await ctx.set_state("text", text)
        return text

    result = run_and_read(on, respond, conversation="c")
    assert "Temporal carries at most" in str(result.error)
    assert (result.status, effects_of(result), ledger) == ("failed", ["paid"], {1: 1})


def test_shared_data_outlives_more_than_50_mb_of_writes(on):
    async def write(ctx, message):
        before = await ctx.get_state("text") or "-"
        for _ in range(4):
            await ctx.set_state("text", message * 1_000_000)
        return before[0]

    async def one_by_one():
        return "".join([(await group.run(letter)).output for letter in "abcdefghijklmno"])

    group = on.group(Own(write), [covey.agent(write, name="a")])
    assert on.run(group, one_by_one()) == "-abcdefghijklmn"


def test_the_namespace_comes_from_temporals_variable(temporal_address, monkeypatch):
    command = ["temporal", "operator", "namespace", "create", "-n", "other"]
    subprocess.run([*command, "--address", temporal_address], check=True, capture_output=True)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "other")
    on, queue = OnTemporal(temporal_address), f"names-{os.getpid()}"
    on.place = {"temporal": f"{temporal_address}//{queue}"}
    members = [covey.agent(lambda ctx, message: message, name="a")]
    run_id = on.answer(covey.Pipeline(["a"]), members).run_id
    on.place = {"temporal": f"{temporal_address}/default/{queue}"}
    with pytest.raises(covey.UsageError, match="has no run"):
        asyncio.run(on.group(covey.Pipeline(["a"]), members).result(run_id))
