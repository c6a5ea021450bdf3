"""Adapts the built-in parts and planners, which handle one site, to the interfaces for a fleet."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from covey.lab._actions import JointAction
from covey.lab._compiled import count_between
from covey.lab._contract import (
    Actions,
    AllocationDecision,
    CoordinationMethod,
    Decision,
    KernelContext,
    RouteDecision,
    ScheduleDecision,
)
from covey.lab._driver import Driver
from covey.lab._metrics import learning_of
from covey.lab._routers.base import MakeRouter
from covey.lab._site import Site
from covey.lab._terms import MOVE, NEVER
from covey.lab._views import trays_by_agent, world_of
from covey.lab._world import World


class _OnEachSite:
    """Builds one part for each site, the first time that it sees an episode."""

    def __init__(self, make: Callable[[Site], Any]) -> None:
        self._make = make
        self._world: World | None = None
        self._parts: list[tuple[Site, Any]] = []

    def reset(self, seed: int, policy: Any, scale_config: Mapping[str, Any]) -> None:
        """Forget the last episode.

        Args:
            seed, policy, scale_config: As for `CoordinationMethod.reset`.
        """
        self._world = None

    def _on(self, world: World) -> list[tuple[Site, Any]]:
        if world is not self._world:
            self._world, self._parts = world, [(site, self._make(site)) for site in world.sites]
        return self._parts


class Allocators(_OnEachSite):
    def allocate(self, context: KernelContext) -> AllocationDecision:
        """Give open jobs to agents.

        Args:
            context: The step's context. Its observations must not be a copy.

        Returns:
            A row of tray numbers for each agent, padded with -1.

        Raises:
            UsageError: The observations are a copy.
        """
        owned = np.concatenate([part.allocate() for _, part in self._on(world_of(context.obs))])
        return AllocationDecision(owned, {"owned": count_between(owned, 0, NEVER)})


class Schedulers(_OnEachSite):
    def schedule(self, context: KernelContext, allocation: Decision) -> ScheduleDecision:
        """Choose each agent's next tray: a station for its rack, or else one of its jobs.

        Args:
            context: The step's context. Its observations must not be a copy.
            allocation: The trays that each agent owns.

        Returns:
            A tray number for each agent, or -1.

        Raises:
            UsageError: The allocation is not a list of trays for each agent.
        """
        world = world_of(context.obs)
        owned, parts = trays_by_agent(allocation, world, 2), self._on(world)
        started = time.perf_counter_ns()
        destinations = np.concatenate([part.schedule(owned[site.span]) for site, part in parts])
        parts[0][0].tally["sched_ns"] += time.perf_counter_ns() - started
        return ScheduleDecision(destinations, {"busy": count_between(destinations, 0, NEVER)})


class Drivers(_OnEachSite):
    def __init__(self, make_router: MakeRouter) -> None:
        super().__init__(lambda site: Driver(site, make_router))

    def route(self, context: KernelContext, schedule: Decision) -> RouteDecision:
        """Move each agent towards its tray, and work it there. One with none goes to its bay.

        Args:
            context: The step's context. Its observations must not be a copy.
            schedule: A tray for each agent.

        Returns:
            An action for each agent.

        Raises:
            UsageError: The schedule is not one tray for each agent.
        """
        world = world_of(context.obs)
        destinations, parts = trays_by_agent(schedule, world, 1), self._on(world)
        actions = np.concatenate([part.drive(destinations[site.span]) for site, part in parts])
        moves = count_between(actions[:, 0], MOVE, MOVE)
        return RouteDecision(JointAction(world, actions), {"moves": moves})


class Planners(_OnEachSite, CoordinationMethod):
    def __init__(self, make: Callable[[Site], Any], make_router: MakeRouter) -> None:
        super().__init__(lambda site: (make(site), Driver(site, make_router)))

    def propose_actions(self, obs: Mapping[str, Any], infos: Mapping[str, Any], t: int) -> Actions:
        world = world_of(obs)
        actions = [planner.act(driver) for _, (planner, driver) in self._on(world)]
        return JointAction(world, np.concatenate(actions))

    def get_learning_metadata(self) -> dict[str, Any] | None:
        return learning_of(self._world) if self._world else None
