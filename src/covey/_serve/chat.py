"""Each group as a model that speaks OpenAI's chat protocol."""

import base64
import dataclasses
import json
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from covey._agents.prompt import as_one_message
from covey._errors import CoveyError, UsageError
from covey._runtime import MAX_FILES, File, RunRequest, as_text, digest
from covey._serve.access import Access
from covey._serve.refusal import Refusal
from covey._serve.runs import Run
from covey._serve.wire import (
    KEEP_ALIVE,
    Endpoint,
    as_events,
    as_json,
    as_refusal,
    read_json,
    read_text,
)


class ChatImage(msgspec.Struct):
    url: str


class ChatFile(msgspec.Struct):
    file_data: str = ""
    filename: str | None = None


class ChatPart(msgspec.Struct):
    type: str
    text: str = ""
    image_url: ChatImage | None = None
    file: ChatFile | None = None

    def as_file(self) -> File:
        """The server fetches nothing, so a part must hold its data."""
        if self.type == "image_url" and self.image_url:
            given, name = self.image_url.url, None
        elif self.type == "file" and self.file:
            given, name = self.file.file_data, self.file.filename
        else:
            raise UsageError(f'A group reads text, images and files, not a part "{self.type:.40}".')
        header, comma, encoded = given.rpartition(",")
        try:
            if not encoded or (comma and not header.startswith("data:")):
                raise ValueError
            data = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            raise UsageError(
                f'A part "{self.type}" must hold its bytes, as "data:TYPE;base64,...". '
                "No address or file id is fetched."
            ) from None
        return File(data, header.removeprefix("data:"), name)


class ChatMessage(msgspec.Struct):
    role: str
    content: str | list[ChatPart] | None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        return "\n".join(part.text for part in self.content if part.type == "text")

    @property
    def files(self) -> list[File]:
        parts = self.content if isinstance(self.content, list) else ()
        return [part.as_file() for part in parts if part.type != "text"]


class ChatRequest(msgspec.Struct):
    """`model` is a group's name. Settings for sampling belong to its members, and are not read."""

    model: str
    messages: list[ChatMessage]
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None
    n: int | None = None
    tool_choice: Any = None
    response_format: dict[str, Any] | None = None


class Chat:
    def __init__(self) -> None:
        self._since = int(time.time())

    def endpoints(self) -> list[Endpoint]:
        options = {
            "Covey-Conversation": "Whose history this is. Only the last message is then read.",
            "Idempotency-Key": "The same key again gives the same run.",
        }
        endpoints = [
            Endpoint("GET", "/v1/models", self.models, "The groups, as OpenAI models", None, dict),
            Endpoint("GET", "/v1/models/{group}", self.model, "One of them", None, dict),
            Endpoint(
                *("POST", "/v1/chat/completions", self.chat, "Run a group as an OpenAI model"),
                *(ChatRequest, dict, options),
                streams=True,
            ),
        ]
        return [dataclasses.replace(each, open_to="callers") for each in endpoints]

    def _as_model(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._since, "owned_by": "covey"}

    async def models(self, request: Request, access: Access) -> Response:
        return as_json({"object": "list", "data": list(map(self._as_model, access.groups))})

    async def model(self, request: Request, access: Access) -> Response:
        return as_json(self._as_model(access.group(request.path_params["group"]).name))

    async def chat(self, request: Request, access: Access) -> Response:
        chat = await read_json(request, ChatRequest)
        run_id = await access.submit(chat.model, _as_run(chat, request))
        head = {"id": run_id, "created": int(time.time()), "model": chat.model}
        headers = {"Covey-Run-Id": quote(run_id)}
        if chat.stream:
            return as_events(self._chunks(access, chat, run_id, head), headers)
        try:
            run = await self._answered(access, run_id)
        except Refusal as refusal:
            response = as_refusal(refusal)
            response.headers.update(headers)
            return response
        message = {"role": "assistant", "content": as_text(run.output)}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        body = {**head, "object": "chat.completion", "choices": choices, "usage": _usage(run)}
        return as_json(body, headers=headers)

    async def _answered(self, access: Access, run_id: str) -> Run:
        """Anything but a completed run is an error, so that no program takes it for an answer."""
        run = await access.stopped(run_id)
        if run.status == "waiting":
            reasons = " ".join(map(str, run.pending))
            raise Refusal(409, "WAITING", f'Run "{run_id}" is waiting for a person. {reasons}')
        if run.status != "completed":
            raise Refusal(502, run.error_code or "FAILED", f'Run "{run_id}" failed: {run.error}')
        return run

    async def _chunks(
        self, access: Access, chat: ChatRequest, run_id: str, head: dict[str, Any]
    ) -> AsyncIterator[str]:
        """Whose words are the answer is known only at the end, so until then they are reasoning."""

        def frame(**body: Any) -> str:
            return f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', **body})}\n\n"

        def delta(finish: str | None = None, **change: str) -> str:
            return frame(choices=[{"index": 0, "delta": change, "finish_reason": finish}])

        yield delta(role="assistant", content="")
        speaking = None
        try:
            async for stored in access.follow(run_id):
                if stored is None:
                    yield KEEP_ALIVE
                elif (event := json.loads(stored[1]))["type"].endswith("_chunk") and event["text"]:
                    gap = "\n\n" if speaking else ""
                    label = "" if event["turn"] == speaking else f"{gap}[{event['agent']}] "
                    speaking = event["turn"]
                    yield delta(reasoning_content=label + event["text"])
            run = await self._answered(access, run_id)
        except CoveyError as error:
            yield f"data: {bytes(as_refusal(error).body).decode()}\n\n"
            return
        yield delta(content=as_text(run.output))
        yield delta("stop")
        if (chat.stream_options or {}).get("include_usage"):
            yield frame(choices=[], usage=_usage(run))
        yield "data: [DONE]\n\n"


def _as_run(chat: ChatRequest, request: Request) -> RunRequest:
    for name, unusual in (
        ("n", chat.n not in (None, 1)),
        ("tool_choice", chat.tool_choice not in (None, "auto", "none")),
        ("response_format", (chat.response_format or {}).get("type", "text") != "text"),
    ):
        if unusual:
            raise UsageError(f"A group gives one answer in its own way. Leave out {name}.")
    if not chat.messages or chat.messages[-1].role != "user":
        raise UsageError('The last of the messages must have the role "user".')
    *earlier, last = chat.messages
    files = last.files
    if not (last.text.strip() or files):
        raise UsageError("The message is empty.")
    conversation = (chat.metadata or {}).get("conversation")
    if (header := request.headers.get("Covey-Conversation")) is not None:
        conversation = read_text(header.encode("latin-1"), "Covey-Conversation")
    said = [] if conversation else [(each.role, each.text) for each in earlier]
    if not conversation:  # the client sends them all again, and the latest are kept
        older = dict.fromkeys(f for each in earlier for f in each.files if f not in files)
        files = [*list(older)[max(0, len(older) + len(files) - MAX_FILES) :], *files]
    key = request.headers.get("Idempotency-Key")
    return RunRequest(
        message=as_one_message(said, last.text),
        run_id=f"chat-{digest(repr([chat.model, key]), 12)}" if key else None,
        conversation=conversation,
        files=files or None,
    )


def _usage(run: Run) -> dict[str, int]:
    used = run.total_usage
    return {
        "prompt_tokens": used.input_tokens,
        "completion_tokens": used.output_tokens,
        "total_tokens": used.tokens,
    }
