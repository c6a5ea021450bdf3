"""Maps for lab_routing.py. Each maker takes a seed, and gives rows of . and @."""

import numpy as np
from scipy import ndimage


def rows_of(free):
    return ["".join(row) for row in np.where(free, ".", "@")]


def rooms(seed):
    """A grid of rooms, with a door one cell wide in most walls."""
    rng = np.random.default_rng(seed)
    pitch = int(rng.integers(5, 9))
    count = 36 // pitch
    free = np.ones((count * pitch - 1,) * 2, bool)
    free[pitch - 1 :: pitch] = free[:, pitch - 1 :: pitch] = False
    for side in (free, free.T):
        for wall in range(pitch - 1, len(free), pitch):
            for room in range(count):
                side[wall, room * pitch + rng.integers(pitch - 1)] = rng.random() < 0.9
    return rows_of(free)


def maze(seed):
    """Corridors two cells wide, carved depth first, with a fifth of the other walls removed."""
    rng, count = np.random.default_rng(seed), 11
    free = np.zeros((3 * count - 1,) * 2, bool)

    def join(one, other):
        (top, bottom), (left, right) = map(sorted, zip(one, other, strict=True))
        free[3 * top : 3 * bottom + 2, 3 * left : 3 * right + 2] = True

    def beside(cell):
        ways = [
            (cell[0] + down, cell[1] + right) for down, right in ((0, 1), (1, 0), (0, -1), (-1, 0))
        ]
        return [way for way in ways if min(way) >= 0 and max(way) < count]

    path, seen = [(0, 0)], {(0, 0)}
    while path:
        if unseen := [cell for cell in beside(path[-1]) if cell not in seen]:
            path.append(unseen[rng.integers(len(unseen))])
            seen.add(path[-1])
            join(*path[-2:])
        else:
            path.pop()
    for cell in sorted(seen):
        for other in beside(cell):
            if other > cell and rng.random() < 0.2:
                join(cell, other)
    return rows_of(free)


def cave(seed):
    """Open ground between rounded rocks: smoothed noise, cut at its 30th percentile."""
    height = ndimage.gaussian_filter(np.random.default_rng(seed).random((36, 36)), 1.6)
    return rows_of(height > np.quantile(height, 0.3))


def warehouse(seed):
    """Racks two deep between aisles one cell wide, with open floor at both ends."""
    rng = np.random.default_rng(seed)
    length, margin = int(rng.integers(5, 11)), int(rng.integers(2, 6))
    racks = np.ones((3, length + 1), bool)
    racks[1:, :-1] = False
    free = np.tile(racks, (int(rng.integers(7, 11)), 44 // (length + 1)))
    return rows_of(np.pad(free, ((0, 1), (margin, margin - 1)), constant_values=True))


MAKERS = (rooms, maze, cave, warehouse)
