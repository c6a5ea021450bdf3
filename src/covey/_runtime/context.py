"""The one door: everything that could differ between two runs goes through a `Context`."""

from __future__ import annotations

import asyncio
import copy
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NoReturn, TypeVar, overload

from covey._errors import Failure, UsageError, require_number, require_seconds
from covey._runtime import asking, branching, calling, history, state, stream
from covey._runtime.codec import ANY, Misfit, codec_for
from covey._runtime.entries import Decided
from covey._runtime.limits import Limits
from covey._runtime.member import Member, Participant
from covey._runtime.memory import TurnMemory
from covey._runtime.messages import Message
from covey._runtime.result import Pending, Response
from covey._runtime.tool import Tool
from covey._runtime.turn import Turn, digest

T = TypeVar("T")
StateScope = Literal["group", "conversation"]

# A member that is out of time and retries in a tight loop must not starve the others.
_REFUSAL_PAUSE = 0.05


class Context:
    """Given to patterns, agents and tools.

    Patterns and agents are run again when a run is resumed or simulated, so they must get
    everything that could differ from here, and leave I/O to tools. A tool's body is recorded
    whole: it may read the properties and report `progress`, and nothing more.
    """

    __slots__ = ("_key", "_turn")
    _is_covey_context = True

    def __init__(self, turn: Turn, idempotency_key: str | None = None) -> None:
        self._turn = turn
        self._key = idempotency_key

    @property
    def run_id(self) -> str:
        return self._turn.run.record.id

    @property
    def conversation(self) -> str | None:
        return self._turn.run.record.conversation

    @property
    def agent(self) -> str:
        """Whose turn this is. In a pattern, the group's name."""
        return self._turn.agent.name

    @property
    def message(self) -> str:
        """The message that the group was given."""
        return self._turn.scene.message

    @property
    def instructions(self) -> str:
        """What the pattern added to this turn's message, if anything."""
        return self._turn.instructions

    @property
    def history(self) -> list[Message]:
        """What this member may see of what came before its message, oldest first."""
        return history.view(self._turn)

    @property
    def facts(self) -> Mapping[str, Any]:
        """Trusted values that the run was started with."""
        return MappingProxyType(ANY.load(self._turn.run.record.opening.facts))

    @property
    def deps(self) -> Any:
        """The live objects that the run was given. They are not journaled."""
        return self._turn.run.deps

    @property
    def limits(self) -> Limits:
        return self._turn.scene.limits

    @property
    def members(self) -> list[Member]:
        """The group's members, in order, without its observers. A paused one is not `active`."""
        return [member for member in self._everyone() if member.role != "observer"]

    def _everyone(self) -> Sequence[Member]:
        team = self._turn.scene.team
        if not (paused := self._turn.run.standing.paused.get(team.name)):
            return team.members
        members = [copy.copy(member) for member in team.members]
        for member in members:
            member.active = member.active and member.name not in paused
        return members

    @property
    def memory(self) -> TurnMemory:
        """The memory blocks that this member can see."""
        return TurnMemory(self._door())

    @property
    def tools(self) -> list[Tool[Any]]:
        """What this member may call in this turn."""
        return list(calling.tools_of(self._turn).values())

    @property
    def idempotency_key(self) -> str:
        """In a tool: the same for every try at this effect. Pass it on to the service."""
        if self._key is None:
            raise UsageError("Only the Context that a tool is given has an idempotency_key.")
        return self._key

    def _door(self) -> Turn:
        if self._key is not None:
            raise UsageError(
                "A tool is recorded as one call, so it cannot make calls through its Context. "
                "Do that in an agent."
            )
        return self._turn

    async def ask(
        self,
        member: str | Member | Participant,
        message: str | Response,
        *,
        task: str | None = None,
        timeout: float | None = None,
        instructions: str = "",
        tools: Sequence[Tool[Any]] = (),
        seen: Sequence[Response] = (),
        output: Any = None,
        own_tools: bool = True,
        watch: bool = False,
    ) -> Response:
        """Give a member a turn, and return its answer. Raises `Failure`.

        - `task`: asks with one name are attempts at one task, and share its side effects. Left
          out, asking the same member or the same message after a failure is another attempt.
        - `timeout`: a deadline for the whole turn, in place of `Limits.turn_timeout`.
        - `instructions`, `tools`: added to the member's own, for this turn. A `pure` tool lent
          this way is pattern code: it is replayed, and may use its `Context` in full.
        - `seen`: earlier answers to show it.
        - `output`: the type of the answer, in place of the one that the member declares.
        - `own_tools`: if false, it has only the tools lent here, so it can talk but not act.
        - `watch`: fail with the code "SUSPECTED" if it shows no sign of life, even in a group
          that has not asked for `liveness`.
        """
        turn = self._door()
        if turn.over:
            await asyncio.sleep(_REFUSAL_PAUSE)
        if isinstance(message, Response):
            message = message.text
        if not isinstance(message, str):
            raise UsageError(f"A message is text, not {type(message).__name__}.")
        if timeout is not None:
            require_seconds("timeout", timeout)
        found = asking.find_member(turn, member if isinstance(member, str) else member.name)
        codec = None if output is None else codec_for(output)
        return await asking.ask(
            turn, found, message, task, timeout, instructions, tools, seen, codec, own_tools, watch
        )

    @overload
    async def call(self, tool: Tool[T], /, **arguments: Any) -> T: ...
    @overload
    async def call(self, tool: str | Callable[..., Any], /, **arguments: Any) -> Any: ...
    async def call(self, tool: str | Callable[..., Any], /, **arguments: Any) -> Any:
        """Call one of this member's tools, and return its result. Raises `Failure`."""
        turn = self._door()
        if turn.over:
            await asyncio.sleep(_REFUSAL_PAUSE)
        if not isinstance(tool, str | Tool):
            listed = (known for known in self.tools if known.function == tool)
            tool = next(listed, None) or Tool(tool)
        called, data = await calling.call(turn, tool, arguments)
        return called._returns.load(data)

    @overload
    async def gather(self, *branches: Awaitable[T]) -> list[T]: ...
    @overload
    async def gather(self, *branches: Awaitable[T], keep_failures: bool) -> list[T | Failure]: ...
    async def gather(self, *branches: Awaitable[T], keep_failures: bool = False) -> Any:
        """Run branches at once and wait for them all. Results come in the order given.

        The first branch that failed is raised, unless `keep_failures` puts each in its place.
        """
        return await branching.gather(self._door(), branches, keep_failures)

    async def race(self, *branches: Awaitable[T]) -> tuple[int, T]:
        """The index and result of the first branch to succeed. The others are stopped."""
        return await branching.race(self._door(), branches)

    def decide(self, choose: Callable[[], T]) -> T:
        """Record what `choose` returns, as JSON, for a choice that depends on timing."""
        turn = self._door()
        branch = turn.enter()
        key, _ = turn.step("decide")
        entry = turn.run.journal.ended.get(key)
        if not isinstance(entry, Decided):
            try:
                turn.run.journal.add(entry := Decided(key, branch.frontier, ANY.dump(choose())))
            except Misfit as error:
                raise UsageError(f"A decision cannot be stored: {error}") from None
        value: T = ANY.load(entry.value)
        return value

    def now(self) -> float:
        """Seconds since 1970."""
        return self.decide(self._turn.run.now)

    def random(self) -> float:
        """A number from 0 up to 1."""
        return self.decide(self._turn.run.world.random.random)

    def choice(self, options: Sequence[T]) -> T:
        return options[int(self.random() * len(options))]

    async def sleep(self, seconds: float) -> None:
        """Wait. A resumed run waits only for what is left."""
        require_number("seconds", seconds)
        run = self._turn.run
        if self._turn.over:
            await asyncio.sleep(_REFUSAL_PAUSE)
        started = self.now()
        run.write()
        with self._turn.waiting_for("a sleep", math.inf):
            await asyncio.sleep(min(seconds, started + seconds - run.now()))

    async def get_state(
        self, name: str, default: Any = None, *, scope: StateScope = "group"
    ) -> Any:
        """A value that the group keeps between runs, for all conversations or for this one."""
        return (await state.read(self._door(), name, scope, default))[1]

    async def set_state(self, name: str, value: Any, *, scope: StateScope = "group") -> None:
        await state.write(self._door(), name, scope, value, None)

    async def update_state(
        self,
        name: str,
        change: Callable[[Any], Any],
        default: Any = None,
        *,
        scope: StateScope = "group",
    ) -> Any:
        """Store and return `change(value)`. If another run wrote first, it is called again."""
        return await state.update(self._door(), name, scope, change, default)

    async def ask_person(self, question: str) -> str:
        """A person's answer. Until there is one, the run ends "waiting"."""
        turn = self._door()
        branch = turn.enter()
        request = digest(turn.step("ask_person", question)[0], 4)
        answer = turn.run.journal.resolutions.get(request)
        if answer is None:
            turn.run.pending[request] = Pending(request, "question", turn.actor, question)
            raise branch.suspend()
        if not answer.yes:
            why = f": {answer.value}" if answer.value else ""
            raise Failure(f"a person declined to answer{why}", "DENIED", turn.actor)
        return str(answer.value)

    def progress(self, note: str = "") -> None:
        """Say that the work is moving: a heartbeat. The note is streamed, and is not recorded."""
        turn = self._turn
        if turn.pulse is not None and not turn.over:
            turn.run.loop.call_soon_threadsafe(turn.pulse.beat)
        if note and turn.run.listener and not turn.over:
            event = stream.ReasoningChunk(turn.actor, turn.event_id, note, True)
            # A tool that is not async calls this from its own thread.
            turn.run.loop.call_soon_threadsafe(turn.run.listener, event)

    def abort(self, message: str, *, code: str = "FAILED") -> NoReturn:
        """Fail the group's work on this message, in a way that no member can catch."""
        turn = self._door()
        turn.enter()
        raise turn.scene.abort(message, code)

    async def _show_observers(self) -> None:
        turn = self._turn
        # A model with no tools could do nothing with what it saw, and the history keeps that.
        awake = [
            member
            for member in (self._everyone() if turn.scene.team._observers else ())
            if member.role == "observer" and member.active and _can_act(turn, member)
        ]
        if awake and not turn.over:
            note = "You are observing. Nobody will read your reply."
            replies = tuple(turn.scene.replies)
            looks = [
                asking.ask(turn, m, turn.message, f"observe {m.name}", None, note, seen=replies)
                for m in awake
            ]
            await self.gather(*looks, keep_failures=True)


def _can_act(turn: Turn, member: Member) -> bool:
    agent = member.agent
    remembers = agent._memory or turn.scene.team._memory or agent.name in turn.run.standing.shares
    return bool(turn.run.tools_of(agent) or remembers or not agent._models)
