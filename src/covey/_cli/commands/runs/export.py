"""`covey runs export`."""

from typing import Annotated

import typer

from covey._cli.options import ConfigOption, GroupOption, RunArgument, StoreOption
from covey._cli.output import OutOption, print_json, stdout_reserved
from covey._cli.suites import GoldenFlag, recorded_suite
from covey._files import write_atomically
from covey._trace.redaction import redact_suite


def export(
    run_id: RunArgument,
    out: OutOption = None,
    golden: GoldenFlag = False,
    redact: Annotated[
        bool, typer.Option("--redact", help="Replace all texts and values with tokens.")
    ] = False,
    config: ConfigOption = None,
    store: StoreOption = None,
    group: GroupOption = None,
) -> None:
    """Write a run as a suite, for `covey check` and `covey audit`."""
    from covey._trace.cases import ANSWER_UNKNOWN
    from covey.audit._json import pretty

    with stdout_reserved():
        exported = recorded_suite(run_id, config, store, group, golden).to_dict()
    if redact:
        redact_suite(exported)
        exported["cases"][0]["metadata"][ANSWER_UNKNOWN] = True
    if out is None:
        print_json(exported)
    else:
        write_atomically(out, pretty(exported))
