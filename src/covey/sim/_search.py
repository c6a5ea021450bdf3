"""The search: runs with no faults, then the seeds or all sets, then each failure cut and told."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version

from covey._adopt.member import has_adopted
from covey._checks.contract import Violation
from covey._trace.graph import Event
from covey.sim._ambient import dropping_quietly, watching_ambient
from covey.sim._batch import BATCH_SEEDS, LASTING, Player, Tally, rerun_differs, run_batch
from covey.sim._exhaustive import ExhaustiveSearch, Spread
from covey.sim._fakes import Recording
from covey.sim._faults import MISBEHAVIOUR, FaultSchedule, Menu, complexity
from covey.sim._guard import CpuWatchdog
from covey.sim._oracle import TWIN_CHECKS, Oracle, usual_counts
from covey.sim._replay_file import ReplayFile
from covey.sim._report import Coverage, Finding, Report
from covey.sim._shrink import shrink
from covey.sim._story import tell
from covey.sim._trial import Setup, Trial, cause_of

# Seeded values may rightly make a run fail, so one that completes is looked for among several.
_TRIES_WITHOUT_FAULTS = 20

Progress = Callable[[int], object] | None


class Search:
    """`calibrate` comes first. If it fails, there is only the report to make."""

    def __init__(self, setup: Setup, recording: Recording | None) -> None:
        self.setup = setup
        self.tally = Tally()
        self.notes = list(setup.fakes.notes)
        self._recording = recording
        self._oracle = Oracle(setup)
        self._findings: dict[object, Finding] = {}
        self._coverage: Coverage | None = None
        self._watchdog = CpuWatchdog()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        group = self.setup.group
        with self._watchdog.running(), watching_ambient(group), dropping_quietly(group):
            yield

    def _undisturbed(self, seed: int) -> Trial:
        self._watchdog.trials_begun += 1
        return self._oracle.twin(seed, True, self.setup.requests, None)

    def calibrate(self, first_seed: int, *, judge: bool = True) -> bool:
        """Find a run without faults that completes. Without one, the seeds would test nothing."""
        with self._watched():
            tried = []
            for seed in range(first_seed, first_seed + _TRIES_WITHOUT_FAULTS):
                tried.append(baseline := self._undisturbed(seed))
                self.tally.answered.update(baseline.world.answered)
                if not baseline.errors or baseline.violations:
                    break
            else:
                baseline = max(tried, key=lambda trial: trial.runs_completed)
            if not baseline.runs_completed or baseline.world.guard.violations:
                for violation in baseline.violations or [
                    _needs_a_fake(baseline, "the run", baseline.error)
                ]:
                    self.add(baseline, violation, 1)
                return False
            self._look_for_broken_members(baseline)
            self.notes += [
                f"Even with no faults, {run} fails: {e}" for run, e in baseline.errors.items()
            ]
            self._player = Player(self.setup, usual_counts(baseline), baseline.runs_completed)
            # Side by side, the runs give other chances than one by one, and may already clash.
            self._baseline = self._oracle.play(baseline.seed, FaultSchedule(), unanimous=True)
            if judge:
                difference = rerun_differs(self._oracle, self._baseline)
                for violation in filter(None, [*self._baseline.violations, difference]):
                    self.add(self._baseline, violation, 0)
        return True

    def _look_for_broken_members(self, baseline: Trial) -> None:
        """A run may complete by passing over a member who never works, and so is never tested."""
        broken = _never_answered(baseline)
        for seed in range(baseline.seed + 1, baseline.seed + _TRIES_WITHOUT_FAULTS):
            if broken:
                again = _never_answered(self._undisturbed(seed))
                broken = {name: event for name, event in broken.items() if name in again}
        for name, event in broken.items():
            error = f"{event.detail('error')!s:.200}"
            # Any other failure may be one that a fake or a script was written to cause.
            if event.detail("code") == "MEMBER_ERROR" and name not in self.setup.fakes.faked:
                self.add(baseline, _needs_a_fake(baseline, name, error), 1)
            else:
                self.notes.append(f"Even with no faults, {name} always fails: {error}")

    def try_seeds(
        self, seeds: range, names: Sequence[str], spread: Spread, progress: Progress
    ) -> None:
        work = functools.partial(run_batch, self._player, self._menu(names))
        batches = (seeds[n : n + BATCH_SEEDS] for n in range(0, len(seeds), BATCH_SEEDS))
        for tally in spread(work, batches) if seeds else ():
            self.tally.add(tally)
            if progress:
                progress(self.tally.seeds)
        if self.tally.seeds < len(seeds):
            self.notes.append("Some seeds were left out, because runs kept getting stuck.")

    def _menu(self, names: Sequence[str]) -> Menu:
        return Menu(names, self._baseline.world.faults.chances)

    def has_place_for(self, names: Sequence[str]) -> bool:
        menu = self._menu(names)
        return bool(menu.names.keys() & menu.chances.keys() or self.tally.fired or self._findings)

    def try_all_sets(
        self, most: int, budget: int, names: Sequence[str], spread: Spread, progress: Progress
    ) -> None:
        tally, seeds = Tally(), self.tally.seeds

        def report_progress(done: int) -> None:
            if progress:
                progress(seeds + done)

        search = ExhaustiveSearch(
            self._player, tuple(names), self._baseline.seed, spread, report_progress
        )
        coverage = search.run(most, budget, tally)
        # Nothing is proved of a group that the seeds, or a run with no faults, have broken.
        held = coverage.held and not (self._findings or self.tally.causes)
        self._coverage = dataclasses.replace(coverage, held=held)
        if seeds:
            self.tally.learn_from(tally)
        else:
            self.tally.add(tally)

    def shrink_failures(self) -> None:
        with self._watched():
            for cause, examples in self.tally.examples.items():
                shrunk = []
                for example in examples:
                    self._watchdog.trials_begun += 1
                    shrunk.append(shrink(self._oracle, example, self._watchdog))
                    if len(shrunk[-1][0].faults) <= 1:
                        break
                trial, violation = min(shrunk, key=lambda each: complexity(each[0].faults))
                self.add(trial, violation, self.tally.causes[cause])

    def require_completed(self, share: float) -> None:
        tally = self.tally
        counted = tally.seeds - tally.refused
        if tally.gave_up is None or tally.completed >= share * counted:
            return
        seed, unanimous, faults, cause, _ = tally.gave_up
        message = (
            f"{tally.completed:,} of {counted:,} runs completed ({tally.completed / counted:.1%}), "
            f"and min_completed is {share:.1%}. This one gave up: {cause.message}"
        )
        with self._watched():
            trial = Trial(self.setup, seed, FaultSchedule(faults), unanimous=unanimous)
        self.add(trial, Violation("min_completed", message), counted - tally.completed)

    def replay(self, file: ReplayFile) -> None:
        if not self.calibrate(file.seed, judge=False):
            return
        with self._watched():
            trial = self._oracle.play(
                file.seed, FaultSchedule(file.faults), unanimous=file.unanimous
            )
            difference = rerun_differs(self._oracle, trial)
        completed = trial.runs_completed >= self._player.completable
        self.tally.count(trial, completed)
        self.tally.reruns += 1
        for violation in filter(None, [*trial.violations, difference]):
            if file.twin or violation.check == file.check or violation.check not in TWIN_CHECKS:
                self.add(trial, violation, 1)
            else:
                self.notes.append(f"A new simulation would also find {violation}.")
        if file.check == "min_completed" and not completed:
            self.add(trial, Violation(file.check, f"it still gives up: {trial.error}"), 1)
        self.notes += [
            f"This fault found no place to strike: {fault}."
            for fault in file.faults
            if fault not in trial.faults
        ]

    def add(self, trial: Trial, violation: Violation, count: int) -> None:
        setup = self.setup
        first, *later = setup.requests
        file = ReplayFile(
            version=version("covey"),
            group=setup.group.name,
            definition=setup.group.digest,
            message=first.message,
            later_runs=[(each.message, each.conversation) for each in later],
            together=setup.together,
            facts=dict(setup.facts),
            conversation=first.conversation,
            answer=setup.answer,
            may_repeat=sorted(setup.may_repeat),
            unprotected=setup.unprotected,
            fakes=setup.fakes.faked,
            recording=self._recording,
            seed=trial.seed,
            unanimous=trial.world.unanimous,
            check=violation.check,
            twin=True,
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
            trace=trial.trace_of(violation),
            _struck=tuple(trial.world.faults.struck),
            _file=file,
            _by_seeds=self._coverage is None,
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
        if self.setup.unprotected:
            notes.append("Unprotected: after each crash, the run started again from the top.")
        adopted = has_adopted(self.setup.group)
        has_effects = any(tool.side_effecting for tool in stand_ins.tools.values())
        if (self.setup.unprotected or adopted) and not has_effects:
            notes.append(
                "No tool is named as side-effecting, so no doubled effect could be found. "
                "Name those that change the world, as with --side-effecting TOOL."
            )
        if self.setup.may_repeat:
            notes.append(f"Not checked for repeats: {', '.join(sorted(self.setup.may_repeat))}")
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
            unfired_faults=[name for name in faults if tally.seeds and name not in tally.fired],
            reruns=tally.reruns,
            notes=self.notes + notes,
            fatal_faults={name: _fatal(tally.alone[name]) for name in sorted(tally.alone)},
            coverage=self._coverage,
        )


def _fatal(struck_alone: dict[str, bool]) -> list[str]:
    """If it is enough that a fault strikes once, it goes without saying that an outage is too."""
    names = {name for name, is_fatal in struck_alone.items() if is_fatal}
    return sorted(names - {name + LASTING for name in names})


def _never_answered(trial: Trial) -> dict[str, Event]:
    """The members whose every turn failed, each with one of those failures."""
    events = (event for journal in trial.journals.values() for event in journal.events.values())
    ends = [event for event in events if event.kind == "agent_result"]
    excused = {e.actor_id for e in ends if e.status == "ok" or e.detail("code") == "CANCELLED"}
    return {event.actor_id: event for event in ends if event.actor_id not in excused}


def _needs_a_fake(trial: Trial, who: str, error: object) -> Violation:
    invented = [n for n, kind in trial.world.answered.items() if kind in ("seeded", "cooperative")]
    hint = f"Give a fake to whichever of these it relies on: {', '.join(invented)}"
    return Violation(
        "no_fault_run",
        f"even with no faults {who} fails, so the seeds would test nothing: {error}. "
        f"{hint if invented else 'Fix that, or the fake or script behind it'}",
    )
