from __future__ import annotations

import asyncio
import contextlib
import enum
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey._cli.locating import locate_in_python, make_deps, python_groups, refuse_side_effecting
from covey._cli.options import (
    BaseUrlOption,
    ConfigOption,
    DepsOption,
    ModelOption,
    SideEffectingOption,
    StoreOption,
)
from covey._cli.output import harmless, say
from covey._cli.running import any_scripted, run_async, summarise
from covey._config.models import Override
from covey._config.project import Project, find_config
from covey._config.serving import ServeSettings, serve_settings
from covey._config.sources import WebhookFeed
from covey._config.table import Table
from covey._errors import UsageError, missing_extra
from covey._importing import import_object
from covey._runtime import StorePlace, group_spec, is_url

if TYPE_CHECKING:
    from covey._serve.drives import RunStop
    from covey._serve.served import Served
    from covey._serve.server import Job, Server

_PORT = 8350
_FOR_HTTP = ("a2a", "prometheus_client", "starlette", "uvicorn")


class Log(enum.StrEnum):
    TEXT = "text"
    JSON = "json"
    JSON_WITH_TEXT = "json-with-text"


def _show(log: Log, stop: RunStop) -> None:
    from covey._serve.run_log import line_for

    heading, result = f"{stop.group.name}, run {stop.result.run_id}", stop.result
    if log != Log.TEXT:
        print(line_for(stop, with_text=log == Log.JSON_WITH_TEXT), flush=True)
    elif result.status == "completed" and not result.violations:
        # Styled, this would be a fifth of what a run costs.
        print(harmless(f"{heading}: {result.text}"), flush=True)
    else:
        say(heading, "bold")
        summarise(result, stop.group.store, status=stop.status)


def serve(
    groups: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="GROUP",
            help="module:name of a group in Python, or of a list. [default: those of covey.toml]",
        ),
    ] = None,
    host: Annotated[
        str,
        typer.Option(
            help="The address to listen on. Any but loopback needs COVEY_TOKEN or --auth."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port. 0 picks a free one.")
    ] = _PORT,
    http: Annotated[bool, typer.Option(help="With --no-http, only timers and sources run.")] = True,
    auth: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:NAME", help="A function that takes a request and returns its Caller."
        ),
    ] = None,
    on_wait: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:NAME|URL",
            help="A function or webhook to call when a run waits for a person.",
        ),
    ] = None,
    log: Annotated[
        Log | None,
        typer.Option(help="How to print each run. [default: json with auth, otherwise text]"),
    ] = None,
    max_runs: Annotated[
        int, typer.Option(min=1, help="Refuse new runs while this many are under way.")
    ] = 1000,
    max_runs_per_caller: Annotated[
        int | None, typer.Option(min=1, help="The same limit for each caller. [default: a tenth]")
    ] = None,
    max_body: Annotated[
        int, typer.Option(min=1, help="The most bytes in one request.")
    ] = 1_000_000,
    grace: Annotated[
        float,
        typer.Option(min=0, help="Seconds that runs get to finish when the server is stopped."),
    ] = 10,
    side_effecting: SideEffectingOption = None,
    deps: DepsOption = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Serve groups over HTTP, with their timers and data sources."""
    from covey._serve.announcing import make_deliver
    from covey._serve.server import Server

    served = _find_served(
        groups, config, store, Override(model, base_url), deps, side_effecting or []
    )
    file = find_config(config)
    settings = serve_settings(Table.read(file)) if file else ServeSettings()
    folder = file.parent if file else Path.cwd()
    identify, hook = _load(auth, settings.auth, folder), _load(on_wait, settings.on_wait, folder)
    in_workers = served.runs.runs_outlive_caller
    server = Server(
        served,
        grace=grace,
        max_runs=max_runs,
        deps=make_deps(deps, Path.cwd() if groups else folder, in_workers=in_workers),
        on_wait=None if hook is None else make_deliver(hook),
    )
    layout = log or (Log.JSON if identify else Log.TEXT)
    server.drives.on_stop.append(functools.partial(_show, layout))
    url, jobs = None, list["Job"]()
    if _uses_http(server, http, is_optional=(host, port, identify) == ("127.0.0.1", _PORT, None)):
        from covey._serve.guard import Guard
        from covey._serve.routes import Routes
        from covey._serve.web import Web

        guard = Guard(identify, settings.origins, max_body)
        routes = Routes(server, guard, max_runs_per_caller=max_runs_per_caller)
        web = Web(routes.app, host, port, max_runs=max_runs, requires_login=guard.requires_login)
        url, jobs = web.url, [web.serve]
    # Standard output then has JSON alone.
    aside = layout != Log.TEXT
    run_async(_until_stopped(server, jobs, functools.partial(_print_banner, server, url, aside)))
    say("Stopped. What was queued or cut short goes on at the next start.", stderr=aside)


def _find_served(
    references: list[str] | None,
    config: Path | None,
    store: StorePlace | None,
    override: Override,
    deps: str | None,
    side_effecting: list[str],
) -> Served:
    from covey._serve.served import Served

    chosen = {"model": override.model, "base_url": override.base_url, "deps": deps}
    origin = {key: value for key, value in chosen.items() if value}
    if not references:
        refuse_side_effecting(side_effecting)
        return Served.of_project(Project.read(config, override=override, store=store), origin)
    found = [
        locate_in_python(group, reference, Path.cwd(), config, store, override, side_effecting)
        for reference in references
        for group in python_groups(reference, Path.cwd(), side_effecting)
    ]
    origins = {each.group.name: origin | each.origin for each in found}
    return Served.of_groups([each.group for each in found], origins)


def _load(flag: str | None, in_file: str | None, folder: Path) -> Any:
    reference = flag or in_file
    if reference is None or is_url(reference):
        return reference
    return import_object(reference, Path.cwd() if flag else folder)


def _uses_http(server: Server, wanted: bool, *, is_optional: bool) -> bool:
    """Without the extra, a server that was asked for nothing of HTTP still runs its jobs."""
    served = server.served
    hooks = [source for source in served.sources.values() if isinstance(source.feed, WebhookFeed)]
    if hooks and not wanted:
        raise hooks[0].table.error("a webhook needs HTTP. Leave out --no-http.")
    has_jobs = bool(server.watchers or served.sources)
    if not (has_jobs or (wanted and served.groups)):
        missing = "a group" if wanted else "a sleeptime group or a data source"
        raise UsageError(f"There is nothing to serve. Add {missing}.")
    if not wanted or all(map(importlib.util.find_spec, _FOR_HTTP)):
        return wanted
    lacking = missing_extra("serve", "HTTP")
    if hooks or not has_jobs or not is_optional:
        raise lacking
    say(str(lacking), "yellow", stderr=True)
    return False


def _print_banner(server: Server, url: str | None, aside: bool) -> None:
    served, tell = server.served, functools.partial(say, stderr=aside)
    groups = (group_spec(served.target(name)) for name in served.targets)
    if any_scripted(member for group in groups for member in group.everyone.values()):
        tell("A model here is scripted: its replies are written beforehand.", "dim")
    for name in server.watchers:
        tell(f"Watching with {name}.", "dim")
    for source in served.sources.values():
        tell(f"Reading {source.name} for {source.target}.", "dim")
    tell(f"Serving{f' at {url}' if url else ''}. Press Ctrl-C to stop.")


async def _until_stopped(server: Server, jobs: list[Job], on_ready: Callable[[], None]) -> None:
    store = server.served.store
    async with contextlib.AsyncExitStack() as held:
        if isinstance(store.place, Path):  # a second one on a file is as a rule a slip
            refusal = f"{store.place}: another `covey serve` is using this store."
            await held.enter_async_context(store.alone("serve", refusal))
        with contextlib.suppress(asyncio.CancelledError):
            await server.serve(*jobs, on_ready=on_ready)


def register(app: typer.Typer) -> None:
    app.command()(serve)
