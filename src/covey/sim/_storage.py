"""A store in memory at whose journal writes the process can be killed. It sees lost updates."""

import asyncio
from collections.abc import Callable
from hashlib import sha256
from typing import Any, TypeVar

from covey._checks.contract import Violation
from covey._runtime import PATIENCE, Lease, MemoryStorage, TurnInfo, current_step, current_turn
from covey._runtime import operations as op
from covey.sim._world import SimWorld, running_turn

T = TypeVar("T")


class Killed(BaseException):
    """Stops the loop, as SIGKILL stops a process."""


def _die() -> None:
    raise Killed


class SimStorage(MemoryStorage):
    def __init__(self, world: SimWorld) -> None:
        super().__init__()
        self._world = world
        self._written = sha256()
        self._locked: set[str] = set()
        # In order: the path of each branch that read it and the revision, or None for a write.
        self._revisions_seen: dict[tuple[TurnInfo, op.ReadState], list[tuple[str, int | None]]] = {}

    def digest(self) -> bytes:
        """Of every journal write, with its virtual time."""
        return self._written.digest()[:8]

    def restart(self) -> None:
        self._locked.clear()

    async def try_lock(self, name: str) -> bool:
        is_free = name not in self._locked
        self._locked.add(name)
        return is_free

    async def unlock(self, name: str) -> None:
        self._locked.discard(name)

    async def is_locked(self, name: str) -> bool:
        return name in self._locked

    async def apply(self, operation: op.Operation[T], *, patience: float = PATIENCE) -> T:
        self._world.require_alive()
        if isinstance(operation, op.ResumeRun) and operation.entries:
            self._write(operation.entries)
        found = await super().apply(operation)
        if isinstance(operation, op.ReadState | op.ReadBlocks) and (turn := current_turn()):
            if isinstance(operation, op.ReadState):
                revision = (await super().apply(operation))[0]
                self._history(turn.info, operation).append((current_step()[0], revision))
            await self._world.give_way(turn.info.actor)
        return found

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
        self._world.require_alive()
        result = await super().commit(
            lease, operation, lambda result: self._write(entries(result)), closing=closing
        )
        if isinstance(operation, op.WriteState):
            self._check_write(operation, result)
        return result

    def _write(self, row: bytes) -> bytes:
        """Each row is a chance to kill the process: before it is stored, or just after."""
        world = self._world
        if row and (fault := world.faults.roll("process", "journal")):
            world.faults.fire(fault)
            world.process_is_dead = True
            asyncio.get_running_loop().call_soon(_die)
            if fault.name == "process.kill_before":
                world.require_alive()
        self._written.update(row)
        return row

    def _history(self, turn: TurnInfo, state: op.ReadState) -> list[tuple[str, int | None]]:
        return self._revisions_seen.setdefault((turn, state), [])

    def _check_write(self, write: op.WriteState, revision: int | None) -> None:
        turn, path = running_turn().info, current_step()[0]
        history = self._history(turn, op.ReadState(write.group, write.holder, write.name))
        # A value passes between a branch and those that it forks, but not between siblings.
        known = (r for p, r in reversed(history) if p.startswith(path) or path.startswith(p))
        if write.expected is None and revision and next(known, None) not in (None, revision - 1):
            message = (
                f'{turn.actor} read "{write.name}" and later set it, over a write that came '
                "between. Use ctx.update_state"
            )
            self._world.violations.append(Violation("lost_update", message))
        history.append((path, None))
