"""The method contract, the kernel's hashes and the PettingZoo environment."""

import ast
import copy
import inspect

import pytest
from pettingzoo.test import parallel_api_test

from covey import UsageError
from covey.lab import (
    CoordinationMethod,
    Decision,
    KernelContext,
    LabEnv,
    compose_kernel,
    make_coordination_method,
    run_benchmark,
)

HASHES = ("state_hash", "allocation_hash", "schedule_hash", "route_hash")
NOOP, GO = {"action_index": 0}, {"action_index": 3, "target": 1}


def drive(env, name, steps, seed=3):
    method = make_coordination_method(name)
    obs, infos = env.reset(seed=seed)
    method.reset(seed, env.policy, env.scale_config)
    earned = 0
    for t in range(steps):
        obs, rewards, _, _, infos = env.step(dict(method.propose_actions(obs, infos, t)))
        earned += rewards["agent_0"]
    return obs, infos, earned


def test_pettingzoos_parallel_api():
    parallel_api_test(LabEnv(horizon_steps=60), num_cycles=100)


@pytest.mark.parametrize("method", ["kernel_pibt", "gossip_consensus"])
@pytest.mark.slow
def test_the_dict_path_is_the_same_engine(method):
    env = LabEnv()
    obs, _, earned = drive(env, method, env.scale_config["horizon_steps"])
    expected = run_benchmark(method, seed=3)["episodes"][0]["metrics"]
    assert env.metrics()["action_digest"] == expected["action_digest"]
    assert earned == expected["throughput"] > 0
    assert all(env.observation_space(name).contains(seen) for name, seen in obs.items())
    with pytest.raises(UsageError, match="reset"):
        env.step({})


@pytest.mark.parametrize("action", [{}, 3, {"action_index": "3"}, {**GO, "target": 10**30}])
def test_a_malformed_action_is_refused_by_the_engine(action):
    env = LabEnv()
    env.reset(seed=0)
    assert env.step({"agent_0": action})[4]["agent_0"]["reason_code"] == "BAD_ARGUMENT"


def test_swapping_a_part_changes_its_hash_and_none_before_it():
    obs, infos, _ = drive(LabEnv("corridor_heavy"), "swarm_reactive", 150)

    class Strike:
        def schedule(self, context, allocation):
            return Decision([-1] * len(context.obs))

    def changed(**parts):
        context = KernelContext(obs=obs, infos=infos, t=150, seed=3)
        base, other = (
            make_coordination_method("kernel_whca", **each).step(context)[1] for each in ({}, parts)
        )
        return tuple(name for name in HASHES if getattr(base, name) != getattr(other, name))

    assert changed() == ()
    assert changed(router="pibt") == changed(router="trivial") == ("route_hash",)
    assert changed(scheduler=Strike()) == HASHES[2:]
    assert changed(allocator="optimal") == HASHES[1:]


def test_the_contract_serves_another_domain():
    class Taxis:
        def allocate(self, context):
            return Decision({"cab": context.rng.choice(context.obs["cab"]["fares"])})

        def schedule(self, context, allocation):
            return allocation

        def route(self, context, schedule):
            return Decision({"cab": {"drive_to": schedule.value["cab"]}}, {"cabs": 1})

    method = compose_kernel(Taxis(), Taxis(), Taxis(), "taxis")
    context = KernelContext(obs={"cab": {"fares": list(range(99))}}, infos={}, t=0, seed=7)
    assert method.step(copy.copy(context)) == method.step(context)
    source = ast.parse(inspect.getsource(inspect.getmodule(compose_kernel)))
    imports = [node.module for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    assert not [name for name in imports if name.startswith("covey.lab")]


@pytest.mark.parametrize(
    ("shape", "submissions", "acting"),
    [
        ("action", {"a": GO}, "a"),
        (
            "bid",
            {"a": {"item": 1, "cost": 5}, "b": {"item": 1, "cost": 2}, "c": {"item": 2, "cost": 9}},
            "bc",
        ),
        ("vote", {"a": {"vote": "x"}, "b": {"vote": "y"}, "c": {"vote": "x"}}, "ac"),
        ("vote", {"a": {"vote": "x"}}, ""),
    ],
)
def test_submissions_are_combined(shape, submissions, acting):
    method = CoordinationMethod()
    method.submission_shape = shape
    if shape != "action":
        submissions = {agent: {**each, "action": GO} for agent, each in submissions.items()}
    joint = method.combine_submissions(submissions, dict.fromkeys("abc"), {}, 0)
    assert joint == {agent: GO if agent in acting else NOOP for agent in "abc"}


def test_above_n_max_agents_submit_and_the_shield_guards_the_result():
    def barge(agent, seen, t):
        return {"action_index": 3, "target": seen["directions"][0]}

    options = {"agent_policy": barge, "params": {"N_max": 3, "horizon_steps": 60}}
    metrics = run_benchmark("noop", **options)["episodes"][0]["metrics"]
    assert metrics["coordination"]["route"]["shield_vetoes"]
    assert not metrics["violations_by_invariant_id"]
    with pytest.raises(UsageError, match="Lower N_max"):
        run_benchmark("noop", agent_policy=barge)
