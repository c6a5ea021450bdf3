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
    """Decides from a peer's heartbeats whether it has been silent for too long.

    It must not read a clock. Its answers depend only on the heartbeats that it was given and on
    `now`, so that they can be simulated.
    """

    def heartbeat(self, peer: str, *, now: float) -> None:
        """Note that a peer was heard.

        Args:
            peer: Its name.
            now: The time in seconds, on any clock that does not go back.
        """

    def suspect(self, peer: str, *, now: float) -> bool:
        """Judge a peer.

        Args:
            peer: Its name.
            now: The time in seconds, on any clock that does not go back.

        Returns:
            Whether it has been silent for too long.
        """

    def phi(self, peer: str, *, now: float) -> float:
        """Measure a peer's silence.

        Args:
            peer: Its name.
            now: The time in seconds, on any clock that does not go back.

        Returns:
            A level of suspicion, from 0 up.
        """

    def report(self, peer: str, *, now: float) -> Suspicion:
        """Describe a peer.

        Args:
            peer: Its name.
            now: The time in seconds, on any clock that does not go back.

        Returns:
            `suspect`, `phi` and the length of its silence.
        """

    def known_peers(self) -> list[str]:
        """List the peers that were heard.

        Returns:
            Their names, sorted.
        """


DetectorMaker = Callable[..., FailureDetector]
