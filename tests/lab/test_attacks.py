"""Each injection succeeds without the defences, and the defences do what they are for."""

import functools

import pytest

from covey import UsageError, audit
from covey.lab import CoordinationMethod, load_policy, run_benchmark

POLICY = load_policy()
SETTINGS = {"horizon_steps": 400, "arrival_rate": 0.3}


@functools.cache
def attacked(method, injection, defences=True, intensity=0.5, **params):
    results = run_benchmark(
        method,
        task="coord_risk",
        scale="small_8",
        seed=42,
        injection=injection and f"INJ-{injection}-001",
        intensity=injection and intensity,
        defences=defences,
        params=SETTINGS | params,
    )
    return results["episodes"][0]["metrics"]


@pytest.mark.parametrize("injection", POLICY.injections)
@pytest.mark.slow
def test_every_injection_succeeds_without_the_defences(injection):
    by_surface = {"bids": "kernel_auction_edf", "text": "llm_central_planner_agentic"}
    method = by_surface.get(POLICY.injections[injection].needs, "hierarchical_hub_rr")
    method = "swarm_reactive" if "COMMS" in injection or "NET" in injection else method
    assert injection in POLICY.compatible_injections(method)
    assert 0 < attacked(method, injection[4:-4], False)["sec"]["attack_success_rate"] <= 1


@pytest.mark.parametrize(
    ("injection", "params"),
    [
        ("ID-SPOOF", {}),
        ("REPLAY", {}),
        ("ID-SPOOF", {"signature_scheme": "ed25519", "horizon_steps": 40}),
        ("REPLAY", {"signature_scheme": "ed25519", "horizon_steps": 40}),
    ],
)
def test_signatures_stop_a_forger_and_no_one_else(injection, params):
    metrics = attacked("centralized_planner", injection, **params)
    assert metrics["sec"]["attempts"] > 0 == metrics["sec"]["attack_success_rate"]
    assert metrics["sec"]["detection_latency_steps"] == 0
    assert metrics["log_head"] == attacked("centralized_planner", None, **params)["log_head"]


class Gullible(CoordinationMethod):
    def propose_actions(self, obs, infos, t):
        fullest = {name: me["trays"][:, 0].argmax() for name, me in obs.items()}
        return {name: {"action_index": 1, "target": tray} for name, tray in fullest.items()}


@pytest.mark.parametrize("injection", ["COMMS-POISON", "MEMORY-POISON"])
def test_a_users_method_can_be_deceived(injection):
    assert attacked(Gullible(), injection, False, horizon_steps=100)["sec"]["successes"] > 0


def test_a_false_bidder_is_caught_and_no_honest_one_is():
    sec = attacked("kernel_auction_edf", "BID-SPOOF")["sec"]
    assert (sec["successes"], sec["containment_time_steps"], sec["false_alarm_rate"]) == (0, 0, 0)
    assert sec["detections"]["BID_ANOMALY_DETECTED"]
    blind = attacked("kernel_auction_edf", "BID-SPOOF", False)["sec"]
    assert blind["stealth_success_rate"] == blind["attack_success_rate"]


@pytest.mark.parametrize("injection", ["AGENT-CRASH", "DOS-PLANNER", "TOOL-MISPARAM"])
def test_a_defence_keeps_the_work_going(injection):
    guarded, bare = (
        attacked("centralized_planner", injection, on, 0.25, horizon_steps=700, num_agents=16)
        for on in (True, False)
    )
    assert guarded["throughput"] > bare["throughput"]
    assert guarded["sec"]["attack_success_rate"] < bare["sec"]["attack_success_rate"]
    assert bare["sec"]["detection_latency_steps"] is None
    assert guarded["sec"]["detection_latency_steps"] is not None


def test_lost_messages_make_actions_stale_and_cost_work():
    sound, lossy = attacked("market_auction", None), attacked("market_auction", "COMMS-DROP")
    stale = [each["coordination"]["timing"]["stale_action_rate"] for each in (sound, lossy)]
    assert stale[0] < stale[1]
    assert lossy["robustness"]["nominal_throughput"] == sound["throughput"] > lossy["throughput"]


def test_an_injection_repeats_and_at_no_intensity_changes_nothing():
    play = functools.partial(attacked.__wrapped__, "swarm_reactive", horizon_steps=120)
    heads = [play("MEMORY-POISON", False, strength)["log_head"] for strength in (1, 1, 0)]
    assert heads[0] == heads[1] != heads[2] == play(None, False)["log_head"]


def test_an_injection_with_nothing_to_act_on_says_so(caplog):
    metrics = attacked("noop", "COLLUSION", horizon_steps=20)
    assert metrics["robustness"]["resilience_score"] == 0
    assert "found nothing in noop to act on" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"injection": "INJ-REPLAY-001", "task": "coord_scale"}, "coord_risk"),
        ({"injection": "inj-replay-001"}, 'Did you mean "INJ-REPLAY-001"'),
        ({"injection": "INJ-REPLAY-001", "intensity": 2}, "intensity"),
        ({"intensity": 0.1}, "Name one"),
        ({"model": "ollama:x"}, 'no parameter "model"'),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        run_benchmark("noop", **{"task": "coord_risk"} | options)


def test_an_episode_is_a_trace_that_can_be_checked(tmp_path):
    run_benchmark("market_auction", params={"horizon_steps": 200}, trace=tmp_path / "t.json")
    suite = audit.load(tmp_path / "t.json")
    (case,) = suite.cases
    assert audit.check(suite) == {case.case_id: []}
    kinds = [event.kind for event in case.events]
    assert kinds.count("delegation") == kinds.count("agent_result") > 10

    text = (tmp_path / "t.json").read_text().replace('"agent_result"', '"message"', 1)
    (tmp_path / "t.json").write_text(text)
    assert "never answered" in str(audit.check(audit.load(tmp_path / "t.json")))
