"""`covey check`."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from covey._cli.options import ConfigOption, GroupOption, StoreOption
from covey._cli.output import (
    FOUND_SOMETHING,
    HtmlOption,
    JsonFlag,
    JunitOption,
    output_file,
    print_json,
    save_page,
    say,
    stdout_reserved,
)
from covey._cli.suites import (
    ContractOption,
    RunOption,
    SarifOption,
    SideEffectingOption,
    SkipOption,
    read_contract,
    recorded_suite,
    require_run_for,
)
from covey._errors import UsageError
from covey._files import write_atomically


def check(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE", help="Traces, transcripts or suites, or folders of them."),
    ] = None,
    run: RunOption = None,
    contract: ContractOption = None,
    skip: SkipOption = None,
    side_effecting: SideEffectingOption = None,
    reference: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="GOOD",
            help="Compare side effects with the good runs in this file or folder. Repeatable.",
        ),
    ] = None,
    match: Annotated[
        str | None,
        typer.Option(
            metavar="ATTRIBUTE",
            help="Pair a run with the references that share this attribute. With none, pair it "
            "with all. [default: the same first message]",
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail a run if a rule could not be checked on it.")
    ] = False,
    out: Annotated[
        Path | None, output_file("--out", "-o", help="Also write the result as JSON.")
    ] = None,
    junit: JunitOption = None,
    sarif: SarifOption = None,
    html: HtmlOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    group: GroupOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check recorded runs against rules or good runs.

    It finds repeated side effects, failures reported as successes, loops and more, with no model.
    Exits with 0 if every run passes, 1 if one does not, and 2 on bad input.

    \b
    Example:
      covey check traces/ --side-effecting refund
    """
    # Collect garbage rarely: reading makes a great many small objects, and almost none in cycles.
    gc.set_threshold(200_000)
    from covey.audit import _check_formats
    from covey.audit._checking import judge
    from covey.audit._json import pretty
    from covey.audit._loading import files_in, load_all

    if not files and run is None:
        raise UsageError("Name a file to check, or a recorded run with --run ID.")
    if match is not None and not reference:
        raise UsageError("--match pairs runs with references, so it needs --reference GOOD.")
    require_run_for(run, config, store, group)
    good = files_in(reference or ())
    # References may be kept in a folder inside that of the runs.
    new = files_in(files or (), leaving_out=good)
    attributes = [match] if match and match != "none" else []
    with stdout_reserved(as_json):
        rules = read_contract(contract) if contract else None
        loaded = load_all(new, attributes)
        if run is not None:
            loaded.suites.append(recorded_suite(run, config, store, group))
        for suite in loaded.suites:
            suite.contract = rules or suite.contract
        verdict = judge(
            loaded.suites,
            references=load_all(good, attributes).suites,
            match=match,
            side_effecting=side_effecting or (),
            skip=skip or (),
            strict=strict,
        )
    read = verdict.read
    read.files, read.spans, read.ignored_spans = len(new), loaded.spans, loaded.ignored_spans
    for path, write in (
        (out, pretty),
        (junit, _check_formats.junit),
        (sarif, _check_formats.sarif),
    ):
        if path:
            write_atomically(path, write(verdict))
    if as_json:
        print_json(verdict)
    else:
        for line, style in _check_formats.lines(verdict):
            say(line, style)
    if html:
        from covey._report.check import check_page

        cases = [case for suite in loaded.suites for case in suite.cases]
        subject = ", ".join(
            [*(path.name for path in files or ()), *([f"run {run}"] if run else ())]
        )
        save_page(html, check_page(verdict, cases, subject))
    gc.freeze()  # or Python would scan them all once more on exit
    raise typer.Exit(0 if verdict.passed else FOUND_SOMETHING)


def register(app: typer.Typer) -> None:
    app.command()(check)
