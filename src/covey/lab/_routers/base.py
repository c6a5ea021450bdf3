"""What every router is given, and what it returns."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from covey.lab._terms import Array


@dataclass(kw_only=True)
class Traffic:
    """What a router is given when it is made. The arrays are changed in place between steps.

    Cells are the free ones, numbered in reading order. Directions are up, right, down and left.

    Attributes:
        places: By cell, its row and column.
        exits: By cell and direction, the cell beyond, or -1 where there is no way.
        level: By cell, 0 if public, 1 if restricted and 2 for a shut door.
        distance: By goal and cell, the steps of a shortest way. It is 0 at the goal.
        cells: By agent, where it stands.
        goals: By agent, its row of `distance`. That changes whenever its goal does.
        tokens: By agent, the highest `level` that it may enter.
        pinned: By agent, whether it is busy where it stands for this step.
        rng: One seeded 64-bit word, as for `numpy.random.default_rng(traffic.rng)`.
        tally: Add to its "route_replans" and "deadlock_avoids", for the metrics.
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
        """Where each agent tries to be after this step."""


MakeRouter = Callable[[Traffic], GridRouter]
