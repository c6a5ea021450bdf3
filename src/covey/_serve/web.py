"""The HTTP server: its socket, and its three protocols behind one guard."""

import asyncio
import contextlib
import logging
import os
import resource
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from covey._agents.remote import import_a2a
from covey._errors import CoveyError, UsageError
from covey._serve.api import Api
from covey._serve.chat import Chat
from covey._serve.guard import TOKEN_VARIABLE, Guard, is_loopback
from covey._serve.openapi import describe
from covey._serve.runs import Refusal, Runs
from covey._serve.server import Server
from covey._serve.wire import Endpoint, as_json, as_refusal

_LEAST_TOKEN = 16
_BACKLOG = 4096
# Longer than clients keep a connection, so that it is never closed under a request.
_IDLE_SECONDS = 75
_EXPECTED = (CoveyError, HTTPException)


def _read_token(host: str) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    advice = f"export {TOKEN_VARIABLE}=$(openssl rand -hex 32)"
    if token is None and not is_loopback(host):
        raise UsageError(f'Others can reach "{host}", so serving there needs a token: {advice}')
    if token is not None and not (len(token) >= _LEAST_TOKEN and token.isascii()):
        raise UsageError(
            f"{TOKEN_VARIABLE} needs {_LEAST_TOKEN} or more ASCII characters: {advice}"
        )
    return token


def _allow_sockets(count: int) -> None:
    """The usual limit of 1,024 open files is too few for a client and a model for each run."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command has its own handlers


class _Route(Route):
    """Matches the path as it was sent, so that an escaped slash in a name divides nothing."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, found = super().matches({**scope, "path": scope["raw_path"].decode("latin-1")})
        if names := found.get("path_params"):
            found["path_params"] = {key: unquote(name) for key, name in names.items()}
        return match, found


class Web:
    """It listens from the moment that it is made, so that a port in use is found at once."""

    def __init__(
        self, server: Server, *, host: str, port: int, max_runs: int, max_body: int
    ) -> None:
        token = _read_token(host)
        _allow_sockets(1024 + 8 * max_runs)
        host = host.strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            reason = (error.strerror or str(error)).partition(" (")[0]
            raise UsageError(
                f"Cannot listen on {host}, port {port}: {reason}. Change --host or --port."
            ) from None
        # Connections inherit this. Without it, a reply waits 40 ms between its head and its body.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"
        self._has_token = token is not None
        self._runs = Runs(server, max_runs=max_runs)
        self._a2a: asyncio.Future[Any] | None = None
        self._dispatchers: dict[str, Any] = {}
        card = "/a2a/{group}/.well-known/agent-card.json"
        self._endpoints = [
            *Api(self._runs).endpoints(),
            *Chat(self._runs).endpoints(),
            Endpoint("GET", card, self.a2a_card, "A group's A2A card", None, dict),
            Endpoint("POST", "/a2a/{group}", self.a2a, "A2A's JSON-RPC", dict, dict, streams=True),
            Endpoint("GET", "/openapi.json", self.openapi, "This description", None, dict),
        ]
        # Names may have slashes in them.
        routes = [
            _Route(each.path.replace("}", ":path}"), each.handle, methods=[each.method])
            for each in self._endpoints
        ]
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(_EXPECTED, _refuse))
        self._app = Guard(app, token=token, max_body=max_body)

    async def serve(self) -> None:
        """Once cancelled it takes no more requests, and answers those that it has."""
        logging.getLogger("uvicorn").setLevel(logging.ERROR)
        config = uvicorn.Config(
            self._app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        server = _Uvicorn(config)
        serving = asyncio.ensure_future(server.serve([self._socket]))
        try:
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            await serving

    async def openapi(self, request: Request) -> Response:
        return as_json(describe(self._endpoints, has_token=self._has_token))

    async def _a2a_module(self) -> Any:
        if self._a2a is None:
            self._a2a = asyncio.ensure_future(import_a2a("covey._serve.a2a_agent"))
        return await asyncio.shield(self._a2a)

    async def a2a_card(self, request: Request) -> Response:
        group = self._runs.group(request.path_params["group"])
        url = f"{request.base_url}a2a/{quote(group.name, safe='')}"
        return as_json((await self._a2a_module()).card_of(group, url, has_token=self._has_token))

    async def a2a(self, request: Request) -> Response:
        name = self._runs.group(request.path_params["group"].removesuffix("/")).name
        if name not in self._dispatchers:
            make = (await self._a2a_module()).dispatcher_for
            self._dispatchers[name] = make(self._runs, name, grace=self._runs.server.grace)
        response: Response = await self._dispatchers[name].handle_requests(request)
        return response


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, CoveyError):
        return as_refusal(error)
    message = f"There is no route {request.method} {request.url.path}. See /openapi.json."
    return as_refusal(Refusal(getattr(error, "status_code", 404), "NO_ROUTE", message))
