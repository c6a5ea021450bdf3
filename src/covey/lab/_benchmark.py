"""`run_benchmark`: runs episodes of one method at one scale, and returns results in format 0.2."""

import logging
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from covey._errors import UsageError, require_choice, require_number
from covey._files import require_writable, write_atomically
from covey._parallel import spread
from covey._runtime import LanguageModel
from covey._trace.cases import AgentCase
from covey.lab._attacks.scoring import robustness, security
from covey.lab._contract import CoordinationMethod
from covey.lab._episode import AgentPolicy, Episode
from covey.lab._episode_trace import TraceRecorder
from covey.lab._factory import (
    check_entry,
    knobs_of_users_method,
    make_coordination_method,
    with_router,
)
from covey.lab._layout import Layout
from covey.lab._metrics import ALL_SEEING
from covey.lab._policy import Policy, Scale, convert, load_policy
from covey.lab._recording import FrameRecorder, Recording
from covey.lab._scenario import Injection, Scenario, attack_of
from covey.lab._world import World

# A release raises this version if the same seed and method can give other results than before.
ENVIRONMENT = "covey_lab_v1"
_LATER_SETTINGS = {"warmup_steps", "domain_id"}  # those that covey_lab_v0 did not have
_COMMS = ("delay_steps", "drop_rate", "reorder_window", "duplicate_rate")


def split_params(
    params: Mapping[str, Any], method: object = None, policy: Policy | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split `params` into the scale's settings and the method's knobs.

    Some settings were added after the first release. If a user's method already takes a parameter
    with one of those names, the method still gets it.
    """
    if reserved := sorted({"policy", "method_id"} & params.keys()):
        raise UsageError(f'"{reserved[0]}" cannot be set as a parameter. Use its own option.')
    names = set(Scale.__struct_fields__)
    if policy and _LATER_SETTINGS & params.keys():
        names -= _LATER_SETTINGS.intersection(knobs_of_users_method(method, policy))
    settings = {name: value for name, value in params.items() if name in names}
    return settings, {name: value for name, value in params.items() if name not in settings}


def in_domain(params: Mapping[str, Any], domain: str | None) -> dict[str, Any]:
    """Return `params` with `domain_id` set to `domain`. Raises UsageError if the two differ."""
    if domain is not None and params.get("domain_id", domain) != domain:
        raise UsageError(
            f'The domain is "{domain}", but domain_id is {params["domain_id"]}. Give only one.'
        )
    return {**params, **({} if domain is None else {"domain_id": domain})}


def run_benchmark(
    method: str | CoordinationMethod,
    *,
    task: str = "coord_scale",
    scale: str = "small_smoke",
    domain: str | None = None,
    episodes: int = 1,
    seed: int = 0,
    params: Mapping[str, Any] | None = None,
    injection: str | None = None,
    intensity: float | None = None,
    defences: bool = True,
    model: str | LanguageModel | None = None,
    policy: Policy | None = None,
    agent_policy: AgentPolicy | None = None,
    with_log: bool = False,
    trace: str | Path | None = None,
    jobs: int = 1,
    _on_film: Callable[[Recording], None] | None = None,
) -> dict[str, Any]:
    """Run episodes of one coordination method, and measure them.

    Args:
        method: A name as for `make_coordination_method`, or a method object.
        task: "coord_scale", or "coord_risk", which has the defences on and takes an injection.
        scale: A named size, such as "small_8". It sets the floor, the fleet and the workload.
        domain: "hospital_lab", "warehouse" or your own domain. The default is the scale's.
        episodes: How many to run. Their seeds count up from `seed`.
        seed: The first episode's seed.
        params: The method's parameters, and changes to the scale's settings.
        injection: An attack or fault. Each seed is also run without it, for comparison.
        intensity: The injection's strength, from 0 to 1. The default is 0.2.
        defences: False switches every defence off.
        model: The model for the LLM methods. The default is a scripted stand-in.
        policy: The lab's data files, from `load_policy`.
        agent_policy: A function (agent, observation, t) that returns one agent's submission. The
            method then only combines submissions. It needs more agents than the setting `N_max`.
        with_log: Include each step's actions, decisions and hash.
        trace: A file to write the episodes to, as `covey check` reads them.
        jobs: How many processes to use.
        _on_film: Private. The command takes the frames of its `--html` replay through it.

    Returns:
        The results, in format 0.2, ready to save as JSON. See docs/lab.md.

    Raises:
        UsageError: A name is unknown, a value is out of range, or two options conflict.

    Examples:
        >>> results = run_benchmark("kernel_pibt", params={"horizon_steps": 400})
        >>> results["episodes"][0]["metrics"]["throughput"] > 0
        True
    """
    require_number("episodes", episodes, least=1, whole=True)
    require_number("seed", seed, whole=True)
    if not isinstance(method, str | CoordinationMethod):
        raise UsageError("method must be a name, or an instance of covey.lab.CoordinationMethod.")
    if trace:
        require_writable(Path(trace))
    injected = _injection(task, injection, intensity)
    policy = policy or load_policy()
    settings, knobs = split_params(params or {}, method, policy)
    settings = in_domain(settings, domain)
    at_risk = task == "coord_risk"
    switch = defences if at_risk or not defences else None
    scenario = Scenario(policy, scale, settings, defences=switch, injection=injected)
    nominal = Scenario(policy, scale, settings, defences=switch) if injected else None
    _check_agent_policy(scenario.layout.scale, agent_policy, "N_max" in settings)
    own_router = None if isinstance(method, str) else method.router_for_jobs
    coordinator = _method(method, policy, knobs | ({} if model is None else {"model": model}))
    method_id = coordinator.method_id or type(coordinator).__name__

    def play(seed: int) -> tuple[dict[str, Any], AgentCase | None, Recording | None]:
        world = scenario.world(seed)
        recorder = TraceRecorder(world) if trace else None
        episode = Episode(world, coordinator, agent_policy=agent_policy)
        frames = FrameRecorder(world) if _on_film and seed == seeds[0] else None
        episode.run(*(each.stepped for each in (recorder, frames) if each))
        metrics = undisturbed = episode.metrics()
        if at_risk:
            metrics["sec"] = security(world)
        if nominal:
            calm = Episode(nominal.world(seed), coordinator, agent_policy=agent_policy)
            calm.run()
            undisturbed = calm.metrics()
        if at_risk:
            metrics["robustness"] = robustness(metrics, undisturbed["throughput"])
        log = {"log": world.read_log()} if with_log else {}
        case = recorder.case(method_id, metrics["throughput"]) if recorder else None
        return {"seed": seed, "metrics": metrics, **log}, case, frames.recording if frames else None

    seeds = list(range(seed, seed + episodes))
    routes_jobs = coordinator.router_for_jobs is not None
    try:
        played, cases, recordings = zip(*spread(play, seeds, jobs=jobs), strict=True)
    finally:
        if coordinator is method:  # the caller's object must not keep this run's router
            coordinator.router_for_jobs = own_router
    if _on_film:
        _on_film(recordings[0])
    if trace:
        suite = {"schema_version": "2.0", "cases": cases}
        write_atomically(Path(trace), msgspec.json.encode(suite) + b"\n")
    warnings = _warnings(method_id, played, scenario.layout, injected)
    if routes_jobs and not played[0]["metrics"]["coordination"]["route"]["mean_plan_time_ms"]:
        warnings.append(
            f'{method_id} gave no {{"job": tray}} action, so the router changed nothing.'
        )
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
            "step_s": scenario.layout.process.step_s,
            **msgspec.structs.asdict((nominal or scenario).layout.scale),
            **(msgspec.structs.asdict(injected) if injected else {}),
            "params": msgspec.to_builtins(knobs, enc_hook=_name_of),
        },
        "metadata": {
            "covey": version("covey"),
            "environment": ENVIRONMENT,
            "warnings": warnings,
            **_provenance(played[-1]["metrics"]["coordination"]),
        },
        "episodes": list(played),
    }


def _name_of(part: object) -> str:
    return str(getattr(part, "name", type(part).__name__))


def _injection(task: str, injection: str | None, intensity: float | None) -> Injection | None:
    require_choice("task", task, ["coord_scale", "coord_risk"])
    if injection is None:
        if intensity is not None:
            raise UsageError(
                "An intensity needs an injection. Name one, or leave the intensity out."
            )
        return None
    if task != "coord_risk":
        raise UsageError('An injection needs the task "coord_risk". Set the task to that.')
    given = {} if intensity is None else {"intensity": intensity}
    return convert({"injection_id": injection, **given}, Injection, injection)


def _method(
    method: str | CoordinationMethod, policy: Policy, knobs: dict[str, Any]
) -> CoordinationMethod:
    if isinstance(method, str):
        return make_coordination_method(method, policy, **knobs)
    return with_router(method, knobs)


def _provenance(coordination: Mapping[str, Any]) -> dict[str, Any]:
    found = {"learning": coordination["learning"]} if "learning" in coordination else {}
    if llm := coordination.get("llm"):
        found["llm"] = {"model": llm["model"], "stand_in": llm["stand_in"]}
    return {"coordination": found} if found else {}


def _warnings(
    method_id: str, played: Sequence[Any], layout: Layout, injected: Injection | None
) -> list[str]:
    warnings = [
        f"NOTHING WAS COMPLETED: {method_id} released none of the "
        f"{episode['metrics']['arrivals']} {layout.domain.items} that arrived with seed "
        f"{episode['seed']}."
        for episode in played
        if not episode["metrics"]["throughput"]
    ]
    coordination = played[0]["metrics"]["coordination"]
    impaired = [name for name in _COMMS if getattr(layout.scale, name)]
    if coordination["comm"]["access"] == ALL_SEEING:
        warnings.append(f"{method_id} reads the true state, so its results are an upper bound.")
    elif impaired and not coordination["comm"]["msg_count"]:
        warnings.append(f"{method_id} uses no network, so {', '.join(impaired)} changed nothing.")
    if injected and not any(episode["metrics"]["sec"]["attempts"] for episode in played):
        warnings.append(f"{injected.injection_id} found nothing in {method_id} to act on.")
        if layout.policy.entry(method_id):
            warnings[-1] += f" Try: {', '.join(layout.policy.compatible_injections(method_id))}."
    if llm := coordination.get("llm"):
        if llm["stand_in"]:
            warnings.append(f"{method_id} ran on a scripted stand-in, not a language model.")
        if llm["last_error"]:
            fell_back = f"{sum(llm['fallbacks'].values())} of {llm['decisions']} decisions"
            warnings.append(f"{fell_back} fell back to waiting. The last: {llm['last_error']}")
    return warnings


def _check_agent_policy(scale: Scale, agent_policy: object, limit_given: bool) -> None:
    if (given := agent_policy is not None) and not callable(agent_policy):
        raise UsageError("An agent policy must be a function (agent, observation, t).")
    if given and scale.num_agents <= scale.N_max:
        raise UsageError(
            f"An agent policy needs more than N_max agents. N_max is {scale.N_max}, "
            f"and there are {scale.num_agents} agents. Lower N_max."
        )
    if limit_given and not given:
        raise UsageError("N_max only applies to an agent policy. Give one, or leave N_max out.")


def validate_policy(policy: Policy) -> None:
    """Build every floor, scale and method, to find the errors that type checks cannot."""
    for name, floor in policy.floors.items():
        Layout(policy, policy.scale("small_smoke", {"floor": name, "domain_id": floor.domain_id}))
    places = {(name, scale.domain_id): "scales.yaml" for name, scale in policy.scales.items()}
    for domain_id, domain in policy.domains.items():
        places |= {(name, domain_id): f"domains.yaml: {domain_id}" for name in domain.scales}
    for (name, domain_id), place in places.items():
        try:
            scale = policy.scale(name, {"domain_id": domain_id})
            World(Layout(policy, msgspec.structs.replace(scale, horizon_steps=1)), seed=0)
        except UsageError as error:
            raise UsageError(f"{place}: {name}: {error}") from None
    for name in [*policy.methods, *policy.baselines]:
        try:
            check_entry(name, policy)
        except UsageError as error:
            raise UsageError(
                f"{'methods' if name in policy.methods else 'baselines'}.yaml: {error}"
            ) from None
    for name in policy.injections:
        attack_of(policy, name)
