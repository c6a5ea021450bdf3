"""What each member is shown of a conversation, and what each turn adds to it.

All members share the user's messages and the replies that the pattern asked for. An agent's tool
calls, and what other members asked of it, are its own.
"""

from covey._runtime.codec import as_text
from covey._runtime.entries import Answered
from covey._runtime.messages import Message
from covey._runtime.shared import AppendHistory, Passage
from covey._runtime.turn import Turn


def window(turn: Turn) -> int:
    return turn.agent._max_messages or turn.scene.limits.max_messages


def view(turn: Turn) -> list[Message]:
    """What came before the turn's own message, as its member sees it."""
    name, original = turn.actor, turn.scene.message
    room = window(turn)
    current = [_as_seen_by(name, Message("assistant", r.text, r.agent)) for r in turn.seen]
    if current or original not in turn.message:
        current = [Message("user", original), *current[max(0, len(current) - room + 1) :]]
    earlier = [
        _as_seen_by(name, message)
        for passage in turn.run.history
        if passage.private_to in (None, name)
        for message in passage.messages
    ]
    start = max(0, len(earlier) - (room - len(current)))
    # Starting on a user's message keeps every tool call together with its result.
    while start < len(earlier) and earlier[start].role != "user":
        start += 1
    return earlier[start:] + current


def _as_seen_by(name: str, message: Message) -> Message:
    if message.role == "assistant" and message.agent != name:
        return Message("user", message.text, message.agent)
    return message


def after_turn(turn: Turn, answered: Answered) -> AppendHistory | None:
    if answered.event.status != "ok" or turn.parent is None:
        return None
    reply = Message("assistant", as_text(answered.event.payload["output"]), turn.actor)
    if answered.event.kind == "agent_result" and turn.parent.parent is None:
        passages = [Passage(tuple(turn.work), turn.actor)] if turn.work else []
        return _append(turn, [*passages, Passage((reply,))])
    asked = Message("user", turn.message, turn.parent.actor)
    opening = () if turn.message == turn.run.record.opening.message else (asked,)
    return _append(turn, [Passage((*opening, *turn.work, reply), turn.actor)])


def after_run(root: Turn, output: str | None, side_effects: list[str]) -> AppendHistory | None:
    """The group's own last word: an answer that no member gave, or what a failed run had done."""
    if output is None and not side_effects:
        return None
    text = output or f"The run failed, but these calls were made: {'; '.join(side_effects)}"
    return _append(root, [Passage((Message("assistant", text, root.actor),))])


def _append(turn: Turn, passages: list[Passage]) -> AppendHistory:
    run = turn.run
    if not run.message_in_history:
        run.message_in_history = True
        passages = [Passage((Message("user", run.record.opening.message),)), *passages]
    return AppendHistory(run.team.name, run.record.conversation or "", run.record.id, passages)
