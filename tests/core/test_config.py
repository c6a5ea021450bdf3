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
        ("agents/billing.toml", "billing.toml", "billing.toml: cannot be read"),
        ('provider = "scripted"', 'api_key = "k"', "keep keys out of this file"),
        ("= 120", "= " + "[" * 5000, "nested too deeply"),
    ],
)
def test_a_slip_is_named_with_its_place_and_fix(load, old, new, said):
    with pytest.raises(covey.UsageError) as error:
        load(FILE.replace(old, new))
    assert "covey.toml" in str(error.value)
    assert said in str(error.value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(load, encoding):
    with pytest.raises(covey.UsageError, match="Save the file as UTF-8"):
        load(FILE.encode(encoding))


def test_a_restriction_that_is_not_enforced_says_so(load, caplog):
    load(FILE.replace('instructions = "Assess."', "tool_rules = []"))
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
