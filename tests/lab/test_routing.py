"""The routers on maps, judged by a validator that shares no code with them."""

import itertools
import random

import pytest

from covey import UsageError
from covey.lab._lifelong import route_lifelong
from covey.lab._routers.names import ROUTERS


def faults(rows, results):
    paths = [[tuple(place) for place in path] for path in results["paths"]]
    found, reached = set(), 0
    for path, goals in zip(paths, results["goals"], strict=True):
        for row, column in path:
            inside = 0 <= row < len(rows) and 0 <= column < len(rows[0])
            if not inside or rows[row][column] != ".":
                found.add("wall")
        waiting = [tuple(goal) for goal in goals]
        for before, after in itertools.pairwise(path):
            if abs(before[0] - after[0]) + abs(before[1] - after[1]) > 1:
                found.add("jump")
            if waiting and after == waiting[0]:
                reached += 1
                waiting.pop(0)
    moments = list(zip(*paths, strict=True))
    if any(len(set(moment)) < len(moment) for moment in moments):
        found.add("collision")
    for before, after in itertools.pairwise(moments):
        moves = {(start, end) for start, end in zip(before, after, strict=True) if start != end}
        if any((end, start) in moves for start, end in moves):
            found.add("swap")
    if reached != results["goals_reached"]:
        found.add("count")
    return found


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


def route(folder, rows, router="pibt", agents=2, seed=0, **params):
    path = folder / "floor.map"
    path.write_text(
        "\n".join(["type octile", f"height {len(rows)}", f"width {len(rows[0])}", "map", *rows])
    )
    return route_lifelong(path, agents=agents, steps=100, router=router, seed=seed, params=params)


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
