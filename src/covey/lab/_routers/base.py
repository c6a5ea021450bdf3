"""What every router is given, and what it returns."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field

from covey.lab._terms import Array


@dataclass
class Traffic:
    """The arrays are changed in place between steps."""

    exits: Array  # by cell and direction
    level: Array  # by cell
    distance: Array  # by goal and cell
    cells: Array  # the rest are by agent
    goals: Array
    tokens: Array
    pinned: Array  # busy where it stands for this step
    rng: Array
    tally: Counter[str] = field(default_factory=Counter)


class GridRouter(ABC):
    @abstractmethod
    def next_cells(self, now: int) -> Array:
        """Where each agent tries to be after this step."""
