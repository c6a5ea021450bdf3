"""The simplest router: each agent follows a shortest path, and sees only its four neighbours."""

from covey.lab._compiled import chance, compiled, draw, fill
from covey.lab._policy import Share
from covey.lab._routers.base import Traffic
from covey.lab._terms import NEVER, NONE, Array, filled


class Trivial:
    """A blocked agent steps aside at random. Otherwise two that meet head-on would deadlock."""

    def __init__(self, traffic: Traffic, *, side_step_rate: Share = 0.5) -> None:
        self._traffic, self._rate = traffic, side_step_rate
        self._wished = traffic.cells.copy()
        self._taken = filled(len(traffic.exits))

    def next_cells(self, now: int) -> Array:
        it = self._traffic
        it.tally["deadlock_avoids"] += _step(
            *(it.exits, it.level, it.distance, it.cells, it.goals, it.tokens, it.pinned),
            *(self._wished, self._taken, float(self._rate), it.rng),
        )
        return self._wished


@compiled
def _step(
    exits: Array,
    level: Array,
    distance: Array,
    cells: Array,
    goals: Array,
    tokens: Array,
    pinned: Array,
    wished: Array,
    taken: Array,
    side_step_rate: float,
    rng: Array,
) -> int:
    fill(taken, 0)
    for cell in cells:
        taken[cell] = 1
    side_steps = 0
    for agent in range(len(cells)):
        here, table = cells[agent], distance[goals[agent]]
        blocked = wished[agent] != here
        wished[agent] = here
        if pinned[agent] or table[here] == 0:
            continue
        aside = blocked and chance(rng, side_step_rate)
        side_steps += aside
        best = NEVER
        for cell in exits[here]:
            if cell == NONE or level[cell] > tokens[agent]:
                continue
            if not taken[cell] if aside else table[cell] < table[here]:
                rank = 16 * taken[cell] + draw(rng, 16)
                if rank < best:
                    best, wished[agent] = rank, cell
    return side_steps
