"""The failure detector's figures: `python benchmarks/liveness.py`."""

import asyncio
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import covey
from covey.liveness import PhiAccrual, run_scenario
from covey.testing import VirtualClock

STEADY = [{"uniform": [10, 20]}]
NETWORKS = {
    "steady": ([STEADY] * 2, 0),
    "5% loss": ([STEADY] * 2, 0.05),
    "heavy tails": ([[{"uniform": [10, 16], "tail_scale": 3}]] * 2, 0),
    "one quick peer, one slow": ([[{"uniform": [4, 6]}], [{"uniform": [40, 80]}]], 0),
    "slows to a quarter half way": ([[*STEADY, {"uniform": [40, 80], "start": 50_000}]] * 2, 0),
}


def scenario(folder, paces, loss, duration, period):
    chance = random.Random(0)

    def outages():
        starts = (start + chance.uniform(0, 100) for start in range(period, duration - 600, period))
        return [[start, start + 400] for start in starts]

    peers = [{"name": f"p{n}", "heartbeats": p, "outages": outages()} for n, p in enumerate(paces)]
    data = {"duration": duration, "loss": loss, "latency": 0.1, "max_detection": 400}
    path = Path(folder, "scenario.yaml")
    path.write_text(json.dumps({**data, "peers": peers}))  # JSON is YAML too
    return path


def shortest_timeout(path, mistakes, probes):
    """With hindsight: the least whole timeout that makes no more mistakes."""
    low, high, best = 1, 390, None
    while low <= high:
        timeout = (low + high) // 2
        report = run_scenario(path, detector="fixed", settings={"timeout": timeout}, probes=probes)
        if report.mistakes <= mistakes:
            best, high = (timeout, report), timeout - 1
        else:
            low = timeout + 1
    return best


def probes_sent(report):
    return sum(peer.probes for peer in report.peers) / report.heartbeats


def against_fixed(folder):
    print("network | phi, 3 probes | best fixed timeout | best fixed timeout, 3 probes")
    for name, (paces, loss) in NETWORKS.items():
        path = scenario(folder, paces, loss, 100_000, 5000)
        phi = run_scenario(path, probes=3)
        cells = [f"{phi.mean_detection_time:.0f} s, {phi.mistakes} false, {probes_sent(phi):.2f}"]
        for probes in (0, 3):
            timeout, fixed = shortest_timeout(path, phi.mistakes, probes)
            cells.append(f"{fixed.mean_detection_time:.0f} s ({timeout}), {probes_sent(fixed):.2f}")
        print(name, *cells, sep=" | ", flush=True)


def under_loss(folder):
    path = scenario(folder, [STEADY] * 4, 0.05, 4_200_000, 20_000)
    report = run_scenario(path, probes=3)
    print(
        f"5% loss, 3 probes: {report.mistakes} false verdicts in {report.heartbeats:,} heartbeats; "
        f"detection in {report.mean_detection_time:.1f} s on average"
    )


def crashing_assignee(seed, liveness):
    """A job of 60 steps with two payments. The winner dies at a random step; so may the next."""
    chance, paid = random.Random(seed), []

    @covey.tool(side_effecting=True)
    def pay(step: int) -> None:
        paid.append(step)

    def worker(name, dies_at):
        async def work(ctx, message):
            for step in range(60):
                await asyncio.sleep(1e9 if step == dies_at else chance.uniform(0.5, 1.5))
                ctx.progress()
                if step in (15, 45):
                    await ctx.call(pay, step=step)

        return covey.agent(work, name=name, tools=[pay])

    deaths = [chance.randrange(60), chance.randrange(600), None]
    members = [worker(name, step) for name, step in zip("abc", deaths, strict=True)]
    clock = VirtualClock()
    result = clock.run(covey.Group("g", covey.ContractNet(), members, liveness=liveness).run("job"))
    return result.status == "completed", clock.elapsed, len(paid) > len(set(paid))


def reassignment():
    for label, liveness in (("the detector", True), ("deadlines alone", False)):
        runs = [crashing_assignee(seed, liveness) for seed in range(1000)]
        completed, seconds, doubled = zip(*runs, strict=True)
        print(
            f"with {label}: {sum(completed)} of 1,000 complete, in {statistics.fmean(seconds):.0f} "
            f"s on average; {sum(doubled)} with an effect doubled"
        )


def speed():
    chance, detector = random.Random(0), PhiAccrual()
    peers = [f"p{n}" for n in range(10_000)]
    beats = [(peer, 15 * n + chance.uniform(0, 5)) for n in range(100) for peer in peers]
    started = time.process_time()
    for peer, now in beats:
        detector.heartbeat(peer, now=now)
    print(f"{len(beats):,} heartbeats, 10,000 peers: {time.process_time() - started:.2f} s of CPU")


if __name__ == "__main__":
    speed()
    reassignment()
    with tempfile.TemporaryDirectory() as scratch:
        under_loss(scratch)
        against_fixed(scratch)
