"""The built-in checks, and the contract, run on a case."""

from collections.abc import Callable, Collection, Iterable, Iterator

import msgspec

from covey._checks import calls, coordination, expectations
from covey._checks.contract import Contract, Violation
from covey._checks.subject import Finding, Memory, Subject, Toolbox, has_failed
from covey._errors import UsageError, suggest
from covey._trace.cases import AgentCase, ToolSpec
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
    "false_success": calls.false_success,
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
    """It is quickest when the mutants of one case come one after another."""

    def __init__(
        self,
        tools: Iterable[ToolSpec] = (),
        contract: Contract | None = None,
        skip: Collection[str] = (),
    ) -> None:
        optional = [name for name in CHECK_NAMES if name != "graph"]
        for name in skip:
            if name not in optional:
                raise UsageError(f'There is no check "{name}" to skip. {suggest(name, optional)}')
        self.names = tuple(name for name in CHECK_NAMES if name not in skip)
        self._tools = Toolbox({tool.name: tool for tool in tools})
        self._contract = contract
        self._memory, self._case_id = Memory(self._tools), ""

    def violations(self, case: AgentCase) -> Iterator[Violation]:
        """Lazily, so that a caller who needs only the first pays for no more."""
        if case.case_id != self._case_id:
            self._memory, self._case_id = Memory(self._tools), case.case_id
        run = Subject(case, self._tools, self._memory)
        for name in self.names:
            if name == "contract":
                yield from self._broken_rules(run)
                continue
            for message, event_id in (_CHECKS.get(name) or _GOLDEN[name])(run):
                yield Violation(name, message, event_id)
                if name == "graph":  # the other checks would be guessing
                    return

    def _broken_rules(self, run: Subject) -> Iterator[Violation]:
        contract = self._contract or _recorded_contract(run.case)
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
        if event.tool_call and event.status != "failed" and has_failed(event)
        else event
        for event in run.events
    )
    return contract.check(Trace(events), completed=run.status == "completed")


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
