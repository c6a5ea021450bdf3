"""The true state of one site. Agents, cells and trays are numbered within their site."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._compiled import stream
from covey.lab._layout import Layout
from covey.lab._process import draw_specimens, empty_holders, move_all
from covey.lab._rules import judge
from covey.lab._tamper import Tamper
from covey.lab._terms import Array, filled


@dataclass
class MessageCounts:
    """Counts of the messages on all of a site's channels."""

    latencies: Array  # how many arrived after 0, 1, 2... steps
    sent: int = 0
    dropped: int = 0
    rejected: int = 0


class SiteState:
    """A site's data. It is apart from `Site` so that the parts of a `Site` can import it."""

    def __init__(
        self, layout: Layout, number: int, span: slice, agents: Array, distance: Array, seed: int
    ) -> None:
        self.layout, self.scale, self.number = layout, layout.scale, number
        self.span = span  # of this site's agents in the world's arrays
        self.agents, self.distance, self.trays = agents, distance, layout.trays
        self.exits = layout.grid.exits
        self.num_agents = len(agents)
        # Network nodes are numbered: the agents from 0, then the hub, then the blackboard.
        self.hub = self.num_agents
        self.now = self.arrived = 0
        self._seed = seed
        day = np.random.default_rng([seed, number])
        self.specimens = draw_specimens(layout, day)
        self.keys = day.integers(1 << 64, size=(self.hub + 2, 2), dtype=np.uint64)
        self.holders = empty_holders(len(self.trays), len(agents))
        self.facts = np.zeros(len(self.trays), terms.FACT)
        self.facts["priority"], self.facts["due"] = terms.ROUTINE, terms.NEVER
        self.level = layout.grid.level.copy()
        self.served = filled(len(agents), 0)
        self.tally: Counter[str] = Counter()  # what methods count, for the metrics
        slowest = 2 * self.scale.delay_steps + self.scale.reorder_window
        self.messages = MessageCounts(filled(slowest + 1, 0))
        self.emits: list[dict[str, Any]] = []
        self.decisions: list[dict[str, Any]] = []  # the LLM_DECISION records
        self.model: dict[str, Any] = {}  # describes the LLM, if the method uses one
        self.learning: Callable[[], dict[str, Any]] | None = None  # what the method has learnt
        self.destinations = filled(self.num_agents)  # if the method declares them
        self.crashed = np.zeros(self.num_agents, bool)
        self.suspected: list[int] = []  # agents that the hub believes have crashed
        self.heard_again: set[int] = set()  # suspects heard from since the last heartbeat check
        self.all_seeing = False  # the hub reads the true state, and bypasses the network
        self.bays = agents["cell"].copy()
        self.tamper: Tamper[Any] = Tamper()
        self._entrant = filled(layout.grid.size)

    @property
    def seconds(self) -> int:
        """The simulated time."""
        return self.now * self.layout.process.step_s

    def name(self, agent: int) -> str:
        """Return the global name of an agent of this site."""
        return f"agent_{self.span.start + agent}"

    def stream(self, *names: str) -> Array:
        """Return the state of a random generator for this site and the named purpose."""
        return stream(self._seed, self.number, *names)

    def emit(self, event: str, reason_code: str, agent: int | None = None) -> None:
        """Record that a detector fired, and which agent it names."""
        name = None if agent is None or agent >= self.num_agents else self.name(agent)
        self.emits.append({"emit": event, "reason_code": reason_code, "agent": name, "t": self.now})

    def judge(self, actions: Array, reasons: Array) -> None:
        """Write a reason code for each action that has none yet. Nothing else changes."""
        judge(
            actions,
            reasons,
            self.agents,
            self.facts,
            self.trays,
            self.distance,
            self.exits,
            self.level,
            self.layout.permitted,
            self._entrant,
            self.now,
        )

    def recover(self, agent: int) -> None:
        """Clear away a suspected agent if it has really crashed.

        The agent is moved to its bay, and its rack is emptied into the nearest matching out tray.
        """
        if not self.crashed[agent]:
            return
        own, trays = self.agents[agent], self.trays
        if own["load"]:
            out = np.isin(trays["kind"], (terms.OUTBOX, terms.BIOHAZARD_OUTBOX))
            fits = np.flatnonzero(out & (trays["stage"] == own["load_stage"]))
            tray = fits[self.distance[fits, own["cell"]].argmin()]
            move_all(self.holders[2 * len(trays) + agent], self.holders[tray], self.specimens)
            own["load"] = 0
        if self.bays[agent] not in self.agents["cell"]:
            own["cell"] = self.bays[agent]
