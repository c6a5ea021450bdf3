"""A sealed-bid auction with a bid budget, congestion prices and a detector of false bids."""

import numpy as np

from covey.lab._defences import BidScreen
from covey.lab._jobs import Weight, match_greedily
from covey.lab._kernel.allocator import Depth, SiteAllocator
from covey.lab._policy import Share, Whole
from covey.lab._site import Site
from covey.lab._terms import FAR, Array, filled


class SiteAuction(SiteAllocator):
    def __init__(
        self,
        site: Site,
        *,
        max_bids: Whole = 400,
        queue_depth: Depth = 2,
        busy_steps: Whole = 40,
        congestion_price: Weight = 0.5,
        queue_price: Weight = 2,
        anomaly_ratio: Share = 0.8,
        containment_steps: Whole = 30,
    ) -> None:
        super().__init__(site, queue_depth)
        self.max_bids, self._busy_steps = max_bids, busy_steps
        self._congestion_price, self._queue_price = congestion_price, queue_price
        self._screen = BidScreen(site, anomaly_ratio, containment_steps)
        self._unsold = np.zeros(len(site.trays), bool)
        self._rng = np.random.default_rng(site.stream("auction"))

    def assign(self, jobs: Array, travel: Array) -> tuple[Array, Array]:
        site = self.site
        bids = self._collect(jobs, travel)
        site.tamper.bids(site, bids)
        agents, trays, prices = bids.T
        walks = self.jobs.distance[trays, self.cells[agents]]
        agents, trays, prices = bids[self._screen.admitted(agents, prices, walks)].T
        # Shuffling the columns breaks ties between equal bids at random.
        seats = self._rng.permutation(site.num_agents)
        book = filled((len(site.trays), site.num_agents), FAR)
        book[trays, agents] = prices
        won, sold = match_greedily(jobs, np.ascontiguousarray(book[jobs][:, seats]))
        site.tally.update(
            bids=len(bids), bid_total=int(bids[:, 2].sum()), rebids=int(self._unsold[trays].sum())
        )
        self._unsold[:] = False
        self._unsold[jobs] = True
        self._unsold[sold] = False
        site.tamper.awards(site, seats[won], sold)
        return seats[won], sold

    def _collect(self, jobs: Array, travel: Array) -> Array:
        """Collect up to `max_bids` bids, for the most urgent trays first."""
        site, zone = self.site, self.site.layout.zone
        lots = np.sort(np.unique(jobs, return_index=True)[1])
        lot, agents = (part[: self.max_bids] for part in np.nonzero(travel[lots] < FAR))
        trays = jobs[lots[lot]]
        crowd = np.bincount(zone[self.cells], minlength=len(site.layout.zone_names))
        crowd[0] = 0  # zone 0 is the corridor, which no one can avoid
        busy = self.commitments[agents]
        prices = (
            travel[lots[lot], agents]
            + self._congestion_price
            * (crowd[zone[self.cells[agents]]] + crowd[site.trays["zone"][trays]])
            # Work that waits behind a bidder's other jobs costs more, the longer its queue.
            + busy
            * (self._busy_steps + self._queue_price * np.minimum(self.view["count"][trays], 20))
        )
        return np.column_stack([agents, trays, np.minimum(prices, FAR - 1).astype(np.int64)])
