"""Making the tool calls that a model asked for, and wording the results for it."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._errors import Failure
from covey._runtime.definitions.codec import as_text
from covey._runtime.definitions.files import MAX_FILES
from covey._runtime.definitions.messages import Message, ToolRequest, inline_text_files
from covey._runtime.definitions.plain import read_json
from covey._runtime.definitions.tokens import shortened
from covey._runtime.definitions.tool import AnyTool, MergingTool
from covey._runtime.engine import tool_calls
from covey._runtime.engine.concurrency import gather
from covey._runtime.engine.turn import Turn

_MAX_CALLS_IN_A_REPLY = 128
_Around = Callable[[ToolRequest, Callable[..., Any]], Awaitable[Message]]
# The call as it may be sent back, its result in words, and the tool's value if it gave one.
_Outcome = tuple[ToolRequest, Message, Any]


async def make_calls(
    turn: Turn, reply: Message, helpers: Mapping[str, AnyTool], around: _Around | None = None
) -> list[Message]:
    """The model's message, fit to be sent back to it, and then a result for each of its calls."""
    calls = reply.calls[:_MAX_CALLS_IN_A_REPLY]
    offered = [*turn.info.tools.values(), *helpers.values()]
    for tool in offered:
        if tool.ends_turn and isinstance(tool, MergingTool):
            whole = [call for call in calls if not call.cut_short]
            calls = (*tool.merge_calls(whole, offered), *(c for c in calls if c.cut_short))
            break
    if len({call.id for call in calls if call.id}) < len(calls):
        prefix = f"call_{turn.info.event_id}_{turn.branch.count('call ids') - 1}"
        calls = tuple(replace(call, id=f"{prefix}_{n}") for n, call in enumerate(calls))
    branches = [
        _make_call(turn, call, helpers) if around is None else _through(around, turn, call, helpers)
        for call in calls
    ]
    outcomes = [await branches[0]] if len(calls) == 1 else await gather(turn, branches, keep=False)
    made, results, _ = zip(*outcomes, strict=True)
    said = replace(reply, agent=turn.info.agent.name, calls=made)
    turn.transcript += (said, *results)
    return [said, *results]


async def _through(
    around: _Around, turn: Turn, call: ToolRequest, helpers: Mapping[str, AnyTool]
) -> _Outcome:
    async def make(wanted: ToolRequest) -> tuple[Message, Any]:
        return (await _make_call(turn, wanted, helpers))[1:]

    result = await around(call, make)
    try:
        _arguments_of(call)
    except (msgspec.DecodeError, RecursionError):
        call = replace(call, arguments="{}")
    return call, result, None


def _arguments_of(call: ToolRequest) -> dict[str, Any]:
    arguments = read_json(call.arguments or "{}")
    return arguments if type(arguments) is dict else msgspec.convert(arguments, dict[str, Any])


async def _make_call(turn: Turn, call: ToolRequest, helpers: Mapping[str, AnyTool]) -> _Outcome:
    name, most = call.name, turn.info.limits.max_result_tokens
    try:
        if call.cut_short:
            reason = f"{name} was not run: the token limit cut the call off. Make it shorter."
            call = replace(call, arguments="{}")
            raise tool_calls.refuse(turn, name, reason, "BAD_ARGUMENTS")
        try:
            arguments = _arguments_of(call)
        except (msgspec.DecodeError, RecursionError) as error:
            reason = f"{name}: the arguments are not a JSON object ({error}): {call.arguments:.200}"
            call = replace(call, arguments="{}")  # strict servers refuse their own broken JSON
            raise tool_calls.refuse(turn, name, reason, "BAD_ARGUMENTS") from None
        result = await tool_calls.call(turn, name, arguments, helpers)
    except Failure as failure:
        turn.enter()  # the end of the turn is not for the model to read
        text = failure.message if failure.agent in (None, turn.info.actor) else str(failure)
        call = replace(call, name=re.sub(r"[^\w-]", "_", name)[:64] or "_")
        told = Message("tool", shortened(text, most), call_id=call.id, tool=call.name)
        return call, replace(told, failed=True, error_code=failure.code), None
    text, files = as_text(result.value.data) or "Done.", result.value.files[:MAX_FILES]
    if not result.tool.ends_turn:  # whose result is the answer, and is not for the model
        if files:
            whole = inline_text_files(Message("tool", text, files=files))
            text, files = whole.text, whole.files
        text = shortened(text, most)
    if result.edited:
        changes = as_text(dict(result.edited))
        text = f"[A person approved the call, but changed its arguments to {changes}.]\n{text}"
    told = Message("tool", text, call_id=call.id, tool=call.name, files=files)
    return call, told, result.value.data
