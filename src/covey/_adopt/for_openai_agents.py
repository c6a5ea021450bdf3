"""Adopting an agent of the OpenAI Agents SDK: its clone has covey's model and covey's tools."""

from __future__ import annotations

import base64
import copy
import dataclasses
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import pydantic
import pydantic_core
from agents import (
    Agent,
    AgentOutputSchemaBase,
    FunctionTool,
    Handoff,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    MultiProvider,
    RunConfig,
    Runner,
    ToolOriginType,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
    Usage,
    handoff,
)
from agents.tool import (
    get_function_tool_origin,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from openai.types.responses import Response, ResponseOutputItem

from covey._adopt.adapter import Adapter, FoundTool, any_of, provider_runs
from covey._adopt.bridge import CURRENT_BRIDGE, Bridge
from covey._adopt.models import NATIVE, TheirModel, priced
from covey._adopt.tools import json_object, native_result, way_out
from covey._agents.prompt import with_text_files
from covey._clock import is_virtual
from covey._errors import Failure, UsageError
from covey._runtime import (
    AnyTool,
    ErrorResult,
    File,
    Message,
    ModelError,
    ModelReply,
    OnChunk,
    ToolOptions,
    ToolRequest,
    as_text,
)

# If this hook had moved, covey's override of it would never be called.
_HOOK = Model._get_request_settings  # noqa: SLF001
_ITEMS = pydantic.TypeAdapter(list[ResponseOutputItem])
_RICH_KINDS = (ToolOutputText, ToolOutputImage, ToolOutputFileContent)
_REASONING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class OpenAIAgents(Adapter):
    def __init__(self, agent: Agent[Any]) -> None:
        super().__init__(agent)
        self.description = agent.handoff_description or ""
        self.model_name = _name_of(agent.model)
        self._originals: dict[str, FunctionTool] = {}
        self._clones: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        self._first = self._clone(agent)
        # Whichever agent has the conversation last gives the answer.
        self.output = any_of([each.output_type or str for each, _ in self._clones.values()])

    def _clone(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) in self._clones:
            return self._clones[id(agent)][1]
        if agent.mcp_servers:
            raise UsageError(
                f"The tools of {agent.name}'s MCP servers are not known before it runs, so covey "
                "cannot guard them. Put them behind function tools, or use a covey.Agent with "
                "covey.MCPServer."
            )
        own = {"model": _Model(agent.model)} if isinstance(agent.model, Model) else {}
        clone = agent.clone(tools=[self._tool(tool) for tool in agent.tools], handoffs=[], **own)
        self._clones[id(agent)] = agent, clone
        self.settings.append(agent.name)
        clone.handoffs = [
            self._handoff(handoff(each) if isinstance(each, Agent) else each)
            for each in agent.handoffs
        ]
        return clone

    def _handoff(self, original: Handoff[Any, Any]) -> Handoff[Any, Any]:
        if target := original._agent_ref and original._agent_ref():  # noqa: SLF001
            self._clone(target)  # type: ignore[arg-type]

        async def invoke(context: Any, arguments: str) -> Agent[Any]:
            agent = await original.on_invoke_handoff(context, arguments)
            if id(agent) not in self._clones:
                CURRENT_BRIDGE.get().refuse(
                    f"it handed off to {agent.name}, whose tools covey was not shown. List that "
                    "agent in handoffs, or make its Handoff with handoff()"
                )
            return _with_lent(self._clone(agent))

        return dataclasses.replace(original, on_invoke_handoff=invoke)

    def _tool(self, tool: Any) -> FunctionTool:
        if not isinstance(tool, FunctionTool):
            raise provider_runs(type(tool).__name__)
        options: ToolOptions = {"approval": tool.needs_approval is True}
        options["timeout"] = tool.timeout_seconds
        needs = None
        if callable(tool.needs_approval):
            needs = "approval", "has a needs_approval function, which covey cannot wait on"
        elif (
            origin := get_function_tool_origin(tool)
        ) and origin.type is ToolOriginType.AGENT_AS_TOOL:
            needs = "side_effecting", "is an agent, whose own calls covey records only as one"
        if self._originals.setdefault(tool.name, tool) is not tool:
            raise UsageError(f'Two different tools are named "{tool.name}". Rename one.')
        self.tools[tool.name] = FoundTool(tool.description, tool.params_json_schema, options, needs)
        return _journaled(tool)

    async def run(self, bridge: Bridge) -> Any:
        ctx = bridge.ctx
        config = RunConfig(model_provider=_Provider(), tracing_disabled=is_virtual())
        items = list(_as_items(bridge.messages))
        # A guardrail that looks for a word in its input would find none in a list of items.
        is_one_text = len(items) == 1 and isinstance(items[0].get("content"), str)
        result = await Runner.run(
            _with_lent(self._first),
            items[0]["content"] if is_one_text else items,
            context=ctx.deps,
            max_turns=ctx.limits.max_steps + 1,
            run_config=config,
        )
        return result.final_output


adapt = OpenAIAgents


def _name_of(model: str | Model | None) -> str:
    name = model if isinstance(model, str | None) else getattr(model, "model", type(model).__name__)
    return f"openai:{name or 'default'}"


def _with_lent(agent: Agent[Any]) -> Agent[Any]:
    lent = CURRENT_BRIDGE.get().lent
    return agent.clone(tools=[*agent.tools, *map(_lent, lent)]) if lent else agent


def _lent(tool: AnyTool) -> FunctionTool:
    async def invoke(context: ToolContext[Any], _: str) -> Any:
        bridge = CURRENT_BRIDGE.get()
        told = (await bridge.call_tool(tool.name, context.tool_call_id, None, None)).message
        if not told.files:
            return told.text
        parts = (_file_part(file) for file in told.files)
        files = ({**part, "type": part["type"].removeprefix("input_")} for part in parts)
        return [{"type": "text", "text": told.text}, *files]

    return FunctionTool(tool.name, tool.description, tool.schema, invoke, strict_json_schema=False)


def _journaled(tool: FunctionTool) -> FunctionTool:
    # The SDK would turn an exception into a result, and a side effect in doubt would look done.
    raising = set_function_tool_failure_error_function(copy.copy(tool), None)

    async def invoke(context: ToolContext[Any], text: str) -> Any:
        async def body(arguments: dict[str, Any]) -> Any:
            try:
                result = await raising.on_invoke_tool(context, as_text(arguments))
            except ModelBehaviorError as error:
                raise ErrorResult(error.message) from error
            return _as_data(result)

        bridge = CURRENT_BRIDGE.get()
        result = await bridge.call_tool(tool.name, context.tool_call_id, json_object(text), body)
        if result.native is not None:
            return bridge.bounded(result.native)
        if result.message.error_code != "TOOL_ERROR":
            return result.for_model
        # How much of an error the model may read is its owner's choice.
        failure = Failure(result.message.text, "TOOL_ERROR")
        told = await maybe_invoke_function_tool_failure_error_function(
            function_tool=tool, context=context, error=failure
        )
        if told is None:
            raise failure
        return told

    outer = copy.copy(tool)
    outer.on_invoke_tool, outer.needs_approval, outer.timeout_seconds = invoke, False, None
    return outer


def _as_data(result: Any) -> Any:
    """Data where the SDK would word that as it words the value itself, and otherwise its words."""
    pieces = result if isinstance(result, list) and result else [result]
    data = pydantic_core.to_jsonable_python(result, exclude_none=True, fallback=str)
    if all(isinstance(piece, _RICH_KINDS) for piece in pieces):
        return native_result(_text_in(data if isinstance(data, list) else [data]), data)
    return data if str(data) == str(result) else str(result)


class _Provider(ModelProvider):
    """Makes a real model only when a request is sent, so that a simulation needs no key."""

    def __init__(self) -> None:
        self._real: MultiProvider | None = None

    def get_model(self, model_name: str | None) -> Model:
        def make() -> Model:
            self._real = self._real or MultiProvider()
            return self._real.get_model(model_name)

        return _Model(model_name, make)


class _Model(Model):
    def __init__(self, given: str | Model | None, make: Callable[[], Model] | None = None) -> None:
        self._name = _name_of(given)
        self._model = given if isinstance(given, Model) else None
        self._make = make

    def _real(self) -> Model:
        if self._model is None:
            assert self._make is not None
            self._model = self._make()
        return self._model

    def _get_request_settings(self, settings: ModelSettings, **details: Any) -> ModelSettings:
        """The SDK lets a model drop those of its defaults that the request cannot have."""
        if is_virtual():
            return settings
        return self._real()._get_request_settings(settings, **details)  # noqa: SLF001

    def stream_response(self, *_: Any, **__: Any) -> AsyncIterator[Any]:
        raise NotImplementedError("covey streams the reply itself, and runs the agent unstreamed")

    async def get_response(
        self,
        system_instructions: str | None,
        input: Any,
        model_settings: ModelSettings,
        tools: list[Any],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff[Any, Any]],
        tracing: Any,
        **details: Any,
    ) -> ModelResponse:
        bridge = CURRENT_BRIDGE.get()
        instructions = "\n\n".join(filter(None, [system_instructions, bridge.instructions]))
        if model_settings.include_usage is None:  # away from OpenAI, a stream would leave it out
            model_settings = dataclasses.replace(model_settings, include_usage=True)
        request = instructions or None, input, model_settings, tools, output_schema, handoffs
        live: list[Any] | None = None

        async def send(on_chunk: OnChunk) -> ModelReply:
            nonlocal live
            response = await _stream(
                self._real().stream_response(*request, tracing, **details), on_chunk
            )
            items = [item.model_dump(mode="json", exclude_unset=True) for item in response.output]
            live, used = response.output, response.usage
            read, written = (used.input_tokens, used.output_tokens) if used else (0, 0)
            cached = (
                used.input_tokens_details.cached_tokens if used and used.input_tokens_details else 0
            )
            usage = priced(self._name, response.model, read, written, cached or 0)
            said = _said(items, {NATIVE: {"id": response.id, "output": items}})
            return ModelReply(said, usage, response.status == "incomplete")

        is_typed = output_schema is not None and not output_schema.is_plain_text()
        settings = {**vars(model_settings), "extra_args": None, **(model_settings.extra_args or {})}
        reply = await bridge.reply(
            TheirModel(self._name, None, send, settings),
            list(_in_coveys_terms(input)),
            instructions=instructions,
            tools=[tool.name for tool in tools],
            ways_out=[
                way_out(h.tool_name, h.tool_description, h.input_json_schema) for h in handoffs
            ],
            schema=output_schema.json_schema() if output_schema and is_typed else None,
        )
        said, used = reply.message, reply.usage
        native = (said.provider_data or {}).get(NATIVE) or {"id": None, "output": _output_of(said)}
        usage = Usage(
            requests=1,
            input_tokens=used.input_tokens,
            output_tokens=used.output_tokens,
            total_tokens=used.tokens,
        )
        return ModelResponse(live or _ITEMS.validate_python(native["output"]), usage, native["id"])


async def _stream(events: AsyncIterator[Any], on_chunk: OnChunk) -> Response:
    response: Response | None = None
    async for event in events:
        is_reasoning = event.type in _REASONING
        has_text = is_reasoning or event.type == "response.output_text.delta"
        on_chunk(event.delta if has_text else "", is_reasoning)
        if event.type in ("response.completed", "response.incomplete"):
            response = event.response
    if response is None:
        raise ModelError("the reply broke off before its end")
    return response


def _text_in(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or part.get("refusal") or "" for part in content)
    return str(content or "")


def _said(items: Sequence[dict[str, Any]], data: dict[str, Any] | None = None) -> Message:
    text = "".join(_text_in(item.get("content")) for item in items if item.get("role"))
    calls = tuple(
        ToolRequest(item["name"], item.get("arguments") or "{}", item["call_id"])
        for item in items
        if item.get("type") == "function_call"
    )
    return Message("assistant", text, calls=calls, provider_data=data)


def _in_coveys_terms(given: str | list[Any]) -> Iterator[Message]:
    reply: list[dict[str, Any]] = []
    names: dict[str, str] = {}
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        kind = item.get("type")
        if kind == "function_call":
            names[item["call_id"]] = item["name"]
        if kind in ("function_call", "reasoning") or item.get("role") == "assistant":
            reply.append(item)
            continue
        if reply:
            yield _said(reply)
            reply = []
        if kind == "function_call_output":
            call_id = item["call_id"]
            yield Message(
                "tool", _text_in(item["output"]), call_id=call_id, tool=names.get(call_id)
            )
        elif "role" in item:
            yield Message("user", _text_in(item.get("content")))
    if reply:
        yield _said(reply)


def _output_of(said: Message) -> list[dict[str, Any]]:
    part = {"type": "output_text", "text": said.text, "annotations": []}
    message = {"type": "message", "id": "", "role": "assistant", "status": "completed"}
    return [*([{**message, "content": [part]}] if said.text else ()), *map(_call_item, said.calls)]


def _call_item(call: ToolRequest) -> dict[str, Any]:
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
    }


def _as_items(messages: Sequence[Message]) -> Iterator[Any]:
    for message in with_text_files(messages):
        if message.role == "tool":
            yield {
                "type": "function_call_output",
                "call_id": message.call_id,
                "output": message.text,
            }
        elif message.files:
            parts = [{"type": "input_text", "text": message.text}, *map(_file_part, message.files)]
            yield {"role": message.role, "content": parts}
        elif message.text or not message.calls:
            yield {"role": message.role, "content": message.text}
        yield from map(_call_item, message.calls)


def _file_part(file: File) -> dict[str, Any]:
    url = f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "file_data": url, "filename": file.name or "file"}
