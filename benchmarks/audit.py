"""covey's audit beside Mendmark's, on the same suites and the same evaluator.

    python -m venv /tmp/mendmark && /tmp/mendmark/bin/pip install mendmark-evals
    python benchmarks/audit.py --mendmark /tmp/mendmark/bin/python

CPU and memory are those of the auditing process alone, start-up included. covey has its default
flags. Mendmark is tried with its own, and again with a batch size if it refuses. The ratio is given
to the run that finishes, and to the lesser of its two times.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

# Runs a package's command in this process, and writes down what the process alone has used.
MEASURED = """
import json, resource, sys
from importlib.metadata import entry_points
[command] = entry_points(group="console_scripts", name=sys.argv.pop(1))
try:
    sys.exit(command.load()())
finally:
    used = resource.getrusage(resource.RUSAGE_SELF)
    # ru_maxrss would count the memory of the process that started this one.
    [peak] = [line for line in open("/proc/self/status") if line.startswith("VmHWM")]
    with open("used.json", "w") as file:
        json.dump([used.ru_utime + used.ru_stime, int(peak.split()[1]) / 1024], file)
"""

EVALUATOR = """
import sys, msgspec
class Case(msgspec.Struct):
    actual_output: str
    expected_output: str
class Evaluation(msgspec.Struct):
    evaluation_id: str
    case: Case
class Request(msgspec.Struct):
    schema_version: str
    evaluations: list[Evaluation]
request = msgspec.json.decode(sys.stdin.buffer.read(), type=Request)
evaluations = [
    {
        "evaluation_id": each.evaluation_id,
        "results": [{"name": "answer", "passed": case.actual_output == case.expected_output}],
    }
    for each in request.evaluations
    for case in [each.case]
]
response = {"schema_version": request.schema_version, "evaluations": evaluations}
sys.stdout.buffer.write(msgspec.json.encode(response))
"""

WORKERS = [f"worker-{n}" for n in range(8)]


def make_case(name, size, golden):
    """A lead hands out records to look up, each in three events, and joins the results."""
    events = []

    def add(event_id, kind, actor, target, after, **more):
        event = {"event_id": event_id, "kind": kind, "actor_id": actor, "depends_on": after}
        events.append({**event, "target_agent_id": target, **more})

    branches = range((size - 1) // 3)
    for n in branches:
        worker, request = WORKERS[n % len(WORKERS)], {"request_id": f"request-{n}"}
        call = {"name": "lookup", "input_parameters": {"record_id": f"r{n}"}, "output": {"n": n}}
        add(f"ask{n}", "delegation", "lead", worker, [], payload={**request, "task": f"Find r{n}."})
        add(f"call{n}", "tool_call", worker, None, [f"ask{n}"], tool_call=call)
        add(f"reply{n}", "agent_result", worker, "lead", [f"call{n}"], payload=request)
    add("join", "message", "lead", None, [f"reply{n}" for n in branches])
    while len(events) < size:
        n = len(events)
        add(
            f"save{n}",
            "state_update",
            "lead",
            None,
            [events[-1]["event_id"]],
            payload={"revision": n},
        )
    used = WORKERS[: len(branches)]
    return {
        "case_id": name,
        "input": "Look up every record.",
        "actual_output": "All are found.",
        "expected_output": "All are found.",
        "root_agent_id": "lead",
        "agents": [
            {"agent_id": "lead"},
            *({"agent_id": w, "allowed_tools": ["lookup"]} for w in used),
        ],
        "events": events,
        "expected_events": events if golden else [],
    }


def make_suite(cases, size, golden):
    schema = {"properties": {"record_id": {"type": "string"}}, "required": ["record_id"]}
    return {
        "schema_version": "2.0",
        "tools": [{"name": "lookup", "input_schema": schema}],
        "cases": [make_case(f"case-{n}", size, golden) for n in range(cases)],
    }


def keep_bytecode(folder):
    """Let the programs keep their bytecode there. Each is then run once before it is measured.

    pip compiles what it installs, but uv and a checkout do not. With PYTHONDONTWRITEBYTECODE set,
    a program would compile itself and its libraries in every run.
    """
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")


def measure(label, python, program, folder, *flags):
    report = folder / "mendmark-report.json"
    report.unlink(missing_ok=True)
    command = [python, "-c", MEASURED, program, "audit-json", "suite.json", *flags]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    cpu, megabytes = json.loads((folder / "used.json").read_text())
    mutations = json.loads(report.read_text())["mutations"] if report.exists() else None
    statuses = mutations and {each["mutant_id"]: each["status"] for each in mutations}
    outcome = "refused"
    if statuses:
        outcome = f"{list(statuses.values()).count('killed'):,} of {len(statuses):,} killed"
    print(f"  {label:<28}{cpu:7.2f} s {megabytes:7.0f} MB  {outcome}", flush=True)
    return cpu, statuses


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mendmark", help="A Python that has mendmark-evals.")
    peer = parser.parse_args().mendmark
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "evaluator.py").write_text(EVALUATOR)
        evaluator = "--evaluator-command", shlex.join([sys.executable, "evaluator.py"])
        keep_bytecode(folder)
        print("A first run, which compiles")
        (folder / "suite.json").write_text(json.dumps(make_suite(1, 10, golden=True)))
        measure("covey", sys.executable, "covey", folder, *evaluator)
        if peer:
            measure("Mendmark", peer, "mendmark", folder, *evaluator)
        for cases, size, batch in ((1, 300, 100), (1000, 10, 5000)):
            print(f"{cases:,} x {size} events, an answer-only evaluator")
            (folder / "suite.json").write_text(json.dumps(make_suite(cases, size, golden=True)))
            ours, statuses = measure("covey", sys.executable, "covey", folder, *evaluator)
            if peer is None:
                continue
            theirs, same = measure("Mendmark", peer, "mendmark", folder, *evaluator)
            finished = theirs
            if same is None:
                flags = *evaluator, "--evaluator-batch-size", str(batch)
                label = f"Mendmark, batches of {batch}"
                finished, same = measure(label, peer, "mendmark", folder, *flags)
            print(
                f"  CPU ratio {ours / finished:.3f}, or {ours / min(theirs, finished):.3f} to the "
                f"lesser time; same ids and verdicts: {same == statuses}"
            )
        for golden in (False, True):
            print(
                f"1 x 1,000 events, the built-in checks, {'with' if golden else 'no'} golden graph"
            )
            (folder / "suite.json").write_text(json.dumps(make_suite(1, 1000, golden)))
            measure("covey", sys.executable, "covey", folder)


if __name__ == "__main__":
    main()
