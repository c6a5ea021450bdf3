"""`covey audit`."""

import gc
import logging
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Option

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
    GoldenFlag,
    RunOption,
    SarifOption,
    SideEffectingOption,
    SkipOption,
    counting_bar,
    read_contract,
    recorded_suite,
    require_run_for,
)
from covey._errors import UsageError
from covey._files import require_writable, write_atomically

_log = logging.getLogger("covey")

_BASELINE = Path(".mendmark-baseline.json")
_CACHE = Path(".covey", "audit")
_TIMEOUT, _REQUEST_BYTES = 60, 64_000_000


def audit(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="SUITE",
            help="The good runs: a JSON or Python suite, or a file or folder of traces.",
        ),
    ] = None,
    run: RunOption = None,
    evaluator_command: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="The evaluator to audit, as a command line. [default: the built-in checks]",
        ),
    ] = None,
    evaluator_timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long the evaluator may take for one batch.")
    ] = _TIMEOUT,
    evaluator_batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="The most cases to send it in one batch.")
    ] = None,
    evaluator_maximum_request_bytes: Annotated[
        int, Option(metavar="N", help="The most bytes to send it in one batch.")
    ] = _REQUEST_BYTES,
    mutation_profile: Annotated[
        str,
        Option(
            metavar="NAME",
            help="Which kinds of fault to plant: current (all), agent-eval-v1, multi-agent-v1 "
            "or outcome-first.",
        ),
    ] = "current",
    mutation_plugin: Annotated[
        list[str] | None,
        Option(
            metavar="PLUGIN",
            help="Add your own kinds of fault, from a file, module:name or an entry point.",
        ),
    ] = None,
    maximum_mutants: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Refuse to start if there are more mutants than this."),
    ] = None,
    sample: Annotated[
        int | None, Option(min=1, metavar="N", help="Try a random sample of this many mutants.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed for --sample.")] = 0,
    repeats: Annotated[
        int,
        Option(
            min=1,
            metavar="N",
            help="Judge each case this many times, and take the majority. Must be odd.",
        ),
    ] = 1,
    cache: Annotated[
        bool, Option(help="Save verdicts, so that an interrupted audit can carry on.")
    ] = True,
    baseline: Annotated[
        Path, Option(metavar="FILE", help="An earlier result, to find regressions against.")
    ] = _BASELINE,
    write_baseline: Annotated[
        bool, Option("--write-baseline", help="Save this audit as the baseline, if it passes.")
    ] = False,
    changed_tools_only: Annotated[
        bool,
        Option(
            "--changed-tools-only",
            help="Mutate only the cases that call a tool changed since the baseline.",
        ),
    ] = False,
    waivers: Annotated[
        Path | None,
        Option(metavar="FILE", help="Survivors to accept: a JSON object of reasons by mutant id."),
    ] = None,
    minimum_kill_rate: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="Fail if a smaller share of mutants is killed. [default: the suite's, or 0.8]",
        ),
    ] = None,
    maximum_errors: Annotated[
        int,
        Option(metavar="N", help="Fail if the evaluator gives an error on more mutants than this."),
    ] = 0,
    maximum_false_alarm_rate: Annotated[
        float,
        Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="Fail if the evaluator rejects a larger share of harmless variants.",
        ),
    ] = 1.0,
    allow_critical_survivors: Annotated[
        bool, Option("--allow-critical-survivors", help="Pass even if a critical mutant survives.")
    ] = False,
    allow_untested_tools: Annotated[
        bool,
        Option(
            "--allow-untested-tools", help="Pass even if no case uses a declared tool or agent."
        ),
    ] = False,
    allow_tool_contract_issues: Annotated[
        bool,
        Option(
            "--allow-tool-contract-issues",
            help="Pass even if a case breaks a tool's schema or an allow-list.",
        ),
    ] = False,
    allow_regressions: Annotated[
        bool,
        Option(
            "--allow-regressions",
            help="Pass even if a mutant that was killed in the baseline survives.",
        ),
    ] = False,
    contract: ContractOption = None,
    skip: SkipOption = None,
    side_effecting: SideEffectingOption = None,
    golden: GoldenFlag = False,
    jobs: Annotated[
        int, Option(min=1, metavar="N", help="How many processes run the built-in checks.")
    ] = 1,
    output: Annotated[
        Path, output_file("--output", "--out", "-o", help="Where to write the JSON report.")
    ] = Path("mendmark-report.json"),
    junit: JunitOption = None,
    sarif: SarifOption = None,
    html: HtmlOption = None,
    source_commit: Annotated[
        str | None, Option(metavar="TEXT", help="A commit, to note in the report.")
    ] = None,
    source_ref: Annotated[
        str | None, Option(metavar="TEXT", help="A branch or tag, to note in the report.")
    ] = None,
    suite_version: Annotated[
        str | None, Option(metavar="TEXT", help="The suite's version, to note in the report.")
    ] = None,
    policy_version: Annotated[
        str | None, Option(metavar="TEXT", help="The policy's version, to note in the report.")
    ] = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    group: GroupOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Plant faults in good runs, and see which an evaluator notices.

    Each broken copy of a run is a mutant, and the evaluator kills it by rejecting it. Exits with 0
    if the audit passes, 1 if it fails, and 2 on bad input or a broken evaluator.

    \b
    Example:
      covey audit suite.json --evaluator-command "python evaluate.py"
    """
    # Collect garbage rarely: an audit makes a great many small objects that all live to its end.
    gc.set_threshold(200_000)
    from covey import audit as audits
    from covey.audit import _formats
    from covey.audit._baseline import read_waivers
    from covey.audit._loading import make_golden, mark_side_effects
    from covey.audit._plugins import load_plugin

    if (file is None) == (run is None):
        raise UsageError("Name either a suite or, with --run ID, a recorded run.")
    require_run_for(run, config, store, group)
    batching = evaluator_timeout, evaluator_batch_size, evaluator_maximum_request_bytes
    if evaluator_command is None and batching != (_TIMEOUT, None, _REQUEST_BYTES):
        raise UsageError("The other --evaluator options need --evaluator-command.")
    if write_baseline:
        require_writable(baseline)
    if baseline != _BASELINE and not (write_baseline or baseline.exists()):
        _log.warning("there is no baseline %s, so regressions cannot be found.", baseline)
    with stdout_reserved(as_json), counting_bar("Judging") as progress:
        suite = audits.load(file) if file else recorded_suite(run or "", config, store, group)
        mark_side_effects(suite, side_effecting or ())
        if golden:
            make_golden(suite)
        if contract:
            suite.contract = read_contract(contract)
        for plugin in mutation_plugin or ():
            suite.operators += tuple(load_plugin(plugin))
        if evaluator_command is not None:
            suite.evaluator = audits.Command(
                evaluator_command,
                timeout=evaluator_timeout,
                batch_size=evaluator_batch_size,
                maximum_request_bytes=evaluator_maximum_request_bytes,
            )
        overrides = {
            "minimum_kill_rate": minimum_kill_rate,
            "fail_on_critical_survivor": False if allow_critical_survivors else None,
            "fail_on_untested_tools": False if allow_untested_tools else None,
            "fail_on_tool_contract_issues": False if allow_tool_contract_issues else None,
            "fail_on_regression": False if allow_regressions else None,
        }
        provenance = {
            "source_commit": source_commit,
            "source_ref": source_ref,
            "suite_version": suite_version,
            "policy_version": policy_version,
        }
        report = audits.audit(
            suite,
            profile=mutation_profile,
            policy=msgspec.structs.replace(
                suite.policy,
                **{key: value for key, value in overrides.items() if value is not None},
            ),
            baseline=baseline,
            write_baseline=write_baseline,
            changed_tools_only=changed_tools_only,
            waivers=read_waivers(waivers) if waivers else None,
            maximum_mutants=maximum_mutants,
            maximum_errors=maximum_errors,
            maximum_false_alarm_rate=maximum_false_alarm_rate,
            repeats=repeats,
            sample=sample,
            seed=seed,
            skip=skip or (),
            jobs=jobs,
            cache=_CACHE if cache else None,
            provenance={key: value for key, value in provenance.items() if value},
            progress=progress,
        )
    write_atomically(output, _formats.json_file(report))
    if junit:
        write_atomically(junit, _formats.junit(report))
    if sarif:
        write_atomically(sarif, _formats.sarif(report, suite))
    if as_json:
        print_json(report)
    else:
        for line, style in _formats.lines(report):
            say(line, style)
        if write_baseline:
            say(f"Baseline: {baseline}" if report.passed else "The baseline is left as it was.")
        say(f"Report: {output}")
    if html:
        from covey._report.audit import audit_page

        save_page(html, audit_page(report, file.name if file else f"run {run}"))
    gc.freeze()  # or Python would scan them all once more on exit
    raise typer.Exit(0 if report.passed else FOUND_SOMETHING)


def register(app: typer.Typer) -> None:
    app.command()(audit)
    app.command("audit-json", hidden=True)(audit)
