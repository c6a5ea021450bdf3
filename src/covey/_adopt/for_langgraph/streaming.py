"""Sending one request through a LangChain chat model, and hearing its reply as it comes.

`astream` does that for any model. But its work for callbacks is a tenth of a step's CPU, even when
there are none (`benchmarks/adopt.py`). So a plain request that nobody listens to goes straight to
`_astream`, the method that LangChain has each model implement.
"""

from collections.abc import AsyncIterator
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.runnables import RunnableConfig

from covey._adopt.for_langgraph.place import Visits
from covey._adopt.for_langgraph.tripwire import Tripwire
from covey._runtime import ModelError, OnChunk

# The settings that `astream` acts on.
_NOT_PLAIN = ("callbacks", "verbose", "rate_limiter", "disable_streaming", "require_finish_signal")


async def streamed_reply(
    model: BaseChatModel,
    messages: list[BaseMessage],
    config: RunnableConfig,
    options: dict[str, Any],
    on_chunk: OnChunk,
) -> BaseMessage:
    options = {key: value for key, value in options.items() if key != "stream"}
    stream: AsyncIterator[Any]
    if _is_plain(model, messages, config, options):
        stream = _bare_stream(model, messages, options)
    else:
        stream = model.astream(messages, config, **options)
    chunks = []
    async for chunk in stream:
        chunks.append(chunk)
        on_chunk(str(chunk.text), False)
    if not chunks:
        raise ModelError("the reply broke off before its end")
    first, *rest = chunks  # a model that does not stream gives one whole message
    if isinstance(first, AIMessageChunk) and rest:
        first += rest
    return message_chunk_to_message(first)


def _is_plain(
    model: BaseChatModel, messages: list[BaseMessage], config: Any, options: dict[str, Any]
) -> bool:
    listeners = getattr(config["callbacks"], "handlers", [None])
    return (
        all(isinstance(each, Tripwire | Visits) for each in listeners)
        and all(isinstance(each.content, str) for each in messages)
        and not any(getattr(model, name, True) for name in _NOT_PLAIN)
        and not any(name.endswith("structured_output_format") for name in options)
        and model.output_version != "v1"
        and type(model).astream is BaseChatModel.astream
        and type(model)._astream is not BaseChatModel._astream  # noqa: SLF001
        and ("streaming" not in model.model_fields_set or getattr(model, "streaming", False))
    )


async def _bare_stream(
    model: BaseChatModel, messages: list[BaseMessage], options: dict[str, Any]
) -> AsyncIterator[BaseMessage]:
    async for chunk in model._astream(messages, **options):  # noqa: SLF001
        said = chunk.message
        said.response_metadata = {**(chunk.generation_info or {}), **said.response_metadata}
        yield said
