"""A hub whose orders are slow to arrive, and local rapid response that overrides them.

An exception is a STAT tube, a failed QC or a critical result. Each tray has a few first responders,
who drop the hub's order if their own replica shows an exception in the zone where they stand.
"""

from collections import deque

import numpy as np

from covey.lab import _terms as terms
from covey.lab._jobs import match_greedily
from covey.lab._methods.ledger import STATUS, Ledger, Reporter
from covey.lab._methods.planner import Planner, deliver
from covey.lab._network import Network
from covey.lab._policy import Whole
from covey.lab._site import Site
from covey.lab._terms import Array, filled

_ORDER = 2


class HubRapidResponse(Planner):
    def __init__(
        self, site: Site, *, hub_delay_steps: Whole | None = None, responders: Whole = 1
    ) -> None:
        super().__init__(site)
        self._delay = 1 + site.hub // 25 if hub_delay_steps is None else hub_delay_steps
        self._network = Network(site, "orders", 2 * site.hub)
        self._reporter = Reporter(site, self.errands.trays, self._network)
        self._ledger = Ledger(self.jobs, site.hub)
        self._orders: deque[tuple[Array, Array]] = deque()
        self._handlers = {STATUS: self._ledger.hear, _ORDER: self._obey}
        walk = np.where(self.jobs.able.T, self.walks(self.everyone), terms.FAR)
        rank = walk.argsort(axis=0, kind="stable").argsort(axis=0)
        self._responder, self._post = np.nonzero((rank < responders) & self.jobs.able.T)
        # All that a releasing station does not release is an exception.
        held_back = (site.trays["releases"] != 0) & (site.trays["kind"] != terms.INBOX)
        self._always = held_back[self._post]

    def plan(self, views: Array) -> None:
        site = self.site
        self._respond(views)
        self._reporter.report(filled(site.hub, site.hub))
        deliver(self._network, self._handlers)
        jobs = self._ledger.unowned(views[site.hub], site.now)
        agents, trays = match_greedily(jobs, self._ledger.travel(jobs))
        self._ledger.book(agents, trays, known_by=site.now + self._delay + 1)
        self._orders.append((agents, trays))
        if len(self._orders) > self._delay:
            self._network.send(_ORDER, site.hub, *self._orders.popleft())
        deliver(self._network, self._handlers)

    def _obey(self, orders: Array) -> None:
        self.take(orders["receiver"], orders["subject"])

    def _respond(self, views: Array) -> None:
        site, agents, posts = self.site, self._responder, self._post
        seen = views[agents, posts]
        waiting = (seen["count"] > 0) & (seen["free_at"] <= site.now)
        here = site.layout.zone[site.agents["cell"][agents]] == site.trays["zone"][posts]
        alarm = waiting & here & (self._always | (seen["priority"] == terms.STAT))
        alarm &= site.agents["load"][agents] == 0
        responding = np.zeros(site.hub, bool)
        responding[agents[alarm & (self.errands.trays[agents] == posts)]] = True
        alarm &= ~responding[agents]
        self.errands.trays[agents[alarm]] = posts[alarm]
        site.tally["rapid_responses"] += int(alarm.sum())
