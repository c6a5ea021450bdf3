"""The entry point: it gathers the commands, and turns errors into messages and exit codes."""

import importlib
import inspect
import io
import logging
import os
import pkgutil
import sys
import threading
import time
import traceback
from typing import Annotated

import typer

from covey._cli import commands
from covey._cli.output import BAD_USAGE, FOUND_SOMETHING, LogFormatter, say
from covey._cli.overwriting import OutputCheckingCommand
from covey._errors import CoveyError, Failure

_INTERRUPTED = 130
_THREAD_SECONDS = 1
# The order of the help page. Commands that are not named here follow.
_FIRST = ("demo", "init", "run", "chat", "runs", "sim", "check", "audit")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"covey {version('covey')}")
        raise typer.Exit


def _options(
    verbose: Annotated[bool, typer.Option("--verbose", help="Log what covey does.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Groups of agents that survive hangs, loops and crashes.

    Exit 0: success. 1: a run failed, or a check found something. 2: bad usage or input.
    3: a run is waiting for a person.
    """
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(name)s: %(message)s" if verbose else "warning: %(message)s"
    handler.setFormatter(LogFormatter(layout))
    if not verbose:
        handler.addFilter(logging.Filter("covey"))
    logging.getLogger().addHandler(handler)
    logging.getLogger("covey").setLevel(logging.DEBUG if verbose else logging.WARNING)


def make_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # rich help alone would double the time to start
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in sorted(names, key=lambda n: _FIRST.index(n) if n in _FIRST else len(_FIRST)):
        importlib.import_module(f"{commands.__name__}.{name}").register(app)
    _finish_commands(app)
    return app


def _finish_commands(app: typer.Typer) -> None:
    for command in app.registered_commands:
        command.cls = OutputCheckingCommand
        # Left to itself, a listing cuts a summary short to fit one line.
        summary = (inspect.getdoc(command.callback) or "").partition("\n")[0]
        command.short_help = summary.partition(". ")[0].removesuffix(".") + "."
    for group in app.registered_groups:
        if group.typer_instance is not None:
            _finish_commands(group.typer_instance)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a model's letters
    try:
        _run_command()
    except SystemExit as stop:
        _abandon_stuck_threads(stop.code)
        raise


def _abandon_stuck_threads(code: object) -> None:
    """Python waits at exit for every thread, also one that a member left hanging."""
    give_up = time.monotonic() + _THREAD_SECONDS
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(0, give_up - time.monotonic()))
            if thread.is_alive():
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(code if isinstance(code, int) else 0)


def _run_command() -> None:
    arguments = sys.argv[1:]
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if "--verbose" in options:  # it is accepted anywhere on the line
        arguments.remove("--verbose")
        arguments.insert(0, "--verbose")
    try:
        make_app()(arguments, prog_name="covey")
    except CoveyError as error:
        logging.getLogger("covey").debug("the command failed", exc_info=error)
        say(f"error: {error}", "red", stderr=True)
        sys.exit(FOUND_SOMETHING if isinstance(error, Failure) else BAD_USAGE)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(FOUND_SOMETHING)
    except Exception as error:
        if isinstance(error, UnicodeEncodeError) and error.object in arguments:
            say(f'error: "{error.object}" is not UTF-8. Give it as UTF-8.', "red", stderr=True)
            sys.exit(BAD_USAGE)
        say(traceback.format_exc(), stderr=True, end="")  # Python would print escape codes raw
        sys.exit(FOUND_SOMETHING)
