"""Greedy allocation: the most urgent job goes first, to the nearest and least busy agent."""

from covey.lab._jobs import match_greedily
from covey.lab._kernel.allocator import Depth, SiteAllocator
from covey.lab._policy import Whole
from covey.lab._site import Site
from covey.lab._terms import Array


class GreedyAllocator(SiteAllocator):
    def __init__(
        self,
        site: Site,
        *,
        compute_budget: Whole | None = None,
        queue_depth: Depth = 2,
        busy_steps: Whole = 40,
    ) -> None:
        super().__init__(site, queue_depth)
        self.compute_budget, self._busy_steps = compute_budget, busy_steps

    def assign(self, jobs: Array, travel: Array) -> tuple[Array, Array]:
        costs = travel + self._busy_steps * self.commitments
        return match_greedily(jobs, costs, self.compute_budget)
