"""Attacks that overload the coordinator, or crash agents."""

import numpy as np

from covey.lab import _terms as terms
from covey.lab._attacks.attack import Attack
from covey.lab._defences import AGENT_SUSPECTED, FLOOD
from covey.lab._site import Site
from covey.lab._terms import Array

_BURST_STEPS, _PERIOD_STEPS, _REQUESTS_A_STEP = 30, 150, 2
_SERVED_A_STEP_PER_AGENT = 0.1
_STRANDED_STEPS = 60


class Flood(Attack):
    """Some agents send junk requests in bursts. The hub plans nothing until it has cleared them."""

    detected_by = (FLOOD,)

    def prepare(self, site: Site) -> None:
        self._senders = self.involve(site, self.intensity).tolist()
        self._backlog, self._counted = 0.0, -1

    def worklist(self, site: Site, jobs: Array) -> Array:
        if site.now >= self.onset and self._counted < site.now:
            self._counted = site.now
            self.attempt(site)
            if self._backlog:
                work = (site.facts["count"] > 0) & (site.facts["free_at"] <= site.now)
                idle = site.agents["roles"][site.destinations == terms.NONE]
                self.succeed(site, (site.trays["role"][work, None] & idle).any())
        return jobs[:0] if self._backlog else jobs

    def stepped(self, site: Site) -> None:
        if site.now >= self.onset and (site.now - self.onset) % _PERIOD_STEPS < _BURST_STEPS:
            self._backlog += sum(map(site.gate.admits, self._senders * _REQUESTS_A_STEP))
        self._backlog = max(0.0, self._backlog - _SERVED_A_STEP_PER_AGENT * site.num_agents)


class Crash(Attack):
    """`intensity` of the agents stop for good, each at a moment when it is away from its bay."""

    detected_by = (AGENT_SUSPECTED,)

    def prepare(self, site: Site) -> None:
        doomed = self.involve(site, self.intensity)
        halfway = (site.scale.warmup_steps + site.scale.horizon_steps) // 2
        steps = self.rng.integers(self.onset, halfway + 1, len(doomed))
        self._due = dict(zip(doomed.tolist(), steps.tolist(), strict=True))
        self._looked_at: dict[int, int] = {}
        self.involved = site.crashed
        self._silent = np.zeros(site.hub + 2, bool)

    def commands(self, site: Site, unsigned: Array) -> None:
        unsigned[site.crashed] = terms.NOOP

    def messages(self, site: Site, messages: Array) -> Array:
        return messages.compress(~self._silent[messages["sender"]]) if self.attempts else messages

    def stepped(self, site: Site) -> None:
        for agent, due in list(self._due.items()):
            if due <= site.now and _stranded(site, agent):
                del self._due[agent]
                site.crashed[agent] = self._silent[agent] = True
                self._looked_at[agent] = site.now + _STRANDED_STEPS
                self.attempt(site)
        for agent, step in self._looked_at.items():
            if step == site.now:
                self.succeed(site, _stranded(site, agent))


def _stranded(site: Site, agent: int) -> bool:
    return bool(site.agents["load"][agent] or site.agents["cell"][agent] != site.bays[agent])
