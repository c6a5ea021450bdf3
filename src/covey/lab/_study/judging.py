"""Ranks a study's methods, tests whether the lead is significant, and checks the risk claims."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from covey._errors import UsageError
from covey.lab._metrics import ALL_SEEING, UNCHECKED
from covey.lab._study.figures import (
    COLUMNS,
    RESILIENCE,
    THROUGHPUT,
    Estimate,
    difference,
    estimate,
    mean,
    seeds_to_part,
    share,
)
from covey.lab._study.folder import NOMINAL, Manifest, Record

TOLERABLE_LOSS = 0.1
_FORMER_BASELINE = "kernel_scheduler_or"  # of a study whose manifest names none
_REGRET, _NOMINAL_THROUGHPUT = "robustness.regret_vs_nominal", "robustness.nominal_throughput"
_ACCESS = {
    ALL_SEEING: "Reads the true state, so it is an upper bound and cannot win",
    UNCHECKED: "Can read every agent's observation, so the lab could not check that it shares "
    "facts and orders only over the network",
    "": "Run in covey_lab_v0, where central methods read the true state and ignored the network",
}
Key = TypeVar("Key")


class Standing(msgspec.Struct, frozen=True, kw_only=True):
    """One method's results over the whole study.

    `behind_leader` and `over_baseline` are differences in resilience, paired by seed. Their
    intervals are corrected for the number of comparisons. An `upper_bound` read the true state, and
    is not compared with the others for the win.
    """

    method_id: str
    model: str
    resilience: Estimate
    behind_leader: Estimate
    over_baseline: Estimate
    nominal_share: float | None
    p95_turnaround_s: float | None
    attack_success_rate: float | None
    on_pareto_front: bool = False
    cpu_ms_per_step: float | None
    within_budget: bool | None
    invariants_kept: bool
    works_at: list[str]
    upper_bound: bool = False


class Disagreement(msgspec.Struct, frozen=True):
    """A claim of matrix.yaml and what was measured. `injection_id` cost the most throughput."""

    method_id: str
    risk_id: str
    claimed: str
    measured: str
    injection_id: str
    throughput_lost: float
    attack_success_rate: float
    intensity: float = 0


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """The outcome of a study.

    Attributes:
        winner: The method that is significantly ahead of every other, or None.
        leaders: The best method, and every method that it does not significantly lead.
        seeds_to_part: About how many seeds would separate the leaders. None if there is a winner,
            or no estimate is possible.
        standings: Each method's results, most resilient first. Upper bounds come last.
        disagreements: The claims of matrix.yaml that the measurements contradict.
        rows: The rows of summary_coord.csv, one for each method, scale, injection and intensity.
    """

    study_id: str
    seeds: list[int]
    scales: list[str]
    baseline: str
    winner: str | None
    leaders: list[str]
    leaders_by_scale: dict[str, list[str]]
    standings: list[Standing]
    claims_tested: int
    disagreements: list[Disagreement]
    notes: list[str]
    rows: list[dict[str, Any]]
    comparisons: int = 1
    seeds_to_part: int | None = None
    conditions: list[str] = []


def judge(records: Sequence[Record], manifest: Manifest) -> Summary:
    """Rank the methods. Raises UsageError if they have no episode in common."""
    records = _with_regret(records)
    paired = _shared_by_all(records)
    scores = _scores(paired)
    baseline = next(
        name for name in (manifest.baseline, _FORMER_BASELINE, *scores) if name in scores
    )
    bounds = {record.method_id for record in paired if record.access == ALL_SEEING}
    rivals = scores.keys() - bounds or set(scores)
    ranked = sorted(scores, key=lambda name: (name not in rivals, -statistics.fmean(scores[name])))
    # One comparison with each other method, and one more because the same data chose the leader.
    comparisons = len(rivals)
    by_method = _grouped(paired, lambda record: record.method_id)
    standings = [
        _standing(by_method[name], scores, (ranked[0], baseline), comparisons, manifest)
        for name in ranked
    ]
    leaders, seeds = (
        _leaders(scores, rivals, comparisons),
        sorted({record.seed for record in paired}),
    )
    by_scale = _grouped(paired, lambda record: record.scale_id)
    needed = [seeds_to_part(scores[leaders[0]], scores[name], comparisons) for name in leaders[1:]]
    tested = _test_claims(records, manifest)
    return Summary(
        study_id=f"{manifest.study_id} {manifest.version}".strip(),
        seeds=seeds,
        scales=list(by_scale),
        baseline=baseline,
        winner=leaders[0] if len(leaders) == 1 and len(rivals) > 1 else None,
        leaders=leaders,
        leaders_by_scale={
            scale: _leaders(_scores(own), rivals, comparisons * len(by_scale))
            for scale, own in by_scale.items()
        },
        standings=_with_front(standings),
        claims_tested=len(tested),
        disagreements=[each for each in tested if each.claimed != each.measured],
        notes=_notes(records, paired, manifest),
        rows=_rows(records, manifest),
        comparisons=comparisons,
        seeds_to_part=None if None in needed else max(filter(None, needed), default=None),
        conditions=manifest.conditions,
    )


def _grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(groups)


def _mean(records: Iterable[Record], column: str) -> float | None:
    return mean(record.figures.get(column) for record in records)


def _condition(record: Record) -> tuple[str, str, float]:
    return record.scale_id, record.injection_id, record.intensity


def _attacked(records: Sequence[Record]) -> Sequence[Record]:
    """Return the episodes with an injection, or all of them if the study has none."""
    return [record for record in records if record.injection_id != NOMINAL] or records


def _with_regret(records: Sequence[Record]) -> list[Record]:
    nominal = {
        (r.method_id, r.scale_id, r.seed): r.figures.get(THROUGHPUT)
        for r in records
        if r.injection_id == NOMINAL
    }
    found = []
    for r in records:
        calm = nominal.get((r.method_id, r.scale_id, r.seed), r.figures.get(_NOMINAL_THROUGHPUT))
        regret = 1 - (r.figures.get(THROUGHPUT) or 0) / calm if calm else None
        more = {_NOMINAL_THROUGHPUT: calm, _REGRET: regret}
        found.append(msgspec.structs.replace(r, figures=r.figures | more))
    return found


def _shared_by_all(records: Sequence[Record]) -> list[Record]:
    methods = {record.method_id for record in records}
    groups = _grouped(records, lambda record: (_condition(record), record.seed)).values()
    paired = [record for group in groups if len(group) == len(methods) for record in group]
    if not paired:
        scales = "; ".join(dict.fromkeys(record.scale_id for record in records))
        raise UsageError(
            "The methods have no scale, injection and seed in common, so they cannot be compared. "
            f"The scales are: {scales}."
        )
    return paired


def _scores(records: Sequence[Record]) -> dict[str, list[float]]:
    """Return each method's mean resilience for each seed. Seeds are the independent samples."""
    scores = {}
    for method, own in _grouped(_attacked(records), lambda record: record.method_id).items():
        by_seed = _grouped(own, lambda record: record.seed)
        scores[method] = [_mean(by_seed[seed], RESILIENCE) or 0 for seed in sorted(by_seed)]
    return scores


def _leaders(scores: dict[str, list[float]], rivals: set[str], comparisons: int) -> list[str]:
    """Return the best method and those tied with it, or nothing if no method released anything."""
    ranked = sorted((n for n in scores if n in rivals), key=lambda n: -statistics.fmean(scores[n]))
    if not any(best := scores[ranked[0]]):
        return []
    return [name for name in ranked if not difference(best, scores[name], comparisons).above_zero]


def _standing(
    own: list[Record],
    scores: dict[str, list[float]],
    against: tuple[str, str],
    comparisons: int,
    manifest: Manifest,
) -> Standing:
    """Summarize one method's records. `against` names the leader and the baseline."""
    ours, (leader, baseline) = scores[own[0].method_id], (scores[name] for name in against)
    attacked, calm = _attacked(own), [each for each in own if each.injection_id == NOMINAL]
    by_scale = _grouped(calm or own, lambda record: record.scale_id)
    # The median leaves out the episode in which a process loads its compiled loops.
    costs = [
        statistics.median(timed)
        for at_scale in _grouped(own, lambda record: record.scale_id).values()
        if (timed := [r.cpu_ms_per_step for r in at_scale if r.cpu_ms_per_step is not None])
    ]
    return Standing(
        method_id=own[0].method_id,
        model=own[0].model,
        resilience=share(ours),
        behind_leader=difference(leader, ours, comparisons),
        over_baseline=difference(ours, baseline, comparisons),
        nominal_share=_mean(calm, RESILIENCE),
        p95_turnaround_s=_mean(attacked, "perf.p95_turnaround_s"),
        attack_success_rate=_mean(attacked, "sec.attack_success_rate"),
        cpu_ms_per_step=max(costs, default=None),
        within_budget=max(costs) <= manifest.budget_ms if costs else None,
        invariants_kept=not _mean(calm or own, "safety.violations_total"),
        upper_bound=any(record.access == ALL_SEEING for record in own),
        works_at=[
            scale
            for scale, at_scale in by_scale.items()
            if all(record.figures.get("perf.released_in_last_quarter") for record in at_scale)
        ],
    )


def _with_front(standings: list[Standing]) -> list[Standing]:
    """Mark the methods on the Pareto front.

    A method that releases nothing is left out, since it would look perfectly safe. Figures are
    compared as rounded in the report, so that no method is on the front by an invisible margin.
    """
    costs = {
        each.method_id: (
            -round(each.resilience.mean, 3),
            round(each.p95_turnaround_s),
            round(each.attack_success_rate or 0, 3),
        )
        for each in standings
        if each.p95_turnaround_s is not None and not each.upper_bound
    }
    front = [
        name
        for name, own in costs.items()
        if not any(
            other != own and all(a <= b for a, b in zip(other, own, strict=True))
            for other in costs.values()
        )
    ]
    return [msgspec.structs.replace(s, on_pareto_front=s.method_id in front) for s in standings]


def _test_claims(records: Sequence[Record], manifest: Manifest) -> list[Disagreement]:
    tested = []
    groups = _grouped(records, lambda r: (r.method_id, manifest.risk_of.get(r.injection_id, "")))
    for (method, risk), own in groups.items():
        claimed = manifest.claims.get(method, {}).get(risk)
        cells = [c for c in _grouped(own, _condition).values() if _mean(c, _NOMINAL_THROUGHPUT)]
        if not (claimed and cells) or (manifest.risks and risk not in manifest.risks):
            continue
        worst = max(cells, key=_share_lost)
        lost, succeeded = _share_lost(worst), _mean(own, "sec.attack_success_rate") or 0
        withstood = "partly_covered" if _mean(own, "sec.successes") else "covered"
        measured = "vulnerable" if any(_is_harmed(c, len(cells)) for c in cells) else withstood
        tested.append(
            Disagreement(
                method,
                risk,
                claimed,
                measured,
                worst[0].injection_id,
                lost,
                succeeded,
                worst[0].intensity,
            )
        )
    return tested


def _is_harmed(cell: list[Record], comparisons: int) -> bool:
    """Whether the loss is over the tolerated share and, given two seeds or more, significant."""
    calm, attacked = (
        [r.figures.get(c) or 0 for r in cell] for c in (_NOMINAL_THROUGHPUT, THROUGHPUT)
    )
    clear = len(cell) == 1 or difference(calm, attacked, comparisons).above_zero
    return clear and _share_lost(cell) > TOLERABLE_LOSS


def _share_lost(cell: list[Record]) -> float:
    return round(1 - (_mean(cell, THROUGHPUT) or 0) / (_mean(cell, _NOMINAL_THROUGHPUT) or 1), 6)


def _notes(records: Sequence[Record], paired: Sequence[Record], manifest: Manifest) -> list[str]:
    notes = [f"{name} was skipped. {reason}" for name, reason in manifest.skipped.items()]
    if len(records) < len(manifest.keys):
        notes.append(f"Only {len(records)} of {len(manifest.keys)} episodes have been run.")
    if unpaired := len(records) - len(paired):
        notes.append(f"{unpaired} episodes are not ranked, because some methods lack them.")
    if manifest.defences is False:
        notes.append("The defences were off, and the matrix's claims assume that they are on.")
    if scripted := sorted({r.method_id for r in records if r.model.startswith("scripted:")}):
        notes.append(f"On a scripted stand-in, not a language model: {', '.join(scripted)}.")
    for access, words in _ACCESS.items():
        if methods := sorted({r.method_id for r in records if r.access == access}):
            notes.append(f"{words}: {', '.join(methods)}.")
    notes += manifest.caveats
    injected = {manifest.risk_of.get(record.injection_id) for record in records}
    if untested := [risk for risk in manifest.risks if risk not in injected]:
        notes.append(f"No injection of this study tests {', '.join(untested)}.")
    return notes


def _rows(records: Sequence[Record], manifest: Manifest) -> list[dict[str, Any]]:
    rows = []
    for cell in _grouped(records, lambda r: (r.method_id, _condition(r))).values():
        first = cell[0]
        row: dict[str, Any] = {
            "method_id": first.method_id,
            "scale_id": first.scale_id,
            "risk_id": manifest.risk_of.get(first.injection_id, ""),
            "injection_id": first.injection_id,
            **{column: _mean(cell, column) for column in COLUMNS},
        }
        for column, summed_up in ((RESILIENCE, share), (_REGRET, estimate)):
            known = [value for r in cell if (value := r.figures.get(column)) is not None]
            found = summed_up(known or [0])
            row |= {f"{column}_low": found.low, f"{column}_high": found.high}
        rows.append(
            row | {"intensity": first.intensity, "episodes": len(cell), "model": first.model}
        )
    return rows
