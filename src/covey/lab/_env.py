"""The lab as a PettingZoo Parallel environment, on the same engine as `run_benchmark`."""

import functools
import operator
import secrets
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from covey._errors import UsageError, require_choice
from covey.lab import _terms as terms
from covey.lab._actions import JointAction, require_by_agent
from covey.lab._benchmark import ENVIRONMENT, in_domain, split_params
from covey.lab._job_actions import JobDriver
from covey.lab._jobs import Jobs, accepts_rack
from covey.lab._knobs import Knobs
from covey.lab._layout import Layout
from covey.lab._metrics import measure
from covey.lab._policy import Policy, Scale, load_policy, require_known
from covey.lab._replica import Replica
from covey.lab._routers.names import find_router
from covey.lab._rules import mark_allowed
from covey.lab._site import Site
from covey.lab._terms import NONE, Array, filled
from covey.lab._views import Observations, outcome, replica
from covey.lab._world import World

ByName = dict[str, Any]


class _Observed(dict[str, Any]):
    """Observations as the real dict that PettingZoo requires. Built-in methods accept it."""

    def __init__(self, world: World) -> None:
        super().__init__(live := Observations(world))
        self.world, self.tobytes = world, live.tobytes
        self.at_planner, self.send_orders = live.at_planner, live.send_orders


class LabEnv(ParallelEnv):  # type: ignore[misc]
    """A fleet as a PettingZoo Parallel environment.

    Every agent's reward is the number of items that its site released in the step. Its info has
    the last action's `reason_code`, and an `action_mask` that its action space can sample with.

    Args:
        scale: A named size, such as "small_8". It sets the floor, the fleet and the workload.
        policy: The lab's data files, from `load_policy`.
        domain: "hospital_lab", "warehouse" or your own domain. The default is the scale's.
        actions: "dict" for an `action_index` and a `target`. "flat" for the same as one number.
            "jobs" for the number of a tray, to which the router drives the agent; the last number
            means "carry on". With "flat" and "jobs", the mask is in the observation too.
        router: The router that moves agents to their jobs: a name, or "module:name".
        **settings: Changes to the scale's settings, and the router's parameters.

    Raises:
        UsageError: A name is unknown, or a setting is out of range.
    """

    metadata: ClassVar[ByName] = {"name": ENVIRONMENT, "render_modes": []}
    render_mode = None

    def __init__(
        self,
        scale: str = "small_smoke",
        *,
        policy: Policy | None = None,
        domain: str | None = None,
        actions: str = "dict",
        router: Any = "pibt",
        **settings: Any,
    ) -> None:
        require_choice("actions", actions, ("dict", "flat", "jobs"))
        if actions == "flat" and router != "pibt":
            raise UsageError('With actions="flat" there is no router. Use "jobs", or leave it out.')
        settings, given = split_params(in_domain(settings, domain))
        knobs = Knobs("LabEnv", given)
        self._form, self._make_router = actions, find_router(router, knobs)
        knobs.refuse_unused(also_known=Scale.__struct_fields__)
        self.policy = policy or load_policy()
        self._layout = layout = Layout(self.policy, self.policy.scale(scale, settings))
        self.scale_config, self.domain_id = layout.config(), layout.scale.domain_id
        self._targets = max(len(layout.trays), len(terms.DIRECTIONS))
        self._begin(seed=0)
        self._next_seed = secrets.randbits(32)
        self.possible_agents: list[str] = list(self._world.names)
        self.agents: list[str] = []
        self.state_space = spaces.Box(-np.inf, np.inf, self.state().shape, np.float32)
        self._spaces: dict[str, tuple[spaces.Dict, spaces.Space[Any]]] = {}

    def observation_space(self, agent: str) -> spaces.Dict:
        """The space of an agent's observations.

        Args:
            agent: One of `possible_agents`.

        Returns:
            A Dict, which is the same for all agents.
        """
        return self._spaces_of(agent)[0]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        """The space of an agent's actions.

        Args:
            agent: One of `possible_agents`.

        Returns:
            A Dict, or for "flat" and "jobs" a Discrete.
        """
        return self._spaces_of(agent)[1]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByName, ByName]:
        """Begin an episode.

        Args:
            seed: By default, one more than the last episode's.
            options: Part of PettingZoo's interface. It is ignored.

        Returns:
            Observations and infos, by agent.
        """
        self._begin(self._next_seed if seed is None else int(seed))
        self._next_seed = self._world.seed + 1
        self.agents = list(self.possible_agents)
        return self._observe()

    def step(self, actions: ByName) -> tuple[ByName, ByName, ByName, ByName, ByName]:
        """Run one step.

        Args:
            actions: By agent. One that is left out waits, or carries on with its job. One that is
                malformed is refused, with BAD_ARGUMENT.

        Returns:
            Observations, rewards, terminations, truncations and infos, by agent.

        Raises:
            UsageError: No episode is under way, or an action is for an unknown agent.
        """
        if not self.agents:
            raise UsageError("No episode is under way. Call reset() first.")
        world, joint = self._world, self._read(actions)
        world.step(joint.array, by_agent=joint.notes)
        tried = np.isin(world.agents["action"], terms.WORK_ACTIONS) & (
            world.agents["target"] == self._destinations
        )
        self._destinations[tried] = NONE
        released = [float((site.specimens["released"] == world.now).sum()) for site in world.sites]
        rewards = {
            n: released[site.number] for n, site in zip(world.names, world.site_of, strict=True)
        }
        over = world.now >= world.scale.horizon_steps
        if over:
            self.agents = []
        obs, infos = self._observe()
        return obs, rewards, dict.fromkeys(obs, False), dict.fromkeys(obs, over), infos

    def state(self) -> Array:
        """The true state, for a centralised critic. No agent can observe it.

        Returns:
            A vector in `state_space`. First is the share of the episode that has passed. Then for
            each agent: row, column, load, the load's stage, and its job or -1. Then for each tray
            of each site: count, best priority, steps until due, and steps until it is free.
        """
        world, now = self._world, self._world.now
        own, facts = world.agents, np.concatenate([site.facts for site in world.sites])
        agents = (world.positions(), own["load"], own["load_stage"] * (own["load"] > 0))
        due = np.where(facts["count"] > 0, facts["due"] - now, 0)
        trays = (facts["count"], facts["priority"], due, (facts["free_at"] - now).clip(0))
        parts = (np.column_stack(each).ravel() for each in ((*agents, self._destinations), trays))
        return np.concatenate([[now / world.scale.horizon_steps], *parts], dtype=np.float32)

    def replica(self, agent: str) -> Replica:
        """An agent's replica of its site, for this episode.

        Args:
            agent: Its name.

        Returns:
            An object whose `snapshot()` returns what the agent has received over the network.

        Raises:
            UsageError: There is no such agent.
        """
        require_known("LabEnv", "agent", [agent], self._world.index)
        return replica(self._world, self._world.index[agent])

    def metrics(self) -> ByName:
        """Measure the episode so far.

        Returns:
            The same metrics as an episode of `run_benchmark` has.
        """
        return measure(self._world)

    def _begin(self, seed: int) -> None:
        self._world = world = World(self._layout, seed)
        self._driver, self._destinations = (
            JobDriver(world, self._make_router),
            filled(len(world.names)),
        )
        self._able = [Jobs(site).able.T for site in world.sites]

    def _read(self, actions: ByName) -> JointAction:
        if self._form == "dict":
            return self._driver.read(actions)
        world, trays = self._world, len(self._layout.trays)
        require_by_agent(world, actions)
        limit = trays + 1 if self._form == "jobs" else len(terms.ACTIONS) * self._targets
        numbers = filled(len(world.names), trays if self._form == "jobs" else terms.NOOP)
        for name, action in actions.items():
            numbers[world.index[name]] = _number_below(action, limit)
        malformed = numbers == NONE
        if self._form == "jobs":
            chosen = ~malformed & (numbers < trays)
            self._destinations[chosen] = numbers[chosen]
            array = self._driver.drive(self._destinations, busy=malformed)
        else:
            array = np.column_stack(np.divmod(numbers, self._targets))
        array[malformed] = NONE
        return JointAction(world, array)

    def _observe(self) -> tuple[ByName, ByName]:
        world, obs, infos = self._world, _Observed(self._world), {}
        of_site = self._job_masks if self._form == "jobs" else self._step_masks
        masks = np.concatenate([of_site(site) for site in world.sites])
        if self._form == "dict":
            # A Dict space masks each field alone, so a sampled pair may still be refused.
            kinds, targets = masks.max(axis=2), masks[:, 1:].max(axis=1)
        for index, name in enumerate(world.names):
            info = infos[name] = outcome(world, index)
            if self._form == "dict":
                info["action_mask"] = {"action_index": kinds[index], "target": targets[index]}
                info["joint_mask"] = masks[index]
            else:
                info["action_mask"] = obs[name]["action_mask"] = masks[index]
            if self._form == "jobs":
                obs[name]["job"] = int(self._destinations[index]) % (len(self._layout.trays) + 1)
        return obs, infos

    def _step_masks(self, site: Site) -> Array:
        masks = np.zeros((site.num_agents, len(terms.ACTIONS), self._targets), np.int8)
        floor = site.distance, site.exits, site.level, self._layout.permitted
        views, no_entrants = site.blackboard.views(), filled(len(site.exits))
        mark_allowed(masks, site.agents, views, site.trays, *floor, no_entrants, site.now)
        return masks if self._form == "dict" else masks.reshape(site.num_agents, -1)

    def _job_masks(self, site: Site) -> Array:
        own, trays, seen = (
            site.agents[:, None],
            site.trays,
            site.blackboard.views()[: site.num_agents],
        )
        has_work = self._able[site.number] & (seen["count"] > 0) & (seen["free_at"] <= site.now)
        masks = np.where(own["load"] > 0, accepts_rack(trays, own), has_work)
        return np.pad(masks, ((0, 0), (0, 1)), constant_values=True).astype(np.int8)

    def _spaces_of(self, agent: str) -> tuple[spaces.Dict, spaces.Space[Any]]:
        if agent not in self._spaces:
            layout, trays = self._layout, len(self._layout.trays)
            seen: dict[str, Any] = {
                "position": spaces.Box(0, int(layout.grid.places.max()), (2,), np.int64),
                "site": spaces.Discrete(layout.scale.num_sites),
                "zone": spaces.Discrete(len(layout.zone_names)),
                "roles": spaces.Discrete(1 << len(layout.role_bit)),
                "token": spaces.Discrete(2),
                "load": spaces.Discrete(layout.scale.rack_size + 1),
                "load_stage": spaces.Discrete(len(layout.stages)),
                "trays": spaces.Box(0, terms.NEVER, (trays, 5), np.int64),
                "distances": spaces.Box(0, terms.FAR, (trays,), np.int16),
                "directions": spaces.Box(0, 3, (trays,), np.int8),
            }
            acts: spaces.Space[Any] = spaces.Dict(
                action_index=spaces.Discrete(len(terms.ACTIONS)),
                target=spaces.Discrete(self._targets),
            )
            if self._form != "dict":
                count = trays + 1 if self._form == "jobs" else len(terms.ACTIONS) * self._targets
                acts, seen["action_mask"] = spaces.Discrete(count), spaces.MultiBinary(count)
            if self._form == "jobs":
                seen["job"] = spaces.Discrete(trays + 1)
            self._spaces[agent] = spaces.Dict(**seen), acts
        return self._spaces[agent]


def _number_below(action: Any, limit: int) -> int:
    try:
        number = operator.index(action)
    except TypeError:
        return NONE
    return number if 0 <= number < limit else NONE


def get_domain_adapter_factory(
    domain_id: str, policy: Policy | None = None
) -> Callable[..., LabEnv]:
    """Return a function that builds environments of one domain.

    Args:
        domain_id: "hospital_lab", "warehouse", or a domain in your policy's domains.yaml.
        policy: The lab's data files, from `load_policy`.

    Returns:
        A function that takes a scale's name and the other arguments of `LabEnv`, and returns a
        `LabEnv` of that domain.

    Raises:
        UsageError: There is no such domain.

    Examples:
        >>> env = get_domain_adapter_factory("warehouse")("small_8", actions="jobs")
    """
    policy = policy or load_policy()
    require_known("domains.yaml", "domain", [domain_id], policy.domains)
    return functools.partial(LabEnv, policy=policy, domain=domain_id)
