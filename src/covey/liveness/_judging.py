"""Comparing a detector's verdicts with what really happened."""

import bisect
import math
import statistics
from typing import Any, Literal

import msgspec

from covey.liveness._scenario import Scenario, Span


class PeerRecord(msgspec.Struct):
    """The truth about a peer, and what the observer made of it."""

    name: str
    outages: list[Span]
    partitions: list[Span]
    heartbeats: int = 0
    probes: int = 0
    # When each suspicion began and ended. The end is None if it lasted to the end of the scenario.
    suspicions: list[tuple[float, float | None]] = []
    phi: list[tuple[float, float]] = []

    def note_verdict(self, now: float, gone: bool) -> None:
        was_gone = bool(self.suspicions) and self.suspicions[-1][1] is None
        if gone and not was_gone:
            self.suspicions.append((round(now, 6), None))
        elif was_gone and not gone:
            self.suspicions[-1] = self.suspicions[-1][0], round(now, 6)


class Validator(msgspec.Struct, frozen=True):
    """The result of one of a scenario's four checks."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    message: str


class ScenarioReport(msgspec.Struct, frozen=True, kw_only=True):
    """How a detector did in a scenario.

    Times are in seconds. `mistake_rate` is the number of false verdicts divided by the number of
    heartbeats sent.
    """

    scenario: str
    detector: str
    seed: int
    probes: int
    duration: float
    passed: bool
    validators: list[Validator]
    heartbeats: int
    mean_detection_time: float | None
    max_detection_time: float | None
    mistakes: int
    mistake_rate: float
    mean_mistake_duration: float | None
    peers: list[PeerRecord]
    observer_pauses: list[Span]
    threshold: float | None = None
    """The phi at which the detector suspects a peer, if it names one."""

    def to_dict(self) -> dict[str, Any]:
        """The report as `covey liveness --json` prints it.

        Returns:
            Plain data.
        """
        return dict(msgspec.to_builtins(self))


class _Findings:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.outages = self.recoveries = 0
        self.detection_times: list[float] = []
        self.mistake_durations: list[float] = []
        self.problems: dict[str, list[str]] = {
            name: [] for name in ("completeness", "accuracy", "recovery", "detection_time")
        }

    def examine(self, peer: PeerRecord) -> None:
        """Score one peer. A partition counts as an outage, since they look the same."""
        scenario = self.scenario
        absences = [s for s in sorted(peer.outages + peer.partitions) if s[0] < scenario.duration]
        suspicions = [(start, math.inf if end is None else end) for start, end in peer.suspicions]
        for start, end in absences:
            first = bisect.bisect_right(suspicions, start, key=lambda span: span[1])
            last = bisect.bisect_right(suspicions, end, key=lambda span: span[0])
            self._examine_absence(peer.name, start, end, suspicions[first:last])
        for start, end in suspicions:
            # Until its next heartbeat, a peer that has just come back cannot be known to be alive.
            latest = bisect.bisect_right(absences, start, key=lambda span: span[0])
            excused = latest and start <= absences[latest - 1][1] + self._slack(
                absences[latest - 1]
            )
            if not excused and start >= scenario.warm_up:
                following = absences[latest][0] if latest < len(absences) else scenario.duration
                self.mistake_durations.append(min(end, following) - start)
                self.problems["accuracy"].append(f"{peer.name} was wrongly suspected at {start:g}")

    def _slack(self, absence: Span) -> float:
        return max(0.0, self.scenario.max_detection - (absence[1] - absence[0]))

    def _examine_absence(self, name: str, start: float, end: float, during: list[Span]) -> None:
        scenario, bound = self.scenario, self.scenario.max_detection
        last_seen = min(end, scenario.duration)
        what = f"{name}'s absence from {start:g}"
        delay = max(0.0, during[0][0] - start) if during else math.inf
        if during:
            self.detection_times.append(delay)
        if last_seen - start >= bound:  # a shorter one may pass unnoticed
            self.outages += 1
            if not during or during[-1][1] < last_seen:
                self.problems["completeness"].append(f"{what} was not suspected at its end")
            if delay > bound:
                took = f"took {delay:g} s to notice" if during else "was never noticed"
                self.problems["detection_time"].append(f"{what} {took}; the bound is {bound:g}")
        if during and end + bound <= scenario.duration:
            self.recoveries += 1
            if during[-1][1] > end + bound:
                self.problems["recovery"].append(f"{name} was not cleared after {end:g}")

    def validators(self) -> list[Validator]:
        allowed, bound = self.scenario.max_mistakes, self.scenario.max_detection
        mistakes = len(self.mistake_durations)
        return [
            self._verdict(
                "completeness",
                self.outages,
                f"{self.outages} of {self.outages} absences were suspected at their end",
            ),
            self._verdict(
                "accuracy", 1, f"false verdicts: {mistakes}, of {allowed} allowed", allowed
            ),
            self._verdict(
                "recovery",
                self.recoveries,
                f"{self.recoveries} of {self.recoveries} returns were cleared",
            ),
            self._verdict(
                "detection_time", self.outages, f"every absence was noticed within {bound:g} s"
            ),
        ]

    def _verdict(self, name: str, cases: int, if_well: str, allowed: int = 0) -> Validator:
        problems = self.problems[name]
        if len(problems) > allowed:
            more = f", and {len(problems) - 1} more" if problems[1:] else ""
            return Validator(name, "failed", problems[0] + more)
        if not cases:
            return Validator(name, "skipped", "nothing happened that it could judge")
        return Validator(name, "passed", if_well)


def judge(
    name: str, scenario: Scenario, detector: str, seed: int, probes: int, peers: list[PeerRecord]
) -> ScenarioReport:
    """The report for a scenario that has been played."""
    found = _Findings(scenario)
    for peer in peers:
        found.examine(peer)
    validators, heartbeats = found.validators(), sum(peer.heartbeats for peer in peers)
    return ScenarioReport(
        scenario=name,
        detector=detector,
        seed=seed,
        probes=probes,
        duration=scenario.duration,
        passed=all(validator.status != "failed" for validator in validators),
        validators=validators,
        heartbeats=heartbeats,
        mean_detection_time=_mean(found.detection_times),
        max_detection_time=round(max(found.detection_times), 6) if found.detection_times else None,
        mistakes=len(found.mistake_durations),
        mistake_rate=round(len(found.mistake_durations) / max(heartbeats, 1), 9),
        mean_mistake_duration=_mean(found.mistake_durations),
        peers=peers,
        observer_pauses=sorted(scenario.observer_pauses),
    )


def _mean(values: list[float]) -> float | None:
    return round(statistics.fmean(values), 6) if values else None
