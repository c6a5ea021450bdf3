"""The contract net (Smith, 1980): announce, bid, award and report, all by message."""

import numpy as np

from covey.lab._defences import BidScreen
from covey.lab._jobs import match_greedily
from covey.lab._methods.planner import Planner, deliver
from covey.lab._methods.status import STATUS, Reporter, StatusTable
from covey.lab._network import Network
from covey.lab._policy import Count, Share, Whole
from covey.lab._site import Site
from covey.lab._terms import FAR, Array, filled

_ANNOUNCE, BID, _AWARD = 2, 3, 4


class ContractNet(Planner):
    """With `collusion`, the first `colluders` agents cut their bids by `bid_bias`."""

    def __init__(
        self,
        site: Site,
        *,
        collusion: bool = False,
        colluders: Count = 1,
        bid_bias: Share = 1,
        anomaly_ratio: Share = 0.8,
        containment_steps: Whole = 30,
    ) -> None:
        super().__init__(site)
        self._network = Network(site, "market", 8 * site.num_agents)
        self._reporter = Reporter(site, self.destinations.trays, self._network)
        self._statuses = StatusTable(self.jobs, site.num_agents)
        self._discount = np.where(collusion & (self.everyone < colluders), 1 - bid_bias, 1)
        self._screen = BidScreen(site, anomaly_ratio, containment_steps)
        self._handlers = {
            STATUS: self._statuses.hear,
            _ANNOUNCE: self._bid,
            BID: self._award,
            _AWARD: self._accept,
        }

    def plan(self, views: Array) -> None:
        site, network = self.site, self._network
        self._reporter.report(filled(site.num_agents, site.hub))
        deliver(network, self._handlers)
        lots = np.unique(self._statuses.unowned(views[site.hub], site.now))
        lot, agents = np.nonzero(self.jobs.able[lots] & self._statuses.idle())
        network.send(_ANNOUNCE, site.hub, agents, lots[lot])
        for _ in range(3):
            deliver(network, self._handlers)

    def _bid(self, calls: Array) -> None:
        calls = calls.compress(self.destinations.idle()[calls["receiver"]])
        agents, trays = calls["receiver"], calls["subject"].clip(0, len(self.jobs.trays) - 1)
        walk = self.jobs.distance[trays, self.site.agents["cell"][agents]]
        bids = np.array([agents, trays, walk * self._discount[agents]], np.int64).T
        self.site.tamper.bids(self.site, bids)
        self._network.send(BID, agents, self.site.hub, trays, bids[:, 2])

    def _award(self, bids: Array) -> None:
        site = self.site
        book = filled((len(self.jobs.trays), site.num_agents), FAR)
        bidders, lots, prices = (
            bids["sender"],
            bids["subject"].clip(0, len(book) - 1),
            bids["first"],
        )
        walks = self._statuses.least_walks(bidders, lots, bids["sent"])
        book[lots, bidders] = np.where(self._screen.admitted(bidders, prices, walks), prices, FAR)
        book[:, ~self._statuses.idle()] = FAR
        jobs = self._statuses.unowned(self.views()[site.hub], site.now)
        agents, trays = match_greedily(jobs, book[jobs])
        site.tamper.awards(site, agents, trays)
        self._statuses.book(agents, trays, known_by=site.now + 1)
        self._network.send(_AWARD, site.hub, agents, trays)
        site.tally.update(bids=len(bids), bid_total=int(bids["first"].sum()))

    def _accept(self, awards: Array) -> None:
        self.take(awards["receiver"], awards["subject"])
