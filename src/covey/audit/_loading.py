"""Suites from files and folders: JSON suites, Python suites, traces and transcripts."""

import dataclasses
import functools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from covey._errors import CoveyError, UsageError, describe, require_choice, require_names, suggest
from covey._importing import import_object
from covey._trace.cases import CONTENT_SETTING, ToolSpec
from covey._trace.json_file import Node, Place, read_json
from covey.audit._deepeval import DeepEvalSuite
from covey.audit._plugins import operators_in
from covey.audit._suite import RECORDED_POLICY, FileSuite, Suite

if TYPE_CHECKING:
    from covey._trace.from_spans import TracedCase

_log = logging.getLogger("covey")

_KEYS = ("schema_version", "cases", "tools", "policy", "$schema")
_SUFFIXES = (".json", ".jsonl", ".ndjson")


@dataclasses.dataclass
class Loaded:
    """The suites of some files. `ignored_spans` are in traces with no agent, tool or model."""

    suites: list[Suite]
    spans: int = 0
    ignored_spans: int = 0


def load(path: str | os.PathLike[str], *, side_effecting: Collection[str] = ()) -> Suite:
    """Read a suite, or make one of traces or transcripts.

    Args:
        path: A JSON or Python suite, a file of traces or transcripts, or a folder of such files.
        side_effecting: The tools that have side effects, which a trace does not say.

    Returns:
        The suite. Each trace is a case, or each session where the traces name one.

    Raises:
        UsageError: A file cannot be read or understood, or a suite declares no tool of a name in
            `side_effecting`. For traces, which may not show every tool, that is only a warning.

    Examples:
        >>> check(load("traces/", side_effecting=["refund"]))  # doctest: +SKIP
    """
    suites = load_all(files_in([Path(path)]), together=True).suites
    if len(suites) > 1:
        raise UsageError(
            f"{path}: holds a suite and other files. Name one suite, or a folder of traces."
        )
    [suite] = suites
    names = require_names("side_effecting", side_effecting)
    if CONTENT_SETTING in suite.cases[0].metadata:
        known = [tool.name for tool in suite.tools]
        for name in set(names).difference(known):
            _log.warning('no run in %s knows the tool "%s". %s', path, name, suggest(name, known))
        names = tuple(name for name in names if name in known)
    mark_side_effects(suite, names)
    return suite


def files_in(paths: Iterable[Path], leaving_out: Collection[Path] = ()) -> list[Path]:
    """The files that are named, and the JSON files under the folders that are, each once.

    Args:
        paths: Files and folders. Whatever is hidden inside a folder is passed over.
        leaving_out: Files that are not to be taken from a folder.

    Raises:
        UsageError: A folder has no such file.
    """
    left_out = {path.resolve() for path in leaving_out}
    files: dict[Path, Path] = {}
    for path in paths:
        inside = [path]
        if path.is_dir():
            inside = [
                file
                for file in sorted(path.rglob("*"))
                if file.suffix.lower() in _SUFFIXES
                and not any(part.startswith(".") for part in file.relative_to(path).parts)
                and file.is_file()
                and file.resolve() not in left_out
            ]
            if not inside:
                raise UsageError(
                    f"{path}: is a folder with no {', '.join(_SUFFIXES)} file to check."
                )
        for file in inside:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def load_all(
    files: Sequence[Path], attributes: Collection[str] = (), *, together: bool = False
) -> Loaded:
    """Read files, in which the parts of one trace or session may lie anywhere.

    Args:
        files: Suites, traces and transcripts.
        attributes: Span attributes to copy into each case's metadata.
        together: Make one suite of all traces, and not one for each file in which cases begin.

    Raises:
        UsageError: A file cannot be read, or nothing in it was understood.
    """
    suites: dict[Path, Suite] = {}
    recordings = None
    for file in files:
        documents = None if file.suffix == ".py" else read_json(file)
        if documents is None or not documents[0].fields.isdisjoint(("schema_version", "cases")):
            suites[file] = _suite_in(file, documents)
            continue
        # Imported here, since it takes as long as the audit of a small suite.
        from covey._trace import formats, from_spans, sessions

        recordings = recordings or sessions.Recordings()
        recordings.add(file, formats.read_records(documents))
        del documents
    if recordings is None:
        return Loaded(list(suites.values()))
    by_file: defaultdict[Path, list[TracedCase]] = defaultdict(list)
    for session in recordings.sessions():
        traced = from_spans.case_from(session, attributes)
        by_file[files[0] if together else session.spans[0].place.file].append(traced)
    traces = {
        file: _traced_suite(file, cases, from_spans.merged_tools(t for c in cases for t in c.tools))
        for file, cases in by_file.items()
    }
    in_order = [each[file] for file in files for each in (suites, traces) if file in each]
    return Loaded(in_order, recordings.spans, recordings.ignored)


def _traced_suite(file: Path, traced: list["TracedCase"], tools: list[ToolSpec]) -> Suite:
    uses: Counter[str] = Counter()
    places: dict[str, dict[str, Place]] = {}

    def cases() -> Iterable[Any]:
        """The suite copies each, so each is let go as it is taken."""
        traced.reverse()
        while traced:
            case, _, own = traced.pop()
            uses[case.case_id] += 1
            if (number := uses[case.case_id]) > 1:
                case = case.with_changes(case_id=f"{case.case_id}~{number}")
            places[case.case_id] = own
            yield case

    try:
        suite = FileSuite(cases(), tools=tools, policy=RECORDED_POLICY)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    suite.locate = lambda case_id, event_id: (
        places[case_id].get(event_id or "start") or places[case_id]["start"]
    )
    return suite


def _suite_in(file: Path, documents: list[Node] | None) -> Suite:
    values = None if documents is None else [document.value() for document in documents]
    try:
        suite = _from_python(file) if values is None else _from_json(values)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    ids = [case.case_id for case in suite.cases]

    @functools.cache
    def nodes() -> dict[str, Node]:
        return dict(zip(ids, documents[0].items("cases"), strict=True)) if documents else {}

    @functools.cache
    def places(case_id: str) -> dict[str | None, Place]:
        """Lines are looked for only when a report asks for one."""
        if (case := nodes().get(case_id)) is None:
            return {None: Place(file, 1)}
        found: dict[str | None, Place] = {None: case.place}
        found |= {str(n): call.place for n, call in enumerate(case.items("tools_called"))}
        return found | {event.get("event_id"): event.place for event in case.items("events")}

    suite.locate = lambda case_id, event_id: places(case_id).get(event_id) or places(case_id)[None]
    return suite


def mark_side_effects(suite: Suite, names: Collection[str]) -> None:
    """Mark tools of `suite` as having side effects.

    Raises:
        UsageError: It has no tool of one of the `names`.
    """
    for name in names:
        require_choice("A side-effecting tool", name, sorted(tool.name for tool in suite.tools))
    suite.tools = tuple(
        msgspec.structs.replace(tool, side_effecting=True) if tool.name in names else tool
        for tool in suite.tools
    )


def make_golden(suite: Suite) -> None:
    """Make each case expect its own events and calls, unless it already expects some."""
    suite.cases = tuple(
        case.with_changes(
            expected_events=case.expected_events or case.events,
            expected_tools=case.expected_tools or case.tools_called,
        )
        for case in suite.cases
    )


def _from_json(documents: list[Any]) -> FileSuite:
    root = documents[0]
    if len(documents) > 1 or not isinstance(root, dict):
        raise UsageError("holds several JSON values. A suite is one object. Split the file.")
    for key in root:
        if key not in _KEYS:
            raise UsageError(f'a suite has no key "{key}". {suggest(key, _KEYS)}')
    version = root.get("schema_version")
    if version not in ("1.0", "2.0"):
        raise UsageError(f'schema_version must be "1.0" or "2.0", in quotes, but is {version!r}.')
    for key in ("cases", "tools"):
        if not isinstance(root.get(key, []), list):
            raise UsageError(f"{key} must be a list.")
    suite = FileSuite(root.get("cases", ()), tools=root.get("tools", ()), policy=root.get("policy"))
    for case in suite.cases:
        if version == "1.0" and (case.is_multi_agent or case.root_agent_id):
            raise UsageError(f'case "{case.case_id}": agents and events need schema_version "2.0".')
    suite.schema_version = version
    return suite


def _from_python(file: Path) -> FileSuite:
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
        evaluator = DeepEvalSuite(names["get_metrics"])
        cases = [evaluator.adopt(case, number) for number, case in enumerate(cases, 1)]
    return FileSuite(
        cases,
        tools=names.get("TOOLS", ()),
        policy=names.get("POLICY", names.get("MENDMARK_POLICY")),
        contract=names.get("CONTRACT"),
        operators=operators_in(names),
        evaluator=evaluator,
    )
