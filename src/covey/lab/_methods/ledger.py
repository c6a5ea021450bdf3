"""What a coordinator believes of the agents, from their reports alone."""

from typing import Any

import numpy as np

from covey.lab._jobs import Jobs
from covey.lab._network import Network
from covey.lab._site import Site
from covey.lab._terms import NONE, Array, filled

STATUS = 1
_REPORT_STEPS = 10


class Reporter:
    """The agents' side: each reports a new errand, and every few steps in case one is lost."""

    def __init__(self, site: Site, errands: Array, network: Network) -> None:
        self._site, self._errands, self._network = site, errands, network
        self._reported, self._phase = (
            filled(site.hub, NONE - 1),
            np.arange(site.hub) % _REPORT_STEPS,
        )

    def report(self, receivers: Array) -> None:
        """Queue the reports that are due. `receivers` is by agent."""
        due = (self._errands != self._reported) | (self._phase == self._site.now % _REPORT_STEPS)
        self._reported[:] = self._errands
        agents = np.flatnonzero(due)
        self.send(agents, receivers[agents])

    def send(self, agents: Array, receivers: Any) -> None:
        """Queue a report from each of these agents."""
        own = self._site.agents
        status = self._errands[agents], own["cell"][agents], own["load"][agents]
        self._network.send(STATUS, agents, receivers, *status)


class Ledger:
    def __init__(self, jobs: Jobs, agents: int) -> None:
        self._jobs = jobs
        self.cells, self._errands = filled(agents), filled(agents)
        self._loads, self._current_from, self._heard = filled((3, agents), 0)

    def hear(self, reports: Array) -> None:
        """Take in STATUS messages, but for those that are out of date."""
        reports = reports.compress(reports["sender"] < len(self.cells))
        reports = reports.compress(reports["sent"] >= self._current_from[reports["sender"]])
        agents = reports["sender"]
        self._errands[agents] = reports["subject"].clip(NONE, len(self._jobs.trays) - 1)
        self.cells[agents], self._loads[agents] = reports["first"], reports["second"]
        self._current_from[agents] = self._heard[agents] = reports["sent"]

    def book(self, agents: Any, trays: Any, known_by: int) -> None:
        """Reports from before the order can have arrived say nothing about it."""
        self._errands[agents], self._current_from[agents] = trays, known_by

    def idle(self) -> Array:
        """By agent: whether it is believed to be free for a job."""
        return self._jobs.present((self._errands == NONE) & (self._loads == 0))

    def least_walks(self, agents: Array, trays: Array, when: Array) -> Array:
        """How near each agent can have come to its tray by then, from where it last reported."""
        since, cells = when - self._heard[agents], self.cells[agents]
        known = (since >= 0) & (cells >= 0) & (cells < self._jobs.distance.shape[1])
        return (self._jobs.distance[trays, cells * known] - since) * known  # type: ignore[no-any-return]

    def unowned(self, view: Array, now: int) -> Array:
        """The jobs that no one is believed to be on the way to, most pressing first."""
        return self._jobs.unowned(view, self._jobs.owners(self._errands, self._loads), now)

    def travel(self, jobs: Array) -> Array:
        """Steps by job and agent, from where each was last heard of."""
        return self._jobs.travel(jobs, self.cells, self.idle())
