import json
from pathlib import Path

import typer
from support import covey_command
from typer.testing import CliRunner

from covey._cli.commands.lab import register
from covey.lab import run_benchmark

OWN = """
from covey.lab import CoordinationMethod

class Pace(CoordinationMethod):
    def __init__(self, way=0):
        self.way = way

    def propose_actions(self, obs, infos, t):
        return {agent: {"action_index": 3, "args": {"target": self.way}} for agent in obs}
"""


def lab_command(*arguments):
    """In this process, since a new one spends seconds loading numba."""
    register(app := typer.Typer())
    done = CliRunner().invoke(app, ["lab", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


def test_another_process_gives_the_same_episodes(tmp_path):
    method, params = "kernel_scheduler_or_whca", {"allocator": "auction", "horizon_steps": 400}
    done = covey_command(
        *("lab", "run-benchmark", "--task", "coord_scale", "--coord-method", method),
        *("--scale", "small_8", "--episodes", 2, "--seed", 7, "--out", "r.json", "--with-log"),
        *(f"--param={name}={value}" for name, value in params.items()),
        cwd=tmp_path,
        env={"PYTHONHASHSEED": "123"},
    )
    assert (done.returncode, done.stderr) == (0, "")
    theirs = json.loads((tmp_path / "r.json").read_text())
    assert (theirs["schema_version"], theirs["seeds"], theirs["config"]["num_agents"]) == (
        "0.2",
        [7, 8],
        8,
    )
    ours = run_benchmark(method, scale="small_8", seed=8, params=params)["episodes"][0]["metrics"]
    first, second = theirs["episodes"]
    assert (
        first["metrics"]["action_digest"]
        != second["metrics"]["action_digest"]
        == ours["action_digest"]
    )
    assert second["log"][-1]["hash"] == ours["log_head"]
    assert second["log"][5]["decision"]["type"] == "COORD_DECISION"


def test_a_users_method_plugs_in_by_reference_and_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "pacing.py").write_text(OWN)
    arguments = "--coord-method", "pacing:Pace", "--param", "way=2", "--json"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    printed = json.loads(lab_command("run-benchmark", *arguments))
    assert printed["episodes"][0]["metrics"]["blocked_by_reason_code"]["NO_WAY"] > 0

    installed = tmp_path / "pacing-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: pacing\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[covey.lab.methods]\npace = pacing:Pace\n")
    assert run_benchmark("pace", params={"way": 2})["episodes"] == printed["episodes"]


def test_route_writes_paths_and_goals(tmp_path):
    (tmp_path / "m.map").write_bytes(
        b"\xef\xbb\xbftype octile\r\nheight 2\r\nwidth 3\r\nmap\r\n...\r\n...\r\n"
    )
    said = lab_command(
        "route", tmp_path / "m.map", "--agents=2", "--steps=9", "--out", tmp_path / "r"
    )
    results = json.loads((tmp_path / "r").read_text())
    assert said.startswith(f"{results['goals_reached']} goals reached")
    assert [len(path) for path in results["paths"]] == [10, 10]


def test_the_built_in_policy_is_valid():
    said = lab_command("validate-policy")
    assert said.startswith("The policy is valid.")
    assert "study_id: Benchmark card" in Path(said.split("spec is ")[1].strip()).read_text()
