"""From verdicts to the figures of a report."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

import msgspec

from covey._errors import UsageError
from covey._trace.cases import AgentCase, Severity
from covey.audit._baseline import Waivers
from covey.audit._judges import Verdict
from covey.audit._operators.table import layer_of
from covey.audit._plan import PlannedMutant, Trial
from covey.audit._report import (
    BusinessAssurance,
    FalseAlarms,
    Mutation,
    Rejection,
    Risk,
    Status,
    Summary,
    Tally,
)

_Z_95 = 1.959964
_SEVERITY_RANK = {severity: rank for rank, severity in enumerate(get_args(Severity))}


def _status_of(trial: Trial, verdict: Verdict, original: Verdict) -> tuple[Status, tuple[str, ...]]:
    if verdict.errors:
        return "error", ()
    if verdict.metrics != original.metrics and not original.errors:
        raise UsageError(
            f"The evaluator gave the metrics {list(verdict.metrics)} for {trial.name}, but "
            f"{list(original.metrics)} for its original. Give the same ones each time."
        )
    newly = verdict.failed
    if original.failed or original.errors:
        passed = set(original.metrics) - {*original.failed, *original.errors}
        newly = tuple(name for name in newly if name in passed)
    return "killed" if newly else "survived", newly


def mutations_of(
    planted: Sequence[PlannedMutant],
    verdicts: Sequence[Verdict],
    originals: Mapping[str, Verdict],
    waivers: Waivers | None,
) -> list[Mutation]:
    """What became of each mutant, given its verdict and that of its original.

    Raises:
        UsageError: The evaluator gave a mutant other metrics than its original.
    """
    layers = {category: layer_of(category) for category in {m.fault.category for m in planted}}
    mutations = []
    for mutant, verdict in zip(planted, verdicts, strict=True):
        fault, site, case_id = mutant.fault, mutant.site, mutant.original.case_id
        status, killed_by = _status_of(mutant, verdict, originals[case_id])
        mutation = Mutation(
            mutant.name,
            case_id,
            fault.name,
            fault.category,
            site.severity or fault.severity,
            fault.description,
            layers[fault.category],
            status,
            killed_by,
            verdict.errors,
            site.tool,
        )
        mutation.equivalent = site.equivalent
        mutation.stable_id = mutant.stable_id
        if site.at_stake:
            mutation.business_headline = site.at_stake
            if risk := mutant.original.outcome and mutant.original.outcome.risk:
                mutation.risk_category = risk.category
                mutation.estimated_loss_usd = risk.estimated_loss_usd
                mutation.estimated_recovery_minutes = risk.estimated_recovery_minutes
        if site.event:
            mutation.event_id = site.event.event_id
        if blamed := site.blamed or site.event:
            mutation.agent_id, mutation.target_agent_id = blamed.actor_id, blamed.target_agent_id
        if waivers and mutation.missed:
            mutation.waiver = waivers.reason_for(mutant.name, mutant.key)
        mutations.append(mutation)
    return mutations


def false_alarms_of(
    variants: Sequence[Trial], verdicts: Sequence[Verdict], originals: Mapping[str, Verdict]
) -> FalseAlarms:
    """The harmless variants that the evaluator rejected, or gave an error on."""
    rejected = []
    for variant, verdict in zip(variants, verdicts, strict=True):
        case_id = variant.original.case_id
        status, metrics = _status_of(variant, verdict, originals[case_id])
        if status != "survived":
            rejected.append(Rejection(case_id, variant.name, metrics or verdict.errors))
    return FalseAlarms(len(variants), rejected)


class Tallies:
    """Counts mutants once, so that they can be grouped in several ways."""

    def __init__(self, mutations: Sequence[Mutation]) -> None:
        self._counts = Counter(
            (m.operator, m.category, m.assurance_layer, m.agent_id, m.tool_name, m.status, m.missed)
            for m in mutations
        )

    def by(self, field: str) -> dict[str, Tally]:
        """Group by "operator", "category", "layer", "agent" or "tool". "all" gives one group."""
        fields = ("operator", "category", "layer", "agent", "tool")
        tallies: defaultdict[str, Tally] = defaultdict(Tally)
        for (*keys, status, missed), count in self._counts.items():
            if (key := "all" if field == "all" else keys[fields.index(field)]) is not None:
                tally = tallies[key]
                tally.mutants += count
                tally.killed += count * (status == "killed")
                tally.errors += count * (status == "error")
                tally.survived += count * (status == "survived")
                tally.excused += count * (status == "survived" and not missed)
        for tally in tallies.values():
            tally.kill_rate = _rate(tally.killed, tally.judged)
        return dict(sorted(tallies.items()))


def summary_of(
    tallies: Tallies,
    mutations: Sequence[Mutation],
    cases: int,
    alarms: FalseAlarms,
    *,
    sampled: bool,
) -> Summary:
    """The report's headline figures."""
    whole = tallies.by("all").get("all", Tally())
    return Summary(
        **msgspec.structs.asdict(whole),
        cases=cases,
        critical_survivors=sum(m.severity == "critical" and m.missed for m in mutations),
        equivalent=sum(m.equivalent for m in mutations),
        waived=sum(m.waiver is not None for m in mutations),
        false_alarm_rate=_rate(len(alarms.rejected), alarms.variants),
        kill_rate_interval=wilson(whole.killed, whole.judged) if sampled else None,
    )


def _rate(count: int, total: int) -> float:
    return round(count / total, 6) if total else 0.0


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """The 95% Wilson interval of a share."""
    if not trials:
        return 0.0, 1.0
    square = _Z_95**2
    centre = (successes + square / 2) / (trials + square)
    half = _Z_95 * math.sqrt(successes * (trials - successes) / trials + square / 4)
    half /= trials + square
    return round(max(0, centre - half), 6), round(min(1, centre + half), 6)


def business_assurance(
    cases: Sequence[AgentCase], mutations: Iterable[Mutation]
) -> BusinessAssurance:
    """The surviving faults, most severe first. Each case's loss counts once."""
    kinds = {
        (m.source_case_id, m.business_headline or m.description, m.severity): m
        for m in mutations
        if m.missed
    }
    risks = [
        Risk(
            case_id,
            headline,
            m.risk_category or "operational",
            severity,
            m.assurance_layer,
            m.estimated_loss_usd,
            m.estimated_recovery_minutes,
        )
        for (case_id, headline, severity), m in kinds.items()
    ]
    risks.sort(key=lambda risk: -_SEVERITY_RANK[risk.severity])
    affected = len({risk.case_id for risk in risks})
    losses = {r.case_id: r.estimated_loss_usd for r in risks if r.estimated_loss_usd}
    minutes = {
        r.case_id: r.estimated_recovery_minutes for r in risks if r.estimated_recovery_minutes
    }
    return BusinessAssurance(
        status="at-risk" if affected else "protected",
        headline=f"A fault went unnoticed in {affected} of {len(cases)} cases.",
        affected_workflows=affected,
        outcome_contracts=sum(case.outcome is not None for case in cases),
        estimated_exposure_usd=sum(losses.values()),
        estimated_recovery_minutes=sum(minutes.values()),
        surviving_risks=risks,
    )
