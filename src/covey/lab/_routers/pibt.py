"""Priority inheritance with backtracking (Okumura et al., 2019), with the swap rule (2023).

Agents choose their next cell in turn, and the one that has travelled longest goes first. If the
chosen cell is occupied, its occupant is pushed: it must choose at once. If it cannot move, the
pusher tries its next best cell.

Pushing cannot get two agents past each other in a dead end. There the swap rule makes one agent
back out to a junction and pull the other after it.
"""

import numpy as np

from covey.lab._compiled import chance, compiled, draw, fill, helper
from covey.lab._policy import Share
from covey.lab._routers.base import Traffic
from covey.lab._terms import FAR, NONE, Array, filled

# The recursion is kept on an explicit stack. A frame has five ranked cells, then these fields.
_AGENT, _OPTIONS, _TRIED, _PULLED = 5, 6, 7, 8
_CELL_BITS = 32
_BY_DISTANCE, _NO_ONE = filled((0, 5)), np.zeros(0, bool)
# Preferences are in hundredths of a step. A cell costs extra for each neighbour whose path it is
# on, for being occupied, and by a random amount up to _NOISE.
STEP_COST, _HINDRANCE_COST, _PUSH_COST, _NOISE = 100, 45, 10, 10


class Pibt:
    """The swap rule applies with the chance `swap_rate`. At 1, it can livelock a crowd."""

    def __init__(self, traffic: Traffic, *, swap_rate: Share = 0.65) -> None:
        self._traffic, self._swap_rate = traffic, float(swap_rate)
        agents = len(traffic.cells)
        self._order, self._bound_for = np.arange(agents), traffic.goals.copy()
        self._next, self._stack = filled(agents), filled((agents, _PULLED + 1))
        self._holders = filled((2, len(traffic.exits)))

    def next_cells(self, now: int) -> Array:
        return self.choose(self._order, _BY_DISTANCE, _NO_ONE)

    def choose(self, order: Array, preferences: Array, stuck: Array) -> Array:
        """Return each agent's next cell.

        Args:
            order: The agents, in the order in which they choose.
            preferences: By agent, the cost of each direction and then of staying. If it is empty,
                agents rank cells by distance, and `order` is updated in place as PIBT's priority
                order.
            stuck: By agent, whether to ignore its preferences and rank by distance. That also
                applies to every agent that it pushes.
        """
        it = self._traffic
        it.tally["route_replans"] += len(it.cells)
        it.tally["deadlock_avoids"] += _step(
            it.exits,
            it.level,
            it.distance,
            it.cells,
            it.goals,
            it.tokens,
            it.pinned,
            order,
            preferences,
            stuck,
            self._bound_for,
            self._next,
            self._stack,
            self._holders,
            self._swap_rate,
            it.rng,
        )
        return self._next


@compiled
def _step(
    exits: Array,
    level: Array,
    distance: Array,
    cells: Array,
    goals: Array,
    tokens: Array,
    pinned: Array,
    order: Array,
    preferences: Array,
    stuck: Array,
    bound_for: Array,
    next_cells: Array,
    stack: Array,
    holders: Array,
    swap_rate: float,
    rng: Array,
) -> int:
    if not len(preferences):
        _send_arrivals_to_the_back(order, next_cells, distance, cells, goals, bound_for)
    occupant, claimant = holders[0], holders[1]
    fill(occupant, NONE)
    fill(claimant, NONE)
    for agent in range(len(cells)):
        occupant[cells[agent]], next_cells[agent] = agent, NONE
        if pinned[agent]:
            next_cells[agent], claimant[cells[agent]] = cells[agent], agent

    swaps = 0
    for agent in order:
        depth, pushed = NONE, agent if next_cells[agent] == NONE else NONE
        guided = len(preferences) > 0 and not stuck[agent]
        while pushed != NONE or depth >= 0:
            if pushed != NONE:
                depth += 1
                frame = stack[depth]
                _rank_cells(
                    frame,
                    pushed,
                    exits,
                    level,
                    distance,
                    cells,
                    goals,
                    tokens,
                    occupant,
                    preferences,
                    guided,
                    rng,
                )
                if frame[0] != cells[pushed] and chance(rng, swap_rate):
                    _consider_swap(frame, exits, distance, cells, goals, occupant, next_cells)
            frame, pushed = stack[depth], NONE
            mover = frame[_AGENT]
            here = cells[mover]
            if frame[_TRIED] == frame[_OPTIONS]:  # it stays, and its pusher tries again
                next_cells[mover], claimant[here] = here, mover
                depth -= 1
                continue
            cell = frame[frame[_TRIED]]
            frame[_TRIED] += 1
            other = occupant[cell]
            if claimant[cell] != NONE or (other != NONE and next_cells[other] == here):
                continue
            next_cells[mover], claimant[cell] = cell, mover
            if other != NONE and next_cells[other] == NONE:
                pushed = other
                continue
            while depth >= 0:  # every push in the chain has succeeded
                frame = stack[depth]
                left, pulled = cells[frame[_AGENT]], frame[_PULLED]
                if pulled != NONE and frame[_TRIED] == 1 and next_cells[pulled] == NONE:
                    if claimant[left] == NONE and level[left] <= tokens[pulled]:
                        next_cells[pulled], claimant[left] = left, pulled
                        swaps += 1
                depth -= 1
    return swaps


@helper
def _send_arrivals_to_the_back(
    order: Array, spare: Array, distance: Array, cells: Array, goals: Array, bound_for: Array
) -> None:
    kept = moved = 0
    for agent in order:
        if bound_for[agent] != goals[agent] or distance[goals[agent], cells[agent]] == 0:
            bound_for[agent], spare[moved] = goals[agent], agent
            moved += 1
        else:
            order[kept] = agent
            kept += 1
    for place in range(moved):
        order[kept + place] = spare[place]


@helper
def _rank_cells(
    frame: Array,
    agent: int,
    exits: Array,
    level: Array,
    distance: Array,
    cells: Array,
    goals: Array,
    tokens: Array,
    occupant: Array,
    preferences: Array,
    guided: bool,
    rng: Array,
) -> None:
    """Fill `frame` with the agent's possible cells, best first.

    Without guidance, the cell nearest the goal is best. Ties go to the cell that is on the fewest
    neighbours' paths, then to an empty cell, then by chance.
    """
    here, table, options = cells[agent], distance[goals[agent]], 0
    for way in range(5):
        cell = exits[here, way] if way < 4 else here
        if cell != here and (cell == NONE or level[cell] > tokens[agent] or table[cell] == FAR):
            continue
        in_the_way = 0
        for beside in exits[here]:
            if beside != NONE and beside != cell and occupant[beside] != NONE:
                theirs = distance[goals[occupant[beside]]]
                in_the_way += theirs[cell] < theirs[here]
        taken = occupant[cell] != NONE
        if guided:
            nuisance = _HINDRANCE_COST * in_the_way + _PUSH_COST * (taken and cell != here)
            rank = preferences[agent, way] + nuisance + draw(rng, _NOISE + 1)
        else:
            rank = ((table[cell] * 8 + in_the_way) * 2 + taken) * 64 + draw(rng, 64)
        entry, place = (rank << _CELL_BITS) | cell, options
        while place and frame[place - 1] > entry:
            frame[place] = frame[place - 1]
            place -= 1
        frame[place] = entry
        options += 1
    for place in range(options):
        frame[place] &= (1 << _CELL_BITS) - 1
    frame[_AGENT], frame[_OPTIONS], frame[_TRIED], frame[_PULLED] = agent, options, 0, NONE


@helper
def _consider_swap(
    frame: Array,
    exits: Array,
    distance: Array,
    cells: Array,
    goals: Array,
    occupant: Array,
    next_cells: Array,
) -> None:
    """If the agent must let a neighbour past, reverse its ranking and record whom it pulls."""
    agent, best = frame[_AGENT], frame[0]
    here = cells[agent]
    for way in range(4):
        beside = exits[here, way]
        if beside == NONE or occupant[beside] == NONE or exits[beside, (way + 2) % 4] != here:
            continue
        other = occupant[beside]
        if beside == best and next_cells[other] != NONE:
            continue
        # Either this agent would push the one ahead, or the one behind would then push it.
        pusher, puller = (agent, other) if beside == best else (other, agent)
        mine, theirs = distance[goals[pusher]], distance[goals[puller]]
        behind, ahead, ways = here, best, 1
        while mine[ahead] < mine[behind]:
            ways, onward = _ways_on(behind, ahead, exits, distance, goals, occupant)
            if ways != 1:
                break
            behind, ahead = ahead, onward
        stuck = mine[behind] == 0 or mine[ahead] < mine[behind]
        if ways > 1 or not stuck or theirs[behind] >= theirs[ahead]:
            continue
        behind, ahead = best, here
        for _ in range(len(exits)):
            ways, onward = _ways_on(behind, ahead, exits, distance, goals, occupant)
            if ways != 1 or onward == best:
                break
            behind, ahead = ahead, onward
        if ways > 1 and (frame[_PULLED] == NONE or beside == best):
            frame[_PULLED] = other
    if frame[_PULLED] != NONE:
        for place in range(frame[_OPTIONS] // 2):
            mirror = frame[_OPTIONS] - 1 - place
            frame[place], frame[mirror] = frame[mirror], frame[place]
        for place in range(frame[_OPTIONS] - 2):  # standing still would let no one past
            if frame[place] == here:
                frame[place], frame[place + 1] = frame[place + 1], here


@helper
def _ways_on(
    behind: int, here: int, exits: Array, distance: Array, goals: Array, occupant: Array
) -> tuple[int, int]:
    """Count the exits of `here` other than `behind`, and return one of them.

    A dead end does not count if the agent in it is at its goal, because that agent will not leave.
    """
    ways, onward = 0, NONE
    for way in range(4):
        cell = exits[here, way]
        if cell in (NONE, behind):
            continue
        if exits[cell, (way + 2) % 4] != here:  # a one-way lane leads round, and needs no swap
            return 2, cell
        if occupant[cell] != NONE and distance[goals[occupant[cell]], cell] == 0:
            sides = 0
            for beyond in exits[cell]:
                sides += beyond != NONE
            if sides == 1:
                continue
        ways, onward = ways + 1, cell
    return ways, onward
