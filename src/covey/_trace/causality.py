"""Which events of a graph came before which, in any order of listing and without recursion."""

import functools
from collections.abc import Sequence
from typing import Generic, TypeVar

from covey._errors import UsageError
from covey._trace.graph import Event

E = TypeVar("E", bound=Event)

# Memory is quadratic in the number of events that no dependency orders.
MAX_PARALLEL = 50_000
_MAX_BITS = MAX_PARALLEL**2 // 2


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
    """Answers "did this event come before that one?" without walking the graph.

    Each event has a bit set of the events earlier in `ordered` that are *not* its ancestors, with
    the nearest in the lowest bit. The set is empty once all branches have joined, so a long run
    needs memory only for its parallel stretches.
    """

    def __init__(self, events: Sequence[E]) -> None:
        self.ordered = causal_order(events)

    @functools.cached_property
    def place(self) -> dict[str, int]:
        """Each event's index in `ordered`."""
        return {event.event_id: place for place, event in enumerate(self.ordered)}

    @functools.cached_property
    def _unrelated(self) -> list[int]:
        unrelated: list[int] = []
        place, kept = self.place, 0
        for here, event in enumerate(self.ordered):
            bits = -1 if event.depends_on else (1 << here) - 1
            for earlier in event.depends_on:
                gap = here - place[earlier]
                bits &= unrelated[-gap] << gap | (1 << gap - 1) - 1
            unrelated.append(bits)
            if (kept := kept + bits.bit_length()) > _MAX_BITS:
                raise UsageError(
                    f"a case has more than the limit of {MAX_PARALLEL:,} events that are parallel "
                    "to one another. Split it."
                )
        return unrelated

    def precedes(self, earlier: str, later: str) -> bool:
        """Whether the event with the id `earlier` had to come before the one with `later`."""
        here = self.place[later]
        gap = here - self.place[earlier]
        return gap > 0 and not self._unrelated[here] >> gap - 1 & 1

    def implied(self, event: Event) -> set[str]:
        """The dependencies of `event` that are also ancestors of its other dependencies."""
        if len(event.depends_on) < 2:
            return set()
        here = self.place[event.event_id]
        gaps = {earlier: here - self.place[earlier] for earlier in event.depends_on}
        not_implied = -1
        for gap in gaps.values():
            not_implied &= self._unrelated[here - gap] << gap | (1 << gap) - 1
        return {earlier for earlier, gap in gaps.items() if not not_implied >> gap - 1 & 1}
