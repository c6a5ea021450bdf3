"""The interface of a router: the state that it reads, and the method that it implements."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from covey.lab._terms import Array


@dataclass(kw_only=True)
class Traffic:
    """The map and the agents, as passed to a router's constructor.

    The lab updates the arrays in place between steps, so keep the object and read it in each step.

    Free cells are numbered in reading order. Directions are up, right, down and left.

    Attributes:
        places: By cell, its row and column.
        exits: By cell and direction, the neighbouring cell, or -1 if that move is impossible.
        level: By cell, 0 if public, 1 if restricted and 2 for a shut door.
        distance: By goal and cell, the length of a shortest path. It is 0 at the goal.
        cells: By agent, where it stands.
        goals: By agent, its row of `distance`. That changes whenever its goal does.
        tokens: By agent, the highest `level` that it may enter.
        pinned: By agent, whether it must stay where it is in this step, to do its work.
        rng: A seed. Use it as `numpy.random.default_rng(traffic.rng)`.
        tally: Counters for the metrics. A router may add to "route_replans" and "deadlock_avoids".
    """

    places: Array
    exits: Array
    level: Array
    distance: Array
    cells: Array
    goals: Array
    tokens: Array
    pinned: Array
    rng: Array
    tally: Counter[str] = field(default_factory=Counter)


class GridRouter(Protocol):
    def next_cells(self, now: int) -> Array:
        """Return the cell that each agent should be in after this step."""


MakeRouter = Callable[[Traffic], GridRouter]
