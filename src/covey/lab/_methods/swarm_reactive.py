"""Local rules and no messages: an idle agent may answer the nearest work that it senses.

It answers with a chance that falls with the distance, which is all that stops the whole swarm
from running to one tray.
"""

import numpy as np

from covey.lab._methods.planner import Planner
from covey.lab._policy import Count
from covey.lab._site import Site
from covey.lab._terms import FAR, Array


class ReactiveSwarm(Planner):
    def __init__(self, site: Site, *, sense_radius: Count = 40, response_steps: Count = 3) -> None:
        super().__init__(site)
        self._radius, self._response = sense_radius, response_steps
        self._rng = np.random.default_rng(site.stream("swarm"))

    def plan(self, views: Array) -> None:
        agents = np.flatnonzero(self.errands.idle())
        walks = np.where(self.openings(views, agents) > 0, self.walks(agents), FAR)
        trays, walk = walks.argmin(axis=1), walks.min(axis=1)
        keen = self._rng.random(len(agents)) < 1 / (1 + (walk / self._response) ** 2)
        answers = keen & (walk <= min(self._radius, FAR - 1))
        self.errands.trays[agents[answers]] = trays[answers]
