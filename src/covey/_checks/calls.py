"""Checks on tool calls."""

from collections.abc import Iterator

from covey._checks.subject import Finding, Subject, call_in, failure_of
from covey._trace.cases import AgentEvent
from covey._trace.failures import leaves_in_doubt


def authorization(run: Subject) -> Iterator[Finding]:
    """Every tool is declared, and called only by agents whose list has it."""
    declared = run.tools.specs
    allowed = {agent.agent_id: agent.allowed_tools for agent in run.case.agents}
    in_graph = bool(run.case.events)
    for event in run.calls:
        name = call_in(event).name
        if declared and name not in declared:
            yield f"{event.actor_id} called {name}, which is not a declared tool", event.event_id
        elif in_graph and name not in allowed.get(event.actor_id, ()):
            yield f"{event.actor_id} called {name}, which it is not allowed", event.event_id


def schemas(run: Subject) -> Iterator[Finding]:
    """Arguments fit the tool's schema. A call that was rejected for them did no harm."""
    for event, misfits in zip(run.calls, run.memory.misfits.of(run.calls), strict=True):
        if misfits and not run.memory.failed.of([event])[0]:
            yield f"the call to {call_in(event).name} {' and '.join(misfits)}", event.event_id


def side_effects(run: Subject) -> Iterator[Finding]:
    """No side effect is made twice. Calls that share an idempotency key are one effect."""
    calls = run.effects
    requests = run.memory.requests.of(calls)
    if len(set(requests)) == len(calls):
        return
    first: dict[bytes, AgentEvent] = {}
    for event, request, failed in zip(calls, requests, run.memory.failed.of(calls), strict=True):
        if failed or event.detail("reused"):
            continue
        other = first.setdefault(request, event)
        if not _share_a_key(other, event):
            name = call_in(event).name
            yield f"{name} was also called with these arguments in {other.event_id}", event.event_id
    yield from retried_in_doubt(run)


def retried_in_doubt(run: Subject) -> Iterator[Finding]:
    """A side effect that timed out may have been made, so to try again may make it twice."""
    for earlier, event in retries(run):
        if leaves_in_doubt(failure_of(earlier, run.tools.side_effecting) or ""):
            yield (
                f"{call_in(event).name} timed out or lost its connection in {earlier.event_id} and "
                "was retried, so it may have taken effect twice",
                event.event_id,
            )


def retries(run: Subject) -> Iterator[tuple[AgentEvent, AgentEvent]]:
    """Each failed side effect with its next try, if no idempotency key makes the two one."""
    if not any(run.memory.failed.of(run.effects)):
        return
    calls = sorted(run.effects, key=lambda event: run.graph.place[event.event_id])
    failures: dict[bytes, AgentEvent] = {}
    for event, request in zip(calls, run.memory.requests.of(calls), strict=True):
        earlier = failures.pop(request, None)
        if earlier and not event.detail("reused") and not _share_a_key(earlier, event):
            yield earlier, event
        # An event with a code is covey's own, which fails a side effect only if it was not made.
        if run.memory.failed.of([event])[0] and not event.detail("code"):
            failures[request] = event


def _share_a_key(one: AgentEvent, other: AgentEvent) -> bool:
    return bool(one.detail("key", one.event_id) == other.detail("key", other.event_id))
