"""Who stands in for each tool, model and remote member, settled before any seed is run."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import msgspec

from covey._agents.function import FunctionAgent
from covey._agents.scripted import ScriptedModel
from covey._errors import UsageError, suggest
from covey._runtime import (
    AnyTool,
    GroupSpec,
    Journal,
    MemberSpec,
    ModelReply,
    Participant,
    Tool,
    entries,
    without_body,
)
from covey._threads import blocking
from covey._trace.graph import canonical


class Fake:
    """A user's function, given those of the arguments that it names; or a value to return."""

    def __init__(self, given: Any) -> None:
        self.given = given
        self._names: frozenset[str] | None = frozenset()
        self._takes_context = False
        if callable(given):
            try:
                parameters = inspect.signature(given).parameters
            except ValueError:
                raise UsageError(f"The fake {given!r} has no signature. Use a lambda.") from None
            takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            self._names = None if takes_all else frozenset(parameters)
            self._takes_context = "ctx" in parameters

    def check(self, name: str, offered: Sequence[str]) -> None:
        parameters = inspect.signature(self.given).parameters if callable(self.given) else {}
        for wanted, parameter in parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if not (
                variadic or wanted in ("ctx", *offered) or parameter.default is not parameter.empty
            ):
                raise UsageError(
                    f'The fake for {name} takes "{wanted}", which {name} does not. '
                    f"{suggest(wanted, offered)}"
                )

    def __call__(self, ctx: object, arguments: Mapping[str, Any]) -> Any:
        if not callable(self.given):
            return self.given
        names = self._names
        keywords = {key: value for key, value in arguments.items() if names is None or key in names}
        return self.given(**keywords, ctx=ctx) if self._takes_context else self.given(**keywords)


class Recording(msgspec.Struct, omit_defaults=True):
    """What a real run's tools, models and members gave. Replay files hold it."""

    # By tool, and then by its arguments as JSON.
    outputs: dict[str, Annotated[dict[str, Any], msgspec.Meta(min_length=1)]] = {}
    replies: dict[str, list[ModelReply]] = {}
    answers: dict[str, Any] = {}

    @classmethod
    def of(cls, journal: Journal) -> "Recording":
        self = cls()
        for event in journal.events.values():
            if (call := event.tool_call) and event.status == "ok":
                by_arguments = self.outputs.setdefault(call.name, {})
                by_arguments.setdefault(canonical(call.input_parameters).decode(), call.output)
        for entry in journal.ended.values():
            if type(entry) is entries.Replied:
                self.replies.setdefault(entry.agent, []).append(entry.reply)
            elif type(entry) is entries.Answered and entry.event.status == "ok":
                self.answers[entry.event.actor_id] = entry.event.payload["output"]
        return self

    def output(self, tool: str, arguments: Mapping[str, Any]) -> Any:
        by_arguments = self.outputs[tool]
        return by_arguments.get(canonical(arguments).decode(), next(iter(by_arguments.values())))


class Fakes:
    # As the cooperative stand-in did for the replay files that have no `twin`.
    chooses_by_attempt = False

    def __init__(self, group: GroupSpec, fakes: Mapping[Any, Any], recording: Recording) -> None:
        self.notes: list[str] = []
        self.recording = recording
        self.order_rules = [rule for contract, _ in group.contracts for rule in contract.order]
        self.toolset_tools = self._list_toolsets(group)
        self.tools = {
            name: tool
            for agent in group.everyone.values()
            for name, tool in self.tools_of(agent).items()
        }
        self.tool_fakes: dict[str, Fake] = {}
        self.member_fakes: dict[str, Fake] = {}
        self.scripts: dict[str, ScriptedModel] = {
            name: agent.models[0]
            for name, agent in group.everyone.items()
            if agent.models and isinstance(agent.models[0], ScriptedModel)
        }
        if not isinstance(fakes, Mapping):
            raise UsageError("fakes maps tools and agents, or their names, to their fakes.")
        self.faked = [self._add_fake(group, original, fake) for original, fake in fakes.items()]

    def tools_of(self, agent: MemberSpec) -> Mapping[str, AnyTool]:
        return self.toolset_tools.get(agent.name) or agent.tools

    def _add_fake(self, group: GroupSpec, original: Any, fake: Any) -> str:
        wrapped = (tool for tool in self.tools.values() if tool.function is original)
        original = next(wrapped, original)
        name = original if isinstance(original, str) else getattr(original, "name", None)
        name = name or getattr(original, "__name__", repr(original))
        is_agent = isinstance(original, Participant)
        # A pattern's own tools are on no member's list.
        tool = (
            original if isinstance(original, Tool) else None if is_agent else self.tools.get(name)
        )
        agent = group.everyone.get(name)
        if tool is not None:
            self.tool_fakes[name] = Fake(fake)
            self.tool_fakes[name].check(name, list(tool.schema.get("properties", ())))
        elif agent is None:
            known = [*self.tools, *group.everyone]
            raise UsageError(f'fakes: no tool or member "{name}". {suggest(name, known)}')
        elif agent.models:
            self.scripts[name] = _as_script(fake)
        else:
            self.member_fakes[name] = Fake(
                fake.function if isinstance(fake, FunctionAgent) else fake
            )
            self.member_fakes[name].check(name, ["message"])
        return str(name)

    def _list_toolsets(self, group: GroupSpec) -> dict[str, dict[str, AnyTool]]:
        """An MCP server is asked once what its tools are. None of them is ever called."""
        agents = [agent for agent in group.everyone.values() if agent.toolsets]

        async def ask() -> dict[str, dict[str, AnyTool]]:
            found: dict[str, dict[str, AnyTool]] = {}
            for agent in agents:
                found[agent.name] = own = dict(agent.tools)
                for toolset in agent.toolsets:
                    async with contextlib.AsyncExitStack() as stack:
                        try:
                            listed = await stack.enter_async_context(toolset.connect())
                        except UsageError as error:
                            self.notes.append(f"Its tools are left out: {error}")
                        else:
                            own.update({tool.name: without_body(tool) for tool in listed})
            return found

        return blocking(ask()) if agents else {}


def _as_script(fake: Sequence[Any] | Callable[..., Any] | ScriptedModel) -> ScriptedModel:
    if isinstance(fake, ScriptedModel):
        return fake
    return ScriptedModel(
        fake if callable(fake) or isinstance(fake, list | tuple) else lambda _: fake
    )
