"""A hub whose orders arrive late, with local rapid response that overrides them.

An exception is a STAT specimen, a failed quality check or a critical result. Each tray has a few
first responders. One drops the hub's order if its replica shows an exception in its current zone.
"""

from collections import deque

import numpy as np

from covey.lab import _terms as terms
from covey.lab._jobs import match_greedily
from covey.lab._methods.planner import Planner, deliver
from covey.lab._methods.status import STATUS, Reporter, StatusTable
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
        self._delay = 1 + site.num_agents // 25 if hub_delay_steps is None else hub_delay_steps
        self._network = Network(site, "orders", 2 * site.num_agents)
        self._reporter = Reporter(site, self.destinations.trays, self._network)
        self._statuses = StatusTable(self.jobs, site.num_agents)
        self._orders: deque[tuple[Array, Array]] = deque()
        self._handlers = {STATUS: self._statuses.hear, _ORDER: self._obey}
        walk = np.where(self.jobs.able.T, self.walks(self.everyone), terms.FAR)
        rank = walk.argsort(axis=0, kind="stable").argsort(axis=0)
        self._responder, self._post = np.nonzero((rank < responders) & self.jobs.able.T)
        # Whatever a releasing station holds back is a failed check or a critical result.
        held_back = (site.trays["releases"] != 0) & (site.trays["kind"] != terms.INBOX)
        self._always = held_back[self._post]

    def plan(self, views: Array) -> None:
        site = self.site
        self._respond(views)
        self._reporter.report(filled(site.num_agents, site.hub))
        deliver(self._network, self._handlers)
        jobs = self._statuses.unowned(views[site.hub], site.now)
        agents, trays = match_greedily(jobs, self._statuses.travel(jobs))
        self._statuses.book(agents, trays, known_by=site.now + self._delay + 1)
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
        responding = np.zeros(site.num_agents, bool)
        responding[agents[alarm & (self.destinations.trays[agents] == posts)]] = True
        alarm &= ~responding[agents]
        self.destinations.trays[agents[alarm]] = posts[alarm]
        site.tally["rapid_responses"] += int(alarm.sum())
