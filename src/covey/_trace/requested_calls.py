"""Tool calls as the model's messages show them.

A model's reply has a call's arguments, and its next request has the result. They fill in what a
tool's span leaves out, and stand in for the span where there is none.
"""

import dataclasses
from collections import defaultdict

import msgspec

from covey._trace import conventions
from covey._trace.messages import Call, Result
from covey._trace.steps import Request, Step

# Not tools: frameworks offer these to get an answer of a given shape.
_OUTPUT_TOOLS = ("final_result", "final_answer")


@dataclasses.dataclass(eq=False, slots=True)
class _Requested:
    call: Call
    number: int
    request: Request
    agent: Step
    result: Result | None = None
    step: Step | None = None


def may_hide_calls(turns: list[Step]) -> bool:
    """Whether only the model's replies could show calls, and one of those was not recorded."""
    steps = [step for turn in turns for step in turn.walk()]
    if any(step.role == "tool" and not conventions.is_retrieval(step.span) for step in steps):
        return False
    requests = [request for step in steps for request in step.requests]
    known = [each.span for each in requests if any(m.text or m.calls for m in each.reply)]
    # An outer layer of instrumentation may have what an inner one lacks, or the other way round.
    ids, parents = {span.span_id for span in known}, {span.parent_id for span in known}
    return any(
        span.error is None
        and not span.message_lines
        and not (span.span_id in ids or span.span_id in parents or span.parent_id in ids)
        for span in (request.span for request in requests)
    )


def add_requested_calls(turns: list[Step]) -> None:
    """Complete the calls in the turns of one case, in place, from its model requests."""
    steps = [step for turn in turns for step in turn.walk()]
    requests = [(request, step) for step in steps for request in step.requests]
    requests.sort(key=lambda pair: pair[0].span.start)
    requested = _requested(requests)
    if not requested:
        return
    made = [step for step in steps if step.role == "tool"]
    callers = {inner: step for step in steps for inner in step.steps}
    _pair(requested, made, callers)
    traces_tools = any(not conventions.is_retrieval(step.span) for step in made)
    hands_off = {callers[step] for step in steps if step.role == "handoff"}
    for each in requested:
        name = each.call.name
        if each.step is None:
            if name.startswith(_OUTPUT_TOOLS) or (
                each.agent in hands_off and "transfer_to" in name
            ):
                continue
            if traces_tools and each.result is None:
                continue  # it would have a span if it had run
            each.step = _step_for(each)
            each.agent.steps.append(each.step)
        _fill(each.step, each)
    for agent in {each.agent for each in requested}:
        agent.steps.sort(key=lambda step: (step.span.start, step.span.end))


def _requested(requests: list[tuple[Request, Step]]) -> list[_Requested]:
    found: list[_Requested] = []
    # Ids need not be unique, so a result belongs to the latest call that has its id.
    unanswered: dict[str, _Requested] = {}
    latest: dict[Step, list[_Requested]] = {}
    for request, agent in requests:
        batch = latest.get(agent, [])
        for message in request.new_messages if batch else ():
            for result in message.results:
                if result.id not in unanswered and result.output is not None:
                    _give_by_name(result, batch)
        for message in reversed(request.sent if unanswered else ()):
            for result in message.results:
                if result.id and (each := unanswered.pop(result.id, None)):
                    each.result = result
        calls = [call for message in request.reply for call in message.calls]
        if batch and request.span.start < batch[0].request.span.end:
            if calls == [each.call for each in batch] or not calls:
                continue  # a second layer of instrumentation recorded the same request
        latest[agent] = [_Requested(call, n, request, agent) for n, call in enumerate(calls, 1)]
        unanswered |= {each.call.id: each for each in latest[agent] if each.call.id}
        found += latest[agent]
        for message in request.reply:  # a provider that runs a tool itself replies with the result
            for result in message.results:
                if result.id and (each := unanswered.pop(result.id, None)):
                    each.result = result
    return found


def _give_by_name(result: Result, batch: list[_Requested]) -> None:
    for each in batch:
        if each.result is None and result.name in (None, each.call.name):
            if each.call.id is None or result.id is None:
                each.result = result
                return


def _pair(requested: list[_Requested], made: list[Step], callers: dict[Step, Step]) -> None:
    """Match each tool span to the model's request for it, by id or else by the tool's name."""
    by_id: dict[tuple[str, str | None], _Requested] = {}
    by_name: defaultdict[tuple[str, Step | None], list[_Requested]] = defaultdict(list)
    upcoming = requested[::-1]
    for step in sorted(made, key=lambda step: step.span.start):
        while upcoming and upcoming[-1].request.span.start <= step.span.start:
            each = upcoming.pop()
            if each.call.id:
                by_id[each.call.name, each.call.id] = each
            # A graph may run a tool outside the agent that asked for it.
            for key in ((each.call.name, each.agent), (each.call.name, None)):
                if by_name[key] and by_name[key][0].request is not each.request:
                    by_name[key] = []
                by_name[key].append(each)
        match = by_id.get((step.name, conventions.call_id_of(step.span)))
        if match is None:
            batch = by_name[step.name, callers[step]] or by_name[step.name, None]
            free = [each for each in batch if each.step is None]
            match = next((each for each in free if _fits(step, each.call)), None)
            match = match or next(iter(free), None)
        if match is not None:
            if match.step is not None and not conventions.is_paused(match.step.span):
                # The framework ran the call again, and the model heard only of the last try.
                _fill(match.step, dataclasses.replace(match, result=None))
            match.step = step


def _fits(step: Step, call: Call) -> bool:
    bare = isinstance(call.arguments, dict) and [step.arguments] == list(call.arguments.values())
    return bare or bool(step.arguments == call.arguments)


def _step_for(each: _Requested) -> Step:
    """Make a step for a call that has no span. The calls of one reply count as parallel."""
    span = each.request.span
    own = msgspec.structs.replace(
        span,
        span_id=f"{span.span_id}.{each.number}",
        start=span.end,
        end=span.end + 1,
        attributes={},
        error=None,
        events=(),
    )
    return Step(own, each.call.name, "tool")


def _fill(step: Step, each: _Requested) -> None:
    asked = each.call.arguments
    cut_short = isinstance(asked, str) and asked.startswith("{")
    if not isinstance(step.arguments, dict) and asked is not None and not cut_short:
        step.arguments = asked
    if each.result is not None:
        step.failed = step.failed or each.result.failed
        if step.output is None:
            step.output = each.result.output
