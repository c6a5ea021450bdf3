"""The routes of all three protocols as one ASGI app, with the guard before each."""

import asyncio
import contextlib
import dataclasses
from typing import Any
from urllib.parse import quote, unquote

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from covey._agents.remote import import_a2a
from covey._errors import CoveyError
from covey._serve.access import Access
from covey._serve.api import Api
from covey._serve.callers import NOBODY
from covey._serve.chat import Chat
from covey._serve.console import console_endpoints
from covey._serve.guard import Guard
from covey._serve.monitoring import Monitor
from covey._serve.openapi import describe
from covey._serve.refusal import Refusal
from covey._serve.runs import Runs
from covey._serve.server import Server
from covey._serve.wire import Endpoint, as_json, as_refusal, base_path


def default_share(max_runs: int) -> int:
    """How many of a server's runs one caller may have."""
    return max(1, max_runs // 10)


class Routes:
    def __init__(self, server: Server, guard: Guard, *, max_runs_per_caller: int | None) -> None:
        share = max_runs_per_caller or default_share(server.max_runs)
        self._runs = Runs(server, max_runs_per_caller=share)
        self._guard = guard
        self._a2a: asyncio.Future[Any] | None = None
        card = "/a2a/{group}/.well-known/agent-card.json"
        own = [
            Endpoint("GET", card, self.a2a_card, "A group's A2A card", None, dict),
            Endpoint("POST", "/a2a/{group}", self.a2a, "A2A's JSON-RPC", dict, dict, streams=True),
            Endpoint("GET", "/openapi.json", self.openapi, "This description", None, dict),
        ]
        self._endpoints = [
            *Api(server.inboxes).endpoints(),
            *console_endpoints(),
            *Chat().endpoints(),
            *Monitor(server).endpoints(),
            *(dataclasses.replace(each, open_to="callers") for each in own),
        ]
        # Names may have slashes in them.
        self._patterns = [compile_path(e.path.replace("}", ":path}"))[0] for e in self._endpoints]
        self.app: ASGIApp = self._handle
        if guard.origins:
            self.app = CORSMiddleware(
                self.app,
                guard.origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["Location", "Covey-Run-Id", "Retry-After"],
            )

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(dict(scope), self._guard.limited(receive))
        with contextlib.suppress(ClientDisconnect):
            try:
                response = await self._respond(request)
            except CoveyError as error:
                response = as_refusal(error)
            await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        path = _own_path(request.scope)
        fitting = [
            (endpoint, found)
            for endpoint, pattern in zip(self._endpoints, self._patterns, strict=True)
            if (found := pattern.match(path))
        ]
        method = "GET" if request.method == "HEAD" else request.method
        endpoint, found = next((fit for fit in fitting if fit[0].method == method), (None, None))
        if endpoint and endpoint.open_to == "anyone":
            return await endpoint.handle(request, Access(self._runs, NOBODY))
        try:
            access = Access(self._runs, await self._guard.identify(request))
            if endpoint and endpoint.open_to == "operators":
                access.require_operator(f"use {endpoint.method} {endpoint.path}")
        except Refusal as refusal:
            if endpoint and endpoint.when_refused:
                return endpoint.when_refused(refusal.status)
            raise
        if endpoint is None or found is None:
            if not fitting and any(each.match(path.rstrip("/")) for each in self._patterns):
                return RedirectResponse(request.url.replace(path=request.url.path.rstrip("/")))
            message = f"There is no route {request.method} {request.url.path}. See /openapi.json."
            raise Refusal(405 if fitting else 404, "NO_ROUTE", message)
        await request.body()  # so that one that is too large is refused alike on every route
        request.scope["path_params"] = {k: unquote(name) for k, name in found.groupdict().items()}
        return await endpoint.handle(request, access)

    async def openapi(self, request: Request, access: Access) -> Response:
        return as_json(describe(self._endpoints, base_path(request), self._guard.requires_login))

    async def _a2a_module(self) -> Any:
        if self._a2a is None:
            self._a2a = asyncio.ensure_future(import_a2a("covey._serve.a2a_agent"))
        return await asyncio.shield(self._a2a)

    async def a2a_card(self, request: Request, access: Access) -> Response:
        group = access.group(request.path_params["group"])
        path = f"{base_path(request)}/a2a/{quote(group.name, safe='')}"
        url, module = str(request.base_url.replace(path=path)), await self._a2a_module()
        return as_json(module.card_of(group, url, has_token=self._guard.requires_login))

    async def a2a(self, request: Request, access: Access) -> Response:
        name = access.group(request.path_params["group"].removesuffix("/")).name
        make = (await self._a2a_module()).dispatcher_for
        dispatcher = make(access, name, grace=self._runs.server.grace)
        response: Response = await dispatcher.handle_requests(request)
        return response


def _own_path(scope: Scope) -> str:
    """The path under the mount as it was sent, so that an escaped slash divides nothing."""
    raw = scope["raw_path"].decode("latin-1") if scope.get("raw_path") else quote(scope["path"])
    mount = scope.get("root_path", "").rstrip("/")
    depth = mount.count("/") if scope["path"].startswith(f"{mount}/") else 0
    return "/" + "/".join(raw.partition("?")[0].split("/")[depth + 1 :])
