"""Cutting a failure down to the fewest faults that still give it."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from covey._checks.contract import Violation
from covey.sim._batch import Example
from covey.sim._faults import MISBEHAVIOUR, Fault, FaultSchedule
from covey.sim._guard import CpuWatchdog
from covey.sim._oracle import Oracle
from covey.sim._trial import Trial, cause_of

_MAX_TRIALS = 400


def shrink(oracle: Oracle, example: Example, watchdog: CpuWatchdog) -> tuple[Trial, Violation]:
    cause = cause_of(example.violation)
    best = oracle.play(example.seed, FaultSchedule(example.faults), unanimous=example.unanimous)
    violation = example.violation
    if example.by_rerun:
        return best, violation
    budget = _MAX_TRIALS // 10 if violation.check == "stuck" else _MAX_TRIALS
    candidates = _smaller(best.faults)
    while budget and not watchdog.tripped and (faults := next(candidates, None)) is not None:
        budget -= 1
        watchdog.trials_begun += 1
        trial = oracle.play(example.seed, FaultSchedule(faults), unanimous=example.unanimous)
        if same := [each for each in trial.violations if cause_of(each) == cause]:
            best, violation = trial, same[0]
            candidates = _smaller(best.faults)
    return best, violation


def _smaller(faults: Sequence[Fault]) -> Iterator[Sequence[Fault]]:
    """The smallest first; and so that a model is not blamed lightly, first without misbehaviour."""
    if not faults:
        return
    yield ()
    proper = [fault for fault in faults if fault.name not in MISBEHAVIOUR]
    if len(proper) < len(faults):
        yield proper
    if len(faults) > 1:
        yield from ([fault] for fault in faults)
    if len(faults) > 2:
        yield from itertools.combinations(faults, len(faults) - 1)
    if len(faults) > 3:
        yield from itertools.combinations(faults, 2)
    # Without an earlier fault there may be fewer tries, so the later ones must strike sooner.
    for gone in faults:
        rest = [fault for fault in faults if fault is not gone]
        for shift in (1, 2, 3):
            sooner = [replace(f, occurrence=max(1, f.occurrence - shift)) for f in rest]
            if sooner != rest:
                yield sooner
