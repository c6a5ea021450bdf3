"""`covey runs`, with a module for each kind of subcommand."""

import typer

from covey._cli.commands.runs import deleting, explain, export, resuming, showing


def register(app: typer.Typer) -> None:
    runs = typer.Typer(
        help="Look at recorded runs, and answer those that wait.", no_args_is_help=True
    )
    runs.command("list")(showing.list_runs)
    for command in (
        showing.show,
        resuming.resume,
        resuming.fork,
        resuming.approve,
        resuming.deny,
        resuming.resolve,
        resuming.cancel,
        deleting.delete,
        deleting.prune,
        deleting.forget,
        explain.explain,
        export.export,
    ):
        runs.command()(command)
    app.add_typer(runs, name="runs")
