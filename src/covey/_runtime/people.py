"""What a person can do about a run that waits for them, from any process."""

import contextlib
from collections.abc import Collection
from typing import Any

import msgspec

from covey import _clock
from covey._errors import UsageError
from covey._runtime import records
from covey._runtime.codec import ANY, Misfit
from covey._runtime.driver import sole_driver
from covey._runtime.entries import Resolved
from covey._runtime.journal import Journal
from covey._runtime.result import Outcome, Pending
from covey._runtime.store import Store

_HOW = {
    "approval": "approve or deny",
    "question": "resolve with an answer, or deny",
    "doubt": "resolve as done or not done",
}


def approve(store: Store, run_id: str, request: str | None) -> None:
    _record(store, run_id, request, ["approval"], True, None)


def deny(store: Store, run_id: str, request: str | None, reason: str) -> None:
    _record(store, run_id, request, ["approval", "question"], False, reason)


def resolve(
    store: Store,
    run_id: str,
    request: str | None,
    *,
    answer: str | None,
    done: bool | None,
    result: Any,
) -> None:
    if (answer is None) == (done is None) or (result is not None and not done):
        raise UsageError(
            "Give one of: the answer to a question; that a call in doubt was done, with its "
            "result if that matters; or that it was not done."
        )
    if done is None:
        _record(store, run_id, request, ["question"], True, answer)
    else:
        _record(store, run_id, request, ["doubt"], done, result)


def cancel(store: Store, run_id: str) -> None:
    """End a run for good. One that is running stops within a second, and starts no more effects."""
    with store.transaction() if store.home is None else contextlib.nullcontext():
        record = records.get_run(store, run_id)
        if record.status == "completed":
            raise UsageError(f'Run "{run_id}" has completed, so there is nothing to cancel.')
        if (home := store.home) and record.status != "cancelled":
            home.cancel(run_id)
        record.status = "cancelled"
        records.save_run(store, record, _clock.now())


def _record(
    store: Store, run_id: str, request: str | None, kinds: Collection[str], yes: bool, value: Any
) -> None:
    try:
        value = ANY.dump(value)
    except Misfit as error:
        raise UsageError(f"That cannot be stored: {error}") from None
    _, outcome = _waiting_run(store, run_id)
    resolved = Resolved(_choose(run_id, outcome.pending, request, kinds).id, yes, value)
    if home := store.home:
        home.answer(run_id, resolved)
    else:
        settle(store, run_id, resolved)


def settle(store: Store, run_id: str, resolved: Resolved) -> None:
    with sole_driver(store, run_id), store.transaction(synced=True):
        record, outcome = _waiting_run(store, run_id)
        chosen = _choose(run_id, outcome.pending, resolved.key, _HOW)
        Journal(store, record.number).write(resolved)
        rest = tuple(other for other in outcome.pending if other is not chosen)
        record.outcome = msgspec.structs.replace(outcome, pending=rest)
        record.status = "waiting" if rest else "running"
        records.save_run(store, record, _clock.now())


def _waiting_run(store: Store, run_id: str) -> tuple[records.RunRecord, Outcome]:
    record = records.get_run(store, run_id)
    if record.status != "waiting" or record.outcome is None:
        state = "unfinished; resume it" if record.status == "running" else record.status
        raise UsageError(f'Run "{run_id}" is not waiting for anyone: it is {state}.')
    return record, record.outcome


def _choose(
    run_id: str, pending: Collection[Pending], request: str | None, kinds: Collection[str]
) -> Pending:
    fitting = [each for each in pending if each.kind in kinds and request in (None, each.id)]
    if len(fitting) == 1:
        return fitting[0]
    problem = "Say which request you mean" if fitting else "That fits none of its requests"
    listed = "".join(f"\n  {each.id}  {each.text} ({_HOW[each.kind]})" for each in pending)
    raise UsageError(f'{problem}. Run "{run_id}" is waiting for:{listed}')
