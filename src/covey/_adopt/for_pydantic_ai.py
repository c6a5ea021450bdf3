"""Adopting a pydantic-ai agent, with a capability that is added for each run."""

import contextlib
import copy
import dataclasses
import functools
import operator
import typing
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import pydantic
import pydantic_core
from pydantic_ai import Agent, DeferredToolRequests, RunContext, Tool, UsageLimits, exceptions
from pydantic_ai import messages as wire
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ReinjectSystemPrompt
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_ai.usage import RequestUsage

from covey._adopt.adapter import Adapter, FoundTool, any_of, provider_runs
from covey._adopt.bridge import Bridge
from covey._adopt.models import NATIVE, TheirModel
from covey._adopt.tools import json_object, native_result, way_out
from covey._agents.providers.exchange import can_stream, chunk_of
from covey._agents.providers.messages import to_wire
from covey._agents.providers.prices import usage_of
from covey._clock import is_virtual
from covey._errors import NotDone, UsageError
from covey._runtime import (
    ErrorResult,
    Message,
    ModelReply,
    OnChunk,
    Reasoning,
    ToolOptions,
    ToolRequest,
    as_text,
)

# If one of these hooks had moved, covey's override of it would never be called.
_HOOKS = operator.attrgetter(
    "get_wrapper_model", "get_wrapper_toolset", "before_tool_validate", "after_tool_validate"
)(AbstractCapability)
_MEDIA = wire.BinaryContent | wire.FileUrl
_BYTES = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
_ANY = pydantic.TypeAdapter[Any](Any, config=_BYTES)
_RICH_RESULT = pydantic.TypeAdapter[Any](list[wire.ToolReturn], config=_BYTES)


class PydanticAI(Adapter):
    def __init__(self, agent: Agent[Any, Any]) -> None:
        super().__init__(agent)
        self.description = agent.description or ""
        model = agent.model
        self.model_name = model.model_id if isinstance(model, Model) else str(model)
        self.output = any_of(list(_output_kinds(agent.output_type)))
        if native := _run_by_provider(agent.root_capability.get_native_tools()):
            raise provider_runs(native)
        for toolset in agent.toolsets:
            self._find_tools(toolset)

    def _find_tools(self, toolset: AbstractToolset[Any]) -> None:
        if isinstance(toolset, CombinedToolset):
            for inner in toolset.toolsets:
                self._find_tools(inner)
            return
        if not isinstance(toolset, FunctionToolset):
            raise UsageError(
                f"The tools of a {type(toolset).__name__} are not known before it runs, so covey "
                "cannot guard them. Give them in tools=[...] or a FunctionToolset. For an MCP "
                "server, use a covey.Agent with covey.MCPServer."
            )
        for name, tool in toolset.tools.items():
            options: ToolOptions = {"approval": True} if tool.requires_approval else {}
            schema = tool.function_schema.json_schema
            self.tools[name] = FoundTool(tool.description or "", schema, options)

    @functools.cached_property
    def _without_client(self) -> Model:
        """A real model would need a key, and would make a new client for each simulated loop."""
        return _Unreachable(self.model_name, getattr(self.agent.model, "profile", None))

    async def run(self, bridge: Bridge) -> Any:
        agent, ctx = self.agent, bridge.ctx
        *history, last = to_wire(bridge.messages, "", self._without_client)
        *earlier, prompt = last.parts
        if earlier:
            history.append(wire.ModelRequest(typing.cast(Any, earlier)))
        extra: dict[str, Any] = {}
        if bridge.lent:
            lent = [Tool.from_schema(_lent, t.name, t.description, t.schema) for t in bridge.lent]
            extra["toolsets"] = [FunctionToolset(lent)]
        if ctx.limits.max_steps >= (UsageLimits().request_limit or 0):
            extra["usage_limits"] = UsageLimits(request_limit=None)
        with contextlib.ExitStack() as stack:
            if is_virtual():
                agent = copy.copy(agent)
                agent.instrument = False
                # The virtual loop runs an executor's jobs in place, and never touches it.
                stack.enter_context(agent.using_thread_executor(Executor()))
                if isinstance(agent.model, str) or getattr(agent.model, "base_url", None):
                    extra["model"] = self._without_client
            result = await agent.run(
                typing.cast(wire.UserPromptPart, prompt).content,
                message_history=history or None,
                deps=ctx.deps,
                instructions=bridge.instructions or None,
                infer_name=False,
                # With a history, pydantic-ai expects the system prompt to be in it.
                capabilities=[*([ReinjectSystemPrompt()] if history else ()), _Journaled(bridge)],
                **extra,
            )
        if isinstance(result.output, DeferredToolRequests):
            bridge.refuse(_deferred("a tool"))
        return result.output


adapt = PydanticAI


class _Unreachable(Model):
    """Has a model's name and profile, and no client."""

    system = ""

    def __init__(self, name: str, profile: Any) -> None:
        super().__init__(profile=profile)
        self._name = name

    @property
    def model_name(self) -> str:
        return self._name

    @property
    def model_id(self) -> str:
        return self._name

    async def request(self, *_: Any, **__: Any) -> wire.ModelResponse:
        raise NotImplementedError("a real model cannot be asked on virtual time")


async def _lent(**_: Any) -> None:
    """The bridge makes the call, so this is never run."""


def _run_by_provider(tools: Sequence[Any]) -> str | None:
    """Every agent has a search among its own tools, which calls none of them."""
    others = (tool for tool in tools if getattr(tool, "kind", None) != "tool_search")
    return next((type(tool).__name__ for tool in others), None)


def _deferred(tool: str) -> str:
    return (
        f"{tool} deferred its call, which covey cannot resume. To have a person approve it, give "
        'adopt options={"tool": {"approval": True}}'
    )


def _output_kinds(spec: Any) -> Iterator[Any]:
    if not isinstance(spec, type) and not typing.get_origin(spec):
        spec = getattr(spec, "outputs", None) or getattr(spec, "output", spec)
    if isinstance(spec, list | tuple):
        for each in spec:
            yield from _output_kinds(each)
    elif spec is not DeferredToolRequests:
        yield type(None) if spec is None else spec


@dataclasses.dataclass
class _Journaled(AbstractCapability[Any]):
    bridge: Bridge
    # By a call's id: its arguments as they went into validation, and as they came out.
    validated: dict[str | None, list[Any]] = dataclasses.field(default_factory=dict)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return _Model(model, self.bridge)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Toolset(toolset, self.bridge, self.validated)

    async def before_tool_validate(self, ctx: Any, *, call: Any, args: Any, **_: Any) -> Any:
        written = json_object(args) if isinstance(args, str) else _plain(args or {})
        self.validated[call.tool_call_id] = [written, None]
        return args

    async def after_tool_validate(self, ctx: Any, *, call: Any, args: Any, **_: Any) -> Any:
        self.validated[call.tool_call_id][1] = _plain(args)
        return args


class _Model(WrapperModel):
    def __init__(self, wrapped: Model, bridge: Bridge) -> None:
        super().__init__(wrapped)
        self._bridge = bridge

    async def request(
        self,
        messages: list[wire.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> wire.ModelResponse:
        model, offer = self.wrapped, model_request_parameters
        if native_tool := _run_by_provider(offer.native_tools):
            self._bridge.refuse(str(provider_runs(native_tool)))
        live: wire.ModelResponse | None = None

        async def send(on_chunk: OnChunk) -> ModelReply:
            nonlocal live
            if can_stream(model):
                async with model.request_stream(messages, model_settings, offer) as stream:
                    async for event in stream:
                        on_chunk(*chunk_of(event))
                    live = stream.get()
            else:
                live = await model.request(messages, model_settings, offer)
                on_chunk(live.text or "", False)
            native = wire.ModelMessagesTypeAdapter.dump_python(
                [live], mode="json", exclude_none=True
            )
            used = usage_of(live, model.model_name, None)
            return ModelReply(_said(live, {NATIVE: native}), used, live.finish_reason == "length")

        system = [
            p.content for m in messages[:1] for p in m.parts if type(p) is wire.SystemPromptPart
        ]
        wanted = offer.output_object
        settings = {**(model.settings or {}), **(model_settings or {})}
        reply = await self._bridge.reply(
            TheirModel(model.model_id, model.base_url, send, settings),
            list(_in_coveys_terms(messages)),
            instructions="\n\n".join(
                [*system, *(p.content for p in offer.instruction_parts or ())]
            ),
            tools=[tool.name for tool in offer.function_tools],
            ways_out=[
                way_out(tool.name, tool.description, tool.parameters_json_schema)
                for tool in offer.output_tools
            ],
            schema=wanted.json_schema if wanted and not offer.output_tools else None,
        )
        return live or _response_of(reply, model.model_name)

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[wire.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        """The agent's own event handler hears a reply once it has been recorded."""
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )


def _said(response: wire.ModelResponse, data: dict[str, Any] | None = None) -> Message:
    calls = [
        ToolRequest(c.tool_name, as_text(c.args or {}), c.tool_call_id) for c in response.tool_calls
    ]
    thoughts = (Reasoning(response.thinking),) if data and response.thinking else ()
    return Message(
        "assistant", response.text or "", calls=tuple(calls), reasoning=thoughts, provider_data=data
    )


def _response_of(reply: ModelReply, model: str) -> wire.ModelResponse:
    said, used = reply.message, reply.usage
    if native := (said.provider_data or {}).get(NATIVE):
        (response,) = wire.ModelMessagesTypeAdapter.validate_json(pydantic_core.to_json(native))
        return typing.cast(wire.ModelResponse, response)
    parts: list[wire.ModelResponsePart] = [wire.TextPart(said.text)] if said.text else []
    parts += [wire.ToolCallPart(call.name, call.arguments, call.id) for call in said.calls]
    return wire.ModelResponse(
        parts,
        usage=RequestUsage(input_tokens=used.input_tokens, output_tokens=used.output_tokens),
        model_name=model,
        finish_reason="length" if reply.cut_short else None,
    )


def _in_coveys_terms(messages: Sequence[wire.ModelMessage]) -> Iterator[Message]:
    for message in messages:
        if isinstance(message, wire.ModelResponse):
            yield _said(message)
            continue
        for part in message.parts:
            if isinstance(part, wire.UserPromptPart):
                pieces = [part.content] if isinstance(part.content, str) else part.content
                yield Message("user", "\n".join(each for each in pieces if isinstance(each, str)))
            elif isinstance(part, wire.ToolReturnPart):
                text, failed = part.model_response_str(), part.outcome != "success"
                yield Message(
                    "tool", text, call_id=part.tool_call_id, tool=part.tool_name, failed=failed
                )
            elif isinstance(part, wire.RetryPromptPart) and part.tool_name:
                text = part.model_response()
                yield Message(
                    "tool", text, call_id=part.tool_call_id, tool=part.tool_name, failed=True
                )
            elif isinstance(part, wire.RetryPromptPart):
                yield Message("user", part.model_response())


@dataclasses.dataclass
class _Toolset(WrapperToolset[Any]):
    bridge: Bridge
    validated: dict[str | None, list[Any]]

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """covey asks for the approval that a tool requires, so pydantic-ai need not stop for it."""
        tools = dict(await self.wrapped.get_tools(ctx))
        for name, tool in tools.items():
            if tool.tool_def.kind == "unapproved":
                plain = dataclasses.replace(tool.tool_def, kind="function")
                tools[name] = dataclasses.replace(tool, tool_def=plain)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        bridge = self.bridge

        async def body(arguments: dict[str, Any]) -> Any:
            try:
                validated = tool.args_validator.validate_json(
                    as_text(arguments), context=ctx.validation_context
                )
            except pydantic.ValidationError as error:
                raise NotDone(str(error)) from None
            approved = dataclasses.replace(ctx, tool_call_approved=True)
            inner = approved if bridge.tools[name].approval else ctx
            try:
                return _as_data(await self.wrapped.call_tool(name, validated, inner, tool))
            except (exceptions.ModelRetry, exceptions.ToolFailed) as error:
                raise ErrorResult(error.message) from error
            except (exceptions.ApprovalRequired, exceptions.CallDeferred):
                bridge.fail(_deferred(name))
                raise NotDone(_deferred(name)) from None

        is_lent = any(each.name == name for each in bridge.lent)
        given = self._to_validate(tool_args, ctx, tool)
        result = await bridge.call_tool(name, ctx.tool_call_id, given, None if is_lent else body)
        if result.message.failed:
            raise exceptions.ToolFailed(result.message.text)
        if files := result.message.files:  # only a lent tool gives these
            media = [wire.BinaryContent(file.data, media_type=file.media_type) for file in files]
            return wire.ToolReturn(result.message.text, content=media)
        if result.native is None:
            return result.for_model
        (rich,) = _RICH_RESULT.validate_json(pydantic_core.to_json([result.native]))
        rich.return_value, rich.content = map(self._bounded, (rich.return_value, rich.content))
        return rich

    def _bounded(self, part: Any) -> Any:
        if isinstance(part, list) and any(isinstance(piece, _MEDIA) for piece in part):
            return [self._bounded(piece) for piece in part]
        text = _text_of(part)
        return part if (short := self.bridge.bounded(text)) == text else short

    def _to_validate(
        self, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        """The arguments as they were written, unless a hook has changed them since validation."""
        written, checked = self.validated.pop(ctx.tool_call_id, (None, None))
        if (given := _plain(tool_args)) == checked:
            return written
        # The fields of a tool's only argument are shown to the model as the arguments.
        named = tool.tool_def.parameters_json_schema.get("properties", {})
        only = next(iter(given.values())) if len(given) == 1 else None
        return only if isinstance(only, dict) and given.keys().isdisjoint(named) else given


def _plain(value: Any) -> Any:
    return _ANY.dump_python(value, mode="json", by_alias=True, fallback=str)


def _text_of(part: Any) -> str:
    """What a model would read of a result, as opposed to look at."""
    if isinstance(part, list):
        return "\n".join(filter(None, map(_text_of, part)))
    if isinstance(part, wire.BinaryContent) and part.media_type.startswith("text/"):
        return part.data.decode(errors="replace")
    return "" if part is None or isinstance(part, _MEDIA) else as_text(_plain(part))


def _as_data(result: Any) -> Any:
    pieces = result if isinstance(result, list) else [result]
    if any(isinstance(piece, _MEDIA) for piece in pieces):
        result = wire.ToolReturn(result)
    if isinstance(result, wire.ToolReturn):
        text = _text_of([result.return_value, result.content])
        return native_result(text, _RICH_RESULT.dump_python([result], mode="json")[0])
    return _ANY.dump_python(result, mode="json", by_alias=True)
