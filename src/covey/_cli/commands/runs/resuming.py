"""The `covey runs` commands that answer, resume, fork or cancel a run."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from covey._cli.locating import NOTEBOOK, is_from_an_older_notebook, locate_run, open_runs
from covey._cli.options import (
    AllowChangedFlag,
    ConfigOption,
    DepsOption,
    GroupOption,
    RunArgument,
    StoreOption,
)
from covey._cli.output import (
    JsonFlag,
    print_json,
    say,
    stdout_reserved,
)
from covey._cli.running import exit_for, watch_run
from covey._errors import UsageError
from covey._runtime import (
    Answer,
    RunRequest,
    group_spec,
)
from covey._threads import blocking

RequestArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="REQUEST",
        help="The request's id. With it, a late answer cannot go to the run's next request.",
    ),
]
NoResumeFlag = Annotated[
    bool,
    typer.Option("--no-resume", help="Only record the answer. Your own program resumes the run."),
]

ByOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Your name, to record with the answer.")
]


def _answer_and_resume(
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


def resume(
    run_id: RunArgument,
    allow_changed: AllowChangedFlag = False,
    group: GroupOption = None,
    deps: DepsOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Resume an interrupted run, or retry a failed one."""
    _answer_and_resume(run_id, None, False, allow_changed, group, deps, config, store, as_json)


def fork(
    parent: RunArgument,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="EVENT", help="Reuse every step before this event. Give its id or number."
        ),
    ] = None,
    run_id: Annotated[str | None, typer.Option(metavar="NEW", help="An id for the fork.")] = None,
    group: GroupOption = None,
    deps: DepsOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a recorded run again as a new one, with the group as it is now.

    Without --at, recorded steps are reused up to the first whose input has changed. A side effect
    that the old run made is not made again, and any other waits for approval.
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
    _answer_and_resume(
        run_id, answer, no_resume, allow_changed, group, deps, config, store, as_json
    )


def deny(
    run_id: RunArgument,
    request: RequestArgument = None,
    reason: Annotated[str, typer.Option(help="The reason, which the agent is told.")] = "",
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
    _answer_and_resume(
        run_id, answer, no_resume, allow_changed, group, deps, config, store, as_json
    )


def resolve(
    run_id: RunArgument,
    request: RequestArgument = None,
    text: Annotated[str | None, typer.Option("--answer", help="The answer to a question.")] = None,
    done: Annotated[
        bool | None, typer.Option("--done/--not-done", help="Whether a call in doubt happened.")
    ] = None,
    result: Annotated[
        str | None, typer.Option(help="With --done: what the call returned, as text or JSON.")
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
    """Answer a question or settle a call in doubt, and resume the run."""
    answer = Answer.resolve(request, text, done, result, by)
    _answer_and_resume(
        run_id, answer, no_resume, allow_changed, group, deps, config, store, as_json
    )


def cancel(run_id: RunArgument, config: ConfigOption = None, store: StoreOption = None) -> None:
    """End a run permanently, wherever it is running."""
    opened = open_runs(config, store)
    blocking(opened.cancel(run_id))
    say(f"Run {run_id} is cancelled.")
    for doubt in blocking(opened.get(run_id)).result().pending:
        say(f"Still in doubt: {doubt.text}", "yellow")
