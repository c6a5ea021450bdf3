"""Which events of a graph came before which, in any order of listing and without recursion."""

import functools
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from covey._trace.graph import Event

E = TypeVar("E", bound=Event)


def causal_order(events: Sequence[E]) -> list[E]:
    """Each event after its dependencies. One that has an unknown or circular one is left out."""
    ordered: list[E] = []
    placed: set[str] = set()
    blocked: dict[str, list[tuple[E, int]]] = {}
    newest_first = bool(events and events[0].depends_on and not events[-1].depends_on)
    for listed in reversed(events) if newest_first else events:
        if not blocked and placed.issuperset(listed.depends_on):
            ordered.append(listed)
            placed.add(listed.event_id)
            continue
        waiting = [(listed, 0)]
        while waiting:
            event, met = waiting.pop()
            needs = event.depends_on
            while met < len(needs) and needs[met] in placed:
                met += 1
            if met < len(needs):
                blocked.setdefault(needs[met], []).append((event, met))
            else:
                ordered.append(event)
                placed.add(event.event_id)
                waiting += blocked.pop(event.event_id, ())
    return ordered


class Causality(Generic[E]):
    """Sets of events are the bits of an integer, so that a question costs one `&`."""

    def __init__(self, events: Sequence[E]) -> None:
        self.ordered = causal_order(events)

    @functools.cached_property
    def place(self) -> dict[str, int]:
        return {event.event_id: place for place, event in enumerate(self.ordered)}

    @functools.cached_property
    def past(self) -> dict[str, int]:
        """For each event, the set of itself and all that came before it."""
        past: dict[str, int] = {}
        bit = 1
        for event in self.ordered:
            bits = bit
            for earlier in event.depends_on:
                bits |= past[earlier]
            past[event.event_id] = bits
            bit += bit
        return past

    def bits(self, events: Iterable[Event]) -> int:
        bits, place = 0, self.place
        for event in events:
            bits |= 1 << place[event.event_id]
        return bits

    def precedes(self, earlier: str, later: str) -> bool:
        return earlier != later and bool(self.past[later] >> self.place[earlier] & 1)

    def implied(self, event: Event) -> set[str]:
        """The dependencies of `event` that its other dependencies already bring."""
        if len(event.depends_on) < 2:
            return set()
        brought = 0
        for earlier in event.depends_on:
            brought |= self.past[earlier] ^ 1 << self.place[earlier]
        return {earlier for earlier in event.depends_on if brought >> self.place[earlier] & 1}
