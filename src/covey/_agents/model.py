"""A real model: which provider, where, and with what key. The client is made only when needed."""

import asyncio
import contextlib
import dataclasses
import os
import weakref
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import urlsplit

from covey._errors import UsageError, require_number, suggest
from covey._runtime import HostedModel, LanguageModel, ModelReply, ModelRequest, OnChunk
from covey._stored_names import stored_as

if TYPE_CHECKING:
    from covey._agents.providers import Client


class _Provider(NamedTuple):
    key_variables: tuple[str, ...]
    url_variable: str
    default_url: str | None = None


_PROVIDERS = {
    "openai": _Provider(("OPENAI_API_KEY",), "OPENAI_BASE_URL"),
    "anthropic": _Provider(("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL"),
    "google": _Provider(("GOOGLE_API_KEY", "GEMINI_API_KEY"), "GOOGLE_GEMINI_BASE_URL"),
    "ollama": _Provider(("OLLAMA_API_KEY",), "OLLAMA_BASE_URL", "http://127.0.0.1:11434/v1"),
}
_OTHER_SPELLINGS = {
    "gemini": "google",
    "openai-compatible": "openai",
    "openai_compatible": "openai",
}


def provider_named(name: str) -> str | None:
    known = _OTHER_SPELLINGS.get(name.casefold(), name.casefold())
    return known if known in _PROVIDERS else None


@stored_as("Model")
@dataclasses.dataclass(frozen=True)
class Model(HostedModel):
    """A model at a provider, with its settings.

    Args:
        name: "provider:name". The providers are openai, anthropic, google and ollama.
        base_url: Where it is served. With this, "openai" is any server that speaks that protocol.
        api_key_env: The environment variable with the key, in place of the provider's usual one.
        temperature: As the provider takes it.
        max_tokens: The most that one reply may have.
        input_price: US dollars for a million tokens. The well-known models' are built in.
        output_price: Likewise. Give both prices or neither.
        settings: Further settings, which go to pydantic-ai as they are.

    Raises:
        UsageError: The name, the address or a number is wrong.

    Example:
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
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        provider, _, name = self.name.partition(":")
        if not name.strip():
            raise UsageError(
                f'A model is named "provider:name", such as "ollama:qwen3", not "{self.name}".'
            )
        known = provider_named(provider)
        if known is None:
            raise UsageError(
                f'No provider "{provider}". {suggest(provider, _PROVIDERS)} '
                'For any OpenAI-compatible server, use "openai" with a base_url.'
            )
        object.__setattr__(self, "name", f"{known}:{name}")
        if self.base_url is not None and not _is_http_url(self.base_url):
            raise UsageError(
                f'base_url must look like "http://127.0.0.1:11434/v1", not "{self.base_url}".'
            )
        for setting in ("temperature", "input_price", "output_price"):
            if getattr(self, setting) is not None:
                require_number(setting, getattr(self, setting))
        if self.max_tokens is not None:
            require_number("max_tokens", self.max_tokens, least=1, whole=True)
        if (self.input_price is None) != (self.output_price is None):
            raise UsageError("Give both input_price and output_price, or neither.")

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Any]:
        """Check the key, and keep the connections open while inside. A run does this itself.

        Returns:
            A context manager. All who are inside on one loop share one client.

        Raises:
            UsageError: The key is missing, or a setting is unknown.
        """
        clients = _clients.setdefault(asyncio.get_running_loop(), {})
        if self not in clients:
            url, key = address_of(self)
            from covey._agents.providers import Client  # it takes over a second to import

            clients[self] = Client(self, url, key)
        client = clients[self]
        client.users += 1
        try:
            yield client
        finally:
            client.users -= 1
            if client.users == 0:
                del clients[self]
                await client.close()

    async def complete(self, request: ModelRequest, on_chunk: OnChunk) -> ModelReply:
        """Make one try at one reply. In an agent, use `ctx.complete`, which journals it.

        Args:
            request: The instructions, messages and tools.
            on_chunk: Gets each piece of text as it comes, and whether that is reasoning.

        Returns:
            The whole reply.

        Raises:
            ModelError: The request failed.
        """
        async with self.connect() as client:
            reply: ModelReply = await client.complete(request, on_chunk)
            return reply


_clients: weakref.WeakKeyDictionary[object, dict[Model, "Client"]] = weakref.WeakKeyDictionary()


def address_of(model: Model) -> tuple[str | None, str]:
    """The URL and the key. Without a key, a cloud client would go looking for credentials."""
    provider = _PROVIDERS[model.name.partition(":")[0]]
    url = model.base_url or os.environ.get(provider.url_variable) or provider.default_url
    variables = (model.api_key_env,) if model.api_key_env else provider.key_variables
    key = next(filter(None, (os.environ.get(name, "").strip() for name in variables)), None)
    if key is None and (url is None or model.api_key_env):
        raise UsageError(f"{model.name} needs an API key. Set {variables[0]}, and run again.")
    if key is not None and not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variables[0]} holds characters that no API key has. Set it again.")
    return url, key or "none"


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def as_model(given: object) -> LanguageModel:
    if isinstance(given, str):
        return Model(given)
    if not (hasattr(given, "name") and hasattr(given, "complete")):
        raise UsageError(f'A model is "provider:name" or a covey.Model, not {given!r}.')
    return cast(LanguageModel, given)
