from pathlib import Path
from typing import Annotated

import typer

from covey._agents.model import Model
from covey._cli.locating import (
    NOTEBOOK,
    BaseUrlOption,
    ConfigOption,
    ModelOption,
    StoreOption,
    locate_group,
    store_path,
)
from covey._cli.output import BAD_USAGE, JsonFlag, output_file, say
from covey._cli.running import exit_for, watch_run
from covey._config.models import Override, make_model, model_table
from covey._config.patterns import make_limits
from covey._config.table import Table
from covey._errors import UsageError
from covey._runtime.driver import Request
from covey._runtime.group import Group

_NO_MODEL = "ollama:(none)"
_ROLES = ("planner", "worker", "reflector")


def configured_group(config: Path | None, override: Override) -> Group:
    """With the model and limits of a covey.toml, if there is one. --model is applied afterwards."""
    from covey.notebook._analyse import LIMITS, make_group

    top = Table.read(config) if config else Table({}, Path())
    table = model_table(top, top.data.get("model"), None)
    if table and override.model and table.data.get("provider") == "scripted":
        table = None  # its replies are for other agents, and --model takes its place
    models = {role: make_model(table, role) if table else Model(_NO_MODEL) for role in _ROLES}
    defaults = Table({"limits": {"max_turns": LIMITS.max_turns}}, top.file)
    return make_group(models, {}, make_limits(defaults, top) or LIMITS, None)


def notebook(
    data: Annotated[
        list[Path], typer.Argument(metavar="DATA", help="CSV, .xlsx or .parquet files.")
    ],
    goal: Annotated[str, typer.Option(help="What to find out.")],
    out: Annotated[Path, output_file("--out", "-o", help="The .ipynb to write.")],
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    run_id: Annotated[str | None, typer.Option(help="The same id again resumes the run.")] = None,
    decimal: Annotated[
        str | None, typer.Option(help="The decimal mark, if a CSV file leaves it in doubt.")
    ] = None,
    max_repairs: Annotated[int, typer.Option(min=0, help="For each step.")] = 3,
    max_replans: Annotated[int, typer.Option(min=0, help="For the whole run.")] = 2,
    cell_timeout: Annotated[float, typer.Option(help="Seconds that a cell may take.")] = 120,
    memory_mb: Annotated[int, typer.Option(min=1024, help="The kernel's address space.")] = 4096,
    no_sandbox: Annotated[
        bool, typer.Option("--no-sandbox", help="Run the model's code with all your own rights.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the notebook.")] = False,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Have agents plan, run and repair a Jupyter notebook on your data."""
    from covey._runtime import records
    from covey.notebook._analyse import make_facts

    found = locate_group(NOTEBOOK, config, store_path(config, store), model, base_url)
    if any(m.name == _NO_MODEL for each in found.group.members for m in each.agent._models):
        raise UsageError("Name a model: --model provider:name, or [model] in covey.toml.")
    facts = make_facts(
        *(data, goal, out, decimal),
        sandbox=not no_sandbox,
        cell_timeout=cell_timeout,
        memory_mb=memory_mb,
        max_repairs=max_repairs,
        max_replans=max_replans,
    )
    earlier = records.find_run(found.group._world.store, run_id) if run_id else None
    if earlier and earlier.status == "completed" and not out.exists():
        raise UsageError(f'Run "{run_id}" is complete, and {out} is not there. Use a new run id.')
    if out.exists() and not (force or earlier):
        raise UsageError(f"{out}: exists already. Choose another name, or pass --force.")
    if no_sandbox:
        say("warning: the model's code runs with your files and network.", "yellow", stderr=True)
    request = Request(message=goal, run_id=run_id, facts=facts, origin=found.origin)
    result = watch_run(found.group, request, as_json=as_json)
    bad_data = result.error is not None and result.error.code == "BAD_DATA"
    raise typer.Exit(BAD_USAGE) if bad_data else exit_for(result)


def register(app: typer.Typer) -> None:
    app.command()(notebook)
