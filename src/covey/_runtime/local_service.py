"""The `RunService` that drives runs in this process, over a `Storage`."""

import asyncio
import contextlib
import importlib.util
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from covey import _clock
from covey._errors import UsageError, missing_extra, suggest
from covey._runtime.definitions.events import Listener
from covey._runtime.definitions.group import GroupSpec
from covey._runtime.definitions.result import Result
from covey._runtime.definitions.turn import ConnectedTools
from covey._runtime.engine.deadlines import RunClock
from covey._runtime.engine.forks import parent_is_gone
from covey._runtime.engine.run import Drive
from covey._runtime.executor import Executor, LocalExecutor
from covey._runtime.journal.account import model_calls_of
from covey._runtime.journal.entries import Entry, Reopened, Resumed, encode_entries
from covey._runtime.journal.journal import Journal
from covey._runtime.journal.notes import history_note
from covey._runtime.service import (
    Answer,
    RunRequest,
    RunService,
    StoredRun,
    Taken,
    announce_end,
    new_run_id,
    nothing_to_cancel,
    started_event,
)
from covey._runtime.storage import operations as op
from covey._runtime.storage.base import PATIENCE, Conflict, Fenced, Storage, StoreError
from covey._runtime.storage.memory import MemoryStorage
from covey._runtime.storage.places import PostgresAddress, StorePlace
from covey._runtime.storage.records import Lease, Opening, RunRecord
from covey._runtime.storage.sqlite.storage import SQLiteStorage
from covey._trace.emitting import span_emitter

T = TypeVar("T")

_log = logging.getLogger("covey")

# How often the leases of live runs are looked at. Only a run that writes nothing needs that.
_LEASE_CHECK_SECONDS = 0.5
_FIRST_TURN_POLL, _LONGEST_TURN_POLL = 0.01, 0.25
# A lock may be held for an instant by one who only looks at it, or who is just letting go.
_LOCK_TRIES, _LOCK_RETRY_SECONDS = 10, 0.003
# Beyond its grace, how long a cancelled run may keep its conversation while it closes.
_CLOSING_SECONDS = 1
_PAGE = 500


class _LiveDrives:
    """The drives under way on one event loop. It stops those whose lease no longer holds."""

    def __init__(self, storage: Storage) -> None:
        self.clock = RunClock()
        self.drives: dict[Drive, None] = {}
        self._storage = storage
        self._timer: asyncio.TimerHandle | None = None
        self._checking: asyncio.Task[None] | None = None
        if not _clock.is_virtual():
            self._set_timer()

    def _set_timer(self) -> None:
        self._timer = self.clock.loop.call_later(_LEASE_CHECK_SECONDS, self._start_check)

    def _start_check(self) -> None:
        if self._checking is None or self._checking.done():
            self._checking = self.clock.loop.create_task(self.check_leases())
        self._set_timer()

    async def check_leases(self) -> None:
        drives = list(self.drives)
        with contextlib.suppress(StoreError):  # each drive deals with that when it next writes
            query = op.CheckLeases([drive.record.lease for drive in drives])
            for drive, reason in zip(drives, await self._storage.apply(query), strict=True):
                if reason is not None and drive.recorder.error is None:
                    drive.recorder.stop(Fenced(reason))

    def close(self) -> None:
        for pending in (self._timer, self._checking):
            if pending is not None:
                pending.cancel()


class LocalRunService(RunService):
    def __init__(self, storage: Storage, executor: Executor) -> None:
        self.place = storage.place
        self.executor = executor
        self._storage = storage
        self._live: dict[object, _LiveDrives] = {}

    @classmethod
    def at(cls, place: StorePlace | None) -> "LocalRunService":
        """For the store at `place`, which is opened at the first call; or else one in memory."""
        return cls(_storage_at(place), LocalExecutor())

    # Driving

    async def start(
        self,
        group: GroupSpec,
        request: RunRequest,
        listener: Listener | None = None,
        on_queued: Callable[[], None] | None = None,
    ) -> Result:
        request.check()
        started, run_id = _clock.now(), request.run_id or new_run_id()
        async with contextlib.AsyncExitStack() as held:
            async with self._arriving(group, request.conversation):
                record = await self._find_requested(group, run_id, request)
                if record is None or not record.is_final:
                    await held.enter_async_context(self._sole_driver(run_id))
            begun = None
            if record is None or not record.is_final:
                begun = await self._begin(group, run_id, request, record, held, on_queued)
            if listener:
                listener(started_event(group, run_id, record is not None or begun is None))
            if begun is None:
                result = (await self.get(run_id)).result(group)
            else:
                result = await self._drive(group, *begun, request, listener)
        if listener:
            announce_end(group, result, _clock.now() - started, listener)
        return result

    async def _find_requested(
        self, group: GroupSpec, run_id: str, request: RunRequest
    ) -> RunRecord | None:
        record = await self._storage.apply(op.FindRun(run_id), patience=request.patience)
        if record is not None:
            request.check_against(group, record)
        elif request.message is None:
            raise await self.no_such_run(run_id)
        else:
            request.check_size()
        return record

    async def _begin(
        self,
        group: GroupSpec,
        run_id: str,
        request: RunRequest,
        record: RunRecord | None,
        held: contextlib.AsyncExitStack,
        on_queued: Callable[[], None] | None,
    ) -> tuple[StoredRun, ConnectedTools] | None:
        """Take the conversation's turn and the run's next epoch. `None` if the run is over by then.

        The store checks both in one transaction, so all that is read before is only a guess.
        """
        conversation = record.conversation if record else request.conversation
        if fork := record.opening.fork if record else request.fork:
            conversation = None  # it adds nothing to that, so it needs no turn
            if record is not None and await self.find(fork.parent) is None:
                raise parent_is_gone(record)
        give_up = asyncio.get_running_loop().time() + group.limits.queue_timeout
        tools = None
        async with self._in_line(group, conversation, on_queued):
            while record is None or not record.is_final:
                displaces = None
                if conversation is not None:
                    waiter = group, conversation, run_id
                    displaces = await self._wait_for_turn(*waiter, give_up, on_queued)
                if tools is None:
                    tools = await self.executor.connect(group, held)
                try:
                    if record is None:
                        new = _new_run(group, run_id, request, displaces)
                        if request.files:
                            await self.store_files(run_id, request)
                        record = await self._storage.apply(new, patience=request.patience)
                        return StoredRun(record, Journal()), tools
                    return await self._resume(group, record, displaces, request.patience), tools
                except Conflict:
                    record = await self._find_requested(group, run_id, request)
        return None

    def _arriving(
        self, group: GroupSpec, conversation: str | None
    ) -> contextlib.AbstractAsyncContextManager[object]:
        """A store may answer out of order, and no message may reach the line before an earlier."""
        if conversation is None:
            return contextlib.nullcontext()
        return self._storage.queue_for(("arriving", group.name, conversation))

    def _in_line(
        self, group: GroupSpec, conversation: str | None, on_queued: Callable[[], None] | None
    ) -> contextlib.AbstractAsyncContextManager[object]:
        """Within a process, a conversation's messages get their turns in the order they came."""
        if conversation is None:
            return contextlib.nullcontext()
        line = self._storage.queue_for(("conversation", group.name, conversation))
        if on_queued and line.locked():
            on_queued()
        return line

    async def _wait_for_turn(
        self,
        group: GroupSpec,
        conversation: str,
        run_id: str,
        give_up: float,
        on_queued: Callable[[], None] | None,
    ) -> Lease | None:
        """Until no other run is at work in the conversation. Gives the lease of one that died."""
        pause = _FIRST_TURN_POLL
        while True:
            holder = await self._storage.apply(op.FindDrivenRun(group.name, conversation))
            if holder is None or holder.id == run_id:
                return None
            closed_by = holder.updated + group.limits.grace + _CLOSING_SECONDS
            is_stuck = holder.status == "cancelled" and _clock.now() > closed_by
            if is_stuck or not await self._storage.is_locked(_run_lock(holder.id)):
                if (stopped := await self.read(holder.id)) and (note := _note_on(stopped)):
                    await self._storage.apply(note)
                return holder.lease
            if asyncio.get_running_loop().time() >= give_up:
                raise UsageError(
                    f'The conversation "{conversation}" stayed busy for '
                    f"{group.limits.queue_timeout:g} s (queue_timeout), now with run "
                    f'"{holder.id}", so nothing was started. Try again later, or cancel that run.'
                )
            if on_queued:
                on_queued()
            await asyncio.sleep(pause := min(1.2 * pause, _LONGEST_TURN_POLL))

    async def _resume(
        self, group: GroupSpec, seen: RunRecord, displaces: Lease | None, patience: float
    ) -> StoredRun:
        added: list[Entry] = []
        if seen.status == "failed":  # its dead ends are struck out, so that they are tried again
            if (stored := await self.read(seen.id)) is None:
                raise Conflict
            added.append(Reopened("", stored.journal.dead_ends()))
        changed = seen.opening.definition != group.digest
        was = "been interrupted" if seen.outcome is None else "failed" if added else "waited"
        if self.executor.explains and (changed or was != "waited"):
            added.append(Resumed("", _clock.now(), was, changed))
        entries = encode_entries(added) if added else b""
        resume = op.ResumeRun(seen, group.digest, entries, _clock.now(), displaces, group.outline)
        record, rows = await self._storage.apply(resume, patience=patience)
        return StoredRun(record, self._journal_of(record, rows))

    async def _drive(
        self,
        group: GroupSpec,
        begun: StoredRun,
        tools: ConnectedTools,
        request: RunRequest,
        listener: Listener | None,
    ) -> Result:
        loop, run_id = asyncio.get_running_loop(), begun.record.id
        live = self._live.get(loop) or self._live.setdefault(loop, _LiveDrives(self._storage))
        drive = Drive(group, *begun, self._storage, self.executor, live.clock, listener)
        emit = None if _clock.is_virtual() else span_emitter()
        _log.debug('run "%s" of %s starts', run_id, group.name)
        live.drives[drive] = None
        try:
            record = await drive.run(tools, request.deps)
        except Fenced as fenced:
            raise UsageError(
                f'Run "{run_id}" was {fenced.reason} while this process was driving it, so it has '
                "stopped here. Nothing was done twice."
            ) from None
        finally:
            del live.drives[drive]
            if not live.drives:
                self._live.pop(loop).close()
        _log.debug('run "%s" is %s', run_id, record.status)
        result = StoredRun(record, begun.journal).result(group)
        if emit and "end" in begun.journal.events:
            calls = model_calls_of(begun.journal, None)
            with contextlib.suppress(StoreError):  # the run is over, whatever becomes of its spans
                if emit.has_content:
                    calls = await self.model_calls(StoredRun(record, begun.journal))
            groups = [inner.name for inner in group.groups()]
            emit(run_id, result.trace, groups, msgspec.to_builtins(calls))
        if result.error is not None:
            result.error.__cause__ = drive.cause
        return result

    def _sole_driver(self, run_id: str) -> contextlib.AbstractAsyncContextManager[None]:
        """This turns a second driver away politely. If the lock is lost, the epoch still fences."""
        refusal = f'Run "{run_id}" is already running, here or in another process. '
        refusal += "Wait for it, or cancel it."
        if self._storage.locks_expire:
            refusal += " If that process has died, try again in ten seconds."
        return self.alone(_run_lock(run_id), refusal)

    @contextlib.asynccontextmanager
    async def alone(self, job: str, refusal: str) -> AsyncIterator[None]:
        storage = self._storage
        tries_left = 1 if storage.is_in_step() or storage.locks_expire else _LOCK_TRIES
        while not await self._storage.try_lock(job):
            if (tries_left := tries_left - 1) == 0:
                raise Taken(refusal)
            await asyncio.sleep(_LOCK_RETRY_SECONDS)
        try:
            yield
        finally:
            await self._storage.unlock(job)

    async def is_still_alone(self, job: str) -> bool:
        return await self._storage.still_has(job)

    async def without_driver(self, run_ids: Sequence[str]) -> list[str]:
        locked = await self._storage.locked_among([_run_lock(run_id) for run_id in run_ids])
        return [run_id for run_id in run_ids if _run_lock(run_id) not in locked]

    @property
    def store_failures(self) -> int:
        return self._storage.failures

    # Reading

    async def find(self, run_id: str) -> RunRecord | None:
        return await self._storage.apply(op.FindRun(run_id))

    async def read(self, run_id: str) -> StoredRun | None:
        found = await self._storage.apply(op.ReadRun(run_id))
        return None if found is None else StoredRun(found[0], self._journal_of(*found))

    def _journal_of(self, record: RunRecord, rows: list[bytes]) -> Journal:
        try:
            return Journal.from_rows(rows)
        except StoreError as error:
            raise StoreError(f'{self.place}: run "{record.id}": {error}') from None

    async def no_such_run(self, run_id: str) -> UsageError:
        place = f"{self.place}: " if self.place else ""
        if await self.is_retired(run_id):
            return UsageError(f'{place}no run "{run_id}": it was deleted.')
        known = [record.id for record in await self._storage.apply(op.ListRuns(limit=99))]
        return UsageError(f'{place}no run "{run_id:.200}". {suggest(run_id[:200], known)}')

    async def is_retired(self, run_id: str) -> bool:
        return await self._storage.apply(op.IsRetired(run_id))

    async def status_of(self, record: RunRecord) -> str:
        if record.status != "running" or await self._storage.is_locked(_run_lock(record.id)):
            return record.status
        # Its driver may have finished, and let go, since the record was read.
        return "interrupted" if await self.find(record.id) == record else "running"

    async def list_runs(
        self, *, group: str | None = None, status: str | None = None, limit: int | None = None
    ) -> list[RunRecord]:
        if status not in ("running", "interrupted"):
            return await self._storage.apply(op.ListRuns(group, status, limit))
        unfinished = await self._storage.apply(op.ListRuns(group, "running"))
        doubtful = set(await self.without_driver([record.id for record in unfinished]))
        return [
            record
            for record in unfinished
            if status == (await self.status_of(record) if record.id in doubtful else "running")
        ][:limit]

    async def apply(self, operation: op.Operation[T], *, patience: float = PATIENCE) -> T:
        return await self._storage.apply(operation, patience=patience)

    # What people do

    async def answer(self, run_id: str, answer: Answer, *, patience: float = PATIENCE) -> None:
        while True:
            entry = answer.entry_for(await self.get_record(run_id))
            # From here on it names its request, so it cannot slip on to the run's next one.
            answer = answer._replace(request=entry.key)
            record = op.AnswerRequest(run_id, entry.key, encode_entries([entry]), _clock.now())
            with contextlib.suppress(Conflict):
                return await self._storage.apply(record, patience=patience)

    async def cancel(self, run_id: str, *, patience: float = PATIENCE) -> None:
        # Its driver, if it has one, will add what happens until it has stopped.
        found = await self.find(run_id)
        stored = await self.read(run_id) if found and found.conversation is not None else None
        note = stored and history_note(*stored, "CANCELLED")
        cancel = op.CancelRun(run_id, _clock.now(), note)
        record = await self._storage.apply(cancel, patience=patience)
        if record is None:
            raise await self.no_such_run(run_id)
        if record.status == "completed":
            raise nothing_to_cancel(run_id)
        live = self._live.get(asyncio.get_running_loop())
        for drive in list(live.drives) if live else ():
            if drive.record.id == run_id:
                drive.recorder.stop(Fenced(Fenced.CANCELLED))

    async def cancel_unstarted(self, group: GroupSpec, request: RunRequest) -> None:
        assert request.run_id is not None
        new = _new_run(group, request.run_id, request, None, cancelled=True)
        with contextlib.suppress(Conflict):  # it has just begun
            await self._storage.apply(new, patience=request.patience)
        await self.cancel(request.run_id, patience=request.patience)

    # Removing

    async def _why_needed(self, record: RunRecord) -> str | None:
        if record.status in ("running", "waiting"):
            return f"is {await self.status_of(record)}"
        stored = None if record.status == "completed" else await self.read(record.id)
        return "has a call in doubt" if stored and stored.journal.effects.in_doubt else None

    async def delete(self, run_ids: Sequence[str], *, force: bool = False) -> None:
        async with contextlib.AsyncExitStack() as held:
            records = []
            for run_id in dict.fromkeys(run_ids):
                records.append(record := await self.get_record(run_id))
                if not force and (reason := await self._why_needed(record)):
                    raise UsageError(f'Run "{run_id}" {reason}. Settle it first, or pass --force.')
                await held.enter_async_context(self._sole_driver(run_id))
            try:
                await self._storage.apply(op.DeleteRuns(records))
            except Conflict:
                raise UsageError("A run changed meanwhile, so none was deleted.") from None

    async def prune(
        self, *, older_than: float | None, keep: int, group: str | None, dry_run: bool = False
    ) -> list[str]:
        cutoff = None if older_than is None else _clock.now() - older_than
        pruned, page = [], op.ListRuns(group, limit=_PAGE, skip=keep)
        while records := await self._storage.apply(page):
            page = op.ListRuns(group, limit=_PAGE, before=records[-1].number)
            for record in records:
                if (cutoff is not None and record.updated > cutoff) or await self._why_needed(
                    record
                ):
                    continue
                if await self._storage.is_locked(_run_lock(record.id)):  # it is being resumed
                    continue
                # One transaction each, so that live runs are not kept waiting.
                with contextlib.suppress(Conflict):
                    if not dry_run:
                        await self._storage.apply(op.DeleteRuns([record]))
                    pruned.append(record.id)
        return pruned

    async def forget(self, conversation: str) -> op.Forgotten:
        async with contextlib.AsyncExitStack() as held:
            for record in await self._storage.apply(op.ListRunsOfConversation(conversation)):
                await held.enter_async_context(self._sole_driver(record.id))
            return await self._storage.apply(op.ForgetConversation(conversation, _clock.now()))


def _storage_at(place: StorePlace | None) -> Storage:
    if not isinstance(place, PostgresAddress):
        return MemoryStorage() if place is None else SQLiteStorage(place)
    _require_psycopg()
    from covey._runtime.storage.postgres.storage import PostgresStorage

    return PostgresStorage(place)


def _note_on(run: StoredRun) -> op.AppendHistory | None:
    """For the history of a run whose driver has gone, and whose conversation goes on."""
    code = "CANCELLED" if run.record.status == "cancelled" else "INTERRUPTED"
    return history_note(run.record, run.journal, code)


def copy_to_postgres(source: Path, target: PostgresAddress) -> int:
    """Copy a whole SQLite store into an empty database. Gives the number of its runs."""
    _require_psycopg()
    from covey._runtime.storage.postgres.copying import copy_store

    return copy_store(source, target)


def _require_psycopg() -> None:
    if importlib.util.find_spec("psycopg") is None:
        raise missing_extra("postgres", "A store in PostgreSQL")


def _run_lock(run_id: str) -> str:
    return f"run:{run_id}"


def _new_run(
    group: GroupSpec,
    run_id: str,
    request: RunRequest,
    displaces: Lease | None,
    *,
    cancelled: bool = False,
) -> op.CreateRun:
    has_history = request.conversation is not None and request.history_until is None
    opening = Opening(
        request.message or "",
        group.digest,
        dict(request.facts or {}),
        history_until=request.history_until or 0,
        named=request.run_id is not None,
        origin=dict(request.origin or {}),
        files=tuple(request.files or ()),
        version=request.version,
        in_history=has_history and not (cancelled or group.input_guardrails),
        unchecked=bool(group.input_guardrails),
        outline=group.outline,
        fork=request.fork,
    )
    return op.CreateRun(
        *(run_id, group.name, request.conversation, opening, _clock.now(), displaces),
        sees_all_history=request.history_until is None,
        cancelled=cancelled,
    )
