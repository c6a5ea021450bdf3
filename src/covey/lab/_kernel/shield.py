"""The Simplex shield: it checks a method's actions, and replaces each unsafe one with a wait."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._actions import JointAction, read_actions
from covey.lab._contract import Actions, CoordinationDecision, CoordinationMethod, KernelContext
from covey.lab._site import Site
from covey.lab._terms import Array
from covey.lab._views import world_of
from covey.lab._world import World

_UNSAFE = np.zeros(len(terms.REASONS), bool)
_UNSAFE[
    [*terms.INVARIANTS.values(), terms.RBAC_DENIED, terms.BAD_ARGUMENT, terms.TOKEN_INVALID]
] = True


def objections(site: Site, proposed: Array) -> dict[int, str]:
    """Return a reason code for each agent whose action is unsafe.

    A vetoed agent stays where it is, so moves into its cell are vetoed too.
    """
    actions = np.zeros((len(proposed), 4), np.int64)
    actions[:, :2] = proposed
    reasons = np.zeros(len(actions), np.int64)
    site.judge(actions, reasons)
    unsafe = _UNSAFE[reasons].nonzero()[0].tolist()
    found: dict[int, str] = {agent: terms.REASONS[reasons[agent]] for agent in unsafe}
    if site.scale.veto_duplicate_starts:
        starters = np.flatnonzero((actions[:, 0] == terms.START_RUN) & (reasons == terms.OK))
        first = np.unique(actions[starters, 1], return_index=True)[1]
        found |= dict.fromkeys(np.delete(starters, first).tolist(), "DUPLICATE_START")
    return found


def shield(world: World, proposed: Actions) -> JointAction:
    """The actions, with a wait in place of each unsafe one."""
    read = read_actions(world, proposed)
    actions = read.array.copy()
    for site in world.sites:
        for agent, reason in objections(site, actions[site.span]).items():
            world.vetoes[reason] += 1
            actions[site.span.start + agent] = terms.NOOP
    return JointAction(world, actions, read.notes)


class Shielded(CoordinationMethod):
    def __init__(self, method: CoordinationMethod) -> None:
        self._method, self.method_id = method, method.method_id

    def reset(self, seed: int, policy: Any, scale_config: Mapping[str, Any]) -> None:
        self._method.reset(seed, policy, scale_config)

    def propose_actions(self, obs: Mapping[str, Any], infos: Mapping[str, Any], t: int) -> Actions:
        return shield(world_of(obs), self._method.propose_actions(obs, infos, t))

    def get_learning_metadata(self) -> dict[str, Any] | None:
        return self._method.get_learning_metadata()

    def step(self, context: KernelContext) -> tuple[Actions, CoordinationDecision | None]:
        actions, decision = self._method.step(context)
        return shield(world_of(context.obs), actions), decision
