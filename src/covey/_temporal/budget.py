"""Keeping a run's execution within Temporal's limits, past which Temporal would terminate it.

A history may have 50 MB and 51,200 events, and one workflow task may send 4 MB. All that is read
here is in the history, so a replay decides alike.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from temporalio import workflow

from covey._errors import NotDone
from covey._temporal import wire


class _Size(NamedTuple):
    bytes: int
    events: int

    def is_reached(self) -> bool:
        info = workflow.info()
        size, events = info.get_current_history_size(), info.get_current_history_length()
        return size >= self.bytes or events >= self.events


# From here, a run goes on in a new execution at the first moment when no call is under way.
_LARGE = _Size(10_000_000, 10_000)
# From here, new calls wait for that moment.
_OVERDUE = _Size(20_000_000, 20_000)
# From here, a run whose journal is too large to hand on fails. The rest is for calls under way.
_GIVE_UP = _Size(35_000_000, 40_000)
_FULL = _Size(46_000_000, 49_000)
_BYTES_A_TASK = 3_000_000


def limits_apply() -> bool:
    """False only while replaying a history of the first release, which had no such limits."""
    return workflow.patched("covey.budget")


class HistoryBudget:
    """Tracks one execution's history. Every activity of a drive is made inside `scheduling`."""

    def __init__(self) -> None:
        self._limit = _LARGE
        self._is_on = True
        self._under_way = 0
        self._scheduled = 0
        # The workflow task that last scheduled something, and how many bytes that came to.
        self._task, self._task_bytes = 0, 0

    @property
    def is_exhausted(self) -> bool:
        return _GIVE_UP.is_reached()

    def needs_new_execution(self) -> bool:
        """True only while no call is under way, so that the journal has all that was done."""
        return self._is_on and not self._under_way and self._limit.is_reached()

    def stay_in_this_execution(self) -> None:
        """The run could not be handed on, so it uses the rest of this history."""
        self._limit, self._is_on = _GIVE_UP, limits_apply()

    async def before_a_step(self) -> None:
        """A side effect passes here before its start is recorded, so that none is left in doubt."""
        if self._limit.is_reached() and (not self._under_way or _OVERDUE.is_reached()):
            if limits_apply():
                await workflow.wait_condition(lambda: not self._limit.is_reached())

    @contextlib.asynccontextmanager
    async def scheduling(self, size: int, *, is_call: bool) -> AsyncIterator[None]:
        """Wait until an activity with an input of `size` bytes may be scheduled.

        Raises:
            NotDone: It is a call to a tool or a model, and there is no room for it.
        """
        self._under_way += 1
        try:
            await self._wait_for_room(size)
            if is_call and _FULL.is_reached() and limits_apply():
                raise NotDone("the run's history is too large for Temporal")
            self._task_bytes = self._sent_in_this_task() + size
            self._task = workflow.info().get_current_history_length()
            self._scheduled += 1
            try:
                yield
            finally:
                self._scheduled -= 1
        finally:
            self._under_way -= 1

    async def _wait_for_room(self, size: int) -> None:
        while True:
            if not self._has_room_for_a_result() and limits_apply():
                await workflow.wait_condition(self._has_room_for_a_result)
            elif self._sent_in_this_task() + size > _BYTES_A_TASK and limits_apply():
                await asyncio.sleep(0.001)  # a timer, which begins another workflow task
            else:
                return

    def _sent_in_this_task(self) -> int:
        return self._task_bytes if self._task == workflow.info().get_current_history_length() else 0

    def _has_room_for_a_result(self) -> bool:
        """Each activity that is scheduled may yet bring the largest result."""
        used = workflow.info().get_current_history_size() + self._sent_in_this_task()
        return not self._scheduled or used + self._scheduled * wire.MAX_RESULT < _FULL.bytes
