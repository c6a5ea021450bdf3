"""`adopt`: choosing the adapter, checking the user's options, and the member that results."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple, cast

import msgspec

from covey import _clock
from covey._adopt.adapter import Adapter
from covey._adopt.bridge import Bridge
from covey._adopt.models import TheirModel
from covey._adopt.tools import as_tool
from covey._errors import UsageError, describe, require_names, suggest
from covey._runtime import (
    ANY,
    AnyTool,
    Codec,
    Context,
    GroupSpec,
    MemberSpec,
    Participant,
    ToolOptions,
    codec_for,
    read_json,
    spec_of,
)
from covey._stored_names import stored_as


class _Framework(NamedTuple):
    """`module` is loaded by whoever has an agent of the class `kind`, so covey need not load it."""

    module: str
    kind: str
    adapter: str
    distribution: str
    extra: str
    tested: str


FRAMEWORKS = (
    _Framework(
        "pydantic_ai", "Agent", "for_pydantic_ai", "pydantic-ai-slim", "pydantic-ai", "2.82.0"
    ),
    _Framework("langgraph.pregel", "Pregel", "for_langgraph", "langgraph", "langgraph", "1.3.6"),
    _Framework("agents", "Agent", "for_openai_agents", "openai-agents", "openai-agents", "0.30.0"),
)
_OPTIONS = ("side_effecting", "idempotent", "key", "approval", "timeout")
_NOT_ON_TEMPORAL = (
    "its framework's loop holds each model call and tool call as a live object, which cannot be "
    "sent to another worker. Use a SQLite or PostgreSQL store, or serve it and add a covey.Remote"
)


def adopt(
    agent: object,
    *,
    name: str | None = None,
    side_effecting: Sequence[str] = (),
    options: Mapping[str, ToolOptions] | None = None,
) -> Participant:
    """Make a member of another framework's agent, with each of its calls journaled.

    Args:
        agent: A pydantic-ai `Agent`, a compiled LangGraph graph, or an `Agent` of the OpenAI Agents
            SDK with its hand-offs. It is left as it is.
        name: What patterns and other members call it. By default, the agent's own name.
        side_effecting: The names of its tools that change the world. Any other tool is called
            again if the process dies while it runs.
        options: By a tool's name, any of `side_effecting`, `idempotent`, `key`, `approval` and
            `timeout`, as for `covey.tool`.

    Returns:
        The member.

    Raises:
        UsageError: It is no such agent, a name is not one of its tools, it has something that
            cannot be made safe, or its framework's version does not fit.

    Examples:
        >>> desk = adopt(agent, name="desk", side_effecting=["refund"])  # doctest: +SKIP
        >>> Group("support", Pipeline(["desk"]), [desk], store="runs.db")  # doctest: +SKIP
    """
    adapter = _adapt(agent)
    name = name if name is not None else own_name(agent) or "agent"
    return Adopted(name, adapter, _tools_of(name, adapter, side_effecting, options or {}))


def _framework_of(agent: object) -> _Framework | None:
    for framework in FRAMEWORKS:
        kind = getattr(sys.modules.get(framework.module), framework.kind, None)
        # A user's own module may be named `agents`, and have covey's `Agent` in it.
        is_theirs = getattr(kind, "__module__", "").startswith(f"{framework.module}.")
        if is_theirs and isinstance(kind, type) and isinstance(agent, kind):
            return framework
    return None


def can_adopt(agent: object) -> bool:
    return _framework_of(agent) is not None


def has_adopted(group: GroupSpec) -> bool:
    return any(isinstance(m, TheirModel) for each in group.everyone.values() for m in each.models)


def own_name(agent: object) -> str | None:
    name = getattr(agent, "name", None)
    return None if name == "LangGraph" else name  # which is any graph's that was given none


def _adapt(agent: object) -> Adapter:
    framework = _framework_of(agent)
    if framework is None:
        hint = "Call its compile() first." if hasattr(agent, "compile") else "See docs/adopt.md."
        raise UsageError(
            "adopt takes a pydantic-ai Agent, a compiled LangGraph graph or an Agent of the OpenAI "
            f"Agents SDK, not {agent!r:.80}. {hint}"
        )
    try:
        module = importlib.import_module(f"covey._adopt.{framework.adapter}")
        return cast(Adapter, module.adapt(agent))
    except (ImportError, AttributeError) as error:
        try:
            installed = version(framework.distribution)
        except PackageNotFoundError:
            installed = "of an unknown version"
        raise UsageError(
            f"covey cannot adopt with {framework.distribution} {installed}: {describe(error)}. "
            f"Install the version that was tested: pip install 'covey[{framework.extra}]' "
            f"{framework.distribution}=={framework.tested}"
        ) from error


def _tools_of(
    name: str, adapter: Adapter, side_effecting: Sequence[str], options: Mapping[str, ToolOptions]
) -> list[AnyTool]:
    effects = require_names(f"{name}: side_effecting", side_effecting)
    if not isinstance(options, Mapping) or not all(
        isinstance(o, Mapping) for o in options.values()
    ):
        raise UsageError(f'{name}: options is by tool, as in {{"refund": {{"approval": True}}}}.')
    for where, names in (("side_effecting", effects), ("options", options)):
        for unknown in (each for each in names if each not in adapter.tools):
            known = suggest(unknown, adapter.tools) if adapter.tools else "covey found none in it."
            raise UsageError(
                f'{name}: {where} names "{unknown}", which is not one of its tools. {known}'
            )
    tools = []
    for tool, found in adapter.tools.items():
        given: ToolOptions = {"side_effecting": True} if tool in effects else {}
        given |= options.get(tool, {})
        for unknown in (option for option in given if option not in _OPTIONS):
            raise UsageError(
                f'{name}: {tool} has no option "{unknown}". {suggest(unknown, _OPTIONS)}'
            )
        if tool in effects and not given["side_effecting"]:
            raise UsageError(f"{name}: {tool} is in side_effecting, but its options say it is not.")
        if found.needs and found.needs[0] not in given:
            option, why = found.needs
            raise UsageError(
                f'{name}: {tool} {why}. Give options={{"{tool}": {{"{option}": ...}}}}.'
            )
        described: ToolOptions = {"description": found.description}
        tools.append(as_tool(tool, found.schema, described | found.options | given))
    return tools


def _codec_of(annotation: Any) -> Codec:
    """An answer whose type covey cannot read is still kept, as plain data."""
    try:
        codec = codec_for(annotation)
        _ = codec.schema
    except (UsageError, TypeError):
        return ANY
    return codec


@stored_as("Adopted")
class Adopted(Participant):
    """Another framework's agent as a member. It uses nothing but the public `Context`."""

    def __init__(self, name: str, adapter: Adapter, tools: Sequence[AnyTool]) -> None:
        self._adapter = adapter
        spec = MemberSpec(
            name,
            self._respond,
            description=adapter.description,
            tools=tools,
            output=_codec_of(adapter.output),
            models=[TheirModel(adapter.model_name)],
            settings=self._settings,
        )
        spec.not_on_temporal = _NOT_ON_TEMPORAL
        spec.answers_with_reply = False  # an output tool or a graph's last node may give it
        super().__init__(spec)

    def _settings(self) -> list[Any]:
        return [self._adapter.model_name, *self._adapter.settings]

    async def _respond(self, ctx: Context, message: str) -> Any:
        spec = spec_of(self)
        _clock.THREADS_IN_PLACE.set(True)
        bridge = Bridge(ctx, message, spec.tools, spec.output.annotation)
        answer = await bridge.play(self._adapter.run)
        if bridge.asked_schema is not None and isinstance(answer, str):
            try:
                return read_json(answer.strip().removeprefix("```json").strip("`"))
            except (msgspec.DecodeError, RecursionError):
                return answer  # a choice among words is often given bare
        return answer
