import asyncio
import base64
import contextlib
import json
import sqlite3
import sys

import pytest
from model_server import ModelServer
from support import covey_command, run, scripted

import covey
from covey import File, Group, Pipeline
from covey.testing import ModelError, ScriptedModel, call

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
PDF = b"%PDF-1.7\n" + bytes(range(256))
NAMES = ["openai:gpt-5.5", "anthropic:claude-sonnet-5-5", "google:gemini-3.8-flash"]


@pytest.fixture(autouse=True)
def dummy_key(monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", "dummy-secret")


@covey.tool
async def screenshot() -> File:
    return File(PNG + b"tool", name="screen.png")


def looking(seen, *replies, **options):
    """An agent that keeps the bytes of the files in each request."""

    def reply(request):
        seen.append([file.data for message in request.messages for file in message.files])
        return replies[min(request.index, len(replies) - 1)]

    return covey.Agent("a", model=ScriptedModel(reply), **options)


def test_files_reach_models_and_tools_also_after_a_wait_and_in_later_messages(on):
    @covey.tool(side_effecting=True, approval=True)
    async def archive(ctx: covey.Context) -> dict[str, list[File]]:
        return {"copies": [File(ctx.files[0].data + b"copy")]}

    seen, steps = [], [call("screenshot"), call("archive"), "done"]
    group = on.group(Pipeline(["a"]), [looking(seen, *steps, tools=[screenshot, archive])])

    async def story():
        await group.run("See", run_id="r", conversation="c", files=[File(PNG)])
        assert (await group.approve("r")).output == "done"
        await group.run("Again", conversation="c")
        return await group.read_file((await group.history("c"))[0].files[0])

    assert on.run(group, story()) == PNG
    assert seen[2] == seen[3] == [PNG, PNG + b"tool", PNG + b"copy"]


def test_a_function_agent_gets_a_tools_file_and_may_answer_with_it(on):
    @covey.agent(tools=[screenshot])
    async def a(ctx, message) -> File:
        file = await ctx.call(screenshot)
        await ctx.ask_person("Send it?")
        return File(file.data + b"!")

    group = on.group(Pipeline(["a"]), [a])

    async def story():
        await group.run("go", run_id="r")
        return await group.read_file((await group.resolve("r", answer="yes")).output)

    assert on.run(group, story()) == PNG + b"tool!"


def test_a_file_is_stored_once_and_goes_with_its_last_holder(tmp_path):
    def stored():
        with contextlib.closing(sqlite3.connect(tmp_path / "s.db")) as db:
            files = "SELECT data FROM files WHERE length(sha256) = 64"  # and no parts of prompts
            return [data for (data,) in db.execute(files)]

    group = Group("g", Pipeline(["a"]), [looking([], "ok")], store=tmp_path / "s.db")
    for name in ("c1", "c2"):
        run(group.run("See", run_id=name, conversation=name, files=[File(PNG, name=name)]))
    with pytest.raises(covey.UsageError, match="another set of files"):
        run(group.run("See", run_id="c1", files=[File(PDF)]))
    assert covey_command("runs", "delete", "c2", "--store", tmp_path / "s.db").returncode == 0
    group.forget("c1")
    assert stored() == [PNG]
    group.forget("c2")
    assert stored() == []


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ([b""], "is empty"),
        ([b"x" * 20_000_001], "limit of 20,000,000"),
        ([b"PK\x03\x04\0\0"], "Save it as one of those"),
        (["caf\xe9".encode("cp1252")], "not text in UTF-8"),
        ([b"<html>", "image/png"], "does not hold image/png"),
        (["no-such-file.png"], "cannot be read"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_used_is_refused_at_once(given, said):
    with pytest.raises(covey.UsageError, match=said):
        File(*given)


def test_the_bytes_decide_the_type_and_a_model_cannot_name_a_path():
    assert File(PNG, media_type="image/jpeg").media_type == "image/png"

    @covey.tool
    def read(file: File) -> str:
        return file.data.decode()

    heard = []
    asks = call("read", file={"type": "file", "source": __file__})
    run(
        Group("g", Pipeline(["a"]), [scripted("a", asks, "ok", tools=[read], heard=heard)]).run(
            "go"
        )
    )
    assert heard[1].messages[-1].error_code == "BAD_ARGUMENTS"


def at(server, name, **options):
    model = covey.Model(name, base_url=server.url, api_key_env="DUMMY_KEY", **options)
    return Group("g", Pipeline(["a"]), [covey.Agent("a", model=model, tools=[screenshot])])


@pytest.mark.parametrize("name", [*NAMES, "openai-responses:gpt-6.2-sol"])
def test_each_provider_is_sent_every_kind(name):
    files = [File(PNG), File(PDF), File("\ufeffZoë owes 80".encode(), name="note.txt")]
    with ModelServer({"calls": [("screenshot", {})]}, {"text": "ok"}) as server:
        assert asyncio.run(at(server, name).run("See", files=files)).output == "ok"
    # Chat completions take a tool's image only in a user's message after the result. This server
    # refuses that order, as some do, and is then asked again without the image.
    assert len(server.refusals) == (name == NAMES[0])
    sent = json.dumps(server.requests[1], ensure_ascii=False).replace("-", "+").replace("_", "/")
    for data in (PNG, PDF, PNG + b"tool"):
        assert base64.b64encode(data).decode() in sent
    assert "bytes)]\\nZoë owes 80" in sent


@pytest.mark.parametrize("status", [400, 500])
def test_a_model_that_takes_no_image_says_so_and_the_conversation_goes_on(status):
    def reply(body):
        if "image_url" in json.dumps(body):
            return {"status": status, "text": "image input is not supported"}
        asks = body["messages"][-1]["content"].endswith("Look yourself")
        return {"calls": [("screenshot", {})]} if asks else {"text": "ok"}

    async def story(group):
        first = await group.run("See", conversation="c", files=[File(PNG, name="a.png")])
        return first, await group.run("Look yourself", conversation="c")

    with ModelServer(reply) as server:
        first, second = asyncio.run(story(at(server, "openai:m")))
    assert (first.error.code, second.output) == ("UNSUPPORTED_FILE", "ok")
    assert "cannot take a.png (image/png" in first.error.message
    assert "not shown here: screen.png" in server.requests[-1]["messages"][-1]["content"]


def test_a_fallback_model_gets_the_file_that_the_first_cannot_take():
    blind = ScriptedModel([ModelError(kind="unsupported_file")], name="blind")
    agent = covey.Agent("a", model=blind, fallback_models=[ScriptedModel(["seen"])])
    assert run(Group("g", Pipeline(["a"]), [agent]).run("See", files=[File(PNG)])).output == "seen"


@pytest.mark.parametrize(("settings", "marked"), [({}, True), ({"cache": False}, False)])
def test_anthropic_is_given_cache_points(settings, marked):
    with ModelServer({"text": "ok"}) as server:
        asyncio.run(at(server, NAMES[1], settings=settings).run("hi"))
    assert ("cache_control" in json.dumps(server.requests[0])) == marked


CAMERA = f"""
from mcp.server.mcpserver import Image, MCPServer
server = MCPServer("camera")

@server.tool()
def shoot():
    return ["Here it is.", Image(data={PNG!r}, format="png")]

server.run()
"""


def test_an_mcp_servers_image_reaches_the_model():
    seen, camera = [], covey.MCPServer([sys.executable, "-c", CAMERA])
    group = Group("g", Pipeline(["a"]), [looking(seen, call("shoot"), "ok", tools=[camera])])
    assert (asyncio.run(group.run("go")).output, seen[1]) == ("ok", [PNG])


def test_the_command_takes_files(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "desk.py").write_text(
        "import covey\n"
        "a = covey.agent(lambda ctx, message: [len(f.data) for f in ctx.files], name='a')\n"
        "group = covey.Group('g', covey.Pipeline(['a']), [a])"
    )
    ran = covey_command("run", "desk:group", "See", "--file", "a.png", "--json", cwd=tmp_path)
    assert json.loads(ran.stdout)["output"] == [len(PNG)]


def test_the_simulator_stands_in_for_a_tools_file():
    @covey.tool(side_effecting=True)
    def scan() -> list[File]:
        raise AssertionError("a simulation runs no tool")

    agent = covey.Agent("a", model="openai:gpt-4o", tools=[screenshot, scan])
    report = covey.sim.simulate(Group("g", Pipeline(["a"]), [agent]), ["one", "two"], seeds=60)
    assert (report.failures, report.unreached_tools) == ([], [])


@pytest.mark.parametrize("options", [{}, {"history": lambda ctx, messages: messages}, None])
def test_a_text_file_from_a_tool_is_bounded_like_any_result(options):
    @covey.tool
    async def log() -> File:
        return File(b"line\n" * 100_000 + b"the end", name="log.txt")

    def reply(request):
        results.extend(message for message in request.messages if message.role == "tool")
        return "ok" if request.index else call("log")

    @covey.agent(tools=[log])
    async def a(ctx, message):
        messages = ctx.messages
        while (said := (await ctx.complete(model, messages, tools=ctx.tools)).message).calls:
            messages += await ctx.call_tools(said)
        return said.text

    results, model = [], ScriptedModel(reply)
    agent = a if options is None else covey.Agent("a", model=model, tools=[log], **options)
    group = Group("g", Pipeline(["a"]), [agent], limits=covey.Limits(max_result_tokens=500))
    assert [run(group.run(text, conversation="c")).output for text in "ab"] == ["ok", "ok"]
    assert len(results) == 4
    for result in results:
        assert (len(result.text) < 2200, result.files) == (True, ())
        assert "too long to show in full" in result.text
        assert result.text.endswith("the end")
