"""Presents the engine's arrays as mappings by agent name. Values are computed when read."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from covey._errors import UsageError, suggest
from covey.lab import _terms as terms
from covey.lab._compiled import count_between
from covey.lab._contract import Decision, KernelContext, ScheduleDecision, with_view
from covey.lab._replica import Replica
from covey.lab._site import Site
from covey.lab._terms import NONE, Array
from covey.lab._world import World

_LARGEST = np.iinfo(np.int64).max
_DOOR_TOKEN = "TOKEN_RESTRICTED_ENTRY"


class ByAgent(Mapping[str, Any]):
    def __init__(self, world: World, read: Callable[[World, int], Any]) -> None:
        self.world, self._read = world, read

    def __getitem__(self, name: str) -> Any:
        return self._read(self.world, self.world.index[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.world.names)

    def __len__(self) -> int:
        return len(self.world.names)


class Observations(ByAgent):
    """Each agent's observation. It also implements `PlannerLink`, a kernel's link to the hub."""

    def __init__(self, world: World) -> None:
        super().__init__(world, observe)
        self._at_hub = ByAgent(world, _observed_at_hub), ByAgent(world, _outcome_at_hub)
        self._hub_replicas = ByAgent(world, _hub_trays), ByAgent(world, _hub_replica)

    def tobytes(self) -> bytes:
        return self.world.state_digest()

    def at_planner(self, context: KernelContext) -> KernelContext:
        """Return the context as the hub knows it, from agents' reports and its replica."""
        (obs, infos), (trays, replicas) = self._at_hub, self._hub_replicas
        return with_view(context, obs=obs, infos=infos, view_snapshots=trays, replicas=replicas)

    def send_orders(self, schedule: Decision) -> Decision:
        """Send the schedule, and return it as the agents have received it."""
        world = self.world
        try:
            wanted = trays_by_agent(schedule, world, 1)
        except UsageError:  # a user's scheduler and router may use a format of their own
            world.unchecked = True
            return schedule
        held = np.concatenate([site.coordinator.order(wanted[site.span]) for site in world.sites])
        arrived = held.tobytes() == wanted.tobytes()
        return schedule if arrived else ScheduleDecision(held, schedule.explain)


def world_of(obs: Mapping[str, Any]) -> World:
    """The engine behind the observations. Raises UsageError if they are a copy."""
    if not isinstance(world := getattr(obs, "world", None), World):
        raise UsageError(
            "A built-in method needs the lab's own observations object. Do not pass a copy."
        )
    return world


def trays_by_agent(decision: Decision, world: World, dimensions: int) -> Array:
    """An allocation (2 dimensions) or a schedule (1) as tray numbers.

    Raises:
        UsageError: It has another shape, or names an agent or a tray that does not exist.
    """
    value = decision.value
    try:
        if not (isinstance(value, np.ndarray) and value.dtype == np.int64 and value.flags.carray):
            value = _numbered(value, world, dimensions)
        shaped = value.ndim == dimensions and len(value) == len(world.names)
    except TypeError:
        shaped = False
    if not shaped or count_between(value, len(world.layout.trays), _LARGEST):
        what = "An allocation is a list of trays" if dimensions == 2 else "A schedule is one tray"
        raise UsageError(f"{what} for each of the {len(world.names)} agents, with -1 for none.")
    return value  # type: ignore[no-any-return]


def _numbered(value: Any, world: World, dimensions: int) -> Array:
    if isinstance(value, Mapping):
        for name in value:
            if name not in world.index:
                raise UsageError(f'There is no agent "{name}". {suggest(name, world.names)}')
        value = [value.get(name, () if dimensions == 2 else NONE) for name in world.names]
    if dimensions == 1:
        return np.array([tray_number(world, tray) for tray in value], np.int64)
    owned = [[tray_number(world, tray) for tray in _as_list(trays)] for trays in value]
    width = max(map(len, [[NONE], *owned]))
    return np.array([trays + [NONE] * (width - len(trays)) for trays in owned], np.int64)


def _as_list(trays: Any) -> Any:
    if isinstance(trays, str):
        raise TypeError("one tray's name is not a list of trays")
    return trays


def tray_number(world: World, tray: Any) -> int:
    """A tray given by name or number, or None for none.

    Raises:
        UsageError: No tray has that name.
        TypeError: It is neither a name nor a whole number.
    """
    names = world.layout.tray_names
    if not isinstance(tray, str):
        return NONE if tray is None else max(NONE, min(operator.index(tray), len(names)))
    if tray not in names:
        raise UsageError(f'There is no tray "{tray}". {suggest(tray, names)}')
    return names.index(tray)


def _node(world: World, index: int) -> tuple[Site, int]:
    site = world.site_of[index]
    return site, index - site.span.start


def _as_rows(facts: Array) -> Array:
    return facts.view(np.int64).reshape(len(facts), -1).copy()


def snapshot(world: World, index: int) -> Array:
    """An agent's replica, a row for each tray: count, priority, due, free_at, stamp."""
    site, node = _node(world, index)
    world.unchecked = True  # a method that can read one agent's replica can read them all
    return _as_rows(site.blackboard.views()[node])


def replica(world: World, index: int) -> Replica:
    """An agent's replica, with its `snapshot()`."""
    site, node = _node(world, index)
    world.unchecked = True
    return Replica(site, site.blackboard.views()[node], site.details, node)


def observe(world: World, index: int) -> dict[str, Any]:
    """An agent's own state, and its replica."""
    return _observation(world.site_of[index], world.agents[index], snapshot(world, index))


def outcome(world: World, index: int) -> dict[str, Any]:
    """Return an agent's `infos`: its last action's outcome, its tokens, and any door alarm."""
    site, found = world.site_of[index], _outcome(world, index, world.reasons.item(index))
    found["door_alarm"] = bool(site.doors.ringing and site.doors.heard()[index - site.span.start])
    return found


def token_refs(world: World, index: int) -> list[str]:
    """The names of the tokens that an agent holds."""
    return [f"{_DOOR_TOKEN}:{world.names[index]}"] if world.tokens[index] else []


def _observation(site: Site, agent: Any, trays: Array) -> dict[str, Any]:
    layout, (cell, roles, token, load, stage, *_) = site.layout, agent.item()
    return {
        "position": layout.grid.places[cell].copy(),
        "site": site.number,
        "zone": int(layout.zone[cell]),
        "roles": roles,
        "token": token,
        "load": load,
        "load_stage": stage,
        "trays": trays,
        "distances": layout.tray_distance[:, cell].copy(),
        "directions": layout.directions[cell].copy(),
    }


def _outcome(world: World, index: int, reason: int) -> dict[str, Any]:
    return {
        "accepted": reason == terms.OK,
        "reason_code": terms.REASONS[reason],
        "token_refs": token_refs(world, index),
    }


def _hub_trays(world: World, index: int) -> Array:
    return _as_rows(world.site_of[index].coordinator.facts)


def _hub_replica(world: World, index: int) -> Replica:
    site = world.site_of[index]
    return Replica(site, site.coordinator.facts, site.details, site.hub)


def _observed_at_hub(world: World, index: int) -> dict[str, Any]:
    site, node = _node(world, index)
    return _observation(site, site.coordinator.agents[node], _hub_trays(world, index))


def _outcome_at_hub(world: World, index: int) -> dict[str, Any]:
    site, node = _node(world, index)
    return _outcome(world, index, site.coordinator.agents["reason"].item(node))
