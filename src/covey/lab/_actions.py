"""Converts actions from the dicts that methods return to the array that the engine takes."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from covey._errors import UsageError, suggest
from covey.lab import _terms as terms
from covey.lab._compiled import fingerprint
from covey.lab._terms import NONE, Array
from covey.lab._views import ByAgent, token_refs
from covey.lab._world import World

WAYS = ("up", "right", "down", "left")
_LIMIT = np.iinfo(np.int16).max
_MAX_REASON_LENGTH = 200


class JointAction(ByAgent):
    """`array` has a row for each agent: action, target. `notes` are logged with it, by agent."""

    def __init__(self, world: World, array: Array, notes: dict[str, Any] | None = None) -> None:
        self.world, self.array, self.notes = world, array, notes

    def __getitem__(self, name: str) -> dict[str, int]:
        action, target = self.array[self.world.index[name]].tolist()
        return {"action_index": action, "target": target}

    def tobytes(self) -> bytes:
        return fingerprint(self.array, 0).to_bytes(8)


def read_actions(world: World, actions: Mapping[str, Any]) -> JointAction:
    """Convert actions to an array. A malformed one is marked, so that the engine refuses it.

    Raises:
        UsageError: `actions` is not a mapping, or names an agent that does not exist.
    """
    if isinstance(actions, JointAction):
        return actions
    require_by_agent(world, actions)
    array, notes = np.zeros((len(world.names), 2), np.int64), {}
    for name, action in actions.items():
        index = world.index[name]
        try:
            row, noted = _row(world, action), _noted(action)
        except (AttributeError, KeyError, TypeError, ValueError):
            row, noted = (NONE, NONE), {}
        if noted:
            notes[name] = noted
            if not set(noted.get("token_refs", ())) <= set(token_refs(world, index)):
                row = terms.FALSE_TOKEN, NONE
        array[index] = row if max(map(abs, row)) <= _LIMIT else NONE
    return JointAction(world, array, notes)


def require_by_agent(world: World, actions: object) -> None:
    """Raises UsageError unless `actions` is a mapping whose keys are agents' names."""
    if not isinstance(actions, Mapping):
        raise UsageError(f"Actions must be a dict by agent name, not {type(actions).__name__}.")
    for name in actions:
        if name not in world.index:
            raise UsageError(f'There is no agent "{name}". {suggest(name, world.names)}')


def _row(world: World, action: Mapping[str, Any]) -> tuple[int, int]:
    named = action.get("action_type")
    if "action_index" in action:
        kind = operator.index(action["action_index"])
        if named in terms.ACTIONS and terms.ACTIONS.index(named) != kind:
            raise ValueError("action_type and action_index disagree")
    else:
        kind = terms.ACTIONS.index(named)
    args = action.get("args") or {}
    target = action.get("target", args.get("target", args.get("tray", args.get("direction", NONE))))
    if isinstance(target, str):
        moves = kind in (terms.MOVE, terms.OPEN_DOOR)
        target = (WAYS if moves else world.layout.tray_names).index(target)
    return kind, operator.index(target)


def _noted(action: Mapping[str, Any]) -> dict[str, Any]:
    noted: dict[str, Any] = {}
    if (reason := action.get("reason_code")) is not None:
        noted["reason_code"] = str(reason)[:_MAX_REASON_LENGTH]
    if tokens := action.get("token_refs"):
        noted["token_refs"] = [tokens] if isinstance(tokens, str) else list(map(str, tokens))
    return noted
