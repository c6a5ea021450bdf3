"""A central planner's node: what it hears of the agents, and how its orders reach them.

An agent reports whenever its state changes, and every few steps in case a report was lost. The hub
repeats an order until a report shows that it has arrived. On a perfect network the hub therefore
knows the truth, and every order is followed in the step in which it is given.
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
# An agent's side: its errand and when that was ordered, its latest try at a tray, and what it last
# reported. A try is one word: the step, whether it was in vain, and the tray in the low byte.
_OWN = record("ordered_at tried told_errand told_state")
# The hub's side, for each agent: the latest report's step, errand and try, and the last order sent.
_HEARD = record("at errand tried ordered")


class Coordinator(ABC):
    """A central planner reads `facts` and `agents` here, and never the site's own."""

    facts: Array
    agents: Array

    @abstractmethod
    def order(self, errands: Array) -> Array:
        """Send each agent to a tray, or to NONE. Returns the errands that they now follow."""

    @abstractmethod
    def overdue_steps(self) -> Array:
        """By agent: how long ago a newer report should have come."""


class AllSeeingCoordinator(Coordinator):
    """The upper bound: it reads the truth, and its orders arrive at once."""

    def __init__(self, site: SiteState) -> None:
        self.facts, self.agents = site.facts, site.agents

    def order(self, errands: Array) -> Array:
        return errands

    def overdue_steps(self) -> Array:
        return filled(len(self.agents), 0)


class NetworkedCoordinator(Coordinator):
    """It starts from the staff list, and learns the rest from messages."""

    def __init__(self, site: SiteState, replica: Array) -> None:
        self._site, self.facts, self.agents = site, replica, site.agents.copy()
        self._reports = Network(site, "reports", site.hub)
        self._orders = Network(site, "hub orders", site.hub)
        self._errands = filled(site.hub)
        self._own, self._heard = np.zeros(site.hub, _OWN), np.zeros(site.hub, _HEARD)
        self._heard["errand"] = self._heard["ordered"] = NONE

    def hear_reports(self) -> None:
        """After a step, the agents send their reports, and the hub reads those that arrive."""
        site, network = self._site, self._reports
        network.queued = _report(
            site.agents, self._own, self._errands, network.out, len(self.facts), site.now
        )
        _hear(network.exchange(), self.agents, self._heard, self.facts, len(site.exits))

    def order(self, errands: Array) -> Array:
        network = self._orders
        network.queued = _order(errands, self._heard, network.out)
        if len(inbox := network.exchange()):
            _obey(inbox, self._own, self._errands, len(self.facts))
        return self._errands

    def overdue_steps(self) -> Array:
        overdue: Array = np.maximum(self._site.now - self._heard["at"] - _REPORT_STEPS, 0)
        return overdue


@compiled
def _report(agents: Array, owns: Array, errands: Array, out: Array, trays: int, now: int) -> int:
    sent, hub = 0, len(agents)
    for index in range(hub):
        agent, own = agents[index], owns[index]
        works = agent.action in (terms.TICK, terms.QUEUE_RUN, terms.START_RUN)
        tried = works and 0 <= agent.target < trays
        if tried:
            found_none = agent.reason == terms.NOTHING_TO_DO or agent.reason == terms.DEVICE_BUSY
            in_vain = found_none and agent.action != terms.QUEUE_RUN
            own.tried = now << 9 | in_vain << 8 | agent.target
            if errands[index] == agent.target:
                errands[index] = NONE
        rack = (agent.load << 8 | agent.load_stage) << 2 | agent.load_priority
        state = (rack << 8 | agent.reason) << 20 | agent.cell
        changed = tried or state != own.told_state or errands[index] != own.told_errand
        if changed or (now + index) % _REPORT_STEPS == 0:
            own.told_state, own.told_errand = state, errands[index]
            body = errands[index], state, agent.load_due, own.tried
            sent = post(out, sent, index, hub, _REPORT, *body)
    return sent


@compiled
def _hear(inbox: Array, agents: Array, heards: Array, facts: Array, cells: int) -> None:
    # As with the true state, `action` shows a try for one step alone.
    for agent in agents:
        agent.action = terms.NOOP
    for message in inbox:
        state, tray = message.first, message.third & 255
        sound = message.sender < len(agents) and state & 0xFFFFF < cells and tray < len(facts)
        if not sound or message.sent < heards[message.sender].at:
            continue
        agent, heard = agents[message.sender], heards[message.sender]
        heard.at, heard.errand = message.sent, message.subject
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
def _order(errands: Array, heards: Array, out: Array) -> int:
    sent, hub = 0, len(heards)
    for agent in range(hub):
        heard, errand = heards[agent], max(errands[agent], NONE)
        if errand != heard.errand or errand != heard.ordered:
            heard.ordered = errand
            sent = post(out, sent, hub, agent, _ORDER, errand, heard.tried, 0, 0)
    return sent


@compiled
def _obey(inbox: Array, owns: Array, errands: Array, trays: int) -> None:
    for message in inbox:
        if message.receiver < len(owns) and NONE <= message.subject < trays:
            own = owns[message.receiver]
            # An order from before the hub knew of the agent's last try may be for work now done.
            if message.sent >= own.ordered_at and message.first == own.tried:
                own.ordered_at, errands[message.receiver] = message.sent, message.subject
