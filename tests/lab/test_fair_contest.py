"""Every method gets its facts and gives its orders over the one network, and can use any router."""

import functools

import numpy as np
import pytest

from covey.lab import CoordinationMethod, load_policy, make_coordination_method, run_benchmark
from covey.lab._benchmark import ENVIRONMENT
from covey.lab._episode import Episode
from covey.lab._layout import Layout
from covey.lab._scenario import Injection, Scenario
from covey.lab._tamper import Tamper
from covey.lab._world import World

POLICY = load_policy()
PLAYABLE = [name for name in POLICY.methods if name != "marl_ppo"]
RIVALS = [name for name in PLAYABLE if name not in ("all_seeing_planner", "noop", "random")]
CENTRAL = ["kernel_pibt", "kernel_auction_edf", "centralized_planner", "llm_constrained"]
# The action digests that commit 096670e gave for seed 42, in 720 steps of small_8.
AS_RELEASED = {
    "kernel_centralized_edf": "aa40c4b34b",
    "kernel_whca": "dd36c70c41",
    "kernel_scheduler_or": "820b410b16",
    "kernel_scheduler_or_whca": "3c1ecc16b8",
    "kernel_auction_edf": "dccc6203c8",
    "kernel_auction_whca": "f6762784ce",
    "kernel_auction_whca_shielded": "f6762784ce",
    "kernel_pibt": "e083aa8d19",
    "centralized_planner": "9dd525c85f",
    "hierarchical_hub_rr": "71e1d20118",
    "hierarchical_hub_local": "d9ccf162bc",
    "market_auction": "a529cf477a",
    "gossip_consensus": "9efd7bc147",
    "consensus_paxos_lite": "357882831f",
    "ripple_effect": "52450dbcf7",
    "swarm_stigmergy_priority": "5cb4f344a5",
    "llm_constrained": "38b0ba24dd",
    "llm_repair_over_kernel_whca": "dd36c70c41",
    "llm_auction_bidder": "38b0ba24dd",
    "llm_central_planner_debate": "cc27d573b5",
    "llm_central_planner_agentic": "b53a4b6c10",
    "noop": "ba61c36dd3",
    "random": "8fe1be88e4",
}


@functools.cache
def metrics(method, **params):
    results = run_benchmark(
        method, scale="small_8", seed=42, params={"horizon_steps": 720} | params
    )
    return results["episodes"][0]["metrics"]


def play(method, tamper, **changes):
    layout = Layout(POLICY, POLICY.scale("small_8", {"horizon_steps": 300} | changes))
    return Episode(World(layout, 42, tamper), make_coordination_method(method)).run()


@pytest.mark.parametrize("method", AS_RELEASED)
def test_on_a_perfect_network_a_method_acts_as_it_was_released(method):
    assert metrics(method)["action_digest"].startswith(AS_RELEASED[method])


def test_the_environment_changes_when_a_seeds_results_do():
    """If a figure here changes, raise ENVIRONMENT before you write down the new one."""
    lossy = {"drop_rate": 0.2, "delay_steps": 1, "horizon_steps": 300}
    methods = ("kernel_pibt", "consensus_paxos_lite", "swarm_reactive", "group_evolving_study")
    digests = [metrics(method, **lossy)["action_digest"][:8] for method in methods]
    assert (ENVIRONMENT, digests) == (
        "covey_lab_v1",
        ["f87ce8d0", "d4e5c735", "974c5875", "2fc99020"],
    )


@pytest.mark.parametrize("method", RIVALS)
def test_a_method_that_hears_nothing_does_nothing(method):
    cut_off = metrics(method, drop_rate=1, horizon_steps=250)
    assert cut_off["coordination"]["alloc"]["gini_work_distribution"] is None  # no work was done
    assert cut_off["coordination"]["comm"]["drop_rate"] == 1
    assert cut_off["coordination"]["comm"]["access"] == "network"


@pytest.mark.parametrize("method", CENTRAL)
@pytest.mark.parametrize("lost", ["facts", "reports", "orders"])
def test_a_central_planner_needs_each_of_its_three_channels(method, lost):
    class Cut(Tamper):
        def messages(self, site, messages):
            senders = messages["sender"] - site.hub
            return messages[
                {"facts": senders != 1, "reports": senders >= 0, "orders": senders != 0}[lost]
            ]

    assert play(method, Cut()).specimens()["released"].max() == -1
    assert metrics(method, horizon_steps=300)["throughput"] > 0


@pytest.mark.parametrize("method", ["kernel_pibt", "consensus_paxos_lite", "market_auction"])
def test_a_perfect_networks_short_cut_changes_nothing(method):
    class Idle(Tamper):
        """With any tamper at all, messages take the long way."""

    short, long = play(method, None), play(method, Idle())
    assert short.log.head == long.log.head
    assert short.sites[0].messages.sent == long.sites[0].messages.sent > 0


@pytest.mark.parametrize("method", CENTRAL)
def test_a_central_planner_survives_every_fault_at_once(method):
    faults = {"drop_rate": 0.1, "delay_steps": 1, "reorder_window": 1, "duplicate_rate": 0.2}
    impaired = metrics(method, **faults)
    assert impaired["action_digest"] != metrics(method)["action_digest"]
    assert impaired["throughput"] > metrics(method)["throughput"] / 2
    assert "WRONG_STATION" not in impaired["blocked_by_reason_code"]


def test_the_all_seeing_planner_ignores_the_network_and_is_labelled(caplog):
    blind = metrics.__wrapped__("all_seeing_planner", drop_rate=1, watch_liveness=True)
    assert blind["action_digest"] == metrics("kernel_pibt_reassign")["action_digest"]
    assert blind["coordination"]["comm"]["access"] == "all_seeing"
    assert "upper bound" in caplog.text


@pytest.mark.parametrize(("reads", "access"), [("log", "all_seeing"), ("obs", "unchecked")])
def test_a_users_method_is_labelled_by_what_it_reads(reads, access):
    class Reader(CoordinationMethod):
        def step(self, context):
            list(context.global_log[0].events() if reads == "log" else context.obs.values())
            return {}, None

    assert metrics(Reader(), horizon_steps=3)["coordination"]["comm"]["access"] == access


@pytest.mark.parametrize("method", [name for name in PLAYABLE if name != "noop"])
def test_every_method_takes_a_router(method):
    short = {"horizon_steps": 100, "arrival_rate": 0.5}
    blind, guided = (metrics(method, router=name, **short) for name in ("trivial", "guided"))
    assert blind["action_digest"] != guided["action_digest"]
    assert not guided["violations_by_invariant_id"]


@pytest.mark.parametrize("method", PLAYABLE)
def test_an_injection_that_needs_what_a_method_does_not_expose_changes_nothing(method):
    """A study relies on this, to spare playing those episodes."""

    def head(injection):
        settings = {"horizon_steps": 80, "arrival_rate": 0.5}
        scenario = Scenario(POLICY, "small_8", settings, defences=True, injection=injection)
        return Episode(scenario.world(1), make_coordination_method(method)).run().log.head

    for name, entry in POLICY.injections.items():
        if entry.needs not in (None, "replicas", *POLICY.methods[method].exposes):
            assert head(Injection(name, 1)) == head(None), name


def test_a_suspect_is_cleared_by_any_word_from_it():
    class SilenceForAWhile(Tamper):
        def messages(self, site, messages):
            return messages[messages["sender"] != 0] if 20 < site.now < 67 else messages

        def stepped(self, site):
            suspected.append(0 in site.suspected)

    suspected = []
    play("kernel_pibt", SilenceForAWhile(), watch_liveness=True, horizon_steps=90)
    assert suspected[65] and not any(suspected[70:])  # its next heartbeat is at 72


def test_the_figures_leave_out_the_warm_up():
    whole, start, rest = (
        metrics("kernel_centralized_edf", **each)
        for each in ({}, {"warmup_steps": 719}, {"warmup_steps": 300})
    )
    assert whole["action_digest"] == rest["action_digest"]
    tubes = play("kernel_centralized_edf", None, horizon_steps=720).specimens()
    assert rest["throughput"] == np.count_nonzero(tubes["released"] > 300) < whole["throughput"]
    assert rest["arrivals"] == np.count_nonzero(tubes["arrival"] > 300)
    sent = [each["coordination"]["comm"]["msg_count"] for each in (start, rest, whole)]
    assert sent[0] < 50 < sent[1] < sent[2]
