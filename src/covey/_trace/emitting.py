"""Sending a run's trace to OpenTelemetry as GenAI spans, when COVEY_OTEL asks for it."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from covey._errors import missing_extra, require_choice
from covey._trace.cases import PATTERN_ROLE
from covey._trace.causality import causal_order
from covey._trace.graph import Event, Trace

# A model call as `covey runs show --json` has it.
ModelCall = Mapping[str, Any]

# Where the conventions have another name for a provider than covey has.
_PROVIDERS = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "google-gla": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "google-vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


@dataclasses.dataclass(frozen=True)
class Emitter:
    """Sends a finished run's spans to `tracer`, with messages and arguments if `has_content`."""

    tracer: Any
    has_content: bool

    def __call__(
        self, run_id: str, trace: Trace, groups: Collection[str], calls: Sequence[ModelCall]
    ) -> None:
        """Send all spans of a run. Call it at the end, so that a resumed run is one trace."""
        turns = _emit_events(self.tracer, self.has_content, run_id, trace, groups)
        for call in calls:
            # A fork did not make the calls that it kept, and format 1 has no times for any.
            if call["started"] is not None and not call["kept"]:
                self._emit_chat(run_id, call, turns.get(call["turn"], turns["start"]))

    def _emit_chat(self, run_id: str, call: ModelCall, turn: Any) -> None:
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context

        attributes = _chat_attributes(call) | (_chat_content(call) if self.has_content else {})
        span = self.tracer.start_span(
            f"chat {attributes['gen_ai.request.model']}",
            context=set_span_in_context(turn),
            kind=SpanKind.CLIENT,
            attributes={**attributes, "covey.run_id": run_id},
            start_time=round(call["started"] * 1e9),
        )
        tries = call["failed_tries"]
        for tried in tries:
            about = {"covey.model": tried["model"], "error.type": tried["code"]}
            span.add_event(f"covey.{tried['then']}", about, round(tried["time"] * 1e9))
        if call["status"] != "ok":
            is_failed = call["status"] == "failed"
            span.set_attribute("error.type", tries[-1]["code"] if is_failed else "CANCELLED")
            said = tries[-1]["error"] if is_failed and self.has_content else None
            span.set_status(StatusCode.ERROR, said)
        span.end(round((call["started"] + (call["seconds"] or 0)) * 1e9))


def span_emitter() -> Emitter | None:
    """The emitter that COVEY_OTEL asks for, or `None` if it is not set."""
    wanted = os.environ.get("COVEY_OTEL") or "0"
    if wanted == "0":
        return None
    require_choice("COVEY_OTEL", wanted, ("0", "1", "content"))
    try:
        from opentelemetry import trace

        provider = trace.get_tracer_provider()
        if isinstance(provider, trace.ProxyTracerProvider):  # the program has set none up
            provider = _own_provider()
    except ImportError:
        raise missing_extra("otel", "COVEY_OTEL") from None
    return Emitter(provider.get_tracer("covey"), wanted == "content")


@functools.cache
def _own_provider() -> Any:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


def _emit_events(
    tracer: Any, content: bool, run_id: str, trace: Trace, groups: Collection[str]
) -> dict[str, Any]:
    """Send the agent and tool spans. Returns each turn's span, by the event that began it."""
    from opentelemetry.trace import StatusCode, set_span_in_context

    events = {event.event_id: event for event in causal_order(trace.events)}
    answers = {e.detail("request_id"): e for e in events.values() if e.detail("request_id")}
    answers["start"] = events["end"]
    # For each event, the span of the turn that it is part of, and of the turn that follows it.
    inside: dict[str, Any] = {}
    following: dict[str, Any] = {}
    for event_id, event in events.items():
        parent = inside[event_id] = following[event.depends_on[0]] if event.depends_on else None
        following[event_id] = inside.get(event.detail("request_id"), parent)
        last = event if event.tool_call else answers.get(event_id)
        if last is None:
            continue
        if event.tool_call:
            name, attributes, texts = _tool_span(event)
        else:
            name, attributes, texts = _agent_span(event, last, groups)
        started = event.started or 0
        span = tracer.start_span(
            f"{attributes['gen_ai.operation.name']} {name}",
            context=parent and set_span_in_context(parent),
            attributes={**attributes, **(texts if content else {}), "covey.run_id": run_id},
            start_time=round(started * 1e9),
        )
        if last.status != "ok":
            span.set_attribute("error.type", last.detail("code", last.status))
            span.set_status(StatusCode.ERROR, last.detail("error") if content else None)
        span.end(round((last.ended or started) * 1e9))
        if not event.tool_call:
            following[event_id] = span
    return following


_Description = tuple[str, dict[str, str], dict[str, str]]


def _tool_span(event: Event) -> _Description:
    assert event.tool_call is not None
    call = event.tool_call
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": event.event_id,
        "gen_ai.agent.name": event.actor_id,
    }
    if key := event.detail("key"):
        attributes["covey.idempotency_key"] = key
    texts = {
        "gen_ai.tool.call.arguments": _text(call.input_parameters),
        "gen_ai.tool.call.result": _text(call.output),
    }
    return call.name, attributes, texts


def _agent_span(asked: Event, answer: Event, groups: Collection[str]) -> _Description:
    name = asked.target_agent_id or asked.actor_id
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    if name in groups or asked.target_agent_id is None:
        attributes["covey.role"] = PATTERN_ROLE

    def message(role: str, said: Any) -> dict[str, Any]:
        return {"role": role, "parts": [_text_part(_text(said))]}

    reason = "stop" if answer.status == "ok" else "error"
    reply = {**message("assistant", answer.detail("output", "")), "finish_reason": reason}
    texts = {
        "gen_ai.input.messages": _text([message("user", asked.detail("message"))]),
        "gen_ai.output.messages": _text([reply]),
    }
    return name, attributes, texts


def _chat_attributes(call: ModelCall) -> dict[str, Any]:
    provider, _, model = call["model"].partition(":")
    usage = call["usage"] or {}
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model or provider,
        "gen_ai.response.model": call["response_model"],
        "gen_ai.response.finish_reasons": call["reply"] and [_finish_reason(call)],
        "gen_ai.agent.name": call["agent"],
        "gen_ai.usage.input_tokens": usage.get("input_tokens"),
        "gen_ai.usage.output_tokens": usage.get("output_tokens"),
        "covey.cost": usage.get("cost"),
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _finish_reason(call: ModelCall) -> str:
    return "length" if call["cut_short"] else "tool_call" if call["reply"].get("calls") else "stop"


def _chat_content(call: ModelCall) -> dict[str, str]:
    tools = [
        {
            "type": "function",
            "name": t["name"],
            "description": t["description"],
            "parameters": t["schema"],
        }
        for t in call["tools"] or ()
    ]
    reply = call["reply"] and {
        **_chat_message(call["reply"]),
        "finish_reason": _finish_reason(call),
    }
    content = {
        "gen_ai.system_instructions": call["instructions"] and [_text_part(call["instructions"])],
        "gen_ai.input.messages": [_chat_message(each) for each in call["messages"] or ()],
        "gen_ai.output.messages": reply and [reply],
        "gen_ai.tool.definitions": tools,
    }
    return {name: _text(value) for name, value in content.items() if value}


def _chat_message(message: Mapping[str, Any]) -> dict[str, Any]:
    text, parts = message.get("text", ""), list[dict[str, Any]]()
    if message["role"] == "tool":
        parts.append({"type": "tool_call_response", "id": message.get("call_id"), "response": text})
    elif text:
        parts.append(_text_part(text))
    for call in message.get("calls", ()):
        arguments = call.get("arguments", "{}")
        with contextlib.suppress(msgspec.DecodeError):  # a model may write broken JSON
            arguments = msgspec.json.decode(arguments)
        parts.append(
            {
                "type": "tool_call",
                "id": call.get("id"),
                "name": call["name"],
                "arguments": arguments,
            }
        )
    return {"role": message["role"], "parts": parts}


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
