"""Training the shared policy. A step of this environment is one agent's choice."""

import io
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from covey._errors import UsageError
from covey._files import write_atomically
from covey.lab import _terms as terms
from covey.lab._driver import Driver
from covey.lab._learning.ppo import CHOICES, FEATURES, ChoicePlanner
from covey.lab._routers.base import MakeRouter
from covey.lab._scenario import Scenario
from covey.lab._terms import Array

ROLLOUT = 2048
_ENVIRONMENTS = 8


class Choices(gymnasium.Env[Array, int]):
    """The reward is shared: the specimens that left any tray since the last choice, in racks."""

    def __init__(self, scenario: Scenario, make_router: MakeRouter) -> None:
        self.observation_space = gymnasium.spaces.Box(0, terms.FAR, (CHOICES * FEATURES,))
        self.action_space: Any = gymnasium.spaces.Discrete(CHOICES + 1)
        self._scenario, self._make_router, self._moved = scenario, make_router, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        super().reset(seed=seed)
        self._episode = self._play(int(self.np_random.integers(1 << 32, 1 << 40)))
        if (first := next(self._episode, None)) is None:
            raise UsageError("An episode passed with no work to choose. Raise horizon_steps.")
        return first, {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._moved, over = 0, False
        try:
            observed = self._episode.send(action)
        except StopIteration:
            observed, over = np.zeros(CHOICES * FEATURES, np.float32), True
        return observed, self._moved / self._scenario.layout.scale.rack_size, over, False, {}

    def _play(self, seed: int) -> Generator[Array, int]:
        world = self._scenario.world(seed)
        planners = [ChoicePlanner(site) for site in world.sites]
        drivers = [Driver(site, self._make_router) for site in world.sites]
        while world.now < world.scale.horizon_steps:
            for planner in planners:
                planner.destinations.update(views := planner.views())
                for agent, trays, observed in zip(*planner.choices(views), strict=True):
                    planner.choose(agent, trays[(yield observed)])
            before = [site.facts["count"].copy() for site in world.sites]
            pairs = zip(drivers, planners, strict=True)
            world.step(np.concatenate([d.drive(planner.followed()) for d, planner in pairs]))
            for site, counts in zip(world.sites, before, strict=True):
                self._moved += int((counts - site.facts["count"]).clip(0).sum())


def train_ppo(
    scenario: Scenario,
    make_router: MakeRouter,
    out: Path,
    *,
    seed: int,
    timesteps: int,
    on_progress: Callable[[int], None],
) -> Path:
    """Train for that many choices, and return the path of the saved model."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)
    environments = DummyVecEnv([lambda: Choices(scenario, make_router)] * _ENVIRONMENTS)
    choices = VecNormalize(environments, norm_obs=False)
    settings = {"n_steps": ROLLOUT // _ENVIRONMENTS, "batch_size": 256, "learning_rate": 1e-3}
    model = PPO("MlpPolicy", choices, seed=seed % (1 << 31), device="cpu", **settings)

    def report(*_: Any) -> bool:
        on_progress(min(model.num_timesteps, timesteps))
        return True

    model.learn(timesteps, callback=report)
    model.save(saved := io.BytesIO())
    write_atomically(out / "model.zip", saved.getvalue())
    return out / "model.zip"
