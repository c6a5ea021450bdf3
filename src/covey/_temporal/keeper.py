"""The long-lived workflows that own what runs share, so that no machine needs a shared disk.

Each holds an ordinary store in memory, which its history rebuilds on any worker.
"""

import hashlib
from typing import Any

import msgspec
from temporalio import workflow
from temporalio.client import Client, WithStartWorkflowOperation
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from covey._runtime.shared import Claim, Operation
from covey._runtime.store import Store
from covey._temporal import wire

# A history must stay short, so after this many writes a keeper starts anew from a copy of its data.
WRITES_IN_A_HISTORY = 500
_REPLIES_KEPT = 200


class Turnstile(msgspec.Struct, frozen=True):
    """Gives the run whose turn it is in a conversation, after passing it from `old` to `new`."""

    old: str = ""
    new: str = ""

    def apply(self, store: Store) -> str:
        where = "team = '' AND holder = '' AND name = 'turn'"
        rows = store.query(f"SELECT value FROM state WHERE {where}")
        holder: str = rows[0][0] if rows else ""
        if holder != self.old or holder == self.new:
            return holder
        store.query("REPLACE INTO state VALUES ('', '', 'turn', 1, ?)", self.new)
        return self.new


class EndOfHistory(msgspec.Struct, frozen=True):
    def apply(self, store: Store) -> int:
        return int(store.query("SELECT coalesce(max(number), 0) FROM messages")[0][0])


def conversation_keeper(conversation: str) -> str:
    return f"conversation/{hashlib.sha256(conversation.encode()).hexdigest()[:32]}"


def keeper_of(operation: Operation[Any]) -> str | None:
    """What grows with use is spread over many keepers. `None` means the run's own."""
    if isinstance(operation, Claim):
        return f"claims/{hashlib.sha256(operation.use).hexdigest()[:2]}"
    if type(operation).__name__ in ("AppendHistory", "ReadHistory"):
        return conversation_keeper(operation.conversation)  # type: ignore[attr-defined]
    if type(operation).__name__ in ("ReadState", "WriteState"):
        kind, _, name = operation.holder.partition(":")  # type: ignore[attr-defined]
        if kind in ("run", "conversation"):
            return None if kind == "run" else conversation_keeper(name)
    return "shared"


@workflow.defn(name=wire.KEEPER, sandboxed=False)
class Keeper:
    @workflow.init
    def __init__(self, packed: bytes, replies: dict[str, str]) -> None:
        self._store = wire.unpack(packed)
        self._replies = dict(replies)
        self._writes = 0
        self._full = False

    @workflow.run
    async def run(self, packed: bytes, replies: dict[str, str]) -> None:
        while True:
            await workflow.wait_condition(
                lambda: self._writes >= WRITES_IN_A_HISTORY and workflow.all_handlers_finished()
            )
            packed = self._pack()
            if len(packed) <= wire.MAX_PAYLOAD:
                workflow.continue_as_new(args=[packed, self._replies])
            self._writes, self._full = 0, True

    def _pack(self) -> bytes:
        """A conversation's oldest messages make room. Agents see only the latest anyway."""
        store = self._store
        while len(packed := wire.pack(store)) > wire.MAX_PAYLOAD:
            [(count,)] = store.query("SELECT count(*) FROM messages")
            if count < 2:
                break
            oldest = "SELECT number FROM messages ORDER BY number LIMIT ?"
            store.query(f"DELETE FROM messages WHERE number IN ({oldest})", count // 2)
        return packed

    @workflow.update
    def write(self, data: bytes) -> bytes:
        errand = wire.decode(data, wire.Errand)
        if known := self._replies.get(errand.id or ""):
            return known.encode()
        reply = errand.apply(self._store)
        self._writes += 1
        self._replies[errand.id or ""] = reply.decode()
        while len(self._replies) > _REPLIES_KEPT:
            del self._replies[next(iter(self._replies))]
        return reply

    @write.validator
    def _has_room(self, data: bytes) -> None:
        if self._full:
            raise ValueError(
                f"the shared data is past {wire.MAX_PAYLOAD:,} bytes, compressed, which is "
                "all that a Temporal workflow can carry. It can still be read"
            )

    @workflow.query
    def read(self, data: bytes) -> bytes:
        return wire.decode(data, wire.Errand).apply(self._store)


async def send(client: Client, task_queue: str, errand: wire.Errand) -> bytes:
    """Have a keeper apply an errand. The first write starts it."""
    keeper_id, data = f"{task_queue}/{errand.keeper}", wire.encode(errand)
    if errand.id is None:
        try:
            return await client.get_workflow_handle(keeper_id).query(Keeper.read, data)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return errand.apply(Store())
    start: WithStartWorkflowOperation[Keeper, None] = WithStartWorkflowOperation(
        Keeper.run,
        args=[b"", {}],
        id=keeper_id,
        task_queue=task_queue,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
    )
    return await client.execute_update_with_start_workflow(
        Keeper.write, data, start_workflow_operation=start, id=errand.id
    )
