"""The lab as a PettingZoo Parallel environment. It is a view on the engine that benchmarks run."""

import secrets
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from covey._errors import UsageError
from covey.lab import _terms as terms
from covey.lab._benchmark import ENVIRONMENT
from covey.lab._layout import Layout
from covey.lab._metrics import measure
from covey.lab._policy import Policy, load_policy
from covey.lab._views import Observations, action_array, outcome
from covey.lab._world import World

ByName = dict[str, Any]


class _Observed(dict[str, Any]):
    """A real dict, as PettingZoo requires, from which the built-in methods can reach the arrays."""

    def __init__(self, world: World) -> None:
        super().__init__(Observations(world))
        self.world = world

    def tobytes(self) -> bytes:
        return Observations(self.world).tobytes()


class LabEnv(ParallelEnv):  # type: ignore[misc]
    """Every agent's reward is the number of results that its site released in the step."""

    metadata: ClassVar[ByName] = {"name": ENVIRONMENT, "render_modes": []}
    render_mode = None

    def __init__(
        self, scale: str = "small_smoke", *, policy: Policy | None = None, **settings: Any
    ) -> None:
        self.policy = policy or load_policy()
        self._layout = layout = Layout(self.policy, self.policy.scale(scale, settings))
        self.scale_config = layout.config()
        self._world = World(layout, seed=0)
        self._next_seed = secrets.randbits(32)
        self.possible_agents: list[str] = list(self._world.names)
        self.agents: list[str] = []
        self._spaces: dict[str, tuple[spaces.Dict, spaces.Dict]] = {}

    def observation_space(self, agent: str) -> spaces.Dict:
        return self._spaces_of(agent)[0]

    def action_space(self, agent: str) -> spaces.Dict:
        return self._spaces_of(agent)[1]

    def _spaces_of(self, agent: str) -> tuple[spaces.Dict, spaces.Dict]:
        if agent not in self._spaces:
            layout, trays = self._layout, len(self._layout.trays)
            seen = spaces.Dict(
                position=spaces.Box(0, int(layout.grid.places.max()), (2,), np.int64),
                site=spaces.Discrete(layout.scale.num_sites),
                zone=spaces.Discrete(len(layout.zone_names)),
                roles=spaces.Discrete(1 << len(terms.ROLES)),
                token=spaces.Discrete(2),
                load=spaces.Discrete(layout.scale.rack_size + 1),
                load_stage=spaces.Discrete(len(terms.STAGES)),
                trays=spaces.Box(0, terms.NEVER, (trays, 5), np.int64),
                distances=spaces.Box(0, terms.FAR, (trays,), np.int16),
                directions=spaces.Box(0, 3, (trays,), np.int8),
            )
            acts = spaces.Dict(
                action_index=spaces.Discrete(len(terms.ACTIONS)), target=spaces.Discrete(trays)
            )
            self._spaces[agent] = seen, acts
        return self._spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByName, ByName]:
        self._world = World(self._layout, self._next_seed if seed is None else int(seed))
        self._next_seed = self._world.seed + 1
        self.agents = list(self.possible_agents)
        return _Observed(self._world), self._infos()

    def step(self, actions: ByName) -> tuple[ByName, ByName, ByName, ByName, ByName]:
        if not self.agents:
            raise UsageError("No episode is under way. Call reset() first.")
        world = self._world
        world.step(action_array(world, actions))
        released = [float((site.specimens["released"] == world.now).sum()) for site in world.sites]
        rewards = {
            n: released[site.number] for n, site in zip(world.names, world.site_of, strict=True)
        }
        over = world.now >= world.scale.horizon_steps
        if over:
            self.agents = []
        ended = dict.fromkeys(world.names, False), dict.fromkeys(world.names, over)
        return _Observed(world), rewards, *ended, self._infos()

    def metrics(self) -> ByName:
        """The metrics of results v0.2, for the episode so far."""
        return measure(self._world)

    def _infos(self) -> ByName:
        return {name: outcome(self._world, index) for name, index in self._world.index.items()}
