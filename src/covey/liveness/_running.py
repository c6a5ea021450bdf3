"""Playing a scenario on the simulator's clock and network."""

import asyncio
import functools
import os
import random
import unicodedata
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from covey._clock import VirtualLoop
from covey._detectors.detector import DetectorMaker, FailureDetector
from covey._detectors.lookup import find_detector, make_detector
from covey._detectors.monitor import Monitor
from covey._errors import require_number
from covey._network import Network
from covey.liveness._judging import PeerRecord, ScenarioReport, judge
from covey.liveness._scenario import Peer, Scenario, Span, read_scenario

# No peer can have this name.
_OBSERVER = ""
_MAX_SAMPLES = 5000


def run_scenario(
    scenario: str | os.PathLike[str] = "outage",
    *,
    seed: int | None = None,
    detector: str | DetectorMaker | None = None,
    settings: Mapping[str, Any] | None = None,
    probes: int | None = None,
) -> ScenarioReport:
    """Test a failure detector on a simulated network. Arguments override the scenario file.

    Args:
        scenario: A YAML file, or a shipped scenario's name.
        seed: Seeds the network's delays and losses.
        detector: A detector's name or class.
        settings: Its keyword arguments.
        probes: How many probes must go unanswered before a peer counts as gone.

    Returns:
        What was suspected when, and each validator's verdict.

    Raises:
        UsageError: The file or an option is wrong.
    """
    name, given = read_scenario(scenario)
    detector = detector or given.detector
    maker = find_detector(detector) if isinstance(detector, str) else detector
    own = (values for key, values in given.settings.items() if find_detector(key) is maker)
    made = make_detector(maker, {**next(own, {}), **(settings or {})})
    seed = given.seed if seed is None else seed
    probes = given.probes if probes is None else probes
    require_number("probes", probes, whole=True)
    simulation = _Simulation(given, made, seed, probes)
    VirtualLoop().run(simulation.play())
    report = judge(
        name, given, type(made).__name__, seed, probes, list(simulation.records.values())
    )
    threshold = getattr(made, "threshold", None)
    return replace(report, threshold=threshold) if isinstance(threshold, int | float) else report


def _within(spans: list[Span], now: float) -> Span | None:
    return next((span for span in spans if span[0] <= now < span[1]), None)


class _Simulation:
    def __init__(
        self, scenario: Scenario, detector: FailureDetector, seed: int, probes: int
    ) -> None:
        self._scenario = scenario
        self._seed = seed
        self._network = Network()
        self._peers = {peer.name: peer for peer in scenario.peers}
        self._probe_losses = random.Random(f"{seed} probes")
        self._monitor = Monitor(
            detector, interval=scenario.verdict_every, probe=self._probe, probes=probes
        )
        self.records = {
            peer.name: PeerRecord(peer.name, sorted(peer.outages), sorted(peer.partitions))
            for peer in scenario.peers
        }

    async def play(self) -> None:
        loop = self._loop = asyncio.get_running_loop()
        for peer in self._scenario.peers:
            self._monitor.heartbeat(peer.name, now=0)
            # Its own generator, so that its heartbeats are the same whatever the observer does.
            name = unicodedata.normalize("NFC", peer.name)  # an accent has two spellings
            self._beat_later(peer, random.Random(f"{self._seed} {name}"))
            for start, end in peer.partitions:
                loop.call_at(
                    start, functools.partial(self._network.partition, peer.name, until=end)
                )
        await self._observe()

    async def _observe(self) -> None:
        scenario, monitor = self._scenario, self._monitor
        verdicts = int(scenario.duration / scenario.verdict_every)
        stride = 1 + verdicts // _MAX_SAMPLES
        for number in range(1, verdicts + 1):
            now = number * scenario.verdict_every
            await asyncio.sleep(now - self._loop.time())
            if scenario.observer_pauses and _within(scenario.observer_pauses, now):
                continue
            gone = monitor.check(now=now)
            for name, record in self.records.items():
                record.note_verdict(now, name in gone)
                if number % stride == 0:
                    record.phi.append((round(now, 6), monitor.detector.phi(name, now=now)))

    def _send(self, source: str, target: str, deliver: Any, rng: random.Random) -> None:
        fault: Any = "drop" if rng.random() < self._scenario.loss else None
        self._network.send(source, target, deliver, latency=self._scenario.latency, fault=fault)

    def _beat_later(self, peer: Peer, rng: random.Random) -> None:
        now = self._loop.time()
        pace = next(pace for pace in reversed(peer.heartbeats) if pace.start <= now)
        self._loop.call_later(pace.draw(rng), self._beat, peer, rng)

    def _beat(self, peer: Peer, rng: random.Random) -> None:
        if outage := _within(peer.outages, self._loop.time()):
            self._loop.call_at(outage[1], self._beat, peer, rng)
            return
        self.records[peer.name].heartbeats += 1
        heard = functools.partial(self._hear, self._monitor.heartbeat, peer.name)
        self._send(peer.name, _OBSERVER, heard, rng)
        self._beat_later(peer, rng)

    def _hear(self, note: Any, peer: str) -> None:
        now = self._loop.time()
        if not _within(self._scenario.observer_pauses, now):
            note(peer, now=now)

    def _probe(self, name: str) -> None:
        def answer() -> None:
            if not _within(self._peers[name].outages, self._loop.time()):
                heard = functools.partial(self._hear, self._monitor.answered, name)
                self._send(name, _OBSERVER, heard, self._probe_losses)

        self.records[name].probes += 1
        self._send(_OBSERVER, name, answer, self._probe_losses)
