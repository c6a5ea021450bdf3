"""What a user builds a method from: the kernel's parts, actions, replicas and the factory."""

import json
import shutil

import numpy as np
import pytest

from covey import UsageError, lab
from covey.lab import (
    AllocationDecision,
    CoordinationMethod,
    EDFScheduler,
    LabEnv,
    PIBTRouter,
    RouteDecision,
    ScheduleDecision,
    compose_kernel,
    make_coordination_method,
    run_benchmark,
)
from covey.lab._learning.weighted import SHIPPED


def episode(method, **params):
    params = {"horizon_steps": 300} | params
    return run_benchmark(method, scale="small_8", params=params, with_log=True)["episodes"][0]


def digest(method, **params):
    return episode(method, **params)["metrics"]["action_digest"]


@pytest.mark.parametrize(
    ("parts", "method", "params"),
    [
        (
            (lab.CentralizedAllocator(), EDFScheduler(), lab.TrivialRouter()),
            "kernel_centralized_edf",
            {},
        ),
        (
            (lab.AuctionAllocator(), EDFScheduler(), lab.WHCARouter(window=9)),
            "kernel_auction_whca",
            {"window": 9},
        ),
        (
            (lab.OptimalAllocator(reassign=True), EDFScheduler(), PIBTRouter()),
            "kernel_pibt_reassign",
            {},
        ),
        (
            (lab.CentralizedAllocator(), lab.ORScheduler(), lab.GuidedRouter()),
            "kernel_scheduler_or_v0",
            {"router": "guided"},
        ),
    ],
)
def test_the_public_parts_are_those_of_the_built_in_methods(parts, method, params):
    assert digest(compose_kernel(*parts, "mine"), drop_rate=0.1) == digest(
        method, drop_rate=0.1, **params
    )


def test_a_composed_methods_router_can_be_replaced_for_one_run():
    mine = compose_kernel(lab.OptimalAllocator(), EDFScheduler(), PIBTRouter(), "mine")
    assert digest(mine, router="whca") == digest("kernel_pibt", router="whca") != digest(mine)
    with pytest.raises(UsageError, match="when you make it"):
        digest(mine, swap_rate=0)


class Says:
    def __init__(self, decision):
        self.allocate = self.schedule = self.route = lambda *_: decision


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        (AllocationDecision({"agent_88": [0]}), 'no agent "agent_88"'),
        (AllocationDecision({"agent_0": ["qc_0.inn"]}), 'Did you mean "qc_0.in"'),
        (AllocationDecision({"agent_0": "qc_0.in"}), "a list of trays"),
        (AllocationDecision({"agent_0": [10**30]}), "a list of trays"),
        (AllocationDecision([[0.5]] * 8), "a list of trays"),
        (AllocationDecision([[0]]), "each of the 8 agents"),
        ({"agent_0": [0]}, "must return a Decision"),
    ],
)
def test_a_wrong_allocation_is_named(decision, message):
    with pytest.raises(UsageError, match=message):
        episode(compose_kernel(Says(decision), EDFScheduler(), PIBTRouter(), "mine"))


def test_a_wrong_part_is_refused_at_once():
    for make, message in (
        (lambda: PIBTRouter(swap_rat=1), 'Did you mean "swap_rate"'),
        (lambda: compose_kernel(Says(0), EDFScheduler, PIBTRouter(), "x"), "not its class"),
        (lambda: compose_kernel(PIBTRouter(), EDFScheduler(), PIBTRouter(), "x"), "no allocate"),
    ):
        with pytest.raises(UsageError, match=message):
            make()


@pytest.mark.parametrize(("drop_rate", "told"), [(0, 0), (1, -1)])
def test_a_users_router_gets_the_schedule_over_the_network(drop_rate, told):
    class Listener:
        def route(self, context, schedule):
            heard.append(schedule.value[0])
            return RouteDecision({})

    heard, plan = [], Says(ScheduleDecision([0] * 8))
    episode(compose_kernel(plan, plan, Listener(), "mine"), drop_rate=drop_rate, horizon_steps=5)
    assert heard == [told] * 5


def act(action, agent="agent_1"):
    env = LabEnv()
    before, infos = env.reset(seed=0)
    after, *_, infos = env.step({agent: action(infos[agent]) if callable(action) else action})
    return infos[agent]["reason_code"], (
        after[agent]["position"] - before[agent]["position"]
    ).tolist()


def test_an_action_can_be_spelled_in_words():
    for way, word in enumerate(("up", "right", "down", "left")):
        plain = act({"action_index": 3, "target": way})
        assert act({"action_type": "MOVE", "args": {"direction": word}}) == plain
        assert act({"action_index": 3, "action_type": "MOVE", "args": {"target": way}}) == plain
    assert (
        act({"action_type": "START_RUN", "args": {"tray": "analyser_0.in"}})[0] == "NOT_COLOCATED"
    )
    for wrong in (
        {"action_type": "FLY"},
        {"action_index": 0, "action_type": "MOVE", "target": 0},
        {"action_type": "TICK", "args": {"tray": "nowhere"}},
        {"action_index": 0, "token_refs": 7},
    ):
        assert act(wrong)[0] == "BAD_ARGUMENT"


def test_an_agent_may_cite_its_own_tokens_alone():
    assert act(lambda info: {"action_index": 0, "token_refs": info["token_refs"]})[0] == "OK"
    borrowed = {"action_index": 0, "token_refs": ["TOKEN_RESTRICTED_ENTRY:agent_1"]}
    assert (act(borrowed)[0], act(borrowed, "agent_3")[0]) == ("OK", "TOKEN_INVALID")


@pytest.mark.parametrize("shielded", [False, True])
def test_an_actions_reason_is_logged_under_the_hash(shielded):
    class Excuse(CoordinationMethod):
        def propose_actions(self, obs, infos, t):
            return {"agent_2": {"action_type": "NOOP", "reason_code": reason}}

    heads = set()
    for reason in ("ON_BREAK", "LINE\nTWO"):
        played = episode(Excuse(), horizon_steps=2, apply_runner_shield_on_propose_actions=shielded)
        assert played["log"][1]["action_notes"] == {"agent_2": {"reason_code": reason}}
        heads.add(played["metrics"]["log_head"])
    assert len(heads) == 2


def snapshots(steps=330, **comms):
    env, method = LabEnv("small_8", **comms), make_coordination_method("all_seeing_planner")
    obs, infos = env.reset(seed=1)
    replica = env.replica("agent_0")
    for t in range(steps):
        obs, *_, infos = env.step(method.propose_actions(obs, infos, t))
    return replica.snapshot(), obs, env


def test_a_replicas_snapshot_is_the_truth_on_a_perfect_network():
    seen, obs, env = snapshots()
    zones, trays = env.scale_config["zones"], env.scale_config["trays"]
    statuses = list(seen["specimen_statuses"].values())
    assert len(statuses) == env.metrics()["arrivals"]
    assert statuses.count("released") == env.metrics()["throughput"] > 0
    assert statuses.count("carried") == sum(me["load"] for me in obs.values())
    assert seen["zone_occupancy"] == {
        name: sum(me["zone"] == n for me in obs.values()) for n, name in enumerate(zones)
    }
    for tray, (count, _, _, free_at, _) in zip(trays, obs["agent_0"]["trays"], strict=True):
        head = seen["queue_heads"][tray["name"]]
        assert seen["specimen_statuses"].get(head) == ("waiting" if count else None)
        if tray["kind"] == "in":
            assert seen["device_status"][tray["name"][:-3]] == ("busy" if free_at > 330 else "idle")
    assert "busy" in seen["device_status"].values()


def test_a_snapshot_holds_only_what_has_arrived():
    assert not any(snapshots(drop_rate=1)[0].values())
    late, timely = (snapshots(**comms)[0] for comms in ({"delay_steps": 30}, {}))
    assert late["specimen_statuses"] != timely["specimen_statuses"]


def test_a_users_knob_is_not_taken_for_a_newer_setting_of_the_scale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "warming.py").write_text(
        "from covey.lab import make_coordination_method\n"
        "def method(warmup_steps=0):\n"
        "    return make_coordination_method('noop')\n"
    )
    config = run_benchmark("warming:method", params={"warmup_steps": 9, "horizon_steps": 2})[
        "config"
    ]
    assert (config["warmup_steps"], config["params"]) == (0, {"warmup_steps": 9})


def test_the_factory_starts_from_repo_root(tmp_path):
    (tmp_path / "policy").mkdir()
    (tmp_path / "policy" / "baselines.yaml").write_text(
        "idle_v0: {method: centralized_planner, params: {compute_budget: 0}}"
    )
    (tmp_path / "rooted.py").write_text("from covey.lab import CoordinationMethod as Mine")
    shutil.copy(SHIPPED, tmp_path / "weights.json")
    assert digest(make_coordination_method("idle_v0", repo_root=tmp_path)) == digest("noop")
    assert make_coordination_method("rooted:Mine", None, tmp_path).method_id == "rooted:Mine"
    evolved = make_coordination_method(
        "group_evolving_study", None, tmp_path, checkpoint="weights.json"
    )
    assert digest(evolved) == digest("group_evolving_study")
    with pytest.raises(UsageError, match="repo_root must be a folder"):
        make_coordination_method("noop", repo_root=tmp_path / "gone")


def test_a_users_method_can_give_jobs_for_any_router_to_drive(caplog):
    class Greedy(CoordinationMethod):
        def reset(self, seed, policy, scale_config):
            self.trays = scale_config["trays"]

        def propose_actions(self, obs, infos, t):
            return {name: {"job": self.choose(me, t)} for name, me in obs.items()}

        def choose(self, me, t):
            for tray, (count, _, _, free_at, _) in zip(
                self.trays[::-1], me["trays"][::-1], strict=True
            ):
                takes = tray["kind"] == "in" and tray["stage"] == me["load_stage"]
                needs = count and free_at <= t and tray["role"] & me["roles"]
                if tray["needs_token"] <= me["token"] and (takes if me["load"] else needs):
                    return tray["name"]
            return None

    found = [episode(Greedy(), router=name)["metrics"] for name in ("pibt", "whca")]
    assert found[0]["action_digest"] != found[1]["action_digest"]
    assert all(each["throughput"] and not each["violations_by_invariant_id"] for each in found)
    assert "router changed nothing" not in caplog.text

    class Still(CoordinationMethod):
        def propose_actions(self, obs, infos, t):
            return {}

    episode(Still(), router="pibt", horizon_steps=2)
    assert "router changed nothing" in caplog.text


class ToFirstTray(CoordinationMethod):
    def propose_actions(self, obs, infos, t):
        return {agent: {"job": 0} for agent in obs}

    def get_learning_metadata(self):
        return {"update_count": np.int64(3), "weights": np.ones(2)}


def test_a_router_given_for_one_run_does_not_stay_with_the_method():
    def digest(method, **params):
        results = run_benchmark(method, scale="small_8", params={"horizon_steps": 40} | params)
        return results["episodes"][0]["metrics"]["action_digest"]

    method = ToFirstTray()
    assert digest(method) != digest(method, router="trivial")
    assert digest(method) == digest(ToFirstTray())


def test_numpy_values_from_a_users_method_are_logged_as_json():
    class Explains:
        figure = np.int64(7)

        def allocate(self, context):
            return AllocationDecision({}, {"figure": self.figure})

    kernel, short = (
        compose_kernel(Explains(), EDFScheduler(), PIBTRouter(), "mine"),
        {"horizon_steps": 2},
    )
    (episode,) = run_benchmark(kernel, params=short, with_log=True)["episodes"]
    assert episode["log"][0]["decision"]["explain"]["allocation"] == {"figure": 7}
    saved = json.loads(json.dumps(run_benchmark(ToFirstTray(), params=short)))
    assert saved["metadata"]["coordination"]["learning"] == {"update_count": 3, "weights": [1, 1]}
    Explains.figure = object()
    with pytest.raises(UsageError, match="type object, which cannot be logged"):
        run_benchmark(kernel, params=short)


def test_a_mistaken_call_is_refused_before_any_episode_runs(tmp_path):
    with pytest.raises(UsageError, match="an instance of"):
        run_benchmark(ToFirstTray)
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="a folder is needed"):
        run_benchmark(CoordinationMethod(), trace=tmp_path / "file" / "trace.json")
    with pytest.raises(UsageError, match="no router"):
        LabEnv(actions="flat", router="guided")
