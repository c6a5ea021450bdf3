"""An agent's `tool_rules`, as Pattern's files have them.

A rule becomes an option of its tool, or a check in a contract that is enforced on that agent alone.
Counts and orders are over the agent's work on one message.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from covey._agents.llm import Agent
from covey._checks.contract import Contract
from covey._config.table import Table
from covey._errors import require_number, suggest
from covey._runtime import Context, Message, Tool, Toolset
from covey._trace.graph import Event, Trace

_ON_CALLS = (
    *("StartConstraint", "RequiresPrecedingTools", "RequiresFollowingTools"),
    *("MaxCalls", "Cooldown", "ExclusiveGroups"),
)
_OPTIONS = {
    "ExitLoop": ("ends_turn", True),
    "ContinueLoop": ("ends_turn", False),
    "RequiresConsent": ("approval", True),
}
_NOT_ENFORCED = ("AllowedOperations", "RequiredBeforeExitIf", "Periodic")
_TYPES = (*_OPTIONS, *_ON_CALLS, "RequiredBeforeExit", *_NOT_ENFORCED)
_BY_LETTERS = {name.lower(): name for name in _TYPES} | {
    "requirespreceding": "RequiresPrecedingTools",
    "requiresfollowing": "RequiresFollowingTools",
}


@dataclasses.dataclass
class _Rule:
    """A check of a contract. `others` are the tools that it relates `tool` to."""

    agent: str
    kind: str
    tool: str
    others: tuple[str, ...] = ()
    amount: float = 0

    def __post_init__(self) -> None:
        self.__name__ = self.kind

    def __call__(self, trace: Trace) -> list[str]:
        calls = [
            event
            for event in trace.events
            if event.tool_call and event.actor_id == self.agent and not event.detail("reused")
        ]
        # Each message is numbered, since only one that is new refuses a call.
        return [
            f"{reason} (call {n + 1})"
            for n, call in enumerate(calls)
            if call.status != "failed" and (reason := self._objection(call, calls[:n]))
        ]

    def _objection(self, call: Event, before: Sequence[Event]) -> str | None:
        name, tool = _name(call), self.tool
        done = {_name(each) for each in before if each.status == "ok"}
        begun = {_name(each) for each in before if each.status != "failed"}
        if self.kind == "StartConstraint":
            is_early = name != tool and name not in self.others and tool not in done
            return f"{tool} must be called first" if is_early else None
        if self.kind == "ExclusiveGroups":
            rivals = begun & set(self.others) - {name} if name in self.others else ()
            return f"{name} cannot be used with {', '.join(sorted(rivals))}" if rivals else None
        if name != tool:
            return None
        if self.kind == "RequiresPrecedingTools" and (missing := set(self.others) - done):
            return f"{tool} must come after {', '.join(sorted(missing))}"
        if self.kind == "RequiresFollowingTools" and (late := begun & set(self.others)):
            return f"{tool} must come before {', '.join(sorted(late))}"
        own = [each for each in before if _name(each) == tool]
        if self.kind == "MaxCalls" and len(own) >= self.amount:
            return f"{tool} may be called at most {self.amount:g} times"
        if self.kind == "Cooldown":
            if any(abs((call.started or 0) - (e.started or 0)) < self.amount for e in own):
                return f"{tool} may be called only once in {self.amount:g} s"
        return None


def _name(event: Event) -> str:
    return event.tool_call.name if event.tool_call else ""


class ToolRules:
    """Read from the `tool_rules` of `owner`.

    Attributes:
        tools: The agent's tools, with the options that rules give them.
        required: The tools that it must have called before it answers.
    """

    def __init__(self, owner: Table, agent: str, tools: Sequence[Any]) -> None:
        self.tools = list(tools)
        self.required: list[str] = []
        self._agent = agent
        self._rules: list[_Rule] = []
        self._has_servers = any(isinstance(each, Toolset) for each in tools)
        for table in owner.tables("tool_rules", "tool rule"):
            self._read(table)
        # Several tools may each have to come first.
        first = tuple(rule.tool for rule in self._rules if rule.kind == "StartConstraint")
        for rule in self._rules:
            rule.others = first if rule.kind == "StartConstraint" else rule.others
        for index, tool in enumerate(self.tools):
            if self.required and getattr(tool, "ends_turn", False):
                others = tuple(name for name in self.required if name != self._name_at(index))
                self._rules.append(_Rule(agent, "RequiresPrecedingTools", tool.name, others))

    @property
    def contract(self) -> Contract | None:
        if not self._rules:
            return None
        return Contract(checks=self._rules, enforce=True)

    def _name_at(self, index: int) -> str | None:
        given = self.tools[index]
        if isinstance(given, Toolset):
            return None
        return given.name if isinstance(given, Tool) else Tool(given).name

    def _index_of(self, name: str) -> int | None:
        return next((n for n in range(len(self.tools)) if self._name_at(n) == name), None)

    def _has(self, name: str) -> bool:
        """An MCP server's tools are known only in a run, so it may have any."""
        return self._has_servers or self._index_of(name) is not None

    def _read(self, table: Table) -> None:
        table.allow(["tool_name", "rule_type", "conditions", "priority", "metadata"])
        name, (kind, value) = table.text("tool_name"), _type_of(table)
        if kind in _NOT_ENFORCED:
            table.warn(f"{kind} restricts this agent, but covey does not enforce it.")
        elif kind == "ExclusiveGroups":
            for names in _lists_in(table, value):
                self._rules.append(_Rule(self._agent, kind, name, (name, *names)))
        elif not self._has(name):
            table.warn(f'{kind} is left out: the agent has no tool "{name}".')
        elif kind in _OPTIONS:
            self._set_option(table, name, *_OPTIONS[kind])
        elif kind == "RequiredBeforeExit":
            self.required.append(name)
        elif kind in ("MaxCalls", "Cooldown"):
            amount: Any = value.get("secs") if isinstance(value, dict) else value
            with table.locating_errors():
                require_number(f"{kind}: value", amount, whole=kind == "MaxCalls")
            self._rules.append(_Rule(self._agent, kind, name, amount=amount))
        else:
            others = tuple(self._conditions(table, kind))
            self._rules.append(_Rule(self._agent, kind, name, others))

    def _conditions(self, table: Table, kind: str) -> Iterator[str]:
        if kind != "StartConstraint" and not table.texts("conditions"):
            raise table.error(f'{kind} needs the names of tools: conditions = ["..."].')
        for name in table.texts("conditions"):
            if self._has(name):
                yield name
            else:
                table.warn(f'the condition "{name}" is left out: the agent has no such tool.')

    def _set_option(self, table: Table, name: str, option: str, value: bool) -> None:
        if (index := self._index_of(name)) is None:
            spelled = f"options.{name}.{option} = {str(value).lower()}"
            raise table.error(f"for an MCP server's tool, write in its mcp table: {spelled}.")
        given = self.tools[index]
        # Other agents may have the same tool, without this rule.
        self.tools[index] = tool = copy.copy(given) if isinstance(given, Tool) else Tool(given)
        setattr(tool, option, value)


def _type_of(rule: Table) -> tuple[str, Any]:
    """It is written `"ExitLoop"`, `{ type = "MaxCalls", value = 3 }` or `{ MaxCalls = 3 }`."""
    given, value = rule.data.get("rule_type"), None
    if isinstance(given, dict) and "type" not in given and len(given) == 1:
        [(given, value)] = given.items()
    elif isinstance(given, dict):
        (table := rule.table("rule_type")).allow(["type", "value"])
        given, value = table.text("type"), table.data.get("value")
    else:
        given = rule.text("rule_type")
    kind = _BY_LETTERS.get("".join(filter(str.isalpha, given.lower())))
    if kind is None:
        raise rule.error(f'no rule_type "{given}". {suggest(given, _TYPES)}')
    return kind, value


def _lists_in(rule: Table, value: Any) -> list[list[str]]:
    lists = value if isinstance(value, list) else None
    if lists and all(isinstance(each, str) for each in lists):
        lists = [lists]
    is_valid = lists and all(isinstance(each, list) for each in lists)
    if not (lists and is_valid and all(isinstance(n, str) for n in itertools.chain(*lists))):
        raise rule.error('ExclusiveGroups needs lists of names: value = [["pay", "refund"]].')
    return lists


class AgentWithRequiredCalls(Agent):
    """An agent whose answer is refused until it has called each of the `required` tools."""

    required: Sequence[str] = ()

    def _objection(self, ctx: Context, results: Sequence[Message]) -> str | None:
        done = {result.tool for result in results if not result.failed}
        missing = [t.name for t in ctx.tools if t.name in self.required and t.name not in done]
        return f"you must call {', '.join(missing)} before you answer" if missing else None
