"""Turning each OpenTelemetry trace into a case.

An agent's span is a delegation and its result, and a tool's is a call. Among the steps of one
agent, a step depends on those that had ended when it began.
"""

import dataclasses
import heapq
from collections import defaultdict
from typing import Any

import msgspec

from covey._errors import UsageError
from covey._trace import conventions
from covey._trace.cases import (
    ANSWER_UNKNOWN,
    PATTERN_ROLE,
    AgentCase,
    AgentEvent,
    AgentSpec,
    ToolCallRecord,
    ToolSpec,
)
from covey._trace.spans import Span

_MAX_NESTING = 100


@dataclasses.dataclass(eq=False)
class _Step:
    """An agent's turn or a tool's call, with the steps and the model requests made inside it."""

    span: Span
    name: str
    is_agent: bool
    steps: list["_Step"] = dataclasses.field(default_factory=list)
    requests: list[Span] = dataclasses.field(default_factory=list)

    def said(self, side: Any) -> str | None:
        by_time = sorted(self.requests, key=lambda span: span.start, reverse=side == "output")
        texts = (conventions.text_of(span, side) for span in (self.span, *by_time))
        return next((text for text in texts if text is not None), None)

    def through(self, side: Any) -> str:
        """What it said, or if it only passes work on, what its first or last agent did."""
        agents = sorted((step for step in self.steps if step.is_agent), key=lambda s: s.span.start)
        text = self.said(side)
        if text is None and agents:
            return agents[0 if side == "input" else -1].through(side)
        return text or ""


def cases_from_spans(spans: list[Span]) -> tuple[list[AgentCase], list[ToolSpec]]:
    traces: defaultdict[str, list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start, -span.end, span.span_id)):
        traces[span.trace_id].append(span)
    tools = _Tools()
    cases = [
        _Builder(tools).case(trace_id, _tree(members))
        for trace_id, members in traces.items()
        if any(map(conventions.role_of, members))
    ]
    if not cases:
        raise UsageError(
            "no span is of an agent, a tool or a model. Spans need the attribute "
            "gen_ai.operation.name or openinference.span.kind."
        )
    return cases, tools.specs()


def _tree(spans: list[Span]) -> _Step:
    children: defaultdict[str | None, list[Span]] = defaultdict(list)
    known = {span.span_id for span in spans}
    for span in spans:
        children[span.parent_id if span.parent_id in known else None].append(span)
    top = _Step(_outermost(spans), "workflow", is_agent=True)
    waiting, seen = [(span, top, 0) for span in children[None]], 0
    while waiting:
        span, holder, depth = waiting.pop()
        seen += 1
        role = conventions.role_of(span)
        if role == "model":
            holder.requests.append(span)
        elif role is not None:
            step = _Step(span, conventions.name_of(span), role == "agent")
            # A client and a server may each record the same turn or call.
            if holder is top or (step.name, step.is_agent) != (holder.name, holder.is_agent):
                holder.steps.append(step)
                holder, depth = step, depth + 1
        if depth > _MAX_NESTING:
            raise UsageError(f"span {span.span_id} is nested deeper than {_MAX_NESTING} agents.")
        waiting += [(child, holder, depth) for child in children[span.span_id]]
    if seen < len(spans):
        raise UsageError(f"in trace {spans[0].trace_id}, spans are each other's parents.")
    _adopt_agents_run_as_tools(top)
    alone = len(top.steps) == 1 and top.steps[0].is_agent and not top.requests
    return top.steps[0] if alone else top


def _outermost(spans: list[Span]) -> Span:
    """What stands for the whole trace, where no one agent's span does."""
    others = [span for span in spans if conventions.role_of(span) is None]
    blank = msgspec.structs.replace(spans[0], attributes={}, error=None)
    return next((span for span in others if conventions.text_of(span, "input")), blank)


def _adopt_agents_run_as_tools(top: _Step) -> None:
    """Some libraries put such an agent beside its caller. Only the times show where it belongs."""
    agents = [step for step in top.steps if step.is_agent]
    calls = [(agent, step) for agent in agents for step in agent.steps if not step.is_agent]
    for agent in agents:
        around = [
            call
            for caller, call in calls
            if caller is not agent
            and call.span.start < agent.span.start
            and agent.span.end <= call.span.end
        ]
        if around:
            max(around, key=lambda call: call.span.start).steps.append(agent)
            top.steps.remove(agent)


class _Tools:
    """The tools of a whole file, and who may call which."""

    def __init__(self) -> None:
        self.known: dict[str, ToolSpec] = {}
        # Those whose arguments were not recorded, or of which one name has several schemas.
        self.schemaless: set[str] = set()
        self.side_effecting: set[str] = set()

    def offer(self, tool: ToolSpec) -> None:
        earlier = self.known.get(tool.name, tool).input_schema
        if earlier and earlier != tool.input_schema:
            self.schemaless.add(tool.name)
        self.known[tool.name] = tool

    def specs(self) -> list[ToolSpec]:
        return [
            msgspec.structs.replace(
                spec,
                input_schema={} if name in self.schemaless else spec.input_schema,
                side_effecting=name in self.side_effecting,
            )
            for name, spec in sorted(self.known.items())
        ]


class _Builder:
    def __init__(self, tools: _Tools) -> None:
        self.tools = tools
        self.events: list[AgentEvent] = []
        self.allowed: dict[str, set[str]] = {}
        self.patterns: set[str] = set()

    def case(self, trace_id: str, root: _Step) -> AgentCase:
        question, answer = root.through("input"), root.through("output")
        self.events.append(AgentEvent("start", "message", root.name, payload={"message": question}))
        ends = self._turn(root, ("start",))
        payload = {**_status(root.span), "output": answer}
        self.events.append(AgentEvent("end", "message", root.name, None, ends, None, payload))
        agents = tuple(
            AgentSpec(name, PATTERN_ROLE if name in self.patterns else None, None, (*sorted(may),))
            for name, may in self.allowed.items()
        )
        status = "completed" if root.span.error is None else "failed"
        return AgentCase(
            trace_id,
            question,
            answer,
            answer,
            metadata={"covey_status": status, **({} if answer else {ANSWER_UNKNOWN: True})},
            agents=agents,
            events=tuple(self.events),
            root_agent_id=root.name,
        )

    def _turn(self, agent: _Step, after: tuple[str, ...]) -> tuple[str, ...]:
        offered = [
            tool
            for span in (agent.span, *agent.requests)
            for tool in conventions.offered_tools(span)
        ]
        for tool in offered:
            self.tools.offer(tool)
        self.allowed.setdefault(agent.name, set()).update(tool.name for tool in offered)
        if agent.span.attributes.get("covey.role") == PATTERN_ROLE:
            self.patterns.add(agent.name)
        return self._steps(agent, agent.name, after, listed=bool(offered))

    def _steps(
        self, holder: _Step, actor: str, after: tuple[str, ...], *, listed: bool
    ) -> tuple[str, ...]:
        """The events that nothing inside `holder` came after."""
        frontier = dict.fromkeys(after)
        running: list[tuple[int, int, tuple[str, ...], tuple[str, ...]]] = []

        def finish_until(time: float) -> None:
            while running and running[0][0] <= time:
                _, _, began_after, ends = heapq.heappop(running)
                for event_id in began_after:
                    frontier.pop(event_id, None)
                frontier.update(dict.fromkeys(ends))

        in_order = sorted(holder.steps, key=lambda s: (s.span.start, s.span.end, s.span.span_id))
        for number, step in enumerate(in_order):
            finish_until(step.span.start)
            before = tuple(frontier)
            if not step.is_agent:
                ends = self._call(step, actor, before, listed=listed)
            elif step.name == actor:
                ends = self._turn(step, before)
            else:
                ends = self._delegation(step, actor, before, holder)
            heapq.heappush(running, (step.span.end, number, before, ends))
        finish_until(float("inf"))
        return tuple(frontier)

    def _call(
        self, step: _Step, actor: str, after: tuple[str, ...], *, listed: bool
    ) -> tuple[str, ...]:
        span, name, tools = step.span, step.name, self.tools
        after = self._steps(step, actor, after, listed=False)
        arguments, payload = conventions.arguments_of(span), _status(span)
        if arguments is None:
            payload["unrecorded"] = True
        if not isinstance(arguments, dict):
            tools.schemaless.add(name)
            arguments = {} if arguments is None else {"input": arguments}
        tools.known.setdefault(name, ToolSpec(name))
        if not listed or conventions.is_retrieval(span):
            self.allowed[actor].add(name)
        if key := span.attributes.get("covey.idempotency_key"):
            payload["key"] = key
            tools.side_effecting.add(name)
        call = ToolCallRecord(name, arguments, conventions.result_of(span))
        self.events.append(AgentEvent(span.span_id, "tool_call", actor, None, after, call, payload))
        return (span.span_id,)

    def _delegation(
        self, step: _Step, asker: str, after: tuple[str, ...], holder: _Step
    ) -> tuple[str, ...]:
        request, name = step.span.span_id, step.name
        task = step.said("input") or (None if holder.is_agent else holder.said("input"))
        asked = None if task is None else {"message": task}
        self.events.append(AgentEvent(request, "delegation", asker, name, after, None, asked))
        ends = self._turn(step, (request,))
        payload = {"request_id": request, **_status(step.span), "output": step.said("output")}
        reply = f"{request}r"
        self.events.append(AgentEvent(reply, "agent_result", name, asker, ends, None, payload))
        return (reply,)


def _status(span: Span) -> dict[str, Any]:
    return {"status": "ok"} if span.error is None else {"status": "failed", "error": span.error}
