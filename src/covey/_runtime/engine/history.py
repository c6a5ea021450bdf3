"""What each member is shown of a conversation, and what each turn adds to it.

All members share the user's messages and the replies that the pattern asked for. An agent's tool
calls, and what other members asked of it, are its own.
"""

from covey._errors import UsageError
from covey._runtime.definitions.codec import as_text
from covey._runtime.definitions.messages import Message, Passage
from covey._runtime.definitions.turn import TurnInfo
from covey._runtime.engine.turn import Turn
from covey._runtime.journal.entries import Answered
from covey._runtime.storage.operations import AppendHistory


def view(turn: TurnInfo) -> list[Message]:
    """What came before the turn's own message, as its member sees it."""
    if turn.run.history is None:
        raise UsageError("The history is too large for Temporal to carry to a tool.")
    name, original = turn.actor, turn.group_message
    room = turn.agent.max_messages or turn.limits.max_messages
    seen = turn.options.seen[-room:]
    current = [_as_seen_by(name, Message("assistant", r.text, r.agent)) for r in seen]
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


def prompt_messages(turn: TurnInfo) -> list[Message]:
    """The history and then the turn's message, with other agents' words attributed in the text."""
    messages, seen = view(turn), turn.options.seen
    if seen and turn.message == turn.group_message:
        messages.append(Message("user", "It is your turn to reply."))
    elif not (seen and turn.message == seen[-1].text and messages[-1].role == "user"):
        messages.append(Message("user", turn.message, turn.asker if turn.asked_by_member else None))
    return [
        Message("user", f"[{each.agent}] {each.text}")
        if each.role == "user" and each.agent
        else each
        for each in messages
    ]


def _as_seen_by(name: str, message: Message) -> Message:
    if message.role == "assistant" and message.agent != name:
        return Message("user", message.text, message.agent)
    return message


def after_turn(turn: Turn, answered: Answered) -> AppendHistory | None:
    info = turn.info
    if answered.event.status != "ok":
        return None
    reply = Message("assistant", as_text(answered.event.payload["output"]), info.actor)
    if answered.event.kind == "agent_result" and len(info.lineage) == 1:
        passages = [Passage(turn.transcript, info.actor)] if turn.transcript else []
        return _append(turn, [*passages, Passage((reply,))])
    asked = Message("user", info.message, info.asker)
    opening = () if info.message == info.run.message else (asked,)
    return _append(turn, [Passage((*opening, *turn.transcript, reply), info.actor)])


def after_run(root: Turn, output: str | None, side_effects: list[str]) -> AppendHistory | None:
    """The group's own last word: an answer that no member gave, or what a failed run had done."""
    if output is None and not side_effects:
        return None
    text = output or f"The run failed, but these calls were made: {'; '.join(side_effects)}"
    return _append(root, [Passage((Message("assistant", text, root.info.actor),))])


def _append(turn: Turn, passages: list[Passage]) -> AppendHistory:
    run, info = turn.run, turn.run.info
    if not run.message_in_history:
        run.message_in_history = True
        passages = [Passage((Message("user", info.message),)), *passages]
    return AppendHistory(info.group.name, info.conversation or "", info.id, passages)
