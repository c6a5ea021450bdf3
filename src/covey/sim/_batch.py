"""A batch of seeds, and the tally of them that is all a worker sends back."""

import contextlib
import dataclasses
import gc
from collections import Counter
from collections.abc import Iterator
from hashlib import blake2b
from typing import NamedTuple

from covey._checks.contract import Violation
from covey.sim._faults import (
    MISBEHAVIOUR,
    Fault,
    FaultSchedule,
    Menu,
    RandomFaultSchedule,
    complexity,
)
from covey.sim._guard import Stopwatch
from covey.sim._trial import Setup, Trial, cause_of

# Fixed, so that the results do not depend on how the batches are spread.
BATCH_SEEDS = 250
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
    faults: tuple[Fault, ...]
    violation: Violation


@dataclasses.dataclass
class Tally:
    seeds: int = 0
    completed: int = 0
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

    def count(self, trial: Trial) -> None:
        self.seeds += 1
        self.completed += trial.completed
        self.needed_person += trial.needed_person
        self.tokens += trial.tokens
        self.seconds += trial.seconds
        self.slowest = max(self.slowest, trial.seconds)
        self.digest = blake2b(self.digest + trial.digest, digest_size=16).digest()
        self.answered.update(trial.world.answered)
        for fault in trial.faults:
            self.fired[fault.name] += 1
        if trial.error is not None:
            self.errors[trial.error.code] += 1
            if trial.error.code in _UNCAUGHT:
                self.uncaught.setdefault(trial.error.code, f"{trial.error!s:.200}")
        for violation in {cause_of(each): each for each in trial.violations}.values():
            self.note(Example(trial.seed, tuple(trial.faults), violation))

    def note(self, example: Example) -> None:
        misbehaved = any(fault.name in MISBEHAVIOUR for fault in example.faults)
        self._keep((*cause_of(example.violation), misbehaved), [example], 1)

    def _keep(self, cause: Cause, examples: list[Example], seeds: int) -> None:
        if cause in self.causes or len(self.causes) < _MAX_CAUSES:
            self.causes[cause] += seeds
            both = [*self.examples.get(cause, ()), *examples]
            self.examples[cause] = sorted(both, key=lambda e: complexity(e.faults))[:_EXAMPLES_KEPT]

    def add(self, later: "Tally") -> None:
        for name in ("seeds", "completed", "needed_person", "reruns", "tokens", "seconds"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.slowest = max(self.slowest, later.slowest)
        self.digest = blake2b(self.digest + later.digest, digest_size=16).digest()
        self.errors += later.errors
        self.fired += later.fired
        self.answered.update(later.answered)
        self.uncaught = later.uncaught | self.uncaught
        for cause, examples in later.examples.items():
            self._keep(cause, examples, later.causes[cause])


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """Left to itself, the collector goes over each run several times while it is still alive."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, 20_000), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def run_batch(setup: Setup, menu: Menu, seeds: range) -> Tally:
    tally, stopwatch, stuck = Tally(), Stopwatch(), 0
    with stopwatch.running(), _fewer_collections():
        for seed in seeds:
            stopwatch.laps += 1
            trial = Trial(setup, seed, RandomFaultSchedule(seed, menu))
            tally.count(trial)
            stuck += any(violation.check == "stuck" for violation in trial.violations)
            if stopwatch.tripped or stuck == _STUCK_RUNS_IN_A_BATCH:
                break
            if (seed - seeds.start) % _RERUN_EVERY == 0:
                tally.reruns += 1
                if difference := rerun_differs(trial):
                    tally.note(Example(seed, tuple(trial.faults), difference))
            del trial
            gc.collect(0)  # now that all of it is dead, and still in the processor's cache
    return tally


def rerun_differs(trial: Trial) -> Violation | None:
    again = Trial(trial.setup, trial.seed, FaultSchedule(trial.faults), plain=trial.world.plain)
    if again.digest == trial.digest:
        return None
    pairs = zip(trial.trace.events, again.trace.events, strict=False)
    who = next((first.actor_id for first, second in pairs if first != second), "the group")
    return Violation(
        "nondeterminism",
        f"the same seed gave two different runs, first at {who}. Take time and chance from the "
        "Context, race with ctx.race and not asyncio.wait or as_completed, and keep nothing "
        "between runs in agents, patterns or fakes",
    )
