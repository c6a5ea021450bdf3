"""Who may reach the server, from where, and with how much."""

import hmac
import ipaddress
import logging
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive

from covey._errors import UsageError
from covey._serve.callers import ANONYMOUS_OPERATOR, Caller
from covey._serve.hooks import call_hook
from covey._serve.refusal import Refusal

_log = logging.getLogger("covey")

TOKEN_VARIABLE = "COVEY_TOKEN"
MAKE_A_TOKEN = f"export {TOKEN_VARIABLE}=$(openssl rand -hex 32)"
_LEAST_TOKEN = 16


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.casefold() == "localhost"


class Guard:
    """With neither a token nor `auth`, whoever calls the server by a loopback name is let in."""

    def __init__(
        self, auth: Callable[[Request], Any] | None, origins: Sequence[str], max_body: int
    ) -> None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if token and not (len(token) >= _LEAST_TOKEN and token.isascii()):
            raise UsageError(
                f"{TOKEN_VARIABLE} needs {_LEAST_TOKEN} or more ASCII characters: {MAKE_A_TOKEN}"
            )
        if not (auth is None or callable(auth)):
            raise UsageError(f"auth must be a function of the request, not {auth!r:.80}.")
        for origin in [origins] if isinstance(origins, str) else origins:
            if isinstance(origins, str) or not re.fullmatch(r"https?://[^/*\s]+", str(origin)):
                raise UsageError(
                    f'origins must be a list such as ["https://app.example.com"], with no path '
                    f"or wildcard, but has {origin!r:.80}."
                )
        self.requires_login = bool(token or auth)
        if origins and not self.requires_login:
            raise UsageError(f"To let pages of other origins in, set auth or {TOKEN_VARIABLE}.")
        self._token, self._auth = token.encode(), auth
        self.origins = [origin.casefold() for origin in origins]
        self._max_body = max_body

    def limited(self, receive: Receive) -> Receive:
        """It raises `Refusal` once the body is too large, whoever reads it."""
        size = 0

        async def receive_more() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > self._max_body:
                said = f"The body is over {self._max_body:,} bytes, the limit (--max-body)."
                raise Refusal(413, "TOO_LARGE", said)
            return message

        return receive_more

    async def identify(self, request: Request) -> Caller:
        """Raises `Refusal` unless the request may go on."""
        headers = request.headers
        self._check_origin(headers)
        if self._token and self._has_token(headers):
            return ANONYMOUS_OPERATOR
        if self._auth is not None:
            return await self._ask(self._auth, request)
        if self._token:
            advice = f"Send the server's {TOKEN_VARIABLE} as: Authorization: Bearer TOKEN"
            raise Refusal(401, "BAD_TOKEN", f"The token is missing or wrong. {advice}")
        if not is_loopback(re.sub(r":\d+\Z", "", headers.get("host", ""))):
            # A page can point its own name at 127.0.0.1, but it cannot change this header.
            advice = f"To be reached by another name, the server needs {TOKEN_VARIABLE}."
            raise Refusal(403, "BAD_HOST", f"Call this server 127.0.0.1 or localhost. {advice}")
        return ANONYMOUS_OPERATOR

    def _check_origin(self, headers: Headers) -> None:
        """A browser sends a login's cookies for any site's page, so those must be kept out."""
        origin, site = headers.get("origin", "").casefold(), headers.get("sec-fetch-site")
        if site is not None:
            is_own = site == "same-origin" or (site == "none" and not origin)
        else:  # no browser, an old one, or a page that is not served over TLS
            is_own = not origin or origin.partition("://")[2] == headers.get("host", "-").casefold()
        if not (is_own or origin in self.origins):
            raise Refusal(403, "FROM_A_PAGE", "Requests from pages of other origins are refused.")

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        fits = hmac.compare_digest(given.strip().encode("latin-1"), self._token)
        return fits and scheme.casefold() == "bearer"

    async def _ask(self, auth: Callable[[Request], Any], request: Request) -> Caller:
        try:
            caller = await call_hook(auth, request)
            if not (caller is None or isinstance(caller, Caller)):
                raise TypeError(f"auth must give a Caller or None, not {type(caller).__name__}")
        except Refusal:
            raise
        except HTTPException as error:  # as an application's own login code refuses
            raise Refusal(error.status_code, "BAD_TOKEN", str(error.detail)) from None
        except Exception:
            _log.exception("The auth function failed, so a request was refused.")
            raise Refusal(500, "AUTH_ERROR", "The server could not check who you are.") from None
        if caller is None:
            raise Refusal(401, "BAD_TOKEN", "The server does not know who you are. Log in.")
        return caller
