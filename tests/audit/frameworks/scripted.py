"""The scripted model, served on loopback as OpenAI's chat completions, and the scripted tools."""

import http.server
import itertools
import json
import threading

_replies = {}
_refunds = []
_ids = itertools.count()


def play(scenario):
    _replies.update(desk=list(scenario.desk), billing=list(scenario.billing))
    _refunds[:] = scenario.refunds


def unplayed():
    return [reply for replies in _replies.values() for reply in replies]


def next_reply(agent):
    """Words, a list of calls, or `None` for an outage."""
    reply = _replies[agent].pop(0) if _replies[agent] else None
    return [reply] if isinstance(reply, tuple) else reply


def lookup(charge_id: str) -> str:
    """Look up a charge."""
    return f"{charge_id}: 40 dollars, low risk"


def refund(charge_id: str, amount: int) -> str:
    """Refund a charge."""
    outcome = _refunds.pop(0) if _refunds else f"Refunded {amount} dollars on {charge_id}."
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _Completions(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = next_reply(request["model"])
        if reply is None:
            error = {"message": "The model is unavailable.", "type": "invalid_request_error"}
            return self._send(400, "application/json", json.dumps({"error": error}))
        message, reason = {"role": "assistant", "content": reply}, "stop"
        if isinstance(reply, list):
            calls = [
                {"index": index, "id": f"call_{next(_ids)}", "type": "function"}
                | {"function": {"name": name, "arguments": json.dumps(arguments)}}
                for index, (name, arguments) in enumerate(reply)
            ]
            message, reason = {**message, "content": None, "tool_calls": calls}, "tool_calls"
        head = {"id": f"chatcmpl-{next(_ids)}", "created": 1, "model": request["model"]}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        if not request.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": reason}
            body = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
            return self._send(200, "application/json", json.dumps(body))
        head["object"] = "chat.completion.chunk"
        chunks = [
            {**head, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
            {**head, "choices": [], "usage": usage},
        ]
        lines = [*map(json.dumps, chunks), "[DONE]"]
        return self._send(200, "text/event-stream", "".join(f"data: {x}\n\n" for x in lines))

    def _send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def serve():
    """The base URL of a server that lives as long as this process."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Completions)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
