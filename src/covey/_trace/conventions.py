"""What a span means under the GenAI, OpenInference, OpenLLMetry and ADK conventions."""

import functools
import re
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from covey._trace.cases import ToolSpec
from covey._trace.messages import (
    Message,
    from_repr,
    message_from,
    messages_in,
    parsed,
    plain_output,
    unquoted,
)
from covey._trace.spans import Span, SpanEvent

Role = Literal["agent", "tool", "model", "handoff"]
Side = Literal["input", "output"]

_KIND_KEYS = (
    "gen_ai.operation.name",
    "openinference.span.kind",
    "traceloop.span.kind",
    "llm.request.type",
)
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("invoke_agent", "invoke_workflow", "agent"), "agent"),
    **dict.fromkeys(("execute_tool", "retrieval", "tool", "retriever"), "tool"),
    **dict.fromkeys(("chat", "text_completion", "generate_content", "llm", "completion"), "model"),
    **dict.fromkeys(("agent_handoff", "handoff"), "handoff"),
}
_ROLE_HINTS: tuple[tuple[str, Role], ...] = (
    ("gen_ai.tool.name", "tool"),
    ("final_result", "agent"),
    ("all_messages_events", "agent"),
    ("gen_ai.request.model", "model"),
)
_SESSION_KEYS = (
    "gen_ai.conversation.id",
    "session.id",
    "gcp.vertex.agent.session_id",
    "langfuse.session.id",
    "traceloop.association.properties.session_id",
    "traceloop.association.properties.thread_id",
)
_WHOLE_VALUES = {
    "input": ("gcp.vertex.agent.llm_request", "input.value", "traceloop.entity.input"),
    "output": ("gcp.vertex.agent.llm_response", "output.value", "traceloop.entity.output"),
}
_FLATTENED = {
    "input": ("llm.input_messages.", "gen_ai.prompt."),
    "output": ("llm.output_messages.", "gen_ai.completion."),
}
_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
# Exceptions by which a framework pauses a run for a person. The call that raised one did not run.
_PAUSE = re.compile(r"\b(GraphInterrupt|NodeInterrupt|ApprovalRequired|CallDeferred)\b")
# LangGraph hands off by raising this.
_JUMP = re.compile(r"\bParentCommand\b")
# Error messages that give no cause.
_NO_CAUSE = re.compile(
    r"(?s)error\W*|_OTHER|.*\bToolRetryError|An error occurred while running the tool\."
    r"|.*Error details are redacted.*",
    re.IGNORECASE,
)


def role_of(span: Span) -> Role | None:
    """What the span records, or `None` if it is only a framework's internal step."""
    role = _ROLES.get(_kind(span))
    if role == "tool":
        name = span.first("gen_ai.tool.name", "tool.name")
        if name == "(merged tools)":  # ADK's summary of parallel calls, each of which has a span
            return None
        if str(name or span.name).startswith("handoff to ") or (name, span.name) == (
            None,
            "handoff",
        ):
            return "handoff"
    elif role == "agent" and span.name == "agent" == graph_node_of(span):
        return None  # only the step in which a LangGraph agent calls its model
    elif role is None:
        if span.first("gcp.vertex.agent.tool_call_args", "ai.toolCall.name") is not None:
            return None if "merged" in span.name else "tool"
        if span.first("gcp.vertex.agent.llm_request", "gen_ai.prompt.0.role") is not None:
            return "model"
        if span.name.startswith("agent_run ["):  # ADK before it took up the GenAI conventions
            return "agent"
        if span.first(*_KIND_KEYS) is None:  # written before the conventions named operations
            return next((role for key, role in _ROLE_HINTS if key in span.attributes), None)
    return role


def _kind(span: Span) -> str:
    for key in _KIND_KEYS:
        if key in span.attributes and (kind := str(span.attributes[key]).lower()) in _ROLES:
            return kind
    return ""


def is_retrieval(span: Span) -> bool:
    """Whether it is a retriever's. The program calls those, so no model is ever offered one."""
    return _kind(span).startswith("retriev")


def graph_node_of(span: Span) -> str | None:
    """The name of the LangGraph node that this span is, if it is one."""
    node = span.first("traceloop.association.properties.langgraph_node")
    node = node or _metadata(span).get("langgraph_node")
    return (
        str(node) if node and node == (span.first("traceloop.entity.name") or span.name) else None
    )


def _metadata(span: Span) -> dict[str, Any]:
    metadata = parsed(span.attributes.get("metadata"))
    return metadata if isinstance(metadata, dict) else {}


def name_of(span: Span, role: Role) -> str:
    """The name of the tool, or of the agent, that a span in this role is about."""
    if role == "tool":
        name = span.first("gen_ai.tool.name", "tool.name", "ai.toolCall.name")
    elif role == "handoff":
        name = span.first("gen_ai.handoff.to_agent") or span.name.removeprefix("handoff to ")
    else:
        name = span.first(
            "gen_ai.agent.name", "gen_ai.workflow.name", "agent.name", "agent_name", "graph.node.id"
        )
    name = name or span.first("traceloop.entity.name")
    if not name:
        name = re.sub(r"^(execute_tool|invoke_\w+|retrieval|tool|agent(_run)?) ", "", span.name)
        name = name.removesuffix(f".{role}").strip("[]")
    return str(name).strip() or "unnamed"


def session_of(spans: Iterable[Span]) -> str | None:
    """The session or conversation of a trace, given its spans from the outermost inwards."""
    return next((str(found) for span in spans if (found := span.first(*_SESSION_KEYS))), None)


def attribute_of(span: Span, name: str) -> Any:
    """An attribute of the span, of its metadata or of its resource, or `None`."""
    short = name.removeprefix("metadata.")
    found = span.first(name, f"traceloop.association.properties.{short}")
    if found is None:
        found = _metadata(span).get(short, (span.resource or {}).get(name))
    return found


def call_id_of(span: Span) -> str | None:
    """The id by which the model knows a tool's call."""
    found = span.first("gen_ai.tool.call.id", "tool.id", "tool_call.id", "ai.toolCall.id")
    found = found or _metadata(span).get("lc_tool_call_id")
    return str(found) if found else None


def arguments_of(span: Span) -> Any:
    """A tool's arguments: an object, a bare value, or `None` if they were not recorded whole."""
    keys = "gen_ai.tool.call.arguments", "tool_arguments", "ai.toolCall.args"
    given = span.first(*keys, "input.value", "traceloop.entity.input")
    if given is None:
        given = _adk_content(span, "tool_call_args")
    if given is None:
        given = _from_events(span, "gen_ai.tool.message", "content")
    if given is None:
        calls = [call for message in _recorded(span, "input") for call in message.calls]
        given = calls[0].arguments if calls else None
    given = parsed(given)
    if isinstance(given, dict) and "input_str" in given and "kwargs" in given:  # OpenLLMetry
        given = given.get("inputs") or parsed(given["input_str"])
    elif isinstance(given, dict) and given.keys() - {"sanitize_inputs_outputs"} == {
        "args",
        "kwargs",
    }:
        # The Python call was recorded, in which positional arguments have no names.
        positional, named = given["args"], given["kwargs"]
        lone = isinstance(positional, list) and len(positional) == 1 and not named
        given = positional[0] if lone else [positional, named] if positional else named
    # LangChain records the `repr` of a dict. Any other text that opens an object was cut short.
    return from_repr(given) if isinstance(given, str) and given[:1] == "{" else given


def result_of(span: Span) -> tuple[Any, bool]:
    """A tool's output, or `None` if it was not recorded, and whether it is marked as an error."""
    keys = "gen_ai.tool.call.result", "tool_response", "ai.toolCall.result"
    output = span.first(*keys, "output.value", "traceloop.entity.output")
    if output is None:
        output = _adk_content(span, "tool_response")
    if output is None:
        output = _from_events(span, "gen_ai.choice", "message")
    if output is None:
        for message in _recorded(span, "output"):
            for result in message.results:
                return result.output, result.failed
    output, failed = plain_output(output)
    return output, failed or span.attributes.get("gen_ai.tool.status") == "error"


def _adk_content(span: Span, name: str) -> Any:
    """Told to keep no content, ADK writes {} for both the arguments and the response."""
    withheld = span.attributes.get("gcp.vertex.agent.tool_response") == "{}"
    return None if withheld else span.attributes.get(f"gcp.vertex.agent.{name}")


def _from_events(span: Span, name: str, key: str) -> Any:
    return next((event.attributes.get(key) for event in span.events if event.name == name), None)


def error_of(span: Span, *, returned: bool) -> str | None:
    """Why the span failed: `None` if it did not, and empty if the cause was not recorded.

    Args:
        span: Any span.
        returned: Whether it has an output. If so, an exception that it noted was dealt with,
            unless its status or the exception says otherwise.
    """
    raised = _exceptions(span)
    escaped = any(event.get("exception.escaped") in (True, "True", "true") for event in raised)
    kind = span.attributes.get("error.type")
    if span.error is None and not kind and not escaped and (returned or not raised):
        return None
    last = raised[-1] if raised else {}
    said = (span.error or "").partition("Traceback (most recent call last)")[0]
    said = said or str(last.get("exception.message") or "")
    kind = str(last.get("exception.type") or kind or "")
    if _JUMP.search(f"{kind} {said[:40]}") or is_paused(span):
        return None
    words = [] if kind.rpartition(".")[2] in said else [kind]
    return ": ".join(each for each in (*words, said) if is_a_cause(each))[:2000]


def is_a_cause(words: str) -> bool:
    """Whether these words say more than that something failed."""
    return bool(words) and not _NO_CAUSE.fullmatch(words)


def is_paused(span: Span) -> bool:
    """Whether the span ended because its run stopped to wait for a person."""
    if span.first("pydantic_ai.tool.deferral.name"):
        return True
    kinds = [str(event.get("exception.type")) for event in _exceptions(span)]
    return any(map(_PAUSE.search, (*kinds, (span.error or "")[:40])))


def _exceptions(span: Span) -> list[dict[str, Any]]:
    return [event.attributes for event in span.events if event.name == "exception"]


def messages_of(span: Span, side: Side) -> list[Message]:
    """What an agent or a model was sent, or what it replied, wherever the span has it."""
    role = "user" if side == "input" else "assistant"
    if messages := _recorded(span, side):
        return messages
    whole = span.first(*_WHOLE_VALUES[side])
    if side == "output" and whole is None:
        whole = span.first("final_result")
    if (value := parsed(whole := unquoted(whole))) is None:
        return []
    if role_of(span) == "model":
        return [Message(role, value)] if isinstance(value, str) else messages_in(value, role)
    text = whole if isinstance(whole, str) else msgspec.json.encode(whole).decode()
    return messages_in(value) or [Message(role, text)]


def _recorded(span: Span, side: Side) -> list[Message]:
    """The messages that a convention spells out, in attributes or in events."""
    key, role = f"gen_ai.{side}.messages", "user" if side == "input" else "assistant"
    oldest_key = "gen_ai.prompt" if side == "input" else "gen_ai.completion"
    for attributes in (span.attributes, *(event.attributes for event in span.events)):
        if (value := attributes.get(key)) is not None:
            return messages_in(value, role)
        if (value := attributes.get(oldest_key)) is not None:
            return messages_in(value, role) or [Message(role, str(value))]
    for prefix in _FLATTENED[side]:
        if flattened := _unflattened(span.attributes, prefix):
            return messages_in([_with_nested_call(each) for each in flattened], role)
    found = (_message_in_event(event, side) for event in span.events)
    return [message for message in found if message is not None]


def _with_nested_call(entry: Any) -> Any:
    """OpenInference spells a call of the old kind as two attributes of the message."""
    message = entry.get("message") if isinstance(entry, dict) else None
    if isinstance(message, dict) and "function_call_name" in message:
        arguments = message.get("function_call_arguments_json")
        message["function_call"] = {"name": message["function_call_name"], "arguments": arguments}
    return entry


def _message_in_event(event: SpanEvent, side: Side) -> Message | None:
    fields = event.attributes
    if isinstance(whole := parsed(fields.get("gen_ai.event.content")), dict):
        fields = whole
    if side == "input" and (named := _MESSAGE_EVENT.fullmatch(event.name)):
        role, content = named[1], fields.get("content")
    elif side == "output" and event.name == "gen_ai.choice":
        role, content = "assistant", fields.get("message", fields.get("content"))
    else:
        return None
    inner = parsed(content)
    if (
        role != "tool"
        and isinstance(inner, dict)
        and inner.keys() & {"role", "tool_calls", "content"}
    ):
        return message_from({"role": role, **inner})
    blocks = isinstance(inner, list) and all(isinstance(block, dict) for block in inner)
    return message_from({**fields, "role": role, "content": inner if blocks else content})


def _unflattened(attributes: dict[str, Any], prefix: str) -> list[Any]:
    """The list that attributes such as `PREFIX.0.message.role` spell out."""
    root: dict[str, Any] = {}
    for key in [key for key in attributes if key.startswith(prefix)]:
        *steps, last = key[len(prefix) :].split(".", 20)
        holder = root
        for step in steps:
            if not isinstance(holder.get(step), dict):
                holder[step] = {}
            holder = holder[step]
        holder[last] = attributes[key]
    listed = _with_lists(root)
    return listed if isinstance(listed, list) else []


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value and all(map(str.isdecimal, value)):
        return [_with_lists(value[key]) for key in sorted(value, key=lambda n: (len(n), n))]
    return {key: _with_lists(item) for key, item in value.items()}


def offered_tools(span: Span) -> tuple[ToolSpec, ...]:
    """The tools that an agent has, or that a model was offered."""
    key = "gen_ai.tool.definitions"
    # Events come first: ADK leaves the schemas out of the attribute.
    for attributes in (*(event.attributes for event in span.events), span.attributes):
        if listed := attributes.get(key) or attributes.get("gen_ai.agent.tools"):
            return _specs_in_text(listed) if isinstance(listed, str) else _specs(listed)
    if flattened := _unflattened(span.attributes, "llm.tools."):
        tools = (each.get("tool") for each in flattened if isinstance(each, dict))
        return _specs([tool.get("json_schema") for tool in tools if isinstance(tool, dict)])
    if flattened := _unflattened(span.attributes, "llm.request.functions."):
        return _specs(flattened)
    request = parsed(span.first(*_WHOLE_VALUES["input"])) if role_of(span) == "model" else None
    if not isinstance(request, dict):
        return ()
    config = request.get("config")
    return _specs((config if isinstance(config, dict) else request).get("tools"))


def schema_of(span: Span) -> dict[str, Any]:
    """The JSON Schema that a tool's own span gives for its arguments. Empty if it gives none."""
    schema = parsed(span.first("gen_ai.tool.json_schema", "tool.parameters"))
    return schema if isinstance(schema, dict) and "properties" in schema else {}


@functools.lru_cache(256)
def _specs_in_text(text: str) -> tuple[ToolSpec, ...]:
    """Every request of an agent repeats the same text."""
    return _specs(parsed(text))


def _specs(listed: Any) -> tuple[ToolSpec, ...]:
    specs: list[ToolSpec] = []
    for entry in map(parsed, listed) if isinstance(listed, list) else ():
        tool = entry if isinstance(entry, dict) else {"name": entry}
        specs += _specs(tool.get("function_declarations") or tool.get("functionDeclarations"))
        tool = tool["function"] if isinstance(tool.get("function"), dict) else tool
        keys = "parameters", "input_schema", "inputSchema", "parameters_json_schema"
        schema = parsed(next(filter(None, map(tool.get, keys)), None))
        # Gemini's own dialect, with types such as OBJECT, is not JSON Schema.
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            schema = {}
        if isinstance(name := tool.get("name"), str) and name.strip():
            specs.append(ToolSpec(name, schema, str(tool.get("description") or "") or None))
    return tuple(specs)


# An attribute that identifies an instrumentation library, and how to make it record content.
_SETTINGS = {
    "covey.run_id": "set COVEY_OTEL=content",
    "pydantic_ai.all_messages": "use InstrumentationSettings(include_content=True)",
    "gcp.vertex.agent.event_id": (
        "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=EVENT_ONLY and export the log "
        "records too or, with ADK's first schema, set ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=true"
    ),
    "langfuse.id": "export the observations with their input and output (fields=core,basic,io)",
    "traceloop.span.kind": "set TRACELOOP_TRACE_CONTENT=true",
    "openinference.span.kind": "unset OPENINFERENCE_HIDE_INPUTS and OPENINFERENCE_HIDE_OUTPUTS",
}
_GENAI_SETTING = (
    "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true (SPAN_ONLY under the latest "
    "conventions), and export the log records too"
)


def content_setting(spans: list[Span]) -> str:
    """What would make the instrumentation behind these spans record messages and arguments."""
    if spans[0].message_lines:
        return "keep each call's arguments and result, and the last reply, in the transcript"
    keys = set[str]().union(*(span.attributes for span in spans))
    if any(span.attributes.get("gen_ai.system") == "autogen" for span in spans):
        return f"AutoGen records none, so instrument its model client, {_GENAI_SETTING}"
    return next((setting for key, setting in _SETTINGS.items() if key in keys), _GENAI_SETTING)
