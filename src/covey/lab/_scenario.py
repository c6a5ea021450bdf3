"""The conditions that an episode runs under: a scale, its defences, and any injection."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey._errors import UsageError
from covey._importing import import_object
from covey.lab._attacks.attack import Attack, AttackOnEachSite
from covey.lab._layout import Layout
from covey.lab._policy import DEFENCES, Policy, Share, Strict, Whole, require_known
from covey.lab._world import World


class Injection(Strict, frozen=True):
    injection_id: str
    intensity: Share = 0.2
    seed_offset: Whole = 0


def attack_of(policy: Policy, injection_id: str) -> type[Attack]:
    """Return an injection's class. Raises UsageError if it is unknown, or is not an `Attack`."""
    require_known("injections.yaml", "injection", [injection_id], policy.injections)
    attack = import_object(policy.injections[injection_id].attack, Path.cwd())
    if not (isinstance(attack, type) and issubclass(attack, Attack)):
        raise UsageError(f"injections.yaml: {injection_id}: `attack` must name a built-in attack.")
    return attack


class Scenario:
    """Builds the world for each seed, under fixed conditions.

    `defences` switches all defences on or off; None keeps the scale's own. `settings` override
    that.
    """

    def __init__(
        self,
        policy: Policy,
        scale: str,
        settings: Mapping[str, Any],
        *,
        defences: bool | None = None,
        injection: Injection | None = None,
    ) -> None:
        changes = ({} if defences is None else dict.fromkeys(DEFENCES, defences)) | dict(settings)
        self._campaign = None
        if injection:
            attack = attack_of(policy, injection.injection_id)
            sound = policy.scale(scale, changes)
            for name, value in attack.settings(injection.intensity).items():
                changes[name] = max(value, getattr(sound, name))
            if injection.intensity:
                self._campaign = AttackOnEachSite(
                    attack, injection.intensity, injection.seed_offset
                )
        self.layout = Layout(policy, policy.scale(scale, changes))

    def world(self, seed: int) -> World:
        """A new episode's world, with the attack in place."""
        return World(self.layout, seed, self._campaign)
