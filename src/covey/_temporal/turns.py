"""Carrying a turn's description to the worker that makes a call, so a tool sees one `Context`."""

from typing import Any, cast

from covey._agents.mcp.tools import described_by
from covey._errors import UsageError
from covey._runtime import (
    ANY,
    AnyTool,
    ConnectedTools,
    DescribedFunction,
    GroupSpec,
    Overrides,
    Response,
    RunInfo,
    Tool,
    ToolOptions,
    ToolSignature,
    TurnInfo,
    TurnOptions,
)
from covey._temporal import wire

# The rest of a payload is for the call's arguments.
_MAX_HISTORY = wire.MAX_PAYLOAD // 3


def describe_tool(tool: AnyTool) -> wire.ToolSpec:
    return wire.ToolSpec(tool.name, tool.description, tool.schema, tool.ends_turn)


def as_listed(tool: AnyTool) -> wire.ListedTool:
    # A pure tool would be run in the workflow, where no server can be reached.
    options = {name: getattr(tool, name) for name in ToolOptions.__annotations__ if name != "pure"}
    return wire.ListedTool(tool.schema, options)


def listed_tool(listed: wire.ListedTool) -> AnyTool:
    """A toolset's tool as a workflow has it. Calls are checked there, and made in activities."""

    async def body(**_: Any) -> None:
        raise UsageError("A toolset's tool runs only in an activity.")

    return described_by(listed.schema, body, cast(ToolOptions, listed.options))


def reference_to(turn: TurnInfo, key: str, *, with_details: bool) -> wire.TurnRef:
    run = turn.run
    return wire.TurnRef(
        agent=turn.agent.name,
        run_id=run.id,
        conversation=run.conversation,
        message=turn.group_message,
        facts=run.facts,
        key=key,
        task=turn.task,
        instructions=turn.options.instructions,
        group=turn.group.name,
        details=_details_of(turn) if with_details else None,
    )


def _details_of(turn: TurnInfo) -> wire.TurnDetails:
    earlier = () if turn.private else turn.run.history or ()
    history = [p for p in earlier if p.private_to in (None, turn.actor) and p.cut is None]
    seen = [(response.agent, response.text) for response in turn.options.seen]
    fits = len(wire.encode([history, seen, turn.message])) <= _MAX_HISTORY
    return wire.TurnDetails(
        actor=turn.actor,
        message=turn.message if fits else "",
        asker=turn.asker,
        asked_by_member=turn.asked_by_member,
        limits_of=next(g.name for g in turn.run.group.groups() if g.limits is turn.limits),
        paused=turn.run.overrides.paused,
        seen=seen if fits else [],
        lent=[describe_tool(tool) for tool in turn.options.lent.values()],
        own_tools=turn.options.own_tools,
        history=history if fits else None,
        files=tuple(dict.fromkeys(turn.files + turn.options.files)),
    )


def turn_from(ref: wire.TurnRef, top: GroupSpec, tools: ConnectedTools, deps: Any) -> TurnInfo:
    """The turn as this worker's copy of the group has it."""
    groups = {inner.name: inner for inner in reversed(list(top.groups()))}
    group = groups[ref.group]
    # A job that an older worker sent has no details.
    limits_of = (group if group.has_own_limits else top).name
    details = ref.details or wire.TurnDetails(
        ref.agent, ref.message, None, False, limits_of, {}, [], [], True, []
    )
    limits = groups[details.limits_of].limits
    run = RunInfo(
        id=ref.run_id,
        group=top,
        message=ref.message,
        conversation=ref.conversation,
        facts=ref.facts,
        deps=deps,
        connected_tools=tools,
        overrides=Overrides(details.paused),
        history=details.history,
        files=details.files,
    )
    options = TurnOptions(
        instructions=ref.instructions,
        lent={spec.name: described_tool(spec) for spec in details.lent},
        seen=[Response(agent, text) for agent, text in details.seen],
        own_tools=details.own_tools,
    )
    is_root = ref.details is not None and details.asker is None
    return TurnInfo(
        run=run,
        agent=top if is_root else top.everyone.get(ref.agent, group),
        actor=details.actor,
        message=details.message,
        options=options,
        key=ref.key,
        event_id="",
        task=ref.task,
        lineage=(),
        asker=details.asker,
        asked_by_member=details.asked_by_member,
        group=group,
        group_message=ref.message,
        limits=limits,
        timeout=limits.turn_timeout,
    )


class _SchemaOnly:
    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = schema

    def check(self, arguments: Any) -> dict[str, Any]:
        return dict(arguments)

    load = check


def described_tool(spec: wire.ToolSpec) -> AnyTool:
    """A tool that can be looked at or offered to a model. Its body stays in the workflow."""

    def body(**_: Any) -> None:
        raise UsageError(f"{spec.name} was lent by a pattern, and runs only in the workflow.")

    signature = ToolSignature(_SchemaOnly(spec.schema), ANY, None, False, spec.description)
    return Tool(DescribedFunction(body, signature), name=spec.name, ends_turn=spec.ends_turn)
