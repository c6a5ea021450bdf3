"""A client for one job at an A2A agent: send it, and poll it until it stops."""

import asyncio
import contextlib
import functools
import ssl
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from urllib.parse import urlsplit

import httpx2
from a2a import types as a2a
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError
from a2a.utils.errors import A2AError, InternalError, TaskNotFoundError
from google.protobuf.json_format import MessageToDict, ParseError

from covey._errors import CoveyError, describe
from covey._runtime import as_text

_State = a2a.TaskState
_IN_PROGRESS = (
    _State.TASK_STATE_SUBMITTED,
    _State.TASK_STATE_WORKING,
    _State.TASK_STATE_UNSPECIFIED,
)

_MAX_REPLY_BYTES = 10_000_000
_FIRST_POLL, _SLOWEST_POLL = 0.02, 1.0
_CONNECT_SECONDS = 5
_HINTS = {
    **dict.fromkeys((401, 403), "; check its headers"),
    404: "; check its url, which for `covey serve` ends with /a2a/GROUP",
}
_tls: Callable[[], ssl.SSLContext] = functools.cache(httpx2.create_ssl_context)


# In a message's metadata.
REQUEST_KEY = "covey.request"


class RemoteError(CoveyError):
    """A request failed. Unless the job `never_started`, the agent may have acted on it."""

    def __init__(self, message: str, *, is_transient: bool, never_started: bool) -> None:
        super().__init__(message)
        self.is_transient = is_transient
        self.never_started = never_started


def request_named_in(message: a2a.Message) -> str | None:
    """The id of the covey request that a message asks or answers, if it says."""
    return str(message.metadata[REQUEST_KEY]) if REQUEST_KEY in message.metadata else None


def text_of(parts: Iterable[a2a.Part], between: str = "\n") -> str:
    def shown(part: a2a.Part) -> str:
        kind = part.WhichOneof("content")
        if kind == "data":
            return as_text(MessageToDict(part.data))
        if kind in ("raw", "url"):
            return f"[file: {part.url or part.filename or part.media_type}]"
        return part.text

    return between.join(map(shown, parts))


def answer_of(task: a2a.Task) -> str:
    # An artifact that was streamed has a part for each piece of its text.
    made = "\n\n".join(text_of(artifact.parts, "") for artifact in task.artifacts)
    said = [task.status.message, *(m for m in task.history[::-1] if m.role == a2a.Role.ROLE_AGENT)]
    return made or next(filter(None, (text_of(message.parts) for message in said)), "")


@contextlib.contextmanager
def _as_remote_errors() -> Iterator[None]:
    try:
        yield
    except (A2AError, httpx2.HTTPError, ParseError, ValueError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, httpx2.HTTPStatusError):
            status = cause.response.status_code
            text = f"HTTP {status} from {cause.request.url}{_HINTS.get(status, '')}"
            is_transient = status in (408, 429) or status >= 500
            raise RemoteError(text, is_transient=is_transient, never_started=status < 500) from None
        if isinstance(cause, httpx2.TransportError):
            unsent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
            raise RemoteError(describe(cause), is_transient=True, never_started=unsent) from None
        code = (getattr(error, "data", None) or {}).get("code")
        busy = code in ("TOO_MANY_RUNS", "STOPPING")
        unclear = isinstance(error, InternalError | A2AClientError) or not isinstance(
            error, A2AError
        )
        raise RemoteError(
            describe(error),
            is_transient=isinstance(error, InternalError),
            never_started=busy or not unclear or isinstance(error, TaskNotFoundError),
        ) from None


class _SizeLimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for piece in self._stream:
            if (size := size + len(piece)) > _MAX_REPLY_BYTES:
                raise RemoteError(
                    "its reply is over 10 MB", is_transient=False, never_started=False
                )
            yield piece

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _limit_size(response: httpx2.Response) -> None:
    if isinstance(response.stream, httpx2.AsyncByteStream):
        response.stream = _SizeLimitedStream(response.stream)


class A2AConnection:
    """A connection to one agent. Deadlines and the failure detector decide how long to wait."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._url = url.removesuffix("/.well-known/agent-card.json")
        self._private = bool(headers)
        self._http = httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity", **headers},
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            verify=_tls(),
            event_hooks={"response": [_limit_size]},
        )
        self._client: Client | None = None

    async def aclose(self) -> None:
        await self._http.aclose()

    async def open(self) -> Client:
        if self._client is not None:
            return self._client
        try:
            with _as_remote_errors():
                card = await A2ACardResolver(self._http, self._url).get_agent_card()
                config = ClientConfig(
                    streaming=False,
                    polling=True,
                    httpx_client=self._http,
                    supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
                )
                self._keep_headers_private(card, config.supported_protocol_bindings)
                self._client = ClientFactory(config).create(card)
        except RemoteError as error:
            error.never_started = True
            raise
        return self._client

    def _keep_headers_private(self, card: a2a.AgentCard, bindings: list[str]) -> None:
        for interface in card.supported_interfaces if self._private else ():
            elsewhere = urlsplit(interface.url)[:2] != urlsplit(self._url)[:2]
            if elsewhere and interface.protocol_binding in bindings:
                message = f"its card points to {interface.url}, which is not given its headers"
                raise RemoteError(
                    f"{message}. Use that address", is_transient=False, never_started=True
                )

    async def send(self, text: str, message_id: str, task_id: str) -> a2a.Task:
        """A plain message in reply is given as a task that has completed."""
        client = await self.open()
        message = a2a.Message(
            message_id=message_id,
            task_id=task_id,
            context_id=(await self.get_task(task_id)).context_id if task_id else "",
            role=a2a.Role.ROLE_USER,
            parts=[a2a.Part(text=text)],
        )
        with _as_remote_errors():
            request = a2a.SendMessageRequest(message=message)
            [reply] = [each async for each in client.send_message(request)]
        if reply.HasField("task"):
            return reply.task
        status = a2a.TaskStatus(state=_State.TASK_STATE_COMPLETED, message=reply.message)
        return a2a.Task(status=status)

    async def get_task(self, task_id: str) -> a2a.Task:
        client = await self.open()
        with _as_remote_errors():
            return await client.get_task(a2a.GetTaskRequest(id=task_id))

    async def follow(
        self, task: a2a.Task, on_update: Callable[[a2a.Task], None], patience: float
    ) -> a2a.Task:
        """Polling is what every agent must offer, and it outlasts the agent's restart."""
        clock, pause = asyncio.get_running_loop().time, _FIRST_POLL
        heard = clock()
        while task.status.state in _IN_PROGRESS:
            await asyncio.sleep(pause := min(1.3 * pause, _SLOWEST_POLL))
            try:
                async with asyncio.timeout(patience):
                    task = await self.get_task(task.id)
            except (RemoteError, TimeoutError) as error:
                if not getattr(error, "is_transient", False) or clock() - heard > patience:
                    raise RemoteError(
                        describe(error), is_transient=False, never_started=False
                    ) from None
            else:
                heard = clock()
                on_update(task)
        return task

    async def cancel(self, task_id: str) -> None:
        """An agent that is gone cannot be told, and nothing depends on it."""
        with contextlib.suppress(RemoteError, TimeoutError), _as_remote_errors():
            async with asyncio.timeout(_CONNECT_SECONDS - 1):
                await (await self.open()).cancel_task(a2a.CancelTaskRequest(id=task_id))

    async def is_reachable(self) -> bool:
        with contextlib.suppress(RemoteError, TimeoutError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                await self.open()
            return True
        return False
