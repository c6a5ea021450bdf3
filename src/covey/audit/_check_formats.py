"""The verdict of `covey check` for people, for CI's test view (JUnit) and for code scanning."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from covey._checks.coverage import Gap
from covey._checks.junit import JUnitCase, junit_xml
from covey._trace.json_file import Place
from covey._words import counted
from covey.audit._checking import CaseVerdict, Finding, Verdict
from covey.audit._sarif import Sarif

_CASES_NAMED = 3
_RULES = {
    "answer": "The answer is the expected one",
    "outcome": "The final state is the expected one",
    "authorization": "An agent calls only the tools that it was given",
    "schemas": "Arguments fit the tool's schema",
    "side_effects": "No side effect is made twice",
    "graph": "Every dependency is known, and none is circular",
    "false_success": "The run recovers from a failure, or the answer admits it",
    "delegations": "Each task has one result, from the agent that was asked",
    "causality": "An agent waits to be asked",
    "joins": "Every result is waited for",
    "revisions": "Revisions of shared state rise",
    "loops": "No request is repeated in a loop",
    "contract": "The contract is kept",
    "expected_tools": "The calls are the expected ones",
    "expected_events": "The events are the expected ones",
    "reference": "The side effects are those of a good run",
}


def what_was_read(verdict: Verdict) -> str:
    """One sentence on the runs, agents and calls that the verdict rests on."""
    read = verdict.read
    text = (
        f"Read {counted(read.runs, 'run')}, {counted(read.agents, 'agent')} and "
        f"{counted(read.calls, 'call')}"
    )
    if read.files:
        text += f" from {counted(read.files, 'file')}"
    if read.references:
        text += f", and {counted(read.references, 'reference')}"
    if read.ignored_spans:
        text += f". Left out {counted(read.ignored_spans, 'span')} of traces with no agent in them"
    return f"{text}."


def states_by_rule(verdict: Verdict) -> dict[str, Counter[str]]:
    """For each rule, on how many runs it was checked, unchecked, not applicable or skipped."""
    states: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in verdict.cases:
        for rule in case.coverage:
            states[rule.check][rule.state] += 1
    return states


def cases_by_gap(verdict: Verdict) -> dict[tuple[str, Gap], list[CaseVerdict]]:
    """Each rule and gap, with the runs that have it."""
    cases = defaultdict(list)
    for case in verdict.cases:
        for rule in case.unchecked:
            for gap in rule.gaps:
                cases[rule.check, gap].append(case)
    return cases


def lines(verdict: Verdict) -> Iterator[tuple[str, str | None]]:
    """Each line for the terminal, and its style."""
    for case in verdict.cases:
        yield from _case_lines(case)
    yield what_was_read(verdict), None
    yield from ((line, None) for line in _coverage_lines(verdict))
    for (check, gap), cases in cases_by_gap(verdict).items():
        where = ""
        if len(verdict.cases) > 1:
            named = ", ".join(f'"{case.case_id}"' for case in cases[:_CASES_NAMED])
            more = ", ..." if cases[_CASES_NAMED:] else ""
            where = f" in {counted(len(cases), 'run')} ({named}{more})"
        yield f"{check} could not be checked{where}: {gap.reason}.", "yellow"
        yield f"  To check it, {gap.fix}.", None
    yield from ((sentence, "yellow") for sentence in verdict.unknown_tools)
    passed = [case for case in verdict.cases if case.passed]
    summary, style = f"Cases that pass: {len(passed)} of {len(verdict.cases)}.", "green"
    if partly := sum(bool(case.unchecked) for case in passed):
        summary += f" Not fully checked: {partly} of those, which --strict would fail."
        style = "yellow"
    if verdict.strict and not verdict.passed and not any(c.violations for c in verdict.cases):
        summary += " Under --strict, what could not be checked fails."
    yield summary, style if verdict.passed else "red"


def _case_lines(case: CaseVerdict) -> Iterator[tuple[str, str | None]]:
    ended = "" if case.status == "completed" else f" is a run that did not complete ({case.status})"
    if not (case.violations or case.notes or ended):
        return
    turns = (
        f', {case.turns} turns of session "{case.session}"'
        if case.turns > 1 and case.session
        else ""
    )
    yield f'{case.source}: case "{case.case_id}"{turns}{ended}', "bold"
    if any(finding.check == "reference" for finding in case.violations):
        yield f"  The nearest reference is {case.reference}.", None
    yield from ((f"  {_described(finding, case)}", None) for finding in case.violations)
    yield from ((f"  note: {_described(finding, case)}", "yellow") for finding in case.notes)


def _described(finding: Finding, case: CaseVerdict) -> str:
    if finding.event_id is None:
        return str(finding)
    file = "line " if finding.file == case.source else f"{finding.file}:"
    return f"{finding} [{finding.event_id}]" + (f" ({file}{finding.line})" if finding.line else "")


def _coverage_lines(verdict: Verdict) -> Iterator[str]:
    checked, idle, skipped = [], [], []
    for name, states in states_by_rule(verdict).items():
        if count := states["checked"]:
            checked.append(
                name if count == len(verdict.cases) else f"{name} ({counted(count, 'run')})"
            )
        elif states["skipped"]:
            skipped.append(name)
        elif not states["unchecked"]:
            idle.append(name)
    for label, names in (("Checked", checked), ("Nothing to check", idle), ("Skipped", skipped)):
        if names:
            yield f"{label}: {', '.join(names)}."


def junit(verdict: Verdict) -> bytes:
    """A test for each run, and one more for each rule that could not be checked on it."""
    tests = []
    for case in verdict.cases:
        details = [_described(finding, case) for finding in case.violations]
        if details and case.reference:
            details.append(f"The nearest reference is {case.reference}.")
        test = JUnitCase(case.source, case.case_id)
        if details:
            test = test._replace(outcome="failure", message=details[0], details="\n".join(details))
        tests.append(test)
        for rule in case.unchecked:
            reasons = " ".join(f"{gap.explain(rule.check)}." for gap in rule.gaps)
            name = f"{case.case_id}: {rule.check}"
            tests.append(
                JUnitCase(case.source, name, "failure" if verdict.strict else "skipped", reasons)
            )
    if verdict.unknown_tools:
        reasons = " ".join(verdict.unknown_tools)
        tests.append(
            JUnitCase(
                "covey.check", "named tools", "failure" if verdict.strict else "skipped", reasons
            )
        )
    return junit_xml("covey check", tests)


def sarif(verdict: Verdict) -> bytes:
    """A result for each finding, at its line, and for each gap, at the first line of its run."""
    log, gap_level = Sarif(), "error" if verdict.strict else "warning"
    for case in verdict.cases:
        for level, findings in (("error", case.violations), ("note", case.notes)):
            for each in findings:
                name = "/".join(filter(None, (case.case_id, each.event_id)))
                text = each.message
                if each.check == "reference":
                    text += f". The nearest reference is {case.reference}."
                log.add(
                    each.check, _RULES[each.check], level, text, name, _place(each.file, each.line)
                )
        for rule in case.unchecked:
            for gap in rule.gaps:
                text, place = f"{gap.explain(rule.check)}.", _place(case.source, case.line)
                log.add(
                    "unchecked",
                    "The trace has what each rule needs",
                    gap_level,
                    text,
                    case.case_id,
                    place,
                )
    first = verdict.cases[0]
    for sentence in verdict.unknown_tools:
        place = _place(first.source, first.line)
        log.add(
            "unknown_tool",
            "Each named tool appears in some run",
            gap_level,
            sentence,
            "tools",
            place,
        )
    return log.content()


def _place(file: str | None, line: int | None) -> Place | None:
    return Place(Path(file), line) if file and line else None
