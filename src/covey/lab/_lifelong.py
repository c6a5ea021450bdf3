"""Lifelong routing on a MovingAI map: an agent that reaches its goal is given another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from covey._errors import UsageError, require_choice, require_number
from covey._files import read_text
from covey.lab import _terms as terms
from covey.lab._benchmark import ENVIRONMENT
from covey.lab._compiled import stream
from covey.lab._factory import Knobs
from covey.lab._grid import Grid
from covey.lab._routers.base import Traffic
from covey.lab._routers.names import ROUTERS
from covey.lab._rules import judge
from covey.lab._terms import NONE, Array, filled

_MAX_BYTES = 2_000_000
_MAX_TABLE = 500_000_000  # agents times cells
_MAX_POSITIONS = 20_000_000  # agents times steps
_PASSABLE, _BLOCKED = ".GS", "@OTW"


def read_map(path: Path) -> Grid:
    lines = [line.strip() for line in read_text(path, max_bytes=_MAX_BYTES).splitlines()]
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    opening = [line.lower().split() for _, line in numbered[:4]]
    header = {words[0]: words[1:] for words in opening}
    try:
        (height,), (width,) = map(int, header["height"]), map(int, header["width"])
        rows = numbered[opening.index(["map"]) + 1 :]
    except (KeyError, ValueError):
        raise UsageError(
            f'{path}: a map starts with the lines "type octile", "height N", "width N" and "map".'
        ) from None
    if len(rows) != height or not rows:
        raise UsageError(f"{path}: the height is given as {height}, but {len(rows)} rows follow.")
    for number, row in rows:
        if len(row) != width:
            raise UsageError(
                f"{path}: line {number} has {len(row)} cells, but the width is {width}."
            )
        if strange := sorted(set(row) - set(_PASSABLE + _BLOCKED)):
            raise UsageError(
                f'{path}: line {number} has "{strange[0]}". Use only {_PASSABLE}{_BLOCKED}.'
            )
    return Grid([row for _, row in rows], _PASSABLE)


def route_lifelong(
    path: Path, *, agents: int, steps: int, router: str, seed: int, params: Mapping[str, Any]
) -> dict[str, Any]:
    require_choice("router", router, ROUTERS)
    for name, value, least in (("agents", agents, 1), ("steps", steps, 1), ("seed", seed, 0)):
        require_number(name, value, least=least, whole=True)
    knobs = Knobs(router, params)
    make_router = knobs.bind(ROUTERS[router])
    knobs.refuse_unused()
    grid = read_map(path)
    room = _largest_region(grid)
    if max(agents, 2) > len(room):
        raise UsageError(
            f"{path}: has {len(room)} connected free cells, too few for {agents} agents."
        )
    if agents * grid.size > _MAX_TABLE or agents * steps > _MAX_POSITIONS:
        raise UsageError(
            f"{agents} agents for {steps} steps on {path} would not fit in memory. Use fewer."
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
    moving = make_router(
        Traffic(grid.exits, grid.level, distance, cells, rows, nobody, nobody, stream(seed))
    )
    paths = [cells.copy()]
    for now in range(steps):
        cells[:] = _allowed(grid, cells, moving.next_cells(now), now)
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
        "paths": grid.places[np.array(paths).T].tolist(),
        "goals": [grid.places[each].tolist() for each in goals],
    }


def _largest_region(grid: Grid) -> Array:
    if not grid.size:
        return filled(0)
    cells, ways = np.nonzero(grid.exits != NONE)
    edges = coo_array((np.ones(len(cells)), (cells, grid.exits[cells, ways])), (grid.size,) * 2)
    _, region = connected_components(edges)
    return np.flatnonzero(region == np.bincount(region).argmax())


def _allowed(grid: Grid, cells: Array, wished: Array, now: int) -> Array:
    """Where the agents end up under the lab's own rules of collision."""
    actions, reasons = filled((len(cells), 4), terms.NOOP), filled(len(cells), terms.OK)
    movers, ways = np.nonzero(grid.exits[cells] == wished[:, None])
    actions[movers, 0], actions[movers, 1] = terms.MOVE, ways
    walkers = np.zeros(len(cells), terms.AGENT)
    walkers["cell"], walkers["roles"] = cells, 1
    no_work = np.zeros(0, terms.FACT), np.zeros(0, terms.TRAY), np.zeros((0, 0), np.int16)
    floor = grid.exits, grid.level, filled(len(terms.ACTIONS), 1), filled(grid.size)
    judge(actions, reasons, walkers, *no_work, *floor, now)
    return np.where((actions[:, 0] == terms.MOVE) & (reasons == terms.OK), wished, cells)
