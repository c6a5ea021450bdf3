"""Every built-in pattern under every fault. COVEY_SEEDS=10000 runs the full share."""

import os

import pytest
import sim_groups

from covey.sim import FAULTS, simulate

SEEDS = int(os.environ.get("COVEY_SEEDS", 60))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seeds", [12, pytest.param(SEEDS, marks=pytest.mark.slow)])
@pytest.mark.parametrize("watched", [False, True], ids=["deadlines", "liveness"])
@pytest.mark.parametrize("name", sim_groups.PATTERNS)
def test_a_pattern_holds(name, watched, seeds):
    group = sim_groups.group(name, liveness=watched)
    report = simulate(group, sim_groups.MESSAGE, seeds=seeds, conversation="c" if watched else None)
    assert report.passed
    assert 0 < report.completed <= report.seeds == seeds


def test_every_fault_fires_and_every_tool_is_reached():
    report = simulate(sim_groups.group("supervisor"), sim_groups.MESSAGE, seeds=250)
    asking = simulate(sim_groups.group("functions"), ["a", "b"], together=True, seeds=50)
    assert ({*report.faults_fired, *asking.faults_fired}, report.unreached_tools) == ({*FAULTS}, [])
    assert asking.passed
