"""The commands on the examples' page, run as they stand."""

import asyncio
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from starlette.testclient import TestClient
from support import covey_command

import covey

EXAMPLES = Path(__file__).parent.parent / "examples"
PAGE = (EXAMPLES / "README.md").read_text()
COMMANDS = dict(re.findall(r"^## (\w+)\n.*?^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
SLOW = {"lab", "langgraph_member"}
NAMES = sorted(path.name for path in EXAMPLES.iterdir() if path.is_dir())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in NAMES]
)
def test_an_example_runs(name, tmp_path):
    folder = shutil.copytree(EXAMPLES / name, tmp_path / name)
    for line in COMMANDS[name].splitlines():
        ran = covey_command(*shlex.split(line, comments=True)[1:], cwd=folder)
        assert ran.returncode == int(line.partition("# exits")[2] or 0), ran.stdout + ran.stderr
    if name == "helpdesk":
        assert (folder / "refunds.txt").read_text() == "ch_2\n"
    if name == "support_desk":
        assert (folder / "refunds.txt").read_text() == "ada ch_2 50\n"


def test_two_customers_of_the_support_desk_never_see_each_others_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    desk = runpy.run_path(str(EXAMPLES / "support_desk" / "desk.py"))
    group, model, sent = desk["group"], desk["clerk"].model, {"ada": "", "bo": ""}
    complete = model.complete

    async def overheard(request, on_chunk):
        sent[request.instructions.split()[2]] += repr([request.instructions, request.messages])
        return await complete(request, on_chunk)

    async def say(who, text, visit=1, **options):
        facts = {"customer": who}
        return await group.run(text, conversation=f"{who}-{visit}", facts=facts, **options)

    async def story():
        picture = covey.File(EXAMPLES / "support_desk" / "screenshot.png")
        ada, bo = await asyncio.gather(
            say("ada", "Refund ch_2, $80, to 4242-4242-4242-1881", files=[picture]),
            say("bo", "Refund ch_3, $40"),
        )
        assert (ada.status, bo.output) == ("waiting", "Refunded $40 of ch_3.")
        ada = await group.approve(ada.run_id, arguments={"amount": 50}, by="dana")
        assert ada.output == "Thank you for screenshot.png. Refunded $50 of ch_2."
        assert "has no charge" in (await say("bo", "Refund ch_1, $30")).output
        return [(await say(who, "Know me?", visit=2)).output for who in sent]

    model.complete = overheard
    ada, bo = asyncio.run(story())
    assert ada.endswith("A new customer.\nRefunded $50 of ch_2.")
    assert bo.endswith("A new customer.\nRefunded $40 of ch_3.")
    assert "[card ending in 1881]" in sent["ada"]
    assert not re.search("4242|ch_3", sent["ada"])
    assert not re.search("1881|ch_2|screenshot", sent["bo"])
    assert b"4242-" not in b"".join(path.read_bytes() for path in tmp_path.glob(".covey/*.db"))


def test_in_the_shop_only_staff_can_approve_a_customers_refund(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop = runpy.run_path(str(EXAMPLES / "fastapi_shop" / "shop.py"))
    approve = "/agents/runs/@customer-1:1/approve?wait=true"
    with TestClient(shop["app"]) as client:

        def as_account(account, password="example"):
            client.post("/login", json={"account": account, "password": password})
            return client

        assert as_account("staff-1", "wrong").post(approve).status_code == 401
        asked = {"group": "desk", "message": "Refund it", "run_id": "1"}
        assert as_account("customer-1").post("/agents/runs?wait=true", json=asked).is_success
        statuses = [as_account(name).post(approve).status_code for name in shop["ACCOUNTS"]]
    assert (statuses, shop["REFUNDS"]) == ([403, 404, 200], [("customer-1", "o-1")])
