"""A run of a covey group as a suite."""

from collections import defaultdict
from typing import Any

import msgspec

from covey._checks.contract import Contract
from covey._runtime import Group, GroupSpec, Result, group_spec
from covey._trace.cases import (
    CONTRACT,
    PATTERN_ROLE,
    RUN_STATUS,
    VIOLATIONS,
    AgentCase,
    AgentEvent,
    AgentSpec,
    ToolSpec,
)
from covey.audit._suite import RECORDED_POLICY, Suite


def suite_of(result: Result, group: Group | None = None, *, golden: bool = False) -> Suite:
    """Make a suite of one run. Its answer is taken as the expected one.

    Args:
        result: The run.
        group: The run's group, which supplies the tool schemas, allowed tools and contract.
        golden: Take the run's events as the expected ones too.

    Returns:
        A suite with one case, whose id is the run's.
    """
    events = tuple(msgspec.convert(event.to_dict(), AgentEvent) for event in result.trace.events)
    root = events[0].actor_id if events else "group"
    tools, agents = _declarations(events, root, group)
    metadata: dict[str, Any] = {RUN_STATUS: _status(result, events)}
    if group and group.contract:
        metadata[CONTRACT] = _rules(group.contract)
    if result.violations:
        metadata[VIOLATIONS] = sorted({each.check for each in result.violations})
    answer = result.text if result.status == "completed" else ""
    case = AgentCase(
        result.run_id,
        events[0].detail("message", "") if events else "",
        answer,
        answer,
        metadata=metadata,
        agents=agents,
        events=events,
        expected_events=events if golden else (),
        root_agent_id=root,
    )
    contract = group.contract if group else None
    return Suite([case], tools=tools, policy=RECORDED_POLICY, contract=contract)


def _status(result: Result, events: tuple[AgentEvent, ...]) -> str:
    ended = any(event.event_id == "end" for event in events)
    return result.status if ended or result.status == "waiting" else "unfinished"


def _declarations(
    events: tuple[AgentEvent, ...], root: str, group: Group | None
) -> tuple[list[ToolSpec], tuple[AgentSpec, ...]]:
    members = group_spec(group).everyone if group else {}
    tools: dict[str, ToolSpec] = {}
    allowed: defaultdict[str, set[str]] = defaultdict(set, {root: set()})
    for name, member in members.items():
        allowed[name].update(member.tools)
        for tool in member.tools.values():
            spec = ToolSpec(tool.name, tool.schema, tool.description or None, tool.side_effecting)
            if tools.setdefault(tool.name, spec).input_schema != tool.schema:
                # Two agents have different tools of one name, and a suite has room for one.
                tools[tool.name] = msgspec.structs.replace(spec, input_schema={})
    for event in events:
        allowed.setdefault(event.target_agent_id or root, set())
        # Lent and MCP tools are known only from their calls. Every recorded call was allowed,
        # because the runtime refuses any other.
        allowed[event.actor_id].update([event.tool_call.name] if event.tool_call else ())
        if event.tool_call:
            name = event.tool_call.name
            tools.setdefault(name, ToolSpec(name, side_effecting="key" in event.payload))
    patterns = {root, *(name for name, member in members.items() if isinstance(member, GroupSpec))}
    agents = tuple(
        AgentSpec(
            name,
            PATTERN_ROLE if name in patterns else None,
            (members[name].description or None) if name in members else None,
            tuple(sorted(names)),
        )
        for name, names in allowed.items()
    )
    return list(tools.values()), agents


def _rules(contract: Contract) -> dict[str, Any]:
    """All of a contract that is data, which leaves out its own check functions."""
    return {
        "required": contract.required,
        "order": [list(rule) for rule in contract.order],
        "at_most_once": {tool: rule._asdict() for tool, rule in contract.at_most_once.items()},
    }
