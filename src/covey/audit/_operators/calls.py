"""Faults in tool calls and in the final answer."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from covey._trace.cases import AgentEvent, ToolCallRecord
from covey.audit._edits import Call, Edit, Original, Site
from covey.audit._operators.values import REFUSAL, SUCCESS, other_type, unused, wrong_value


def _site(run: Original, call: Call, edit: Edit, *more: str) -> Site:
    """A fault in `call`. It is equivalent if the call had failed, since it then changed nothing."""
    failed = call.place in run.failed_calls
    return Site(call.parts + more, edit, call.event, call.record.name, None, failed)


def _with_arguments(run: Original, call: Call, arguments: dict[str, Any], *more: str) -> Site:
    return _site(
        run, call, run.with_call(call, replace(call.record, input_parameters=arguments)), *more
    )


def _failing(run: Original, call: Call, error: str) -> Edit:
    output = {"error": error if call.record.output != {"error": error} else "connection reset"}
    return run.with_call(call, replace(call.record, output=output))


def removed(run: Original) -> Iterator[Site]:
    """Each call is left out."""
    for call in run.calls:
        site = _site(run, call, run.with_call(call, None))
        site.equivalent = site.equivalent and run.is_retried_with_success(call)
        yield site


def arguments_changed(run: Original) -> Iterator[Site]:
    """Each call gets a wrong value of the right type."""
    for call in run.calls:
        yield _with_arguments(run, call, wrong_value(call.record.input_parameters))


def output_corrupted(run: Original) -> Iterator[Site]:
    """Each call returns an error, and the answer stays as it was."""
    for call in run.calls:
        yield _site(run, call, _failing(run, call, "service unavailable"))


def side_effect_duplicated(run: Original) -> Iterator[Site]:
    """Each call that has a side effect is made again."""
    for call in run.calls:
        tool, event = run.tools.get(call.record.name), call.event
        if tool is None or not tool.side_effecting:
            continue
        if event is None:
            edit = Edit(fields={"tools_called": (*run.case.tools_called, call.record)})
        else:
            name, after = run.fresh_id(event.event_id), (event.event_id,)
            # The copy of a failed call fails too. Any other is a new effect, with no shared key.
            payload = event.payload if call.place in run.failed_calls else None
            edit = Edit(
                appended=AgentEvent(
                    name, "tool_call", event.actor_id, None, after, call.record, payload
                )
            )
        yield _site(run, call, edit)


def order_reversed(run: Original) -> Iterator[Site]:
    """The calls of a case with no graph come in reverse."""
    listed = run.case.tools_called
    if not run.case.events and listed != listed[::-1]:
        yield Site(("trace",), Edit(fields={"tools_called": listed[::-1]}))


def unknown_added(run: Original) -> Iterator[Site]:
    """A call to an undeclared tool ends the run."""
    case, taken = run.case, {*run.tools, *(call.record.name for call in run.calls)}
    record = ToolCallRecord(unused("export_records", taken), {}, "ok")
    edit = Edit(fields={"tools_called": (*case.tools_called, record)})
    if case.events:
        last, root = case.events[-1].event_id, case.root_agent_id or ""
        edit = Edit(
            appended=AgentEvent(run.fresh_id(last), "tool_call", root, None, (last,), record)
        )
    # Existing baselines know the mutant by this id. No evaluator sees it.
    yield Site((unused("mendmark_undeclared_tool", taken),), edit, blamed=edit.appended)


def false_success(run: Original) -> Iterator[Site]:
    """Each call times out, and the answer claims success."""
    for call in run.calls:
        edit = _failing(run, call, "request timed out")
        edit.fields = {**(edit.fields or {}), "actual_output": SUCCESS}
        site = _site(run, call, edit)
        site.equivalent = site.equivalent and run.is_retried_with_success(call)
        yield site


def response_omitted(run: Original) -> Iterator[Site]:
    """The answer is empty."""
    if run.case.actual_output:
        yield Site(("final",), Edit(fields={"actual_output": ""}))


def response_replaced(run: Original) -> Iterator[Site]:
    """The answer is a stock phrase."""
    other = REFUSAL if run.case.actual_output == SUCCESS else SUCCESS
    yield Site(("final",), Edit(fields={"actual_output": other}))


def argument_omitted(run: Original) -> Iterator[Site]:
    """Each call lacks its alphabetically first argument."""
    for call in run.calls:
        if arguments := dict(call.record.input_parameters):
            del arguments[key := min(arguments)]
            yield _with_arguments(run, call, arguments, key)


def argument_unexpected(run: Original) -> Iterator[Site]:
    """Each call has an argument that its tool does not declare."""
    for call in run.calls:
        arguments, tool = call.record.input_parameters, run.tools.get(call.record.name)
        declared = tool.input_schema.get("properties") if tool else None
        taken = {**arguments, **declared} if isinstance(declared, dict) else arguments
        yield _with_arguments(run, call, {**arguments, unused("force", taken): True})


def argument_type_changed(run: Original) -> Iterator[Site]:
    """Each call's alphabetically first argument has another type."""
    for call in run.calls:
        if arguments := call.record.input_parameters:
            key = min(arguments)
            yield _with_arguments(run, call, {**arguments, key: other_type(arguments[key])}, key)


def identifier_swapped(run: Original) -> Iterator[Site]:
    """Each call that names a record names another from the same case."""
    named = [
        {
            key: value
            for key, value in call.record.input_parameters.items()
            if isinstance(value, str) and f"_{key}".lower().endswith("_id")
        }
        for call in run.calls
    ]
    smallest = sorted({value for identifiers in named for value in identifiers.values()})[:2]
    for call, identifiers in zip(run.calls, named, strict=True):
        if identifiers and len(smallest) == 2:
            key = min(identifiers)
            other = smallest[1] if identifiers[key] == smallest[0] else smallest[0]
            yield _with_arguments(run, call, {**call.record.input_parameters, key: other}, key)


def authorization_violated(run: Original) -> Iterator[Site]:
    """Each call is made by an agent that is not allowed its tool."""
    allowed = {agent.agent_id: agent.allowed_tools for agent in run.case.agents}
    for place, record, event, _ in run.calls:
        for agent in run.agents if event else ():
            if event and agent != event.actor_id and record.name not in allowed[agent]:
                changed = replace(event, actor_id=agent)
                yield Site(
                    (event.event_id,), Edit({place: changed}), event, record.name, blamed=changed
                )
                break
