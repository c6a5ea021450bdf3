"""A stand-in for a language model that says what its script says."""

import asyncio
import copy
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from covey._errors import UsageError, require_number
from covey._runtime import (
    ANY,
    Message,
    ModelError,
    ModelReply,
    ModelRequest,
    OnChunk,
    ToolRequest,
    Usage,
    as_text,
)
from covey._stored_names import stored_as


def call(tool: str, /, **arguments: Any) -> ToolRequest:
    """A scripted reply that calls a tool.

    Args:
        tool: The tool's name.
        **arguments: Its arguments.

    Returns:
        An item for a `ScriptedModel`'s script.
    """
    return ToolRequest(tool, as_text(ANY.dump(arguments)))


@stored_as("ScriptedModel")
class ScriptedModel:
    """Not a language model: it gives the replies that it was handed.

    A reply is text, a `call(...)`, a list of calls and text, a `ModelError` to raise, a whole
    `ModelReply`, or any other value as structured output. Tokens are counted as four characters
    each.

    Args:
        script: A list of replies, which each agent starts afresh in each run, or a function from
            the `ModelRequest` to a reply.
        delay: The seconds that each reply takes. It is then streamed word by word.
        name: Its name in the record is "scripted:" and this.

    Raises:
        UsageError: `script` is a lone text, or `delay` is negative.

    Examples:
        >>> model = ScriptedModel([call("refund", charge_id="ch_1"), "It is refunded."])
    """

    def __init__(
        self,
        script: Sequence[Any] | Callable[[ModelRequest], Any],
        *,
        delay: float = 0,
        name: str = "model",
    ) -> None:
        if isinstance(script, str):
            raise UsageError(f'A script is a list of replies. Write ["{script}"].')
        require_number("delay", delay)
        self.name = f"scripted:{name}"
        self._script = script
        self._delay = delay

    def __repr__(self) -> str:
        return f"<ScriptedModel {self.name}>"

    async def complete(self, request: ModelRequest, on_chunk: OnChunk) -> ModelReply:
        """Give the script's reply to a request.

        Args:
            request: Its `index` says which reply of a list is due.
            on_chunk: Gets the text.

        Returns:
            The reply, with estimated usage.

        Raises:
            ModelError: The script says so, or has no more replies.
        """
        if callable(self._script):
            reply = self._script(request)
            if inspect.isawaitable(reply):
                reply = await reply
        elif request.index < len(self._script):
            reply = self._script[request.index]
        else:
            count = len(self._script)
            raise ModelError(f"the script has only {count} replies, and all are used", status=400)
        if isinstance(reply, ModelError):
            await asyncio.sleep(self._delay)
            raise copy.copy(reply)  # a script is used again, and an error keeps its traceback
        if isinstance(reply, ModelReply):
            on_chunk(reply.message.text, False)
            return reply
        message = as_message(reply)
        pieces = re.findall(r"\s*\S+\s*", message.text) if self._delay else None
        for piece in pieces or [message.text]:
            await asyncio.sleep(self._delay / len(pieces or [piece]))
            on_chunk(piece, False)
        return ModelReply(message, estimate_usage(request, message))


def is_a_function(model: ScriptedModel) -> bool:
    """Whether its script sees each request, and so can answer an error by itself."""
    return callable(model._script)  # noqa: SLF001


def as_message(reply: Any) -> Message:
    parts = reply if isinstance(reply, list | tuple) else [reply]
    calls = tuple(part for part in parts if isinstance(part, ToolRequest))
    if not calls:
        return Message("assistant", as_text(ANY.dump(reply)))
    text = " ".join(part for part in parts if isinstance(part, str))
    return Message("assistant", text, calls=calls)


def estimate_usage(request: ModelRequest, reply: Message) -> Usage:
    read, written = len(request.instructions), len(reply.text)
    for message in request.messages:
        read += len(message.text)
    for each in reply.calls:
        written += len(each.arguments)
    return Usage(0, 1, (read + 3) // 4, (written + 3) // 4)
