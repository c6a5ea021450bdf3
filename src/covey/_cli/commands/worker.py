import contextlib
from typing import Annotated

import typer

from covey._cli.locating import locate_group, make_deps
from covey._cli.options import BaseUrlOption, ConfigOption, DepsOption, ModelOption
from covey._cli.output import say
from covey._cli.running import run_async
from covey._config.project import Project
from covey._errors import UsageError
from covey._runtime import temporal_address
from covey._temporal import require_extra


def worker(
    groups: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="GROUP",
            help="The groups, by name or as module:name. [default: all in covey.toml]",
        ),
    ] = None,
    deps: DepsOption = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    config: ConfigOption = None,
) -> None:
    """Run groups for a Temporal service, until stopped. Start one on any number of machines."""
    names = groups or list(Project.read(config).groups)
    found = [locate_group(name, config, None, model, base_url) for name in names]
    places = {temporal_address(each.group) for each in found}
    if len(places) != 1 or (place := places.pop()) is None:
        raise UsageError(
            'A worker serves groups of one Temporal service. Add [runtime] temporal = "host:port" '
            "to the file, or give each Group temporal=."
        )
    require_extra()
    from covey._temporal.worker import work

    live = make_deps(deps, found[0].folder)

    def ready() -> None:
        say(f"Serving {', '.join(each.group.name for each in found)} for {place.address}.")

    with contextlib.suppress(KeyboardInterrupt):
        run_async(work(place, [each.group for each in found], live, ready))
    say("Stopped.")


def register(app: typer.Typer) -> None:
    app.command()(worker)
