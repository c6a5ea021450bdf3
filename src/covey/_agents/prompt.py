"""Shaping a conversation so that the strictest server accepts it."""

from collections.abc import Sequence

from msgspec.structs import replace

from covey._runtime import Message, inline_text_files


def as_one_message(earlier: Sequence[tuple[str, str]], message: str) -> str:
    """For a reader that takes one text. `earlier` is pairs of who spoke and what was said."""
    said = [f"{who}: {text}" for who, text in earlier if text.strip()]
    return "\n\n".join(["So far:", *said, f"Now reply to: {message}"]) if said else message


def with_text_files(messages: Sequence[Message]) -> list[Message]:
    """With each text file in its message's text, where any model can read it."""
    return [inline_text_files(message) if message.files else message for message in messages]


def alternating(messages: Sequence[Message]) -> list[Message]:
    """No role twice running, no empty message, and an assistant's word after tool results."""
    shaped: list[Message] = []
    last_role = None
    for message in messages:
        if not (message.calls or message.text.strip() or message.files):
            message = replace(message, text="(nothing)")
        if last_role == message.role != "tool":
            last = shaped[-1]
            text = (
                f"{last.text}\n\n{message.text}"
                if last.text and message.text
                else last.text or message.text
            )
            shaped[-1] = replace(message, text=text, files=last.files + message.files)
            continue
        if last_role == "tool" and message.role == "user":
            shaped.append(Message("assistant", "(nothing)"))
        shaped.append(message)
        last_role = message.role
    return shaped
