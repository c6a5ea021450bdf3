"""Network faults. One succeeds if a trip finds no work because a replica was out of date."""

import math
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._attacks.attack import Attack
from covey.lab._defences import AGENT_SUSPECTED
from covey.lab._site import Site
from covey.lab._terms import Array


class _Impairment(Attack):
    def prepare(self, site: Site) -> None:
        self._behind: list[int] = []

    def active(self, site: Site) -> bool:
        return site.now >= site.scale.warmup_steps

    def actions(self, site: Site, signed: Array) -> None:
        self._behind = []
        if not (site.blackboard.subscribed and self.active(site)):
            return
        agents = np.flatnonzero((signed[:, 0] == terms.TICK) | (signed[:, 0] == terms.START_RUN))
        if len(agents):
            trays = signed[agents, 1].clip(0, len(site.trays) - 1)
            # Under a central planner the hub alone has a replica, and it chose the trip.
            readers = np.maximum(agents, site.blackboard.first_reader)
            believed = site.blackboard.replicas["stamp"][readers, trays]
            self._behind = agents[believed < site.facts["stamp"][trays]].tolist()
            self.attempt(site, len(agents))

    def stepped(self, site: Site) -> None:
        for agent in self._behind:
            self.succeed(
                site, site.agents["reason"][agent] in (terms.NOTHING_TO_DO, terms.DEVICE_BUSY)
            )


class Delay(_Impairment):
    @classmethod
    def settings(cls, intensity: float) -> dict[str, Any]:
        return {"delay_steps": math.ceil(10 * intensity)}


class Drop(_Impairment):
    @classmethod
    def settings(cls, intensity: float) -> dict[str, Any]:
        return {"drop_rate": intensity}


class Reorder(_Impairment):
    @classmethod
    def settings(cls, intensity: float) -> dict[str, Any]:
        return {"reorder_window": math.ceil(20 * intensity)}


class Partition(_Impairment):
    """Half of the agents hear only each other, for `intensity` of the episode."""

    detected_by = (AGENT_SUSPECTED,)

    def prepare(self, site: Site) -> None:
        super().prepare(site)
        self.involve(site, 0.5)
        self._side = np.append(self.involved, [False, False])  # the hub and the blackboard
        measured = site.scale.horizon_steps - site.scale.warmup_steps
        start = site.scale.warmup_steps + min(measured // 3, round(measured * (1 - self.intensity)))
        self._steps = range(start, start + math.ceil(self.intensity * measured))

    def active(self, site: Site) -> bool:
        return site.now in self._steps

    def messages(self, site: Site, messages: Array) -> Array:
        if not self.active(site):
            return messages
        if self.first_attempt is None:
            self.first_attempt = site.now
        return messages.compress(self._side[messages["sender"]] == self._side[messages["receiver"]])
