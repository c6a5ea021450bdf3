"""pydantic-ai's models with their connections, kept from one run to the next.

A connection belongs to one event loop and one process. So each loop has clients of its own, which
are closed when it shuts down, and a forked child starts with none.
"""

import asyncio
import collections
import contextlib
import copy
import functools
import inspect
import os
import ssl
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, cast

import aiohttp
import httpx2
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.providers import Provider

from covey._agents.providers.access import Access, provider_class
from covey._errors import UsageError

# A pool goes over all of its connections at each request's start and end.
_REQUESTS_IN_A_POOL = 32
_KEEP_ALIVE_SECONDS = 30
# What providers call the address, in their constructors.
_URL_PARAMETERS = ("base_url", "azure_endpoint", "api_base")
# Their clients are OpenAI's, and send nothing but a fixed key and fixed headers.
_PLAIN_CHAT_PROVIDERS = ("openai-chat", "ollama", "vllm", "deepseek", "openrouter")

_Session = Callable[[], aiohttp.ClientSession]


class _Pool:
    """One pool of connections, and the models that use it."""

    def __init__(self) -> None:
        self.requests = 0
        self.http = httpx2.AsyncClient(
            verify=_tls_context(),
            limits=httpx2.Limits(
                max_keepalive_connections=_REQUESTS_IN_A_POOL, keepalive_expiry=_KEEP_ALIVE_SECONDS
            ),
            timeout=None,  # each request brings its own
        )
        self.models: dict[Access, Model] = {}


def _tls_context() -> ssl.SSLContext:
    return _tls_context_with(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.cache
def _tls_context_with(*_certificates: str | None) -> ssl.SSLContext:
    """Loading the certificates costs more than a whole model step."""
    return httpx2.create_ssl_context()


class Clients:
    """Those of one event loop."""

    def __init__(self) -> None:
        self._pools: list[_Pool] = []
        self._session: aiohttp.ClientSession | None = None
        self.closer = self._close_at_shutdown()

    def _direct_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            connector = aiohttp.TCPConnector(
                limit=0, ssl=_tls_context(), keepalive_timeout=_KEEP_ALIVE_SECONDS
            )
            self._session = aiohttp.ClientSession(
                connector=connector, cookie_jar=aiohttp.DummyCookieJar()
            )
        return self._session

    @contextlib.contextmanager
    def borrow(self, access: Access) -> Iterator[Model]:
        """A model whose pool has room for one more request. Raises `UsageError`."""
        pool = next((each for each in self._pools if each.requests < _REQUESTS_IN_A_POOL), None)
        if pool is None:
            self._pools.append(pool := _Pool())
        if access not in pool.models:
            pool.models[access] = _build(access, pool.http, self._direct_session)
        model = pool.models[access]
        load = 0 if getattr(getattr(model, "client", None), "has_own_pool", False) else 1
        pool.requests += load
        try:
            yield model
        finally:
            pool.requests -= load

    async def _close_at_shutdown(self) -> AsyncGenerator[None, None]:
        """Closing its async generators is the only notice that a loop gives of its end."""
        try:
            yield
        finally:
            if _by_loop.get(loop := asyncio.get_running_loop()) is self:
                del _by_loop[loop]
                if self._session is not None:
                    await self._session.close()
                for pool in self._pools:
                    await pool.http.aclose()
                    for model in pool.models.values():
                        async with model:  # leaving closes a client that its provider made
                            pass


_by_loop: dict[asyncio.AbstractEventLoop, Clients] = {}
# Closing these in a forked child would end its parent's TLS sessions.
_inherited: list[Clients] = []


def _forget_in_child() -> None:
    _inherited.extend(_by_loop.values())
    _by_loop.clear()


os.register_at_fork(after_in_child=_forget_in_child)


async def clients_of_this_loop() -> Clients:
    loop = asyncio.get_running_loop()
    clients = _by_loop.get(loop)
    if clients is None:
        for other in list(_by_loop):
            if other.is_closed():  # without having been shut down
                _by_loop.pop(other, None)
        clients = _by_loop[loop] = Clients()
        await anext(clients.closer)
    return clients


def _build(access: Access, http: httpx2.AsyncClient, session: _Session) -> Model:
    """pydantic-ai chooses the class and the profile. Only the provider is made here."""
    try:
        model = infer_model(access.name, functools.partial(_make_provider, access, http, session))
    except (UserError, ImportError) as error:
        raise UsageError(f"{access.name}: {error}") from None
    _remember_dialect(model)
    return model


def _remember_dialect(model: Model) -> None:
    """pydantic-ai rewrites each tool's schema in the provider's dialect at every request."""
    rewrite = model.customize_request_parameters
    recent = collections.deque[tuple[ModelRequestParameters, ModelRequestParameters]](maxlen=16)

    def remembering(given: ModelRequestParameters) -> ModelRequestParameters:
        for known, rewritten in recent:
            if known == given:
                return copy.copy(rewritten)
        recent.appendleft((copy.copy(given), rewritten := rewrite(given)))
        return copy.copy(rewritten)

    cast(Any, model).customize_request_parameters = remembering


def _make_provider(
    access: Access, http: httpx2.AsyncClient, session: _Session, name: str
) -> Provider[Any]:
    make, options = provider_class(name), dict[str, Any]()
    if name.startswith("gateway/"):
        from pydantic_ai.providers.gateway import gateway_provider

        make = functools.partial(gateway_provider, name.removeprefix("gateway/"))
    takes = inspect.signature(make).parameters
    if access.url is not None:
        parameter = next((each for each in _URL_PARAMETERS if each in takes), None)
        if parameter is None:
            raise UserError("its provider takes no base_url. Pass a pydantic-ai model instead.")
        options[parameter] = access.url
    if access.key is not None and "api_key" in takes:
        options["api_key"] = access.key
    # Some SDKs still want a client of the older httpx, and make their own.
    if "http_client" in takes and "httpx.AsyncClient" not in str(takes["http_client"].annotation):
        if not name.startswith("gateway/"):  # it would put its key on the shared client
            options["http_client"] = http
    provider: Provider[Any] = make(**options)
    if name in _PLAIN_CHAT_PROVIDERS:
        from covey._agents.providers.direct_chat import DirectClient, can_replace

        if can_replace(provider.client):
            provider = make(openai_client=DirectClient(provider.client, http, session))
    return provider
