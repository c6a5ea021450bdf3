"""`covey liveness`."""

from typing import Annotated

import typer

from covey._cli.options import ParamOption, read_params
from covey._cli.output import (
    FOUND_SOMETHING,
    HtmlOption,
    JsonFlag,
    print_json,
    save_page,
    say,
    stdout_reserved,
)

_STYLES = {"passed": "green", "failed": "red", "skipped": "dim"}


def liveness(
    scenario: Annotated[
        str,
        typer.Argument(
            metavar="SCENARIO",
            help="A YAML file, or a built-in scenario: outage, loss, partition, heavy_tails or "
            "changing_pace.",
        ),
    ] = "outage",
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The random seed. [default: the scenario's]")
    ] = None,
    detector: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The detector: phi_accrual, fixed_timeout, a plug-in or module:name.",
        ),
    ] = None,
    param: ParamOption = None,
    probes: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="How many probes a peer must miss before it counts as gone."
        ),
    ] = None,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Judge a failure detector on a simulated network."""
    from covey.liveness import run_scenario

    with stdout_reserved(as_json):
        report = run_scenario(
            scenario, seed=seed, detector=detector, settings=read_params(param), probes=probes
        )
    if as_json:
        print_json(report.to_dict())
    else:
        say(f"{report.scenario}: {report.detector}, {report.probes} probes, seed {report.seed}")
        for each in report.validators:
            say(f"{each.status:8}{each.name:16}{each.message}", _STYLES[each.status])
        if report.mean_detection_time is not None:
            most = report.max_detection_time
            say(f"Detection time: {report.mean_detection_time:.1f} s on average, at most {most:g}")
        lasting = report.mean_mistake_duration
        say(
            f"False verdicts: {report.mistakes} in {report.heartbeats:,} heartbeats"
            + ("" if lasting is None else f", lasting {lasting:.1f} s on average")
        )
    if html:
        from covey._report.liveness import liveness_page

        save_page(html, liveness_page(report))
    raise typer.Exit(0 if report.passed else FOUND_SOMETHING)


def register(app: typer.Typer) -> None:
    app.command()(liveness)
