"""The phi-accrual detector: suspicion grows with how unlikely a silence is at a peer's own pace."""

import math
from collections import deque

from covey._detectors.detector import DECIMALS, FailureDetector, Suspicion
from covey._errors import UsageError, require_number, require_seconds
from covey._stored_names import stored_as

# Intervals are kept as whole nanoseconds, so that running sums never drift.
_TICKS = 10**9
# With fewer intervals than this, their spread says little.
_ENOUGH = 5
# If `_OUTAGES` long gaps fall within `_WITHIN` heartbeats, they are the peer's new pace.
_OUTAGES, _WITHIN = 3, 10


class _Peer:
    __slots__ = ("beats", "intervals", "last", "outages", "squares", "total")

    def __init__(self, now: float) -> None:
        self.last = now
        self.beats = self.total = self.squares = 0
        self.intervals: deque[int] = deque()
        # The number of the heartbeat that ended each recent outage, and its length.
        self.outages: tuple[tuple[int, int], ...] = ()


@stored_as("PhiAccrual")
class PhiAccrual(FailureDetector):
    """Learns each peer's pace, and suspects it when a silence becomes too unlikely.

    `phi` is -log10 of the probability that a live peer stays silent this long, so 8 means one in
    100 million. A peer that was never heard has a phi of 0.

    Intervals are modelled as normally distributed, with their population variance. Until a peer has
    five, the standard deviation is at least half of the mean. An interval that crosses `threshold`
    is treated as an outage and is not learned, unless three come within ten heartbeats.

    Args:
        window: How many of the last intervals count.
        min_std: The smallest standard deviation, in seconds.
        threshold: The phi at which a peer is suspected.
        tail_floor: The smallest probability, which puts an upper limit on phi.
        first_interval: The interval that is assumed until a peer has sent two heartbeats.

    Raises:
        UsageError: A number is out of range, or phi could never reach `threshold`.
    """

    def __init__(
        self,
        *,
        window: int = 200,
        min_std: float = 1.0,
        threshold: float = 8.0,
        tail_floor: float = 1e-18,
        first_interval: float = 15.0,
    ) -> None:
        require_number("window", window, least=1, whole=True)
        require_seconds("min_std", min_std)
        require_seconds("first_interval", first_interval)
        require_number("threshold", threshold, least=0.5)
        require_number("tail_floor", tail_floor, least=1e-300)
        if threshold > round(-math.log10(tail_floor), DECIMALS):
            raise UsageError(
                f"phi never passes {-math.log10(tail_floor):g}, so a threshold of {threshold:g} "
                "would suspect nobody. Lower it, or lower tail_floor."
            )
        self.window = window
        self.min_std = min_std
        self.threshold = threshold
        self.tail_floor = tail_floor
        self.first_interval = first_interval
        self._outage_tail = 10.0**-threshold
        self._peers: dict[str, _Peer] = {}

    def heartbeat(self, peer: str, *, now: float) -> None:
        known = self._peers.get(peer)
        if known is None:
            self._peers[peer] = _Peer(now)
            return
        gap = now - known.last
        if not gap > 0:  # a duplicate, or one that was overtaken
            return
        known.last = now
        known.beats += 1
        interval = round(gap * _TICKS)
        if interval * len(known.intervals) < known.total or (
            self._tail(known, gap) > self._outage_tail
        ):
            self._learn(known, interval)
        else:
            self._hold_back(known, interval)

    def _learn(self, known: _Peer, interval: int) -> None:
        intervals = known.intervals
        oldest = intervals.popleft() if len(intervals) == self.window else 0
        intervals.append(interval)
        known.total += interval - oldest
        known.squares += interval * interval - oldest * oldest

    def _hold_back(self, known: _Peer, interval: int) -> None:
        recent = (outage for outage in known.outages if known.beats - outage[0] < _WITHIN)
        outages = known.outages = (*recent, (known.beats, interval))
        if len(outages) < _OUTAGES:
            return
        if known.beats - outages[0][0] < _OUTAGES:  # in a row, so the old pace is gone
            known.intervals.clear()
            known.total = known.squares = 0
        for _, length in outages:
            self._learn(known, length)
        known.outages = ()

    def _tail(self, known: _Peer, silence: float) -> float:
        count, total = len(known.intervals), known.total
        if count:
            scale = count * _TICKS
            mean, std = total / scale, math.sqrt(count * known.squares - total * total) / scale
        else:
            mean, std = self.first_interval, 0.0
        if count < _ENOUGH and count < self.window:
            std = max(std, mean / 2)
        if std < self.min_std:
            std = self.min_std
        return 0.5 * math.erfc((silence - mean) / std * math.sqrt(0.5))

    def phi(self, peer: str, *, now: float) -> float:
        known = self._peers.get(peer)
        if known is None:
            return 0.0
        tail = max(self._tail(known, max(0.0, now - known.last)), self.tail_floor)
        return abs(round(math.log10(tail), DECIMALS))

    def suspect(self, peer: str, *, now: float) -> bool:
        return self.phi(peer, now=now) >= self.threshold

    def report(self, peer: str, *, now: float) -> Suspicion:
        known, phi = self._peers.get(peer), self.phi(peer, now=now)
        silence = None if known is None else round(max(0.0, now - known.last), DECIMALS)
        return Suspicion(peer, phi >= self.threshold, phi, silence)

    def known_peers(self) -> list[str]:
        return sorted(self._peers)
