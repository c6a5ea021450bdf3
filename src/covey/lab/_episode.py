"""Runs one episode: asks the method for actions, and steps the engine."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from covey.lab._contract import CoordinationMethod, KernelContext, as_json_value
from covey.lab._job_actions import JobDriver
from covey.lab._kernel.shield import shield
from covey.lab._metrics import measure
from covey.lab._views import ByAgent, Observations, outcome, replica, snapshot
from covey.lab._world import World

AgentPolicy = Callable[[str, Mapping[str, Any], int], Mapping[str, Any] | None]


class Episode:
    def __init__(
        self,
        world: World,
        method: CoordinationMethod,
        *,
        agent_policy: AgentPolicy | None = None,
    ) -> None:
        self.world, self._method = world, method
        self._agent_policy = agent_policy if len(world.names) > world.scale.N_max else None
        self._obs, self._outcomes = Observations(world), ByAgent(world, outcome)
        self._jobs = JobDriver(world, method.router_for_jobs)
        self._constants: dict[str, Any] = {
            "obs": self._obs,
            "infos": self._outcomes,
            "policy": world.layout.policy,
            "scale_config": world.layout.config(),
            "seed": world.seed,
            "global_log": [site.blackboard for site in world.sites],
            "view_snapshots": ByAgent(world, snapshot),
            "replicas": ByAgent(world, replica),
        }
        method.reset(world.seed, world.layout.policy, self._constants["scale_config"])

    def step(self) -> None:
        """Ask the method for its actions, and carry them out."""
        world, method, decision = self.world, self._method, None
        if ask := self._agent_policy:
            asked = {name: ask(name, seen, world.now) for name, seen in self._obs.items()}
            submissions = {name: each for name, each in asked.items() if each is not None}
            actions = method.combine_submissions(submissions, self._obs, self._outcomes, world.now)
        else:
            actions, decision = method.step(KernelContext(t=world.now, **self._constants))
        joint = self._jobs.read(actions)
        if ask or world.scale.apply_runner_shield_on_propose_actions:
            joint = shield(world, joint)
        note = msgspec.json.encode(decision, enc_hook=as_json_value) if decision else b""
        world.step(joint.array, note, joint.notes)
        method.on_step_result(self._outcomes)

    def run(self, *after_step: Callable[[], None]) -> World:
        """Run to the last step, and call each of `after_step` after every step."""
        while self.world.now < self.world.scale.horizon_steps:
            self.step()
            for watch in after_step:
                watch()
        return self.world

    def metrics(self) -> dict[str, Any]:
        """Return the episode's metrics, including the method's learning metadata."""
        metrics = measure(self.world)
        if learnt := self._method.get_learning_metadata():
            metrics["coordination"]["learning"] = msgspec.to_builtins(
                learnt, enc_hook=as_json_value
            )
        return metrics
