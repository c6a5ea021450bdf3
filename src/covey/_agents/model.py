"""A real model: which provider, where, and with what key. The client is made only when needed."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any, cast
from urllib.parse import urlsplit

from covey._agents.providers.access import (
    TEST_MODEL,
    Access,
    access_to,
    no_such_provider,
    provider_named,
)
from covey._errors import UsageError, require_number
from covey._runtime import HostedModel, LanguageModel, ModelReply, ModelRequest, OnChunk
from covey._stored_names import stored_as


@stored_as("Model")
@dataclasses.dataclass(frozen=True)
class Model(HostedModel):
    """A model at a provider, with its settings.

    Args:
        name: "provider:name". Any name that pydantic-ai takes will do.
        base_url: Where it is served. With this, "openai" is any server with chat completions.
        api_key_env: The environment variable with the key, in place of the provider's usual one.
        temperature: Passed to the provider.
        max_tokens: The most tokens in one reply.
        input_price: US dollars for a million tokens. The well-known models' are built in.
        output_price: Likewise. Give both prices or neither.
        cached_input_price: For input read from the provider's cache. Left out, it is the same
            share of `input_price` as in the built-in prices, if the model has any.
        settings: Further settings, which go to pydantic-ai as they are.

    Raises:
        UsageError: The name, the address or a number is wrong.

    Examples:
        >>> Model("openai:my-model", base_url="http://127.0.0.1:8000/v1", temperature=0).name
        'openai:my-model'
    """

    name: str
    _: dataclasses.KW_ONLY
    base_url: str | None = None
    api_key_env: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    input_price: float | None = None
    output_price: float | None = None
    cached_input_price: float | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.name != TEST_MODEL:
            object.__setattr__(self, "name", _full_name(self.name))
        if self.base_url is not None and not _is_http_url(self.base_url):
            raise UsageError(
                f'base_url must look like "http://127.0.0.1:11434/v1", not "{self.base_url}".'
            )
        for setting in ("temperature", "input_price", "output_price", "cached_input_price"):
            if getattr(self, setting) is not None:
                require_number(setting, getattr(self, setting))
        if self.max_tokens is not None:
            require_number("max_tokens", self.max_tokens, least=1, whole=True)
        if (self.input_price is None) != (self.output_price is None):
            raise UsageError("Give both input_price and output_price, or neither.")
        if self.cached_input_price is not None and self.input_price is None:
            raise UsageError("cached_input_price needs input_price and output_price too.")

    @property
    def context_window(self) -> int | None:
        """The most tokens that it takes, if it is a well-known model at its provider's address."""
        return None if self.base_url else _listed_window(self.name)

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Any]:
        """Check the key and the settings, and make the client. A run does this itself.

        Returns:
            A context manager. The connections outlast it, and close with the event loop.

        Raises:
            UsageError: The provider's SDK or the key is missing, or a setting is unknown.
        """
        access = address_of(self)
        from covey._agents.providers.clients import clients_of_this_loop
        from covey._agents.providers.exchange import check_settings

        check_settings(self.name, self.settings)
        with (await clients_of_this_loop()).borrow(access):
            _ = self.context_window  # the list is slow to load, and a turn must not wait for it
        yield self

    async def complete(self, request: ModelRequest, on_chunk: OnChunk) -> ModelReply:
        """Request one reply, without retrying. In an agent, use `ctx.complete`, which journals it.

        Args:
            request: The instructions, messages and tools.
            on_chunk: Gets each piece of text as it comes, and whether that is reasoning.

        Returns:
            The whole reply.

        Raises:
            ModelError: The request failed.
        """
        access = address_of(self)
        from covey._agents.providers import clients, exchange, prices

        exchange.check_settings(self.name, self.settings)
        given = {"temperature": self.temperature, "max_tokens": self.max_tokens}
        settings = {name: value for name, value in given.items() if value is not None}
        settings.update(self.settings)
        own = None
        if self.input_price is not None and self.output_price is not None:
            own = prices.OwnPrices(self.input_price, self.output_price, self.cached_input_price)
        pools = await clients.clients_of_this_loop()
        if self.name.startswith("openai:") and (request.tools or request.output_schema):
            with pools.borrow(access) as model:
                if exchange.takes_tools_only_as_responses(model):
                    access = access._replace(name=self.name)
        with pools.borrow(access) as model:
            asking = exchange.Exchange(model, request, on_chunk, settings, own, access.key)
            return await asking.reply()


class _GivenModel(HostedModel):
    """A model object of pydantic-ai's. Its settings and its client stay its owner's."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.name = model.model_id
        self.base_url = model.base_url
        self.context_window: int | None = getattr(model, "context_window", None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _GivenModel) and other._model is self._model

    def __hash__(self) -> int:
        return id(self._model)

    def connect(self) -> contextlib.AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()

    async def complete(self, request: ModelRequest, on_chunk: OnChunk) -> ModelReply:
        from covey._agents.providers.exchange import Exchange

        # As pydantic-ai's own agent does. It replaces a client that was last used on another loop.
        self._model._refresh_http_client()  # noqa: SLF001
        return await Exchange(self._model, request, on_chunk, {}).reply()


@functools.lru_cache(maxsize=256)
def _listed_window(name: str) -> int | None:
    provider, _, model = name.partition(":")
    if provider in ("ollama", "vllm"):  # their windows are set by whoever runs them
        return None
    with contextlib.suppress(ImportError, LookupError):
        from genai_prices.data_snapshot import get_snapshot

        provider = provider.removesuffix("-chat").removesuffix("-responses")
        return get_snapshot().find_provider_model(model, None, provider, None)[1].context_window
    return None


def _full_name(given: str) -> str:
    provider, _, name = given.partition(":")
    if not name.strip():
        raise UsageError(
            f'A model is named "provider:name", such as "ollama:qwen3", not "{given}".'
        )
    known = provider_named(provider)
    if known is None:
        raise no_such_provider(provider)
    return f"{known}:{name}"


def address_of(model: Model) -> Access:
    """Where the model is, and its key. Raises `UsageError` if that or its SDK is missing."""
    access = access_to(model.name, model.base_url, model.api_key_env)
    if access.url is not None and model.name.startswith("openai:"):
        # Nearly every server that calls itself compatible has chat completions alone.
        return access._replace(name=model.name.replace("openai:", "openai-chat:", 1))
    return access


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def as_model(given: object) -> LanguageModel:
    if type(given) is Model:
        return given
    if isinstance(given, str):
        return Model(given)
    library = sys.modules.get("pydantic_ai.models")
    if isinstance(given, getattr(library, "Model", ())):
        return _GivenModel(given)
    if not (hasattr(given, "name") and hasattr(given, "complete")):
        raise UsageError(
            f'A model is "provider:name", a covey.Model or a pydantic-ai model, not {given!r}.'
        )
    return cast(LanguageModel, given)
