"""One site: its state together with its network, doors and defences, and how it takes a step."""

import functools
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._blackboard import Blackboard
from covey.lab._coordinator import AllSeeingCoordinator, Coordinator, NetworkedCoordinator
from covey.lab._defences import ACTION_REFUSED, RequestGate, pass_checked_commands
from covey.lab._doors import Doors
from covey.lab._heartbeats import HeartbeatMonitor
from covey.lab._layout import Layout
from covey.lab._process import carry_out, pass_time
from covey.lab._replica import ReplicaDetails
from covey.lab._signing import Ed25519, KeyedTags
from covey.lab._site_state import MessageCounts, SiteState
from covey.lab._tamper import Tamper
from covey.lab._terms import Array, filled


class Site(SiteState):
    def __init__(
        self,
        layout: Layout,
        number: int,
        span: slice,
        agents: Array,
        distance: Array,
        seed: int,
        tamper: Tamper[Any],
    ) -> None:
        super().__init__(layout, number, span, agents, distance, seed)
        scheme = Ed25519 if self.scale.signature_scheme == "ed25519" else KeyedTags
        self.signer: Ed25519 | KeyedTags = scheme(self.keys)
        self.blackboard = Blackboard(self)
        self.doors = Doors(self)
        self.gate = RequestGate(self)
        self._everyone = np.arange(self.num_agents)
        self._done_at = filled(len(self.trays), 0)
        # Called after each step to send messages. A channel is only added once a method uses it.
        self._senders = [self.blackboard.publish]
        if self.scale.watch_liveness:
            self._senders.append(HeartbeatMonitor(self).tick)
        self.tamper = tamper.at(self)

    @functools.cached_property
    def coordinator(self) -> Coordinator:
        """The hub's view for a central planner. Agents start reporting when it is first used."""
        if self.all_seeing:
            return AllSeeingCoordinator(self)
        coordinator = NetworkedCoordinator(self, self.blackboard.hub_view())
        self._senders.append(coordinator.hear_reports)
        return coordinator

    @functools.cached_property
    def details(self) -> ReplicaDetails:
        """The extra replica data behind `Replica.snapshot`. It is only sent once it is used."""
        details = ReplicaDetails(self)
        self._senders.append(details.publish)
        return details

    def step(self, actions: Array, reasons: Array) -> None:
        """Carry out the actions that are allowed, and advance time by one step."""
        self._receive(actions, reasons)
        self.judge(actions, reasons)
        holders, specimens, done_at, trays = self.holders, self.specimens, self._done_at, self.trays
        tokenless = carry_out(
            actions,
            reasons,
            self.agents,
            holders,
            specimens,
            done_at,
            trays,
            self.exits,
            self.doors.opened_at,
            self.served,
            self.layout.process.step_s,
            self.now,
        )
        self.doors.stepped(tokenless > 0)
        self.now = now = self.now + 1
        self.arrived = pass_time(holders, specimens, done_at, trays, self.facts, self.arrived, now)
        self.tamper.stepped(self)
        for send in self._senders:
            send()

    def end_warm_up(self) -> None:
        """Reset the counters, so that the metrics leave the warm-up out."""
        self.tally.clear()
        self.served[:] = self.blackboard.view_ages[:] = 0
        self.messages = MessageCounts(np.zeros_like(self.messages.latencies))

    def _receive(self, actions: Array, reasons: Array) -> None:
        """Pass the actions through argument checks, signing, any attack, and verification."""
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
