import pytest
from support import run

import covey

FILE = """
[model]
provider = "scripted"
replies = { risk = [{ tool = "assess", arguments = { who = "Zoë" } }, "low"], billing = ["payé"] }

[[groups]]
name = "support"
pattern = { type = "pipeline", stages = ["risk", "billing"] }
contract = { required = ["assess"] }
limits = { turn_timeout = 120 }

[[groups.members]]
name = "risk"
instructions = "Assess."
tools = ["tools:assess"]

[[groups.members]]
name = "billing"
config_path = "agents/billing.toml"
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "tools.py").write_text("def assess(who: str) -> str:\n    return who\n")
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents" / "billing.toml").write_text('system_prompt_path = "billing.md"')
    (tmp_path / "agents" / "billing.md").write_text("Refund duplicates.\n")

    def load(content=FILE, group="support"):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / "covey.toml").write_bytes(data)
        return covey.load(group, tmp_path / "covey.toml")

    return load


@pytest.mark.parametrize("content", [FILE, "\ufeff" + FILE, FILE.replace("\n", "\r\n")])
def test_a_file_runs_however_it_was_saved(load, tmp_path, content):
    group = load(content)
    result = run(group.run("go"))
    assert (result.output, result.violations) == ("payé", [])
    assert group.members[1].agent.instructions == "Refund duplicates."
    assert (group.limits.turn_timeout, group.store) == (120, tmp_path / ".covey" / "state.db")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            '"risk", "billing"]',
            '"risk", "biling"]',
            'group "support": no member "biling". Did you mean "billing"?',
        ),
        (
            "turn_timeout",
            "turn_timout",
            'limits: no key "turn_timout". Did you mean "turn_timeout"?',
        ),
        ("instructions", "instruction", 'member "risk": no key "instruction". Did you mean'),
        ('"pipeline"', '"pipline"', 'Did you mean "pipeline"?'),
        ("tools:assess", "tools:asess", 'tools has no "asess". Did you mean "assess"?'),
        ('required = ["assess"]', 'required = ["asess"]', 'no tool "asess"'),
        ("= 120", '= "2m"', "turn_timeout must be a number of seconds"),
        ('"Assess."', "\u201cAssess.\u201d", "straight quotes"),
        ("= 120", "=\u00a0120", "no-break spaces"),
        ("[model]", "```toml\n[model]", "Markdown fence"),
        ('"scripted"', '"scripted."', 'replies go with provider = "scripted"'),
        ("agents/billing.toml", "billing.toml", "billing.toml: cannot be read"),
        ('provider = "scripted"', 'api_key = "k"', "keep keys out of this file"),
        pytest.param("= 120", "= " + "[" * 5000, "deeper than 100", id="lists"),
        pytest.param("= 120", "= " + "[" * 101 + "]" * 101, "deeper than 100", id="few lists"),
        pytest.param("= 120", ".a" * 500_000 + "= 1", "deeper than 100", id="dotted key"),
        pytest.param("= 120", "= " + "9" * 5000, "not valid TOML", id="long number"),
        ("[model]", "runtime.temporal = 'host'\n[model]", "must look like"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_fix(load, old, new, said):
    with pytest.raises(covey.UsageError) as error:
        load(FILE.replace(old, new))
    assert "covey.toml" in str(error.value)
    assert said in str(error.value)


def test_a_name_may_hold_a_joiner(load):
    name = "\u0645\u06cc\u200c\u0631\u0648\u0645"
    assert load(FILE.replace("support", name), name).name == name


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(load, encoding):
    with pytest.raises(covey.UsageError, match="Save the file as UTF-8"):
        load(FILE.encode(encoding))


def test_a_restriction_that_is_not_enforced_says_so(load, caplog):
    rule = 'tool_rules = [{ tool_name = "assess", rule_type = "AllowedOperations" }]'
    load(FILE.replace('instructions = "Assess."', rule))
    assert "does not enforce it" in caplog.text


def test_agents_are_shared_and_groups_nest(load):
    text = """
    model = "ollama:qwen3"
    agents = [{ name = "a", model = { temperature = 0.2 } }, { name = "b" }]
    [[groups]]
    name = "inner"
    pattern = { type = "Voting", quorum = 1, voting_rules = { tie_breaker = "first_vote" } }
    members = ["a", { name = "b", role = { specialist = { domain = "tax" } } }]
    [[groups]]
    name = "outer"
    pattern = "contract_net"
    liveness = { settings = { threshold = 10 } }
    members = ["inner", { name = "a", active = false }]
    """
    outer = load(text, "outer")
    inner = outer.members[0].agent
    assert inner.members[0].agent is outer.members[1].agent
    assert inner.members[0].agent.model == covey.Model("ollama:qwen3", temperature=0.2)
    assert (inner.members[1].domain, inner.pattern.tie_breaker) == ("tax", "first_vote")
    assert outer.liveness.settings == {"threshold": 10}


def test_a_file_written_for_pattern_loads_with_a_warning_for_each_unused_key(load, caplog):
    text = """
    user = { name = "someone" }
    database = { path = "old.db" }
    model = { provider = "Ollama", model = "qwen3", temperature = 0.5 }

    [agent]
    name = "Keeper"
    id = "agent_1"
    persona_path = "agents/billing.md"
    context = { max_messages = 12 }
    memory.log = { content = "first", permission = "ReadWrite", memory_type = "Working", shared = true }

    [[groups]]
    name = "Night Desk"
    id = "group_1"
    pattern = { type = "dynamic", selector_config = { count = "2", capabilities = "tax, law" } }
    shared_memory.board = { content_path = "agents/billing.md", char_limit = 99, pinned = true }
    data_sources.feed = { type = "bluesky", target = "Keeper", languages = ["en"], dids = ["did:plc:a"] }

    [[groups.members]]
    name = "Keeper"
    agent_id = "agent_1"
    capabilities = ["tax"]

    [[groups.members]]
    name = "Reader"
    capabilities = ["law"]
    agent_config = { system_prompt = "Read.", memory.log = { permission = "read_only", shared = true } }

    [[groups]]
    name = "watch"
    members = ["Keeper"]
    pattern.type = "sleeptime"
    pattern.triggers = [
        { name = "a", priority = "Critical", condition = { type = "metric_threshold", metric = "m", threshold = 1 } },
        { name = "b", condition = { type = "custom", evaluator = "tools:assess" } },
    ]
    """  # noqa: E501
    group = load(text, "Night Desk")
    keeper = group.members[0].agent
    assert (keeper.instructions, keeper.model.name) == ("Refund duplicates.", "ollama:qwen3")
    assert [(block.label, block.content) for block in group.memory.blocks()] == [
        ("board", "Refund duplicates."),
        ("log", "first"),
    ]
    warned = [record.getMessage().split('" is not used')[0] for record in caplog.records]
    assert sorted(w.rpartition('"')[2] for w in warned) == ["database", "id", "pinned", "user"]
