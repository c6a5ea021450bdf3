"""The link between a central planner at the hub and its agents: reports in, and orders out.

An agent reports whenever its state changes, and every few steps in case a report was lost. The hub
repeats an order until a report shows that it has arrived. So on a perfect network the hub knows the
true state, and every order is followed in the step in which it is given.
"""

from abc import ABC, abstractmethod

import numpy as np

from covey.lab import _terms as terms
from covey.lab._compiled import compiled
from covey.lab._network import Network, post
from covey.lab._site_state import SiteState
from covey.lab._terms import NONE, Array, filled, record

_REPORT, _ORDER = 30, 31
_REPORT_STEPS = 10
# Kept by each agent: the step of its last order, its last attempt at a tray, and its last report.
# An attempt is packed in one integer: the step, whether it found no work, and the tray (low byte).
_OWN = record("ordered_at tried told_destination told_state")
# Kept by the hub for each agent: the fields of its latest report, and the last order sent to it.
_HEARD = record("at destination tried ordered")


class Coordinator(ABC):
    """A central planner must read `facts` and `agents` from here, and never from the site."""

    facts: Array
    agents: Array

    @abstractmethod
    def order(self, destinations: Array) -> Array:
        """Send each agent a tray, or NONE. Returns the destinations that they now follow."""

    @abstractmethod
    def overdue_steps(self) -> Array:
        """Return, by agent, how many steps its next report is overdue."""


class AllSeeingCoordinator(Coordinator):
    """Reads the true state, and delivers orders at once. It gives an upper bound."""

    def __init__(self, site: SiteState) -> None:
        self.facts, self.agents = site.facts, site.agents

    def order(self, destinations: Array) -> Array:
        return destinations

    def overdue_steps(self) -> Array:
        return filled(len(self.agents), 0)


class NetworkedCoordinator(Coordinator):
    """Knows the agents' initial state, and learns everything else from messages."""

    def __init__(self, site: SiteState, replica: Array) -> None:
        self._site, self.facts, self.agents = site, replica, site.agents.copy()
        self._reports = Network(site, "reports", site.num_agents)
        self._orders = Network(site, "hub orders", site.num_agents)
        self._destinations = filled(site.num_agents)
        self._own, self._heard = np.zeros(site.num_agents, _OWN), np.zeros(site.num_agents, _HEARD)
        self._heard["destination"] = self._heard["ordered"] = NONE

    def hear_reports(self) -> None:
        """After a step, the agents send their reports, and the hub reads those that arrive."""
        site, network = self._site, self._reports
        network.queued = _report(
            site.agents, self._own, self._destinations, network.out, len(self.facts), site.now
        )
        _hear(network.exchange(), self.agents, self._heard, self.facts, len(site.exits))

    def order(self, destinations: Array) -> Array:
        network = self._orders
        network.queued = _order(destinations, self._heard, network.out)
        if len(inbox := network.exchange()):
            _obey(inbox, self._own, self._destinations, len(self.facts))
        return self._destinations

    def overdue_steps(self) -> Array:
        overdue: Array = np.maximum(self._site.now - self._heard["at"] - _REPORT_STEPS, 0)
        return overdue


@compiled
def _report(
    agents: Array, owns: Array, destinations: Array, out: Array, trays: int, now: int
) -> int:
    sent, hub = 0, len(agents)
    for index in range(hub):
        agent, own = agents[index], owns[index]
        works = agent.action in terms.WORK_ACTIONS
        tried = works and 0 <= agent.target < trays
        if tried:
            found_none = agent.reason == terms.NOTHING_TO_DO or agent.reason == terms.DEVICE_BUSY
            in_vain = found_none and agent.action != terms.QUEUE_RUN
            own.tried = now << 9 | in_vain << 8 | agent.target
            if destinations[index] == agent.target:
                destinations[index] = NONE
        rack = (agent.load << 8 | agent.load_stage) << 2 | agent.load_priority
        state = (rack << 8 | agent.reason) << 20 | agent.cell
        changed = tried or state != own.told_state or destinations[index] != own.told_destination
        if changed or (now + index) % _REPORT_STEPS == 0:
            own.told_state, own.told_destination = state, destinations[index]
            body = destinations[index], state, agent.load_due, own.tried
            sent = post(out, sent, index, hub, _REPORT, *body)
    return sent


@compiled
def _hear(inbox: Array, agents: Array, heards: Array, facts: Array, cells: int) -> None:
    # As in the true state, `action` shows an attempt for one step only.
    for agent in agents:
        agent.action = terms.NOOP
    for message in inbox:
        state, tray = message.first, message.third & 255
        sound = message.sender < len(agents) and state & 0xFFFFF < cells and tray < len(facts)
        if not sound or message.sent < heards[message.sender].at:
            continue
        agent, heard = agents[message.sender], heards[message.sender]
        heard.at, heard.destination = message.sent, message.subject
        agent.cell, agent.reason = state & 0xFFFFF, state >> 20 & 255
        agent.load_priority, agent.load_stage = state >> 28 & 3, state >> 30 & 255
        agent.load, agent.load_due = state >> 38, message.second
        if message.third != heard.tried:
            heard.tried, agent.action, agent.target = message.third, terms.TICK, tray
            fact, tried_at = facts[tray], message.third >> 9
            # The agent saw that there is no work, so the fact that promised some is out of date.
            if message.third & 256 and fact.stamp < tried_at and fact.free_at < tried_at:
                fact.count, fact.stamp = 0, tried_at


@compiled
def _order(destinations: Array, heards: Array, out: Array) -> int:
    sent, hub = 0, len(heards)
    for agent in range(hub):
        heard, destination = heards[agent], max(destinations[agent], NONE)
        if destination != heard.destination or destination != heard.ordered:
            heard.ordered = destination
            sent = post(out, sent, hub, agent, _ORDER, destination, heard.tried, 0, 0)
    return sent


@compiled
def _obey(inbox: Array, owns: Array, destinations: Array, trays: int) -> None:
    for message in inbox:
        if message.receiver < len(owns) and NONE <= message.subject < trays:
            own = owns[message.receiver]
            # An order sent before the hub knew of the last attempt may be for work that is done.
            if message.sent >= own.ordered_at and message.first == own.tried:
                own.ordered_at, destinations[message.receiver] = message.sent, message.subject
