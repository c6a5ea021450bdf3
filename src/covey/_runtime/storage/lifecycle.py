"""How a run's row may change. The rules are here once, for every store's table of runs.

Each function runs inside one transaction, and checks all that it needs before it changes anything.
"""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec.structs import replace

from covey._errors import UsageError
from covey._runtime.storage import operations as op
from covey._runtime.storage.base import Conflict, Fenced
from covey._runtime.storage.records import Lease, RunRecord


class RunTable(Protocol):
    """The runs and journals of one store, inside a transaction."""

    def find(self, run_id: str) -> RunRecord | None: ...

    def find_driven(self, group: str, conversation: str) -> RunRecord | None: ...

    def epoch_and_status(self, number: int) -> tuple[int, str] | None: ...

    def epochs_and_statuses(self, numbers: list[int]) -> dict[int, tuple[int, str]]: ...

    def select(self, wanted: op.ListRuns) -> list[RunRecord]: ...

    def running_ids(self) -> list[str]: ...

    def count_unfinished(self) -> list[tuple[str, str, int, float]]: ...

    def select_after(self, number: int, limit: int) -> list[RunRecord]: ...

    def select_conversation(self, conversation: str) -> list[RunRecord]: ...

    def insert(self, record: RunRecord) -> RunRecord:
        """Gives the record with its number."""

    def update(self, record: RunRecord) -> None: ...

    def retire(self, record: RunRecord) -> None:
        """Delete the run with its journal and its own data, and remember that its id was used."""

    def is_retired(self, run_id: str) -> bool: ...

    def append_journal(self, number: int, row: bytes) -> None: ...

    def read_journal(self, number: int) -> list[bytes]: ...

    def end_of_history(self) -> int: ...

    def add_to_history(self, new: op.AppendHistory) -> None: ...


def refusal_of(found: tuple[int, str] | None, lease: Lease) -> str | None:
    """Why a write under this lease must be refused, given its run's epoch and status."""
    if found is None:
        return Fenced.DELETED
    if found[0] != lease.epoch:
        return Fenced.TAKEN_OVER
    return Fenced.CANCELLED if found[1] == "cancelled" else None


def require_lease(runs: RunTable, lease: Lease, *, closing: bool) -> None:
    """The fence. A lost lock, a paused driver, a prune and a cancel all end here."""
    reason = refusal_of(runs.epoch_and_status(lease.run), lease)
    if reason is not None and not (closing and reason == Fenced.CANCELLED):
        raise Fenced(reason)


def require_unused(runs: RunTable, run_id: str) -> None:
    if runs.is_retired(run_id):
        raise UsageError(
            f'Run "{run_id}" was deleted, and running it again could repeat what it did. '
            "Use a new run id."
        )


def _as_seen(runs: RunTable, seen: RunRecord) -> RunRecord:
    record = runs.find(seen.id)
    if record is None or (record.lease, record.status) != (seen.lease, seen.status):
        raise Conflict
    return record


def _take_turn(
    runs: RunTable, run_id: str, group: str, conversation: str | None, displaces: Lease | None
) -> None:
    holder = None if conversation is None else runs.find_driven(group, conversation)
    if holder is None or holder.id == run_id:
        return
    if holder.lease != displaces:
        raise Conflict
    # Its driver is taken for dead. Should it wake, it must not write beside the new holder.
    runs.update(replace(holder, epoch=holder.epoch + 1, driven=False))


def _create(runs: RunTable, new: op.CreateRun) -> RunRecord:
    if runs.find(new.id) is not None:
        raise Conflict
    if new.opening.named:
        require_unused(runs, new.id)
    takes_turn = not new.cancelled and new.opening.fork is None
    if takes_turn:
        _take_turn(runs, new.id, new.group, new.conversation, new.displaces)
    opening = new.opening
    if new.conversation is not None and new.sees_all_history:
        opening = replace(opening, history_until=runs.end_of_history())
    if new.conversation is not None and opening.in_history:
        # In this transaction, so that no crash can put it after a later message.
        message = op.AppendHistory(new.group, new.conversation, new.id, [opening.as_passage()])
        runs.add_to_history(message)
    return runs.insert(
        RunRecord(
            number=0,
            id=new.id,
            group=new.group,
            conversation=new.conversation,
            status="cancelled" if new.cancelled else "running",
            created=new.now,
            updated=new.now,
            opening=opening,
            epoch=1,
            driven=takes_turn,
        )
    )


def _resume(runs: RunTable, resume: op.ResumeRun) -> tuple[RunRecord, list[bytes]]:
    record = _as_seen(runs, resume.seen)
    if record.is_final:
        raise Conflict
    if takes_turn := record.opening.fork is None:
        _take_turn(runs, record.id, record.group, record.conversation, resume.displaces)
    if resume.entries:
        runs.append_journal(record.number, resume.entries)
    record = replace(
        record,
        status="running",
        updated=resume.now,
        opening=replace(record.opening, definition=resume.definition, outline=resume.outline),
        outcome=None,
        epoch=record.epoch + 1,
        driven=takes_turn,
    )
    runs.update(record)
    return record, runs.read_journal(record.number)


def _revise(runs: RunTable, revise: op.ReviseMessage) -> None:
    if (record := runs.find(revise.id)) and record.opening.unchecked:
        runs.update(replace(record, opening=record.opening.revised(revise.message)))


def _finish(runs: RunTable, finish: op.FinishDrive) -> RunRecord:
    record = runs.find(finish.id)
    assert record is not None  # the lease was checked in this transaction
    if record.status != "cancelled":
        record = replace(record, status=finish.outcome.status, outcome=finish.outcome)
    runs.update(record := replace(record, updated=finish.now, driven=False))
    return record


def _answer(runs: RunTable, answer: op.AnswerRequest) -> None:
    record = runs.find(answer.id)
    if record is None or record.status != "waiting" or record.outcome is None:
        raise Conflict
    rest = tuple(request for request in record.outcome.pending if request.id != answer.request)
    if len(rest) == len(record.outcome.pending):
        raise Conflict
    runs.append_journal(record.number, answer.entries)
    outcome = replace(record.outcome, pending=rest)
    status = "waiting" if rest else "running"
    runs.update(replace(record, status=status, outcome=outcome, updated=answer.now))


def _cancel(runs: RunTable, cancel: op.CancelRun) -> RunRecord | None:
    record = runs.find(cancel.id)
    if record is not None and not record.is_final:
        runs.update(record := replace(record, status="cancelled", updated=cancel.now))
        if cancel.note is not None:
            runs.add_to_history(cancel.note)
    return record


def _mark_announced(runs: RunTable, mark: op.MarkAnnounced) -> None:
    if (record := runs.find(mark.id)) and record.announced < mark.epoch:
        runs.update(replace(record, announced=mark.epoch))


def _delete(runs: RunTable, delete: op.DeleteRuns) -> None:
    for record in [_as_seen(runs, seen) for seen in delete.seen]:
        runs.retire(record)


def _check_leases(runs: RunTable, check: op.CheckLeases) -> list[str | None]:
    found = runs.epochs_and_statuses([lease.run for lease in check.leases])
    return [refusal_of(found.get(lease.run), lease) for lease in check.leases]


def _read(runs: RunTable, read: op.ReadRun) -> tuple[RunRecord, list[bytes]] | None:
    record = runs.find(read.id)
    return None if record is None else (record, runs.read_journal(record.number))


HANDLERS: dict[type, Callable[[RunTable, Any], Any]] = {
    op.FindRun: lambda runs, find: runs.find(find.id),
    op.ReadRun: _read,
    op.ListRuns: lambda runs, wanted: runs.select(wanted),
    op.ListRunning: lambda runs, _: runs.running_ids(),
    op.CountUnfinished: lambda runs, _: runs.count_unfinished(),
    op.ListRunsAfter: lambda runs, wanted: runs.select_after(wanted.number, wanted.limit),
    op.ListRunsOfConversation: lambda runs, wanted: runs.select_conversation(wanted.conversation),
    op.IsRetired: lambda runs, run: runs.is_retired(run.id),
    op.FindDrivenRun: lambda runs, find: runs.find_driven(find.group, find.conversation),
    op.CheckLeases: _check_leases,
    op.CreateRun: _create,
    op.ResumeRun: _resume,
    op.ReviseMessage: _revise,
    op.FinishDrive: _finish,
    op.AnswerRequest: _answer,
    op.MarkAnnounced: _mark_announced,
    op.CancelRun: _cancel,
    op.DeleteRuns: _delete,
}
