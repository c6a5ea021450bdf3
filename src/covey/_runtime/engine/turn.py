"""A turn: one member working on one message, under a deadline that it cannot get around."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from covey._detectors.monitor import Liveness
from covey._errors import Failure, UsageError, describe
from covey._runtime.definitions.events import Listener, without_text
from covey._runtime.definitions.group import GroupSpec
from covey._runtime.definitions.limits import Limits
from covey._runtime.definitions.member import MemberSpec, Respond
from covey._runtime.definitions.messages import Cut, Message
from covey._runtime.definitions.result import Action, Response
from covey._runtime.definitions.turn import TurnInfo, TurnOptions
from covey._runtime.engine.deadlines import TurnDeadline
from covey._runtime.engine.heartbeat import Heartbeat
from covey._runtime.engine.recorder import Suspended
from covey._runtime.engine.run_state import RunState
from covey._runtime.engine.slots import Slots
from covey._runtime.executor import MemberCall
from covey._trace.graph import Event

_log = logging.getLogger("covey")
_default_liveness = functools.cache(Liveness)


class GroupScope:
    """One group at work on one message, and the limits that hold inside it."""

    def __init__(
        self, group: GroupSpec, message: str, turn: Turn, outer: GroupScope | None
    ) -> None:
        self.group = group
        self.message = message
        self.turn = turn
        # The answers so far, if the group has observers to show them to.
        self.replies: list[Response] = []
        self.limits: Limits = outer.limits if outer else group.limits
        inherits_liveness = outer is not None and group.liveness is None
        self.liveness: Liveness | bool | None = (
            outer.liveness if outer and inherits_liveness else group.liveness
        )
        # The scopes whose limits apply here, innermost first, each with the name of its budget in
        # the journal. The whole run's is "".
        self.bounds: tuple[tuple[str, GroupScope], ...] = outer.bounds if outer else ()
        self.slots: tuple[Slots, ...] = outer.slots if outer else ()
        if outer is None or group.has_own_limits:
            self.limits = group.limits
            self.bounds = ((group.name if outer else "", self), *self.bounds)
            self.slots = (Slots(group.limits.max_concurrency), *self.slots)
        self.budgets = tuple(budget for budget, _ in self.bounds if budget)

    def abort(self, message: str, code: str, agent: str | None = None) -> Failure:
        """End this group's work now. Nothing inside it can catch that and carry on."""
        failure = Failure(message, code, agent)
        self.turn.finish(failure)
        return failure

    def liveness_for(self, agent: MemberSpec, watch: bool) -> Liveness | None:
        """How to watch a member. A group is not watched as a whole: its own members are."""
        if self.liveness is False or not (self.liveness or watch or agent.is_remote):
            return None
        if isinstance(agent, GroupSpec):
            return None
        return self.liveness if isinstance(self.liveness, Liveness) else _default_liveness()


class FailedAsk(NamedTuple):
    task: str
    member: str
    message: str


class Branch:
    """A line of work within a turn. Each awaitable given to `gather` or `race` gets its own."""

    __slots__ = ("closed", "counts", "failed", "frontier", "path", "suspended", "turn")

    def __init__(self, turn: Turn, frontier: tuple[str, ...], path: str = "") -> None:
        self.turn = turn
        self.path = path
        # The latest events that have returned here. The next one depends on them.
        self.frontier = frontier
        # The asks that failed here and have not been made good.
        self.failed: tuple[FailedAsk, ...] = ()
        self.counts: dict[str, int] = {}
        # After either of these, new calls are refused. A suspended turn's result is dropped too.
        self.closed = False
        self.suspended = False

    def returned(self, event: Event, replaces: Sequence[str]) -> None:
        if self.frontier == replaces:
            self.frontier = (event.event_id,)
        else:
            self.frontier = (*(e for e in self.frontier if e not in replaces), event.event_id)

    def count(self, name: str) -> int:
        """How often this has been asked of this branch, counting from 1."""
        self.counts[name] = count = self.counts.get(name, 0) + 1
        return count

    def suspend(self) -> Suspended:
        self.suspended = True
        return Suspended()


# The branch that this asyncio task works in, and the key and the event id of its previous step.
POSITION: contextvars.ContextVar[tuple[Branch, str, str]] = contextvars.ContextVar("position")


class _CallUnderWay:
    """What a turn waits for, and for how long that may be silent. Its start and end are beats."""

    __slots__ = ("silence", "turn", "what")

    def __init__(self, turn: Turn, what: str, silence: float | None) -> None:
        self.turn, self.what, self.silence = turn, what, silence

    def __enter__(self) -> None:
        self.turn.calls.append(self)
        if self.turn.heartbeat is not None:
            self.turn.beat()

    def __exit__(self, *_: object) -> None:
        self.turn.calls.remove(self)
        if self.turn.heartbeat is not None:
            self.turn.beat()


class Turn:
    """The live side of a turn. What was fixed when it began is in `info`.

    A turn ends once, in `finish`. From then on, every call that it or a turn under it makes
    through a `Context` is refused, whatever its code does with its cancellation.

    Attributes:
        outcome: Once it is `over`: its value, a `Failure`, or `Suspended`.
        action: The call to an `ends_turn` tool with which it has answered.
        transcript: Its model's tool calls and their results, for the conversation's history.
        last_reply: The text of its model's latest reply, which has been streamed.
        follows: Failed tasks that this one may be a rewording of.
        delegated: The task that each of its model's delegations became.
        occurrences: How often each step's key has come up.
        raced: While a race is open, the path and the key of each ask and side effect begun.
        listener: Who hears what happens in it.
        withheld: Whether what is said in it is kept from the customer: it is private, or a draft
            that an output guardrail has yet to check.
        in_guardrail: Whether its guardrails are at work, whose asks are all private.
        cut: Where its member wants its history to begin from now on.
    """

    # Most turns set none of these, and a default on the class costs nothing to make.
    over = False
    withheld = False
    in_guardrail = False
    cut: Cut | None = None
    outcome: Any = None
    action: Action | None = None
    transcript: tuple[Message, ...] = ()
    last_reply: str | None = None
    follows: Sequence[str] = ()
    delegated: dict[str, str] | None = None
    raced: list[tuple[str, str]] | None = None
    task: asyncio.Task[None] | None = None
    heartbeat: Heartbeat | None = None
    _slots: tuple[Slots, ...] = ()
    _ended: asyncio.Future[None] | None = None

    def __init__(
        self,
        run: RunState,
        parent: Turn | None,
        agent: MemberSpec,
        message: str,
        options: TurnOptions,
        key: str = "",
        event_id: str = "start",
        task: str = "",
    ) -> None:
        self.run = run
        self.parent = parent
        self.branch = Branch(self, (event_id,))
        self.children: dict[Turn, None] = {}
        self.calls: list[_CallUnderWay] = []
        self.occurrences: dict[str, int] = {}
        if parent is None:
            assert isinstance(agent, GroupSpec)
            scope = outer = GroupScope(agent, message, self, None)
            actor = f"{agent.name} (group)" if agent.name in agent.everyone else agent.name
        else:
            scope = outer = parent.scope
            if isinstance(agent, GroupSpec):
                scope = GroupScope(agent, message, self, outer)
            actor = agent.name
        self.scope: GroupScope = scope
        self.listener: Listener | None = parent.listener if parent else run.listener
        private = options.private or (parent is not None and parent.info.private)
        if private:
            self.listener, self.withheld = None, True
        elif parent is not None and parent.withheld:
            self.withheld = True
        elif scope.turn is self and scope.group.output_guardrails:
            self.listener, self.withheld = self.listener and without_text(self.listener), True
        self.info: TurnInfo = TurnInfo(
            run.info,
            agent,
            actor,
            message,
            options,
            key,
            event_id,
            task,
            (*parent.info.lineage, (task, key)) if parent else (),
            parent.info.actor if parent else None,
            parent is not None and outer.turn is not parent,
            scope.group,
            message if private else scope.message,
            scope.limits,
            options.timeout or outer.limits.turn_timeout,
            outer.liveness_for(agent, options.watch),
            private,
        )
        # The outermost pattern has no deadline: its time is that of all the turns under it.
        self.deadline = TurnDeadline(run.clock, self.info.timeout if parent else math.inf)

    def take_message(self, text: str) -> None:
        """In a group's own turn: all that follows is to see `text` as the group's message."""
        run = self.info.run
        if self.parent is None:
            run = self.run.info = replace(run, message=text)
        self.scope.message = text
        self.info = replace(self.info, run=run, message=text, group_message=text)

    def enter(self) -> Branch:
        """The branch in which the caller works. Every call through a `Context` starts here.

        Raises:
            Failure: The turn is over, or the branch has lost a race.
            Suspended: The branch waits for a person.
        """
        position = POSITION.get(None)
        if position is None or position[0].turn is not self:
            raise UsageError(
                f"This Context belongs to {self.info.actor}'s turn. "
                "Use the one that was passed to the running function."
            )
        branch = position[0]
        if self.deadline.has_passed():
            self._expire()
        if self.over or branch.closed:
            raise Failure("its turn is over, so the call was refused", "FENCED", self.info.actor)
        if branch.suspended:
            raise Suspended
        return branch

    async def play(self, respond: Respond) -> None:
        """Run the member until the turn is over."""
        parent = self.parent
        if parent is not None:
            parent.add_child(self)
        try:
            if parent is not None:
                slots = parent.scope.slots
                if len(slots) == 1 and slots[0].take_now():
                    self._slots = slots
                else:
                    await self.take_slots(slots)
                self.deadline.resume()
                if self.info.liveness is not None and not self.over:
                    self._watch(self.info.liveness)
            if not self.over and (task := self.run.start(self._work(respond))):
                await self._wait_for(task)
        finally:
            if not self.over:
                self.finish(Failure("it was cancelled", "CANCELLED", self.info.actor))
            if parent is not None:
                parent.remove_child(self)
        if parent is not None and parent.parent is not None and not parent.children:
            await parent.take_slots(parent.parent.scope.slots)

    async def _wait_for(self, task: asyncio.Task[None]) -> None:
        """Until the turn is over, which may be long before its task has stopped."""
        if self.over:
            task.cancel()
            return
        self.task = task
        self._ended = self.run.clock.loop.create_future()
        self.deadline.call_on_expiry(self._expire)
        await self._ended

    async def _work(self, respond: Respond) -> None:
        run, info = self.run, self.info
        POSITION.set((self.branch, "", ""))
        try:
            call = MemberCall(info, run.make_context(info, self), respond)
            outcome = await run.work.under(self.deadline, run.executor.run_member(call))
            if isinstance(outcome, BaseException):
                raise outcome
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except Failure as failure:
            outcome = failure
        except BaseException as error:
            if not (self.over or self.branch.suspended):
                _log.debug("%s raised", info.actor, exc_info=error)
            code = "PATTERN_ERROR" if info.is_pattern else "MEMBER_ERROR"
            outcome = Failure(describe(error), code, info.actor)
            outcome.__cause__ = error
        self.task = None
        if self.deadline.has_passed():
            self._expire()
        self.finish(Suspended() if self.branch.suspended else outcome)

    def finish(self, outcome: Any) -> None:
        """End the turn, and every turn under it, unless it has ended already."""
        if self.over:
            return
        self.over = True
        self.outcome = outcome
        self.deadline.close()
        if self.heartbeat is not None:
            self.heartbeat.stop()
        self._give_back_slots()
        if self.task is not None:
            self.task.cancel()
        for child in list(self.children) if self.children else ():
            suspended = isinstance(outcome, Suspended)
            child.finish(outcome if suspended else Failure("it was cancelled", "CANCELLED"))
        if self._ended is not None and not self._ended.done():
            self._ended.set_result(None)

    def _expire(self) -> None:
        self._give_up(f"timed out after {self.info.timeout:g} s", "TIMEOUT")

    def _give_up(self, reason: str, code: str) -> None:
        doing = f", while waiting for {self.calls[-1].what}" if self.calls else ""
        self.finish(Failure(reason + doing, code, self.info.actor))

    # Signs of life

    def _watch(self, liveness: Liveness) -> None:
        def allowed_silence() -> float:
            if self.children:
                return math.inf
            # A remote member can be probed, so its silence has no excuse.
            calls = () if self.info.agent.is_remote else self.calls
            return max((call.silence or liveness.patience for call in calls), default=0)

        def on_gone(silence: float) -> None:
            reason = f"it is taken to be gone: no sign of life for {silence:.0f} s"
            self._give_up(reason, "SUSPECTED")

        self.heartbeat = Heartbeat(
            self.info, liveness, self.run.clock, self.run.executor, allowed_silence, on_gone
        )

    def beat(self) -> None:
        if self.heartbeat is not None and not self.over:
            self.heartbeat.beat()

    def waiting_for(self, what: str, silence: float | None) -> _CallUnderWay:
        """Use `with` this around a call, which may be silent for that many seconds."""
        return _CallUnderWay(self, what, silence)

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for a member or a call."""
        return bool(self.children or self.calls)

    # Asking others

    def add_child(self, child: Turn) -> None:
        """A member that waits for others frees its slot, or they might never get one.

        Its clock stops too, so that it outlives their deadlines and hears how they ended. Only a
        deadline that the asker gave with `timeout=` is for the whole turn.
        """
        self.children[child] = None
        if self.parent is not None and len(self.children) == 1:
            self._give_back_slots()
            if self.info.options.timeout is None:
                self.deadline.pause()

    def remove_child(self, child: Turn) -> None:
        del self.children[child]
        if self.parent is not None:
            self.beat()
            if not self.children and self.info.options.timeout is None:
                self.deadline.resume()

    async def take_slots(self, slots: tuple[Slots, ...]) -> None:
        for slot in slots:
            if not slot.take_now():
                await slot.wait()
            if self.over or self.children or slot in self._slots:
                slot.give_back()
                return
            self._slots += (slot,)

    def _give_back_slots(self) -> None:
        for slot in self._slots:
            slot.give_back()
        self._slots = ()
