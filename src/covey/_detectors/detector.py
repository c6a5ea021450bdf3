"""What a failure detector is."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import msgspec

DECIMALS = 6


class Suspicion(msgspec.Struct, frozen=True):
    """A detector's view of one peer. `silence` is `None` for a peer that was never heard."""

    peer: str
    suspected: bool
    phi: float
    silence: float | None


@runtime_checkable
class FailureDetector(Protocol):
    """A pure function of the heartbeats it was given and of `now`. It reads no clock."""

    def heartbeat(self, peer: str, *, now: float) -> None: ...

    def suspect(self, peer: str, *, now: float) -> bool: ...

    def phi(self, peer: str, *, now: float) -> float: ...

    def report(self, peer: str, *, now: float) -> Suspicion: ...

    def known_peers(self) -> list[str]: ...


DetectorMaker = Callable[..., FailureDetector]
