"""The base class of the built-in allocators. It keeps each agent's short queue of jobs."""

from abc import ABC, abstractmethod
from typing import Annotated

from msgspec import Meta

from covey.lab._compiled import compiled, fill
from covey.lab._jobs import Jobs, agents_needed, just_tried
from covey.lab._site import Site
from covey.lab._terms import NONE, Array, filled

Depth = Annotated[int, Meta(ge=1, le=8)]


class SiteAllocator(ABC):
    """Allocates one site's jobs from the hub, using only what has arrived over the network."""

    def __init__(self, site: Site, queue_depth: int) -> None:
        self.site, self.jobs = site, Jobs(site)
        self.view, self.agents = site.coordinator.facts, site.coordinator.agents
        self.owned = filled((site.num_agents, queue_depth))
        self._owners = filled(len(site.trays))
        self.cells = filled(site.num_agents)
        self.commitments = filled(site.num_agents)  # the jobs owned, and the rack in hand

    @abstractmethod
    def assign(self, jobs: Array, travel: Array) -> tuple[Array, Array]:
        """Return agents, and the tray that each gets. `travel` is steps by job and agent."""

    def overrule(self, agents: Array, trays: Array) -> None:
        """Replace these agents' queues with one tray each, or with NONE."""
        self.owned[agents] = NONE
        self.owned[agents, 0] = trays

    def allocate(self) -> Array:
        site, owned = self.site, self.owned
        if site.suspected:
            owned[site.suspected] = NONE
        _release(
            owned,
            self._owners,
            self.cells,
            self.commitments,
            self.agents,
            site.trays,
            self.view,
            site.now,
        )
        jobs = self.jobs.unowned(self.view, self._owners, site.now)
        if len(jobs):
            travel = self.jobs.travel(jobs, self.cells, self.commitments < owned.shape[1])
            _own(owned, *self.assign(jobs, travel))
        return owned


@compiled
def _own(owned: Array, agents: Array, trays: Array) -> None:
    for pair in range(len(agents)):
        for slot in range(owned.shape[1]):
            if owned[agents[pair], slot] == NONE:
                owned[agents[pair], slot] = trays[pair]
                break


@compiled
def _release(
    owned: Array,
    owners: Array,
    cells: Array,
    commitments: Array,
    agents: Array,
    trays: Array,
    facts: Array,
    now: int,
) -> None:
    """Drop the jobs that were just attempted or are no longer needed, and count the rest."""
    fill(owners, 0)
    for index in range(len(agents)):
        agent = agents[index]
        cells[index], commitments[index], tried = agent.cell, agent.load > 0, just_tried(agent)
        for slot in range(owned.shape[1]):
            tray = owned[index, slot]
            if tray == NONE:
                continue
            if tray == tried:
                owned[index, slot] = tried = NONE
            elif owners[tray] >= agents_needed(trays[tray], facts[tray], now):
                owned[index, slot] = NONE
            else:
                owners[tray] += 1
                commitments[index] += 1
