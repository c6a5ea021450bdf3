"""The verdict of `covey check`: for each run, what was found and what was covered."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec

from covey._checks import reference
from covey._checks.builtin import Checker
from covey._checks.checked_run import CheckedRun, call_in
from covey._checks.contract import Contract, Violation
from covey._checks.coverage import Gap, RuleCoverage
from covey._checks.reference import Effects, Reference
from covey._errors import UsageError, nearest
from covey._trace.cases import SESSION, AgentCase
from covey._trace.graph import canonical
from covey._trace.json_file import Place
from covey.audit._suite import Suite, place_of

# These still fail a run that has a reference. What the other checks find is then only a note.
_CHECKED_BESIDE_A_REFERENCE = ("contract", "graph", "outcome")
_EVERY_TASK = b""
_NO_EFFECTS = Gap(
    "no run or reference called, or was offered, a tool that is named as side-effecting",
    "correct the names given to --side-effecting",
)


class Finding(msgspec.Struct):
    """A violation with its place: the line of its event or, if it has none, of its case."""

    check: str
    message: str
    event_id: str | None
    file: str | None
    line: int | None

    def __str__(self) -> str:
        return f"{self.check}: {self.message}"


class CaseVerdict(msgspec.Struct, kw_only=True):
    """The result for one run.

    Attributes:
        status: How the run ended.
        notes: What the built-in checks found that does not fail the run, since it has a reference.
        reference: The nearest reference, if the run had any.
    """

    source: str
    line: int | None
    case_id: str
    session: str | None
    status: str
    passed: bool
    turns: int
    agents: list[str]
    calls: int
    violations: list[Finding]
    notes: list[Finding]
    reference: str | None
    coverage: list[RuleCoverage]

    @property
    def unchecked(self) -> list[RuleCoverage]:
        """The rules that could not be checked in full."""
        return [rule for rule in self.coverage if rule.state == "unchecked"]


class Read(msgspec.Struct):
    """What was read. `ignored_spans` are in traces with no agent, tool or model."""

    files: int = 0
    spans: int = 0
    ignored_spans: int = 0
    runs: int = 0
    agents: int = 0
    calls: int = 0
    references: int = 0


class Verdict(msgspec.Struct):
    """The result for all runs.

    `unknown_tools` has a sentence for each named tool that no run called or was offered.
    """

    passed: bool
    strict: bool
    read: Read
    unknown_tools: list[str]
    cases: list[CaseVerdict]


def judge(
    suites: Sequence[Suite],
    *,
    references: Sequence[Suite] = (),
    match: str | None = None,
    side_effecting: Collection[str] = (),
    skip: Collection[str] = (),
    strict: bool = False,
) -> Verdict:
    """Check every case of `suites`.

    Args:
        suites: The runs to judge, each with its contract.
        references: Good runs to compare them with.
        match: The metadata key that pairs a run with its references, or "none" for all of them.
            Left out, they are paired by their input.
        side_effecting: Tools that have side effects, beside those that any suite declares.
        skip: Built-in checks to leave out.
        strict: Fail what could not be checked, and a named tool that no run knows.

    Returns:
        The verdict, with the cases in the order of `suites`.

    Raises:
        UsageError: There are references, and no way to compare a run with them.
    """
    everything = [*suites, *references]
    effects = set(side_effecting)
    if references:
        effects.update(t.name for suite in everything for t in suite.tools if t.side_effecting)
        if not effects:
            raise UsageError(
                "--reference compares side effects, and no tool is known to have any. Name each "
                "with --side-effecting TOOL."
            )
    good = _by_task(references, effects, match)
    # If every name is mistyped, no run has any side effect, and all would match their references.
    comparable = not references or len(list(_unknown_tools(everything, effects, ()))) < len(effects)
    cases = []
    for suite in suites:
        checker = Checker(suite.tools, suite.contract, skip, side_effecting=effects)
        for case in suite.cases:
            paired: list[Reference] | Gap | None = None
            if references:
                paired = good.get(_task_of(case, match)) or _unpaired(case, match)
            cases.append(
                _judge_case(suite, checker, case, paired if comparable else _NO_EFFECTS, strict)
            )
    contracts = [suite.contract for suite in suites if suite.contract]
    unknown = list(_unknown_tools(everything, side_effecting, contracts))
    read = Read(
        runs=len(cases),
        agents=len({name for case in cases for name in case.agents}),
        calls=sum(case.calls for case in cases),
        references=sum(len(suite.cases) for suite in references),
    )
    passed = all(case.passed for case in cases) and not (strict and unknown)
    return Verdict(passed, strict, read, unknown, cases)


def _judge_case(
    suite: Suite,
    checker: Checker,
    case: AgentCase,
    paired: list[Reference] | Gap | None,
    strict: bool,
) -> CaseVerdict:
    run = checker.prepare(case)
    found, coverage = list(checker.violations_of(run)), checker.coverage_of(run)
    notes: list[Violation] = []
    closest = None
    if isinstance(paired, list):
        comparison = reference.compare(run, paired)
        closest, said = comparison.nearest, {v.message for v in comparison.violations}
        notes = [
            v for v in found if v.check not in _CHECKED_BESIDE_A_REFERENCE and v.message not in said
        ]
        found = [
            *(v for v in found if v.check in _CHECKED_BESIDE_A_REFERENCE),
            *comparison.violations,
        ]
        coverage = [
            *(rule for rule in coverage if rule.check in _CHECKED_BESIDE_A_REFERENCE),
            comparison.coverage,
        ]
    elif paired is not None:
        coverage.append(RuleCoverage(reference.CHECK, "unchecked", (paired,)))

    def placed(violation: Violation) -> Finding:
        place = place_of(suite, case.case_id, violation.event_id)
        return Finding(violation.check, violation.message, violation.event_id, *_plain(place))

    file, line = _plain(place_of(suite, case.case_id))
    session = case.metadata.get(SESSION)
    return CaseVerdict(
        source=file or "the store",
        line=line,
        case_id=case.case_id,
        session=None if session is None else str(session),
        status=run.status,
        passed=not found and not (strict and any(rule.gaps for rule in coverage)),
        turns=len(run.earlier_answers) + 1,
        agents=[agent.agent_id for agent in case.agents] or ["the agent"],
        calls=len(run.calls),
        violations=list(map(placed, found)),
        notes=list(map(placed, notes)),
        reference=closest,
        coverage=coverage,
    )


def _plain(place: Place | None) -> tuple[str | None, int | None]:
    return (str(place.file), place.line) if place else (None, None)


def _by_task(
    references: Sequence[Suite], effects: set[str], match: str | None
) -> dict[bytes | None, list[Reference]]:
    """Group the references by task. Those with identical side effects count once."""
    tasks: defaultdict[bytes | None, dict[object, Reference]] = defaultdict(dict)
    for suite in references:
        checker = Checker(suite.tools, side_effecting=effects)
        for case in suite.cases:
            if (task := _task_of(case, match)) is not None:
                made = Effects(checker.prepare(case))
                name = f'"{case.case_id}" ({place_of(suite, case.case_id)})'
                same = (*made.keys, made.completed, *made.gaps)
                tasks[task].setdefault(same, Reference(name, made))
    if references and not tasks:
        what = "has its input recorded" if match is None else f'has the attribute "{match}"'
        raise UsageError(
            f"No reference {what}, so none can be paired with a run. Use --match with an "
            "attribute that they have, or --match none."
        )
    return {task: list(distinct.values()) for task, distinct in tasks.items()}


def _task_of(case: AgentCase, match: str | None) -> bytes | None:
    if match == "none":
        return _EVERY_TASK
    if match is None:
        return " ".join(case.input.split()).encode() or None
    value = (
        case.case_id if match == "case_id" else case.metadata.get(match.removeprefix("metadata."))
    )
    value = case.metadata.get(match, value)
    # One format keeps 7 as a number, and another as text.
    return None if value is None else value.encode() if isinstance(value, str) else canonical(value)


def _unpaired(case: AgentCase, match: str | None) -> Gap:
    what = "input" if match is None else f'attribute "{match}"'
    reason = f"no reference has the same {what}"
    if _task_of(case, match) is None:
        reason = f"the run's {what} was not recorded"
    return Gap(reason, "add a good run of this task, or pair runs with --match ATTRIBUTE")


def _unknown_tools(
    suites: Sequence[Suite], side_effecting: Iterable[str], contracts: Iterable[Contract]
) -> Iterator[str]:
    named = dict.fromkeys(side_effecting, "--side-effecting")
    for contract in contracts:
        ordered = (tool for rule in contract.order for tool in (rule.before, rule.after))
        for tool in (*contract.required, *ordered, *contract.at_most_once):
            named.setdefault(tool, "The contract")
    known = {tool.name for suite in suites for tool in suite.tools}
    if named.keys() - known:
        runs = (Checker().prepare(case) for suite in suites for case in suite.cases)
        known.update(name for run in runs for name in _called(run))
    for tool, who in named.items():
        if tool not in known:
            hint = f' Did you mean "{close}"?' if (close := nearest(tool, known)) else ""
            yield f'{who} names the tool "{tool}", which no run called or was offered.{hint}'


def _called(run: CheckedRun) -> set[str]:
    return {call_in(event).name for event in run.calls}
