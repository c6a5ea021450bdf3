"""Where in a graph the running code is."""

from langgraph.config import get_config

from covey._adopt.matching import Place


def current_place() -> Place:
    """Without the ids and counts that LangGraph makes up. Stored runs hold it."""
    task = get_config().get("metadata", {})
    parts = task.get("langgraph_checkpoint_ns", "").split("|")
    nodes = "/".join(part.partition(":")[0] for part in parts if ":" in part)
    return Place(f"{nodes} {task.get('langgraph_step')}", str(task.get("langgraph_path", ())[1:2]))
