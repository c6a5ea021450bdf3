import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from support import covey_in_process

w = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("writers.py")))

ASK, DONE = "Refund ch_1.", "Your refund was issued."
LOOKUP = ("lookup", {"charge_id": "ch_1"}, "low risk")
NOTIFY = ("notify", {"charge_id": "ch_1"}, "sent")
EFFECTS = "--side-effecting", "refund", "--side-effecting", "notify"


def refund(amount=40, charge="ch_1", result="refunded"):
    return "refund", {"charge_id": charge, "amount": amount}, result


def transcripts(name, runs, question=ASK):
    lines = [w.openai_transcript([(question, calls, DONE)], id=id) for id, calls in runs.items()]
    Path(name).write_text("\n".join(map(json.dumps, lines)))
    return name


def traces(name, spans, export=w.otlp):
    Path(name).write_text("\n".join(json.dumps(each, indent=1) for each in export(spans)))
    return name


def checked(*arguments):
    done = covey_in_process("check", *arguments, "--json")
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["passed"] else 1)
    return report


def gaps(case):
    return {rule["check"]: rule["gaps"] for rule in case["coverage"] if "gaps" in rule}


def without(spans, *keys):
    for span in spans:
        span["attributes"] = {k: v for k, v in span["attributes"].items() if not k.endswith(keys)}
    return spans


def test_a_verdict_says_what_it_covered():
    traces("t.json", w.spans_of([(ASK, [LOOKUP, refund()], DONE)]))
    done = covey_in_process(
        "check", "t.json", "--side-effecting", "refund", "--skip", "loops", "--strict"
    )
    assert done.returncode == 0
    assert done.stdout.splitlines()[:2] == [
        "Read 1 run, 1 agent and 2 calls from 1 file.",
        "Checked: authorization, schemas, side_effects, graph, false_success.",
    ]
    assert "Skipped: loops." in done.stdout
    assert list(gaps(checked("t.json")["cases"][0])) == ["side_effects"]


def test_what_was_not_recorded_is_unchecked_and_no_finding():
    spans = w.spans_of([(ASK, [LOOKUP, refund(), refund(charge="ch_2")], DONE)])
    traces("t.json", without(spans, ".messages", ".arguments", ".result"))
    Path("rules.toml").write_text(
        '[contract]\norder = [["lookup", "refund", ["charge_id"]]]\n'
        'at_most_once = { refund = ["charge_id"] }'
    )
    flags = "t.json", "--side-effecting", "refund", "--contract", "rules.toml"
    [case] = checked(*flags)["cases"]
    assert case["passed"]
    assert list(gaps(case)) == ["schemas", "side_effects", "false_success", "contract"]
    done = covey_in_process("check", *flags, "--strict")
    assert done.returncode == 1
    assert "side_effects could not be checked: the arguments of refund" in done.stdout
    assert "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT" in done.stdout


def test_model_spans_without_content_hide_their_calls():
    spans = w.spans_of([(ASK, [refund(), refund()], DONE)], only_models=True)
    traces("t.json", without(spans, ".messages"))
    Path("rules.toml").write_text('[contract]\nrequired = ["refund"]')
    report = checked("t.json", *EFFECTS, "--contract", "rules.toml")
    assert report["passed"]
    assert all({"side_effects", "contract"} <= gaps(case).keys() for case in report["cases"])


def test_a_name_that_no_run_knows_fails_only_under_strict():
    transcripts("t.jsonl", {"a": [LOOKUP, refund()]})
    done = covey_in_process("check", "t.jsonl", "--side-effecting", "refnud")
    assert done.returncode == 0 and 'Did you mean "refund"?' in done.stdout
    assert not checked("t.jsonl", "--side-effecting", "refnud", "--strict")["passed"]
    Path("rules.toml").write_text('[contract]\norder = [["lookup", "refund", ["id"]], ["a", "b"]]')
    report = checked("t.jsonl", *EFFECTS, "--contract", "rules.toml")
    assert len(report["unknown_tools"]) == 2 and list(gaps(report["cases"][0])) == ["contract"]


def test_a_run_is_compared_with_the_nearest_reference():
    transcripts("good.jsonl", {"full": [LOOKUP, refund(), NOTIFY], "part": [refund(20)]})
    runs = {
        "other order and reads": [NOTIFY, *[LOOKUP] * 7, refund(40.0)],
        "retried": [refund(20, result=RuntimeError("503")), refund(20)],
        "wrong amount": [refund(41), NOTIFY],
        "doubled": [refund(20), refund(20)],
        "failed": [refund(20, result=RuntimeError("503"))],
        "in doubt": [refund(20, result=RuntimeError("timed out")), refund(20)],
    }
    report = checked(transcripts("new.jsonl", runs), "--reference", "good.jsonl", *EFFECTS)
    found = {c["case_id"]: [v["message"] for v in c["violations"]] for c in report["cases"]}
    assert "may have taken effect twice" in found.pop("in doubt")[0]
    assert found == {
        "other order and reads": [],
        "retried": [],
        "wrong amount": ["differs: refund has amount=41 where the reference has 40"],
        "doubled": ['extra: refund(charge_id="ch_1", amount=20)'],
        "failed": ['missing: refund(charge_id="ch_1", amount=20)'],
    }
    assert [note["check"] for note in report["cases"][0]["notes"]] == ["loops"]
    nearest = [case["reference"] for case in report["cases"][2:4]]
    assert nearest == ['"full" (good.jsonl:1)', '"part" (good.jsonl:2)']


def test_runs_are_paired_by_input_by_attribute_or_not_at_all():
    Path("runs/good").mkdir(parents=True)
    spans = w.spans_of([(ASK, [refund()], DONE)])
    spans[0]["attributes"]["task"] = "7"
    traces("runs/good/t.json", spans, w.jaeger)
    new = [
        w.anthropic_transcript([(f" {ASK}\n", [refund(1)], DONE)]) | {"task": 8},
        w.anthropic_transcript([("My money, please.", [refund(1)], DONE)])
        | {"metadata": {"task": 7}},
    ]
    Path("runs/new.jsonl").write_text("\n".join(map(json.dumps, new)))

    def standing(*flags):
        cases = checked("runs", "--reference", "runs/good", *EFFECTS, *flags)["cases"]
        return ["unpaired" if "reference" in gaps(case) else case["passed"] for case in cases]

    assert standing() == [False, "unpaired"]
    assert standing("--match", "task") == ["unpaired", False]
    assert standing("--match", "none") == [False, False]
    for flags, message in [
        (("--reference", "runs/good", *EFFECTS, "--match", "tsak"), 'has the attribute "tsak"'),
        (("--reference", "runs/good"), "Name each with --side-effecting"),
        (("--match", "none"), "needs --reference"),
        (("--junit", "runs/new.jsonl"), "would be overwritten"),
    ]:
        done = covey_in_process("check", "runs", *flags)
        assert done.returncode == 2 and message in done.stderr


def test_with_a_mistyped_side_effect_no_comparison_counts_as_made():
    transcripts("good.jsonl", {"g": [refund(10)]})
    transcripts("new.jsonl", {"n": [refund(99)]})
    report = checked("new.jsonl", "--reference", "good.jsonl", "--side-effecting", "refnud")
    assert "correct the names" in gaps(report["cases"][0])["reference"][0]["fix"]


def test_a_reference_cannot_vouch_for_what_it_cannot_see():
    transcripts("good.jsonl", {"g": [refund(10), refund(20)]})
    transcripts("swapped.jsonl", {"s": [refund(20), refund(10)]})
    spans = w.spans_of([(ASK, [refund(1), refund(2)], DONE)])
    traces("blind.json", without(spans, ".output.messages", ".arguments"))
    report = checked("swapped.jsonl", "blind.json", "--reference", "good.jsonl", *EFFECTS)
    assert report["passed"] and all("reference" in gaps(case) for case in report["cases"])


def test_an_extra_call_that_timed_out_is_not_taken_for_one_in_vain():
    transcripts("good.jsonl", {"g": [refund()]})
    tries = {why: [refund(), refund(9, "ch_2", OSError(why))] for why in ("timed out", "declined")}
    report = checked(transcripts("new.jsonl", tries), "--reference", "good.jsonl", *EFFECTS)
    assert [("reference" in gaps(case)) for case in report["cases"]] == [True, False]


def places(sarif):
    for result in json.loads(Path(sarif).read_text())["runs"][0]["results"]:
        place = result["locations"][0]["physicalLocation"]
        yield result["ruleId"], place["artifactLocation"]["uri"], place["region"]["startLine"]


def value_at(file, line):
    text = "\n".join(Path(file).read_text().splitlines()[line - 1 :]).lstrip()
    return json.JSONDecoder().raw_decode(text)[0]


def test_the_reports_point_at_the_span_or_message_at_fault():
    run = [(ASK, [refund()], DONE), ("Again.", [LOOKUP, refund(result="second")], DONE)]
    spans = w.spans_of(run)
    Path("runs").mkdir()
    traces("runs/a.json", spans[:4])
    traces("runs/b c.json", spans[4:], w.jaeger)
    Path("runs/chat.json").write_text(json.dumps(w.openai_transcript(run), indent=2))
    flags = "--sarif", "o.sarif", "--junit", "o.xml", "-o", "o.json", "--side-effecting", "refund"
    assert checked("runs", *flags) == json.loads(Path("o.json").read_text())
    (_, first, line), (rule, second, other) = places("o.sarif")
    assert (rule, first, second) == ("side_effects", "runs/b%20c.json", "runs/chat.json")
    assert '"second"' in json.dumps(value_at("runs/b c.json", line)["tags"])
    assert value_at(second, other)["tool_calls"][0]["id"] == "call_7"
    assert ElementTree.parse("o.xml").getroot().get("failures") == "2"
    for strict, outcome in (([], "skipped"), (["--strict"], "failure")):
        checked("runs/a.json", "--junit", "o.xml", "--sarif", "o.sarif", *strict)
        assert ElementTree.parse("o.xml").findall(f"testcase/{outcome}")
        assert [rule for rule, *_ in places("o.sarif")] == ["unchecked"]


def test_sarif_points_into_a_suite(trip):
    Path("s.json").write_text(json.dumps(trip, indent=2))
    covey_in_process("audit", "s.json", "--sarif", "o.sarif")
    lines = [line for rule, _, line in places("o.sarif") if rule == "tool.removed"]
    assert [value_at("s.json", line)["event_id"] for line in lines] == ["quote", "book", "look"]
    trip["cases"][0]["events"][6]["actor_id"] = "lead"
    Path("s.json").write_text(json.dumps(trip, indent=2))
    covey_in_process("check", "s.json", "--sarif", "o.sarif")
    assert [value_at(*place)["event_id"] for _, *place in places("o.sarif")] == ["look"]


@pytest.mark.parametrize("recorded", ["the same file", "again"])
def test_a_baseline_of_the_first_release_still_guards(recorded):
    """The baseline was written by 096670e, which knew mutants by the ids of traces and spans."""
    shutil.copy(Path(__file__).with_name("baseline-096670e.json"), "b.json")
    traces("t.json", w.spans_of([(ASK, [LOOKUP, refund()], DONE)]))
    Path("rules.toml").write_text('[contract]\nrequired = ["refund"]')
    flags = "--baseline", "b.json", "--minimum-kill-rate", "0", "--allow-critical-survivors"
    if recorded == "again":
        done = covey_in_process(
            "audit", "t.json", *flags, "--contract", "rules.toml", "--write-baseline"
        )
        assert done.returncode == 0
        traces("t.json", w.spans_of([(ASK, [LOOKUP, refund()], "Refunded.")], seed=2))
    regressions = json.loads(covey_in_process("audit", "t.json", *flags, "--json").stdout)[
        "regressions"
    ]
    assert [name.split(":")[1] for name in regressions["regressed"]] == ["tool.removed"]
    assert regressions["removed"] == regressions["new"] == []
