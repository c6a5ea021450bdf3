"""Writing a drive's journal to the store: in order, under its lease, and through any outage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, TypeVar

from covey._clock import until_done
from covey._runtime.engine.deadlines import RunClock
from covey._runtime.engine.eager import task_if_it_waits
from covey._runtime.journal.entries import Asked, Entry, encode_entries
from covey._runtime.journal.journal import Journal
from covey._runtime.storage.base import Fenced, Storage, StoreError, StoreUnavailable
from covey._runtime.storage.operations import Operation
from covey._runtime.storage.records import RunRecord

T = TypeVar("T")
E = TypeVar("E", bound=Entry | None)

_log = logging.getLogger("covey")

# After this long without a store, a drive gives up. Its run is then interrupted, and can resume.
MAX_OUTAGE_SECONDS = 900
# How long one try waits for a locked store. It is short, since members' clocks run meanwhile.
_PATIENCE = 0.1
_LONGEST_PAUSE = 0.5
_WARN_AFTER_SECONDS = 2


class Suspended(BaseException):
    """Unwinds code whose run cannot go on now: it waits for a person, or cannot record.

    It is no `Failure`, so that no member takes it for its own. Swallowing it gains nothing, since
    every later call through the same `Context` is refused.
    """


class Recorder:
    """The only writer of one drive.

    - Entries reach the store in the order in which they were added, so whatever is stored has all
      that came before it.
    - A commit that has begun runs to its end, and is applied to `journal`, even if its caller is
      cancelled. So the journal in memory never lacks what the store has.
    - Once `error` is set, nothing more is written, but for the closing entries of a cancelled run.
    """

    def __init__(
        self, storage: Storage, record: RunRecord, journal: Journal, clock: RunClock
    ) -> None:
        self.journal = journal
        self.error: StoreError | Fenced | None = None
        # Told once of each error that stops the drive.
        self.on_error: Callable[[StoreError | Fenced], None] = lambda _: None
        self.earlier_driver_may_live = storage.locks_expire
        self._storage = storage
        self._run_id = record.id
        self._lease = record.lease
        self._clock = clock
        self._in_step = storage.is_in_step()
        self._unwritten: list[Entry] = []
        self._one_at_a_time = asyncio.Lock()
        self._exclusive: dict[Hashable, asyncio.Lock] = {}
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._closed = False

    @property
    def is_cancelled(self) -> bool:
        return isinstance(self.error, Fenced) and self.error.reason == Fenced.CANCELLED

    def add(self, entry: Entry) -> None:
        """Keep an entry that can be worked out again if it is lost. The next commit stores it."""
        self.journal.apply(entry)
        self._unwritten.append(self.journal.compacted(entry) if type(entry) is Asked else entry)

    def add_together(self, *entries: Entry) -> None:
        """As `add`, but no commit takes one of them without the others."""
        for entry in entries:
            self.journal.apply(entry)
        self._unwritten += entries

    async def flush(self, *, closing: bool = False) -> None:
        """Store all that was added. Raises `Suspended` if that can no longer be done."""
        if self._unwritten or self.error is not None:
            await self.commit(closing=closing)

    def commit(
        self,
        operation: Operation[T] | None = None,
        record: Callable[[T], E] | None = None,
        *,
        synced: bool = False,
        closing: bool = False,
    ) -> Awaitable[E]:
        """Apply `operation` and journal the entry that `record` makes of its result, or neither.

        All that was added before goes with it.

        Args:
            operation: What to apply, if anything.
            record: A pure function. It may be called on another thread, and more than once.
            synced: As for `Storage.commit`.
            closing: As for `Storage.commit`. It is also accepted after the drive has ended.

        Raises:
            Suspended: The drive can no longer write.
        """
        body = self._commit(operation, record, synced, closing)
        if self._in_step:
            return body
        # SQLite makes most commits in place, and those need no task of their own.
        made = task_if_it_waits(self._clock.loop, _holding(self._one_at_a_time, body))
        return self._shielded(made) if isinstance(made, asyncio.Task) else made

    async def _commit(
        self,
        operation: Operation[T] | None,
        record: Callable[[T], E] | None,
        synced: bool,
        closing: bool,
    ) -> E:
        if (self._closed or self.error is not None) and not (closing and self._may_close()):
            raise Suspended
        taken = 0
        entry: Any = None

        def next_row(result: T) -> bytes:
            nonlocal taken, entry
            entries = self._unwritten.copy()
            taken, entry = len(entries), record and record(result)
            if entry is not None:
                entries.append(entry)
            return encode_entries(entries) if entries else b""

        waited = 0.0
        while True:
            try:
                await self._storage.commit(
                    self._lease,
                    operation,
                    next_row,
                    synced=synced,
                    closing=closing,
                    patience=_PATIENCE,
                )
                break
            except (StoreError, Fenced) as error:
                waited = await self._pause_or_stop(error, waited)
        del self._unwritten[:taken]
        if entry is not None:
            self.journal.apply(entry)
        return entry  # type: ignore[no-any-return]

    def _may_close(self) -> bool:
        return self.error is None or self.is_cancelled

    def check_lease(self) -> Awaitable[None]:
        """Raises `Suspended` unless this drive may still act."""
        return self.commit()

    async def read(self, query: Operation[T]) -> T:
        """Raises `Suspended` if the store cannot answer, even after a wait."""
        waited = 0.0
        while True:
            try:
                return await self._storage.apply(query, patience=_PATIENCE)
            except StoreError as error:
                waited = await self._pause_or_stop(error, waited)

    async def _pause_or_stop(self, error: StoreError | Fenced, waited: float) -> float:
        """Wait a little if the store may come back, and give the time waited in all.

        Meanwhile the clock stands, so no member's time is spent.
        """
        if not isinstance(error, StoreUnavailable) or self._closed or waited >= MAX_OUTAGE_SECONDS:
            raise self.stop(error) from None
        pause = min(0.01 + waited, _LONGEST_PAUSE)
        if waited < _WARN_AFTER_SECONDS <= waited + pause + _PATIENCE:
            _log.warning('%s. Run "%s" waits, and will go on.', error, self._run_id)
        self._clock.stop_for(pause + 2 * _PATIENCE)
        await asyncio.sleep(pause)
        return waited + pause + _PATIENCE

    def stop(self, error: StoreError | Fenced) -> Suspended:
        """Refuse all further writes. A cancelled run may still meet a worse error as it closes."""
        if self._may_close():
            self.error = error
            self.on_error(error)
        return Suspended()

    def exclusively(self, name: Hashable, body: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Run `body`, which looks at the journal and then commits, alone among those of its name.

        Like a commit, it runs to its end once it has begun.
        """
        lock = self._exclusive.get(name) or self._exclusive.setdefault(name, asyncio.Lock())
        held = _holding(lock, body)
        return held if self._in_step else self._shielded(self._clock.loop.create_task(held))

    async def updating(self, name: Hashable, body: Coroutine[Any, Any, T]) -> T:
        """Run `body`, which reads a shared value and writes it back, after others in this process.

        This only saves work: all at once, they would need a round for each winner. It is revisions
        that keep the value right.
        """
        return await (body if self._in_step else _holding(self._storage.queue_for(name), body))

    def _shielded(self, task: asyncio.Task[T]) -> Awaitable[T]:
        self._tasks[task] = None
        task.add_done_callback(self._forget)
        return asyncio.shield(task)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled():
            task.exception()  # its caller may have gone, and `stop` has said what matters

    async def finish_commits(self, until: float) -> None:
        """Wait for the commits under way, but not past this time of the loop."""
        while self._tasks and (left := until - self._clock.loop.time()) > 0:
            await until_done(next(iter(self._tasks)), left)

    def close(self) -> None:
        """The drive has ended. A late result of a side effect still gets one try at the store."""
        self._closed = True


async def _holding(lock: asyncio.Lock, body: Coroutine[Any, Any, T]) -> T:
    try:
        async with lock:
            return await body
    finally:
        body.close()  # it may never have started
