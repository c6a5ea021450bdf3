"""What would catch the survivors.

Every suggestion is first tried on a survivor, which it must catch, and on every good run, none of
which it may fail.
"""

import functools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from covey._checks.builtin import Checker
from covey._checks.checked_run import CheckedRun
from covey._checks.contract import Contract
from covey._trace.cases import AgentCase, calls_of
from covey._trace.graph import ancestors
from covey.audit._plan import PlannedMutant
from covey.audit._report import Mutation
from covey.audit._suite import Suite

# How many survivors of each operator to find advice for. A large case counts as several.
_TRIED_PER_OPERATOR = 3
_LINES_TRIED = 12


def advice_for(
    suite: Suite, planted: Sequence[PlannedMutant], mutations: Sequence[Mutation]
) -> dict[str, list[str]]:
    """By category, each remedy with the operators whose survivors it caught."""
    tried: Counter[str] = Counter()
    remedies: defaultdict[str, defaultdict[str, dict[str, None]]]
    remedies = defaultdict(lambda: defaultdict(dict))
    finder = _Finder(suite)
    for mutant, mutation in zip(planted, mutations, strict=True):
        if tried[mutation.operator] < _TRIED_PER_OPERATOR and mutation.missed:
            tried[mutation.operator] += 1 + len(mutant.original.events) // 100
            remedies[mutation.category][finder.remedy(mutant)][mutation.operator] = None
    return {
        category: [f"{remedy} ({', '.join(operators)})" for remedy, operators in found.items()]
        for category, found in sorted(remedies.items())
    }


class _Finder:
    """Finds a rule that would catch a survivor, and remembers which rules the good runs pass."""

    def __init__(self, suite: Suite) -> None:
        self._tools = suite.tools
        self._cases = suite.cases
        # By a check's name or a contract's line, whether every good run passes it.
        self._passes: dict[str, bool] = {}
        self._checker = Checker(suite.tools, suite.contract)

    @functools.cached_property
    def _good(self) -> list[CheckedRun]:
        return [self._checker.prepare(case) for case in self._cases]

    def _passes_good_runs(self, check: str) -> bool:
        if check not in self._passes:
            self._passes[check] = not any(
                any(self._checker.found_by(check, good)) for good in self._good
            )
        return self._passes[check]

    def remedy(self, mutant: PlannedMutant) -> str:
        """The most general rule that catches `mutant` and passes every good run."""
        original, case = mutant.original, mutant.case
        found = next(
            (v for v in self._checker.violations(case) if self._passes_good_runs(v.check)), None
        )
        if found and not found.check.startswith("expected_"):
            return f'the built-in check "{found.check}"'
        for line, contract in list(_contract_lines(mutant))[:_LINES_TRIED]:
            others = [name for name in self._checker.names if name not in ("contract", "graph")]
            checker = Checker(self._tools, contract, others)
            if any(checker.violations(case)):
                if line not in self._passes:
                    broken = (any(checker.found_by("contract", good)) for good in self._good)
                    self._passes[line] = not any(broken)
                if self._passes[line]:
                    return f"the contract line {line}"
        if found:
            return f'the built-in check "{found.check}"'
        return self._golden(original, case)

    def _golden(self, original: AgentCase, case: AgentCase) -> str:
        for field, value in (
            ("expected_output", original.actual_output),
            ("expected_events", original.events),
            ("expected_tools", original.tools_called),
        ):
            checks = (
                v.check for v in self._checker.violations(case.with_changes(**{field: value}))
            )
            if (field if field != "expected_output" else "answer") in checks:
                return f"{field} in the case, or a check of your own on these values"
        return "a check of your own, in Contract(checks=[...])"


def _contract_lines(mutant: PlannedMutant) -> Iterator[tuple[str, Contract]]:
    case, event = mutant.original, mutant.site.event
    tool = mutant.site.tool or (event.tool_call.name if event and event.tool_call else None)
    calls = calls_of(case.events, case.tools_called)
    if mutant.fault.name == "tool.order_reversed":
        calls, tool = calls[:-1], calls[-1].name
    if tool is None:
        return
    yield f"required = {_toml([tool])}", Contract(required=[tool])
    own = event.tool_call if event else next((c for c in calls if c.name == tool), None)
    arguments = sorted(own.input_parameters) if own else []
    key = tool if re.fullmatch(r"[\w-]+", tool, re.ASCII) else _toml(tool)
    once = Contract(at_most_once={tool: arguments})
    yield f"at_most_once = {{ {key} = {_toml(arguments)} }}", once
    if event:
        earlier = ancestors(event.depends_on, {each.event_id: each for each in case.events})
        before = {each.tool_call.name: each.tool_call for each in earlier if each.tool_call}
    else:
        before = {call.name: call for call in calls}
    for name, call in before.items():
        if name != tool:
            shared = [argument for argument in arguments if argument in call.input_parameters]
            rule: list[str | list[str]] = [name, tool, shared] if shared else [name, tool]
            yield f"order = {_toml([rule])}", Contract(order=[rule])


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
