"""Groups over HTTP, inside your own ASGI application. It needs the `serve` extra."""

import functools
import importlib.util
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from covey._errors import UsageError, missing_extra, require_number

if not all(map(importlib.util.find_spec, ("a2a", "prometheus_client", "starlette"))):
    raise missing_extra("serve", "covey.serve")

from starlette.requests import Request

from covey._runtime import Group
from covey._serve.announcing import Wait, make_deliver
from covey._serve.callers import Caller
from covey._serve.guard import TOKEN_VARIABLE, Guard
from covey._serve.mounted import App
from covey._serve.routes import Routes
from covey._serve.run_log import log_stop
from covey._serve.served import Served
from covey._serve.server import Server

__all__ = ["App", "Caller", "Wait", "app"]


def app(
    groups: Sequence[Group],
    *,
    auth: Callable[[Request], Caller | Awaitable[Caller | None] | None] | None = None,
    deps: Any = None,
    on_wait: Callable[[Wait], Any] | str | None = None,
    origins: Sequence[str] = (),
    max_runs: int = 1000,
    max_runs_per_caller: int | None = None,
    max_body: int = 1_000_000,
    grace: float = 10,
    log_text: bool = False,
) -> App:
    """Make an ASGI app with the routes of `covey serve`, to run by itself or mount under a prefix.

    Args:
        groups: What to serve. They must have the same store.
        auth: Takes Starlette's request, and returns its `Caller`, or `None` for a 401. It may be
            async. Whoever sends COVEY_TOKEN is an operator, and skips this function.
        deps: `ctx.deps` in every run.
        on_wait: A function or a webhook's URL that gets a `Wait` when a run begins to wait for a
            person. It is tried again until it succeeds, and may get one twice.
        origins: Other origins whose pages may call it, such as "https://app.example.com".
        max_runs: With this many runs under way in this process, a request for another gets 429.
        max_runs_per_caller: The same for one caller's runs. Left out, a tenth of `max_runs`.
        max_body: The most bytes in one request.
        grace: The seconds within which it stops. Runs may finish meanwhile.
        log_text: Add the message and the answer to each run's line in the log "covey.runs".

    Returns:
        The app.

    Raises:
        UsageError: An argument is wrong, or there is neither `auth` nor COVEY_TOKEN.

    Examples:
        >>> import covey
        >>> from starlette.applications import Starlette
        >>> desk = covey.Group("desk", covey.RoundRobin(), [covey.Agent("a", model="openai:gpt-5")])
        >>> def auth(request):
        ...     user = request.session.get("user")
        ...     return user and covey.serve.Caller(user, facts={"customer": user})
        >>> agents = covey.serve.app([desk], auth=auth)
        >>> site = Starlette(lifespan=agents.lifespan)
        >>> site.mount("/agents", agents)
    """
    require_number("max_runs", max_runs, least=1, whole=True)
    if max_runs_per_caller is not None:
        require_number("max_runs_per_caller", max_runs_per_caller, least=1, whole=True)
    require_number("max_body", max_body, least=1, whole=True)
    require_number("grace", grace)
    served, guard = Served.of_groups(groups), Guard(auth, origins, max_body)
    if not guard.requires_login:
        raise UsageError(
            f"Anyone who reaches this app could approve calls. Give auth, or set {TOKEN_VARIABLE}."
        )
    deliver = None if on_wait is None else make_deliver(on_wait)

    def build() -> tuple[Server, Routes]:
        server = Server(served, grace=grace, max_runs=max_runs, deps=deps, on_wait=deliver)
        server.drives.on_stop.append(functools.partial(log_stop, with_text=log_text))
        return server, Routes(server, guard, max_runs_per_caller=max_runs_per_caller)

    return App(build)
