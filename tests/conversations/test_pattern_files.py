"""Files as Pattern's users write them."""

import pytest
from support import run

import covey
from covey.testing import ScriptedModel, call

MAIN = """
[model]
provider = "Anthropic"
model = "claude-sonnet-5-5"

[[groups]]
name = "Main Support"
pattern = { type = "round_robin" }
members = [{ name = "Keeper", config_path = "keeper.toml" }, { name = "Other", tools = ["kit:b"] }]
"""
KEEPER = """
name = "Keeper"
persona = "Keeps things."
tools = ["kit:a", "kit:b", "kit:c", "recall"]

[memory.notes]
content = "None yet."
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "constellation.toml").write_text(MAIN)
    (tmp_path / "kit.py").write_text(
        "import covey\n"
        + "".join(f"@covey.tool\nasync def {n}() -> str:\n    return '{n}!'\n" for n in "abc")
    )

    def load(more, model):
        (tmp_path / "keeper.toml").write_text(KEEPER + more)
        return covey.load("Main Support", models=model)

    return load


def rule(tool, rule_type, more=""):
    return f'[[agent.tool_rules]]\ntool_name = "{tool}"\nrule_type = {rule_type}\n{more}\n'


@pytest.mark.parametrize(
    ("rules", "asked", "made"),
    [
        (rule("a", '{ type = "ExitLoop" }'), "bac", "ba"),
        (rule("a", '{ type = "exit_loop" }') + rule("a", '"ContinueLoop"'), "bac", "bac"),
        (rule("a", '"StartConstraint"', "priority = 9"), "bab", "ab"),
        (rule("a", '"RequiredBeforeExit"'), "b.a", "ba"),
        (rule("a", '"RequiredBeforeExit"') + rule("c", '"ExitLoop"'), "cacb", "ac"),
        (rule("a", '"RequiresPrecedingTools"', 'conditions = ["b", "c"]'), "bacaa", "bcaa"),
        (rule("a", '"RequiresFollowingTools"', 'conditions = ["b"]'), "abac", "abc"),
        (rule("a", '{ type = "MaxCalls", value = 2 }'), "aaab", "aab"),
        (rule("a", "{ MaxCalls = 1 }"), "aab", "ab"),
        (rule("a", '{ type = "Cooldown", value = 3 }'), "aabba", "abba"),
        (rule("a", '{ type = "ExclusiveGroups", value = [["a", "b"]] }'), "bacb", "bcb"),
        (rule("recall", '"StartConstraint"'), "ab", "ab"),
    ],
    ids=range(12),
)
def test_a_tool_rule_is_enforced(load, rules, asked, made):
    script = [*("Done." if name == "." else call(name) for name in asked), "Done."]
    result = run(load(rules, ScriptedModel(script, delay=1)).run("go"))
    calls = "".join(e.tool_call.name for e in result.trace.events if e.tool_call)
    assert (calls, result.status, result.violations) == (made, "completed", [])


def test_consent_is_an_approval_and_binds_that_agent_alone(load):
    consent = rule("b", '{ type = "RequiresConsent", value = { scope = "all" } }')
    group = load(consent, ScriptedModel([call("b"), "Done."]))
    assert [run(group.run("go")).status for _ in range(2)] == ["waiting", "completed"]


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        (rule("a", '"ExitLop"'), 'Did you mean "ExitLoop"'),
        (rule("a", '"MaxCalls"'), "MaxCalls: value"),
        (rule("a", '"RequiresPrecedingTools"'), "needs the names of tools"),
        (rule("a", '{ type = "ExclusiveGroups", value = 3 }'), "needs lists of names"),
        ('[context.compression_strategy]\ntype = "truncat"', 'Did you mean "truncate"'),
    ],
    ids=range(5),
)
def test_a_wrong_rule_is_refused_with_its_place(load, wrong, said):
    with pytest.raises(covey.UsageError, match=f"keeper.toml.*{said}"):
        load(wrong, ScriptedModel([]))


@pytest.mark.parametrize(
    ("strategy", "summarizes"),
    [
        ('type = "truncate"\nkeep_recent = 2', False),
        ('type = "time_decay"\ncompress_after_hours = 1.0\nmin_keep_recent = 2', False),
        ('type = "importance_based"\nkeep_recent = 1\nkeep_important = 1', False),
        ('type = "recursive_summarization"\nchunk_size = 9\nsummarization_model = "m"', True),
    ],
)
def test_a_compression_strategy_bounds_the_history(load, strategy, summarizes):
    heard = []
    window = "[context]\nmax_messages = 4\n" * summarizes
    model = ScriptedModel(lambda request: heard.append(request) or "ok")
    load(f"{window}[context.compression_strategy]\n{strategy}", model)
    keeper = covey.load("Keeper", models=model)
    for n in range(6):
        run(keeper.run(f"message {n}", conversation="c"))
    assert max(len(request.messages) for request in heard) == 5
    assert ("[Summary" in heard[-1].messages[0].text) == summarizes


def test_an_agents_own_file_is_a_project_and_stand_ins_go_by_name(load):
    load('[model]\nprovider = "Ollama"\nmodel = "m"\n' + rule("a", '"ExitLoop"'), None)
    keeper = covey.load("Keeper", "keeper.toml", models={"Keeper": ScriptedModel([call("a")])})
    assert run(keeper.run("go")).output == "a!"
    with pytest.raises(covey.UsageError, match='Did you mean "Keeper"'):
        covey.load("Main Support", models={"Keper": ScriptedModel([])})
