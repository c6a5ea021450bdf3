import http.server
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import covey_command

from covey import UsageError
from covey.audit import check, load

PAY = {"name": "pay", "parameters": {"properties": {"sum": {"type": "integer"}}}}


def genai(kind, name, given=None, got=None):
    if kind == "tool":
        call = {"gen_ai.tool.call.arguments": given, "gen_ai.tool.call.result": got}
        return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, **call}
    if kind == "agent":
        return {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    said = [{"role": "assistant", "parts": [{"type": "text", "content": got}]}]
    offered = {"gen_ai.tool.definitions": json.dumps(given)}
    return {"gen_ai.operation.name": "chat", "gen_ai.output.messages": json.dumps(said), **offered}


def openinference(kind, name, given=None, got=None):
    if kind == "tool":
        call = {"input.value": given, "output.value": got}
        return {"openinference.span.kind": "TOOL", "tool.name": name, **call}
    if kind == "agent":
        return {"openinference.span.kind": "AGENT", "agent.name": name}
    offered = {
        f"llm.tools.{n}.tool.json_schema": json.dumps({"function": t}) for n, t in enumerate(given)
    }
    return {
        "openinference.span.kind": "LLM",
        "llm.output_messages.0.message.content": got,
        **offered,
    }


def spans(convention):
    """A lead asks a clerk, who pays twice at once and then calls a tool that it was not offered."""
    rows = [
        ("a", None, 0, 100, ("agent", "lead")),
        ("b", "a", 10, 60, ("agent", "clerk")),
        ("c", "b", 11, 12, ("model", "", [PAY], "Paying.")),
        ("d", "b", 20, 30, ("tool", "pay", '{"sum": 5}', "ok")),
        ("e", "b", 21, 31, ("tool", "pay", '{"sum": 5}', "ok")),
        ("f", "b", 40, 41, ("tool", "wipe", "{}", "ok")),
        ("g", "a", 70, 80, ("model", "", [], "Paid.")),
    ]
    return [
        {"trace_id": "t", "span_id": name, "parent_span_id": parent, "name": name}
        | {"start_time": start, "end_time": end, "attributes": convention(*meaning)}
        for name, parent, start, end, meaning in reversed(rows)
    ]


def otlp(flat):
    def one(span):
        pairs = [{"key": k, "value": {"stringValue": v}} for k, v in span["attributes"].items()]
        times = {
            "startTimeUnixNano": str(span["start_time"]),
            "endTimeUnixNano": str(span["end_time"]),
        }
        ids = {
            "traceId": "t",
            "spanId": span["span_id"],
            "parentSpanId": span["parent_span_id"] or "",
        }
        return {**ids, **times, "name": span["name"], "attributes": pairs}

    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [*map(one, flat)]}]}]})


LAYOUTS = {
    "flat": json.dumps,
    "flat lines": lambda flat: "\n".join(map(json.dumps, flat)),
    "otlp": otlp,
    "otlp lines": lambda flat: "\r\n".join(otlp([span]) for span in flat),
}


@pytest.mark.parametrize("convention", [genai, openinference])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_spans_become_a_causal_graph(convention, layout):
    Path("t.json").write_text(LAYOUTS[layout](spans(convention)))
    suite = load("t.json", side_effecting=["pay"])
    [case] = suite.cases
    assert (case.root_agent_id, case.actual_output) == ("lead", "Paid.")
    assert {event.event_id: event.depends_on for event in case.events} == {
        "start": (),
        "b": ("start",),
        "d": ("b",),
        "e": ("b",),
        "f": ("d", "e"),
        "br": ("f",),
        "end": ("br",),
    }
    assert [(v.check, v.event_id) for v in check(suite)["t"]] == [
        ("authorization", "f"),
        ("side_effects", "e"),
    ]


def test_a_failed_span_is_a_failed_call(save):
    flat = [span for span in spans(genai) if span["span_id"] not in "ef"]
    next(span for span in flat if span["span_id"] == "d")["status"] = {"code": "STATUS_CODE_ERROR"}
    assert [violation.check for violation in check(load(save(flat)))["t"]] == ["false_success"]


def test_spans_of_no_agent_are_refused(save):
    with pytest.raises(UsageError, match="no span is of an agent"):
        load(save([{**span, "attributes": {}} for span in spans(genai)]))


PROGRAM = """
import asyncio, covey
both_under_way = asyncio.Barrier(2)
@covey.tool(side_effecting=True)
async def pay(charge: str) -> str:
    await both_under_way.wait()
    return "paid"
@covey.agent(tools=[pay])
async def payer(ctx, message):
    await ctx.gather(ctx.call(pay, charge="c1"), ctx.call(pay, charge="c2"))
    return "Both are paid."
inner = covey.Group("inner", covey.Pipeline(["payer"]), [payer])
group = covey.Group("outer", covey.Pipeline(["inner"]), [inner])
if __name__ == "__main__":
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export
    provider = TracerProvider()
    provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
    trace.set_tracer_provider(provider)
    asyncio.run(group.run("Pay both."))
"""


@pytest.mark.parametrize("setting", ["1", "content"])
def test_a_live_run_emits_spans_that_read_back(setting, monkeypatch):
    monkeypatch.setenv("COVEY_OTEL", setting)
    Path("program.py").write_text(PROGRAM)
    Path("t.json").write_bytes(subprocess.check_output([sys.executable, "program.py"]))
    suite = load("t.json")
    [case] = suite.cases
    asked = [(e.actor_id, e.target_agent_id) for e in case.events if e.kind == "delegation"]
    assert asked == [("outer", "inner"), ("inner", "payer")]
    assert len({e.depends_on for e in case.events if e.tool_call}) == 1
    assert check(suite) == {case.case_id: []}
    assert ("Both are paid." in Path("t.json").read_text()) == (setting == "content")


def test_the_command_sends_spans_to_a_collector():
    received = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    Path("program.py").write_text(PROGRAM)
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "COVEY_OTEL": "1",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        }
        done = covey_command("run", "program:group", "Pay both.", env=env)
        server.shutdown()
    assert done.returncode == 0 and b"execute_tool pay" in b"".join(received)


def test_a_failed_call_is_no_false_success_where_no_answer_was_recorded(save):
    flat = [span for span in spans(genai) if span["span_id"] in "afg"]
    flat[1] |= {"parent_span_id": "a", "status": {"code": "ERROR"}}
    assert [violation.check for violation in check(load(save(flat)))["t"]] == ["false_success"]
    assert check(load(save(flat[1:]))) == {"t": []}


def test_odd_values_in_a_span_give_no_traceback():
    text = otlp(spans(genai))
    Path("odd.json").write_text(text.replace('"gen_ai.tool.definitions"', "7"))
    assert list(check(load("odd.json"))) == ["t"]
    Path("odd.json").write_text(text.replace('"100"', "1e999"))
    with pytest.raises(UsageError, match="line 1, Number out of range"):
        load("odd.json")


def test_two_tools_of_one_name_are_not_held_to_each_others_schema(save):
    first = [span for span in spans(genai) if span["span_id"] in "abcd"]
    other = {"name": "pay", "parameters": {"properties": {"iban": {}}, "required": ["iban"]}}
    later = {"trace_id": "u", "start_time": 200, "end_time": 201}
    later = first[0] | later | {"attributes": genai("model", "", [other], "No need.")}
    assert check(load(save([*first, later]))) == {"t": [], "u": []}


@pytest.mark.parametrize(
    ("args", "kwargs", "fits"), [([], {"sum": 5}, True), ([5], {}, True), ([], {"sum": "5"}, False)]
)
def test_arguments_recorded_as_a_python_call(save, args, kwargs, fits):
    flat = [span for span in spans(openinference) if span["span_id"] in "abcd"]
    call = {"args": args, "kwargs": kwargs, "sanitize_inputs_outputs": False}
    flat[0]["attributes"]["input.value"] = json.dumps(call)
    assert (check(load(save(flat))) == {"t": []}) == fits
