"""Plays a trial and judges it against its twin: the same runs, one at a time, with no faults."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from covey._checks.contract import Violation
from covey._runtime import spell
from covey.sim._faults import Fault, FaultSchedule
from covey.sim._ledger import Act, Ledger, Origin, Shared
from covey.sim._repeats import amounts, is_same_turn, repeated_write, surplus, without_times
from covey.sim._trial import COUNTS, Request, Setup, Trial
from covey.sim._updates import appends_to

# What a lone run can be found to break only by comparison with its twin.
TWIN_CHECKS = ("double_effect", "double_write", "lost_effect")

_LIMIT_CODES = ("MAX_TURNS", "MAX_DEPTH", "MAX_TOKENS", "MAX_COST")
# Before a run is blamed, it is held against this many orders of the runs, and this many timings.
_ORDERS, _TIMINGS = 24, 8
_TWINS_KEPT = 64


class Oracle:
    """Most trials need no twin of their own, since they do no more than the usual one.

    Args:
        setup: What to run.
        usual: How often one run without faults used each tool and wrote each value. A trial that
            stays within that is not looked at further. Left out, all that did something twice are.
    """

    def __init__(self, setup: Setup, usual: dict[str | Shared, int] | None = None) -> None:
        self.setup = setup
        self._usual = usual or {}
        self._may_repeat = {*setup.may_repeat, *map(appends_to, setup.may_repeat)}
        self.twin = functools.lru_cache(_TWINS_KEPT)(self._play_twin)

    def _play_twin(
        self, seed: int, unanimous: bool, order: tuple[Request, ...], timing_seed: int | None
    ) -> Trial:
        setup = dataclasses.replace(self.setup, requests=order, together=False)
        return Trial(setup, seed, FaultSchedule(), unanimous=unanimous, timing_seed=timing_seed)

    def play(self, seed: int, schedule: FaultSchedule, *, unanimous: bool = False) -> Trial:
        """A trial, with its failed runs resumed and all its violations found."""
        trial = self._play(seed, schedule, unanimous)
        if trial.faults or self.setup.together:
            if trial.errors and not trial.violations:
                self._check_leftovers(trial)
            if trial.errors and not trial.violations:
                trial.resume_failed()
            self._compare(trial)
            if trial.errors and not trial.violations:
                self._check_recovery(trial)
        return trial

    def _play(self, seed: int, schedule: FaultSchedule, unanimous: bool) -> Trial:
        def twin() -> Ledger:
            return self.twin(seed, unanimous, self.setup.requests, None).world.ledger

        return Trial(self.setup, seed, schedule, unanimous=unanimous, twin=twin)

    def _own_twin(self, trial: Trial, order: Sequence[Request] | None = None) -> Trial:
        return self.twin(
            trial.seed, trial.world.unanimous, tuple(order or self.setup.requests), None
        )

    def _twins(self, trial: Trial) -> Iterator[Trial]:
        """Its own twin, and then others that a run without faults could just as well have been."""
        requests = self.setup.requests
        # A run that failed and was resumed has in effect come last, or not at all.
        is_reordered = self.setup.together or trial.errors
        orders = itertools.permutations(requests) if is_reordered else [requests]
        for order in itertools.islice(orders, _ORDERS):
            yield self._own_twin(trial, order)
        for timing_seed in range(1, _TIMINGS):
            yield self.twin(trial.seed, trial.world.unanimous, requests, -timing_seed)

    def _compare(self, trial: Trial) -> None:
        ledger, usual = trial.world.ledger, self._usual
        for what, value, violation in ledger.overwrites:
            if not self._ends_as_in_a_twin(trial, what, value):
                trial.violations[violation] = None
        # What a model chooses to do twice is not done twice by a retry. A contract can forbid it.
        if any(fault.name == "model.repeated_call" for fault in trial.faults):
            return
        for tool, acts in ledger.acts.items():
            if len(acts) > usual.get(tool, 1) and tool not in self._may_repeat:
                self._check_acts(trial, tool, acts)
        for what, writes in ledger.writes.items():
            if len(writes) > usual.get(what, 1) and what.name not in self._may_repeat:
                self._check_writes(trial, what)
        if ledger.handovers and all(run.completed for run in trial.runs.values()):
            self._check_lost_effects(trial)
            if self.setup.together and not trial.violations:
                self._check_lost_updates(trial)

    def _ends_as_in_a_twin(self, trial: Trial, what: Shared, value: Any) -> bool:
        """Two runs that fill one cache, or each note that they came last, lose nothing."""

        def end_of(other: Trial) -> Any:
            writes = other.world.ledger.writes.get(what)
            return without_times(writes[-1].value) if writes else None

        end = end_of(trial)
        return without_times(value) == end and any(end_of(t) == end for t in self._twins(trial))

    def _check_acts(self, trial: Trial, tool: str, acts: Sequence[Act]) -> None:
        def made_by(other: Trial) -> Sequence[Act]:
            return other.world.ledger.acts.get(tool, ())

        def repeats(twin: Trial) -> list[tuple[Act, Act]]:
            return surplus(acts, made_by(twin), trial.world.was_abandoned)

        own = self._own_twin(trial)
        found = repeats(own)
        if not (found and all(map(repeats, self._twins(trial)))):
            return
        for first, again in found:
            less_disturbed = self._undisturbed_since(trial, first.origin, again.origin)
            if less_disturbed is None or len(made_by(less_disturbed)) < len(acts):
                break
        else:
            return
        what = f"{spell(first.call):.200} was applied twice"
        if first.call != again.call:
            what = f"{spell(first.call):.200} was applied, and again as {spell(again.call):.200}"
        if self.setup.together and first.origin.turn.run.id != again.origin.turn.run.id:
            check, usually = "stale_check", "if the runs come one after another"
        else:
            check, usually = "double_effect", "without faults"
        counts = f"{_times(len(acts))} here, and {_times(len(made_by(own)))} {usually}"
        message = f"{what}, {_how(trial, first.origin, again.origin)}{COUNTS}{counts}"
        trial.violations[Violation(check, message)] = again.origin.turn.run.id

    def _check_writes(self, trial: Trial, what: Shared) -> None:
        writes = trial.world.ledger.writes[what]
        twins = self._own_twin(trial).world.ledger.writes.get(what, [])
        found = repeated_write(writes, twins)
        others = (twin.world.ledger.writes.get(what, ()) for twin in self._twins(trial))
        if found is None:
            return
        if not all(repeated_write(writes, each) for each in others if each):
            return
        first, again = found
        if less_disturbed := self._undisturbed_since(trial, first, again):
            if len(less_disturbed.world.ledger.writes.get(what, ())) >= len(writes):
                return
        is_race = self.setup.together and not any(
            a.origin.turn.run.id == b.origin.turn.run.id and a.origin.site == b.origin.site
            for a, b in itertools.combinations(writes, 2)
        )
        message = (
            f'"{what.name}" was added to twice, {_how(trial, first, again)}. It ends with '
            f"value={writes[-1].value!r:.80}, and undisturbed with value={twins[-1].value!r:.80}"
        )
        check = "stale_check" if is_race else "double_write"
        trial.violations[Violation(check, message)] = again.turn.run.id

    def _undisturbed_since(self, trial: Trial, first: Origin, again: Origin) -> Trial | None:
        """The trial with no fault after the first of two steps, if the second simply followed it.

        A fault can lead to a path that does a thing twice by design, as that trial then does too.
        """
        if not _simply_follows(trial, first, again):
            return None
        faults: Sequence[Fault] = trial.faults[: first.faults_before]
        less_disturbed = self._play(trial.seed, FaultSchedule(faults), trial.world.unanimous)
        less_disturbed.resume_failed()
        return less_disturbed

    def _check_lost_effects(self, trial: Trial) -> None:
        """An attempt marked the work as done and failed, and the next believed the mark."""
        world, ledger = trial.world, trial.world.ledger
        for what, write, reader in ledger.handovers:
            writer = write.origin.turn
            if not world.was_abandoned(writer) or world.was_abandoned(reader):
                continue
            twin = self._own_twin(trial).world.ledger
            is_usual = any(w.origin.site == write.origin.site for w in twin.writes.get(what, ()))
            did_otherwise = any(
                ledger.was_asked_by(reader, tool) for tool in ledger.acts.keys() - twin.acts.keys()
            )
            if not is_usual or did_otherwise or _met_a_failure(trial, reader.event_id):
                continue
            for tool, acts in twin.acts.items():
                made = len(ledger.acts.get(tool, ()))
                is_its_job = reader.actor == writer.actor or reader.task == writer.task
                due = next((a for a in acts if a.origin.turn.actor == writer.actor), None)
                if not (due and is_its_job) or ledger.was_asked_by(reader, tool):
                    continue
                if all(made < len(t.world.ledger.acts.get(tool, ())) for t in self._twins(trial)):
                    message = (
                        f"the run completed without {spell(due.call):.200}: {write.origin} set "
                        f'"{what.name}" in an attempt that then failed, and {reader.actor} '
                        "believed it"
                    )
                    trial.violations[Violation("lost_effect", message)] = reader.run.id
                    return

    def _check_lost_updates(self, trial: Trial) -> None:
        """A value ends as if one of the runs had never written it, though all of them did."""
        if not all(fault.name.startswith("schedule.") for fault in trial.faults):
            return  # any other fault may rightly change what is written
        for what, writes in trial.world.ledger.writes.items():
            end, is_halfway = amounts(writes[-1].value), False
            for twin in self._twins(trial):
                steps = [amounts(w.value) for w in twin.world.ledger.writes.get(what, ())]
                if len(steps) != len(writes) or steps[-1] == end:
                    break
                is_halfway |= end in steps
            else:
                if is_halfway:
                    expected = self._own_twin(trial).world.ledger.writes[what][-1].value
                    message = (
                        f'{writes[-1].origin} wrote "{what.name}" from a stale reading, over '
                        f"another run's write. It ends with value={writes[-1].value!r:.80}, and "
                        f"one run after another with value={expected!r:.80}"
                    )
                    run_id = writes[-1].origin.turn.run.id
                    trial.violations[Violation("lost_update", message)] = run_id

    def _check_leftovers(self, trial: Trial) -> None:
        """A run that no fault struck failed on what an earlier one had left half done."""
        if self.setup.together:  # there, a run may rightly refuse to work beside another
            return
        for what, write, reader in reversed(trial.world.ledger.handovers):
            culprit, victim = write.origin.turn.run.id, trial.runs[reader.run.id]
            if culprit == victim.id or culprit not in trial.errors:
                continue
            if victim.completed or victim.was_disturbed:
                continue
            # It may simply need what the failed run was to do. Then it fails without that run too.
            rest = [request for request in self.setup.requests if request.run_id != culprit]
            twins = self._own_twin(trial), self._own_twin(trial, rest)
            if all(twin.runs[victim.id].completed for twin in twins):
                message = (
                    f'{write.origin} left "{what.name}" at value={write.value!r:.80} in a run that '
                    f"did not complete, and so the next fails with no fault: {victim.error}"
                )
                trial.violations[Violation("leftover_state", message)] = victim.id
                return

    def _check_recovery(self, trial: Trial) -> None:
        """A clean failure is no bug, so long as the group works again once the faults stop."""
        run = next((run for run in trial.runs.values() if run.error and not run.is_gone), None)
        if run is None or run.error is None:
            return
        rules = (rule for c, _ in self.setup.group.contracts for rule in c.at_most_once.values())
        if run.error.code in _LIMIT_CODES:
            found = Violation("limit", f"it can never finish, as {run.error}")
        elif any(rule.scope != "run" for rule in rules):
            return  # a second run would rightly be refused
        elif error := trial.run_anew(run.request):
            found = Violation("stuck", f"after the faults stop, even a new run fails: {error}")
        else:
            return
        if not any(twin.errors for twin in itertools.islice(self._twins(trial), _ORDERS)):
            trial.violations[found] = run.id


def usual_counts(baseline: Trial) -> dict[str | Shared, int]:
    ledger = baseline.world.ledger
    counts: dict[str | Shared, int] = {tool: len(acts) for tool, acts in ledger.acts.items()}
    return counts | {what: len(writes) for what, writes in ledger.writes.items()}


def _simply_follows(trial: Trial, first: Origin, again: Origin) -> bool:
    """Whether they are in one run, not side by side, and with no failure between them."""
    one, other = first.turn, again.turn
    if one.run.id != other.run.id:
        return False
    events = trial.journals[one.run.id].events
    if any(
        e.status == "failed" and first.time <= (e.ended or 0) <= again.time for e in events.values()
    ):
        return False
    if all(map(operator.eq, one.lineage, other.lineage)):  # one turn, or one inside the other
        return True
    end, start = events.get(f"{one.event_id}r"), events.get(other.event_id)
    return bool(end and start and end.status == "ok" and (end.ended or 0) <= (start.started or 0))


def _met_a_failure(trial: Trial, turn_id: str) -> bool:
    """Whether a call of this turn failed, which would explain why it left something out."""
    for journal in trial.journals.values():
        inside = {turn_id}
        for event in journal.events.values():
            if inside.intersection(event.depends_on) and event.event_id != f"{turn_id}r":
                if event.status == "failed":
                    return True
                inside.add(event.event_id)
    return False


def _how(trial: Trial, first: Origin, again: Origin) -> str:
    """What made the second happen."""
    one, other = first.turn, again.turn
    if one.run.id != other.run.id:
        return f"by {first} in one run and {again} in another"
    if is_same_turn(one, other):
        if one is not other:
            return f"by {again}, before and after a restart"
        return f"by {again}, which tried again within its turn"
    if one.actor == other.actor:
        return f"by two attempts of {again}"
    events = trial.journals[one.run.id].events
    end = events.get(f"{one.event_id}r")
    if end is not None and end.status != "ok" and end.detail("code") != "CANCELLED":
        return f"by {first} and, once that had failed, by {again}"
    return f"by {first} and by {again}, in a race or after a reassignment"


def _times(count: int) -> str:
    return {0: "never", 1: "once", 2: "twice"}.get(count, f"{count} times")
