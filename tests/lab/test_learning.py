"""The machinery of learning. Whether training helps is measured by benchmarks/lab_learning.py."""

import json
from importlib.util import find_spec

import pytest
import typer
from gymnasium.utils.env_checker import check_env
from typer.testing import CliRunner

from covey import UsageError
from covey._cli.commands.lab import register
from covey.lab import CoordinationMethod, load_policy, make_coordination_method, run_benchmark
from covey.lab._learning.ppo_training import Choices
from covey.lab._routers.pibt import Pibt
from covey.lab._scenario import Scenario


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
    assert learning["policy_shift"] > 0.05 > frozen["policy_shift"] == 0
    assert play(method, drop_rate=1)[1]["update_count"] == 0


def test_evolution_is_seeded_logged_and_hashed(tmp_path):
    sizes = {"generations": 2, "population": 4, "episodes": 1, "held_out": 2, "horizon_steps": 60}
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
    assert learning["checkpoint_sha"] == second["best_sha"]
    assert metrics["action_digest"] != play("group_evolving_study")[0]["action_digest"]
    with pytest.raises(UsageError, match="already holds"):
        train("group_evolving_study", tmp_path / "a", **sizes)
    best.write_text(best.read_text().replace('"generation": ', '"generation": 9'))
    with pytest.raises(UsageError, match="does not match its hash"):
        play("group_evolving_study", checkpoint=str(best))


def test_evolution_selects_on_common_seeds_and_judges_on_others(tmp_path):
    sizes = {"generations": 3, "population": 5, "episodes": 2, "held_out": 2}
    train("group_evolving_study", tmp_path, horizon_steps=300, **sizes)
    log = list(map(json.loads, (tmp_path / "mutation_log.jsonl").read_text().splitlines()))
    assert len({str([each["seeds"], each["held_out_seeds"]]) for each in log}) == 1
    assert not {*log[0]["seeds"]} & {*log[0]["held_out_seeds"]}
    best = max(log, key=lambda each: each["held_out_fitness"])
    assert best["checkpoint_sha"] == json.loads((tmp_path / "best.json").read_text())["sha256"]
    params = {"horizon_steps": 300, "checkpoint": str(tmp_path / "best.json")}
    again = [
        run_benchmark("group_evolving_study", seed=seed, params=params)["episodes"][0]["metrics"]
        for seed in best["held_out_seeds"]
    ]
    assert sum(each["throughput"] for each in again) / 2 == best["held_out_fitness"] > 0


def test_a_method_says_what_it_has_learnt():
    class Counting(CoordinationMethod):
        steps = 0

        def propose_actions(self, obs, infos, t):
            self.steps += 1
            return {}

        def get_learning_metadata(self):
            return {"enabled": True, "update_count": self.steps}

    results = run_benchmark(Counting(), params={"horizon_steps": 7})
    assert results["metadata"]["coordination"]["learning"]["update_count"] == 7
    for name, learns in (("group_evolving_experience_sharing", True), ("kernel_pibt", False)):
        results = run_benchmark(method := make_coordination_method(name))
        said = results["metadata"].get("coordination", {}).get("learning")
        assert method.get_learning_metadata() == said and bool(said) == learns


def test_ppos_environment_is_a_gymnasium_one():
    check_env(Choices(Scenario(load_policy(), "small_8", {}), Pibt), skip_render_check=True)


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


def test_a_floor_with_fewer_trays_than_choices_can_be_trained_on(tmp_path):
    (tmp_path / "floors.yaml").write_text(
        "tiny: {domain_id: warehouse, rows: [S....P, '......', '#pppp#']}"
    )
    settings = {"domain_id": "warehouse", "floor": "tiny", "horizon_steps": 60}
    env = Choices(Scenario(load_policy(tmp_path), "small_smoke", settings), Pibt)
    observed, over, moved = env.reset(seed=0)[0], False, 0
    while not over:
        assert env.observation_space.contains(observed)
        observed, reward, over, *_ = env.step(0)
        moved += reward
    assert moved > 0
