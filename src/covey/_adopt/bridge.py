"""Carries a framework's model calls and tool calls to the `Context`, for one turn.

The framework's own tasks never touch the `Context`. Each call is made in a task of the bridge's,
and only a reply or a tool's result goes back. A wait for a person, a limit and the end of the turn
do not: the framework's caller is left waiting, and its loop is cancelled from outside. So no
`except` and no retry in the framework can swallow them.

Steps are found again on resume by what cannot differ: a reply by its number, and a tool call by its
place in the reply that asked for it. Where that is not enough, `matching` tells which is which.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from msgspec.structs import replace

from covey._adopt.matching import Place, RequestList, model_request, tool_request
from covey._adopt.models import NATIVE, TheirModel
from covey._adopt.tools import BODY, NATIVE_RESULT, Body, as_the_tool_gets_them, json_object
from covey._agents.prompt import alternating
from covey._errors import Failure
from covey._runtime import (
    AnyTool,
    Context,
    Message,
    ModelReply,
    ToolRequest,
    as_text,
    codec_for,
    digest,
    shortened,
)

T = TypeVar("T")

# Rounds of the event loop in which a framework gets to the other calls of one reply.
_ROUNDS_TO_ARRIVE = 50

# The bridge of the turn in which a framework's code is running.
CURRENT_BRIDGE: contextvars.ContextVar[Bridge] = contextvars.ContextVar("bridge")


class ToolResult(NamedTuple):
    """What came of a call.

    Attributes:
        message: What covey's own agent would tell its model.
        value: What the tool gave.
        id: If a model asked for the call: unique in the turn, and the same on every resume.
    """

    message: Message
    value: Any
    id: str | None = None

    @property
    def native(self) -> Any:
        """The framework's own form, if the tool's body gave a `native_result`."""
        return self.value.get(NATIVE_RESULT) if isinstance(self.value, dict) else None

    @property
    def for_model(self) -> Any:
        """The value, unless the call failed, a person edited it, or the result had to be cut."""
        is_whole = not self.message.failed and self.message.text == (as_text(self.value) or "Done.")
        return self.value if is_whole else self.message.text


class _Arrival(NamedTuple):
    """The framework has come to a call."""

    arguments: Mapping[str, Any] | None
    body: Body | None
    # Given if the agent's own code made the call, and no model asked for it.
    place: Place | None
    context: contextvars.Context
    result: asyncio.Future[ToolResult]


class _Slot:
    """One call of a reply. It gets an arrival, or else the result that the framework gave it."""

    def __init__(self, call: ToolRequest, id: str | None) -> None:
        self.call = call
        # Unlike a provider's id for the call, it is unique. `None` if no model asked for it.
        self.id = id
        self.filled = asyncio.Event()
        self.content: _Arrival | Message | None = None

    def fill(self, content: _Arrival | Message | None = None) -> None:
        """Only the first counts. With `None`, the framework has passed the call over."""
        if self.content is None:
            self.content = content or Message("tool", "Done.")
            self.filled.set()

    @property
    def is_answered(self) -> bool:
        return isinstance(self.content, _Arrival) and self.content.result.done()


class _Batch(NamedTuple):
    """The calls of one reply, and the task that makes each of them once the framework asks."""

    slots: list[_Slot]
    task: asyncio.Task[None]


class Bridge:
    """Adapters call `reply` and `call_tool`, from any task that their `run` has started.

    Attributes:
        message: The turn's message, just as it was sent.
        messages: The conversation and then that message, with roles that alternate.
        instructions: What the pattern wants added to the agent's own, for this turn.
        lent: The tools that the pattern lends it for this turn.
    """

    def __init__(
        self, ctx: Context, message: str, own_tools: Mapping[str, AnyTool], output: Any
    ) -> None:
        self.ctx = ctx
        self.own_tools = own_tools
        self.tools = {tool.name: tool for tool in ctx.tools}
        self.lent = [tool for name, tool in self.tools.items() if own_tools.get(name) is not tool]
        self.message = message
        self.messages = alternating(ctx.messages)
        self.instructions = ctx.instructions
        self.asked_schema: dict[str, Any] | None = None
        if ctx.output_type not in (output, str, Any):
            self.asked_schema = codec_for(ctx.output_type).schema
            wish = f"Answer with only JSON that fits this schema: {as_text(self.asked_schema)}"
            self.instructions = f"{self.instructions}\n\n{wish}".lstrip()
        self.loop = asyncio.get_running_loop()
        self._outside = contextvars.copy_context()
        self._ending: asyncio.Future[Any] = self.loop.create_future()
        # Once it is stopping, no new call is taken. Once it is over, `play` has returned.
        self._is_stopping = self._is_over = False
        self._batches: list[_Batch] = []
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._for_threads: dict[asyncio.Task[Any], None] = {}
        self._replies = 0
        self._requests = RequestList(ctx)

    async def play(self, their_loop: Callable[[Bridge], Awaitable[Any]]) -> Any:
        """Run the framework's loop until it has an answer, or the turn has to stop."""
        theirs = self.loop.create_task(self._run_theirs(their_loop))
        try:
            outcome = await self._ending
            if isinstance(outcome, BaseException) and not isinstance(outcome, Exception):
                # The run waits for a person. What is under way has been paid for, so it is kept.
                await self._close_batches()
                await asyncio.gather(*self._tasks, return_exceptions=True)
        finally:
            self._is_stopping = self._is_over = True
            for task in (theirs, *self._tasks, *self._for_threads):
                task.cancel()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    async def _run_theirs(self, their_loop: Callable[[Bridge], Awaitable[Any]]) -> None:
        CURRENT_BRIDGE.set(self)
        BODY.set(None)
        try:
            outcome = await their_loop(self)
        except (Exception, SystemExit) as error:
            outcome = error
        except asyncio.CancelledError:
            outcome = RuntimeError("its framework cancelled the run")
        if not self._is_stopping:
            await self._close_batches()
            self.end(outcome)

    def end(self, outcome: Any) -> None:
        """End the turn with this answer or exception, whatever the framework is doing."""
        self._is_stopping = True
        if not self._ending.done():
            self._ending.set_result(outcome)

    def refuse(self, reason: str) -> NoReturn:
        """Fail the turn, even if the framework catches the error."""
        raise self.fail(reason)

    def fail(self, reason: str) -> Failure:
        """Fail the turn, from any thread."""
        failure = Failure(reason, "MEMBER_ERROR", self.ctx.agent)
        if asyncio._get_running_loop() is self.loop:
            self.end(failure)
        else:
            self.loop.call_soon_threadsafe(self.end, failure)
        return failure

    async def until_over(self, call: Awaitable[T]) -> T:
        """For a call from a thread, which the cancelling of the framework's loop would miss."""
        task = asyncio.current_task()
        assert task is not None
        self._for_threads[task] = None
        try:
            return await call
        finally:
            del self._for_threads[task]

    async def _never(self) -> NoReturn:
        """Wait to be cancelled. `play` sees to that."""
        if not self._is_over:
            await self.loop.create_future()
        raise asyncio.CancelledError

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T | None]:
        """Whatever `work` raises ends the turn, and is kept from the framework."""

        async def guarded() -> T | None:
            try:
                return await work
            except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:
                self.end(error)
                return None

        def forget(task: asyncio.Task[Any]) -> None:
            del self._tasks[task]
            work.close()  # it never began, if the task was cancelled at once

        self._tasks[task := self.loop.create_task(guarded())] = None
        task.add_done_callback(forget)
        return task

    # Model calls

    async def reply(
        self,
        model: TheirModel,
        messages: Sequence[Message],
        *,
        instructions: str,
        tools: Sequence[str],
        ways_out: Sequence[AnyTool] = (),
        schema: dict[str, Any] | None = None,
        place: Place | None = None,
        particulars: str = "",
    ) -> ModelReply:
        """One journaled reply. It may be a stand-in's, with no `NATIVE` form.

        Args:
            model: Sends the framework's request.
            messages, instructions: That request in covey's terms.
            tools: The names of the tools that it offers.
            ways_out: The hand-offs and output tools that it offers.
            schema: What the reply's text must fit.
            place: Where in the agent it comes from, if the agent can make several at once.
            particulars: What tells it from another request there that has the same words.
        """
        await self._close_batches(messages, side_by_side=place is not None)
        if self._is_stopping:
            await self._never()
        number = self._replies = self._replies + 1

        async def ask() -> ModelReply:
            ctx, most = self.ctx, self.ctx.limits.max_steps
            if number > most:
                reason = f"its model had no answer after {most} replies (max_steps)"
                raise Failure(reason, "MAX_STEPS", ctx.agent)
            label = str(number)
            if place is not None:
                request = model_request(place, instructions, messages, particulars)
                listed, first = await self._requests.find_or_add(request)
                label = f"{listed} {first.likeness[0]}"
            reply = await ctx.complete(
                model,
                messages,
                instructions=instructions,
                tools=[*(self.tools[name] for name in tools if name in self.tools), *ways_out],
                output=schema or self.asked_schema,
                label=label,
            )
            said, mark = reply.message, digest(label, 4)
            for text in (said.text, *(call.arguments for call in said.calls)):
                self._requests.note_given(text)
            if said.calls and NATIVE not in (said.provider_data or ()):
                # A stand-in uses its ids again, and frameworks take that for a repeated call.
                calls = (replace(c, id=f"{c.id}_{mark}_{n}") for n, c in enumerate(said.calls))
                reply = replace(reply, message=(said := replace(said, calls=tuple(calls))))
            if said.calls:
                self._open_batch(said.text, said.calls, mark)
            return reply

        reply = await self._start(ask())
        return reply or await self._never()

    # Tool calls

    async def call_tool(
        self,
        name: str,
        call_id: str | None,
        arguments: Mapping[str, Any] | None,
        body: Body | None,
        where: Callable[[], Place] = lambda: Place(""),
    ) -> ToolResult:
        """One journaled call. `body` is run only if the call is really to be made.

        Without `arguments`, it has those of the model's call with this id. A lent tool needs no
        `body`. `where` is asked only about a call that no model asked for.
        """
        if self._is_stopping:
            await self._never()
        slot, place = self._slot_for(name, call_id, arguments), None
        if slot is None:  # the agent's own code makes the call, or makes it a second time
            call = ToolRequest(name, as_text(arguments or {}), call_id or "call")
            slot, place = self._open_batch("", [call]).slots[0], where()
        result: asyncio.Future[ToolResult] = self.loop.create_future()
        slot.fill(_Arrival(arguments, body, place, contextvars.copy_context(), result))
        return await result

    def _slot_for(
        self, name: str, call_id: str | None, arguments: Mapping[str, Any] | None
    ) -> _Slot | None:
        slots = [
            slot
            for batch in reversed(self._batches)
            for slot in (() if batch.task.done() else batch.slots)
            if (slot.call.name, slot.call.id) == (name, call_id) and slot.content is None
        ]
        if len(slots) > 1:  # some providers give calls the same id
            slots.sort(key=lambda slot: json_object(slot.call.arguments) != arguments)
        return slots[0] if slots else None

    def _open_batch(
        self, text: str, calls: Sequence[ToolRequest], mark: str | None = None
    ) -> _Batch:
        slots = [_Slot(call, mark and f"{mark}-{n}") for n, call in enumerate(calls)]
        batch = _Batch(slots, self._start(self._make_calls(text, slots)))
        self._batches.append(batch)
        return batch

    async def _make_calls(self, text: str, slots: Sequence[_Slot]) -> None:
        by_id: dict[str, _Slot] = {}
        for slot in slots:
            is_unique = slot.call.id and slot.call.id not in by_id
            by_id[slot.call.id if is_unique else f"{slot.call.id}_{len(by_id)}"] = slot
        calls = tuple(replace(slot.call, id=id, provider_data=None) for id, slot in by_id.items())

        async def around(call: ToolRequest, make: Callable[..., Any]) -> Message:
            return await self._serve(by_id.get(call.id, slots[0]), call, make)

        _, *results = await self.ctx.call_tools(
            Message("assistant", text, calls=calls), around=around
        )
        if action := self.ctx.action:
            answers = [result.text for result in results if result.tool == action.name]
            if answers:
                self.end(text or answers[0])
        for slot in slots:  # past the most calls that one reply may have
            if isinstance(arrival := slot.content, _Arrival) and not arrival.result.done():
                told = Message("tool", "It was not run. Make fewer calls at once.", failed=True)
                arrival.result.set_result(ToolResult(told, None))

    async def _serve(
        self,
        slot: _Slot,
        call: ToolRequest,
        make: Callable[[ToolRequest], Awaitable[tuple[Message, Any]]],
    ) -> Message:
        await slot.filled.wait()
        arrival = slot.content
        assert arrival is not None
        if isinstance(arrival, Message):
            return replace(arrival, call_id=call.id, tool=call.name)
        for variable, value in arrival.context.items():  # the framework's own, such as its span
            if self._outside.get(variable, self) is not value:
                variable.set(value)
        BODY.set(arrival.body)
        try:
            if arrival.body is not None and call.name in self.tools:
                call = await self._with_arguments(call, slot, arrival)
            result = ToolResult(*await make(call), slot.id)
        except asyncio.CancelledError:
            raise
        except BaseException:
            # The other calls of this reply may still be made, but need not be waited for: the
            # framework may be holding them back until this one returns.
            self._start(self._stop_waiting())
            raise
        self._requests.note_given(result.message.text)
        if not arrival.result.done():
            arrival.result.set_result(result)
        if result.native is not None:  # later turns are shown its words alone
            return replace(result.message, text=self.bounded(result.value["text"]) or "Done.")
        return result.message

    def bounded(self, content: Any) -> Any:
        """A text, or a list of texts and blocks, with each text cut to `max_result_tokens`."""
        if isinstance(content, list):
            return [self.bounded(piece) for piece in content]
        if isinstance(content, dict) and isinstance(content.get("text"), str):
            return {**content, "text": self.bounded(content["text"])}
        most = self.ctx.limits.max_result_tokens
        return shortened(content, most) if isinstance(content, str) else content

    async def _with_arguments(
        self, call: ToolRequest, slot: _Slot, arrival: _Arrival
    ) -> ToolRequest:
        """Arguments that the agent's code wrote are those of its first run, as a model's are."""
        tool, asked = self.tools[call.name], json_object(call.arguments)
        given = asked if arrival.arguments is None else arrival.arguments
        if given is None:
            return call  # `make` refuses it, and says why
        if arrival.place is not None or given != asked:
            # If a hook changed what a model asked for, the slot alone says which call it is.
            node, branch = arrival.place or Place(f"{slot.id}")
            key = tool.key if arrival.place else ()
            request = tool_request(
                Place(f"{call.name} {node}", branch), self.ctx.run_id, given, key
            )
            given = (await self._requests.find_or_add(request))[1].arguments or {}
        return replace(call, arguments=as_text(as_the_tool_gets_them(given, tool.schema)))

    async def _stop_waiting(self) -> None:
        for _ in range(_ROUNDS_TO_ARRIVE):
            if all(slot.filled.is_set() for batch in self._batches for slot in batch.slots):
                break
            await asyncio.sleep(0)
        self._is_stopping = True
        for batch in self._batches:
            for slot in batch.slots:
                slot.fill()

    async def _close_batches(
        self, results: Sequence[Message] = (), *, side_by_side: bool = False
    ) -> None:
        """The framework has moved on, so it has dealt with the remaining calls itself.

        Where requests run side by side, one shows that only of the calls whose results it holds.
        """
        if not self._batches:
            return
        told = {message.call_id: message for message in results if message.role == "tool"}
        for batch in list(self._batches):
            if not side_by_side or any(slot.call.id in told for slot in batch.slots):
                for slot in batch.slots:
                    slot.fill(told.get(slot.call.id))
            elif not all(slot.is_answered for slot in batch.slots):
                continue
            if not batch.task.done():
                await asyncio.shield(batch.task)
            self._batches = [other for other in self._batches if other is not batch]
