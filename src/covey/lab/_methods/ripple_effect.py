"""Signed intents ripple out through the agents in radio range, for a few hops.

Rival claims settle by priority: the older claim, then the shorter walk, then the lower number.
An agent beyond the ripple never hears of a claim, and may make the trip in vain.
"""

from covey.lab._compiled import compiled, fill
from covey.lab._methods.claims import Claiming
from covey.lab._policy import Count
from covey.lab._site import Site
from covey.lab._terms import NONE, Array, filled


class Ripple(Claiming):
    def __init__(
        self, site: Site, *, radius: Count = 24, hops: Count = 3, max_neighbours: Count = 5
    ) -> None:
        fanout = min(max_neighbours, site.hub)
        super().__init__(site, fanout=fanout, tellings=1, hops=hops, by_seniority=True, signed=True)
        self._radius, self._rounds = radius, min(hops, site.hub)
        self._neighbours = filled((site.hub, fanout))

    def plan(self, views: Array) -> None:
        site = self.site
        self.stake(views, anew=True)
        places = site.layout.grid.places[site.agents["cell"]]
        _in_range(places, self.rivals, self._radius, self._neighbours, site.now)
        for _ in range(self._rounds):
            self.tell(self._neighbours)
        self.stake(views, anew=False)


@compiled
def _in_range(places: Array, rivals: Array, radius: int, neighbours: Array, now: int) -> None:
    """Where more are in range than a radio can address, they take turns."""
    count = len(places)
    for agent in range(count):
        fill(neighbours[agent], NONE)
        found, other = 0, (agent * 31 + now * 17) % count
        for _ in range(count):
            other = other + 1 if other + 1 < count else 0
            gap = abs(places[agent, 0] - places[other, 0]) + abs(
                places[agent, 1] - places[other, 1]
            )
            if rivals[agent, other] and gap <= radius:
                neighbours[agent, found] = other
                found += 1
                if found == neighbours.shape[1]:
                    break
