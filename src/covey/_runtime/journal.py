"""One run's journal: appended to as the run goes, and the only thing a resumed run knows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec

from covey._runtime.entries import (
    Answered,
    Asked,
    Began,
    Called,
    Decided,
    Entry,
    Noted,
    Reopened,
    Replied,
    Resolved,
    Undone,
    decode_entries,
    encode_entries,
)
from covey._runtime.limits import Usage
from covey._runtime.store import Store, StoreError
from covey._trace.graph import Event, Trace, ancestors

# Shorter texts take less room than a reference to them.
_WORTH_SHARING = 32


class Journal:
    """Entries by key, and what follows from them: the trace, the usage, the side effects."""

    def __init__(self, store: Store, run: int, entries: Iterable[Entry] = ()) -> None:
        self._store = store
        self._run = run
        self._unwritten: list[Entry] = []
        self._first_with_text: dict[str, str] = {}
        self.begun: dict[str, Asked | Began] = {}
        self.ended: dict[str, Answered | Called | Noted | Decided | Replied] = {}
        self.events: dict[str, Event] = {}
        self.resolutions: dict[str, Resolved] = {}
        # The latest entry for each side effect that was made or may have been.
        self.effects: dict[str, Began | Called] = {}
        # Appends to memory, by the digest of their task, block and text.
        self.appends: dict[str, list[Event]] = {}
        self.times_undone: dict[str, int] = {}
        self.usage: defaultdict[str, Usage] = defaultdict(Usage)
        # By the group whose limits it counts against. The whole run is "".
        self.spent: defaultdict[str, Usage] = defaultdict(Usage)
        self.requests_made: dict[tuple[str, str], int] = {}
        for entry in entries:
            self._apply(entry)

    @classmethod
    def read(cls, store: Store, run: int) -> "Journal":
        return cls(store, run, read_entries(store, run))

    @classmethod
    def reopen(cls, store: Store, run: int) -> "Journal":
        """A failed run's journal, with its dead ends struck out so that they are tried again."""
        entries = read_entries(store, run)
        dead = cls(store, run, entries).dead_ends()
        journal = cls(store, run, _without(entries, dict.fromkeys(dead)))
        journal.write(Reopened("", dead))
        return journal

    def trace(self) -> Trace:
        return Trace(tuple(self.events.values()))

    def add(self, entry: Entry) -> None:
        """Keep an entry that can be worked out again if it is lost. The next write stores it."""
        self._apply(entry)
        if type(entry) is Asked:
            payload = entry.event.payload
            source = self._first_with_text.get(payload["message"], entry.event.event_id)
            if source != entry.event.event_id:
                event = msgspec.structs.replace(entry.event, payload={**payload, "message": ""})
                entry = Asked(entry.key, event, entry.budgets, source)
        self._unwritten.append(entry)

    def write(self, entry: Entry) -> None:
        self.add(entry)
        self.flush()

    def flush(self) -> None:
        if self._unwritten:
            entries, self._unwritten = self._unwritten, []
            self._store.append_journal(self._run, encode_entries(entries))

    def _apply(self, entry: Entry) -> None:
        if type(entry) is Asked:
            self._apply_asked(entry)
        elif type(entry) is Answered or type(entry) is Noted:
            self.ended[entry.key] = entry
            self._add_event(entry.event)
            if type(entry) is Noted and (line := entry.event.payload.get("line")):
                self.appends.setdefault(line, []).append(entry.event)
        elif type(entry) is Decided:
            self.ended[entry.key] = entry
        elif type(entry) is Replied:
            self._apply_replied(entry)
        elif type(entry) is Began:
            self.begun[entry.key] = self.effects[entry.effect] = entry
            self.events[entry.event.event_id] = entry.event
        elif type(entry) is Called:
            self.ended[entry.key] = entry
            self.events[entry.event.event_id] = entry.event
            if entry.effect and entry.event.status == "ok":
                self.effects[entry.effect] = entry
            elif entry.effect:
                self.effects.pop(entry.effect, None)
        elif type(entry) is Resolved:
            self.resolutions[entry.key] = entry
        elif type(entry) is Undone:
            self.times_undone[entry.effect] = self.times_undone.get(entry.effect, 0) + 1
            if entry.key in self.begun and entry.key not in self.ended:
                del self.events[self.begun.pop(entry.key).event.event_id]
                del self.effects[entry.effect]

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
        self.usage[entry.agent] += entry.reply.usage
        for budget in ("", *entry.budgets):
            self.spent[budget] += entry.reply.usage
        asker = entry.agent, entry.model
        self.requests_made[asker] = max(self.requests_made.get(asker, 0), entry.index + 1)

    def _add_event(self, event: Event) -> None:
        self.events[event.event_id] = event
        text = _text_of(event)
        if len(text) > _WORTH_SHARING:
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


def read_entries(store: Store, run: int) -> list[Entry]:
    """A run's entries, with shared texts put back and without what was reopened."""
    entries: list[Entry] = []
    events: dict[str, Event] = {}
    for row in store.read_journal(run):
        try:
            batch = decode_entries(row)
        except msgspec.DecodeError as error:
            raise StoreError(f"{store.path}: a run's journal is damaged: {error}") from None
        for entry in batch:
            if type(entry) is Reopened:
                entries = _without(entries, dict.fromkeys(entry.events))
                continue
            if type(entry) is Asked and entry.same_as:
                entry.event.payload["message"] = _text_of(events[entry.same_as])
            if isinstance(entry, Asked | Answered | Noted):
                events[entry.event.event_id] = entry.event
            entries.append(entry)
    return entries


def _without(entries: list[Entry], dead: Mapping[str, None]) -> list[Entry]:
    def is_dead(entry: Entry) -> bool:
        if isinstance(entry, Decided | Replied):
            return any(earlier in dead for earlier in entry.after)
        if isinstance(entry, Asked | Answered | Began | Called | Noted):
            return entry.event.event_id in dead
        return False

    return [entry for entry in entries if not is_dead(entry)]
