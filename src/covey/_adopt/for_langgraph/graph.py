"""The graph's copy: what is replaced in it, what is refused, and how it is run."""

import contextlib
import logging
import operator
import sys
from typing import Any, cast

from langchain_core import messages as wire
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableWithFallbacks
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.func import task
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langsmith import tracing_context

from covey._adopt.adapter import Adapter, FoundTool
from covey._adopt.bridge import Bridge
from covey._adopt.for_langgraph.blocking import run_blocking
from covey._adopt.for_langgraph.models import as_langchains, journaled_model, name_of
from covey._adopt.for_langgraph.place import VISITS, Visits
from covey._adopt.for_langgraph.rewiring import rewired
from covey._adopt.for_langgraph.tools import INTERRUPTS, journaled_tool
from covey._adopt.for_langgraph.tripwire import Tripwire
from covey._adopt.tools import json_object
from covey._clock import is_virtual
from covey._errors import UsageError
from covey._importing import is_users_module

_log = logging.getLogger("covey")

# If one of these had moved, it is better to fail in `adopt` than in the middle of a run.
_HOOKS = (
    operator.attrgetter("generate", "agenerate", "_astream")(BaseChatModel),
    operator.attrgetter("run", "arun", "_arun")(BaseTool),
)
_TASK = type(task(lambda: None))
_FUNCTIONAL_API = (
    "covey cannot adopt LangGraph's functional API (@entrypoint and @task): it records model calls "
    "and tool calls, so a task's own work would be done again on resume. Make the tasks nodes of a "
    "StateGraph, and those that change the world tools."
)


class LangGraph(Adapter):
    def __init__(self, graph: Pregel[Any, Any, Any, Any]) -> None:
        super().__init__(graph)
        self.settings = [list(graph.nodes)]
        self._originals: dict[str, BaseTool] = {}
        self._models: list[str] = []
        self._graph = rewired(graph, self._replacement, _may_hold_a_model)
        self.model_name = min(self._models, default=self.model_name)
        nodes = (node.bound for node in self._graph.nodes.values())
        self._tool_nodes = [node for node in nodes if isinstance(node, ToolNode)]

    def _replacement(self, found: Any) -> Any:
        if found is run_in_executor:
            return run_blocking
        if isinstance(found, BaseChatModel):
            self._models.append(name_of(found))
            return journaled_model(found)
        if isinstance(found, BaseTool):
            return self._tool(found)
        if isinstance(found, Pregel):
            _check(found)
        elif isinstance(found, _TASK):
            raise UsageError(_FUNCTIONAL_API)
        elif isinstance(found, RunnableWithFallbacks):
            _log.warning("with_fallbacks does nothing for a model under covey, which retries it.")
        elif type(found).__name__ == "_ConfigurableModel":
            raise UsageError(
                "A configurable model is made anew for each request, so covey cannot record it. "
                "Give init_chat_model a model's name, and no configurable_fields."
            )
        elif type(found).__module__ == "langchain.agents.structured_output":
            if isinstance(schema := getattr(found, "schema", None), type):
                self.output = schema
        return None

    def _tool(self, tool: BaseTool) -> Any:
        first = self._originals.setdefault(tool.name, tool)
        if getattr(first, "func", first) != getattr(tool, "func", tool):
            raise UsageError(f'Two different tools are named "{tool.name}". Rename one.')
        schema = tool.tool_call_schema
        schema = schema if isinstance(schema, dict) else cast(Any, schema).model_json_schema()
        self.tools[tool.name] = FoundTool(tool.description, schema, {})
        return journaled_tool(tool)

    async def run(self, bridge: Bridge) -> Any:
        ctx = bridge.ctx
        self._lend(bridge)
        VISITS.set(visits := Visits())
        config: Any = {"callbacks": [Tripwire(bridge), visits]}
        with tracing_context(enabled=False) if is_virtual() else contextlib.nullcontext():
            state = await self._graph.ainvoke(self._input(bridge), config, context=ctx.deps)
        if not isinstance(state, dict):
            return state
        if "__interrupt__" in state:
            bridge.refuse(INTERRUPTS)
        if state.get("structured_response") is not None:
            return state["structured_response"]
        if messages := state.get("messages"):
            return str(wire.convert_to_messages(messages[-1:])[0].text)
        return state

    def _input(self, bridge: Bridge) -> Any:
        if "messages" in self._graph.channels:
            return {"messages": list(as_langchains(bridge.messages))}
        if (given := json_object(bridge.message)) is None:
            bridge.refuse(
                "the graph's state has no \"messages\", so its message must be the graph's input "
                "as a JSON object"
            )
        return given

    def _lend(self, bridge: Bridge) -> None:
        """They stay in the nodes. A turn that was not lent one is refused its calls."""
        if bridge.lent and not self._tool_nodes:
            names = ", ".join(tool.name for tool in bridge.lent)
            _log.warning("%s cannot use %s: its graph has no ToolNode.", bridge.ctx.agent, names)
        for node in self._tool_nodes:
            for tool in bridge.lent:
                if tool.name not in node.tools_by_name:
                    empty = StructuredTool(name=tool.name, args_schema=tool.schema)
                    node.tools_by_name[tool.name] = journaled_tool(empty)


def _may_hold_a_model(found: Any) -> bool:
    module = type(found).__module__
    if isinstance(found, Runnable) or module.startswith(("langgraph.pregel", "langchain.agents")):
        return True
    return is_users_module(getattr(sys.modules.get(module), "__dict__", {}))


def _check(graph: Pregel[Any, Any, Any, Any]) -> None:
    if not isinstance(graph, CompiledStateGraph):
        raise UsageError(_FUNCTIONAL_API)
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise UsageError(f"{INTERRUPTS}.")
    if graph.checkpointer or graph.cache:
        raise UsageError(
            "The graph has a checkpointer or a cache, which would skip steps that covey's journal "
            "expects. covey resumes runs and keeps the conversation itself, so adopt "
            "graph.builder.compile()."
        )
