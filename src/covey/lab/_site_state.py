"""What is true at one site. Agents, cells and trays are numbered within their site."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._compiled import stream
from covey.lab._layout import Layout
from covey.lab._process import draw_specimens, empty_holders, tip_out
from covey.lab._rules import judge
from covey.lab._tamper import Tamper
from covey.lab._terms import Array, filled


@dataclass
class MessageCounts:
    """What became of the messages on all of a site's channels."""

    latencies: Array  # how many arrived after 0, 1, 2... steps
    sent: int = 0
    dropped: int = 0
    rejected: int = 0


class SiteState:
    """The data alone, for the parts from which a `Site` is built: its network, watch and guards."""

    def __init__(
        self, layout: Layout, number: int, span: slice, agents: Array, distance: Array, seed: int
    ) -> None:
        self.layout, self.scale, self.number = layout, layout.scale, number
        self.span = span  # of this site's agents in the world's arrays
        self.agents, self.distance, self.trays = agents, distance, layout.trays
        self.exits = layout.grid.exits
        self.hub = len(agents)  # the number of the node that is no agent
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
        self.decisions: list[dict[str, Any]] = []  # a language model's
        self.model: dict[str, Any] = {}  # which one it is, if the method has one
        self.learning: Callable[[], dict[str, Any]] | None = None  # what the method has learnt
        self.errands = filled(self.hub)  # where each agent is bound, if the method says
        self.crashed = np.zeros(self.hub, bool)
        self.gone: list[int] = []  # those that the hub takes to have crashed
        self.heard_again: set[int] = set()  # who has left `gone` since the watch last looked
        self.all_seeing = False  # the hub reads the truth, and its orders need no network
        self.bays = agents["cell"].copy()
        self.tamper: Tamper[Any] = Tamper()
        self._entrant = filled(layout.grid.size)

    @property
    def seconds(self) -> int:
        """The simulated time."""
        return self.now * self.layout.process.step_s

    def name(self, agent: int) -> str:
        """The name in the whole world of this site's agent of that number."""
        return f"agent_{self.span.start + agent}"

    def stream(self, *names: str) -> Array:
        """The state of a random generator of this site's own, for the purpose named."""
        return stream(self._seed, self.number, *names)

    def emit(self, event: str, reason_code: str, agent: int | None = None) -> None:
        """Record that a detector fired, and about whom."""
        name = None if agent is None or agent >= self.hub else self.name(agent)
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
        """Staff look at a silent agent. A dead one goes to its bay, and its rack to an out tray."""
        if not self.crashed[agent]:
            return
        own, trays = self.agents[agent], self.trays
        if own["load"]:
            out = np.isin(trays["kind"], (terms.OUTBOX, terms.BIOHAZARD_OUTBOX))
            fits = np.flatnonzero(out & (trays["stage"] == own["load_stage"]))
            tray = fits[self.distance[fits, own["cell"]].argmin()]
            tip_out(self.holders[2 * len(trays) + agent], self.holders[tray], self.specimens)
            own["load"] = 0
        if self.bays[agent] not in self.agents["cell"]:
            own["cell"] = self.bays[agent]
