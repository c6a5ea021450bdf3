"""The floor against which every method is measured."""

import numpy as np

from covey.lab import _terms as terms
from covey.lab._site import Site
from covey.lab._terms import Array


class Noop:
    def __init__(self, site: Site) -> None:
        self._agents = site.hub

    def act(self) -> Array:
        return np.zeros((self._agents, 2), np.int64)


class Random:
    """Any action, with any argument that is in range for it."""

    def __init__(self, site: Site) -> None:
        self._site, self._rng = site, np.random.default_rng(site.stream("random"))

    def act(self) -> Array:
        actions = self._rng.integers(len(terms.ACTIONS), size=self._site.hub)
        moves = (actions == terms.MOVE) | (actions == terms.OPEN_DOOR)
        targets = self._rng.integers(np.where(moves, 4, len(self._site.trays)))
        return np.column_stack([actions, targets])
