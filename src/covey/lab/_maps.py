"""Reads MovingAI maps, and adds a domain's stations to one so that episodes can run on it."""

import itertools
from pathlib import Path

import numpy as np

from covey._errors import UsageError
from covey._files import read_text
from covey.lab._policy import Domain, Floor, Zone
from covey.lab._terms import Array

_MAX_BYTES = 2_000_000
_PASSABLE, _BLOCKED = ".GS", "@OTW"
_ZONES_DOWN, _ZONES_ACROSS = 2, 4
_WALL_CELLS_A_STATION = 6  # a small map gets fewer stations, so that there is room for bays
_CROSS = ((0, 1, 0), (1, 0, 1), (0, 1, 0))


def read_map(path: Path) -> list[str]:
    """The rows of a map, with "." for a free cell and "#" for a blocked one.

    Raises:
        UsageError: The file cannot be read, or is not such a map.
    """
    lines = [line.strip() for line in read_text(path, max_bytes=_MAX_BYTES).splitlines()]
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    opening = [line.lower().split() for _, line in numbered[:4]]
    header = {words[0]: words[1:] for words in opening}
    try:
        (height,), (width,) = map(int, header["height"]), map(int, header["width"])
        rows = numbered[opening.index(["map"]) + 1 :]
    except (KeyError, ValueError):
        raise UsageError(
            f'{path}: a map starts with the lines "type octile", "height N", "width N" and "map".'
        ) from None
    if len(rows) != height or not rows:
        raise UsageError(f"{path}: the height is given as {height}, but {len(rows)} rows follow.")
    for number, row in rows:
        if len(row) != width:
            raise UsageError(
                f"{path}: line {number} has {len(row)} cells, but the width is {width}."
            )
        if strange := sorted(set(row) - set(_PASSABLE + _BLOCKED)):
            raise UsageError(
                f'{path}: line {number} has "{strange[0]}". Use only {_PASSABLE}{_BLOCKED}.'
            )
    plain = str.maketrans(_PASSABLE + _BLOCKED, "." * len(_PASSABLE) + "#" * len(_BLOCKED))
    return [row.translate(plain) for _, row in rows]


def largest_region(rows: list[str]) -> Array:
    """Return a mask, by row and column, of the largest connected region of free cells."""
    from scipy import ndimage  # slow to import, and built-in floors do not need it

    regions, count = ndimage.label(np.array([list(row) for row in rows]) == ".")
    largest = np.bincount(regions.ravel())[1:].argmax() + 1 if count else -1
    inside: Array = regions == largest
    return inside


def floor_from_map(
    rows: list[str], domain: Domain, devices: int | None, agents: int, place: str
) -> Floor:
    """Put a domain's stations and the agents' bays into the walls of a map.

    The map's free cells and shortest paths do not change. A wall is added around it, so that an
    open map has room too. Shelves go into the obstacles, and other stations into the outer wall.

    Raises:
        UsageError: The walls have too little room.
    """
    from scipy import ndimage

    free = np.pad(largest_region(rows), 1)
    drawing = np.where(free, ".", "#")
    faces = ndimage.convolve(free.astype(int), _CROSS, mode="constant") * ~free
    walls = ndimage.label(~free)[0]
    outer = walls == walls[0, 0]
    stations = []
    for name, stage in domain.stages.items():
        room = (faces > 0) & (drawing == "#")
        count = min(stage.on_a_map, max(1, room.sum() // _WALL_CELLS_A_STATION))
        count = devices if devices and name == domain.devices else count
        liked = room & (~outer if stage.trays == ["out"] else outer)
        spots = np.argwhere(liked if liked.sum() >= count else room)
        if len(spots) < count:
            raise UsageError(
                f"{place}: its walls have no room for {count} {name} stations. Use a larger map."
            )
        stations.append(_spread(spots, count))
        drawing[tuple(stations[-1].T)] = stage.mark

    # A bay touches one free cell, so that it is not a short cut, and touches no station.
    taken = ndimage.binary_dilation(~free & (drawing != "#"))
    niches = np.argwhere((faces == 1) & ~taken)
    if len(niches) < agents:
        raise UsageError(
            f"{place}: its walls have bays for {len(niches)} agents, not {agents}. "
            "Raise num_sites, or use a larger map."
        )
    turns = itertools.cycle([itertools.cycle(each) for each in stations])
    for _ in range(agents):
        nearest = abs(niches - next(next(turns))).sum(axis=1).argmin()
        drawing[tuple(niches[nearest])] = "p"
        niches = np.delete(niches, nearest, axis=0)
    return Floor(["".join(row) for row in drawing], _tiles(free))


def _spread(spots: Array, count: int) -> Array:
    """Pick `count` spots far apart: first the most central, then the furthest from those picked."""
    gaps = -abs(spots - spots.mean(axis=0)).sum(axis=1)
    chosen: list[Array] = []
    for _ in range(count):
        chosen.append(spots[gaps.argmax()])
        from_last = abs(spots - chosen[-1]).sum(axis=1)
        gaps = np.minimum(gaps, from_last) if chosen[1:] else from_last
    return np.array(chosen)


def _tiles(free: Array) -> dict[str, Zone]:
    """Divide the map into rectangular zones, named A1 to B4."""
    height, width = free.shape
    zones = {}
    for down, across in itertools.product(range(_ZONES_DOWN), range(_ZONES_ACROSS)):
        top, bottom = (n * height // _ZONES_DOWN for n in (down, down + 1))
        left, right = (n * width // _ZONES_ACROSS for n in (across, across + 1))
        if free[top:bottom, left:right].any():
            zones[f"{'AB'[down]}{across + 1}"] = Zone((top, bottom - 1), (left, right - 1))
    return zones
