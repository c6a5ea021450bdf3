"""Checks on tool calls."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from covey._checks.subject import Finding, Subject, call_in
from covey._trace.cases import ANSWER_UNKNOWN, AgentEvent

_ADMISSIONS = (
    r"fail(s|ed|ing|ures?)?\b|error|unable|unavailable|unsuccessful|cannot|sorry|apolog|timeout"
    r"|timed out|went wrong|no such|not (found|available|possible|able|respond)|(is|was) down\b"
    r"|(could|did|was|were) not|(could|did|was|were|ca)n['\u2019]t"
)
# "It was cancelled" owns up to a failure, unless to cancel was what the tool was for.
_VERDICTS = {
    "cancel": "cancell?ed",
    "decline": "declined",
    "deny": "denied",
    "refuse": "refused",
    "reject": "rejected",
}
_ALL_IS_WELL = re.compile(
    r'\b(no|without( any)?|zero|0) (errors?|failures?)|"(errors?|failed)": ?(null|false|0|""|\[])',
    re.IGNORECASE,
)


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
    names = run.tools.side_effecting
    calls = [event for event in run.calls if event.tool_call and event.tool_call.name in names]
    requests = run.memory.requests.of(calls)
    if len(set(requests)) == len(calls):
        return
    first: dict[bytes, AgentEvent] = {}
    for event, request, failed in zip(calls, requests, run.memory.failed.of(calls), strict=True):
        if failed or event.detail("reused"):
            continue
        other = first.setdefault(request, event)
        if other.detail("key", other.event_id) != event.detail("key", event.event_id):
            name = call_in(event).name
            yield f"{name} was also called with these arguments in {other.event_id}", event.event_id


def false_success(run: Subject) -> Iterator[Finding]:
    """A failed call is made good, or somebody owns up to it."""
    failed = run.memory.failed.of(run.calls)
    if not any(failed) or run.status != "completed" or run.case.metadata.get(ANSWER_UNKNOWN):
        return
    succeeded = [event for event, bad in zip(run.calls, failed, strict=True) if not bad]
    for event, bad in zip(run.calls, failed, strict=True):
        if not bad:
            continue
        tool = call_in(event).name
        if _admits(run.case.actual_output, tool) or any(
            _makes_good(run, other, event) for other in succeeded
        ):
            continue
        if not any(
            answer.actor_id == event.actor_id
            and answer.target_agent_id is not None
            and answer.kind != "delegation"
            and not run.graph.precedes(answer.event_id, event.event_id)
            and _admits(answer.payload, tool)
            for answer in run.events
        ):
            yield (
                f"{tool} failed and was not made good, yet neither "
                f"{event.actor_id} nor the final answer says so",
                event.event_id,
            )


def _makes_good(run: Subject, other: AgentEvent, failed: AgentEvent) -> bool:
    """A retry, perhaps with mended arguments; or the same request to a tool of the same kind."""
    call, wanted = call_in(other), call_in(failed)
    if call.input_parameters == wanted.input_parameters:
        effects = run.tools.side_effecting
        alike = (call.name in effects) == (wanted.name in effects)
        return alike and not run.graph.precedes(other.event_id, failed.event_id)
    retried = call.name == wanted.name and other.actor_id == failed.actor_id
    return retried and run.graph.precedes(failed.event_id, other.event_id)


def _admits(said: Any, tool: str) -> bool:
    if isinstance(said, dict):
        denies = any(said.get(key) is False for key in ("ok", "success"))
        return denies or bool(said.get("error")) or _admits(list(said.values()), tool)
    if isinstance(said, list):
        return any(_admits(each, tool) for each in said)
    return isinstance(said, str) and bool(_admission(tool).search(_ALL_IS_WELL.sub("", said)))


@functools.lru_cache(1024)
def _admission(tool: str) -> re.Pattern[str]:
    verdicts = [word for verb, word in _VERDICTS.items() if verb not in tool.lower()]
    return re.compile(rf"\b({'|'.join([_ADMISSIONS, *verdicts])})", re.IGNORECASE)
