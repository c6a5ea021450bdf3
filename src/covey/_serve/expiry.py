"""Resuming runs whose approvals have expired. The resumed run then denies the call itself."""

import asyncio
import contextlib
import logging

from msgspec.structs import replace

from covey import _clock
from covey._errors import UsageError
from covey._runtime import Group, RunRecord, StoreUnavailable, group_spec
from covey._runtime import operations as op
from covey._serve.drives import Drives

_log = logging.getLogger("covey")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 60
_PAGE = 500


def shortest_timeout(group: Group) -> float | None:
    timeouts = (inner.limits.approval_timeout for inner in group_spec(group).groups())
    return min(filter(None, timeouts), default=None)


class Expiry:
    """For one group with an `approval_timeout`."""

    def __init__(self, drives: Drives, group: Group, max_runs: int) -> None:
        self._drives = drives
        self._group = group
        self._max_runs = max_runs
        self._stuck: set[str] = set()

    async def watch(self) -> None:
        """A wait that begins after one look cannot expire in less than the shortest timeout."""
        longest = min(shortest_timeout(self._group) or _LONGEST_PAUSE, _LONGEST_PAUSE)
        while True:
            due = _clock.now() + longest
            with contextlib.suppress(StoreUnavailable):
                due = min([due, *await self._look()])
            await asyncio.sleep(max(due - _clock.now(), _SHORTEST_PAUSE))

    async def _look(self) -> list[float]:
        """Resume the runs that are due, and give the time at which each of the others will be."""
        times, page = [], op.ListRuns(self._group.name, "waiting", _PAGE)
        while records := await self._drives.served.store.apply(page):
            page = replace(page, before=records[-1].number)
            for record in records:
                if record.expires is None or record.id in self._stuck:
                    continue
                if record.expires > _clock.now() or len(self._drives.active) >= self._max_runs:
                    times.append(record.expires)
                else:
                    self._resume(record)
        return times

    def _resume(self, record: RunRecord) -> None:
        try:
            self._drives.resume(record)
        except UsageError as error:
            self._stuck.add(record.id)
            _log.warning('Run "%s" has an approval that has expired: %s', record.id, error)
