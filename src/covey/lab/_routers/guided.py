"""PIBT along paths that avoid congestion, worked out from the map and the traffic alone.

A move costs one step. It costs more where agents plan to come the other way, where many plan to
pass, and where agents were lately held up. Each agent ranks its next cells by the cheapest path to
its goal, which it recomputes every so often. Its path is added to the expected flow, so one-way
lanes form: a passage that is mostly used in one direction becomes expensive in the other.

Agents near their goals choose first, so that they are not pushed off course at the end of a trip.
Time spent travelling counts too, so an agent that is held up comes first in the end.

Costs cannot steer agents around a narrow passage that has no alternative. Three more things keep
the crowd there moving. Agents prefer cells with fewer neighbours. Agents in the busiest cells
choose later, since a push from there drives a whole line backwards. And a local search improves
the moves that PIBT chose.

Costs leave PIBT few ties to break at random, so two agents at a dead end could push each other back
and forth for ever. An agent that is stuck therefore uses plain PIBT until it gets away.
"""

from typing import Annotated

import numpy as np
from msgspec import Meta

from covey._errors import UsageError
from covey.lab._compiled import compiled, fill, helper
from covey.lab._policy import Count, Share
from covey.lab._routers.base import Traffic
from covey.lab._routers.local_search import LocalSearch
from covey.lab._routers.pibt import STEP_COST, Pibt
from covey.lab._terms import NONE, PUBLIC, Array, filled

Cost = Annotated[float, Meta(ge=0, le=1000)]

_MAX_TABLE = 250_000_000  # agents times cells
_NO_WAY = np.float32(1e30)
_STAY = 4  # the fifth choice, after the four directions
# Each further move of a plan counts this much less towards the flow, as it is less certain.
_FADE = 0.05
_FORGETTING = 0.05  # the share of the flow and of the stalls that is forgotten in a step
_WRONG_WAY_COST = 1.2  # of a move against all the traffic on its edge, however light that is
_LIGHT_TRAFFIC = 0.02  # the flow below which an edge has no clear direction
_WAIT_COST = 6  # an agent would rather wait than take a detour that costs more than this
_NEIGHBOUR_COST = 0.5  # for each other agent that now stands next to a cell
_STUCK_CELLS, _STUCK_STEPS = 2, 40  # an agent is stuck if it stays this close for this long
_AGE_WEIGHT = 0.1  # steps of distance that one step on the way is worth, in the order of choosing
_BUSY_WEIGHT = 10  # steps of distance that a flow of one agent a step through its cell counts as


class Guided:
    def __init__(
        self,
        traffic: Traffic,
        *,
        swap_rate: Share = 0.55,
        refresh_steps: Count = 50,
        contraflow_cost: Cost = 6,
        crowding_cost: Cost = 1.8,
        stall_cost: Cost = 3,
    ) -> None:
        agents, cells = len(traffic.cells), len(traffic.exits)
        if agents * cells > _MAX_TABLE:
            raise UsageError(
                f"Guiding {agents} agents on this map would not fit in memory. "
                "Use fewer agents, or the pibt router."
            )
        self._traffic, self._pibt = traffic, Pibt(traffic, swap_rate=swap_rate)
        self._local_search, self._refresh_steps = LocalSearch(traffic), refresh_steps
        self._prices = float(contraflow_cost), float(crowding_cost), float(stall_cost)
        self._entries = filled(
            (cells, 4)
        )  # by cell and direction: the cell that such a move starts in
        before, ways = np.nonzero(traffic.exits != NONE)
        self._entries[traffic.exits[before, ways], ways] = before
        # By cell and direction, what agents plan to do, and what a move costs.
        self._flow, self._costs = np.zeros((cells, 4)), np.ones((cells, 4), np.float32)
        self._stalls = np.zeros(cells)  # how often an agent there did not get its first choice
        self._to_go = np.empty((agents, cells), np.float32)  # the cost to each agent's goal
        self._bound_for, self._set_out, self._first_choice = filled((3, agents))
        self._preferences = filled((agents, _STAY + 1))
        self._anchor, self._anchored_at = filled((agents, 2)), filled(agents)
        self._search, self._occupied = filled((2, cells), 0), filled(cells)
        self._rounds, self._remembered_rounds, self._scale = 0, 0.0, 0.0

    def next_cells(self, now: int) -> Array:
        it = self._traffic
        self._set_out[self._bound_for != it.goals] = now
        # Before the first step, agents plan in turn, so that lanes are there from the start.
        for _ in range(1 if self._rounds else min(self._refresh_steps, len(it.cells)) + 1):
            self._update_guidance()
        _rank_moves(
            it.exits, self._costs, self._to_go, it.cells, self._preferences, self._first_choice
        )
        _price_neighbours(it.exits, it.cells, self._first_choice, self._occupied, self._preferences)
        left = it.distance[it.goals, it.cells]
        busy, age = self._scale * self._flow[it.cells].sum(axis=1), now - self._set_out
        turn = np.where(left, left + _BUSY_WEIGHT * busy - _AGE_WEIGHT * age, np.inf)
        order, stuck = turn.argsort(kind="stable"), self._stuck(now)
        chosen = self._pibt.choose(order, self._preferences, stuck)
        # A stuck agent keeps its move, so that the search cannot starve it for the others' gain.
        self._local_search.improve(chosen, order, self._preferences, stuck | (it.pinned != 0))
        self._stalls *= 1 - _FORGETTING
        self._stalls[it.cells] += _FORGETTING * (chosen != self._first_choice)
        return chosen

    def _stuck(self, now: int) -> Array:
        """By agent: whether it has been in the same few cells for long, on its way to one goal."""
        here = self._traffic.places[self._traffic.cells]
        got_away = (abs(here - self._anchor).sum(axis=1) > _STUCK_CELLS) | (self._set_out == now)
        self._anchor[got_away], self._anchored_at[got_away] = here[got_away], now
        stuck: Array = now - self._anchored_at > _STUCK_STEPS
        return stuck

    def _update_guidance(self) -> None:
        it, period = self._traffic, self._refresh_steps
        self._flow *= 1 - _FORGETTING
        self._remembered_rounds = (1 - _FORGETTING) * self._remembered_rounds + 1
        for agent in np.flatnonzero(self._bound_for != it.goals).tolist():
            self._plan(agent)
        for agent in range(self._rounds % period, len(it.cells), period):
            self._plan(agent)
            _add_flow(it.exits, self._costs, self._to_go[agent], it.cells[agent], self._flow)
        self._rounds += 1
        # Scaled so that each agent's plan weighs about 1 in all, whatever the period.
        self._scale = scale = _FADE * period / self._remembered_rounds
        _price_moves(it.exits, self._flow, scale, self._stalls, *self._prices, self._costs)

    def _plan(self, agent: int) -> None:
        it = self._traffic
        self._bound_for[agent] = goal = it.goals[agent]
        _cheapest_ways(
            self._entries,
            it.level,
            self._costs,
            it.distance[goal],
            self._to_go[agent],
            self._search,
        )


@compiled
def _cheapest_ways(
    entries: Array, level: Array, costs: Array, steps: Array, to_go: Array, search: Array
) -> None:
    """Fill `to_go` with each cell's cost to the goal, where `steps` is 0.

    This is Bellman-Ford with a queue, which on a grid needs few passes and no heap. The queue is a
    ring buffer that never holds a cell twice.
    """
    queue, is_queued, size, public = search[0], search[1], 0, True
    for cell in range(len(steps)):
        to_go[cell] = _NO_WAY
        if steps[cell] == 0:
            to_go[cell], queue[size], is_queued[cell] = 0, cell, True
            size, public = size + 1, public and level[cell] == PUBLIC
    head = 0
    while size:
        cell = queue[head]
        head, size, is_queued[cell] = (head + 1) % len(queue), size - 1, False
        for way in range(4):
            before = entries[cell, way]
            if before == NONE or to_go[cell] + costs[before, way] >= to_go[before]:
                continue
            # As in `Grid.distances`, a path to a public cell avoids restricted zones.
            if public and level[before] == PUBLIC and level[cell] != PUBLIC:
                continue
            to_go[before] = to_go[cell] + costs[before, way]
            if not is_queued[before]:
                queue[(head + size) % len(queue)], is_queued[before] = before, True
                size += 1


@helper
def _best_way(exits: Array, costs: Array, to_go: Array, cell: int) -> int:
    best, least = _STAY, _NO_WAY
    for way in range(4 if to_go[cell] > 0 else 0):
        if exits[cell, way] != NONE and to_go[exits[cell, way]] + costs[cell, way] < least:
            best, least = way, to_go[exits[cell, way]] + costs[cell, way]
    return best


@compiled
def _add_flow(exits: Array, costs: Array, to_go: Array, cell: int, flow: Array) -> None:
    weight = 1.0
    while weight > 1e-3:
        way = _best_way(exits, costs, to_go, cell)
        if way == _STAY:
            break
        flow[cell, way] += weight
        cell, weight = exits[cell, way], weight * (1 - _FADE)


@compiled
def _price_moves(
    exits: Array,
    flow: Array,
    scale: float,
    stalls: Array,
    contraflow_cost: float,
    crowding_cost: float,
    stall_cost: float,
    costs: Array,
) -> None:
    for cell in range(len(exits)):
        for way in range(4):
            beyond = exits[cell, way]
            if beyond == NONE:
                continue
            along, against = scale * flow[cell, way], scale * flow[beyond, (way + 2) % 4]
            through = scale * (
                flow[beyond, 0] + flow[beyond, 1] + flow[beyond, 2] + flow[beyond, 3]
            )
            costs[cell, way] = (
                1
                + contraflow_cost * against
                + _WRONG_WAY_COST * against / (against + along + _LIGHT_TRAFFIC)
                + crowding_cost * through
                + stall_cost * stalls[beyond]
            )


@compiled
def _rank_moves(
    exits: Array, costs: Array, to_gos: Array, cells: Array, preferences: Array, first_choice: Array
) -> None:
    """For each agent and option, compute how much more its path would cost than the cheapest."""
    for agent in range(len(cells)):
        here, to_go = cells[agent], to_gos[agent]
        best = _best_way(exits, costs, to_go, here)
        first_choice[agent] = here if best == _STAY else exits[here, best]
        least = 0 if best == _STAY else to_go[exits[here, best]] + costs[here, best]
        preferences[agent, _STAY] = 0 if best == _STAY else STEP_COST * _WAIT_COST
        for way in range(4):
            if exits[here, way] != NONE:
                detour = to_go[exits[here, way]] + costs[here, way] - least
                preferences[agent, way] = STEP_COST * min(detour, 1e6)


@compiled
def _price_neighbours(
    exits: Array, cells: Array, first_choice: Array, occupied: Array, preferences: Array
) -> None:
    """Make crowded cells cost more, so that a queue keeps gaps for oncoming agents to pass."""
    fill(occupied, 0)
    for cell in cells:
        occupied[cell] = 1
    for agent in range(len(cells)):
        here = cells[agent]
        if first_choice[agent] == here:  # it is at its goal, and should stay there
            continue
        for option in range(_STAY + 1):
            cell = here if option == _STAY else exits[here, option]
            if cell == NONE:
                continue
            for beside in exits[cell]:
                if beside not in (NONE, here) and occupied[beside]:
                    preferences[agent, option] += int(STEP_COST * _NEIGHBOUR_COST)
