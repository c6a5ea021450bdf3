"""Putting together the tool calls in a chat completions stream.

OpenAI gives each call an index, sends its id and name once, and then pieces of its arguments.
Compatible servers leave out the index, give all calls one index or each piece its own, repeat the
id, the name or the arguments, and repeat the usage. So the fragments are held back here, and
pydantic-ai gets each call whole, and the usage once, at the stream's end.
"""

from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any

import msgspec


def _is_whole(arguments: str) -> bool:
    if not arguments.rstrip().endswith("}"):
        return False
    try:
        msgspec.json.decode(arguments.encode(errors="replace"), type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


class _Call:
    def __init__(self, first: Any) -> None:
        self.first = first
        self.id: str = first.id or ""
        self.name = ""
        self.pieces: list[str] = []

    def add(self, fragment: Any, name: str, piece: str) -> None:
        self.id = self.id or fragment.id or ""
        self.name = name if name.startswith(self.name) else self.name + name
        if piece:
            self.pieces.append(piece)
        for field, value in (fragment.model_extra or {}).items():  # such as a signature
            if value:
                setattr(self.first, field, value)

    @property
    def arguments(self) -> str:
        joined = "".join(self.pieces)
        if len(self.pieces) < 2 or _is_whole(joined):
            return joined
        *earlier, last = self.pieces
        repeats_all = last == "".join(earlier) or all(map(last.startswith, earlier))
        if repeats_all and _is_whole(last):
            return last
        # An empty object may stand in until the arguments come, or follow them.
        if self.pieces[0] == "{}":
            return joined[2:]
        return joined[:-2] if last == "{}" and _is_whole(joined[:-2]) else joined


class CallAssembler:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}

    def add(self, fragment: Any) -> None:
        name = getattr(fragment.function, "name", None) or ""
        piece = getattr(fragment.function, "arguments", None) or ""
        if not isinstance(piece, str):
            piece = msgspec.json.encode(piece).decode()
        call = self._continued_by(fragment, name, piece)
        if call is None:
            self._calls.append(call := _Call(fragment))
        self._by_index[fragment.index] = self._by_index[None] = call
        call.add(fragment, name, piece)

    def _continued_by(self, fragment: Any, name: str, piece: str) -> _Call | None:
        """The call that this is a further fragment of, or `None` if it begins one."""
        at_index = self._by_index.get(fragment.index)
        call = at_index
        if fragment.id and (at_index is None or at_index.id != fragment.id):
            call = next((each for each in reversed(self._calls) if each.id == fragment.id), None)
        if not name:
            latest = self._by_index.get(None)
            # The name may be yet to come, if the call before this one is complete.
            begins = fragment.id and latest is not None and _is_whole(latest.arguments)
            return call or at_index or (None if begins else latest)
        if call is None:
            return at_index if at_index is not None and not at_index.name else None
        if not call.name:
            return call
        if not call.pieces:
            # Parallel calls that share an id are told apart by their index.
            return call if call is at_index or (piece and name == call.name) else None
        if name != call.name:
            return None
        so_far = call.arguments
        is_open = not _is_whole(so_far) or (so_far == "{}" and call is at_index)
        return call if is_open or piece == so_far or (not piece and call is at_index) else None

    def whole_calls(self) -> list[Any]:
        """One fragment for each call, numbered in order."""
        calls = [call for call in self._calls if call.first.function or call.name]
        for index, call in enumerate(calls):
            fragment = call.first
            fragment.index, fragment.id = index, call.id or None
            fragment.function = _function(call.name or "_", call.arguments)
        return [call.first for call in calls]


def _function(name: str, arguments: str) -> Any:
    from openai.types.chat.chat_completion_chunk import ChoiceDeltaToolCallFunction

    return ChoiceDeltaToolCallFunction(name=name, arguments=arguments)


def _says_more(choice: Any) -> bool:
    """Whether anything is left of it, once its calls are taken out."""
    delta = choice.delta
    extras = (*(delta.model_extra or {}).values(), *(choice.model_extra or {}).values())
    return any((choice.finish_reason, choice.logprobs, delta.content, delta.refusal, *extras))


class NormalizedStream:
    """The chunks of one reply, in the form that OpenAI itself could have sent."""

    def __init__(self, chunks: AsyncIterable[Any], on_progress: Callable[[], None]) -> None:
        self._chunks = chunks
        self._on_progress = on_progress
        self.finish_reason: str | None = None

    async def __call__(self) -> AsyncIterator[Any]:
        calls, carrier, with_usage = CallAssembler(), None, None
        async for chunk in self._chunks:
            self._on_progress()
            if chunk.usage is not None:
                if not chunk.choices:
                    with_usage = chunk
                    continue
                with_usage = chunk.model_copy(update={"choices": []})
                chunk.usage = None
            if chunk.choices:
                choice = chunk.choices[0]
                self.finish_reason = choice.finish_reason or self.finish_reason
                if choice.delta is not None and choice.delta.tool_calls:
                    for fragment in choice.delta.tool_calls:
                        calls.add(fragment)
                    choice.delta.tool_calls, carrier = None, chunk
                    if not _says_more(choice):
                        continue
            yield chunk
        if carrier is not None:
            choice = carrier.choices[0]
            choice.delta = type(choice.delta)()
            choice.delta.tool_calls = calls.whole_calls()
            choice.finish_reason = None
            yield carrier
        if with_usage is not None:
            yield with_usage
