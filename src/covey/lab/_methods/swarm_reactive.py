"""A swarm with local rules and no messages. Agents know the floor plan, and sense nearby trays.

- If there is work in range, an agent goes to the nearest, with a chance that falls with distance.
  Only that chance stops the whole swarm from running to one tray.
- If there is none, it sometimes patrols to a tray that is out of range.
- With a rack, it sets out for a station by the floor plan. Once that is in range, it chooses again
  among the stations that it can sense.
- When it hears a door alarm, it resets the alarm if it can, and otherwise leaves.
"""

import numpy as np

from covey.lab import _terms as terms
from covey.lab._compiled import compiled
from covey.lab._driver import Driver
from covey.lab._jobs import accepts_rack
from covey.lab._methods.planner import Planner
from covey.lab._policy import Count, Share
from covey.lab._site import Site
from covey.lab._terms import FAR, NONE, Array

_OUT_OF_SIGHT_STEPS = 100_000  # a station out of range is taken to be busy for this long


class ReactiveSwarm(Planner):
    def __init__(
        self,
        site: Site,
        *,
        sense_radius: Count = 10,
        response_steps: Count = 3,
        patrol_rate: Share = 0.1,
    ) -> None:
        super().__init__(site)
        self._radius, self._response = min(sense_radius, FAR - 1), response_steps
        self._patrol_rate = patrol_rate
        self._rng = np.random.default_rng(site.stream("swarm"))
        self._sensed = np.zeros((site.hub + 1, len(site.trays)), terms.FACT)
        self._had_rack, self._has_looked = np.zeros((2, site.num_agents), bool)

    def views(self) -> Array:
        site = self.site
        _sense(super().views(), site.agents, site.distance, self._radius, self._sensed, site.now)
        return self._sensed

    def appeal(self, agents: Array, walks: Array) -> Array:
        """By agent and tray: how likely a patrol is to go there, up to a common factor."""
        return 1 / (1.0 + walks)

    def plan(self, views: Array) -> None:
        destinations, loaded = self.destinations.trays, self.site.agents["load"] > 0
        walks = super().walks(self.everyone)
        bound_far = (destinations != NONE) & (walks[self.everyone, destinations] > self._radius)
        self._deliver(views, walks, loaded, bound_far)
        agents = np.flatnonzero(~loaded & ((destinations == NONE) | bound_far))
        to_work = np.where(self.openings(views, agents) > 0, self.walks(agents), FAR)
        trays, walk = to_work.argmin(axis=1), to_work.min(axis=1)
        luck = self._rng.random(len(agents))
        answers = (walk < FAR) & (luck < 1 / (1 + (walk / self._response) ** 2))
        destinations[agents[answers]] = trays[answers]
        bored = agents[(walk == FAR) & (destinations[agents] == NONE) & (luck < self._patrol_rate)]
        if len(bored):
            unseen = self.jobs.able.T[bored] & (walks[bored] > self._radius)
            destinations[bored] = self._draw(self.appeal(bored, walks[bored]) * unseen)

    def _deliver(self, views: Array, walks: Array, loaded: Array, bound_far: Array) -> None:
        own, trays, destinations = self.site.agents, self.site.trays, self.destinations.trays
        just_loaded = np.flatnonzero(loaded & ~self._had_rack)
        self._had_rack = loaded
        if len(arriving := np.flatnonzero(loaded & ~bound_far & ~self._has_looked)):
            self._has_looked[arriving], destinations[arriving] = True, NONE
            self.destinations.choose_stations(views)
        if len(just_loaded):
            fits = accepts_rack(trays, own[just_loaded, None])
            destinations[just_loaded] = self._draw(fits / (1.0 + walks[just_loaded]) ** 2)
            self._has_looked[just_loaded] = False

    def _draw(self, weights: Array) -> Array:
        """A tray for each row, by its weight, or NONE where all are 0."""
        racing = weights / self._rng.exponential(size=weights.shape)
        return np.where(weights.any(axis=1), racing.argmax(axis=1), NONE)

    def act(self, driver: Driver) -> Array:
        actions, site = super().act(driver), self.site
        for agent in np.flatnonzero(site.doors.heard()) if site.doors.ringing else ():
            own = site.agents[agent]
            ways = np.flatnonzero(np.isin(site.exits[own["cell"]], list(site.doors.ringing)))
            if own["token"] and len(ways):
                actions[agent] = terms.OPEN_DOOR, ways[0]
            elif not own["token"] and not own["load"]:
                self.destinations.trays[agent] = NONE
        return actions


@compiled
def _sense(
    replicas: Array, agents: Array, distance: Array, radius: int, sensed: Array, now: int
) -> None:
    """Copy only the trays in range into `sensed`, so that the method cannot use the others."""
    for index in range(len(agents)):
        for tray in range(replicas.shape[1]):
            seen, heard = sensed[index, tray], replicas[index, tray]
            if distance[tray, agents[index].cell] <= radius:
                seen.count, seen.free_at, seen.stamp = heard.count, heard.free_at, now
            else:
                seen.count, seen.free_at, seen.stamp = 0, now + _OUT_OF_SIGHT_STEPS, NONE
