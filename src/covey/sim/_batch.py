"""A batch of seeds, and the tally of them that is all a worker sends back."""

import contextlib
import dataclasses
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import NamedTuple

from covey._checks.contract import Violation
from covey.sim._ambient import dropping_quietly, watching_ambient
from covey.sim._faults import (
    MISBEHAVIOUR,
    OUTAGES,
    REFUSALS,
    Fault,
    FaultSchedule,
    Menu,
    RandomFaultSchedule,
    complexity,
)
from covey.sim._guard import CpuWatchdog
from covey.sim._ledger import Shared
from covey.sim._oracle import Oracle
from covey.sim._trial import Setup, Trial, cause_of

# Fixed, so that the results do not depend on how the batches are spread.
BATCH_SEEDS = 250
# What follows the name of a fault that went on for a while.
LASTING = " (lasting)"
_RERUN_EVERY = 50
_EXAMPLES_KEPT = 3
_MAX_CAUSES = 50
# The codes of an exception that a member's or a pattern's own code let out.
_UNCAUGHT = ("MEMBER_ERROR", "PATTERN_ERROR")
# Such a run is slow to give up on, and a few of them say all that there is to say.
_STUCK_RUNS_IN_A_BATCH = 5

# A check, what it is about, and whether a model misbehaved in the run.
Cause = tuple[str, str, bool]


class Example(NamedTuple):
    seed: int
    unanimous: bool
    faults: tuple[Fault, ...]
    violation: Violation
    # Whether it took a second run to see it, so that it cannot be cut down by single runs.
    by_rerun: bool = False


@dataclasses.dataclass
class Tally:
    seeds: int = 0
    completed: int = 0
    # Runs that did not complete after the person had denied a call or cancelled them.
    refused: int = 0
    needed_person: int = 0
    reruns: int = 0
    tokens: int = 0
    seconds: float = 0
    slowest: float = 0
    digest: bytes = b""
    errors: Counter[str] = dataclasses.field(default_factory=Counter)
    fired: Counter[str] = dataclasses.field(default_factory=Counter)
    answered: dict[str, str] = dataclasses.field(default_factory=dict)
    uncaught: dict[str, str] = dataclasses.field(default_factory=dict)
    causes: Counter[Cause] = dataclasses.field(default_factory=Counter)
    examples: dict[Cause, list[Example]] = dataclasses.field(default_factory=dict)
    # By member or tool: each fault that struck it alone, and whether that ever failed the run.
    alone: dict[str, dict[str, bool]] = dataclasses.field(default_factory=dict)
    # The simplest run that gave up.
    gave_up: Example | None = None

    def count(self, trial: Trial, completed: bool) -> None:
        self.seeds += 1
        self.completed += completed
        self.needed_person += trial.person.settled_a_doubt
        self.tokens += trial.tokens
        self.seconds += trial.seconds
        self.slowest = max(self.slowest, trial.seconds)
        self.digest = blake2b(self.digest + trial.digest, digest_size=16).digest()
        self.answered.update(trial.world.answered)
        for fault in trial.faults:
            self.fired[fault.name] += 1
        if len(trial.faults) == 1 and (victim := trial.world.faults.victims[0]):
            [fault] = trial.faults
            is_lasting = fault.name in OUTAGES and fault.seconds
            self._note_alone(victim, f"{fault.name}{LASTING * bool(is_lasting)}", not completed)
        if trial.error is not None and not completed:
            if any(fault.name in REFUSALS for fault in trial.faults):
                self.refused += 1
            else:
                self._note_giving_up(_example(trial, Violation("min_completed", str(trial.error))))
            self.errors[trial.error.code] += 1
            if trial.error.code in _UNCAUGHT:
                self.uncaught.setdefault(trial.error.code, f"{trial.error!s:.200}")
        for violation in {cause_of(each): each for each in trial.violations}.values():
            self.note(_example(trial, violation))

    def _note_alone(self, victim: str, name: str, is_fatal: bool) -> None:
        known = self.alone.setdefault(victim, {})
        known[name] = known.get(name, False) or is_fatal

    def _note_giving_up(self, example: Example) -> None:
        if self.gave_up is None or complexity(example.faults) < complexity(self.gave_up.faults):
            self.gave_up = example

    def note(self, example: Example) -> None:
        misbehaved = any(fault.name in MISBEHAVIOUR for fault in example.faults)
        self._keep((*cause_of(example.violation), misbehaved), [example], 1)

    def _keep(self, cause: Cause, examples: list[Example], seeds: int) -> None:
        if cause in self.causes or len(self.causes) < _MAX_CAUSES:
            self.causes[cause] += seeds
            both = [*self.examples.get(cause, ()), *examples]
            self.examples[cause] = sorted(both, key=lambda e: complexity(e.faults))[:_EXAMPLES_KEPT]

    def add(self, later: "Tally") -> None:
        for name in ("seeds", "completed", "refused", "needed_person", "tokens", "seconds"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.slowest = max(self.slowest, later.slowest)
        self.digest = blake2b(self.digest + later.digest, digest_size=16).digest()
        self.errors += later.errors
        self.learn_from(later)

    def learn_from(self, later: "Tally") -> None:
        """Take what was found and reached, but not the runs, which would skew the rates."""
        self.reruns += later.reruns
        if later.gave_up:
            self._note_giving_up(later.gave_up)
        for victim, names in later.alone.items():
            for name, is_fatal in names.items():
                self._note_alone(victim, name, is_fatal)
        self.fired += later.fired
        self.answered.update(later.answered)
        self.uncaught = later.uncaught | self.uncaught
        for cause, examples in later.examples.items():
            self._keep(cause, examples, later.causes[cause])


def _example(trial: Trial, violation: Violation, *, by_rerun: bool = False) -> Example:
    return Example(trial.seed, trial.world.unanimous, tuple(trial.faults), violation, by_rerun)


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """Left to itself, the collector goes over each run several times while it is still alive."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, 20_000), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


# Takes a seed, its faults and `unanimous`. Gives `None` once the rest of the batch is hopeless.
Play = Callable[[int, FaultSchedule, bool], Trial | None]


@dataclasses.dataclass
class Player:
    """All that a worker needs to play trials.

    Attributes:
        setup: What to run.
        usual: As for `Oracle`.
        completable: How many of the runs complete without faults. Some may rightly be refused.
    """

    setup: Setup
    usual: dict[str | Shared, int]
    completable: int

    @contextlib.contextmanager
    def playing(self, tally: Tally) -> Iterator[Play]:
        oracle, watchdog, stuck = Oracle(self.setup, self.usual), CpuWatchdog(), 0

        def play(seed: int, schedule: FaultSchedule, unanimous: bool) -> Trial | None:
            nonlocal stuck
            if watchdog.tripped or stuck == _STUCK_RUNS_IN_A_BATCH:
                return None
            gc.collect(0)  # now that the last trial is dead, and still in the processor's cache
            watchdog.trials_begun += 1
            trial = oracle.play(seed, schedule, unanimous=unanimous)
            is_sampled = tally.seeds % _RERUN_EVERY == 0
            tally.count(trial, trial.runs_completed >= self.completable)
            stuck += any(violation.check == "stuck" for violation in trial.violations)
            if is_sampled and not watchdog.tripped:
                tally.reruns += 1
                if difference := rerun_differs(oracle, trial):
                    tally.note(_example(trial, difference, by_rerun=True))
            return trial

        group = self.setup.group
        with (
            watchdog.running(),
            _fewer_collections(),
            watching_ambient(group),
            dropping_quietly(group),
        ):
            yield play


def run_batch(player: Player, menu: Menu, seeds: range) -> Tally:
    tally = Tally()
    with player.playing(tally) as play:
        for seed in seeds:
            if play(seed, RandomFaultSchedule(seed, menu), False) is None:
                break
    return tally


def rerun_differs(oracle: Oracle, trial: Trial) -> Violation | None:
    again = oracle.play(trial.seed, FaultSchedule(trial.faults), unanimous=trial.world.unanimous)
    if again.digest == trial.digest:
        return None
    events = (
        [e for j in each.journals.values() for e in j.events.values()] for each in (trial, again)
    )
    pairs = zip(*events, strict=False)
    who = next((first.actor_id for first, second in pairs if first != second), "the group")
    return Violation(
        "nondeterminism",
        f"the same seed gave two different runs, first at {who}. Take time and chance from the "
        "Context, and keep nothing between runs in agents, patterns or fakes",
    )
