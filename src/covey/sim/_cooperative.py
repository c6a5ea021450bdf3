"""The default stand-in for a model. It does all that it can, in an order that keeps the contract.

It knows only what a model would: it cannot tell that another member was skipped.
"""

import graphlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from covey._runtime import (
    ALLOWS,
    AnyTool,
    GroupSpec,
    Member,
    Message,
    ModelError,
    ModelRequest,
    ToolRequest,
    TurnView,
    as_text,
    spec_of,
)
from covey.sim._faults import unit
from covey.sim._values import Values
from covey.sim._world import SimWorld, has_failed

# The id of a call that is a fault, and no part of the plan, starts with this.
FAULTY = "fault"
MEMBER_ARGUMENTS = ("member", "members", "to", "agent", "agents")
_TRIES = 3


class _Step(NamedTuple):
    call: ToolRequest
    provides: frozenset[str]


def outcomes(work: Sequence[Message]) -> dict[ToolRequest, list[bool]]:
    """For each planned call of a turn so far, whether each try at it succeeded."""
    found: dict[ToolRequest, list[bool]] = {}
    calls: dict[str | None, ToolRequest] = {}
    for message in work:
        if message.calls:
            calls = {call.id: call for call in message.calls}
        elif (call := calls.get(message.call_id)) and not call.id.startswith(FAULTY):
            found.setdefault(ToolRequest(call.name, call.arguments), []).append(not message.failed)
    return found


def calls_to_repeat(world: SimWorld, turn: TurnView) -> list[ToolRequest]:
    """Calls that a fault may have spoilt. If they keep failing under a rule, it gives up."""
    if not (world.faults.fired and turn.transcript):
        return []
    failing = {
        call: tries for call, tries in outcomes(turn.transcript).items() if True not in tries
    }
    again = [call for call, tries in failing.items() if len(tries) < _TRIES]
    if (
        failing
        and not again
        and any(c.order or c.required for c, _ in turn.info.run.group.contracts)
    ):
        names = ", ".join(call.name for call in failing)
        raise ModelError(f"the stand-in gave up, as {names} kept failing", status=400)
    return again


class Cooperative:
    def __init__(self, world: SimWorld, turn: TurnView, request: ModelRequest) -> None:
        self._world = world
        self._turn = turn
        self._request = request
        self._values = world.values
        self._rules = world.fakes.order_rules

    def reply(self) -> Message:
        turn, request = self._turn, self._request
        tried = outcomes(turn.transcript)
        if calls := self._next_calls(tried) or self._last_call(tried):
            return Message("assistant", calls=tuple(calls))
        if request.output_schema is None:
            return Message("assistant", f"{turn.info.actor}'s stand-in answer")
        answer = self._own_values().fitting(request.output_schema, "answer")
        return Message("assistant", as_text(answer))

    def _own_values(self) -> Values:
        """In some seeds members disagree, so that ties and losing bids are met."""
        world = self._world
        if world.unanimous or unit(world.seed, "disagree") > 0.3:
            return self._values
        return Values(world.seed, world.facts, self._turn.info.actor)

    def _next_calls(self, tried: Mapping[ToolRequest, list[bool]]) -> list[ToolRequest]:
        """All steps whose predecessors are done, as one reply."""
        steps = self._steps()
        unfinished = [step for step in steps if True not in tried.get(step.call, ())]
        if len(unfinished) < 2 or not self._rules:
            return [step.call for step in unfinished if step.call not in tried]
        sorter = graphlib.TopologicalSorter[_Step]()
        for step in unfinished:
            before = self._needs(step.provides)
            sorter.add(step, *(o for o in unfinished if o is not step and o.provides & before))
        try:
            sorter.prepare()
            ready = sorter.get_ready()
        except graphlib.CycleError:
            ready = tuple(unfinished[:1])
        return [step.call for step in steps if step in ready and step.call not in tried]

    def _needs(self, tools: frozenset[str]) -> set[str]:
        return {rule.before for rule in self._rules if rule.after in tools} - tools

    def _steps(self) -> list[_Step]:
        turn, steps = self._turn, []
        for tool in self._request.tools:
            if tool.ends_turn:
                continue
            if tool.name == "delegate" and tool.name in turn.info.options.lent:
                steps += [self._delegation(tool, member) for member in self._colleagues()]
            elif tool.name not in turn.info.tools:  # a helper of the agent's own
                steps += [_Step(call, frozenset()) for call in self._memory_calls(tool.name)]
            elif self._may_call(tool):
                steps.append(_Step(self._call(tool, self._values), frozenset([tool.name])))
        return steps

    def _memory_calls(self, tool: str) -> list[ToolRequest]:
        """It searches, adds to each block that it may, and in some seeds rewrites one instead."""
        turn, note = self._turn, f"{self._turn.info.actor} was here"
        if tool == "memory_search":
            return [ToolRequest(tool, as_text({"query": note}))]
        calls = []
        for label, grant in turn.blocks.items():
            allowed = ALLOWS[grant.permission]
            rewrites = "replace" in allowed and grant.memory_type != "archival"
            rewrites = rewrites and unit(self._world.seed, "rewrite", turn.info.actor, label) < 0.5
            if allowed and tool == ("memory_replace" if rewrites else "memory_append"):
                calls.append(ToolRequest(tool, as_text({"label": label, "text": note})))
        return calls

    def _delegation(self, tool: AnyTool, member: Member) -> _Step:
        arguments = {"task": f"Do {member.name}'s part of: {self._turn.info.message}"}
        if "member" in tool.schema["properties"]:
            arguments["member"] = member.name
        return _Step(ToolRequest(tool.name, as_text(arguments)), self._tools_of(member))

    def _may_call(self, tool: AnyTool) -> bool:
        turn = self._turn
        if (
            "handoff" in turn.info.options.lent
        ):  # it can pass the conversation to whoever must go first
            own = frozenset(each.name for each in self._request.tools)
            if self._needs(frozenset([tool.name])) - own - self._succeeded():
                return False
        if any(tool.name in contract.at_most_once for contract, _ in turn.info.run.group.contracts):
            holders = self._world.once_holders
            holder = holders.get((turn.info.run.id, tool.name))
            if holder is None or (self._has_failed(holder) and not self._was_made(tool)):
                holder = holders[turn.info.run.id, tool.name] = turn.info.lineage
            return holder[-1][0] == turn.info.task
        return True

    def _has_failed(self, lineage: Sequence[tuple[str, str]]) -> bool:
        return has_failed(self._turn.journal, lineage)

    def _was_made(self, tool: AnyTool) -> bool:
        events = self._turn.journal.events.values()
        return any(
            e.tool_call and e.tool_call.name == tool.name and e.status != "failed" for e in events
        )

    def _succeeded(self) -> set[str]:
        events = self._turn.journal.events.values()
        return {e.tool_call.name for e in events if e.tool_call and e.status == "ok"}

    def _last_call(self, tried: Mapping[ToolRequest, list[bool]]) -> list[ToolRequest]:
        """One of the calls that end the turn: a vote, a choice, a hand-off."""
        turn, world = self._turn, self._world
        # Only another framework's hand-off succeeds and leaves the turn going. It is taken once.
        taken = {call.name for call, tries in tried.items() if True in tries}
        endings = [t for t in self._request.tools if t.ends_turn and t.name not in taken]
        if not endings or sum(call.name in (t.name for t in endings) for call in tried) >= _TRIES:
            return []
        # Every attempt at a task chooses alike, so that a fault does not change the run's course.
        chooser = turn.info.key if world.fakes.chooses_by_attempt else turn.info.task
        tool = endings[int(unit(world.seed, chooser, len(tried)) * len(endings))]
        if tool.name == "handoff" and tool.name in turn.info.options.lent:
            colleague = self._next_in_charge()
            return [ToolRequest(tool.name, as_text({"to": colleague}))] if colleague else []
        return [self._call(tool, self._own_values())]

    def _next_in_charge(self) -> str | None:
        done = self._succeeded()
        asked = [
            event.target_agent_id
            for event in self._turn.journal.events.values()
            if event.kind == "delegation"
        ]
        ordered = {rule.after for rule in self._rules}
        waiting = [
            member
            for member in self._colleagues()
            if member.name not in asked
            or (asked.count(member.name) == 1 and self._tools_of(member) & ordered - done)
        ]
        waiting.sort(key=lambda member: bool(self._needs(self._tools_of(member)) - done))
        return waiting[0].name if waiting else None

    def _call(self, tool: AnyTool, values: Values) -> ToolRequest:
        if tool.name not in self._turn.info.options.lent:
            return ToolRequest(tool.name, values.arguments_for(tool))
        arguments = values.fitting(tool.schema, tool.name)
        if names := [m.name for m in self._colleagues()]:
            name = names[int(unit(self._world.seed, "member") * len(names))]
            for key in arguments.keys() & MEMBER_ARGUMENTS:
                arguments[key] = [name] if isinstance(arguments[key], list) else name
        return ToolRequest(tool.name, as_text(arguments))

    def _colleagues(self) -> list[Member]:
        members = self._turn.info.group.members
        me = None if self._turn.info.is_pattern else self._turn.info.agent.name
        return [m for m in members if m.active and m.role != "observer" and m.name != me]

    def _tools_of(self, member: Member) -> frozenset[str]:
        agent = spec_of(member.agent)
        everyone = agent.everyone.values() if isinstance(agent, GroupSpec) else [agent]
        return frozenset(name for each in everyone for name in self._turn.info.run.tools_of(each))
