"""Starting or resuming a run: one driver at a time, with the same message and definition."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from covey import _clock
from covey._errors import UsageError
from covey._runtime import records, stream
from covey._runtime.codec import ANY, Misfit
from covey._runtime.journal import Journal
from covey._runtime.reading import result_of
from covey._runtime.records import Opening, RunRecord
from covey._runtime.result import Result
from covey._runtime.run import Run
from covey._runtime.shared import end_of_history
from covey._runtime.store import Store
from covey._runtime.team import Team
from covey._runtime.world import World
from covey._trace.emitting import span_emitter

_log = logging.getLogger("covey")

# A store in memory would otherwise grow for as long as the process lives.
_UNNAMED_RUNS_IN_MEMORY = 1000


@dataclasses.dataclass(kw_only=True)
class Request:
    """What a caller asks for. With no `message`, the run must exist already."""

    message: str | None = None
    run_id: str | None = None
    conversation: str | None = None
    facts: Mapping[str, Any] | None = None
    deps: Any = None
    allow_changed: bool = False
    origin: Mapping[str, str] | None = None
    # The last message that a new run may see, if the conversation is not in its own store.
    history_until: int | None = None


@contextlib.contextmanager
def sole_driver(store: Store, run_id: str) -> Iterator[None]:
    lock = records.run_lock(run_id)
    if not store.locks.try_take(lock, patient=True):
        raise UsageError(
            f'Run "{run_id}" is already running, here or in another process. '
            "Wait for it, or cancel it."
        )
    try:
        yield
    finally:
        store.locks.release(lock)


async def drive(
    team: Team, world: World, request: Request, listener: stream.Listener | None = None
) -> Result:
    check_request(request)
    store, started = world.store, _clock.now()
    if home := store.home:
        return await home.drive(team, request, listener)
    run_id = request.run_id or f"run-{secrets.token_hex(6)}"
    with sole_driver(store, run_id):
        find = records.get_run if request.message is None else records.find_run
        record = find(store, run_id)
        if record is not None:
            check_same_run(team, record, request)

        def announce() -> None:
            if listener:
                announce_start(team, run_id, record is not None, listener)

        if record is not None and record.status in ("completed", "cancelled"):
            announce()
            result = result_of(record, Journal.read(store, record.number), team)
        else:
            async with contextlib.AsyncExitStack() as resources:
                conversation = record.conversation if record else request.conversation
                if conversation is not None:
                    lock = f"conversation:{team.name}\n{conversation}"
                    await store.locks.take(lock)
                    resources.callback(store.locks.release, lock)
                tools = await world.connect(team, resources)
                announce()
                if record is None:
                    record = create_record(team, store, run_id, request)
                    journal = Journal(store, record.number)
                else:
                    journal = _take_up(team, store, record)
                run = Run(team, world, record, journal, tools, request.deps, listener)
                result = await _finish(run)
    if listener:
        announce_end(team, result, _clock.now() - started, listener)
    return result


async def _finish(run: Run) -> Result:
    record = run.record
    _log.debug('run "%s" of %s starts', record.id, run.team.name)
    emit = None if _clock.is_virtual() else span_emitter()
    record.outcome = await run.drive()
    record.status = record.outcome.status
    if not records.save_run(run.world.store, record, _clock.now()):
        record.status = "cancelled"
    _log.debug('run "%s" is %s', record.id, record.status)
    result = result_of(record, run.journal, run.team)
    if emit:
        emit(record.id, result.trace, [team.name for team in run.team._teams()])
    if result.error is not None and isinstance(run.root.outcome, BaseException):
        result.error.__cause__ = run.root.outcome.__cause__
    return result


def check_request(request: Request) -> None:
    for name in ("message", "run_id", "conversation"):
        value = getattr(request, name)
        if value is None:
            continue
        if not isinstance(value, str):
            raise UsageError(f"{name} must be text, not {type(value).__name__}.")
        if name != "message" and not value.strip():
            raise UsageError(f"{name} is empty. Give one, or leave it out.")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"{name} is not valid Unicode at position {error.start}.") from None
    if request.facts is not None:
        try:
            request.facts = ANY.dump(dict(request.facts))
        except (Misfit, TypeError, ValueError) as error:
            raise UsageError(
                f"facts must map names to plain data: {error}. Pass live objects as deps."
            ) from None


def check_same_run(team: Team, record: RunRecord, request: Request) -> None:
    opening = record.opening
    for what, was, now in (
        ("group", record.team, team.name),
        ("message", opening.message, request.message),
        ("conversation", record.conversation, request.conversation),
        ("set of facts", opening.facts, request.facts),
    ):
        if now is not None and now != was:
            raise UsageError(
                f'Run "{record.id}" was started with another {what}: {was!r:.200}. '
                "Give the same to resume it, or use a new run id."
            )
    finished = record.status in ("completed", "cancelled")
    if opening.definition != team._digest and not (finished or request.allow_changed):
        raise UsageError(
            f'The definition of "{team.name}" has changed since run "{record.id}" began. To resume '
            "it all the same, keeping what it has done, pass --allow-changed (in Python, "
            "allow_changed=True)."
        )


def create_record(team: Team, store: Store, run_id: str, request: Request) -> RunRecord:
    until = request.history_until
    if until is None:
        until = 0 if request.conversation is None else end_of_history(store)
    opening = Opening(
        request.message or "",
        team._digest,
        dict(request.facts or {}),
        history_until=until,
        named=request.run_id is not None,
        origin=dict(request.origin or {}),
    )
    record = records.create_run(
        store, run_id, team.name, request.conversation, opening, _clock.now()
    )
    if store.path is None and record.number % _UNNAMED_RUNS_IN_MEMORY == 0:
        records.forget_unnamed(store, before=record.number - _UNNAMED_RUNS_IN_MEMORY)
    return record


def _take_up(team: Team, store: Store, record: RunRecord) -> Journal:
    journal = None if record.status == "failed" else Journal.read(store, record.number)
    with store.transaction():
        journal = journal or Journal.reopen(store, record.number)
        record.status, record.outcome = "running", None
        record.opening = msgspec.structs.replace(record.opening, definition=team._digest)
        records.save_run(store, record, _clock.now())
    return journal


def announce_start(team: Team, run_id: str, resumed: bool, listener: stream.Listener) -> None:
    count = sum(m.active and m.role != "observer" for m in team.members)
    listener(stream.Started(run_id, team.name, team._pattern_name, count, resumed))


def announce_end(team: Team, result: Result, seconds: float, listener: stream.Listener) -> None:
    if error := result.error:
        listener(stream.Error(error.agent, None, error.message, error.code, False))
    changes = {
        event.payload["key"]: event.payload.get("value")
        for event in result.trace.events
        if event.kind == "state_update"
    }
    listener(stream.Complete(team.name, team._pattern_name, seconds, result, changes))
