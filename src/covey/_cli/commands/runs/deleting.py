"""`covey runs delete`, `prune` and `forget`."""

import re
from typing import Annotated

import typer

from covey._cli.locating import open_runs
from covey._cli.options import ConfigOption, StoreOption
from covey._cli.output import (
    say,
)
from covey._errors import UsageError
from covey._threads import blocking
from covey._words import counted


def delete(
    run_ids: Annotated[list[str], typer.Argument(metavar="RUN_ID", help="The runs' ids.")],
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Delete even a run that is unfinished or has a call in doubt."
        ),
    ] = False,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Delete runs. Their ids cannot be used again, so nothing that they did is repeated."""
    blocking(open_runs(config, store).delete(run_ids, force=force))
    say(f"Deleted {counted(len(set(run_ids)), 'run')}.")


def _seconds_in(age: str) -> float:
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw]?)", age.strip())):
        raise UsageError(f'An age is a number with s, m, h, d or w, such as 30d, not "{age}".')
    return float(found[1]) * units[found[2]]


def prune(
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Only runs older than this, such as 30d, 12h or 90m."),
    ] = None,
    keep: Annotated[
        int | None, typer.Option(min=0, help="Keep this many of the newest runs.")
    ] = None,
    group: Annotated[str | None, typer.Option(help="Only runs of this group.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs, and delete nothing.")
    ] = False,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Delete old runs, but none that is unfinished, waiting or in doubt."""
    if older_than is None and keep is None:
        raise UsageError("Say which runs: --older-than 30d, --keep 1000, or both.")
    age = None if older_than is None else _seconds_in(older_than)
    opened = open_runs(config, store)
    pruned = blocking(opened.prune(older_than=age, keep=keep or 0, group=group, dry_run=dry_run))
    for run_id in pruned if dry_run else ():
        say(run_id)
    say(f"{'Would delete' if dry_run else 'Deleted'} {counted(len(pruned), 'run')}.")


def forget(
    conversation: Annotated[
        str, typer.Argument(metavar="CONVERSATION", help="The conversation's name.")
    ],
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Remove a conversation from every group: its runs, messages, state and memory."""
    gone = blocking(open_runs(config, store).forget(conversation))
    say(f"Forgot {counted(gone.runs, 'run')} and {gone.messages:,} stored messages.")
    for block in gone.review:
        say(f"The block {block} was rewritten since, and may still hold some of it.", "yellow")
