"""Two control methods, `noop` and `random`, which any real method should beat."""

from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._driver import Driver
from covey.lab._methods.planner import Planner
from covey.lab._site import Site
from covey.lab._terms import Array, filled


class Noop:
    """Gives no agent a destination, so all stay in their bays."""

    def __init__(self, site: Site) -> None:
        self._nothing = filled(site.num_agents)

    def act(self, driver: Driver) -> Array:
        return driver.drive(self._nothing)


class Random(Planner):
    """Takes a random action with a random valid target.

    With a `router`, each agent is instead driven to a random tray that it may work, whether or not
    there is work there. That shows what the router achieves without coordination.
    """

    def __init__(self, site: Site, *, router: Any = None) -> None:
        super().__init__(site)
        self._driven, self._rng = router is not None, np.random.default_rng(site.stream("random"))
        self._no_news = np.zeros((site.hub + 1, len(site.trays)), terms.FACT)
        self._no_news["stamp"] = terms.NONE

    def views(self) -> Array:
        return self._no_news

    def plan(self, views: Array) -> None:
        agents = np.flatnonzero(self.destinations.idle())
        able = self.jobs.able[:, agents]
        self.take(agents, (self._rng.random(able.shape) * able).argmax(axis=0))

    def act(self, driver: Driver) -> Array:
        if self._driven:
            return super().act(driver)
        actions = self._rng.integers(len(terms.ACTIONS), size=self.site.num_agents)
        moves = (actions == terms.MOVE) | (actions == terms.OPEN_DOOR)
        targets = self._rng.integers(np.where(moves, 4, len(self.site.trays)))
        return np.column_stack([actions, targets])
