import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import covey_command, covey_in_process

from covey import UsageError
from covey.audit import Command, Suite, audit, load, mutants


def requests():
    return [json.loads(line) for line in Path("requests.jsonl").read_text().splitlines()]


def test_the_request_holds_every_case_in_order_and_splits_by_size(golden, save, evaluator):
    golden["cases"].append({"case_id": "plain", "input": "é", "actual_output": "a"})
    suite = load(save(golden))
    audit(suite, Command(evaluator(), maximum_request_bytes=60_000))
    assert len(requests()) > 3
    assert all(len(json.dumps(r, separators=(",", ":"))) <= 60_000 for r in requests())
    assert {r["evaluations"][0]["evaluation_id"] for r in requests()} == {"evaluation-0"}
    sent = [each["case"] for request in requests() for each in request["evaluations"]]
    assert sent[:2] == suite.to_dict()["cases"]
    assert "events" not in sent[1] and "outcome" not in sent[0]
    assert "tool_call" not in sent[0]["events"][0]
    for case, mutant in zip(sent[2:], mutants(suite), strict=False):
        assert Suite.to_dict(_unchecked(suite, mutant.case))["cases"] == [case]


def _unchecked(suite, case):
    other = Suite(suite.cases)
    other.cases = (case,)
    return other


def test_the_request_is_ascii(trip, save):
    script = "import sys; sys.exit(7 if sys.stdin.buffer.read().isascii() else 8)"
    with pytest.raises(UsageError, match="exited with 7"):
        audit(load(save(trip)), Command([sys.executable, "-c", script]))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("sys.exit(3)", "exited with 3"),
        ("print('loading')", "Send logs to standard error. Its output began 'loading"),
        ("request['evaluations'].pop()", "19 evaluations for 20 cases"),
        ("request['evaluations'].reverse()", 'in place of "evaluation-0"'),
        ("judge = lambda *_: {'passed': 'yes'}", "Expected `bool`"),
        ("judge = lambda *_: {'passed': True, 'error': 'x'}", "both passed"),
    ],
)
def test_a_broken_evaluator_is_named_and_finished_batches_are_kept(
    trip, save, evaluator, fault, message
):
    script = evaluator(f"if batch == 3:\n    print('my own words', file=sys.stderr); {fault}")
    suite, command = load(save(trip)), Command(script, batch_size=20)
    with pytest.raises(
        UsageError, match=f"(?s)batch 3.*{message}.*my own words.*40 of 75 verdicts"
    ):
        audit(suite, command, cache="kept")
    assert audit(suite, command, cache="kept").summary.killed == 5
    assert [len(request["evaluations"]) for request in requests()] == [20, 20, 20, 20, 15]


def test_an_evaluator_that_hangs_is_stopped(trip, save, evaluator):
    command = Command(evaluator("time.sleep(1e6)"), timeout=0.2)
    with pytest.raises(UsageError, match=r"batch 1.*did not finish in 0\.2 s"):
        audit(load(save(trip)), command)


def test_verdicts_of_an_evaluator_that_has_changed_are_not_kept(trip, save, evaluator):
    suite = load(save(trip))
    first = evaluator("assert batch < 2; judge = lambda *_: {'passed': False}")
    with pytest.raises(UsageError, match="AssertionError"):
        audit(suite, Command(first, batch_size=20), cache="kept")
    assert audit(suite, Command(evaluator()), cache="kept").summary.killed == 5


def test_the_reports_name_things_and_hold_no_content(trip, save, evaluator):
    trip["cases"][0]["case_id"] = "<trip>\x1b"
    script = evaluator("judge = lambda c, n: {'passed': n != 1, 'reason': 'SECRET-REASON'}")
    flags = "--junit j.xml --sarif s.json --output r.json --source-commit abc".split()  # noqa: SIM905
    done = covey_command("audit-json", save(trip), "--evaluator-command", script, *flags)
    assert done.returncode == 1 and "Killed 1 of 70 mutants (1.4%)" in done.stdout
    for text in (done.stdout, *(Path(name).read_text() for name in ("j.xml", "s.json", "r.json"))):
        assert not any(secret in text for secret in ("SECRET", "sunny", "r12", "\x1b"))
    report = json.loads(Path("r.json").read_text())
    assert report["provenance"]["source_commit"] == "abc"
    assert report["tools"]["mutation_coverage"]["book"]["mutants"] == 11
    assert report["agents"]["mutation_coverage"]["hotel"]["killed"] == 1
    assert ElementTree.parse("j.xml").getroot().get("failures") == "70"
    results = json.loads(Path("s.json").read_text())["runs"][0]["results"]
    assert len(results) == 69 + len(report["gate"]["failures"])
    assert results[0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "suite.json"


def test_flags_relax_the_gate_and_bound_the_work(trip, save):
    file = save(trip)
    flags = "--minimum-kill-rate", "0.5", "--allow-critical-survivors", "--write-baseline"
    done = covey_command("audit", file, *flags, "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["gate"]["passed"]
    assert Path(".mendmark-baseline.json").exists()
    done = covey_command("audit", file, "--maximum-mutants", "5")
    assert done.returncode == 2 and "70 mutants" in done.stderr
    assert covey_command("audit", file, "--output", file).returncode == 2


@pytest.mark.parametrize(
    "line",
    [
        "runs -o runs/suite.json",
        "runs --sarif link.json",
        "runs --baseline runs/suite.json --write-baseline",
        "runs --waivers waivers.json --junit waivers.json",
        "runs --waivers waivers.json --baseline waivers.json --write-baseline",
        "runs -o .mendmark-baseline.json",
        "runs --baseline mendmark-report.json --write-baseline",
        "runs --junit mendmark-report.json",
    ],
)
def test_an_audit_writes_over_none_of_its_files(trip, save, line):
    Path("runs").mkdir()
    Path("link.json").symlink_to(save(trip, "runs/suite.json"))
    save({}, "waivers.json")

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*.json")}

    before, passing = files(), ["--minimum-kill-rate", 0, "--allow-critical-survivors"]
    assert covey_in_process("audit", *line.split(), *passing).returncode == 2
    assert files() == before


PYTHON_SUITE = """
from covey.audit import AgentCase, ToolCallRecord, ToolSpec
TOOLS = [ToolSpec("pay", side_effecting=True)]
POLICY = {"minimum_kill_rate": 0.1, "fail_on_critical_survivor": False}
def get_cases():
    print("loading")
    return [AgentCase("c", "Pay.", "Paid.", tools_called=(ToolCallRecord("pay"),))]
def evaluate(case):
    return {"answer": case.actual_output == "Paid."}
"""
PLUGIN = """
from covey.audit import Mutant
class Curt:
    name, category, description, severity = "tone.curt", "tone", "It is curt", "low"
    def mutate(self, case, tools):
        yield Mutant(mutant_id="c:tone.curt:final", case=case.with_changes(actual_output="k"))
MUTATION_OPERATORS = (Curt(),)
"""


def test_a_python_suite_and_a_plugin():
    Path("my-suite.py").write_text(PYTHON_SUITE)
    Path("faults.py").write_text(PLUGIN)
    done = covey_command("audit", "my-suite.py", "--mutation-plugin", "faults.py", "--json")
    assert done.returncode == 0, done.stderr
    last = json.loads(done.stdout)["mutations"][-1]
    assert (last["mutant_id"], last["killed_by"]) == ("c:tone.curt:final", ["answer"])


DEEPEVAL_SUITE = """
from deepeval.metrics import BaseMetric
from deepeval.test_case import LLMTestCase, ToolCall
from covey.audit import load

class Exact(BaseMetric):
    __name__ = "exact"
    def measure(self, case):
        graph = case.metadata.get("mendmark_multi_agent", {})
        assert case.metadata["mendmark_case_id"] == case.name
        assert graph or case.context == ["kept"]
        self.success = case.tools_called == case.expected_tools
        self.success &= graph.get("events") == graph.get("expected_events")
    def is_successful(self):
        return self.success

def get_metrics():
    return [Exact()]

def get_cases():
    calls = [ToolCall(name="pay", input_parameters={"sum": 3})]
    given = dict(tools_called=calls, expected_tools=calls, context=["kept"])
    one = LLMTestCase(name="one", input="Pay.", actual_output="Paid.", **given)
    return [one, *load("suite.json").cases]
"""


def test_deepeval(golden, save):
    python = os.environ.get("COVEY_DEEPEVAL_PYTHON")
    if python is None and importlib.util.find_spec("deepeval") is None:
        pytest.skip(
            "DeepEval is not installed. Set COVEY_DEEPEVAL_PYTHON to a Python with the extra."
        )
    save(golden)
    Path("metrics.py").write_text(DEEPEVAL_SUITE)
    command = [python or sys.executable, "-m", "covey", "audit", "metrics.py", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    assert report["provenance"]["adapter"] == "deepeval" and report["baseline_issues"] == []
    assert {m["category"] for m in report["mutations"] if m["status"] != "killed"} == {"response"}
