"""The socket and the HTTP server of `covey serve`."""

import asyncio
import contextlib
import logging
import resource
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from covey._errors import UsageError
from covey._serve.guard import MAKE_A_TOKEN, is_loopback

_BACKLOG = 4096
# Longer than clients keep a connection, so that it is never closed under a request.
_IDLE_SECONDS = 75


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


class Web:
    """It listens from the moment that it is made, so that a port in use is found at once."""

    def __init__(
        self, app: ASGIApp, host: str, port: int, *, max_runs: int, requires_login: bool
    ) -> None:
        if not (requires_login or is_loopback(host)):
            raise UsageError(
                f'Others can reach "{host}", so serving there needs a token: {MAKE_A_TOKEN}'
            )
        self._app = app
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

    async def serve(self) -> None:
        """Once cancelled it takes no more requests, and answers those that it has."""
        logging.getLogger("uvicorn").setLevel(logging.ERROR)
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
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
