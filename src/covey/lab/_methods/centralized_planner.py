"""One planner at the hub gives the most urgent jobs to the nearest idle agents."""

from covey.lab._jobs import match_greedily
from covey.lab._methods.planner import Planner
from covey.lab._policy import Whole
from covey.lab._site import Site
from covey.lab._terms import Array


class CentralizedPlanner(Planner):
    def __init__(self, site: Site, *, compute_budget: Whole | None = None) -> None:
        self.facts, self.agents = site.coordinator.facts, site.coordinator.agents
        super().__init__(site, self.agents)
        self.compute_budget = compute_budget

    def views(self) -> Array:
        return self.facts[None]

    def followed(self) -> Array:
        return self.site.coordinator.order(self.destinations.trays)

    def worklist(self) -> tuple[Array, Array]:
        """The open jobs, and the steps to each from every idle agent."""
        site, agents = self.site, self.agents
        owners = self.jobs.owners(self.destinations.trays, agents["load"])
        jobs = self.jobs.unowned(self.facts, owners, site.now)
        return jobs, self.jobs.travel(jobs, agents["cell"].copy(), self.destinations.idle())

    def plan(self, views: Array) -> None:
        self.take(*match_greedily(*self.worklist(), self.compute_budget))
