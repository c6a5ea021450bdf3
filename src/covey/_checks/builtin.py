"""The built-in checks, and the contract, run on a case."""

from collections.abc import Callable, Collection, Iterable, Iterator

import msgspec

from covey._checks import calls, coordination, coverage, expectations, false_success
from covey._checks.checked_run import CheckedRun, DeclaredTools, EventCache, Finding
from covey._checks.contract import Contract, Violation
from covey._errors import UsageError, suggest
from covey._trace.cases import CALLS_UNKNOWN, CONTRACT, VIOLATIONS, AgentCase, ToolSpec
from covey._trace.graph import Trace


def _graph(run: CheckedRun) -> Iterator[Finding]:
    if len(run.graph.ordered) < len(run.events):
        yield "a dependency is unknown or circular", None


# An audit stops at the first check that fires, so the cheapest come first. Comparisons with
# expected events come last, because they say least about what went wrong.
_CHECKS: dict[str, Callable[[CheckedRun], Iterator[Finding]]] = {
    "answer": expectations.answer,
    "outcome": expectations.outcome,
    "authorization": calls.authorization,
    "schemas": calls.schemas,
    "side_effects": calls.side_effects,
    "graph": _graph,
    "false_success": false_success.false_success,
    "delegations": coordination.delegations,
    "causality": coordination.causality,
    "joins": coordination.joins,
    "revisions": coordination.revisions,
    "loops": coordination.loops,
}
_GOLDEN = {
    "expected_tools": expectations.expected_tools,
    "expected_events": expectations.expected_events,
}
CHECK_NAMES = (*_CHECKS, "contract", *_GOLDEN)


class Checker:
    """Runs the checks. It caches work by case, so give it one case's mutants in a row.

    Args:
        tools: The declared tools.
        contract: Takes the place of the one that a case records.
        skip: The names of checks to leave out.
        side_effecting: More tools that have side effects, declared or not.

    Raises:
        UsageError: `skip` names no check.
    """

    def __init__(
        self,
        tools: Iterable[ToolSpec] = (),
        contract: Contract | None = None,
        skip: Collection[str] = (),
        *,
        side_effecting: Iterable[str] = (),
    ) -> None:
        optional = [name for name in CHECK_NAMES if name != "graph"]
        for name in skip:
            if name not in optional:
                raise UsageError(f'There is no check "{name}" to skip. {suggest(name, optional)}')
        self.names = tuple(name for name in CHECK_NAMES if name not in skip)
        self._tools = DeclaredTools({tool.name: tool for tool in tools}, side_effecting)
        self._contract = contract
        self._cache, self._case_id = EventCache(self._tools), ""

    def violations(self, case: AgentCase) -> Iterator[Violation]:
        """What is wrong with `case`. It is lazy, so a caller can stop at the first."""
        return self.violations_of(self.prepare(case))

    def prepare(self, case: AgentCase) -> CheckedRun:
        """Wrap `case` for the methods below, so that they share the work of analysing it."""
        if case.case_id != self._case_id:
            self._cache, self._case_id = EventCache(self._tools), case.case_id
        return CheckedRun(case, self._tools, self._cache)

    def contract_for(self, case: AgentCase) -> Contract | None:
        """The contract that `case` is held to."""
        return self._contract or _recorded_contract(case)

    def coverage_of(self, run: CheckedRun) -> list[coverage.RuleCoverage]:
        """For each check, whether it could be made on this run."""
        contract = self.contract_for(run.case)
        return [
            coverage.of_rule(name, run, contract)
            if name in self.names
            else coverage.RuleCoverage(name, "skipped")
            for name in CHECK_NAMES
        ]

    def violations_of(self, run: CheckedRun) -> Iterator[Violation]:
        """Like `violations`, for a run from `prepare`."""
        for name in self.names:
            for violation in self.found_by(name, run):
                yield violation
                if name == "graph":  # the other checks would be guessing
                    return

    def found_by(self, name: str, run: CheckedRun) -> Iterator[Violation]:
        """What the check called `name` finds in `run`, whose graph is known to be sound."""
        if name == "contract":
            yield from self._broken_rules(run)
            return
        for message, event_id in (_CHECKS.get(name) or _GOLDEN[name])(run):
            yield Violation(name, message, event_id)

    def _broken_rules(self, run: CheckedRun) -> Iterator[Violation]:
        contract = self.contract_for(run.case)
        # A suite file cannot hold a contract's functions, so report what they found during the run.
        unseen = [] if self._contract else _recorded_violations(run.case)
        for broken in _contract_violations(contract, run) if contract else ():
            unseen = [name for name in unseen if name != broken.check]
            yield Violation("contract", str(broken), broken.event_id)
        for name in unseen:
            yield Violation("contract", f"{name}: it was broken when the run was made")


def _contract_violations(contract: Contract, run: CheckedRun) -> list[Violation]:
    events = tuple(
        msgspec.structs.replace(event, payload={"status": "failed"})
        if event.tool_call and event.status != "failed" and run.has_failed(event)
        else event
        for event in run.events
    )
    # A required call cannot be missed in a trace that does not show calls.
    whole = run.status == "completed" and not run.case.metadata.get(CALLS_UNKNOWN)
    return contract.check(Trace(events), completed=whole)


def _recorded_violations(case: AgentCase) -> list[str]:
    names = case.metadata.get(VIOLATIONS, [])
    if not isinstance(names, list):
        raise UsageError(f'case "{case.case_id}": metadata.covey_violations must be a list.')
    return names


def _recorded_contract(case: AgentCase) -> Contract | None:
    rules = case.metadata.get(CONTRACT)
    try:
        return None if rules is None else Contract(**rules)
    except (TypeError, UsageError) as error:
        raise UsageError(f'case "{case.case_id}": metadata.covey_contract: {error}') from None
