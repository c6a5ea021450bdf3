"""Turning the spans of a session into a case.

An agent's span is a delegation and its result, and a tool's is a call. Among the steps of one
agent, a step depends on those that had ended when it began. What a span leaves out is marked in
the event's payload, so that no check takes it for an empty value.
"""

import heapq
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import msgspec

from covey._trace import conventions
from covey._trace.cases import (
    ANSWER_UNKNOWN,
    CALLS_UNKNOWN,
    CONTENT_SETTING,
    KEY_ARGUMENTS,
    PATTERN_ROLE,
    RUN_STATUS,
    SESSION,
    TOOLS_UNKNOWN,
    AgentCase,
    AgentEvent,
    AgentSpec,
    ToolCallRecord,
    ToolSpec,
)
from covey._trace.failures import error_in
from covey._trace.graph import EventKind
from covey._trace.json_file import Place
from covey._trace.requested_calls import add_requested_calls, may_hide_calls
from covey._trace.sessions import Session
from covey._trace.steps import Step

_Ids = tuple[str, ...]


class TracedCase(NamedTuple):
    """A case, the tools that it shows, and the place of each of its events."""

    case: AgentCase
    tools: list[ToolSpec]
    places: dict[str, Place]


def case_from(session: Session, attributes: Collection[str] = ()) -> TracedCase:
    """Make the case of a session. Its id is that of its first trace.

    Args:
        session: Its turns are changed in place.
        attributes: Span attributes to copy into the case's metadata.
    """
    hidden = may_hide_calls(session.turns)
    add_requested_calls(session.turns)
    builder = _Builder(session)
    case = builder.case()
    if hidden:
        case.metadata[CALLS_UNKNOWN] = True
    for name in attributes:
        values = (conventions.attribute_of(span, name) for span in session.spans)
        if (value := next((each for each in values if each is not None), None)) is not None:
            case.metadata[name] = value
    return TracedCase(case, list(builder.tools.values()), builder.places)


def merged_tools(tools: Iterable[ToolSpec]) -> list[ToolSpec]:
    """One tool for each name. A name with two different schemas gets no schema."""
    known: dict[str, ToolSpec] = {}
    disputed: set[str] = set()
    for tool in tools:
        earlier = known.setdefault(tool.name, tool)
        if earlier is tool or earlier == tool:
            continue
        if earlier.input_schema and tool.input_schema not in ({}, earlier.input_schema):
            disputed.add(tool.name)
        known[tool.name] = ToolSpec(
            tool.name,
            earlier.input_schema or tool.input_schema,
            earlier.description or tool.description,
            earlier.side_effecting or tool.side_effecting,
        )
    return [
        msgspec.structs.replace(tool, input_schema={}) if name in disputed else tool
        for name, tool in sorted(known.items())
    ]


class _Builder:
    """Builds one case, collecting its events, tools and agents while it walks the session."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.events: list[AgentEvent] = []
        self.places: dict[str, Place] = {}
        # By identity, since most requests give the very same objects again.
        self.tools: dict[int, ToolSpec] = {}
        self.called: set[str] = set()
        self.schemas: dict[str, dict[str, Any]] = {}
        self.allowed: dict[str, set[str]] = {}
        self.unlisted: dict[str, None] = {}
        self.patterns: set[str] = set()
        steps = (step for turn in session.turns for step in turn.walk())
        self.handoff_tools = {"transfer_to_agent"} | {
            "transfer_to_" + re.sub(r"\W", "_", step.name.lower())
            for step in steps
            if step.role == "agent"
        }

    def case(self) -> AgentCase:
        turns = self.session.turns
        names = {turn.name for turn in turns}
        root = names.pop() if len(names) == 1 else "workflow"
        self.allowed[root] = set()
        ends: _Ids = ()
        for number, turn in enumerate(turns, 1):
            ends = self._exchange(turn, root, ends, number, last=number == len(turns))
        # A conversation may open with the assistant's greeting.
        said = (event.detail("message") for event in self.events if event.kind == "message")
        question, end = next(filter(None, said), ""), self.events[-1].payload
        metadata: dict[str, Any] = {
            RUN_STATUS: "completed" if end["status"] == "ok" else "failed",
            CONTENT_SETTING: conventions.content_setting(self.session.spans),
            ANSWER_UNKNOWN: not end["output"],
            TOOLS_UNKNOWN: list(self.unlisted),
            SESSION: self.session.session_id,
        }
        agents = tuple(
            AgentSpec(name, PATTERN_ROLE if name in self.patterns else None, None, (*sorted(may),))
            for name, may in self.allowed.items()
        )
        return AgentCase(
            self.session.spans[0].trace_id,
            question,
            end["output"],
            end["output"],
            metadata={key: value for key, value in metadata.items() if value},
            agents=agents,
            events=tuple(self.events),
            root_agent_id=root,
        )

    def _add(
        self,
        step: Step,
        event_id: str,
        kind: EventKind,
        who: tuple[str, str | None],
        after: _Ids,
        payload: Any,
        call: ToolCallRecord | None = None,
    ) -> str:
        """Add an event. Two traces of a session may use one span id, so its id is returned."""
        if event_id in self.places or (event_id == "end" and kind != "message"):
            event_id = f"{event_id}~{len(self.events)}"
        self.places[event_id] = step.span.place
        self.events.append(AgentEvent(event_id, kind, *who, after, call, payload))
        return event_id

    def _exchange(self, turn: Step, root: str, after: _Ids, number: int, *, last: bool) -> _Ids:
        """What the user says, the work that follows, and the answer."""
        around = Step(turn.around, root, "agent") if turn.around else None
        question = _question_through(turn) or (around and around.question()) or ""
        # A later message is addressed, which is how the checks know that a new turn begins.
        name, to = ("start", None) if number == 1 else (f"start-{number}", root)
        ends: _Ids = (self._add(turn, name, "message", (root, to), after, {"message": question}),)
        if turn.name == root:
            ends = self._turn(turn, ends)
        else:
            ends = self._delegation(turn, root, ends, question or None)
        answer = turn.answer() or (around and around.answer()) or ""
        payload = {**_status(turn.error()), "output": answer}
        if not last:
            payload["turn"] = number
        name = "end" if last else f"end-{number}"
        return (self._add(turn, name, "message", (root, None), ends, payload),)

    def _turn(self, agent: Step, after: _Ids) -> _Ids:
        allowed = self.allowed.setdefault(agent.name, set())
        listed = False
        for span in (agent.span, *(request.span for request in agent.requests)):
            for tool in conventions.offered_tools(span):
                self._know(tool)
                allowed.add(tool.name)
                listed = True
        if agent.span.attributes.get("covey.role") == PATTERN_ROLE:
            self.patterns.add(agent.name)
        # The turns of a transcript share one list of tools.
        listed = listed or (agent.implied and bool(allowed) and agent.name not in self.unlisted)
        return self._steps(agent, agent.name, after, listed=listed)

    def _know(self, tool: ToolSpec) -> None:
        if not tool.input_schema or self.schemas.get(tool.name) != tool.input_schema:
            self.tools[id(tool)] = tool
        if tool.input_schema:
            self.schemas[tool.name] = tool.input_schema

    def _steps(self, holder: Step, actor: str, after: _Ids, *, listed: bool) -> _Ids:
        """Add the events inside `holder`. Returns the ids of those that nothing follows."""
        frontier = dict.fromkeys(after)
        running: list[tuple[int, int, _Ids, _Ids]] = []

        def finish_until(time: float) -> None:
            while running and running[0][0] <= time:
                _, _, began_after, ends = heapq.heappop(running)
                for event_id in began_after:
                    frontier.pop(event_id, None)
                frontier.update(dict.fromkeys(ends))

        previous = None
        for number, step in enumerate(holder.steps):
            finish_until(step.span.start)
            before = tuple(frontier)
            if step.role == "handoff":
                payload = {"handoff": step.name}
                ends: _Ids = (
                    self._add(step, step.span.span_id, "message", (actor, None), before, payload),
                )
                ends = self._steps(step, actor, ends, listed=listed)
            elif step.role == "tool":
                ends = self._call(step, actor, before, listed=listed, by=holder)
            elif step.name == actor:
                ends = self._turn(step, before)
            else:
                task = _question_through(step)
                if task is None and holder.role == "tool" and holder.arguments:
                    task = msgspec.json.encode(holder.arguments).decode()
                handed = any(map(self._ends_in_handoff, (previous, holder)))
                ends = self._delegation(step, actor, before, task, handed=handed)
            heapq.heappush(running, (step.span.end, number, before, ends))
            previous = step
        finish_until(float("inf"))
        return tuple(frontier)

    def _ends_in_handoff(self, step: Step | None) -> bool:
        if step is not None and step.role == "agent":
            step = step.steps[-1] if step.steps else None
        return step is not None and (
            step.role == "handoff" or (step.role == "tool" and step.name in self.handoff_tools)
        )

    def _call(self, step: Step, actor: str, after: _Ids, *, listed: bool, by: Step) -> _Ids:
        span, name = step.span, step.name
        after = self._steps(step, actor, after, listed=False)
        if conventions.is_paused(span):
            return after
        payload = _status(_error_of_call(step))
        if name not in self.called or name not in self.schemas:
            self.called.add(name)
            self._know(ToolSpec(name, {} if name in self.schemas else conventions.schema_of(span)))
        is_handoff, is_retrieval = name in self.handoff_tools, conventions.is_retrieval(span)
        arguments = self._named(name, step.arguments)
        if arguments is None:
            arguments = {}
            payload["unrecorded"] = True
        elif not isinstance(arguments, dict):
            arguments = {"input": arguments}
            payload["unnamed"] = True
        if step.output is None and payload["status"] == "ok" and not (is_handoff or is_retrieval):
            payload["result_unrecorded"] = True
        # No model chooses a retriever, or a tool that another tool calls.
        if is_retrieval or by.role == "tool":
            self.allowed[actor].add(name)
            payload["internal"] = True
        elif not listed:
            self.allowed[actor].add(name)
            self.unlisted[actor] = None
        if key := span.attributes.get("covey.idempotency_key"):
            self._know(ToolSpec(name, side_effecting=True))
        if key := key or next(filter(None, map(arguments.get, KEY_ARGUMENTS)), None):
            payload["key"] = str(key)
        call = ToolCallRecord(name, arguments, step.output)
        return (self._add(step, span.span_id, "tool_call", (actor, None), after, payload, call),)

    def _named(self, tool: str, arguments: Any) -> Any:
        """LangChain records a lone argument without its name, which the schema may give."""
        if isinstance(arguments, dict):
            return arguments
        properties = self.schemas.get(tool, {}).get("properties")
        if properties == {} and arguments in (None, ""):
            return {}
        if isinstance(arguments, str) and isinstance(properties, dict) and len(properties) == 1:
            [(name, kind)] = properties.items()
            if isinstance(kind, dict) and kind.get("type") == "string":
                return {name: arguments}
        return arguments

    def _delegation(
        self, step: Step, asker: str, after: _Ids, task: str | None, *, handed: bool = False
    ) -> _Ids:
        name = step.name
        asked: dict[str, Any] = {} if task is None else {"message": task}
        if handed:
            asked["handoff"] = True
        request = self._add(
            step, step.span.span_id, "delegation", (asker, name), after, asked or None
        )
        ends = self._turn(step, (request,))
        payload = {"request_id": request, **_status(step.error()), "output": step.answer()}
        return (self._add(step, f"{request}r", "agent_result", (name, asker), ends, payload),)


def _question_through(agent: Step) -> str | None:
    """What an agent was asked or, if that is unknown, what its first sub-agent was."""
    first = next((step for step in agent.steps if step.role == "agent"), None)
    return agent.question() or (_question_through(first) if first else None)


def _error_of_call(step: Step) -> str | None:
    """The span may give the kind of an error and the output its words, so both are kept."""
    own = conventions.error_of(step.span, returned=step.output is not None)
    if own is None and not step.failed and error_in(step.output) is None:
        return None
    output = step.output
    words = output if isinstance(output, str | None) else msgspec.json.encode(output).decode()
    own, words = own or "", words if words and conventions.is_a_cause(words) else ""
    if own in words or words in own:
        return max(own, words, key=len)[:2000]
    return f"{own}: {words}"[:2000]


def _status(error: str | None) -> dict[str, Any]:
    if error is None:
        return {"status": "ok"}
    if not error:
        return {"status": "failed", "error": "error", "cause_unrecorded": True}
    return {"status": "failed", "error": error}
