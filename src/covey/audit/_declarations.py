"""Comparing a suite's declared tools and agents with its cases, and with the baseline."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from covey._trace.cases import AgentCase, AgentSpec, ToolCallRecord, ToolSpec, calls_of
from covey.audit._report import Agents, ContractIssue, Tally, Tools
from covey.audit._suite import Suite

_JSON_TYPES: dict[str, Any] = {
    "string": str,
    "number": int | float,
    "integer": int,
    "boolean": bool,
    "array": list | tuple,
    "object": dict,
    "null": type(None),
}


def digest_of(record: msgspec.Struct) -> str:
    """A hash that changes when `record` does."""
    fields = msgspec.structs.asdict(record)
    if isinstance(record, AgentSpec):
        fields["allowed_tools"] = sorted(record.allowed_tools)
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def calls_in(case: AgentCase) -> tuple[ToolCallRecord, ...]:
    """The calls that a case made or expects."""
    actual = calls_of(case.events, case.tools_called)
    return actual + calls_of(case.expected_events, case.expected_tools)


def tool_declarations(suite: Suite, accepted: Mapping[str, str]) -> Tools:
    """The suite's tools, set against their digests in the baseline, `accepted`."""
    tools = {tool.name: tool for tool in suite.tools}
    used, issues = set(), []
    for case in suite.cases:
        for trace, calls in (
            ("actual", calls_of(case.events, case.tools_called)),
            ("expected", calls_of(case.expected_events, case.expected_tools)),
        ):
            for index, call in enumerate(calls):
                used.add(call.name)
                issues += [
                    ContractIssue(case.case_id, issue, trace, index, tool_name=call.name, field=key)
                    for issue, key in _breaches(call.input_parameters, tools.get(call.name))
                ]
    digests = {name: digest_of(tool) for name, tool in tools.items()}
    return Tools(
        **_compared(digests, used, accepted),
        contract_issues=issues,
        undeclared_in_cases=sorted(used - tools.keys()),
    )


def agent_declarations(suite: Suite, accepted: Mapping[str, str]) -> Agents | None:
    """The suite's agents, set against their digests in `accepted`. `None` if it has none."""
    first: dict[str, AgentSpec] = {}
    used: set[str | None] = set()
    issues: list[ContractIssue] = []
    tools = {tool.name for tool in suite.tools}
    cases = [case for case in suite.cases if case.is_multi_agent]
    for case in cases:
        for agent in case.agents:
            other = first.setdefault(agent.agent_id, agent)
            if other != agent and digest_of(other) != digest_of(agent):
                issue = "an earlier case declares the agent otherwise"
                issues.append(ContractIssue(case.case_id, issue, agent_id=agent.agent_id))
        events = case.events + case.expected_events
        used.update([e.actor_id for e in events], [e.target_agent_id for e in events])
        issues += _unauthorized(case, tools)
    if not cases:
        return None
    digests = {name: digest_of(agent) for name, agent in first.items()}
    return Agents(
        **_compared(digests, used, accepted),
        contract_issues=issues,
        cases=len(cases),
        events=sum(len(case.events) for case in cases),
    )


def _unauthorized(case: AgentCase, tools: set[str]) -> Iterator[ContractIssue]:
    allowed = {agent.agent_id: agent.allowed_tools for agent in case.agents}
    for agent, names in allowed.items():
        for name in names:
            if name not in tools:
                issue = "the allow-list has a tool that the suite does not declare"
                yield ContractIssue(case.case_id, issue, agent_id=agent, tool_name=name)
    for trace, events in (("actual", case.events), ("expected", case.expected_events)):
        for event in events:
            if event.tool_call and event.tool_call.name not in allowed[event.actor_id]:
                yield ContractIssue(
                    case.case_id,
                    "the tool is not on the agent's allow-list",
                    trace,
                    event_id=event.event_id,
                    agent_id=event.actor_id,
                    tool_name=event.tool_call.name,
                )


def _compared(
    digests: dict[str, str], used: set[Any], accepted: Mapping[str, str]
) -> dict[str, Any]:
    names = sorted(digests)
    return {
        "declared": names,
        "tested": [name for name in names if name in used],
        "untested": [name for name in names if name not in used],
        "schema_digests": {name: digests[name] for name in names},
        "added_since_baseline": [name for name in names if name not in accepted],
        "changed_since_baseline": [n for n in names if accepted.get(n, digests[n]) != digests[n]],
        "removed_since_baseline": sorted(accepted.keys() - digests.keys()),
        "mutation_coverage": {name: Tally() for name in names},
    }


def _breaches(arguments: dict[str, Any], tool: ToolSpec | None) -> Iterator[tuple[str, str | None]]:
    """How `arguments` break the top level of the schema, each with the argument's name."""
    if tool is None:
        yield "the suite does not declare the tool", None
        return
    schema = tool.input_schema
    declared, required = schema.get("properties"), schema.get("required")
    declared = declared if isinstance(declared, dict) else {}
    for name in required if isinstance(required, list) else ():
        if isinstance(name, str) and name not in arguments:
            yield "the call lacks this argument", name
    for name, value in arguments.items():
        if name not in declared:
            if schema.get("additionalProperties") is False:
                yield "the schema has no such argument", name
        elif isinstance(declared[name], dict) and (kind := declared[name].get("type")):
            if not any(_is_a(each, value) for each in (kind if isinstance(kind, list) else [kind])):
                yield "the argument has the wrong type", name


def _is_a(kind: Any, value: Any) -> bool:
    if not isinstance(kind, str) or kind not in _JSON_TYPES:
        return True
    if isinstance(value, bool):
        return kind == "boolean"
    if kind == "integer" and isinstance(value, float):
        return value.is_integer()
    return isinstance(value, _JSON_TYPES[kind])
