"""The options that say which runs `audit`, `check` and `runs export` mean."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey._checks.contract import Contract
from covey._cli.locating import locate_run, open_runs
from covey._cli.output import output_file, progress_bar
from covey._config.patterns import make_contract
from covey._config.table import Table
from covey._errors import UsageError
from covey._importing import import_object
from covey._runtime import group_spec
from covey._threads import blocking

if TYPE_CHECKING:
    from covey.audit import Suite

_log = logging.getLogger("covey")

RunOption = Annotated[
    str | None, typer.Option("--run", metavar="RUN_ID", help="Use this run from the store.")
]
ContractOption = Annotated[
    str | None,
    typer.Option(
        "--contract",
        metavar="CONTRACT",
        help="Rules to check: a TOML file with a [contract] table, or module:name.",
    ),
]
SkipOption = Annotated[
    list[str] | None,
    typer.Option("--skip", metavar="CHECK", help="Leave out a built-in check. Repeatable."),
]
SideEffectingOption = Annotated[
    list[str] | None,
    typer.Option(
        "--side-effecting", metavar="TOOL", help="Name a tool that has side effects. Repeatable."
    ),
]
SarifOption = Annotated[Path | None, output_file("--sarif", help="Also write SARIF.")]
GoldenFlag = Annotated[
    bool, typer.Option("--golden", help="Expect exactly the events that the run has.")
]


def recorded_suite(
    run_id: str, config: Path | None, store: Path | None, group: str | None, golden: bool = False
) -> Suite:
    """A run from the store as a suite, with its group's schemas if the group is found."""
    from covey.audit import suite_of

    opened = open_runs(config, store)
    stored = blocking(opened.get(run_id))
    record = stored.record
    try:
        found = locate_run(opened, record, config, group).group
    except UsageError as error:
        if group is not None or config is not None:
            raise
        why = error if record.opening.origin else "It began in a program: pass --group module:name."
        _log.warning(
            "the run's group was not found, so its schemas and contract are unknown. %s", why
        )
        found = None
    if found is not None and group_spec(found).digest != record.opening.definition:
        _log.warning('"%s" has changed since this run. Its current schemas are used.', found.name)
    return suite_of(stored.result(), found, golden=golden)


def require_run_for(
    run_id: str | None, config: Path | None, store: Path | None, group: str | None
) -> None:
    """Refuse the options that locate a run, unless `--run` names one."""
    if run_id is None and (config or store or group):
        raise UsageError("--config, --store and --group say where a run is, so they need --run ID.")


def read_contract(reference: str) -> Contract:
    """The contract in a TOML file, or at module:name.

    Raises:
        UsageError: There is none there.
    """
    if reference.lower().endswith(".toml"):
        contract = make_contract(Table.read(Path(reference)))
        if contract is None:
            raise UsageError(f"{reference}: there is no [contract] table at its top level.")
        return contract
    if ":" not in reference:
        raise UsageError(f'--contract takes a .toml file or module:name, not "{reference}".')
    found = import_object(reference, Path.cwd())
    found = getattr(found, "contract", found)
    if not isinstance(found, Contract):
        raise UsageError(f"{reference} is neither a covey.Contract nor a group that has one.")
    return found


@contextlib.contextmanager
def counting_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A progress bar for work whose size is known only once it has begun."""
    if not sys.stderr.isatty():  # importing what draws it takes longer than a small audit
        yield None
        return
    with progress_bar(label, 100) as show:
        yield lambda done, total: show(100 * done // total)
