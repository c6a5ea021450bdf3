"""Where in a graph the running code is."""

import contextvars
from collections.abc import Mapping
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.config import get_config

from covey._adopt.matching import Place

_NAMESPACE = "langgraph_checkpoint_ns"


class Visits(BaseCallbackHandler):
    """Notes each visit to a node, since a subgraph is not told which step or `Send` it runs in."""

    run_inline = ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = True

    def __init__(self) -> None:
        self.by_namespace: dict[str, Place] = {}

    def on_chain_start(self, *_: Any, metadata: Any = None, **__: Any) -> None:
        if metadata and _NAMESPACE in metadata and metadata[_NAMESPACE] not in self.by_namespace:
            self.by_namespace[metadata[_NAMESPACE]] = _visit(metadata)


# Those of the graph that is running.
VISITS: contextvars.ContextVar[Visits] = contextvars.ContextVar("visits")


def current_place() -> Place:
    """Without the ids that LangGraph makes up. Stored runs hold it."""
    task = get_config().get("metadata", {})
    # Each part is "node:id", or a count if the node has run several subgraphs.
    parts, known = task.get(_NAMESPACE, "").split("|"), VISITS.get().by_namespace
    outer = (known.get("|".join(parts[:length])) for length in range(1, len(parts)))
    visits = [*filter(None, outer), _visit(task)]
    branches = [*(visit.branch for visit in visits), *filter(str.isdigit, parts)]
    return Place("/".join(visit.name for visit in visits), "/".join(branches))


def _visit(task: Mapping[str, Any]) -> Place:
    name = f"{task.get('langgraph_node')} {task.get('langgraph_step')}"
    return Place(name, str(task.get("langgraph_path", ())[1:2]))
