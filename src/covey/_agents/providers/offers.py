"""What a request offers the model: its tools, and the way to give a typed answer."""

import dataclasses
import weakref

import msgspec
from pydantic_ai import messages as wire
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from covey._agents.providers.schemas import Schema, as_parameters, is_closed, portable
from covey._runtime import AnyTool, Message, ModelRequest, OnChunk

_ANSWER_TOOL = "final_answer"

_definitions = weakref.WeakKeyDictionary[AnyTool, ToolDefinition]()


def _definition(name: str, description: str, schema: Schema) -> ToolDefinition:
    parameters = as_parameters(schema)
    return ToolDefinition(
        name=name,
        description=description,
        parameters_json_schema=parameters,
        strict=None if is_closed(parameters) else False,
    )


def _definition_of(tool: AnyTool) -> ToolDefinition:
    known = _definitions.get(tool)
    if known is None or (known.name, known.description) != (tool.name, tool.description):
        known = _definitions[tool] = _definition(tool.name, tool.description, tool.schema)
    return known


class Offer:
    """However a typed answer is asked for, it reaches the agent as JSON text.

    A schema that the server enforces is surest. But on many servers it rules out tool calls, and
    it admits no mapping, so otherwise the answer is a call to a tool.
    """

    def __init__(self, request: ModelRequest, model: Model) -> None:
        tools = [_definition_of(tool) for tool in request.tools]
        schema = request.output_schema
        self._boxed = schema is not None and "properties" not in schema
        self._answer_tool: str | None = None
        if schema is None:
            self.parameters = ModelRequestParameters(function_tools=tools)
            return
        schema = portable(_box(schema) if self._boxed else schema)
        if not tools and is_closed(schema) and model.profile.get("supports_json_schema_output"):
            output = OutputObjectDefinition(json_schema=schema, name="answer")
            self.parameters = ModelRequestParameters(output_mode="native", output_object=output)
            return
        name = _ANSWER_TOOL
        while any(tool.name == name for tool in tools):
            name += "_"
        self._answer_tool = name
        answer = _definition(name, "Give your final answer by calling this.", schema)
        self.parameters = ModelRequestParameters(
            function_tools=tools,
            output_mode="tool",
            output_tools=[dataclasses.replace(answer, kind="output")],
        )

    def without_early_answer(self, response: wire.ModelResponse) -> wire.ModelResponse:
        """An answer given beside other calls cannot rest on their results."""
        work = [part for part in response.parts if not self._is_answer(part)]
        if len(work) == len(response.parts) or not any(
            isinstance(part, wire.ToolCallPart) for part in work
        ):
            return response
        return dataclasses.replace(response, parts=work)

    def _is_answer(self, part: wire.ModelResponsePart) -> bool:
        return isinstance(part, wire.ToolCallPart) and part.tool_name == self._answer_tool

    def unwrap(self, message: Message, on_chunk: OnChunk) -> Message:
        """The reply with a typed answer as its text."""
        if message.calls:
            if message.calls[0].name != self._answer_tool:
                return message
            text = message.calls[0].arguments
            on_chunk(text := _unboxed(text) if self._boxed else text, False)
            return Message("assistant", text)
        return Message("assistant", _unboxed(message.text)) if self._boxed else message


def _box(schema: Schema) -> Schema:
    """Providers take only objects."""
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    box = {"type": "object", "properties": {"answer": inner}, "required": ["answer"]}
    return {**box, "$defs": schema["$defs"]} if "$defs" in schema else box


def _unboxed(text: str) -> str:
    try:
        return bytes(msgspec.json.decode(text, type=dict[str, msgspec.Raw])["answer"]).decode()
    except (msgspec.DecodeError, RecursionError, KeyError):
        return text
