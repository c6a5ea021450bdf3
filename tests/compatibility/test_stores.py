"""A store of every released format opens whole, and its runs go on.

Run this file to write the sample for a new format. Never write an old one again, and leave `desk`
as it is: its definition is part of what the samples hold.
"""

import asyncio
import contextlib
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

import covey
from covey._runtime.store import FORMAT_VERSION
from covey.testing import ScriptedModel, call

HERE = Path(__file__).parent


def desk(store, paid, heard, hang=False):
    @covey.tool(side_effecting=True, key=["charge"])
    async def pay(charge: str) -> str:
        paid.append(charge)
        return f"paid {charge}"

    @covey.tool(side_effecting=True, approval=True)
    async def close() -> str:
        return "closed"

    @covey.tool
    async def wait() -> None:
        await asyncio.sleep(1000 * hang)

    def reply(request):
        heard.append(request)
        charge = [m.text for m in request.messages if m.role == "user"][-1]
        last = {"waiting": [call("close")], "cut": [call("wait")]}.get(charge, [])
        steps = [call("pay", charge=charge), call("memory_append", label="log", text=charge), *last]
        return [*steps, f"done: {charge}"][request.index]

    clerk = covey.Agent("clerk", model=ScriptedModel(reply), tools=[pay, close, wait])
    once = {"pay": {"arguments": ["charge"], "scope": "store"}}
    return covey.Group(
        "desk",
        covey.RoundRobin(),
        [clerk, covey.Agent("spare", model=ScriptedModel(["spare"]))],
        contract=covey.Contract(at_most_once=once, enforce=True),
        memory=[covey.Memory("log", memory_type="archival")],
        store=store,
    )


async def write_sample(store):
    group = desk(store, [], [], hang=True)
    group.pause_member("spare")
    await group.run("Zoë", run_id="completed", conversation="c")
    await group.run("waiting", run_id="waiting")
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(group.run("cut", run_id="interrupted"), 1)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_store_opens_and_its_runs_go_on(version, tmp_path):
    paid, heard = [], []
    group = desk(shutil.copy(HERE / f"format-{version}.db", tmp_path), paid, heard)

    async def carry_on():
        assert (await group.result("completed")).output == "done: Zoë"
        assert (await group.approve("waiting")).output == "done: waiting"
        assert (await group.resume("interrupted")).output == "done: cut"
        assert len(heard) == 2
        assert (await group.run("Zoë", conversation="c")).responses[0].agent == "clerk"

    asyncio.run(carry_on())
    assert paid == []
    assert "done: Zoë" in [message.text for message in heard[-1].messages]
    assert group.memory.read("log").content.split() == ["Zoë", "waiting", "cut", "Zoë"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(write_sample(draft := Path(folder, "state.db")))
        sample = sqlite3.connect(HERE / f"format-{FORMAT_VERSION}.db")
        sqlite3.connect(draft).backup(sample)
        sample.close()
