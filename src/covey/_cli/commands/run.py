from pathlib import Path
from typing import Annotated

import typer

from covey._cli.locating import locate_group
from covey._cli.options import (
    AllowChangedFlag,
    BaseUrlOption,
    ConfigOption,
    DepsOption,
    FactOption,
    GroupArgument,
    ModelOption,
    SideEffectingOption,
    StoreOption,
    read_facts,
    read_message,
)
from covey._cli.output import JsonFlag, stdout_reserved
from covey._cli.running import exit_for, watch_run
from covey._runtime import File, RunRequest


def run(
    group: GroupArgument,
    message: Annotated[
        str,
        typer.Argument(metavar="MESSAGE", help="The message, or - to read it from standard input."),
    ],
    run_id: Annotated[
        str | None, typer.Option(help="An id for the run. Give the same one again to resume it.")
    ] = None,
    conversation: Annotated[
        str | None, typer.Option(help="Runs with the same conversation share a history.")
    ] = None,
    fact: FactOption = None,
    file: Annotated[
        list[Path] | None,
        typer.Option(help="Attach an image, a PDF or a text file. Repeat for more."),
    ] = None,
    side_effecting: SideEffectingOption = None,
    deps: DepsOption = None,
    allow_changed: AllowChangedFlag = False,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Send a message to a group, and watch it answer."""
    with stdout_reserved(as_json):
        found = locate_group(
            group, config, store, model, base_url, side_effecting=side_effecting or ()
        )
        live = found.make_deps(deps)
    request = RunRequest(
        message=read_message(message),
        run_id=run_id,
        conversation=conversation,
        facts=read_facts(fact),
        files=[File(path) for path in file] if file else None,
        deps=live,
        allow_changed=allow_changed,
        origin=found.origin,
    )
    raise exit_for(watch_run(found.group, request, as_json=as_json))


def register(app: typer.Typer) -> None:
    app.command()(run)
