"""Records where every agent was at every step, for the HTML replay."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._terms import Array
from covey.lab._world import World

_MAX_POSITIONS = 4_000_000  # agents times frames
_EMPTY, _CARRYING, _REFUSED, _CRASHED = range(4)


@dataclasses.dataclass
class Recording:
    """One frame for the start and one after each step, up to a limit on size."""

    rows: Sequence[str]
    zones: Sequence[tuple[str, Any]]
    # The index of each site's first agent, and then the total number of agents.
    sites: Sequence[int]
    # By frame. A place is a cell's number in reading order, walls included.
    places: list[Array]
    states: list[Array]
    counts: dict[str, list[int]]
    # The name of the station that each letter of `rows` stands for.
    stations: dict[str, str] = dataclasses.field(default_factory=dict)
    # By frame, the tray or the place that each agent is going to, or NONE.
    bound_for: list[Array] = dataclasses.field(default_factory=list)
    trays: Sequence[str] = ()


class FrameRecorder:
    def __init__(self, world: World) -> None:
        self._world, layout = world, world.layout
        self._places = (layout.grid.places @ (len(layout.rows[0]), 1)).astype("<i4")
        zones = list(layout.floor.zones.items())
        sites = [0, *(site.span.stop for site in world.sites)]
        stations = {stage.mark: name for name, stage in layout.domain.stages.items()}
        counts: dict[str, list[int]] = {"arrived": [], "released": []}
        self.recording = Recording(
            layout.rows, zones, sites, [], [], counts, stations, [], layout.tray_names
        )
        self.stepped()

    def stepped(self) -> None:
        """Add a frame, unless the recording is full."""
        world, recording = self._world, self.recording
        if len(recording.places) * len(world.agents) >= _MAX_POSITIONS:
            return
        states = np.where(world.agents["load"], _CARRYING, _EMPTY).astype(np.uint8)
        states[world.reasons != terms.OK] = _REFUSED
        states[np.concatenate([site.crashed for site in world.sites])] = _CRASHED
        recording.places.append(self._places[world.agents["cell"]])
        recording.states.append(states)
        recording.bound_for.append(
            np.concatenate([site.destinations for site in world.sites]).astype("<i4")
        )
        released = (site.specimens["released"] != terms.NONE for site in world.sites)
        recording.counts["arrived"].append(sum(int(site.arrived) for site in world.sites))
        recording.counts["released"].append(int(sum(map(np.count_nonzero, released))))


def recording_of_route(rows: Sequence[str], results: Mapping[str, Any]) -> Recording:
    """Build the recording of a `covey lab route` run on the map with these rows."""
    frames = min(results["steps"] + 1, _MAX_POSITIONS // results["agents"] + 1)
    paths = [path[:frames] for path in results["paths"]]
    reached, bound_for = np.zeros(frames, int), np.zeros((frames, len(paths)), "<i4")
    width = len(rows[0])
    for agent, (path, goals) in enumerate(zip(paths, results["goals"], strict=True)):
        done = 0
        for step, place in enumerate(path):
            if place == goals[done]:
                done += 1
                reached[step] += 1
            bound_for[step, agent] = goals[done][0] * width + goals[done][1]
    places = (np.array(paths) @ (width, 1)).astype("<i4").T
    counts = {"goals reached": reached.cumsum().tolist()}
    return Recording(rows, [], [0, len(paths)], list(places), [], counts, bound_for=list(bound_for))
