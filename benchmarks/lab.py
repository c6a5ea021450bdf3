"""The lab's speed and its methods' results: `python benchmarks/lab.py [--pogema PYTHON]`.

Speeds are agent-steps per CPU-second for planning and engine together, unsigned, after compilation;
each is the best of three whole episodes. POGEMA needs its own environment, so give its interpreter.
The exit code is 1 if a target is missed.
"""

import argparse
import statistics
import subprocess
import time

from covey.lab import LabEnv, load_policy, make_coordination_method, run_benchmark
from covey.lab._episode import Episode
from covey.lab._layout import Layout
from covey.lab._world import World

POLICY = load_policy()
METHODS = [
    name
    for name, entry in POLICY.methods.items()
    if entry.coordination_class not in ("control", "llm", "learning")
    and name != "all_seeing_planner"
]
POGEMA = """
import time
from pogema import GridConfig, pogema_v0
config = GridConfig(num_agents=200, size=32, density=0.2, seed=0, on_target="restart",
                    max_episode_steps=300)
env, best = pogema_v0(config), 0
for _ in range(3):
    env.reset()
    actions = [env.sample_actions() for _ in range(300)]
    started = time.process_time()
    for joint in actions:
        env.step(joint)
    best = max(best, 200 * 300 / (time.process_time() - started))
print(best)
"""
missed = []


def hold(met, target):
    if not met:
        missed.append(target)


def has_solver(method):
    kernel = POLICY.methods[method].kernel
    return kernel is not None and kernel.scheduler == "rolling_horizon"


def array_speed(method, scale, repeats=3):
    layout, best = Layout(POLICY, POLICY.scale(scale)), 0
    for seed in range(repeats):
        episode = Episode(World(layout, seed), make_coordination_method(method))
        episode.step()
        started = time.process_time()
        world = episode.run()
        best = max(best, len(world.agents) * (world.now - 1) / (time.process_time() - started))
    return best


def dict_speed(steps=300):
    env, method = LabEnv("corridor_heavy"), make_coordination_method("kernel_pibt")
    obs, infos = env.reset(seed=0)
    method.reset(0, env.policy, env.scale_config)
    started = time.process_time()
    for t in range(steps):
        obs, _, _, _, infos = env.step(dict(method.propose_actions(obs, infos, t)))
    return len(env.possible_agents) * steps / (time.process_time() - started)


def speeds(pogema):
    peer = None
    if pogema:
        peer = float(subprocess.run([pogema, "-c", POGEMA], capture_output=True, check=True).stdout)
        print(f"{'POGEMA, environment alone':32}{peer:12,.0f}")
    at_200 = {}
    for method in METHODS:
        speed = at_200[method] = array_speed(
            method, "corridor_heavy", 1 if has_solver(method) else 3
        )
        print(f"{method:32}{speed:12,.0f}" + (f"{speed / peer:8.1f} x POGEMA" if peer else ""))
        least = 700_000 if method == "kernel_pibt" else 0 if has_solver(method) else 140_000
        hold(speed >= least, f"{method}: {least:,} agent-steps a second")
        if peer and method == "kernel_pibt":
            hold(speed >= 6 * peer, "kernel_pibt: 6 times POGEMA")
    print(f"{'kernel_pibt, dict path':32}{dict_speed():12,.0f}")
    for method in sorted({"kernel_pibt", "gossip_consensus"} & {*METHODS}):
        ratio = at_200[method] / array_speed(method, "campus", repeats=1)
        print(f"{method}: an agent-step at campus costs {ratio:.2f} times one at 200 agents")
        hold(ratio <= 3, f"{method}: within three times at campus")


def share_released(episodes):
    return statistics.mean(each["throughput"] / each["arrivals"] for each in episodes)


def results(scale, episodes):
    print(f"\n{scale}: share of arrivals released (mean of {episodes}), least in a last quarter")
    shares, digests = {}, set()
    for method in ["random", *METHODS]:
        run = run_benchmark(method, scale=scale, episodes=episodes, seed=42)
        metrics = [episode["metrics"] for episode in run["episodes"]]
        shares[method] = share_released(metrics)
        late = min(m["released_in_last_quarter"] for m in metrics)
        print(f"{method:32}{shares[method]:6.1%}{late:7}", flush=True)
        if method != "random":
            hold(shares[method] > shares["random"] and late > 0, f"{method} works at {scale}")
        if not method.endswith("_shielded"):
            digests.add(metrics[0]["action_digest"])
    if scale == "corridor_heavy" and "kernel_auction_whca_shielded" in METHODS:
        best, weakest = max(shares.values()), min(shares[method] for method in METHODS)
        hold(len(digests) == len(METHODS), "all digests differ")
        hold(best >= 0.7 and weakest <= 0.75 * best, "the best is 70%, and the weakest 3/4 of it")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pogema", help="a Python that has POGEMA installed")
    parser.add_argument("--scales", nargs="*", default=list(POLICY.scales))
    parser.add_argument("--methods", nargs="+", default=METHODS)
    options = parser.parse_args()
    METHODS = options.methods
    speeds(options.pogema)
    for scale in options.scales:
        results(scale, episodes=1 if scale == "campus" else 3)
    raise SystemExit("\n".join(f"MISSED: {target}" for target in missed) or None)
