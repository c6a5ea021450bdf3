"""Which spans make one case: those of a trace, and the traces of a session."""

import base64
import binascii
import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from covey._errors import UsageError
from covey._trace import conventions
from covey._trace.graph import canonical
from covey._trace.json_file import Place
from covey._trace.messages import Message
from covey._trace.spans import LogRecord, Span
from covey._trace.steps import Request, Step, turns_in


@dataclasses.dataclass(eq=False)
class Session:
    """The spans of one case by their start, and the turns that they make."""

    session_id: str | None
    spans: list[Span]
    turns: list[Step]


@dataclasses.dataclass(eq=False)
class _Trace:
    """One trace's spans. `copy` tells apart recordings that reuse the same ids."""

    copy: int
    spans: dict[str, Span]
    files: set[Path]


class Recordings:
    """The spans and log records of several files, which may each hold a part of a trace.

    Attributes:
        spans: How many distinct spans were added.
        ignored: How many of them are in traces with no agent, tool or model. Known once
            `sessions` has been read to its end.
    """

    def __init__(self) -> None:
        self.spans = self.ignored = 0
        self._traces: defaultdict[str, list[_Trace]] = defaultdict(list)
        self._logs: list[LogRecord] = []
        self._not_understood: dict[Path, None] = {}

    def add(self, file: Path, records: Iterable[Span | LogRecord]) -> None:
        """Take in the records of one file."""
        self._not_understood[file] = None
        traces: defaultdict[str, dict[str, Span]] = defaultdict(dict)
        for record in records:
            if isinstance(record, LogRecord):
                self._logs.append(record)
            elif record.message_lines:  # a transcript is whole, whatever its id
                trace = _Trace(0, {record.span_id: record}, {file})
                self._traces[f"{record.trace_id} {len(self._traces)}"].append(trace)
            else:  # an exporter that retries sends a span twice
                traces[record.trace_id][record.span_id] = record
        for trace_id, spans in traces.items():
            copies = self._traces[_plain_id(trace_id)]
            same = next((trace for trace in copies if _agree(trace.spans, spans)), None)
            if same is None:
                copies.append(_Trace(len(copies), spans, {file}))
            else:
                same.spans = spans | same.spans
                same.files.add(file)

    def sessions(self) -> Iterator[Session]:
        """Yield each case's spans, and drop them from memory as it goes.

        Raises:
            UsageError: Nothing in one of the files was understood, or a trace is not a tree.
        """
        self._attach_logs()
        groups: defaultdict[object, list[list[Span]]] = defaultdict(list)
        for trace in (trace for copies in self._traces.values() for trace in copies):
            spans = sorted(trace.spans.values(), key=lambda s: (s.start, -s.end, s.span_id))
            self.spans += len(spans)
            if not any(map(conventions.role_of, spans)):
                self.ignored += len(spans)
                continue
            for file in trace.files:
                self._not_understood.pop(file, None)
            session_id = conventions.session_of(spans)
            groups[(session_id, trace.copy) if session_id else trace].append(spans)
        for file in self._not_understood:
            raise UsageError(
                f"{file}: no span is of an agent, a tool or a model. Spans need the attribute "
                "gen_ai.operation.name, openinference.span.kind or traceloop.span.kind."
            )
        self._traces.clear()
        waiting = [sorted(traces, key=lambda spans: spans[0].start) for traces in groups.values()]
        groups.clear()
        waiting.sort(key=lambda traces: traces[0][0].start)
        yield from map(_split_into_turns, _joined_by_history(_sessions(waiting)))

    def _attach_logs(self) -> None:
        """Give each record to its span. A model's records without one get a span of their own."""
        by_id: dict[tuple[str, str], tuple[_Trace, Span]] = {}
        for trace_id, copies in self._traces.items() if self._logs else ():
            for trace in copies:
                by_id |= {(trace_id, _plain_id(n)): (trace, s) for n, s in trace.spans.items()}
        records: defaultdict[tuple[str, str], list[LogRecord]] = defaultdict(list)
        for log in self._logs:
            trace_id, span_id = _plain_id(log.trace_id), _plain_id(log.span_id)
            if not log.event.name.startswith(("gen_ai.", "exception")):
                continue
            if not span_id.strip("0") and log.event.name.endswith("operation.details"):
                trace_id = span_id = f"{log.place.file.stem}-{log.place.line}-{log.time}"
            if (trace_id, span_id) not in by_id:
                if log.event.name == "exception" or not span_id.strip("0"):
                    continue
                attributes = {**log.event.attributes, "gen_ai.operation.name": "chat"}
                span = Span(
                    trace_id, span_id, None, "chat", log.time, log.time, attributes, log.place
                )
                self._traces[trace_id] = self._traces[trace_id] or [_Trace(0, {}, set())]
                self._traces[trace_id][0].spans[span_id] = span
                by_id[trace_id, span_id] = self._traces[trace_id][0], span
            by_id[trace_id, span_id][0].files.add(log.place.file)
            records[trace_id, span_id].append(log)
        for key, logs in records.items():
            span, in_order = by_id[key][1], sorted(_sent_once(logs), key=lambda log: log.time)
            span.events = [*span.events, *(log.event for log in in_order)]
        self._logs.clear()


def _sent_once(logs: list[LogRecord]) -> list[LogRecord]:
    """Drop a batch that an exporter sent again. Equal records within a batch are kept."""
    said = [(log.time, log.event) for log in logs]
    sizes = (size for size in range(1, len(said)) if len(said) % size == 0)
    return logs[: next((size for size in sizes if said[size:] == said[:-size]), None)]


def _sessions(waiting: list[list[list[Span]]]) -> Iterator[Session]:
    waiting.reverse()
    while waiting:
        traces = waiting.pop()
        turns = [turn for spans in traces for turn in turns_in(spans)]
        spans = [span for trace in traces for span in trace]
        yield Session(conventions.session_of(traces[0]), spans, turns)


def _plain_id(text: str) -> str:
    """Exporters write one id in hexadecimal, with or without 0x, or in base64."""
    if text.endswith("="):
        try:
            return base64.b64decode(text, validate=True).hex()
        except (binascii.Error, ValueError):
            return text
    return text.removeprefix("0x")


def _agree(known: dict[str, Span], more: dict[str, Span]) -> bool:
    return all(
        msgspec.structs.replace(more[span_id], place=known[span_id].place) == known[span_id]
        for span_id in known.keys() & more.keys()
    )


def _only_requests(session: Session) -> bool:
    return all(turn.implied and not turn.steps for turn in session.turns)


def _joined_by_history(sessions: Iterable[Session]) -> Iterator[Session]:
    """Join single-request traces into conversations.

    A program that instruments only its model client leaves one trace for each request. A request
    continues the conversation whose messages it repeats.
    """
    loose: list[Session] = []
    by_history: defaultdict[bytes, list[Session]] = defaultdict(list)
    for session in sessions:
        if session.session_id or not _only_requests(session) or session.spans[0].message_lines:
            yield session
            continue
        first, last = session.turns[0].requests[0], session.turns[-1].requests[-1]
        history = first.sent[: len(first.sent) - len(first.new_messages)]
        earlier = by_history[_digest(history)] if history else []
        if earlier:
            whole = earlier.pop()
            whole.spans += session.spans
            whole.turns += session.turns
        else:
            loose.append(whole := session)
        # After a request that got no reply, the program sends the same history again.
        told = [*last.sent, *last.reply] if last.reply else history
        by_history[_digest(told)].append(whole)
    yield from loose


def _digest(messages: list[Message]) -> bytes:
    said = [(m.text, m.calls) for m in messages if m.role in ("user", "assistant")]
    return hashlib.blake2b(canonical(said), digest_size=16).digest()


def _split_into_turns(session: Session) -> Session:
    """Split a session that has no agent spans, starting a turn at each user message."""
    if not _only_requests(session):
        return session
    made = [request for turn in session.turns for request in turn.requests]
    groups: list[list[Request]] = []
    for request in (*_requests_in_history(made[0]), *made[1:]):
        asks = any(message.role == "user" and message.text for message in request.new_messages)
        answers_calls = any(message.results for message in request.new_messages)
        goes_on = len(request.new_messages) < len(request.sent)
        new_trace = bool(groups) and groups[-1][-1].span.trace_id != request.span.trace_id
        if not groups or (asks and not answers_calls and (goes_on or new_trace)):
            groups.append([])
        groups[-1].append(request)
    if len(groups) == len(session.turns) == 1:
        session.turns[0].requests = groups[0]
    else:
        blank = msgspec.structs.replace(made[0].span, attributes={}, error=None, events=())
        session.turns = [
            Step(msgspec.structs.replace(blank, place=group[0].span.place), "workflow", "agent")
            for group in groups
        ]
        for turn, group in zip(session.turns, groups, strict=True):
            turn.requests, turn.implied = group, True
    if made[0].span.message_lines:
        for turn in session.turns:
            turn.name = "assistant"
    return session


def _requests_in_history(request: Request) -> list[Request]:
    """Reconstruct the earlier requests from this one's history, and add it last.

    A span's history that has no tool call is assumed to be examples in the prompt, and is skipped.
    """
    span, sent = request.span, request.sent
    if not span.message_lines and not any(message.calls for message in sent):
        return [request]
    found: list[Request] = []
    since = 0
    for index, message in enumerate(sent):
        if message.role != "assistant":
            continue
        # The responses API lists each call of one reply as a message of its own.
        if found and since == index and (message.calls or not sent[index - 1].calls):
            found[-1].reply.append(message)
        else:
            time = span.start - 3 * (len(sent) - index)
            line = span.message_lines[index] if span.message_lines else span.place.line
            earlier = Request(
                msgspec.structs.replace(
                    span,
                    span_id=f"{span.span_id}-{index + 1}",
                    start=time,
                    end=time + 1,
                    place=Place(span.place.file, line),
                    error=None,
                    attributes={} if found else span.attributes,
                    events=(),
                )
            )
            earlier.sent, earlier.reply = sent[max(0, since - 1) : index], [message]
            found.append(earlier)
        since = index + 1
    request.sent = sent[max(0, since - 1) :]
    said_more = request.reply or any(message.results for message in request.new_messages)
    return [*found, request] if said_more or not span.message_lines or not found else found
