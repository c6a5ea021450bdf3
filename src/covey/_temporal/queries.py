"""Asking a workflow a question, which a worker may first have to replay it to answer."""

from datetime import timedelta
from typing import Any, cast

from temporalio.client import WorkflowHandle, WorkflowQueryFailedError

from covey._runtime import StoreError

_TRIES = 5


async def query(
    handle: WorkflowHandle[Any, Any], name: str, *args: Any, timeout: timedelta | None = None
) -> bytes:
    """A busy worker may run out of time as it replays, and succeed the next time."""
    for _ in range(_TRIES):
        try:
            reply = await handle.query(name, args=args, result_type=bytes, rpc_timeout=timeout)
            return cast(bytes, reply)
        except WorkflowQueryFailedError as error:
            reason = str(error)
    raise StoreError(f'The workers cannot read the workflow "{handle.id}": {reason}')
