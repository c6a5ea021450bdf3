"""The one door: everything that could differ between two runs goes through a `Context`."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from itertools import repeat
from types import MappingProxyType
from typing import Any, Literal, NoReturn, Protocol, TypeVar, overload

from covey._errors import Failure, UsageError, require_number, require_seconds
from covey._runtime.definitions import events
from covey._runtime.definitions.codec import ANY, TEXT, TypeMismatch, codec_for
from covey._runtime.definitions.digests import digest
from covey._runtime.definitions.extensions import extensions
from covey._runtime.definitions.files import File, as_files
from covey._runtime.definitions.limits import Limits
from covey._runtime.definitions.member import Member, Participant
from covey._runtime.definitions.messages import (
    LanguageModel,
    Message,
    ModelReply,
    ModelRequest,
    ToolRequest,
)
from covey._runtime.definitions.result import Action, Pending, Response
from covey._runtime.definitions.tool import AnyTool, BaseContext, Tool, as_tools, signature_of
from covey._runtime.definitions.turn import TurnInfo, TurnOptions
from covey._runtime.engine import (
    concurrency,
    delegation,
    model_calls,
    requested_calls,
    state,
    tool_calls,
)
from covey._runtime.engine.memory import TurnMemory
from covey._runtime.engine.steps import Step
from covey._runtime.engine.turn import Turn
from covey._runtime.engine.window import HistoryWindow, prompt_messages, view
from covey._runtime.journal.entries import Decided

T = TypeVar("T")
StateScope = Literal["group", "conversation"]

# A member that is out of time and retries in a tight loop must not starve the others.
_REFUSAL_PAUSE = 0.05
_NOTHING_LENT: Mapping[str, AnyTool] = MappingProxyType({})


class Context(BaseContext):
    """The `ctx` argument of patterns, function agents and tools.

    Patterns and agents are run again when a run is resumed or simulated, so they must get the time,
    random numbers and answers through this object, and leave I/O to tools. A tool call is recorded
    as one step, so a tool may only read the properties and report `progress`. What it reads is the
    same on every back end.

    Once a turn is over, each method that makes a call raises `Failure` with the code FENCED.

    Examples:
        >>> async def clerk(ctx: Context, message: str) -> str:
        ...     risk = await ctx.ask("assessor", message)
        ...     return await ctx.call("refund", charge_id=risk.text)
    """

    __slots__ = ("_info", "_key", "_turn")

    def __init__(self, info: TurnInfo, turn: Turn | None, key: str | None = None) -> None:
        self._info = info
        # A tool on another machine has no live turn.
        self._turn = turn
        self._key = key

    def _live_turn(self) -> Turn:
        if self._key is not None or self._turn is None:
            raise UsageError(
                "A tool is recorded as one call, so it cannot make calls through its Context. "
                "Do that in an agent."
            )
        return self._turn

    @property
    def run_id(self) -> str:
        """The id by which the run is resumed and answered."""
        return self._info.run.id

    @property
    def conversation(self) -> str | None:
        """The name of the run's conversation, or None."""
        return self._info.run.conversation

    @property
    def agent(self) -> str:
        """Whose turn this is. In a pattern, the group's name."""
        return self._info.agent.name

    @property
    def asker(self) -> str | None:
        """The group or member that asked for this turn. `None` in the outermost pattern."""
        return self._info.asker

    @property
    def message(self) -> str:
        """The message that the group was given."""
        return self._info.group_message

    @property
    def instructions(self) -> str:
        """The instructions that the pattern added for this turn, if any."""
        return self._info.options.instructions

    @property
    def history(self) -> list[Message]:
        """The earlier messages that this member can see, oldest first."""
        return view(self._info)

    @property
    def messages(self) -> list[Message]:
        """`history` and then this turn's message, ready for `complete`."""
        return prompt_messages(self._info)

    @property
    def window(self) -> HistoryWindow:
        """The history since this member last cut it, with a method to cut it again."""
        return HistoryWindow(self._live_turn())

    @property
    def files(self) -> list[File]:
        """The files that came with the run's message, and any that the asker added."""
        return list(dict.fromkeys([*self._info.files, *self._info.options.files]))

    @property
    def output_type(self) -> Any:
        """The type that this turn's answer must have: the asker's choice, or the member's own."""
        return self._info.output.annotation

    @property
    def facts(self) -> Mapping[str, Any]:
        """Trusted values that the run was started with."""
        return MappingProxyType(ANY.load(self._info.run.facts))

    @property
    def deps(self) -> Any:
        """The live objects that the run was given. They are not journaled."""
        return self._info.run.deps

    @property
    def limits(self) -> Limits:
        """The limits that hold in this group."""
        return self._info.limits

    @property
    def members(self) -> list[Member]:
        """The group's members, in order, without its observers. A paused one is not `active`."""
        return [member for member in delegation.members_of(self._info) if member.role != "observer"]

    @property
    def memory(self) -> TurnMemory:
        """The memory blocks that this member can see."""
        return TurnMemory(self._live_turn())

    @property
    def tools(self) -> list[AnyTool]:
        """What this member may call in this turn."""
        return list(self._info.tools.values())

    @property
    def own_tools(self) -> bool:
        """False if the asker has withheld this member's own tools for this turn."""
        return self._info.options.own_tools

    @property
    def action(self) -> Action | None:
        """The call to an `ends_turn` tool with which this member has answered, if it has."""
        return self._live_turn().action

    @property
    def cancelled(self) -> bool:
        """Whether the turn was cancelled, so that a tool that is still running can stop.

        It stays false if only the process is stopping, since a resumed run wants the work again.
        It is not seen from a Temporal worker, where the call itself is cancelled.
        """
        return self._turn is not None and self._turn.over and not self._turn.run.interrupted

    @property
    def idempotency_key(self) -> str:
        """In a tool: the same for every try at this effect. Pass it on to the service.

        Raises:
            UsageError: This is not a tool's `Context`.
        """
        if self._key is None:
            raise UsageError("Only the Context that a tool is given has an idempotency_key.")
        return self._key

    async def ask(
        self,
        member: str | Member | Participant,
        message: str | Response,
        *,
        task: str | None = None,
        timeout: float | None = None,
        instructions: str = "",
        tools: Sequence[AnyTool] = (),
        seen: Sequence[Response] = (),
        output: Any = None,
        own_tools: bool = True,
        watch: bool = False,
        private: bool = False,
        files: Sequence[File] = (),
    ) -> Response:
        """Give a member of this group a turn.

        Args:
            member: The member, or its name.
            message: What to answer.
            task: Names the task. Asks with the same name are attempts at one task, and do not
                repeat each other's side effects. Without it, an ask that follows a failure is
                another attempt if it has the same member or the same message.
            timeout: A deadline for the whole turn, in place of `Limits.turn_timeout`.
            instructions: Added to the member's own, for this turn.
            tools: Added to the member's own, for this turn. A `pure` tool lent this way is pattern
                code: it is replayed, and may use its `Context` in full.
            seen: Earlier answers to show it.
            output: The type of the answer, in place of the one that the member declares.
            own_tools: If false, it has only the tools lent here, so it can talk but not act.
            watch: Fail with the code SUSPECTED if it shows no sign of life, even in a group that
                has not asked for `liveness`.
            private: It sees only this message and `seen`. Nothing of the turn is streamed, or
                kept in the history or in `Result.responses`. For reviewers and classifiers.
            files: Files to attach. The run's own files accompany the group's message.

        Returns:
            Its answer.

        Raises:
            Failure: It failed or timed out, or there is no such active member.
        """
        turn = self._live_turn()
        if turn.over:
            await asyncio.sleep(_REFUSAL_PAUSE)
        if isinstance(message, Response):
            message = message.text
        if not isinstance(message, str):
            raise UsageError(f"A message is text, not {type(message).__name__}.")
        if timeout is not None:
            require_seconds("timeout", timeout)
        name = member if isinstance(member, str) else member.name
        found = delegation.find_member(self._info, name)
        lent = as_tools(name, tools)[0] if tools else _NOTHING_LENT
        codec = None if output is None else codec_for(output)
        room = turn.scope.group.everyone[name].max_messages or self._info.limits.max_messages
        shown, private = seen[-room:] if seen else (), private or turn.in_guardrail
        given = as_files(files) if files else ()
        options = TurnOptions(
            timeout, instructions, lent, shown, codec, own_tools, watch, private, given
        )
        return await delegation.ask(turn, found, message, task, options)

    @overload
    async def call(self, tool: Tool[..., Coroutine[Any, Any, T]], /, **arguments: Any) -> T: ...
    @overload
    async def call(self, tool: Tool[..., T], /, **arguments: Any) -> T: ...
    @overload
    async def call(self, tool: str | Callable[..., Any], /, **arguments: Any) -> Any: ...
    async def call(self, tool: str | Callable[..., Any], /, **arguments: Any) -> Any:
        """Call one of this member's tools. A pattern may call any tool.

        Args:
            tool: The tool, its function or its name.
            **arguments: Its arguments, without its `Context`.

        Returns:
            Its result, as the type that it declares.

        Raises:
            Failure: The call was refused or denied, or the tool failed.
        """
        turn = self._live_turn()
        if turn.over:
            await asyncio.sleep(_REFUSAL_PAUSE)
        if not isinstance(tool, (str, Tool)):
            listed = (known for known in self.tools if known.function == tool)
            tool = next(listed, None) or Tool(tool)
        called, result, _ = await tool_calls.call(turn, tool, arguments)
        return signature_of(called).returns.load(result.data, result.exact)

    async def complete(
        self,
        model: str | LanguageModel | Sequence[str | LanguageModel],
        messages: Sequence[Message],
        *,
        instructions: str = "",
        tools: Sequence[AnyTool | Callable[..., Any]] = (),
        output: Any = None,
        stream: bool = True,
        label: str = "",
    ) -> ModelReply:
        """Get one reply from a model. It is journaled, streamed, retried and counted in the limits.

        Args:
            model: "provider:name" or a model. In a list, each is tried when the one before fails.
            messages: The conversation so far, such as `ctx.messages`.
            instructions: The system prompt.
            tools: What the model may ask to call. `call_tools` makes those calls.
            output: A type or a JSON Schema. The model is asked for JSON that fits it; the reply
                is not checked.
            stream: If false, nobody who follows the run is shown the reply.
            label: Identifies this request on resume. It is needed only in parallel tasks
                that `gather` and `race` did not start, such as another framework's.

        Returns:
            The reply. Its `message` has the `text`, and any `calls`.

        Raises:
            Failure: No model replied, or the run's tokens or money are spent.
            UsageError: An argument is wrong, or the model's key is missing.

        Examples:
            >>> async def poet(ctx: Context, message: str) -> str:
            ...     reply = await ctx.complete("ollama:qwen3", ctx.messages, instructions="Rhyme.")
            ...     return reply.message.text
        """
        turn = self._live_turn()
        if turn.over:
            await asyncio.sleep(_REFUSAL_PAUSE)
        given = model if isinstance(model, (list, tuple)) else [model]
        models = list(map(extensions.as_model, given))
        if not models:
            raise UsageError("complete needs a model, but the list is empty.")
        if isinstance(messages, str) or not all(map(isinstance, messages, repeat(Message))):
            raise UsageError('messages is a list, such as [covey.types.Message("user", "Hello")].')
        schema = None if output is str else output
        if schema is not None and not isinstance(output, dict):
            codec = codec_for(output)
            schema = None if codec in (TEXT, ANY) else codec.schema
        agent = self._info.agent.name
        offered = list(as_tools(agent, tools)[0].values()) if tools else []
        request = ModelRequest(agent, instructions, list(messages), offered, schema)
        return await model_calls.complete(turn, models, request, stream, label)

    async def call_tools(
        self,
        reply: Message,
        *,
        helpers: Sequence[AnyTool] = (),
        around: Callable[[ToolRequest, Callable[..., Any]], Awaitable[Message]] | None = None,
    ) -> list[Message]:
        """Make the calls that a model asked for, all at once, as `call` would.

        A call that fails raises nothing: its result has `failed` and an `error_code`, and says why
        in words for the model. The exchange is kept in this member's history.

        Args:
            reply: The `message` of a reply from `complete`.
            helpers: `pure` tools that the model may call beside `ctx.tools`. They are the agent's
                own code: they are replayed, and may use their `Context` in full.
            around: For a loop that runs its tools itself. It is called with each call and `make`,
                in that call's branch, and returns the result. `await make(call)` runs the call, and
                returns its result message and the tool's full value.

        Returns:
            What to add to the messages: the reply, repaired if a provider would reject it,
            and a result for each call.

        Raises:
            UsageError: A helper is not `pure`.
        """
        turn = self._live_turn()
        by_name = {}
        for helper in helpers:
            if not helper.pure:
                raise UsageError(f"{helper.name} is not pure, so list it in the member's tools.")
            by_name[helper.name] = helper
        if not reply.calls:
            return [reply]
        return await requested_calls.make_calls(turn, reply, by_name, around)

    @overload
    async def gather(self, *branches: Awaitable[T]) -> list[T]: ...
    @overload
    async def gather(self, *branches: Awaitable[T], keep_failures: bool) -> list[T | Failure]: ...
    async def gather(self, *branches: Awaitable[T], keep_failures: bool = False) -> Any:
        """Run branches at once, and wait for them all.

        Args:
            *branches: Calls that are not yet awaited, such as `ctx.ask(...)`.
            keep_failures: Put each `Failure` in its branch's place, and do not raise it.

        Returns:
            Their results, in the order given.

        Raises:
            Failure: The first branch, in that order, that failed.
        """
        return await concurrency.gather(self._live_turn(), branches, keep_failures)

    async def race(self, *branches: Awaitable[T]) -> tuple[int, T]:
        """Run branches at once until one succeeds, and stop the others.

        Args:
            *branches: Calls that are not yet awaited, such as `ctx.ask(...)`.

        Returns:
            The winner's index and its result.

        Raises:
            Failure: The first branch's, if all failed.
        """
        return await concurrency.race(self._live_turn(), branches)

    def decide(self, choose: Callable[[], T]) -> T:
        """Record a choice that depends on timing, so that a replay makes the same one.

        Args:
            choose: Makes the choice. It is not called again on replay.

        Returns:
            What it returned, as plain JSON data.

        Raises:
            UsageError: That cannot be stored as JSON.
        """
        step = Step(self._live_turn(), "decide").inherit()
        try:
            entry = step.remember(lambda: Decided(step.key, step.after, ANY.dump(choose())))
        except TypeMismatch as error:
            raise UsageError(f"A decision cannot be stored: {error}") from None
        value: T = ANY.load(entry.value)
        return value

    def now(self) -> float:
        """Read the clock.

        Returns:
            Seconds since 1970. A replay gets the same.
        """
        return self.decide(self._live_turn().run.clock.wall_time)

    def random(self) -> float:
        """Return a random number.

        Returns:
            From 0 up to 1. A replay gets the same.
        """
        return self.decide(self._live_turn().run.executor.random.random)

    def choice(self, options: Sequence[T]) -> T:
        """Pick one of several things at random.

        Args:
            options: At least one.

        Returns:
            One of them. A replay gets the one in the same place.
        """
        return options[int(self.random() * len(options))]

    async def sleep(self, seconds: float) -> None:
        """Wait. A resumed run waits only for what is left.

        Args:
            seconds: How long. In a member, it counts against the turn's deadline.
        """
        require_number("seconds", seconds)
        turn = self._live_turn()
        if turn.over:
            await asyncio.sleep(_REFUSAL_PAUSE)
        started = self.now()
        await turn.run.recorder.flush()
        with turn.waiting_for("a sleep", math.inf):
            await asyncio.sleep(min(seconds, started + seconds - turn.run.clock.wall_time()))

    async def get_state(
        self, name: str, default: Any = None, *, scope: StateScope = "group"
    ) -> Any:
        """Read a small value that the group keeps between runs.

        Args:
            name: Which value.
            default: What to return if it was never written.
            scope: "group" for all conversations, or "conversation" for this one.

        Returns:
            The value, as plain JSON data.
        """
        return (await state.read(self._live_turn(), name, scope, default))[1]

    async def set_state(self, name: str, value: Any, *, scope: StateScope = "group") -> None:
        """Overwrite a value. To change one that was read, use `update_state`.

        Args:
            name: Which value.
            value: The new one.
            scope: As for `get_state`.

        Raises:
            UsageError: It cannot be stored as JSON.
        """
        await state.write(self._live_turn(), name, scope, value, None)

    async def update_state(
        self,
        name: str,
        change: Callable[[Any], Any],
        default: Any = None,
        *,
        scope: StateScope = "group",
    ) -> Any:
        """Change a value without losing anyone's write.

        Args:
            name: Which value.
            change: Takes the old value and returns the new one. If another run wrote first, it is
                called again.
            default: The old value, if it was never written.
            scope: As for `get_state`.

        Returns:
            The new value.

        Raises:
            Failure: CONFLICT, if others kept writing first.
            UsageError: It cannot be stored as JSON.
        """
        return await state.update(self._live_turn(), name, scope, change, default)

    async def ask_person(self, question: str) -> str:
        """Put a question to a person. Until there is an answer, the run ends "waiting".

        Args:
            question: What they are shown.

        Returns:
            Their answer.

        Raises:
            Failure: DENIED, if they declined to answer.
        """
        step, actor = Step(self._live_turn(), "ask_person", question), self._info.actor
        answer = step.wait_for_person(Pending(digest(step.key, 4), "question", actor, question))
        if not answer.yes:
            why = f": {answer.value}" if answer.value else ""
            raise Failure(f"a person declined to answer{why}", "DENIED", actor)
        return str(answer.value)

    def progress(self, note: str = "") -> None:
        """Report progress. It counts as a heartbeat, and may be called from a thread.

        Args:
            note: A line for the stream. It is not recorded.
        """
        turn, info = self._turn, self._info
        if turn is None or turn.over:
            return
        soon = turn.run.clock.loop.call_soon_threadsafe
        if info.liveness is not None:
            soon(turn.beat)
        if note and turn.listener:
            soon(turn.listener, events.ReasoningChunk(info.actor, info.event_id, note, True))

    def abort(self, message: str, *, code: str = "FAILED") -> NoReturn:
        """Fail the group's work on this message, in a way that no member can catch.

        Args:
            message: The reason, as text for people.
            code: The error code.

        Raises:
            Failure: Always.
        """
        turn = self._live_turn()
        turn.enter()
        raise turn.scope.abort(message, code)


# Checks a group's message or its answer: gives the text to use, or `None` to leave it as it is.
Guardrail = Callable[[Context, str], str | Awaitable[str | None] | None]


class Pattern(Protocol):
    """How a group answers a message: one async method, written against the `Context`.

    It may also have `validate(members)`, which raises `UsageError` when the group is made.
    """

    async def run(self, ctx: Context, message: str) -> Any:
        """Answer one message. It is run again on resume, so it must leave I/O to tools.

        Args:
            ctx: The way to members, tools, time and state.
            message: What the group was asked.

        Returns:
            A member's `Response`, or any value that can be stored as JSON.
        """
