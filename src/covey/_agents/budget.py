"""What an `Agent` sends of a conversation, kept within a budget of tokens and of messages.

Between two cuts, each request begins with the whole of the one before, so providers' caches hit. A
cut frees half of the room, so that cuts are rare.
"""

import bisect
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from covey._agents.prompt import with_text_files
from covey._agents.summary import Summarizer
from covey._runtime import (
    AnyTool,
    Context,
    LanguageModel,
    Limits,
    Message,
    as_text,
    shortened,
    tokens_in,
    without_files,
)

# Of a model's window, the share that a request may fill. The rest is for the reply, and for the
# error in covey's count.
_SHARE_OF_WINDOW = 0.8
# Of a request that was refused as too long, the share that the next may have.
_SHARE_OF_REFUSED = 0.75
# No model's window is smaller, so a budget below this is not remembered.
_SMALL = 1000
# Of any message, and of the one to answer, this much is shown or the request fails.
_LEAST_SHOWN, _LEAST_ANSWERED = 16, 250
_MESSAGE_TOKENS, _IMAGE_TOKENS, _PDF_BYTES_IN_A_TOKEN = 4, 1000, 100
_GONE = "[This result is no longer shown, to save room.]"
_REFUSED = "[The model refused this message, so it is not shown.]"


def size_of(message: Message) -> int:
    size = _MESSAGE_TOKENS + tokens_in(message.text)
    for call in message.calls:
        size += _MESSAGE_TOKENS + tokens_in(call.name + call.arguments)
    for file in message.files:
        is_image = file.media_type.startswith("image/")
        size += _IMAGE_TOKENS + (0 if is_image else file.size // _PDF_BYTES_IN_A_TOKEN)
    return size


def _total(messages: Iterable[Message]) -> int:
    return sum(map(size_of, messages))


class BudgetedMessages:
    """One turn's messages. Nothing is changed in place: what is left out is told by indexes.

    It acts only on what is recorded, so a replay makes the same cuts and asks for the same summary.
    """

    def __init__(self, ctx: Context, model: LanguageModel, summarizer: Summarizer | None) -> None:
        self._window = window = ctx.window
        self._limits = ctx.limits
        self._model = model
        self._summarizer = summarizer
        self._characters = 0.0
        self._earlier = self._readable(window.earlier) if window.earlier else []
        self._current = self._readable(window.current)
        # This turn's calls, results and corrections.
        self._steps: list[Message] = []
        # In `_earlier`: the first that is shown, and the first with its tool use and files.
        self._start = self._details_from = 0
        # In `_steps`: the first that is shown, and the first result that is.
        self._first_step = self._results_from = 0
        note: dict[str, Any] = window.note if isinstance(window.note, dict) else {}
        self._summary: str = note.get("summary", "")
        # The budget that a refusal has taught, and whether it holds for later turns too.
        self._learned: int | None = note.get("budgets", {}).get(model.name)
        self._remembered = self._learned
        self._budget: int | None = None
        self._instructions, self._fixed = "", 0
        self._tools: Sequence[AnyTool] = ()
        # What a single message may have is divided by this, when nothing else is left to go.
        self._shrink_factor = 1
        self._shows_files = True
        # Whether nothing has been left out, or put in the place of what was.
        self._is_whole = not self._summary
        self._sent: list[Message] = []

    def add(self, *messages: Message) -> None:
        self._steps += self._readable(messages)

    def _readable(self, messages: Sequence[Message]) -> list[Message]:
        """Every message comes in through here, and is measured."""
        if any(map(operator.attrgetter("files"), messages)):
            messages = with_text_files(messages)
        for message in messages:
            self._characters += math.inf if message.files else len(message.text)
        return list(messages)

    async def to_send(self, instructions: str, tools: Sequence[AnyTool]) -> list[Message]:
        """The messages for the next request, after a cut if one is due."""
        self._instructions, self._tools, self._shrink_factor = instructions, tools, 1
        self._budget = self._find_budget()
        if self._budget is not None:
            self._fixed = self._size_beside_messages()
        elif self._is_whole and len(self._earlier) <= self._room:
            self._sent = self._earlier + self._current + self._steps
            return self._sent
        messages = self._messages()
        is_too_many = not self._steps and len(self._earlier) > self._room
        if self._is_over(messages) or (is_too_many and len(self._history()) > self._room):
            await self._cut()
            messages = self._messages()
        self._sent = messages
        return messages

    def _find_budget(self) -> int | None:
        given = [self._limits.max_context_tokens, self._learned]
        # A short request fits any window, and the list of windows takes a second to load.
        if self._characters > _SMALL and (known := getattr(self._model, "context_window", None)):
            given.append(int(known * _SHARE_OF_WINDOW))
        return None if given == [None, None] else min(n for n in given if n is not None)

    def _size_beside_messages(self) -> int:
        described = (tokens_in(tool.description + as_text(tool.schema)) for tool in self._tools)
        return tokens_in(self._instructions) + sum(described)

    @property
    def _room(self) -> int:
        return self._window.max_messages - len(self._current) + 1

    def _is_over(self, messages: list[Message]) -> bool:
        return self._budget is not None and self._fixed + _total(messages) > self._budget

    def learn_from_overflow(self) -> None:
        """The last request was too long, so the next gets a smaller budget."""
        learned = int((self._size_beside_messages() + _total(self._sent)) * _SHARE_OF_REFUSED)
        self._learned = learned
        # A file's tokens are only a guess, so a request with one says little about the window.
        if learned >= _SMALL and not any(message.files for message in self._sent):
            self._remembered = learned
            self._keep()

    def leave_out_likely_causes(self) -> None:
        """The last request was refused. Drop whatever may have caused that, but the new message.

        That is the files of earlier messages and of results, and earlier messages that were refused
        themselves.
        """
        self._shows_files = self._is_whole = False
        for n, message in enumerate(self._earlier):
            if n and message.role == "user" and message.error_code == "MODEL_ERROR":
                if self._earlier[n - 1].role == "user" and not self._earlier[n - 1].failed:
                    self._earlier[n - 1] = Message("user", _REFUSED)

    # What is shown

    def _messages(self) -> list[Message]:
        messages = self._history() + self._bounded_current()
        if self._summary:
            heading = "[Summary of the earlier conversation]"
            messages.insert(0, Message("user", f"{heading}\n{self._summary}"))
        return messages + self._shown_steps() if self._steps else messages

    def _history(self) -> list[Message]:
        if not (split := max(self._start, self._details_from)):
            return self._bounded(self._earlier)
        older = self._earlier[self._start : split]
        bare = [without_files(m) if m.files else m for m in older if not m.is_tool_use]
        return self._bounded(bare + self._earlier[split:])

    def _shown_steps(self) -> list[Message]:
        return self._bounded(
            [
                replace(each, text=_GONE, files=())
                if each.role == "tool" and n < self._results_from and size_of(each) > _LEAST_SHOWN
                else each
                for n, each in enumerate(self._steps[self._first_step :], self._first_step)
            ]
        )

    def _bounded(self, messages: list[Message]) -> list[Message]:
        if not self._shows_files:
            messages = list(map(without_files, messages))
        if self._budget is None:
            return messages
        # A result that took much of the budget would force a cut at every message. But a limit
        # that the user has chosen is honoured as far as it can be.
        chosen = self._limits.max_result_tokens != Limits.max_result_tokens
        result, other = self._budget // (2 if chosen else 8), self._budget // 2
        return [self._short(m, result if m.role == "tool" else other) for m in messages]

    def _bounded_current(self) -> list[Message]:
        if self._budget is None:
            return self._current
        room = self._budget * 7 // 8 - self._fixed
        if self._shrink_factor == 1 and _total(self._current) <= room:
            return self._current
        most = max(room // len(self._current), _LEAST_ANSWERED * self._shrink_factor)
        return [self._short(each, most) for each in self._current]

    def _short(self, message: Message, most: int) -> Message:
        text = shortened(message.text, max(most // self._shrink_factor, _LEAST_SHOWN))
        return message if text is message.text else replace(message, text=text)

    # Cutting

    async def _cut(self) -> None:
        """Old tool results give way first, then old turns, and at last what is new is shortened."""
        earlier, start, self._is_whole = self._earlier, self._start, False
        turns = [n for n in range(start + 1, len(earlier)) if _begins_a_turn(earlier, n)]
        last_turn = turns[-1] if turns else start
        replies = [n for n, each in enumerate(self._steps) if each.role == "assistant"]
        latest = replies[-1] if replies else 0
        is_half_free = self._test_for_room(latest, 0.5)
        fits = self._test_for_room(latest, 1)

        self._details_from = max(self._details_from, last_turn)
        if not is_half_free():
            self._details_from = len(earlier)
        for index in replies:
            if not is_half_free():
                self._results_from = max(self._results_from, index)

        def is_enough(index: int) -> bool:
            self._start = index
            return is_half_free()

        starts = [start, *turns]
        self._start = starts[bisect.bisect_left(starts[:-1], True, key=is_enough)]
        if not fits():
            self._start = len(earlier)
        if self._summarizer is not None and self._start > start:
            gone = earlier[start : self._start]
            self._summary = await self._summarizer.extend(self._summary, gone, self._budget)
        self._keep()

        for index in replies:
            if self._is_over(self._messages()):
                self._first_step = max(self._first_step, index)
        if self._budget is not None:
            self._summary = shortened(self._summary, max(self._budget // 4, _LEAST_SHOWN))
            while self._is_over(self._messages()) and self._shrink_factor < self._budget:
                self._shrink_factor *= 2

    def _test_for_room(self, latest: int, share: float) -> Callable[[], bool]:
        """Whether the old messages take no more than this share of the room that is left them."""

        def has_room() -> bool:
            history = self._history()
            if len(history) > self._room * share:
                return False
            if self._budget is None:
                return True
            steps, split = self._shown_steps(), max(0, latest - self._first_step)
            new = self._fixed + _total(self._bounded_current()) + _total(steps[split:])
            summary = self._budget // 8 if self._summarizer else 0
            return _total(history) + _total(steps[:split]) <= (self._budget - new - summary) * share

        return has_room

    def _keep(self) -> None:
        note: dict[str, Any] = {"summary": self._summary} if self._summary else {}
        if self._remembered is not None:
            note["budgets"] = {self._model.name: self._remembered}
        self._window.cut(self._start, details_from=self._details_from, note=note or None)


def _begins_a_turn(messages: Sequence[Message], index: int) -> bool:
    """A note stays with the message that it is about."""
    return messages[index].role == "user" and not messages[index].failed
