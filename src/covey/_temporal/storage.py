"""The store inside a run's workflow. The run is kept here, and what it shares is sent on."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace
from temporalio import workflow

from covey._runtime import PATIENCE, Lease, MemoryStorage, StoreError
from covey._runtime import operations as op
from covey._temporal import wire
from covey._temporal.budget import HistoryBudget
from covey._temporal.executor import run_activity
from covey._temporal.shared_state import workflow_for

T = TypeVar("T")


class WorkflowStorage(MemoryStorage):
    """A sent operation and its entry need no transaction: the history replays both or neither."""

    # The whole journal must fit in one payload when the run goes on in a new execution.
    room_for_prompts = wire.MAX_PAYLOAD // 6

    def __init__(self, budget: HistoryBudget) -> None:
        super().__init__()
        self._budget = budget
        self._lost_a_race = False
        self._in_order = asyncio.Lock()
        self._stored_files: set[str] = set()

    async def apply(self, operation: op.Operation[T], *, patience: float = PATIENCE) -> T:
        if (target := workflow_for(operation)) is None:
            return await super().apply(operation)
        if isinstance(operation, op.ReadState | op.ReadBlocks):
            await self._budget.before_a_step()
        if isinstance(operation, op.ReadHistory):
            bounded: Any = replace(operation, room=wire.MAX_PAYLOAD // 2)
            operation = bounded
        found = await self.send(target, operation)
        if isinstance(operation, op.ReadFile) and found is not None:
            self._stored_files.add(operation.sha256)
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
        # What records the end of a call must never wait, or the call would be left in doubt.
        is_step = isinstance(operation, op.WriteState | op.WriteBlock | op.SearchBlocks)
        if synced or is_step:
            await self._budget.before_a_step()
        if isinstance(operation, op.StoreFile) and operation.sha256 in self._stored_files:
            operation = None
        if operation is None:
            return await super().commit(lease, None, entries, closing=closing)
        target = await self._target_of(operation)
        if target is None:
            result = await super().commit(lease, operation, entries, closing=closing)
        else:
            await super().commit(lease, None, lambda _: b"", closing=closing)  # the fence
            result = await self.send(target, operation)
            await super().commit(lease, None, lambda _: entries(result), closing=True)
        is_stale_block = isinstance(result, op.Written) and result.code == "STALE"
        is_stale_state = isinstance(operation, op.WriteState) and result is None
        self._lost_a_race = is_stale_block or is_stale_state
        return result

    async def _target_of(self, operation: op.Operation[Any]) -> str | None:
        """Releasing a claim names only its effect, so the run notes where it booked each one."""
        if isinstance(operation, op.ReleaseClaim):
            return await super().apply(op.FindClaim(operation.effect))
        target = workflow_for(operation)
        if isinstance(operation, op.Claim) and target is not None:
            await super().apply(op.Claim(target, "", b"", operation.effect, "", exclusive=False))
        return target

    async def send(self, target: str, operation: op.Operation[T]) -> T:
        async with self._in_order:
            writes = operation.writes
            sent = wire.SentOperation.of(
                target, operation, str(workflow.uuid4()) if writes else None
            )
            sent.to_write, self._lost_a_race = self._lost_a_race and not writes, False
            data = await run_activity(self._budget, "covey.keep", sent, tries=0)
        reply = wire.decode(data, wire.Reply)
        if reply.problem and reply.problem.kind == "store":
            raise StoreError(reply.problem.message)
        value: T = reply.unwrap(wire.result_type(type(operation)))
        return value
