"""Confirming a detector's suspicion with probes, before a peer is declared gone."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from covey._detectors.detector import DetectorMaker, FailureDetector
from covey._detectors.lookup import find_detector, make_detector
from covey._errors import UsageError, require_number, require_seconds
from covey._stored_names import stored_as


class _Watched:
    __slots__ = ("excused", "heard", "unanswered")

    def __init__(self, now: float) -> None:
        self.heard = now
        # Seconds of the silence since then that do not count, because the observer was paused or
        # the peer answered a probe.
        self.excused = 0.0
        self.unanswered = 0


class Monitor:
    """Asks a detector about each peer, and probes those that it suspects.

    It reads no clock. If `check` is called more than an interval late, the monitor assumes that its
    own process was paused, and does not count that time as silence.

    Args:
        detector: Judges the silences.
        interval: The seconds between your calls of `check`.
        probe: Called with a suspected peer, once at each check.
        probes: How many probes in a row a peer must miss before it counts as gone.

    Raises:
        UsageError: A number is out of range.
    """

    def __init__(
        self,
        detector: FailureDetector,
        *,
        interval: float,
        probe: Callable[[str], object] | None = None,
        probes: int = 3,
    ) -> None:
        require_seconds("interval", interval)
        require_number("probes", probes, whole=True)
        self.detector = detector
        self._interval = interval
        self._probe = probe
        self._probes = probes
        self._checked: float | None = None
        self._peers: dict[str, _Watched] = {}

    def heartbeat(self, peer: str, *, now: float) -> None:
        """Note that a peer was heard.

        Args:
            peer: Its name.
            now: The time in seconds.
        """
        self.detector.heartbeat(peer, now=now)
        self._peers[peer] = _Watched(now)

    def answered(self, peer: str, *, now: float) -> None:
        """Note a sign of life, such as a reply to a probe, that is not a heartbeat.

        It ends the peer's silence, but the detector does not learn an interval from it.

        Args:
            peer: Its name.
            now: The time in seconds.
        """
        if watched := self._peers.get(peer):
            watched.excused = max(0.0, now - watched.heard)
            watched.unanswered = 0

    def check(self, *, now: float) -> list[str]:
        """Probe the peers that are suspected.

        Args:
            now: The time in seconds.

        Returns:
            The peers that are gone.
        """
        checked, self._checked = self._checked, now
        if checked is not None and now - checked > 2 * self._interval:
            for watched in self._peers.values():
                watched.excused += now - max(checked, watched.heard + watched.excused)
        gone = []
        for peer, watched in list(self._peers.items()):
            if not self.detector.suspect(peer, now=now - watched.excused):
                watched.unanswered = 0
            elif self._probe is None or watched.unanswered >= self._probes:
                gone.append(peer)
            else:
                watched.unanswered += 1
                self._probe(peer)
        return gone


@stored_as("Liveness")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Liveness:
    """How a group detects a hung member. Each turn gets a detector of its own.

    Args:
        detector: A detector's name or class.
        settings: Its keyword arguments.
        interval: Seconds between checks, and between probes.
        probes: How many probes in a row a member must miss before it is suspected.
        patience: Seconds for which a tool with no `timeout` may run before its silence counts.

    Raises:
        UsageError: An argument is wrong.
    """

    detector: str | DetectorMaker = "phi_accrual"
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    interval: float = 1
    probes: int = 3
    patience: float = 30

    def __post_init__(self) -> None:
        require_seconds("interval", self.interval)
        require_seconds("patience", self.patience)
        require_number("probes", self.probes, whole=True)
        if not isinstance(self.settings, Mapping):
            raise UsageError("settings must be a table, such as { threshold = 10 }.")
        maker = find_detector(self.detector) if isinstance(self.detector, str) else self.detector
        make_detector(maker, self.settings)
        object.__setattr__(self, "_maker", maker)


def monitor_for(liveness: Liveness, probe: Callable[[str], object]) -> Monitor:
    """A monitor with a new detector, for one turn."""
    detector = vars(liveness)["_maker"](**liveness.settings)
    return Monitor(detector, interval=liveness.interval, probe=probe, probes=liveness.probes)
