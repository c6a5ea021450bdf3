"""One planner sees everything, and hands the top of one worklist to the nearest idle agents."""

from covey.lab._jobs import match_greedily
from covey.lab._methods.planner import Planner
from covey.lab._policy import Whole
from covey.lab._site import Site
from covey.lab._terms import Array


class CentralizedPlanner(Planner):
    def __init__(self, site: Site, *, compute_budget: Whole | None = None) -> None:
        super().__init__(site)
        self.compute_budget = compute_budget

    def views(self) -> Array:
        return self.site.facts[None]

    def plan(self, views: Array) -> None:
        agents = self.site.agents
        owners = self.jobs.owners(self.errands.trays[agents["load"] == 0])
        worklist = self.jobs.unowned(views[0], owners, self.site.now)
        travel = self.jobs.travel(worklist, agents["cell"].copy(), self.errands.idle())
        self.take(*match_greedily(worklist, travel, self.compute_budget))
