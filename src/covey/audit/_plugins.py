"""Users' own operators."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, get_args

import msgspec

from covey._errors import UsageError, describe, require_choice
from covey._importing import import_object
from covey._trace.cases import AgentCase, Severity, ToolSpec
from covey._trace.graph import canonical
from covey.audit._edits import Edit, Original, Site
from covey.audit._operators.table import OperatorSpec

_ENTRY_POINT_GROUPS = ("covey.mutations", "mendmark.mutations")


class Mutant(msgspec.Struct, frozen=True, kw_only=True):
    """A case with one fault.

    An operator must set `case`, and a `mutant_id` of the form `case_id:operator:site`, where the
    site is any text that names the place. The other fields are optional. Set `equivalent` if the
    change is not really a fault, so that an evaluator is right to pass it.
    """

    mutant_id: str
    case: AgentCase
    operator: str | None = None
    category: str | None = None
    description: str | None = None
    severity: Severity | None = None
    source_case_id: str | None = None
    tool_name: str | None = None
    equivalent: bool = False


class Operator(Protocol):
    """A kind of fault to plant.

    `name` is in lower case, such as "payments.code_removed". `category` groups operators in the
    report, and `description` says what goes wrong. `severity` is "low", "medium", "high" or
    "critical".
    """

    name: str
    category: str
    description: str
    severity: str

    def mutate(self, case: AgentCase, tools: Sequence[ToolSpec]) -> Iterable[Mutant]:
        """Plant this fault wherever it fits.

        Args:
            case: A good run. Leave it as it is.
            tools: The suite's tools.

        Returns:
            The mutants, each made with `case.with_changes(...)`.
        """


def load_plugin(reference: str) -> list[Operator]:
    """From a Python file, a `module:attribute`, or the name of an installed entry point."""
    if reference.endswith(".py"):
        found = operators_in(import_object(f"{reference}:__dict__", Path.cwd()))
    elif ":" in reference:
        found = _as_operators(import_object(reference, Path.cwd()))
    else:
        from importlib.metadata import entry_points

        points = [p for g in _ENTRY_POINT_GROUPS for p in entry_points(group=g, name=reference)]
        target = points and f"{points[0].module}:{points[0].attr or '__dict__'}"
        found = _as_operators(import_object(target, Path.cwd())) if target else []
    if not found:
        raise UsageError(
            f'The plugin "{reference}" gives no operators. Name a file that has '
            "MUTATION_OPERATORS, a module:attribute, or an installed entry point."
        )
    return found


def operators_in(names: Mapping[str, Any]) -> list[Operator]:
    """The operators that a Python suite or a plugin defines among its `names`."""
    return _as_operators(names.get("MUTATION_OPERATORS", names.get("get_mutation_operators", ())))


def _as_operators(given: Any) -> list[Operator]:
    if isinstance(given, Mapping):
        return operators_in(given)
    try:
        if isinstance(given, type) or (callable(given) and not hasattr(given, "mutate")):
            given = given()
        return [given] if hasattr(given, "mutate") else list(given)
    except (Exception, SystemExit) as error:
        raise UsageError(f"The operators could not be made: {describe(error)}") from error


def as_spec(operator: Any) -> OperatorSpec:
    """A user's operator in the form of a built-in one.

    Raises:
        UsageError: It is not an operator.
    """
    for part in ("name", "category", "description", "severity"):
        if not isinstance(getattr(operator, part, None), str):
            raise UsageError(f"The operator {operator!r:.80} needs a {part}, as text.")
    name = operator.name
    if not re.fullmatch(r"[a-z][a-z0-9_.-]*", name):
        raise UsageError(f'The operator "{name}" needs a name such as "payments.code_removed".')
    require_choice(f'operator "{name}": severity', operator.severity, get_args(Severity))
    sites = functools.partial(_sites, operator)
    return OperatorSpec(name, operator.category, operator.severity, operator.description, sites)


def _sites(operator: Operator, run: Original) -> Iterator[Site]:
    case, seen = run.case, set()
    place, prefix = f'operator "{operator.name}"', f"{case.case_id}:{operator.name}:"
    before = canonical(case)
    try:
        made = list(operator.mutate(case, tuple(run.tools.values())))
        changed = [canonical(mutant.case) != before for mutant in made]
    except (Exception, SystemExit) as error:
        raise UsageError(f'{place} failed on case "{case.case_id}": {describe(error)}') from error
    if canonical(case) != before:
        raise UsageError(f'{place} changed case "{case.case_id}" in place. Copy what you change.')
    for mutant, differs in zip(made, changed, strict=True):
        name = mutant.mutant_id
        if not name.startswith(prefix) or name in seen:
            raise UsageError(f'{place}: the id "{name}" must be new, and begin with "{prefix}".')
        if not differs or mutant.case.case_id != case.case_id:
            raise UsageError(f'{place}: "{name}" must differ from its case, and keep its case_id.')
        if mutant.severity is not None:
            require_choice(f"{place}: severity", mutant.severity, get_args(Severity))
        seen.add(name)
        edit = Edit(fields=msgspec.structs.asdict(mutant.case))
        parts = (name.removeprefix(prefix),)
        yield Site(parts, edit, None, mutant.tool_name, mutant.severity, mutant.equivalent)
