"""Checks on tool calls."""

from collections import defaultdict
from collections.abc import Iterator

from covey._checks import wording
from covey._checks.checked_run import (
    CheckedRun,
    Finding,
    arguments_of,
    call_in,
    failure_of,
    has_named_arguments,
    identifiers_of,
    normalised,
)
from covey._trace.cases import AgentEvent
from covey._trace.failures import leaves_in_doubt
from covey._trace.graph import canonical


def authorization(run: CheckedRun) -> Iterator[Finding]:
    """Every tool is declared, and each agent calls only the tools that it is allowed."""
    declared = run.tools.specs
    allowed = {agent.agent_id: agent.allowed_tools for agent in run.case.agents}
    in_graph = bool(run.case.events)
    for event in run.calls:
        name = call_in(event).name
        if declared and name not in declared:
            yield f"{event.actor_id} called {name}, which is not a declared tool", event.event_id
        elif in_graph and name not in allowed.get(event.actor_id, ()):
            yield f"{event.actor_id} called {name}, which it is not allowed", event.event_id


def schemas(run: CheckedRun) -> Iterator[Finding]:
    """Arguments fit the tool's schema. Failed calls are exempt, since they did no harm."""
    for event, schema_errors in zip(run.calls, run.cache.schema_errors.of(run.calls), strict=True):
        if schema_errors and not run.has_failed(event):
            yield f"the call to {call_in(event).name} {' and '.join(schema_errors)}", event.event_id


def side_effects(run: CheckedRun) -> Iterator[Finding]:
    """No side effect is made twice. Calls that share an idempotency key are one effect."""
    calls = run.effects
    requests = run.cache.requests.of(calls)
    failures = run.cache.failed.of(calls)
    if len(set(requests)) == len(calls) and not any(failures):
        return
    first: dict[bytes, AgentEvent] = {}
    for event, request, failed in zip(calls, requests, failures, strict=True):
        if failed or event.detail("reused"):
            continue
        other = first.setdefault(request, event)
        if not _share_a_key(other, event):
            name = call_in(event).name
            yield f"{name} was also called with these arguments in {other.event_id}", event.event_id
    yield from retried_in_doubt(run)


def retried_in_doubt(run: CheckedRun) -> Iterator[Finding]:
    """Find retries of a side effect that timed out, and so may have happened twice."""
    for earlier, event in retries(run):
        if _is_in_doubt(run, earlier) and not _share_a_key(earlier, event):
            yield (
                f"{call_in(earlier).name} timed out or lost its connection in {earlier.event_id} "
                "and was retried, so it may have taken effect twice",
                event.event_id,
            )


def retried_for_unknown_cause(run: CheckedRun) -> Iterator[AgentEvent]:
    """The side effects that were retried after a failure that may have been a timeout."""
    for earlier, event in retries(run):
        if earlier.detail("cause_unrecorded") and not _share_a_key(earlier, event):
            yield earlier


def left_in_doubt(run: CheckedRun) -> list[AgentEvent]:
    """The side effects that timed out, and were not tried again."""
    retried = {earlier.event_id for earlier, _ in retries(run)}
    return [e for e in run.effects if e.event_id not in retried and _is_in_doubt(run, e)]


def retries(run: CheckedRun) -> Iterator[tuple[AgentEvent, AgentEvent]]:
    """Each failed side effect with its next try.

    A model may reword a call when it tries again, or turn to a tool of the same kind. So a later
    call on the same record counts, whatever its other arguments.
    """
    if not any(run.cache.failed.of(run.effects)):
        return
    # By record and tool, the latest failure that has not been retried.
    failures: defaultdict[bytes, dict[str, AgentEvent]] = defaultdict(dict)
    for event in sorted(run.effects, key=lambda event: run.graph.place[event.event_id]):
        if event.detail("unrecorded"):
            continue
        record = identifiers_of(event) if has_named_arguments(event) else None
        waiting = failures[canonical(normalised(record or arguments_of(event)))]
        for tool, earlier in list(waiting.items()):
            if _is_retry(run, earlier, event):
                del waiting[tool]
                if not event.detail("reused"):
                    yield earlier, event
        if run.has_failed(event):
            waiting[call_in(event).name] = event


def _is_retry(run: CheckedRun, failed: AgentEvent, event: AgentEvent) -> bool:
    first, second = run.cache.requests.of([failed, event])
    return first == second or (
        wording.do_the_same(call_in(failed).name, call_in(event).name, arguments_of(failed))
        and run.graph.precedes(failed.event_id, event.event_id)
    )


def _is_in_doubt(run: CheckedRun, event: AgentEvent) -> bool:
    return leaves_in_doubt(failure_of(event, run.tools.side_effecting) or "")


def _share_a_key(one: AgentEvent, other: AgentEvent) -> bool:
    return bool(one.detail("key", one.event_id) == other.detail("key", other.event_id))
