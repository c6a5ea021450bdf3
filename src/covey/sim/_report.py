"""What a simulation found, and what it did not reach."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from covey._checks.junit import JUnitCase, junit_xml
from covey._files import write_atomically
from covey._trace.graph import Trace
from covey._words import counted
from covey.sim._faults import MISBEHAVIOUR, Fault
from covey.sim._replay_file import ReplayFile

_STAND_INS = {
    "cooperative": "the cooperative stand-in model",
    "script": "your script",
    "fake": "your fake",
    "recording": "the recorded run",
    "seeded": "seeded values",
    "pure": "the real body (pure)",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One bug, shrunk to the fewest faults that reproduce it. `count` runs hit it."""

    seed: int
    check: str
    message: str
    faults: tuple[Fault, ...]
    count: int
    event_id: str | None
    """The event of `trace` that broke the rule, if one did."""
    story: tuple[str, ...] = dataclasses.field(repr=False)
    trace: Trace = dataclasses.field(repr=False)
    _struck: tuple[tuple[str, ...], ...] = dataclasses.field(repr=False)
    _file: ReplayFile = dataclasses.field(repr=False)
    _by_seeds: bool = dataclasses.field(default=True, repr=False)

    @property
    def misbehaviour(self) -> bool:
        """Whether it needs a misbehaving model. If not, the coordination is at fault."""
        return any(fault.name in MISBEHAVIOUR for fault in self.faults)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file that `covey.sim.replay` and `covey sim --replay` run again.

        Args:
            path: Where.
        """
        self._file.write(Path(path))

    def __str__(self) -> str:
        title = f"{self.check}, in {counted(self.count, 'seed')} (shown: seed {self.seed})"
        if not self._by_seeds:
            title = f"{self.check}, in {counted(self.count, 'run')}"
        return "\n  ".join([title, *self.story])

    def to_dict(self) -> dict[str, Any]:
        """The finding as `covey sim --json` prints it.

        Returns:
            Plain data, without the trace.
        """
        names = ("seed", "check", "message", "count", "misbehaviour", "event_id")
        faults = [msgspec.structs.asdict(fault) for fault in self.faults]
        plain = {name: getattr(self, name) for name in names}
        return {**plain, "faults": faults, "story": list(self.story)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Coverage:
    """How far an exhaustive search came. `str(coverage)` says what that proves.

    Attributes:
        most_faults: The largest sets that were asked for.
        covered: Every set of up to this many faults was tried, or cannot differ from one that was.
        places: At how many places a fault could strike, with those that only other faults open.
        tried: How many sets were run.
        pruned: How many were not, since an earlier fault in them had left no trace.
        left: How many sets of `covered + 1` faults were still to be tried when it stopped.
        held: Whether none of those that were tried broke anything.
    """

    most_faults: int
    covered: int
    places: int
    tried: int
    pruned: int
    left: int
    held: bool

    @property
    def proved(self) -> bool:
        """Whether no set of up to `most_faults` faults breaks the group."""
        return self.held and self.covered == self.most_faults

    def __str__(self) -> str:
        among = f"among {counted(self.places, 'place')}"
        work = f"{self.tried:,} tried" + f", {self.pruned:,} pruned" * bool(self.pruned)
        rest = f"{self.left:,} sets of {counted(self.covered + 1, 'fault')} are left"
        if not (self.held or self.places or self.covered):
            return "Not proved: a run with no faults has a finding, so no set of faults was tried."
        if not self.held:
            return f"Not proved, because of the findings. It looked {among} ({work})."
        sets = "single fault" if self.covered == 1 else f"set of {self.covered} faults"
        if self.proved:
            return f"Proved for these stand-ins: no {sets} {among} breaks it ({work})."
        so_far = f"no {sets} breaks it, but " if self.covered else ""
        return f"Not proved: the budget ran out {among} ({work}). So far {so_far}{rest}."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """`str(report)` is the report as the command prints it."""

    group: str
    seeds: int
    """The number of runs behind the rates: seeds, or fault sets if there were no seeds."""
    digest: str
    """The same whenever the same group, seeds and version are run, wherever that is."""
    failures: list[Finding]
    completed: int
    errors: dict[str, int]
    """How many runs failed, by error code. That alone is not a bug."""
    needed_person: int
    """How many runs left a call in doubt for a person to settle."""
    mean_seconds: float
    max_seconds: float
    mean_tokens: float
    stand_ins: dict[str, str]
    """What kind of stand-in answered for each agent and tool."""
    unreached_tools: list[str]
    faults_fired: dict[str, int]
    unfired_faults: list[str]
    reruns: int
    notes: list[str]
    fatal_faults: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """For each member and tool, the faults that failed a run with no other fault beside them."""
    coverage: Coverage | None = None
    """Of the exhaustive search. `min_completed` alone makes one of all single faults."""

    @property
    def passed(self) -> bool:
        """Whether nothing was found."""
        return not self.failures

    def __repr__(self) -> str:
        return f"<Report\n{self}\n>"  # so that `assert report.passed` tells the whole story

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.failures), self.summary()])

    def summary(self) -> str:
        """Describe the search.

        Returns:
            The printed report, without the failures.
        """
        lines = [f"{self.group}: {counted(self.seeds, 'run')}, {self.completed:,} completed"]
        if self.errors:
            codes = ", ".join(f"{code} {count:,}" for code, count in self.errors.items())
            share = sum(self.errors.values()) / self.seeds
            lines[0] += f", {share:.1%} failed cleanly ({codes})"
        if self.seeds:
            lines.append(
                f"A run took {self.mean_seconds:,.1f} virtual seconds (at most "
                f"{self.max_seconds:,.0f}) and about {self.mean_tokens:,.0f} tokens."
            )
        if self.needed_person:
            lines.append(f"In {self.needed_person:,}, a person had to settle a call in doubt.")
        for kind, words in _STAND_INS.items():
            if names := [name for name, answered in self.stand_ins.items() if answered == kind]:
                lines.append(f"Answered by {words}: {', '.join(names)}")
        if self.unreached_tools:
            lines.append(f"Tools never reached: {', '.join(self.unreached_tools)}")
        if self.unfired_faults:
            lines.append(f"Faults that never fired: {', '.join(self.unfired_faults)}")
        lines += self._fatal_lines()
        if self.coverage:
            lines.append(str(self.coverage))
        lines += self.notes
        verdict = "passed" if self.passed else f"FAILED: {counted(len(self.failures), 'finding')}"
        if self.passed and self.coverage and not self.coverage.proved:
            verdict = "passed, but not proved"
        lines.append(f"{verdict}; digest {self.digest}; {self.reruns:,} run twice and compared")
        return "\n".join(lines)

    def _fatal_lines(self) -> list[str]:
        is_whole = self.coverage is not None and self.coverage.covered > 0
        rows = [
            f"  {name}: {', '.join(faults) or 'none'}"
            for name, faults in self.fatal_faults.items()
            if faults or is_whole
        ]
        source = "" if is_whole else " (of those that struck alone; min_completed tries all)"
        return [f"One fault is enough to fail a run{source}:", *rows] if rows else []

    def save_failures(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write a replay file for each failure.

        Args:
            folder: Where.

        Returns:
            The files, in the order of `failures`.
        """
        paths: list[Path] = []
        for failure in self.failures:
            name = re.sub(r"[^\w.-]+", "-", f"{self.group:.60}-{failure.check:.60}-{failure.seed}")
            path = Path(folder, f"{name}.json")
            paths.append(path.with_stem(f"{name}-{len(paths)}") if path in paths else path)
            failure.save(paths[-1])
        return paths

    def write_junit(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JUnit XML, with a test case for each failure.

        Args:
            path: Where.
        """
        cases = [
            JUnitCase(self.group, f"{f.check} (seed {f.seed})", "failure", f.message, str(f))
            for f in self.failures
        ]
        cases = cases or [JUnitCase(self.group, counted(self.seeds, "seed"))]
        write_atomically(Path(path), junit_xml("covey sim", cases))

    def to_dict(self) -> dict[str, Any]:
        """The report as `covey sim --json` prints it.

        Returns:
            Plain data.
        """
        plain = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if self.coverage:
            plain["coverage"] = dataclasses.asdict(self.coverage) | {"proved": self.coverage.proved}
        return {"passed": self.passed, **plain, "failures": [f.to_dict() for f in self.failures]}


def where_faults_struck(finding: Finding) -> tuple[tuple[str, ...], ...]:
    """For each fault, the ids of the latest step and of the turn in which it struck."""
    return finding._struck  # noqa: SLF001
