"""Pages of runs, the newest first, for the command and the server alike."""

import dataclasses
from collections.abc import AsyncIterator, Collection
from typing import Any, NamedTuple

import msgspec

from covey._errors import UsageError, require_choice
from covey._runtime.definitions.codec import as_text
from covey._runtime.definitions.result import Cost, Pending
from covey._runtime.service import RunService
from covey._runtime.storage.operations import ListRuns
from covey._runtime.storage.records import RunRecord
from covey._words import folded

STATUSES = ("running", "interrupted", "waiting", "completed", "failed", "cancelled")
_KINDS = ("approval", "question", "doubt")
_BATCH = 500


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFilter:
    """Group, status, conversation and prefix are found by index. The rest is looked for."""

    group: str | None = None
    status: str | None = None
    conversation: str | None = None
    # As in `ListRuns`.
    prefix: str | None = None
    error_code: str | None = None
    waiting_for: str | None = None
    # Words that must all be in the run's id, conversation, message, answer or error code.
    search: str | None = None

    def __post_init__(self) -> None:
        if self.status is not None:
            require_choice("status", self.status, STATUSES)
        if self.waiting_for is not None:
            require_choice("waiting for", self.waiting_for, _KINDS)

    @property
    def stored_status(self) -> str | None:
        if self.status is None and self.waiting_for:
            return "waiting"
        return "running" if self.status == "interrupted" else self.status

    def fits(self, record: RunRecord) -> bool:
        if (
            self.conversation not in (None, record.conversation)
            or not record.id.startswith(self.prefix or "")
            or (self.error_code and self.error_code.upper() != (_error_code(record) or "").upper())
            or (self.waiting_for and all(p.kind != self.waiting_for for p in record.pending))
        ):
            return False
        if not self.search:
            return True
        answer = record.outcome and record.outcome.output
        texts = record.id, record.conversation, record.opening.message, answer, _error_code(record)
        text = folded("\n".join(as_text(each) for each in texts if each))
        return all(word in text for word in folded(self.search).split())


class RunSummary(msgspec.Struct):
    """`cost` is in US dollars, or `None` if a reply had no known price."""

    run_id: str
    group: str
    status: str
    conversation: str | None
    message: str
    started: float
    updated: float
    error_code: str | None
    cost: float | None
    cost_text: str
    pending: tuple[Pending, ...]
    violations: int
    forked_from: str | None


class Listed(NamedTuple):
    record: RunRecord
    summary: RunSummary


def _error_code(record: RunRecord) -> str | None:
    if record.status == "cancelled":
        return "CANCELLED"
    return record.outcome.error.code if record.outcome and record.outcome.error else None


async def page_of_runs(
    service: RunService,
    wanted: RunFilter,
    limit: int,
    cursor: str | None = None,
    *,
    look_at: int | None = None,
    active: Collection[str] = (),
) -> tuple[list[Listed], str | None]:
    """The runs, and the cursor of the next page if there may be one.

    Args:
        service: Where the runs are.
        wanted: Which of them.
        limit: The most to give.
        cursor: From the page before.
        look_at: Stop after this many runs, so that a search for something rare ends soon.
        active: The runs that the caller is about to drive, and which so are running.
    """
    if cursor is not None and not (cursor.isdecimal() and len(cursor) < 19):
        raise UsageError(f'A cursor is the "next" of the page before, not "{cursor:.40}".')
    page: list[Listed] = []
    looked_at, last = 0, cursor
    async for place, record in _candidates(service, wanted, limit + 1, cursor):
        if wanted.fits(record):
            is_active = record.id in active and record.status == "running"
            status = "running" if is_active else await service.status_of(record)
            if wanted.status in (None, status):
                if len(page) == limit:
                    return page, last
                page.append(Listed(record, await _summary(service, record, status)))
        last, looked_at = str(place), looked_at + 1
        if looked_at == look_at:
            return page, last
    return page, None


async def _candidates(
    service: RunService, wanted: RunFilter, size: int, cursor: str | None
) -> AsyncIterator[tuple[int, RunRecord]]:
    """Each comes after its cursor."""
    if service.runs_outlive_caller:  # Temporal has no index, and its runs have no numbers
        skip, is_plain = int(cursor or 0), wanted == RunFilter(group=wanted.group)
        records = await service.list_runs(
            group=wanted.group, status=wanted.stored_status, limit=skip + size if is_plain else None
        )
        for place, record in enumerate(records[skip:], skip + 1):
            yield place, record
        return
    before = None if cursor is None else int(cursor)
    indexed: dict[str, Any] = {"conversation": wanted.conversation, "prefix": wanted.prefix}
    while True:
        query = ListRuns(wanted.group, wanted.stored_status, size, before=before, **indexed)
        records = await service.apply(query)
        for record in records:
            yield record.number, record
        if len(records) < size:
            return
        before, size = records[-1].number, _BATCH


async def _summary(service: RunService, record: RunRecord, status: str) -> RunSummary:
    outcome, opening = record.outcome, record.opening
    cost = outcome.cost if outcome else None
    if cost is None:  # it is under way, was cancelled as it ran, or is of format 1
        cost = stored.journal.cost() if (stored := await service.read(record.id)) else Cost()
    return RunSummary(
        run_id=record.id,
        group=record.group,
        status=status,
        conversation=record.conversation,
        message=opening.message,
        started=record.created,
        updated=record.updated,
        error_code=_error_code(record),
        cost=cost.total,
        cost_text=str(cost),
        pending=record.pending,
        violations=len(outcome.violations) if outcome else 0,
        forked_from=opening.fork.parent if opening.fork else None,
    )
