"""Real models, through pydantic-ai. Its types go no further than this file."""

import dataclasses
import functools
import logging
import ssl
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast

import httpx2
import msgspec
from pydantic_ai import exceptions as errors
from pydantic_ai import messages as wire
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model as WireModel
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from covey._errors import UsageError, describe, suggest
from covey._runtime import (
    ANY,
    Message,
    ModelError,
    ModelReply,
    ModelRequest,
    OnChunk,
    Reasoning,
    ToolRequest,
    Usage,
    as_text,
)

_log = logging.getLogger("covey")

_ANSWER_TOOL = "final_answer"
_PROVIDER_FIELDS = ("id", "signature", "provider_name", "provider_details")
# A pool goes over all of its connections at each request's start and end.
_REQUESTS_IN_A_POOL = 32


class _Pool:
    def __init__(self, name: str, url: str | None, key: str, tls: ssl.SSLContext) -> None:
        self.requests = 0
        self.http = httpx2.AsyncClient(
            verify=tls,
            limits=httpx2.Limits(max_keepalive_connections=_REQUESTS_IN_A_POOL),
            timeout=None,  # each request brings its own
        )
        self.wire = _wire_model(name, url, key, self.http)


class ModelFields(Protocol):
    """The fields of `covey.Model` that a client reads."""

    @property
    def name(self) -> str: ...
    @property
    def temperature(self) -> float | None: ...
    @property
    def max_tokens(self) -> int | None: ...
    @property
    def input_price(self) -> float | None: ...
    @property
    def output_price(self) -> float | None: ...
    @property
    def settings(self) -> Mapping[str, Any]: ...


class Client:
    def __init__(self, model: ModelFields, url: str | None, key: str) -> None:
        _check_settings(model)
        self.users = 0
        self._model = model
        self._key = key
        self._new_pool = functools.partial(_Pool, model.name, url, key, httpx2.create_ssl_context())
        self._pools = [self._new_pool()]
        self._wire = self._pools[0].wire

    async def close(self) -> None:
        for pool in self._pools:
            await pool.http.aclose()

    def _pool_with_room(self) -> _Pool:
        pool = next((each for each in self._pools if each.requests < _REQUESTS_IN_A_POOL), None)
        if pool is None:
            self._pools.append(pool := self._new_pool())
        return pool

    async def complete(self, request: ModelRequest, on_chunk: OnChunk) -> ModelReply:
        model = self._model
        given = {"temperature": model.temperature, "max_tokens": model.max_tokens}
        settings = {
            **{name: value for name, value in given.items() if value is not None},
            **model.settings,
            "timeout": request.timeout,
            "max_retries": 0,  # the runtime retries, so that it can be seen and simulated
        }
        answer = _AnswerFormat(request, self._wire)
        pool = self._pool_with_room()
        pool.requests += 1
        try:
            async with model_request_stream(
                pool.wire,
                _to_wire(request, self._wire),
                model_settings=cast(ModelSettings, settings),
                model_request_parameters=answer.parameters,
                instrument=False,
            ) as stream:
                async for event in stream:
                    _pass_on(event, on_chunk)
                response = stream.get()
        except Exception as error:  # each provider's client has errors of its own
            raise self._explain(error, request) from error
        finally:
            pool.requests -= 1
        # Some servers give no reason for finishing, but those that count tokens do it at the end.
        if (
            "finish_reason" not in (response.provider_details or {})
            and response.usage.output_tokens <= 1
        ):
            raise ModelError(f"the reply from {self._wire.base_url} broke off before its end")
        if response.finish_reason == "content_filter":
            raise ModelError("the provider's content filter stopped the reply", status=400)
        if response.finish_reason == "error":
            raise ModelError(f"the reply from {self._wire.base_url} ended in an error")
        message = answer.unwrap(_from_wire(response), on_chunk)
        return ModelReply(message, self._usage(response), response.finish_reason == "length")

    def _explain(self, error: Exception, request: ModelRequest) -> ModelError:
        address = self._wire.base_url
        if isinstance(error, errors.ModelHTTPError):
            body = error.body
            while isinstance(body, dict) and (inner := body.get("error") or body.get("message")):
                body = inner
            detail = " ".join(str(body or "").replace(self._key, "[key]").split())[:300]
            hint = " Check the API key." if error.status_code in (401, 403) else ""
            message = f"HTTP {error.status_code} from {address}: {detail}{hint}"
            return ModelError(message, status=error.status_code, retry_after=error.retry_after)
        if isinstance(error, errors.ModelTimeoutError | httpx2.TimeoutException):
            return ModelError(f"{address} was silent for {request.timeout:g} s (model_timeout)")
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, httpx2.ConnectError):
            cause = cause.__cause__
        if cause is not None:
            return ModelError(f"cannot connect to {address}; check that its server is running")
        if isinstance(error, errors.UserError | errors.ContentFilterError):
            return ModelError(describe(error), status=400)
        return ModelError(f"the reply from {address} was broken: {describe(error):.300}")

    def _usage(self, response: wire.ModelResponse) -> Usage:
        read, written = response.usage.input_tokens, response.usage.output_tokens
        model, cost = self._model, 0.0
        if model.input_price is not None and model.output_price is not None:
            cost = (read * model.input_price + written * model.output_price) / 1e6
        elif not model.name.startswith("ollama:"):
            provider = model.name.partition(":")[0]
            try:
                priced = dataclasses.replace(response, pricing_provider=provider)
                cost = float(priced.cost().total_price)
            except (LookupError, ValueError):
                _log.debug("%s has no known price, so max_cost does not count it", model.name)
        return Usage(0, 1, read, written, cost)


def _check_settings(model: ModelFields) -> None:
    """pydantic-ai passes over a setting that it does not know. A provider's own have a prefix."""
    known = ModelSettings.__annotations__
    for name in model.settings:
        if name not in known and not name.startswith(("openai_", "anthropic_", "google_")):
            raise UsageError(f'{model.name}: no setting "{name}". {suggest(name, known)}')


def _wire_model(name: str, url: str | None, key: str, http: httpx2.AsyncClient) -> WireModel:
    provider, _, model = name.partition(":")
    access: dict[str, Any] = {"base_url": url, "api_key": key, "http_client": http}
    if provider == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(model, provider=AnthropicProvider(**access))
    if provider == "google":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel(model, provider=GoogleProvider(**access))
    if provider == "ollama":
        from pydantic_ai.models.ollama import OllamaModel
        from pydantic_ai.providers.ollama import OllamaProvider

        return OllamaModel(model, provider=OllamaProvider(**access))
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel(model, provider=OpenAIProvider(**access))


class _AnswerFormat:
    """How structured output is asked for. Either way, it reaches the agent as JSON text.

    A schema that the server enforces is surest, but on many servers it rules out tool calls.
    """

    def __init__(self, request: ModelRequest, model: WireModel) -> None:
        tools = [
            ToolDefinition(
                name=tool.name, description=tool.description, parameters_json_schema=tool.schema
            )
            for tool in request.tools
        ]
        schema = request.output_schema
        self._boxed = schema is not None and "properties" not in schema
        if schema is not None and self._boxed:  # providers take only objects
            inner = {key: value for key, value in schema.items() if key != "$defs"}
            box = {"type": "object", "properties": {"answer": inner}, "required": ["answer"]}
            schema = {**box, **{key: schema[key] for key in schema if key == "$defs"}}
        self._structured = schema is not None
        if schema is None:
            self.parameters = ModelRequestParameters(function_tools=tools)
        elif not tools and model.profile.get("supports_json_schema_output"):
            output = OutputObjectDefinition(json_schema=schema, name="answer")
            self.parameters = ModelRequestParameters(output_mode="native", output_object=output)
        else:
            answer = ToolDefinition(
                name=_ANSWER_TOOL,
                description="Give your final answer.",
                parameters_json_schema=schema,
                kind="output",
            )
            self.parameters = ModelRequestParameters(
                function_tools=tools, output_mode="tool", output_tools=[answer]
            )

    def unwrap(self, message: Message, on_chunk: OnChunk) -> Message:
        if not self._structured:
            return message
        work = tuple(call for call in message.calls if call.name != _ANSWER_TOOL)
        if work:  # an answer given beside other calls cannot rest on their results
            return Message("assistant", message.text, calls=work, reasoning=message.reasoning)
        text = message.calls[0].arguments if message.calls else message.text
        if self._boxed:
            text = _unboxed(text)
        if message.calls:
            on_chunk(text, False)
        return Message("assistant", text)


def _unboxed(text: str) -> str:
    try:
        return msgspec.json.encode(msgspec.json.decode(text)["answer"]).decode()
    except (msgspec.DecodeError, RecursionError, KeyError, TypeError):
        return text


def _pass_on(event: wire.ModelResponseStreamEvent, on_chunk: OnChunk) -> None:
    text, reasoning = "", False
    if isinstance(event, wire.PartStartEvent):
        if isinstance(event.part, wire.TextPart | wire.ThinkingPart):
            text, reasoning = event.part.content, isinstance(event.part, wire.ThinkingPart)
    elif isinstance(event, wire.PartDeltaEvent):
        if isinstance(event.delta, wire.TextPartDelta | wire.ThinkingPartDelta):
            text = event.delta.content_delta or ""
            reasoning = isinstance(event.delta, wire.ThinkingPartDelta)
    on_chunk(text, reasoning)  # even with no text, it shows that the model is at work


def _to_wire(request: ModelRequest, model: WireModel) -> Sequence[wire.ModelMessage]:
    sent: list[wire.ModelMessage] = []
    instructions = request.instructions or None
    for message in request.messages:
        if message.role == "assistant":
            sent.append(wire.ModelResponse(_assistant_parts(message), provider_name=model.system))
            continue
        part: wire.ModelRequestPart = wire.UserPromptPart(message.text)
        if message.role == "tool":
            text = f"Error: {message.text}" if message.failed else message.text
            part = wire.ToolReturnPart(message.tool or "", text, message.call_id or "")
        earlier = sent.pop().parts if sent and isinstance(sent[-1], wire.ModelRequest) else []
        parts = cast(list[wire.ModelRequestPart], [*earlier, part])
        sent.append(wire.ModelRequest(parts, instructions=instructions))
    return sent


def _assistant_parts(message: Message) -> list[wire.ModelResponsePart]:
    parts: list[wire.ModelResponsePart] = [
        wire.ThinkingPart(thought.text, **(thought.provider_data or {}))
        for thought in message.reasoning
    ]
    if message.text:
        parts.append(wire.TextPart(message.text))
    parts += [
        wire.ToolCallPart(call.name, call.arguments, call.id, **(call.provider_data or {}))
        for call in message.calls
    ]
    return parts


def _from_wire(response: wire.ModelResponse) -> Message:
    texts, calls, thoughts = [], [], []
    for part in response.parts:
        kept = {name: value for name in _PROVIDER_FIELDS if (value := getattr(part, name, None))}
        data = ANY.dump(kept) or None
        if isinstance(part, wire.TextPart):
            texts.append(_whole(part.content))
        elif isinstance(part, wire.ThinkingPart):
            thoughts.append(Reasoning(_whole(part.content), data))
        elif isinstance(part, wire.ToolCallPart):
            arguments = _whole(as_text(part.args)) or "{}"
            calls.append(ToolRequest(part.tool_name, arguments, part.tool_call_id, data))
    return Message("assistant", "".join(texts), calls=tuple(calls), reasoning=tuple(thoughts))


def _whole(text: str) -> str:
    """Join the halves of characters that a stream split between two chunks."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
