"""`Group`: a definition together with the means to run it and to answer what it waits for."""

import asyncio
import contextlib
import functools
import math
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from covey._checks.contract import Contract
from covey._detectors.monitor import Liveness
from covey._errors import UsageError
from covey._runtime import housekeeping, people, records
from covey._runtime.blocks import Memory
from covey._runtime.driver import Request, check_same_run, drive
from covey._runtime.home import Temporal
from covey._runtime.journal import Journal
from covey._runtime.limits import Limits
from covey._runtime.member import Member, Participant
from covey._runtime.reading import result_of
from covey._runtime.result import Result
from covey._runtime.shared import METRIC, WriteState
from covey._runtime.shelf import Shelf
from covey._runtime.standing import set_paused
from covey._runtime.store import Store
from covey._runtime.stream import GroupEvent
from covey._runtime.team import Pattern, Team
from covey._runtime.world import World

T = TypeVar("T")


class Group(Team):
    """Members, and the pattern by which they answer a message.

    `store` is the SQLite file that runs are kept in; left out, they are kept in memory. A group
    that is a member of another uses that one's store, and its limits unless it has its own.
    With `liveness`, a member that shows no sign of life loses its turn before its deadline.
    Every member sees the blocks in `memory`. With `temporal`, "host:port", runs live in that
    Temporal service and `covey worker` runs them.
    """

    def __init__(
        self,
        name: str,
        pattern: Pattern,
        members: Sequence[Participant | Member],
        *,
        description: str = "",
        capabilities: Sequence[str] = (),
        contract: Contract | None = None,
        limits: Limits | None = None,
        liveness: Liveness | bool | None = None,
        memory: Sequence[Memory] = (),
        store: str | os.PathLike[str] | None = None,
        temporal: str | None = None,
    ) -> None:
        super().__init__(
            name,
            pattern,
            members,
            description=description,
            capabilities=capabilities,
            contract=contract,
            limits=limits,
            liveness=liveness,
            memory=memory,
        )
        self.store = None if store in (None, ":memory:") else Path(store or "").absolute()
        self._temporal = None if temporal is None else Temporal.parse(temporal)
        if self.store and self._temporal:
            raise UsageError(f'group "{name}": give store or temporal, not both.')

    @functools.cached_property
    def _world(self) -> World:
        return World(self._temporal.open() if self._temporal else Store(self.store))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_world"}

    async def run(
        self,
        message: str,
        *,
        run_id: str | None = None,
        conversation: str | None = None,
        facts: Mapping[str, Any] | None = None,
        deps: Any = None,
        allow_changed: bool = False,
    ) -> Result:
        """Answer a message. A failure is in the result; only a mistake in the call is raised.

        - `run_id`: the same id again resumes the run, or gives the result that it came to.
        - `conversation`: whose history this is. Left out, none is kept.
        - `facts`: trusted data, journaled, which tools see without the model's help.
        - `deps`: live objects for tools. They are not journaled, so give them again to resume.
        - `allow_changed`: resume even though the group's definition is no longer the same.
        """
        request = _request(message, run_id, conversation, facts, deps, allow_changed)
        return await drive(self, self._world, request)

    def stream(
        self,
        message: str,
        *,
        run_id: str | None = None,
        conversation: str | None = None,
        facts: Mapping[str, Any] | None = None,
        deps: Any = None,
        allow_changed: bool = False,
    ) -> AsyncGenerator[GroupEvent]:
        """`run`, as events. The last is `Complete`. Closing the stream early stops the run."""
        return self._stream(_request(message, run_id, conversation, facts, deps, allow_changed))

    async def _stream(self, request: Request) -> AsyncGenerator[GroupEvent]:
        # The run's limits bound this queue, and a slow reader must not use up members' time.
        events: asyncio.Queue[GroupEvent | None] = asyncio.Queue()
        running = asyncio.ensure_future(drive(self, self._world, request, events.put_nowait))
        running.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while (event := await events.get()) is not None:
                yield event
        finally:
            if running.cancel():
                with contextlib.suppress(asyncio.CancelledError):
                    await running
        running.result()

    async def resume(self, run_id: str, *, deps: Any = None, allow_changed: bool = False) -> Result:
        """Carry on with a run that was interrupted or is waiting, or try a failed one again."""
        request = Request(run_id=run_id, deps=deps, allow_changed=allow_changed)
        return await drive(self, self._world, request)

    async def approve(
        self,
        run_id: str,
        request: str | None = None,
        *,
        deps: Any = None,
        allow_changed: bool = False,
    ) -> Result:
        """Let a call go ahead, and resume. `request` is a `Pending.id`, if there are several."""
        await self._at_store(run_id, allow_changed, lambda at: people.approve(at, run_id, request))
        return await self.resume(run_id, deps=deps, allow_changed=allow_changed)

    async def deny(
        self,
        run_id: str,
        request: str | None = None,
        *,
        reason: str = "",
        deps: Any = None,
        allow_changed: bool = False,
    ) -> Result:
        """Refuse a call or a question, and resume. The agent is told the reason."""
        await self._at_store(
            run_id, allow_changed, lambda at: people.deny(at, run_id, request, reason)
        )
        return await self.resume(run_id, deps=deps, allow_changed=allow_changed)

    async def resolve(
        self,
        run_id: str,
        request: str | None = None,
        *,
        answer: str | None = None,
        done: bool | None = None,
        result: Any = None,
        deps: Any = None,
        allow_changed: bool = False,
    ) -> Result:
        """Give the `answer` to a question, or say whether a call in doubt was `done`, and resume.

        A call that was done returns `result` to its agent. One that was not is made now.
        """
        await self._at_store(
            run_id,
            allow_changed,
            lambda at: people.resolve(at, run_id, request, answer=answer, done=done, result=result),
        )
        return await self.resume(run_id, deps=deps, allow_changed=allow_changed)

    async def cancel(self, run_id: str) -> Result:
        """End a run for good, wherever it is running. Calls in doubt stay in `pending`."""
        await self._at_store(run_id, True, lambda at: people.cancel(at, run_id))
        return await self.result(run_id)

    async def result(self, run_id: str) -> Result:
        """What a run has come to, without running it. If it is unfinished, `error` says so."""
        record = await self._at_store(run_id, True, lambda at: records.get_run(at, run_id))
        return result_of(record, Journal.read(self._world.store, record.number), self)

    @property
    def memory(self) -> Shelf:
        """Read and share memory blocks from outside a run."""
        return Shelf(self._world.store, [self, *self._everyone.values()])

    def pause_member(self, name: str) -> None:
        """Runs that start from now on, in any process, take this member for inactive."""
        set_paused(self._world.store, self, name, True)

    def resume_member(self, name: str) -> None:
        set_paused(self._world.store, self, name, False)

    def report_metric(self, name: str, value: float) -> None:
        """Give the latest value of a metric, for this group's `threshold_exceeded` triggers."""
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not math.isfinite(value)
        ):
            raise UsageError(f'The metric "{name}" must be a number, but is {value!r}.')
        require_metric = getattr(self.pattern, "_require_metric", None)
        if require_metric is None:
            raise UsageError(f'group "{self.name}": only the Sleeptime pattern reads metrics.')
        require_metric(name)
        self._world.store.apply(WriteState(self.name, "store", METRIC + name, float(value)))

    async def watch(self, *, deps: Any = None) -> None:
        """Check a `Sleeptime` group's triggers on its timer, until this is cancelled."""
        watcher = getattr(self.pattern, "_watcher", None)
        if watcher is None:
            raise UsageError(f'group "{self.name}": only the Sleeptime pattern has a timer.')
        await watcher(self, deps).watch()

    def forget(self, conversation: str) -> housekeeping.Forgotten:
        """Remove a conversation from the store: its runs, messages, state and memory."""
        return housekeeping.forget(self._world.store, conversation)

    async def _at_store(self, run_id: str, allow_changed: bool, act: Callable[[Store], T]) -> T:
        request = Request(allow_changed=allow_changed)

        def checked(store: Store) -> T:
            check_same_run(self, records.get_run(store, run_id), request)
            return act(store)

        return await self._world.store.visit(checked)


def _request(
    message: str,
    run_id: str | None,
    conversation: str | None,
    facts: Mapping[str, Any] | None,
    deps: Any,
    allow_changed: bool,
) -> Request:
    if message is None:
        raise UsageError("message must be text. To carry on with a run, use resume(run_id).")
    return Request(
        message=message,
        run_id=run_id,
        conversation=conversation,
        facts=facts,
        deps=deps,
        allow_changed=allow_changed,
    )
