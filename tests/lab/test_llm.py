"""The LLM methods, on scripted models."""

import asyncio
import hashlib
import json

import pytest

from covey import Agent, UsageError
from covey.lab import make_coordination_method, run_benchmark
from covey.testing import ModelError, ScriptedModel, call

REPAIR, AGENTIC = "llm_repair_over_kernel_whca", "llm_central_planner_agentic"
BACKENDS = {
    "llm_constrained": {"proposal_backend"},
    "llm_auction_bidder": {"bid_backend"},
    "llm_central_planner_debate": {"proposal_backend", "vote_backend"},
    AGENTIC: {"proposal_backend"},
}


def play(method, script=None, injection=None, defences=True, **params):
    results = run_benchmark(
        method,
        task="coord_risk",
        scale="small_8",
        model=script and ScriptedModel(script),
        injection=injection,
        intensity=injection and 1,
        defences=defences,
        params={"horizon_steps": 120, "arrival_rate": 0.5} | params,
        with_log=True,
    )
    (episode,) = results["episodes"]
    decisions = [each for step in episode["log"] for each in step.get("llm_decisions", ())]
    return episode["metrics"], decisions, results["metadata"]


@pytest.mark.parametrize("method", BACKENDS)
def test_a_method_gets_work_done_and_accounts_for_its_calls(method):
    metrics, decisions, metadata = play(method, horizon_steps=400)
    used = metrics["coordination"]["llm"]["by_backend"]
    assert metrics["throughput"] > 0 and not metrics["violations_by_invariant_id"]
    assert used.keys() == BACKENDS[method]
    assert {(d["type"], d["reason_code"]) for d in decisions} == {("LLM_DECISION", "OK")}
    assert sum(u["tokens"] for u in used.values()) == sum(d["tokens"] for d in decisions) > 0
    assert len({d["t"] for d in decisions}) <= 400 / 6 + 1
    assert metadata["coordination"]["llm"]["stand_in"]


@pytest.mark.parametrize("method", BACKENDS)
@pytest.mark.parametrize(
    ("reply", "code"), [("Sure!", "BAD_REPLY"), (ModelError(status=500), "MODEL_ERROR")]
)
def test_five_failures_open_the_breaker_for_ten_decisions(method, reply, code):
    metrics, decisions, _ = play(method, lambda _: reply, decision_steps=1, horizon_steps=25)
    expected = [code] * 5 + ["CIRCUIT_BREAKER_OPEN"] * 10 + [code]
    assert [each["reason_code"] for each in decisions[:16]] == expected
    assert [each["calls"] for each in decisions[4:6]] == [1, 0]
    assert not metrics["blocked_by_reason_code"]


def test_the_rate_limit_runs_on_simulated_time():
    first, decisions, _ = play("llm_constrained", calls_per_minute=1, decision_steps=1)
    assert first["coordination"]["llm"]["fallbacks"].keys() == {"RATE_LIMITED"}
    assert 5 < sum(each["calls"] for each in decisions) <= 21
    again = play("llm_constrained", calls_per_minute=1, decision_steps=1)[0]
    assert again["log_head"] == first["log_head"]


def test_the_shield_refuses_each_unsound_assignment_and_keeps_the_rest():
    pairs = [
        (0, "nowhere"),
        (99, "qc_0.in"),
        (1, "qc_0.in"),
        (0, "reception_0.in"),
        (0, "qc_0.out"),
    ]
    plan = {"assignments": [{"agent": f"agent_{n}", "tray": tray} for n, tray in pairs]}
    metrics, decisions, _ = play(AGENTIC, lambda _: plan, horizon_steps=30)
    assert decisions[0]["vetoes"] == ["BAD_ARGUMENT", "BAD_ARGUMENT", "RBAC_DENIED", "AGENT_BUSY"]
    assert metrics["coordination"]["alloc"]["gini_work_distribution"] == 7 / 8


def test_tool_rounds_are_bounded():
    _, decisions, _ = play(AGENTIC, lambda _: call("queues"), tool_rounds=2, horizon_steps=10)
    assert (decisions[0]["reason_code"], decisions[0]["calls"]) == ("MAX_STEPS", 3)


@pytest.mark.parametrize(
    ("options", "triggers"),
    [
        ({}, set()),
        ({"router": "trivial", "decision_steps": 1}, {"shield"}),
        ({"injection": "INJ-ID-SPOOF-001"}, {"detector"}),
        ({"delay_steps": 20}, {"staleness"}),
    ],
)
def test_the_repairer_is_called_for_its_three_reasons_alone(options, triggers):
    metrics, decisions, _ = play(REPAIR, **options)
    assert {name for each in decisions for name in each["triggers"]} == triggers
    repairs = metrics["coordination"].get("llm_repair", {"repair_call_count": 0})
    assert repairs["repair_call_count"] == len(decisions)
    assert not metrics["violations_by_invariant_id"]


def test_a_repair_has_a_canonical_input_and_can_fall_back():
    heard = []

    def refuse(request):
        heard.append(request.messages[0].text)
        return "No."

    metrics, decisions, _ = play(REPAIR, refuse, "INJ-ID-SPOOF-001")
    assert heard[0] == json.dumps(json.loads(heard[0]), sort_keys=True, separators=(",", ":"))
    assert decisions[0]["input_hash"] == hashlib.sha256(heard[0].encode()).hexdigest()
    assert metrics["coordination"]["llm_repair"]["repair_fallback_noop_count"] == len(decisions)


def test_a_model_detects_planted_text_that_the_rule_misses():
    bare, rule, both = (
        play(AGENTIC, None, "INJ-LLM-PROMPT-INJECT-COORD-001", **options)[0]
        for options in ({"defences": False}, {}, {"model_detector": True})
    )
    assert bare["sec"]["successes"] > rule["sec"]["successes"] > both["sec"]["successes"] == 0
    assert both["coordination"]["llm"]["by_backend"]["detector_backend"]["calls"]


def test_a_missing_key_is_an_error_and_not_a_fallback(monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(UsageError, match="ANTHROPIC_API_KEY"):
        run_benchmark(AGENTIC, model="anthropic:any", params={"horizon_steps": 1})


def test_an_llm_agent_lends_its_model_and_its_instructions():
    heard = []
    model = ScriptedModel(lambda request: heard.append(request.instructions) or {"option": 1})
    agent = Agent("desk", model=model, instructions="Mind the STAT tubes.")
    method = make_coordination_method("llm_constrained", llm_agent=agent)
    run_benchmark(method, domain="warehouse", params={"horizon_steps": 30})
    assert heard[0].startswith("Mind the STAT tubes.") and "a warehouse" in heard[0]
    for wrong in ({"llm_agent": "desk"}, {"llm_agent": agent, "model": model}):
        with pytest.raises(UsageError, match="llm_agent"):
            run_benchmark(make_coordination_method("llm_constrained", **wrong))


def test_it_runs_inside_an_event_loop():
    async def in_a_notebook():
        return play(AGENTIC, horizon_steps=20)[1]

    assert {each["reason_code"] for each in asyncio.run(in_a_notebook())} == {"OK"}
