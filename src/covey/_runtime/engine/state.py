"""Pattern state: small values that outlive a run, changed without losing anyone's update."""

from collections.abc import Callable
from typing import Any

from covey._errors import Failure, UsageError, require_choice
from covey._runtime.definitions.codec import ANY, TypeMismatch
from covey._runtime.engine.steps import Step
from covey._runtime.engine.turn import Turn
from covey._runtime.journal.entries import Decided, Noted
from covey._runtime.storage.operations import ReadState, WriteState

# How often a read, change and write may lose to another writer before it fails.
MAX_CONFLICTS = 1000


def _address(turn: Turn, name: str, scope: str) -> ReadState:
    require_choice("scope", scope, ("group", "conversation"))
    holder = turn.run.holder("store" if scope == "group" else "conversation")
    return ReadState(turn.info.group.name, holder, name)


async def read(turn: Turn, name: str, scope: str, default: Any) -> tuple[int, Any]:
    """The value's revision, which is 0 if it was never written, and the value."""
    query = _address(turn, name, scope)
    revision, value = await Step(turn, f"read {scope} {name}").read(query, list)
    return revision, ANY.load(value) if revision else default


async def write(turn: Turn, name: str, scope: str, value: Any, expected: int | None) -> bool:
    """False, and nothing is written, if the value is no longer at the revision `expected`."""
    at = _address(turn, name, scope)
    try:
        data = ANY.dump(value)
    except TypeMismatch as error:
        raise UsageError(f'The state "{name}" cannot be stored: {error}') from None
    step = Step(turn, f"write {scope} {name}", has_event=True)

    def record(revision: int | None) -> Noted | Decided:
        if revision is None:
            return Decided(f"{step.key}.stale", step.after, None)
        place = f"{at.group}.{name}" if scope == "group" else f"{scope}:{at.group}.{name}"
        payload = {"key": place, "value": data, "revision": revision}
        return Noted(step.key, step.event("state_update", payload))

    operation = WriteState(at.group, at.holder, name, data, expected)
    entry = await step.commit(operation, record, ".stale")
    if isinstance(entry, Noted):
        step.returns(entry.event)
    return isinstance(entry, Noted)


async def update(
    turn: Turn, name: str, scope: str, change: Callable[[Any], Any], default: Any
) -> Any:
    async def until_written() -> Any:
        for _ in range(MAX_CONFLICTS):
            revision, old = await read(turn, name, scope, ANY.dump(default))
            new = change(old)
            if await write(turn, name, scope, new, revision):
                return ANY.dump(new)
        raise Failure(f'the state "{name}" kept changing under it', "CONFLICT", turn.info.actor)

    return await turn.run.recorder.updating(_address(turn, name, scope), until_written())
