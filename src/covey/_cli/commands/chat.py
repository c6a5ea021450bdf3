import contextlib
import secrets
import sys
from typing import Annotated

import typer

from covey._cli.locating import locate_group
from covey._cli.options import (
    BaseUrlOption,
    ConfigOption,
    DepsOption,
    FactOption,
    GroupArgument,
    ModelOption,
    SideEffectingOption,
    StoreOption,
    read_facts,
)
from covey._cli.output import say
from covey._cli.running import exit_for, watch_run
from covey._runtime import Answer, Group, Pending, Result, RunRequest, service_of
from covey._threads import blocking


def chat(
    group: GroupArgument,
    conversation: Annotated[
        str | None, typer.Option(help="Continue this conversation. [default: a new one]")
    ] = None,
    fact: FactOption = None,
    side_effecting: SideEffectingOption = None,
    deps: DepsOption = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Talk with a group. End with /quit or Ctrl-D."""
    found = locate_group(group, config, store, model, base_url, side_effecting=side_effecting or ())
    facts, live = read_facts(fact), found.make_deps(deps)
    conversation = conversation or f"chat-{secrets.token_hex(4)}"
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and history)
    say(f"To carry on later, pass --conversation {conversation}", "dim")
    result = None
    with contextlib.suppress(EOFError):
        while (message := input("you> ").strip()) not in ("/quit", "/exit"):
            if message:
                request = RunRequest(
                    message=message,
                    conversation=conversation,
                    facts=facts,
                    deps=live,
                    origin=found.origin,
                )
                result = watch_run(found.group, request)
                while result.status == "waiting" and _settle(found.group, result):
                    result = watch_run(found.group, RunRequest(run_id=result.run_id, deps=live))
    say()
    if result is not None:
        raise exit_for(result)


def _settle(group: Group, result: Result) -> bool:
    """Put what the run waits for to the person at the terminal. False if they leave it."""
    if not sys.stdin.isatty():  # the next line of a script is a message, not an approval
        return False
    answer = _ask(result.pending[0])
    if answer is not None:
        blocking(service_of(group).answer(result.run_id, answer))
    return answer is not None


def _ask(request: Pending) -> Answer | None:
    say(request.text, "bold")
    if request.kind == "question":
        text = input("answer, or Enter to leave it> ").strip()
        return Answer.resolve(request.id, answer=text) if text else None
    question = "approve?" if request.kind == "approval" else "was it done?"
    reply = input(f"{question} y, n, or Enter to leave it> ").strip().casefold()
    if reply not in ("y", "yes", "n", "no"):
        return None
    if request.kind == "doubt":
        return Answer.resolve(request.id, done=reply.startswith("y"))
    return Answer.approve(request.id) if reply.startswith("y") else Answer.deny(request.id)


def register(app: typer.Typer) -> None:
    app.command()(chat)
