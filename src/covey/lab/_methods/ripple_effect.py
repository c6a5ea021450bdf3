"""Agents relay signed claims to others within radio range, for a few hops.

Of two claims the older wins, then the nearer agent, then the lower agent number. An agent that a
claim never reaches may go to the same tray and find no work.
"""

from covey.lab._compiled import compiled, fill
from covey.lab._methods.claims import ClaimPlanner
from covey.lab._policy import Count
from covey.lab._site import Site
from covey.lab._terms import NONE, Array, filled


class Ripple(ClaimPlanner):
    def __init__(
        self, site: Site, *, radius: Count = 24, hops: Count = 3, max_neighbours: Count = 5
    ) -> None:
        fanout = min(max_neighbours, site.num_agents)
        super().__init__(site, fanout=fanout, tellings=1, hops=hops, by_seniority=True, signed=True)
        self._radius, self._rounds = radius, min(hops, site.num_agents)
        self._neighbours = filled((site.num_agents, fanout))

    def plan(self, views: Array) -> None:
        site = self.site
        self.update_claims(views, anew=True)
        places = site.layout.grid.places[site.agents["cell"]]
        _in_range(places, self.rivals, self._radius, self._neighbours, site.now)
        for _ in range(self._rounds):
            self.tell(self._neighbours)
        self.update_claims(views, anew=False)


@compiled
def _in_range(places: Array, rivals: Array, radius: int, neighbours: Array, now: int) -> None:
    """Choose each agent's neighbours. If too many are in range, the choice rotates by step."""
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
