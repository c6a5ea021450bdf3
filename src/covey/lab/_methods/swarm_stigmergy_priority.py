"""Stigmergy: doing work leaves pheromone in its zone, more for urgent work, and it fades.

An idle agent goes to the nearby zone with the most pheromone that has work for it. It uses some of
that pheromone up, so that other agents go elsewhere. Sometimes it simply walks to the nearest work.
"""

import numpy as np

from covey.lab import _terms as terms
from covey.lab._jobs import Weight
from covey.lab._methods.planner import Planner
from covey.lab._policy import Count, Share
from covey.lab._site import Site
from covey.lab._terms import FAR, Array

_PRIORITY_WEIGHT = np.array([3, 2, 1])
_SCENT_USED = 1


class Stigmergy(Planner):
    def __init__(
        self,
        site: Site,
        *,
        pheromone_decay: Share = 0.03,
        pheromone_deposit: Weight = 1,
        reach_steps: Count = 24,
        wander_rate: Share = 0.1,
    ) -> None:
        super().__init__(site)
        self._decay, self._deposit = pheromone_decay, pheromone_deposit
        self._reach, self._wander_rate = reach_steps, wander_rate
        self._scent = np.zeros(len(site.layout.zone_names))
        self._rng = np.random.default_rng(site.stream("stigmergy"))

    def plan(self, views: Array) -> None:
        self._lay_scent(views)
        zones = self.site.trays["zone"]
        agents = np.flatnonzero(self.destinations.idle())
        walks = np.where(self.openings(views, agents) > 0, self.walks(agents), FAR)
        nearest, walk = walks.argmin(axis=1), walks.min(axis=1)
        wanders = (walk < FAR) & (self._rng.random(len(agents)) < self._wander_rate)
        self.destinations.trays[agents[wanders]] = nearest[wanders]
        adjacent = walks <= min(self._reach, FAR - 1)
        for row in np.argsort(walk, kind="stable")[: np.count_nonzero(adjacent.any(axis=1))]:
            if self._scent.max() < _SCENT_USED:
                break
            scent = np.where(adjacent[row], self._scent[zones], 0)
            if scent[tray := scent.argmax()] >= _SCENT_USED:
                self._scent[zones[tray]] -= _SCENT_USED
                self.destinations.trays[agents[row]] = tray

    def _lay_scent(self, views: Array) -> None:
        own = self.site.agents
        hands_over = own["action"] == terms.QUEUE_RUN
        works = (hands_over | (own["action"] == terms.START_RUN)) & (own["reason"] == terms.OK)
        agents, trays = np.flatnonzero(works), own["target"][works]
        seen = views["priority"][agents, trays]
        priority = np.where(hands_over[agents], own["load_priority"][agents], seen)
        self._scent *= 1 - self._decay
        amounts = self._deposit * _PRIORITY_WEIGHT[priority]
        np.add.at(self._scent, self.site.trays["zone"][trays], amounts)
