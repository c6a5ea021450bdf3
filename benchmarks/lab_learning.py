"""Whether learning helps, on seeds not trained on: `python benchmarks/lab_learning.py DIR`.

It trains what DIR does not hold yet. PPO is left out without the marl extra.
"""

import json
import logging
import statistics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec

from covey.lab import run_benchmark
from covey.lab._learning.weighted import Checkpoint
from covey.lab._study.figures import difference


def trained(method, file, *options):
    if not file.exists():
        command = ["covey", "lab", "train", "--coord-method", method, "--out", str(file.parent)]
        subprocess.run([sys.executable, "-m", *command, *options], check=True)
    return str(file)


def released(method, scale="small_smoke", **params):
    results = run_benchmark(method, scale=scale, episodes=20, seed=1000, params=params)
    return [episode["metrics"]["throughput"] for episode in results["episodes"]]


def first_generation(folder):
    """For each seed, the mean over all of its genomes."""
    genomes = json.loads((folder / "mutation_log.jsonl").read_text().splitlines()[0])["genomes"]
    file, played = folder / "founder.json", []
    for weights in genomes:
        file.write_bytes(msgspec.json.encode(Checkpoint(generation=0, weights=weights).sealed()))
        played.append(released("group_evolving_study", checkpoint=str(file)))
    return [statistics.fmean(counts) for counts in zip(*played, strict=True)]


def compare(label, ours, theirs):
    gain = difference(ours, theirs)
    means = f"{sum(ours) / len(ours):7.1f}{sum(theirs) / len(theirs):7.1f}"
    print(f"{label:44}{means}  {gain.mean:+.1f} ({gain.low:.1f} to {gain.high:.1f})", flush=True)


if __name__ == "__main__":
    logging.getLogger("covey.lab").setLevel(logging.ERROR)
    folder, method = Path(sys.argv[1]), "group_evolving_study"
    best = released(method, checkpoint=trained(method, folder / "evo/best.json"))
    first = released(method, checkpoint=str(folder / "evo/checkpoints/generation_000.json"))
    compare("evolved, and its first generation's mean", best, first_generation(folder / "evo"))
    compare("evolved, and its first generation's best", best, first)
    compare("evolved, and centralized_planner", best, released("centralized_planner"))
    sharing = released("group_evolving_experience_sharing", "small_8")
    compare(
        "sharing, and swarm_reactive, at small_8", sharing, released("swarm_reactive", "small_8")
    )
    if find_spec("stable_baselines3"):
        ppo = released("marl_ppo", model_path=trained("marl_ppo", folder / "ppo/model.zip"))
        untrained = trained("marl_ppo", folder / "untrained/model.zip", "--param=timesteps=0")
        compare("PPO, and random", ppo, released("random"))
        compare("PPO, and its untrained policy", ppo, released("marl_ppo", model_path=untrained))
