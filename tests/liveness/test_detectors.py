import math
import random
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.liveness import FailureDetector, FixedTimeout, Monitor, PhiAccrual, Suspicion


def fed(detector, intervals, now=0.0):
    detector.heartbeat("p", now=now)
    for interval in intervals:
        detector.heartbeat("p", now=(now := now + interval))
    return now


def jitter(count, low=10, high=20):
    """Evenly spread, so that the figures are those of the distribution itself."""
    values = [low + (high - low) * (n + 0.5) / count for n in range(count)]
    random.Random(1).shuffle(values)
    return values


def silence_needed(detector, now):
    return next(n / 10 for n in range(10_000) if detector.suspect("p", now=now + n / 10))


def test_the_known_figures():
    detector = PhiAccrual()
    now = fed(detector, jitter(200))
    assert detector.phi("p", now=now + 20) == pytest.approx(1.38, abs=0.005)
    assert silence_needed(detector, now) == pytest.approx(31.2, abs=0.11)
    assert detector.report("p", now=now + 1000) == Suspicion("p", True, 18, 1000)


@settings(max_examples=60)
@given(st.lists(st.floats(10, 14), min_size=5, max_size=60), st.floats(0, 30), st.integers(5, 30))
def test_phi_is_the_gaussian_tail_of_the_window(intervals, silence, window):
    detector = PhiAccrual(window=window)
    now, kept = fed(detector, intervals), intervals[-window:]
    z = (silence - statistics.fmean(kept)) / max(statistics.pstdev(kept), 1)
    expected = -math.log10(max(math.erfc(z / math.sqrt(2)) / 2, 1e-18))
    assert detector.phi("p", now=now + silence) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("count", [13, 200])
def test_an_outage_does_not_poison_the_window(count):
    detector = PhiAccrual()
    now = fed(detector, jitter(count))
    before = silence_needed(detector, now)
    assert silence_needed(detector, fed(detector, [120], now)) == before


@pytest.mark.parametrize("pace", [jitter(40, 55, 65), [15, 90] * 20])
def test_a_lasting_change_of_pace_is_learned(pace):
    detector = PhiAccrual()
    now = fed(detector, jitter(200) + pace)
    assert max(pace) < silence_needed(detector, now) < 4 * max(pace)


@pytest.mark.parametrize("intervals", range(5))
def test_a_peer_that_dies_young_is_suspected(intervals):
    detector = PhiAccrual()
    assert 20 < silence_needed(detector, fed(detector, [15] * intervals)) < 60


@pytest.mark.parametrize("detector", [PhiAccrual(), FixedTimeout(timeout=16)])
def test_unknown_peers_and_late_heartbeats(detector):
    assert isinstance(detector, FailureDetector)
    assert detector.report("p", now=99) == Suspicion("p", False, 0, None)
    now = fed(detector, jitter(20))
    before = detector.report("p", now=now + 17)
    for stale in (now, now - 5):
        detector.heartbeat("p", now=stale)
    assert (detector.report("p", now=now + 17), detector.known_peers()) == (before, ["p"])


def test_a_threshold_that_cannot_be_reached_is_refused():
    with pytest.raises(covey.UsageError, match="would suspect nobody"):
        PhiAccrual(threshold=19)


def test_a_suspicion_is_confirmed_by_probes():
    probed = []
    monitor = Monitor(FixedTimeout(timeout=2), interval=1, probe=probed.append, probes=2)
    for peer in ("slow", "dead"):
        monitor.heartbeat(peer, now=0)
    verdicts = []
    for now in range(1, 7):
        verdicts.append(monitor.check(now=now))
        if probed[-2:-1] == ["slow"]:
            monitor.answered("slow", now=now)
    assert verdicts == [[], [], [], [], ["dead"], ["dead"]]
    assert probed.count("dead") == 2


def test_an_observer_that_was_paused_suspects_nobody_on_waking():
    monitor = Monitor(FixedTimeout(timeout=5), interval=1)
    monitor.heartbeat("p", now=0)
    monitor.check(now=1)
    assert [now for now in range(500, 507) if monitor.check(now=now)] == [505, 506]
