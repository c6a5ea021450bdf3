"""Whether an audit passes. One that tested nothing fails."""

from collections.abc import Iterator, Sequence

from covey._trace.cases import AgentCase, run_status
from covey.audit._plan import EXACT_COPY
from covey.audit._report import Report


def failures(
    report: Report, nothing_changed: bool, maximum_errors: int, maximum_false_alarm_rate: float
) -> Iterator[str]:
    """Each reason for which the gate fails."""
    policy, summary = report.policy, report.summary
    if originals := report.baseline_issues:
        named = [
            f"{each.case_id} ({', '.join(each.failed_metrics + each.errors)})" for each in originals
        ]
        yield f"the evaluator does not pass the original of {_some(named)}"
    if not summary.mutants and not nothing_changed:
        why = f'no operator of the profile "{report.scope.profile}" applies'
        if not report.scope.mutation_case_ids:
            why = "no case calls a changed tool, and the baseline has none of this suite's mutants"
        yield f"there are no mutants: {why}"
    if summary.errors > maximum_errors:
        yield f"{summary.errors} of {summary.mutants} mutants ended in an evaluator error"
    elif summary.mutants and not summary.judged:
        yield "no mutant counts towards the kill rate: each one is waived, equivalent or an error"
    if summary.judged and summary.killed / summary.judged < policy.minimum_kill_rate:
        yield (
            f"the kill rate is {summary.kill_rate:.1%} ({summary.killed} of {summary.judged}), "
            f"below {policy.minimum_kill_rate:.1%}"
        )
    if policy.fail_on_critical_survivor and summary.critical_survivors:
        yield f"critical mutants survived: {summary.critical_survivors}"
    if copies := [r.case_id for r in report.false_alarms.rejected if r.variant == EXACT_COPY]:
        if not {*copies} <= {each.case_id for each in originals}:
            yield f"the evaluator rejects an exact copy of {_some(copies)}, so kills prove nothing"
    if summary.false_alarm_rate > maximum_false_alarm_rate:
        rate = summary.false_alarm_rate
        yield f"the false-alarm rate is {rate:.1%}, above {maximum_false_alarm_rate:.1%}"
    for what, declared in (("tools", report.tools), ("agents", report.agents)):
        if declared and declared.untested and policy.fail_on_untested_tools:
            yield f"no case uses these {what}: {_some(declared.untested)}"
        if declared and declared.contract_issues and policy.fail_on_tool_contract_issues:
            issues = list(dict.fromkeys(map(str, declared.contract_issues)))
            yield f"cases break the suite's declarations of {what}: {_some(issues)}"
    if policy.fail_on_regression and report.regressions.regressed:
        yield f"killed in the baseline, but not now: {_some(report.regressions.regressed)}"


def warnings(
    report: Report,
    cases: Sequence[AgentCase],
    unused_waivers: Sequence[str],
    nothing_changed: bool,
    never_tried: int,
) -> Iterator[str]:
    """What the reader should know of an audit, though it does not fail the gate."""
    if ended := [f"{c.case_id} ({run_status(c)})" for c in cases if run_status(c) != "completed"]:
        yield f"an audit needs good runs, and these did not complete: {_some(ended)}"
    if nothing_changed:
        yield "no case calls a tool that changed since the baseline, so no mutant was tried"
    if never_tried:
        yield f"{never_tried} mutants are not in the baseline and were not tried. Run a full audit"
    if gone := report.regressions.removed:
        yield f"{len(gone)} of the baseline's mutants are not in this suite: {_some(gone)}"
    if rejected := report.false_alarms.rejected:
        kinds = sorted({each.variant for each in rejected})
        yield f"the evaluator rejects harmless variants of good runs: {_some(kinds)}"
    if split := report.disagreements:
        yield f"the evaluator disagreed with itself on {len(split)} cases: {_some(split)}"
    interval, least = report.summary.kill_rate_interval, report.policy.minimum_kill_rate
    if interval and interval[0] < least <= interval[1]:
        yield f"the sample is too small to tell whether the kill rate reaches {least:.1%}"
    if unused_waivers:
        yield f"these waivers match no survivor: {_some(unused_waivers)}"


def _some(names: Sequence[str]) -> str:
    more = f"; and {len(names) - 3} more" if len(names) > 3 else ""
    return "; ".join(names[:3]) + more
