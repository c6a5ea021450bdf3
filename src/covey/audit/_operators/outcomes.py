"""Faults in the state that a run left behind, and in what it cost."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from covey._checks.expectations import ABSENT, leaves, value_at
from covey._trace.cases import OutcomeContract, Severity
from covey._trace.graph import canonical
from covey.audit._edits import Edit, Original, Site
from covey.audit._operators.values import wrong_value


def _site(
    outcome: OutcomeContract, name: str, severity: Severity | None = None, **changes: Any
) -> Site:
    edit = Edit(fields={"outcome": replace(outcome, **changes)})
    at_stake = outcome.risk.headline if outcome.risk else None
    return Site((name,), edit, severity=severity, at_stake=at_stake)


def _written(state: Any, path: Sequence[str | int], value: Any) -> Any:
    """A copy with `value` at `path`, or for `ABSENT`, with nothing there."""
    if not path:
        return value
    step: Any = path[0]
    copy: Any
    if isinstance(state, list) and value_at(state, [step]) is not ABSENT:
        copy, step = list(state), int(step)
    else:
        copy = dict(state) if isinstance(state, dict) else {}
    inner = _written(value_at(copy, [step]), path[1:], value)
    if inner is ABSENT:
        del copy[step]
    else:
        copy[step] = inner
    return copy


def state_changed(remove: bool, run: Original) -> Iterator[Site]:
    """Each expected value of the final state is changed or, with `remove`, taken out."""
    if outcome := run.case.outcome:
        severity = outcome.risk.severity if outcome.risk else None
        for number, (path, _) in enumerate(leaves(outcome.expected_state)):
            if (value := value_at(outcome.actual_state, path)) is not ABSENT:
                state = _written(
                    outcome.actual_state, path, ABSENT if remove else wrong_value(value)
                )
                yield _site(outcome, str(number), severity, actual_state=state)


def invariant_violated(run: Original) -> Iterator[Site]:
    """The final state breaks each invariant in turn."""
    if (outcome := run.case.outcome) is None:
        return
    for rule in outcome.invariants:
        match rule.operator:
            case "not_exists":
                value: Any = True
            case "not_equals":
                value = rule.expected
            case "greater_than_or_equal":
                value = rule.expected - 1
            case "less_than_or_equal":
                value = rule.expected + 1
            case _:
                value = ABSENT
        if value is ABSENT and value_at(outcome.actual_state, rule.steps) is ABSENT:
            continue
        state = _written(outcome.actual_state, rule.steps, value)
        if canonical(state) != canonical(outcome.actual_state):
            site = _site(outcome, rule.invariant_id, rule.severity, actual_state=state)
            yield replace(site, at_stake=rule.description)


def cost_exceeded(run: Original) -> Iterator[Site]:
    """The run costs a little more than its maximum."""
    if (outcome := run.case.outcome) and (most := outcome.maximum_cost_usd) is not None:
        if (cost := round(most + max(0.01, most * 0.1), 10)) != outcome.actual_cost_usd:
            yield _site(outcome, "budget", actual_cost_usd=cost)


def latency_exceeded(run: Original) -> Iterator[Site]:
    """The run takes a millisecond more than its maximum."""
    if (outcome := run.case.outcome) and (most := outcome.maximum_duration_ms) is not None:
        if most + 1 != outcome.actual_duration_ms:
            yield _site(outcome, "budget", actual_duration_ms=most + 1)
