"""Job-level actions: a method or a learner names a tray, and the router drives the agent there."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from covey._errors import UsageError
from covey.lab._actions import JointAction, read_actions, require_by_agent
from covey.lab._driver import Driver
from covey.lab._routers.base import MakeRouter
from covey.lab._routers.pibt import Pibt
from covey.lab._terms import NONE, Array, filled
from covey.lab._views import tray_number
from covey.lab._world import World


def _is_job(action: object) -> bool:
    return isinstance(action, dict) and "job" in action and "action_index" not in action


class JobDriver:
    def __init__(self, world: World, make_router: MakeRouter | None) -> None:
        self._world, self._make_router = world, make_router or Pibt
        self._drivers: list[Driver] = []

    def read(self, actions: Mapping[str, Any]) -> JointAction:
        """Read a step's actions, of which some may be {"job": tray}. A job of None means the bay.

        Raises:
            UsageError: `actions` is not a mapping, or names an agent that does not exist.
        """
        if isinstance(actions, JointAction):
            return actions
        world = self._world
        require_by_agent(world, actions)
        jobs = [name for name, action in actions.items() if _is_job(action)]
        if not jobs:
            return read_actions(world, actions)
        destinations, busy = filled(len(world.names)), np.ones(len(world.names), bool)
        rest = dict(actions)
        for name in jobs:
            try:
                tray = tray_number(world, actions[name]["job"])
            except (TypeError, UsageError):
                continue  # `read_actions` marks it as malformed, and the engine refuses it
            if tray < len(world.layout.trays):
                destinations[world.index[name]], busy[world.index[name]] = tray, False
                rest[name] = {**actions[name], "action_index": 0, "target": NONE}
        joint = read_actions(world, rest)
        if not busy.all():
            busy |= joint.array[:, 0] != 0  # already marked invalid, such as for a false token
            joint.array[~busy] = self.drive(destinations, busy)[~busy]
        return joint

    def drive(self, destinations: Array, busy: Array) -> Array:
        """Return actions that take each agent to its tray. Those marked `busy` wait."""
        sites = self._world.sites
        self._drivers = self._drivers or [Driver(site, self._make_router) for site in sites]
        pairs = zip(sites, self._drivers, strict=True)
        return np.concatenate([each.drive(destinations[s.span], busy[s.span]) for s, each in pairs])
