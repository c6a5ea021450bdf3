"""The dict interface: mappings by agent name over the engine's arrays, filled only when read."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from covey._errors import UsageError, suggest
from covey.lab import _terms as terms
from covey.lab._terms import Array
from covey.lab._world import World

_LIMIT = np.iinfo(np.int16).max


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
    def __init__(self, world: World) -> None:
        super().__init__(world, observe)

    def tobytes(self) -> bytes:
        return self.world.state_hash().encode()


class JointAction(ByAgent):
    def __init__(self, world: World, array: Array) -> None:
        super().__init__(world, lambda _, index: _spell_action(*array[index].tolist()))
        self.array = array

    def tobytes(self) -> bytes:
        return self.array.tobytes()


def _spell_action(action: int, target: int) -> dict[str, int]:
    return {"action_index": action, "target": target}


def world_of(obs: Mapping[str, Any]) -> World:
    if not isinstance(world := getattr(obs, "world", None), World):
        raise UsageError("A lab method needs the observations as the lab gave them, not a copy.")
    return world


def snapshot(world: World, index: int) -> Array:
    """An agent's replica, a row for each tray: count, priority, due, free_at, stamp."""
    site = world.site_of[index]
    view: Array = site.blackboard.views().view(np.int64)[index - site.span.start]
    return view.reshape(len(site.trays), -1).copy()


def observe(world: World, index: int) -> dict[str, Any]:
    site = world.site_of[index]
    cell, roles, token, load, stage, *_ = world.agents[index].item()
    return {
        "position": world.layout.grid.places[cell].copy(),
        "site": site.number,
        "zone": int(world.layout.zone[cell]),
        "roles": roles,
        "token": token,
        "load": load,
        "load_stage": stage,
        "trays": snapshot(world, index),
        "distances": site.layout.tray_distance[:, cell].copy(),
        "directions": site.layout.directions[cell].copy(),
    }


def outcome(world: World, index: int) -> dict[str, Any]:
    reason = world.reasons[index]
    return {"accepted": bool(reason == terms.OK), "reason_code": terms.REASONS[reason]}


def action_array(world: World, actions: Mapping[str, Any]) -> Array:
    """A malformed action is the engine's to refuse, with BAD_ARGUMENT, like any other bad one."""
    if isinstance(actions, JointAction):
        return actions.array
    if not isinstance(actions, Mapping):
        raise UsageError(f"Actions must be a dict by agent name, not {type(actions).__name__}.")
    array = np.zeros((len(world.names), 2), np.int64)
    for name, action in actions.items():
        if name not in world.index:
            raise UsageError(f'An action is for "{name}". {suggest(name, world.names)}')
        try:
            target = action.get("target", action.get("args", {}).get("target", terms.NONE))
            row = operator.index(action["action_index"]), operator.index(target)
        except (AttributeError, KeyError, TypeError):
            row = terms.NONE, terms.NONE
        array[world.index[name]] = row if max(map(abs, row)) <= _LIMIT else terms.NONE
    return array
