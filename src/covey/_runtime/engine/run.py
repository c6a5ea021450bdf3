"""One drive of one run: from wherever its journal ends to completed, failed or waiting."""

import asyncio
import contextlib
from typing import Any

import msgspec

from covey import _clock
from covey._checks.contract import Violation, violations
from covey._errors import Failure
from covey._runtime.definitions.codec import Stored
from covey._runtime.definitions.events import Listener
from covey._runtime.definitions.group import GroupSpec
from covey._runtime.definitions.messages import Passage
from covey._runtime.definitions.result import Outcome, Problem
from covey._runtime.definitions.tool import DIRECT_CALLS_ALLOWED
from covey._runtime.definitions.turn import ConnectedTools, Overrides, RunInfo, TurnOptions
from covey._runtime.engine import history
from covey._runtime.engine.context import Context
from covey._runtime.engine.deadlines import RunClock
from covey._runtime.engine.delegation import pattern_of, reply_to, stored_output
from covey._runtime.engine.files import RunFiles
from covey._runtime.engine.forks import Fork
from covey._runtime.engine.prompts import RunPrompts
from covey._runtime.engine.recorder import Recorder, Suspended
from covey._runtime.engine.run_state import RunState
from covey._runtime.engine.turn import Turn
from covey._runtime.executor import Executor, ToolCall
from covey._runtime.journal.effects import Effect
from covey._runtime.journal.entries import Answered, Asked, Decided, Noted, Waited, failure_payload
from covey._runtime.journal.journal import Journal
from covey._runtime.storage.base import Fenced, Storage, StoreError
from covey._runtime.storage.operations import FinishDrive, ReadHistory, ReadOverrides
from covey._runtime.storage.records import RunRecord
from covey._trace.graph import Event
from covey._watchdog import watching

_STUCK_CHECK_SECONDS = 0.5
# Beyond an effect's grace, the time that its result gets to reach the store.
_LAST_WRITE_SECONDS = 0.5


class Drive:
    """Runs the group's pattern from the top. Recorded steps are answered from the journal."""

    def __init__(
        self,
        group: GroupSpec,
        record: RunRecord,
        journal: Journal,
        storage: Storage,
        executor: Executor,
        clock: RunClock,
        listener: Listener | None,
    ) -> None:
        self.record = record
        self.journal = journal
        self.recorder = Recorder(storage, record, journal, clock)
        self.recorder.on_error = self._on_error
        # The exception behind the run's failure, if it was raised in this drive.
        self.cause: BaseException | None = None
        self._group = group
        self._files = RunFiles(self.recorder, record)
        self._prompts = RunPrompts(self.recorder, record, storage) if executor.explains else None
        self._fork: Fork | None = None
        self._executor = executor
        self._clock = clock
        self._listener = listener
        self._root: Turn | None = None

    async def run(self, tools: ConnectedTools, deps: Any) -> RunRecord:
        """Drive the run until it stops, and store how. Gives its record as it then is.

        If this is cancelled, effects under way get their grace, and the run is left interrupted.

        Raises:
            Fenced: The run was deleted, or another drive has taken it over.
            StoreError: The store is damaged or gone, or stayed unavailable.
        """
        direct_calls = DIRECT_CALLS_ALLOWED.set(False)
        try:
            info = await self._read_start(tools, deps)
            while (outcome := await self._play(info)) is None:
                pass
            if self._prompts is not None:
                outcome = await self._explained(outcome, self._prompts)
            finish = FinishDrive(self.record.id, outcome, self._clock.wall_time())

            def keep(record: RunRecord) -> None:
                self.record = record

            await self.recorder.commit(finish, keep, closing=True)
            return self.record
        except Suspended:
            assert self.recorder.error is not None
            raise self.recorder.error from None
        finally:
            self.recorder.close()
            with contextlib.suppress(ValueError):  # a dropped coroutine ends in another context
                DIRECT_CALLS_ALLOWED.reset(direct_calls)

    async def _explained(self, outcome: Outcome, prompts: RunPrompts) -> Outcome:
        await prompts.flush()
        for request in outcome.pending:
            if request.id not in self.journal.waits:
                self.recorder.add(Waited(request.id, request, self._clock.wall_time()))
        if self._fork is not None and outcome.status != "waiting":
            self._fork.note_first_difference()
        return msgspec.structs.replace(outcome, cost=self.journal.cost())

    async def _read_start(self, tools: ConnectedTools, deps: Any) -> RunInfo:
        record, group, opening = self.record, self._group, self.record.opening
        if opening.fork is not None:
            self._fork = await Fork.load(self.recorder, record, self._clock.wall_time)
        overrides = await self._read_overrides()
        passages: list[Passage] = []
        if record.conversation is not None:
            reach = opening.history_until, group.history_window
            passages = await self.recorder.read(
                ReadHistory(group.name, record.conversation, *reach)
            )
        # Text is put into a prompt before any model is asked. Other files are read when one is.
        texts = [f for p in passages for message in p.messages for f in message.files if f.is_text]
        if opening.files or texts:
            await self._files.load([*opening.files, *texts])
        return RunInfo(
            id=record.id,
            group=group,
            message=opening.message,
            conversation=record.conversation,
            facts=opening.facts,
            deps=deps,
            connected_tools=dict(tools),
            overrides=overrides,
            history=passages,
            files=opening.files,
        )

    async def _read_overrides(self) -> Overrides:
        """They are read once, and journaled before the run's start unless there are none."""
        if isinstance(entry := self.journal.ended.get("standing"), Decided):
            return msgspec.convert(entry.value, Overrides)
        if "start" in self.journal.ended:
            return Overrides()
        found = await self.recorder.read(ReadOverrides([self._group.name, *self._group.everyone]))
        if found.paused or found.shares:
            self.recorder.add(Decided("standing", (), msgspec.to_builtins(found)))
        return found

    async def _play(self, info: RunInfo) -> Outcome | None:
        """Run the pattern once. Gives `None` if running it again would get further."""
        run = RunState(
            info,
            self.recorder,
            self.record,
            self._files,
            self._prompts,
            self._fork,
            self._executor,
            self._clock,
            self._listener,
            Context,
        )
        root = self._root = Turn(run, None, info.group, info.message, TurnOptions())
        if "start" not in self.journal.ended:
            payload, now = (
                {"message": "" if info.group.input_guardrails else info.message},
                self._clock.wall_time(),
            )
            start = Event("start", "message", root.info.actor, payload=payload, started=now)
            self.recorder.add(Noted("start", start))
        if self.recorder.error is not None:
            self._on_error(self.recorder.error)
        with contextlib.ExitStack() as guards:
            if not _clock.is_virtual():
                guards.enter_context(watching(run.work.deadlines))
                guards.callback(_StuckPatternCheck(root).stop)
            try:
                steps_before = len(self.journal.ended)
                await root.play(pattern_of(root))
                return await self._conclude(root, steps_before)
            except asyncio.CancelledError:
                await self._wind_down(run)
                raise
            finally:
                run.effects.hurry(0)

    def _on_error(self, error: StoreError | Fenced) -> None:
        if self._root is None:
            return
        if self.recorder.is_cancelled:
            self._root.finish(Failure("a person cancelled the run", "CANCELLED"))
        else:
            self._root.run.interrupted = True
            self._root.finish(Suspended())

    async def _wind_down(self, run: RunState) -> None:
        """An effect that ends within its grace is recorded, so that resuming needs no person."""
        run.interrupted = not self.recorder.is_cancelled
        grace = self._group.limits.grace
        until = self._clock.loop.time() + grace
        run.effects.hurry(grace)
        await run.effects.finish_tries(until)
        await self.recorder.finish_commits(self._clock.loop.time() + _LAST_WRITE_SECONDS)

    async def _conclude(self, root: Turn, steps_before: int) -> Outcome | None:
        run, limits = root.run, self._group.limits
        suspended = isinstance(root.outcome, Suspended)
        # An effect whose start is still being committed must be in the journal, or out of it.
        await self.recorder.finish_commits(float("inf"))
        await self.recorder.flush(closing=True)
        if not suspended:
            run.effects.hurry(limits.grace)
        retries = None if suspended or self.recorder.is_cancelled else limits.retries
        if retries is not None:
            await self._connect_for_doubts(run.info)
        with contextlib.suppress(Suspended):  # cancelled meanwhile, or else the flush says why
            await run.effects.end_drive(retries, lambda effect: _call_for(root, effect))
        await self.recorder.flush(closing=True)

        doubts = run.effects.doubts()
        if suspended and not doubts and len(self.journal.ended) > steps_before:
            if not all(is_needed() for is_needed in run.still_needed.values()):
                return None
        if suspended or doubts:
            pending = (*doubts, *(run.pending.values() if suspended else ()))
            if self.record.conversation is not None:
                if note := history.while_waiting(run, pending):
                    await self.recorder.commit(note, closing=True)
            return Outcome("waiting", pending=pending, violations=self._violations(False))

        answer, stored, typed_by = root.outcome, Stored(None), None
        if not isinstance(answer, Failure):
            try:
                stored, typed_by = stored_output(root, answer)
                if stored.files:
                    await self._files.save(stored.files)
            except Failure as failure:
                answer = failure
        if isinstance(answer, Failure):
            self.cause = answer.__cause__
            await self._end(root, failure_payload(answer, root.info.actor), answer)
            return Outcome("failed", error=Problem.of(answer), violations=self._violations(False))
        await self._end(root, {"status": "ok", "output": stored.data}, answer)
        broken = self._violations(True)
        return Outcome(
            "completed",
            stored.data,
            typed_by,
            violations=broken,
            exact=stored.exact,
            files=stored.files,
        )

    async def _connect_for_doubts(self, info: RunInfo) -> None:
        """An effect in doubt may be repeatable, though the replay skipped its agent's turn."""
        for effect in list(self.journal.effects.in_doubt.values()):
            agent = self._group.everyone.get(effect.event.actor_id)
            if agent and agent.toolsets and agent.name not in info.connected_tools:
                with contextlib.suppress(Failure):
                    info.connected_tools[agent.name] = await self._executor.list_tools(agent)

    async def _end(self, root: Turn, payload: dict[str, Any], answer: Any) -> None:
        """Close the graph: answer what was left open, and join every loose end."""
        journal, now = self.journal, self._clock.wall_time()
        if "end" in journal.ended:
            return
        for key, asked in journal.begun.items():
            if type(asked) is Asked and key not in journal.ended:
                self.recorder.add(Answered(key, _unwanted(asked.event, now)))
        awaited = {earlier for event in journal.events.values() for earlier in event.depends_on}
        ends = tuple(event_id for event_id in journal.events if event_id not in awaited)
        end = Event("end", "message", root.info.actor, None, ends, None, payload, None, now)
        last_word = None
        if self.record.conversation is not None:
            last_word = history.after_run(root, answer, payload)
        await self.recorder.commit(last_word, lambda _: Noted("end", end), closing=True)

    def _violations(self, completed: bool) -> tuple[Violation, ...]:
        found: list[Violation] = []
        for contract, actors in self._group.contracts:
            trace = self.journal.trace()
            # A group inside this one owes its required calls only if it was asked and answered.
            answered = actors is None or any(
                event.kind == "agent_result"
                and event.status == "ok"
                and getattr(self._group.everyone.get(event.actor_id), "contract", None) is contract
                for event in trace.events
            )
            found += violations(contract, trace, completed=completed and answered, actors=actors)
        return tuple(dict.fromkeys(found))


class _StuckPatternCheck:
    """A pattern has no deadline, but may not sit for longer than a turn with nothing asked."""

    def __init__(self, root: Turn) -> None:
        self._root = root
        self._steps, self._since = -1, 0.0
        self._timer = root.run.clock.loop.call_later(_STUCK_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        root, clock = self._root, self._root.run.clock
        if root.is_waiting or len(root.run.journal.ended) != self._steps:
            self._steps, self._since = len(root.run.journal.ended), clock.time()
        elif clock.time() - self._since > root.info.timeout + root.info.limits.grace:
            reason = f"its pattern did nothing for {root.info.timeout:g} s (turn_timeout)"
            root.finish(Failure(reason, "TIMEOUT", root.info.actor))
        self._timer = clock.loop.call_later(_STUCK_CHECK_SECONDS, self._check)

    def stop(self) -> None:
        self._timer.cancel()


def _call_for(root: Turn, effect: Effect) -> ToolCall | None:
    """How to repeat an effect that the replay never came to, if its member still has the tool."""
    run = root.run.info
    agent = run.group.everyone.get(effect.event.actor_id)
    tool = run.tools_of(agent).get(effect.call.name) if agent else None
    if tool is None:
        return None
    context = Context(root.info, None, effect.key)
    return ToolCall(root.info, context, tool, effect.arguments, effect.key)


def _unwanted(request: Event, now: float) -> Event:
    failure = Failure("its answer was no longer wanted", "CANCELLED")
    details = failure_payload(failure, request.target_agent_id or "")
    return reply_to(request, (request.event_id,), {"request_id": request.event_id, **details}, now)
