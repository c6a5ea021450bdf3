import json
import os
import tomllib

import pexpect
import pytest
from support import COVEY, covey_command, covey_in_process, run

import covey
from covey._runtime import group_spec

FILE = """# Our groups
limits = { max_turns = 7 }

[model]
provider = "scripted"  # no key needed
replies = [{ tool = "memory_append", arguments = { label = "board", text = "Zoë paid" } }, "ok"]

[[agents]]
name = "Spare"
instructions = "Help."

[[groups]]
name = "Front Desk"  # the first line of help
description = "Answers first"

[groups.pattern]
# who goes first
type = "round_robin"

[groups.shared_memory.board]
content_path = "board.md"
memory_type = "Working"
access = { Scribe = "append" }

[groups.data_sources.sky]
type = "bluesky"
endpoint = "ws://127.0.0.1:9"
target = "Front Desk"

[[groups.members]]
name = "Lead"
role = { specialist = { domain = "billing" } }
agent_config = { persona = "Calm.", memory.facts = { shared = true, permission = "ReadOnly" } }

# about the scribe
[[groups.members]]
name = "Scribe"
config_path = "agents/scribe.toml"

# the night shift
[[groups]]
name = "Night"
members = ["Spare"]
pattern = { type = "sleeptime", triggers = [
    { name = "odd", priority = "High", condition = { type = "custom", evaluator = "tools:look" } },
] }
"""
SCRIBE = """
system_prompt_path = "scribe.md"
tools = ["tools:look"]
[memory.facts]
content = "We open at nine."
shared = true
pinned = true
char_limit = 100
"""
COMMENTS = [line.partition("#")[2] for line in FILE.splitlines() if "#" in line]


@pytest.fixture
def command(tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "covey.toml").write_text(FILE)
    (tmp_path / "agents" / "scribe.toml").write_text(SCRIBE)
    (tmp_path / "agents" / "scribe.md").write_text('Write "all" down.\\')
    (tmp_path / "board.md").write_text("Nothing yet.")
    (tmp_path / "tools.py").write_text(
        'def look(at: str) -> str:\n    """Look."""\n    return "\\n"\n'
    )

    def command(*arguments, exits=0, cwd=tmp_path):
        call = covey_command if arguments[0] == "run" else covey_in_process
        done = call(*arguments, cwd=cwd)
        assert done.returncode == exits, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr

    return command


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_edits_keep_comments_and_a_bad_one_changes_nothing(command, tmp_path, newline):
    file = tmp_path / "covey.toml"
    file.write_bytes(("\ufeff" + FILE).replace("\n", newline).encode())
    command("group", "add", "member", "Night", "Scribe", "--role", "observer")
    command("group", "add", "member", "Front Desk", "Spare", "--capabilities", "tax, law")
    changes = [
        "--pattern",
        "voting",
        "--set",
        "pattern.quorum=2",
        "--set",
        "members.Spare.role=observer",
    ]
    command("group", "edit", "Front Desk", "--remove-member", "Lead", *changes)
    saved = file.read_bytes()
    assert all(f"#{comment}{newline}".encode() in saved for comment in COMMENTS)
    group = covey.load("Front Desk", file)
    assert group.pattern.quorum == 2
    assert [(m.name, m.role, m.capabilities) for m in group.members] == [
        ("Scribe", "regular", ()),
        ("Spare", "observer", ("tax", "law")),
    ]
    assert covey.load("Night", file).members[1].tool_names == {"look"}
    assert 'Did you mean "quorum"' in command(
        "group", "edit", "Front Desk", "--set", "pattern.quorom=1", exits=2
    )
    assert file.read_bytes() == saved


def test_without_a_terminal_it_says_what_to_pass(command):
    assert "--from FILE" in command("group", "create", exits=2)
    assert "--set KEY=VALUE" in command("group", "edit", "Night", exits=2)
    command("group", "create", "All", "--member", "Front Desk", "--member", "Spare")
    assert command("group", "list", "--json")[2]["members"] == ["Front Desk", "Spare"]


@pytest.mark.parametrize("name", ["Front Desk", "Night"])
def test_an_export_gives_the_same_group_in_an_empty_folder(
    command, tmp_path, tmp_path_factory, name
):
    empty, template = tmp_path_factory.mktemp("empty"), tmp_path_factory.mktemp("out") / "g.toml"
    command("group", "export", name, "-o", template)
    command("group", "create", "--from", template, cwd=empty)
    first, second = (covey.load(name, folder) for folder in (tmp_path, empty))
    assert group_spec(first).digest == group_spec(second).digest
    assert (second.limits.max_turns, second.description) == (7, first.description)
    again = covey_in_process("group", "export", name, cwd=empty).stdout
    assert tomllib.loads(again) == tomllib.loads(template.read_text())


def test_a_template_cannot_write_outside_the_folder(command, tmp_path):
    (tmp_path / "t.toml").write_text('files = { "../x.py" = "" }\ngroups = [{ name = "t" }]')
    assert "at or below this folder" in command("group", "create", "--from", "t.toml", exits=2)


def test_the_builder_in_a_terminal(tmp_path):
    def converse(arguments, script, end):
        env = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        child = pexpect.spawn(
            COVEY[0], [*COVEY[1:], *arguments], cwd=tmp_path, env=env, encoding="utf-8", timeout=120
        )
        child.delaybeforesend = None
        for question, keys in script:
            child.expect_exact(question)
            if keys is not None:
                child.send(keys + "\r")
                child.expect_exact("\x1b[?2004l")  # the question has let go of the terminal
        child.expect_exact(end)
        child.expect(pexpect.EOF)
        assert child.wait() == 0

    down = "\x1b[B"
    script = [("Group's name", "Crisis"), ("Description", "For bad days")]
    for name, role in (("Ann", down), ("Bob", "")):
        script += [("Member's name", name), ("Instructions", "Be kind."), ("Model", "ollama:qwen3")]
        script += [("Role", role), ("Capabilities", "calm, plans")]
    script += [("Member's name", ""), ("Pattern", down), ("asked first", ""), ("what next", "")]
    converse(["group", "create"], script, 'Created "Crisis"')
    script = [("what next", down * 4), ("Which", ""), ("what next", ""), ('no member "Ann"', None)]
    script += [("what next", down * 2), ("Pattern", ""), ("what next", "")]
    assert covey.load("Crisis", tmp_path).pattern.leader == "Ann"
    converse(["group", "edit", "Crisis"], script, 'Changed "Crisis"')
    group = covey.load("Crisis", tmp_path)
    assert (type(group.pattern), group.description) == (covey.RoundRobin, "For bad days")
    assert [(m.name, m.capabilities) for m in group.members] == [("Bob", ("calm", "plans"))]


def test_status_pausing_and_memory(command):
    command("group", "pause", "Front Desk", "Lead")
    assert command("run", "Front Desk", "hi", "--json")["responses"][0]["agent"] == "Scribe"
    status = command("group", "status", "Front Desk", "--json")
    assert [member["state"] for member in status["members"]] == ["paused", "active"]
    assert (status["state"], status["usage"]["Scribe"]["requests"]) == ({"current_index": 0}, 2)
    assert "Front Desk (paused)" in command("agent", "list")
    command("group", "resume", "Front Desk", "Lead")
    assert "paused" not in command("group", "status", "Front Desk")
    assert "Nothing yet.\nZoë paid" in command("memory", "show", "board")
    assert "Scribe" in command("memory", "history", "board")
    command("memory", "share", "facts", "Spare", "--permission", "append")
    assert [
        (b["label"], b["owner"], b["shared_with"]) for b in command("memory", "list", "--json")
    ] == [
        ("board", "Front Desk", {}),
        ("facts", "Scribe", {"Spare": "append"}),
    ]


def test_a_deleted_run_cannot_repeat_its_effect_and_an_export_can_be_redacted(command, tmp_path):
    paid = []

    @covey.tool(side_effecting=True)
    def refund(charge: str) -> str:
        paid.append(charge)
        return "sent to Zoë"

    @covey.agent(tools=[refund])
    async def billing(ctx, message):
        if message == "ask":
            await ctx.ask_person("Sure?")
        return await ctx.call(refund, charge=message)

    once = covey.Contract(
        at_most_once={"refund": {"arguments": ["charge"], "scope": "store"}}, enforce=True
    )
    store = tmp_path / ".covey" / "state.db"
    group = covey.Group("g", covey.Pipeline(["billing"]), [billing], contract=once, store=store)
    run(group.run("ch_secret", run_id="order"))
    run(group.run("ask", run_id="open"))
    command("runs", "export", "order", "--redact", "--golden", "-o", "run.json")
    exported = (tmp_path / "run.json").read_text()
    assert "refund" in exported and "secret" not in exported and "Zo" not in exported
    command("check", "run.json")

    assert "is waiting" in command("runs", "delete", "order", "open", exits=2)
    assert "Deleted 1 run." in command("runs", "prune", "--keep", "0")
    with pytest.raises(covey.UsageError, match="was deleted"):
        run(group.run("ch_secret", run_id="order"))
    assert run(group.run("ch_secret")).error.code == "CONTRACT"
    assert paid == ["ch_secret"]
    command("runs", "delete", "open", "--force")


def test_an_export_has_what_its_modules_import_and_its_remote_members(command, tmp_path):
    (tmp_path / "lib").mkdir()
    modules = {"lib/__init__.py": "", "lib/a.py": "from . import b\n", "lib/b.py": "import json\n"}
    modules["tools.py"] = "from lib import a\n" + (tmp_path / "tools.py").read_text()
    for path, code in modules.items():
        (tmp_path / path).write_text(code)
    far = '[[groups]]\nname = "Far"\npattern = { type = "round_robin", turns = 2 }\n'
    far += 'members = [{ name = "r", url = "http://127.0.0.1:9" }, { group = "Night" }]\n'
    (tmp_path / "covey.toml").write_text(FILE + far)
    command("group", "edit", "Far", "--pattern", "round_robin")
    (empty := tmp_path / "empty").mkdir()
    command("group", "export", "Far", "-o", empty / "g.toml")
    assert tomllib.loads((empty / "g.toml").read_text())["files"] == modules
    command("group", "create", "--from", "g.toml", "--config", "covey.toml", cwd=empty)
    assert covey.load("Far", empty).pattern.turns == 2


def test_watching_a_group_that_is_not_there_is_warned_of(command, tmp_path, caplog):
    misspelt = FILE.replace('"sleeptime",', '"sleeptime", watches = ["Front Dsk"],')
    (tmp_path / "covey.toml").write_text(misspelt)
    covey.load("Night", tmp_path)
    assert 'Did you mean "Front Desk"' in caplog.text
