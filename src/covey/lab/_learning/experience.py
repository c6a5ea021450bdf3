"""A reactive swarm whose agents tell each other which trips found work.

A tray's weight is the share of recent trips to it that found work. A tray with a low weight gets
fewer patrols, and counts as further away, so that fewer agents respond to it.
"""

from hashlib import sha256
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._methods.swarm_reactive import ReactiveSwarm
from covey.lab._network import Network
from covey.lab._policy import Count, Share
from covey.lab._site import Site
from covey.lab._terms import Array, filled

_SUMMARY_TOPIC = 2
_LEAST_WEIGHT = 0.25  # so a tray counts as at most four times as far away
_EXPLORATION = 0.02  # added to a tray's weight for patrols, so that it is still visited


class ExperienceSharing(ReactiveSwarm):
    def __init__(
        self, site: Site, *, share_steps: Count = 20, learning_rate: Share = 0.1, **common: Any
    ) -> None:
        super().__init__(site, **common)
        self._share_steps, self._learning_rate = share_steps, learning_rate
        self._network = Network(site, "experience", site.num_agents)
        self._trips, self._finds = filled((2, site.num_agents, len(site.trays)), 0)
        self._bound_for = filled(site.num_agents)
        self._weights = np.ones((site.num_agents, len(site.trays)))
        self._updates = self._pooled = 0
        site.learning = self._learnt

    def walks(self, agents: Array) -> Array:
        return super().walks(agents) / self._weights[agents].clip(_LEAST_WEIGHT)  # type: ignore[no-any-return]

    def appeal(self, agents: Array, walks: Array) -> Array:
        learnt: Array = self._weights[agents] + _EXPLORATION
        return learnt * super().appeal(agents, walks)

    def plan(self, views: Array) -> None:
        own, destinations = self.site.agents, self.destinations.trays
        ended = np.flatnonzero((self._bound_for != terms.NONE) & (destinations != self._bound_for))
        trays, did = self._bound_for[ended], own[ended]
        worked = (did["action"] == self.jobs.trays["action"][trays]) & (did["target"] == trays)
        self._trips[ended, trays] += 1
        self._finds[ended, trays] += worked & (did["reason"] == terms.OK)
        if self.site.now % self._share_steps == 0:
            self._share()
        self._learn(self._network.exchange())
        super().plan(views)
        self._bound_for = np.where(own["load"] == 0, destinations, terms.NONE)

    def _share(self) -> None:
        """Each summary goes to all who may work that tray."""
        agents, trays = self._trips.nonzero()
        row, peers = self.jobs.able[trays].nonzero()
        place = agents[row], trays[row]
        outcome = self._trips[place], self._finds[place]
        self._network.send(_SUMMARY_TOPIC, agents[row], peers, trays[row], *outcome)
        self._pooled += int(self._trips.sum())
        self._trips[:] = self._finds[:] = 0

    def _learn(self, summaries: Array) -> None:
        if not len(summaries):
            return
        trips, finds = np.zeros((2, *self._weights.shape))
        place = summaries["receiver"], summaries["subject"].clip(0, len(self.jobs.trays) - 1)
        np.add.at(trips, place, summaries["first"].clip(0))
        np.add.at(finds, place, summaries["second"].clip(0))
        found = (finds / trips.clip(1)).clip(0, 1)
        self._weights += (1 - (1 - self._learning_rate) ** trips) * (found - self._weights)
        self._updates += 1

    def _learnt(self) -> dict[str, Any]:
        return {
            "enabled": self._learning_rate > 0,
            "checkpoint_sha": sha256(self._weights.round(9).tobytes()).hexdigest(),
            "update_count": self._updates,
            "buffer_size": self._pooled,
            "policy_shift": self._policy_shift(),
        }

    def _policy_shift(self) -> float:
        """The share of an agent's patrols from its bay that now go elsewhere than at first.

        It is the total variation distance between the two distributions, averaged over the agents.
        """
        walks, able = self.jobs.distance[:, self.site.bays].T, self.jobs.able.T
        first, now = super().appeal(self.everyone, walks), self.appeal(self.everyone, walks)
        first, now = (able * p / (able * p).sum(1, keepdims=True).clip(1e-12) for p in (first, now))
        return round(float(abs(now - first).sum(axis=1).mean() / 2), 4)
