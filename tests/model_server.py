"""A loopback server for OpenAI's two APIs, Anthropic's and Gemini's. It is no language model.

It streams scripted replies in each provider's format, and refuses with a 400 what that provider's
documentation and error messages say it refuses. Like a real one, it remembers what it has signed.

A reply is a dict with `text`, `thinking` and `calls`, or with `blocks`, a list of ("text", text),
("thinking", text) and ("call", name, arguments) in order. It may `finish` in "length" or
"content_filter", have `cached` tokens, be `cut` off or `stall`. Or it has a `status`, with `text`,
`code` and `headers`; or raw `chunks`. A function of the request's body may stand for a reply.
"""

import base64
import itertools
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_numbers = itertools.count()


class Refused(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Refused(complaint)


class ModelServer(ThreadingHTTPServer):
    daemon_threads = True

    # With the default of 5, a busy machine resets some of many connections that come at once.
    request_queue_size = 1024

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies = list(replies)
        self.requests, self.paths, self.refusals = [], [], []
        self.connections, self.headers = 0, []
        # What a client must send back untouched, by the id of each call or item that it came with.
        self.issued = {}
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *details):
        if not isinstance(sys.exception(), OSError):  # which is a client that was killed
            super().handle_error(*details)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def setup(self):
        super().setup()
        self.server.connections += 1

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(body)
        server.paths.append(self.path)
        server.headers.append(self.headers)
        api = next(api for ending, api in APIS.items() if ending in self.path)(server.issued, body)
        try:
            api.check()
        except Refused as refusal:
            server.refusals.append(str(refusal))
            return self._refuse(api, {"status": 400, "text": str(refusal)})
        reply = server.replies[0]
        if callable(reply):
            reply = reply(body)
        elif len(server.replies) > 1:
            server.replies.pop(0)
        return self._refuse(api, reply) if "status" in reply else self._stream(api, reply)

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _refuse(self, api, reply):
        error = api.error(reply["status"], reply.get("text", "trouble"), reply.get("code"))
        data = json.dumps(error).encode()
        own = {"Content-Type": "application/json", "Content-Length": len(data)}
        self._begin(reply["status"], {**own, **reply.get("headers", {})})
        self.wfile.write(data)

    def _stream(self, api, reply):
        events = [
            (f"event: {chunk['type']}\n" if "type" in chunk else "")
            + f"data: {json.dumps(chunk)}\n\n"
            for chunk in reply.get("chunks") or api.stream(reply, _blocks(reply))
        ]
        events += ["data: [DONE]\n\n"] * isinstance(api, Chat)
        is_partial = reply.get("cut") or reply.get("stall")
        data = "".join(events[:3] if is_partial else events).encode()
        ending = {"Connection": "close"} if is_partial else {"Content-Length": len(data)}
        self._begin(200, {"Content-Type": "text/event-stream", **ending})
        self.wfile.write(data)
        if reply.get("stall"):
            self.server.closing.wait()


def _blocks(reply):
    said = [(kind, reply[kind]) for kind in ("thinking", "text") if reply.get(kind)]
    return reply.get("blocks") or [*said, *(("call", *each) for each in reply.get("calls", ()))]


def _words(text):
    return [f"{word} " for word in text.split(" ")[:-1]] + text.split(" ")[-1:] if text else []


def _as_json(given):
    return given if isinstance(given, str) else json.dumps(given)


def _signature():
    return base64.b64encode(f"signature {next(_numbers):08}".encode()).decode()


def _nodes(schema):
    yield schema
    inner = [schema.get("items"), schema.get("additionalProperties")]
    inner += [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    inner += [each for key in ("properties", "$defs") for each in schema.get(key, {}).values()]
    for each in inner:
        if isinstance(each, dict):
            yield from _nodes(each)


def _check_top(schema):
    require(schema.get("type") == "object", "the schema must be of type object")
    require(not {"oneOf", "anyOf", "allOf"} & schema.keys(), "no union at the top level")


def _check_closed(node):
    require({"type", "anyOf", "$ref"} & node.keys(), "schema must have a 'type' key")
    if node.get("type") == "object":
        require(node.get("additionalProperties") is False, "additionalProperties must be false")


class _Api:
    def __init__(self, issued, body):
        self.issued, self.body = issued, body


class _OpenAI(_Api):
    def error(self, status, text, code):
        return {"error": {"message": text, "type": code or "invalid_request_error", "code": code}}

    def check_schema(self, schema, strict):
        _check_top(schema)
        for node in _nodes(schema):
            if node.get("type") == "array":
                require(isinstance(node.get("items"), dict), "array schema missing items")
            require(r"\p{" not in node.get("pattern", ""), "the pattern is not a 'regex'")
            if strict:
                _check_closed(node)
                require("oneOf" not in node, "'oneOf' is not permitted")
                listed = set(node.get("required", ()))
                require(listed == set(node.get("properties", ())), "'required' must have every key")

    def check_function(self, function):
        require(re.fullmatch(r"[\w-]{1,64}", function["name"], re.ASCII), "invalid function name")
        self.check_schema(function["parameters"], function.get("strict"))


class Chat(_OpenAI):
    """Roles must alternate, as the chat templates of many compatible servers demand."""

    def check(self):
        body = self.body
        for tool in body.get("tools") or ():
            self.check_function(tool["function"])
            reasons = body["model"].startswith("gpt-6") and body.get("reasoning_effort") != "none"
            require(not reasons, "Function tools are not supported here. Use /v1/responses.")
        if wanted := (body.get("response_format") or {}).get("json_schema"):
            self.check_schema(wanted["schema"], wanted.get("strict"))
        unanswered, roles = set(), []
        for message in body["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in unanswered, "a result answers no call")
                unanswered.remove(message["tool_call_id"])
                continue
            require(not unanswered, "a tool call has no result")
            for call in message.get("tool_calls") or ():
                require(0 < len(call["id"]) <= 40, "tool_calls.id: string too long")
                require(call["id"] not in unanswered, "duplicate tool call id")
                require(_is_object(call["function"]["arguments"]), "arguments are no JSON object")
                unanswered.add(call["id"])
            require(message.get("content") or unanswered, "content must not be empty")
            if message["role"] not in ("system", "developer") and not unanswered:
                roles.append(message["role"])
        require(not unanswered, "a tool call has no result")
        turns = all(role == ("user", "assistant")[n % 2] for n, role in enumerate(roles))
        require(turns, "roles must alternate")

    def stream(self, reply, blocks):
        yield chat_chunk({"role": "assistant"})
        indexes = itertools.count()
        for kind, *content in blocks:
            if kind != "call":
                field = "content" if kind == "text" else "reasoning_content"
                yield from (chat_chunk({field: word}) for word in _words(content[0]))
                continue
            index, name, arguments = next(indexes), content[0], _as_json(content[1])
            call_id = reply.get("id_prefix", "call_") + str(next(_numbers))
            function = {"name": name, "arguments": ""}
            start = {"index": index, "id": call_id, "type": "function", "function": function}
            yield chat_chunk({"tool_calls": [start]})
            rest = {"index": index, "function": {"name": "", "arguments": arguments}}
            yield chat_chunk({"tool_calls": [rest]})
        yield chat_chunk({}, reply.get("finish", "tool_calls" if next(indexes) else "stop"))
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        usage["prompt_tokens_details"] = {"cached_tokens": reply.get("cached", 0)}
        yield {**chat_chunk({}), "choices": [], "usage": usage}


def chat_chunk(delta, finish=None):
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def _is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


class Responses(_OpenAI):
    def check(self):
        items = self.body["input"]
        for tool in self.body.get("tools", ()):
            self.check_function(tool)
        if "schema" in (wanted := self.body.get("text", {}).get("format", {})):
            self.check_schema(wanted["schema"], wanted.get("strict"))
        calls = [item["call_id"] for item in items if item.get("type") == "function_call"]
        outputs = [item["call_id"] for item in items if item.get("type") == "function_call_output"]
        require(sorted(calls) == sorted(outputs), "No tool output found for function call")
        require(len(set(calls)) == len(calls), "Duplicate call_id")
        require(all(0 < len(each) <= 64 for each in calls), "call_id: string too long")
        ids = [None, *(item.get("id") for item in items), None]
        for before, item, after in zip(ids, items, ids[2:], strict=False):
            if item.get("id") is None:
                continue
            require(item["id"] in self.issued, f"Item with id '{item['id']}' not found.")
            made = self.issued[item["id"]]
            if item["type"] == "reasoning":
                require(item.get("encrypted_content") == made["content"], "could not be verified")
                require(after == made.get("next"), "provided without its required following item")
            elif made["reasoning"]:
                require(before == made["reasoning"], "provided without its required reasoning item")

    def stream(self, reply, blocks):
        numbers = itertools.count()
        for event in self._events(reply, blocks):
            yield {**event, "type": f"response.{event['type']}", "sequence_number": next(numbers)}

    def _events(self, reply, blocks):
        response = {"id": f"resp_{next(_numbers)}", "object": "response", "created_at": 1}
        response |= {"model": self.body["model"], "output": [], "status": "in_progress"}
        response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        yield {"type": "created", "response": response}
        output, reasoning = [], None
        for index, block in enumerate(blocks):
            item, empty, deltas = self._item(*block)
            if reasoning:
                self.issued[reasoning]["next"] = item["id"]
            self.issued[item["id"]] = {"content": item.get("encrypted_content")}
            self.issued[item["id"]]["reasoning"] = reasoning
            reasoning = item["id"] if block[0] == "thinking" else None
            yield {"type": "output_item.added", "output_index": index, "item": {**item, **empty}}
            yield from ({**each, "output_index": index, "item_id": item["id"]} for each in deltas)
            yield {"type": "output_item.done", "output_index": index, "item": item}
            output.append(item)
        usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        usage["input_tokens_details"] = {"cached_tokens": reply.get("cached", 0)}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        reason = {"length": "max_output_tokens"}.get(reply.get("finish"), reply.get("finish"))
        status = "incomplete" if reason else "completed"
        ending = {"status": status, "incomplete_details": reason and {"reason": reason}}
        yield {"type": status, "response": {**response, **ending, "output": output, "usage": usage}}

    def _item(self, kind, content, arguments=None):
        """The finished item, what it lacks when it is added, and the events in between."""
        number = next(_numbers)
        if kind == "thinking":
            part = {"type": "summary_text", "text": content}
            item = {"type": "reasoning", "id": f"rs_{number}", "summary": [part]}
            deltas = [{"type": "reasoning_summary_part.added", "part": {**part, "text": ""}}]
            deltas += [
                {"type": "reasoning_summary_text.delta", "delta": w} for w in _words(content)
            ]
            deltas = [{**each, "summary_index": 0} for each in deltas]
            empty = {"summary": [], "encrypted_content": None}
            return {**item, "encrypted_content": _signature()}, empty, deltas
        if kind == "text":
            part = {"type": "output_text", "text": content, "annotations": []}
            item = {"type": "message", "id": f"msg_{number}", "role": "assistant"}
            delta = {"type": "output_text.delta", "content_index": 0, "logprobs": []}
            deltas = [{**delta, "delta": word} for word in _words(content)]
            return {**item, "status": "completed", "content": [part]}, {"content": []}, deltas
        item = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}"}
        item |= {"name": content, "arguments": _as_json(arguments)}
        delta = {"type": "function_call_arguments.delta", "delta": item["arguments"]}
        return item, {"arguments": ""}, [delta]


class Anthropic(_Api):
    def error(self, status, text, code):
        return {"type": "error", "error": {"type": code or "api_error", "message": text}}

    def check(self):
        for tool in self.body.get("tools", ()):
            _check_top(tool["input_schema"])
            for node in _nodes(tool["input_schema"]):
                require(not isinstance(node.get("items"), list), "it must match draft 2020-12")
        if wanted := self.body.get("output_config", {}).get("format"):
            for node in _nodes(wanted["schema"]):
                _check_closed(node)
        used, unanswered = set(), set()
        for message in self.body["messages"]:
            blocks = message["content"]
            require(blocks, "messages must have non-empty content")
            leading = itertools.takewhile(lambda block: block["type"] == "tool_result", blocks)
            answered = {block["tool_use_id"] for block in leading}
            require(answered == unanswered, "tool_use ids without tool_result blocks right after")
            unanswered = set()
            for block in blocks:
                if block["type"] == "text":
                    require(block["text"].strip(), "text blocks must contain non-whitespace text")
                elif block["type"] == "thinking":
                    signed = self.issued.get(block["signature"])
                    require(signed == block["thinking"], "Invalid signature in thinking block")
                elif block["type"] == "tool_use":
                    require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), "id must match pattern")
                    require(block["id"] not in used, "tool_use ids must be unique")
                    as_written = self.issued.get(block["id"], self._order(blocks))
                    require(as_written == self._order(blocks), "thinking cannot be modified")
                    used.add(block["id"])
                    unanswered.add(block["id"])
        require(not unanswered, "tool_use ids without tool_result blocks right after")

    def _order(self, blocks):
        return [each.get("signature") or each["id"] for each in blocks if each["type"] != "text"]

    def stream(self, reply, blocks):
        cached = reply.get("cached", 0)
        usage = {"input_tokens": 100 - cached, "cache_read_input_tokens": cached}
        message = {"id": "m", "type": "message", "role": "assistant", "content": []}
        message |= {"model": self.body["model"], "usage": {**usage, "output_tokens": 1}}
        yield {"type": "message_start", "message": message}
        written = []
        for index, (kind, content, *arguments) in enumerate(blocks):
            if kind == "call":
                start = {"type": "tool_use", "id": f"toolu_{next(_numbers)}", "name": content}
                start["input"], self.issued[start["id"]] = {}, written
                deltas = [{"type": "input_json_delta", "partial_json": _as_json(*arguments)}]
                written.append(start["id"])
            else:
                start = {"type": kind, kind: ""}
                deltas = [{"type": f"{kind}_delta", kind: word} for word in _words(content)]
            if kind == "thinking":
                written.append(signature := _signature())
                start["signature"], self.issued[signature] = "", content
                deltas.append({"type": "signature_delta", "signature": signature})
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}
        usual = "tool_use" if any(block[0] == "call" for block in blocks) else "end_turn"
        stop = {"length": "max_tokens", "content_filter": "refusal"}.get(reply.get("finish"), usual)
        usage = {"output_tokens": 10}
        yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}
        yield {"type": "message_stop"}


class Gemini(_Api):
    # What Google tells clients to send for a call that another model made.
    STAND_INS = (b"skip_thought_signature_validator", b"context_engineering_is_the_way_to_go")

    def error(self, status, text, code):
        return {"error": {"code": status, "message": text, "status": code or "UNKNOWN"}}

    def check(self):
        for tool in self.body.get("tools", ()):
            for function in tool["functionDeclarations"]:
                schema = function.get("parametersJsonSchema") or function["parameters_json_schema"]
                for node in _nodes(schema):
                    require("type" in node or "enum" not in node, "an enum needs a type")
                    require(node.get("type") != "array" or "items" in node, "items: missing field")
        contents, unanswered = self.body["contents"], []
        said = [n for n, each in enumerate(contents) if self._is_from_a_person(each)]
        for number, content in enumerate(contents):
            parts = content["parts"]
            require(parts, "contents.parts must not be empty")
            answers = [p["functionResponse"]["name"] for p in parts if "functionResponse" in p]
            require(answers == unanswered, "function responses must match the function calls")
            calls = [part for part in parts if "functionCall" in part]
            unanswered = [part["functionCall"]["name"] for part in calls]
            if calls and number > said[-1]:
                self._check_signature(calls[0])

    def _is_from_a_person(self, content):
        return content["role"] == "user" and any("text" in part for part in content["parts"])

    def _check_signature(self, part):
        require("thoughtSignature" in part, "Function call is missing a thought_signature")
        signature = base64.urlsafe_b64decode(part["thoughtSignature"])
        made = self.issued.get(part["functionCall"].get("id"))
        require(signature == made if made else signature in self.STAND_INS, "Corrupted signature")

    def stream(self, reply, blocks):
        parts = []
        for kind, content, *arguments in blocks:
            if kind != "call":
                thought = {"thought": True} if kind == "thinking" else {}
                parts += [{"text": word, **thought} for word in _words(content)]
                continue
            call = {"id": f"g{next(_numbers)}", "name": content, "args": arguments[0] or {}}
            signed = {}
            if not any("functionCall" in part for part in parts):
                signed["thoughtSignature"] = _signature()
                self.issued[call["id"]] = base64.b64decode(signed["thoughtSignature"])
            parts.append({"functionCall": call, **signed})
        for number, part in enumerate(parts, 1):
            candidate = {"content": {"role": "model", "parts": [part]}}
            chunk = {"candidates": [candidate], "modelVersion": "m", "responseId": "r"}
            if number == len(parts):
                reasons = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}
                candidate["finishReason"] = reasons.get(reply.get("finish"), "STOP")
                chunk["usageMetadata"] = {"promptTokenCount": 100, "candidatesTokenCount": 10}
                chunk["usageMetadata"]["cachedContentTokenCount"] = reply.get("cached", 0)
            yield chunk


APIS = {
    "/chat/completions": Chat,
    "/responses": Responses,
    "/messages": Anthropic,
    "GenerateContent": Gemini,
}
