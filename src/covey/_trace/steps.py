"""A trace as a tree of agents' turns, tool calls and model requests, without other spans."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from covey._errors import UsageError
from covey._trace import conventions
from covey._trace.cases import PATTERN_ROLE
from covey._trace.conventions import Role
from covey._trace.messages import Message
from covey._trace.spans import Span

_MAX_NESTING = 100


class Request:
    """One request to a model. Its messages are decoded when they are first needed."""

    def __init__(self, span: Span) -> None:
        self.span = span

    @functools.cached_property
    def sent(self) -> list[Message]:
        """What the model was sent."""
        return conventions.messages_of(self.span, "input")

    @functools.cached_property
    def reply(self) -> list[Message]:
        """What it replied."""
        return conventions.messages_of(self.span, "output")

    @property
    def new_messages(self) -> list[Message]:
        """The messages sent since the model's previous reply."""
        start = len(self.sent)
        while start and self.sent[start - 1].role != "assistant":
            start -= 1
        return self.sent[start:]


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """An agent's turn, a tool's call or a hand-off, with what happened inside it.

    Attributes:
        steps: Those directly inside it, by their start.
        requests: The model requests directly inside it, by their start.
        around: For the outermost step, the span of the program around it, if that has content.
        implied: This agent has no span. It stands for the program that made the trace's steps.
        arguments: Of a call. `None` if they were not recorded, as is `output`.
        failed: The framework marked a call's output as an error.
    """

    span: Span
    name: str
    role: Role
    steps: list["Step"] = dataclasses.field(default_factory=list)
    requests: list[Request] = dataclasses.field(default_factory=list)
    around: Span | None = None
    implied: bool = False
    arguments: Any = None
    output: Any = None
    failed: bool = False

    def walk(self) -> Iterator["Step"]:
        """This step and all those inside it."""
        waiting = [self]
        while waiting:
            step = waiting.pop()
            yield step
            waiting += step.steps

    def question(self) -> str | None:
        """What the agent was asked, if that was recorded."""
        own = conventions.messages_of(self.span, "input")
        text = _last_text(own, "user")
        for request in self.requests if text is None else ():
            if text := _last_text(request.sent, "user"):
                return text
        return text

    def answer(self) -> str | None:
        """The agent's final text or, if a sub-agent spoke last, that agent's."""
        if text := _final_text(conventions.messages_of(self.span, "output")):
            return text
        last = self._last_step()
        for request in sorted(self.requests, key=lambda each: each.span.end, reverse=True):
            if last and request.span.end < last.span.end:
                break
            if request.reply and any(message.text or message.calls for message in request.reply):
                return _final_text(request.reply)
        return last.answer() if last and last.role == "agent" else None

    def error(self) -> str | None:
        """Why the agent's turn failed: `None` if it did not, and empty for an unknown cause."""
        answered = bool(_final_text(conventions.messages_of(self.span, "output")))
        own = conventions.error_of(self.span, returned=answered)
        if own is not None or answered or self.span.attributes.get("covey.role") == PATTERN_ROLE:
            return own
        # A workflow's span often stays "ok" when the last thing in it fails.
        last = self._last_step()
        request = max(self.requests, key=lambda each: each.span.end, default=None)
        if request and not (last and request.span.end < last.span.end):
            return conventions.error_of(request.span, returned=bool(request.reply))
        return last.error() if last and last.role == "agent" else None

    def _last_step(self) -> "Step | None":
        return max(reversed(self.steps), key=lambda step: step.span.end, default=None)


def _last_text(messages: list[Message], role: str) -> str | None:
    return next((m.text for m in reversed(messages) if m.role == role and m.text), None)


def _final_text(messages: list[Message]) -> str | None:
    """Words that go with a call, such as "Let me look", are not an answer."""
    last = next((message for message in reversed(messages) if message.role == "assistant"), None)
    return last.text if last and not last.calls else None


def turns_in(spans: list[Span]) -> list[Step]:
    """The outermost agent of one trace: once, or once for each time that it was run.

    Args:
        spans: The trace's spans, by their start.

    Returns:
        Nothing, if no span is of an agent, a tool or a model.

    Raises:
        UsageError: Spans are each other's parents, or agents are nested too deep.
    """
    children: defaultdict[str | None, list[Span]] = defaultdict(list)
    known = {span.span_id for span in spans}
    for span in spans:
        children[span.parent_id if span.parent_id in known else None].append(span)
    top = Step(spans[0], "workflow", "agent", implied=True)
    waiting, seen = [(span, top, 0) for span in reversed(children[None])], 0
    outer: list[Span] = []
    while waiting:
        span, holder, depth = waiting.pop()
        inside = children.get(span.span_id, ())
        seen += 1
        role = conventions.role_of(span)
        if role is None and any(map(conventions.graph_node_of, inside)):
            role = "agent"  # a graph
        if role == "model":
            holder.requests.append(Request(span))
        elif role is not None:
            step = _add_step(holder, span, role)
            holder, depth = step, depth + (step is not holder)
        elif holder is top:
            outer.append(span)
        if depth > _MAX_NESTING:
            file, line = span.place
            raise UsageError(f"{file}: line {line} is nested deeper than {_MAX_NESTING} agents.")
        waiting += [(child, holder, depth) for child in reversed(inside)]
    if seen < len(spans):
        file, line = spans[0].place
        raise UsageError(f"{file}: in the trace on line {line}, spans are each other's parents.")
    if not (top.steps or top.requests):
        return []
    _adopt_agents_run_as_tools(top)
    for step in top.walk():
        _tidy(step)
    return _turns(top, outer, children[None])


def _add_step(holder: Step, span: Span, role: Role) -> Step:
    """The step that `span` is. A client and a server may each record the same turn or call."""
    step = Step(span, conventions.name_of(span, role), role)
    if holder.implied or (step.name, role) != (holder.name, holder.role):
        holder.steps.append(step)
    else:
        step, outer = holder, holder.span
        step.span = msgspec.structs.replace(
            outer,
            attributes={**span.attributes, **outer.attributes},
            events=outer.events or span.events,
        )
        if role == "tool" and outer.error is None:
            step.span.error = span.error
    if role == "tool":
        step.arguments = conventions.arguments_of(step.span)
        step.output, step.failed = conventions.result_of(step.span)
    return step


def _tidy(holder: Step) -> None:
    """Put things in order, and drop an agent's empty span that lies beside its full one."""
    holder.requests.sort(key=lambda request: request.span.start)
    holder.steps.sort(key=lambda step: (step.span.start, step.span.end))
    holder.steps = [
        step
        for step, after in zip(holder.steps, [*holder.steps[1:], None], strict=False)
        if not (
            after is not None
            and (step.role, after.role, step.name) == ("agent", "agent", after.name)
            and after.span.end <= step.span.end
            and (after.steps or after.requests)
            and not (step.steps or step.requests)
        )
    ]


def _turns(top: Step, outer: list[Span], roots: list[Span]) -> list[Step]:
    around = next((span for span in outer if conventions.messages_of(span, "input")), None)
    agents = {(step.role, step.name) for step in top.steps}
    if len(agents) == 1 and top.steps[0].role == "agent" and not top.requests:
        pairs = zip(top.steps, top.steps[1:], strict=False)
        in_turn = all(earlier.span.end <= later.span.start for earlier, later in pairs)
        if len(top.steps) == 1 or (in_turn and around is None):
            top.steps[0].around = around
            return top.steps
    program = around or next((span for span in roots[:1] if outer and span is outer[0]), None)
    top.span = program or msgspec.structs.replace(top.span, attributes={}, error=None, events=())
    return [top]


def _adopt_agents_run_as_tools(top: Step) -> None:
    """Move each agent that ran inside a tool call under that call.

    Some libraries record it beside its caller, so only the times show where it belongs.
    """
    agents = [step for step in top.steps if step.role == "agent"]
    calls = [step for agent in agents for step in agent.steps if step.role == "tool"]
    running: list[Step] = []
    adopted = set()
    # At one instant agents come first, since a call must have begun before the agent that it runs.
    for step in sorted([*agents, *calls], key=lambda step: (step.span.start, step.role)):
        if step.role == "tool":
            running.append(step)
            continue
        running = [call for call in running if call.span.end >= step.span.start]
        for call in reversed(running):
            if step.span.end <= call.span.end and call not in step.steps:
                call.steps.append(step)
                adopted.add(step)
                break
    top.steps = [step for step in top.steps if step not in adopted]
