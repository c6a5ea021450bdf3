"""A suite: good runs, the tools that they use, and the policy that an evaluator must meet."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from covey._checks.builtin import Checker
from covey._checks.contract import Contract, Violation
from covey._errors import UsageError, suggest
from covey._trace import cases as records
from covey._trace.cases import AgentCase, Record, ToolSpec
from covey._trace.json_file import Place
from covey.audit._plugins import Operator
from covey.audit._validation import require_distinct, validate
from covey.audit._wire import plain

T = TypeVar("T")

_log = logging.getLogger("covey")


class Policy(Record, frozen=True, kw_only=True):
    """What fails an audit. Each field matches a row of the gate's table in docs/audit.md."""

    minimum_kill_rate: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.8
    fail_on_critical_survivor: bool = True
    fail_on_untested_tools: bool = True
    fail_on_tool_contract_issues: bool = True
    fail_on_regression: bool = True


# One real run cannot be expected to use every tool and agent.
RECORDED_POLICY = Policy(fail_on_untested_tools=False)


class Suite:
    """Runs to check or audit, with their tools. Each part may be a dict, as in a suite file.

    Args:
        cases: The runs.
        tools: The tools that they may use.
        policy: What fails an audit's gate.
        contract: Rules to check, besides the built-in checks.
        operators: Your own kinds of fault, besides the built-in ones.
        evaluator: The evaluator to audit, if `audit` is given none.

    Raises:
        UsageError: There are no cases, or a part is not of its form.
    """

    def __init__(
        self,
        cases: Iterable[AgentCase | Mapping[str, Any]],
        *,
        tools: Iterable[ToolSpec | Mapping[str, Any]] = (),
        policy: Policy | Mapping[str, Any] | None = None,
        contract: Contract | None = None,
        operators: Iterable[Operator] = (),
        evaluator: Any = None,
    ) -> None:
        self.cases = tuple(_read(case, AgentCase, "case", n) for n, case in enumerate(cases, 1))
        self.tools = tuple(_read(tool, ToolSpec, "tool", n) for n, tool in enumerate(tools, 1))
        self.policy = as_record(policy or {}, Policy, "policy")
        self.contract = contract
        self.operators = tuple(operators)
        self.evaluator = evaluator
        self.schema_version = "2.0" if any(case.is_multi_agent for case in self.cases) else "1.0"
        if not self.cases:
            raise UsageError("the suite has no cases. Add at least one good run to cases.")
        if not isinstance(contract, Contract | None):
            raise UsageError(f"the contract is {contract!r:.80}, not a covey.Contract.")
        require_distinct("cases", [case.case_id for case in self.cases])
        require_distinct("tools", [tool.name for tool in self.tools])
        for case in self.cases:
            validate(case)

    def to_dict(self) -> dict[str, Any]:
        """The suite as plain data.

        Returns:
            The content of a suite file.
        """
        whole = {
            "schema_version": self.schema_version,
            "tools": self.tools,
            "policy": self.policy,
            "cases": [plain(case) for case in self.cases],
        }
        return dict(msgspec.json.decode(msgspec.json.encode(whole)))


class FileSuite(Suite):
    """A suite that was read from files. Its reader sets `locate`, which `place_of` calls."""

    locate: Callable[[str, str | None], Place]


def place_of(suite: Suite, case_id: str, event_id: str | None = None) -> Place | None:
    """The line of an event or, failing that, of its case. `None` if no file holds the suite."""
    return suite.locate(case_id, event_id) if isinstance(suite, FileSuite) else None


def check(suite: Suite, *, skip: Collection[str] = ()) -> dict[str, list[Violation]]:
    """Run the built-in checks and the suite's contract.

    Where a trace lacks what a check needs, a warning on the logger "covey" says so.

    Args:
        suite: The runs.
        skip: The names of checks to leave out.

    Returns:
        For each case's id, what is wrong with it.

    Raises:
        UsageError: `skip` names no check, or a tool's schema is not usable.
    """
    checker = Checker(suite.tools, suite.contract, skip)
    for sentence in unchecked_in(suite, skip):
        _log.warning("%s", sentence)
    return {case.case_id: list(checker.violations(case)) for case in suite.cases}


def unchecked_in(suite: Suite, skip: Collection[str]) -> list[str]:
    """A sentence for each thing that the checks not in `skip` need, and the suite's traces lack."""
    checker = Checker(suite.tools, suite.contract, skip)
    marks = {records.CONTENT_SETTING, records.ANSWER_UNKNOWN}
    sentences = (
        gap.explain(rule.check)
        for case in suite.cases
        if not marks.isdisjoint(case.metadata)
        for rule in checker.coverage_of(checker.prepare(case))
        for gap in rule.gaps
    )
    return list(dict.fromkeys(sentences))


def _read(given: Any, kind: type[T], what: str, number: int) -> T:
    key = "case_id" if kind is AgentCase else "name"
    name = given.get(key) if isinstance(given, Mapping) else getattr(given, key, None)
    return as_record(given, kind, f'{what} "{name}"' if name else f"{what} {number}")


def as_record(given: Any, kind: type[T], place: str) -> T:
    """Validate `given` as a `kind`.

    A struct goes through JSON too, because its fields are not checked when it is made.

    Raises:
        UsageError: It does not fit. The message begins with `place`.
    """
    try:
        return msgspec.json.decode(msgspec.json.encode(given), type=kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{place}: {_explained(str(error))}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{place}: holds something that is not JSON data: {error}") from None


def _explained(problem: str) -> str:
    problem = problem.replace("`$.", "`").replace(r"`str` matching regex '\\S'", "text, not blank")
    if unknown := re.match(r"Object contains unknown field `(.*?)`( - at|$)", problem):
        kinds = [Policy, *(kind for kind in vars(records).values() if isinstance(kind, type))]
        known = {name for kind in kinds for name in getattr(kind, "__struct_fields__", ())}
        hint = suggest(unknown[1], sorted(known - {unknown[1]}))
        return f"{problem}. {hint if hint.startswith('Did') else 'Remove it.'}"
    return f"{problem}."
