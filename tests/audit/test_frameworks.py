"""`covey check` on what real frameworks record of a scripted model's healthy and broken runs.

It needs COVEY_FRAMEWORKS_PYTHON, a Python that has frameworks/requirements.txt. `pytest -s`
prints the tally of each set-up.
"""

import json
import os
import runpy
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from support import covey_command

HERE = Path(__file__).parent / "frameworks"
SCENARIOS = runpy.run_path(HERE / "scenarios.py")["SCENARIOS"]
PYTHON = os.environ.get("COVEY_FRAMEWORKS_PYTHON")
WITH_CONTENT = [
    "pydantic-ai",
    "langgraph-openinference",
    "langgraph-openllmetry",
    "openai-agents",
    "autogen-with-logs",
    "strands",
    "adk",
    "adk-first-schema",
    "openai-sdk-logs",
]
WITHOUT = [f"{name}-no-content" for name in ("pydantic-ai", "openai-agents", "autogen", "adk")]
# This SDK withholds why a tool failed, so a timeout looks like any other failure.
CAUSE_WITHHELD = {("openai-agents", "timeout_then_retry"), ("openai-agents", "retried")}


@pytest.mark.skipif(not PYTHON, reason="COVEY_FRAMEWORKS_PYTHON is not set")
@pytest.mark.parametrize("setup", WITH_CONTENT + WITHOUT)
@pytest.mark.slow
def test_no_healthy_run_fails_and_no_broken_one_passes_in_silence(setup, monkeypatch):
    # The recording needs the SDK's spans. It replaces the SDK's exporter, so none leaves.
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    subprocess.run([PYTHON, HERE / "record.py", ".", setup], check=True, timeout=170)
    Path("rules.toml").write_text('[contract]\norder = [["lookup", "refund", ["charge_id"]]]')
    flags = "--side-effecting", "refund", "--contract", "rules.toml", "--json"
    cases = json.loads(covey_command("check", setup, *flags).stdout)["cases"]
    recorded = sorted(path.stem for path in Path(setup).iterdir())
    assert sorted(Path(case["source"]).stem for case in cases) == recorded
    tally, wrong = Counter(), {}
    for case in cases:
        name = Path(case["source"]).stem
        wanted = SCENARIOS[name].finding
        found = {finding["check"] for finding in case["violations"]}
        unchecked = {rule["check"] for rule in case["coverage"] if rule["state"] == "unchecked"}
        complete = setup in WITH_CONTENT and (setup, name) not in CAUSE_WITHHELD
        tally["healthy" if not wanted else "caught" if found else "unchecked"] += 1
        if found:
            right = found == {wanted}
        elif complete:
            right = not wanted and unchecked <= {"authorization", "schemas"}
        else:
            right = not wanted or wanted in unchecked
        if not right or case["status"] != "completed":
            wrong[name] = case["status"], case["violations"], unchecked
    print(f"\n{setup}: {dict(tally)}")
    assert wrong == {}
