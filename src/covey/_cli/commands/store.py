from pathlib import Path
from typing import Annotated

import typer

from covey._cli.output import say
from covey._config.table import shown
from covey._errors import UsageError
from covey._runtime import PostgresAddress, copy_to_postgres, store_place
from covey._words import counted

store_app = typer.Typer(help="Copy a store into PostgreSQL.", no_args_is_help=True)


@store_app.command()
def copy(
    source: Annotated[str, typer.Argument(metavar="FILE", help="A SQLite store.")],
    target: Annotated[str, typer.Argument(metavar="URL", help="postgresql://host/database")],
) -> None:
    """Copy all of a SQLite store into a PostgreSQL database that has none yet."""
    file, database = store_place(source), store_place(target)
    if not (isinstance(file, Path) and isinstance(database, PostgresAddress)):
        raise UsageError("Give a SQLite file first, and then a URL that starts with postgresql://.")
    if not file.is_file():
        raise UsageError(f"{shown(file)}: there is no such store.")
    runs = copy_to_postgres(file, database)
    say(f"Copied {counted(runs, 'run')}, and all that they share, to {database}.")
    say(
        f"Use only that store from now on: a run resumed in {shown(file)} too would repeat its "
        "side effects.",
        "yellow",
    )


def register(app: typer.Typer) -> None:
    app.add_typer(store_app, name="store")
