"""Checking that a case is well formed, before anything judges it."""

from collections import Counter
from collections.abc import Collection, Sequence

from covey._errors import UsageError, suggest
from covey._trace.cases import AgentCase, AgentEvent
from covey._trace.causality import causal_order

MAX_EVENTS = 500_000


def validate(case: AgentCase) -> None:
    """Refuse a case that cannot be judged.

    Raises:
        UsageError: Its agents, its graph or its invariants are not sound.
    """
    try:
        if case.is_multi_agent:
            agents = [agent.agent_id for agent in case.agents]
            require_distinct("agents", agents)
            _require_agent("root_agent_id", case.root_agent_id, agents)
            for agent in case.agents:
                require_distinct(f'allowed_tools of "{agent.agent_id}"', agent.allowed_tools)
            _validate_graph(case.events, set(agents), "event")
            _validate_graph(case.expected_events, set(agents), "expected event")
        rules = case.outcome.invariants if case.outcome else ()
        require_distinct("invariants", [rule.invariant_id for rule in rules])
        for rule in rules:
            if rule.operator.endswith("_or_equal") and type(rule.expected) not in (int, float):
                raise UsageError(f'invariant "{rule.invariant_id}": expected must be a number.')
    except UsageError as error:
        raise UsageError(f'case "{case.case_id}": {error}') from None


def require_distinct(what: str, names: Sequence[str]) -> None:
    """Refuse a name that appears twice among `what`, such as "cases".

    Raises:
        UsageError: One does.
    """
    if len(set(names)) < len(names):
        [(name, _)] = Counter(names).most_common(1)
        raise UsageError(f'"{name}" appears twice among the {what}. Rename or remove one.')


def _require_agent(field: str, name: str | None, agents: Collection[str]) -> None:
    if name is None:
        raise UsageError(f"{field} is missing. {suggest('', sorted(agents))}")
    if name not in agents:
        raise UsageError(f'{field} "{name}" is not in agents. {suggest(name, sorted(agents))}')


def _validate_graph(events: Sequence[AgentEvent], agents: set[str], label: str) -> None:
    if len(events) > MAX_EVENTS:
        raise UsageError(f"has {len(events):,} {label}s, and the limit is {MAX_EVENTS:,}.")
    require_distinct(f"{label}s", [event.event_id for event in events])
    by_id = {event.event_id: event for event in events}
    for event in events:
        try:
            _validate_event(event, agents, by_id)
        except UsageError as error:
            raise UsageError(f'{label} "{event.event_id}": {error}') from None
    ordered = causal_order(events)
    if len(ordered) < len(events):
        cycle = _cycle(by_id, by_id.keys() - {event.event_id for event in ordered})
        shown = " -> ".join([*cycle[:8], *(["..."] if cycle[8:] else []), cycle[0]])
        raise UsageError(f'{label} "{cycle[0]}": its dependencies form a cycle: {shown}.')


def _validate_event(event: AgentEvent, agents: set[str], events: Collection[str]) -> None:
    _require_agent("actor_id", event.actor_id, agents)
    if event.target_agent_id is not None or event.kind == "delegation":
        _require_agent("target_agent_id", event.target_agent_id, agents)
    if event.kind == "delegation" and event.target_agent_id == event.actor_id:
        raise UsageError(f'"{event.actor_id}" delegates to itself.')
    if (event.kind == "tool_call") != (event.tool_call is not None):
        raise UsageError('events of the kind "tool_call", and no others, need the key tool_call.')
    require_distinct("dependencies", event.depends_on)
    for earlier in event.depends_on:
        if earlier not in events:
            raise UsageError(
                f'it depends on "{earlier}", which is unknown. {suggest(earlier, events)}'
            )


def _cycle(events: dict[str, AgentEvent], stuck: set[str]) -> list[str]:
    """Find a cycle. Every event in `stuck` depends on another in it, so there must be one."""
    path: dict[str, int] = {}
    at = min(stuck)
    while at not in path:
        path[at] = len(path)
        at = next(earlier for earlier in events[at].depends_on if earlier in stuck)
    return list(path)[path[at] :]
