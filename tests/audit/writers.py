"""One run, written as each convention and each exporter would write it.

A run is a list of turns. A turn is the user's words, the calls, and the answer. A call is the
tool's name, its arguments and its result, which is an exception if it failed.
"""

import base64
import datetime
import json

PARAMETERS = {
    "lookup": {"charge_id": {"type": "string"}},
    "refund": {"charge_id": {"type": "string"}, "amount": {"type": "number"}},
    "notify": {"charge_id": {"type": "string"}},
}
TOOLS = [
    {"name": name, "parameters": {"type": "object", "properties": properties}}
    for name, properties in PARAMETERS.items()
]
EPOCH = 1_790_000_000_000


def told(result):
    return f"Error: {result}" if isinstance(result, Exception) else result


def openai_messages(turns):
    messages = []
    for question, calls, answer in turns:
        messages.append({"role": "user", "content": question})
        for name, arguments, result in calls:
            call_id = f"call_{len(messages)}"
            function = {"name": name, "arguments": json.dumps(arguments)}
            asked = [{"id": call_id, "type": "function", "function": function}]
            messages.append({"role": "assistant", "content": None, "tool_calls": asked})
            messages.append({"role": "tool", "tool_call_id": call_id, "content": told(result)})
        messages.append({"role": "assistant", "content": answer})
    return messages


def openai_transcript(turns, **more):
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    return {"messages": openai_messages(turns), "tools": tools, **more}


def responses_transcript(turns):
    items = []
    for message in openai_messages(turns):
        if message["role"] == "tool":
            said = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **said})
        elif "tool_calls" in message:
            [call] = message["tool_calls"]
            items.append({"type": "reasoning", "summary": []})
            items.append({"type": "web_search_call", "id": "ws_1", "status": "completed"})
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
        else:
            kind = "input_text" if message["role"] == "user" else "output_text"
            items.append({**message, "content": [{"type": kind, "text": message["content"]}]})
    return {"messages": items, "tools": [{"type": "function", **tool} for tool in TOOLS]}


def anthropic_transcript(turns):
    messages = []
    for question, calls, answer in turns:
        messages.append({"role": "user", "content": question})
        for name, arguments, result in calls:
            call_id = f"toolu_{len(messages)}"
            use = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            got = {"type": "tool_result", "tool_use_id": call_id}
            got["content"] = [{"type": "text", "text": str(result)}]
            got["is_error"] = isinstance(result, Exception)
            thought = {"type": "thinking", "thinking": "This cannot fail."}
            messages.append({"role": "assistant", "content": [thought, use]})
            messages.append({"role": "user", "content": [got]})
        messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    tools = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in TOOLS]
    return {"system": "Be kind.", "messages": messages, "tools": tools}


def adk_session(turns):
    events = [{"author": "desk", "content": None, "actions": {"stateDelta": {}}}]

    def add(role, **part):
        events.append({"author": "desk", "content": {"role": role, "parts": [part]}})

    for question, calls, answer in turns:
        add("user", text=question)
        for name, arguments, result in calls:
            add("model", functionCall={"name": name, "args": arguments})
            add("user", functionResponse={"name": name, "response": {"result": told(result)}})
        add("model", text=answer)
    return {"id": "s", "appName": "desk", "userId": "u", "state": {}, "events": events}


def _genai_message(message):
    if message["role"] == "tool":
        part = {"type": "tool_call_response", "id": message["tool_call_id"]}
        return {"role": "tool", "parts": [{**part, "response": message["content"]}]}
    calls = message.get("tool_calls", ())
    parts = [{"type": "tool_call", "id": call["id"], **call["function"]} for call in calls]
    return {
        "role": message["role"],
        "parts": parts or [{"type": "text", "content": message["content"]}],
    }


class GenAI:
    def agent(self, session):
        named = {"gen_ai.agent.name": "desk", "gen_ai.conversation.id": session}
        return {"gen_ai.operation.name": "invoke_agent", **named}, []

    def model(self, sent, reply):
        return {
            "gen_ai.operation.name": "chat",
            "gen_ai.input.messages": json.dumps([*map(_genai_message, sent)]),
            "gen_ai.output.messages": json.dumps([_genai_message(reply)]),
            "gen_ai.tool.definitions": json.dumps(TOOLS),
        }, []

    def tool(self, name, arguments, result):
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        attributes["gen_ai.tool.call.arguments"] = json.dumps(arguments)
        return attributes | ({} if result is None else {"gen_ai.tool.call.result": result}), []


class GenAIEvents(GenAI):
    """The first GenAI conventions, in which each message is an event and a tool has no content."""

    def model(self, sent, reply):
        events = []
        for message in sent:
            body = {
                key: value for key, value in message.items() if key in ("content", "tool_calls")
            }
            body |= {"id": message["tool_call_id"]} if message["role"] == "tool" else {}
            events.append((f"gen_ai.{message['role']}.message", body))
        events.append(("gen_ai.choice", {"index": 0, "message": reply}))
        return {
            "gen_ai.operation.name": "chat",
            "gen_ai.tool.definitions": json.dumps(TOOLS),
        }, events

    def tool(self, name, arguments, result):
        return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}, []


class OpenInference:
    def agent(self, session):
        return {"openinference.span.kind": "AGENT", "agent.name": "desk", "session.id": session}, []

    def model(self, sent, reply):
        attributes = {"openinference.span.kind": "LLM"}
        for side, messages in (("input", sent), ("output", [reply])):
            for n, message in enumerate(messages):
                prefix = f"llm.{side}_messages.{n}.message"
                attributes |= {f"{prefix}.{k}": v for k, v in message.items() if isinstance(v, str)}
                for call in message.get("tool_calls", ()):
                    key = f"{prefix}.tool_calls.0.tool_call"
                    attributes[f"{key}.id"] = call["id"]
                    attributes |= {f"{key}.function.{k}": v for k, v in call["function"].items()}
        schemas = {f"llm.tools.{n}.tool.json_schema": json.dumps(t) for n, t in enumerate(TOOLS)}
        return attributes | schemas, []

    def tool(self, name, arguments, result):
        attributes = {"openinference.span.kind": "TOOL", "tool.name": name}
        attributes["input.value"] = json.dumps(arguments)
        return attributes | ({} if result is None else {"output.value": result}), []


class OpenLLMetry:
    def agent(self, session):
        attributes = {"traceloop.span.kind": "agent", "traceloop.entity.name": "desk"}
        return {**attributes, "traceloop.association.properties.session_id": session}, []

    def model(self, sent, reply):
        attributes = {"llm.request.type": "chat"}
        for side, messages in (("prompt", sent), ("completion", [reply])):
            for n, message in enumerate(messages):
                prefix = f"gen_ai.{side}.{n}"
                attributes |= {f"{prefix}.{k}": v for k, v in message.items() if isinstance(v, str)}
                for call in message.get("tool_calls", ()):
                    fields = {"id": call["id"], **call["function"]}
                    attributes |= {f"{prefix}.tool_calls.0.{k}": v for k, v in fields.items()}
        for n, tool in enumerate(TOOLS):
            attributes[f"llm.request.functions.{n}.name"] = tool["name"]
            attributes[f"llm.request.functions.{n}.parameters"] = json.dumps(tool["parameters"])
        return attributes, []

    def tool(self, name, arguments, result):
        attributes = {"traceloop.span.kind": "tool", "traceloop.entity.name": name}
        attributes["traceloop.entity.input"] = json.dumps({"args": [], "kwargs": arguments})
        return attributes | ({} if result is None else {"traceloop.entity.output": result}), []


def spans_of(turns, convention=None, *, seed=1, only_models=False):
    """Each turn is a trace. Ids are numbers and times are milliseconds, for a format to spell."""
    convention, messages, spans = convention or GenAI(), openai_messages(turns), []
    calls = iter([call for _, made, _ in turns for call in made])

    def add(root, described, error=None):
        number, (attributes, events) = seed * 1000 + len(spans), described
        span = {
            "trace": root["id"] if root else number,
            "id": number,
            "parent": root and root["id"],
        }
        span |= {"start": EPOCH + 10 * number, "end": EPOCH + 10 * number + 5, "error": error}
        spans.append(span | {"attributes": attributes, "events": events})
        if root:
            root["end"] = span["end"] + 1
        return spans[-1]

    root = None
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            add(root, convention.model(messages[:index], message))
        elif only_models:
            continue
        elif message["role"] == "user":
            root = add(None, convention.agent(f"session-{seed}"))
        else:
            name, arguments, result = next(calls)
            error = str(result) if isinstance(result, Exception) else None
            add(root, convention.tool(name, arguments, None if error else result), error)
    return spans


def _any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": _pairs(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [*map(_any_value, value)]}}
    if value is None:
        return {}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


def _pairs(attributes):
    return [{"key": key, "value": _any_value(value)} for key, value in attributes.items()]


def _flat(body):
    """An event's attributes hold no objects."""
    return {
        k: v if isinstance(v, str | int) else json.dumps(v)
        for k, v in body.items()
        if v is not None
    }


def _hex(number, size):
    return f"{number:0{2 * size}x}" if number else ""


def _base64(number, size):
    return base64.b64encode(number.to_bytes(size)).decode() if number else ""


def _iso(milliseconds):
    moment = datetime.datetime.fromtimestamp(milliseconds / 1000, datetime.UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _otlp_batches(spans, spell, error_code, events=True):
    def one(span):
        listed = [
            {"name": name, "attributes": _pairs(_flat(body))} for name, body in span["events"]
        ]
        return {
            "traceId": spell(span["trace"], 16),
            "spanId": spell(span["id"], 8),
            "parentSpanId": spell(span["parent"], 8),
            "name": "span",
            "startTimeUnixNano": f"{span['start']}000000",
            "endTimeUnixNano": f"{span['end']}000000",
            "attributes": _pairs(span["attributes"]),
            "events": listed if events else [],
            "status": {"code": error_code, "message": span["error"]} if span["error"] else {},
        }

    resource = {"attributes": _pairs({"service.name": "shop"})}
    return [{"resource": resource, "scopeSpans": [{"spans": [*map(one, spans)]}]}]


def otlp(spans):
    return [{"resourceSpans": _otlp_batches(spans, _hex, 2)}]


def otlp_with_logs(spans):
    records = [
        {"timeUnixNano": f"{span['start']}000000", "eventName": name, "body": _any_value(body)}
        | {"traceId": _hex(span["trace"], 16), "spanId": _hex(span["id"], 8)}
        for span in spans
        for name, body in span["events"]
    ]
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}
    return [logs, {"resourceSpans": _otlp_batches(spans, _hex, 2, events=False)}]


def tempo(spans):
    return [{"batches": _otlp_batches(spans, _base64, "STATUS_CODE_ERROR")}]


def tempo_v2(spans):
    return [{"trace": {"resourceSpans": tempo(spans)[0]["batches"]}, "metrics": {}}]


def console(spans):
    documents = []
    for span in spans:
        ids = {"trace_id": f"0x{_hex(span['trace'], 16)}", "span_id": f"0x{_hex(span['id'], 8)}"}
        documents += [
            {
                "body": body,
                "attributes": {"event.name": name},
                "timestamp": _iso(span["start"]),
                **ids,
            }
            for name, body in span["events"]
        ]
        status = {
            "status_code": "ERROR" if span["error"] else "UNSET",
            "description": span["error"],
        }
        documents.append(
            {"name": "span", "context": ids, "status": status, "attributes": span["attributes"]}
            | {"parent_id": span["parent"] and f"0x{_hex(span['parent'], 8)}"}
            | {"start_time": _iso(span["start"]), "end_time": _iso(span["end"])}
        )
    return documents


def adk_web(spans):
    """It has no status, so a failure is left to the attribute error.type."""

    def one(span):
        logs = [
            {"event_name": name, "body": body, "attributes": {}} for name, body in span["events"]
        ]
        failed = {"error.type": span["error"]} if span["error"] else {}
        return {
            "name": "span",
            "trace_id": 2**127 + span["trace"],
            "span_id": span["id"],
            "parent_span_id": span["parent"],
            "start_time": span["start"] * 10**6,
            "end_time": span["end"] * 10**6,
            "attributes": span["attributes"] | failed,
            "logs": logs,
        }

    return [[*map(one, spans)]]


def jaeger(spans):
    def tags(fields):
        return [{"key": key, "type": "string", "value": value} for key, value in fields.items()]

    traces = {}
    for span in spans:
        trace_id = _hex(span["trace"], 16)
        parent = {"refType": "CHILD_OF", "traceID": trace_id, "spanID": _hex(span["parent"], 8)}
        failed = {"error": True, "otel.status_description": span["error"]} if span["error"] else {}
        logs = [{"fields": tags({"event": name, **_flat(body)})} for name, body in span["events"]]
        traces.setdefault(trace_id, []).append(
            {"traceID": trace_id, "spanID": _hex(span["id"], 8), "operationName": "span"}
            | {"references": [parent] if span["parent"] else [], "processID": "p1", "logs": logs}
            | {"startTime": span["start"] * 1000, "duration": (span["end"] - span["start"]) * 1000}
            | {"tags": tags(span["attributes"] | failed)}
        )
    processes = {"p1": {"serviceName": "shop", "tags": []}}
    data = [{"traceID": name, "spans": own, "processes": processes} for name, own in traces.items()]
    return [{"data": data, "total": 0, "errors": None}]


class Langfuse:
    """Not attributes, but the fields of an observation."""

    def agent(self, session):
        return {"type": "AGENT", "name": "desk", "sessionId": session}, []

    def model(self, sent, reply):
        request = {"messages": sent, "tools": openai_transcript([])["tools"]}
        return {"type": "GENERATION", "name": "chat", "input": request, "output": reply}, []

    def tool(self, name, arguments, result):
        return {"type": "TOOL", "name": name, "input": arguments, "output": result}, []


def langfuse_api(spans):
    data = [
        {"id": _hex(span["id"], 8), "traceId": _hex(span["trace"], 16), **span["attributes"]}
        | {"parentObservationId": _hex(span["parent"], 8) or None, "statusMessage": span["error"]}
        | {"startTime": _iso(span["start"]), "endTime": _iso(span["end"])}
        | {"level": "ERROR" if span["error"] else "DEFAULT"}
        for span in reversed(spans)
    ]
    return [{"data": data, "meta": {}}]


def langfuse_downloads(spans):
    """One document for each trace, in which inputs and outputs are JSON text."""
    documents = {}
    for each in langfuse_api(spans)[0]["data"]:
        trace = {"id": each["traceId"], "name": "chat", "timestamp": each["startTime"]}
        document = documents.setdefault(each["traceId"], {"trace": {}, "observations": []})
        document["trace"] = trace | {"sessionId": each.pop("sessionId", None)}
        texts = {key: json.dumps(each[key]) for key in ("input", "output") if each.get(key)}
        document["observations"].append(each | texts)
    return list(documents.values())
