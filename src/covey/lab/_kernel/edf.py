"""Earliest deadline first, among the jobs that each agent owns. A rack in hand goes before all."""

from covey.lab._compiled import compiled
from covey.lab._jobs import Errands
from covey.lab._site import Site
from covey.lab._terms import NEVER, NONE, Array


class EarliestDeadlineFirst:
    def __init__(self, site: Site) -> None:
        self.view, self.agents = site.coordinator.facts, site.coordinator.agents
        self.site, self.errands = site, Errands(site, self.agents)
        self._views = self.view[None]

    def schedule(self, owned: Array) -> Array:
        errands = self.errands.update(self._views)
        _earliest(owned, self.agents, self.view, errands)
        return errands


@compiled
def _earliest(owned: Array, agents: Array, facts: Array, errands: Array) -> None:
    for index in range(len(agents)):
        if not agents[index].load:
            errands[index], earliest = NONE, NEVER
            for tray in owned[index]:
                if 0 <= tray < len(facts) and facts[tray].due < earliest:
                    errands[index], earliest = tray, facts[tray].due
