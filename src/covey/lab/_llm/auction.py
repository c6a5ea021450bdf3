"""An open auction: a model bids for each agent in turn, and hears the bids made before its own."""

import functools
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from covey._runtime import Group
from covey.lab._defences import BidScreen
from covey.lab._jobs import match_greedily
from covey.lab._llm.planner import ModelPlanner, admissible
from covey.lab._llm.replies import Assignment, Bids
from covey.lab._site import Site
from covey.lab._terms import FAR, Array, filled

_LOTS_A_BIDDER = 4
_BID = (
    "You bid for jobs in {{setting}}, as the bidder whose seat is {}. Offer a price for each of "
    "its trays: its true cost in steps. The lowest price wins."
)


class ModelsBid(ModelPlanner):
    def __init__(
        self, site: Site, *, max_bidders: Annotated[int, Meta(ge=1, le=32)] = 8, **common: Any
    ) -> None:
        super().__init__(site, **common)
        self._max_bidders, self._screen = max_bidders, BidScreen(site)
        self._table = functools.cache(self._seat)

    def _seat(self, count: int) -> Group:
        bidders = [self.client.agent(f"bidder_{n}", _BID.format(n), Bids) for n in range(count)]
        return self.client.group(bidders)

    def decide(self, jobs: Array, travel: Array) -> None:
        names = self.site.layout.tray_names
        invited = self._invite(travel)
        bidders = []
        for seat, agent in enumerate(invited):
            steps = {
                names[t]: int(n) for t, n in zip(jobs, travel[:, agent], strict=True) if n < FAR
            }
            bidders.append({"seat": seat, "steps": dict(list(steps.items())[:_LOTS_A_BIDDER])})
        brief = {"bidders": bidders, "notes": self.client.notes()}
        if result := self.client.consult("bid_backend", self._table(len(invited)), brief):
            replies = [each.output for each in result.responses]
            self._award(jobs, self._sound_bids(invited, replies))

    def _invite(self, travel: Array) -> list[int]:
        """The nearest agent to each job, and while there are seats, the next nearest."""
        left, invited = travel.copy(), list[int]()
        for row in [*range(len(left))] * 2:
            if left[row].min() < FAR and len(invited) < self._max_bidders:
                invited.append(int(left[row].argmin()))
                left[:, invited[-1]] = FAR
        return invited

    def _sound_bids(self, invited: list[int], replies: list[Bids]) -> Array:
        site, rows, available = self.site, [], self.available()
        for agent, reply in zip(invited, replies, strict=True):
            for bid in reply.bids:
                offer = [Assignment(site.name(agent), bid.tray)]
                if not 0 <= bid.price < FAR:
                    self.client.veto("BAD_ARGUMENT")
                elif safe := admissible(site, self.jobs.able, available, offer, self.client):
                    rows.append((agent, safe[agent], bid.price))
        return np.array(rows, np.int64).reshape(-1, 3)

    def _award(self, jobs: Array, bids: Array) -> None:
        site = self.site
        site.tamper.bids(site, bids)
        agents, trays, prices = bids.T
        walks = self.jobs.distance[trays, self.agents["cell"][agents]]
        admitted = self._screen.admitted(agents, prices, walks)
        book = filled((len(site.trays), site.num_agents), FAR)
        book[trays, agents] = np.where(admitted, prices, FAR)
        won, sold = match_greedily(jobs, book[jobs])
        site.tamper.awards(site, won, sold)
        site.tally.update(bids=len(bids), bid_total=int(prices.sum()))
        self.take(won, sold)
