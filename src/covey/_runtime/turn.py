"""A turn: one member working on one message, under a deadline that it cannot get around."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from covey._errors import Failure, UsageError, describe
from covey._runtime.entries import Lineage
from covey._runtime.limits import Limits, Slots
from covey._runtime.member import Participant
from covey._runtime.messages import Message
from covey._runtime.pulse import Pulse
from covey._runtime.result import Action, Response
from covey._runtime.team import Team
from covey._runtime.tool import Tool
from covey._runtime.watchdog import SPENDING, abandonable
from covey._trace.graph import Event

if TYPE_CHECKING:
    from covey._detectors.monitor import Liveness
    from covey._runtime.context import Context
    from covey._runtime.run import Run

_log = logging.getLogger("covey")

NO_TOOLS: Mapping[str, Tool[Any]] = {}


class Suspended(BaseException):
    """Unwinds a run that must wait for a person. Swallowing it gains nothing: see `Branch`."""


# Copying a hash is quicker than setting one up.
_EMPTY_HASHES = {size: blake2b(digest_size=size) for size in range(1, 17)}


def digest(text: str, size: int = 8) -> str:
    state = _EMPTY_HASHES[size].copy()
    state.update(text.encode())
    return state.hexdigest()


class Scene:
    """One group at work on one message."""

    def __init__(self, team: Team, message: str, turn: Turn, outer: Scene | None) -> None:
        self.team = team
        self.message = message
        self.turn = turn
        self.replies: list[Response] = []
        self.limits: Limits = team.limits if outer is None or team._has_own_limits else outer.limits
        inherited = outer is not None and team.liveness is None
        self.liveness: Liveness | bool | None = (
            outer.liveness if outer and inherited else team.liveness
        )
        # The scenes whose limits apply here, innermost first. The whole run's budget is "".
        self.bounds: tuple[tuple[str, Scene], ...] = outer.bounds if outer else ()
        self.slots: tuple[Slots, ...] = outer.slots if outer else ()
        if outer is None or team._has_own_limits:
            self.bounds = ((team.name if outer else "", self), *self.bounds)
            self.slots = (Slots(team.limits.max_concurrency), *self.slots)
        self.budgets = tuple(budget for budget, _ in self.bounds if budget)

    def abort(self, message: str, code: str, agent: str | None = None) -> Failure:
        """End this group's work now. Nothing inside it can catch that and carry on."""
        failure = Failure(message, code, agent)
        self.turn.finish(failure)
        return failure


class Branch:
    """A line of work within a turn. Each awaitable given to `gather` or `race` gets its own."""

    __slots__ = ("closed", "counts", "failed_tasks", "frontier", "path", "turn", "waiting")

    def __init__(self, turn: Turn, frontier: tuple[str, ...], path: str = "") -> None:
        self.turn = turn
        self.path = path
        # The latest events that have returned here. The next one depends on them.
        self.frontier = frontier
        # Task, member and message of each ask that failed and has not been made good.
        self.failed_tasks: tuple[tuple[str, str, str], ...] = ()
        self.counts: dict[str, int] = {}
        self.closed = False
        # Once set, new calls are refused and the turn's result is dropped.
        self.waiting = False

    def returned(self, event: Event, replaces: Sequence[str]) -> None:
        if self.frontier == replaces:
            self.frontier = (event.event_id,)
        else:
            self.frontier = (*(e for e in self.frontier if e not in replaces), event.event_id)

    def count(self, name: str) -> int:
        self.counts[name] = count = self.counts.get(name, 0) + 1
        return count

    def suspend(self) -> Suspended:
        self.waiting = True
        return Suspended()


# The branch that this asyncio task works in, and the key and event id of its previous step.
PLACE: contextvars.ContextVar[tuple[Branch, str, str]] = contextvars.ContextVar("place")


class _Wait:
    __slots__ = ("turn",)

    def __init__(self, turn: Turn, what: str, allowance: float | None) -> None:
        self.turn = turn
        turn.doing = what
        if turn.pulse is not None:
            turn.pulse.beat()
            turn.pulse.allow(self, allowance or turn.pulse.patience)

    def __enter__(self) -> None:
        self.turn.calls_open += 1

    def __exit__(self, *_: object) -> None:
        turn = self.turn
        turn.doing = ""
        turn.calls_open -= 1
        if turn.pulse is not None:
            turn.pulse.release(self)
            turn.pulse.beat()


class Turn:
    # Most turns need none of these, and a class-level default costs nothing to make.
    lent: Mapping[str, Tool[Any]] = NO_TOOLS
    own_tools = True
    instructions = ""
    seen: Sequence[Response] = ()
    action: Action | None = None
    work: Sequence[Message] = ()
    # Failed tasks that this one may be a rewording of.
    follows: Sequence[str] = ()
    # The task that each of a model's delegations became, so that a repeat is another attempt.
    delegated: Mapping[str, str] = {}
    doing = ""
    calls_open = 0
    hard_timeout: float | None = None
    liveness: Liveness | None = None
    pulse: Pulse | None = None
    deadline = math.inf
    over = False
    outcome: Any = None
    _timer: asyncio.TimerHandle | None = None
    _task: asyncio.Task[None] | None = None
    _done: asyncio.Future[None] | None = None
    _time_left = math.inf
    _held: tuple[Slots, ...] = ()
    _asks_open = 0

    def __init__(
        self,
        run: Run,
        agent: Participant,
        message: str,
        key: str,
        event_id: str,
        task: str = "",
        parent: Turn | None = None,
    ) -> None:
        self.run = run
        self.agent = agent
        self.actor = agent.name
        self.message = message
        self.key = key
        self.event_id = event_id
        self.task = task
        self.parent = parent
        self.lineage: Lineage = (*parent.lineage, (task, key)) if parent is not None else ()
        self.output = agent._output
        self.branch = Branch(self, (event_id,))
        self.children: dict[Turn, None] = {}
        self.occurrences: dict[str, int] = {}
        outer = parent.scene if parent else None
        if isinstance(agent, Team):
            self.scene: Scene = Scene(agent, message, self, outer)
        elif outer is not None:
            self.scene = outer

    @property
    def timeout(self) -> float:
        return self.hard_timeout or (self.parent or self).scene.limits.turn_timeout

    def enter(self) -> Branch:
        """The branch in which the caller works, if it is still allowed to."""
        place = PLACE.get(None)
        if place is None or place[0].turn is not self:
            raise UsageError(
                f"This Context belongs to {self.actor}'s turn. "
                "Use the one that was passed to the running function."
            )
        branch = place[0]
        if self.deadline != math.inf and self.run.loop.time() > self.deadline:
            self._expire()
        if self.over or branch.closed:
            raise Failure("its turn is over, so the call was refused", "FENCED", self.actor)
        if branch.waiting:
            raise Suspended
        return branch

    def waiting_for(self, what: str, allowance: float | None) -> _Wait:
        """Marks a call under way, which may be silent for `allowance`. Its end is a heartbeat."""
        return _Wait(self, what, allowance)

    def step(self, name: str, arguments: str = "", *, event: bool = False) -> tuple[str, str]:
        """The journal key of the caller's next step and, if it makes an event, that event's id.

        The key never counts positions across tasks, whose order differs on replay. The id leaves
        out the arguments, which can hold earlier results.
        """
        branch, previous_key, event_id = PLACE.get()
        occurrences = self.occurrences
        key = digest(f"{self.key}|{previous_key}|{name}|{arguments}")
        count = occurrences[key] = occurrences.get(key, 0) + 1
        if count > 1:
            key = f"{key}+{count}"
        if event:
            place = f"{self.event_id}|{event_id}|{name}"
            journal = self.run.journal
            recorded = journal.begun.get(key) or journal.ended.get(key)
            while True:
                count = occurrences[place] = occurrences.get(place, 0) + 1
                event_id = digest(f"{place}|{count}", 6)
                if recorded is not None:
                    event_id = recorded.event.event_id  # type: ignore[union-attr]
                    break
                if event_id not in journal.events:
                    break
        PLACE.set((branch, key, event_id))
        return key, event_id

    async def play(self, ctx: Context) -> None:
        """Run the member until `outcome` is set: to its value, a `Failure` or `Suspended`."""
        run, parent = self.run, self.parent
        by_member = parent is not None and parent.parent is not None
        try:
            if parent is not None:
                parent.children[self] = None
                if by_member:
                    parent._pause()
                slots = parent.scene.slots
                if len(slots) == 1 and slots[0].take_now():
                    self._held = slots
                else:
                    await self._take_slots(slots)
                self.deadline = run.loop.time() + self.timeout
                if self.liveness is not None and not self.over:
                    self.pulse = Pulse(self, self.liveness)
            if not self.over and (task := run.start(self._work(ctx))):
                await self._wait_for(task)
        finally:
            if not self.over:
                self.finish(Failure("it was cancelled", "CANCELLED", self.actor))
            if parent is not None:
                del parent.children[self]
                if by_member:
                    parent._unpause()
        if parent is not None and parent.parent is not None and not parent.children:
            await parent._take_slots(parent.parent.scene.slots)

    async def _wait_for(self, task: asyncio.Task[None]) -> None:
        if self.over:
            task.cancel()
            return
        self._task = task
        self._done = self.run.loop.create_future()
        self._set_timer()
        await self._done

    async def _work(self, ctx: Context) -> None:
        PLACE.set((self.branch, "", ""))
        SPENDING.set(self)
        self.run.live[self] = None
        try:
            outcome = await abandonable(self.run.world.run_member(ctx, self.message), self)
            if isinstance(outcome, BaseException):
                raise outcome
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except Failure as failure:
            outcome = failure
        except BaseException as error:
            if not (self.over or self.branch.waiting):
                _log.debug("%s raised", self.actor, exc_info=error)
            code = "PATTERN_ERROR" if isinstance(self.agent, Team) else "MEMBER_ERROR"
            outcome = Failure(describe(error), code, self.actor)
            outcome.__cause__ = error
        finally:
            del self.run.live[self]
        self._task = None
        if self.run.loop.time() > self.deadline:
            self._expire()
        self.finish(Suspended() if self.branch.waiting else outcome)

    def finish(self, outcome: Any) -> None:
        """Settle the turn, once. Whatever it or the turns under it do after this is refused."""
        if self.over:
            return
        self.over = True
        self.outcome = outcome
        if self._timer is not None:
            self._timer.cancel()
        if self.pulse is not None:
            self.pulse.stop()
        self._give_back_slots()
        if self._task is not None:
            self._task.cancel()
        for child in list(self.children) if self.children else ():
            suspended = isinstance(outcome, Suspended)
            child.finish(outcome if suspended else Failure("it was cancelled", "CANCELLED"))
        if self._done is not None and not self._done.done():
            self._done.set_result(None)

    def _set_timer(self) -> None:
        """A turn needs one only once it has had to wait."""
        if self._done is not None and self.deadline != math.inf and not self.over:
            self._timer = self.run.loop.call_at(self.deadline, self._expire)

    def _expire(self) -> None:
        doing = f", while waiting for {self.doing}" if self.doing else ""
        self.finish(Failure(f"timed out after {self.timeout:g} s{doing}", "TIMEOUT", self.actor))

    def _pause(self) -> None:
        """A turn that waits for other members frees its slot, or they might never get one.

        Its clock stops too, so that it outlives their deadlines and hears how they ended.
        """
        self._asks_open += 1
        if self._asks_open == 1:
            self._give_back_slots()
            if self.hard_timeout is None:
                if self._timer is not None:
                    self._timer.cancel()
                self._time_left = self.deadline - self.run.loop.time()
                self.deadline = math.inf

    def _unpause(self) -> None:
        self._asks_open -= 1
        if self.pulse is not None:
            self.pulse.beat()
        if self._asks_open == 0 and self.hard_timeout is None:
            self.deadline = self.run.loop.time() + self._time_left
            self._set_timer()

    async def _take_slots(self, slots: tuple[Slots, ...]) -> None:
        for slot in slots:
            if not slot.take_now():
                await slot.wait()
            if self.over or self._asks_open or slot in self._held:
                slot.give_back()
                return
            self._held += (slot,)

    def _give_back_slots(self) -> None:
        for slot in self._held:
            slot.give_back()
        self._held = ()
