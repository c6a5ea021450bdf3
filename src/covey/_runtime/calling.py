"""Calling a tool: the allow-list, the contract, approval, and the recorded result."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from covey._checks.contract import objection, repeat_of, use_of
from covey._errors import Failure, describe, suggest
from covey._runtime import stream
from covey._runtime.asking import failure_of, failure_payload
from covey._runtime.codec import Misfit
from covey._runtime.effects import Effect, spell
from covey._runtime.entries import Began, Called
from covey._runtime.result import Action, Pending
from covey._runtime.shared import Claim
from covey._runtime.tool import Tool
from covey._runtime.turn import Branch, Turn, digest
from covey._trace.graph import Event, ToolCall, canonical

_log = logging.getLogger("covey")
_NO_LOCK = contextlib.nullcontext()


def tools_of(turn: Turn) -> Mapping[str, Tool[Any]]:
    if not turn.own_tools:
        return turn.lent
    own = turn.run.tools_of(turn.agent)
    return {**own, **turn.lent} if turn.lent else own


async def call(
    turn: Turn, wanted: Tool[Any] | str, arguments: Mapping[str, Any]
) -> tuple[Tool[Any], Any]:
    """The tool, and its result as plain data."""
    turn.enter()
    name = wanted if isinstance(wanted, str) else wanted.name
    allowed = tools_of(turn)
    tool = allowed.get(name)
    if isinstance(wanted, Tool) and turn.scene.turn is turn:
        tool = wanted  # a pattern is the user's own code, and has no list
    if tool is None or not (isinstance(wanted, str) or wanted.function is tool.function):
        listed = suggest(name, allowed) if allowed else "It has no tools."
        raise refuse(turn, name, f'"{name}" is not among its tools. {listed}', "UNKNOWN_TOOL")
    try:
        checked = tool._parameters.check(arguments)
    except Misfit as error:
        raise refuse(turn, name, f"{name}: {error}", "BAD_ARGUMENTS") from None
    if tool.ends_turn and turn.action is not None:
        raise refuse(turn, name, f"it already answered with {turn.action.name}.", "BAD_ARGUMENTS")

    if tool.ends_turn:
        turn.action = Action(name, checked)
    try:
        if tool.pure and turn.lent.get(name) is tool:
            return tool, await _as_pattern_code(turn, tool, checked)
        return tool, await _Call(turn, tool, checked).result()
    except BaseException:
        if tool.ends_turn:
            turn.action = None
        raise


def refuse(turn: Turn, tool: str, reason: str, code: str) -> Failure:
    """Note a call that could not be made. Only calls that ran are `tool_call` events."""
    branch = turn.enter()
    tool = tool[:100].encode(errors="replace").decode()
    key, event_id = turn.step(f"refuse {tool}", event=True)
    entry = turn.run.journal.ended.get(key)
    if not isinstance(entry, Called):
        entry = Called(key, _refusal(branch, event_id, tool, reason, code))
        turn.run.journal.add(entry)
    branch.returned(entry.event, entry.event.depends_on)
    failure = failure_of(entry.event)
    if turn.run.listener:
        turn.run.listener(stream.Error(turn.actor, turn.event_id, failure.message, code, True))
    return failure


def _refusal(branch: Branch, event_id: str, tool: str, reason: str, code: str) -> Event:
    turn = branch.turn
    payload = {"refused": tool, **failure_payload(Failure(reason, code), turn.actor)}
    return Event(
        event_id, "message", turn.actor, None, branch.frontier, None, payload, turn.run.now()
    )


async def _as_pattern_code(turn: Turn, tool: Tool[Any], arguments: dict[str, Any]) -> Any:
    """A pure tool that a pattern lent is part of the pattern, so it is replayed, not recorded."""
    # One that ends the turn is streamed as the member's answer.
    listener = None if tool.ends_turn else turn.run.listener
    where = turn.actor, turn.event_id, f"{turn.event_id}.{turn.branch.count('()')}"
    if listener:
        listener(stream.ToolCallStarted(*where, tool.name, arguments))
    try:
        value = tool._returns.dump(await tool._invoke(turn.run.context_for(turn), arguments))
    except Failure as failure:
        if listener:
            listener(stream.ToolCallCompleted(*where, tool.name, None, str(failure), False))
        raise
    if listener:
        listener(stream.ToolCallCompleted(*where, tool.name, value, None, False))
    return value


class _Call:
    def __init__(self, turn: Turn, tool: Tool[Any], arguments: dict[str, Any]) -> None:
        self.turn = turn
        self.run = turn.run
        self.tool = tool
        self.branch = turn.enter()
        self.after = self.branch.frontier
        self.request = ToolCall(tool.name, arguments)
        self.spelled = canonical(arguments).decode()
        self.key, self.event_id = turn.step(f"call {tool.name}", self.spelled, event=True)
        self.cause: BaseException | None = None

    async def result(self) -> Any:
        turn, run, name = self.turn, self.run, self.tool.name
        where = turn.actor, turn.event_id, self.event_id, name
        if run.listener:
            run.listener(stream.ToolCallStarted(*where, self.request.input_parameters))
        entry = run.journal.ended.get(self.key)
        if isinstance(entry, Called):
            event = entry.event
            if effect := run.effects.all.get(entry.effect or ""):
                effect.unclaimed = False
        else:
            with turn.waiting_for(name, self.tool.timeout):
                event = await (self._make_effect() if self.tool.side_effecting else self._read())
            turn.enter()
        self.branch.returned(event, event.depends_on)
        replayed = entry is not None or "reused" in event.payload
        if event.tool_call is None or event.status != "ok":
            failure = failure_of(event)
            if run.listener:
                run.listener(stream.ToolCallCompleted(*where, None, failure.message, replayed))
            raise failure from self.cause
        if run.listener:
            run.listener(stream.ToolCallCompleted(*where, event.tool_call.output, None, replayed))
        return event.tool_call.output

    def _started(self, **details: Any) -> Event:
        return Event(
            self.event_id,
            "tool_call",
            self.turn.actor,
            depends_on=self.after,
            tool_call=self.request,
            payload={"status": "in_doubt", **details},
            started=self.run.now(),
        )

    def _refused(self, reason: str, code: str) -> Called:
        return Called(self.key, _refusal(self.branch, self.event_id, self.tool.name, reason, code))

    def _objection(self, event: Event, key: str) -> Called | None:
        """Nothing may be awaited between this and the call's start, or a parallel one slips in."""
        run = self.run
        for contract, actors in run.contracts:
            if contract.enforce and (actors is None or event.actor_id in actors):
                if violation := objection(contract, event, run.journal.events, actors):
                    return self._refused(_would_break(violation), "CONTRACT")
        if self.tool.approval:
            request = digest(f"approval|{key}|{self.spelled}", 4)
            verdict = run.journal.resolutions.get(request)
            if verdict is None:
                raise self._wait(request, "approval", f"{spell(self.request)} needs approval.")
            if not verdict.yes:
                why = f": {verdict.value}" if verdict.value else "."
                return self._refused(f"a person denied {spell(self.request)}{why}", "DENIED")
            event.payload["approved"] = True
        return None

    def _wait(self, request: str, kind: Any, text: str) -> BaseException:
        arguments = self.request.input_parameters
        pending = Pending(request, kind, self.turn.actor, text, self.tool.name, arguments)
        self.run.pending[request] = pending
        return self.branch.suspend()

    async def _read(self) -> Event:
        run, tool = self.run, self.tool
        event = self._started()
        if refusal := self._objection(event, self.key):
            run.write(refusal)
            return refusal.event
        run.journal.events[self.event_id] = event  # so that parallel calls see it
        output = None
        try:
            # Calls that were gathered together all start before any of them returns.
            await asyncio.sleep(0)
            output = await self._run_body()
            event.payload["status"] = "ok"
        except Failure as failure:
            event.payload.update(failure_payload(failure, self.turn.actor))
        finally:
            del run.journal.events[self.event_id]
        finished = ToolCall(tool.name, self.request.input_parameters, output)
        event = msgspec.structs.replace(event, tool_call=finished, ended=run.now())
        if not run.stopped:
            run.write(Called(self.key, event))
        return event

    async def _run_body(self) -> Any:
        run, tool = self.run, self.tool
        # A pattern has no deadline of its own to end a call that hangs.
        seconds = tool.timeout or (self.turn.timeout if self.turn.parent is None else None)
        ctx = run.context_for(self.turn, digest(f"{run.record.id}|{self.key}", 16))
        body = run.world.run_tool(tool, ctx, self.request.input_parameters)
        try:
            value = await (body if seconds is None else run.within(seconds, body, tool.name))
        except Failure:
            raise
        except (Exception, SystemExit) as error:
            _log.debug("%s raised", tool.name, exc_info=error)
            self.cause = error
            raise Failure(f"{tool.name} raised {describe(error)}", "TOOL_ERROR") from error
        try:
            return tool._returns.dump(value)
        except Misfit as error:
            message = f"{tool.name} did not return what its annotation says: {error}"
            raise Failure(message, "TOOL_ERROR") from None

    async def _make_effect(self) -> Event:
        run, turn = self.run, self.turn
        while True:
            began = run.journal.begun.get(self.key)
            effect = run.effects.all.get(began.effect) if isinstance(began, Began) else None
            if effect is None:
                # Booking a use with a distant store takes time, in which a twin must not slip in.
                async with run.claiming.get(self.tool.name) or _NO_LOCK:
                    found = await self._find_or_begin()
                if isinstance(found, Event):
                    return found
                effect = found
            effect.tool, effect.turn = self.tool, turn
            effect.lineage, effect.unclaimed = turn.lineage, False
            if not await run.effects.settle(effect, repeats=turn.scene.limits.retries):
                raise self.branch.suspend()
            if effect.step == self.key and effect.event.status != "in_doubt":
                return effect.event
            if not effect.undone:
                return self._reuse(effect)

    async def _find_or_begin(self) -> Effect | Event:
        """The effect that this call asks for, begun now if it is new; or the call's refusal."""
        run, turn, tool = self.run, self.turn, self.tool
        await run.effects.catch_up(turn, tool)
        turn.enter()
        key = run.effects.key_for(turn, tool, self.request.input_parameters)
        if known := run.effects.all.get(key):
            return known
        if earlier := run.effects.unmatched(turn, tool):
            request = digest(f"reworded|{key}|{earlier.key}", 4)
            verdict = run.journal.resolutions.get(request)
            if verdict is None:
                same = earlier.call.input_parameters == self.request.input_parameters
                made = "made the same call" if same else f"called {spell(earlier.call)}"
                raise self._wait(
                    request,
                    "doubt",
                    f"{spell(self.request)} may already be done: an earlier attempt {made}. "
                    "Give the tool key=[...] to tell such calls apart.",
                )
            if verdict.yes:
                return earlier

        event = self._started(key=key)
        if refusal := self._objection(event, key):
            run.write(refusal)
            return refusal.event
        began = Began(self.key, event, key, turn.lineage)
        entry = await self._commit_start(began)
        if entry is not began:
            return entry.event
        effect = run.effects.all[key] = Effect(began, inherited=False)
        effect.tool, effect.turn = tool, turn
        run.effects.start(effect)
        return effect

    async def _commit_start(self, began: Began) -> Began | Called:
        run, event = self.run, began.event
        claim = rule = None
        for contract, actors in run.contracts:
            once = contract.at_most_once.get(self.tool.name)
            holder = once and run.holder(once.scope)
            if once and holder and claim is None and (actors is None or event.actor_id in actors):
                rule, use = once, use_of(event, once)
                claim = Claim(
                    holder, self.tool.name, use, began.effect, run.record.id, contract.enforce
                )
        entry: Began | Called = began

        def record(earlier_run: str | None) -> Began | Called:
            nonlocal entry
            if earlier_run is not None and claim and rule:
                event.payload["earlier_run"] = earlier_run
                if claim.exclusive:
                    reason = _would_break(repeat_of(event, rule, earlier_run))
                    entry = self._refused(reason, "CONTRACT")
            return entry

        run.stop_if_cancelled()
        self.turn.enter()
        await run.commit(claim, record, synced=True)
        return entry

    def _reuse(self, effect: Effect) -> Event:
        assert effect.event.tool_call is not None
        first = effect.event
        event = msgspec.structs.replace(
            self._started(status="ok", key=effect.key, reused=True),
            depends_on=tuple(dict.fromkeys((*self.after, first.event_id))),
            tool_call=msgspec.structs.replace(self.request, output=effect.event.tool_call.output),
        )
        self.run.write(Called(self.key, event, effect.key, self.turn.lineage))
        return event


def _would_break(violation: object) -> str:
    return f"the call was refused, because it would break the contract ({violation})"
