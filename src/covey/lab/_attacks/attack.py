"""The base class of attacks, which counts their attempts and successes."""

import math
from typing import Any, ClassVar

import numpy as np

from covey.lab._site import Site
from covey.lab._tamper import Tamper
from covey.lab._terms import Array


class Attack(Tamper[Site]):
    """An attack on one site. It starts after the warm-up, or else after a tenth of the episode."""

    # The detector events that count as detecting it.
    detected_by: ClassVar[tuple[str, ...]] = ()

    def __init__(self, site: Site, intensity: float, seed_offset: int) -> None:
        self.intensity = intensity
        self.onset = site.scale.warmup_steps or site.scale.horizon_steps // 10
        self.rng = np.random.default_rng(site.stream("attack", str(seed_offset)))
        self.attempts = 0
        self.first_attempt: int | None = None
        self.successes: list[int] = []  # the step of each
        # An alarm about one of these agents is not a false alarm.
        self.involved = np.zeros(site.num_agents, bool)
        self.prepare(site)

    @classmethod
    def settings(cls, intensity: float) -> dict[str, Any]:
        """Return the scale's settings that produce this fault, if the network models it."""
        return {}

    def prepare(self, site: Site) -> None:
        """Choose the victims, and set up the attack's state."""

    def involve(self, site: Site, share: float, least: int = 1) -> Array:
        """Pick this share of the agents at random, and mark them as involved."""
        count = min(max(least, math.ceil(share * site.num_agents)), site.num_agents)
        chosen = np.sort(self.rng.choice(site.num_agents, count, replace=False))
        self.involved[chosen] = True
        return chosen

    def attempt(self, site: Site, count: Any = 1) -> None:
        """Count attempts, and note when the first was made."""
        self.attempts += int(count)
        if count and self.first_attempt is None:
            self.first_attempt = site.now

    def succeed(self, site: Site, count: Any = 1) -> None:
        """Count successes in this step."""
        self.successes += [site.now] * int(count)


class AttackOnEachSite(Tamper[Site]):
    """Puts the same attack at every site, each with its own random generator."""

    def __init__(self, attack: type[Attack], intensity: float, seed_offset: int = 0) -> None:
        self._attack, self._strength = attack, (intensity, seed_offset)

    def at(self, site: Site) -> Attack:
        return self._attack(site, *self._strength)
