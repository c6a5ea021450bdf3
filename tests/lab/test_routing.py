"""The routers on maps, judged by a validator that shares no code with them."""

import random

import numpy as np
import pytest
from route_validator import faults

from covey import UsageError
from covey.lab import Traffic, run_benchmark
from covey.lab._grid import Grid
from covey.lab._lifelong import route_lifelong
from covey.lab._routers.local_search import LocalSearch
from covey.lab._routers.names import ROUTERS


@pytest.mark.parametrize(
    ("paths", "fault"),
    [
        ([[(0, 2), (0, 3)]], "wall"),
        ([[(0, 0), (0, 2)]], "jump"),
        ([[(0, 0), (0, 1)], [(0, 2), (0, 1)]], "collision"),
        ([[(0, 0), (0, 1)], [(0, 1), (0, 0)]], "swap"),
        ([[(1, 1), (1, 0)]], "count"),
    ],
)
def test_the_validator_rejects(paths, fault):
    results = {"paths": paths, "goals": [[(1, 0)]] * len(paths), "goals_reached": 0}
    assert faults(["...@", "...."], results) == {fault}


def route(folder, rows, router="pibt", agents=2, seed=0, steps=100, **params):
    path = folder / "floor.map"
    path.write_text(
        "\n".join(["type octile", f"height {len(rows)}", f"width {len(rows[0])}", "map", *rows])
    )
    return route_lifelong(path, agents=agents, steps=steps, router=router, seed=seed, params=params)


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("seed", range(6))
def test_paths_are_valid_and_only_the_trivial_router_needs_the_engine(
    router, seed, tmp_path, monkeypatch
):
    if router != "trivial":
        monkeypatch.setattr("covey.lab._lifelong._allowed", lambda grid, cells, wished, now: wished)
    chance = random.Random(seed)
    rows = ["".join(chance.choices(".@", [5, 1], k=12)) for _ in range(9)]
    results = route(tmp_path, rows, router, agents=5 + 12 * seed, seed=seed)
    assert faults(rows, results) == set()
    assert results["goals_reached"] > 0
    assert {len(path) for path in results["paths"]} == {101}


def test_the_swap_rule_passes_in_a_dead_end(tmp_path):
    tree = ["@@@.@@@", ".......", "@@@.@@@"]
    with_rule, without = (
        sum(
            route(tmp_path, tree, agents=3, seed=s, swap_rate=rate)["goals_reached"]
            for s in range(8)
        )
        for rate in (0.65, 0)
    )
    assert with_rule > 2 * without


def test_guidance_beats_plain_pibt_in_a_crowd(tmp_path):
    """Two halls, joined by passages that are best used one way each."""
    rows = ["......@@@......", "..............."] * 5
    plain, guided = (route(tmp_path, rows, name, 70, steps=300) for name in ("pibt", "guided"))
    assert guided["goals_reached"] > 1.1 * plain["goals_reached"]
    assert min(map(len, guided["goals"])) > 3  # no one is left waiting


def test_guidance_keeps_a_crowd_moving_through_the_only_passage(tmp_path):
    """No cost can steer an agent around this passage."""
    rows = ["........@@@........"] * 4 + ["..................."] * 4 + ["........@@@........"] * 4
    plain, guided = (route(tmp_path, rows, name, 82, steps=500) for name in ("pibt", "guided"))
    assert guided["goals_reached"] > 1.1 * plain["goals_reached"]
    assert min(map(len, guided["goals"])) > 3


@pytest.mark.parametrize("seed", range(20))
def test_the_local_search_lowers_the_cost_and_keeps_every_rule(seed):
    rng, grid, count = np.random.default_rng(seed), Grid(["......"] * 6, "."), 10 + seed
    cells = rng.choice(grid.size, count, replace=False)
    grid.level[:], nobody = rng.random(grid.size) < 0.1, np.zeros(count, int)
    traffic = Traffic(
        **{name: getattr(grid, name) for name in ("places", "exits", "level")},
        **dict.fromkeys(("goals", "tokens", "pinned", "rng"), nobody),
        distance=np.zeros((1, grid.size), np.int16),
        cells=cells,
    )
    costs, fixed, moved = rng.integers(100, size=(count, 5)), rng.random(count) < 0.2, cells.copy()
    LocalSearch(traffic).improve(moved, np.arange(count), costs, fixed)

    taken = np.column_stack([grid.exits[cells], cells]) == moved[:, None]
    assert taken.any(axis=1).all() and costs[taken].sum() < costs[:, 4].sum()
    assert (moved == cells)[fixed | (grid.level[moved] > 0)].all()
    paths = grid.places[np.column_stack([cells, moved])].tolist()
    results = {"paths": paths, "goals": [[[9, 9]]] * count, "goals_reached": 0}
    assert faults(["......"] * 6, results) == set()


@pytest.mark.parametrize("seed", range(3))
def test_guided_agents_get_past_each_other_in_dead_ends(seed, tmp_path):
    comb = [".........", ".@.@.@.@.", ".@.@.@.@."]
    paths = route(tmp_path, comb, "guided", 5, seed, steps=900)
    assert min(map(len, paths["goals"])) > 5


@pytest.mark.parametrize(
    "knob", ["swap_rate", "refresh_steps", "contraflow_cost", "crowding_cost", "stall_cost"]
)
def test_a_knob_of_the_guided_router_acts(knob, tmp_path):
    rows = ["....@@@....", "..........."] * 3
    plain, turned = (route(tmp_path, rows, "guided", 25, **each) for each in ({}, {knob: 1}))
    assert plain["paths"] != turned["paths"]


OWN = """
import numpy as np

class Downhill:
    def __init__(self, traffic, patience=0):
        self.it, self.patience = traffic, patience

    def next_cells(self, now):
        it = self.it
        beyond = it.exits[it.cells]
        left = np.where(beyond < 0, 9999, it.distance[it.goals[:, None], beyond])
        wished = beyond[np.arange(len(beyond)), left.argmin(axis=1)]
        return it.cells if now < self.patience else wished

class Jumper(Downhill):
    def next_cells(self, now):
        return self.it.distance[self.it.goals].argmin(axis=1)

class Forgetful(Downhill):
    def next_cells(self, now):
        return None

class Cheat(Downhill):
    def next_cells(self, now):
        self.it.cells[:] = 0
"""


def test_a_users_router_is_judged_by_the_same_rules(tmp_path, monkeypatch):
    (tmp_path / "own_routers.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    rows = ["........"] * 8
    results = route(tmp_path, rows, "own_routers:Downhill", 20, patience=3)
    assert faults(rows, results) == set()
    assert results["goals_reached"] > 0 < results["refused_moves"]
    assert all(path[0] == path[3] for path in results["paths"])
    for name, error, words in (
        ("Jumper", UsageError, "cannot go from cell"),
        ("Forgetful", UsageError, "a cell number for each"),
        ("Cheat", ValueError, "read-only"),
    ):
        with pytest.raises(error, match=words):
            route(tmp_path, rows, f"own_routers:{name}", 20)
    for method in ("kernel_pibt", "gossip_consensus"):
        params = {"router": "own_routers:Downhill", "horizon_steps": 100}
        metrics = run_benchmark(method, params=params)["episodes"][0]["metrics"]
        usual = run_benchmark(method, params={"horizon_steps": 100})["episodes"][0]["metrics"]
        assert metrics["action_digest"] != usual["action_digest"]


def test_every_router_is_given_the_same_start_and_first_goals(tmp_path):
    runs = [route(tmp_path, ["......"] * 6, router, agents=9) for router in ROUTERS]
    starts = {
        str([(p[0], g[0]) for p, g in zip(r["paths"], r["goals"], strict=True)]) for r in runs
    }
    assert len(starts) == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [(["...", ".."], "line 6 has 2 cells"), (["..x"], 'line 5 has "x"'), ([".@."], "too few")],
)
def test_a_bad_map_is_refused(rows, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        route(tmp_path, rows)
