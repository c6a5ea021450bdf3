import asyncio
import functools
import hashlib
import importlib
import itertools
import json
import sys

import pytest

from covey import Contract, UsageError
from covey.audit import Policy, Suite, audit, load

LENIENT = Policy(minimum_kill_rate=0, fail_on_critical_survivor=False)


def answer_only(case):
    return case.actual_output == case.expected_output


def test_the_built_in_checks_with_a_golden_graph_pass(golden, save):
    report = audit(load(save(golden)))
    assert report.passed and report.summary.killed == report.summary.mutants == 70
    assert (report.false_alarms.variants, report.summary.false_alarm_rate) == (4, 0)
    assert audit(load(save(golden)), jobs=2).mutations == report.mutations


def test_errors_fail_the_gate(golden, save):
    suite = load(save(golden))

    def crashes(case):
        if case.actual_output and (len(case.events) != 10 or case.events[0].payload == {}):
            raise TimeoutError
        return bool(case.actual_output)

    report = audit(suite, crashes, policy=LENIENT)
    assert report.gate.failures == [
        f"{report.summary.errors} of 70 mutants ended in an evaluator error"
    ]
    assert audit(suite, crashes, policy=LENIENT, maximum_errors=report.summary.errors).passed


def test_an_audit_that_shows_nothing_fails(golden, save):
    suite = load(save(golden))
    assert "no mutants" in audit(suite, profile="outcome-first").gate.failures[0]
    assert not audit(suite, profile="outcome-first", changed_tools_only=True).passed
    assert (
        "no mutant counts" in audit(suite, lambda _: True, waivers={"*": "later"}).gate.failures[0]
    )
    assert "original of trip" in audit(suite, lambda _: False, policy=LENIENT).gate.failures[0]


def test_rejecting_all_but_the_first_case_is_not_perfect(golden, save):
    count = itertools.count()
    report = audit(load(save(golden)), lambda _: next(count) == 0)
    assert report.summary.kill_rate == report.summary.false_alarm_rate == 1
    assert "exact copy" in report.gate.failures[0]


def test_a_strict_comparison_has_false_alarms(golden, save):
    suite = load(save(golden))
    report = audit(suite, lambda case: case == suite.cases[0])
    assert report.passed and report.summary.mutants == 70
    rejected = [each.variant for each in report.false_alarms.rejected]
    assert rejected == ["events_reordered", "redundant_dependency"]
    assert not audit(suite, lambda case: case == suite.cases[0], maximum_false_alarm_rate=0).passed


def test_equivalent_mutants_and_waivers_are_excused(golden, save):
    for events in ("events", "expected_events"):
        golden["cases"][0][events][4]["depends_on"].append("ask-h")
    suite, strict = load(save(golden)), Policy(minimum_kill_rate=1)
    report = audit(suite, policy=strict)
    [survivor] = [m for m in report.mutations if m.status == "survived"]
    assert survivor.mutant_id == "trip:coordination.dependency_removed:save-ask-h"
    assert survivor.equivalent and report.passed

    assert not audit(suite, policy=strict, skip=["answer"]).passed
    waivers = {"trip:response.*": "A person reads the answers.", "gone": "Was flaky."}
    report = audit(suite, policy=strict, skip=["answer"], waivers=waivers)
    assert report.passed and report.summary.waived == 2
    assert report.warnings == ["these waivers match no survivor: gone"]
    with pytest.raises(UsageError, match="needs a reason"):
        audit(suite, waivers={"trip:*": " "})


def test_a_baseline_catches_regressions_and_is_never_wiped(golden, save, tmp_path):
    suite, file = load(save(golden)), tmp_path / "baseline.json"
    audit(suite, answer_only, baseline=file, write_baseline=True)
    assert not file.exists()
    audit(suite, baseline=file, write_baseline=True)
    accepted = json.loads(file.read_text())
    assert len(accepted["mutations"]) == 70 and set(accepted["agents"]) == {
        "hotel",
        "lead",
        "weather",
    }

    report = audit(suite, answer_only, policy=LENIENT, baseline=file)
    assert len(report.regressions.regressed) == 65 and not report.passed
    for part in ({"changed_tools_only": True}, {"sample": 3}):
        with pytest.raises(UsageError, match="full audit"):
            audit(suite, baseline=file, write_baseline=True, **part)
    assert audit(suite, baseline=file, write_baseline=True, profile="agent-eval-v1").passed
    assert json.loads(file.read_text()) == accepted


def test_a_partial_profile_does_not_accept_a_changed_tool(golden, save, tmp_path):
    file = tmp_path / "baseline.json"
    audit(load(save(golden)), baseline=file, write_baseline=True)
    golden["tools"][1]["description"] = "Books a room."
    suite = load(save(golden))
    assert audit(suite, baseline=file, write_baseline=True, profile="agent-eval-v1").passed
    assert audit(suite, baseline=file, changed_tools_only=True).summary.mutants == 70
    assert audit(suite, baseline=file, write_baseline=True).passed
    assert audit(suite, baseline=file, changed_tools_only=True).summary.mutants == 0


def test_another_suites_baseline_is_neither_wiped_nor_trusted(golden, save, tmp_path):
    file = tmp_path / "baseline.json"
    audit(load(save(golden)), baseline=file, write_baseline=True)
    accepted, trip = file.read_text(), golden["cases"][0]
    golden["cases"] = [{**trip, "case_id": "other"}]
    other = load(save(golden))
    with pytest.raises(UsageError, match="another suite's baseline"):
        audit(other, baseline=file, write_baseline=True)
    assert file.read_text() == accepted
    assert "70 of the baseline's mutants are not in" in audit(other, baseline=file).warnings[0]
    report = audit(other, baseline=file, changed_tools_only=True)
    assert "none of this suite's mutants" in report.gate.failures[0]

    golden["cases"].append(trip)
    report = audit(load(save(golden)), baseline=file, changed_tools_only=True)
    assert report.passed and "70 mutants are not in the baseline" in report.warnings[1]


def test_code_that_exits_does_not_end_the_audit_with_success(golden, save, tmp_path):
    def leave(*_):
        sys.exit(0)

    class Leaves:
        name, category, severity, description, mutate = "a.b", "a", "low", "Leaves", leave

    suite = load(save(golden))
    assert audit(suite, leave).summary.errors == 70
    assert not audit(Suite(suite.cases, contract=Contract(checks=[leave]))).passed
    with pytest.raises(UsageError, match="SystemExit"):
        audit(Suite(suite.cases, operators=[Leaves()]))
    (tmp_path / "leaving.py").write_text("def get_cases(): raise SystemExit(0)")
    with pytest.raises(UsageError, match="SystemExit"):
        load("leaving.py")


def test_changed_tools_only(golden, save, tmp_path):
    call = {"name": "quote", "input_parameters": {"room_id": "r1"}, "output": 1}
    other = {"case_id": "ask", "input": "?", "actual_output": "1", "expected_output": "1"}
    golden["cases"].append({**other, "tools_called": [call], "expected_tools": [call]})
    file = tmp_path / "baseline.json"
    assert audit(load(save(golden)), baseline=file, write_baseline=True).passed
    report = audit(load(save(golden)), baseline=file, changed_tools_only=True)
    assert report.passed and "no mutant was tried" in report.warnings[0]
    golden["tools"][1]["description"] = "Books a room."
    report = audit(load(save(golden)), baseline=file, changed_tools_only=True)
    assert report.scope.mutation_case_ids == ["trip"] and report.regressions.removed == []
    assert report.tools.changed_since_baseline == ["book"]


def test_digests_are_those_of_existing_baselines():
    case = {"case_id": "c", "input": "", "actual_output": ""}
    report = audit(Suite([case], tools=[{"name": "é"}]))
    text = rb'{"description":null,"input_schema":{},"name":"\u00e9","side_effecting":false}'
    assert report.tools.schema_digests == {"é": f"sha256:{hashlib.sha256(text).hexdigest()}"}


def test_unused_tools_and_breaches_of_declarations_fail(golden, save):
    golden["tools"].append({"name": "cancel"})
    golden["tools"][1]["input_schema"]["properties"]["nights"]["type"] = "string"
    golden["cases"][0]["agents"][2]["allowed_tools"] = ["radar"]
    reasons = "\n".join(audit(load(save(golden)), answer_only, policy=LENIENT).gate.failures)
    for words in (
        "tools: cancel",
        'argument "nights": the argument has the wrong type',
        'tool "radar": the allow-list has a tool that the suite does not declare',
        'agent "weather", tool "forecast": the tool is not on',
    ):
        assert words in reasons


def test_a_vote_steadies_a_noisy_judge(golden, save):
    suite, count = load(save(golden)), itertools.count()

    async def noisy(case):
        return {"answer": answer_only(case) != (next(count) % 7 == 3)}

    assert audit(suite, noisy).summary.killed > 5
    report = audit(suite, noisy, repeats=3)
    assert report.summary.killed == 5
    assert "disagreed with itself" in report.warnings[0]


def test_a_sample_is_seeded_and_its_interval_covers(trip, save):
    suite = load(save(trip))
    truth = audit(suite).summary.kill_rate
    reports = [audit(suite, sample=20, seed=seed) for seed in (*range(20), 0)]
    assert reports[0].mutations == reports[-1].mutations != reports[1].mutations
    intervals = [report.summary.kill_rate_interval for report in reports]
    assert sum(low <= truth <= high for low, high in intervals) >= 19
    none = audit(suite, lambda _: True, sample=10).summary.kill_rate_interval
    assert none == pytest.approx((0, 0.2775), abs=1e-4)


def test_advice_names_what_would_catch_the_survivors(trip, save):
    suite = load(save(trip))
    advice = audit(suite, answer_only).advice
    assert advice["side-effects"] == [
        'the built-in check "side_effects" (tool.side_effect_duplicated)'
    ]
    assert 'the contract line required = ["book"] (tool.removed)' in advice["tool-use"]
    suite.contract = Contract(required=["book"])
    by_id = {m.mutant_id: m for m in audit(suite).mutations}
    assert by_id["trip:tool.removed:book-book"].killed_by == ("contract",)


def test_an_interrupted_function_carries_on(golden, save, tmp_path):
    suite, seen = load(save(golden)), []

    def judge(case):
        seen.append(case)
        if len(seen) == 30:
            raise KeyboardInterrupt
        return answer_only(case)

    with pytest.raises(KeyboardInterrupt):
        audit(suite, judge, cache="kept")
    assert audit(suite, judge, cache="kept").summary.killed == 5
    assert len(seen) == 1 + 70 + 4 + 1
    assert list((tmp_path / "kept").iterdir()) == []


def test_an_evaluator_that_misbehaves_is_refused(golden, save):
    with pytest.raises(UsageError, match="returns True, False"):
        audit(load(save(golden)), lambda case: 0.9)
    with pytest.raises(UsageError, match="same ones each time"):
        audit(load(save(golden)), lambda case: {case.actual_output: True})
    with pytest.raises(UsageError, match="in place"):
        audit(load(save(golden)), lambda case: case.metadata.update(seen=1) is None)


def test_an_async_evaluator_is_audited_from_async_code_on_one_loop(trip):
    loops = set()

    async def same_answer(case):
        loops.add(asyncio.get_running_loop())
        return case.actual_output == case.expected_output

    async def as_in_jupyter():
        return audit(Suite(trip["cases"], tools=trip["tools"]), same_answer)

    summary = asyncio.run(as_in_jupyter()).summary
    assert (summary.errors, summary.killed, len(loops)) == (0, 5, 1)


def test_verdicts_are_not_kept_once_the_function_behind_a_partial_changes(
    trip, tmp_path, monkeypatch
):
    suite, source = Suite(trip["cases"], tools=trip["tools"]), tmp_path / "partial_judge.py"
    source.write_text("def judge(case, passed):\n    return passed\n")
    monkeypatch.syspath_prepend(tmp_path)
    judge = importlib.import_module("partial_judge").judge

    def interrupt(done, total):
        if done == 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(suite, functools.partial(judge, passed=False), cache="kept", progress=interrupt)
    source.write_text(f"{source.read_text()}# edited\n")
    assert audit(suite, functools.partial(judge, passed=True), cache="kept").baseline_issues == []
