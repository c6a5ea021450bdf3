"""Calling a tool: the allow-list, the contract, approval, and the recorded result."""

import abc
import asyncio
import logging
import math
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from covey import _clock
from covey._checks.contract import Once, repeat_of, use_of
from covey._errors import Failure, describe, suggest
from covey._runtime.definitions import events
from covey._runtime.definitions.codec import ANY, Stored, TypeMismatch, as_text
from covey._runtime.definitions.digests import digest
from covey._runtime.definitions.result import Action, Pending
from covey._runtime.definitions.signature import Arguments, exact_of
from covey._runtime.definitions.tool import (
    AnyTool,
    ErrorResult,
    Tool,
    invoke,
    needs_approval,
    signature_of,
)
from covey._runtime.engine.forks import Fork
from covey._runtime.engine.steps import Step
from covey._runtime.engine.turn import POSITION, Turn
from covey._runtime.executor import ToolCall
from covey._runtime.journal.effects import Effect, call_digest, spell
from covey._runtime.journal.entries import (
    Began,
    Called,
    Decided,
    Joined,
    failure_of,
    failure_payload,
)
from covey._runtime.storage.operations import Claim, FindEarlierUse
from covey._trace import graph
from covey._trace.graph import Event, canonical

_log = logging.getLogger("covey")

# Recorded steps replay without waiting, so this many rounds of the loop let every branch catch up.
_CATCH_UP_ROUNDS = 1000


class CallResult(NamedTuple):
    tool: AnyTool
    value: Stored
    # The arguments that a person changed as they approved the call.
    edited: Mapping[str, Any] | None = None


async def call(
    turn: Turn,
    wanted: AnyTool | str,
    arguments: Mapping[str, Any],
    helpers: Mapping[str, AnyTool] | None = None,
) -> CallResult:
    """`helpers` are pure tools of the agent's own code. Raises `Failure`."""
    turn.enter()
    name = wanted if isinstance(wanted, str) else wanted.name
    allowed, lent = turn.info.tools, turn.info.options.lent
    if helpers:
        allowed, lent = {**allowed, **helpers}, {**lent, **helpers}
    tool = allowed.get(name)
    if isinstance(wanted, Tool) and turn.info.is_pattern:
        tool = wanted  # a pattern is the user's own code, and has no list
    if tool is None or not (isinstance(wanted, str) or wanted.function == tool.function):
        listed = suggest(name, allowed) if allowed else "It has no tools."
        raise refuse(turn, name, f'"{name}" is not among its tools. {listed}', "UNKNOWN_TOOL")
    checked = _check(turn, tool, arguments)
    if tool.ends_turn and turn.action is not None:
        raise refuse(turn, name, f"it already answered with {turn.action.name}.", "BAD_ARGUMENTS")

    if tool.ends_turn:
        turn.action = Action(name, checked)
    try:
        if tool.pure and lent.get(name) is tool:
            return CallResult(tool, await _as_pattern_code(turn, tool, checked))
        kind = _EffectCall if tool.side_effecting else _ReadCall
        result = await kind(turn, tool, checked).result()
        if tool.ends_turn and result.edited:
            turn.action = Action(name, {**checked, **result.edited})
        return result
    except BaseException:
        if tool.ends_turn:
            turn.action = None
        raise


def _check(turn: Turn, tool: AnyTool, given: Mapping[str, Any]) -> dict[str, Any]:
    """Validate a call's arguments once, however often the run is resumed.

    A validator may read the clock, and a default may be a fresh id. Checked again, the call would
    be another one, with another approval and another effect.
    """
    signature = signature_of(tool)
    step = _step_for_check(turn, tool, given) if signature.may_vary else None
    recorded = None if step is None else step.inherit().recorded()
    try:
        if isinstance(recorded, Decided):
            if isinstance(recorded.value, str):
                raise TypeMismatch(recorded.value)
            return Arguments(*recorded.value)
        checked = signature.parameters.check(given)
    except TypeMismatch as error:
        failure = refuse(turn, tool.name, f"{tool.name}: {error}", "BAD_ARGUMENTS")
        if step is not None and recorded is None:
            # It follows the refusal, so that a failed run which is tried again forgets both.
            turn.run.recorder.add(Decided(step.key, step.branch.frontier, str(error)))
        raise failure from None
    if step is not None and not getattr(checked, "live", None):
        turn.run.recorder.add(Decided(step.key, step.after, [dict(checked), exact_of(checked)]))
    return checked


def _step_for_check(turn: Turn, tool: AnyTool, given: Mapping[str, Any]) -> Step:
    try:
        spelled = canonical(ANY.dump(dict(given), in_order=True)).decode()
    except TypeMismatch:
        spelled = ""
    position = POSITION.get()
    step = Step(turn, f"check {tool.name}", spelled)
    POSITION.set(position)  # the first release had no such step, and later keys must not change
    return step


def refuse(turn: Turn, tool: str, reason: str, code: str) -> Failure:
    """Note a call that could not be made. Only calls that ran are `tool_call` events."""
    tool = tool[:100].encode(errors="replace").decode()
    step = Step(turn, f"refuse {tool}", has_event=True)
    event = step.remember(lambda: _refusal(step, tool, reason, code)).event
    step.returns(event)
    failure, info = failure_of(event), turn.info
    if turn.listener:
        turn.listener(events.Error(info.actor, info.event_id, failure.message, code, True))
    return failure


def _refusal(step: Step, tool: str, reason: str, code: str, **details: Any) -> Called:
    payload = {"refused": tool, **failure_payload(Failure(reason, code), step.turn.info.actor)}
    return Called(step.key, step.event("message", payload | details))


async def _as_pattern_code(turn: Turn, tool: AnyTool, arguments: dict[str, Any]) -> Stored:
    """A pure tool that a pattern lent is part of the pattern, so it is replayed, not recorded."""
    info = turn.info
    # One that ends the turn is streamed as the member's answer.
    listener = None if tool.ends_turn else turn.listener
    where = info.actor, info.event_id, f"{info.event_id}.{turn.branch.count('()')}", tool.name
    if listener:
        listener(events.ToolCallStarted(*where, arguments))
    try:
        value = await invoke(tool, turn.run.make_context(info, turn), arguments)
        result = signature_of(tool).returns.store(value)
    except Failure as failure:
        if listener:
            listener(events.ToolCallCompleted(*where, None, str(failure), False))
        raise
    if listener:
        listener(events.ToolCallCompleted(*where, result.data, None, False))
    return result


class _Call(abc.ABC):
    """One recorded call. A subclass says how it is made if the journal does not have it."""

    def __init__(self, turn: Turn, tool: AnyTool, arguments: dict[str, Any]) -> None:
        self.turn = turn
        self.run = turn.run
        self.tool = tool
        self._take(arguments)
        self.spelled = canonical(self.identity).decode()
        self.step = Step(turn, f"call {tool.name}", self.spelled, True)
        self.cause: BaseException | None = None
        # Once a person has approved the call: what its event records of that.
        self.approval: dict[str, Any] = {}

    def _take(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.request = graph.ToolCall(self.tool.name, dict(arguments))
        # All that the function is called with, which is what tells this call from others.
        self.identity = {**arguments, **signature_of(self.tool).bound}

    @abc.abstractmethod
    async def make(self) -> Called: ...

    async def result(self) -> CallResult:
        turn, step, listener = self.turn, self.step, self.turn.listener
        where = turn.info.actor, turn.info.event_id, step.event_id, self.tool.name
        if listener:
            listener(events.ToolCallStarted(*where, self.request.input_parameters))
        replayed = step.recorded() is not None
        called = await step.perform(self._make_while_watched)
        event = called.event
        if not replayed:
            turn.enter()
        step.returns(event)
        replayed = replayed or "reused" in event.payload or "kept" in event.payload
        if event.tool_call is None or event.status != "ok":
            failure = failure_of(event)
            if listener:
                listener(events.ToolCallCompleted(*where, None, failure.message, replayed))
            raise failure from self.cause
        if listener:
            listener(events.ToolCallCompleted(*where, event.tool_call.output, None, replayed))
        if called.files:
            await self.run.files.load(called.files)
        value = Stored(event.tool_call.output, called.exact, called.files)
        return CallResult(self.tool, value, event.payload.get("edited"))

    async def _make_while_watched(self) -> Called:
        is_seen = self.run.executor.relays_progress or self.tool.pure
        with self.turn.waiting_for(self.tool.name, self.tool.timeout if is_seen else math.inf):
            return await self.make()

    def for_executor(self, idempotency_key: str) -> ToolCall:
        info = self.turn.info
        context = self.run.make_context(info, self.turn, idempotency_key)
        return ToolCall(info, context, self.tool, self.arguments, idempotency_key)

    def started(self, **details: Any) -> Event:
        event = self.step.event("tool_call", {"status": "in_doubt", **details, **self.approval})
        return replace(event, tool_call=self.request)

    def refused(self, violation: object) -> Called:
        reason = f"the call was refused, because it would break the contract ({violation})"
        if edited := self.approval.get("edited"):
            reason = f"a person changed its arguments to {as_text(edited)}, and {reason}"
        return _refusal(self.step, self.tool.name, reason, "CONTRACT", **self.approval)

    def objection(self, event: Event) -> Called | None:
        """The refusal, if the contract is against the call.

        Put the call among `calls_under_way` before anything is awaited, or a parallel one slips in.
        """
        run = self.run
        for enforcer in run.enforcers:
            known = ChainMap(run.calls_under_way, run.journal.events)
            if violation := enforcer.objection(event, known):
                return self.refused(violation)
        return None

    async def objection_of_store(self, key: str) -> Called | None:
        """The refusal that a rule over several runs would give, as things stand."""
        return None

    async def get_approval(self, key: str) -> Called | None:
        """The refusal, if the call needs approval and does not get it. It may edit the call.

        Raises:
            Suspended: A person has yet to answer.
        """
        # A fork makes no side effect by itself.
        fork = self.run.fork if self.tool.side_effecting else None
        if not (self.tool.approval or fork) or self.approval:
            return None
        text = f"{spell(self.request)} needs approval."
        if fork is not None:
            text += f" {fork.warning_for(self.tool, self.arguments)}"
        request = self.pending(f"approval|{key}|{self.spelled}", "approval", text)
        if request.id not in self.run.journal.answers:
            if not (fork or self._needs_approval(key)):
                return None
            # Nobody is asked about a call that will be refused whatever they say.
            if refusal := self.objection(self.started()) or await self.objection_of_store(key):
                return refusal
        answer = self.step.wait_for_person(request)
        if not answer.yes:
            reason = answer.denial_of(spell(self.request))
            return _refusal(self.step, self.tool.name, reason, "DENIED", **answer.signed)
        self.approval = {"approved": True, **answer.signed}
        return self._edit(answer.arguments) if answer.arguments else None

    def _needs_approval(self, key: str) -> bool:
        try:
            return needs_approval(self.tool, self.for_executor(key).context, self.arguments)
        except Exception as error:  # a rule that is broken must not wave a call through
            _log.warning("%s: its approval function raised %s", self.tool.name, describe(error))
            return True

    def _edit(self, changes: Mapping[str, Any]) -> Called | None:
        asked = self.arguments
        try:
            self._take(signature_of(self.tool).parameters.check({**asked, **changes}))
        except TypeMismatch as error:
            reason = f"{self.tool.name} was not run: a person changed its arguments, and {error}"
            return _refusal(self.step, self.tool.name, reason, "DENIED", **self.approval)
        if edited := {n: value for n, value in self.arguments.items() if value != asked.get(n)}:
            self.approval |= {"edited": edited, "asked_with": dict(asked)}
        return None

    def pending(self, identity: str, kind: Any, text: str) -> Pending:
        actor, arguments = self.turn.info.actor, self.request.input_parameters
        return Pending(digest(identity, 4), kind, actor, text, self.tool.name, arguments)


class _ReadCall(_Call):
    """A call that changes nothing, so it can be cancelled, or made again after a crash."""

    async def make(self) -> Called:
        if fork := self.run.fork:
            event = self.started()
            if kept := fork.kept_call(self.step.key, event):
                return self.objection(event) or kept
            fork.part(
                event.actor_id, self.step.after, f"the parent made no such call of {self.tool.name}"
            )
        if refusal := await self.get_approval(self.step.key):
            return refusal
        run, event = self.run, self.started()
        if refusal := self.objection(event):
            return refusal
        output = Stored(None)
        run.calls_under_way[event.event_id] = event
        try:
            # Calls that were gathered together all start before any of them returns.
            await asyncio.sleep(0)
            output = await self._run_body()
            if output.files:
                await run.files.save(output.files)
            event.payload["status"] = "ok"
        except Failure as failure:
            event.payload.update(failure_payload(failure, event.actor_id))
        finally:
            del run.calls_under_way[event.event_id]
        finished = replace(self.request, output=output.data)
        event = replace(event, tool_call=finished, ended=run.clock.wall_time())
        return Called(self.step.key, event, exact=output.exact, files=output.files)

    async def _run_body(self) -> Stored:
        run, tool = self.run, self.tool
        # The outermost pattern has no deadline of its own to end a call that hangs.
        seconds = tool.timeout or (self.turn.info.timeout if self.turn.parent is None else None)
        body = run.executor.run_tool(
            self.for_executor(digest(f"{run.info.id}|{self.step.key}", 16))
        )
        try:
            value = await (body if seconds is None else run.work.within(seconds, body, tool.name))
        except Failure:
            raise
        except (Exception, SystemExit) as error:
            _log.debug("%s raised", tool.name, exc_info=error)
            self.cause = error
            what = "failed:" if isinstance(error, ErrorResult) else "raised"
            raise Failure(f"{tool.name} {what} {describe(error)}", "TOOL_ERROR") from error
        try:
            return signature_of(tool).returns.store(value)
        except TypeMismatch as error:
            message = f"{tool.name} did not return what its annotation says: {error}"
            raise Failure(message, "TOOL_ERROR") from None


class _EffectCall(_Call):
    """A call that asks for a side effect: one that has begun already, or else a new one."""

    async def result(self) -> CallResult:
        turn, step = self.turn, self.step
        if scheduler := self.run.executor.scheduler:
            scheduler.asks_for_effect(turn.info, self.tool, self.request.input_parameters)
        if turn.raced is not None:
            turn.raced.append((step.branch.path, step.key))
        if effect := self.run.journal.effects.by_step.get(step.key):
            self.run.identity.meet(effect, turn.info.key)
        return await super().result()

    async def make(self) -> Called:
        run, step = self.run, self.step
        while True:
            found: Effect | Called | None = run.journal.effects.by_step.get(step.key)
            if found is None:
                await self._let_replay_catch_up()
                found = await run.recorder.exclusively(self.tool.name, self._find_or_begin())
            if isinstance(found, Called):
                return found
            call, repeats = self.for_executor(found.key), self.turn.info.limits.retries
            if not await run.effects.settle(found, call, repeats=repeats):
                raise step.branch.suspend()
            if isinstance(own := step.recorded(), Called):
                return own
            if found.state == "made":
                return self._reuse(found)
            # It never happened, so it is this call's to make.

    async def _let_replay_catch_up(self) -> None:
        """On resume, other branches get to their recorded effects before a new call is judged."""
        for _ in range(_CATCH_UP_ROUNDS if self.tool.key is None else 0):
            if not self.run.identity.left_behind(self.turn.info, self.tool.name):
                return
            await asyncio.sleep(0)

    async def _find_or_begin(self) -> Effect | Called:
        """The effect that this call asks for, begun now if it is new; or the call's refusal."""
        run, info = self.run, self.turn.info
        self.turn.enter()
        if run.fork is not None and (inherited := self._from_parent(run.fork)):
            return inherited
        key = run.identity.key_for(info, self.tool, self.identity)
        effect = run.journal.effects.by_key.get(key)
        if effect is None and run.fork is None:  # in a fork, a person is asked in any case
            effect = self._confirmed_original(key)
        if effect is None:
            if refusal := await self.get_approval(key):
                return refusal
            # An edit may make it another effect. Without `key`, it is known by what was asked for,
            # so that another attempt which asks for that again finds it done.
            if self.tool.key is not None and "edited" in self.approval:
                key = run.identity.key_for(info, self.tool, self.identity)
            effect = run.journal.effects.by_key.get(key)
        if effect is None:
            return await self._begin(key)
        run.recorder.add(Joined(self.step.key, effect.key, info.lineage))
        run.identity.meet(effect, info.key)
        return effect

    def _from_parent(self, fork: Fork) -> Effect | Called | None:
        """In a fork: the effect that an ancestor made for this call, or the parent's refusal."""
        run, step, info = self.run, self.step, self.turn.info
        for made in fork.effects_like(self.tool, self.arguments):
            is_another = self.tool.key is None and run.identity.has_taken(info.key, made.key)
            if made.state != "made" or is_another:
                continue
            if made.key in run.journal.effects.by_key:
                run.recorder.add(Joined(step.key, made.key, info.lineage))
            else:
                payload = {**made.event.payload, "kept": True}
                event = replace(self.started(), tool_call=made.event.tool_call, payload=payload)
                if refusal := self.objection(event):
                    return refusal
                # They are stored together, so the effect is never in doubt here.
                call = step.key, event, made.key, info.lineage
                run.recorder.add_together(Began(*call), Called(*call, made.exact, made.files))
            run.identity.meet(effect := run.journal.effects.by_key[made.key], info.key)
            return effect
        if kept := fork.kept_call(step.key, self.started()):
            return kept
        fork.part(info.actor, step.after, f"the parent did not make this call of {self.tool.name}")
        return None

    def _confirmed_original(self, key: str) -> Effect | None:
        """If this call might be a rewording of an earlier effect, a person says whether it is."""
        failed = self._failed_tasks()

        def suspect() -> Effect | None:
            return self.run.identity.possible_original(self.turn.info, self.tool, key, failed)

        if (earlier := suspect()) is None:
            return None
        same = earlier.call.input_parameters == self.request.input_parameters
        made = "made the same call" if same else f"called {spell(earlier.call)}"
        text = (
            f"{spell(self.request)} may already be done: an earlier attempt {made}. "
            "Give the tool key=[...] to tell such calls apart."
        )
        request = self.pending(f"reworded|{key}|{earlier.key}", "doubt", text)
        # A parallel branch may yet ask for the earlier effect in its own words.
        answer = self.step.wait_for_person(request, still_needed=lambda: suspect() is earlier)
        return earlier if answer.yes else None

    def _failed_tasks(self) -> set[str]:
        """Failed tasks that this turn may be doing over: itself, or for whoever asked it."""
        failed = {ask.task for ask in self.step.branch.failed}
        link: Turn | None = self.turn
        while link is not None:
            failed.update(link.follows)
            link = link.parent
        return failed

    async def _begin(self, key: str) -> Effect | Called:
        """Put the effect's start on disk, behind the store's fence, and only then run its body."""
        run, turn, event = self.run, self.turn, self.started(key=key)
        if refusal := self.objection(event):
            return refusal
        erred = run.journal.effects.erred
        if erred and not self.tool.idempotent and (error := erred.get(call_digest(self.request))):
            event.payload["earlier_error"] = error
        claim, rule = self._claim(event, key)
        exact = exact_of(self.arguments)

        def record(earlier_run: str | None) -> Began | Called:
            if earlier_run is None or claim is None or rule is None:
                return Began(self.step.key, event, key, turn.info.lineage, exact)
            repeat = replace(event, payload={**event.payload, "earlier_run": earlier_run})
            if claim.exclusive:
                return self.refused(repeat_of(repeat, rule, earlier_run))
            return Began(self.step.key, repeat, key, turn.info.lineage, exact)

        run.calls_under_way[event.event_id] = event
        try:
            entry = await run.recorder.commit(claim, record, synced=True)
        finally:
            del run.calls_under_way[event.event_id]
        if isinstance(entry, Called):
            return entry
        effect = run.journal.effects.by_key[key]
        if "earlier_error" in event.payload:  # it is in doubt from the start, and is not run
            run.identity.meet(effect, turn.info.key)
            return effect
        if turn.over or self.step.branch.closed:  # it ended while the store was at work
            await run.effects.withdraw(effect)
            turn.enter()
        run.identity.meet(effect, turn.info.key)
        run.effects.begin(effect, self.for_executor(key))
        return effect

    async def objection_of_store(self, key: str) -> Called | None:
        event = self.started(key=key)
        claim, rule = self._claim(event, key)
        # Temporal's histories of the first release have no such read.
        is_replay_of_first = self.run.record.opening.version == 1 and _clock.REPLAYED.get()
        if claim is None or rule is None or not claim.exclusive or is_replay_of_first:
            return None
        earlier_run = await self.run.recorder.read(FindEarlierUse(claim))
        return None if earlier_run is None else self.refused(repeat_of(event, rule, earlier_run))

    def _claim(self, event: Event, key: str) -> tuple[Claim | None, Once | None]:
        """What to book with the store, if a rule allows this use once among several runs."""
        info, name = self.run.info, self.tool.name
        for contract, actors in info.group.contracts:
            rule = contract.at_most_once.get(name)
            if rule is None or (actors is not None and event.actor_id not in actors):
                continue
            if (holder := self.run.holder(rule.scope)) != self.run.holder("run"):
                use = use_of(event, rule)
                return Claim(holder, name, use, key, info.id, contract.enforce), rule
        return None, None

    def _reuse(self, effect: Effect) -> Called:
        first = effect.event
        assert first.tool_call is not None
        edited = {"edited": first.payload["edited"]} if "edited" in first.payload else {}
        event = replace(
            self.started(status="ok", key=effect.key, reused=True, **edited),
            depends_on=tuple(dict.fromkeys((*self.step.after, first.event_id))),
            tool_call=replace(self.request, output=first.tool_call.output),
        )
        return Called(
            self.step.key, event, effect.key, self.turn.info.lineage, effect.exact, effect.files
        )
