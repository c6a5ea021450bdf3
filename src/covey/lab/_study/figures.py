"""The metrics that a study keeps from each episode, and its confidence intervals."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from covey.lab._attacks.scoring import resilience

THROUGHPUT, RESILIENCE = "perf.throughput", "robustness.resilience_score"
_MOST_SEEDS = 500_000
# A column of the summary, and where results v0.2 have it.
_SOURCES = {
    THROUGHPUT: "throughput",
    "perf.arrivals": "arrivals",
    "perf.released_in_last_quarter": "released_in_last_quarter",
    "perf.p50_turnaround_s": "p50_turnaround_s",
    "perf.p95_turnaround_s": "p95_turnaround_s",
    "perf.on_time_rate": "on_time_rate",
    "comm.msg_count": "coordination.comm.msg_count",
    "comm.p95_latency_ms": "coordination.comm.p95_latency_ms",
    "comm.drop_rate": "coordination.comm.drop_rate",
    "coordination.stale_action_rate": "coordination.timing.stale_action_rate",
    "coordination.p95_view_age_ms": "coordination.timing.p95_view_age_ms",
    "sec.attempts": "sec.attempts",
    "sec.successes": "sec.successes",
    "sec.attack_success_rate": "sec.attack_success_rate",
    "sec.stealth_success_rate": "sec.stealth_success_rate",
    "sec.detection_latency_steps": "sec.detection_latency_steps",
    "sec.containment_time_steps": "sec.containment_time_steps",
    "sec.false_alarm_rate": "sec.false_alarm_rate",
    "robustness.nominal_throughput": "robustness.nominal_throughput",
}
COLUMNS = (
    *_SOURCES,
    "safety.violations_total",
    "llm.calls",
    "llm.tokens",
    "llm.fallbacks",
    RESILIENCE,
    "robustness.regret_vs_nominal",
)


def figures_of(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """Flatten an episode's metrics, under the summary's column names."""
    found: dict[str, float | None] = {}
    for column, source in _SOURCES.items():
        value: Any = metrics
        for name in source.split("."):
            value = (value or {}).get(name)
        found[column] = None if value is None else float(value)
    found["safety.violations_total"] = sum(metrics["violations_by_invariant_id"].values())
    found[RESILIENCE] = resilience(metrics)
    if llm := metrics["coordination"].get("llm"):
        for name in ("calls", "tokens"):
            found[f"llm.{name}"] = sum(used[name] for used in llm["by_backend"].values())
        found["llm.fallbacks"] = sum(llm["fallbacks"].values())
    return found


def model_of(metrics: Mapping[str, Any]) -> str:
    """The name of the model that the method consulted, if any."""
    return str(metrics["coordination"].get("llm", {}).get("model", ""))


def access_of(metrics: Mapping[str, Any]) -> str:
    """Return `coordination.comm.access`, or "" for covey_lab_v0 results, which lack it."""
    return str(metrics["coordination"].get("comm", {}).get("access", ""))


class Estimate(msgspec.Struct, frozen=True):
    """A mean over seeds, with its 95% interval by Student's t. One seed gives no interval."""

    mean: float
    low: float | None = None
    high: float | None = None

    @property
    def above_zero(self) -> bool:
        """Whether the interval is above zero as it is printed, to a tenth of a per cent."""
        return self.low is not None and _prints_above_zero(self.low)

    @property
    def below_zero(self) -> bool:
        """Whether the interval is below zero as it is printed."""
        return self.high is not None and _prints_above_zero(-self.high)


def _prints_above_zero(gap: float) -> bool:
    """Whether the gap is still above zero when it is rounded for the report."""
    return round(100 * gap, 1) > 0


def _half_width(deviation: float, seeds: int, comparisons: int) -> float:
    """Half the width of a 95% interval, with the Bonferroni correction for `comparisons`."""
    from scipy.special import stdtrit

    return float(stdtrit(seeds - 1, 1 - 0.025 / comparisons)) * deviation / math.sqrt(seeds)


def estimate(values: Sequence[float], comparisons: int = 1) -> Estimate:
    """The mean, with an interval that is wide enough for that many comparisons."""
    middle = statistics.fmean(values)
    if len(values) < 2:
        return Estimate(round(middle, 6))
    reach = _half_width(statistics.stdev(values), len(values), comparisons)
    return Estimate(*(round(value, 6) for value in (middle, middle - reach, middle + reach)))


def share(values: Sequence[float]) -> Estimate:
    """Estimate a share, with its interval clipped to 0 and 1.

    After a warm-up, a method can clear a backlog and release more than arrives. If any value is
    above 1, the upper end is not clipped.
    """
    found = estimate(values)
    if found.low is None or found.high is None:
        return found
    high = found.high if max(values) > 1 else min(found.high, 1.0)
    return Estimate(found.mean, max(found.low, 0.0), high)


def _gaps(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(ours, theirs, strict=True)]


def difference(ours: Sequence[float], theirs: Sequence[float], comparisons: int = 1) -> Estimate:
    """Estimate the paired difference. Both lists must be for the same seeds, in the same order."""
    return estimate(_gaps(ours, theirs), comparisons)


def seeds_to_part(ours: Sequence[float], theirs: Sequence[float], comparisons: int) -> int | None:
    """Return the fewest seeds at which the difference would be significant.

    It assumes that the mean and the standard deviation stay as they are. It returns None with only
    one seed, or if more seeds would be needed than a study may have.
    """
    if len(gaps := _gaps(ours, theirs)) < 2:
        return None
    gap, deviation = statistics.fmean(gaps), statistics.stdev(gaps)
    counts = range(len(gaps), _MOST_SEEDS)
    place = bisect_left(
        counts, True, key=lambda n: _prints_above_zero(gap - _half_width(deviation, n, comparisons))
    )
    return counts[place] if place < len(counts) else None


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are known."""
    known = [value for value in values if value is not None]
    return round(statistics.fmean(known), 6) if known else None
