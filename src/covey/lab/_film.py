"""Where every agent was at every step, so that an episode can be watched afterwards."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._grid import Grid
from covey.lab._terms import Array
from covey.lab._world import World

_MAX_POSITIONS = 4_000_000  # agents times frames
_EMPTY, _CARRYING, _REFUSED, _CRASHED = range(4)


@dataclasses.dataclass
class Film:
    """A frame for the start, and one after each step for as long as there is room."""

    rows: Sequence[str]
    zones: Sequence[tuple[str, Any]]
    # Where each site's agents begin, and then where the last site's end.
    sites: Sequence[int]
    # By frame. A place is a cell's number in reading order, walls included.
    places: list[Array]
    states: list[Array]
    counts: dict[str, list[int]]


class Camera:
    def __init__(self, world: World) -> None:
        self._world, layout = world, world.layout
        self._places = (layout.grid.places @ (len(layout.rows[0]), 1)).astype("<i4")
        zones = list(layout.policy.floors[world.scale.floor].zones.items())
        sites = [0, *(site.span.stop for site in world.sites)]
        self.film = Film(layout.rows, zones, sites, [], [], {"arrived": [], "released": []})
        self.stepped()

    def stepped(self) -> None:
        world, film = self._world, self.film
        if len(film.places) * len(world.agents) >= _MAX_POSITIONS:
            return
        states = np.where(world.agents["load"], _CARRYING, _EMPTY).astype(np.uint8)
        states[world.reasons != terms.OK] = _REFUSED
        states[np.concatenate([site.crashed for site in world.sites])] = _CRASHED
        film.places.append(self._places[world.agents["cell"]])
        film.states.append(states)
        released = (site.specimens["released"] != terms.NONE for site in world.sites)
        film.counts["arrived"].append(sum(int(site.arrived) for site in world.sites))
        film.counts["released"].append(int(sum(map(np.count_nonzero, released))))


def film_of_route(grid: Grid, results: Mapping[str, Any]) -> Film:
    frames = min(results["steps"] + 1, _MAX_POSITIONS // results["agents"] + 1)
    paths = [path[:frames] for path in results["paths"]]
    reached = np.zeros(frames, int)
    for path, goals in zip(paths, results["goals"], strict=True):
        done = 0
        for step, place in enumerate(path):
            if place == goals[done]:
                done += 1
                reached[step] += 1
    places = (np.array(paths) @ (grid.number.shape[1], 1)).astype("<i4").T
    rows = ["".join(row) for row in np.where(grid.number == terms.NONE, "#", ".")]
    counts = {"goals reached": reached.cumsum().tolist()}
    return Film(rows, [], [0, len(paths)], list(places), [], counts)
