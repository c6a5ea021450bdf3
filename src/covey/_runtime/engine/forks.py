"""A fork: a new run that takes from its parent's record what still holds.

- With `at`, its journal begins as a copy of the parent's up to that event.
- Without, its code runs from the top, and each step takes the parent's result until the first that
  the parent has not, or that was given something else. From there on nothing more is kept.
- Either way, a side effect that an ancestor made is answered from that record, and any other waits
  for approval. So no `Began` without its result is ever copied: an effect in doubt may be repeated.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from covey._errors import UsageError, suggest
from covey._runtime.definitions.limits import Usage
from covey._runtime.definitions.tool import AnyTool
from covey._runtime.engine.fork_state import COPY, PrivateCopies
from covey._runtime.engine.recorder import Recorder
from covey._runtime.journal.effects import Effect
from covey._runtime.journal.entries import (
    Answered,
    Asked,
    Began,
    Called,
    Decided,
    Entry,
    Noted,
    Parted,
    Prompted,
    Replied,
    Spent,
    Undone,
)
from covey._runtime.journal.journal import Journal, entries_in
from covey._runtime.storage.operations import ReadRun
from covey._runtime.storage.records import RunRecord
from covey._trace.graph import Event


def find_event(run_id: str, journal: Journal, given: object) -> str:
    """The id of the event that is named by its id, or by its number from 1. Raises `UsageError`."""
    ids, name = list(journal.events), str(given)
    number = name.removeprefix("#")
    if name not in journal.events:
        if not (number.isdecimal() and len(number) < 10 and 1 <= int(number) <= len(ids)):
            raise UsageError(
                f'Run "{run_id}" has no event "{name:.80}". Give an id, or a number from 1 to '
                f"{len(ids)} as `covey runs show` has them. {suggest(name[:80], ids[:200])}"
            )
        name = ids[int(number) - 1]
    return name


def parent_is_gone(record: RunRecord) -> UsageError:
    assert record.opening.fork is not None
    return UsageError(
        f'Run "{record.id}" is a fork of "{record.opening.fork.parent}", which was deleted. '
        "Without that record it could repeat a side effect, so it cannot go on. Cancel it."
    )


class Fork:
    """What one drive of a fork knows of its ancestors. The parent is the first of them."""

    def __init__(
        self,
        recorder: Recorder,
        record: RunRecord,
        ancestors: Sequence[tuple[RunRecord, Journal]],
        clock: Callable[[], float],
    ) -> None:
        assert record.opening.fork is not None
        self._recorder, self._journal, self._now = recorder, recorder.journal, clock
        parent, self._parent = ancestors[0]
        self.parent_id, self._parent_waits_for = parent.id, parent.pending
        self._at = record.opening.fork.at
        self._is_same_definition = parent.opening.definition == record.opening.definition
        self._prompts = {e.key: e for _, e in self._parent.log if type(e) is Prompted}
        self._effects: dict[str, dict[str, Effect]] = {}
        for _, journal in ancestors:
            for effect in journal.effects.by_key.values():
                self._effects.setdefault(effect.call.name, {}).setdefault(effect.key, effect)
        self.copies = PrivateCopies(recorder, record.id, self._parent, self._events_kept())

    @classmethod
    async def load(
        cls, recorder: Recorder, record: RunRecord, clock: Callable[[], float]
    ) -> "Fork":
        """Raises `UsageError` if the parent is gone."""
        found: list[tuple[RunRecord, list[bytes]]] = []
        origin = record.opening.fork
        while origin and (run := await recorder.read(ReadRun(origin.parent))):
            found.append(run)
            origin = run[0].opening.fork
        if not found:
            raise parent_is_gone(record)
        fork = cls(
            recorder, record, [(each, Journal.from_rows(rows)) for each, rows in found], clock
        )
        if fork._at is not None and recorder.journal.parted is None:
            fork._copy_up_to(fork._at, entries_in(found[0][1]))
        return fork

    def _events_kept(self) -> set[str]:
        ids = list(self._parent.events)
        return set(ids[: ids.index(self._at)]) if self._at in ids else set()

    def _copy_up_to(self, at: str, entries: list[Entry]) -> None:
        if (event := self._parent.events.get(at)) is None:
            raise UsageError(f'Run "{self.parent_id}" was tried again, and has no event {at} now.')
        for entry in _settled(entries[: _first_part_of(event, entries)]):
            self._recorder.add(_as_kept(entry))
        self.part(event.actor_id, event.depends_on, f"it was forked at event {at}")

    # Steps

    def part(
        self, agent: str, after: tuple[str, ...], reason: str, event: str | None = None
    ) -> None:
        """From now on, nothing more is kept."""
        if self._journal.parted is None:
            self._recorder.add(Parted("", after, agent, self._now(), reason, event))

    def _of_parent(self, key: str) -> Entry | None:
        return None if self._journal.parted else self._parent.ended.get(key)

    def keep_decision(
        self,
        key: str,
    ) -> None:
        """Such as the time, a draw, or the winner of a race."""
        if key not in self._journal.ended and type(entry := self._of_parent(key)) is Decided:
            self._recorder.add(entry)

    def keep_answer(self, request: str) -> None:
        if request not in self._journal.answers and not self._journal.parted:
            if answer := self._parent.answers.get(request):
                if waited := self._parent.waits.get(request):
                    self._recorder.add(replace(waited, at=self._now()))
                self._recorder.add(replace(answer, at=self._now()))

    def kept_call(self, key: str, event: Event) -> Called | None:
        """The parent's result of a call that changed nothing. `event` is how it begins here."""
        entry = self._of_parent(key)
        # Today's contract has its own say, and an effect is found by what it does.
        if type(entry) is not Called or entry.effect or entry.event.detail("code") == "CONTRACT":
            return None
        old, payload = entry.event, {**entry.event.payload, "kept": True}
        event = replace(event, kind=old.kind, tool_call=old.tool_call, payload=payload)
        return replace(entry, event=event)

    def kept_reply(self, asked: Prompted, refusal_key: str) -> Replied | None:
        """The parent's reply, if it was to the same request. Its refusal is kept likewise."""
        old, reply = self._prompts.get(asked.key), self._of_parent(asked.key)
        if old is None and reply is None:
            reason = "the parent made no such model call"
        elif old is None:
            reason = "" if self._is_same_definition else "the parent's prompt was not recorded"
        else:
            reason = _difference(old, asked)
        if not reason and type(reply) is Replied:
            return replace(_unpaid(reply), after=asked.after, at=asked.at)
        # After a refusal that the parent went on from, the fork must go on in the same way.
        if not reason and self._went_on_from(asked):
            self.keep_decision(refusal_key)
        if refusal_key not in self._journal.ended:
            self.part(asked.agent, asked.after, reason or "the parent got no reply to this call")
        return None

    def _went_on_from(self, asked: Prompted) -> bool:
        answer = self._parent.events.get(f"{asked.turn}r")
        return answer is not None and answer.status == "ok"

    def note_first_difference(self) -> None:
        """Code that has changed may give another answer with every step kept."""
        for event in () if self._journal.parted else list(self._journal.events.values()):
            old = self._parent.events.get(event.event_id)
            if old is None or any(event.detail(n) != old.detail(n) for n in _WHAT_IS_SAID):
                self.part(event.actor_id, event.depends_on, "this event differs", event.event_id)
                return

    # Side effects

    def effects_like(self, tool: AnyTool, arguments: Mapping[str, Any]) -> list[Effect]:
        """The ancestors' effects that this call asks for, those first that no call has had yet."""

        def identity(given: Mapping[str, Any]) -> Any:
            return dict(given) if tool.key is None else [given.get(name) for name in tool.key]

        fitting = [
            effect
            for effect in self._effects.get(tool.name, {}).values()
            for made in [effect.call.input_parameters]
            if identity(arguments) in map(identity, (made, effect.event.detail("asked_with", made)))
        ]
        return sorted(fitting, key=lambda effect: effect.key in self._journal.effects.by_key)

    def warning_for(self, tool: AnyTool, arguments: Mapping[str, Any]) -> str:
        """What a person should know before they approve a new effect."""
        note = f'This run is a fork of "{self.parent_id}"'
        if any(effect.state == "in_doubt" for effect in self.effects_like(tool, arguments)):
            return f"{note}, where the same call may or may not have happened."
        if any(request.tool == tool.name for request in self._parent_waits_for):
            return f"{note}, which waits to call {tool.name} too. Approving both may do it twice."
        if made := len(self._effects.get(tool.name, ())):
            return f"{note}, which has made {made} other call{'s' * (made > 1)} of {tool.name}."
        return f"{note}, which did not make it."


_WHAT_IS_SAID = ("message", "output", "value", "code")


def _difference(old: Prompted, new: Prompted) -> str:
    if old.prompt is None or new.prompt is None:
        return "the prompt was not recorded"
    changed = [
        name
        for name, was, now in (
            ("instructions", old.prompt.instructions, new.prompt.instructions),
            ("messages", old.prompt.messages, new.prompt.messages),
            ("tools", old.prompt.tools, new.prompt.tools),
            ("output type", old.prompt.output, new.prompt.output),
            ("model", old.settings, new.settings),
        )
        if was != now
    ]
    return f"{new.agent}'s {' and '.join(changed)} changed" if changed else ""


def _first_part_of(event: Event, entries: list[Entry]) -> int:
    """Where the event begins. The model's reply that chose it counts, or it would only recur."""
    for index, entry in enumerate(entries):
        if isinstance(entry, Prompted | Replied):
            if (entry.agent, entry.after) == (event.actor_id, event.depends_on):
                return index
        elif isinstance(entry, Asked | Answered | Began | Called | Noted):
            if entry.event.event_id == event.event_id:
                return index
    return len(entries)


def _settled(entries: list[Entry]) -> Iterator[Entry]:
    """Without the starts of effects that have no result here, nor what was the parent's own."""
    ended = {entry.key for entry in entries if type(entry) is Called and entry.effect}
    for entry in entries:
        if not (isinstance(entry, Parted | Spent | Undone) or entry.key.startswith(COPY)):
            if type(entry) is not Began or entry.key in ended:
                yield entry


def _as_kept(entry: Entry) -> Entry:
    if type(entry) is Replied:
        return _unpaid(entry)
    if type(entry) is Called:
        payload = {**entry.event.payload, "kept": True}
        return replace(entry, event=replace(entry.event, payload=payload))
    return replace(entry, same_as=None) if type(entry) is Asked else entry


def _unpaid(entry: Replied) -> Replied:
    return replace(entry, reply=replace(entry.reply, usage=Usage()), kept=True)
