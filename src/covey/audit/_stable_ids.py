"""Names for the mutants of a recorded run that stay the same when it is recorded again.

A mutant's id holds the ids of its trace and its span, which are new each time. These names come
from what the run was asked and what each event did.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from covey._trace.cases import RUN_STATUS, AgentCase, AgentEvent
from covey._trace.causality import causal_order
from covey._trace.graph import canonical
from covey.audit._edits import Site


class StableNames(NamedTuple):
    """The name of a case, and those of its events by their ids."""

    case: str
    events: dict[str, str]

    def of_mutant(self, operator: str, site: Site) -> str:
        """The stable id of the mutant that `operator` makes at `site`."""
        parts = list(site.parts)
        if site.event:
            parts[0] = self.events.get(parts[0], parts[0])
            if len(parts) == 2 and site.tool != parts[1] and parts[1] in site.event.depends_on:
                parts[1] = self.events[parts[1]]
        return f"{self.case}:{operator}:{'-'.join(parts)}"


def stable_names(cases: Sequence[AgentCase]) -> dict[str, StableNames]:
    """By case id, for the cases that were recorded. Those of a written suite keep their ids."""
    named = [(case, _event_names(case)) for case in cases if RUN_STATUS in case.metadata]
    # Runs of one input are told apart by what they did, and not by their order.
    named.sort(key=lambda pair: sorted(pair[1].values()))
    uses: Counter[str] = Counter()
    found = {}
    for case, events in named:
        name = "input-" + hashlib.sha256(" ".join(case.input.split()).encode()).hexdigest()[:10]
        uses[name] += 1
        found[case.case_id] = StableNames(
            name if uses[name] == 1 else f"{name}.{uses[name]}", events
        )
    return found


def _event_names(case: AgentCase) -> dict[str, str]:
    depth: dict[str, int] = {}
    for event in causal_order(case.events):
        depth[event.event_id] = 1 + max(map(depth.__getitem__, event.depends_on), default=0)

    def rank(event: AgentEvent) -> tuple[int, bytes]:
        """Parallel events start in any order, so what they ask for decides between them."""
        asked = event.tool_call.input_parameters if event.tool_call else event.detail("message")
        return depth[event.event_id], canonical(asked)

    uses: Counter[str] = Counter()
    names = {}
    for event in sorted(case.events, key=rank):
        what = event.tool_call.name if event.tool_call else event.kind
        name = ".".join(filter(None, (event.actor_id, what, event.target_agent_id)))
        uses[name] += 1
        names[event.event_id] = f"{name}.{uses[name]}"
    return names
