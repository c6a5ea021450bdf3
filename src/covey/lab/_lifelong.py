"""Lifelong multi-agent path finding on a MovingAI map, for `covey lab route`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from covey._errors import UsageError, require_number
from covey.lab import _terms as terms
from covey.lab._benchmark import ENVIRONMENT
from covey.lab._compiled import stream
from covey.lab._grid import Grid
from covey.lab._knobs import Knobs
from covey.lab._maps import largest_region, read_map
from covey.lab._routers.base import Traffic
from covey.lab._routers.names import find_router
from covey.lab._rules import judge
from covey.lab._terms import Array, filled

_MAX_TABLE = 500_000_000  # agents times cells
_MAX_POSITIONS = 20_000_000  # agents times steps


def route_lifelong(
    path: Path, *, agents: int, steps: int, router: str, seed: int, params: Mapping[str, Any]
) -> dict[str, Any]:
    """Route agents that each get a new random goal when they reach one.

    Returns:
        The arguments, `goals_reached`, `refused_moves`, and each agent's `paths` and `goals`.

    Raises:
        UsageError: The map, the router or a knob is wrong, or the run would not fit in memory.
    """
    for name, value, least in (("agents", agents, 1), ("steps", steps, 1), ("seed", seed, 0)):
        require_number(name, value, least=least, whole=True)
    knobs = Knobs(f"route with {router}", params)
    make_router = find_router(router, knobs)
    knobs.refuse_unused()
    drawing = read_map(path)
    grid = Grid(drawing, ".")
    room = grid.number[largest_region(drawing)]
    if max(agents, 2) > len(room):
        raise UsageError(
            f"{path}: has {len(room)} connected free cells, too few for {agents} agents. "
            "Use fewer agents, or a larger map."
        )
    if agents * grid.size > _MAX_TABLE or agents * steps > _MAX_POSITIONS:
        raise UsageError(
            f"{agents} agents for {steps} steps on {path} would not fit in memory. "
            "Use fewer agents or steps."
        )

    # Each agent draws its own goals, so that every router is given the same ones.
    rngs = [np.random.default_rng([seed, 1, agent]) for agent in range(agents)]
    cells = np.random.default_rng([seed, 0]).choice(room, agents, replace=False)
    # An agent's two rows of distances alternate, so that a router sees that its goal is new.
    distance, rows = np.empty((2 * agents, grid.size), np.int16), 2 * np.arange(agents)
    goals: list[list[int]] = [[] for _ in range(agents)]

    def set_goal(agent: int) -> None:
        while (goal := int(rngs[agent].choice(room))) == cells[agent]:
            pass
        goals[agent].append(goal)
        rows[agent] ^= 1
        distance[rows[agent]] = grid.distances([goal])

    for agent in range(agents):
        set_goal(agent)
    nobody = filled(agents, 0)
    traffic = Traffic(
        places=grid.places,
        exits=grid.exits,
        level=grid.level,
        distance=distance,
        cells=cells,
        goals=rows,
        tokens=nobody,
        pinned=nobody,
        rng=stream(seed),
    )
    moving, paths, refused = make_router(traffic), [cells.copy()], 0
    for now in range(steps):
        wished = moving.next_cells(now)
        cells[:] = _allowed(grid, cells, wished, now)
        refused += int(np.count_nonzero(cells != wished))
        paths.append(cells.copy())
        for agent in np.flatnonzero(distance[rows, cells] == 0).tolist():
            set_goal(agent)
    return {
        "map": path.name,
        "router": router,
        "params": dict(params),
        "agents": agents,
        "steps": steps,
        "seed": seed,
        "environment": ENVIRONMENT,
        "goals_reached": sum(map(len, goals)) - agents,
        "refused_moves": refused,
        "paths": grid.places[np.array(paths).T].tolist(),
        "goals": [grid.places[each].tolist() for each in goals],
    }


def _allowed(grid: Grid, cells: Array, wished: Array, now: int) -> Array:
    """Return each agent's next cell after the engine has refused the moves that would collide."""
    actions, reasons = filled((len(cells), 4), terms.NOOP), filled(len(cells), terms.OK)
    movers, ways = np.nonzero(grid.exits[cells] == wished[:, None])
    actions[movers, 0], actions[movers, 1] = terms.MOVE, ways
    walkers = np.zeros(len(cells), terms.AGENT)
    walkers["cell"], walkers["roles"] = cells, 1
    no_work = np.zeros(0, terms.FACT), np.zeros(0, terms.TRAY), np.zeros((0, 0), np.int16)
    floor = grid.exits, grid.level, filled(len(terms.ACTIONS), 1), filled(grid.size)
    judge(actions, reasons, walkers, *no_work, *floor, now)
    return np.where((actions[:, 0] == terms.MOVE) & (reasons == terms.OK), wished, cells)
