"""Episodes of one method at one scale, as results v0.2."""

import logging
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import msgspec

from covey._errors import UsageError, require_choice, require_number
from covey._parallel import spread
from covey.lab._contract import CoordinationMethod
from covey.lab._episode import AgentPolicy, Episode
from covey.lab._factory import make_coordination_method
from covey.lab._layout import Layout
from covey.lab._metrics import measure
from covey.lab._policy import Policy, Scale, load_policy
from covey.lab._world import World

# Raised whenever the same seed and method could give other results.
ENVIRONMENT = "covey_lab_v0"
_COMMS = ("delay_steps", "drop_rate", "reorder_window", "duplicate_rate")


def split_params(params: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scale's settings, and the method's knobs."""
    if reserved := sorted({"policy", "method_id"} & params.keys()):
        raise UsageError(f'"{reserved[0]}" is not a knob. It has an option of its own.')
    settings = {name: value for name, value in params.items() if name in Scale.__struct_fields__}
    return settings, {name: value for name, value in params.items() if name not in settings}


def run_benchmark(
    method: str | CoordinationMethod,
    *,
    task: str = "coord_scale",
    scale: str = "small_smoke",
    episodes: int = 1,
    seed: int = 0,
    params: Mapping[str, Any] | None = None,
    policy: Policy | None = None,
    agent_policy: AgentPolicy | None = None,
    with_log: bool = False,
    jobs: int = 1,
) -> dict[str, Any]:
    """Run the seeds from `seed` upwards. `params` holds the method's knobs and the scale's."""
    require_choice("task", task, ["coord_scale"])
    require_number("episodes", episodes, least=1, whole=True)
    require_number("seed", seed, whole=True)
    if not (agent_policy is None or callable(agent_policy)):
        raise UsageError("An agent policy must be a function (agent, observation, t).")
    policy = policy or load_policy()
    settings, knobs = split_params(params or {})
    layout = Layout(policy, policy.scale(scale, settings))
    _check_agent_policy(layout.scale, agent_policy is not None, "N_max" in settings)
    if isinstance(method, str):
        method = make_coordination_method(method, policy, **knobs)
    elif knobs:
        raise UsageError(f"{', '.join(knobs)}: give a method's knobs when you make it.")
    coordinator = method

    def play(seed: int) -> dict[str, Any]:
        world = Episode(World(layout, seed), coordinator, agent_policy=agent_policy).run()
        log = {"log": world.read_log()} if with_log else {}
        return {"seed": seed, "metrics": measure(world), **log}

    seeds = list(range(seed, seed + episodes))
    played = list(spread(play, seeds, jobs=jobs))
    method_id = method.method_id or type(method).__name__
    warnings = [
        f"NOTHING WAS COMPLETED: {method_id} released none of the "
        f"{episode['metrics']['arrivals']} specimens that arrived with seed {episode['seed']}."
        for episode in played
        if not episode["metrics"]["throughput"]
    ]
    impaired = [name for name in _COMMS if getattr(layout.scale, name)]
    if impaired and not played[0]["metrics"]["coordination"]["comm"]["msg_count"]:
        warnings.append(f"{method_id} uses no network, so {', '.join(impaired)} changed nothing.")
    for warning in warnings:
        logging.getLogger("covey.lab").warning(warning)
    return {
        "schema_version": "0.2",
        "task": task,
        "base_seed": seed,
        "seeds": seeds,
        "num_episodes": episodes,
        "config": {
            "coord_method": method_id,
            "scale": scale,
            "step_s": policy.process.step_s,
            **msgspec.structs.asdict(layout.scale),
            "params": msgspec.to_builtins(knobs, enc_hook=lambda part: type(part).__name__),
        },
        "metadata": {"covey": version("covey"), "environment": ENVIRONMENT, "warnings": warnings},
        "episodes": played,
    }


def _check_agent_policy(scale: Scale, given: bool, limit_given: bool) -> None:
    if given and scale.num_agents <= scale.N_max:
        raise UsageError(
            f"Agents submit for themselves only above N_max, which is {scale.N_max}, "
            f"and there are {scale.num_agents}. Lower N_max."
        )
    if limit_given and not given:
        raise UsageError("N_max says when an agent policy takes over. Give one, or leave it out.")


def validate_policy(policy: Policy) -> None:
    """Build every floor, scale and method, which finds what the files' shapes cannot show."""
    for floor in policy.floors:
        Layout(policy, policy.scale("small_smoke", {"floor": floor}))
    for name, scale in policy.scales.items():
        try:
            World(Layout(policy, msgspec.structs.replace(scale, horizon_steps=1)), seed=0)
        except UsageError as error:
            raise UsageError(f"scales.yaml: {name}: {error}") from None
    for name in policy.methods:
        try:
            make_coordination_method(name, policy)
        except UsageError as error:
            raise UsageError(f"methods.yaml: {error}") from None
