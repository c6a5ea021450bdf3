"""Parts and planners are written for one site. These run one on each, behind the contract."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from covey._errors import UsageError
from covey.lab._contract import Actions, CoordinationMethod, Decision, KernelContext
from covey.lab._site import Site
from covey.lab._terms import MOVE, NONE, Array
from covey.lab._views import JointAction, world_of
from covey.lab._world import World


class _OnEachSite:
    def __init__(self, make: Callable[[Site], Any]) -> None:
        self._make = make
        self._world: World | None = None
        self._parts: list[tuple[Site, Any]] = []

    def reset(self, seed: int, policy: Any, scale_config: Mapping[str, Any]) -> None:
        self._world = None

    def parts(self, obs: Mapping[str, Any]) -> list[tuple[Site, Any]]:
        if (world := world_of(obs)) is not self._world:
            self._world, self._parts = world, [(site, self._make(site)) for site in world.sites]
        return self._parts


def _trays(decision: Decision, obs: Mapping[str, Any], dimensions: int) -> Array:
    """A user's part may have made this."""
    value = np.asarray(decision.value)
    shaped = value.dtype.kind == "i" and value.ndim == dimensions and len(value) == len(obs)
    # `argmax` has no Python wrapper, which is most of what `max` costs on so small an array.
    if not shaped or (value.size and value.flat[value.argmax()] >= len(world_of(obs).layout.trays)):
        what = "An allocation is a list of trays" if dimensions == 2 else "A schedule is one tray"
        raise UsageError(f"{what} for each of the {len(obs)} agents, with -1 for none.")
    return np.ascontiguousarray(value, np.int64)


class Allocators(_OnEachSite):
    def allocate(self, context: KernelContext) -> Decision:
        owned = np.concatenate([part.allocate() for _, part in self.parts(context.obs)])
        return Decision(owned, {"owned": int(np.count_nonzero(owned != NONE))})


class Schedulers(_OnEachSite):
    def schedule(self, context: KernelContext, allocation: Decision) -> Decision:
        owned, parts = _trays(allocation, context.obs, 2), self.parts(context.obs)
        started = time.perf_counter_ns()
        errands = np.concatenate([part.schedule(owned[site.span]) for site, part in parts])
        parts[0][0].tally["sched_ns"] += time.perf_counter_ns() - started
        return Decision(errands, {"busy": int(np.count_nonzero(errands != NONE))})


class Drivers(_OnEachSite):
    def route(self, context: KernelContext, schedule: Decision) -> Decision:
        errands, parts = _trays(schedule, context.obs, 1), self.parts(context.obs)
        actions = np.concatenate([part.drive(errands[site.span]) for site, part in parts])
        moves = int(np.count_nonzero(actions[:, 0] == MOVE))
        return Decision(JointAction(world_of(context.obs), actions), {"moves": moves})


class Planners(_OnEachSite, CoordinationMethod):
    def propose_actions(self, obs: Mapping[str, Any], infos: Mapping[str, Any], t: int) -> Actions:
        return JointAction(world_of(obs), np.concatenate([p.act() for _, p in self.parts(obs)]))
