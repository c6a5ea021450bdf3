"""Sends heartbeats from the agents to the hub, and checks them with covey's failure detector."""

import numpy as np

from covey._detectors.monitor import Monitor
from covey._detectors.phi_accrual import PhiAccrual
from covey.lab._defences import AGENT_SUSPECTED
from covey.lab._network import Network
from covey.lab._site_state import SiteState

_BEAT, _PROBE, _ANSWER = range(20, 23)
_BEAT_STEPS = 6


class HeartbeatMonitor:
    """Maintains `site.suspected`, whose jobs the hub gives to others. Times are in steps."""

    def __init__(self, site: SiteState) -> None:
        self._site, self._everyone = site, np.arange(site.num_agents)
        self._network = Network(site, "heartbeats", 3 * site.num_agents)
        self._monitor = Monitor(
            PhiAccrual(first_interval=_BEAT_STEPS),
            interval=_BEAT_STEPS,
            probe=lambda peer: self._network.send(_PROBE, site.hub, int(peer)),
            probes=2,
        )
        for agent in range(site.num_agents):  # so that one that never sends is suspected too
            self._monitor.heartbeat(str(agent), now=site.now)

    def tick(self) -> None:
        """Call after every step. Every few steps, it sends and checks the heartbeats."""
        site = self._site
        if site.now % _BEAT_STEPS:
            return
        gone = site.crashed.nonzero()[0].tolist() if site.all_seeing else self._silent()
        for agent in gone:
            if agent not in site.suspected:
                site.emit(AGENT_SUSPECTED, "SUSPECTED", agent)
            site.recover(agent)
        site.suspected = gone

    def _silent(self) -> list[int]:
        self._network.send(_BEAT, self._everyone, self._site.hub)
        self._listen()
        if self._network.queued:
            self._listen()
        while self._site.heard_again:
            self._monitor.answered(str(self._site.heard_again.pop()), now=self._site.now)
        return [int(peer) for peer in self._monitor.check(now=self._site.now)]

    def _listen(self) -> None:
        now, inbox = self._site.now, self._network.exchange()
        for sender, receiver, topic in inbox[["sender", "receiver", "topic"]].tolist():
            if topic == _BEAT:
                self._monitor.heartbeat(str(sender), now=now)
            elif topic == _ANSWER:
                self._monitor.answered(str(sender), now=now)
            elif topic == _PROBE:
                self._network.send(_ANSWER, receiver, sender)
