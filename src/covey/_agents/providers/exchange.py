"""One request to a pydantic-ai model, and its reply."""

from collections.abc import Mapping
from typing import Any, cast

from pydantic_ai import messages as wire
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.settings import ModelSettings

from covey._agents.providers.access import provider_named
from covey._agents.providers.chat_stream import NormalizedStream
from covey._agents.providers.errors import (
    blaming_files,
    explain,
    final_error,
    refusal_in,
    unsupported,
)
from covey._agents.providers.messages import from_wire, to_wire
from covey._agents.providers.offers import Offer
from covey._agents.providers.prices import OwnPrices, usage_of
from covey._errors import UsageError, suggest
from covey._runtime import File, ModelError, ModelReply, ModelRequest, OnChunk


def check_settings(name: str, settings: Mapping[str, Any]) -> None:
    """pydantic-ai passes over a setting that it does not know. A provider's own have a prefix."""
    known = ModelSettings.__annotations__
    for setting in settings:
        prefix, underscore, _ = setting.partition("_")
        if setting not in known and not (underscore and provider_named(prefix)):
            raise UsageError(f'{name}: no setting "{setting}". {suggest(setting, known)}')


def takes_tools_only_as_responses(model: Model) -> bool:
    """OpenAI's current models refuse tools in chat completions unless reasoning is off."""
    return bool(model.profile.get("openai_chat_function_tools_require_reasoning_off"))


class Exchange:
    def __init__(
        self,
        model: Model,
        request: ModelRequest,
        on_chunk: OnChunk,
        settings: Mapping[str, Any],
        prices: OwnPrices | None = None,
        key: str | None = None,
    ) -> None:
        self._model = model
        self._request = request
        self._on_chunk = on_chunk
        # The runtime retries, so that it can be seen and simulated.
        own = {"timeout": request.timeout, "max_retries": 0}
        cache = {"cache": True} if _wants_cache_points(model, request) else {}
        self._settings = cast(ModelSettings, {**cache, **settings, **own})
        self._prices = prices
        self._key = key
        self._stream: StreamedResponse | None = None
        self._chat: NormalizedStream | None = None

    @property
    def _address(self) -> str:
        return self._model.base_url or self._model.system

    async def reply(self) -> ModelReply:
        """Raises `ModelError`, with the usage if the provider had begun to answer."""
        offer = Offer(self._request, self._model)
        files = [f for message in self._request.messages for f in message.files if not f.is_text]
        if refused := [file for file in files if not _may_take(self._model, file)]:
            raise unsupported(refused)
        try:
            response = await self._ask(offer)
        except Exception as cause:  # each provider's client has errors of its own
            error = explain(cause, self._address, self._key, self._request.timeout)
            error = blaming_files(error, files)
            if self._stream is not None:
                error.usage = usage_of(self._stream.get(), self._model.model_name, self._prices)
            raise error from cause
        usage = usage_of(response, self._model.model_name, self._prices)
        if failure := self._failure_in(response):
            failure.usage = usage
            raise failure
        message = offer.unwrap(from_wire(offer.without_early_answer(response)), self._on_chunk)
        is_cut = response.finish_reason == "length" or self._own_reason(response) == "length"
        return ModelReply(message, usage, is_cut)

    async def _ask(self, offer: Offer) -> wire.ModelResponse:
        model, request = self._model, self._request
        messages = to_wire(request.messages, request.instructions, model)
        options: dict[str, Any] = {
            "model_settings": self._settings,
            "model_request_parameters": offer.parameters,
            "instrument": False,
        }
        if not can_stream(model):
            response = await model_request(model, messages, **options)
            for part in response.parts:
                self._pass_on(wire.PartStartEvent(index=0, part=part))
            return response
        async with model_request_stream(model, messages, **options) as stream:
            self._stream = stream
            source = getattr(getattr(stream, "_response", None), "source", None)
            if before_peek := getattr(source, "before_peek", None):  # see `direct_chat`
                cast(Any, stream)._response = before_peek()  # noqa: SLF001
            # This is the hook that pydantic-ai's chat completions streams read their chunks from.
            if chunks := getattr(stream, "validate_chunks", None):
                self._chat = NormalizedStream(chunks(), lambda: self._on_chunk("", False))
                cast(Any, stream).validate_chunks = self._chat
            async for event in stream:
                self._pass_on(event)
            return stream.get()

    def _pass_on(self, event: wire.ModelResponseStreamEvent) -> None:
        self._on_chunk(*chunk_of(event))  # even with no text, it shows that the model is at work

    def _own_reason(self, response: wire.ModelResponse) -> str | None:
        """Why the reply ended, in the provider's word for it."""
        if self._chat is not None:
            return self._chat.finish_reason
        return (response.provider_details or {}).get("finish_reason")

    def _failure_in(self, response: wire.ModelResponse) -> ModelError | None:
        reason = self._own_reason(response)
        if "content_filter" in (response.finish_reason, reason):
            return refusal_in(response)
        if reason == "model_context_window_exceeded":
            return final_error("too_long", "the model's window filled up during its reply")
        if "error" in (response.finish_reason, reason):
            return ModelError(f"the reply from {self._address} ended in an error ({reason})")
        # Some servers give no reason for finishing, but those that count tokens do it at the end.
        over_http = self._stream is not None and self._stream.provider_url
        if over_http and reason is None and response.usage.output_tokens <= 1:
            return ModelError(f"the reply from {self._address} broke off before its end")
        return None


def chunk_of(event: wire.ModelResponseStreamEvent) -> tuple[str, bool]:
    """The text that an event adds, if any, and whether that is reasoning."""
    text, reasoning = "", False
    if isinstance(event, wire.PartStartEvent):
        if isinstance(event.part, wire.TextPart | wire.ThinkingPart):
            text, reasoning = event.part.content, isinstance(event.part, wire.ThinkingPart)
    elif isinstance(event, wire.PartDeltaEvent):
        if isinstance(event.delta, wire.TextPartDelta | wire.ThinkingPartDelta):
            text = event.delta.content_delta or ""
            reasoning = isinstance(event.delta, wire.ThinkingPartDelta)
    return text, reasoning


def _may_take(model: Model, file: File) -> bool:
    """False only if its profile says so. Most profiles do not know."""
    kind = "image" if file.media_type.startswith("image/") else "document"
    profile: Mapping[str, Any] = model.profile
    listed = profile.get(f"supported_{kind}_media_types")
    is_listed = listed is None or file.media_type in listed
    return is_listed and bool(profile.get(f"supports_{kind}_input", True))


def _wants_cache_points(model: Model, request: ModelRequest) -> bool:
    """Writing to a cache costs extra, so it is asked for only if another request may follow.

    OpenAI caches by itself. A model object's own setting stays its owner's.
    """
    if not (request.tools or len(request.messages) > 1) or "cache" in (model.settings or {}):
        return False
    return model.system not in ("openai", "azure")


def can_stream(model: Model) -> bool:
    if getattr(model, "stream_function", True) is None:  # a `FunctionModel` without one
        return False
    if inner := getattr(model, "models", None) or [getattr(model, "wrapped", None)]:
        if isinstance(inner, list) and inner[0] is not None:
            return all(map(can_stream, inner))
    return type(model).request_stream is not Model.request_stream
