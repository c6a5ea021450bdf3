"""One PPO policy for every agent. An idle agent sees its replica, and picks a tray or waits."""

import io
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from covey._errors import UsageError, describe
from covey.lab import _terms as terms
from covey.lab._learning.extra import lacking_marl
from covey.lab._methods.planner import Planner
from covey.lab._site import Site
from covey.lab._terms import FAR, Array

# Action n is the nth nearest tray that has work for the agent, and the last action is to wait.
CHOICES, FEATURES = 4, 7
_STEPS, _REST_STEPS = 30, 5
_MAX_BYTES = 100_000_000


class ChoicePlanner(Planner):
    """The observations and actions that training and a trained policy share."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._rests_until = np.zeros(site.num_agents, np.int64)

    def plan(self, views: Array) -> None:
        """Do nothing. In training, the environment calls `choose`."""

    def choices(self, views: Array) -> tuple[Array, Array, Array]:
        """Return the agents that must choose, the trays offered to each, and their features."""
        site = self.site
        agents = np.flatnonzero(self.destinations.idle() & (self._rests_until <= site.now))
        walks = np.where(self.openings(views, agents) > 0, self.walks(agents), FAR)
        has_work = walks.min(axis=1) < FAR
        agents, walks = agents[has_work], walks[has_work]
        if (lacking := CHOICES - len(site.trays)) > 0:  # a tiny floor: pad with empty choices
            walks = np.pad(walks, ((0, 0), (0, lacking)), constant_values=FAR)
        trays = walks.argsort(axis=1, kind="stable")[:, :CHOICES]
        walks, trays = np.take_along_axis(walks, trays, 1), trays % len(site.trays)
        known = site.trays[trays]
        seen, offered = views[agents[:, None], trays], walks < FAR
        features = (
            offered,
            walks / _STEPS,
            np.minimum(seen["count"] / known["batch"], 2),
            np.minimum(seen["count"] / site.scale.rack_size, 3),
            1 - seen["priority"] / terms.ROUTINE,
            known["stage"] / max(len(site.layout.stages) - 1, 1),
            known["kind"] == terms.INBOX,
        )
        observed = (np.stack(features, axis=2) * offered[..., None]).astype(np.float32)
        trays = np.pad(np.where(offered, trays, terms.NONE), ((0, 0), (0, 1)), constant_values=-1)
        return agents, trays, observed.reshape(len(agents), CHOICES * FEATURES)

    def choose(self, agent: int, tray: int) -> None:
        """Send an agent to a tray, or with NONE have it rest for a few steps."""
        self.destinations.trays[agent] = tray
        if tray == terms.NONE:
            self._rests_until[agent] = self.site.now + _REST_STEPS


class TrainedPolicy(ChoicePlanner):
    def __init__(self, site: Site, *, model_path: str | None = None) -> None:
        super().__init__(site)
        self._model, digest = _load(model_path)
        self._rng = np.random.default_rng(site.stream("ppo"))
        site.learning = lambda: {
            "enabled": True,
            "checkpoint_sha": digest,
            "update_count": self._model.num_timesteps,
        }

    def plan(self, views: Array) -> None:
        agents, trays, observed = self.choices(views)
        if len(agents):
            policy = self._model.policy
            logits = policy.get_distribution(policy.obs_to_tensor(observed)[0]).distribution.logits
            # The Gumbel trick samples the policy from the episode's seed, not from torch's.
            picks = (logits.detach().numpy() + self._rng.gumbel(size=trays.shape)).argmax(axis=1)
            for agent, offered, pick in zip(agents, trays, picks, strict=True):
                self.choose(agent, offered[pick])


def _load(model_path: str | None) -> tuple[Any, str]:
    if lacking := lacking_marl():
        raise lacking
    if model_path is None:
        raise UsageError(
            "marl_ppo needs a trained model. Run covey lab train --coord-method marl_ppo, and "
            "give the file as model_path."
        )
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)  # on a network this small, threads only wait for each other
    try:
        with Path(model_path).open("rb") as file:
            data = file.read(_MAX_BYTES)
        model = PPO.load(io.BytesIO(data), device="cpu")
    except (OSError, ValueError, AssertionError, KeyError) as error:
        raise UsageError(
            f"{model_path}: cannot be loaded as a PPO model: {describe(error)}"
        ) from None
    if model.observation_space.shape != (CHOICES * FEATURES,):
        raise UsageError(f"{model_path}: was trained on another task. Use covey lab train.")
    return model, sha256(data).hexdigest()
