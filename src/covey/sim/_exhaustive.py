"""Every set of up to N faults, each tried once.

A run is a function of its faults. So the sets form a tree: a run's children add one fault at a
chance that came after its own last one struck. That reaches the places which only an earlier fault
opens, and never reaches a set twice.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec

from covey._runtime import entries
from covey.sim._batch import BATCH_SEEDS, Player, Tally
from covey.sim._faults import FAMILIAR, OUTAGES, Fault, FaultSchedule, place_of, shuffled
from covey.sim._report import Coverage
from covey.sim._trial import Trial

# These spend none of a member's time or retries. If one leaves the journal and the world as they
# would have been, then whatever a later fault does after it, that fault does without it.
_TRACELESS = ("process.", "store.", "person.twice", "message.duplicate")
# As shares of the deadline: one that fits, though two do not; and one that is too long.
_DELAYS = (0.6, 2.0)
# All other orders of four branches.
_MOST_ORDERS = 23

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Chance(NamedTuple):
    """A place where a fault can strike. The fields are those of `FaultSchedule.roll`."""

    place: str
    target: str
    occurrence: int
    scale: float
    form: str = ""
    step: int | None = None


class _Recorder(FaultSchedule):
    """Gives its faults, and notes every chance since the latest of them struck."""

    counts_steps = True

    def __init__(self, faults: Iterable[Fault]) -> None:
        super().__init__(faults)
        self.since: list[Chance] = []

    def roll(self, place: str, target: str, scale: float = 60, form: str = "") -> Fault | None:
        fault = super().roll(place, target)
        if place != "member" and not self.stopped:
            self.since.append(Chance(place, target, self.chances[place, target], scale, form))
        return fault

    def roll_step(self, member: str, occurrence: int, scale: float, step: int) -> None:
        if not self.stopped:
            self.since.append(Chance("member", member, occurrence, scale, "", step))

    def fire(self, fault: Fault, victim: str | None = None) -> None:
        super().fire(fault, victim)
        self.since = []


def _forms(name: str, chance: Chance) -> Iterator[tuple[float, int]]:
    """The `seconds` and `variant` of each form of a fault that can differ from the others here."""
    scale, is_effect = min(chance.scale, 1e6), chance.form == "effect"
    delays = [share * scale for share in _DELAYS]
    if name in OUTAGES:
        # For an effect, an odd variant says that it was not done, and an even one leaves doubt.
        yield from itertools.product((0, delays[-1]), (1, 0) if is_effect else (0,))
    elif name == "tool.timeout":
        # It raises, or it hangs. With no effect to leave behind, the first is `tool.error`.
        yield from ((0, variant) for variant in ((1, 3) if is_effect else (3,)))
    elif name == "tool.slow":
        yield from itertools.product(delays, (0, 1) if is_effect else (0,))
    elif name == "schedule.shuffle":
        yield from ((0, variant) for variant in _shuffles(int(scale)))
    elif name == "schedule.late_start":
        yield from ((share * scale, 0) for share in (0.01, 0.1, 1, 100))
    elif name in ("store.unavailable", "store.takeover", "person.late", "member.recover"):
        yield delays[0], 0
    elif name in (
        "model.slow",
        "member.pause",
        "message.delay",
        "message.reorder",
        "message.partition",
    ):
        yield from ((seconds, 0) for seconds in delays)
    elif name in ("model.malformed", "model.repeated_call", "model.cut_off"):
        yield from ((0, variant) for variant in (0, 1))
    elif (name, chance.form) != ("person.deny", "doubt"):
        yield 0, 0


@functools.cache
def _shuffles(branches: int) -> list[int]:
    by_order: dict[tuple[int, ...], int | None] = {tuple(range(branches)): None}
    wanted = min(math.factorial(min(branches, 5)), _MOST_ORDERS + 1)
    for variant in itertools.count():
        if len(by_order) == wanted:
            break
        by_order.setdefault(tuple(shuffled(branches, variant)), variant)
    return [variant for variant in by_order.values() if variant is not None]


@functools.lru_cache(10_000)
def _faults_at(chance: Chance, names: tuple[str, ...]) -> list[Fault]:
    # If the world has not moved since the last write, a kill before this one is a kill after that.
    is_redundant = chance.form == "quiet" and "process.kill_after" in names
    return [
        Fault(name, chance.target, chance.occurrence, seconds, variant, chance.step)
        for name in names
        if place_of(name) == chance.place and not (is_redundant and name == "process.kill_before")
        for seconds, variant in _forms(name, chance)
    ]


class _Node(NamedTuple):
    """A set of faults that broke nothing, and where one more could strike."""

    faults: tuple[Fault, ...]
    chances: list[Chance]
    outcome: bytes


class _Task(NamedTuple):
    faults: tuple[Fault, ...]
    parents_outcome: bytes


class _Batch(NamedTuple):
    tally: Tally
    nodes: list[_Node]
    # The chances that need not be tried, since the fault before them left no trace.
    pruned: list[Chance]


def _outcome(trial: Trial) -> bytes:
    """A digest of all that was journaled and done, in order. Times are left out."""
    facts: list[Any] = [[run.completed, run.is_gone] for run in trial.runs.values()]
    for journal in trial.journals.values():
        for entry in journal.ended.values():
            if isinstance(entry, entries.Answered | entries.Called | entries.Noted):
                facts.append([entry.key, entry.event.payload, entry.event.tool_call])
            else:
                facts.append(entry)
    ledger = trial.world.ledger
    facts += [act.call for acts in ledger.acts.values() for act in acts]
    facts += [write.value for writes in ledger.writes.values() for write in writes]
    return blake2b(msgspec.json.encode(facts), digest_size=12).digest()


def _try_sets(player: Player, seed: int, is_last: bool, tasks: Sequence[_Task]) -> _Batch:
    batch = _Batch(Tally(), [], [])

    def keep(trial: Trial, task: _Task, chances: list[Chance]) -> None:
        if is_last or trial.violations or len(trial.faults) < len(task.faults):
            return
        outcome = _outcome(trial)
        if outcome == task.parents_outcome and task.faults[-1].name.startswith(_TRACELESS):
            batch.pruned.extend(chances)
        else:
            batch.nodes.append(_Node(task.faults, chances, outcome))

    with player.playing(batch.tally) as play:
        for task in tasks:
            recorder = _Recorder(task.faults)
            trial = play(seed, FaultSchedule(task.faults) if is_last else recorder, True)
            if trial is None:
                break
            keep(trial, task, recorder.since)
            del trial  # so that it is collected while it is young
    return batch


def _unfamiliarity(fault: Fault) -> int:
    return 2 if fault.name not in FAMILIAR else bool(fault.seconds)


def _children(nodes: Sequence[_Node], names: tuple[str, ...]) -> Iterator[_Task]:
    """The commonest faults come first, so that a budget is spent where it is likeliest to pay."""
    ranks = [sum(map(_unfamiliarity, node.faults)) for node in nodes]
    for rank in range(max(ranks, default=0) + 3):
        for node, own in zip(nodes, ranks, strict=True):
            for chance in node.chances if 0 <= rank - own <= 2 else ():
                for fault in _faults_at(chance, names):
                    if own + _unfamiliarity(fault) == rank:
                        yield _Task((*node.faults, fault), node.outcome)


def _count(chances: Iterable[Chance], names: tuple[str, ...]) -> int:
    return sum(len(_faults_at(chance, names)) for chance in chances)


@dataclasses.dataclass
class ExhaustiveSearch:
    """`names` are the faults to try, and `seed` gives the stand-ins' values in every run."""

    player: Player
    names: tuple[str, ...]
    seed: int
    spread: Spread
    progress: Callable[[int], object]

    def run(self, most_faults: int, budget: int, tally: Tally) -> Coverage:
        """Single faults are all tried. Larger sets are tried until one breaks something."""
        nodes = _try_sets(self.player, self.seed, False, [_Task((), b"")]).nodes
        if not nodes:  # the run with no faults has a finding, which calibration has reported
            return Coverage(
                most_faults=most_faults, covered=0, places=0, tried=0, pruned=0, left=0, held=False
            )
        places: set[object] = set()
        pruned = covered = left = 0
        while covered < most_faults and not (left or tally.causes):
            chances = [chance for node in nodes for chance in node.chances]
            places |= _places(chances, self.names)
            left, is_last = _count(chances, self.names), covered + 1 == most_faults
            tasks = itertools.islice(_children(nodes, self.names), budget - tally.seeds)
            batches = iter(lambda tasks=tasks: list(itertools.islice(tasks, BATCH_SEEDS)), [])  # type: ignore[misc]
            nodes = []
            for batch in self.spread(
                functools.partial(_try_sets, self.player, self.seed, is_last), batches
            ):
                tally.add(batch.tally)
                nodes += batch.nodes
                left -= batch.tally.seeds
                pruned += _count(batch.pruned, self.names)
                self.progress(tally.seeds)
                if tally.causes and covered:
                    break
            covered += not left
        return Coverage(
            most_faults=most_faults,
            covered=covered,
            places=len(places),
            tried=tally.seeds,
            pruned=pruned,
            left=left,
            held=not tally.causes,
        )


def _places(chances: Collection[Chance], names: tuple[str, ...]) -> set[object]:
    return {(c.place, c.target, c.occurrence, c.step) for c in chances if _faults_at(c, names)}
