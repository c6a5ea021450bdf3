"""What each member is shown of a conversation.

All members share the user's messages and the group's answers. An agent's tool calls, and what other
members asked of it, are its own.
"""

import bisect
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from covey._errors import UsageError, require_number
from covey._runtime.definitions.codec import ANY, TypeMismatch
from covey._runtime.definitions.group import GroupSpec
from covey._runtime.definitions.messages import Cut, Message
from covey._runtime.definitions.turn import TurnInfo
from covey._runtime.engine.turn import Turn

# A message this long that stands inside another is a quotation, and no coincidence.
_SURELY_QUOTED = 200
_NO_CUT = Cut()


class HistoryWindow:
    """`ctx.window`: the conversation, for a member that cuts it by itself, as `Agent` does.

    `ctx.messages` moves on with every message, so no provider can cache it. This stays as it is,
    and grows, until the member cuts it.

    Attributes:
        earlier: The history since the member's last cut, oldest first.
        current: The message to answer now. The two together are ready for `complete`.
        max_messages: How many messages of history it is meant to use.
        note: What it kept with its last cut, or `None`.
    """

    def __init__(self, turn: Turn) -> None:
        info = turn.info
        self._turn = turn
        self._cut = cut = _latest_cut(info)
        earlier, self._numbers = _earlier(info, cut)
        self.earlier = earlier and _attributed(earlier)
        self.current = _attributed(_with_message(info, _so_far(info)))
        self.max_messages = _room(info)
        self.note: Any = cut.note and ANY.load(cut.note)

    def cut(self, start: int, *, details_from: int = 0, note: Any = None) -> None:
        """Leave out the oldest part of `earlier`, from the conversation's next message on.

        The history itself stays whole. The cut is kept only if this turn answers.

        Args:
            start: The index of the first message to keep, which should be a user's.
            details_from: The index before which tool calls, their results and files are left out.
            note: Plain data to get back as `note`, such as a summary.

        Raises:
            UsageError: An index is wrong, or `note` cannot be stored as JSON.
        """
        require_number("start", start, whole=True)
        require_number("details_from", details_from, whole=True)
        try:
            note = ANY.dump(note)
        except TypeMismatch as error:
            raise UsageError(f"The note cannot be stored: {error}") from None
        old, numbers = self._cut, self._numbers

        def number_at(index: int) -> int:
            if index == 0 or not numbers:
                return 0
            return numbers[index] if index < len(numbers) else numbers[-1] + 1

        self._turn.cut = Cut(
            max(old.start, number_at(start)), max(old.details_from, number_at(details_from)), note
        )


def view(turn: TurnInfo) -> list[Message]:
    """What came before the turn's own message, within `max_messages`. Tool use gives way first."""
    current, (earlier, _) = _so_far(turn), _earlier(turn, _NO_CUT)
    room = _room(turn) - len(current)
    if len(earlier) > room:
        # Whole exchanges go, from the oldest, which keeps every call together with its result.
        uses = [n for n, message in enumerate(earlier) if message.is_tool_use]
        until = uses[min(len(earlier) - room, len(uses)) - 1] + 1 if uses else 0
        while until < len(earlier) and earlier[until].role == "tool":
            until += 1
        gone = set(uses[: bisect.bisect_left(uses, until)])
        earlier = [message for n, message in enumerate(earlier) if n not in gone]
    start = max(0, len(earlier) - room)
    while start < len(earlier) and earlier[start].role != "user":
        start += 1
    return earlier[start:] + current


def prompt_messages(turn: TurnInfo) -> list[Message]:
    """The history and then the turn's message."""
    return _attributed(_with_message(turn, view(turn)))


def _room(turn: TurnInfo) -> int:
    return turn.agent.max_messages or turn.limits.max_messages


def _latest_cut(turn: TurnInfo) -> Cut:
    for passage in () if turn.private else turn.run.history or ():
        if passage.cut is None:  # cuts come first
            break
        if passage.private_to == turn.actor:
            return passage.cut
    return _NO_CUT


def _earlier(turn: TurnInfo, cut: Cut) -> tuple[list[Message], list[int]]:
    """The earlier runs' messages from a user's onwards, and the number of each one's passage."""
    if turn.run.history is None:
        raise UsageError("The history is too large for Temporal to carry to a tool.")
    messages: list[Message] = []
    numbers: list[int] = []
    actor, start, details_from = turn.actor, cut.start, cut.details_from
    for passage in () if turn.private else turn.run.history:
        number, owner = passage.number, passage.private_to
        if number < start or (owner is not None and owner != actor) or passage.kind == "joined":
            continue
        for message in passage.messages:
            if owner is not None and number < details_from and message.is_tool_use:
                continue
            if message.files and number < details_from:
                message = without_files(message)
            if message.role == "assistant" and message.agent != actor:
                if (own := _same_reply(turn, message, messages)) is None:
                    message = replace(message, role="user")
                else:
                    message = messages.pop(own)
                    del numbers[own]
            if messages or message.role == "user":
                messages.append(message)
                numbers.append(number)
    return messages, numbers


def _same_reply(turn: TurnInfo, answer: Message, before: Sequence[Message]) -> int | None:
    """If this is the answer of a group that the member is in: where it gave that reply itself."""
    speaker = turn.run.group.everyone.get(answer.agent or "")
    if isinstance(speaker, GroupSpec) and turn.agent.name in speaker.everyone:
        for index in reversed(range(len(before))):
            if (each := before[index]).role == "user" and each.agent is None:
                break
            if each.role == "assistant" and each.text == answer.text and not each.calls:
                return index
    return None


def without_files(message: Message) -> Message:
    """With a line in the place of each file."""
    if not message.files:
        return message
    lines = (f"[Attached, and not shown here: {file}]" for file in message.files)
    return replace(message, text="\n".join([message.text, *lines]).lstrip(), files=())


def _so_far(turn: TurnInfo) -> list[Message]:
    """What this run has had before the turn: the group's message, and the answers to show it."""
    room, original = _room(turn), turn.group_message
    seen = [
        Message("assistant" if each.agent == turn.actor else "user", each.text, each.agent)
        for each in turn.options.seen[-room:]
    ]
    if not seen and _has_group_message(turn):
        return []
    return [Message("user", original, files=turn.files), *seen[max(0, len(seen) - room + 1) :]]


def _has_group_message(turn: TurnInfo) -> bool:
    original = turn.group_message
    return original == turn.message or (
        len(original) >= _SURELY_QUOTED and original in turn.message
    )


def _with_message(turn: TurnInfo, messages: list[Message]) -> list[Message]:
    seen = turn.options.seen
    if seen and turn.message == turn.group_message:
        messages.append(Message("user", "It is your turn to reply."))
    elif not (seen and turn.message == seen[-1].text and messages[-1].role == "user"):
        files = turn.files if not seen and _has_group_message(turn) else ()
        asker = turn.asker if turn.asked_by_member else None
        messages.append(Message("user", turn.message, asker, files=files))
    if added := turn.options.files:
        files = tuple(dict.fromkeys(messages[-1].files + added))
        messages[-1] = replace(messages[-1], files=files)
    return messages


def _attributed(messages: Sequence[Message]) -> list[Message]:
    """Providers know only the user and the assistant, so other agents are named in the text."""
    return [_with_name(each) if each.role == "user" and each.agent else each for each in messages]


def _with_name(message: Message) -> Message:
    text = f"[{message.agent}] {message.text}"
    if message.failed or message.files:
        return replace(message, text=text, agent=None)
    return Message("user", text)
