"""Heartbeats from the agents to the hub, judged by covey's failure detector. Times are steps."""

import numpy as np

from covey._detectors.monitor import Monitor
from covey._detectors.phi_accrual import PhiAccrual
from covey.lab._defences import AGENT_GONE
from covey.lab._network import Network
from covey.lab._site_state import SiteState

_BEAT, _PROBE, _ANSWER = range(20, 23)
_BEAT_STEPS = 6


class Watch:
    """Keeps `site.gone`. Coordinators give those agents' jobs to others until they are heard."""

    def __init__(self, site: SiteState) -> None:
        self._site, self._everyone = site, np.arange(site.hub)
        self._network = Network(site, "heartbeats", 3 * site.hub)
        self._monitor = Monitor(
            PhiAccrual(first_interval=_BEAT_STEPS),
            interval=_BEAT_STEPS,
            probe=lambda peer: self._network.send(_PROBE, site.hub, int(peer)),
            probes=2,
        )
        for agent in range(site.hub):  # the staff list: one who never beats is missed too
            self._monitor.heartbeat(str(agent), now=site.now)

    def tick(self) -> None:
        """Call it after every step. Every few, the agents beat and the hub judges."""
        site = self._site
        if site.now % _BEAT_STEPS:
            return
        gone = site.crashed.nonzero()[0].tolist() if site.all_seeing else self._silent()
        for agent in gone:
            if agent not in site.gone:
                site.emit(AGENT_GONE, "SUSPECTED", agent)
            site.recover(agent)
        site.gone = gone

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
