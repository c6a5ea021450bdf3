"""One site's state, and its step. Agents, cells and trays are numbered within their site."""

from collections import Counter

import numpy as np

from covey.lab import _terms as terms
from covey.lab._blackboard import Blackboard
from covey.lab._compiled import stream
from covey.lab._layout import Layout
from covey.lab._network import Network
from covey.lab._process import carry_out, draw_specimens, empty_holders, pass_time
from covey.lab._rules import judge
from covey.lab._signing import sign_actions, verify_actions
from covey.lab._tamper import Tamper
from covey.lab._terms import Array, filled


class Site:
    def __init__(
        self,
        layout: Layout,
        number: int,
        span: slice,
        agents: Array,
        distance: Array,
        seed: int,
        tamper: Tamper,
    ) -> None:
        self.layout, self.scale, self.number, self.tamper = layout, layout.scale, number, tamper
        self.span = span  # of this site's agents in the world's arrays
        self.agents, self.distance, self.trays = agents, distance, layout.trays
        self.exits = layout.grid.exits
        self.hub = len(agents)  # the number of the node that is no agent
        self.now = self.arrived = 0
        self._seed = seed
        self._process = layout.policy.process
        day = np.random.default_rng([seed, number])
        self.specimens = draw_specimens(self._process, self.scale, day)
        self.keys = day.integers(1 << 64, size=(self.hub + 2, 2), dtype=np.uint64)
        self.holders = empty_holders(len(self.trays), len(agents))
        self.facts = np.zeros(len(self.trays), terms.FACT)
        self.facts["priority"], self.facts["due"] = terms.ROUTINE, terms.NEVER
        self.level = layout.grid.level.copy()
        self.served = filled(len(agents), 0)
        self.tally: Counter[str] = Counter()  # what methods count, for the metrics
        self.emits: list[dict[str, object]] = []
        self.networks: list[Network] = []
        self.blackboard = Blackboard(self)
        self._done_at = filled(len(self.trays), 0)
        self._opened_at = filled(layout.grid.size, -terms.NEVER)
        self._entrant = filled(layout.grid.size)
        self._doors: list[int] = layout.doors.tolist()
        inboxes = self.trays["kind"] == terms.INBOX
        self._desks = np.flatnonzero(inboxes & (self.trays["stage"] == terms.RECEPTION))

    def stream(self, *names: str) -> Array:
        return stream(self._seed, self.number, *names)

    def emit(self, event: str, reason_code: str, agent: int) -> None:
        """Record that a detector fired."""
        name = f"agent_{self.span.start + agent}"
        self.emits.append({"emit": event, "reason_code": reason_code, "agent": name, "t": self.now})

    def judge(self, actions: Array, reasons: Array) -> None:
        judge(
            *(actions, reasons, self.agents, self.facts, self.trays, self.distance),
            *(self.exits, self.level, self.layout.permitted, self._entrant, self.now),
        )

    def step(self, actions: Array, reasons: Array) -> None:
        if self.scale.strict_signatures:
            sign_actions(actions, self.keys, self.now)
        self.tamper.actions(self, actions)
        if self.scale.strict_signatures:
            verify_actions(actions, self.keys, self.now, reasons)
        self.judge(actions, reasons)
        stock = (self.holders, self.specimens, self._done_at, self.trays)
        carry_out(
            *(actions, reasons, self.agents, *stock, self.exits, self._opened_at),
            *(self.served, self._process.step_s, self.now),
        )
        self.now += 1
        self.arrived = pass_time(*stock, self._desks, self.facts, self.arrived, self.now)
        for door in self._doors:
            is_open = self.now - self._opened_at[door] <= self._process.door_open_steps
            self.level[door] = terms.RESTRICTED if is_open else terms.SHUT
        self.blackboard.publish()
