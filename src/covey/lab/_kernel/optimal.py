"""Optimal assignment of idle agents to open jobs, as a linear sum assignment."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from covey.lab._compiled import compiled
from covey.lab._jobs import MOST_RUNNERS, Weight
from covey.lab._kernel.allocator import SiteAllocator
from covey.lab._site import Site
from covey.lab._terms import FAR, NONE, Array, filled

_IMPOSSIBLE = 1e12


class LinearSumAllocator(SiteAllocator):
    """Assigns as many jobs as it can, and minimises travel minus the jobs' value.

    With `reassign`, every job whose agent has not yet arrived is assigned again in each step.
    """

    def __init__(
        self, site: Site, *, tube_worth: Weight = 20, urgency: Weight = 0.1, reassign: bool = False
    ) -> None:
        super().__init__(site, queue_depth=1)
        self._weights = float(tube_worth), float(urgency)
        self._reassign = reassign
        most_jobs = len(site.trays) * MOST_RUNNERS
        self._costs = np.empty((most_jobs, site.num_agents))
        self._rows, self._agents = filled(most_jobs), filled(site.num_agents)

    def allocate(self) -> Array:
        if self._reassign:
            self.owned[:] = NONE
        return super().allocate()

    def assign(self, jobs: Array, travel: Array) -> tuple[Array, Array]:
        site, rows, agents = self.site, self._rows, self._agents
        height, width = _price(
            jobs, travel, site.trays, self.view, *self._weights, site.now, self._costs, rows, agents
        )
        if not height:
            return agents[:0], rows[:0]
        row, column = linear_sum_assignment(self._costs[:height, :width])
        count = _keep_possible(self._costs, row, column, jobs, rows, agents)
        return column[:count], row[:count]


@compiled
def _keep_possible(
    costs: Array, row: Array, column: Array, jobs: Array, rows: Array, agents: Array
) -> int:
    """Turn the solver's pairs into trays and agents, in place, and return how many there are.

    The solver must pair every row or column, so the impossible pairs that it made are dropped.
    """
    count = 0
    for pair in range(len(row)):
        if costs[row[pair], column[pair]] < _IMPOSSIBLE:
            row[count], column[count] = jobs[rows[row[pair]]], agents[column[pair]]
            count += 1
    return count


@compiled
def _price(
    jobs: Array,
    travel: Array,
    trays: Array,
    facts: Array,
    tube_worth: float,
    urgency: float,
    now: int,
    costs: Array,
    rows: Array,
    agents: Array,
) -> tuple[int, int]:
    """Build the cost matrix for the jobs and agents that can be paired. Returns its shape."""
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
    for row in range(height):
        tray = jobs[rows[row]]
        tubes = min(facts[tray].count, trays[tray].batch)
        worth = tube_worth * tubes - urgency * (facts[tray].due - now)
        for column in range(width):
            steps = travel[rows[row], agents[column]]
            costs[row, column] = steps - worth if steps < FAR else _IMPOSSIBLE
    return height, width
