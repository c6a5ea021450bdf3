"""What each operation locks, so that it acts as if it were the store's only writer.

A run's row is locked when it is read. All else is guarded by advisory locks on names. An operation
that is not listed here locks the whole store, which is slow and always right.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

from covey._runtime.storage import operations as op

_WHOLE_STORE = int.from_bytes(b"covey db")
LOCK_WHOLE_STORE = f"BEGIN; SELECT pg_advisory_xact_lock({_WHOLE_STORE})"


def _turn(group: str, conversation: str | None) -> list[object]:
    return [] if conversation is None else [("conversation", group, conversation)]


def _blocks(place: str, grants: Iterable[Any]) -> list[object]:
    return [("block", g.place_for(place), g.holder, g.label) for g in grants]


def _nothing(_: object) -> list[object]:
    return []


_NAMES: dict[type, Callable[[Any], list[object]]] = {
    op.CreateRun: lambda new: [("run", new.id), *_turn(new.group, new.conversation)],
    op.ResumeRun: lambda resume: _turn(resume.seen.group, resume.seen.conversation),
    op.Claim: lambda claim: [("claim", claim.holder, claim.tool, claim.use)],
    op.WriteBlock: lambda write: _blocks(write.place, [write.grant]),
    op.SearchBlocks: lambda search: _blocks(search.place, search.grants),
    op.OfferItem: lambda offer: [("queue", offer.run.queue)],
    # A file must not lose its last holder just as it gets another.
    **dict.fromkeys((op.StoreFile, op.DeleteRuns), lambda _: ["files"]),
    # These read only runs' rows, or are one statement.
    **dict.fromkeys(
        (op.FinishDrive, op.AnswerRequest, op.CancelRun, op.ReviseMessage, op.MarkAnnounced),
        _nothing,
    ),
    **dict.fromkeys((op.AppendHistory, op.WriteState, op.ReleaseClaim), _nothing),
    **dict.fromkeys((op.Enqueue, op.Dequeue, op.WriteCursor, op.AppendEvents), _nothing),
}


def beginning_of(operation: op.Operation[Any]) -> str:
    """The statements that begin its transaction."""
    # A run with a lower number may still be on its way in, and this reader would never see it.
    if not operation.writes and not isinstance(operation, op.ListRunsAfter):
        return "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    if isinstance(operation, op.StoreTexts):  # it only adds rows, so it waits only for deletions
        shared = f"pg_advisory_xact_lock_shared({_WHOLE_STORE})"
        return f"BEGIN; SELECT {shared}; SELECT pg_advisory_xact_lock_shared({_key('files')})"
    if (names := _NAMES.get(type(operation))) is None:
        return LOCK_WHOLE_STORE
    # In one order everywhere, so that no two transactions wait for each other.
    keys = sorted(map(_key, names(operation)))
    locks = "".join(f"; SELECT pg_advisory_xact_lock({key})" for key in keys)
    return f"BEGIN; SELECT pg_advisory_xact_lock_shared({_WHOLE_STORE}){locks}"


def _key(name: object) -> int:
    """Processes of every release must agree on this."""
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=7).digest())
