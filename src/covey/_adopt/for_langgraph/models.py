"""A LangChain chat model whose requests go over the bridge, and its messages in covey's terms."""

import base64
import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import pydantic
from langchain_core import messages as wire
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.utils.function_calling import convert_to_openai_tool

from covey._adopt.adapter import provider_runs
from covey._adopt.bridge import CURRENT_BRIDGE, Bridge
from covey._adopt.for_langgraph.blocking import wait_for
from covey._adopt.for_langgraph.place import current_place
from covey._adopt.for_langgraph.rewiring import as_subclass
from covey._adopt.for_langgraph.streaming import streamed_reply
from covey._adopt.for_langgraph.tripwire import RECORDED
from covey._adopt.models import NATIVE, TheirModel, priced
from covey._adopt.tools import json_object, way_out
from covey._agents.prompt import with_text_files
from covey._runtime import Message, ModelReply, OnChunk, ToolRequest, as_text

# What `generate` is given of a request's `RunnableConfig`, beside its callbacks.
_CONFIG = ("tags", "metadata", "run_name", "run_id")


def name_of(model: BaseChatModel) -> str:
    known = model._get_ls_params()  # noqa: SLF001
    return f"{known.get('ls_provider')}:{known.get('ls_model_name') or type(model).__name__}"


def journaled_model(model: BaseChatModel) -> Any:
    """A copy that answers from the journal, or else asks the original."""
    name, settings = name_of(model), model.asdict()
    if getattr(model, "stream_usage", True) is None:  # away from OpenAI, a stream would have none
        model = model.model_copy(update={"stream_usage": True})

    async def agenerate(
        _: Any, prompts: list[Any], stop: Any = None, callbacks: Any = None, **options: Any
    ) -> LLMResult:
        config: Any = {"callbacks": callbacks, **{key: options.pop(key, None) for key in _CONFIG}}
        config["metadata"] = {**(config["metadata"] or {}), RECORDED: True}
        replies = [
            await _reply(model, name, settings, messages, config, {**options, "stop": stop})
            for messages in prompts
        ]
        return LLMResult(generations=[[ChatGeneration(message=said)] for said in replies])

    def generate(self: Any, *given: Any, **options: Any) -> Any:
        return wait_for(CURRENT_BRIDGE.get(), agenerate(self, *given, **options))

    # Without streaming, every way of asking it comes to these two methods.
    methods = {"agenerate": agenerate, "generate": generate}
    return as_subclass(model, methods, disable_streaming=True)


async def _reply(
    model: BaseChatModel,
    name: str,
    settings: dict[str, Any],
    messages: list[wire.BaseMessage],
    config: RunnableConfig,
    options: dict[str, Any],
) -> wire.BaseMessage:
    bridge = CURRENT_BRIDGE.get()
    if bridge.instructions:
        first = 1 if messages and isinstance(messages[0], wire.SystemMessage) else 0
        messages = [*messages[:first], wire.SystemMessage(bridge.instructions), *messages[first:]]
    if bridge.lent and options.get("tools"):
        described = [
            {"name": t.name, "description": t.description, "parameters": t.schema}
            for t in bridge.lent
        ]
        options["tools"] = [
            *options["tools"],
            *cast(Any, model.bind_tools(described)).kwargs["tools"],
        ]
    offered = _offered(bridge, options.get("tools") or ())
    live: wire.BaseMessage | None = None

    async def send(on_chunk: OnChunk) -> ModelReply:
        nonlocal live
        said = live = await streamed_reply(model, messages, config, options, on_chunk)
        details = said.response_metadata
        used: Any = getattr(said, "usage_metadata", None) or {}
        cached = used.get("input_token_details", {}).get("cache_read") or 0
        usage = priced(
            name,
            details.get("model_name"),
            used.get("input_tokens", 0),
            used.get("output_tokens", 0),
            cached,
        )
        native = said.model_dump(mode="json", exclude_defaults=True, fallback=str, warnings=False)
        reason = details.get("finish_reason") or details.get("stop_reason")
        return ModelReply(_said(said, {NATIVE: native}), usage, reason in ("length", "max_tokens"))

    system = [str(each.text) for each in messages if isinstance(each, wire.SystemMessage)]
    theirs = TheirModel(name, None, send, {**settings, **options})
    schema = _schema_in(options.get("response_format"))
    # The text of any other setting may hold an object's address.
    plain = sorted(
        pair for pair in theirs.settings.items() if isinstance(pair[1], str | int | float)
    )
    reply = await bridge.reply(
        theirs,
        list(_in_coveys_terms(messages)),
        instructions="\n\n".join(system),
        tools=list(offered),
        ways_out=[
            way_out(each, tool.get("description"), tool.get("parameters") or {})
            for each, tool in offered.items()
            if each not in bridge.tools and each not in bridge.own_tools
        ],
        schema=schema,
        place=current_place(),
        particulars=repr([name, plain, sorted(offered), schema, *_attachments(messages)]),
    )
    return live or _message_of(reply)


def _attachments(messages: Sequence[wire.BaseMessage]) -> Iterator[Any]:
    """The blocks of the user's messages that are not text. LangChain makes up their ids."""
    for message in messages:
        if isinstance(message, wire.HumanMessage) and isinstance(message.content, list):
            for block in message.content:
                if isinstance(block, dict) and block.get("type") != "text":
                    yield {**block, "id": None}


def _offered(bridge: Bridge, tools: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """By name. They are in the provider's form by now."""
    offered = {}
    for tool in tools:
        for each in tool.get("function_declarations", [tool]) if isinstance(tool, dict) else [tool]:
            if isinstance(each, dict) and each.get("type", "function") not in (
                "function",
                "custom",
            ):
                bridge.refuse(str(provider_runs(each["type"])))
            is_plain = isinstance(each, dict) and "function" in each
            function = each if is_plain else convert_to_openai_tool(each)
            function = function.get("function", function)
            offered[function["name"]] = function
    return offered


def _schema_in(form: Any) -> dict[str, Any] | None:
    if isinstance(form, dict):
        return cast(dict[str, Any] | None, form.get("json_schema", form).get("schema"))
    return None if form is None else _schema_of(form)


@functools.lru_cache(maxsize=256)
def _schema_of(kind: type) -> dict[str, Any]:
    return pydantic.TypeAdapter[Any](kind).json_schema()


def _said(message: Any, data: dict[str, Any] | None = None) -> Message:
    calls = [ToolRequest(c["name"], as_text(c["args"]), c["id"] or "") for c in message.tool_calls]
    return Message("assistant", str(message.text), calls=tuple(calls), provider_data=data)


def _message_of(reply: ModelReply) -> wire.AIMessage:
    said = reply.message
    if native := (said.provider_data or {}).get(NATIVE):
        return wire.AIMessage(**{"content": "", **native})
    message = _ai_message(said)
    if said.text and (parsed := json_object(said.text)) is not None:
        message.additional_kwargs["parsed"] = parsed  # where OpenAI's client puts a typed answer
    return message


def _ai_message(said: Message, **fields: Any) -> wire.AIMessage:
    calls, broken = [], []
    for call in said.calls:
        if (arguments := json_object(call.arguments)) is not None:
            calls.append({"name": call.name, "args": arguments, "id": call.id})
        else:
            error = "they are not a JSON object"
            broken.append(
                {"name": call.name, "args": call.arguments, "id": call.id, "error": error}
            )
    return wire.AIMessage(said.text, tool_calls=calls, invalid_tool_calls=broken, **fields)


def _in_coveys_terms(messages: Sequence[wire.BaseMessage]) -> Iterator[Message]:
    for each in messages:
        if isinstance(each, wire.AIMessage):
            yield _said(each)
        elif isinstance(each, wire.ToolMessage):
            failed = each.status == "error"
            yield Message(
                "tool", str(each.text), call_id=each.tool_call_id, tool=each.name, failed=failed
            )
        elif not isinstance(each, wire.SystemMessage):
            yield Message("user", str(each.text))


def as_langchains(messages: Sequence[Message]) -> Iterator[wire.BaseMessage]:
    """Their ids are the same on resume, since a recorded `Command` may name them."""
    for number, each in enumerate(with_text_files(messages)):
        yield _as_langchains(each, f"covey-{number}")


def _as_langchains(message: Message, id: str) -> wire.BaseMessage:
    text = message.text
    if message.role == "assistant":
        return _ai_message(message, id=id)
    if message.role == "tool":
        status = "error" if message.failed else "success"
        return wire.ToolMessage(
            text, id=id, tool_call_id=message.call_id, name=message.tool, status=status
        )
    return wire.HumanMessage(with_files(message) if message.files else text, id=id)


def with_files(message: Message) -> list[Any]:
    """Its text and its files, as content blocks."""
    blocks: list[Any] = [{"type": "text", "text": message.text}]
    for file in message.files:
        kind = "image" if file.media_type.startswith("image/") else "file"
        data = base64.b64encode(file.data).decode()
        blocks.append({"type": kind, "base64": data, "mime_type": file.media_type})
    return blocks
