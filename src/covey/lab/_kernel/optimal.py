"""Optimal assignment of idle agents to open jobs, as a linear sum assignment."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from covey.lab._compiled import compiled
from covey.lab._jobs import Weight
from covey.lab._kernel.allocator import SiteAllocator
from covey.lab._site import Site
from covey.lab._terms import FAR, Array

_IMPOSSIBLE = 1e12


class OptimalAllocator(SiteAllocator):
    """It makes as many pairs as it can, then minimises travel less the worth of the jobs taken."""

    def __init__(self, site: Site, *, tube_worth: Weight = 20, urgency: Weight = 0.1) -> None:
        super().__init__(site, queue_depth=1)
        self._weights = float(tube_worth), float(urgency)

    def assign(self, jobs: Array, travel: Array) -> tuple[Array, Array]:
        site = self.site
        costs, rows, agents = _price(jobs, travel, site.trays, site.facts, *self._weights, site.now)
        if not len(rows):
            return agents, rows
        row, column = linear_sum_assignment(costs)
        return _possible(costs, row, column, jobs[rows], agents)


@compiled
def _possible(
    costs: Array, rows: Array, columns: Array, jobs: Array, agents: Array
) -> tuple[Array, Array]:
    """The solver pairs everyone, so those whom it had to pair are left out."""
    who, what, count = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64), 0
    for pair in range(len(rows)):
        if costs[rows[pair], columns[pair]] < _IMPOSSIBLE:
            who[count], what[count] = agents[columns[pair]], jobs[rows[pair]]
            count += 1
    return who[:count], what[:count]


@compiled
def _price(
    jobs: Array,
    travel: Array,
    trays: Array,
    facts: Array,
    tube_worth: float,
    urgency: float,
    now: int,
) -> tuple[Array, Array, Array]:
    """The costs among the jobs and agents that have any partner, and which those are."""
    rows, agents = np.empty(len(jobs), np.int64), np.empty(travel.shape[1], np.int64)
    height = width = 0
    for agent in range(travel.shape[1]):
        for row in range(len(jobs)):
            if travel[row, agent] < FAR:
                agents[width] = agent
                width += 1
                break
    for row in range(len(jobs)):
        for column in range(width):
            if travel[row, agents[column]] < FAR:
                rows[height] = row
                height += 1
                break
    costs = np.empty((height, width), np.float64)
    for row in range(height):
        tray = jobs[rows[row]]
        tubes = min(facts[tray].count, trays[tray].batch)
        worth = tube_worth * tubes - urgency * (facts[tray].due - now)
        for column in range(width):
            steps = travel[rows[row], agents[column]]
            costs[row, column] = steps - worth if steps < FAR else _IMPOSSIBLE
    return costs, rows[:height], agents[:width]
