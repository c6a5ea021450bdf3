"""Chat messages, from the shapes in which providers, frameworks and conventions record them.

Those are OpenAI's chat completions and responses, Anthropic's, Gemini's, Bedrock's, LangChain's
and the AI SDK's, and the parts of OpenTelemetry's GenAI conventions.
"""

import ast
import re
from typing import Any

import msgspec

# What instrumentation writes in place of content that it was told not to keep.
_WITHHELD = frozenset(("__REDACTED__", "<elided>", "[REDACTED]", "<not serializable>"))
_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_LANGCHAIN_TYPES = ("human", "ai", "tool", "system", "AIMessageChunk")
_CALL_TYPES = (
    "tool_call",
    "tool_use",
    "tool-call",
    "function_call",
    "custom_tool_call",
    "mcp_tool_use",
    "mcp_call",
)
_CALL_KEYS = ("function_call", "functionCall", "toolUse", "tool_call")
_RESULT_TYPES = (
    "tool_call_response",
    "tool_result",
    "tool-result",
    "mcp_tool_result",
    "function_call_output",
    "custom_tool_call_output",
)
# Items of the responses API for what the provider did by itself. They are not the user's tools.
_PROVIDERS_OWN = (
    "reasoning",
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_list_tools",
)
_RESULT_KEYS = ("function_response", "functionResponse", "toolResult")
_IDS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
# Where a request, a response or a graph's state keeps its messages.
_HOLDERS = ("messages", "contents", "choices", "candidates", "generations", "message")
_FALLBACK_HOLDERS = ("inputs", "outputs", "input", "output", "content")
# The `repr` of a LangChain ToolMessage, as older instrumentation records it.
_TOOL_MESSAGE = re.compile(r"content=(['\"])(.*?)\1 ((?:name|id|tool_call_id)=.*)", re.DOTALL)


class Call(msgspec.Struct, gc=False):
    """A call that a model asked for. `arguments` is `None` if they were not recorded."""

    id: str | None
    name: str
    arguments: Any


class Result(msgspec.Struct, gc=False):
    """What a model was told of a call. `output` is `None` if it was not recorded."""

    id: str | None
    name: str | None
    output: Any
    failed: bool


class Message(msgspec.Struct, gc=False):
    """One message. `text` is `None` if it has none, or none was recorded."""

    role: str
    text: str | None = None
    calls: list[Call] = []
    results: list[Result] = []


def parsed(value: Any) -> Any:
    """The value that JSON text stands for, `None` for withheld content, or else `value` itself."""
    if not isinstance(value, str):
        return value
    if value in _WITHHELD:
        return None
    if value.lstrip().startswith(("{", "[")):
        try:
            return msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            pass
    return value


def unquoted(value: Any) -> Any:
    """Remove the quotes from text that was recorded as a JSON string."""
    inner = parsed(f"[{value}]") if isinstance(value, str) and value.startswith('"') else None
    return inner[0] if isinstance(inner, list) and len(inner) == 1 else value


def from_repr(text: str) -> Any:
    """The data whose Python `repr` is `text`, or `None` if it is no such thing."""
    try:
        return msgspec.json.decode(msgspec.json.encode(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def messages_in(value: Any, role: str | None = None) -> list[Message]:
    """The messages in a list of them, a provider's request or response, or a graph's state.

    Args:
        value: Plain data or JSON text. What is no message is passed over.
        role: The role of a message that names none.
    """
    found, waiting = [], [parsed(value)]
    while waiting:
        item = waiting.pop()
        if isinstance(item, Message):
            found.append(item)
        elif message := message_from(item):
            found.append(message)
        elif isinstance(item, list):
            waiting += reversed(item)
        elif isinstance(item, dict):
            if (held := _first(item, *_HOLDERS)) is not None:
                waiting.append(held)
            elif role and (message := message_from({**item, "role": role})) and _has_any(message):
                found.append(message)
            else:
                waiting.append(_first(item, *_FALLBACK_HOLDERS))
    return found


def message_from(raw: Any) -> Message | None:
    """One message in any known shape, or `None` if `raw` is no message."""
    if isinstance(raw, list) and len(raw) == 2 and raw[0] in ("user", "human", "assistant", "ai"):
        raw = {"role": raw[0], "content": raw[1]}
    if not isinstance(raw, dict):
        return None
    if "role" not in raw:
        kind = raw.get("type")
        if kind in _CALL_TYPES or kind in _RESULT_TYPES or kind in _PROVIDERS_OWN:
            # The responses API lists these beside the messages.
            raw = {"role": "tool" if kind in _RESULT_TYPES else "assistant", "content": [raw]}
        elif (raw := _from_langchain(raw)) is None:
            return None
    role = str(raw["role"]).lower()
    message = Message(_ROLES.get(role, role))
    content = _first(raw, "parts", "content", "contents")
    if isinstance(content, dict) and isinstance(content.get("parts"), list):
        content = content["parts"]
    _add_parts(message, content if isinstance(content, list) else [content])
    if message.role == "tool" and not message.results:
        message.text, message.results = None, [_result({**raw, "content": content})]
    requested = parsed(raw.get("tool_calls")) or [raw.get("function_call")]
    if isinstance(requested, list) and not message.calls:
        message.calls = [call for each in requested if (call := _call(each))]
    return message


def plain_output(output: Any) -> tuple[Any, bool]:
    """A tool's own output, without the envelope that a framework put around it.

    Returns:
        The output, and whether the envelope says that the call failed.
    """
    output, failed = _data_in(unquoted(output)), False
    if isinstance(output, str) and (message := _TOOL_MESSAGE.match(output)):
        output, failed = _data_in(message[2]), "status='error'" in message[3]
    if isinstance(output, dict):
        if output.keys() == {"output", "kwargs"}:  # OpenLLMetry
            return plain_output(output["output"])
        fields = _from_langchain(output)
        if fields is not None and fields["role"] == "tool":
            output, failed = _data_in(fields.get("content")), fields.get("status") == "error"
        elif "content" in output and ("isError" in output or "is_error" in output):  # MCP
            output, failed = (
                _data_in(output["content"]),
                _first(output, "isError", "is_error") is True,
            )
        elif output.keys() == {"result"}:  # ADK wraps whatever is not an object
            output = _data_in(output["result"])
        elif output.keys() == {"type", "value"}:  # the AI SDK
            output, failed = _data_in(output["value"]), str(output["type"]).startswith("error")
    if isinstance(output, list) and output and all(map(_is_text_block, output)):
        output = _data_in("\n".join(block["text"] for block in output))
    return output, failed


def _data_in(output: Any) -> Any:
    """Decode a tool's output that a framework turned into text, as JSON or with `str`."""
    if isinstance(output, str) and output.startswith(("{'", "[{'")):
        return from_repr(output) or output
    return parsed(output)


def _is_text_block(block: Any) -> bool:
    plain = isinstance(block, dict) and (block.keys() == {"text"} or block.get("type") == "text")
    return plain and isinstance(block.get("text"), str)


def _from_langchain(raw: dict[str, Any]) -> dict[str, Any] | None:
    fields = _first(raw, "kwargs", "data")
    fields = fields if isinstance(fields, dict) else raw
    kind = fields.get("type", raw.get("type"))
    if kind not in _LANGCHAIN_TYPES or "content" not in fields:
        return None
    return {**fields, "role": "ai" if kind == "AIMessageChunk" else kind}


def _add_parts(message: Message, parts: list[Any]) -> None:
    texts = []
    for part in parts:
        if not isinstance(part, dict):
            texts.append(part)
            continue
        part = part.get("message_content", part)
        if not isinstance(part, dict):
            continue
        kind = part.get("type") or "text"
        if call := _call(part if kind in _CALL_TYPES else _first(part, *_CALL_KEYS)):
            message.calls.append(call)
            if kind == "mcp_call":
                error = part.get("error")
                output = parsed(error or part.get("output"))
                message.results.append(Result(call.id, call.name, output, bool(error)))
        elif isinstance(
            result := part if kind in _RESULT_TYPES else _first(part, *_RESULT_KEYS), dict
        ):
            message.results.append(_result(result))
        elif kind in ("text", "input_text", "output_text", "refusal") and not part.get("thought"):
            texts.append(_first(part, "text", "content", "refusal"))
    message.text = "".join(t for t in texts if isinstance(t, str) and t not in _WITHHELD) or None


def _call(raw: Any) -> Call | None:
    if not isinstance(raw, dict) or not raw:
        return None
    if isinstance(raw.get("tool_call"), dict):
        raw = raw["tool_call"]
    fields = raw["function"] if isinstance(raw.get("function"), dict) else raw
    name = _first(fields, "name", "toolName")
    if not isinstance(name, str) or not name.strip():
        name = "unnamed"
    arguments = _first(fields, "arguments", "args", "input")
    return Call(_id_of(raw), name, {} if arguments == "" else parsed(arguments))


def _result(raw: dict[str, Any]) -> Result:
    output, failed = plain_output(_first(raw, "response", "result", "output", "content"))
    failed = failed or raw.get("status") == "error" or _first(raw, "is_error", "isError") is True
    name = _first(raw, "name", "toolName")
    return Result(_id_of(raw), name if isinstance(name, str) else None, output, failed)


def _id_of(raw: dict[str, Any]) -> str | None:
    return str(found) if (found := _first(raw, *_IDS)) else None


def _has_any(message: Message) -> bool:
    return bool(message.text or message.calls or message.results)


def _first(fields: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None
