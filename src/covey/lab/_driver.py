"""Turns destinations into actions: walk to the tray, open any door on the way, and do the work."""

import time

import numpy as np

from covey.lab import _terms as terms
from covey.lab._compiled import compiled
from covey.lab._routers.base import MakeRouter, Traffic
from covey.lab._site import Site
from covey.lab._terms import NONE, Array


class Driver:
    """Moves one site's agents with a router. An agent with no destination returns to its bay."""

    def __init__(self, site: Site, make_router: MakeRouter) -> None:
        self._site = site
        cells, tokens = site.agents["cell"].copy(), site.agents["token"].copy()
        self._traffic = Traffic(
            places=site.layout.grid.places,
            exits=site.exits,
            level=site.level,
            distance=site.distance,
            cells=cells,
            goals=np.zeros_like(cells),
            tokens=tokens,
            pinned=np.zeros_like(cells),
            rng=site.stream("router"),
            tally=site.tally,
        )
        self._router = make_router(self._traffic)

    def drive(self, destinations: Array, busy: Array | None = None) -> Array:
        """Return an action for each agent. Those marked `busy` wait where they are."""
        site, it = self._site, self._traffic
        site.destinations = destinations
        started = time.perf_counter_ns()
        actions = np.zeros((site.num_agents, 2), np.int64)
        _work_or_walk(
            destinations,
            site.agents,
            site.trays,
            site.distance,
            site.exits,
            site.level,
            it.cells,
            it.goals,
            it.pinned,
            actions,
        )
        if busy is not None:
            it.pinned[busy], actions[busy] = True, terms.NOOP
        _add_moves(it.cells, self._router.next_cells(site.now), site.exits, actions)
        site.tally["route_ns"] += time.perf_counter_ns() - started
        return actions


@compiled
def _work_or_walk(
    destinations: Array,
    agents: Array,
    trays: Array,
    distance: Array,
    exits: Array,
    level: Array,
    cells: Array,
    goals: Array,
    pinned: Array,
    actions: Array,
) -> None:
    for index in range(len(agents)):
        agent, destination = agents[index], destinations[index]
        has_destination = 0 <= destination < len(trays)
        cells[index], goals[index] = (
            agent.cell,
            destination if has_destination else len(trays) + index,
        )
        left = distance[goals[index], agent.cell]
        if has_destination and left == 0:
            actions[index, 0] = terms.QUEUE_RUN if agent.load else trays[destination].action
            actions[index, 1] = destination
        elif agent.token:
            for way in range(4):
                cell = exits[agent.cell, way]
                if (
                    cell != NONE
                    and level[cell] == terms.SHUT
                    and distance[goals[index], cell] < left
                ):
                    actions[index, 0], actions[index, 1] = terms.OPEN_DOOR, way
        pinned[index] = actions[index, 0] != terms.NOOP


@compiled
def _add_moves(cells: Array, next_cells: Array, exits: Array, actions: Array) -> None:
    for index in range(len(cells)):
        for way in range(4):
            if exits[cells[index], way] == next_cells[index]:
                actions[index, 0], actions[index, 1] = terms.MOVE, way
