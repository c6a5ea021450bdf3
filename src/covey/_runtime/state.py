"""Pattern state: small values that outlive a run, changed without losing anyone's update."""

from collections.abc import Callable
from typing import Any

from covey._checks.contract import Scope
from covey._errors import Failure, UsageError, require_choice
from covey._runtime.codec import ANY, Misfit
from covey._runtime.entries import Decided, Noted
from covey._runtime.shared import ReadState, WriteState
from covey._runtime.turn import Turn
from covey._trace.graph import Event

_MAX_CONFLICTS = 1000


def _holder(turn: Turn, scope: str) -> str:
    require_choice("scope", scope, ("group", "conversation"))
    wide: Scope = "store" if scope == "group" else "conversation"
    return turn.run.holder(wide) or f"run:{turn.run.record.id}"


async def read(turn: Turn, name: str, scope: str, default: Any) -> tuple[int, Any]:
    run, branch = turn.run, turn.enter()
    key, _ = turn.step(f"read {scope} {name}")
    entry = run.journal.ended.get(key)
    if not isinstance(entry, Decided):
        found = await run.read(ReadState(turn.scene.team.name, _holder(turn, scope), name))
        run.journal.add(entry := Decided(key, branch.frontier, found))
    revision, value = entry.value
    return revision, ANY.load(value) if revision else default


async def write(turn: Turn, name: str, scope: str, value: Any, expected: int | None) -> bool:
    run, branch, team = turn.run, turn.enter(), turn.scene.team.name
    try:
        data = ANY.dump(value)
    except Misfit as error:
        raise UsageError(f'The state "{name}" cannot be stored: {error}') from None
    key, event_id = turn.step(f"write {scope} {name}", event=True)
    after = branch.frontier

    def record(revision: int | None) -> Noted | Decided:
        if revision is None:
            return Decided(f"{key}.stale", after, None)
        place = f"{team}.{name}" if scope == "group" else f"{scope}:{team}.{name}"
        payload = {"key": place, "value": data, "revision": revision}
        event = Event(event_id, "state_update", turn.actor, None, after, None, payload, run.now())
        return Noted(key, event)

    if key not in run.journal.ended and f"{key}.stale" not in run.journal.ended:
        await run.commit(WriteState(team, _holder(turn, scope), name, data, expected), record)
    entry = run.journal.ended.get(key)
    if isinstance(entry, Noted):
        branch.returned(entry.event, entry.event.depends_on)
    return entry is not None


async def update(
    turn: Turn, name: str, scope: str, change: Callable[[Any], Any], default: Any
) -> Any:
    for _ in range(_MAX_CONFLICTS):
        revision, old = await read(turn, name, scope, ANY.dump(default))
        new = change(old)
        if await write(turn, name, scope, new, revision):
            return ANY.dump(new)
    raise Failure(f'the state "{name}" kept changing under it', "CONFLICT", turn.actor)
