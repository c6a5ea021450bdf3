import asyncio
import contextlib
import importlib.util
from typing import Annotated

import typer

from covey._cli.locating import (
    BaseUrlOption,
    ConfigOption,
    DepsOption,
    ModelOption,
    StoreOption,
    make_deps,
)
from covey._cli.output import harmless, say
from covey._cli.running import any_scripted, run_async, summarise
from covey._config.models import Override
from covey._config.project import Project
from covey._config.sources import WebhookFeed
from covey._errors import UsageError, missing_extra
from covey._runtime import Group, Result, spec_of

_PORT = 8350


def _show(group: Group, result: Result) -> None:
    heading = f"{group.name}, run {result.run_id}"
    if result.status == "completed" and not result.violations:
        # Styled, this would be a fifth of what a run costs.
        print(harmless(f"{heading}: {result.text}"), flush=True)
    else:
        say(heading, "bold")
        cancelled = result.error is not None and result.error.code == "CANCELLED"
        summarise(result, group.store, status="cancelled" if cancelled else "")


def serve(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs COVEY_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = _PORT,
    http: Annotated[bool, typer.Option(help="Without it, only timers and sources run.")] = True,
    max_runs: Annotated[
        int, typer.Option(min=1, help="With this many runs under way, requests are refused.")
    ] = 1000,
    max_body: Annotated[int, typer.Option(min=1, help="The bytes in one request.")] = 1_000_000,
    grace: Annotated[
        float, typer.Option(min=0, help="Seconds within which it stops. Runs may finish meanwhile.")
    ] = 10,
    deps: DepsOption = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Serve the groups over HTTP, and run their timers and data sources, until stopped."""
    from covey._serve.server import Server

    project = Project.read(config, override=Override(model, base_url), store=store)
    chosen = {"model": model, "base_url": base_url, "deps": deps}
    origin = {key: value for key, value in chosen.items() if value}
    hooks = [s for s in project.sources.values() if isinstance(s.feed, WebhookFeed)]
    if hooks and not http:
        raise hooks[0].table.error("a webhook needs HTTP. Leave out --no-http.")
    live = make_deps(deps, project.file.parent, in_workers=bool(project.temporal))
    server = Server(project, grace=grace, deps=live, origin=origin, on_result=_show)
    has_jobs = bool(server.watched or project.sources)
    if not (has_jobs or (http and project.groups)):
        wanted = "a group" if http else "a sleeptime group or a data source"
        raise UsageError(f"There is nothing to serve. Add {wanted}.")
    if http and not all(map(importlib.util.find_spec, ("a2a", "starlette", "uvicorn"))):
        lacking = missing_extra("serve", "HTTP")
        if hooks or not has_jobs or (host, port) != ("127.0.0.1", _PORT):
            raise lacking
        say(str(lacking), "yellow", stderr=True)
        http = False
    web = None
    if http:
        from covey._serve.web import Web

        web = Web(server, host=host, port=port, max_runs=max_runs, max_body=max_body)

    def announce() -> None:
        if any_scripted(map(spec_of, project.every_agent())):
            say("A model here is scripted: its replies are written beforehand.", "dim")
        for name in server.watched:
            say(f"Watching with {name}.", "dim")
        for source in project.sources.values():
            say(f"Reading {source.name} for {source.target}.", "dim")
        say(f"Serving{f' at {web.url}' if web else ''}. Press Ctrl-C to stop.")

    async def until_stopped() -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await server.serve(*([web.serve] if web else []), on_ready=announce)

    run_async(until_stopped())
    say("Stopped. What was queued or cut short goes on at the next start.")


def register(app: typer.Typer) -> None:
    app.command()(serve)
