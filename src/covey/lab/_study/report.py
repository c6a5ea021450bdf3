"""Writes a study's summary as sentences and Markdown tables."""

import re
from collections.abc import Iterable, Sequence

from covey.lab._study.figures import Estimate
from covey.lab._study.judging import TOLERABLE_LOSS, Standing, Summary


def verdict(summary: Summary) -> str:
    """Name the winner and its closest lead, or the tied methods and the seeds still needed."""
    leaders, rivals = summary.leaders, summary.standings[1 : summary.comparisons]
    if not leaders:
        return "No robust winner: no method released anything."
    if not rivals:
        return f"No robust winner: {leaders[0]} had no rival."
    if len(summary.seeds) == 1:
        return (
            "No robust winner: with one seed, the methods cannot be told apart. "
            "Run five seeds, and the report will estimate how many more are needed."
        )
    if not summary.winner:
        advice = (
            f"About {_roughly(summary.seeds_to_part):,} seeds would separate them, "
            "if the gaps hold."
            if summary.seeds_to_part
            else "The gap is so small that more seeds are unlikely to separate them."
        )
        return f"No robust winner: the leaders cannot be told apart: {', '.join(leaders)}. {advice}"
    closest = min(rivals, key=lambda each: each.behind_leader.low or 0)
    return (
        f"Robust winner: {summary.winner}, with a resilience of "
        f"{percent(summary.standings[0].resilience)}. Its least certain lead is over "
        f"{closest.method_id}, by {percent(closest.behind_leader)}."
    )


def _roughly(count: int) -> int:
    """Round up to two significant figures."""
    unit = 10 ** max(len(str(count)) - 2, 0)
    return int(-(-count // unit) * unit)


def intervals_note(summary: Summary) -> str:
    """What the brackets mean."""
    if len(summary.seeds) == 1:
        return "There are no confidence intervals, because only one seed was run."
    return (
        f"Brackets are 95% intervals over {len(summary.seeds)} shared seeds. Differences are "
        f"paired by seed, and their intervals are corrected for {summary.comparisons} comparisons."
    )


def pareto_report(summary: Summary) -> str:
    """The text of summary/pareto.md."""
    standings = summary.standings
    front = [each.method_id for each in standings if each.on_pareto_front]
    parts = [
        f"# {_text(summary.study_id)}",
        _text(verdict(summary)),
        *map(_text, summary.notes),
        *map(_text, summary.conditions),
        "Resilience is the share of arrivals released under attack, averaged over scales, "
        f"injections and intensities. {intervals_note(summary)}",
        "## Pareto front",
        "A method is on the front if no other matches it in resilience, p95 turnaround and attack "
        f"success while beating it in one. On the front: {_text(', '.join(front)) or 'none'}.",
        _table(
            "Method|Resilience|Behind the leader|No attack|p95 turnaround, s|Attack success|Front",
            map(ranking_row, standings),
        ),
        "## Resilience by intensity",
        "![Each method's curve under each injection](curves.svg)",
        "## Leaders at each scale",
        _table("Scale|Leaders", ((k, ", ".join(v)) for k, v in summary.leaders_by_scale.items())),
        "## Conformance",
        f"The baseline is {_text(summary.baseline)}. A method keeps the invariants if, with no "
        "injection, it never tries to break one. It works at a scale if, with no injection, it "
        "still releases items in the last quarter of every episode.",
        _table(
            "Method|CPU ms a step|Within budget|Invariants kept|Against the baseline|Works at",
            (_conformance_row(each, summary.baseline) for each in standings),
        ),
        "## Where the matrix disagrees",
        f"{len(summary.disagreements)} of {summary.claims_tested} tested claims differ from what "
        f"was measured. A method is vulnerable if an injection costs it over {TOLERABLE_LOSS:.0%} "
        "of its throughput, and the loss is significant. Otherwise it is partly covered if the "
        "attack ever succeeds, and covered if it never does.",
    ]
    if summary.disagreements:
        rows = (
            (
                *(each.method_id, each.risk_id, each.claimed, each.measured),
                f"{each.injection_id} at {each.intensity:g}",
                *(percent(each.throughput_lost), percent(each.attack_success_rate)),
            )
            for each in summary.disagreements
        )
        parts.append(_table("Method|Risk|Claimed|Measured|Worst injection|Lost|Success", rows))
    return "\n\n".join(parts) + "\n"


def percent(value: Estimate | float | None) -> str:
    """A share in per cent, with its interval if it has one."""
    if not isinstance(value, Estimate):
        return "-" if value is None else f"{value:.1%}"
    if value.low is None or value.high is None:
        return percent(value.mean)
    return f"{value.mean:.1%} ({100 * value.low:.1f} to {100 * value.high:.1f})"


def ranking_row(each: Standing) -> tuple[str, ...]:
    """A method's cells in the ranking."""
    return (
        each.method_id + " (upper bound)" * each.upper_bound,
        *map(percent, (each.resilience, each.behind_leader, each.nominal_share)),
        "-" if each.p95_turnaround_s is None else f"{each.p95_turnaround_s:.0f}",
        percent(each.attack_success_rate),
        "yes" * each.on_pareto_front,
    )


def _conformance_row(each: Standing, baseline: str) -> tuple[str, ...]:
    gap, answers = each.over_baseline, {True: "yes", False: "no", None: "-"}
    word = "better" if gap.above_zero else "worse" if gap.below_zero else "no clear difference"
    return (
        each.method_id,
        "-" if each.cpu_ms_per_step is None else f"{each.cpu_ms_per_step:.2f}",
        answers[each.within_budget],
        answers[each.invariants_kept],
        "is the baseline" if each.method_id == baseline else f"{word}: {percent(gap)}",
        "; ".join(each.works_at) or "none",
    )


def _table(header: str, rows: Iterable[Sequence[str]]) -> str:
    columns = header.split("|")
    lines = [columns, ["---"] * len(columns), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    """Escape Markdown in a user's text. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*|<>\[\]&~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
