"""The Simplex shield: where a method's action is unsafe, that agent falls back to waiting."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._contract import Actions, CoordinationDecision, CoordinationMethod, KernelContext
from covey.lab._views import JointAction, action_array, world_of
from covey.lab._world import World

_UNSAFE = np.zeros(len(terms.REASONS), bool)
_UNSAFE[[*terms.INVARIANTS.values(), terms.RBAC_DENIED, terms.BAD_ARGUMENT]] = True


def shield(world: World, proposed: Actions) -> JointAction:
    """A wait can itself be run into, so the moves behind a vetoed one are vetoed too."""
    actions = np.zeros((len(world.names), 4), np.int64)
    actions[:, :2] = action_array(world, proposed)
    reasons = np.zeros(len(actions), np.int64)
    for site in world.sites:
        site.judge(actions[site.span], reasons[site.span])
    vetoed = _UNSAFE[reasons]
    for agent in np.flatnonzero(vetoed):
        world.vetoes[terms.REASONS[reasons[agent]]] += 1
    actions[vetoed] = terms.NOOP
    return JointAction(world, np.ascontiguousarray(actions[:, :2]))


class Shielded(CoordinationMethod):
    def __init__(self, method: CoordinationMethod) -> None:
        self._method, self.method_id = method, method.method_id

    def reset(self, seed: int, policy: Any, scale_config: Mapping[str, Any]) -> None:
        self._method.reset(seed, policy, scale_config)

    def propose_actions(self, obs: Mapping[str, Any], infos: Mapping[str, Any], t: int) -> Actions:
        return shield(world_of(obs), self._method.propose_actions(obs, infos, t))

    def step(self, context: KernelContext) -> tuple[Actions, CoordinationDecision | None]:
        actions, decision = self._method.step(context)
        return shield(world_of(context.obs), actions), decision
