import logging
from pathlib import Path
from typing import Annotated

import typer

from covey._cli.locating import ConfigOption, GroupOption, StoreOption
from covey._cli.output import FOUND_SOMETHING, JsonFlag, print_json, say, stdout_reserved
from covey._cli.suites import (
    ContractOption,
    RunOption,
    SideEffectingOption,
    SkipOption,
    read_contract,
    recorded_suite,
    require_run_for,
)
from covey._errors import UsageError

_log = logging.getLogger("covey")


def check(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE", help="Suites, or OpenTelemetry spans."),
    ] = None,
    run: RunOption = None,
    contract: ContractOption = None,
    skip: SkipOption = None,
    side_effecting: SideEffectingOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    group: GroupOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check runs against rules that need no expected run."""
    from covey import audit
    from covey._checks.subject import has_failed
    from covey._trace.cases import ANSWER_UNKNOWN, run_status
    from covey.audit._loading import mark_side_effects

    if not files and run is None:
        raise UsageError("Name a file to check, or a recorded run with --run ID.")
    require_run_for(run, config, store, group)
    with stdout_reserved(as_json):
        suites = {str(file): audit.load(file) for file in files or ()}
        if run is not None:
            suites["the store"] = recorded_suite(run, config, store, group)
        mark_side_effects(suites.values(), side_effecting or ())
        for suite in suites.values() if contract else ():
            suite.contract = read_contract(contract or "")
        checked = [
            (source, case.case_id, run_status(case), violations[case.case_id])
            for source, suite in suites.items()
            for violations in [audit.check(suite, skip=skip or ())]
            for case in suite.cases
        ]
    for case in (case for suite in suites.values() for case in suite.cases):
        if case.metadata.get(ANSWER_UNKNOWN) and run_status(case) == "completed":
            if any(event.tool_call and has_failed(event) for event in case.events):
                _log.warning(
                    'case "%s" has a failed call and no answer to read, so false_success '
                    "cannot be checked.",
                    case.case_id,
                )
    failed = sum(bool(found) for *_, found in checked)
    if as_json:
        keys = "source", "case_id", "status", "violations"
        cases = [dict(zip(keys, row, strict=True)) for row in checked]
        print_json({"passed": not failed, "cases": cases})
    else:
        for source, case_id, status, found in checked:
            note = "" if status == "completed" else f" is a run that did not complete ({status})"
            if found or note:
                say(f'{source}: case "{case_id}"{note}', "bold")
            for violation in found:
                say(f"  {violation}" + (f" [{violation.event_id}]" if violation.event_id else ""))
        say(
            f"Cases that pass: {len(checked) - failed} of {len(checked)}.",
            "red" if failed else "green",
        )
    raise typer.Exit(FOUND_SOMETHING if failed else 0)


def register(app: typer.Typer) -> None:
    app.command()(check)
