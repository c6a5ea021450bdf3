"""`covey runs list` and `covey runs show`."""

from typing import Annotated

import msgspec
import typer

from covey._cli.locating import open_runs
from covey._cli.options import ConfigOption, RunArgument, StoreOption
from covey._cli.output import (
    HtmlOption,
    JsonFlag,
    local_time,
    print_json,
    print_table,
    save_page,
    say,
)
from covey._cli.running import print_usage, summarise
from covey._errors import UsageError, require_choice
from covey._report.captions import brief, caption
from covey._runtime import (
    STATUSES,
    RecordedCall,
    RunFilter,
    RunSummary,
    StoredRun,
    not_recorded_in,
    page_of_runs,
    timeline_of,
)
from covey._threads import blocking


def list_runs(
    group: Annotated[str | None, typer.Option(help="Only runs of this group.")] = None,
    status: Annotated[
        str | None, typer.Option(help=f"Only runs with this status: {', '.join(STATUSES)}.")
    ] = None,
    conversation: Annotated[
        str | None, typer.Option(help="Only runs of this conversation.")
    ] = None,
    error_code: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="Only runs that failed with this code, such as TIMEOUT."),
    ] = None,
    waiting_for: Annotated[
        str | None,
        typer.Option(
            metavar="KIND", help="Only runs that wait for an approval, question or doubt."
        ),
    ] = None,
    search: Annotated[
        str | None,
        typer.Option(
            metavar="WORDS", help="Only runs with these words in their id, message or answer."
        ),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most runs to list.")] = 50,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List runs, the newest first."""
    if status is not None:
        require_choice("--status", status, STATUSES)
    wanted = RunFilter(
        group=group,
        status=status,
        conversation=conversation,
        error_code=error_code,
        waiting_for=waiting_for,
        search=search,
    )
    page, more = blocking(page_of_runs(open_runs(config, store), wanted, limit))
    runs = [each.summary for each in page]
    if as_json:
        times = ({"started": local_time(r.started), "updated": local_time(r.updated)} for r in runs)
        print_json([msgspec.to_builtins(run) | at for run, at in zip(runs, times, strict=True)])
        return
    columns = "run", "group", "status", "error", "waits for", "cost", "started"
    print_table([*columns, "conversation", "message"], map(_row, runs))
    if more:
        say("There are older ones. Raise --limit to see them.", "dim", stderr=True)


def _row(run: RunSummary) -> list[str]:
    waits = (f"{each.kind} of {each.tool}" if each.tool else each.kind for each in run.pending)
    return [
        *(run.run_id, run.group, run.status + ", contract broken" * bool(run.violations)),
        *(run.error_code or "", brief(", ".join(waits)), run.cost_text, local_time(run.started)),
        *(run.conversation or "", brief(run.message)[:60]),
    ]


def show(
    run_id: RunArgument,
    call: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Print the prompt and reply of the Nth model call."),
    ] = None,
    html: HtmlOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what a run did, what its models were sent, and what it waits for."""
    from covey._report.run import prompt_of, run_page

    opened = open_runs(config, store)
    record, journal = stored = blocking(opened.get(run_id))
    result, status = stored.result(), blocking(opened.status_of(record))
    calls = blocking(opened.model_calls(stored))
    if call is not None and call > len(calls):
        raise UsageError(f'Run "{run_id}" has {len(calls)} model calls, so there is no {call}.')
    if html:
        save_page(html, run_page(stored, status, calls))
    if call is not None and as_json:
        print_json(calls[call - 1])
    elif call is not None:
        for heading, text in prompt_of(calls[call - 1]):
            say(f"[{heading}]", "bold")
            say(f"{text}\n")
    elif as_json:
        about = {"group": record.group, "message": record.opening.message, "status": status}
        account = {
            "events": [event.to_dict() for event in result.trace.events],
            "model_calls": calls,
            "timeline": timeline_of(journal),
            "cost": journal.cost().total,
            "fork": record.opening.fork,
            "not_recorded": not_recorded_in(record),
        }
        print_json({**result.to_dict(), **about, **account})
    else:
        _print_run(stored, calls)
        summarise(result, opened.place, status=status)


def _print_run(run: StoredRun, calls: list[RecordedCall]) -> None:
    from covey._report.run import cost_of

    record, journal = run
    say(f"{record.group}, run {record.id}, started {local_time(record.created)}", "bold")
    if (fork := record.opening.fork) is not None:
        say(f"A fork of {fork.parent}{f', made by {fork.by}' if fork.by else ''}.")
    if missing := not_recorded_in(record):
        say(missing, "dim")
    number = {event_id: n for n, event_id in enumerate(journal.events, 1)}
    rows: list[tuple[float, list[object]]] = [
        (
            n,
            [
                n,
                brief(" ".join(str(number[e]) for e in each.depends_on)),
                each.actor_id,
                caption(each),
            ],
        )
        for n, each in enumerate(journal.events.values(), 1)
    ]
    rows += [
        (
            moment.position + 0.5,
            ["", "", moment.agent or "", f"{moment.kind}: {brief(moment.text)}"],
        )
        for moment in timeline_of(journal)
        if moment.event is None or moment.kind == "fork"
    ]
    print_table(["#", "after", "who", "what"], (row for _, row in sorted(rows, key=lambda r: r[0])))
    say()
    if calls:
        print_table(
            ["call", "agent", "model", "status", "failed tries", "cost"],
            (
                [n, each.agent, each.model, each.status, len(each.failed_tries), cost_of(each)]
                for n, each in enumerate(calls, 1)
            ),
        )
        say("To see what one was sent, add --call N.\n", "dim")
    print_usage(journal.usage, journal)
    say()
