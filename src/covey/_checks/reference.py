"""Comparing a run with good runs of the same task, by the side effects that each made."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from covey._checks import calls, coverage
from covey._checks.checked_run import CheckedRun, arguments_of, call_in, identifiers_of, normalised
from covey._checks.contract import Violation
from covey._checks.coverage import Gap, RuleCoverage
from covey._trace.cases import CALLS_UNKNOWN, AgentEvent
from covey._trace.graph import canonical

CHECK = "reference"
# For a run whose calls were not recorded: further than a match, nearer than a known difference.
_UNKNOWN_DISTANCE = 0.1


class Effects:
    """A run's successful side effects, in causal order. It holds no reference to the run."""

    def __init__(self, run: CheckedRun) -> None:
        made = sorted(run.successful_effects, key=lambda event: run.graph.place[event.event_id])
        # Calls that share an idempotency key are one effect.
        distinct = {(call_in(e).name, str(e.detail("key", e.event_id))): e for e in made}
        self.events = list(distinct.values())
        self.keys = [_key(event) for event in self.events]
        self.completed = run.status == "completed"
        self.partial = bool(run.case.metadata.get(CALLS_UNKNOWN))
        self.gaps = [
            *coverage.hidden_calls(run),
            *coverage.unrecorded(run, "the arguments", filter(_is_unknown, self.events)),
            *coverage.unrecorded(
                run, "the results", (e for e in made if e.detail("result_unrecorded"))
            ),
        ]


class Reference(NamedTuple):
    """A good run. `name` is how a report refers to it."""

    name: str
    effects: Effects


class Comparison(msgspec.Struct):
    """The name of the `nearest` reference, and how the run differs from it."""

    nearest: str
    violations: list[Violation]
    coverage: RuleCoverage


def compare(run: CheckedRun, references: Sequence[Reference]) -> Comparison:
    """How `run` differs from the nearest of `references`, of which there is at least one."""
    ours = Effects(run)
    tried = ((reference, *_differences(ours, reference.effects)) for reference in references)
    nearest, _, found = min(
        tried,
        key=lambda each: (each[1], len(each[0].effects.gaps) + _reordered(ours, each[0].effects)),
    )
    gaps = [*ours.gaps, *coverage.retries_of_unknown_cause(run)]
    gaps += [
        Gap(
            f"{call_in(event).name} timed out or lost its connection, so it may have taken effect",
            "ask the service whether it did",
        )
        for event in calls.left_in_doubt(run)
    ]
    gaps += [Gap(f"in the reference, {gap.reason}", gap.fix) for gap in nearest.effects.gaps]
    if not found and _reordered(ours, nearest.effects):
        gaps.append(
            Gap(
                "a tool wrote to a record in a different order than in the reference, so the "
                "final state may differ",
                "compare the final states and, if they agree, add this run to the references",
            )
        )
    if nearest.effects.completed and not ours.completed:
        found.append(Violation(CHECK, "the run did not complete, and the reference did"))
    found += [Violation(CHECK, *finding) for finding in calls.retried_in_doubt(run)]
    return Comparison(nearest.name, found, coverage.with_gaps(CHECK, gaps))


def _differences(ours: Effects, theirs: Effects) -> tuple[float, list[Violation]]:
    """A distance, and the differences. A wrong argument counts less than a missing call."""
    extra, missing = _left_over(ours, theirs), _left_over(theirs, ours)
    found: list[Violation] = []
    distance = 0.0
    if ours.partial or theirs.partial:
        return _UNKNOWN_DISTANCE, found
    for event in extra:
        name = call_in(event).name
        same_tool = [other for other in missing if call_in(other).name == name]
        if not same_tool:
            distance += 1
            found.append(Violation(CHECK, f"extra: {_format_call(event)}", event.event_id))
            continue
        other = min(same_tool, key=lambda other: len(_changed(event, other)))
        missing.remove(other)
        if changes := _changed(event, other):
            distance += len(changes) / (len(changes) + 1)
            message = f"differs: {name} has {'; '.join(changes)}"
            found.append(Violation(CHECK, message, event.event_id))
    found += [Violation(CHECK, f"missing: {_format_call(event)}") for event in missing]
    return distance + len(missing), found


def _left_over(one: Effects, other: Effects) -> list[AgentEvent]:
    """The effects of `one` that `other` does not match. Those with known arguments come first."""
    unclaimed, left = Counter(other.keys), []
    for event, key in zip(one.events, one.keys, strict=True):
        if unclaimed[key] > 0:
            unclaimed[key] -= 1
        else:
            left.append(event)
    return sorted(left, key=_is_unknown)


def _changed(event: AgentEvent, other: AgentEvent) -> list[str]:
    if _is_unknown(event) or _is_unknown(other):
        return []
    ours, theirs = arguments_of(event), arguments_of(other)
    if event.detail("unnamed") or other.detail("unnamed"):
        if list(map(str, ours.values())) == list(map(str, theirs.values())):
            return []
    return [
        f"{name}={_shown(ours, name)} where the reference has {_shown(theirs, name)}"
        for name in {**ours, **theirs}
        if canonical(normalised(ours.get(name))) != canonical(normalised(theirs.get(name)))
    ]


def _reordered(one: Effects, other: Effects) -> bool:
    """Whether a tool made the same writes to one record in a different order."""
    ours, theirs = _writes_by_record(one), _writes_by_record(other)
    return any(
        keys != theirs[record] and sorted(keys) == sorted(theirs[record])
        for record, keys in ours.items()
    )


def _writes_by_record(effects: Effects) -> defaultdict[bytes, list[bytes]]:
    writes = defaultdict(list)
    for event, key in zip(effects.events, effects.keys, strict=True):
        if identifiers := identifiers_of(event):
            writes[canonical([call_in(event).name, identifiers])].append(key)
    return writes


def _is_unknown(event: AgentEvent) -> bool:
    return bool(event.detail("unrecorded"))


def _key(event: AgentEvent) -> bytes:
    return canonical([call_in(event).name, _is_unknown(event), normalised(arguments_of(event))])


def _shown(arguments: dict[str, Any], name: str) -> str:
    text = msgspec.json.encode(arguments[name]).decode() if name in arguments else "nothing"
    return text if len(text) <= 300 else f"{text[:297]}..."


def _format_call(event: AgentEvent) -> str:
    arguments = arguments_of(event)
    listed = ", ".join(f"{name}={_shown(arguments, name)}" for name in arguments)
    return f"{call_in(event).name}({'...' if _is_unknown(event) else listed})"
