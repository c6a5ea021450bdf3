"""What a run adds to its conversation's history, and when.

The message goes in as the run begins, or as soon as input guardrails have passed it. A turn adds
what only its member sees. Replies wait for the run's end: only then is it known what was told.
"""

from typing import Any, Literal

from msgspec.structs import replace

from covey._runtime.definitions.codec import as_text
from covey._runtime.definitions.messages import Message, Passage
from covey._runtime.definitions.result import Pending, Response, Revised
from covey._runtime.engine.run_state import RunState
from covey._runtime.engine.turn import Turn
from covey._runtime.journal import notes
from covey._runtime.journal.effects import spell
from covey._runtime.journal.entries import Answered, Noted
from covey._runtime.storage.operations import AppendHistory, ReviseMessage


async def admit_message(root: Turn) -> None:
    """Input guardrails have passed the message. From now on, the store has only what they left."""
    run, message = root.run, root.info.message
    start = run.journal.events["start"]
    if start.payload["message"] != message:
        run.recorder.add(Noted("start", replace(start, payload={"message": message})))
    run.is_unchecked = False
    if run.record.opening.unchecked:
        revised = replace(run.record, opening=run.record.opening.revised(message))
        run.record = revised
        if revised.conversation is not None:
            await run.recorder.commit(_append(run, []))
        await run.recorder.commit(ReviseMessage(revised.id, message))


def after_turn(turn: Turn, answered: Answered) -> AppendHistory | None:
    info, run = turn.info, turn.run
    if answered.event.status != "ok" or info.private:
        return None
    reply = Message("assistant", as_text(answered.event.payload["output"]), info.actor)
    own = turn.transcript
    if _is_first_release(run) and _is_for_the_customer(turn, answered):
        return _append(run, [*([Passage(own, info.actor)] if own else []), Passage((reply,))])
    if turn.withheld and not info.asked_by_member:  # its words beside its calls are drafts too
        own = tuple(replace(each, text="") if each.calls else each for each in own)
    elif not _is_for_the_customer(turn, answered):
        is_repeat = info.message == info.run.message and not turn.withheld
        own = (*(() if is_repeat else (Message("user", info.message, info.asker),)), *own, reply)
    passages = [Passage(own, info.actor)] if own else []
    if turn.cut is not None:
        passages.append(Passage((), info.actor, "cut", cut=turn.cut))
    return _append(run, passages) if passages else None


def _is_for_the_customer(turn: Turn, answered: Answered) -> bool:
    return answered.event.kind == "agent_result" and len(turn.info.lineage) == 1


def while_waiting(run: RunState, pending: tuple[Pending, ...]) -> AppendHistory | None:
    if run.is_unchecked or _is_first_release(run):
        return None
    code = "CANCELLED" if run.recorder.is_cancelled else "WAITING"
    return _append(run, [notes.stopped(run.record, run.journal, code, pending)])


def after_run(root: Turn, answer: Any, payload: dict[str, Any]) -> AppendHistory | None:
    """What the customer was told, or else what became of their message."""
    run = root.run
    if run.is_unchecked:
        return None
    if _is_first_release(run):
        return _after_run_of_first_release(root, answer, payload)
    if payload["status"] != "ok":
        return _append(run, [notes.stopped(run.record, run.journal, payload["code"])])
    passages = _told(root, answer, as_text(payload["output"]))
    if run.journal.effects.by_key and (note := notes.of_failed_turns(run.record, run.journal)):
        passages.insert(0, note)
    return _append(run, passages)


def _told(root: Turn, answer: Any, text: str) -> list[Passage]:
    """The answer, after the replies that led to it. An answer in other words withholds those."""
    if isinstance(answer, Response) and len(root.run.answers) == 1:  # as in most runs
        if answer.event_id in root.run.answers:
            return [Passage((Message("assistant", text, answer.agent),))]
    replies = {
        event.event_id: Message("assistant", as_text(event.payload["output"]), event.actor_id)
        for event in root.run.journal.events.values()
        if event.kind == "agent_result"
        and event.target_agent_id == root.info.actor
        and event.payload["status"] == "ok"
        and "withheld" not in event.payload
    }
    author = root.info.actor
    kind: Literal["joined"] | None = None
    if isinstance(answer, Response | Revised):
        author = answer.agent or author
        replies.pop(answer.event_id if isinstance(answer, Response) else "", None)
    elif same := next((key for key in reversed(replies) if replies[key].text == text), None):
        author = replies.pop(same).agent or author
    elif replies and _is_made_of(text, list(replies.values())):
        kind = "joined"
    else:
        replies = {}
    told = Passage((Message("assistant", text, author),), None, kind)
    return [*(Passage((reply,), None, "aside") for reply in replies.values()), told]


def _is_made_of(text: str, replies: list[Message]) -> bool:
    """Whether it has every reply, and beside them only their authors' names and punctuation."""
    for reply in sorted(replies, key=lambda each: -len(each.text)):
        if reply.text not in text:
            return False
        text = text.replace(reply.text, "", 1)
    for reply in replies:
        text = text.replace(reply.agent or "", "", 1)
    return not any(map(str.isalnum, text))


def _append(run: RunState, passages: list[Passage]) -> AppendHistory:
    record = run.record
    if run.fork is not None:
        passages = []
    elif not run.message_in_history:
        run.message_in_history = True
        passages = [record.opening.as_passage(), *passages]
    return AppendHistory(record.group, record.conversation or "", record.id, passages)


# A run that the first release began has stored each reply as it came, and goes on so. Temporal
# replays such a run's writes, and they must be the same.


def _is_first_release(run: RunState) -> bool:
    return run.record.opening.version == 1 and not run.info.group.output_guardrails


def _after_run_of_first_release(
    root: Turn, answer: Any, payload: dict[str, Any]
) -> AppendHistory | None:
    run = root.run
    if payload["status"] == "ok":
        text = as_text(payload["output"])
        replies = [as_text(each.event.payload["output"]) for each in run.answers.values()]
        if isinstance(answer, Response) or (replies and all(reply in text for reply in replies)):
            return None
    elif calls := [spell(effect.call) for effect in run.journal.effects.by_key.values()]:
        text = f"The run failed, but these calls were made: {'; '.join(calls)}"
    else:
        return None
    return _append(run, [Passage((Message("assistant", text, root.info.actor),))])
