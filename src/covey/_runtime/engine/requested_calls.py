"""Making the tool calls that a model asked for, and wording the results for it."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._errors import Failure
from covey._runtime.definitions.codec import as_text
from covey._runtime.definitions.files import MAX_FILES
from covey._runtime.definitions.messages import Message, ToolRequest
from covey._runtime.definitions.plain import read_json
from covey._runtime.definitions.tokens import shortened
from covey._runtime.definitions.tool import AnyTool, MergingTool
from covey._runtime.engine import tool_calls
from covey._runtime.engine.concurrency import gather
from covey._runtime.engine.turn import Turn

_MAX_CALLS_IN_A_REPLY = 128


async def make_calls(turn: Turn, reply: Message, helpers: Mapping[str, AnyTool]) -> list[Message]:
    """The model's message, fit to be sent back to it, and then a result for each of its calls."""
    calls = reply.calls[:_MAX_CALLS_IN_A_REPLY]
    offered = [*turn.info.tools.values(), *helpers.values()]
    if merging := next((tool for tool in offered if isinstance(tool, MergingTool)), None):
        whole = [call for call in calls if not call.cut_short]
        calls = (*merging.merge_calls(whole, offered), *(c for c in calls if c.cut_short))
    if len({call.id for call in calls if call.id}) < len(calls):
        prefix = f"call_{turn.info.event_id}_{turn.branch.count('call ids') - 1}"
        calls = tuple(replace(call, id=f"{prefix}_{n}") for n, call in enumerate(calls))
    if len(calls) == 1:
        outcomes = [await _make_call(turn, calls[0], helpers)]
    else:
        outcomes = await gather(turn, [_make_call(turn, c, helpers) for c in calls], keep=False)
    said = replace(reply, agent=turn.info.agent.name, calls=tuple(call for call, _ in outcomes))
    results = [result for _, result in outcomes]
    turn.transcript += (said, *results)
    return [said, *results]


async def _make_call(
    turn: Turn, call: ToolRequest, helpers: Mapping[str, AnyTool]
) -> tuple[ToolRequest, Message]:
    name, most = call.name, turn.info.limits.max_result_tokens
    try:
        if call.cut_short:
            reason = f"{name} was not run: the token limit cut the call off. Make it shorter."
            call = replace(call, arguments="{}")
            raise tool_calls.refuse(turn, name, reason, "BAD_ARGUMENTS")
        try:
            arguments = msgspec.convert(read_json(call.arguments or "{}"), dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            reason = f"{name}: the arguments are not a JSON object ({error}): {call.arguments:.200}"
            call = replace(call, arguments="{}")  # strict servers refuse their own broken JSON
            raise tool_calls.refuse(turn, name, reason, "BAD_ARGUMENTS") from None
        result = await tool_calls.call(turn, name, arguments, helpers)
    except Failure as failure:
        turn.enter()  # the end of the turn is not for the model to read
        text = failure.message if failure.agent in (None, turn.info.actor) else str(failure)
        call = replace(call, name=re.sub(r"[^\w-]", "_", name)[:64] or "_")
        return call, replace(
            _result(call, shortened(text, most)), failed=True, error_code=failure.code
        )
    text = as_text(result.value.data) or "Done."
    if not result.tool.ends_turn:  # whose result is the answer, and is not for the model
        text = shortened(text, most)
    if result.edited:
        changes = as_text(dict(result.edited))
        text = f"[A person approved the call, but changed its arguments to {changes}.]\n{text}"
    return call, replace(_result(call, text), files=result.value.files[:MAX_FILES])


def _result(call: ToolRequest, text: str) -> Message:
    return Message("tool", text, call_id=call.id, tool=call.name)
