import asyncio
import contextlib
from typing import Annotated

import typer

from covey._cli.locating import BaseUrlOption, ConfigOption, ModelOption, StoreOption
from covey._cli.output import say
from covey._cli.running import run_async, summarise
from covey._config.models import Override
from covey._config.project import Project
from covey._errors import UsageError
from covey._runtime.group import Group
from covey._runtime.result import Result


def _show(group: Group, result: Result) -> None:
    say(f"{group.name}, run {result.run_id}", "bold")
    summarise(result, group.store)


def serve(
    grace: Annotated[
        float, typer.Option(min=0, help="Seconds that runs get to finish when it is stopped.")
    ] = 10,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Run the sleeptime groups and the data sources until stopped."""
    from covey._serve.service import Service

    project = Project.read(
        config, override=Override(model, base_url), store=store and store.absolute()
    )
    origin = {key: value for key, value in (("model", model), ("base_url", base_url)) if value}
    service = Service(project, grace=grace, origin=origin, on_result=_show)
    if not (service.watched or project.sources):
        raise UsageError("There is nothing to serve. Add a sleeptime group or a data source.")

    def announce() -> None:
        for name in service.watched:
            say(f"Watching with {name}.", "dim")
        for source in project.sources.values():
            say(f"Reading {source.name} for {source.target}.", "dim")
        say("Serving. Press Ctrl-C to stop.")

    async def until_stopped() -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await service.serve(on_ready=announce)

    run_async(until_stopped())
    say("Stopped. What was queued or cut short goes on at the next start.")


def register(app: typer.Typer) -> None:
    app.command()(serve)
