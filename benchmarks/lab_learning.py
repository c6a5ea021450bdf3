"""Whether learning helps, on seeds not trained on: `python benchmarks/lab_learning.py DIR`.

It trains what DIR does not hold yet. PPO is left out without the marl extra.
"""

import logging
import statistics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from covey.lab import run_benchmark
from covey.lab._study.figures import difference


def trained(method, file, *options):
    if not file.exists():
        command = ["covey", "lab", "train", "--coord-method", method, "--out", str(file.parent)]
        subprocess.run([sys.executable, "-m", *command, *options], check=True)
    return str(file)


def play(method, scale="small_smoke", **params):
    results = run_benchmark(method, scale=scale, episodes=20, seed=1000, params=params)
    return [episode["metrics"] for episode in results["episodes"]]


def released(method, **params):
    return [metrics["throughput"] for metrics in play(method, **params)]


def sharing(**params):
    """Against the same swarm when it does not learn."""
    shared = play("group_evolving_experience_sharing", "small_8", **params)
    alone = released("swarm_reactive", scale="small_8", **params)
    compare(
        f"sharing, and swarm_reactive, in {params['domain_id']}",
        [m["throughput"] for m in shared],
        alone,
    )
    shift = statistics.fmean(m["coordination"]["learning"]["policy_shift"] for m in shared)
    print(f"    {shift:.0%} of its patrols go elsewhere than at first", flush=True)


def compare(label, ours, theirs):
    gain = difference(ours, theirs)
    means = f"{sum(ours) / len(ours):7.1f}{sum(theirs) / len(theirs):7.1f}"
    print(f"{label:48}{means}  {gain.mean:+.1f} ({gain.low:.1f} to {gain.high:.1f})", flush=True)


if __name__ == "__main__":
    logging.getLogger("covey.lab").setLevel(logging.ERROR)
    folder, method = Path(sys.argv[1]), "group_evolving_study"
    best = released(method, checkpoint=trained(method, folder / "evo/best.json"))
    first = released(method, checkpoint=str(folder / "evo/checkpoints/generation_000.json"))
    compare("evolved, and its first generation's best", best, first)
    compare("evolved, and centralized_planner", best, released("centralized_planner"))
    sharing(domain_id="hospital_lab")
    sharing(domain_id="warehouse", horizon_steps=400)
    if find_spec("stable_baselines3"):
        ppo = released("marl_ppo", model_path=trained("marl_ppo", folder / "ppo/model.zip"))
        untrained = trained("marl_ppo", folder / "untrained/model.zip", "--param=timesteps=0")
        compare("PPO, and random", ppo, released("random"))
        compare("PPO, and its untrained policy", ppo, released("marl_ppo", model_path=untrained))
