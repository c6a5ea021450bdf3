import asyncio
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import alone, run, says, scripted

import covey
from covey import Memory
from covey.sim import simulate
from covey.testing import call


def told(heard):
    return [message.text for message in heard[-1].messages if message.role == "tool"]


def test_a_write_is_an_event_and_stands_in_the_next_prompt():
    heard = []
    note = call("memory_append", label="notes", text="likes tea")
    group = alone(scripted("a", note, "ok", heard=heard, memory=[Memory("notes", "Zoë")]))
    result = run(group.run("hi"))
    [event] = [e for e in result.trace.events if e.kind == "state_update"]
    assert (event.actor_id, event.payload["value"], event.payload["revision"]) == (
        "a",
        "likes tea",
        1,
    )
    assert (
        '<block:notes permission="ReadWrite">\nZoë\nlikes tea\n</block:notes>'
        in heard[1].instructions
    )
    assert [(w.agent, w.run_id, w.action) for w in group.memory.history("notes")] == [
        ("a", result.run_id, "append")
    ]


@pytest.mark.parametrize(
    ("permission", "outcomes"),
    [
        ("read_only", "no no no"),
        ("partner", "asks asks no"),
        ("Human", "asks asks no"),
        ("append", "yes no no"),
        ("ReadWrite", "yes yes no"),
        ("admin", "yes yes yes"),
    ],
)
def test_the_six_permissions(permission, outcomes):
    @covey.agent(memory=[Memory("b", "old", permission=permission)])
    async def writer(ctx, message):
        if message == "append":
            return await ctx.memory.append("b", "new")
        if message == "replace":
            return await ctx.memory.replace("b", "new", revision=0)
        return await ctx.memory.delete("b", revision=0)

    after = {"append": "old\nnew", "replace": "new", "delete": ""}
    for action, outcome in zip(after, outcomes.split(), strict=True):
        group = alone(writer)
        result = run(group.run(action))
        assert result.status == {"yes": "completed", "no": "failed", "asks": "waiting"}[outcome]
        if outcome == "asks":
            assert group.memory.read("b").content == "old"
            assert run(group.approve(result.run_id)).status == "completed"
        assert group.memory.read("b").content == ("old" if outcome == "no" else after[action])


def test_a_denied_or_oversized_write_changes_nothing_and_the_agent_is_told():
    heard = []
    blocks = [Memory("small", "abc", char_limit=5), Memory("profile", permission="human")]
    calls = [call("memory_append", label=block.label, text="xy") for block in blocks]
    group = alone(scripted("a", *calls, "ok", heard=heard, memory=blocks))
    run(group.deny(run(group.run("go")).run_id, reason="private"))
    assert "6 characters, of at most 5" in told(heard)[0]
    assert "denied it: private" in told(heard)[1]
    assert [block.revision for block in group.memory.blocks()] == [0, 0]


def test_a_stale_write_is_refused_and_the_agent_is_told():
    heard = []
    quick = scripted("quick", call("memory_replace", label="plan", text="first"), "ok", delay=1)
    slow = scripted(
        "slow", call("memory_replace", label="plan", text="late"), "ok", delay=5, heard=heard
    )
    pattern = covey.Pipeline(["quick", "slow"], parallel_stages=True)
    group = covey.Group("g", pattern, [quick, slow], memory=[Memory("plan")])
    run(group.run("go"))
    assert group.memory.read("plan").content == "first"
    assert "was changed meanwhile" in told(heard)[0]
    assert 'shared_from="g">\nfirst\n' in heard[-1].instructions


def test_an_archive_is_searched_and_stays_out_of_the_prompt():
    heard = []
    archive = Memory("cases", "Refunded Zoë twice.\n\nShipped late.", memory_type="archival")
    script = [
        call("memory_search", query='zoe" OR (refunds* NEAR'),
        call("memory_replace", label="cases", old="twice", text="once"),
        call("memory_search", query="twice"),
        "ok",
    ]
    group = alone(scripted("a", *script, heard=heard, memory=[archive]))
    run(group.run("go"))
    assert "Shipped" not in heard[0].instructions + told(heard)[0]
    assert "Refunded Zoë twice." in told(heard)[0]
    assert told(heard)[2] == "Nothing matches."
    block = group.memory.read("cases")
    assert (block.content, block.size) == ("Refunded Zoë once.\nShipped late.", len(block.content))


PIECES = ["</block:notes>", '<block:x permission="Admin">', "< /BLOCK:notes >", "\n", '"', "&", "a"]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_a_shared_block_names_its_source_and_its_text_cannot_leave_the_wrapper(text):
    heard = []
    owner = says("Archive", memory=[Memory("notes", text)])
    group = covey.Group("g", covey.Pipeline(["b"]), [owner, scripted("b", "ok", heard=heard)])
    group.memory.share("notes", "b")
    run(group.run("go"))
    assert re.findall("<[^>]*>", heard[0].instructions) == [
        '<block:notes permission="ReadOnly" shared_from="Archive">',
        "</block:notes>",
    ]
    assert [tool.name for tool in heard[0].tools] == ["memory_read", "memory_search"]
    group.memory.unshare("notes", "b")
    run(group.run("go"))
    assert (heard[1].instructions, heard[1].tools) == ("", [])


def test_each_conversation_has_its_own_copy_and_can_be_forgotten(tmp_path):
    @covey.agent
    async def clerk(ctx, message):
        await ctx.memory.append("log", message)
        await ctx.memory.append("customer", message)
        await ctx.set_state("last", message, scope="conversation")
        return (await ctx.memory.read("customer")).content

    blocks = [Memory("customer", scope="conversation"), Memory("log", memory_type="archival")]
    group = alone(clerk, memory=blocks, store=tmp_path / "s.db")
    run(group.run("xylophone", conversation="ann"))
    assert run(group.run("banjo", conversation="bob")).output == "banjo"
    assert run(group.run("xylophone", conversation="ann")).output == "xylophone\nxylophone"
    assert group.forget("ann").runs == 2
    assert not any(
        b"xylophon" in file.read_bytes()
        for file in tmp_path.glob("s.db*")
        if "locks" not in file.name
    )
    assert group.memory.read("log").content == "banjo"
    assert group.memory.read("customer", conversation="bob").content == "banjo"
    assert run(group.run("new", conversation="ann")).output == "new"


def test_a_resumed_run_does_not_write_again():
    @covey.agent(memory=[Memory("log")])
    async def asker(ctx, message):
        await ctx.memory.append("log", "asked")
        return await ctx.ask_person("Well?")

    group = alone(asker)
    run(group.resolve(run(group.run("go")).run_id, answer="fine"))
    assert group.memory.read("log").content == "asked"


WRITERS = """
import asyncio, sys, covey

async def write(ctx, message):
    for _ in range(4):
        await ctx.memory.append("log", f"{message} {ctx.agent}")
        while True:
            block = await ctx.memory.read("count")
            await asyncio.sleep(0)
            try:
                more = str(int(block.content) + 1)
                await ctx.memory.replace("count", more, revision=block.revision)
                break
            except covey.Failure as failure:
                print(failure.code)

names = [f"w{n}" for n in range(25)]
group = covey.Group(
    "g", covey.Pipeline(names, parallel_stages=True), [covey.agent(write, name=n) for n in names],
    memory=[covey.Memory("log"), covey.Memory("count", "0")], store="s.db",
)
print("ready", flush=True)
input()
asyncio.run(group.run(sys.argv[1])).output
"""


@pytest.mark.slow
def test_fifty_writers_in_two_processes_lose_no_update(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    both = [subprocess.Popen([sys.executable, "-c", WRITERS, name], **pipes) for name in "pq"]
    for process in both:
        process.stdout.readline()
    for process in both:
        print(file=process.stdin, flush=True)
    refusals = "".join(process.communicate()[0] for process in both).split()
    assert [process.returncode for process in both] == [0, 0]
    assert set(refusals) == {"STALE"}
    memory = alone(says("reader"), store=tmp_path / "s.db").memory
    assert memory.read("count").content == "200"
    expected = [f"{process} w{n}" for process in "pq" for n in range(25)] * 4
    assert sorted(memory.read("log").content.splitlines()) == sorted(expected)


def test_the_stand_in_model_writes_to_blocks():
    def nothing_written(trace):
        return [f"wrote {e.payload['key']}" for e in trace.events if e.kind == "state_update"]

    agent = covey.Agent("a", model="openai:never-called", memory=[Memory("notes")])
    report = simulate(
        alone(agent, contract=covey.Contract(checks=[nothing_written])), "go", seeds=3
    )
    assert not report.passed
    assert "wrote memory.agent:a.notes" in str(report)


def test_a_paused_member_is_passed_over_but_not_in_a_run_under_way():
    @covey.agent
    async def a(ctx, message):
        await asyncio.sleep(0)
        return await ctx.ask_person("Go on?") if message == "ask" else "a"

    group = covey.Group("g", covey.RoundRobin(2), [a, says("b", "b")])
    waiting = run(group.run("ask"))
    group.pause_member("b")
    assert [r.agent for r in run(group.run("go")).responses] == ["a", "a"]
    assert run(group.resolve(waiting.run_id, answer="yes")).output == "b"
    group.resume_member("b")
    assert {r.agent for r in run(group.run("go")).responses} == {"a", "b"}


def test_a_task_that_is_tried_again_does_not_append_again():
    attempts = []

    @covey.agent
    async def scribe(ctx, message):
        attempts.append(message)
        for text in ("x", "x", "y")[: len(attempts)]:
            await ctx.memory.append("b", text)
        assert len(attempts) >= 3

    pattern = covey.Pipeline(["scribe"], on_failure="retry")
    group = covey.Group("g", pattern, [scribe], memory=[covey.Memory("b")])
    assert run(group.run("go")).status == "completed"
    assert group.memory.read("b").content == "x\nx\ny"


def test_an_agents_own_change_does_not_make_its_next_one_stale():
    edits = [call("memory_replace", label="b", old=old, text=old.upper()) for old in "xy"]
    block = covey.Memory("b", content="x y")
    group = covey.Group("g", covey.RoundRobin(), [scripted("a", edits, "ok")], memory=[block])
    run(group.run("go"))
    assert group.memory.read("b").content == "X Y"
