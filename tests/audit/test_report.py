import json

import pytest
from support import covey_in_process

from covey.audit import Suite, audit, load


def test_a_failing_original_is_listed_with_its_metrics(trip, save):
    report = audit(load(save(trip)), lambda case: {"tone": False, "answer": True}).to_dict()
    assert report["baseline_issues"] == [
        {"case_id": "trip", "failed_metrics": ["tone"], "errors": []}
    ]


def test_contract_issues_are_records_with_their_place(trip, save):
    quote, book = trip["cases"][0]["events"][2:4]
    quote["tool_call"]["name"] = "haggle"
    del book["tool_call"]["input_parameters"]["nights"]
    report = audit(load(save(trip)), lambda case: True).to_dict()
    tools, agents = report["tools"], report["agents"]
    for issue in tools["contract_issues"] + agents["contract_issues"]:
        assert issue.pop("issue")
        assert (issue.pop("case_id"), issue.pop("trace")) == ("trip", "actual")
    assert tools["contract_issues"] == [
        {"call_index": 0, "tool_name": "haggle"},
        {"call_index": 1, "tool_name": "book", "field": "nights"},
    ]
    assert agents["contract_issues"] == [
        {"event_id": "quote", "agent_id": "hotel", "tool_name": "haggle"}
    ]
    assert tools["undeclared_in_cases"] == ["haggle"]
    assert tools["mutation_coverage"]["quote"]["mutants"] == 0
    assert (agents["cases"], agents["events"]) == (1, 10)
    assert any('tool "book", argument "nights"' in line for line in report["gate"]["failures"])


@pytest.mark.parametrize(
    ("kind", "fits", "misfits"),
    [
        ("integer", [2, 2.0], [2.5, True, "2"]),
        ("number", [2, 2.5], [False, None]),
        ("boolean", [True], [1]),
        ("array", [[]], [{}, "ab"]),
        (["string", "null"], ["", None], [0]),
    ],
)
def test_the_gate_holds_arguments_to_their_types(kind, fits, misfits):
    values = dict(zip("abcde", fits + misfits, strict=False))
    schema = {"properties": {name: {"type": kind} for name in values}}
    call = {"name": "t", "input_parameters": {**values, "extra": 1}}
    suite = Suite(
        [{"case_id": "c", "input": "", "actual_output": "a", "tools_called": [call]}],
        tools=[{"name": "t", "input_schema": {**schema, "additionalProperties": False}}],
    )
    issues = audit(suite, lambda case: True).tools.contract_issues
    assert [issue.field for issue in issues] == [*list(values)[len(fits) :], "extra"]


def test_only_a_fault_in_the_outcome_exposes_the_stated_loss(trip, save):
    risk = {"headline": "No room", "category": "customer", "estimated_loss_usd": 180}
    outcome = {"objective": "Book", "risk": risk}
    outcome["actual_state"] = outcome["expected_state"] = {"room": "r12", "nights": 2}
    trip["cases"][0]["outcome"] = outcome
    suite = load(save(trip))
    blind = audit(suite, lambda case: True).to_dict()["business_assurance"]
    assert blind["estimated_exposure_usd"] == 180
    assert [each for each in blind["surviving_risks"] if each["category"] != "operational"] == [
        {"case_id": "trip", "severity": "critical", "assurance_layer": "outcome-integrity", **risk}
    ]
    assert blind["surviving_risks"][-1]["severity"] == "high"
    watchful = audit(suite, lambda case: case.outcome == suite.cases[0].outcome).business_assurance
    assert watchful.surviving_risks and watchful.estimated_exposure_usd == 0


def test_the_headline_says_what_the_rate_is_of(trip, save, evaluator):
    waivers = save({"*:tool.*": "Tools have tests of their own."}, "waivers.json")
    done = covey_in_process(
        "audit", str(save(trip)), "--evaluator-command", evaluator(), "--waivers", str(waivers)
    )
    assert "Killed 5 of 70 mutants (10.6% of the 47 that count)" in done.stdout


def test_a_run_that_failed_is_named_by_both_commands(trip, save):
    trip["cases"][0]["metadata"] = {"covey_status": "failed"}
    file = str(save(trip))
    assert (
        '"trip" is a run that did not complete (failed)' in covey_in_process("check", file).stdout
    )
    [case] = json.loads(covey_in_process("check", file, "--json").stdout)["cases"]
    assert case["status"] == "failed"
    assert "these did not complete: trip (failed)" in audit(load(file)).warnings[0]


@pytest.mark.parametrize("profile", ["current", "outcome-first"])
def test_the_file_is_the_report_with_a_line_for_each_mutant(trip, save, tmp_path, profile):
    done = covey_in_process("audit", str(save(trip)), "--mutation-profile", profile, "--json")
    text = (tmp_path / "mendmark-report.json").read_text()
    assert json.loads(text) == (report := json.loads(done.stdout))
    assert sum('"mutant_id"' in line for line in text.splitlines()) == report["summary"]["mutants"]


@pytest.mark.parametrize(("depth", "opens"), [(100, True), (101, False)])
def test_the_limit_of_nesting_is_exact(trip, save, depth, opens):
    value = []
    for _ in range(depth - 5):  # the root, its cases, the case and its metadata are four levels
        value = [value]
    trip["cases"][0]["metadata"] = {"deep": value}
    assert ("nested deeper" not in covey_in_process("check", str(save(trip))).stderr) == opens
