"""A detector with a fixed timeout."""

from covey._detectors.detector import DECIMALS, FailureDetector, Suspicion
from covey._errors import require_seconds
from covey._stored_names import stored_as


@stored_as("FixedTimeout")
class FixedTimeout(FailureDetector):
    """Suspects a peer after a fixed silence. `phi` is the silence divided by `timeout`.

    Args:
        timeout: The longest silence, in seconds.

    Raises:
        UsageError: `timeout` is not above 0.
    """

    def __init__(self, *, timeout: float) -> None:
        require_seconds("timeout", timeout)
        self.timeout = timeout
        self._last: dict[str, float] = {}

    def heartbeat(self, peer: str, *, now: float) -> None:
        self._last[peer] = max(now, self._last.get(peer, now))

    def suspect(self, peer: str, *, now: float) -> bool:
        return now - self._last.get(peer, now) > self.timeout

    def phi(self, peer: str, *, now: float) -> float:
        return round(max(0.0, now - self._last.get(peer, now)) / self.timeout, DECIMALS)

    def report(self, peer: str, *, now: float) -> Suspicion:
        last = self._last.get(peer)
        silence = None if last is None else round(max(0.0, now - last), DECIMALS)
        return Suspicion(peer, self.suspect(peer, now=now), self.phi(peer, now=now), silence)

    def known_peers(self) -> list[str]:
        return sorted(self._last)
