"""Adopting a compiled LangGraph graph: a copy of it has covey's models and covey's tools."""

import base64
import contextlib
import functools
import logging
import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, cast

import pydantic
import pydantic_core
from langchain_core import messages as wire
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable, RunnableWithFallbacks
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command
from langsmith import tracing_context

from covey._adopt.adapter import Adapter, FoundTool, provider_runs
from covey._adopt.blocking import run_blocking, wait_for
from covey._adopt.bridge import CURRENT_BRIDGE, Bridge
from covey._adopt.matching import Place
from covey._adopt.models import NATIVE, TheirModel, priced
from covey._adopt.rewiring import rewired
from covey._adopt.tools import BODY, json_object, way_out
from covey._agents.prompt import with_text_files
from covey._clock import is_virtual
from covey._errors import Failure, NotDone, UsageError
from covey._importing import is_users_module
from covey._runtime import (
    ErrorResult,
    Message,
    ModelError,
    ModelReply,
    OnChunk,
    ToolRequest,
    as_text,
)

_log = logging.getLogger("covey")

# If one of these hooks had moved, covey's override of it would never be called.
_HOOKS = operator.attrgetter("_generate", "_agenerate", "_astream")(BaseChatModel), BaseTool.arun
# In the metadata of a model that goes over the bridge.
_MARK = "covey_adopted"
# The key in a tool's result for a `Command` or an artifact, as LangGraph stores it. A stored name.
_WHOLE = "langgraph"
_INTERRUPTS = (
    "covey cannot resume LangGraph's interrupts. Take them out, and have a person approve the "
    'call instead: adopt(graph, options={"tool": {"approval": True}})'
)


class LangGraph(Adapter):
    def __init__(self, graph: Pregel[Any, Any, Any, Any]) -> None:
        super().__init__(graph)
        self.settings = [list(graph.nodes)]
        self._originals: dict[str, BaseTool] = {}
        self._models: list[str] = []
        self._graph = rewired(graph, self._replacement, _may_hold_a_model)
        self.model_name = min(self._models, default=self.model_name)
        nodes = (node.bound for node in self._graph.nodes.values())
        self._tool_nodes = [node for node in nodes if isinstance(node, ToolNode)]

    def _replacement(self, found: Any) -> Any:
        if found is run_in_executor:
            return run_blocking
        if isinstance(found, BaseChatModel):
            self._models.append(_name_of(found))
            return _journaled_model(found)
        if isinstance(found, BaseTool):
            return self._tool(found)
        if isinstance(found, Pregel):
            _check(found)
        elif isinstance(found, RunnableWithFallbacks):
            _log.warning("with_fallbacks does nothing for a model under covey, which retries it.")
        elif type(found).__name__ == "_ConfigurableModel":
            raise UsageError(
                "A configurable model is made anew for each request, so covey cannot record it. "
                "Give init_chat_model a model's name, and no configurable_fields."
            )
        elif type(found).__module__ == "langchain.agents.structured_output":
            if isinstance(schema := getattr(found, "schema", None), type):
                self.output = schema
        return None

    def _tool(self, tool: BaseTool) -> Any:
        first = self._originals.setdefault(tool.name, tool)
        if getattr(first, "func", first) != getattr(tool, "func", tool):
            raise UsageError(f'Two different tools are named "{tool.name}". Rename one.')
        schema = tool.tool_call_schema
        schema = schema if isinstance(schema, dict) else cast(Any, schema).model_json_schema()
        self.tools[tool.name] = FoundTool(tool.description, schema, {})
        return _journaled_tool(tool)

    async def run(self, bridge: Bridge) -> Any:
        ctx = bridge.ctx
        self._lend(bridge)
        config: Any = {"callbacks": [_Tripwire(bridge)]}
        with tracing_context(enabled=False) if is_virtual() else contextlib.nullcontext():
            state = await self._graph.ainvoke(self._input(bridge), config, context=ctx.deps)
        if not isinstance(state, dict):
            return state
        if "__interrupt__" in state:
            bridge.refuse(_INTERRUPTS)
        if state.get("structured_response") is not None:
            return state["structured_response"]
        if messages := state.get("messages"):
            return str(wire.convert_to_messages(messages[-1:])[0].text)
        return state

    def _input(self, bridge: Bridge) -> Any:
        messages = bridge.ctx.messages
        if "messages" in self._graph.channels:
            return {"messages": list(_as_langchains(messages))}
        if (given := json_object(messages[-1].text)) is None:
            bridge.refuse(
                "the graph's state has no \"messages\", so its message must be the graph's input "
                "as a JSON object"
            )
        return given

    def _lend(self, bridge: Bridge) -> None:
        """They stay in the nodes. A turn that was not lent one is refused its calls."""
        if bridge.lent and not self._tool_nodes:
            names = ", ".join(tool.name for tool in bridge.lent)
            _log.warning("%s cannot use %s: its graph has no ToolNode.", bridge.ctx.agent, names)
        for node in self._tool_nodes:
            for tool in bridge.lent:
                if tool.name not in node.tools_by_name:
                    empty = StructuredTool(name=tool.name, args_schema=tool.schema)
                    node.tools_by_name[tool.name] = _journaled_tool(empty)


adapt = LangGraph


def _may_hold_a_model(found: Any) -> bool:
    module = type(found).__module__
    if isinstance(found, Runnable) or module.startswith(("langgraph.pregel", "langchain.agents")):
        return True
    return is_users_module(getattr(sys.modules.get(module), "__dict__", {}))


def _check(graph: Pregel[Any, Any, Any, Any]) -> None:
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise UsageError(f"{_INTERRUPTS}.")
    if graph.checkpointer or graph.cache:
        raise UsageError(
            "The graph has a checkpointer or a cache, which would skip steps that covey's journal "
            "expects. covey resumes runs and keeps the conversation itself, so adopt "
            "graph.builder.compile()."
        )


class _Tripwire(BaseCallbackHandler):
    """Stops a model or a tool that the copy does not hold, before it is used unrecorded."""

    raise_error = run_inline = ignore_chain = ignore_retriever = True

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def _refuse(self, what: str, metadata: dict[str, Any] | None) -> None:
        if BODY.get() is None:  # inside a tool, all is recorded as that one call
            node = (metadata or {}).get("langgraph_node")
            self._bridge.refuse(
                f'the node "{node}" used {what} that covey did not find in the graph, so it would '
                "be called again on resume. Make it outside the node, and let the node name it "
                "as a global, in a closure or as an attribute of self"
            )

    def on_chat_model_start(self, *_: Any, metadata: Any = None, **__: Any) -> None:
        if _MARK not in (metadata or ()):
            self._refuse("a model", metadata)

    def on_llm_start(self, *_: Any, metadata: Any = None, **__: Any) -> None:
        self._refuse("a model", metadata)

    def on_tool_start(self, serialized: Any, *_: Any, metadata: Any = None, **__: Any) -> None:
        self._refuse(f"the tool {serialized.get('name')}", metadata)


# Models


def _name_of(model: BaseChatModel) -> str:
    known = model._get_ls_params()  # noqa: SLF001
    return f"{known.get('ls_provider')}:{known.get('ls_model_name') or type(model).__name__}"


def _as_subclass(original: pydantic.BaseModel, methods: dict[str, Any], **fields: Any) -> Any:
    """A copy that is still of the original's class, as `bind_tools` and `isinstance` expect."""
    kind, twin = type(original), original.model_copy(update=fields)
    body = {"__module__": kind.__module__, "model_config": {"defer_build": True}, **methods}
    object.__setattr__(
        twin,
        "__class__",
        types.new_class(kind.__name__, (kind,), {}, lambda space: space.update(body)),
    )
    return twin


def _journaled_model(model: BaseChatModel) -> Any:
    name = _name_of(model)

    async def agenerate(
        _: Any,
        messages: list[wire.BaseMessage],
        stop: Any = None,
        run_manager: Any = None,
        **more: Any,
    ) -> ChatResult:
        said = await _reply(model, name, messages, {"stop": stop, **more})
        return ChatResult(generations=[ChatGeneration(message=said)])

    def generate(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **more: Any
    ) -> Any:
        return wait_for(CURRENT_BRIDGE.get(), agenerate(self, messages, stop, run_manager, **more))

    # Without streaming and a cache, every way of asking it comes to these two methods.
    return _as_subclass(
        model,
        {"_agenerate": agenerate, "_generate": generate},
        disable_streaming=True,
        cache=False,
        metadata={**(model.metadata or {}), _MARK: True},
    )


def _place() -> Place:
    """Where in the graph the caller is, without the ids and counts that LangGraph makes up."""
    task = get_config().get("metadata", {})
    parts = task.get("langgraph_checkpoint_ns", "").split("|")
    nodes = "/".join(part.partition(":")[0] for part in parts if ":" in part)
    return Place(f"{nodes} {task.get('langgraph_step')}", str(task.get("langgraph_path", ())[1:2]))


async def _reply(
    model: BaseChatModel, name: str, messages: list[wire.BaseMessage], options: dict[str, Any]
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
        said = live = await _send(model, messages, options, on_chunk)
        used: Any = getattr(said, "usage_metadata", None) or {}
        cached = used.get("input_token_details", {}).get("cache_read") or 0
        usage = priced(
            name,
            said.response_metadata.get("model_name"),
            used.get("input_tokens", 0),
            used.get("output_tokens", 0),
            cached,
        )
        native = said.model_dump(mode="json", exclude_defaults=True, fallback=str, warnings=False)
        reason = said.response_metadata.get("finish_reason") or said.response_metadata.get(
            "stop_reason"
        )
        return ModelReply(_said(said, {NATIVE: native}), usage, reason in ("length", "max_tokens"))

    system = [str(each.text) for each in messages if isinstance(each, wire.SystemMessage)]
    settings = {**model._identifying_params, **options}  # noqa: SLF001
    reply = await bridge.reply(
        TheirModel(name, None, send, settings),
        list(_in_coveys_terms(messages)),
        instructions="\n\n".join(system),
        tools=list(offered),
        ways_out=[
            way_out(each, tool.get("description"), tool.get("parameters") or {})
            for each, tool in offered.items()
            if each not in bridge.tools and each not in bridge.own_tools
        ],
        schema=_schema_in(options.get("response_format")),
        place=_place(),
    )
    return live or _message_of(reply)


async def _send(
    model: Any, messages: list[wire.BaseMessage], options: dict[str, Any], on_chunk: OnChunk
) -> wire.BaseMessage:
    """Through the methods that a chat model implements, since its callbacks have been run."""
    options = {key: value for key, value in options.items() if key != "stream"}
    if not model._should_stream(async_api=True, stream=True, **options):  # noqa: SLF001
        whole = await model._agenerate(messages, **options)  # noqa: SLF001
        said: wire.BaseMessage = whole.generations[0].message
        on_chunk(str(said.text), False)
        return said
    if (
        getattr(model, "stream_usage", True) is None
    ):  # away from OpenAI, a stream would leave it out
        options["stream_usage"] = True
    chunks = []
    async for chunk in model._astream(messages, **options):  # noqa: SLF001
        chunk.message.response_metadata.update(chunk.generation_info or {})
        chunks.append(chunk)
        on_chunk(chunk.text, False)
    if not chunks:
        raise ModelError("the reply broke off before its end")
    return generate_from_stream(iter(chunks)).generations[0].message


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


def _ai_message(said: Message) -> wire.AIMessage:
    calls, broken = [], []
    for call in said.calls:
        if (arguments := json_object(call.arguments)) is not None:
            calls.append({"name": call.name, "args": arguments, "id": call.id})
        else:
            error = "they are not a JSON object"
            broken.append(
                {"name": call.name, "args": call.arguments, "id": call.id, "error": error}
            )
    return wire.AIMessage(said.text, tool_calls=calls, invalid_tool_calls=broken)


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


def _as_langchains(messages: Sequence[Message]) -> Iterator[wire.BaseMessage]:
    for each in with_text_files(messages):
        if each.role == "assistant":
            yield _ai_message(each)
        elif each.role == "tool":
            status = "error" if each.failed else "success"
            yield wire.ToolMessage(
                each.text, tool_call_id=each.call_id, name=each.tool, status=status
            )
        elif each.files:
            blocks: list[Any] = [{"type": "text", "text": each.text}]
            for file in each.files:
                kind = "image" if file.media_type.startswith("image/") else "file"
                data = base64.b64encode(file.data).decode()
                blocks.append({"type": kind, "base64": data, "mime_type": file.media_type})
            yield wire.HumanMessage(blocks)
        else:
            yield wire.HumanMessage(each.text)


# Tools


def _journaled_tool(tool: BaseTool) -> Any:
    visible, schema = list(tool.args), tool.tool_call_schema
    is_async = getattr(tool, "coroutine", type(tool)._arun is not BaseTool._arun)  # noqa: SLF001

    async def arun(
        _: Any, given: Any, *more: Any, tool_call_id: str | None = None, **options: Any
    ) -> Any:
        bridge = CURRENT_BRIDGE.get()
        given = dict(zip(visible, [given], strict=False)) if isinstance(given, str) else given
        # The others are injected, such as the graph's state.
        shown = {name: value for name, value in given.items() if name in visible}

        async def body(arguments: dict[str, Any]) -> Any:
            if isinstance(schema, type) and issubclass(schema, pydantic.BaseModel):
                try:
                    schema.model_validate(arguments)
                except pydantic.ValidationError as error:
                    raise NotDone(str(error)) from None
            call: Any = {**given, **arguments}, *more
            named = {**options, "tool_call_id": tool_call_id}
            try:
                if is_async:
                    return _as_data(await tool.arun(*call, **named))
                return _as_data(await run_blocking(None, tool.run, *call, **named))
            except GraphBubbleUp:
                with contextlib.suppress(Failure):
                    bridge.refuse(_INTERRUPTS)
                raise ErrorResult(_INTERRUPTS) from None

        is_lent = tool.name not in bridge.own_tools
        result = await bridge.call_tool(
            tool.name,
            tool_call_id,
            pydantic_core.to_jsonable_python(shown),
            None if is_lent else body,
            _place,
        )
        if isinstance(result.value, dict) and _WHOLE in result.value:
            return _whole_result(result.value, tool_call_id)
        value = result.for_model
        if tool_call_id is None:
            if result.message.failed:
                raise Failure(result.message.text, result.message.error_code or "TOOL_ERROR")
            return value
        is_blocks = (
            isinstance(value, list)
            and value
            and all(isinstance(b, dict) and "type" in b for b in value)
        )
        return wire.ToolMessage(
            value if is_blocks else as_text(value),
            tool_call_id=tool_call_id,
            name=tool.name,
            status="error" if result.message.failed else "success",
        )

    def run(self: Any, *given: Any, **options: Any) -> Any:
        return wait_for(CURRENT_BRIDGE.get(), arun(self, *given, **options))

    return _as_subclass(tool, {"arun": arun, "run": run, "ainvoke": BaseTool.ainvoke})


def _as_data(result: Any) -> Any:
    if isinstance(result, wire.ToolMessage) and result.status == "error":
        raise ErrorResult(str(result.text))
    if isinstance(result, wire.ToolMessage) and result.artifact is None:
        return result.content
    pieces = result if isinstance(result, list) else [result]
    if not any(isinstance(piece, wire.ToolMessage | Command) for piece in pieces):
        return pydantic_core.to_jsonable_python(result)
    kind, data = JsonPlusSerializer().dumps_typed(result)
    told = [str(message.text) for message in _tool_messages(result)]
    return {"content": "\n".join(told), _WHOLE: [kind, base64.b64encode(data).decode()]}


def _whole_result(value: dict[str, Any], call_id: str | None) -> Any:
    kind, data = value[_WHOLE]
    result = JsonPlusSerializer().loads_typed((kind, base64.b64decode(data)))
    if call_id is not None and (told := list(_tool_messages(result))):
        told[-1].tool_call_id = call_id  # an effect with a key may answer a later call too
    return result


def _tool_messages(result: Any) -> Iterator[wire.ToolMessage]:
    for piece in result if isinstance(result, list) else [result]:
        update = piece.update if isinstance(piece, Command) else [piece]
        found = update.get("messages", ()) if isinstance(update, dict) else update or ()
        yield from (each for each in found if isinstance(each, wire.ToolMessage))
