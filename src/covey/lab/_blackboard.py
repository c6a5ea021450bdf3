"""A site's log of facts, and each node's own replica of it, fed over the network."""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._chain import HashChain
from covey.lab._compiled import compiled
from covey.lab._defences import AUDIT_STEPS, audit_views
from covey.lab._network import Network, post
from covey.lab._terms import Array

if TYPE_CHECKING:
    from covey.lab._site import Site

FACT_TOPIC = 0
_OLDEST = 600
_COLUMNS = ("tray", "count", "priority", "due", "free_at", "t_event")


class Blackboard:
    """The log has one entry a step: the trays that changed, and those whose heartbeat is due."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.log = HashChain()
        self._news = terms.filled((len(site.trays), len(_COLUMNS)))
        self._network: Network | None = None
        self._views = np.zeros((site.hub + 1, len(site.trays)), terms.FACT)
        # How often an entry of a replica was out of date by 0, 1, 2... steps.
        self.view_ages = terms.filled(_OLDEST + 1, 0)

    def publish(self) -> None:
        news = self._gather(self._site.scale.heartbeat_steps)
        self.log.append(news.tobytes())
        if self._network:
            self._deliver(self._network, news)

    @property
    def subscribed(self) -> bool:
        return self._network is not None

    def views(self) -> Array:
        """The replicas, by node and tray. The nodes subscribe when the first of them looks."""
        if self._network is None:
            self._network = Network(self._site, "facts", self._views.size)
            self._deliver(self._network, self._gather(heartbeat=1))
        return self._views

    def _gather(self, heartbeat: int) -> Array:
        return self._news[: _gather(self._site.facts, self._news, heartbeat, self._site.now)]

    def _deliver(self, network: Network, news: Array) -> None:
        site = self._site
        network.queued = _fan_out(news, network.out, site.hub)
        _apply(network.exchange(), self._views, site.agents, site.facts, self.view_ages, site.now)
        site.tamper.views(site, self._views)
        if site.scale.audit_views and site.now % AUDIT_STEPS == 0:
            audit_views(site, self._views)

    def events(self) -> Iterator[dict[str, Any]]:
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
def _gather(facts: Array, news: Array, heartbeat: int, now: int) -> int:
    count = 0
    for tray in range(len(facts)):
        fact = facts[tray]
        if fact.stamp == now or (now + tray) % heartbeat == 0:
            values = (tray, fact.count, fact.priority, fact.due, fact.free_at, fact.stamp)
            for column in range(len(values)):
                news[count, column] = values[column]
            count += 1
    return count


@compiled
def _fan_out(news: Array, out: Array, hub: int) -> int:
    sent = 0
    for row in news:
        for node in range(hub + 1):
            amount = row[1] * 4 + row[2]  # the count and the priority share a word
            sent = post(out, sent, hub + 1, node, FACT_TOPIC, row[0], amount, row[3], row[4])
    return sent


@compiled
def _apply(inbox: Array, views: Array, agents: Array, facts: Array, ages: Array, now: int) -> None:
    for message in inbox:
        if 0 <= message.subject < len(facts):
            seen = views[message.receiver, message.subject]
            if message.sent >= seen.stamp:
                seen.count, seen.priority = (
                    message.first >> 2,
                    min(message.first & 3, terms.ROUTINE),
                )
                seen.due, seen.free_at, seen.stamp = message.second, message.third, message.sent
    for index in range(len(agents)):
        agent = agents[index]
        # Who found no work at a tray has seen that for itself, whatever the network says.
        in_vain = agent.reason == terms.NOTHING_TO_DO or agent.reason == terms.DEVICE_BUSY
        if in_vain and (agent.action == terms.TICK or agent.action == terms.START_RUN):
            seen = views[index, agent.target]
            if seen.stamp < now:
                seen.count, seen.stamp = 0, now
    sampled = views[now % len(views)]
    for tray in range(len(facts)):
        behind = sampled[tray].stamp < facts[tray].stamp
        ages[min(now - facts[tray].stamp + 1, len(ages) - 1) if behind else 0] += 1
