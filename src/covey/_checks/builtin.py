"""The built-in checks, and the contract, run on a case."""

from collections.abc import Callable, Collection, Iterable, Iterator

import msgspec

from covey._checks import calls, coordination, coverage, expectations, false_success
from covey._checks.contract import Contract, Violation
from covey._checks.subject import Finding, Memory, Subject, Toolbox
from covey._errors import UsageError, suggest
from covey._trace.cases import CALLS_UNKNOWN, AgentCase, ToolSpec
from covey._trace.graph import Trace


def _graph(run: Subject) -> Iterator[Finding]:
    if len(run.graph.ordered) < len(run.events):
        yield "a dependency is unknown or circular", None


# The cheapest come first, and comparisons with a golden run last: they say least about the fault.
_CHECKS: dict[str, Callable[[Subject], Iterator[Finding]]] = {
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
    """Runs the checks. It is quickest when the mutants of one case come one after another.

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
        self._tools = Toolbox({tool.name: tool for tool in tools}, side_effecting)
        self._contract = contract
        self._memory, self._case_id = Memory(self._tools), ""

    def violations(self, case: AgentCase) -> Iterator[Violation]:
        """What is wrong with `case`. Lazy, so that a caller can pay for the first alone."""
        return self.violations_of(self.subject(case))

    def subject(self, case: AgentCase) -> Subject:
        """`case` as the checks look at it, for a caller that asks several things of it."""
        if case.case_id != self._case_id:
            self._memory, self._case_id = Memory(self._tools), case.case_id
        return Subject(case, self._tools, self._memory)

    def contract_for(self, case: AgentCase) -> Contract | None:
        """The contract that `case` is held to."""
        return self._contract or _recorded_contract(case)

    def coverage_of(self, run: Subject) -> list[coverage.RuleCoverage]:
        """For each check, whether it could be made on this run."""
        contract = self.contract_for(run.case)
        return [
            coverage.of_rule(name, run, contract)
            if name in self.names
            else coverage.RuleCoverage(name, "skipped")
            for name in CHECK_NAMES
        ]

    def violations_of(self, run: Subject) -> Iterator[Violation]:
        """As `violations`, for what `subject` gave."""
        for name in self.names:
            for violation in self.found_by(name, run):
                yield violation
                if name == "graph":  # the other checks would be guessing
                    return

    def found_by(self, name: str, run: Subject) -> Iterator[Violation]:
        """What the check called `name` finds in `run`, whose graph is known to be sound."""
        if name == "contract":
            yield from self._broken_rules(run)
            return
        for message, event_id in (_CHECKS.get(name) or _GOLDEN[name])(run):
            yield Violation(name, message, event_id)

    def _broken_rules(self, run: Subject) -> Iterator[Violation]:
        contract = self.contract_for(run.case)
        # With the contract's functions not at hand, what they found at the time stands.
        unseen = [] if self._contract else _broken_at_the_time(run.case)
        for broken in _broken_now(contract, run) if contract else ():
            unseen = [name for name in unseen if name != broken.check]
            yield Violation("contract", str(broken), broken.event_id)
        for name in unseen:
            yield Violation("contract", f"{name}: it was broken when the run was made")


def _broken_now(contract: Contract, run: Subject) -> list[Violation]:
    events = tuple(
        msgspec.structs.replace(event, payload={"status": "failed"})
        if event.tool_call and event.status != "failed" and run.memory.failed.of([event])[0]
        else event
        for event in run.events
    )
    # A required call cannot be missed in a trace that does not show calls.
    whole = run.status == "completed" and not run.case.metadata.get(CALLS_UNKNOWN)
    return contract.check(Trace(events), completed=whole)


def _broken_at_the_time(case: AgentCase) -> list[str]:
    names = case.metadata.get("covey_violations", [])
    if not isinstance(names, list):
        raise UsageError(f'case "{case.case_id}": metadata.covey_violations must be a list.')
    return names


def _recorded_contract(case: AgentCase) -> Contract | None:
    rules = case.metadata.get("covey_contract")
    try:
        return None if rules is None else Contract(**rules)
    except (TypeError, UsageError) as error:
        raise UsageError(f'case "{case.case_id}": metadata.covey_contract: {error}') from None
