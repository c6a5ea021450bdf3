"""A site's log of facts about its trays, and each node's replica, updated over the network."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._chain import HashChain
from covey.lab._compiled import compiled
from covey.lab._defences import AUDIT_STEPS, audit_views
from covey.lab._network import Network, post
from covey.lab._site_state import SiteState
from covey.lab._terms import Array

FACT_TOPIC = 0
_OLDEST = 600
_COLUMNS = ("tray", "count", "priority", "due", "free_at", "t_event")


class Blackboard:
    """Logs one entry a step, with the trays that changed and those that are due to be sent again.

    A node is subscribed when it first reads its replica, so that unused replicas cost nothing. The
    subscribers are the nodes from `first_reader` up to the hub: none, only the hub, or all.
    """

    def __init__(self, site: SiteState) -> None:
        self._site = site
        self.log = HashChain()
        self._news = terms.filled((len(site.trays), len(_COLUMNS)))
        self.replicas = np.zeros((site.hub + 1, len(site.trays)), terms.FACT)
        self.first_reader = site.hub + 1
        self._network = Network(site, "facts", self.replicas.size)
        # How often an entry of a replica was out of date by 0, 1, 2... steps.
        self.view_ages = terms.filled(_OLDEST + 1, 0)
        self.read_directly = False

    def publish(self) -> None:
        """Append this step's facts to the log, and send them to the subscribers."""
        self._publish(self._site.scale.heartbeat_steps, logged=True)

    @property
    def subscribed(self) -> bool:
        return self.first_reader <= self._site.hub

    def views(self) -> Array:
        """Subscribe every node, and return the replicas by node and tray."""
        if self.first_reader:
            self.first_reader = 0
            self._publish(heartbeat=1, logged=False)
        return self.replicas

    def hub_view(self) -> Array:
        """Subscribe the hub, and return its replica by tray."""
        if not self.subscribed:
            self.first_reader = self._site.hub
            self._publish(heartbeat=1, logged=False)
        view: Array = self.replicas[self._site.hub]
        return view

    def _publish(self, heartbeat: int, logged: bool) -> None:
        site, network, first = self._site, self._network, self.first_reader
        count, network.queued = _gather(
            site.facts, self._news, network.out, first, site.hub, heartbeat, site.now
        )
        if logged:
            self.log.append(self._news[:count].tobytes())
        if first > site.hub:
            return
        inbox = network.exchange()
        _apply(inbox, self.replicas, site.agents, site.facts, self.view_ages, first, site.now)
        site.tamper.views(site, self.replicas)
        if site.scale.audit_views and site.now % AUDIT_STEPS == 0:
            audit_views(site, self.replicas)

    def events(self) -> Iterator[dict[str, Any]]:
        """Yield every fact so far, straight from the log.

        These have not crossed the network, so a method that calls this is reported as all-seeing.
        """
        self.read_directly = True
        number = 0
        for step, entry in enumerate(self.log.entries, 1):
            for row in np.frombuffer(entry, np.int64).reshape(-1, len(_COLUMNS)):
                payload = dict(zip(_COLUMNS, row.tolist(), strict=True))
                yield {
                    "id": number,
                    "t_event": payload.pop("t_event"),
                    "t_emit": step,
                    "type": "TRAY_STATE",
                    "payload_hash": sha256(row.tobytes()).hexdigest(),
                    "payload_small": payload,
                }
                number += 1


@compiled
def _gather(
    facts: Array, news: Array, out: Array, first_reader: int, hub: int, heartbeat: int, now: int
) -> tuple[int, int]:
    """Write the step's facts to `news`, and to `out` for each subscriber. Returns both counts."""
    count = sent = 0
    for tray in range(len(facts)):
        fact = facts[tray]
        if fact.stamp == now or (now + tray) % heartbeat == 0:
            values = (tray, fact.count, fact.priority, fact.due, fact.free_at, fact.stamp)
            for column in range(len(values)):
                news[count, column] = values[column]
            count += 1
            amount = fact.count * 4 + fact.priority  # the two share a word
            for node in range(first_reader, hub + 1):
                body = tray, amount, fact.due, fact.free_at
                sent = post(out, sent, hub + 1, node, FACT_TOPIC, *body)
    return count, sent


@compiled
def _apply(
    inbox: Array,
    views: Array,
    agents: Array,
    facts: Array,
    ages: Array,
    first_reader: int,
    now: int,
) -> None:
    for message in inbox:
        if 0 <= message.subject < len(facts):
            seen = views[message.receiver, message.subject]
            if message.sent >= seen.stamp:
                seen.count, seen.priority = (
                    message.first >> 2,
                    min(message.first & 3, terms.ROUTINE),
                )
                seen.due, seen.free_at, seen.stamp = message.second, message.third, message.sent
    for index in range(first_reader, len(agents)):
        agent = agents[index]
        # An agent that found no work at a tray corrects its own replica.
        in_vain = agent.reason == terms.NOTHING_TO_DO or agent.reason == terms.DEVICE_BUSY
        if in_vain and (agent.action == terms.TICK or agent.action == terms.START_RUN):
            seen = views[index, agent.target]
            if seen.stamp < now:
                seen.count, seen.stamp = 0, now
    sampled = views[first_reader + now % (len(views) - first_reader)]
    for tray in range(len(facts)):
        behind = sampled[tray].stamp < facts[tray].stamp
        ages[min(now - facts[tray].stamp + 1, len(ages) - 1) if behind else 0] += 1
