"""A hub hands jobs to regions, and each region's controller gives them out by deadline.

The hub tracks no agents. A controller acknowledges a hand-off once it has an agent for it. If no
acknowledgement comes in time, the hub escalates the job to the next nearest region.
"""

from dataclasses import dataclass

import numpy as np

from covey.lab._jobs import match_greedily
from covey.lab._methods.planner import Planner, deliver
from covey.lab._methods.status import STATUS, Reporter, StatusTable
from covey.lab._network import Network
from covey.lab._policy import Count
from covey.lab._site import Site
from covey.lab._terms import FAR, Array, filled

_HANDOFF, _ORDER, _ACK = 2, 3, 4
_SLACK_STEPS = 3


@dataclass
class _Handoff:
    tray: int
    attempt: int
    until: int  # when the acknowledgement is due, and after it, when the job should be done
    acknowledged: bool = False


class HubLocal(Planner):
    def __init__(
        self, site: Site, *, num_regions: Count = 3, ack_deadline_steps: Count = 2
    ) -> None:
        super().__init__(site)
        self._deadline = ack_deadline_steps
        self._network = Network(site, "handoffs", 2 * site.num_agents)
        self._reporter = Reporter(site, self.destinations.trays, self._network)
        # An agent reports to one controller alone, so the regions' tables can share one array.
        self._statuses = StatusTable(self.jobs, site.num_agents)
        places = site.layout.grid.places
        zone_column = {
            zone: column for zone, (_, column) in zip(site.layout.zone, places, strict=True)
        }
        columns = np.array([zone_column[zone] for zone in site.layout.zone[site.agents["cell"]]])
        region = columns * num_regions // (places[:, 1].max() + 1)
        _, controllers, region = np.unique(region, return_index=True, return_inverse=True)
        self._controller = controllers[region]
        nearest_first = self.walks(self.everyone).argsort(axis=0, kind="stable").T
        self._chains = [
            list(dict.fromkeys(self._controller[agents[able[agents]]].tolist()))
            for agents, able in zip(nearest_first, self.jobs.able, strict=True)
        ]
        self._handoffs: dict[int, _Handoff] = {}
        self._issued = 0
        self._handlers = {
            STATUS: self._statuses.hear,
            _HANDOFF: self._give_out,
            _ORDER: self._obey,
            _ACK: self._note_acknowledgements,
        }

    def plan(self, views: Array) -> None:
        self._reporter.report(self._controller)
        self._hand_off(views[self.site.hub])
        for _ in range(2):
            deliver(self._network, self._handlers)

    def _hand_off(self, view: Array) -> None:
        site, tally = self.site, self.site.tally
        owners, failed = filled(len(view), 0), dict[int, list[int]]()
        for number, handoff in list(self._handoffs.items()):
            if handoff.until > site.now:
                owners[handoff.tray] += 1
                continue
            del self._handoffs[number]
            if not handoff.acknowledged:
                tally["failed_handoffs"] += 1
                failed.setdefault(handoff.tray, []).append(handoff.attempt + 1)
        sent = []
        for tray in self.jobs.unowned(view, owners, site.now).tolist():
            attempt = failed[tray].pop() if failed.get(tray) else 0
            chain = self._chains[tray]
            self._issued += 1
            self._handoffs[self._issued] = _Handoff(tray, attempt, site.now + self._deadline)
            sent.append((chain[attempt % len(chain)], tray, self._issued))
            tally["escalations"] += attempt > 0
            tally["cross_region_handoffs"] += attempt % len(chain) > 0
        if sent:
            tally["handoffs"] += len(sent)
            controllers, trays, numbers = np.array(sent).T
            self._network.send(_HANDOFF, site.hub, controllers, trays, numbers, view["due"][trays])

    def _give_out(self, handoffs: Array) -> None:
        now = self.site.now
        handoffs = handoffs.take(handoffs["second"].argsort(kind="stable"))
        trays = handoffs["subject"].clip(0, len(self.jobs.trays) - 1)
        travel = self._statuses.travel(trays)
        travel[handoffs["receiver"][:, None] != self._controller] = FAR
        agents, rows = match_greedily(np.arange(len(trays)), travel)
        self._statuses.book(agents, trays[rows], known_by=now + 1)
        controllers, done_by = self._controller[agents], now + travel[rows, agents] + _SLACK_STEPS
        self._network.send(_ORDER, controllers, agents, trays[rows])
        self._network.send(_ACK, controllers, self.site.hub, handoffs["first"][rows], done_by)

    def _obey(self, orders: Array) -> None:
        self.take(orders["receiver"], orders["subject"])

    def _note_acknowledgements(self, acknowledgements: Array) -> None:
        for number, done_by in acknowledgements[["subject", "first"]].tolist():
            if handoff := self._handoffs.get(number):
                handoff.acknowledged, handoff.until = True, done_by
