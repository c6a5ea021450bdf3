"""JSON in and out, and the table of routes that both the router and its description come from."""

import codecs
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Literal, TypeVar
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from covey._errors import CoveyError, UsageError
from covey._runtime import StoreUnavailable
from covey._serve.access import Access
from covey._serve.refusal import Refusal

T = TypeVar("T")

KEEP_ALIVE = ": still at work\n\n"


class Problem(msgspec.Struct):
    code: str
    message: str


class Refused(msgspec.Struct):
    """Why a request was not carried out."""

    error: Problem


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """`takes` and `gives` are the bodies' types. `options` describes "?query" names and headers.

    `open_to` is who gets as far as `handle`. For the others, `when_refused` makes the response from
    its status, if that is not to be JSON.
    """

    method: str
    path: str
    handle: Callable[[Request, Access], Awaitable[Response]]
    summary: str
    takes: Any = None
    gives: Any = None
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)
    streams: bool = False
    open_to: Literal["anyone", "callers", "operators"] = "operators"
    when_refused: Callable[[int], Response] | None = None


async def read_json(request: Request, kind: type[T]) -> T:
    body = (await request.body()).removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(body or b"{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The body does not fit: {error}. See /openapi.json.") from None


def read_number(request: Request, name: str, default: int) -> int:
    return as_number(name, request.query_params.get(name, str(default)))


def as_number(name: str, given: str) -> int:
    if not (given.isdecimal() and len(given) < 19):
        raise UsageError(f'{name} is a number, not "{given:.40}".')
    return int(given)


def base_path(request: Request) -> str:
    """The path under which the app is mounted, with no slash at its end."""
    return quote(request.scope.get("root_path", "").rstrip("/"))


def read_text(data: bytes, what: str) -> str:
    try:
        return data.decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise UsageError(f"{what} is not UTF-8 at byte {error.start}.") from None


def as_json(data: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(data), status, headers, "application/json")


def as_events(frames: AsyncIterator[str], headers: Mapping[str, str] | None = None) -> Response:
    unbuffered = {"Cache-Control": "no-store", "X-Accel-Buffering": "no", **(headers or {})}
    return StreamingResponse(frames, 200, unbuffered, "text/event-stream")


def as_refusal(error: CoveyError) -> Response:
    if not isinstance(error, Refusal):
        if isinstance(error, UsageError):
            error = Refusal(400, "BAD_REQUEST", str(error))
        else:
            status = 503 if isinstance(error, StoreUnavailable) else 500
            error = Refusal(status, "STORE_ERROR", str(error))
    # OpenAI's clients repeat a request after a 409 or a 5xx, which would start another run.
    headers = {"Retry-After": "1"} if error.status == 429 else {"X-Should-Retry": "false"}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    message = str(error).encode(errors="backslashreplace").decode()
    return as_json(Refused(Problem(error.code, message)), error.status, headers)
