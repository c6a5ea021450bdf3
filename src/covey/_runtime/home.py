"""Where runs live when that is not the local store, which then only mirrors what was looked at."""

from __future__ import annotations

import dataclasses
import importlib.util
from typing import TYPE_CHECKING, Protocol, TypeVar

from covey._errors import UsageError, missing_extra

if TYPE_CHECKING:
    from covey._runtime.driver import Request
    from covey._runtime.entries import Resolved
    from covey._runtime.result import Result
    from covey._runtime.shared import Operation
    from covey._runtime.store import Store
    from covey._runtime.stream import Listener
    from covey._runtime.team import Team

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Temporal:
    """Where a Temporal service is. Groups on one `task_queue` share data as in one store."""

    address: str
    namespace: str = "default"
    task_queue: str = "covey"

    @classmethod
    def parse(cls, text: object) -> Temporal:
        """From "host:port", which may go on with "/namespace" and then "/task queue"."""
        address, *rest = text.split("/") if isinstance(text, str) else [""]
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and all(rest) and len(rest) <= 2):
            raise UsageError(
                f'temporal must look like "127.0.0.1:7233" or "host:port/namespace/task_queue", '
                f"not {text!r}."
            )
        return cls(address, *rest)

    def open(self) -> Store:
        """A store in memory, which mirrors the runs that are looked at."""
        if importlib.util.find_spec("temporalio") is None:
            raise missing_extra("temporal", "A group on Temporal")
        from covey._temporal.client import Mirror

        return Mirror(self)


class Home(Protocol):
    async def drive(self, team: Team, request: Request, listener: Listener | None) -> Result:
        """Start or resume a run there, and follow it until it stops."""

    def refresh(self, run_id: str) -> None:
        """Bring the mirror of one run up to date."""

    def refresh_latest(self, team: str | None, limit: int) -> None: ...

    def answer(self, run_id: str, resolved: Resolved) -> None: ...

    def cancel(self, run_id: str) -> None: ...

    def apply(self, operation: Operation[T]) -> T:
        """Apply an operation to the shared data, from outside any run."""
