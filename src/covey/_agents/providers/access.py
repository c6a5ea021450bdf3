"""Which provider a name means, and the address and key by which it is reached."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from covey._errors import UsageError, suggest


class Access(NamedTuple):
    """All that a client is built from. With no key, the provider finds its own credentials."""

    name: str
    url: str | None
    key: str | None


class _Provider(NamedTuple):
    key_variables: tuple[str, ...]
    url_variable: str = ""
    default_url: str | None = None
    # Any of these stands in for a key.
    credential_variables: tuple[str, ...] = ()
    credential_files: tuple[str, ...] = ()


# These are known without importing pydantic-ai, which knows the rest.
COMMON_PROVIDERS = {
    "openai": _Provider(("OPENAI_API_KEY",), "OPENAI_BASE_URL"),
    "anthropic": _Provider(("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL"),
    "google": _Provider(("GOOGLE_API_KEY", "GEMINI_API_KEY"), "GOOGLE_GEMINI_BASE_URL"),
    "ollama": _Provider(("OLLAMA_API_KEY",), "OLLAMA_BASE_URL", "http://127.0.0.1:11434/v1"),
}
_AWS = _Provider(
    ("AWS_BEARER_TOKEN_BEDROCK",),
    credential_variables=(
        *("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
    ),
    credential_files=("~/.aws/credentials", "~/.aws/config"),
)
_AZURE = _Provider(("AZURE_OPENAI_API_KEY",))
# Given nothing, these clients would ask a cloud's metadata address, and fail late and obscurely.
_CLOUDS = {
    "azure": _AZURE,
    "azure-responses": _AZURE,
    "bedrock": _AWS,
    "bedrock-mantle": _AWS,
    "google-cloud": _Provider(
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        credential_variables=("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT"),
    ),
}
_OTHER_SPELLINGS = {
    "gemini": "google",
    "openai-compatible": "openai",
    "openai_compatible": "openai",
    "vertex": "google-cloud",
    "google-vertex": "google-cloud",
}
# pydantic-ai's stand-in, which is the one name without a provider.
TEST_MODEL = "test"


def usual_spelling(provider: str) -> str:
    return _OTHER_SPELLINGS.get(provider.casefold(), provider.casefold())


def provider_named(name: str) -> str | None:
    """The provider's usual spelling, if there is such a provider, installed or not."""
    name = usual_spelling(name)
    if name in COMMON_PROVIDERS or name in _CLOUDS:
        return name
    try:
        provider_class(name)
    except ValueError:
        return None
    except UsageError:
        pass
    return name


def no_such_provider(name: str) -> UsageError:
    from pydantic_ai.models import known_model_names

    others = {each.partition(":")[0] for each in known_model_names() if ":" in each}
    known = dict.fromkeys([*COMMON_PROVIDERS, "openrouter", *_CLOUDS, *sorted(others)])
    return UsageError(
        f'No provider "{name}". {suggest(name, known)} '
        'For any OpenAI-compatible server, use "openai" with a base_url.'
    )


def provider_class(provider: str) -> Any:
    """Raises `ValueError` if there is none, and `UsageError` if its SDK is not installed."""
    from pydantic_ai.providers import infer_provider_class

    try:
        return infer_provider_class(provider)
    except ImportError as error:
        raise UsageError(f"{provider}: {error}") from None


def access_to(name: str, base_url: str | None, api_key_env: str | None) -> Access:
    """Read the environment. Raises `UsageError` if the SDK or the key is missing."""
    if name == TEST_MODEL:
        return Access(name, None, None)
    provider = _provider(name.partition(":")[0])
    url = base_url or os.environ.get(provider.url_variable) or provider.default_url
    if not api_key_env and _has_credentials(provider):
        return Access(name, url, None)
    variables = (api_key_env,) if api_key_env else provider.key_variables
    for variable in variables:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UsageError(f"{variable} holds characters that no API key has. Set it again.")
            return Access(name, url, key)
    if api_key_env or (variables and url is None):
        others = "" if api_key_env else " or ".join(provider.credential_variables[:2])
        wanted = f"{variables[0]} (or {others})" if others else variables[0]
        raise UsageError(f"{name} needs an API key. Set {wanted}, and run again.")
    return Access(name, url, None if url is None else "none")


def _provider(name: str) -> _Provider:
    if name in COMMON_PROVIDERS:
        return COMMON_PROVIDERS[name]
    kind = provider_class(name)
    if name.startswith("gateway/"):
        return _Provider(())
    if kind.credential_env_vars == COMMON_PROVIDERS["openai"].key_variables:
        return COMMON_PROVIDERS["openai"]
    return _CLOUDS.get(name) or _Provider(kind.credential_env_vars)


def _has_credentials(provider: _Provider) -> bool:
    return any(map(os.environ.get, provider.credential_variables)) or any(
        Path(path).expanduser().exists() for path in provider.credential_files
    )
