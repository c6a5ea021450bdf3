"""Tools and agents as declared: their digests, whether a case uses them, and breaches."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from covey._checks.arguments import ArgumentSchema
from covey._trace.cases import AgentCase, AgentSpec, ToolCallRecord, ToolSpec, calls_of
from covey.audit._report import Declarations
from covey.audit._suite import Suite

_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")


def digest_of(record: msgspec.Struct) -> str:
    fields = msgspec.structs.asdict(record)
    if isinstance(record, AgentSpec):
        fields["allowed_tools"] = sorted(record.allowed_tools)
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def calls_in(case: AgentCase) -> tuple[ToolCallRecord, ...]:
    actual = calls_of(case.events, case.tools_called)
    return actual + calls_of(case.expected_events, case.expected_tools)


def tool_declarations(suite: Suite, accepted: Mapping[str, str]) -> Declarations:
    schemas = {tool.name: _Outline(tool) for tool in suite.tools}
    used, issues = set(), []
    for case in suite.cases:
        for call in calls_in(case):
            used.add(call.name)
            schema = schemas.get(call.name)
            for problem in schema.problems(call.input_parameters) if schema else ["is undeclared"]:
                issues.append(f'case "{case.case_id}": a call to {call.name} {problem}')
    digests = {tool.name: digest_of(tool) for tool in suite.tools}
    return _compared(digests, used, issues, accepted)


def agent_declarations(suite: Suite, accepted: Mapping[str, str]) -> Declarations | None:
    first: dict[str, AgentSpec] = {}
    used: set[str | None] = set()
    issues: list[str] = []
    tools = {tool.name for tool in suite.tools}
    for case in suite.cases:
        for agent in case.agents:
            other = first.setdefault(agent.agent_id, agent)
            if other != agent and digest_of(other) != digest_of(agent):
                issues.append(
                    f'case "{case.case_id}": {agent.agent_id} is declared otherwise before'
                )
        events = case.events + case.expected_events
        used.update([e.actor_id for e in events], [e.target_agent_id for e in events])
        issues += [f'case "{case.case_id}": {issue}' for issue in _unauthorized(case, tools)]
    digests = {name: digest_of(agent) for name, agent in first.items()}
    return _compared(digests, used, issues, accepted) if digests else None


def _unauthorized(case: AgentCase, tools: set[str]) -> Iterator[str]:
    allowed = {agent.agent_id: agent.allowed_tools for agent in case.agents}
    for agent, names in allowed.items():
        yield from (f"{agent} is allowed {n}, which is undeclared" for n in names if n not in tools)
    for event in case.events + case.expected_events:
        if event.tool_call and event.tool_call.name not in allowed[event.actor_id]:
            yield f"{event.actor_id} calls {event.tool_call.name}, which it is not allowed"


def _compared(
    digests: dict[str, str], used: set[Any], issues: list[str], accepted: Mapping[str, str]
) -> Declarations:
    names = sorted(digests)
    return Declarations(
        declared=names,
        tested=[name for name in names if name in used],
        untested=[name for name in names if name not in used],
        contract_issues=list(dict.fromkeys(issues)),
        schema_digests={name: digests[name] for name in names},
        added_since_baseline=[name for name in names if name not in accepted],
        changed_since_baseline=[n for n in names if accepted.get(n, digests[n]) != digests[n]],
        removed_since_baseline=sorted(accepted.keys() - digests.keys()),
    )


class _Outline:
    """The top level of a schema, which is all that the gate holds a suite to.

    It turns on names and types alone, so each such shape is validated once.
    """

    def __init__(self, tool: ToolSpec) -> None:
        whole = tool.input_schema
        declared, required = whole.get("properties"), whole.get("required")
        outline = {
            "properties": {
                name: {"type": part["type"]} if _has_plain_type(part) else {}
                for name, part in (declared.items() if isinstance(declared, dict) else ())
            },
            "required": required if isinstance(required, list) else [],
            "additionalProperties": whole.get("additionalProperties") is not False,
        }
        self._schema = ArgumentSchema(tool.name, outline)
        self._known: dict[object, list[str]] = {}

    def problems(self, arguments: dict[str, Any]) -> list[str]:
        shape = tuple(
            (name, type(value), type(value) is float and value.is_integer())
            for name, value in arguments.items()
        )
        if shape not in self._known:
            self._known[shape] = self._schema.problems(arguments)
        return self._known[shape]


def _has_plain_type(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return all(each in _TYPES for each in (kind if isinstance(kind, list) and kind else [kind]))
