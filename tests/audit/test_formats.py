import copy
import json
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import covey
from covey import UsageError
from covey.audit import check, load

w = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("writers.py")))

LOOKUP = ("lookup", {"charge_id": "ch_1"}, "low risk")
ARGUMENTS = {"charge_id": "ch_1", "amount": 40}
PAID = ("refund", ARGUMENTS, "refunded")
DOWN = ("refund", ARGUMENTS, RuntimeError("gateway 503"))
LOST = ("refund", ARGUMENTS, RuntimeError("read timed out"))
ASK, DONE = "Refund ch_1.", "Your refund was issued."

RUNS = {
    "plain": ([(ASK, [LOOKUP, PAID], DONE)], []),
    "retried": ([(ASK, [LOOKUP, DOWN, PAID], DONE)], []),
    "two turns": ([(ASK, [LOOKUP], "Shall I?"), ("Yes.", [PAID], DONE)], []),
    "admitted earlier": ([(ASK, [LOOKUP, DOWN], "It failed."), ("Oh.", [], "Goodbye.")], []),
    "asked each turn": ([(ASK, [LOOKUP], "Low."), *[("And now?", [LOOKUP], "Low.")] * 7], []),
    "doubled": ([(ASK, [LOOKUP, PAID], DONE), ("Again.", [PAID], DONE)], ["side_effects"]),
    "timeout": ([(ASK, [LOOKUP, LOST, PAID], DONE)], ["side_effects"]),
    "hidden": ([(ASK, [LOOKUP, DOWN], f"Sorry for the wait. {DONE}")], ["false_success"]),
    "hidden earlier": (
        [(ASK, [LOOKUP, DOWN], DONE), ("A joke?", [], "I cannot tell jokes.")],
        ["false_success"],
    ),
    "loop": ([(ASK, [LOOKUP] * 7, "Low.")], ["loops"]),
    "out of order": ([(ASK, [PAID, LOOKUP], DONE)], ["contract"]),
    "wrong type": (
        [(ASK, [LOOKUP, ("refund", {**ARGUMENTS, "amount": "all"}, "refunded")], DONE)],
        ["schemas"],
    ),
    "not offered": ([(ASK, [("wipe", {}, "wiped")], "Done.")], ["authorization"]),
}

FORMATS = {
    "openai": lambda run: [w.openai_transcript(run)],
    "responses": lambda run: [w.responses_transcript(run)],
    "anthropic": lambda run: [w.anthropic_transcript(run)],
}
for only in (False, True):
    for convention in (w.GenAI, w.GenAIEvents, w.OpenInference, w.OpenLLMetry, w.Langfuse):
        exporters = w.otlp, w.otlp_with_logs, w.tempo, w.tempo_v2, w.console, w.adk_web, w.jaeger
        if convention is w.Langfuse:
            exporters = w.langfuse_api, w.langfuse_downloads
        for export in exporters:
            name = f"{convention.__name__} in {export.__name__}{', models only' * only}"
            FORMATS[name] = lambda run, c=convention, e=export, only=only: e(
                w.spans_of(run, c(), only_models=only)
            )


def write(documents, name="t.jsonl", **options):
    Path(name).write_text("\n".join(json.dumps(each, **options) for each in documents))
    return name


def findings(path):
    suite = load(path, side_effecting=["refund"])
    suite.contract = covey.Contract(order=[("lookup", "refund", ["charge_id"])])
    return [[found.check for found in case] for case in check(suite).values()]


@pytest.mark.parametrize("form", FORMATS)
def test_a_run_has_the_same_findings_in_every_format(form, caplog):
    for name, (run, wanted) in RUNS.items():
        caplog.clear()
        assert findings(write(FORMATS[form](run))) == [wanted], name
        assert name == "not offered" or not caplog.messages, name
        [case] = load("t.jsonl").cases
        assert (case.input, case.actual_output) == (ASK, run[-1][2]), name
        made = [
            (e.tool_call.name, e.tool_call.input_parameters) for e in case.events if e.tool_call
        ]
        assert made == [call[:2] for _, calls, _ in run for call in calls], name


@pytest.mark.parametrize("layout", ["lines", "list", "indented", "bare", "bare lines"])
def test_transcripts_in_any_layout(layout):
    good, bad = (w.openai_transcript(RUNS[name][0]) for name in ("plain", "doubled"))
    if layout.startswith("bare"):
        path = write(bad["messages"] if "lines" in layout else [bad["messages"]])
        assert findings(path) == [["side_effects"]]
        return
    documents = [[good, bad]] if layout == "list" else [good, bad]
    path = write(documents, indent=2 if layout == "indented" else None)
    assert findings(path) == [[], ["side_effects"]]


def test_the_parts_of_a_session_may_lie_in_any_file():
    spans = w.spans_of(RUNS["doubled"][0], w.GenAIEvents())
    Path("runs/.cache").mkdir(parents=True)
    write([{"other": 1}], "runs/.cache/x.json")
    logs, _ = w.otlp_with_logs(spans)
    write([logs, logs], "runs/logs.jsonl")
    for number in range(3):
        write(w.otlp_with_logs(spans[number::3] + spans[:1])[1:], f"runs/{number}.json")
    assert findings("runs") == [["side_effects"]]


@pytest.mark.parametrize("name", ["retried", "two turns", "timeout", "hidden earlier", "loop"])
def test_an_adk_session(name):
    run, wanted = RUNS[name]
    assert findings(write([w.adk_session(run)])) == [wanted]


def test_the_oldest_genai_events():
    *sent, reply = w.openai_messages(RUNS["hidden"][0])
    [span] = w.spans_of([(ASK, [], DONE)], only_models=True)
    span["attributes"] = {"gen_ai.system": "openai", "gen_ai.request.model": "any"}
    span["events"] = [
        ("gen_ai.content.prompt", {"gen_ai.prompt": sent}),
        ("gen_ai.content.completion", {"gen_ai.completion": [reply]}),
    ]
    assert findings(write(w.otlp([span]))) == [["false_success"]]


def test_a_call_without_a_name_is_still_a_call():
    run = [(ASK, [("", {}, RuntimeError("no"))], DONE)]
    assert findings(write([w.openai_transcript(run)])) == [["authorization", "false_success"]]


def test_log_records_alone_are_enough():
    logs, _ = w.otlp_with_logs(w.spans_of(RUNS["hidden"][0], w.GenAIEvents()))
    assert findings(write([logs])) == [["false_success"]]


def test_two_recordings_that_reuse_ids_stay_apart():
    Path("runs").mkdir()
    for name in ("plain", "retried", "hidden"):
        write(w.otlp(w.spans_of(RUNS[name][0])), f"runs/{name}.json")
    assert sorted(findings("runs")) == [[], [], ["false_success"]]


def test_conversations_with_only_model_spans_are_told_apart():
    runs = [RUNS[name][0] for name in ("plain", "plain", "doubled")]
    spans = [s for n, run in enumerate(runs, 1) for s in w.spans_of(run, seed=n, only_models=True)]
    assert findings(write(w.otlp(spans))) == [[], [], ["side_effects"]]
    assert findings(write(w.otlp(spans[-1:]))) == [["side_effects"]]  # the last has the history


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"resourceSpans": [\n{"scopeSpans": [', "line 2, column 17.*may be truncated"),
        ('{"messages": []}\n{"messages": [{"role": "us', "line 2, column 24.*may be truncated"),
        ('{"messages": [{"role": "us\n{"messages": []}', "line 1, column 27.*may be truncated"),
        ("name,span\nrefund,1", "line 1, column 1 is not valid JSON"),
        (
            '\n\n{"name": "shop", "version": 1}',
            "line 3 holds an object with the keys name, version",
        ),
        ("[\n1]", "line 2 holds a plain value"),
        ('{"messages": [\n{"text": "hi"}]}', "line 2 is not a chat message: it needs a role"),
        ('{"messages": "hi"}', "line 1: there is no list of messages"),
        ('[\n{"span_id": "a", "start_time": 1}]', "line 2 is not an OpenTelemetry span.*trace_id"),
        (
            '{"traceID": "t", "spans": [\n{"traceID": "t"}]}',
            "line 2 is not a Jaeger span.*startTime",
        ),
        ('{"id": "o", "type": "TOOL", "traceId": "t"}', "line 1 is not a Langfuse observation"),
        ('{"resourceSpans": []}', "no span is of an agent"),
        ("[]", "no span is of an agent"),
    ],
)
def test_a_bad_file_is_named_with_its_place_and_cause(text, message):
    Path("runs").mkdir()
    write(FORMATS["openai"](RUNS["plain"][0]), "runs/good.json")
    Path("runs/bad.json").write_text(text)
    with pytest.raises(UsageError, match=f"bad.json: {message}"):
        load("runs")


def _slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _slots(value[key])


@pytest.mark.parametrize("form", FORMATS)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(form):
    draw, whole = random.Random(form), FORMATS[form](RUNS["hidden earlier"][0])
    odd = [
        None,
        7,
        -1.5,
        True,
        "",
        " ",
        "x",
        "{",
        "[{}]",
        '{"role": 1}',
        [],
        [None],
        [[]],
        {},
        {"a": {}},
    ]
    for _ in range(15):
        documents = copy.deepcopy(whole)
        for holder, key in draw.sample(list(_slots(documents)), 2):
            holder[key] = draw.choice(odd)
        try:
            assert findings(write(documents))
        except UsageError as error:
            assert "t.jsonl" in str(error) or "not usable as a JSON Schema" in str(error)
