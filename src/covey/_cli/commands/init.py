import shlex
from pathlib import Path
from typing import Annotated

import typer

from covey._cli.options import BaseUrlOption, ModelOption, read_model
from covey._cli.output import say


def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write it.")] = Path(),
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
) -> None:
    """Write a small project to start from."""
    from covey._demo.project import write_starter

    for path in write_starter(folder, read_model(model, base_url)):
        say(f"wrote {path}")
    change_folder = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    say(f'Next: {change_folder}covey run support "Refund ch_104"')


def register(app: typer.Typer) -> None:
    app.command()(init)
