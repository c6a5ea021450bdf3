"""Status reports for the methods that have their own message protocol, and the receiver's table."""

from typing import Any

import numpy as np

from covey.lab._jobs import Jobs
from covey.lab._network import Network
from covey.lab._site import Site
from covey.lab._terms import NONE, Array, filled

STATUS = 1
_REPORT_STEPS = 10


class Reporter:
    """Sends an agent's status when its destination changes, and every few steps in case of loss."""

    def __init__(self, site: Site, destinations: Array, network: Network) -> None:
        self._site, self._destinations, self._network = site, destinations, network
        self._reported, self._phase = (
            filled(site.num_agents, NONE - 1),
            np.arange(site.num_agents) % _REPORT_STEPS,
        )

    def report(self, receivers: Array) -> None:
        """Queue the reports that are due. `receivers` is by agent."""
        due = (self._destinations != self._reported) | (
            self._phase == self._site.now % _REPORT_STEPS
        )
        self._reported[:] = self._destinations
        agents = np.flatnonzero(due)
        self.send(agents, receivers[agents])

    def send(self, agents: Array, receivers: Any) -> None:
        """Queue a report from each of these agents."""
        own = self._site.agents
        status = self._destinations[agents], own["cell"][agents], own["load"][agents]
        self._network.send(STATUS, agents, receivers, *status)


class StatusTable:
    """What a coordinator knows of each agent, from its reports and from the orders sent to it."""

    def __init__(self, jobs: Jobs, agents: int) -> None:
        self._jobs = jobs
        self.cells, self._destinations = filled(agents), filled(agents)
        self._loads, self._current_from, self._heard = filled((3, agents), 0)

    def hear(self, reports: Array) -> None:
        """Apply STATUS messages, except those that are out of date."""
        reports = reports.compress(reports["sender"] < len(self.cells))
        reports = reports.compress(reports["sent"] >= self._current_from[reports["sender"]])
        agents = reports["sender"]
        self._destinations[agents] = reports["subject"].clip(NONE, len(self._jobs.trays) - 1)
        self.cells[agents], self._loads[agents] = reports["first"], reports["second"]
        self._current_from[agents] = self._heard[agents] = reports["sent"]

    def book(self, agents: Any, trays: Any, known_by: int) -> None:
        """Record orders. Reports sent before step `known_by` predate them, and are ignored."""
        self._destinations[agents], self._current_from[agents] = trays, known_by

    def idle(self) -> Array:
        """By agent: whether it is believed to be free for a job."""
        return self._jobs.present((self._destinations == NONE) & (self._loads == 0))

    def least_walks(self, agents: Array, trays: Array, when: Array) -> Array:
        """Return the least distance each agent can have left at `when`, by its last report."""
        since, cells = when - self._heard[agents], self.cells[agents]
        known = (since >= 0) & (cells >= 0) & (cells < self._jobs.distance.shape[1])
        return (self._jobs.distance[trays, cells * known] - since) * known  # type: ignore[no-any-return]

    def unowned(self, view: Array, now: int) -> Array:
        """Return the jobs that no agent is believed to be going to, most urgent first."""
        return self._jobs.unowned(view, self._jobs.owners(self._destinations, self._loads), now)

    def travel(self, jobs: Array) -> Array:
        """Return the steps by job and agent, from each agent's last reported cell."""
        return self._jobs.travel(jobs, self.cells, self.idle())
