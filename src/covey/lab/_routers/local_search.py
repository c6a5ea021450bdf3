"""Improves one step's moves by local search, without causing a collision.

PIBT is greedy: an agent takes its best cell even if its second best is as good, and another agent
then has to wait or back away. In a dense crowd those losses feed a jam. This search looks for a
chain of changes that lowers the total cost: one agent takes a cell that it prefers, the agent that
was going there takes another, and so on, until one takes a cell that no other agent is going to.

As in the Lin-Kernighan heuristic, a chain is only extended while its total gain is positive. In a
packed crowd that still leaves very many chains, so the links tried for each agent are limited too.
"""

from covey.lab._compiled import compiled, fill, helper
from covey.lab._routers.base import Traffic
from covey.lab._terms import FAR, NONE, Array, filled

_MAX_CHAIN, _MAX_LINKS_TRIED, _PASSES = 10, 30, 2
_STAY = 4  # the fifth option, after the four directions
# A link of the chain: its agent, the option that it is trying, the option and cell that it had
# before, and the total gain of the links before it.
_AGENT, _OPTION, _OLD_OPTION, _OLD_CELL, _GAIN = range(5)


class LocalSearch:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._chain = traffic, filled((_MAX_CHAIN, _GAIN + 1))
        self._occupant, self._claimant = filled((2, len(traffic.exits)))

    def improve(self, next_cells: Array, order: Array, preferences: Array, fixed: Array) -> None:
        """Change `next_cells` in place. It must have no collision, and will have none.

        Args:
            next_cells: By agent, the cell that it is going to.
            order: The agents, in the order in which they start a chain.
            preferences: By agent, the cost of each direction and then of staying.
            fixed: By agent, whether its move must not change.
        """
        it = self._traffic
        _improve(
            *(it.exits, it.level, it.distance, it.cells, it.goals, it.tokens),
            *(next_cells, order, preferences, fixed, self._occupant, self._claimant, self._chain),
        )


@compiled
def _improve(
    exits: Array,
    level: Array,
    distance: Array,
    cells: Array,
    goals: Array,
    tokens: Array,
    next_cells: Array,
    order: Array,
    preferences: Array,
    fixed: Array,
    occupant: Array,
    claimant: Array,
    chain: Array,
) -> None:
    # While a chain is tried, `next_cells` has its changes, and `claimant` does not.
    fill(occupant, NONE)
    fill(claimant, NONE)
    for agent in range(len(cells)):
        occupant[cells[agent]] = claimant[next_cells[agent]] = agent
    for turn in range(_PASSES * len(order)):
        first, depth, tried = order[turn % len(order)], 0, 0
        if fixed[first]:
            continue
        _start_link(chain[0], first, 0, exits, cells, next_cells)
        while depth >= 0:
            link = chain[depth]
            link[_OPTION] += 1
            agent, option = link[_AGENT], link[_OPTION]
            if option > _STAY:
                next_cells[agent] = link[_OLD_CELL]
                depth -= 1
                continue
            here = cells[agent]
            cell = here if option == _STAY else exits[here, option]
            gain = link[_GAIN] + preferences[agent, link[_OLD_OPTION]] - preferences[agent, option]
            if cell == NONE or option == link[_OLD_OPTION] or gain <= 0:
                continue
            if cell != here:
                barred = level[cell] > tokens[agent] or distance[goals[agent], cell] == FAR
                if barred or (occupant[cell] != NONE and next_cells[occupant[cell]] == here):
                    continue
            displaced = claimant[cell]
            if displaced in (NONE, first):
                next_cells[agent], claimant[chain[0, _OLD_CELL]] = cell, NONE
                for changed in chain[: depth + 1, _AGENT]:
                    claimant[next_cells[changed]] = changed
                break
            can_move = depth + 1 < len(chain) and tried < _MAX_LINKS_TRIED and not fixed[displaced]
            for changed in chain[:depth, _AGENT]:
                can_move &= changed != displaced
            if can_move:
                next_cells[agent] = cell
                depth, tried = depth + 1, tried + 1
                _start_link(chain[depth], displaced, gain, exits, cells, next_cells)


@helper
def _start_link(
    link: Array, agent: int, gain: int, exits: Array, cells: Array, next_cells: Array
) -> None:
    link[_AGENT], link[_OPTION], link[_GAIN] = agent, NONE, gain
    link[_OLD_OPTION], link[_OLD_CELL] = _STAY, next_cells[agent]
    for way in range(4):
        if exits[cells[agent], way] == next_cells[agent]:
            link[_OLD_OPTION] = way
