"""The interface that every store implements, and the ways in which a call to one can fail."""

import abc
import asyncio
import sys
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import TypeVar

from covey._errors import CoveyError
from covey._runtime.storage.operations import Operation
from covey._runtime.storage.places import StorePlace
from covey._runtime.storage.records import Lease

T = TypeVar("T")

# How long a call waits by default for another writer to let go of the store.
PATIENCE = 60.0


class StoreError(CoveyError):
    """The store cannot be read or written. What was recorded before is safe."""


class StoreUnavailable(StoreError):
    """The store is locked, full, read-only or out of reach. It may work again later."""


class StoreLocked(StoreUnavailable):
    """Another writer is in the way."""


class Conflict(CoveyError):
    """A run is no longer as the caller saw it. Nothing was written: read it, and decide again."""


class Fenced(CoveyError):
    """A write was refused, because its lease no longer holds. Nothing was written."""

    CANCELLED, DELETED, TAKEN_OVER = "cancelled", "deleted", "taken over"

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Storage(abc.ABC):
    """A store. No method may block the event loop on a lock or on a sync to disk."""

    # Where it is, unless that is in memory.
    place: StorePlace | None = None
    # Whether a driver that is taken for dead may be only paused, or cut off.
    locks_expire = False
    # How many calls have failed for its sake, in this process.
    failures = 0
    # How many bytes of prompts one run's journal may hold.
    room_for_prompts = sys.maxsize

    def __init__(self) -> None:
        self._turns: MutableMapping[Hashable, asyncio.Lock] = weakref.WeakValueDictionary()

    @abc.abstractmethod
    async def apply(self, operation: Operation[T], *, patience: float = PATIENCE) -> T:
        """Apply one operation, under no lease.

        Raises:
            StoreUnavailable: It is full or read-only, or stayed locked for `patience` seconds.
                If a connection broke, it may have been applied. Each is harmless to repeat.
            StoreError: It is damaged or gone.
        """

    @abc.abstractmethod
    async def commit(
        self,
        lease: Lease,
        operation: Operation[T] | None,
        entries: Callable[[T], bytes],
        *,
        synced: bool = False,
        closing: bool = False,
        patience: float = PATIENCE,
    ) -> T:
        """In one transaction: check the lease, apply `operation`, and add to the run's journal.

        This is the only way in which a drive writes, which is what makes the lease a fence.

        Args:
            lease: It must be the run's latest, and the run must exist and not be cancelled.
            operation: What to apply, if anything.
            entries: Gives the journal's next row for the operation's result, or b"" for none. It
                may be called on another thread, and again if the transaction is tried again.
            synced: Return only when it would survive a loss of power.
            closing: Accept it for a cancelled run too. It records only what has happened already.
            patience: As for `apply`.

        Raises:
            Fenced: The lease no longer holds.
            StoreError: As for `apply`. After `StoreUnavailable`, call again with the same
                `entries` object before any other commit: it then counts once.
        """

    @abc.abstractmethod
    async def try_lock(self, name: str) -> bool:
        """Take a lock unless someone has it. It is freed when its process dies, or soon after.

        A lock tells a live process from a dead one. It can be lost, so no write may rely on it.
        """

    @abc.abstractmethod
    async def unlock(self, name: str) -> None: ...

    @abc.abstractmethod
    async def is_locked(self, name: str) -> bool: ...

    async def locked_among(self, names: Sequence[str]) -> set[str]:
        return {name for name in names if await self.is_locked(name)}

    async def still_has(self, name: str) -> bool:
        """Whether a lock that this process took is still its own."""
        return True

    @abc.abstractmethod
    def is_in_step(self) -> bool:
        """Whether a commit cannot go on behind its caller's back, as it can on another thread."""

    def queue_for(self, what: Hashable) -> asyncio.Lock:
        """A first-come, first-served lock among the tasks of the running loop that want `what`."""
        return self._turns.setdefault((id(asyncio.get_running_loop()), what), asyncio.Lock())
