"""One run's journal in memory. It is the only thing that a resumed run knows."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import msgspec

from covey._runtime.definitions.limits import Usage
from covey._runtime.definitions.result import Cost
from covey._runtime.journal.effects import EffectIndex
from covey._runtime.journal.entries import (
    Answered,
    Asked,
    Began,
    Called,
    Decided,
    Entry,
    Erred,
    Joined,
    Noted,
    Parted,
    Remark,
    Reopened,
    Replied,
    Resolved,
    Spent,
    StepResult,
    Struck,
    Texts,
    Undone,
    Waited,
    decode_entries,
)
from covey._runtime.storage.base import StoreError
from covey._trace.graph import Event, Trace, ancestors

# Shorter texts take less room than a reference to them.
_WORTH_SHARING = 32


class Journal:
    """Entries by key, and what follows from them: the trace, the usage, the side effects.

    It changes only through `apply`, so the same entries always give the same journal.
    """

    def __init__(self) -> None:
        self.begun: dict[str, Asked | Began] = {}
        self.ended: dict[str, StepResult] = {}
        # Each comes after those that it depends on.
        self.events: dict[str, Event] = {}
        self.effects = EffectIndex()
        # People's answers, by request id.
        self.answers: dict[str, Resolved] = {}
        # Appends to memory, by the digest of their task, block and text.
        self.appends: dict[str, list[Event]] = {}
        self.usage: defaultdict[str, Usage] = defaultdict(Usage)
        # By the group whose limits it counts against. The whole run is "".
        self.spent: defaultdict[str, Usage] = defaultdict(Usage)
        # By agent and model, up to the last request that got a reply.
        self.requests_made: dict[tuple[str, str], int] = {}
        # By agent, how many replies had no known price.
        self.unpriced: dict[str, int] = {}
        # Remarks, replies and answers as they came, each after the number of events before it.
        self.log: list[tuple[int, Entry]] = []
        self.texts: dict[str, bytes] = {}
        self.waits: dict[str, Waited] = {}
        self.parted: Parted | None = None
        self._first_with_text: dict[str, str] = {}

    @classmethod
    def from_rows(cls, rows: Iterable[bytes]) -> "Journal":
        """Raises `StoreError` if a row is damaged: with entries missing, an effect could repeat."""
        journal = cls()
        try:
            for entry in entries_in(rows):
                journal.apply(entry)
        except (msgspec.DecodeError, KeyError, TypeError, AttributeError) as error:
            raise StoreError(f"its journal is damaged: {error}") from None
        return journal

    def trace(self) -> Trace:
        return Trace(tuple(self.events.values()))

    def cost(self, agent: str | None = None) -> Cost:
        """Of the whole run, or of one agent."""
        if agent is not None:
            return Cost(self.usage.get(agent, Usage()).cost, self.unpriced.get(agent, 0))
        return Cost(self.spent[""].cost, sum(self.unpriced.values()))

    def apply(self, entry: Entry) -> None:
        if type(entry) is Replied:
            self._apply_replied(entry)
        elif type(entry) is Asked:
            self._apply_asked(entry)
        elif type(entry) is Answered or type(entry) is Noted:
            self.ended[entry.key] = entry
            self._add_event(entry.event)
            if type(entry) is Noted and (line := entry.event.payload.get("line")):
                self.appends.setdefault(line, []).append(entry.event)
        elif type(entry) is Called:
            self.ended[entry.key] = entry
            self.events[entry.event.event_id] = entry.event
            if entry.effect:
                self.effects.end(entry.effect, entry)
        elif type(entry) is Began:
            self.begun[entry.key] = entry
            self.events[entry.event.event_id] = entry.event
            self.effects.begin(entry)
        elif type(entry) is Decided:
            self.ended[entry.key] = entry
        elif type(entry) is Erred:
            self.effects.erred[entry.key] = entry.message
        elif type(entry) is Spent:
            self._spend(entry.agent, entry.usage, entry.budgets)
        elif type(entry) is Joined:
            self.effects.join(entry.effect, entry.key, entry.lineage)
        elif type(entry) is Resolved:
            self.answers[entry.key] = entry
            self.log.append((len(self.events), entry))
        elif type(entry) is Undone and (effect := self.effects.undo(entry.effect)):
            del self.begun[effect.step], self.events[effect.event.event_id]
        elif isinstance(entry, Remark):
            self._apply_remark(entry)

    def _apply_remark(self, entry: Remark) -> None:
        if type(entry) is Texts:
            self.texts.update((name, bytes(text)) for name, text in entry.texts.items())
            return
        position = len(self.events)
        if type(entry) is Waited:
            self.waits[entry.key] = entry
        elif type(entry) is Parted:
            self.parted = entry
            if entry.event in self.events:
                position = list(self.events).index(entry.event)
        self.log.append((position, entry))

    def compacted(self, entry: Asked) -> Asked:
        """An applied entry as it is stored: a message that an earlier event holds is left out."""
        event = entry.event
        source = self._first_with_text.get(event.payload["message"], event.event_id)
        if source == event.event_id:
            return entry
        event = msgspec.structs.replace(event, payload={**event.payload, "message": ""})
        return Asked(entry.key, event, entry.budgets, source)

    def _apply_asked(self, entry: Asked) -> None:
        event = entry.event
        self.begun[entry.key] = entry
        self._add_event(event)
        if event.kind == "delegation":
            self.usage[event.target_agent_id or ""].turns += 1
            self.spent[""].turns += 1
            for budget in entry.budgets:
                self.spent[budget].turns += 1

    def _apply_replied(self, entry: Replied) -> None:
        self.ended[entry.key] = entry
        self._spend(entry.agent, entry.reply.usage, entry.budgets)
        self.log.append((len(self.events), entry))
        if not entry.is_priced:
            self.unpriced[entry.agent] = self.unpriced.get(entry.agent, 0) + 1
        asker = entry.agent, entry.model
        self.requests_made[asker] = max(self.requests_made.get(asker, 0), entry.index + 1)

    def _spend(self, agent: str, usage: Usage, budgets: tuple[str, ...]) -> None:
        self.usage[agent] += usage
        self.spent[""] += usage
        for budget in budgets:
            self.spent[budget] += usage

    def _add_event(self, event: Event) -> None:
        self.events[event.event_id] = event
        if len(text := _text_of(event)) > _WORTH_SHARING:
            self._first_with_text.setdefault(text, event.event_id)

    def dead_ends(self) -> list[str]:
        """The failures that nothing successful was built on, and all that followed from them.

        These are what a failed run tries again. A failure that the run went on from must stay,
        or the recorded steps after it would no longer fit.
        """
        kept = [
            event.event_id
            for event in self.events.values()
            if event.kind in ("agent_result", "tool_call", "state_update")
            and event.status != "failed"
        ]
        for entry in self.ended.values():
            if type(entry) is Replied:
                kept += entry.after
        built_on = {event.event_id for event in ancestors(kept, self.events)}
        dead: dict[str, None] = {}
        for event in self.events.values():  # an event is recorded after those it depends on
            if event.event_id not in built_on and (
                event.status == "failed" or any(earlier in dead for earlier in event.depends_on)
            ):
                dead[event.event_id] = None
        return list(dead)


def _text_of(event: Event) -> str:
    text = event.payload.get("message") or event.payload.get("output")
    return text if type(text) is str else ""


def entries_in(rows: Iterable[bytes]) -> list[Entry]:
    """A run's entries, with shared texts put back and without what was reopened."""
    entries: list[Entry] = []
    events: dict[str, Event] = {}
    for row in rows:
        for entry in decode_entries(row):
            if type(entry) is Reopened:
                entries = _without(entries, set(entry.events))
                continue
            if type(entry) is Asked and entry.same_as:
                entry.event.payload["message"] = _text_of(events[entry.same_as])
            if isinstance(entry, (Asked, Answered, Noted)):
                events[entry.event.event_id] = entry.event
            entries.append(entry)
    return entries


def _without(entries: list[Entry], dead: Collection[str]) -> list[Entry]:
    def is_dead(entry: Entry) -> bool:
        if isinstance(entry, (Decided, Replied)):
            return any(earlier in dead for earlier in entry.after)
        if isinstance(entry, (Asked, Answered, Began, Called, Noted)):
            return entry.event.event_id in dead
        return False

    kept: list[Entry] = []
    for entry in entries:
        if not is_dead(entry):
            kept.append(entry)
        elif isinstance(entry, Answered | Called) and entry.event.status == "failed":
            kept.append(Struck(entry.key, entry.event))
    return kept
