"""A store in memory. At each write the process can be killed, or the store can let it down."""

import asyncio
from collections.abc import Callable
from hashlib import sha256
from typing import Any, TypeVar

from covey._clock import now
from covey._runtime import (
    PATIENCE,
    Lease,
    MemoryStorage,
    Overrides,
    StoreError,
    StoreUnavailable,
    current_turn,
)
from covey._runtime import operations as op
from covey.sim._faults import Fault
from covey.sim._updates import Updates
from covey.sim._world import SimWorld, running_turn

T = TypeVar("T")

# Outages are about this long. A drive polls through one, so longer ones would only cost time.
_OUTAGE_SECONDS = 5
_SHORTEST_STALL = 1e-3


class Killed(BaseException):
    """Stops the loop, as SIGKILL stops a process."""


class FailedWrite(StoreError):
    """The fault `store.write_fails`."""


def _die() -> None:
    raise Killed


class SimStorage(MemoryStorage):
    """`take_over` is given a run's id, and must start a second driver for it."""

    def __init__(self, world: SimWorld, take_over: Callable[[str], None]) -> None:
        super().__init__()
        self._world = world
        self._take_over = take_over
        self._updates = Updates(world)
        self._written = sha256()
        self._locked: set[str] = set()
        self._run_ids: dict[int, str] = {}
        self._unavailable_until = 0.0
        self._stalled_until: dict[Lease, float] = {}
        self._world_at_last_write: tuple[float, int] | None = None

    def digest(self) -> bytes:
        """Of every journal write, with its virtual time."""
        return self._written.digest()[:8]

    def restart(self) -> None:
        self._locked.clear()

    def emptied(self) -> "SimStorage":
        """A store with nothing in it, whose digest goes on from this one's."""
        empty = SimStorage(self._world, self._take_over)
        empty._written = self._written
        return empty

    async def try_lock(self, name: str) -> bool:
        # A stalled driver has lost its lock. Nothing else here ever wants one that is taken.
        self._locked.add(name)
        return True

    async def unlock(self, name: str) -> None:
        self._locked.discard(name)

    async def is_locked(self, name: str) -> bool:
        return name in self._locked

    async def apply(self, operation: op.Operation[T], *, patience: float = PATIENCE) -> T:
        if self._unavailable_until and operation.writes and self._unavailable_until > now():
            await asyncio.sleep(self._unavailable_until - now())
        self._world.require_alive()
        if type(operation) is op.ReadOverrides:
            return Overrides()  # type: ignore[return-value]  # no operator is here to set any
        if type(operation) is op.ResumeRun and operation.entries:
            self._write(operation.entries)
        found: Any = self._apply(operation, _ignore)
        if type(operation) is op.CreateRun:
            self._run_ids[found.number] = found.id
        elif isinstance(operation, (op.ReadState, op.ReadBlocks)) and (turn := current_turn()):
            self._updates.read(turn.info, operation)
            await self._world.give_way(turn.info.actor)
        return found  # type: ignore[no-any-return]

    async def commit(
        self,
        lease: Lease,
        operation: op.Operation[T] | None,
        entries: Callable[[Any], bytes],
        *,
        synced: bool = False,
        closing: bool = False,
        patience: float = PATIENCE,
    ) -> Any:
        world, run_id = self._world, self._run_ids[lease.run]
        world.require_alive()
        if self._unavailable_until and self._unavailable_until > now():
            raise StoreUnavailable("the store is locked (a simulated fault)")
        if lease not in self._stalled_until:
            if fault := world.faults.roll("store", "store", _OUTAGE_SECONDS):
                self._inject(fault, lease)
            elif not closing and (fault := world.faults.roll("person.cancel", run_id)):
                world.faults.fire(fault)
                self._apply(op.CancelRun(run_id, now()), _ignore)
        if self._stalled_until and lease in self._stalled_until:
            await asyncio.sleep(max(self._stalled_until[lease] - now(), 0))
        if type(operation) is op.ReleaseClaim and not self._database.is_written:
            operation = None  # nothing is claimed, so spare the making of the tables
        result = self._commit(lease, operation, entries, closing)
        if operation is None:
            return result
        if type(operation) is op.WriteState and result is not None:
            self._updates.wrote_state(running_turn().info, operation)
        elif type(operation) is op.WriteBlock and not result.code:
            self._updates.wrote_block(running_turn().info, operation)
        return result

    def _inject(self, fault: Fault, lease: Lease) -> None:
        self._world.faults.fire(fault)
        if fault.name == "store.write_fails":
            raise FailedWrite("the write failed (a simulated fault)")
        if fault.name == "store.unavailable":
            self._unavailable_until = now() + fault.seconds
            raise StoreUnavailable("the store is locked (a simulated fault)")
        self._stalled_until[lease] = now() + max(fault.seconds, _SHORTEST_STALL)
        self._take_over(self._run_ids[lease.run])

    def _append(self, lease: Lease, row: bytes) -> None:
        if row:
            self._write(row)
            self._runs.append_journal(lease.run, row)

    def _write(self, row: bytes) -> None:
        """Each row is a chance to kill the process: before it is stored, or just after."""
        world, form = self._world, ""
        if world.faults.counts_steps:
            state = now(), len(world.ledger.outputs)
            form = "quiet" if state == self._world_at_last_write else ""
            self._world_at_last_write = state
        if fault := world.faults.roll("process", "journal", form=form):
            world.faults.fire(fault)
            world.process_is_dead = True
            asyncio.get_running_loop().call_soon(_die)
            if fault.name == "process.kill_before":
                world.require_alive()
        self._written.update(row)


def _ignore(_: object) -> None:
    pass
