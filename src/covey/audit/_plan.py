"""What an evaluator will be shown: the originals, their mutants, and harmless variants."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._errors import require_choice
from covey._trace.cases import AgentCase, calls_of
from covey._trace.graph import canonical
from covey.audit._edits import Edit, Original, Site
from covey.audit._operators.table import OPERATORS, PROFILES, OperatorSpec
from covey.audit._plugins import Mutant, as_spec
from covey.audit._stable_ids import stable_names
from covey.audit._suite import Suite
from covey.audit._validation import require_distinct

EXACT_COPY = "exact_copy"


class Trial(msgspec.Struct, gc=False):
    """One case to judge: `original` with `edit` made."""

    name: str
    original: AgentCase
    edit: Edit

    @property
    def case(self) -> AgentCase:
        """The case as the evaluator sees it."""
        return self.edit.applied_to(self.original)


class PlannedMutant(Trial, gc=False):
    """A mutant. Its `name` is its id."""

    fault: OperatorSpec
    site: Site
    stable_id: str | None = None

    @property
    def key(self) -> str:
        """Its key in a baseline."""
        return self.stable_id or self.name


def operators_of(suite: Suite, profile: str) -> list[OperatorSpec]:
    """The operators of `profile`, then the suite's own.

    Raises:
        UsageError: There is no such profile, or two operators have one name.
    """
    require_choice("The mutation profile", profile, PROFILES)
    own = [as_spec(operator) for operator in suite.operators]
    require_distinct("operators", [fault.name for fault in (*OPERATORS, *own)])
    return [*PROFILES[profile], *own]


def plant(suite: Suite, faults: Sequence[OperatorSpec]) -> list[PlannedMutant]:
    """Every mutant that `faults` make of the cases of `suite`."""
    tools = {tool.name: tool for tool in suite.tools}
    planted: list[PlannedMutant] = []
    lasting = stable_names(suite.cases)
    for case in suite.cases:
        run, first = Original(case, tools), len(planted)
        planted += [
            PlannedMutant(
                f"{case.case_id}:{fault.name}:{'-'.join(site.parts)}", case, site.edit, fault, site
            )
            for fault in faults
            for site in fault.sites(run)
        ]
        if names := lasting.get(case.case_id):
            for mutant in planted[first:]:
                mutant.stable_id = names.of_mutant(mutant.fault.name, mutant.site)
    if len({mutant.name for mutant in planted}) < len(planted):
        # The parts ("a-b", "c") and ("a", "b-c") give the same id. Both get a hash, so that their
        # ids do not depend on the order of the cases.
        counts = Counter(mutant.name for mutant in planted)
        for mutant in planted:
            if counts[mutant.name] > 1:
                parts = canonical([mutant.original.case_id, mutant.site.parts])
                mutant.name += f"~{hashlib.sha256(parts).hexdigest()[:8]}"
    return planted


def mutants(suite: Suite, *, profile: str = "current") -> Iterator[Mutant]:
    """List the mutants that an audit would try.

    Args:
        suite: Good runs.
        profile: Which of the built-in operators to use.

    Returns:
        Every mutant, with its case.

    Raises:
        UsageError: There is no such profile.
    """
    for each in plant(suite, operators_of(suite, profile)):
        yield Mutant(
            mutant_id=each.name,
            case=each.case,
            operator=each.fault.name,
            category=each.fault.category,
            description=each.fault.description,
            severity=each.site.severity or each.fault.severity,
            source_case_id=each.original.case_id,
            tool_name=each.site.tool,
            equivalent=each.site.equivalent,
        )


def sample_of(planted: list[PlannedMutant], size: int, seed: int) -> list[PlannedMutant]:
    """Sample by a hash of the id, so that adding a case leaves most of the sample as it was."""

    def rank(name: str) -> bytes:
        return hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()

    chosen = set(heapq.nsmallest(size, (mutant.key for mutant in planted), key=rank))
    return [mutant for mutant in planted if mutant.key in chosen]


def harmless_variants(cases: Iterable[AgentCase]) -> Iterator[Trial]:
    """Copies of each case that an evaluator should pass, named by their kind."""
    for case in cases:
        yield Trial(EXACT_COPY, case, Edit())
        if len(case.events) > 1:
            yield Trial("events_reordered", case, Edit(fields={"events": case.events[::-1]}))
        if edit := _redundant_dependency(case):
            yield Trial("redundant_dependency", case, edit)
        if edit := _arguments_reordered(case):
            yield Trial("arguments_reordered", case, edit)


def _redundant_dependency(case: AgentCase) -> Edit | None:
    by_id = {event.event_id: event for event in case.events}
    for place, event in enumerate(case.events):
        for parent in event.depends_on:
            for earlier in by_id[parent].depends_on:
                if earlier not in event.depends_on:
                    return Edit({place: replace(event, depends_on=(*event.depends_on, earlier))})
    return None


def _arguments_reordered(case: AgentCase) -> Edit | None:
    calls = calls_of(case.events, case.tools_called)
    if all(len(call.input_parameters) < 2 for call in calls):
        return None
    run = Original(case, {})
    for call in run.calls:
        if len(arguments := call.record.input_parameters) > 1:
            backwards: dict[str, Any] = dict(reversed(arguments.items()))
            return run.with_call(call, replace(call.record, input_parameters=backwards))
    return None
