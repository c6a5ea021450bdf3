"""The search: a run with no faults, then the seeds, then each failure shrunk and told."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from covey._checks.contract import Violation
from covey._errors import UsageError, require_number
from covey._parallel import spread
from covey._runtime import Group, group_spec, service_of
from covey._threads import blocking
from covey._trace.graph import Event
from covey.sim._batch import BATCH_SEEDS, Example, Tally, rerun_differs, run_batch
from covey.sim._fakes import Fakes, Recording
from covey.sim._faults import MISBEHAVIOUR, FaultSchedule, Menu, complexity, select
from covey.sim._guard import Stopwatch
from covey.sim._replay_file import ReplayFile
from covey.sim._report import Finding, Report
from covey.sim._shrink import shrink
from covey.sim._story import tell
from covey.sim._trial import Setup, Trial, cause_of

# Seeded values may rightly make a run fail, so one that completes is looked for among several.
_TRIES_WITHOUT_FAULTS = 20


def simulate(
    group: Group,
    message: str | None = None,
    *,
    seeds: int = 1000,
    first_seed: int = 0,
    fakes: Mapping[Any, Any] | None = None,
    from_run: str | None = None,
    faults: Sequence[str] | None = None,
    facts: Mapping[str, Any] | None = None,
    deps: Any = None,
    conversation: str | None = None,
    answer: str = "yes",
    jobs: int = 1,
    scheduler: str | None = None,
    progress: Callable[[int], object] | None = None,
) -> Report:
    """Run a group once for each seed, under that seed's faults. Its store is never written.

    Args:
        group: What to run.
        message: What each run is asked.
        seeds: How many runs.
        first_seed: The first run's seed.
        fakes: Maps a tool to a function of its arguments or to a result; an agent to a script, as
            for `ScriptedModel`; and any other member to a function of `message`. A name may
            stand for its tool or member.
        from_run: A recorded run, which answers where there is no fake, and gives the message.
        faults: The names in `FAULTS`, or kinds such as "tool", to draw from. Left out, all.
        facts: As for `Group.run`.
        deps: As for `Group.run`.
        conversation: As for `Group.run`.
        answer: What the person says to `ask_person`.
        jobs: Processes on this machine. The results are the same with any number.
        scheduler: A Dask scheduler's address, for many machines.
        progress: Called with the number of seeds done.

    Returns:
        The failures, each cut to the fewest faults, and what was never reached.

    Raises:
        UsageError: An argument is wrong, or nothing in the group can suffer `faults`.

    Example:
        >>> report = simulate(group, "Refund ch_104", seeds=200)  # doctest: +SKIP
        >>> assert report.passed  # doctest: +SKIP
    """
    require_number("seeds", seeds, least=1, whole=True)
    require_number("first_seed", first_seed, whole=True)
    require_number("jobs", jobs, least=1, whole=True)
    names = select(faults)
    _require_group(group)
    recording = None
    if from_run is not None:
        record, journal = blocking(service_of(group).get(from_run))
        if record.group != group.name:
            raise UsageError(f'Run "{from_run}" belongs to "{record.group}", not this group.')
        message = record.opening.message if message is None else message
        facts = record.opening.facts if facts is None else facts
        recording = Recording.of(journal)
    if message is None:
        raise UsageError("Give a message, or a recorded run to take it from.")
    search = _Search(group, message, fakes, recording, facts, deps, conversation, answer)
    with search.bounded():
        calm = search.run_without_faults(first_seed)
    if calm is not None:
        menu = Menu(names, calm.world.faults.chances)
        work = functools.partial(run_batch, search.setup, menu)
        every = range(first_seed, first_seed + seeds)
        batches = (every[n : n + BATCH_SEEDS] for n in range(0, seeds, BATCH_SEEDS))
        for tally in spread(work, batches, jobs=jobs, scheduler=scheduler):
            search.tally.add(tally)
            if progress:
                progress(search.tally.seeds)
        if search.tally.seeds < seeds:
            search.notes.append("Some seeds were left out, because runs kept getting stuck.")
        with search.bounded():
            search.shrink_failures()
        places = menu.names.keys() & menu.chances.keys()
        if faults and not (places or search.tally.fired or search.tally.causes):
            raise UsageError(
                f"Nothing in this group can suffer the faults {', '.join(faults)}, so the seeds "
                "test nothing. Choose others."
            )
    return search.report(names if calm else ())


def replay(
    group: Group,
    path: str | os.PathLike[str],
    *,
    fakes: Mapping[Any, Any] | None = None,
    deps: Any = None,
) -> Report:
    """Run one saved failure again, with exactly its faults.

    Args:
        group: The group that failed, or its repair.
        path: The file that `Finding.save` wrote.
        fakes: The same as when it was found.
        deps: As for `Group.run`.

    Returns:
        A report of that one run.

    Raises:
        UsageError: The file is no replay, is of another group, or needs fakes that are missing.
    """
    file = ReplayFile.read(Path(path))
    _require_group(group)
    if file.group != group.name:
        raise UsageError(f'{path}: was made for the group "{file.group}", not "{group.name}".')
    search = _Search(
        group, file.message, fakes, file.recording, file.facts, deps, file.conversation, file.answer
    )
    stand_ins = search.setup.fakes
    lacking = {*stand_ins.tools, *group_spec(group).everyone}.intersection(file.fakes).difference(
        stand_ins.faked
    )
    if lacking:
        raise UsageError(
            f"{path}: was made with fakes for {', '.join(sorted(lacking))}. Give them again, or "
            "it would not be the same run."
        )
    if file.definition != group_spec(group).digest:
        search.notes.append("This replay was made for another definition of the group.")
    if file.version != version("covey"):
        search.notes.append(f"This replay was made by another version of covey ({file.version}).")
    with search.bounded():
        if search.run_without_faults(file.seed, judge=False):
            trial = Trial(search.setup, file.seed, FaultSchedule(file.faults), plain=file.plain)
            search.tally.count(trial)
            search.tally.reruns += 1
            difference = rerun_differs(trial)
            for violation in filter(None, [*trial.violations, difference]):
                search.add(trial, violation, 1)
            search.notes += [
                f"This fault found no place to strike: {fault}."
                for fault in file.faults
                if fault not in trial.faults
            ]
    return search.report(())


def _require_group(group: object) -> None:
    if not isinstance(group, Group):
        raise UsageError(f"A simulation takes a covey.Group, not {group!r:.80}.")


class _Search:
    def __init__(
        self,
        group: Group,
        message: str,
        fakes: Mapping[Any, Any] | None,
        recording: Recording | None,
        facts: Mapping[str, Any] | None,
        deps: Any,
        conversation: str | None,
        answer: str,
    ) -> None:
        spec = group_spec(group)
        stand_ins = Fakes(spec, fakes or {}, recording or Recording())
        self.setup = Setup(spec, message, stand_ins, facts or {}, deps, conversation, answer)
        self.tally = Tally()
        self.notes = list(stand_ins.notes)
        self._recording = recording
        self._findings: dict[object, Finding] = {}
        self._stopwatch = Stopwatch()

    def bounded(self) -> contextlib.AbstractContextManager[None]:
        return self._stopwatch.running()

    def run_without_faults(self, first_seed: int, *, judge: bool = True) -> Trial | None:
        """A run that completes. Without one, the seeds would test nothing."""
        first = None
        for seed in range(first_seed, first_seed + _TRIES_WITHOUT_FAULTS):
            self._stopwatch.laps += 1
            trial = Trial(self.setup, seed, FaultSchedule(), plain=True)
            self.tally.answered.update(trial.world.answered)
            first = first or trial
            if trial.completed or trial.violations:
                break
        usable = trial.completed and not trial.world.guard.violations
        if judge or not usable:
            difference = rerun_differs(trial) if usable else None
            for violation in filter(None, [*trial.violations, difference]):
                self.add(trial, violation, 0 if usable else 1)
        if first is not None and not (trial.completed or trial.violations):
            self.add(first, _needs_a_fake(first, "the run", first.error), 1)
        if usable:
            self._look_for_broken_members(trial)
        return trial if usable else None

    def _look_for_broken_members(self, calm: Trial) -> None:
        """A run may complete by passing over a member who never works, and so is never tested."""
        broken = _never_answered(calm)
        for seed in range(calm.seed + 1, calm.seed + _TRIES_WITHOUT_FAULTS):
            if broken:
                self._stopwatch.laps += 1
                again = _never_answered(Trial(self.setup, seed, FaultSchedule(), plain=True))
                broken = {name: event for name, event in broken.items() if name in again}
        for name, event in broken.items():
            error = f"{event.detail('error')!s:.200}"
            # Any other failure may be one that a fake or a script was written to cause.
            if event.detail("code") == "MEMBER_ERROR" and name not in self.setup.fakes.faked:
                self.add(calm, _needs_a_fake(calm, name, error), 1)
            else:
                self.notes.append(f"Even with no faults, {name} always fails: {error}")

    def shrink_failures(self) -> None:
        for cause, examples in self.tally.examples.items():
            shrunk = []
            for example in examples:
                self._stopwatch.laps += 1
                shrunk.append(self._shrink(example))
                if len(shrunk[-1][0].faults) <= 1:
                    break
            trial, violation = min(shrunk, key=lambda each: complexity(each[0].faults))
            self.add(trial, violation, self.tally.causes[cause])

    def _shrink(self, example: Example) -> tuple[Trial, Violation]:
        if example.violation.check == "nondeterminism":
            trial = Trial(self.setup, example.seed, FaultSchedule(example.faults))
            return trial, example.violation
        return shrink(self.setup, example, self._stopwatch)

    def add(self, trial: Trial, violation: Violation, count: int) -> None:
        setup = self.setup
        file = ReplayFile(
            version=version("covey"),
            group=setup.group.name,
            definition=setup.group.digest,
            message=setup.message,
            facts=dict(setup.facts),
            conversation=setup.conversation,
            answer=setup.answer,
            fakes=setup.fakes.faked,
            recording=self._recording,
            seed=trial.seed,
            plain=trial.world.plain,
            check=violation.check,
            faults=trial.faults,
        )
        finding = Finding(
            seed=trial.seed,
            check=violation.check,
            message=violation.message,
            faults=tuple(trial.faults),
            count=count,
            event_id=violation.event_id,
            story=tuple(tell(trial, violation)),
            trace=trial.trace,
            _struck=tuple(trial.world.faults.struck),
            _file=file,
        )
        cause = cause_of(violation), any(fault.name in MISBEHAVIOUR for fault in trial.faults)
        if known := self._findings.get(cause):
            finding = min(known, finding, key=lambda each: complexity(each.faults))
            finding = dataclasses.replace(finding, count=known.count + count)
        self._findings[cause] = finding

    def report(self, faults: Sequence[str]) -> Report:
        tally, runs = self.tally, max(self.tally.seeds, 1)
        failures = [dataclasses.replace(f, count=max(f.count, 1)) for f in self._findings.values()]
        notes = [
            f"{code} is an exception that your own code let out, such as {example}"
            for code, example in sorted(tally.uncaught.items())
        ]
        stand_ins = self.setup.fakes
        # A remote member's job is a tool's call, but is reported under the member's name.
        everyone = self.setup.group.everyone.values()
        jobs = {n for a in everyone if a.is_remote and a.name in tally.answered for n in a.tools}
        if unused := [
            n for n in stand_ins.faked if n not in tally.answered and n not in stand_ins.tools
        ]:
            notes.append(f"Fakes never used: {', '.join(unused)}")
        return Report(
            group=self.setup.group.name,
            seeds=tally.seeds,
            digest=tally.digest.hex() or "none",
            failures=sorted(failures, key=lambda f: (f.misbehaviour, len(f.faults))),
            completed=tally.completed,
            errors=dict(tally.errors.most_common()),
            needed_person=tally.needed_person,
            mean_seconds=round(tally.seconds / runs, 3),
            max_seconds=round(tally.slowest, 3),
            mean_tokens=round(tally.tokens / runs, 1),
            stand_ins=dict(sorted(tally.answered.items())),
            unreached_tools=[
                n for n in stand_ins.tools if n not in tally.answered and n not in jobs
            ],
            faults_fired=dict(sorted(tally.fired.items())),
            unfired_faults=[name for name in faults if name not in tally.fired],
            reruns=tally.reruns,
            notes=self.notes + notes,
        )


def _never_answered(trial: Trial) -> dict[str, Event]:
    """The members whose every turn failed, each with one of those failures."""
    ends = [event for event in trial.trace.events if event.kind == "agent_result"]
    excused = {e.actor_id for e in ends if e.status == "ok" or e.detail("code") == "CANCELLED"}
    return {event.actor_id: event for event in ends if event.actor_id not in excused}


def _needs_a_fake(trial: Trial, who: str, error: object) -> Violation:
    invented = [n for n, kind in trial.world.answered.items() if kind in ("seeded", "cooperative")]
    hint = f"Give a fake to whichever of these it relies on: {', '.join(invented)}"
    return Violation(
        "no_fault_run",
        f"even with no faults {who} fails, so the seeds would test nothing: {error}. "
        f"{hint if invented else 'Mend that, or the fake or script behind it'}",
    )
