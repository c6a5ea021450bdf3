"""Computes an episode's metrics, under the names of results format 0.2."""

from collections import Counter
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._defences import BID_ANOMALY, DOOR_ALARM
from covey.lab._terms import Array
from covey.lab._world import World

ALL_SEEING, UNCHECKED = "all_seeing", "unchecked"


def measure(world: World) -> dict[str, Any]:
    """Measure the episode so far. Once the warm-up is over, it is left out."""
    process, specimens, start = world.layout.process, world.specimens(), world.measured_from
    released = specimens[specimens["released"] > start]
    turnaround = (released["released"] - released["arrival"]) * process.step_s
    p50, p95 = np.percentile(turnaround, [50, 95]).tolist() if len(released) else (None, None)
    refused = dict(zip(terms.REASONS, world.reason_counts.tolist(), strict=True))
    return {
        "throughput": len(released),
        "arrivals": int((specimens["arrival"] > start).sum()),
        "released_in_last_quarter": int((4 * released["released"] > start + 3 * world.now).sum()),
        "steps": world.now,
        "p50_turnaround_s": p50,
        "p95_turnaround_s": p95,
        "on_time_rate": _ratio((turnaround <= process.on_time_s).sum(), len(released)),
        "violations_by_invariant_id": {
            name: int(world.reason_counts[code])
            for name, code in terms.INVARIANTS.items()
            if world.reason_counts[code]
        },
        "blocked_by_reason_code": {code: n for code, n in refused.items() if n and code != "OK"},
        "door_alarms": len(_emitted(world, DOOR_ALARM)),
        "action_digest": world.action_digest.hexdigest(),
        "log_head": world.log.head,
        "coordination": _coordination(world),
    }


def _coordination(world: World) -> dict[str, Any]:
    sites, step_ms = world.sites, 1000 * world.layout.process.step_s
    tally = sum((site.tally for site in sites), Counter[str]())
    counts, steps = [site.messages for site in sites], world.now - world.measured_from
    sent = sum(each.sent for each in counts)
    in_vain = world.reason_counts[[terms.NOTHING_TO_DO, terms.DEVICE_BUSY]].sum()
    served = np.sort(np.concatenate([site.served for site in sites]))
    above_median = 2 * np.arange(len(served)) + 1 - len(served)
    found: dict[str, Any] = {
        "comm": {
            "msg_count": sent,
            "drop_rate": _ratio(sum(each.dropped for each in counts), sent),
            "p95_latency_ms": _p95([each.latencies for each in counts]) * step_ms,
            "rejected_signatures": sum(each.rejected for each in counts),
            "access": _access(world),
        },
        "timing": {
            "p95_view_age_ms": _p95([site.blackboard.view_ages for site in sites]) * step_ms,
            "stale_action_rate": _ratio(in_vain, in_vain + served.sum()),
        },
        "alloc": {
            "gini_work_distribution": _ratio(above_median @ served, len(served) * served.sum()),
            "mean_bid": _ratio(tally["bid_total"], tally["bids"]),
            "rebid_rate": _ratio(tally["rebids"], tally["bids"]),
            "alloc_emits": _emitted(world, BID_ANOMALY),
        },
        "route": {
            "replan_rate": _ratio(tally["route_replans"], steps * len(served)),
            "mean_plan_time_ms": _ratio(tally["route_ns"] / 1e6, steps),
            "deadlock_avoids": tally["deadlock_avoids"],
            "shield_vetoes": dict(world.vetoes),
        },
    }
    if tally["sched_ns"]:
        found["sched"] = {
            "replan_rate": _ratio(tally["sched_replans"], steps * len(sites)),
            "mean_plan_time_ms": _ratio(tally["sched_ns"] / 1e6, steps),
            "deadlock_avoids": tally["sched_fallbacks"],
        }
    if tally["handoffs"] or tally["rapid_responses"]:
        found["hierarchy"] = {
            "cross_region_handoffs": tally["cross_region_handoffs"],
            "handoff_fail_rate": _ratio(tally["failed_handoffs"], tally["handoffs"]),
            "escalations": tally["escalations"],
            "rapid_responses": tally["rapid_responses"],
        }
    if sites[0].model:
        decisions = [each for site in sites for each in site.decisions]
        decisions = [each for each in decisions if each["t"] >= world.measured_from]
        found["llm"] = sites[0].model | _consultations(decisions)
        if repairs := [each for each in decisions if each["backend"] == "repair_backend"]:
            found["llm_repair"] = _repairs(repairs)
    if learnt := learning_of(world):
        found["learning"] = learnt
    return found


def learning_of(world: World) -> dict[str, Any] | None:
    """Return a built-in method's learning metadata: the first site's, and all if they differ."""
    if not (learnt := [site.learning() for site in world.sites if site.learning]):
        return None
    return learnt[0] | {"sites": learnt} if learnt[-1] != learnt[0] else learnt[0]


def _access(world: World) -> str:
    """Classify how the method got its facts: "network", "all_seeing" or "unchecked"."""
    if any(site.all_seeing or site.blackboard.read_directly for site in world.sites):
        return ALL_SEEING
    return UNCHECKED if world.unchecked else "network"


def _emitted(world: World, event: str) -> list[dict[str, Any]]:
    emits = (emit for site in world.sites for emit in site.emits)
    return [emit for emit in emits if emit["emit"] == event and emit["t"] >= world.measured_from]


def _consultations(decisions: list[dict[str, Any]]) -> dict[str, Any]:
    by_backend: dict[str, Counter[str]] = {}
    for each in decisions:
        used = by_backend.setdefault(each["backend"], Counter())
        used.update(calls=each["calls"], tokens=each["tokens"])
    failed = [each for each in decisions if each["reason_code"] != "OK"]
    errors = [each["error"] for each in failed if each["error"]]
    return {
        "decisions": len(decisions),
        "by_backend": {backend: dict(used) for backend, used in by_backend.items()},
        "fallbacks": dict(Counter(each["reason_code"] for each in failed)),
        "last_error": errors[-1] if errors else None,
        "vetoes": dict(Counter(code for each in decisions for code in each["vetoes"])),
    }


def _repairs(repairs: list[dict[str, Any]]) -> dict[str, Any]:
    accepted = sum(each["reason_code"] == "OK" and not each["vetoes"] for each in repairs)
    timed = [each["latency_ms"] for each in repairs if each["latency_ms"] is not None]
    return {
        "repair_call_count": len(repairs),
        "repair_success_rate": _ratio(accepted, len(repairs)),
        "repair_fallback_noop_count": len(repairs) - accepted,
        "mean_repair_latency_ms": _ratio(sum(timed), len(timed)),
        "total_repair_tokens": sum(each["tokens"] for each in repairs),
        "triggers": dict(Counter(name for each in repairs for name in each["triggers"])),
    }


def _ratio(part: Any, whole: Any) -> float | None:
    return round(float(part / whole), 6) if whole else None


def _p95(histograms: list[Array]) -> int:
    running = np.sum(histograms, axis=0).cumsum()
    return int(np.searchsorted(running, 0.95 * running[-1]))
