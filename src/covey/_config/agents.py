"""An agent's keys, wherever they stand: in `[[agents]]`, in a member, or in a file of their own."""

import os
from collections.abc import Sequence
from typing import Any

from covey._adopt.member import adopt
from covey._agents.function import FunctionAgent
from covey._agents.llm import Agent
from covey._agents.mcp.server import MCPServer
from covey._agents.remote import Remote
from covey._config.context import read_context
from covey._config.memory import block_tables, make_block
from covey._config.models import Override, make_model, model_table, overridden
from covey._config.sources import Source, make_sources
from covey._config.table import NOT_USED, Table
from covey._config.tool_rules import AgentWithRequiredCalls, ToolRules
from covey._importing import import_object
from covey._runtime import Participant, spec_of

_MODEL_KEYS = (
    *("instructions", "instructions_path", "system_prompt", "system_prompt_path"),
    *("persona", "persona_path", "model", "fallback_models", "output", "max_messages", "context"),
    "summarize",
)
AGENT_KEYS: tuple[str, ...] = (
    "name",
    "id",
    "description",
    "capabilities",
    "function",
    "tools",
    "tool_rules",
    "mcp",
    *_MODEL_KEYS,
)
_REMOTE_KEYS = ("url", "headers", "side_effecting", "idempotent")
AGENT_KEYS += ("memory", "data_sources", "adopt", "options", *_REMOTE_KEYS)

UNUSED_AGENT_KEYS = {
    "bluesky_handle": NOT_USED,
}
_MCP_KEYS: dict[str, Any] = {
    "command": list,
    "url": str,
    "env": dict,
    "headers": dict,
    "only": list,
    "prefix": str,
    "options": dict,
}


def read_agent_file(member: Table) -> Table:
    with member.locating_errors():
        file = Table.read(member.path("config_path"))
    return agent_in(file)


def agent_in(file: Table) -> Table:
    """An agent's own file may have its keys at the top, under `[agent]`, or both."""
    unused = {**UNUSED_AGENT_KEYS, **dict.fromkeys(["user", "database"], NOT_USED)}
    file.allow([*AGENT_KEYS, "agent"], unused)
    agent = file.table("agent")
    agent.allow(AGENT_KEYS, UNUSED_AGENT_KEYS)
    top = {key: value for key, value in file.data.items() if key in AGENT_KEYS}
    both = {**top, **agent.data}
    if "tool_rules" in top and "tool_rules" in agent:
        both["tool_rules"] = file.get("tool_rules", list, []) + agent.get("tool_rules", list, [])
    return Table(both, file.file, file.place if top.keys() - {"model"} else agent.place)


class AgentSource:
    """Tables that together define one agent. Later ones win, and each keeps its own folder."""

    def __init__(self, name: str, layers: Sequence[Table]) -> None:
        self.name = name
        self.layers = layers

    def _layer_with(self, *keys: str) -> Table:
        holders = (table for table in reversed(self.layers) if any(key in table for key in keys))
        return next(holders, self.layers[-1])

    def model_table(self, default: Table | None) -> Table | None:
        for layer in self.layers:
            default = model_table(layer, layer.data.get("model"), default)
        return default

    def block_tables(self) -> dict[str, Table]:
        return {
            k: table for each in self.layers for k, table in block_tables(each, "memory").items()
        }

    def data_sources(self) -> list[Source]:
        return make_sources(self._layer_with("data_sources"), self.name)

    def build(self, default_model: Table | None, override: Override) -> Participant:
        options: dict[str, Any] = {
            "description": self._layer_with("description").get("description", str, ""),
            "capabilities": self._layer_with("capabilities").texts("capabilities"),
        }
        if "adopt" in self._layer_with("adopt"):
            return self._adopted(options)
        self._refuse(["options"], "an agent without adopt")
        if "url" in self._layer_with("url"):
            self._not_enforced("a url")
            return self._remote(options)
        self._refuse(_REMOTE_KEYS, "an agent without a url")
        options["tools"] = [*self._tools(), *self._mcp_servers()]
        options["memory"] = [make_block(*block) for block in self.block_tables().items()]
        if "function" in self._layer_with("function"):
            self._not_enforced("a function")
            return self._function_agent(options)
        with (ruled := self._layer_with("tool_rules")).locating_errors():
            rules = ToolRules(ruled, self.name, options["tools"])
        options["tools"] = rules.tools
        table = self._layer_with("model")
        chosen = self.model_table(default_model)
        if chosen is not None and override.model and chosen.data.get("provider") == "scripted":
            chosen = None
        stand_in = override.stand_in_for(self.name)
        model = stand_in or overridden(make_model(chosen, self.name) if chosen else None, override)
        if model is None:
            raise table.error(
                'has no model. Add model = "provider:name" here or at the top of the file.'
            )
        fallbacks = self._layer_with("fallback_models")
        options["fallback_models"] = [
            make_model(model_table(fallbacks, each, chosen) or fallbacks, self.name)
            for each in ([] if stand_in else fallbacks.get("fallback_models", list, []))
        ]
        if "output" in (output := self._layer_with("output")):
            options["output"] = self._import(output, output.text("output"))
        context = read_context(self._layer_with("context").table("context"))
        window = self._layer_with("max_messages", "context")
        options["max_messages"] = window.get("max_messages", int, context.max_messages)
        summarize = (holder := self._layer_with("summarize")).data.get(
            "summarize", context.summarize
        )
        if not isinstance(summarize, bool):
            named = None if stand_in else model_table(holder, summarize, chosen)
            summarize = True if named is None else make_model(named, self.name)
        with self.layers[-1].locating_errors():
            agent = (AgentWithRequiredCalls if rules.required else Agent)(
                self.name,
                model=model,
                instructions=self._instructions(),
                summarize=summarize,
                **options,
            )
        if isinstance(agent, AgentWithRequiredCalls):
            agent.required = rules.required
        spec_of(agent).contract = rules.contract
        return agent

    def _import(self, table: Table, reference: str) -> Any:
        with table.locating_errors():
            # Modules are beside the file that names them, or else beside the main one.
            top = reference.partition(":")[0].partition(".")[0]
            # Unlike a Path's method, this says no to a name that no file could have.
            places = (table.file.parent / name for name in (f"{top}.py", top))
            beside = any(map(os.path.exists, places))
            return import_object(reference, (table if beside else self.layers[-1]).file.parent)

    def _refuse(self, keys: Sequence[str], kind: str) -> None:
        for key in keys:
            if key in (holder := self._layer_with(key)):
                raise holder.error(f"{kind} has no use for {key}.")

    def _not_enforced(self, kind: str) -> None:
        if "tool_rules" in (table := self._layer_with("tool_rules")):
            table.warn(
                f'"tool_rules" restricts this agent, but covey does not enforce it on {kind}.'
            )

    def _remote(self, options: dict[str, Any]) -> Remote:
        self._refuse([*_MODEL_KEYS, "function", "tools", "mcp", "memory"], "an agent with a url")
        for key, kind in (("headers", dict), ("side_effecting", bool), ("idempotent", bool)):
            if key in (holder := self._layer_with(key)):
                options[key] = holder.get(key, kind, None)
        with (table := self._layer_with("url")).locating_errors():
            return Remote(self.name, url=table.text("url"), **options)

    def _adopted(self, about: dict[str, Any]) -> Participant:
        others = [
            "function",
            "tools",
            "tool_rules",
            "mcp",
            "memory",
            "url",
            "headers",
            "idempotent",
        ]
        self._refuse([*_MODEL_KEYS, *others], "an adopted agent")
        table = self._layer_with("adopt")
        found = self._import(table, table.text("adopt"))
        effects = self._layer_with("side_effecting").texts("side_effecting")
        options = self._layer_with("options").get("options", dict, {})
        with table.locating_errors():
            agent = adopt(found, name=self.name, side_effecting=effects, options=options)
        agent.description = about["description"] or agent.description
        agent.capabilities = tuple(about["capabilities"])
        return agent

    def _function_agent(self, options: dict[str, Any]) -> Participant:
        self._refuse(_MODEL_KEYS, "an agent that is a function")
        table = self._layer_with("function")
        found = self._import(table, table.text("function"))
        if isinstance(found, FunctionAgent):
            options["description"] = options["description"] or found.description
            options["capabilities"] = [*found.capabilities, *options["capabilities"]]
            options["tools"] = [
                *spec_of(found).tools.values(),
                *spec_of(found).toolsets,
                *options["tools"],
            ]
            options["memory"] = [*spec_of(found).memory, *options["memory"]]
            found = found.function
        elif isinstance(found, Participant):
            if found.name != self.name or options["tools"] or options["memory"]:
                raise table.error(
                    f'{found!r} is complete: name it "{found.name}", with no tools or memory.'
                )
            return found
        with table.locating_errors():
            return FunctionAgent(found, name=self.name, **options)

    def _instructions(self) -> str:
        keys = ("system_prompt", "persona", "instructions")
        parts = (self._layer_with(key, f"{key}_path").text_or_file(key) for key in keys)
        return "\n\n".join(filter(None, parts))

    def _tools(self) -> list[Any]:
        table = self._layer_with("tools")
        references = table.texts("tools")
        for bare in (reference for reference in references if ":" not in reference):
            table.warn(
                f'the tool "{bare}" is left out: covey has none built in by that name. '
                f'For a function of your own, write "module:{bare}".'
            )
        return [self._import(table, reference) for reference in references if ":" in reference]

    def _mcp_servers(self) -> list[MCPServer]:
        servers = []
        for table in self._layer_with("mcp").tables("mcp", "mcp"):
            table.allow(_MCP_KEYS)
            given: dict[str, Any] = {
                key: table.get(key, _MCP_KEYS[key], None) for key in table.data
            }
            with table.locating_errors():
                servers.append(
                    MCPServer(**given, cwd=None if "url" in given else table.file.parent)
                )
        return servers
