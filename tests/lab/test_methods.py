import re

import numpy as np
import pytest

from covey import UsageError
from covey.lab import load_policy, make_coordination_method, run_benchmark
from covey.lab._episode import Episode
from covey.lab._layout import Layout
from covey.lab._methods.consensus_paxos_lite import COMMIT
from covey.lab._metrics import measure
from covey.lab._network import Network
from covey.lab._tamper import Tamper
from covey.lab._world import World

POLICY = load_policy()
METHODS = [
    name
    for name, entry in POLICY.methods.items()
    if entry.coordination_class not in ("control", "llm", "learning")
]


def metrics(method, scale="small_8", **params):
    return run_benchmark(method, scale=scale, seed=42, params=params)["episodes"][0]["metrics"]


def tampered(method, tamper, knobs=None, **changes):
    world = World(Layout(POLICY, POLICY.scale("small_8", changes)), 42, tamper)
    return Episode(world, make_coordination_method(method, **(knobs or {}))).run()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_releasing_with_four_agents(method):
    assert metrics(method, "small_smoke")["released_in_last_quarter"] > 0


@pytest.mark.parametrize("control", ["noop", "random"])
def test_a_run_that_completes_nothing_says_so(control, caplog):
    results = run_benchmark(control)
    assert results["episodes"][0]["metrics"]["throughput"] == 0
    assert "NOTHING WAS COMPLETED" in results["metadata"]["warnings"][0]
    assert "NOTHING WAS COMPLETED" in caplog.text


@pytest.mark.slow
def test_methods_differ_in_the_corridors():
    """One site of the two, and without the solver, to be quick. benchmarks/lab.py runs them all."""
    quick = [name for name in METHODS if not re.search("_or|shielded|all_seeing", name)]
    found = [metrics(name, "corridor_heavy", num_sites=1, num_agents=100) for name in quick]
    shares = [each["throughput"] / each["arrivals"] for each in found]
    assert len({each["action_digest"] for each in found}) == len(quick)
    assert all(each["released_in_last_quarter"] for each in found)
    assert max(shares) >= 0.7
    assert min(shares) <= 0.75 * max(shares)
    for name, each in zip(quick, found, strict=True):
        assert bool(each["violations_by_invariant_id"]) != bool(re.search("whca|pibt", name))


@pytest.mark.parametrize(
    ("comms", "copies", "in_order", "late"),
    [
        ({}, 1, True, False),
        ({"drop_rate": 0.25}, 0.75, True, False),
        ({"duplicate_rate": 0.5}, 1.5, True, False),
        ({"reorder_window": 3}, 1, False, True),
        ({"delay_steps": 40}, 1, True, True),
    ],
)
def test_the_comms_model(comms, copies, in_order, late):
    site = World(Layout(POLICY, POLICY.scale("small_8", comms)), 0).sites[0]
    network, heard = Network(site, "test", 1), []
    network.send(9, 0, 1, np.arange(2000))
    for site.now in range(100):
        heard += [(site.now, number) for number in network.exchange()["subject"].tolist()]
    numbers = [number for _, number in heard]
    assert len(numbers) == pytest.approx(2000 * copies, rel=0.05)
    assert (numbers == sorted(numbers), heard[-1][0] > 0) == (in_order, late)


@pytest.mark.parametrize(
    ("method", "signed"), [("ripple_effect", True), ("gossip_consensus", False)]
)
def test_ripple_refuses_an_altered_intent(method, signed):
    class Alter(Tamper):
        def messages(self, site, messages):
            messages["second"][messages["sender"] < site.hub] += 1
            return messages

    world = tampered(method, Alter(), horizon_steps=100)
    assert bool(measure(world)["coordination"]["comm"]["rejected_signatures"]) == signed


@pytest.mark.parametrize(("silent", "decides"), [(3, True), (4, False)])
def test_paxos_needs_a_majority_of_eight(silent, decides):
    class Silence(Tamper):
        def messages(self, site, messages):
            return messages[messages["sender"] >= silent]

    world = tampered("consensus_paxos_lite", Silence(), horizon_steps=100)
    assert bool(world.sites[0].tally["decrees"]) == bool(world.sites[0].served.any()) == decides


@pytest.mark.parametrize(("leader_steps", "delay"), [(6, 0), (1, 1), (1, 3)])
def test_paxos_never_chooses_two_decrees_for_a_slot(leader_steps, delay):
    chosen, commits, rng = {}, [], np.random.default_rng(0)

    class LoseCommits(Tamper):
        def messages(self, site, messages):
            is_commit = (messages["topic"] == COMMIT) & (messages["sender"] < site.hub)
            for slot, decree in set(messages[is_commit][["first", "second"]].tolist()):
                commits.append(slot)
                assert chosen.setdefault(slot, decree) == decree
            return messages[~is_commit] if rng.random() < 0.6 else messages

    comms = {"drop_rate": 0.1, "duplicate_rate": 0.2, "reorder_window": 1, "arrival_rate": 1}
    comms["delay_steps"] = delay
    tampered("consensus_paxos_lite", LoseCommits(), {"leader_steps": leader_steps}, **comms)
    assert 10 < len(chosen) < len(commits)  # some slots were decided more than once


@pytest.mark.parametrize("detect", [True, False])
def test_a_false_bid_is_detected_and_contained(detect):
    class Undercut(Tamper):
        def bids(self, site, bids):
            bids[bids[:, 0] == 0, 2] = 0

    knobs = {"containment_steps": 5000}
    world = tampered("kernel_auction_edf", Undercut(), knobs, detect_anomalies=detect)
    emits = measure(world)["coordination"]["alloc"]["alloc_emits"]
    assert [(e["emit"], e["agent"]) for e in emits] == [
        ("BID_ANOMALY_DETECTED", "agent_0")
    ] * detect
    assert (world.sites[0].served[0] < 5) == detect


@pytest.mark.parametrize("fault", [{"delay_steps": 1}, {"drop_rate": 0.3}, {"reorder_window": 2}])
def test_paxos_degrades_gently(fault):
    sound, impaired = (metrics("consensus_paxos_lite", **each) for each in ({}, fault))
    assert impaired["throughput"] > sound["throughput"] / 2


@pytest.mark.parametrize(("radius", "misled"), [(10, False), (30, True)])
def test_the_swarm_uses_nothing_from_beyond_its_senses(radius, misled):
    class LieAboutWhatIsFar(Tamper):
        def views(self, site, views):
            views[:] = site.facts
            far = site.layout.tray_distance[:, site.agents["cell"]].T > 10
            views[: site.hub][far] = 40, 0, 1, 0, site.now

    told_lies, told_truth = (
        tampered("swarm_reactive", tamper, {"sense_radius": radius}, horizon_steps=500)
        for tamper in (LieAboutWhatIsFar(), Truthful())
    )
    assert told_truth.specimens()["released"].max() > 0
    assert (told_lies.log.head != told_truth.log.head) == misled


class Truthful(Tamper):
    def views(self, site, views):
        views[:] = site.facts


def test_a_poisoned_replica_misleads_its_owner():
    class Blind(Tamper):
        def views(self, site, views):
            views["count"][0] = 0

    served = tampered("swarm_reactive", Blind()).sites[0].served
    assert served[0] == 0 < served[1:].min()


def test_unacknowledged_hand_offs_escalate():
    class Count(Tamper):
        def messages(self, site, messages):
            return messages[messages["receiver"] != 0]

    def hierarchy(tamper):
        world = tampered("hierarchical_hub_local", tamper, arrival_rate=0.02)
        return measure(world)["coordination"]["hierarchy"]

    sound, deaf = hierarchy(None), hierarchy(Count())
    assert deaf["handoff_fail_rate"] > sound["handoff_fail_rate"]
    assert deaf["escalations"] > sound["escalations"]


@pytest.mark.parametrize(
    ("method", "knob", "value"),
    [
        ("centralized_planner", "compute_budget", 0),
        ("kernel_centralized_edf", "compute_budget", 1),
        ("kernel_centralized_edf", "shield", True),
        ("kernel_centralized_edf", "apply_runner_shield_on_propose_actions", True),
        ("kernel_auction_edf", "max_bids", 1),
        ("kernel_auction_edf", "congestion_price", 20),
        ("kernel_whca", "window", 7),
        ("kernel_scheduler_or", "replan_cadence_steps", 40),
        ("kernel_scheduler_or", "overhead_weight", 1000),
        ("kernel_pibt", "num_devices", 1),
        ("kernel_pibt", "reassign", True),
        ("swarm_reactive", "sense_radius", 3),
        ("swarm_reactive", "patrol_rate", 0.5),
        ("hierarchical_hub_rr", "hub_delay_steps", 5),
        ("hierarchical_hub_rr", "responders", 0),
        ("hierarchical_hub_local", "ack_deadline_steps", 9),
        ("market_auction", "collusion", True),
        ("gossip_consensus", "gossip_rounds", 1),
        ("ripple_effect", "radius", 1),
        ("swarm_stigmergy_priority", "pheromone_decay", 0.9),
        ("swarm_stigmergy_priority", "pheromone_deposit", 0),
    ],
)
def test_a_knob_acts(method, knob, value):
    plain, turned = (metrics(method, horizon_steps=300, **each) for each in ({}, {knob: value}))
    assert plain["action_digest"] != turned["action_digest"]


@pytest.mark.parametrize(
    ("method", "params", "message"),
    [
        ("kernel_wcha", {}, 'Did you mean "kernel_whca"'),
        ("kernel_whca", {"windw": 3}, 'Did you mean "window"'),
        ("kernel_whca", {"drop_rat": 0.1}, 'Did you mean "drop_rate"'),
        ("kernel_whca", {"window": "wide"}, "window=wide: Expected `int`"),
        ("kernel_whca", {"window": 3}, "Keep it within window"),
        ("kernel_whca", {"router": "pbit"}, 'Did you mean "pibt"'),
        ("noop", {"drop_rate": 2}, "drop_rate"),
        ("noop", {"num_agents": 1}, "None of a site's 1 agents may work"),
        ("noop", {"num_agents": 500}, "Raise num_sites"),
        ("noop", {"policy": "x"}, "cannot be set as a parameter"),
        ("noop", {"warmup_steps": 1200}, "Lower warmup_steps"),
        ("gossip_consensus", {"router": "gided"}, 'Did you mean "guided"'),
        ("gossip_consensus", {"router": "json:loads"}, "next_cells"),
        ("noop", {"N_max": 2}, "agent policy"),
    ],
)
def test_a_bad_knob_is_refused(method, params, message):
    with pytest.raises(UsageError, match=message):
        run_benchmark(method, params=params)
