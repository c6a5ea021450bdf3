"""Who may reach the server, and with how much."""

import contextlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from covey._serve.runs import Refusal
from covey._serve.wire import as_refusal

TOKEN_VARIABLE = "COVEY_TOKEN"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.casefold() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, *, token: str | None, max_body: int) -> None:
        self._app = app
        self._token = token and token.encode()
        self._max_body = max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with contextlib.suppress(ClientDisconnect):
            try:
                self._check(request.headers)
                unread = [await self._body_of(request)]
            except Refusal as refusal:
                await as_refusal(refusal)(scope, receive, send)
                return

            async def receive_again() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            await self._app(scope, receive_again, send)

    def _check(self, headers: Headers) -> None:
        # This server has no pages of its own, so any page at all is a stranger.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise Refusal(403, "FROM_A_PAGE", "Requests from web pages are refused.")
        if self._token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            fits = hmac.compare_digest(given.strip().encode("latin-1"), self._token)
            if not (fits and scheme.casefold() == "bearer"):
                advice = f"Send the server's {TOKEN_VARIABLE} as: Authorization: Bearer TOKEN"
                raise Refusal(401, "BAD_TOKEN", f"The token is missing or wrong. {advice}")
        elif not is_loopback(re.sub(r":\d+\Z", "", headers.get("host", ""))):
            # A page can point its own name at 127.0.0.1, but it cannot change this header.
            advice = f"To be reached by another name, the server needs {TOKEN_VARIABLE}."
            raise Refusal(403, "BAD_HOST", f"Call this server 127.0.0.1 or localhost. {advice}")

    async def _body_of(self, request: Request) -> bytes:
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > self._max_body:
                message = f"The body is over {self._max_body:,} bytes, the limit (--max-body)."
                raise Refusal(413, "TOO_LARGE", message)
        return bytes(body)
