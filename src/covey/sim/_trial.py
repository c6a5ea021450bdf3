"""One seed: start each run, restart it and answer for the person, until all have ended."""

import asyncio
import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from covey._checks.contract import Violation
from covey._clock import Deadlock, Spinning
from covey._errors import Failure, UsageError
from covey._runtime import GroupSpec, Journal, LocalRunService, Result, RunRequest, StoreError
from covey._trace.graph import Trace
from covey.sim._executor import SimExecutor
from covey.sim._fakes import Fakes
from covey.sim._faults import FaultSchedule
from covey.sim._guard import Busy
from covey.sim._ledger import Ledger
from covey.sim._loop import SimLoop
from covey.sim._person import Person
from covey.sim._storage import FailedWrite, Killed, SimStorage
from covey.sim._world import SimWorld

_MAX_STARTS = 200
# A body that uses real chance may ask something new at every resume. That needs no proving.
_MAX_STARTS_IF_NONDETERMINISTIC = 10
_RESTART_SECONDS, _HEALING_SECONDS = 1, 3600
# A run that starts late does so by about the time that a stand-in takes over a few calls.
_LATE_START_SECONDS = 2


class Request(NamedTuple):
    """What one of the runs is asked."""

    run_id: str
    message: str
    conversation: str | None


def requests_for(asked: Sequence[tuple[str, str | None]]) -> tuple[Request, ...]:
    # A run's id feeds its effects' keys and latencies, so replay files depend on a lone run's.
    ids = ["simulated"] if len(asked) == 1 else [f"run-{n + 1}" for n in range(len(asked))]
    return tuple(Request(run_id, *each) for run_id, each in zip(ids, asked, strict=True))


@dataclasses.dataclass
class Setup:
    """All that is the same for every seed."""

    group: GroupSpec
    requests: tuple[Request, ...]
    together: bool
    fakes: Fakes
    facts: Mapping[str, Any]
    deps: Any
    answer: str
    # The tools, state and memory that the user says may rightly be used again.
    may_repeat: frozenset[str] = frozenset()
    # Whether a crash loses the store, as it loses all that a program without covey knows.
    unprotected: bool = False


class Run:
    """How one run of a trial stands. It outlives the simulated process."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.id = request.run_id
        self.starts = 0
        self.has_ended = False
        self.error: Failure | None = None
        self.tokens = 0
        # Whether a fault struck while it was under way.
        self.was_disturbed = False
        # Whether it was cancelled or pruned, and so cannot be resumed.
        self.is_gone = False
        # The drivers that have taken it over from its present one, in order.
        self.successors: list[asyncio.Task[Result | None]] = []

    @property
    def completed(self) -> bool:
        return self.has_ended and self.error is None


class _Unfinished(Exception):
    def __init__(self, check: str, message: object) -> None:
        self.violation = Violation(check, str(message))


class Trial:
    """The runs of one seed on one store. Making it plays them; the oracle then judges it.

    Args:
        setup: What to run.
        seed: Gives the stand-ins' values.
        schedule: Gives the faults.
        unanimous: Whether members agree with each other.
        timing_seed: Gives the latencies and the random draws, if not the seed.
        twin: Gives what the same runs do without faults. It is called only if that matters.

    Attributes:
        errors: By run id, how each run that failed did so, before any was resumed.
        violations: Each with the id of the run that it is about, if it is about one.
    """

    def __init__(
        self,
        setup: Setup,
        seed: int,
        schedule: FaultSchedule,
        *,
        unanimous: bool = False,
        timing_seed: int | None = None,
        twin: Callable[[], Ledger] = Ledger,
    ) -> None:
        self.setup = setup
        self.seed = seed
        timing_seed = seed if timing_seed is None else timing_seed
        self.world = world = SimWorld(
            setup.fakes, setup.facts, seed, schedule, unanimous=unanimous, timing_seed=timing_seed
        )
        world.ledger.unprotected = setup.unprotected
        self._storage, self._executor = SimStorage(world, self._take_over), SimExecutor(world)
        self._service = LocalRunService(self._storage, self._executor)
        self.person = Person(world, self._service, setup.answer, twin)
        self.faults = schedule.fired
        self.runs = {request.run_id: Run(request) for request in setup.requests}
        self.violations: dict[Violation, str | None] = {}
        self.resumed = False
        self._now = 0.0
        self._play(list(self.runs.values()), together=setup.together)
        self.seconds = self._now
        self.tokens = sum(run.tokens for run in self.runs.values())
        self.errors = {run.id: run.error for run in self.runs.values() if run.error}
        self.runs_completed = sum(run.completed for run in self.runs.values())

    @property
    def error(self) -> Failure | None:
        return next(iter(self.errors.values()), None)

    @property
    def digest(self) -> bytes:
        return self._storage.digest()

    @property
    def journals(self) -> dict[str, Journal]:
        """By run id, for the runs that were asked for and that began."""
        roots = self.world.roots
        return {run_id: roots[run_id].journal for run_id in self.runs if run_id in roots}

    def trace_of(self, violation: Violation | None = None) -> Trace:
        """That of the run which a violation is about; or else of the one that was last at work."""
        journals = self.journals
        run_id = self.violations.get(violation) if violation else None
        journal = journals.get(run_id or "") or next(reversed(journals.values()), None)
        return journal.trace() if journal else Trace()

    def resume_failed(self) -> None:
        """Stop the faults, let the world heal, and take up each failed run again."""
        self.world.faults.stopped = True
        failed = [run for run in self.runs.values() if run.error and not run.is_gone]
        for run in failed:
            run.has_ended, self.resumed = False, True
        self._play_after_healing(failed)

    def run_anew(self, request: Request) -> Failure | None:
        """How a new run with this request fails on the store as it now is, if it does."""
        run = Run(request._replace(run_id=f"{request.run_id}-again"))
        self._play_after_healing([run])
        return run.error

    def _play_after_healing(self, runs: Sequence[Run]) -> None:
        if runs:
            self._executor.heal()
            self._now += _HEALING_SECONDS
            self._play(runs, together=False)

    def _play(self, runs: Sequence[Run], *, together: bool) -> None:
        world = self.world
        try:
            while self._run_process([run for run in runs if not run.has_ended], together):
                self._now += _RESTART_SECONDS
                world.process_is_dead = False
                self._storage.restart()
                if self.setup.unprotected:
                    self._storage = self._storage.emptied()
                    self._service = LocalRunService(self._storage, self._executor)
                    self.person.service = self._service
                self._executor.restart()
            if world.standstill is not None:
                raise _Unfinished("deadlock", f"{world.standstill}. Only a deadline ended it")
        except _Unfinished as unfinished:
            world.violations.append(unfinished.violation)
        except Busy:
            pass  # the guard has noted it
        guard = world.guard
        seen = (*guard.violations, *guard.ambient_uses, *world.ledger.violations, *world.violations)
        if seen:
            self.violations = dict.fromkeys(seen) | self.violations

    def _run_process(self, runs: Sequence[Run], together: bool) -> bool:
        """One life of the process. True if it was killed."""
        max_waits = 5000 + 100 * min(self.setup.group.limits.max_turns, 10_000)
        loop = self._loop = SimLoop(self.world, self._now, max_waits * len(self.runs))
        # A conversation has one run at work at a time. Queueing here spares the store's polling.
        self._conversations: dict[str, asyncio.Lock] = {}
        try:
            loop.run(self._all_at_once(runs) if together else self._one_by_one(runs))
        except Deadlock as error:
            raise _Unfinished("deadlock", error) from None
        except Spinning as error:
            raise _Unfinished("stuck", error) from None
        except (Killed, StoreError):
            if not self.world.process_is_dead:
                raise
        finally:
            self._now = loop.now
        return self.world.process_is_dead

    async def _one_by_one(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if run is not runs[0]:  # so that only the store carries anything over
                self._executor.heal()
                await asyncio.sleep(_HEALING_SECONDS)
            await self._run_to_end(run)

    async def _all_at_once(self, runs: Sequence[Run]) -> None:
        faults = self.world.faults

        async def start(run: Run) -> None:
            if fault := faults.roll("schedule.late_start", run.id, _LATE_START_SECONDS):
                faults.fire(fault)
                await asyncio.sleep(fault.seconds)
            await self._run_to_end(run)

        await asyncio.gather(*map(start, runs))

    async def _run_to_end(self, run: Run) -> None:
        world, conversation = self.world, run.request.conversation
        while not run.has_ended:
            run.starts, faults_before = run.starts + 1, len(self.faults)
            if run.starts > _MAX_STARTS:
                raise _Unfinished(
                    "stuck", f"it still waits for a person after {_MAX_STARTS} answers"
                )
            if run.starts > _MAX_STARTS_IF_NONDETERMINISTIC and world.guard.ambient_uses:
                return
            try:
                if conversation is None:
                    result = await self._drive(run)
                else:
                    async with self._conversations.setdefault(conversation, asyncio.Lock()):
                        result = await self._drive(run)
                world.require_alive()
                await self._follow_up(run, result)
            finally:
                run.was_disturbed |= len(self.faults) > faults_before

    async def _follow_up(self, run: Run, result: Result | None) -> None:
        if result is None:
            await asyncio.sleep(_RESTART_SECONDS)
            return
        for violation in result.violations:
            self.violations.setdefault(violation, run.id)
        if await self.person.answer_again(run.id, result.pending):
            raise _Unfinished("double_answer", "an answer sent twice also settled the next request")
        if result.status != "waiting":
            run.has_ended, run.error, run.tokens = True, result.error, result.total_usage.tokens
            run.is_gone = result.error is not None and result.error.code == "CANCELLED"
        if fault := self.world.faults.roll("store.prune", run.id):
            self.world.faults.fire(fault)
            await self._prune(run)
        if not run.has_ended:
            try:
                await self.person.attend(run.id, result.pending)
            except UsageError as error:
                raise _Unfinished("stuck", f"a person's answer was refused: {error}") from None

    async def _drive(self, run: Run) -> Result | None:
        """The result of the run's last driver, or `None` if a failed write stopped that."""
        run.successors = []
        result = await self._start(run, 0)
        for successor in run.successors:  # which may grow meanwhile
            result = await successor
        return result

    async def _start(self, run: Run, predecessors: int) -> Result | None:
        try:
            return await self._loop.drive(self._service.start(self.setup.group, self._request(run)))
        except FailedWrite:
            return None
        except UsageError:
            if len(run.successors) == predecessors:
                raise
            return None  # it was taken over, and fenced off

    def _request(self, run: Run) -> RunRequest:
        return RunRequest(
            message=run.request.message,
            run_id=run.id,
            conversation=run.request.conversation,
            facts=self.setup.facts or None,
            deps=self.setup.deps,
        )

    def _take_over(self, run_id: str) -> None:
        run = self.runs[run_id]
        drive = self._start(run, len(run.successors) + 1)
        # It is another process, so it inherits nothing from the code that stalled.
        run.successors.append(contextvars.Context().run(self._loop.create_task, drive))

    async def _prune(self, run: Run) -> None:
        """A run that has ended goes, and must not be run again under its id. Any other stays."""
        with contextlib.suppress(UsageError):
            await self._service.delete([run.id])
            run.is_gone = True
            await self._loop.drive(self._service.start(self.setup.group, self._request(run)))
            message = "a run that had been pruned was started again under its id"
            self.violations[Violation("double_effect", message)] = run.id


# In a message, what follows this only gives figures.
COUNTS = ". It is used "
# A value, or a number that is not a line's.
_PARTICULARS = re.compile(r"value=.*|='[^']*'|=[^\s,)]+|(?<![:\d])\d+")


def cause_of(violation: Violation) -> tuple[str, str]:
    """What two violations share when they are one bug met with other values."""
    if violation.check in ("deadlock", "stuck", "limit"):
        return violation.check, ""
    return violation.check, _PARTICULARS.sub("", violation.message.partition(COUNTS)[0])
