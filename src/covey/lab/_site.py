"""One site's state, and its step. Agents, cells and trays are numbered within their site."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._blackboard import Blackboard
from covey.lab._compiled import stream
from covey.lab._defences import ACTION_REFUSED, RequestGate, pass_checked_commands
from covey.lab._layout import Layout
from covey.lab._network import Network
from covey.lab._process import carry_out, draw_specimens, empty_holders, pass_time, tip_out
from covey.lab._rules import judge
from covey.lab._signing import Ed25519, KeyedTags
from covey.lab._tamper import Tamper
from covey.lab._terms import Array, filled
from covey.lab._watch import Watch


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
        self.layout, self.scale, self.number = layout, layout.scale, number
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
        scheme = Ed25519 if self.scale.signature_scheme == "ed25519" else KeyedTags
        self.signer: Ed25519 | KeyedTags = scheme(self.keys)
        self.holders = empty_holders(len(self.trays), len(agents))
        self.facts = np.zeros(len(self.trays), terms.FACT)
        self.facts["priority"], self.facts["due"] = terms.ROUTINE, terms.NEVER
        self.level = layout.grid.level.copy()
        self.served = filled(len(agents), 0)
        self.tally: Counter[str] = Counter()  # what methods count, for the metrics
        self.emits: list[dict[str, Any]] = []
        self.decisions: list[dict[str, Any]] = []  # a language model's
        self.model: dict[str, Any] = {}  # which one it is, if the method has one
        self.learning: Callable[[], dict[str, Any]] | None = None  # what the method has learnt
        self.errands = filled(self.hub)  # where each agent is bound, if the method says
        self.crashed = np.zeros(self.hub, bool)
        self.gone: list[int] = []  # those that the hub takes to have crashed
        self.bays = agents["cell"].copy()
        self._everyone = np.arange(self.hub)
        self.networks: list[Network] = []
        self.blackboard = Blackboard(self)
        self._done_at = filled(len(self.trays), 0)
        self._opened_at = filled(layout.grid.size, -terms.NEVER)
        self._entrant = filled(layout.grid.size)
        self._doors: list[int] = layout.doors.tolist()
        inboxes = self.trays["kind"] == terms.INBOX
        self._desks = np.flatnonzero(inboxes & (self.trays["stage"] == terms.RECEPTION))
        self.gate = RequestGate(self)
        self._watch = Watch(self) if self.scale.watch_liveness else None
        self.tamper = tamper.at(self)

    @property
    def seconds(self) -> int:
        return self.now * self._process.step_s

    def name(self, agent: int) -> str:
        return f"agent_{self.span.start + agent}"

    def stream(self, *names: str) -> Array:
        return stream(self._seed, self.number, *names)

    def emit(self, event: str, reason_code: str, agent: int | None = None) -> None:
        """Record that a detector fired, and about whom."""
        name = None if agent is None or agent >= self.hub else self.name(agent)
        self.emits.append({"emit": event, "reason_code": reason_code, "agent": name, "t": self.now})

    def judge(self, actions: Array, reasons: Array) -> None:
        judge(
            *(actions, reasons, self.agents, self.facts, self.trays, self.distance),
            *(self.exits, self.level, self.layout.permitted, self._entrant, self.now),
        )

    def step(self, actions: Array, reasons: Array) -> None:
        self._receive(actions, reasons)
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
        self.tamper.stepped(self)
        self.blackboard.publish()
        if self._watch:
            self._watch.tick()

    def _receive(self, actions: Array, reasons: Array) -> None:
        """From what the method wants to what the engine believes that each agent asked for."""
        strict, tamper = self.scale.strict_signatures, self.tamper
        if self.scale.check_arguments:
            pass_checked_commands(self, actions)
        else:
            tamper.commands(self, actions)
        if strict:
            self.signer.sign(actions, self._everyone, self.now)
        tamper.actions(self, actions)
        if strict:
            self.signer.verify(actions, self._everyone, self.now, reasons)
        if forged := tamper.forgeries(self, actions):
            agents, rows = forged
            verdicts = np.zeros(len(rows), np.int64)
            if strict:
                self.signer.verify(rows, agents, self.now, verdicts)
            for place in np.flatnonzero(verdicts).tolist():
                self.emit(ACTION_REFUSED, terms.REASONS[verdicts[place]], int(agents[place]))
            actions[agents[verdicts == terms.OK]] = rows[verdicts == terms.OK]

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
