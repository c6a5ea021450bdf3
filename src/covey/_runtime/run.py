"""One drive of one run: from wherever its journal ends to completed, failed or waiting."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from covey import _clock
from covey._checks.contract import Scope, Violation, violations
from covey._errors import Failure
from covey._runtime import history, records, stream
from covey._runtime.asking import failure_payload, stored_output
from covey._runtime.codec import as_text
from covey._runtime.context import Context
from covey._runtime.effects import Effects, spell
from covey._runtime.entries import Answered, Asked, Entry, Noted
from covey._runtime.journal import Journal
from covey._runtime.member import Participant
from covey._runtime.reading import typed
from covey._runtime.records import RunRecord
from covey._runtime.result import Outcome, Pending, Problem, Response
from covey._runtime.shared import Operation, Passage, ReadHistory
from covey._runtime.standing import NOTHING, standing_of
from covey._runtime.starting import Starter
from covey._runtime.store import StoreError
from covey._runtime.team import Team
from covey._runtime.tool import Tool
from covey._runtime.turn import Suspended, Turn
from covey._runtime.watchdog import SPENDING, Timed, abandonable, watching
from covey._runtime.world import World
from covey._trace.graph import Event

T = TypeVar("T")

# How often a run looks whether another process has cancelled it.
_CANCEL_POLL_SECONDS = 0.5


class _Allowance:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.over = False


class Run:
    def __init__(
        self,
        team: Team,
        world: World,
        record: RunRecord,
        journal: Journal,
        tools: Mapping[str, Mapping[str, Tool[Any]]],
        deps: Any,
        listener: stream.Listener | None,
    ) -> None:
        self.team = team
        self.world = world
        self.record = record
        self.journal = journal
        self.deps = deps
        self.listener = listener
        self.loop = asyncio.get_running_loop()
        self.start = Starter(self.loop).start
        self.now = _clock.wall_clock()
        self.turns_played = 0
        self.context_for: Callable[..., Context] = Context
        self.effects = Effects(self)
        self.contracts = team._contracts
        self.claiming = {
            tool: asyncio.Lock()
            for contract, _ in self.contracts
            for tool, rule in contract.at_most_once.items()
            if rule.scope != "run"
        }
        self.history: list[Passage] = []
        self.standing = NOTHING
        self.message_in_history = record.conversation is not None and any(
            type(entry) is Answered and entry.event.status == "ok"
            for entry in journal.ended.values()
        )
        self.answers: dict[str, Answered] = {}
        self.pending: dict[str, Pending] = {}
        self.live: dict[Timed, None] = {}
        self.stopped = False
        self._tools = tools
        self._broken: StoreError | None = None
        self._poll: asyncio.TimerHandle | None = None
        self._last_move = 0.0, -1
        self.root = Turn(self, team, record.opening.message, "", "start")
        if team.name in team._everyone:
            self.root.actor = f"{team.name} (group)"

    def tools_of(self, agent: Participant) -> Mapping[str, Tool[Any]]:
        return self._tools.get(agent.name) or agent._tools

    def typed(self, data: Any, typed_by: str | None) -> Any:
        return typed(self.team, data, typed_by)

    def holder(self, scope: Scope) -> str | None:
        """Whose data something of this scope is, unless it is this run's alone."""
        if scope == "conversation" and self.record.conversation is not None:
            return f"conversation:{self.record.conversation}"
        return "store" if scope == "store" else None

    def write(self, entry: Entry | None = None) -> None:
        """Journal `entry`, and all that was added before it."""
        if self._broken:
            raise Suspended
        try:
            if entry is not None:
                self.journal.add(entry)
            self.journal.flush()
        except StoreError as error:
            raise self._halt(error) from None

    async def commit(
        self, operation: Operation[T] | None, record: Callable[[T], Entry], *, synced: bool = False
    ) -> None:
        if self._broken:
            raise Suspended
        try:
            await self.world.commit(operation, self.journal, record, synced=synced)
        except StoreError as error:
            raise self._halt(error) from None

    async def read(self, operation: Operation[T]) -> T:
        try:
            return await self.world.read(operation)
        except StoreError as error:
            raise self._halt(error) from None

    def _halt(self, error: StoreError) -> Suspended:
        """A run that cannot record must not go on, and no member may take that for its failure."""
        self._broken = self._broken or error
        self.root.finish(Suspended())
        return Suspended()

    def stop_if_cancelled(self) -> None:
        try:
            if records.is_cancelled(self.world.store, self.record.number):
                self.record.status = "cancelled"
                self.root.finish(Failure("a person cancelled the run", "CANCELLED"))
        except StoreError as error:
            self._halt(error)

    def _watch_for_cancel(self) -> None:
        self.stop_if_cancelled()
        self._stop_if_stuck()
        self._poll = self.loop.call_later(_CANCEL_POLL_SECONDS, self._watch_for_cancel)

    def _stop_if_stuck(self) -> None:
        """A pattern has no deadline, but may not sit for longer than a turn with nothing asked."""
        root, now, steps = self.root, self.loop.time(), len(self.journal.ended)
        if root.children or root.calls_open or steps != self._last_move[1]:
            self._last_move = now, steps
        elif now - self._last_move[0] > root.timeout + self.team.limits.grace:
            reason = f"its pattern did nothing for {root.timeout:g} s (turn_timeout)"
            root.finish(Failure(reason, "TIMEOUT", root.actor))

    async def within(self, seconds: float, body: Coroutine[Any, Any, T], what: str) -> T:
        """Await `body` under a deadline that holds even if it will not be cancelled."""
        allowance = _Allowance(self.loop.time() + seconds)

        async def work() -> tuple[Any, BaseException | None]:
            SPENDING.set(allowance)
            self.live[allowance] = None
            try:
                return await abandonable(body, allowance), None
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                return None, error
            finally:
                del self.live[allowance]

        task = self.loop.create_task(work())
        try:
            await _clock.until_done(task, seconds)
        finally:
            allowance.over = True
            task.cancel()
        if not task.done() or self.loop.time() > allowance.deadline:
            raise Failure(f"{what} timed out after {seconds:g} s", "TIMEOUT")
        value: T
        value, error = task.result()
        if error is not None:
            raise error
        return value

    async def drive(self) -> Outcome:
        record, root = self.record, self.root
        self.standing = await standing_of(self)
        if "start" not in self.journal.ended:
            payload = {"message": record.opening.message}
            event = Event("start", "message", root.actor, payload=payload, started=self.now())
            self.journal.add(Noted("start", event))
        if record.conversation is not None:
            windows = [agent._max_messages or 0 for agent in self.team._everyone.values()]
            window = max(*windows, *(inner.limits.max_messages for inner in self.team._teams()))
            until = record.opening.history_until
            self.history = await self.world.read(
                ReadHistory(self.team.name, record.conversation, until, window)
            )
        real = not _clock.is_virtual()
        if real:
            self._poll = self.loop.call_later(_CANCEL_POLL_SECONDS, self._watch_for_cancel)
        try:
            with watching(self.live) if real else contextlib.nullcontext():
                await root.play(Context(root))
                return await self._conclude()
        except Suspended:
            assert self._broken is not None
            raise self._broken from None
        finally:
            self.stopped = True
            self.effects.hurry(list(self.effects.all.values()), 0)
            if self._poll is not None:
                self._poll.cancel()

    async def _conclude(self) -> Outcome:
        root = self.root
        self.write()
        suspended = isinstance(root.outcome, Suspended)
        if self.effects.all:
            if not suspended:
                self.effects.hurry(list(self.effects.all.values()), self.team.limits.grace)
            await self.effects.close(repeat=not suspended and self.record.status != "cancelled")
            self.write()
        doubts = self.effects.doubts()
        if suspended or doubts:
            pending = (*doubts, *(self.pending.values() if suspended else ()))
            return Outcome("waiting", pending=pending, violations=self._violations(False))

        answer, data, typed_by = root.outcome, None, None
        if not isinstance(answer, Failure):
            try:
                data, typed_by = stored_output(root, answer)
            except Failure as failure:
                answer = failure
        if isinstance(answer, Failure):
            await self._end(failure_payload(answer, root.actor), None)
            return Outcome("failed", error=Problem.of(answer), violations=self._violations(False))
        own_words = None if isinstance(answer, Response) else as_text(data)
        await self._end({"status": "ok", "output": data}, own_words)
        return Outcome("completed", data, typed_by, violations=self._violations(True))

    async def _end(self, payload: dict[str, Any], own_words: str | None) -> None:
        """Close the graph: answer what was left open, and join every loose end."""
        journal, root = self.journal, self.root
        if "end" in journal.ended:
            return
        for key, asked in journal.begun.items():
            if type(asked) is Asked and key not in journal.ended:
                journal.add(Answered(key, _abandoned(asked.event, self.now())))
        awaited = {earlier for event in journal.events.values() for earlier in event.depends_on}
        ends = tuple(event_id for event_id in journal.events if event_id not in awaited)
        end = Event("end", "message", root.actor, None, ends, None, payload, None, self.now())
        if self.record.conversation is None:
            self.write(Noted("end", end))
            return
        replies = [as_text(a.event.payload["output"]) for a in self.answers.values()]
        if own_words and replies and all(reply in own_words for reply in replies):
            own_words = None
        made = [spell(e.call) for e in self.effects.all.values() if payload["status"] != "ok"]
        await self.commit(history.after_run(root, own_words, made), lambda _: Noted("end", end))

    def _violations(self, completed: bool) -> tuple[Violation, ...]:
        found: list[Violation] = []
        trace = self.journal.trace()
        for contract, actors in self.contracts:
            # A group inside this one owes its required calls only if it was asked and answered.
            answered = actors is None or any(
                event.kind == "agent_result"
                and event.status == "ok"
                and getattr(self.team._everyone.get(event.actor_id), "contract", None) is contract
                for event in trace.events
            )
            found += violations(contract, trace, completed=completed and answered, actors=actors)
        return tuple(dict.fromkeys(found))


def _abandoned(delegation: Event, now: float) -> Event:
    actor = delegation.target_agent_id or ""
    failure = Failure("its answer was no longer wanted", "CANCELLED")
    return Event(
        f"{delegation.event_id}r",
        "agent_result" if delegation.kind == "delegation" else "message",
        actor,
        delegation.actor_id,
        (delegation.event_id,),
        payload={"request_id": delegation.event_id, **failure_payload(failure, actor)},
        ended=now,
    )
