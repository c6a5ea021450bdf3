"""Suites from files: JSON, Python, or OpenTelemetry spans."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from covey._errors import CoveyError, UsageError, describe, require_choice, suggest
from covey._importing import import_object
from covey._trace.from_spans import cases_from_spans
from covey._trace.spans import looks_like_spans, read_spans
from covey.audit._deepeval import DeepEval
from covey.audit._json import read_documents
from covey.audit._plugins import operators_in
from covey.audit._recorded import RECORDED_POLICY
from covey.audit._suite import Suite

_KEYS = ("schema_version", "cases", "tools", "policy", "$schema")


def load(path: str | os.PathLike[str], *, side_effecting: Collection[str] = ()) -> Suite:
    """Spans do not say which tools have side effects, so `side_effecting` can name them."""
    file = Path(path)
    documents = None if file.suffix == ".py" else read_documents(file)
    try:
        if documents is None:
            suite = _from_python(file)
        elif looks_like_spans(documents[0]):
            cases, tools = cases_from_spans(read_spans(documents))
            suite = Suite(cases, tools=tools, policy=RECORDED_POLICY)
        else:
            suite = _from_json(documents)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    mark_side_effects([suite], side_effecting)
    return suite


def mark_side_effects(suites: Collection[Suite], names: Collection[str]) -> None:
    known = sorted({tool.name for suite in suites for tool in suite.tools})
    for name in names:
        require_choice("A side-effecting tool", name, known)
    for suite in suites:
        suite.tools = tuple(
            msgspec.structs.replace(tool, side_effecting=True) if tool.name in names else tool
            for tool in suite.tools
        )


def make_golden(suite: Suite) -> None:
    """Take what happened as what was expected, in each case that expects nothing."""
    suite.cases = tuple(
        case.with_changes(
            expected_events=case.expected_events or case.events,
            expected_tools=case.expected_tools or case.tools_called,
        )
        for case in suite.cases
    )


def _from_json(documents: list[Any]) -> Suite:
    root = documents[0]
    if len(documents) > 1 or not isinstance(root, dict):
        raise UsageError("is neither one suite, with schema_version and cases, nor spans.")
    for key in root:
        if key not in _KEYS:
            raise UsageError(f'a suite has no key "{key}". {suggest(key, _KEYS)}')
    version = root.get("schema_version")
    if version not in ("1.0", "2.0"):
        raise UsageError(f'schema_version must be "1.0" or "2.0", in quotes, but is {version!r}.')
    for key in ("cases", "tools"):
        if not isinstance(root.get(key, []), list):
            raise UsageError(f"{key} must be a list.")
    suite = Suite(root.get("cases", ()), tools=root.get("tools", ()), policy=root.get("policy"))
    for case in suite.cases:
        if version == "1.0" and (case.is_multi_agent or case.root_agent_id):
            raise UsageError(f'case "{case.case_id}": agents and events need schema_version "2.0".')
    suite._version = version
    return suite


def _from_python(file: Path) -> Suite:
    if not file.is_file():
        raise UsageError("there is no such file.")
    names: dict[str, Any] = import_object(f"{file}:__dict__", Path.cwd())
    if "get_cases" not in names:
        raise UsageError("a Python suite needs a function get_cases().")
    try:
        cases = list(names["get_cases"]())
    except CoveyError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"get_cases() raised {describe(error)}") from error
    evaluator = names.get("evaluate")
    if evaluator is None and "get_metrics" in names:
        evaluator = DeepEval(names["get_metrics"])
        cases = [evaluator._adopt(case, number) for number, case in enumerate(cases, 1)]
    return Suite(
        cases,
        tools=names.get("TOOLS", ()),
        policy=names.get("POLICY", names.get("MENDMARK_POLICY")),
        contract=names.get("CONTRACT"),
        operators=operators_in(names),
        evaluator=evaluator,
    )
