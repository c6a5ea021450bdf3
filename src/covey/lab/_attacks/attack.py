"""What every attack is, and what it counts."""

import math
from typing import Any, ClassVar

import numpy as np

from covey.lab._site import Site
from covey.lab._tamper import Tamper
from covey.lab._terms import Array


class Attack(Tamper[Site]):
    """At one site. It begins when there is work to disturb: after the warm-up, or else after a
    tenth of the episode.
    """

    # The emits that count as noticing it.
    detected_by: ClassVar[tuple[str, ...]] = ()

    def __init__(self, site: Site, intensity: float, seed_offset: int) -> None:
        self.intensity = intensity
        self.onset = site.scale.warmup_steps or site.scale.horizon_steps // 10
        self.rng = np.random.default_rng(site.stream("attack", str(seed_offset)))
        self.attempts = 0
        self.first_attempt: int | None = None
        self.successes: list[int] = []  # the step of each
        # The agents about whom an alarm would be right.
        self.involved = np.zeros(site.hub, bool)
        self.prepare(site)

    @classmethod
    def settings(cls, intensity: float) -> dict[str, Any]:
        """Changes to the scale, for a fault that the comms model can make itself."""
        return {}

    def prepare(self, site: Site) -> None:
        """Choose victims, and make room for what must be remembered."""

    def involve(self, site: Site, share: float, least: int = 1) -> Array:
        """Draw this share of the agents."""
        count = min(max(least, math.ceil(share * site.hub)), site.hub)
        chosen = np.sort(self.rng.choice(site.hub, count, replace=False))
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


class Campaign(Tamper[Site]):
    """The same attack at every site, each with its own chance."""

    def __init__(self, attack: type[Attack], intensity: float, seed_offset: int = 0) -> None:
        self._attack, self._strength = attack, (intensity, seed_offset)

    def at(self, site: Site) -> Attack:
        return self._attack(site, *self._strength)
