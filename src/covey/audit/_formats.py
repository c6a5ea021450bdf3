"""A report for people, for CI's test view (JUnit) and for code scanning (SARIF)."""

from collections.abc import Iterator

import msgspec

from covey._checks.junit import JUnitCase, junit_xml
from covey.audit._json import pretty
from covey.audit._report import Mutation, Report
from covey.audit._sarif import Sarif
from covey.audit._suite import Suite, place_of

_SURVIVORS_SHOWN = 10
_LEVELS = {"critical": "error", "high": "error", "medium": "warning", "low": "note"}


def headline(report: Report) -> str:
    """The kill rate and the false alarms, in one line."""
    summary, alarms = report.summary, report.false_alarms
    rate = f"{summary.kill_rate:.1%}"
    if summary.judged < summary.mutants:
        rate += f" of the {summary.judged:,} that count"
    if interval := summary.kill_rate_interval:
        low, high = interval
        rate += f"; 95% interval {low:.1%} to {high:.1%}, sampled from {report.scope.population:,}"
    return (
        f"Killed {summary.killed:,} of {summary.mutants:,} mutants ({rate}). False alarms: "
        f"{len(alarms.rejected):,} of {alarms.variants:,} ({summary.false_alarm_rate:.1%})."
    )


def lines(report: Report) -> Iterator[tuple[str, str | None]]:
    """Each line, and its style."""
    summary = report.summary
    yield headline(report), "bold"
    yield (
        f"Cases: {summary.cases:,}. Survived: {summary.survived:,} (critical "
        f"{summary.critical_survivors:,}, equivalent {summary.excused - summary.waived:,}, waived "
        f"{summary.waived:,}). Errors: {summary.errors:,}.",
        None,
    )
    if report.provenance["adapter"] == "built-in":
        yield "Evaluator: the built-in checks, because no other was named.", None
    for what, declared in (("Tools", report.tools), ("Agents", report.agents)):
        if declared and declared.changed_since_baseline:
            yield f"{what} changed: {', '.join(declared.changed_since_baseline)}", None
    for category, remedies in report.advice.items():
        tally = report.coverage.by_category[category]
        missed = tally.survived - tally.excused
        yield f"\n{category}: {missed:,} of {tally.mutants:,} survived. To catch them:", "bold"
        yield from ((f"  {remedy}", None) for remedy in remedies)
    survivors = sorted(
        (m for m in report.mutations if m.missed), key=lambda m: m.severity != "critical"
    )
    if survivors:
        yield "\nSurvivors:", "bold"
        for mutation in survivors[:_SURVIVORS_SHOWN]:
            yield f"  {mutation.severity}: {mutation.mutant_id}{_where(mutation)}", None
        if survivors[_SURVIVORS_SHOWN:]:
            yield f"  and {len(survivors) - _SURVIVORS_SHOWN:,} more in the report", None
    yield "", None
    yield from ((f"warning: {warning}", "yellow") for warning in report.warnings)
    yield ("The gate passes.", "green") if report.passed else ("The gate fails:", "red")
    yield from ((f"  {failure}", "red") for failure in report.gate.failures)


def _where(mutation: Mutation) -> str:
    places = {"agent": mutation.agent_id, "target": mutation.target_agent_id}
    places["tool"] = mutation.tool_name
    named = ", ".join(f"{what} {name}" for what, name in places.items() if name)
    return f" ({named})" if named else ""


def _excuse(mutation: Mutation) -> str:
    return mutation.waiver or "It is equivalent to the original."


def json_file(report: Report) -> bytes:
    """The report file. Each mutant is on one line, which suits grep and diff, and is faster."""
    head = pretty(msgspec.structs.replace(report, mutations=[])).removesuffix(b"]\n}\n")
    mutations = b",\n    ".join(map(msgspec.json.encode, report.mutations))
    return b"%b\n    %b\n  ]\n}\n" % (head, mutations)


def junit(report: Report) -> bytes:
    """A test for each mutant, and one for the gate."""

    def case(mutation: Mutation) -> JUnitCase:
        names = f"covey.audit.{mutation.operator}", mutation.mutant_id
        details = mutation.severity + _where(mutation)
        if mutation.status == "error":
            message = f"The evaluator could not judge: {', '.join(mutation.evaluation_errors)}"
            return JUnitCase(*names, "error", message, details)
        if mutation.missed:
            return JUnitCase(*names, "failure", f"Not noticed: {mutation.description}", details)
        if mutation.status == "survived":
            return JUnitCase(*names, "skipped", _excuse(mutation))
        return JUnitCase(*names)

    reasons = "; ".join(report.gate.failures)
    gate = JUnitCase("covey.audit", "gate", "passed" if report.passed else "failure", reasons)
    return junit_xml("covey audit", [*map(case, report.mutations), gate])


def sarif(report: Report, suite: Suite) -> bytes:
    """A result for each mutant that was not killed, at the line of its event in the suite."""
    log = Sarif()
    for each in report.mutations:
        if each.status != "killed":
            fate = "The evaluator gave an error on" if each.status == "error" else "Not noticed:"
            text = f"{fate} {each.mutant_id}{_where(each)}. {each.description}."
            place = place_of(suite, each.source_case_id, each.event_id or _call_number(each))
            level = _LEVELS[each.severity]
            result = log.add(each.operator, each.description, level, text, each.mutant_id, place)
            result["partialFingerprints"] = {"mutantId/v1": each.stable_id or each.mutant_id}
            if each.status == "survived" and not each.missed:
                result["suppressions"] = [{"kind": "external", "justification": _excuse(each)}]
    first = place_of(suite, suite.cases[0].case_id)
    for number, failure in enumerate(report.gate.failures, 1):
        name, top = f"gate-{number}", first and first._replace(line=1)
        result = log.add("gate", "The audit's gate fails", "error", failure, name, top)
        result["partialFingerprints"] = {"mutantId/v1": name}
    return log.content()


def _call_number(mutation: Mutation) -> str | None:
    """In a case with no events, a mutant's id has the index of its call."""
    site = mutation.mutant_id.removeprefix(f"{mutation.source_case_id}:{mutation.operator}:")
    return site.partition("-")[0] if mutation.tool_name else None
