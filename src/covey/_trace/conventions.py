"""What a span means under the GenAI and the OpenInference conventions."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from covey._trace.cases import ToolSpec
from covey._trace.spans import Span

Role = Literal["agent", "tool", "model"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("invoke_agent", "invoke_workflow", "agent"), "agent"),
    **dict.fromkeys(("execute_tool", "retrieval", "tool", "retriever"), "tool"),
    **dict.fromkeys(("chat", "text_completion", "generate_content", "llm"), "model"),
}
_OFFERED_TOOL = re.compile(r"llm\.tools\.\d+\.tool\.json_schema")
_MESSAGE_TEXT = re.compile(r"llm\.(input|output)_messages\.(\d+)\.message\.(content|.*\.text)")


def _kind(span: Span) -> str:
    return str(_first(span, "gen_ai.operation.name", "openinference.span.kind")).lower()


def role_of(span: Span) -> Role | None:
    return _ROLES.get(_kind(span))


def is_retrieval(span: Span) -> bool:
    """A retriever is called by the program, so no model is ever offered it."""
    return _kind(span).startswith("retriev")


def name_of(span: Span) -> str:
    if role_of(span) == "tool":
        name = _first(span, "gen_ai.tool.name", "tool.name")
    else:
        keys = ("gen_ai.agent.name", "gen_ai.workflow.name", "agent.name", "graph.node.id")
        name = _first(span, *keys)
    return str(name or span.name.removeprefix(f"{_kind(span)} ")).strip() or "unnamed"


def arguments_of(span: Span) -> Any:
    """`None` if they were not recorded."""
    given = _parsed(_first(span, "gen_ai.tool.call.arguments", "input.value"))
    if isinstance(given, dict) and given.keys() == {"args", "kwargs", "sanitize_inputs_outputs"}:
        # For smolagents the Python call is recorded, in which positional arguments have no names.
        return [given["args"], given["kwargs"]] if given["args"] else given["kwargs"]
    return given


def result_of(span: Span) -> Any:
    return _parsed(_first(span, "gen_ai.tool.call.result", "output.value"))


def text_of(span: Span, side: Literal["input", "output"]) -> str | None:
    """The last thing that the user said to an agent or a model, or that it replied."""
    attributes, wanted = span.attributes, "user" if side == "input" else "assistant"
    for message in reversed(_dicts(attributes.get(f"gen_ai.{side}.messages"))):
        parts = [p.get("content") for p in _dicts(message.get("parts")) if p.get("type") == "text"]
        texts = [text for text in parts or [message.get("content")] if isinstance(text, str)]
        if texts and message.get("role", wanted) == wanted:
            return "".join(texts)
    numbered: dict[int, str] = {}
    for key, text in attributes.items():
        if (found := _MESSAGE_TEXT.fullmatch(key)) and found[1] == side:
            if attributes.get(f"llm.{side}_messages.{found[2]}.message.role", wanted) == wanted:
                numbered[int(found[2])] = numbered.get(int(found[2]), "") + str(text)
    if numbered:
        return numbered[max(numbered)]
    # A model span's own value is the provider's whole request or response.
    value = None if role_of(span) == "model" else attributes.get(f"{side}.value")
    return None if value is None else str(value)


def offered_tools(span: Span) -> Iterator[ToolSpec]:
    listed = _dicts(span.attributes.get("gen_ai.tool.definitions"))
    for key, value in span.attributes.items():
        if _OFFERED_TOOL.fullmatch(key):
            listed += _dicts([_parsed(value)])
    for entry in listed:
        tool = entry["function"] if isinstance(entry.get("function"), dict) else entry
        schema = tool.get("parameters") or tool.get("input_schema")
        if isinstance(name := tool.get("name"), str) and name.strip():
            about = str(tool.get("description") or "") or None
            yield ToolSpec(name, schema if isinstance(schema, dict) else {}, about)


def _first(span: Span, *keys: str) -> Any:
    return next((span.attributes[k] for k in keys if span.attributes.get(k) is not None), None)


def _parsed(value: Any) -> Any:
    """Structured values are usually recorded as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            pass
    return value


def _dicts(value: Any) -> list[dict[str, Any]]:
    items = _parsed(value)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
