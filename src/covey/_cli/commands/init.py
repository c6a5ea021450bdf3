import shlex
from pathlib import Path
from typing import Annotated

import typer

from covey._agents.model import Model
from covey._cli.locating import BaseUrlOption, ModelOption
from covey._cli.output import say
from covey._errors import UsageError


def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER")] = Path(),
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
) -> None:
    """Write a small project to start from."""
    from covey._demo.project import write_starter

    if base_url and not model:
        raise UsageError("--base-url says where --model is served. Give both.")
    for path in write_starter(folder, Model(model, base_url=base_url) if model else None):
        say(f"wrote {path}")
    change_folder = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    say(f'Next: {change_folder}covey run support "Refund ch_104"')


def register(app: typer.Typer) -> None:
    app.command()(init)
