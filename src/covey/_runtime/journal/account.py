"""Why a run went as it did: its model calls, and what happened between its events.

None of this is part of the trace, so checks and audits never see it.
"""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from covey._runtime.definitions.codec import as_text
from covey._runtime.definitions.messages import Message
from covey._runtime.definitions.result import Pending
from covey._runtime.journal.entries import (
    Missed,
    Parted,
    Prompted,
    Replied,
    Resolved,
    Resumed,
    Struck,
    Waited,
)
from covey._runtime.journal.journal import Journal
from covey._runtime.journal.prompts import Joiner
from covey._runtime.storage.records import RunRecord
from covey._trace.graph import Event

_OF_FORMAT_1 = (
    "This run began in store format 1, which did not record prompts, retries, fallbacks, "
    "restarts, the times of model calls, or who answered what."
)
_NO_PROMPT = "The prompt was not recorded, as the call was made in store format 1."
_UNCHECKED = "The prompt was not kept, as input guardrails had yet to pass the message."
_NO_TEXTS = (
    "The prompt's text is not in the store: the run was killed before it was written, it was too "
    "large for Temporal, it is not valid Unicode, or it went with a run that was deleted."
)


class FailedTry(msgspec.Struct, frozen=True):
    """`then` is what followed: a "retry", a "fallback" to the next model, or "gave_up"."""

    model: str
    code: str
    error: str
    time: float
    then: str


class RecordedCall(msgspec.Struct, kw_only=True):
    """One request for a reply, with all the tries at it. What is not known is `None`."""

    agent: str
    # The event that began its turn, the events that it follows, and how many events came before.
    turn: str | None = None
    after: tuple[str, ...]
    position: int
    status: Literal["ok", "failed", "unanswered"] = "unanswered"
    # The one that answered, or else was tried last; and its provider's own name for it.
    model: str
    response_model: str | None = None
    instructions: str | None = None
    messages: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    output_schema: dict[str, Any] | None = None
    reply: Message | None = None
    cut_short: bool = False
    usage: dict[str, Any] | None = None
    started: float | None = None
    seconds: float | None = None
    failed_tries: list[FailedTry] = []
    # In a fork: the reply is its parent's, and nothing was paid for it.
    kept: bool = False
    not_recorded: str | None = None


def model_calls_of(journal: Journal, texts: Mapping[str, bytes] | None) -> list[RecordedCall]:
    """In the order in which they began. Without `texts`, their prompts are left out."""
    calls: list[RecordedCall] = []
    latest: dict[str, RecordedCall] = {}
    joiner = None if texts is None else Joiner(texts)
    for position, entry in journal.log:
        if type(entry) is Prompted:
            calls.append(call := _begun(entry, position, joiner))
            latest[entry.key] = call
        elif type(entry) is Missed and entry.key in latest:
            call = latest[entry.key]
            tried = FailedTry(entry.model, entry.code, entry.error, entry.at, entry.then)
            call.failed_tries.append(tried)
            call.model = entry.model
            if entry.then == "gave_up":
                call.status, call.seconds = "failed", entry.at - (call.started or entry.at)
        elif type(entry) is Replied:
            if entry.key not in latest:
                call = RecordedCall(
                    agent=entry.agent, after=entry.after, position=position, model=entry.model
                )
                call.not_recorded = _NO_PROMPT
                calls.append(call)
            _add_reply(latest.pop(entry.key, calls[-1]), entry)
    return calls


def _begun(entry: Prompted, position: int, joiner: Joiner | None) -> RecordedCall:
    call = RecordedCall(agent=entry.agent, after=entry.after, position=position, model=entry.model)
    call.turn, call.started = entry.turn, entry.at
    if joiner is not None:
        if request := entry.prompt and joiner.request(entry.prompt):
            call.instructions, call.messages = request.instructions, request.messages
            call.tools, call.output_schema = request.tools, request.output_schema
        else:
            call.not_recorded = _UNCHECKED if entry.unchecked else _NO_TEXTS
    return call


def _add_reply(call: RecordedCall, entry: Replied) -> None:
    reply, used = entry.reply, entry.reply.usage
    call.status, call.model, call.kept = "ok", entry.model, entry.kept
    call.reply, call.cut_short = reply.message, reply.cut_short
    call.response_model = (reply.message.provider_data or {}).get("model_name")
    call.usage = {
        "input_tokens": used.input_tokens,
        "output_tokens": used.output_tokens,
        "cost": used.cost if entry.is_priced else None,
    }
    if entry.at is not None and call.started is not None:
        call.seconds = entry.at - call.started


class Moment(msgspec.Struct, frozen=True):
    """Something that happened to a run, after `position` of its events."""

    kind: Literal["wait", "answer", "timeout", "failure", "restart", "guardrail", "fork"]
    position: int
    time: float | None
    agent: str | None
    text: str
    # The event that records it, if one does; and the request that it is about.
    event: str | None = None
    request: str | None = None
    by: str | None = None


def timeline_of(journal: Journal) -> list[Moment]:
    moments: list[Moment] = []
    about: tuple[float | None, str, str, str | None]
    for position, event in enumerate(journal.events.values()):
        if "guardrail" in event.payload:
            about = event.started, event.actor_id, decision_in(event), event.event_id
            moments.append(Moment("guardrail", position, *about))
        elif _timed_out(event) and event.event_id != "end":
            about = event.ended, event.actor_id, event.payload["error"], event.event_id
            moments.append(Moment("timeout", position, *about))
    for position, entry in journal.log:
        match entry:
            case Waited(request=asked):
                about = entry.at, asked.agent, _waiting_for(asked), None
                moments.append(Moment("wait", position, *about, asked.id))
            case Resolved():
                waited = journal.waits.get(entry.key)
                request = waited.request if waited else None
                said = entry.at, request.agent if request else None, _answer(entry, request), None
                kind: Any = "timeout" if entry.expired else "answer"
                moments.append(Moment(kind, position, *said, entry.key, entry.by))
            case Struck(event=failed):
                kind = "timeout" if _timed_out(failed) else "failure"
                text = f"{failed.payload['error']} [{failed.payload['code']}], and was tried again"
                time = failed.ended or failed.started
                moments.append(Moment(kind, position, time, failed.actor_id, text))
            case Resumed():
                changed = ", under a changed definition" * entry.changed
                text = f"resumed after it had {entry.was}{changed}"
                moments.append(Moment("restart", position, entry.at, None, text))
            case Parted():
                text = f"parts from its parent here: {entry.reason}"
                moments.append(Moment("fork", position, entry.at, entry.agent, text, entry.event))
    return sorted(moments, key=lambda moment: (moment.position, moment.event is not None))


def decision_in(event: Event) -> str:
    """Of a guardrail's event."""
    payload = event.payload
    why = f": {payload['error']}" if "error" in payload else ""
    return f"the {payload['on']} guardrail {payload['guardrail']} {payload['decision']} it{why}"


def _timed_out(event: Event) -> bool:
    return event.payload.get("code") in ("TIMEOUT", "SUSPECTED")


def _waiting_for(request: Pending) -> str:
    return f"asks a person: {request.text}" if request.kind == "question" else request.text


def _answer(answer: Resolved, request: Pending | None) -> str:
    who, kind = answer.by or "a person", request and request.kind
    detail = "" if answer.value in (None, "") else f": {as_text(answer.value)}"
    if answer.expired:
        return "nobody approved it in time (approval_timeout), so it was denied"
    if kind == "approval":
        edits = f", with {as_text(answer.arguments)}" if answer.arguments else ""
        return f"{who} approved it{edits}" if answer.yes else f"{who} denied it{detail}"
    if kind == "doubt":
        return f"{who} said that it was {'done' if answer.yes else 'not done'}{detail}"
    if kind == "question":
        return f"{who} {'answered' if answer.yes else 'declined to answer'}{detail}"
    return f"{who} said {'yes' if answer.yes else 'no'} to request {answer.key}{detail}"


def not_recorded_in(record: RunRecord) -> str | None:
    return _OF_FORMAT_1 if record.opening.version == 1 else None
