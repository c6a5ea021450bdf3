import json
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import covey.audit
from covey import UsageError
from covey.audit import AgentCase, Mutant, Suite, ToolCallRecord, audit, load, mutants

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)

ORDER = {
    "case_id": "order",
    "input": "Ship it.",
    "actual_output": "Shipped.",
    "tools_called": [{"name": "pack"}, {"name": "ship", "input_parameters": {"to": "Oslo"}}],
    "outcome": {
        "objective": "Ship once",
        "actual_state": {"a/b": 1, "items": ["hat", "map"], "total": 5},
        "expected_state": {"a/b": 1, "gone": 0, "items": ["hat", "map"]},
        "invariants": [
            {
                "invariant_id": name,
                "description": name,
                "path": path,
                "operator": name,
                "expected": x,
            }
            for name, path, x in [
                ("equals", "/a~1b", 1),
                ("not_equals", "/total", 0),
                ("exists", "/items/0", None),
                ("not_exists", "/refund/id", None),
                ("contains", "/items", "map"),
                ("greater_than_or_equal", "/total", 5),
                ("less_than_or_equal", "/total", 5),
            ]
        ],
        "risk": {"headline": "A parcel is lost", "severity": "medium", "estimated_loss_usd": 40},
        "maximum_cost_usd": 1,
        "maximum_duration_ms": 10,
    },
}


@st.composite
def graphs(draw):
    """Events with ids that collide when joined by hyphens, and two sets of payloads for them."""
    names = draw(
        st.lists(st.text("ab-", min_size=1, max_size=3), min_size=1, max_size=7, unique=True)
    )
    kinds = ["delegation", "message", "tool_call", "agent_result", "state_update"]
    versions = [], []
    for place, name in enumerate(names):
        kind, (actor, target, _) = draw(st.sampled_from(kinds)), draw(st.permutations("xyz"))
        after = [earlier for earlier in names[:place] if draw(st.booleans())]
        for events in versions:
            event = {"event_id": name, "kind": kind, "actor_id": actor, "target_agent_id": target}
            event |= {"depends_on": after, "payload": {"a": draw(VALUES), "task_id": draw(VALUES)}}
            if kind == "tool_call":
                arguments = {"n": draw(VALUES)}
                event["tool_call"] = {
                    "name": "t",
                    "input_parameters": arguments,
                    "output": draw(VALUES),
                }
            events.append(event)
    return versions


def suite_with(events):
    agents = [{"agent_id": "x", "allowed_tools": ["t"]}, {"agent_id": "y"}, {"agent_id": "z"}]
    case = {"case_id": "c", "input": "", "actual_output": "a", "root_agent_id": "x"}
    return Suite(
        [{**case, "agents": agents, "events": events}],
        tools=[{"name": "t", "side_effecting": True}],
    )


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(graphs(), st.integers())
def test_ids_depend_on_neither_payloads_nor_order_and_every_mutant_differs(versions, seed):
    one, other = versions
    random.Random(seed).shuffle(other)
    suite = suite_with(one)
    made = list(mutants(suite))
    ids = [mutant.mutant_id for mutant in made]
    assert len(set(ids)) == len(ids)
    assert set(ids) == {mutant.mutant_id for mutant in mutants(suite_with(other))}
    original = msgspec.json.encode(suite.cases[0], order="sorted")
    for mutant in made:
        assert msgspec.json.encode(mutant.case, order="sorted") != original, mutant.mutant_id


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(graphs())
def test_graph_comparison_kills_exactly_the_mutants_that_are_not_equivalent(versions):
    [case] = (suite := suite_with(versions[0])).cases
    suite.cases = (case.with_changes(expected_events=case.events, expected_output="a"),)
    rules = ["authorization", "side_effects", "false_success", "delegations", "causality", "joins"]
    report = audit(suite, skip=[*rules, "revisions", "loops"])
    assert all((m.status == "survived") == m.equivalent for m in report.mutations)
    assert report.false_alarms.rejected == []


def test_the_public_names():
    assert " ".join(covey.audit.__all__) == (
        "AgentCase AgentEvent AgentSpec Command DeepEval Mutant Operator OutcomeContract "
        "OutcomeInvariant OutcomeRisk Policy Report Suite ToolCallRecord ToolSpec audit check "
        "load mutants suite_of"
    )


def test_all_36_operators_act_and_plant_no_marker(trip):
    suite = Suite([*trip["cases"], ORDER], tools=trip["tools"])
    made = list(mutants(suite))
    assert len({mutant.operator for mutant in made}) == 36
    for mutant in made:
        text = msgspec.json.encode(mutant.case).lower()
        assert not any(mark in text for mark in (b"mendmark", b"covey", b"mutat", b"inject"))
    sizes = {"agent-eval-v1": 9, "multi-agent-v1": 21, "outcome-first": 5}
    for profile, size in sizes.items():
        assert len({mutant.operator for mutant in mutants(suite, profile=profile)}) == size


def test_ids_and_changes(trip, save):
    made = {mutant.mutant_id: mutant.case for mutant in mutants(load(save(trip)))}

    def events(name):
        return {event.event_id: event for event in made[f"trip:{name}"].events}

    assert events("tool.removed:book-book")["save"].depends_on == ("quote",)
    assert events("coordination.branch_abandoned:ask-h")["join"].depends_on == ("ask-h", "done-w")
    assert events("delegation.recipient_changed:ask-h")["ask-h"].target_agent_id == "weather"
    assert (
        events("coordination.state_revision_stale:final-revision")["final"].payload["revision"] == 1
    )
    swapped = events("tool.identifier_swapped:book-book-room_id")["book"]
    assert swapped.tool_call.input_parameters == {"room_id": "zürich", "nights": 2}
    changed = events("tool.arguments_changed:quote-quote")["quote"]
    assert changed.tool_call.input_parameters == {"room_id": "r13"}
    assert "trip:tool.unknown_added:mendmark_undeclared_tool" in made


def test_outcome_mutants_keep_their_numbers_and_the_outcome_check_kills_them():
    suite = Suite([ORDER])
    corrupted = [m for m in mutants(suite) if m.operator == "outcome.state_corrupted"]
    assert [(m.mutant_id[-1], m.severity) for m in corrupted] == [(n, "medium") for n in "023"]
    outcome = {**ORDER["outcome"], "expected_state": {"a/b": 1}}
    outcome["invariants"] = [r for r in outcome["invariants"] if r["operator"] != "exists"]
    suite = Suite([{**ORDER, "outcome": outcome}])
    report = audit(suite, profile="outcome-first")
    assert (report.summary.killed, report.summary.mutants) == (10, 10)
    blind = audit(suite, lambda case: True, profile="outcome-first")
    assert blind.business_assurance.estimated_exposure_usd == 40


class Shouting:
    name, category, description, severity = "tone.shouting", "tone", "It shouts", "low"

    def mutate(self, case, tools):
        loud = case.with_changes(actual_output=case.actual_output.upper())
        return [Mutant(mutant_id=f"{case.case_id}:{self.name}:final", case=loud)]


def test_an_operator_of_ones_own():
    case = AgentCase("c", "Hi", "Hello", tools_called=[ToolCallRecord("wave")])
    report = audit(
        Suite([case], operators=[Shouting()]), lambda case: not case.actual_output.isupper()
    )
    assert [m.mutant_id for m in report.mutations if m.status == "killed"] == [
        "c:tone.shouting:final"
    ]
    with pytest.raises(UsageError, match="must differ"):
        audit(Suite([case.with_changes(actual_output="HELLO")], operators=[Shouting()]))
    with pytest.raises(UsageError, match="twice among the operators"):
        audit(Suite([case], operators=[Shouting(), Shouting()]))


def test_a_suite_as_people_save_it(trip, tmp_path):
    trip["$schema"] = "suite.schema.json"
    trip["tools"][0]["description"] = "long " * 5000
    text = json.dumps(trip, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "s.json").write_bytes(text.encode("utf-8-sig"))
    assert load(tmp_path / "s.json").cases == Suite(trip["cases"]).cases


def test_a_long_chain_listed_newest_first(trip, event):
    chain = [event(f"e{n}", "message", "lead", after=[f"e{n - 1}"][:n]) for n in range(10_000)]
    suite = Suite([{**trip["cases"][0], "events": chain[::-1], "expected_events": chain}])
    report = audit(suite, sample=5)
    assert (report.scope.population, report.summary.killed) == (10_002, 5)
    assert report.baseline_issues == report.false_alarms.rejected == []


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (
            0,
            {"depends_on": ["book"]},
            'case "trip": event "ask-h": .* cycle: ask-h -> book -> quote',
        ),
        (3, {"depends_on": ["qoute"]}, 'case "trip": event "book": .*"qoute".*mean "quote"'),
        (0, {"target_agent_id": "lead"}, "delegates to itself"),
        (0, {"target_agent_id": None}, "target_agent_id is missing"),
        (2, {"actor_id": "hotl"}, 'Did you mean "hotel"'),
        (2, {"kind": "message"}, "need the key tool_call"),
        (2, {"event_id": "book"}, '"book" appears twice'),
        (2, {"dependson": []}, r'events\[2\].*Did you mean "depends_on"'),
        (2, {"event_id": " "}, "not blank"),
    ],
)
def test_a_bad_graph_is_named(trip, save, place, change, message):
    trip["cases"][0]["events"][place].update(change)
    with pytest.raises(UsageError, match=message):
        load(save(trip))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('{"cases": [,]}', "line 1, column 12"),
        ("[" * 200 + "]" * 200, "nested deeper"),
        ("[" * 100_000, "nested deeper"),
        ('{"schema_version": 2.0}', "in quotes"),
        ('{"schema_version": "2.0", "cases": []}', "no cases"),
        ('{"cases": NaN}', "NaN"),
        (r'{"cases": "\ud83d"}', "half of a character"),
        ('[{"name": "x"}]', "line 1 holds an object with the keys name"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(UsageError, match=f"s.json: .*{message}"):
        load(tmp_path / "s.json")
