"""Earliest deadline first, among each agent's jobs. A loaded agent delivers its rack first."""

from covey.lab._compiled import compiled
from covey.lab._jobs import Destinations
from covey.lab._site import Site
from covey.lab._terms import NEVER, NONE, Array


class EarliestDeadlineFirst:
    def __init__(self, site: Site) -> None:
        self.view, self.agents = site.coordinator.facts, site.coordinator.agents
        self.site, self.destinations = site, Destinations(site, self.agents)
        self._views = self.view[None]

    def schedule(self, owned: Array) -> Array:
        destinations = self.destinations.update(self._views)
        _earliest(owned, self.agents, self.view, destinations)
        return destinations


@compiled
def _earliest(owned: Array, agents: Array, facts: Array, destinations: Array) -> None:
    for index in range(len(agents)):
        if not agents[index].load:
            destinations[index], earliest = NONE, NEVER
            for tray in owned[index]:
                if 0 <= tray < len(facts) and facts[tray].due < earliest:
                    destinations[index], earliest = tray, facts[tray].due
