"""The machinery of learning. Whether training helps is measured by benchmarks/lab_learning.py."""

import json
from importlib.util import find_spec

import pytest
import typer
from typer.testing import CliRunner

from covey import UsageError
from covey._cli.commands.lab import register
from covey.lab import run_benchmark


def train(method, out, **params):
    register(app := typer.Typer())
    knobs = [f"--param={name}={value}" for name, value in params.items()]
    arguments = ["lab", "train", "--coord-method", method, "--out", str(out), *knobs]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def play(method, **params):
    results = run_benchmark(method, scale="small_8", params={"horizon_steps": 300} | params)
    return results["episodes"][0]["metrics"], results["metadata"]["coordination"]["learning"]


def test_shared_experience_changes_what_agents_do():
    method = "group_evolving_experience_sharing"
    (learnt, learning), (fixed, frozen) = play(method), play(method, learning_rate=0)
    assert learnt["action_digest"] != fixed["action_digest"]
    assert learning["update_count"] and learning["checkpoint_sha"] != frozen["checkpoint_sha"]
    assert play(method, drop_rate=1)[1]["update_count"] == 0


def test_evolution_is_seeded_logged_and_hashed(tmp_path):
    sizes = {"generations": 2, "population": 4, "episodes": 1, "horizon_steps": 60}
    for name in "ab":
        train("group_evolving_study", tmp_path / name, **sizes)
    log, again = ((tmp_path / name / "mutation_log.jsonl").read_text() for name in "ab")
    assert log == again
    first, second = map(json.loads, log.splitlines())
    assert second["genomes"][:2] == [first["genomes"][n] for n in first["selected"]]
    for genome, child in zip(second["genomes"][2:], first["children"], strict=True):
        for gene, parent in child["inherited_from"].items():
            inherited = first["genomes"][parent][gene] + child["mutations"].get(gene, 0)
            assert parent in first["selected"] and genome[gene] == pytest.approx(inherited)

    best = tmp_path / "a" / "best.json"
    metrics, learning = play("group_evolving_study", checkpoint=str(best))
    assert learning["checkpoint_sha"] == second["checkpoint_sha"]
    assert metrics["action_digest"] != play("group_evolving_study")[0]["action_digest"]
    with pytest.raises(UsageError, match="already holds"):
        train("group_evolving_study", tmp_path / "a", **sizes)
    best.write_text(best.read_text().replace('"generation": 1', '"generation": 9'))
    with pytest.raises(UsageError, match="does not match its hash"):
        play("group_evolving_study", checkpoint=str(best))


@pytest.mark.skipif(bool(find_spec("stable_baselines3")), reason="the marl extra is installed")
def test_ppo_names_its_extra(tmp_path):
    with pytest.raises(UsageError, match='needs the "marl" extra'):
        run_benchmark("marl_ppo")
    with pytest.raises(UsageError, match='needs the "marl" extra'):
        train("marl_ppo", tmp_path)


@pytest.mark.skipif(not find_spec("stable_baselines3"), reason="it needs the marl extra")
def test_a_saved_ppo_policy_is_loaded_by_path(tmp_path):
    train("marl_ppo", tmp_path, timesteps=0)
    first, second = (play("marl_ppo", model_path=str(tmp_path / "model.zip"))[0] for _ in "ab")
    assert first["log_head"] == second["log_head"]
    with pytest.raises(UsageError, match="not a model"):
        play("marl_ppo", model_path=str(tmp_path / "training.json"))
