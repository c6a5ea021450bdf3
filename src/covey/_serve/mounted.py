"""A server inside another application, which may never say when it starts or stops."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator, Callable

from starlette.routing import Router
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocketClose

from covey._errors import CoveyError, describe
from covey._serve.refusal import Refusal
from covey._serve.routes import Routes
from covey._serve.server import Server
from covey._serve.wire import as_refusal

_log = logging.getLogger("covey")


class _RunningServer:
    """One server, at work on the running loop until `task` is cancelled."""

    def __init__(self, server: Server, routes: Routes) -> None:
        self.routes = routes
        self._ready = asyncio.get_running_loop().create_future()
        serving = server.serve(on_ready=lambda: self._ready.set_result(None))
        self.task = asyncio.create_task(serving, context=contextvars.Context())
        self.task.add_done_callback(_report)

    async def until_ready(self) -> None:
        if not self._ready.done():
            await asyncio.wait([self._ready, self.task], return_when=asyncio.FIRST_COMPLETED)
        if not self._ready.done():
            self.task.result()


def _report(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        _log.error(
            "covey has stopped serving, and starts again at the next request: %s", describe(error)
        )


class App:
    """The ASGI app that `covey.serve.app` makes. It starts at its first request, if not before."""

    def __init__(self, build: Callable[[], tuple[Server, Routes]]) -> None:
        self._build = build
        # Made now, so that what is wrong with it is found before the first request.
        self._unused: tuple[Server, Routes] | None = build()
        self._servers: dict[asyncio.AbstractEventLoop, _RunningServer] = {}

    async def _running_server(self) -> _RunningServer:
        loop = asyncio.get_running_loop()
        if (running := self._servers.get(loop)) is None or running.task.done():
            parts, self._unused = self._unused or self._build(), None
            self._servers = {on: each for on, each in self._servers.items() if not on.is_closed()}
            running = self._servers[loop] = _RunningServer(*parts)
        await running.until_ready()
        return running

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a request, or the lifespan events of a server that runs this app by itself.

        Args:
            scope: As in the ASGI specification.
            receive: As in the ASGI specification.
            send: As in the ASGI specification.
        """
        if scope["type"] == "lifespan":
            return await Router(lifespan=self.lifespan).lifespan(scope, receive, send)
        if scope["type"] != "http":
            return await WebSocketClose()(scope, receive, send)
        try:
            app = (await self._running_server()).routes.app
        except CoveyError:  # nobody has been identified yet, so only the log says more
            app = as_refusal(Refusal(503, "STORE_ERROR", "The server cannot use its store."))
        return await app(scope, receive, send)

    @contextlib.asynccontextmanager
    async def lifespan(self, application: object = None) -> AsyncIterator[None]:
        """Start with the application, and stop with it within `grace` seconds.

        Without this, timers and interrupted runs wait for the first request, and a side effect
        that is under way when the process stops is left in doubt.

        Args:
            application: Not used. It lets this be given as `FastAPI(lifespan=...)`.

        Yields:
            Nothing. The server runs until the block exits.

        Raises:
            StoreError: The store cannot be opened.
        """
        await self._running_server()
        try:
            yield
        finally:
            task = self._servers[asyncio.get_running_loop()].task
            task.cancel()
            await asyncio.wait([task])
