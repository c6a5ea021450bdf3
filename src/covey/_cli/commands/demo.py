import contextlib
import tempfile
from pathlib import Path
from typing import Annotated, cast

import typer

from covey._cli.commands.sim import print_report
from covey._cli.live import LiveView
from covey._cli.options import BaseUrlOption, ModelOption, read_model
from covey._cli.output import progress_bar, say
from covey._cli.running import exit_for, run_async, watch_run
from covey._demo.audit import audit_run
from covey._demo.desk import MESSAGE, Ledger, refund_desk
from covey._errors import UsageError
from covey._patterns.pipeline import OnFailure
from covey._runtime import Group, RunRequest, ToolCallCompleted

_RUN_ID = "order-104"
_SEEDS = 500


def demo(
    keep: Annotated[
        Path | None, typer.Option(help="Keep the ledger and the store in this new folder.")
    ] = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
) -> None:
    """Watch a refund desk survive a stop, be simulated and be audited. It needs no key."""
    real = read_model(model, base_url)
    with tempfile.TemporaryDirectory(prefix="covey-demo-") as scratch:
        folder = _new_folder(keep) if keep else Path(scratch)
        ledger = Ledger(folder / "ledger.csv")
        desk = refund_desk(real, store=folder / "state.db")

        _heading("1. A refund desk is stopped just after it pays")
        say(f"Model: {real.name if real else 'scripted, so no key is needed'}. The tools are real.")
        say(f"Customer: {MESSAGE}")
        if run_async(_stop_after_refund(desk, ledger)):
            say("Stopped here, before the customer had an answer.", "red")

        _heading("2. The same run id again: it carries on, and pays nothing twice")
        result = watch_run(desk, RunRequest(message=MESSAGE, run_id=_RUN_ID, deps=ledger))
        say(f"\n{ledger.path.name}:\n{ledger.path.read_text().strip()}")
    _simulate()
    if result.status == "completed":
        _heading("5. Would an evaluator notice if that run had gone wrong?")
        audit_run(result, desk, say)
    raise exit_for(result)


def _simulate() -> None:
    from covey.sim import simulate

    for title, on_failure in (
        ('3. A plausible mistake, simulated: the risk stage has on_failure = "skip"', "skip"),
        ('4. The corrected desk, with on_failure = "abort"', "abort"),
    ):
        _heading(title)
        with progress_bar("seeds", _SEEDS) as progress:
            desk = refund_desk(on_failure=cast(OnFailure, on_failure))
            report = simulate(desk, MESSAGE, seeds=_SEEDS, progress=progress)
        print_report(report, [])


async def _stop_after_refund(desk: Group, ledger: Ledger) -> bool:
    view = LiveView()
    async with contextlib.aclosing(desk.stream(MESSAGE, run_id=_RUN_ID, deps=ledger)) as events:
        async for event in events:
            view(event)
            if isinstance(event, ToolCallCompleted) and event.tool == "refund":
                return True
    return False


def _new_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise UsageError(
            f"{folder}: cannot be made: {error.strerror}. Name a new folder."
        ) from None
    return folder


def _heading(text: str) -> None:
    say(f"\n{text}", "bold underline")


def register(app: typer.Typer) -> None:
    app.command()(demo)
