"""Runs workflows' code, and keeps a workflow that Temporal has interrupted from being used again.

When an activation takes two seconds, Temporal raises an exception in its thread and fails it. If
that was a replay for a query, the query is still handed to the same instance, before the eviction.
It would be answered from a broken state, or run on the loop that the first thread is still in. Its
task is then lost, the eviction never ends, and the worker can neither read that run nor stop.
"""

import threading
from typing import Any, cast

from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.worker import UnsandboxedWorkflowRunner, WorkflowInstance, WorkflowInstanceDetails


class Runner(UnsandboxedWorkflowRunner):
    """No sandbox: patterns and agents already do all else through the Context."""

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        return cast(WorkflowInstance, _Guarded(super().create_instance(det)))


class _Guarded:
    """It is no subclass, since the SDK adds abstract methods from one version to the next."""

    def __init__(self, instance: WorkflowInstance) -> None:
        self._instance = instance
        self._was_interrupted = False
        self._running = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._instance, name)

    def get_thread_id(self) -> int | None:
        """The SDK asks for this only as it interrupts an activation."""
        self._was_interrupted = True
        return self._instance.get_thread_id()

    def activate(self, act: WorkflowActivation) -> WorkflowActivationCompletion:
        if self._was_interrupted and not any(job.HasField("remove_from_cache") for job in act.jobs):
            raise RuntimeError("Temporal stopped the workflow, which computed for two seconds.")
        with self._running:  # older SDKs evict it without waiting for the interrupted thread
            return self._instance.activate(act)
