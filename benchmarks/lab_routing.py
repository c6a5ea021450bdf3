"""The guided router beside PIBT: `python benchmarks/lab_routing.py random-32-32-20.map`.

Parameters are the defaults, and the tests' validator checks every path. The generated maps have
agents on two fifths of their cells. The router was tuned on the MovingAI map with other goals, and
on generated maps with seeds below 3000. The maps here were first generated after it was frozen. The
exit code is 1 if a target is missed.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from lab_maps import MAKERS

from covey.lab._lifelong import route_lifelong
from covey.lab._maps import largest_region, read_map

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from route_validator import faults

MAP_SEEDS, RUN_SEEDS, STEPS = range(3001, 3006), range(3), 1000
missed = []


def hold(met, target):
    if not met:
        missed.append(target)


def play(path, router, agents, seed):
    """Goals a step, and CPU milliseconds a step."""
    started = time.process_time()
    results = route_lifelong(path, agents=agents, steps=STEPS, router=router, seed=seed, params={})
    cost = 1000 * (time.process_time() - started) / STEPS
    found = faults(read_map(path), results)
    hold(
        not found and not results["refused_moves"], f"{router} on {path.name}: valid paths {found}"
    )
    return results["goals_reached"] / STEPS, cost


def published_map(path):
    print(f"{path.name}, 400 agents, {STEPS} steps, seeds 0 to 4: goals a step")
    for router in ("pibt", "guided"):
        goals, costs = zip(*(play(path, router, 400, seed) for seed in range(5)), strict=True)
        mean, each = statistics.mean(goals), " ".join(f"{rate:.2f}" for rate in goals)
        print(f"{router:10}{mean:6.2f}  ({each})  {min(costs):.1f} CPU ms a step", flush=True)
        hold(router != "guided" or mean >= 7.8, "guided: 7.8 goals a step")


def generated_maps(folder):
    print(
        "\nMap, agents, mean goals a step for pibt and guided, their ratio, and each seed's ratio"
    )
    for make in MAKERS:
        for map_seed in MAP_SEEDS:
            rows, path = make(map_seed), folder / f"{make.__name__}-{map_seed}.map"
            head = ["type octile", f"height {len(rows)}", f"width {len(rows[0])}", "map"]
            path.write_text("\n".join([*head, *rows]))
            agents = int(0.4 * largest_region(read_map(path)).sum())
            runs = [
                [play(path, router, agents, seed)[0] for router in ("pibt", "guided")]
                for seed in RUN_SEEDS
            ]
            plain, guided = map(statistics.mean, zip(*runs, strict=True))
            each = " ".join(f"{ours / theirs:.2f}" for theirs, ours in runs)
            print(
                f"{path.stem:16}{agents:5}{plain:7.2f}{guided:7.2f}{guided / plain:7.2f}  ({each})",
                flush=True,
            )
            hold(guided >= 1.1 * plain, f"guided: 1.1 times pibt on {path.stem}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    published_map(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as folder:
        generated_maps(Path(folder))
    raise SystemExit("\n".join(f"MISSED: {target}" for target in missed) or None)
