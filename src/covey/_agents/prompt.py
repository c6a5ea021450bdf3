"""Shaping a conversation so that the strictest server accepts it."""

from collections.abc import Sequence

from msgspec.structs import replace

from covey._runtime.context import Context
from covey._runtime.messages import Message


def opening_messages(ctx: Context, message: str) -> list[Message]:
    """The history and then the turn's message, with other agents' words attributed."""
    turn = ctx._turn
    messages = ctx.history
    if turn.seen and message == ctx.message:
        messages.append(Message("user", "It is your turn to reply."))
    elif not (turn.seen and message == turn.seen[-1].text and messages[-1].role == "user"):
        asker = turn.parent
        by_member = asker is not None and asker.scene.turn is not asker
        messages.append(Message("user", message, asker.actor if asker and by_member else None))
    return [
        Message("user", f"[{each.agent}] {each.text}")
        if each.role == "user" and each.agent
        else each
        for each in messages
    ]


def as_one_message(earlier: Sequence[tuple[str, str]], message: str) -> str:
    """For a reader that takes one text. `earlier` is pairs of who spoke and what was said."""
    said = [f"{who}: {text}" for who, text in earlier if text.strip()]
    return "\n\n".join(["So far:", *said, f"Now reply to: {message}"]) if said else message


def alternating(messages: Sequence[Message]) -> list[Message]:
    """No role twice running, no empty message, and an assistant's word after tool results."""
    shaped: list[Message] = []
    for message in messages:
        if not message.text.strip() and not message.calls:
            message = replace(message, text="(nothing)")
        last = shaped[-1] if shaped else None
        if last is not None and last.role == message.role != "tool":
            text = "\n\n".join(filter(None, [last.text, message.text]))
            shaped[-1] = replace(message, text=text)
            continue
        if last is not None and last.role == "tool" and message.role == "user":
            shaped.append(Message("assistant", "(nothing)"))
        shaped.append(message)
    return shaped
