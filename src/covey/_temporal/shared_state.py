"""The long-lived workflows that own what runs share, so that no machine needs a shared disk.

Each holds an ordinary store in memory, which its history rebuilds on any worker.
"""

import hashlib
import math
from typing import Any

from temporalio import workflow
from temporalio.client import Client, WithStartWorkflowOperation
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from covey._runtime import MemoryStorage
from covey._runtime import operations as op
from covey._temporal import wire
from covey._temporal.budget import limits_apply
from covey._temporal.queries import query

# A history must stay short, so after so many writes or bytes a workflow starts anew.
WRITES_IN_A_HISTORY = 500
_BYTES_IN_A_HISTORY = 5_000_000
_REPLIES_KEPT = 200


def conversation_workflow(conversation: str) -> str:
    return f"conversation/{hashlib.sha256(conversation.encode()).hexdigest()[:32]}"


def workflow_for(operation: op.Operation[Any]) -> str | None:
    """What grows with use is spread over many workflows. `None` means the run's own."""
    if isinstance(operation, op.FindEarlierUse):
        operation = operation.claim
    if isinstance(operation, op.StoreFile | op.ReadFile):
        return f"files/{operation.sha256}"
    if isinstance(operation, op.Claim):
        return f"claims/{hashlib.sha256(operation.use).hexdigest()[:2]}"
    if isinstance(operation, op.AppendHistory | op.ReadHistory | op.ReadTranscript):
        return conversation_workflow(operation.conversation)
    if isinstance(operation, op.ReadState | op.WriteState):
        kind, _, name = operation.holder.partition(":")
        if kind in ("run", "conversation"):
            return None if kind == "run" else conversation_workflow(name)
    return "shared" if wire.is_shared(operation) else None


@workflow.defn(name=wire.SHARED_STATE, sandboxed=False)
class SharedStateWorkflow:
    @workflow.init
    def __init__(self, packed: bytes, replies: dict[str, str]) -> None:
        self._storage = MemoryStorage()
        wire.unpack(packed, self._storage)
        self._replies = dict(replies)
        self._writes = self._bytes = 0
        self._most_bytes: float = _BYTES_IN_A_HISTORY
        self._full = False

    @workflow.run
    async def run(self, packed: bytes, replies: dict[str, str]) -> None:
        while True:
            await workflow.wait_condition(
                lambda: self._is_long() and workflow.all_handlers_finished()
            )
            if self._writes < WRITES_IN_A_HISTORY and not limits_apply():
                self._most_bytes = math.inf
                continue
            packed = self._pack()
            if len(packed) <= wire.MAX_PAYLOAD:
                workflow.continue_as_new(args=[packed, self._replies])
            self._writes, self._bytes, self._full = 0, 0, True

    def _is_long(self) -> bool:
        return self._writes >= WRITES_IN_A_HISTORY or self._bytes >= self._most_bytes

    def _pack(self) -> bytes:
        """A conversation's oldest messages make room. Agents see only the latest anyway."""
        while len(packed := wire.pack(self._storage)) > wire.MAX_PAYLOAD:
            if not self._storage.drop_older_messages():
                break
        return packed

    @workflow.update(name="write")
    def write(self, data: bytes) -> bytes:
        sent = wire.decode(data, wire.SentOperation)
        if known := self._replies.get(sent.id or ""):
            return known.encode()
        reply = sent.apply(self._storage)
        self._writes += 1
        self._bytes += len(data) + len(reply)
        self._replies[sent.id or ""] = reply.decode()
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

    @workflow.query(name="read")
    def read(self, data: bytes) -> bytes:
        return wire.decode(data, wire.SentOperation).apply(self._storage)


async def send(client: Client, task_queue: str, sent: wire.SentOperation) -> bytes:
    """Have a workflow apply an operation. The first write starts it."""
    workflow_id, data = f"{task_queue}/{sent.workflow}", wire.encode(sent)
    if sent.id is None:
        try:
            return await query(client.get_workflow_handle(workflow_id), "read", data)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return sent.apply(MemoryStorage())
    start: WithStartWorkflowOperation[SharedStateWorkflow, None] = WithStartWorkflowOperation(
        SharedStateWorkflow.run,
        args=[b"", {}],
        id=workflow_id,
        task_queue=task_queue,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
    )
    return await client.execute_update_with_start_workflow(
        SharedStateWorkflow.write, data, start_workflow_operation=start, id=sent.id
    )
