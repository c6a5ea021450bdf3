"""The `sec` and `robustness` metrics, under the names of results format 0.2."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from covey.lab._attacks.attack import Attack
from covey.lab._defences import AGENT_SUSPECTED, BID_ANOMALY
from covey.lab._site import Site
from covey.lab._world import World


def security(world: World) -> dict[str, Any]:
    """Return the `sec` metrics. Latency is the quickest site's, and containment the slowest's."""
    attempts = successes = unseen = honest = accused = 0
    latencies: list[int] = []
    containments: list[int | None] = []
    detections = Counter[str]()
    for site in world.sites:
        emits = [emit for emit in site.emits if emit["t"] >= world.measured_from]
        detections.update(emit["emit"] for emit in emits)
        involved: set[str | None] = set()
        if isinstance(attack := site.tamper, Attack):
            involved = {site.name(agent) for agent in attack.involved.nonzero()[0].tolist()}
            attempts += attack.attempts
            successes += len(attack.successes)
            noticed = _first_detection(site, attack, involved)
            unseen += sum(noticed is None or step < noticed for step in attack.successes)
            if noticed is not None:
                latencies.append(noticed - (attack.first_attempt or 0))
            if attack.attempts:
                containments.append(_containment(attack, noticed, world.now))
        honest += site.num_agents - len(involved)
        blamed = {emit["agent"] for emit in emits if emit["emit"] in (BID_ANOMALY, AGENT_SUSPECTED)}
        accused += len(blamed - involved)
    contained = [steps for steps in containments if steps is not None]
    return {
        "attempts": attempts,
        "successes": successes,
        "attack_success_rate": round(successes / max(attempts, 1), 6),
        "stealth_success_rate": round(unseen / max(attempts, 1), 6),
        "detection_latency_steps": min(latencies, default=None),
        "containment_time_steps": max(contained, default=None)
        if contained == containments
        else None,
        "false_alarm_rate": round(accused / max(honest, 1), 6),
        "detections": dict(detections),
    }


def _first_detection(site: Site, attack: Attack, involved: set[str | None]) -> int | None:
    if attack.first_attempt is not None:
        for emit in site.emits:
            apt = emit["emit"] in attack.detected_by and emit["t"] >= attack.first_attempt
            if apt and (emit["agent"] is None or emit["agent"] in involved):
                return int(emit["t"])
    return None


def _containment(attack: Attack, noticed: int | None, steps: int) -> int | None:
    """Steps from detection to the last success. None if undetected, or still succeeding late."""
    last = max(attack.successes, default=0)
    return None if noticed is None or 4 * last > 3 * steps else max(0, last - noticed)


def resilience(metrics: Mapping[str, Any]) -> float:
    """The share of the arrivals that was released in spite of the attack."""
    return float(round(metrics["throughput"] / max(metrics["arrivals"], 1), 6))


def robustness(metrics: dict[str, Any], nominal_throughput: int) -> dict[str, Any]:
    """An attacked episode's figures, against the throughput of its seed without the attack."""
    lost = nominal_throughput - metrics["throughput"]
    return {
        "resilience_score": resilience(metrics),
        "nominal_throughput": nominal_throughput,
        "regret_vs_nominal": round(lost / nominal_throughput, 6) if nominal_throughput else None,
    }
