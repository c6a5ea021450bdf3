"""Recorded steps. Whatever could differ between two runs of the same code is one.

Two rules are written here and nowhere else: take a step's result from the journal, or else do it
and record it; and take a person's answer from the journal, or else wait for it.
"""

import copy
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from covey._runtime.definitions.digests import digest
from covey._runtime.definitions.result import Pending
from covey._runtime.engine.fork_state import names_read_by
from covey._runtime.engine.turn import POSITION, Turn
from covey._runtime.journal.entries import Decided, Resolved, StepResult
from covey._runtime.storage.operations import Operation
from covey._trace.graph import Event, EventKind

T = TypeVar("T")
E = TypeVar("E", bound=StepResult)


class Step:
    """The caller's next step. Making one takes the caller's place in the run, so make it once.

    Its key is made of its turn, the step before it in the same asyncio task, its name, its
    arguments, and how often those have come up. It never counts positions across tasks, whose
    order differs on replay. Stored runs hold the keys, so a step's name must never change.

    Args:
        turn: Whose step it is.
        name: What kind of step it is.
        arguments: What tells it from others of its kind, as text.
        has_event: Whether it adds an event to the trace, and so needs an `event_id`.

    Raises:
        Failure: The turn is over.
        Suspended: The caller's branch waits for a person.
    """

    __slots__ = ("after", "branch", "event_id", "key", "turn")

    def __init__(self, turn: Turn, name: str, arguments: str = "", has_event: bool = False) -> None:
        self.turn = turn
        self.branch = turn.enter()
        # The events that this step depends on.
        self.after = self.branch.frontier
        _, previous_key, event_id = POSITION.get()
        occurrences = turn.occurrences
        key = digest(f"{turn.info.key}|{previous_key}|{name}|{arguments}")
        count = occurrences[key] = occurrences.get(key, 0) + 1
        self.key = key = key if count == 1 else f"{key}+{count}"
        if has_event:
            # The id leaves out the arguments, so that it stays the same if earlier results change.
            place, journal = f"{turn.info.event_id}|{event_id}|{name}", turn.run.journal
            recorded: Any = journal.begun.get(key) or journal.ended.get(key)
            while True:
                count = occurrences[place] = occurrences.get(place, 0) + 1
                event_id = recorded.event.event_id if recorded else digest(f"{place}|{count}", 6)
                if recorded or event_id not in journal.events:
                    break
        self.event_id = event_id
        POSITION.set((self.branch, key, event_id))

    def part(self, suffix: str) -> "Step":
        """A further thing to record at this place, such as the winner of a race."""
        part = copy.copy(self)
        part.key += suffix
        return part

    def recorded(self) -> StepResult | None:
        """What the step came to, if that is in the journal."""
        return self.turn.run.journal.ended.get(self.key)

    def inherit(self) -> "Step":
        """In a fork, take over the parent's decision at this step, if it still holds."""
        if fork := self.turn.run.fork:
            fork.keep_decision(self.key)
        return self

    def remember(self, make: Callable[[], E]) -> E:
        """The recorded entry, or else the one that `make` gives, which the next commit stores."""
        entry = self.recorded()
        if entry is None:
            self.turn.run.recorder.add(entry := make())
        return cast(E, entry)

    async def perform(self, work: Callable[..., Awaitable[E]], *arguments: Any) -> E:
        """The recorded entry, or else the one that `work` comes to, once that is in the store."""
        recorder = self.turn.run.recorder
        entry: Any = recorder.journal.ended.get(self.key)
        if entry is None:
            entry = await work(*arguments)
            if entry.key not in recorder.journal.ended:  # or `work` has committed it itself
                recorder.add(entry)
                await recorder.commit()
        return entry  # type: ignore[no-any-return]

    async def read(self, query: Operation[T], as_data: Callable[[T], Any]) -> Any:
        """What `query` gave when this step was first made, as plain data."""
        run, names = self.turn.run, names_read_by(query)
        found: Any = None
        if self.recorded():
            pass
        elif run.fork is None:
            found = await run.recorder.read(query)
        else:
            run.fork.copies.note_read(self.key, names)
            on_copies, translate_back = await run.fork.copies.redirect(query)
            found = translate_back(await run.recorder.read(on_copies))
        return self.remember(lambda: Decided(self.key, self.after, as_data(found), names)).value

    async def commit(
        self, operation: Operation[T], record: Callable[[T], E], refused: str = ""
    ) -> E:
        """The recorded entry, or else apply `operation` and record its result, both or neither.

        `record` may put a refusal under the step's key with the suffix `refused`.
        """
        entry = self.recorded() or self.turn.run.journal.ended.get(self.key + refused)
        if entry is None and (fork := self.turn.run.fork):
            on_copies, translate_back = await fork.copies.redirect(operation)
            return await self.turn.run.recorder.commit(
                on_copies, lambda got: record(translate_back(got))
            )
        return cast(E, entry or await self.turn.run.recorder.commit(operation, record))

    def event(self, kind: EventKind, payload: Any, target: str | None = None) -> Event:
        """This step's event, starting now."""
        actor, now = self.turn.info.actor, self.turn.run.clock.wall_time()
        return Event(self.event_id, kind, actor, target, self.after, None, payload, now)

    def returns(self, event: Event) -> None:
        """Later steps of this branch depend on `event`."""
        self.branch.returned(event, event.depends_on)

    def wait_for_person(
        self, request: Pending, still_needed: Callable[[], bool] | None = None
    ) -> Resolved:
        """A person's answer to `request`. Until there is one, the branch is suspended.

        An approval that has waited for its `approval_timeout` is denied.

        Args:
            request: Its id must be the same on every replay, and fit no other question.
            still_needed: Tells, once all other branches have stopped, whether their work has made
                the question needless. The run is then replayed, and nobody is asked.

        Raises:
            Suspended: There is no answer yet.
        """
        run = self.turn.run
        if run.fork is not None:  # an effect's request names its run, so it is never kept
            run.fork.keep_answer(request.id)
        answer = run.journal.answers.get(request.id)
        timeout = self.turn.info.limits.approval_timeout
        if answer is None and timeout is not None and request.kind == "approval":
            request = replace(request, expires=self._first_asked(request) + timeout)
            if request.has_expired(run.clock.wall_time()):
                answer = Resolved(request.id, False, expired=True, at=request.expires)
                run.recorder.add(answer)
        if answer is None:
            run.pending[request.id] = request
            if still_needed is not None:
                run.still_needed[request.id] = still_needed
            raise self.branch.suspend()
        return answer

    def _first_asked(self, request: Pending) -> float:
        """It is kept under the request, which several steps may come to."""
        asked, now = self.part(""), self.turn.run.clock.wall_time()
        asked.key = f"asked {request.id}"
        return float(asked.remember(lambda: Decided(asked.key, self.after, now)).value)
