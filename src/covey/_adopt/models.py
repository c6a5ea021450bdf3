"""A framework's own model client, as a model that `ctx.complete` can ask."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from covey._errors import describe
from covey._runtime import HostedModel, ModelError, ModelReply, ModelRequest, OnChunk, Usage

# Makes one try at the framework's request, exactly as the framework wrote it.
Send = Callable[[OnChunk], Awaitable[ModelReply]]

# The key in a reply's `provider_data` for the whole reply in its framework's own form. A stored
# name. A stand-in's reply has none.
NATIVE = "native"

# The record has the first two by themselves. The others do not shape a reply, and may hold ids.
_NOT_SETTINGS = {"tools", "response_format", "extra_headers", "metadata", "prompt_cache_key"}


class TheirModel(HostedModel):
    """It sends what the framework wrote. The `ModelRequest` is for the record and for stand-ins.

    A fork compares `settings` with its parent's, so they must hold nothing that is made up anew
    for each run.
    """

    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        send: Send | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.base_url = base_url
        self._send = send
        self.settings = {
            key: vars(value) if hasattr(type(value), "model_fields") else value
            for key, value in (settings or {}).items()
            if value is not None and key not in _NOT_SETTINGS
        }

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        importlib.import_module("covey._agents.providers.prices")  # too slow for a turn's time
        yield

    async def complete(self, request: ModelRequest, on_chunk: OnChunk) -> ModelReply:
        if self._send is None:
            raise ModelError("an adopted agent's model can be asked only by that agent", status=400)
        now, address = asyncio.get_running_loop().time, self.base_url or self.name
        silence = asyncio.timeout(request.timeout)

        def heard(text: str, reasoning: bool) -> None:
            due = now() + request.timeout
            # Moving a timer at each chunk would cost more than the chunk.
            if due - (silence.when() or 0) > request.timeout / 100 and not silence.expired():
                silence.reschedule(due)
            on_chunk(text, reasoning)

        try:
            async with silence:
                return await self._send(heard)
        except ModelError:
            raise
        except Exception as error:
            raise _explain(error, address, request.timeout, silence.expired()) from error


def _explain(error: Exception, address: str, timeout: float, was_silent: bool) -> ModelError:
    from pydantic_ai import exceptions

    from covey._agents.providers.errors import explain

    if was_silent:
        return ModelError(f"{address} was silent for {timeout:g} s (model_timeout)")
    status = getattr(error, "status_code", None)
    if isinstance(status, int) and not isinstance(error, exceptions.ModelHTTPError):
        headers = getattr(getattr(error, "response", None), "headers", None)
        body = getattr(error, "body", None) or describe(error)
        error = exceptions.ModelHTTPError(status, address, body, headers=headers)
    elif isinstance(error, TypeError | AttributeError | NotImplementedError):
        return ModelError(describe(error), status=400)  # a mistake in code does not pass
    return explain(error, address, None, timeout)


def priced(name: str, answered: str | None, read: int, written: int, cached: int) -> Usage:
    """`name` is "provider:model". Of the `read` tokens, `cached` came from the provider's cache."""
    from pydantic_ai.usage import RequestUsage

    from covey._agents.providers.prices import priced_usage

    provider, _, model = name.partition(":")
    used = RequestUsage(input_tokens=read, output_tokens=written, cache_read_tokens=cached)
    return priced_usage(used, (provider, answered or "", model), {}, None)
