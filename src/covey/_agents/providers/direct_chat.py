"""A cheaper way to send a chat completions request that pydantic-ai has put together.

This is here for speed alone. OpenAI's client checks each request against its types, works out
its address and headers again, and sends it through an HTTP stack written in Python. That is
nearly half of a model step in `benchmarks/models.py`. `DirectClient` posts the same body with
aiohttp, and gives the SDK's own chunks and errors, so that pydantic-ai sees no difference.
"""

import asyncio
import codecs
import collections
import contextlib
import functools
import json
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Self

import aiohttp
import httpx2
import msgspec
import openai
import pydantic
from openai.types.chat import ChatCompletionChunk

_FINISH_SECONDS = 0.1


def can_replace(client: openai.AsyncOpenAI) -> bool:
    """Proxies, and addresses with a password or a query, are left to the SDK."""
    url, proxies = client.base_url, urllib.request.getproxies()
    has_proxy = url.scheme in proxies or "all" in proxies
    if has_proxy and not urllib.request.proxy_bypass(url.host):
        return False
    return not (url.userinfo or url.query)


class DirectClient(openai.AsyncOpenAI):
    """Like `original`, but its chat completions always stream, and go through `session`."""

    has_own_pool = True

    def __init__(
        self,
        original: openai.AsyncOpenAI,
        http: httpx2.AsyncClient,
        session: Callable[[], aiohttp.ClientSession],
    ) -> None:
        headers = _given({**original.auth_headers, **original.default_headers})
        super().__init__(
            api_key=original.api_key, base_url=original.base_url, http_client=http, max_retries=0
        )
        self._session = session
        self._chat_headers = {name.lower(): value for name, value in headers.items()}
        self._chat_url = str(original.base_url).rstrip("/") + "/chat/completions"

    def with_options(self, **_: Any) -> Self:
        """pydantic-ai asks for a copy that does not retry, and this client never does."""
        return self

    @functools.cached_property
    def chat(self) -> Any:
        return SimpleNamespace(completions=SimpleNamespace(create=self._create))

    async def _create(
        self,
        *,
        timeout: Any,
        extra_headers: Mapping[str, str],
        extra_body: Mapping[str, Any] | None,
        **fields: Any,
    ) -> "_Chunks":
        headers = {name.lower(): value for name, value in extra_headers.items()}
        seconds = getattr(timeout, "read", timeout)
        with _as_sdk_errors(self._chat_url):
            response = await self._session().post(
                self._chat_url,
                data=msgspec.json.encode(_given({**fields, **(extra_body or {})})),
                headers=_given({**self._chat_headers, **headers}),
                timeout=aiohttp.ClientTimeout(connect=seconds, sock_read=seconds),
                allow_redirects=False,
            )
            if response.status < 300:
                return _Chunks(response, self._chat_url)
            async with response:
                content = await response.read()
        # aiohttp has already decompressed the body.
        kept = [pair for pair in response.raw_headers if pair[0].lower() != b"content-encoding"]
        request = httpx2.Request("POST", self._chat_url)
        raise self._make_status_error_from_response(
            httpx2.Response(response.status, headers=kept, content=content, request=request)
        )


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if type(v) not in (openai.Omit, openai.NotGiven)}


@contextlib.contextmanager
def _as_sdk_errors(url: str) -> Iterator[None]:
    """pydantic-ai tells a failure to connect from a broken reply by the error's cause."""
    try:
        yield
    except TimeoutError as error:
        raise openai.APITimeoutError(httpx2.Request("POST", url)) from error
    except aiohttp.ClientError as error:
        is_unsent = isinstance(error, aiohttp.ClientConnectorError)
        cause = (httpx2.ConnectError if is_unsent else httpx2.ReadError)(str(error))
        request = httpx2.Request("POST", url)
        raise openai.APIConnectionError(message=str(error), request=request) from cause


class _Chunks:
    """What pydantic-ai uses of the SDK's `AsyncStream`."""

    def __init__(self, response: aiohttp.ClientResponse, url: str) -> None:
        self._response = response
        self._url = url
        self._events = _Events()
        self._unread = collections.deque[bytes]()
        self._has_ended = False
        self._latest: ChatCompletionChunk | None = None
        self._given_back: ChatCompletionChunk | None = None

    def before_peek(self) -> Self:
        """Stand in for pydantic-ai's wrapper, which has looked at the first chunk.

        The wrapper's lock costs a trip through the event loop for each chunk.
        """
        self._given_back = self._latest
        return self

    @property
    def source(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._response.release()  # its connection is kept only if the reply was read to its end

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatCompletionChunk:
        if (chunk := self._given_back) is not None:
            self._given_back = None
            return chunk
        while not self._unread:
            if self._has_ended:
                raise StopAsyncIteration
            with _as_sdk_errors(self._url):
                received = await self._response.content.readany()
            self._has_ended = not received
            self._unread.extend(self._events.completed_by(received or b"\n\n"))
        if self._unread[0].startswith(b"[DONE]"):
            await self._finish()
            raise StopAsyncIteration
        self._latest = self._chunk(json.loads(self._unread.popleft()))
        return self._latest

    async def _finish(self) -> None:
        """The body's end may come just after the last event, and saves a new connection."""
        if not self._response.content.is_eof():
            with contextlib.suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(_FINISH_SECONDS):
                    await self._response.content.read()

    def _chunk(self, data: dict[str, Any]) -> ChatCompletionChunk:
        if error := data.get("error"):
            said = error.get("message") if isinstance(error, dict) else error
            raise openai.APIError(str(said), httpx2.Request("POST", self._url), body=error)
        try:
            return ChatCompletionChunk.model_validate(data)
        except pydantic.ValidationError:  # the SDK takes whatever comes, though more slowly
            return ChatCompletionChunk.construct(**data)


class _Events:
    """Reads server-sent events, however the network splits them."""

    def __init__(self) -> None:
        self._unended: list[bytes] = []
        self._data: list[bytes] = []
        self._after_return = False

    def completed_by(self, received: bytes) -> Iterator[bytes]:
        """The data of each event that these bytes bring to its end."""
        if self._after_return:
            received = received.removeprefix(b"\n")
        self._after_return = received.endswith(b"\r")
        for piece in received.splitlines(keepends=True):
            self._unended.append(piece)
            if not piece.endswith((b"\r", b"\n")):
                return
            line = b"".join(self._unended).rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)
            self._unended.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif not line:
                if data := b"\n".join(self._data).strip():
                    yield data
                self._data.clear()
