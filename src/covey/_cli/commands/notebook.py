"""`covey notebook`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from covey._cli.locating import NOTEBOOK, locate_group, store_path
from covey._cli.notebook_group import NO_MODEL
from covey._cli.options import BaseUrlOption, ConfigOption, ModelOption, StoreOption
from covey._cli.output import BAD_USAGE, JsonFlag, output_file, say
from covey._cli.running import exit_for, run_async, watch_run
from covey._errors import UsageError
from covey._runtime import RunRequest


def notebook(
    goal: Annotated[
        str,
        typer.Option(
            metavar="TEXT", help="What to find out. If it names a file, the notebook must write it."
        ),
    ],
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="DATA",
            help="The data: CSV or JSON files, gzipped or not, or .xlsx or .parquet files.",
        ),
    ] = None,
    out: Annotated[
        Path | None, output_file("--out", "-o", help="The .ipynb file to write.")
    ] = None,
    continue_from: Annotated[
        Path | None,
        typer.Option(
            "--continue", metavar="NOTEBOOK", help="Add the answer to this existing notebook."
        ),
    ] = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    run_id: Annotated[
        str | None, typer.Option(help="A name for the run. Give it again to resume.")
    ] = None,
    decimal: Annotated[
        str | None,
        typer.Option(
            metavar="MARK", help="The decimal mark of CSV files: . or , [default: detected]"
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The text files' encoding. [default: detected]"),
    ] = None,
    max_repairs: Annotated[
        int, typer.Option(min=0, metavar="N", help="How often a step may repair its cells.")
    ] = 3,
    max_replans: Annotated[
        int,
        typer.Option(min=0, metavar="N", help="How often a run may give up a step and plan again."),
    ] = 2,
    cell_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a cell may run.")
    ] = 120,
    memory_mb: Annotated[
        int,
        typer.Option(
            min=1024, metavar="N", help="The memory limit for each process, as address space."
        ),
    ] = 4096,
    no_sandbox: Annotated[
        bool,
        typer.Option("--no-sandbox", help="Let the model's code reach your files and network."),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the notebook if it exists.")
    ] = False,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Have agents write a Jupyter notebook on your data.

    They run each cell in a sandbox, and repair those that fail. The finished notebook is run again
    from the top before it is saved.

    \b
    Example:
      covey notebook sales.csv --goal "Which shop sells most?" -o sales.ipynb
    """
    from covey.notebook._analyse import is_of_version_1, make_facts, stored_run
    from covey.notebook._document import drafts_of, finished_name

    if out is None:
        if continue_from is None:
            raise UsageError("Name the notebook to write with --out, or one to --continue.")
        out = finished_name(continue_from)  # an unfinished one gets the name that it was to have
    found = locate_group(NOTEBOOK, config, store_path(config, store), model, base_url)
    if any(each.agent.model.name == NO_MODEL for each in found.group.members):  # type: ignore[attr-defined]
        raise UsageError("Name a model: --model provider:name, or `model` in covey.toml.")
    facts = make_facts(
        *(data or [], goal, out),
        continue_from=continue_from,
        decimal=decimal,
        encoding=encoding,
        sandbox=not no_sandbox,
        cell_timeout=cell_timeout,
        memory_mb=memory_mb,
        max_repairs=max_repairs,
        max_replans=max_replans,
    )
    stored = run_async(stored_run(found.group, run_id))
    if stored and stored.status == "completed" and not out.exists():
        raise UsageError(f'Run "{run_id}" has completed, but {out} is missing. Use a new run id.')
    in_place = continue_from is not None and continue_from.resolve() == out.resolve()
    if out.exists() and not (force or stored or in_place):
        raise UsageError(
            f"{out}: exists already. Choose another name, --continue it, or pass --force."
        )
    if no_sandbox:
        say("warning: the model's code can reach your files and network.", "yellow", stderr=True)
    request = RunRequest(message=goal, run_id=run_id, facts=facts, origin=found.origin)
    if is_of_version_1(stored):
        request.facts, request.allow_changed = None, True
    before = {path: path.stat().st_mtime_ns for path in drafts_of(out)}
    try:
        result = watch_run(found.group, request, as_json=as_json)
    finally:
        for path in drafts_of(out):
            if path.stat().st_mtime_ns != before.get(path):
                again = f"covey notebook --continue {shlex.quote(str(path))} --goal TEXT"
                say(f"The accepted cells are in {path}. To build on them: {again}", stderr=True)
    bad_data = result.error is not None and result.error.code == "BAD_DATA"
    raise typer.Exit(BAD_USAGE) if bad_data else exit_for(result)


def register(app: typer.Typer) -> None:
    """Add the command to `app`."""
    app.command()(notebook)
