"""Sending a run's trace to OpenTelemetry as GenAI spans, when COVEY_OTEL asks for it."""

import functools
import os
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from covey._errors import missing_extra, require_choice
from covey._trace.cases import PATTERN_ROLE
from covey._trace.causality import causal_order
from covey._trace.graph import Event, Trace

Emit = Callable[[str, Trace, Collection[str]], None]


def span_emitter() -> Emit | None:
    """A function of a run's id, its trace and the names of its groups, if spans are wanted."""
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
    return functools.partial(_emit, provider.get_tracer("covey"), wanted == "content")


@functools.cache
def _own_provider() -> Any:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


def _emit(tracer: Any, content: bool, run_id: str, trace: Trace, groups: Collection[str]) -> None:
    """Sent once the run has ended, so that one that was resumed is still a single trace."""
    from opentelemetry.trace import StatusCode, set_span_in_context

    events = {event.event_id: event for event in causal_order(trace.events)}
    if "end" not in events:
        return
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
        return {"role": role, "parts": [{"type": "text", "content": _text(said)}]}

    reason = "stop" if answer.status == "ok" else "error"
    reply = {**message("assistant", answer.detail("output", "")), "finish_reason": reason}
    texts = {
        "gen_ai.input.messages": _text([message("user", asked.detail("message"))]),
        "gen_ai.output.messages": _text([reply]),
    }
    return name, attributes, texts


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
