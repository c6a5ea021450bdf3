"""LabEnv for learners: masks, the state, and job-level actions."""

import numpy as np
import pytest
from pettingzoo.test import parallel_api_test

from covey import UsageError
from covey.lab import LabEnv, get_domain_adapter_factory


@pytest.mark.parametrize("domain", ["hospital_lab", "warehouse"])
@pytest.mark.parametrize("actions", ["dict", "flat", "jobs"])
def test_each_form_of_action_is_a_parallel_environment(domain, actions):
    env = get_domain_adapter_factory(domain)(actions=actions, horizon_steps=40)
    parallel_api_test(env, num_cycles=50)
    obs, _ = env.reset(seed=0)
    assert all(env.observation_space(name).contains(seen) for name, seen in obs.items())
    assert env.state_space.contains(env.state()) and env.domain_id == domain


def play(env, choose, seed=0):
    """Yields each step's masks, actions and the infos that followed."""
    obs, _ = env.reset(seed=seed)
    while env.agents:
        masks = {name: seen["action_mask"] for name, seen in obs.items()}
        actions = {name: choose(obs[name]) for name in env.agents}
        obs, *_, infos = env.step(actions)
        yield masks, actions, infos


def test_the_mask_allows_exactly_what_the_engine_does():
    env, rng = LabEnv("small_8", actions="flat", arrival_rate=1), np.random.default_rng(0)
    trays, allowed = len(env.scale_config["trays"]), set()

    def choose(me):
        legal = np.flatnonzero(me["action_mask"])
        work = [n for n in legal if n // trays not in (0, 3)]
        if rng.random() < 0.3:  # anything at all, with a target near by
            near = [0, 1, 2, 3, *np.flatnonzero(me["distances"] == 0)]
            return rng.integers(1, 6) * trays + rng.choice(near)
        return rng.choice(work or legal)

    for masks, actions, infos in play(env, choose):
        for name, action in actions.items():
            reason = infos[name]["reason_code"]
            if not masks[name][action]:
                assert reason != "OK"
            elif reason == "OK":
                allowed.add(action // trays)
            else:  # another agent was first, which no mask can foresee
                rivals = list(actions.values()).count(action) > 1
                assert "COLLISION" in reason or rivals
    assert allowed == set(range(6))


@pytest.mark.parametrize("router", ["pibt", "guided"])
def test_choosing_jobs_at_random_from_the_mask_gets_work_done(router):
    env = LabEnv("small_8", domain="warehouse", actions="jobs", router=router, horizon_steps=200)
    rng, carry_on = np.random.default_rng(0), len(env.scale_config["trays"])

    def choose(me):
        busy = me["action_mask"][me["job"]] and me["job"] != carry_on
        return carry_on if busy else rng.choice(np.flatnonzero(me["action_mask"]))

    assert len(list(play(env, choose))) == 200
    found = env.metrics()
    assert found["throughput"] > found["arrivals"] / 4 and not found["violations_by_invariant_id"]


def test_the_state_is_the_truth_that_no_agent_hears():
    env = LabEnv(drop_rate=1, arrival_rate=1)
    env.reset(seed=0)
    for _ in range(30):
        obs, *_ = env.step({})
    agents, trays = np.split(env.state()[1:], [5 * len(obs)])
    assert agents.reshape(-1, 5)[:, :2].tolist() == [me["position"].tolist() for me in obs.values()]
    assert trays[::4].sum() == env.metrics()["arrivals"] > 0 == obs["agent_0"]["trays"][:, 0].sum()


@pytest.mark.parametrize("form", ["flat", "jobs"])
@pytest.mark.parametrize("action", [-1, 10**30, 1.5, "3", {}])
def test_a_malformed_number_is_refused_by_the_engine(form, action):
    env = LabEnv(actions=form)
    env.reset(seed=0)
    assert env.step({"agent_0": action})[4]["agent_0"]["reason_code"] == "BAD_ARGUMENT"


@pytest.mark.parametrize(
    ("options", "meant"), [({"actions": "job"}, "jobs"), ({"drop_rat": 1}, "drop_rate")]
)
def test_a_wrong_option_is_refused(options, meant):
    with pytest.raises(UsageError, match=f'Did you mean "{meant}"'):
        LabEnv(**options)
