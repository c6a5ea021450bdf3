"""A LangChain tool whose calls go over the bridge."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from typing import Any

import pydantic
import pydantic_core
from langchain_core import messages as wire
from langchain_core.tools import BaseTool
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from covey._adopt.bridge import CURRENT_BRIDGE, Bridge
from covey._adopt.for_langgraph.blocking import run_blocking, wait_for
from covey._adopt.for_langgraph.models import with_files
from covey._adopt.for_langgraph.place import current_place
from covey._adopt.for_langgraph.rewiring import as_subclass
from covey._adopt.tools import native_result
from covey._errors import Failure, NotDone
from covey._runtime import ErrorResult, as_text

INTERRUPTS = (
    "covey cannot resume LangGraph's interrupts. Take them out, and have a person approve the "
    'call instead: adopt(graph, options={"tool": {"approval": True}})'
)


def journaled_tool(tool: BaseTool) -> Any:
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
                bridge.fail(INTERRUPTS)
                raise ErrorResult(INTERRUPTS) from None

        is_lent = tool.name not in bridge.own_tools
        result = await bridge.call_tool(
            tool.name,
            tool_call_id,
            pydantic_core.to_jsonable_python(shown),
            None if is_lent else body,
            current_place,
        )
        if result.native is not None:
            return _restored(result.native, tool_call_id, bridge)
        value = result.for_model
        if tool_call_id is None:
            if result.message.failed:
                raise Failure(result.message.text, result.message.error_code or "TOOL_ERROR")
            return value
        return wire.ToolMessage(
            with_files(result.message) if result.message.files else as_text(value),
            id=result.id,  # a recorded `Command` may name it
            tool_call_id=tool_call_id,
            name=tool.name,
            status="error" if result.message.failed else "success",
        )

    def run(self: Any, *given: Any, **options: Any) -> Any:
        return wait_for(CURRENT_BRIDGE.get(), arun(self, *given, **options))

    return as_subclass(tool, {"arun": arun, "run": run, "ainvoke": BaseTool.ainvoke})


def _as_data(result: Any) -> Any:
    if isinstance(result, wire.ToolMessage) and result.status == "error":
        raise ErrorResult(str(result.text))
    if isinstance(result, wire.ToolMessage) and result.artifact is None:
        if isinstance(result.content, str):
            return result.content
    pieces = result if isinstance(result, list) else [result]
    if not any(isinstance(piece, wire.ToolMessage | Command) for piece in pieces):
        return pydantic_core.to_jsonable_python(result)
    kind, data = JsonPlusSerializer().dumps_typed(result)
    told = [str(message.text) for message in _tool_messages(result)]
    return native_result("\n".join(told), [kind, base64.b64encode(data).decode()])


def _restored(native: list[str], call_id: str | None, bridge: Bridge) -> Any:
    """A `Command`, or a message with an artifact or content blocks."""
    kind, data = native
    result = JsonPlusSerializer().loads_typed((kind, base64.b64decode(data)))
    told = list(_tool_messages(result))
    if call_id is not None and told:
        told[-1].tool_call_id = call_id  # an effect with a key may answer a later call too
    for message in told:
        message.content = bridge.bounded(message.content)
    return result


def _tool_messages(result: Any) -> Iterator[wire.ToolMessage]:
    for piece in result if isinstance(result, list) else [result]:
        update = piece.update if isinstance(piece, Command) else [piece]
        found = update.get("messages", ()) if isinstance(update, dict) else update or ()
        yield from (each for each in found if isinstance(each, wire.ToolMessage))
