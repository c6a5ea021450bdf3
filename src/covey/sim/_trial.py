"""One seed: run, restart and answer for the person until the run ends, and then judge it."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from covey._checks.contract import Violation
from covey._clock import Deadlock, Spinning
from covey._errors import Failure
from covey._runtime import people
from covey._runtime.driver import Request, drive
from covey._runtime.result import Pending, Result
from covey._runtime.store import StoreError
from covey._runtime.team import Team
from covey._trace.graph import Trace
from covey.sim._cast import Cast
from covey.sim._faults import Dice
from covey.sim._guard import Busy
from covey.sim._loop import SimLoop
from covey.sim._store import Killed, SimStore
from covey.sim._world import SimWorld

_RUN_ID = "simulated"
_MAX_STARTS = 200
_RESTART_SECONDS, _PERSON_SECONDS, _HEALING_SECONDS = 1, 60, 3600
_LIMIT_CODES = ("MAX_TURNS", "MAX_DEPTH", "MAX_TOKENS", "MAX_COST")


@dataclasses.dataclass
class Setup:
    """All that is the same for every seed."""

    team: Team
    message: str
    cast: Cast
    facts: Mapping[str, Any]
    deps: Any
    conversation: str | None
    answer: str


class _Unfinished(Exception):
    def __init__(self, check: str, message: object) -> None:
        self.violation = Violation(check, str(message))


class Trial:
    def __init__(
        self, setup: Setup, store: SimStore, seed: int, dice: Dice, *, plain: bool = False
    ) -> None:
        store.reset(dice)
        self.setup = setup
        self.seed = seed
        self.world = world = SimWorld(store, setup.cast, setup.facts, seed, dice, plain=plain)
        self.faults = dice.fired
        self.error: Failure | None = None
        self.completed = self.needed_person = self.resumed = False
        self.seconds = self._now = 0.0
        self.tokens = 0
        self._found: list[Violation] = []
        self._journal = None
        try:
            self._play()
        except _Unfinished as unfinished:
            self._found.append(unfinished.violation)
        except Busy:
            pass  # the guard has noted it
        self._journal = self._journal or (world.run and world.run.journal)
        self.digest = store.digest()
        found = [*world.guard.violations, *world.ledger.violations, *world.violations, *self._found]
        self.violations = list(dict.fromkeys(found))
        world.run = None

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
        world.stop_faults()
        self._now += _HEALING_SECONDS
        self.resumed = True
        error = self._finish(_RUN_ID).error
        if error is None or self._found:
            return
        self._journal = world.run and world.run.journal
        if error.code in _LIMIT_CODES:
            found = Violation("limit", f"it can never finish, as {error}")
        elif world.run and any(
            rule.scope != "run" for c, _ in world.run.contracts for rule in c.at_most_once.values()
        ):
            return  # a second run would rightly be refused
        elif error := self._finish(f"{_RUN_ID}-again").error:
            found = Violation("stuck", f"after the faults stop, even a new run fails: {error}")
        else:
            return
        if Trial(setup, SimStore(), self.seed, Dice(), plain=world.plain).completed:
            self._found.append(found)

    def _finish(self, run_id: str) -> Result:
        setup, world = self.setup, self.world
        max_waits = 5000 + 100 * min(setup.team.limits.max_turns, 10_000)
        for _ in range(_MAX_STARTS):
            request = Request(
                message=setup.message,
                run_id=run_id,
                conversation=setup.conversation,
                facts=setup.facts or None,
                deps=setup.deps,
            )
            loop = SimLoop(world, self._now, max_waits)
            try:
                result = loop.run(drive(setup.team, world, request))
            except Deadlock as error:
                raise _Unfinished("deadlock", error) from None
            except Spinning as error:
                raise _Unfinished("stuck", error) from None
            except (Killed, StoreError):
                if not world.store.dead:
                    raise
            self._now = loop.now
            if world.store.dead:
                self._now += _RESTART_SECONDS
                world.restart()
                continue
            self._found += result.violations
            if result.status != "waiting":
                if world.run is not None:
                    world.ledger.check_retries(run_id, world.run.journal)
                return result
            self._now += _PERSON_SECONDS
            for pending in result.pending:
                self._answer(run_id, pending)
        raise _Unfinished("stuck", f"it still waits for a person after {_MAX_STARTS} answers")

    def _answer(self, run_id: str, pending: Pending) -> None:
        """The person approves, and tells the truth about a call in doubt."""
        store, run = self.world.store, self.world.run
        assert run is not None
        if pending.kind == "approval":
            people.approve(store, run_id, pending.id)
            return
        answer, done, output = None, None, None
        if pending.kind == "question":
            answer = self.setup.answer
        else:
            self.needed_person = done = True
            for effect in run.effects.all.values():
                if effect.doubt(run.journal).id == pending.id:
                    applied = self.world.ledger.by_key.get(effect.key)
                    done, output = applied is not None, applied and applied.output
        people.resolve(store, run_id, pending.id, answer=answer, done=done, result=output)


_PARTICULARS = re.compile(r"=[^\s,)]+|\d+")


def cause_of(violation: Violation) -> tuple[str, str]:
    """What two violations share when they are one bug met with other values."""
    if violation.check in ("deadlock", "stuck", "limit"):
        return violation.check, ""
    return violation.check, _PARTICULARS.sub("", violation.message)
