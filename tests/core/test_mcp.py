"""Real servers on the official SDK, over stdio and HTTP."""

import asyncio
import contextlib
import gc
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from ports import free_port
from support import scripted, wait_until

import covey
from covey._agents.mcp import session
from covey.testing import call

SERVER = r"""
import os, sys
from pathlib import Path
from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop")
READ_ONLY = types.ToolAnnotations(read_only_hint=True)

def note(file, line):
    with Path(file).open("a") as out:
        print(line, file=out)

@server.tool(annotations=READ_ONLY)
def price(item: str) -> str:
    if item == "air":
        raise ToolError("not sold")
    return "3"

@server.tool()
def order(item: str) -> str:
    note("orders", item)
    if item == "air":
        raise ToolError("choose another item")
    if item == "dynamite":
        os._exit(1)
    return "ordered"

@server.tool(annotations=READ_ONLY)
def stock() -> list[dict]:
    return [{"tea": 1}, {"jam": 2}]

@server.tool(name="1.report", annotations=READ_ONLY)
def report() -> types.CallToolResult:
    page = types.TextResourceContents(uri="shop://terms", text="No refunds.")
    return types.CallToolResult(
        content=[
            types.TextContent(type="text", text="Two rows."),
            types.EmbeddedResource(type="resource", resource=page),
            types.ResourceLink(type="resource_link", uri="file:///all.csv", name="all"),
        ],
        structured_content={"rows": [41, 42]},
    )

note("starts", os.getpid())
if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
"""


class Shop:
    """Over HTTP the test starts the server. Over stdio covey does."""

    def __init__(self, folder, over_http):
        (folder / "shop.py").write_text(SERVER)
        self.folder, self.port, self.process = folder, over_http and free_port(), None
        self.start()

    def server(self, **options):
        if self.port:
            return covey.MCPServer(url=f"http://127.0.0.1:{self.port}/mcp", **options)
        return covey.MCPServer([sys.executable, "shop.py"], cwd=self.folder, **options)

    def lines(self, name):
        file = self.folder / name
        return file.read_text().split() if file.exists() else []

    def start(self):
        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        if self.port:
            command = [sys.executable, "shop.py", str(self.port)]
            self.process = subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL)
            wait_until(listens)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        for pid in map(int, [] if self.port else self.lines("starts")[-1:]):
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).send_signal(signal.SIGKILL)
            wait_until(lambda pid=pid: not psutil.pid_exists(pid))


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path, over_http=False)


@pytest.fixture(params=["stdio", "http"])
def any_shop(request, tmp_path):
    shop = Shop(tmp_path, over_http=request.param == "http")
    yield shop
    if shop.port:
        shop.kill()


def group_of(server, *replies, **options):
    return covey.Group(
        "g", covey.Pipeline(["a"]), [scripted("a", *replies, tools=[server], **options)]
    )


def results_in(heard):
    return [message.text for message in heard[-1].messages if message.role == "tool"]


def test_a_tool_error_reaches_the_model_and_repeating_that_call_waits_for_a_person(on, shop):
    heard = []
    replies = [call("price", item=7), call("price", item="air")]
    replies += [call("order", item=item) for item in ("air", "tea", "air")]
    agent = scripted("a", *replies, "done", tools=[shop.server()], heard=heard)
    group = on.group(covey.Pipeline(["a"]), [agent])
    result = on.run(group, group.run("go", run_id="r"))
    wrong, not_sold, refused, ordered = results_in(heard)
    assert ('the argument "item"' in wrong, "not sold" in not_sold) == (True, True)
    assert ("choose another item" in refused, ordered) == (True, "ordered")
    [doubt] = result.pending
    assert (doubt.kind, "choose another item" in doubt.text) == ("doubt", True)
    assert shop.lines("orders") == ["air", "tea"]

    assert on.run(group, group.resolve("r", done=False)).output == "done"
    assert shop.lines("orders") == ["air", "tea", "air"]


def test_trying_a_failed_run_again_does_not_forget_an_error(shop):
    @covey.agent(tools=[shop.server()])
    async def buyer(ctx, message):
        return await ctx.call("order", item="air")

    group = covey.Group("g", covey.Pipeline(["buyer"]), [buyer])
    assert asyncio.run(group.run("go", run_id="r")).error.code == "TOOL_ERROR"
    assert asyncio.run(group.run("go", run_id="r")).pending[0].kind == "doubt"
    assert shop.lines("orders") == ["air"]


@pytest.mark.slow
def test_a_server_that_is_restarted_in_mid_run_is_reached_again(on, any_shop):
    def restart() -> str:
        any_shop.kill()
        any_shop.start()
        return "restarted"

    heard, items = [], ["tea", "jam"]
    replies = [call("order", item="tea"), call("restart"), call("order", item="jam"), "done"]
    agent = scripted("a", *replies, tools=[any_shop.server(), restart], heard=heard)
    assert on.answer(covey.Pipeline(["a"]), [agent]).output == "done"
    assert results_in(heard) == ["ordered", "restarted", "ordered"]
    assert (any_shop.lines("orders"), len(any_shop.lines("starts"))) == (items, 2)


def test_a_server_that_died_before_a_call_leaves_no_doubt_though_its_exit_is_unread(shop):
    def kill_unnoticed() -> None:
        # As on a busy machine: the sessions' thread gets the exit and the next call together.
        session._sessions().loop.call_soon_threadsafe(time.sleep, 1)
        shop.kill()

    replies = call("kill_unnoticed"), call("order", item="jam"), "done"
    agent = scripted("a", *replies, tools=[shop.server(), kill_unnoticed])
    result = asyncio.run(covey.Group("g", covey.Pipeline(["a"]), [agent]).run("go"))
    assert (result.status, shop.lines("orders")) == ("completed", ["jam"])


def test_a_server_that_dies_during_a_side_effect_leaves_it_in_doubt(any_shop):
    result = asyncio.run(group_of(any_shop.server(), call("order", item="dynamite")).run("go"))
    assert (result.pending[0].kind, any_shop.lines("orders")) == ("doubt", ["dynamite"])


def test_a_call_that_cannot_be_sent_was_not_done(tmp_path):
    shop, heard = Shop(tmp_path, over_http=True), []
    replies = call("kill"), call("order", item="tea"), "sorry"
    agent = scripted("a", *replies, tools=[shop.server(), shop.kill], heard=heard)
    try:
        result = asyncio.run(covey.Group("g", covey.Pipeline(["a"]), [agent]).run("go"))
    finally:
        shop.kill()
    assert (result.output, heard[-1].messages[-1].error_code) == ("sorry", "NOT_DONE")


def test_all_of_a_result_reaches_the_model_once(shop):
    heard = []
    asyncio.run(
        group_of(shop.server(), call("_1_report"), call("stock"), "ok", heard=heard).run("go")
    )
    report, stock = results_in(heard)
    lines = ["Two rows.", "[shop://terms]", "No refunds.", "[all](file:///all.csv)"]
    assert report.splitlines() == [*lines, '{"rows":[41,42]}']
    assert stock.count("tea") == 1


def test_one_server_serves_all_runs_until_it_is_dropped(shop):
    group = group_of(shop.server(), call("price", item="tea"), "ok")

    async def together(group):
        return await asyncio.gather(*(group.run("go") for _ in range(5)))

    assert shop.lines("starts") == []
    for _ in range(2):
        assert [result.output for result in asyncio.run(together(group))] == ["ok"] * 5
    [pid] = shop.lines("starts")
    del group
    wait_until(lambda: (gc.collect(), not psutil.pid_exists(int(pid)))[1])


def test_a_server_that_cannot_start_fails_only_its_agent_and_its_error_is_quoted(on):
    broken = covey.MCPServer([sys.executable, "-c", "raise SystemExit('no database')"])
    members = [scripted("faq", "9 to 5"), scripted("tech", "ok", tools=[broken])]
    result = on.answer(covey.Pipeline(["faq", "tech"]), members)
    assert result.responses[0].text == "9 to 5"
    assert (result.error.agent, result.error.code) == ("tech", "UNAVAILABLE")
    assert "no database" in result.error.message


def test_a_simulation_lists_the_tools_and_calls_none(shop):
    group = group_of(shop.server(only=["price", "order"]), call("order", item="tea"), "ok")
    report = covey.sim.simulate(group, "go", seeds=20, jobs=2)
    assert (report.passed, report.unreached_tools) == (True, ["price"])
    assert shop.lines("orders") == []


DIALECTS = r"""
import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

def schema(draft, rule):
    declared = {"$schema": f"http://json-schema.org/{draft}/schema#"} if draft else {}
    return {**declared, "type": "object", "properties": {"self": rule}}

SCHEMAS = {
    "pair": schema("draft-07", {"items": [{"type": "number"}], "additionalItems": False}),
    "above": schema("draft-04", {"minimum": 1, "exclusiveMinimum": True}),
    "letters": schema("", {"type": "string", "pattern": r"^\p{L}+$"}),
    "elsewhere": schema("", {"$ref": "other.json"}),
}

async def list_tools(ctx, params):
    return types.ListToolsResult(
        tools=[types.Tool(name=name, input_schema=each) for name, each in SCHEMAS.items()]
    )

async def call_tool(ctx, params):
    return types.CallToolResult(content=[types.TextContent(type="text", text="ran")])

async def main():
    server = Server("dialects", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())

anyio.run(main)
"""


def test_each_json_schema_draft_is_validated_by_its_own_rules():
    fitting = {"pair": [1], "above": 2, "letters": "żółć", "elsewhere": 1}
    unfitting = {"pair": [1, 2], "above": 1, "letters": 5}
    calls = [call(name, self=each) for name, each in (*fitting.items(), *unfitting.items())]
    heard, server = [], covey.MCPServer([sys.executable, "-c", DIALECTS])
    asyncio.run(group_of(server, calls, "ok", heard=heard).run("go"))
    assert [text == "ran" for text in results_in(heard)] == [True] * 4 + [False] * 3
