"""The agent that a language model drives: ask the model, run its tool calls, ask again."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from covey._agents.model import as_model
from covey._agents.prompt import alternating
from covey._agents.remembering import Remembering
from covey._errors import Failure, UsageError, require_number
from covey._runtime import (
    ANY,
    TEXT,
    Codec,
    Context,
    LanguageModel,
    MemberSpec,
    Memory,
    Message,
    ModelReply,
    Participant,
    TypeMismatch,
    as_text,
    codec_for,
    read_json,
    spec_of,
)
from covey._stored_names import stored_as

# Failures that are the model's own doing. It is told, and may try again a bounded number of times.
_MISTAKES = frozenset({"UNKNOWN_TOOL", "BAD_ARGUMENTS", "UNKNOWN_MEMBER", "CONTRACT"})
_CODE_FENCE = re.compile(r"\A```(?:json)?\s*(.*?)\s*```\Z", re.DOTALL)


@stored_as("Agent")
class Agent(Participant):
    """An agent driven by a language model. It uses nothing but the public `Context`.

    Args:
        name: What patterns and other members call it.
        model: "provider:name", a `Model`, a `ScriptedModel`, or any `LanguageModel`.
        instructions: Its system prompt.
        description: What a leader or a selector is told of it.
        tools: All that it may call: tools, plain functions and MCP servers.
        capabilities: What it is good at.
        output: The type of its answers. A reply that does not fit goes back to the model.
        fallback_models: Tried in turn when `model` fails.
        max_messages: Its window of history, in place of `Limits.max_messages`.
        memory: Its own blocks. With any block in sight, it is also given the memory tools.

    Raises:
        UsageError: An argument is wrong. A missing key is found when a run starts.

    Example:
        >>> Agent("triage", model="ollama:qwen3", instructions="Sort the ticket.", output=list[str])
        <Agent triage>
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
        if isinstance(fallback_models, str):
            raise UsageError(f'{name}: fallback_models must be a list: ["{fallback_models}"].')
        if max_messages is not None:
            require_number(f"{name}: max_messages", max_messages, least=1, whole=True)
        if not isinstance(instructions, str):
            raise UsageError(f"{name}: instructions must be text, not {instructions!r:.80}.")
        self.instructions = instructions
        super().__init__(
            MemberSpec(
                name,
                self._respond,
                description=description,
                capabilities=capabilities,
                tools=tools,
                memory=memory,
                output=codec_for(output),
                models=tuple(as_model(each) for each in (model, *fallback_models)),
                max_messages=max_messages,
                settings=self._settings,
            )
        )

    @property
    def model(self) -> LanguageModel:
        """The model that is asked first."""
        return spec_of(self).models[0]

    def _settings(self) -> list[Any]:
        spec = spec_of(self)
        return [self.instructions, [model.name for model in spec.models], spec.max_messages]

    async def _respond(self, ctx: Context, message: str) -> Any:
        instructions = "\n\n".join(filter(None, [self.instructions, ctx.instructions]))
        messages, memory, limits = ctx.messages, Remembering(ctx), ctx.limits
        memory_tools = memory.tools()
        mistakes = 0
        for _ in range(limits.max_steps):
            blocks = await memory.prompt()
            reply = await ctx.complete(
                spec_of(self).models,
                alternating(messages),
                instructions=f"{instructions}\n\n{blocks}".lstrip() if blocks else instructions,
                tools=[*ctx.tools, *memory_tools],
                output=ctx.output_type,
            )
            if reply.message.calls:
                said, *results = await ctx.call_tools(reply.message, helpers=memory_tools)
                messages += [said, *results]
                if action := ctx.action:
                    return said.text or next(r.text for r in results if r.tool == action.name)
                mistake = next((r.text for r in results if r.error_code in _MISTAKES), None)
            else:
                try:
                    return _read_answer(reply, codec_for(ctx.output_type))
                except TypeMismatch as error:
                    mistake = str(error)
                text = reply.message.text
                messages += [
                    Message("assistant", text, self.name, failed=not text.strip()),
                    Message("user", f"That reply cannot be used: {mistake}. Try again."),
                ]
            # Counting recorded mistakes would fail a resumed run before its model was asked.
            mistakes = mistakes + 1 if mistake and not reply.replayed else 0
            if mistakes > limits.retries:
                reason = f"its model went wrong {mistakes} times in a row, at last with: {mistake}"
                raise Failure(reason, "BAD_REPLY", self.name)
        reason = f"its model had no answer after {limits.max_steps} replies (max_steps)"
        raise Failure(reason, "MAX_STEPS", self.name)


def _read_answer(reply: ModelReply, output: Codec) -> Any:
    text = reply.message.text.strip()
    if reply.cut_short:
        raise TypeMismatch("it was cut off at the token limit; be briefer")
    if not text:
        raise TypeMismatch("it is empty")
    if output in (TEXT, ANY):
        return text
    try:
        data = read_json(_CODE_FENCE.sub(r"\1", text))
    except (msgspec.DecodeError, RecursionError):
        data = text  # a choice among words is often given bare
    try:
        return output.store(data)  # so that it is not validated again as the turn ends
    except TypeMismatch as error:
        raise TypeMismatch(
            f"it must be JSON that fits {as_text(output.schema)}, but {error}"
        ) from None
