"""How often a study names a winner between two equal methods: `python benchmarks/lab_verdicts.py`.

Each of 200 studies runs real episodes on its own five seeds. Both methods are the same algorithm.
Two exact copies would tie on every seed, so each draws its own random numbers. The exit code is 1
if more than 5% of the studies name a winner.
"""

import tempfile
from pathlib import Path

import numpy as np

from covey.lab import (
    AllocationDecision,
    EDFScheduler,
    OptimalAllocator,
    PIBTRouter,
    compose_kernel,
    run_study,
)

STUDIES, SEEDS = 200, 5
SPEC = """
study_id: Twins
seed_base: {seed_base}
episodes_per_cell: {seeds}
methods: ["lab_verdicts:one", "lab_verdicts:other"]
domain: warehouse
injections: []
scales: [{{name: preset, values: [small_8]}}, {{name: horizon_steps, values: [120]}}]
"""


class Forgetful:
    """The optimal allocator, but in each step a tenth of the agents are told of no job."""

    def __init__(self, stream):
        self.stream, self.allocator = stream, OptimalAllocator()

    def reset(self, seed, policy, scale_config):
        self.rng = np.random.default_rng([seed, self.stream])
        self.allocator.reset(seed, policy, scale_config)

    def allocate(self, context):
        owned = self.allocator.allocate(context).value
        return AllocationDecision(np.where(self.rng.random(owned.shape) < 0.1, -1, owned))


def one():
    return compose_kernel(Forgetful(1), EDFScheduler(), PIBTRouter(), "one")


def other():
    return compose_kernel(Forgetful(2), EDFScheduler(), PIBTRouter(), "other")


if __name__ == "__main__":
    winners = differing = 0
    for number in range(STUDIES):
        with tempfile.TemporaryDirectory() as folder:
            spec = Path(folder, "spec.yaml")
            spec.write_text(SPEC.format(seed_base=number * SEEDS, seeds=SEEDS))
            summary = run_study(spec, out=Path(folder, "out"), jobs=1)
        winners += summary.winner is not None
        differing += summary.standings[1].behind_leader.mean > 0
    print(f"{winners} of {STUDIES} studies named a winner. The means differed in {differing}.")
    raise SystemExit("MISSED: a winner in at most 5%" if winners > 0.05 * STUDIES else None)
