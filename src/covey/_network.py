"""A simulated network between named nodes, on the running loop's clock."""

import asyncio
import math
from collections.abc import Callable
from typing import Literal

MessageFault = Literal["delay", "drop", "duplicate", "reorder"]


class Network:
    def __init__(self) -> None:
        self._cut_off: dict[str, float] = {}
        self._held: list[Callable[[], None]] = []

    def partition(self, node: str, *, until: float = math.inf) -> None:
        """Nothing reaches `node` or leaves it, though it goes on running."""
        self._cut_off[node] = until

    def heal(self) -> None:
        self._cut_off.clear()
        self.lose_held()

    def lose_held(self) -> None:
        self._held.clear()

    @property
    def is_healthy(self) -> bool:
        """Whether a message with no fault of its own is sure to arrive, and to change nothing."""
        return not (self._cut_off or self._held)

    def reaches(self, node: str) -> bool:
        return asyncio.get_running_loop().time() >= self._cut_off.get(node, -math.inf)

    def send(
        self,
        source: str,
        target: str,
        deliver: Callable[[], object],
        *,
        latency: float = 0,
        fault: MessageFault | None = None,
        seconds: float = 0,
    ) -> None:
        """`seconds` is how long a delay lasts, or how long a message waits to be overtaken."""
        if fault == "drop" or not (self.reaches(source) and self.reaches(target)):
            return
        loop = asyncio.get_running_loop()

        def arrive() -> None:
            if self.reaches(target):
                deliver()
                if fault == "duplicate":
                    deliver()
                for overtaken in list(self._held):
                    loop.call_later(1e-3, overtaken)

        def release() -> None:
            if release in self._held:
                self._held.remove(release)
                arrive()

        if fault == "reorder":
            self._held.append(release)
            loop.call_later(latency + seconds, release)
        else:
            loop.call_later(latency + (seconds if fault == "delay" else 0), arrive)
