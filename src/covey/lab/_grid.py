"""A floor as a graph: its cells, the moves between them, and distances."""

from collections.abc import Sequence

import numpy as np

from covey.lab._compiled import compiled, fill
from covey.lab._terms import DIRECTIONS, FAR, NONE, PUBLIC, Array, filled

_ARROWS = "^>v<"


class Grid:
    """The walkable cells of a drawing, numbered in reading order."""

    def __init__(self, rows: Sequence[str], walkable: str) -> None:
        drawing = np.pad(np.array([list(row) for row in rows]), 1, constant_values="#")
        free = np.isin(drawing, list(walkable))
        number = filled(free.shape)
        number[free] = np.arange(free.sum())
        row, column = np.nonzero(free)
        self.number = number[1:-1, 1:-1]
        self.places = np.column_stack([row - 1, column - 1])
        self.marks = drawing[free]
        self.size = len(row)
        self.level = filled(self.size, PUBLIC)
        self.exits = filled((self.size, 4))  # by direction
        self.entries = filled((self.size, 4))
        for way, (down, right) in enumerate(DIRECTIONS):
            beyond, mark = number[row + down, column + right], drawing[row + down, column + right]
            against = _ARROWS[(way + 2) % 4]
            # No path may lead from one bay into the next, since a parked agent would block it.
            between_bays = (self.marks == "p") & (mark == "p")
            allowed = (beyond != NONE) & (self.marks != against) & (mark != against) & ~between_bays
            self.exits[allowed, way] = beyond[allowed]
            self.entries[beyond[allowed], way] = np.flatnonzero(allowed)

    def distances(self, goals: Sequence[int]) -> Array:
        """Return the number of steps from every cell to the nearest of `goals`."""
        table = np.empty(self.size, np.int16)
        _search(self.entries, self.level, np.array(goals, np.int64), table, filled(self.size))
        return table


@compiled
def _search(entries: Array, level: Array, goals: Array, table: Array, queue: Array) -> None:
    fill(table, FAR)
    head = tail = 0
    for goal in goals:
        table[goal], queue[tail] = 0, goal
        tail += 1
    public = level[goals[0]] == PUBLIC
    while head < tail:
        cell = queue[head]
        head += 1
        for before in entries[cell]:
            if before == NONE or table[before] != FAR or table[cell] + 1 == FAR:
                continue
            # A path to a public cell never passes through a restricted zone.
            if not (public and level[before] == PUBLIC and level[cell] != PUBLIC):
                table[before], queue[tail] = table[cell] + 1, before
                tail += 1
