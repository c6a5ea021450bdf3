"""How the CPU time and the memory of `covey check` grow from 10,000 spans to 100,000.

    python benchmarks/check.py

Each file is one OTLP request, as a collector's export would be, with content in every span. The
figures are those of the whole process, and are given again without the time that it takes to start.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from audit import MEASURED, keep_bytecode

SCHEMA = {"type": "object", "properties": {"charge_id": {"type": "string"}}}
TOOLS = json.dumps([{"name": name, "parameters": SCHEMA} for name in ("lookup", "refund")])
SPANS_PER_TASK = 10


def said(role, **part):
    return json.dumps([{"role": role, "parts": [part]}])


def task(number, trace, session):
    """A desk asks billing, who looks a charge up and refunds it. One refund in ten is retried."""
    spans, charge = [], json.dumps({"charge_id": f"ch_{number}"})

    def add(parent, start, end, operation, attributes, failed=False):
        attributes = {"gen_ai.operation.name": operation, **attributes}
        spans.append(
            {
                "traceId": f"{trace + 1:032x}",
                "spanId": f"{number * SPANS_PER_TASK + len(spans) + 1:016x}",
                "parentSpanId": parent,
                "name": operation,
                "startTimeUnixNano": str(10**18 + 100 * number + start),
                "endTimeUnixNano": str(10**18 + 100 * number + end),
                "attributes": [
                    {"key": k, "value": {"stringValue": v}} for k, v in attributes.items()
                ],
                "status": {"code": 2, "message": "gateway 503"} if failed else {},
            }
        )
        return spans[-1]["spanId"]

    def agent(name, parent, start, end):
        attributes = {
            "gen_ai.agent.name": name,
            "gen_ai.conversation.id": f"session-{session}",
            "gen_ai.input.messages": said("user", type="text", content=f"Refund ch_{number}."),
            "gen_ai.output.messages": said("assistant", type="text", content="It is refunded."),
        }
        return add(parent, start, end, "invoke_agent", attributes)

    billing = agent("billing", agent("desk", "", 0, 99), 1, 98)
    retried = number % 10 == 0
    for step, name in enumerate(("lookup", "lookup", "refund" if retried else "lookup", "refund")):
        call_id, at = f"call_{number}_{step}", 10 + 20 * step
        reply = said("assistant", type="tool_call", id=call_id, name=name, arguments=charge)
        add(
            billing,
            at,
            at + 5,
            "chat",
            {"gen_ai.output.messages": reply, "gen_ai.tool.definitions": TOOLS},
        )
        call = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
        call |= {"gen_ai.tool.call.arguments": charge, "gen_ai.tool.call.result": "ok"}
        add(billing, at + 6, at + 9, "execute_tool", call, failed=retried and step == 2)
    return spans


# For a task's number, its trace and its session.
SHAPES = {
    "a run for each 10 spans": lambda n: (n, n),
    "sessions of 1,000 spans": lambda n: (n, n // 100),
    "one trace": lambda n: (0, 0),
}


def measure(folder, spans, shape):
    tasks = range(spans // SPANS_PER_TASK)
    listed = [span for number in tasks for span in task(number, *shape(number))]
    file = folder / "spans.json"
    file.write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": listed}]}]}))
    (folder / "rules.toml").write_text('[contract]\norder = [["lookup", "refund", ["charge_id"]]]')
    flags = "--side-effecting", "refund", "--contract", "rules.toml", "--strict"
    command = [sys.executable, "-c", MEASURED, "covey", "check", file.name, *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode or f"{4 * len(tasks):,} calls" not in done.stdout:
        sys.exit(done.stdout + done.stderr)
    cpu, megabytes = json.loads((folder / "used.json").read_text())
    return cpu, megabytes, file.stat().st_size / 1e6


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        keep_bytecode(folder)
        start = min(measure(folder, SPANS_PER_TASK, SHAPES["one trace"])[0] for _ in range(3))
        for name, shape in SHAPES.items():
            small, _, _ = measure(folder, 10_000, shape)
            large, megabytes, size = measure(folder, 100_000, shape)
            print(
                f"{name:<26}{small:6.2f} s, then {large:6.2f} s and {megabytes:.0f} MB for a file "
                f"of {size:.0f} MB. Ratio {large / small:.1f}; without start-up "
                f"{(large - start) / (small - start):.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
