"""Stopping a model or a tool that the graph's copy does not hold, before it is used unrecorded."""

import asyncio
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler

from covey._adopt.bridge import Bridge
from covey._adopt.tools import BODY

# In the metadata of a request that covey sends itself.
RECORDED = "covey_recorded"


class Tripwire(BaseCallbackHandler):
    raise_error = run_inline = ignore_chain = ignore_retriever = True

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def _refuse(self, what: str, metadata: dict[str, Any] | None) -> None:
        if BODY.get() is None:  # inside a tool, all is recorded as that one call
            node = (metadata or {}).get("langgraph_node")
            self._bridge.fail(
                f'the node "{node}" used {what} that covey did not find in the graph, so it would '
                "be called again on resume. Make it outside the node, and let the node name it "
                "as a global, in a closure or as an attribute of self. If it is in another module, "
                "import it by name: `from config import llm`, not `config.llm`"
            )
            raise asyncio.CancelledError  # LangChain would log any `Exception`, and retry

    def on_chat_model_start(self, *_: Any, metadata: Any = None, **__: Any) -> None:
        if RECORDED not in (metadata or ()):
            self._refuse("a model", metadata)

    def on_llm_start(self, *_: Any, metadata: Any = None, **__: Any) -> None:
        self._refuse("a model", metadata)

    def on_tool_start(self, serialized: Any, *_: Any, metadata: Any = None, **__: Any) -> None:
        self._refuse(f"the tool {serialized.get('name')}", metadata)
