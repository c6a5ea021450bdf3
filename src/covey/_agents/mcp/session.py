"""The connection to one MCP server: opened when first needed, and again whenever it is lost.

All sessions live on one event loop in a thread of their own. So they outlast a run and the loop
that it ran on, and a client that fails takes no task of a run with it.
"""

import asyncio
import atexit
import contextlib
import contextvars
import dataclasses
import os
import string
import tempfile
import threading
from collections.abc import Coroutine, Mapping
from typing import IO, Any, TextIO, TypeVar, cast

from covey._clock import is_virtual
from covey._errors import CoveyError, NotDone, UsageError, describe

T = TypeVar("T")

_START_SECONDS = 60
_STOP_SECONDS = 5
_MAX_PAGES = 100
_MAX_LOG_BYTES = 1_000_000
# Turns of the loop in which the end of a pipe reaches the SDK's stream, with room to spare.
_TURNS_TO_READ_AN_EXIT = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Address:
    """How to start or reach a server. Each address has a session of its own."""

    name: str
    command: tuple[str, ...]
    url: str | None
    env: Mapping[str, str] | None
    cwd: str | None
    headers: Mapping[str, str] | None


def expanded(values: Mapping[str, str] | None) -> dict[str, str]:
    try:
        return {k: string.Template(v).substitute(os.environ) for k, v in (values or {}).items()}
    except KeyError as error:
        raise UsageError(f"the environment variable {error.args[0]} is not set") from None


class _Connection:
    """One life of a session. The SDK's client must be entered and left in one task."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._leave = asyncio.Event()
        self._incoming: Any = None
        self.client: Any = None
        # `None` once the server has said that its tools have changed.
        self.listed: list[Any] | None = None
        # Its result is why the server could not be reached, or `None` if it was.
        self.opened: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._hold())

    @property
    def is_lost(self) -> bool:
        if self._leave.is_set() or self.task.done():
            return True
        # A process that exits closes its end of the stream, and the client says nothing.
        return self._incoming is not None and not self._incoming.statistics().open_send_streams

    def close(self) -> None:
        self._leave.set()
        if not self.opened.done():
            self.task.cancel()

    async def _hold(self) -> None:
        problem = "it was stopped"
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            try:
                async with contextlib.AsyncExitStack() as stack:
                    limit = await stack.enter_async_context(asyncio.timeout(_START_SECONDS))
                    self.client = await self._open(stack, log)
                    await self.tools()
                    limit.reschedule(None)
                    self.opened.set_result(None)
                    await self._stay(log)
            except Exception as error:
                log.seek(0)
                said = "".join(f"\n  {line}" for line in log.read().splitlines()[-10:])
                silent = f"it did not answer in {_START_SECONDS} s"
                problem = (silent if isinstance(error, TimeoutError) else describe(error)) + said
            finally:
                if not self.opened.done():
                    self.opened.set_result(problem)

    async def _stay(self, log: IO[str]) -> None:
        while not self._leave.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._leave.wait(), _START_SECONDS)
            if os.fstat(log.fileno()).st_size > _MAX_LOG_BYTES:
                log.truncate(0)

    async def _open(self, stack: contextlib.AsyncExitStack, log: IO[str]) -> Any:
        import httpx2
        import mcp
        from mcp.client.streamable_http import streamable_http_client

        address = self._address
        if address.url is None:
            program, *arguments = address.command
            process = mcp.StdioServerParameters(
                command=program, args=arguments, env=expanded(address.env), cwd=address.cwd
            )
            streams = await stack.enter_async_context(mcp.stdio_client(process, cast(TextIO, log)))
            self._incoming = streams[0]
            transport: Any = contextlib.nullcontext(streams)
        else:
            http = httpx2.AsyncClient(headers=expanded(address.headers), timeout=None)
            transport = streamable_http_client(
                address.url,
                http_client=await stack.enter_async_context(http),
                keep_open_on_network_error=True,
            )
        # A result that misses its own schema is still the answer to a call that was made.
        client = mcp.Client(transport, message_handler=self._hear, validate_tool_results=False)
        return await stack.enter_async_context(client)

    async def _hear(self, message: Any) -> None:
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            self.listed = None

    async def tools(self) -> list[Any]:
        if self.listed is not None:
            return self.listed
        listed, cursor = [], None
        for _ in range(_MAX_PAGES):
            page = await self.client.list_tools(cursor=cursor)
            listed += page.tools
            if not (cursor := page.next_cursor):
                break
        self.listed = listed
        return listed


class _Sessions:
    """This process's connections. Only `loop`'s thread touches them."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._connections: dict[Address, _Connection] = {}
        self._holders: set[asyncio.Task[None]] = set()
        threading.Thread(target=self.loop.run_forever, name="covey-mcp", daemon=True).start()

    async def connection(self, address: Address) -> _Connection:
        """Raises `NotDone` if the server cannot be reached. The next caller tries afresh."""
        connection = self._connections.get(address)
        if connection is None or (connection.opened.done() and connection.is_lost):
            self.close(address)
            connection = self._connections[address] = _Connection(address)
            self._holders.add(connection.task)
            connection.task.add_done_callback(self._holders.discard)
        if problem := await asyncio.shield(connection.opened):
            raise NotDone(f"{address.name} could not be reached: {problem}")
        return connection

    def close(self, address: Address) -> None:
        if connection := self._connections.pop(address, None):
            connection.close()

    async def close_all(self) -> None:
        for address in list(self._connections):
            self.close(address)
        if self._holders:
            await asyncio.wait(self._holders, timeout=_STOP_SECONDS)

    async def list_tools(self, address: Address) -> list[Any]:
        connection = await self.connection(address)
        try:
            return await connection.tools()
        except Exception:
            connection.close()
            return await (await self.connection(address)).tools()

    async def call(self, address: Address, tool: str, arguments: Any, is_repeatable: bool) -> Any:
        """A call is sent again, in a new session, only if that cannot do anything twice."""
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        if address.url is None and not is_repeatable:
            # A call to a process that is dead already, but not yet known to be, would be in doubt.
            for _ in range(_TURNS_TO_READ_AN_EXIT):
                await asyncio.sleep(0)
        is_first_try = True
        while True:
            connection = await self.connection(address)
            try:
                return await connection.client.call_tool(tool, arguments)
            except (ConnectionClosedError, SessionNotFoundError) as error:
                never_arrived = isinstance(error, SessionNotFoundError) or _was_not_sent(error)
                # One broken response says nothing about the other calls in an HTTP session.
                if never_arrived or address.url is None:
                    connection.close()
                if is_first_try and (never_arrived or is_repeatable):
                    is_first_try = False
                    continue
                lost = f"the connection to {address.name} was lost ({describe(error)})"
                raise (NotDone if never_arrived else CoveyError)(lost) from error


def _was_not_sent(error: Exception) -> bool:
    import httpx2

    return isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)


# By process, since a forked child has neither its parent's thread nor a right to its servers.
_by_process: dict[int, _Sessions] = {}
_starting = threading.Lock()


def _sessions() -> _Sessions:
    if (process := os.getpid()) not in _by_process:
        with _starting:
            if process not in _by_process:
                _by_process[process] = _Sessions()
    return _by_process[process]


async def _on_their_loop(work: Coroutine[Any, Any, T]) -> T:
    # In an empty context, or a session would keep the run that opened it in memory.
    future = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, _sessions().loop)
    return future.result() if is_virtual() else await asyncio.wrap_future(future)


async def list_tools(address: Address) -> list[Any]:
    """The SDK's description of each tool. It is the same list until the server's changes.

    Raises:
        NotDone: The server cannot be reached.
    """
    return await _on_their_loop(_sessions().list_tools(address))


async def call_tool(address: Address, tool: str, arguments: Any, *, is_repeatable: bool) -> Any:
    """The SDK's result. Raises `NotDone` only if the server cannot have got the call."""
    return await _on_their_loop(_sessions().call(address, tool, arguments, is_repeatable))


def stop(address: Address) -> None:
    """Close the session, if there is one. Any thread may call this."""
    if sessions := _by_process.get(os.getpid()):
        sessions.loop.call_soon_threadsafe(sessions.close, address)


@atexit.register
def _stop_all() -> None:
    if sessions := _by_process.get(os.getpid()):
        closing = asyncio.run_coroutine_threadsafe(sessions.close_all(), sessions.loop)
        with contextlib.suppress(TimeoutError):
            closing.result(_STOP_SECONDS + 1)
