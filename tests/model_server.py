"""A loopback server that speaks three providers' streaming protocols, and is strict about roles.

Its replies are scripted. Each is a dict with `text`, `thinking` and `calls`; or `status` with
`headers`; and it may be `cut` off or `stall`.
"""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ModelServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies = list(replies)
        self.requests = []
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that was killed


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        reply = self.server.replies[0]
        if callable(reply):
            reply = reply(body)
        elif len(self.server.replies) > 1:
            self.server.replies.pop(0)
        speak = (
            _google if "contents" in body else _anthropic if "/messages" in self.path else _openai
        )
        if speak is _openai and (complaint := _complaint(body["messages"])):
            reply = {"status": 400, "text": complaint}
        self.send_response(reply.get("status", 200))
        for name, value in reply.get("headers", {}).items():
            self.send_header(name, value)
        self.send_header(
            "Content-Type", "application/json" if "status" in reply else "text/event-stream"
        )
        self.end_headers()
        if "status" in reply:
            error = {"message": reply.get("text", "trouble"), "code": reply["status"]}
            self.wfile.write(json.dumps({"error": error}).encode())
            return
        chunks = list(speak(reply))
        for chunk in chunks[:3] if reply.get("cut") or reply.get("stall") else chunks:
            name = f"event: {chunk['type']}\n" if speak is _anthropic else ""
            self.wfile.write(f"{name}data: {json.dumps(chunk)}\n\n".encode())
        if reply.get("stall"):
            self.server.closing.wait()
        elif speak is _openai and not reply.get("cut"):
            self.wfile.write(b"data: [DONE]\n\n")


def _complaint(messages):
    unanswered, roles = set(), []
    for message in messages:
        if message["role"] == "tool":
            unanswered.discard(message["tool_call_id"])
            continue
        if unanswered:
            return "a tool call has no result"
        for call in message.get("tool_calls", ()):
            json.loads(call["function"]["arguments"])
            unanswered.add(call["id"])
        if message["role"] != "system" and not unanswered:
            roles.append(message["role"])
    if unanswered or any(role != ("user", "assistant")[n % 2] for n, role in enumerate(roles)):
        return "roles must alternate"
    return None


_ids = itertools.count()


def _words(text):
    return [f"{word} " for word in text.split(" ")[:-1]] + text.split(" ")[-1:] if text else []


def _arguments(given):
    return given if isinstance(given, str) else json.dumps(given)


def _openai(reply):
    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {
            "id": "c",
            "object": "chat.completion.chunk",
            "created": 1,
            "model": "m",
            "choices": [choice],
        }

    yield chunk({"role": "assistant"})
    yield from (chunk({"reasoning_content": word}) for word in _words(reply.get("thinking")))
    yield from (chunk({"content": word}) for word in _words(reply.get("text")))
    for index, (name, arguments) in enumerate(reply.get("calls", ())):
        start = {"id": f"id{next(_ids)}", "type": "function", "function": {"name": name}}
        yield chunk({"tool_calls": [{"index": index, **start}]})
        yield chunk(
            {"tool_calls": [{"index": index, "function": {"arguments": _arguments(arguments)}}]}
        )
    yield chunk({}, reply.get("finish", "tool_calls" if reply.get("calls") else "stop"))
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    yield {**chunk({}), "choices": [], "usage": usage}


def _anthropic(reply):
    usage = {"input_tokens": 100, "output_tokens": 0}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
    yield {"type": "message_start", "message": {**message, "usage": usage}}
    blocks = []
    if reply.get("thinking"):
        deltas = [{"type": "thinking_delta", "thinking": w} for w in _words(reply["thinking"])]
        deltas.append({"type": "signature_delta", "signature": "signed"})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if reply.get("text"):
        deltas = [{"type": "text_delta", "text": word} for word in _words(reply["text"])]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for name, arguments in reply.get("calls", ()):
        start = {"type": "tool_use", "id": f"id{next(_ids)}", "name": name, "input": {}}
        blocks.append(
            (start, [{"type": "input_json_delta", "partial_json": _arguments(arguments)}])
        )
    for index, (start, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": "tool_use" if reply.get("calls") else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}


def _google(reply):
    parts = [{"text": word, "thought": True} for word in _words(reply.get("thinking"))]
    parts += [{"text": word} for word in _words(reply.get("text"))]
    parts += [
        {"functionCall": {"name": name, "args": args}} for name, args in reply.get("calls", ())
    ]
    for number, part in enumerate(parts, 1):
        candidate = {"content": {"role": "model", "parts": [part]}}
        chunk = {"candidates": [candidate], "modelVersion": "m", "responseId": "r"}
        if number == len(parts):
            candidate["finishReason"] = "STOP"
            chunk["usageMetadata"] = {"promptTokenCount": 100, "candidatesTokenCount": 10}
        yield chunk
