"""Finds a router by its name, or a user's by "module:name"."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from covey._errors import UsageError, suggest
from covey._importing import import_object
from covey.lab._knobs import Knobs
from covey.lab._routers.base import GridRouter, MakeRouter, Traffic
from covey.lab._routers.guided import Guided
from covey.lab._routers.pibt import Pibt
from covey.lab._routers.trivial import Trivial
from covey.lab._routers.whca import Whca
from covey.lab._terms import Array

ROUTERS: dict[str, Callable[..., GridRouter]] = {
    "trivial": Trivial,
    "whca": Whca,
    "pibt": Pibt,
    "guided": Guided,
}


def find_router(router: Any, knobs: Knobs, folder: Path | None = None) -> MakeRouter:
    """Return a function that builds the router. `router` is a name, a "module:name" or a class.

    Raises:
        UsageError: There is no such router, or a knob does not fit it.
    """
    if isinstance(router, str) and ":" not in router:
        if router not in ROUTERS:
            raise UsageError(f'{knobs.owner}: no router "{router}". {suggest(router, ROUTERS)}')
        return knobs.bind(ROUTERS[router])
    found = import_object(router, folder or Path.cwd()) if isinstance(router, str) else router
    if not (isinstance(found, type) and hasattr(found, "next_cells")):
        raise UsageError(
            f"{knobs.owner}: the router {router} must be a class whose constructor takes a "
            "covey.lab.Traffic, and which has a next_cells(now) method."
        )
    make = knobs.bind(found, own=False, skip=1)
    return lambda traffic: _Checked(make, traffic)


class _Checked:
    """Wraps a user's router: gives it read-only arrays, and checks the cells that it returns."""

    def __init__(self, make: MakeRouter, traffic: Traffic) -> None:
        arrays: dict[str, Any] = {}
        for name, value in vars(traffic).items():
            if isinstance(value, np.ndarray) and name != "rng":
                arrays[name] = value.view()
                arrays[name].flags.writeable = False
        self._traffic, self._router = traffic, make(dataclasses.replace(traffic, **arrays))

    def next_cells(self, now: int) -> Array:
        it, name = self._traffic, type(self._router).__name__
        wished = np.asarray(self._router.next_cells(now))
        if wished.dtype.kind not in "iu" or wished.shape != it.cells.shape:
            raise UsageError(
                f"{name}.next_cells must return a cell number for each of {len(it.cells)} agents."
            )
        beside = (wished >= 0) & (it.exits[it.cells] == wished[:, None]).any(axis=1)
        if len(jumps := np.flatnonzero(~beside & (wished != it.cells))):
            agent = jumps[0]
            raise UsageError(
                f"{name}: at step {now}, agent {agent} cannot go from cell {it.cells[agent]} to "
                f"{wished[agent]}. Return its own cell, or one of that cell's exits."
            )
        return wished.astype(np.int64)
