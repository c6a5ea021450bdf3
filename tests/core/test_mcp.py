import asyncio
import sys

import pytest
from support import scripted

import covey
from covey.testing import call

SERVER = """
from pathlib import Path
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("shop")

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def price(item: str) -> str:
    if item == "air":
        raise ValueError("not sold")
    return "3"

@server.tool()
def order(item: str) -> str:
    with Path("orders").open("a") as file:
        print(item, file=file)
    if item == "air":
        raise ValueError("who knows")
    return "ordered"

server.run()
"""


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop.py").write_text(SERVER)
    return covey.MCPServer([sys.executable, "shop.py"], cwd=tmp_path)


def group_of(server, *replies, **options):
    return covey.Group(
        "g", covey.Pipeline(["a"]), [scripted("a", *replies, tools=[server], **options)]
    )


def test_tools_are_side_effecting_unless_marked_read_only(shop):
    heard = []
    replies = (
        call("price", item=7),
        call("price", item="air"),
        call("order", item="tea"),
        call("order", item="air"),
    )
    result = asyncio.run(group_of(shop, *replies, heard=heard).run("go"))
    assert [event.status for event in result.trace.calls()] == ["failed", "ok", "in_doubt"]
    assert 'the argument "item"' in heard[1].messages[-1].text
    assert result.status == "waiting"


def test_a_simulation_lists_the_tools_and_calls_none(shop, tmp_path):
    group = group_of(shop, call("order", item="tea"), "ok")
    report = covey.sim.simulate(group, "go", seeds=20, jobs=2)
    assert (report.passed, report.unreached_tools) == (True, ["price"])
    assert not (tmp_path / "orders").exists()


def test_a_server_that_cannot_start_is_named_with_its_own_words():
    broken = covey.MCPServer([sys.executable, "-c", "raise SystemExit('no database')"])
    with pytest.raises(covey.UsageError, match="no database"):
        asyncio.run(group_of(broken, "ok").run("go"))
