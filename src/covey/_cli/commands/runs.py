import datetime
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from covey._cli.locating import (
    NOTEBOOK,
    ConfigOption,
    DepsOption,
    GroupOption,
    RunArgument,
    StoreOption,
    is_from_an_older_notebook,
    locate_run,
    open_runs,
)
from covey._cli.output import (
    HtmlOption,
    JsonFlag,
    print_json,
    print_table,
    save_page,
    say,
    stdout_reserved,
)
from covey._cli.running import exit_for, summarise, watch_run
from covey._errors import UsageError, require_choice
from covey._report.captions import brief, caption
from covey._runtime import (
    STATUSES,
    Answer,
    Cost,
    Journal,
    RecordedCall,
    RunFilter,
    RunRequest,
    RunSummary,
    StoredRun,
    Usage,
    group_spec,
    not_recorded_in,
    page_of_runs,
    timeline_of,
)
from covey._threads import blocking

runs_app = typer.Typer(
    help="Look at recorded runs, and answer those that wait.", no_args_is_help=True
)

RequestArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="REQUEST", help="The request's id. Give it, so that a late answer is refused."
    ),
]
AllowChangedFlag = Annotated[
    bool, typer.Option("--allow-changed", help="Resume though the group has changed.")
]
NoResumeFlag = Annotated[
    bool,
    typer.Option("--no-resume", help="Record the answer, and leave the resuming to your program."),
]

ByOption = Annotated[str | None, typer.Option(metavar="NAME", help="Who answers, for the record.")]


@runs_app.command("list")
def list_runs(
    group: Annotated[str | None, typer.Option(help="Only this group's.")] = None,
    status: Annotated[str | None, typer.Option(help=f"Only: {', '.join(STATUSES)}.")] = None,
    conversation: Annotated[str | None, typer.Option(help="Only this conversation's.")] = None,
    error_code: Annotated[
        str | None, typer.Option(metavar="CODE", help="Only those that failed so, as TIMEOUT.")
    ] = None,
    waiting_for: Annotated[
        str | None, typer.Option(metavar="KIND", help="Only: approval, question, doubt.")
    ] = None,
    search: Annotated[
        str | None, typer.Option(metavar="WORDS", help="In the id, message or answer.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1)] = 50,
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


@runs_app.command()
def show(
    run_id: RunArgument,
    call: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Print what this model call was sent.")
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


def print_usage(usage: Mapping[str, Usage], journal: Journal | None = None) -> None:
    """Without a journal, tokens that cost nothing are taken to have no known price."""

    def row(name: str, used: Usage) -> list[object]:
        cost = (
            journal.cost(name) if journal else Cost(used.cost, bool(used.tokens and not used.cost))
        )
        return [name, used.turns, used.requests, used.input_tokens, used.output_tokens, cost]

    columns = ["agent", "turns", "requests", "tokens in", "tokens out", "cost"]
    print_table(columns, (row(*each) for each in usage.items()))


def local_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(" ", "seconds")


def _carry_on(
    run_id: str,
    answer: Answer | None,
    no_resume: bool,
    allow_changed: bool,
    group: str | None,
    deps: str | None,
    config: Path | None,
    store: Path | None,
    as_json: bool,
) -> None:
    opened = open_runs(config, store)
    record = blocking(opened.get_record(run_id))
    in_a_program = not (record.opening.origin or group or config)
    if answer is not None and (no_resume or in_a_program):
        blocking(opened.answer(run_id, answer))
        if as_json:
            status = blocking(opened.status_of(blocking(opened.get_record(run_id))))
            print_json({"run_id": run_id, "status": status})
        else:
            say(f"Recorded. Run {run_id} will use it when it is resumed.")
        return
    with stdout_reserved(as_json):
        found = locate_run(opened, record, config, group)
        live = found.make_deps(deps or record.opening.origin.get("deps"))
    allow_changed = allow_changed or is_from_an_older_notebook(opened, record)
    request = RunRequest(run_id=run_id, deps=live, allow_changed=allow_changed)
    request.check_against(group_spec(found.group), record)
    if answer is not None:
        answer.check_edit(group_spec(found.group), record)
        blocking(opened.answer(run_id, answer))
    raise exit_for(watch_run(found.group, request, as_json=as_json))


@runs_app.command()
def resume(
    run_id: RunArgument,
    allow_changed: AllowChangedFlag = False,
    group: GroupOption = None,
    deps: DepsOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Carry on with a run that was interrupted, or try a failed one again."""
    _carry_on(run_id, None, False, allow_changed, group, deps, config, store, as_json)


@runs_app.command()
def fork(
    parent: RunArgument,
    at: Annotated[
        str | None,
        typer.Option(metavar="EVENT", help="Keep all before this event: its id, or its number."),
    ] = None,
    run_id: Annotated[str | None, typer.Option(metavar="NEW", help="The fork's own id.")] = None,
    group: GroupOption = None,
    deps: DepsOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a new run from a run's record, under today's definition.

    Without --at, steps are kept until the first whose input has changed. A side effect that the
    run made is answered from its record, and any other waits for approval.
    """
    opened = open_runs(config, store)
    record = blocking(opened.get_record(parent))
    if record.opening.origin.get("group") == NOTEBOOK:
        raise UsageError(
            "A fork would write over this run's notebook. Use `covey notebook --continue`."
        )
    with stdout_reserved(as_json):
        found = locate_run(opened, record, config, group)
        live = found.make_deps(deps or record.opening.origin.get("deps"))
    request = blocking(opened.fork_request(group_spec(found.group), parent, at, run_id))
    request.deps, request.origin = live, found.origin
    result = watch_run(found.group, request, as_json=as_json)
    if not as_json:
        parted = blocking(opened.get(result.run_id)).journal.parted
        say(
            f"It parts from {parent}: {parted.reason}." if parted else "Every step was kept.", "dim"
        )
    raise exit_for(result)


@runs_app.command()
def approve(
    run_id: RunArgument,
    request: RequestArgument = None,
    arguments: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Change some arguments, as in '{\"amount\": 50}'."),
    ] = None,
    by: ByOption = None,
    no_resume: NoResumeFlag = False,
    allow_changed: AllowChangedFlag = False,
    group: GroupOption = None,
    deps: DepsOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Let a call go ahead, and resume the run."""
    try:
        changes = None if arguments is None else msgspec.json.decode(arguments, type=dict)
    except msgspec.DecodeError as error:
        raise UsageError(
            f'--arguments is a JSON object, such as {{"amount": 50}}: {error}'
        ) from None
    answer = Answer.approve(request, changes, by)
    _carry_on(run_id, answer, no_resume, allow_changed, group, deps, config, store, as_json)


@runs_app.command()
def deny(
    run_id: RunArgument,
    request: RequestArgument = None,
    reason: Annotated[str, typer.Option(help="What the agent is told.")] = "",
    by: ByOption = None,
    no_resume: NoResumeFlag = False,
    allow_changed: AllowChangedFlag = False,
    group: GroupOption = None,
    deps: DepsOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Refuse a call or a question, and resume the run."""
    answer = Answer.deny(request, reason, by)
    _carry_on(run_id, answer, no_resume, allow_changed, group, deps, config, store, as_json)


@runs_app.command()
def resolve(
    run_id: RunArgument,
    request: RequestArgument = None,
    text: Annotated[str | None, typer.Option("--answer", help="The answer to a question.")] = None,
    done: Annotated[
        bool | None, typer.Option("--done/--not-done", help="Whether a call in doubt happened.")
    ] = None,
    result: Annotated[str | None, typer.Option(help="What it returned: text, or JSON.")] = None,
    by: ByOption = None,
    no_resume: NoResumeFlag = False,
    allow_changed: AllowChangedFlag = False,
    group: GroupOption = None,
    deps: DepsOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer a question or settle a call in doubt, and resume the run."""
    answer = Answer.resolve(request, text, done, result, by)
    _carry_on(run_id, answer, no_resume, allow_changed, group, deps, config, store, as_json)


@runs_app.command()
def cancel(run_id: RunArgument, config: ConfigOption = None, store: StoreOption = None) -> None:
    """End a run for good, wherever it is running."""
    opened = open_runs(config, store)
    blocking(opened.cancel(run_id))
    say(f"Run {run_id} is cancelled.")
    for doubt in blocking(opened.get(run_id)).result().pending:
        say(f"Still in doubt: {doubt.text}", "yellow")


@runs_app.command()
def delete(
    run_ids: Annotated[list[str], typer.Argument(metavar="RUN_ID")],
    force: Annotated[bool, typer.Option("--force", help="Though unfinished or in doubt.")] = False,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Delete runs. Their ids cannot be used again, so nothing that they did is repeated."""
    blocking(open_runs(config, store).delete(run_ids, force=force))
    say(f"Deleted {_runs(len(set(run_ids)))}.")


def _seconds_in(age: str) -> float:
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw]?)", age.strip())):
        raise UsageError(f'An age is a number with s, m, h, d or w, such as 30d, not "{age}".')
    return float(found[1]) * units[found[2]]


def _runs(count: int) -> str:
    return f"{count:,} run{'s' * (count != 1)}"


@runs_app.command()
def prune(
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Such as 30d, 12h or 90m; or seconds.")
    ] = None,
    keep: Annotated[int | None, typer.Option(min=0, help="Spare this many of the newest.")] = None,
    group: Annotated[str | None, typer.Option(help="Only this group's.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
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
    say(f"{'Would delete' if dry_run else 'Deleted'} {_runs(len(pruned))}.")


@runs_app.command()
def forget(
    conversation: Annotated[str, typer.Argument(metavar="CONVERSATION")],
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Remove a conversation from every group: its runs, messages, state and memory."""
    gone = blocking(open_runs(config, store).forget(conversation))
    say(f"Forgot {_runs(gone.runs)} and {gone.messages:,} stored messages.")
    for block in gone.review:
        say(f"The block {block} was rewritten since, and may still hold some of it.", "yellow")


def register(app: typer.Typer) -> None:
    app.add_typer(runs_app, name="runs")
