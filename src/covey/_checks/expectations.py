"""Checks against what a case says was expected. Each passes where the case says nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

from covey._checks.checked_run import CheckedRun, Finding
from covey._trace.cases import AgentEvent, OutcomeInvariant, calls_of
from covey._trace.causality import Causality

ABSENT: Any = object()

Path = tuple[str | int, ...]


def answer(run: CheckedRun) -> Iterator[Finding]:
    """The answer is the expected one, apart from spacing; with none expected, it is not empty."""
    actual, expected = run.case.actual_output, run.case.expected_output
    if expected is not None:
        if actual.split() != expected.split():
            yield "the answer is not the expected one", None
    elif run.status == "completed" and not actual.strip():
        yield "the answer is empty", None


def expected_tools(run: CheckedRun) -> Iterator[Finding]:
    """The calls are the expected ones; without a graph, also in that order."""
    if not run.case.expected_tools:
        return
    left = list(calls_of(run.case.events, run.case.tools_called))
    for number, wanted in enumerate(run.case.expected_tools, 1):
        for index, call in enumerate(left if run.case.events else left[:1]):
            same = call.name == wanted.name and call.input_parameters == wanted.input_parameters
            if same and wanted.output in (None, call.output):
                del left[index]
                break
        else:
            yield f"expected call {number}, to {wanted.name}, is missing or differs", None
            return
    for call in left:
        yield f"a call to {call.name} was not expected", None


def expected_events(run: CheckedRun) -> Iterator[Finding]:
    """The graph is the expected one: the same events, with the same ones before each."""
    if not run.case.expected_events:
        return
    left = {event.event_id: event for event in run.case.expected_events}
    rewired, same_events = [], True
    for event in run.case.events:
        wanted = left.pop(event.event_id, None)
        if wanted is None:
            same_events = False
            yield "the event was not expected", event.event_id
        elif event != wanted:
            if _content(event) != _content(wanted):
                yield "the event differs from the expected one", event.event_id
            if event.depends_on != wanted.depends_on:
                rewired.append((event, wanted))
    for event_id in left:
        yield "an expected event is missing", event_id
    if rewired and same_events and not left:
        golden = Causality(run.case.expected_events)
        for event, wanted in rewired:
            if not (
                all(golden.precedes(earlier, event.event_id) for earlier in event.depends_on)
                and all(run.graph.precedes(each, event.event_id) for each in wanted.depends_on)
            ):
                yield "the event does not wait for the expected ones", event.event_id


def _content(event: AgentEvent) -> tuple[Any, ...]:
    return event.kind, event.actor_id, event.target_agent_id, event.tool_call, event.payload


def outcome(run: CheckedRun) -> Iterator[Finding]:
    """The final state is the expected one and keeps its invariants, within cost and time."""
    facts = run.case.outcome
    if facts is None:
        return
    for path, wanted in leaves(facts.expected_state):
        if not _same(value_at(facts.actual_state, path), wanted):
            yield f"the state at /{'/'.join(map(str, path))} is not the expected one", None
    for rule in facts.invariants:
        if not _holds(rule, value_at(facts.actual_state, rule.steps)):
            yield f'the invariant "{rule.invariant_id}" does not hold', None
    for what, actual, most in (
        ("cost", facts.actual_cost_usd, facts.maximum_cost_usd),
        ("duration", facts.actual_duration_ms, facts.maximum_duration_ms),
    ):
        if actual is not None and most is not None and actual > most:
            yield f"the {what} is over its maximum", None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The scalars and empty containers inside `value`, depth first and by sorted key."""
    if isinstance(value, dict | list) and value:
        for step in sorted(value) if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[step], (*path, step))
    elif path:
        yield path, value


def value_at(state: Any, path: Sequence[str | int]) -> Any:
    """The value that `path` leads to in `state`, or `ABSENT`."""
    for step in path:
        if isinstance(state, dict):
            state = state.get(step, ABSENT)
        elif isinstance(state, list) and str(step).isdecimal() and int(step) < len(state):
            state = state[int(step)]
        else:
            return ABSENT
    return state


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _holds(rule: OutcomeInvariant, value: Any) -> bool:
    match rule.operator:
        case "not_exists":
            return value is ABSENT
        case "exists":
            return value is not ABSENT
        case "equals":
            return _same(value, rule.expected)
        case "not_equals":
            return not _same(value, rule.expected)
        case "contains":
            by_text = isinstance(value, str | dict) and isinstance(rule.expected, str)
            return (by_text or isinstance(value, list)) and rule.expected in value
        case "greater_than_or_equal":
            return type(value) in (int, float) and value >= rule.expected
        case "less_than_or_equal":
            return type(value) in (int, float) and value <= rule.expected
