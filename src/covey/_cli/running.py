"""Driving a run from a command: the loop, the live view, the summary and the exit code."""

import asyncio
import contextlib
import functools
import logging
import shlex
import signal
import sysconfig
import traceback
from collections.abc import Coroutine, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import typer

from covey._cli.live import LiveView
from covey._cli.locating import store_path
from covey._cli.output import (
    FOUND_SOMETHING,
    WAITING,
    print_json,
    print_table,
    say,
    stdout_reserved,
)
from covey._config.table import shown
from covey._errors import UsageError
from covey._runtime import (
    Cost,
    Group,
    Journal,
    MemberSpec,
    Result,
    RunRequest,
    StorePlace,
    Usage,
    events,
    group_spec,
    service_of,
)
from covey._words import counted

T = TypeVar("T")

_CLEANUP_SECONDS = 0.2
# A resumed run would replay its way to the same end.
_FINAL = ("CANCELLED", "DENIED", "LOOP")
_LIBRARIES = ("<", f"{Path(__file__).parents[1]}/", *map(sysconfig.get_path, ("stdlib", "purelib")))
_HOW_TO_ANSWER = {
    "approval": ["approve {}", "deny {} --reason TEXT"],
    "question": ["resolve {} --answer TEXT"],
    "doubt": ["resolve {} --done [--result VALUE]", "resolve {} --not-done"],
}


def run_async(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but it abandons what will not stop, and SIGTERM is as Ctrl-C."""
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda _, context: logging.getLogger("covey").debug("%s", context))
    task = loop.create_task(main)

    def interrupt(*_: object) -> None:
        if task.cancelling():  # the second time, do not wait for the loop to be free
            raise KeyboardInterrupt
        task.cancel()
        loop.call_soon_threadsafe(lambda: None)

    earlier = {each: signal.signal(each, interrupt) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        return loop.run_until_complete(task)
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler)
        for _ in range(2):  # at its second cancellation, a body that swallows them is dropped
            if left := asyncio.all_tasks(loop):
                for straggler in left:
                    straggler.cancel()
                loop.run_until_complete(asyncio.wait(left, timeout=_CLEANUP_SECONDS))
        loop.close()


def watch_run(group: Group, request: RunRequest, *, as_json: bool = False) -> Result:
    """Drive a run in view of the user, and print how it ended."""
    view = LiveView()
    run_ids: list[str] = []

    def listen(event: events.GroupEvent) -> None:
        if isinstance(event, events.Started):
            run_ids.append(event.run_id)
            if not as_json:
                _introduce(group, event)
        elif not as_json:
            view(event)

    @functools.cache
    def queued() -> None:
        say("Waiting for the run ahead of this one in its conversation.", "dim", stderr=True)

    try:
        with stdout_reserved(as_json):
            result = run_async(service_of(group).start(group_spec(group), request, listen, queued))
    except KeyboardInterrupt:
        for run_id in run_ids:
            again = _command(group.store, "resume {}", run_id)
            say(f"\nStopped. Nothing is lost; carry on with: {again}", stderr=True)
        raise
    if as_json:
        print_json(result.to_dict())
    else:
        summarise(result, group.store, already_shown=view.last_text)
    return result


def any_scripted(agents: Iterable[MemberSpec]) -> bool:
    return any(model.name.startswith("scripted:") for agent in agents for model in agent.models)


def _introduce(group: Group, event: events.Started) -> None:
    verb = "resuming" if event.resumed else "run"
    say(f"{event.group} ({event.pattern}), {verb} {event.run_id}", "dim")
    if any_scripted(group_spec(group).everyone.values()):
        say("The model here is scripted: its replies are written beforehand.", "dim")


def summarise(
    result: Result, store: StorePlace | None, *, already_shown: str | None = None, status: str = ""
) -> None:
    if result.status == "completed" and result.text != already_shown:
        say(result.text)
    for violation in result.violations:
        say(f"contract broken: {violation}", "red")
    for request in result.pending:
        say(f"{request.agent}: {request.text}", "yellow")
        for how in _HOW_TO_ANSWER[request.kind] if result.status == "waiting" else ():
            say(f"  {_command(store, how, result.run_id, request.id)}")
    if result.error is not None and result.error.code != "UNFINISHED":
        say(f"error: {result.error} [{result.error.code}]", "red", stderr=True)
        if place := _raised_at(result.error.__cause__):
            say(f"  raised at {place}; --verbose shows the traceback", stderr=True)
        again = _command(store, "resume {}", result.run_id)
        if result.error.code.startswith("MAX_"):
            say(
                f"What was done is kept. Raise the limit, then: {again} --allow-changed",
                stderr=True,
            )
        elif result.error.code not in _FINAL and _has_more_to_try(result):
            say(f"What was done is kept. To try the rest again: {again}", stderr=True)
    used = result.total_usage
    figures = [counted(used.turns, "turn")]
    figures += [f"{used.tokens:,} tokens"] * bool(used.tokens)
    figures += [f"${used.cost:.4f}"] * bool(used.cost)
    say(f"{status or result.status}: {', '.join(figures)}", "dim")


def print_usage(usage: Mapping[str, Usage], journal: Journal | None = None) -> None:
    """Without a journal, tokens that cost nothing are taken to have no known price."""

    def row(name: str, used: Usage) -> list[object]:
        cost = (
            journal.cost(name) if journal else Cost(used.cost, bool(used.tokens and not used.cost))
        )
        return [name, used.turns, used.requests, used.input_tokens, used.output_tokens, cost]

    columns = ["agent", "turns", "requests", "tokens in", "tokens out", "cost"]
    print_table(columns, (row(*each) for each in usage.items()))


def _raised_at(error: BaseException | None) -> str | None:
    """The last line of the user's own code that the error came through."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    return f"{shown(Path(own[-1].filename))}, line {own[-1].lineno}" if own else None


def _has_more_to_try(result: Result) -> bool:
    """Where no turn or call failed, a resumed run would only come to the same end."""
    return any(e.status == "failed" and e.event_id != "end" for e in result.trace.events)


def _command(store: StorePlace | None, template: str, *ids: str) -> str:
    line = "covey runs " + template.replace("{}", shlex.join(ids))
    if store is not None:
        with contextlib.suppress(UsageError):
            if _resolved(store) == _resolved(store_path()):
                return line
        line += f" --store {shlex.quote(shown(store) if isinstance(store, Path) else str(store))}"
    return line


def _resolved(store: StorePlace) -> StorePlace:
    return store.resolve() if isinstance(store, Path) else store


def exit_for(result: Result) -> typer.Exit:
    if result.status == "waiting":
        return typer.Exit(WAITING)
    return typer.Exit(FOUND_SOMETHING if result.error or result.violations else 0)
