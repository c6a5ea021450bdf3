"""The agent that a language model drives: ask the model, run its tool calls, ask again."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._agents.model import as_model
from covey._agents.prompt import alternating, opening_messages
from covey._agents.remembering import Remembering
from covey._errors import Failure, UsageError, require_number
from covey._runtime import calling
from covey._runtime.blocks import Memory
from covey._runtime.codec import ANY, TEXT, Codec, Misfit, as_text, codec_for
from covey._runtime.completing import complete
from covey._runtime.context import Context
from covey._runtime.member import Participant
from covey._runtime.memory import has_memory
from covey._runtime.messages import LanguageModel, Message, ModelReply, ModelRequest, ToolRequest

# Failures that are the model's own doing. It is told, and may try again a bounded number of times.
_MISTAKES = frozenset({"UNKNOWN_TOOL", "BAD_ARGUMENTS", "UNKNOWN_MEMBER", "CONTRACT"})
_CODE_FENCE = re.compile(r"\A```(?:json)?\s*(.*?)\s*```\Z", re.DOTALL)
_MAX_CALLS_IN_A_REPLY = 128


class Agent(Participant):
    """An agent driven by a language model.

    `model` is "provider:name", a `Model` or a scripted model; `fallback_models` are tried in turn
    when it fails. It may call only its `tools`. `output` is the type of its answers.
    `max_messages` is its window of history, in place of `Limits.max_messages`. `memory` is its
    own blocks; with any block in sight, it is also given the memory tools.
    """

    def __init__(
        self,
        name: str,
        *,
        model: str | LanguageModel,
        instructions: str = "",
        description: str = "",
        tools: Sequence[Any] = (),
        capabilities: Sequence[str] = (),
        output: Any = str,
        fallback_models: Sequence[str | LanguageModel] = (),
        max_messages: int | None = None,
        memory: Sequence[Memory] = (),
    ) -> None:
        super().__init__(
            name, description=description, capabilities=capabilities, tools=tools, memory=memory
        )
        if isinstance(fallback_models, str):
            raise UsageError(f'{name}: fallback_models must be a list: ["{fallback_models}"].')
        if max_messages is not None:
            require_number(f"{name}: max_messages", max_messages, least=1, whole=True)
        if not isinstance(instructions, str):
            raise UsageError(f"{name}: instructions must be text, not {instructions!r:.80}.")
        self.instructions = instructions
        self._models = tuple(as_model(each) for each in (model, *fallback_models))
        self._output = codec_for(output)
        self._max_messages = max_messages

    @property
    def model(self) -> LanguageModel:
        return self._models[0]

    def _describe(self) -> list[Any]:
        models = [model.name for model in self._models]
        return [*super()._describe(), self.instructions, models, self._max_messages]

    async def _respond(self, ctx: Context, message: str) -> Any:
        turn, limits = ctx._turn, ctx.limits
        instructions = "\n\n".join(filter(None, [self.instructions, turn.instructions]))
        schema = None if turn.output in (TEXT, ANY) else turn.output.schema
        messages = opening_messages(ctx, message)
        turn.work = work = list[Message]()
        mistakes = 0
        memory = Remembering(ctx) if has_memory(turn.run) else None
        if memory:
            own, lent = calling.tools_of(turn), memory.tools(may_write=turn.own_tools)
            turn.lent = {**turn.lent, **{n: tool for n, tool in lent.items() if n not in own}}
        for step in range(limits.max_steps):
            blocks = await memory.prompt() if memory else ""
            prompt = f"{instructions}\n\n{blocks}".lstrip() if blocks else instructions
            request = ModelRequest(self.name, prompt, alternating(messages), ctx.tools, schema)
            reply, recorded = await complete(turn, self._models, request)
            if reply.message.calls:
                said, results, mistake = await _use_tools(ctx, reply.message, step)
                messages += [said, *results]
                work += [replace(said, reasoning=()), *results]
                if turn.action is not None:
                    ending = (r.text for r in results if r.tool == turn.action.name)
                    return said.text or next(ending)
            else:
                try:
                    return _read_answer(reply, turn.output)
                except Misfit as error:
                    mistake = str(error)
                messages += [
                    Message("assistant", reply.message.text, self.name),
                    Message("user", f"That reply cannot be used: {mistake}. Try again."),
                ]
            # Counting recorded mistakes would fail a resumed run before its model was asked.
            mistakes = mistakes + 1 if mistake and not recorded else 0
            if mistakes > limits.retries:
                reason = f"its model went wrong {mistakes} times in a row, at last with: {mistake}"
                raise Failure(reason, "BAD_REPLY", self.name)
        reason = f"its model had no answer after {limits.max_steps} replies (max_steps)"
        raise Failure(reason, "MAX_STEPS", self.name)


def _read_answer(reply: ModelReply, output: Codec) -> Any:
    text = reply.message.text.strip()
    if reply.cut_short:
        raise Misfit("it was cut off at the token limit; be briefer")
    if not text:
        raise Misfit("it is empty")
    if output in (TEXT, ANY):
        return text
    try:
        data = msgspec.json.decode(_CODE_FENCE.sub(r"\1", text))
    except (msgspec.DecodeError, RecursionError):
        data = text  # a choice among words is often given bare
    try:
        return output.load(data)
    except Misfit as error:
        raise Misfit(f"it must be JSON that fits {as_text(output.schema)}, but {error}") from None


async def _use_tools(
    ctx: Context, said: Message, step: int
) -> tuple[Message, list[Message], str | None]:
    """Gives the model's message fit to be sent back, a result for each call, and any mistake."""
    calls = said.calls[:_MAX_CALLS_IN_A_REPLY]
    # One call ends a turn, so a pattern that takes several actions at once has them merged.
    if merge := next(filter(None, (getattr(t, "merge_calls", None) for t in ctx.tools)), None):
        calls = merge(calls, ctx.tools)
    if len({call.id for call in calls if call.id}) < len(calls):
        prefix = f"call_{ctx._turn.event_id}_{step}"
        calls = tuple(replace(call, id=f"{prefix}_{n}") for n, call in enumerate(calls))
    if len(calls) == 1:
        outcomes = [await _use_tool(ctx, calls[0])]
    else:
        outcomes = await ctx.gather(*(_use_tool(ctx, call) for call in calls))
    said = replace(said, agent=ctx.agent, calls=tuple(call for call, _, _ in outcomes))
    results = [
        Message("tool", text, call_id=call.id, tool=call.name, failed=code is not None)
        for call, text, code in outcomes
    ]
    mistake = next((text for _, text, code in outcomes if code in _MISTAKES), None)
    return said, results, mistake


async def _use_tool(ctx: Context, call: ToolRequest) -> tuple[ToolRequest, str, str | None]:
    turn, name = ctx._turn, call.name
    try:
        try:
            arguments = msgspec.json.decode(call.arguments or "{}", type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            reason = f"{name}: the arguments are not a JSON object ({error}): {call.arguments:.200}"
            call = replace(call, arguments="{}")  # strict servers refuse their own broken JSON
            raise calling.refuse(turn, name, reason, "BAD_ARGUMENTS") from None
        _, result = await calling.call(turn, name, arguments)
    except Failure as failure:
        turn.enter()
        text = failure.message if failure.agent in (None, turn.actor) else str(failure)
        return replace(call, name=re.sub(r"[^\w-]", "_", name)[:64] or "_"), text, failure.code
    return call, as_text(result) or "Done.", None
