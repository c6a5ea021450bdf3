"""A scenario file: peers, their heartbeats and outages, the network, and the bounds to meet."""

import itertools
import math
import os
import random
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from covey._errors import UsageError, suggest
from covey._yaml import read_yaml

_SHIPPED = Path(__file__).with_name("scenarios")
_MAX_EVENTS = 20_000_000

Time = Annotated[float, Meta(ge=0, le=1e9)]
Length = Annotated[float, Meta(ge=1e-3, le=1e9)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Span = tuple[Time, Time]


class _Strict(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    pass


class Pace(_Strict, frozen=True):
    """A peer's heartbeat intervals from `start` on: uniform, plus an optional Pareto tail."""

    uniform: tuple[Length, Length] = (10, 20)
    tail_scale: Time = 0
    tail_shape: Annotated[float, Meta(gt=1, le=100)] = 2.5
    start: Time = 0

    def draw(self, rng: random.Random) -> float:
        tail = self.tail_scale and self.tail_scale * (rng.paretovariate(self.tail_shape) - 1)
        return rng.uniform(*self.uniform) + tail


class Peer(_Strict, frozen=True):
    name: Annotated[str, Meta(min_length=1)]
    heartbeats: Annotated[list[Pace], Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: [Pace()]
    )
    outages: list[Span] = []
    partitions: list[Span] = []


class Scenario(_Strict, frozen=True):
    peers: Annotated[list[Peer], Meta(min_length=1)]
    description: str = ""
    duration: Length = 500
    seed: int = 42
    warm_up: Time = 100
    verdict_every: Length = 3
    detector: str = "phi_accrual"
    settings: dict[str, dict[str, Any]] = {}
    probes: Annotated[int, Meta(ge=0, le=100)] = 0
    loss: Share = 0
    latency: Time = 0
    observer_pauses: list[Span] = []
    max_detection: Length = 60
    max_mistakes: Annotated[int, Meta(ge=0)] = 0


def shipped() -> list[str]:
    """The names of the built-in scenarios."""
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def read_scenario(given: str | os.PathLike[str]) -> tuple[str, Scenario]:
    """The name and content of a scenario file or a built-in scenario."""
    path = Path(given)
    if not path.is_file() and str(given).removesuffix(".yaml") in shipped():
        path = _SHIPPED / f"{path.stem}.yaml"
    elif not path.exists():
        raise UsageError(f'No scenario file "{given}". {suggest(given, shipped())}')
    try:
        scenario = msgspec.convert(read_yaml(path), Scenario, strict=False)
        _check(scenario)
    except msgspec.ValidationError as error:
        message = str(error).replace("$.", "")
        if unknown := re.search("unknown field `(.*?)`", message):
            shape = Pace if "heartbeats[" in message else Peer if "peers[" in message else Scenario
            message += f". {suggest(unknown[1], shape.__struct_fields__)}"
        raise UsageError(f"{path}: {message}") from None
    return path.stem, scenario


def _check(scenario: Scenario) -> None:
    def require(condition: bool, message: str) -> None:
        if not condition:
            raise msgspec.ValidationError(message)

    def require_in_order(place: str, spans: list[Span]) -> None:
        times = list(itertools.chain.from_iterable(sorted(spans)))
        apart = all(earlier < later for earlier, later in itertools.pairwise(times))
        require(apart, f"{place} must be [start, end] pairs that do not touch or overlap.")

    names = [peer.name for peer in scenario.peers]
    require(len(set(names)) == len(names), "two peers have the same name. Rename one.")
    require(scenario.warm_up < scenario.duration, "warm_up must be less than duration.")
    require(
        scenario.verdict_every <= scenario.duration,
        "verdict_every is longer than duration, so the detector would never be asked. Shorten it.",
    )
    require_in_order("observer_pauses", scenario.observer_pauses)
    events = scenario.duration / scenario.verdict_every * len(names)
    for peer in scenario.peers:
        require_in_order(f"{peer.name}: outages and partitions", peer.outages + peer.partitions)
        starts = [pace.start for pace in peer.heartbeats]
        ordered = starts[0] == 0 and starts == sorted(set(starts))
        require(ordered, f"{peer.name}: heartbeats must start at 0, and each later than the last.")
        for pace in peer.heartbeats:
            require(pace.uniform[0] <= pace.uniform[1], f"{peer.name}: uniform must be [min, max].")
        events += scenario.duration / min(math.fsum(p.uniform) / 2 for p in peer.heartbeats)
    require(events <= _MAX_EVENTS, f"it has over {_MAX_EVENTS:,} events. Shorten its duration.")
