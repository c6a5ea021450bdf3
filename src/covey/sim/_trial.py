"""One seed: run, restart and answer for the person until the run ends, and then judge it."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from covey._checks.contract import Violation
from covey._clock import Deadlock, Spinning, run_now
from covey._errors import Failure
from covey._runtime import (
    Answer,
    GroupSpec,
    Journal,
    LocalRunService,
    Pending,
    Result,
    RunRequest,
    StoreError,
)
from covey._trace.graph import Trace
from covey.sim._executor import SimExecutor
from covey.sim._fakes import Fakes
from covey.sim._faults import FaultSchedule
from covey.sim._guard import Busy
from covey.sim._loop import SimLoop
from covey.sim._storage import Killed, SimStorage
from covey.sim._world import SimWorld

_RUN_ID = "simulated"
_MAX_STARTS = 200
_RESTART_SECONDS, _PERSON_SECONDS, _HEALING_SECONDS = 1, 60, 3600
_LIMIT_CODES = ("MAX_TURNS", "MAX_DEPTH", "MAX_TOKENS", "MAX_COST")


@dataclasses.dataclass
class Setup:
    """All that is the same for every seed."""

    group: GroupSpec
    message: str
    fakes: Fakes
    facts: Mapping[str, Any]
    deps: Any
    conversation: str | None
    answer: str


class _Unfinished(Exception):
    def __init__(self, check: str, message: object) -> None:
        self.violation = Violation(check, str(message))


class Trial:
    def __init__(
        self, setup: Setup, seed: int, schedule: FaultSchedule, *, plain: bool = False
    ) -> None:
        self.setup = setup
        self.seed = seed
        self.world = world = SimWorld(setup.fakes, setup.facts, seed, schedule, plain=plain)
        self._storage, self._executor = SimStorage(world), SimExecutor(world)
        self._service = LocalRunService(self._storage, self._executor)
        self.faults = schedule.fired
        self.error: Failure | None = None
        self.completed = self.needed_person = self.resumed = False
        self.seconds = self._now = 0.0
        self.tokens = 0
        self._found: list[Violation] = []
        self._journal: Journal | None = None
        try:
            self._play()
        except _Unfinished as unfinished:
            self._found.append(unfinished.violation)
        except Busy:
            pass  # the guard has noted it
        self._journal = self._journal or world.journal
        self.digest = self._storage.digest()
        found = [*world.guard.violations, *world.ledger.violations, *world.violations, *self._found]
        self.violations = list(dict.fromkeys(found))
        world.root = None

    @property
    def trace(self) -> Trace:
        return self._journal.trace() if self._journal else Trace()

    def _play(self) -> None:
        world = self.world
        result = self._finish(_RUN_ID)
        self.completed, self.error = result.status == "completed", result.error
        self.seconds, self.tokens = self._now, result.total_usage.tokens
        if world.standstill is not None:
            raise _Unfinished("deadlock", f"{world.standstill}. Only a deadline ended it")
        if self.completed:
            return
        if self.faults and not (self._found or world.guard.violations or world.ledger.violations):
            self._recover()

    def _recover(self) -> None:
        """A clean failure is no bug, so long as the group works again once the faults stop."""
        world, setup = self.world, self.setup
        self._executor.stop_faults()
        self._now += _HEALING_SECONDS
        self.resumed = True
        error = self._finish(_RUN_ID).error
        if error is None or self._found:
            return
        self._journal = world.journal
        if error.code in _LIMIT_CODES:
            found = Violation("limit", f"it can never finish, as {error}")
        elif any(
            rule.scope != "run"
            for c, _ in setup.group.contracts
            for rule in c.at_most_once.values()
        ):
            return  # a second run would rightly be refused
        elif error := self._finish(f"{_RUN_ID}-again").error:
            found = Violation("stuck", f"after the faults stop, even a new run fails: {error}")
        else:
            return
        if Trial(setup, self.seed, FaultSchedule(), plain=world.plain).completed:
            self._found.append(found)

    def _finish(self, run_id: str) -> Result:
        setup, world = self.setup, self.world
        max_waits = 5000 + 100 * min(setup.group.limits.max_turns, 10_000)
        for _ in range(_MAX_STARTS):
            request = RunRequest(
                message=setup.message,
                run_id=run_id,
                conversation=setup.conversation,
                facts=setup.facts or None,
                deps=setup.deps,
            )
            loop = SimLoop(world, self._now, max_waits)
            try:
                result = loop.run(self._service.start(setup.group, request))
            except Deadlock as error:
                raise _Unfinished("deadlock", error) from None
            except Spinning as error:
                raise _Unfinished("stuck", error) from None
            except (Killed, StoreError):
                if not world.process_is_dead:
                    raise
            self._now = loop.now
            if world.process_is_dead:
                self._now += _RESTART_SECONDS
                world.process_is_dead = False
                self._storage.restart()
                self._executor.restart()
                continue
            self._found += result.violations
            if result.status != "waiting":
                if world.journal is not None:
                    world.ledger.check_retries(run_id, world.journal)
                return result
            self._now += _PERSON_SECONDS
            for pending in result.pending:
                run_now(self._service.answer(run_id, self._answer(pending)))
        raise _Unfinished("stuck", f"it still waits for a person after {_MAX_STARTS} answers")

    def _answer(self, pending: Pending) -> Answer:
        """The person approves, and tells the truth about a call in doubt."""
        if pending.kind == "approval":
            return Answer.approve(pending.id)
        if pending.kind == "question":
            return Answer.resolve(pending.id, answer=self.setup.answer)
        self.needed_person = True
        assert self.world.journal is not None
        effects = self.world.journal.effects
        for effect in effects.by_key.values():
            if effects.doubt_about(effect).id == pending.id:
                applied = self.world.ledger.by_key.get(effect.key)
                output = applied and applied.output
                return Answer.resolve(pending.id, done=applied is not None, result=output)
        return Answer.resolve(pending.id, done=True)


_PARTICULARS = re.compile(r"=[^\s,)]+|\d+")


def cause_of(violation: Violation) -> tuple[str, str]:
    """What two violations share when they are one bug met with other values."""
    if violation.check in ("deadlock", "stuck", "limit"):
        return violation.check, ""
    return violation.check, _PARTICULARS.sub("", violation.message)
