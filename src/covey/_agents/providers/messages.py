"""covey's messages as pydantic-ai's, and back.

A `Message` holds its text, reasoning and calls apart. Providers want them back as they were
written, so its `provider_data` keeps who wrote it, and under "parts", their order:

    ["text", length, fields]   the next so many characters of the text
    ["reasoning"], ["call"]    the next of those
    ["other", part]            a part that covey has no use for, whole
"""

import functools
import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pydantic
import pydantic_core
from pydantic_ai import messages as wire
from pydantic_ai.models import Model

from covey._agents.prompt import with_text_files
from covey._runtime import File, Message, Reasoning, ToolRequest, as_text

_PART_FIELDS = ("id", "signature", "provider_name", "provider_details")
_ORIGIN_FIELDS = (
    *("provider_name", "provider_url", "canonical_system", "model_name", "provider_response_id"),
)
# Details of a reply that no later request depends on.
_DISCARDED_DETAILS = (
    "timestamp",
    "finish_reason",
    "logprobs",
    "cost",
    "service_tier",
    "moderation",
)
# The strictest rule among the providers.
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


def from_wire(response: wire.ModelResponse) -> Message:
    texts, calls, thoughts = [], [], []
    order: list[list[Any]] = []
    for part in response.parts:
        if isinstance(part, wire.TextPart):
            texts.append(text := _whole(part.content))
            order.append(["text", len(text), _fields(part, _PART_FIELDS)])
        elif isinstance(part, wire.ThinkingPart):
            thoughts.append(Reasoning(_whole(part.content), _fields(part, _PART_FIELDS) or None))
            order.append(["reasoning"])
        elif isinstance(part, wire.ToolCallPart):
            arguments, data = _whole(as_text(part.args)), _fields(part, _PART_FIELDS) or None
            arguments = arguments if arguments.strip() not in ("", "null") else "{}"
            calls.append(ToolRequest(part.tool_name, arguments, part.tool_call_id, data))
            order.append(["call"])
        else:
            order.append(["other", _parts().dump_python([part], mode="json")[0]])
    data = {**_fields(response, _ORIGIN_FIELDS), "parts": order}
    details = response.provider_details or {}
    if lasting := {name: each for name, each in details.items() if name not in _DISCARDED_DETAILS}:
        data["provider_details"] = _plain(lasting)
    return Message(
        "assistant",
        "".join(texts),
        calls=tuple(calls),
        reasoning=tuple(thoughts),
        provider_data=data,
    )


def _fields(owner: object, names: Sequence[str]) -> dict[str, Any]:
    return {name: _plain(value) for name in names if (value := getattr(owner, name, None))}


def _plain(value: Any) -> Any:
    if type(value) is str:
        return value
    return pydantic_core.to_jsonable_python(value, bytes_mode="base64", serialize_unknown=True)


@functools.cache
def _parts() -> pydantic.TypeAdapter[list[wire.ModelResponsePart]]:
    config = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    return pydantic.TypeAdapter(list[wire.ModelResponsePart], config=config)


def _whole(text: str) -> str:
    """Join the halves of characters that a stream split between two chunks."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def to_wire(
    messages: Sequence[Message], instructions: str, model: Model
) -> list[wire.ModelMessage]:
    sent: list[wire.ModelMessage] = []
    ids, unsent = _CallIds(), list[wire.ModelRequestPart]()

    def send() -> None:
        if unsent:
            sent.append(wire.ModelRequest(unsent.copy(), instructions=instructions or None))
            unsent.clear()

    for message in with_text_files(messages):
        text = message.text if message.text.strip() else "(nothing)"
        if message.role == "assistant":
            send()
            sent.append(_response(message, model, ids))
        elif message.role == "tool":
            text = f"Error: {text}" if message.failed else text
            call_id = ids.of_result(message.call_id or "")
            content = _with_files(text, message.files)
            unsent.append(wire.ToolReturnPart(message.tool or "", content, call_id))
        else:
            unsent.append(wire.UserPromptPart(_with_files(text, message.files)))
    send()
    return sent


def _with_files(text: str, files: Sequence[File]) -> Any:
    return (
        [text, *(wire.BinaryContent(f.data, media_type=f.media_type) for f in files)]
        if files
        else text
    )


class _CallIds:
    """Ids that are legal at any provider, and unique in the request.

    The same conversation always gets the same ones, so a provider's cache of it stays valid.
    """

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._latest: dict[str, str] = {}

    def of_call(self, given: str, *, is_own: bool) -> str:
        """A model gets its own ids back whatever they look like: some read meaning into them."""
        sent = given
        if given in self._used or not ((is_own and given) or _CALL_ID.fullmatch(given)):
            sent = hashlib.sha256(f"{len(self._used)} {given}".encode()).hexdigest()[:9]
        self._used.add(sent)
        self._latest[given] = sent
        return sent

    def of_result(self, given: str) -> str:
        return self._latest.get(given, given)


def _response(message: Message, model: Model, ids: _CallIds) -> wire.ModelResponse:
    data = message.provider_data or {}
    origin = {name: data[name] for name in (*_ORIGIN_FIELDS, "provider_details") if name in data}
    # The first release kept no origin, and took every message to be this provider's.
    origin.setdefault("provider_name", model.system)
    url = origin.get("provider_url", "").rstrip("/")
    is_own = origin["provider_name"] == model.system and url == (model.base_url or "").rstrip("/")
    parts = list(_parts_in_order(message, data.get("parts", ()), ids, model.system, is_own))
    if all(isinstance(part, wire.ThinkingPart) for part in parts):
        parts = [wire.TextPart("(nothing)")]  # reasoning that led to nothing is refused back
    return wire.ModelResponse(parts, **origin)


def _parts_in_order(
    message: Message, order: Sequence[Sequence[Any]], ids: _CallIds, system: str, is_own: bool
) -> Iterator[wire.ModelResponsePart]:
    """An agent may have changed the message, so `order` is followed only as far as it fits."""
    text, thoughts, calls = message.text, list(message.reasoning), list(message.calls)
    kinds = [entry[0] for entry in order]
    written = sum(entry[1] for entry in order if entry[0] == "text")
    # An item's id is refused without the reasoning that came before it.
    is_whole = kinds.count("reasoning") == len(thoughts) and bool(order or thoughts)
    if written != len(text) or kinds.count("reasoning") != len(thoughts):
        order = [*[["reasoning"]] * len(thoughts), ["text", len(text), {}]]
        kinds, is_whole = [], bool(thoughts)
    for kind, *details in (*order, *[["call"]] * (len(calls) - kinds.count("call"))):
        if kind == "reasoning":
            thought = thoughts.pop(0)
            yield wire.ThinkingPart(thought.text, **(thought.provider_data or {}))
        elif kind == "text":
            length, fields = details
            piece, text = text[:length], text[length:]
            # Anthropic refuses blank text. But OpenAI wants each item back, Gemini each signature.
            is_owed = "id" in fields or "thought_signature" in fields.get("provider_details", ())
            if piece.strip() or (is_owed and fields.get("provider_name") == system):
                yield wire.TextPart(piece, **fields)
        elif kind == "call" and calls:
            call = calls.pop(0)
            fields = {k: v for k, v in (call.provider_data or {}).items() if is_whole or k != "id"}
            call_id = ids.of_call(call.id, is_own=is_own)
            yield wire.ToolCallPart(call.name, call.arguments, call_id, **fields)
        elif kind == "other":
            yield from _parts().validate_json(pydantic_core.to_json(details))
