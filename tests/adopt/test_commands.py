"""The commands on a module that has only another framework's agent, and no word of covey."""

import json
import os
import shlex
import subprocess
import sys
import urllib.request

import pytest
from ports import free_port
from support import covey_command, wait_until

REFUND = '''
import os, signal
from pathlib import Path

def refund(charge_id: str) -> str:
    """Pay a charge back."""
    with Path("refunds.txt").open("a") as ledger:
        print(charge_id, file=ledger)
    if "DIE" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return "Refunded."
'''
AGENTS = {
    "pydantic_ai": "from pydantic_ai import Agent\nagent = Agent('openai:gpt-4o', tools=[refund])",
    "langgraph": "from langchain.agents import create_agent\n"
    "agent = create_agent('openai:gpt-4o', [refund])",
    "openai_agents": "from agents import Agent, function_tool\n"
    "agent = Agent('desk', tools=[function_tool(refund)])",
}
SCRIPT = [{"calls": [("refund", {"charge_id": "ch_1"})]}, {"text": "It is paid."}]
EFFECT = ["--side-effecting", "refund"]


@pytest.fixture(autouse=True)
def provider(server, monkeypatch):
    server.replies[:] = SCRIPT
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


def write(folder, framework):
    (folder / "desk.py").write_text(f"{REFUND}\n{AGENTS[framework]}\n")


@pytest.mark.parametrize("framework", AGENTS)
@pytest.mark.slow
def test_with_no_key_the_fault_is_found_and_replayed_in_another_process(
    framework, server, tmp_path, monkeypatch
):
    write(tmp_path, framework)
    monkeypatch.delenv("OPENAI_API_KEY")
    options = [*EFFECT, "--unprotected", "--seeds", "10", "--json"]
    found = covey_command("sim", "desk:agent", "Refund ch_1", *options, cwd=tmp_path)
    (failure,) = json.loads(found.stdout)["failures"]
    assert (found.returncode, failure["check"]) == (1, "double_effect")
    again = covey_command(*shlex.split(failure["replay_command"])[1:], cwd=tmp_path)
    assert again.returncode == 1 and all(line in again.stdout for line in failure["story"][:2])
    assert not server.connections and not (tmp_path / "refunds.txt").exists()


@pytest.mark.slow
def test_a_simulation_and_its_replay_are_given_deps(tmp_path):
    write(tmp_path, "pydantic_ai")
    with (tmp_path / "desk.py").open("a") as module:
        module.write("agent.instructions(lambda ctx: ctx.deps['shop'])\nDEPS = {'shop': 'Toys'}\n")
    options = [*EFFECT, "--unprotected", "--seeds", "10", "--json", "--deps", "desk:DEPS"]
    found = covey_command("sim", "desk:agent", "Refund ch_1", *options, cwd=tmp_path)
    (failure,) = json.loads(found.stdout)["failures"]
    again = covey_command(*shlex.split(failure["replay_command"])[1:], cwd=tmp_path)
    assert failure["check"] == "double_effect" and "double_effect" in again.stdout


@pytest.mark.slow
def test_seeds_give_the_same_runs_in_other_processes(server, tmp_path):
    write(tmp_path, "langgraph")
    command = ["sim", "desk:agent", "Refund ch_1", *EFFECT, "--seeds", "20", "--json", "--jobs"]
    here, there = (json.loads(covey_command(*command, n, cwd=tmp_path).stdout) for n in "12")
    assert here["digest"] == there["digest"] and not here["failures"]


@pytest.mark.slow
def test_a_killed_run_is_resumed_without_naming_its_side_effects_again(server, tmp_path):
    write(tmp_path, "openai_agents")
    run = ["run", "desk:agent", "Refund ch_1", *EFFECT, "--run-id", "r"]
    assert covey_command(*run, cwd=tmp_path, env={"DIE": "1"}).returncode == -9
    resumed = covey_command("runs", "resume", "r", "--json", cwd=tmp_path)
    (doubt,) = json.loads(resumed.stdout)["pending"]
    done = covey_command("runs", "resolve", "r", doubt["id"], "--done", cwd=tmp_path)
    assert (done.returncode, "It is paid." in done.stdout) == (0, True), done.stderr
    assert ((tmp_path / "refunds.txt").read_text(), len(server.requests)) == ("ch_1\n", 2)


@pytest.mark.slow
def test_it_is_served(server, tmp_path):
    write(tmp_path, "pydantic_ai")
    port = free_port()
    command = [sys.executable, "-m", "covey", "serve", "desk:agent", *EFFECT, "--port", str(port)]
    body = json.dumps({"group": "agent", "message": "Refund ch_1"}).encode()
    url, answers = f"http://127.0.0.1:{port}/runs?wait=true", []

    def post():
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        try:
            answers.append(json.load(urllib.request.urlopen(request)))
        except urllib.error.URLError as error:
            assert isinstance(error.reason, ConnectionRefusedError), error
        return answers

    with subprocess.Popen(command, cwd=tmp_path, env=os.environ) as process:
        try:
            wait_until(post)
        finally:
            process.kill()
    assert answers[0]["output"] == "It is paid."


def test_it_is_a_member_in_covey_toml(server, tmp_path, tmp_path_factory):
    write(tmp_path, "pydantic_ai")
    (tmp_path / "covey.toml").write_text("""
[[agents]]
name = "desk"
adopt = "desk:agent"
side_effecting = ["refund"]
options = { refund = { approval = true } }

[[groups]]
name = "support"
pattern = { type = "pipeline", stages = ["desk"] }
members = [{ name = "desk" }]
""")
    ran = covey_command("run", "support", "Refund ch_1", "--json", cwd=tmp_path)
    assert ran.stdout, ran.stderr
    assert [each["kind"] for each in json.loads(ran.stdout)["pending"]] == ["approval"]
    refused = covey_command("run", "support", "Refund ch_1", *EFFECT, cwd=tmp_path)
    assert (refused.returncode, "module:name" in refused.stderr) == (2, True)
    # Exported, it takes no model from the top of the file, and so still loads.
    config, elsewhere = tmp_path / "covey.toml", tmp_path_factory.mktemp("elsewhere")
    config.write_text('model = "ollama:qwen3"\n' + config.read_text())
    covey_command("group", "export", "support", "-o", elsewhere / "g.toml", cwd=tmp_path)
    made = covey_command("group", "create", "--from", "g.toml", cwd=elsewhere)
    assert made.returncode == 0, made.stderr


@pytest.mark.slow
def test_it_is_said_when_no_side_effect_is_named(server, tmp_path):
    write(tmp_path, "pydantic_ai")
    ran = covey_command("run", "desk:agent", "Refund ch_1", cwd=tmp_path)
    assert ran.returncode == 0
    assert "tools again: refund. Name each" in " ".join(ran.stderr.split())
