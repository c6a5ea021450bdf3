"""The agent that a language model drives: ask the model, run its tool calls, ask again."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._agents.budget import BudgetedMessages
from covey._agents.memory_tools import MemoryTools
from covey._agents.model import as_model
from covey._agents.prompt import alternating
from covey._agents.summary import Summarizer
from covey._errors import Failure, UsageError, require_number
from covey._runtime import (
    ANY,
    TEXT,
    AnyTool,
    Codec,
    Context,
    LanguageModel,
    MemberSpec,
    Memory,
    Message,
    ModelError,
    ModelReply,
    Participant,
    TypeMismatch,
    as_text,
    codec_for,
    describe_code,
    read_json,
    spec_of,
)
from covey._stored_names import stored_as

# Failures that are the model's own doing. It is told, and may try again a bounded number of times.
_MISTAKES = frozenset({"UNKNOWN_TOOL", "BAD_ARGUMENTS", "UNKNOWN_MEMBER", "CONTRACT"})
_CODE_FENCE = re.compile(r"\A```(?:json)?\s*(.*?)\s*```\Z", re.DOTALL)


@stored_as("Agent")
class Agent(Participant):
    """An agent driven by a language model.

    Args:
        name: What patterns and other members call it.
        model: "provider:name", a `Model`, a `ScriptedModel`, or any `LanguageModel`.
        instructions: Its system prompt, or a function that takes `ctx` and returns it for each
            turn.
        description: Shown to a leader or a selector that chooses among members.
        tools: What it may call: tools, plain functions and MCP servers.
        capabilities: What it is good at.
        output: The type of its answers. The model is asked again if its reply does not match.
        fallback_models: Tried in turn when `model` fails.
        max_messages: How many messages of history it sees. Overrides `Limits.max_messages`.
        memory: Its own memory blocks. If it can see any block, it also gets the memory tools.
        summarize: Summarize old turns when they no longer fit. `True` uses its own model.
        history: A function that takes `(ctx, messages)` and returns the messages to send, in place
            of covey's budget. Like `instructions`, it may be async, and is run again on resume.

    Raises:
        UsageError: An argument is wrong. A missing key is found when a run starts.

    Examples:
        >>> Agent("triage", model="ollama:qwen3", instructions="Sort the ticket.", output=list[str])
        <Agent triage>
    """

    def __init__(
        self,
        name: str,
        *,
        model: str | LanguageModel,
        instructions: str | Callable[[Context], str | Awaitable[str]] = "",
        description: str = "",
        tools: Sequence[Any] = (),
        capabilities: Sequence[str] = (),
        output: Any = str,
        fallback_models: Sequence[str | LanguageModel] = (),
        max_messages: int | None = None,
        memory: Sequence[Memory] = (),
        summarize: bool | str | LanguageModel = False,
        history: Callable[[Context, list[Message]], Any] | None = None,
    ) -> None:
        if isinstance(fallback_models, str):
            raise UsageError(f'{name}: fallback_models must be a list: ["{fallback_models}"].')
        if max_messages is not None:
            require_number(f"{name}: max_messages", max_messages, least=1, whole=True)
        if not isinstance(instructions, str):
            _require_function(f"{name}: instructions must be text, or", instructions, "ctx")
        if history is not None:
            _require_function(f"{name}: history must be", history, "ctx", "messages")
            if summarize is not False:
                raise UsageError(f"{name}: history decides what is sent. Leave summarize out.")
        self.instructions = instructions
        self._history = history
        self._summarize = summarize if isinstance(summarize, bool) else as_model(summarize)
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
                other_models=() if isinstance(self._summarize, bool) else (self._summarize,),
                settings=self._settings,
            )
        )

    @property
    def model(self) -> LanguageModel:
        """The model that is asked first."""
        return spec_of(self).models[0]

    def _settings(self) -> list[Any]:
        spec = spec_of(self)
        names = [model.name for model in spec.models]
        settings = [describe_code(self.instructions), names, spec.max_messages]
        if self._history is not None or self._summarize:
            summarizer = getattr(self._summarize, "name", self._summarize)
            settings.append([describe_code(self._history), summarizer])
        return settings

    async def _own_instructions(self, ctx: Context) -> str:
        if isinstance(self.instructions, str):
            return self.instructions
        text = await _awaited(self.instructions(ctx))
        if not isinstance(text, str):
            raise UsageError(f"{self.name}: instructions must give text, not {text!r:.80}.")
        return text

    def _messages_for(self, ctx: Context) -> "BudgetedMessages | _ChosenMessages":
        if self._history is not None:
            return _ChosenMessages(ctx, self._history)
        spec = spec_of(self)
        summarizer = Summarizer(ctx, spec.other_models or spec.models) if self._summarize else None
        return BudgetedMessages(ctx, self.model, summarizer)

    async def _reply(
        self,
        ctx: Context,
        messages: "BudgetedMessages | _ChosenMessages",
        instructions: str,
        tools: list[AnyTool],
    ) -> ModelReply:
        """A request that is refused for what it holds is made again with less."""
        refused: tuple[list[Message], Failure] | None = None
        while True:
            sent = alternating(await messages.to_send(instructions, tools))
            if refused is not None and sent == refused[0]:
                raise refused[1]
            try:
                return await ctx.complete(
                    spec_of(self).models,
                    sent,
                    instructions=instructions,
                    tools=tools,
                    output=ctx.output_type,
                )
            except Failure as failure:
                error = failure.__cause__
                if isinstance(messages, _ChosenMessages):
                    raise
                if not isinstance(error, ModelError) or error.passing:
                    raise
                refused = sent, failure
                if error.kind == "too_long":
                    messages.learn_from_overflow()
                elif error.kind not in ("no_credit", "bad_key"):
                    messages.leave_out_likely_causes()

    def _objection(self, ctx: Context, results: Sequence[Message]) -> str | None:
        """Why it may not answer yet, given the results of its calls in this turn."""
        return None

    async def _respond(self, ctx: Context, message: str) -> Any:
        own = await self._own_instructions(ctx)
        instructions = "\n\n".join(filter(None, [own, ctx.instructions]))
        messages, memory, limits = self._messages_for(ctx), MemoryTools(ctx), ctx.limits
        memory_tools = memory.tools()
        all_results: list[Message] = []
        mistakes = 0
        for _ in range(limits.max_steps):
            blocks = await memory.prompt() if memory.has_blocks else ""
            prompt = f"{instructions}\n\n{blocks}".lstrip() if blocks else instructions
            reply = await self._reply(ctx, messages, prompt, [*ctx.tools, *memory_tools])
            if reply.message.calls:
                said, *results = await ctx.call_tools(reply.message, helpers=memory_tools)
                messages.add(said, *results)
                all_results += results
                if action := ctx.action:
                    return said.text or next(r.text for r in results if r.tool == action.name)
                mistake = _first_mistake(results)
            else:
                try:
                    if objection := self._objection(ctx, all_results):
                        raise TypeMismatch(objection)
                    return _read_answer(reply, codec_for(ctx.output_type))
                except TypeMismatch as error:
                    mistake = str(error)
                text = reply.message.text
                messages.add(
                    Message("assistant", text, self.name, failed=not text.strip()),
                    Message("user", f"That reply cannot be used: {mistake}. Try again."),
                )
            # Counting recorded mistakes would fail a resumed run before its model was asked.
            mistakes = mistakes + 1 if mistake and not reply.replayed else 0
            if mistakes > limits.retries:
                reason = f"its model went wrong {mistakes} times in a row, at last with: {mistake}"
                raise Failure(reason, "BAD_REPLY", self.name)
        reason = f"its model had no answer after {limits.max_steps} replies (max_steps)"
        raise Failure(reason, "MAX_STEPS", self.name)


class _ChosenMessages:
    """One turn's messages, of which the user's `history` function chooses what is sent."""

    def __init__(self, ctx: Context, choose: Callable[..., Any]) -> None:
        self._ctx = ctx
        self._choose = choose
        self._messages = ctx.messages

    def add(self, *messages: Message) -> None:
        self._messages += messages

    async def to_send(self, instructions: str, tools: Sequence[AnyTool]) -> list[Message]:
        chosen = await _awaited(self._choose(self._ctx, list(self._messages)))
        is_list = isinstance(chosen, list | tuple) and all(isinstance(m, Message) for m in chosen)
        if not (is_list and chosen):
            raise UsageError(f"history must give a list of messages, not {chosen!r:.80}.")
        # A slice may part a call from its result, and no provider takes either alone.
        called = {call.id for message in chosen for call in message.calls}
        answered = {message.call_id for message in chosen}
        kept = [
            replace(message, calls=tuple(call for call in message.calls if call.id in answered))
            for message in chosen
            if message.role != "tool" or message.call_id in called
        ]
        # Nor do strict servers take a conversation that a user did not begin.
        if not kept or kept[0].role != "user":
            kept.insert(0, Message("user", "[Earlier messages are not shown.]"))
        return kept


def _first_mistake(results: Sequence[Message]) -> str | None:
    for result in results:
        if result.error_code in _MISTAKES:
            return result.text
    return None


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _require_function(what: str, given: Any, *parameters: str) -> None:
    try:
        inspect.signature(given).bind(*parameters)
    except (TypeError, ValueError):
        wanted = ", ".join(parameters)
        raise UsageError(f"{what} a function of ({wanted}), not {given!r:.80}.") from None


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
