"""What the record says that a model was sent, and all that happened around it."""

import asyncio
import json
import random
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from model_server import ModelServer
from support import Own, covey_command, hangs, run, scripted

import covey
from covey._runtime import service_of, timeline_of
from covey.audit import load
from covey.testing import ModelError, ScriptedModel, call


async def recorded(group, run_id):
    service = service_of(group)
    return await service.model_calls(await service.get(run_id))


def as_received(body):
    messages = [
        (
            m["role"],
            m.get("content") or "",
            [c["function"]["name"] for c in m.get("tool_calls", ())],
        )
        for m in body["messages"]
    ]
    return messages, [
        (t["function"]["name"], t["function"]["description"]) for t in body.get("tools", ())
    ]


def as_recorded(each):
    messages = [(m.role, m.text, [c.name for c in m.calls]) for m in each.messages]
    system = [("system", each.instructions, [])] if each.instructions else []
    return system + messages, [(tool["name"], tool["description"]) for tool in each.tools]


@covey.tool
def look_up(size: int) -> str:
    """Find an order."""
    return "order " * size


@covey.tool(side_effecting=True, approval=True)
def pay() -> str:
    """Pay it."""
    return "paid"


@pytest.mark.parametrize("seed", range(2))
def test_the_recorded_request_is_the_one_that_the_server_received(store, seed):
    draw = random.Random(seed)

    def reply(body):
        if not body.get("tools") or body["messages"][-1]["role"] == "tool":
            return {"text": f"réponse {draw.random()} " * draw.randint(1, 30)}
        return draw.choice(
            [
                {"text": "Yes."},
                {"calls": [("look_up", {"size": draw.randint(1, 900)})]},
                {"calls": [("pay", {})]},
            ]
        )

    async def talk(url):
        model = covey.Model("openai:m", base_url=f"{url}/v1")
        agent = covey.Agent(
            "a", model=model, instructions="Be kind.", tools=[look_up, pay], summarize=True
        )
        limits = covey.Limits(max_context_tokens=1500, max_result_tokens=300)
        group = covey.Group("g", covey.Pipeline(["a"]), [agent], store=store, limits=limits)
        calls, resumes = [], 0
        for n in range(16):
            message = f"質問 {n} " + "word " * draw.randint(1, 250)
            result = await group.run(message, conversation="c", run_id=f"r{n}")
            while result.status == "waiting":
                result, resumes = await group.approve(result.run_id), resumes + 1
            assert result.status == "completed"
        for n in range(16):
            calls += await recorded(group, f"r{n}")
        return calls, resumes

    with ModelServer(reply) as server:
        calls, resumes = asyncio.run(talk(server.url))
    assert [as_recorded(each) for each in calls] == [as_received(b) for b in server.requests]
    assert resumes and any("[Summary of" in each.messages[0].text for each in calls)
    assert "質問 0 " not in str(calls[-1].messages)


@pytest.mark.parametrize("window", [30, 10_000])
def test_a_store_grows_in_step_with_a_conversation(tmp_path, window):
    async def poet(ctx, message):  # its window moves on with every message
        model = ScriptedModel(lambda _: f"answer to {message}")
        return (await ctx.complete(model, ctx.messages, instructions="Rhyme. " * 2000)).message.text

    limits, path = covey.Limits(max_messages=window), tmp_path / "s.db"
    group = covey.Group(
        "g", covey.Pipeline(["poet"]), [covey.agent(poet)], store=path, limits=limits
    )

    def ask(sql):
        db = sqlite3.connect(path)
        try:
            return db.execute(sql).fetchone()[0]
        finally:
            db.close()

    sizes = []
    for n in range(120):
        run(group.run(f"message {n} " + "x" * 500, conversation="c"))
        if n % 40 == 39:
            sizes.append(
                ask("SELECT sum(length(data)) FROM files")
                + ask("SELECT sum(length(entries)) FROM journal")
            )
    assert sizes[2] - sizes[1] < 1.15 * (sizes[1] - sizes[0])
    assert ask("SELECT count(*) FROM files WHERE CAST(data AS TEXT) LIKE '%Rhyme%'") == 1
    assert ask("SELECT count(*) FROM files WHERE CAST(data AS TEXT) LIKE '%\"message 50 %'") == 1
    group.forget("c")
    assert ask("SELECT count(*) FROM files") == 0


def test_retries_and_fallbacks_are_recorded(on):
    down = ScriptedModel(lambda _: ModelError("busy", status=503), name="down")
    agent = covey.Agent(
        "a", model=down, fallback_models=[ScriptedModel(["Hi."], name="up")], instructions="Greet."
    )
    group = on.group(covey.Pipeline(["a"]), [agent], limits=covey.Limits(retries=1))

    async def main():
        await group.run("hello", run_id="r")
        return await recorded(group, "r")

    [made] = on.run(group, main())
    assert (made.agent, made.model, made.instructions) == ("a", "scripted:up", "Greet.")
    assert [m.text for m in (*made.messages, made.reply)] == ["hello", "Hi."]
    assert [(t.model, t.then) for t in made.failed_tries] == [
        ("scripted:down", "retry"),
        ("scripted:down", "fallback"),
    ]
    assert made.seconds > 0
    assert made.usage["cost"] is None


def test_a_call_that_never_returned_has_its_prompt(store):
    agent = scripted("a", "Late.", delay=500, instructions="Hurry.")
    group = covey.Group("g", covey.Pipeline(["a"]), [agent], store=store)
    assert run(group.run("hello", run_id="r")).error.code == "TIMEOUT"
    [made] = run(recorded(group, "r"))
    assert (made.status, made.instructions, made.reply) == ("unanswered", "Hurry.", None)


def test_what_a_guardrail_removes_is_in_no_prompt(tmp_path):
    async def redact(ctx, text):
        await ctx.complete(ScriptedModel(["A card."]), [covey.types.Message("user", text)])
        return "my card"

    group = covey.Group(
        "g",
        covey.Pipeline(["a"]),
        [scripted("a", "Ok.")],
        input_guardrails=[redact],
        store=tmp_path / "s.db",
    )
    run(group.run("my card 4242", run_id="r", conversation="c"))
    first, second = run(recorded(group, "r"))
    assert first.messages is None and "guardrails" in first.not_recorded
    assert second.messages[0].text == "my card"


def test_waits_timeouts_restarts_and_guardrails_are_recorded(store):
    async def pattern(ctx, message):
        await ctx.ask_person("Which order?")
        await ctx.ask("clerk", message)
        return await ctx.ask("stuck", message)

    members = [scripted("clerk", call("pay"), "Paid.", tools=[pay]), hangs("stuck")]
    group = covey.Group(
        "g", Own(pattern), members, store=store, input_guardrails=[lambda ctx, text: None]
    )
    run(group.run("go", run_id="r"))
    run(group.resolve("r", answer="104", by="ann"))
    run(group.approve("r", by="dana"))
    run(group.resume("r"))
    moments = timeline_of(run(service_of(group).get("r")).journal)
    kinds = ["guardrail", "wait", "answer", "wait", "answer", "timeout", "restart", "timeout"]
    assert [moment.kind for moment in moments] == kinds
    assert [m.text for m in moments if m.by] == ["ann answered: 104", "dana approved it"]
    assert all(moment.time is not None for moment in moments)


def test_a_run_of_format_1_says_what_was_not_recorded(tmp_path):
    store = shutil.copy(Path(__file__).parents[1] / "compatibility/format-1/models.db", tmp_path)
    listed = json.loads(covey_command("runs", "list", "--store", store, "--json").stdout)
    shown = covey_command("runs", "show", listed[-1]["run_id"], "--store", store, "--json")
    shown = json.loads(shown.stdout)
    assert "format 1" in shown["not_recorded"]
    first = shown["model_calls"][0]
    assert first["instructions"] is None and first["reply"] and "format 1" in first["not_recorded"]


SPANS = """
import asyncio, covey
from covey.testing import ScriptedModel, call
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
lines = export.ConsoleSpanExporter(formatter=lambda span: span.to_json(indent=None) + "\\n")
provider.add_span_processor(export.SimpleSpanProcessor(lines))
trace.set_tracer_provider(provider)
def look() -> str:
    return "Found."
model = ScriptedModel([call("look"), "A secret reply."])
agent = covey.Agent("a", model=model, instructions="A secret rule.", tools=[look])
asyncio.run(covey.Group("g", covey.Pipeline(["a"]), [agent]).run("A secret wish."))
"""


@pytest.mark.parametrize("setting", ["1", "content"])
def test_chat_spans_have_content_only_when_asked(setting, monkeypatch, tmp_path):
    monkeypatch.setenv("COVEY_OTEL", setting)
    printed = subprocess.check_output([sys.executable, "-c", SPANS], text=True)
    spans = {span["name"]: span for span in map(json.loads, printed.splitlines())}
    chat = spans["chat model"]
    assert chat["parent_id"] == spans["invoke_agent a"]["context"]["span_id"]
    assert chat["attributes"]["gen_ai.provider.name"] == "scripted"
    assert chat["attributes"]["gen_ai.usage.output_tokens"] == 4
    assert json.dumps(chat).count("secret") == (3 if setting == "content" else 0)
    (tmp_path / "spans.json").write_text(printed)
    [case] = load(tmp_path / "spans.json").cases
    assert [event.tool_call.name for event in case.events if event.tool_call] == ["look"]
