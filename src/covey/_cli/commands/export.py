from pathlib import Path
from typing import Annotated

import msgspec
import typer

from covey._cli.commands.runs import runs_app
from covey._cli.locating import ConfigOption, RunArgument, StoreOption, open_store
from covey._cli.output import print_json
from covey._files import write_atomically
from covey._runtime import records
from covey._runtime.journal import Journal


def export(
    run_id: RunArgument,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A file to write.")] = None,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Write a run's events as JSON."""
    opened = open_store(config, store)
    trace = Journal.read(opened, records.get_run(opened, run_id).number).trace()
    exported = {"run_id": run_id, "events": [event.to_dict() for event in trace.events]}
    if out is None:
        print_json(exported)
    else:
        write_atomically(out, msgspec.json.format(msgspec.json.encode(exported)))


def register(app: typer.Typer) -> None:
    runs_app.command()(export)
