"""Whether something was done again, judged by what the run's twin without faults did.

The oracle and the simulated person both ask here, so they cannot disagree about a call.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from covey._clock import EPOCH
from covey._runtime import TurnInfo
from covey.sim._ledger import Act, Origin, Write

WasAbandoned = Callable[[TurnInfo], bool]

# A number within thirty years of the virtual clock is taken for a time, and not for a count.
_CLOCK_RANGE = 1e9


def repeated_acts(
    acts: Sequence[Act], twins: Sequence[Act], was_abandoned: WasAbandoned
) -> Iterator[tuple[Act, Act]]:
    """Each use of one tool that repeats an earlier one, after that earlier one.

    Each use claims the twin's use that it is most like. It is a repeat if that has been claimed.
    One that is like none is on a path that only a fault opens, and is held against the others.
    """
    claimed: dict[int, Act] = {}
    for count, act in enumerate(acts):
        likeness = [_likeness(act, other) for other in twins]
        if most := max(likeness, default=0):
            best = [n for n, score in enumerate(likeness) if score == most]
            free = next((n for n in best if n not in claimed), None)
            if free is not None:
                claimed[free] = act
                continue
            first: Act | None = claimed[best[-1]]
        else:
            first = next((e for e in acts[:count] if _is_redone(e, act, was_abandoned)), None)
        if first is not None and not _answer_two_failures(first, act):
            yield first, act


def surplus(
    acts: Sequence[Act], twins: Sequence[Act], was_abandoned: WasAbandoned
) -> list[tuple[Act, Act]]:
    """The repeats that make more of it than the twin has, and do not just stand in for others."""
    if len(acts) <= len(twins):
        return []

    def is_usual(act: Act) -> bool:
        return any(_likeness(act, other) for other in twins)

    has_more = sum(map(is_usual, acts)) > len(twins)
    return [p for p in repeated_acts(acts, twins, was_abandoned) if has_more or not is_usual(p[1])]


def _likeness(act: Act, other: Act) -> int:
    """0 unless they are the same call, or come from the same statement."""
    own, others = act.call.input_parameters, other.call.input_parameters
    if own == others:
        return len(own) + 2
    if act.origin.site != other.origin.site:
        return 0
    return 1 + sum(others.get(name) == value for name, value in own.items())


def _is_redone(first: Act, again: Act, was_abandoned: WasAbandoned) -> bool:
    """The same call; or nearly the same, by a member who takes over an abandoned job."""
    old, new = first.call.input_parameters, again.call.input_parameters
    before, after = first.origin.turn, again.origin.turn
    if before.run.id != after.run.id:
        return False
    if old == new:
        return True
    same_job = before.task == after.task or before.message == after.message
    if after.is_pattern or is_same_turn(before, after) or not (same_job and was_abandoned(before)):
        return False
    changed = {name for name in new if old.get(name) != new[name]}
    only_the_key = changed <= set(again.key) and len(changed) < len(new)
    return only_the_key or first.origin.site == again.origin.site


def _answer_two_failures(first: Act, again: Act) -> bool:
    """An alert in an `except` block is due once for each failure, so the second repeats nothing."""
    one, other = first.origin, again.origin
    if one.handling is None or other.handling is None or one.handling is other.handling:
        return False
    # Attempts at one task share their effects, so only a retry under a new name repeats an alert.
    is_retried = one.turn.actor == other.turn.actor and one.turn.task != other.turn.task
    return not (is_retried and first.call == again.call and one.turn.run.id == other.turn.run.id)


def is_same_turn(one: TurnInfo, other: TurnInfo) -> bool:
    """Also across drives, each of which has a `TurnInfo` of its own."""
    return (one.run.id, one.key) == (other.run.id, other.key)


def amounts(value: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], float]:
    """What can add up in a value: each number, and the length of each text, list and mapping."""
    if isinstance(value, dict):
        found: dict[tuple[str, ...], float] = {path: len(value)}
        for name, inner in value.items():
            found |= amounts(inner, (*path, name))
        return found
    if isinstance(value, str) and value.isdecimal() and len(value) < 16:  # a count in a block
        value = int(value)
    if isinstance(value, str | list):
        return {path: len(value)}
    return {path: value} if type(value) in (int, float) and not _is_a_time(value) else {}


def _is_a_time(value: Any) -> bool:
    return type(value) in (int, float) and abs(value - EPOCH) < _CLOCK_RANGE


def without_times(value: Any) -> Any:
    """Plain data with each reading of the clock blanked, since no two runs share those."""
    if isinstance(value, dict):
        return {name: without_times(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_times(inner) for inner in value]
    return None if _is_a_time(value) else value


def repeated_write(writes: Sequence[Write], twins: Sequence[Write]) -> tuple[Origin, Origin] | None:
    """A statement that added to a value more often than in the twin, and left it further along.

    Gives who did so first and last. Setting a value twice is harmless, and so is
    a step that is taken back, as when a lock is released.
    """
    if not twins:
        return None
    end, twins_end = amounts(writes[-1].value), amounts(twins[-1].value)
    for before, write in reversed(list(itertools.pairwise(writes))):
        site = write.origin.site
        alike = [w for w in writes if w.after_reading and w.origin.site == site]
        due = sum(w.origin.site == site for w in twins)
        if not due and write.origin.handling is None and write.after_reading:
            # A member who takes over has a statement of its own for the same step.
            alike = [w for w in writes if w.after_reading and _is_same_job(w.origin, write.origin)]
            due = len(twins) if len({w.origin.site for w in alike}) > 1 else 0
        if not (write.after_reading and 0 < due < len(alike) and len(writes) > len(twins)):
            continue
        if isinstance(before.value, str) and not _grows(before.value, write.value):
            continue
        old, new = amounts(before.value), amounts(write.value)
        for path in old.keys() & new.keys() & end.keys() & twins_end.keys():
            if (new[path] - old[path]) * (end[path] - twins_end[path]) > 0:
                return alike[0].origin, write.origin
    return None


def _is_same_job(one: Origin, other: Origin) -> bool:
    return bool(one.turn.task) and one.turn.task == other.turn.task


def _grows(old: str, new: Any) -> bool:
    return isinstance(new, str) and (old in new or new.isdecimal())
