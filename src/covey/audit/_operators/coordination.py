"""Faults in how agents work together."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from covey._checks.checked_run import REQUEST_KEYS, revision_of
from covey._trace.cases import AgentEvent
from covey.audit._edits import Edit, Original, Site
from covey.audit._operators.values import wrong_value


def _changed(place: int, event: AgentEvent, *more: str, **changes: Any) -> Site:
    changed, call = replace(event, **changes), event.tool_call
    site = Site((event.event_id, *more), Edit({place: changed}), event, call.name if call else None)
    site.blamed = changed
    return site


def _copied(run: Original, event: AgentEvent, **changes: Any) -> Site:
    copy = replace(event, event_id=run.fresh_id(event.event_id), **changes)
    return Site((event.event_id,), Edit(appended=copy), event, blamed=copy)


def _filled(run: Original, kind: str) -> list[tuple[int, AgentEvent]]:
    return [(n, event) for n, event in run.by_kind[kind] if event.payload not in (None, {}, "")]


def _joins(run: Original) -> list[tuple[int, AgentEvent]]:
    return [(n, event) for n, event in run.by_kind["message"] if len(event.depends_on) > 1]


def dropped(kind: str, run: Original) -> Iterator[Site]:
    """Each event of `kind`, or each join, is left out."""
    for place, event in _joins(run) if kind == "join" else run.by_kind[kind]:
        yield Site((event.event_id,), run.without([place]), event)


def retargeted(kind: str, run: Original) -> Iterator[Site]:
    """Each event of `kind` goes to another agent."""
    for place, event in run.by_kind[kind]:
        involved = event.actor_id, event.target_agent_id
        other = next((agent for agent in run.agents if agent not in involved), event.actor_id)
        if other != event.target_agent_id:
            yield _changed(place, event, target_agent_id=other)


def corrupted(kind: str, run: Original) -> Iterator[Site]:
    """Each event of `kind` has a wrong value in its payload."""
    for place, event in _filled(run, kind):
        yield _changed(place, event, payload=wrong_value(event.payload))


def context_omitted(run: Original) -> Iterator[Site]:
    """Each delegation is empty."""
    for place, event in _filled(run, "delegation"):
        yield _changed(place, event, payload={})


def dependency_removed(run: Original) -> Iterator[Site]:
    """Each dependency is left out. One that the others imply is equivalent."""
    for place, event in enumerate(run.case.events):
        needs = event.depends_on
        implied = run.graph.implied(event) if len(needs) > 1 else ()
        for index, earlier in enumerate(needs):
            site = _changed(place, event, earlier, depends_on=needs[:index] + needs[index + 1 :])
            site.equivalent = earlier in implied
            yield site


def loop_inserted(run: Original) -> Iterator[Site]:
    """Each delegation is handed straight back."""
    for _, event in run.by_kind["delegation"]:
        swapped = {"actor_id": event.target_agent_id, "target_agent_id": event.actor_id}
        yield _copied(run, event, depends_on=(event.event_id,), **swapped)


def delegation_duplicated(run: Original) -> Iterator[Site]:
    """Each delegation is made twice."""
    for _, event in run.by_kind["delegation"]:
        yield _copied(run, event)


def result_duplicated(run: Original) -> Iterator[Site]:
    """Each result arrives twice."""
    for _, event in run.by_kind["agent_result"]:
        yield _copied(run, event, depends_on=(event.event_id,))


def aggregation_premature(run: Original) -> Iterator[Site]:
    """Each join waits for none of its branches."""
    for place, event in _joins(run):
        yield _changed(place, event, depends_on=())


def state_revision_stale(run: Original) -> Iterator[Site]:
    """Each write carries the revision before its own."""
    for place, event in run.by_kind["state_update"]:
        if revision := revision_of(event):
            key, number = revision
            yield _changed(place, event, key, payload={**event.payload, key: number - 1})


def branch_abandoned(run: Original) -> Iterator[Site]:
    """Each agent that is asked does nothing."""
    acts: defaultdict[str | None, list[int]] = defaultdict(list)
    for place, event in enumerate(run.case.events):
        acts[event.actor_id].append(place)
    edits: dict[str | None, Edit] = {}
    for _, event in run.by_kind["delegation"]:
        if (agent := event.target_agent_id) in acts:
            if agent not in edits:
                edits[agent] = run.without(acts[agent])
            silent = replace(event, actor_id=agent, target_agent_id=event.actor_id)
            yield Site((event.event_id,), edits[agent], event, blamed=silent)


def result_request_changed(run: Original) -> Iterator[Site]:
    """Each result names another request."""
    for place, event in run.by_kind["agent_result"]:
        payload = event.payload if isinstance(event.payload, dict) else {}
        if key := next((key for key in REQUEST_KEYS if key in payload), None):
            yield _changed(place, event, key, payload={**payload, key: wrong_value(payload[key])})
