"""What a conversation's history is told of a run that has stopped short of an answer.

A note follows from the journal alone, so whoever finds the run stopped can write it: its driver,
the person who cancels it, or the next message. Like notes have one tag, and are stored once.
"""

from collections.abc import Iterable, Sequence

from covey._runtime.definitions.digests import digest
from covey._runtime.definitions.messages import Message, Passage
from covey._runtime.definitions.result import Pending
from covey._runtime.definitions.tokens import shortened
from covey._runtime.journal.effects import Effect, spell
from covey._runtime.journal.entries import Answered
from covey._runtime.journal.journal import Journal
from covey._runtime.storage.operations import AppendHistory
from covey._runtime.storage.records import RunRecord

_MAX_CALL_TOKENS, _MAX_LIST_TOKENS = 100, 2000
_QUOTED_CHARS = 60


def stopped(
    record: RunRecord, journal: Journal, code: str, pending: Sequence[Pending] = ()
) -> Passage:
    """`code` is WAITING, INTERRUPTED, CANCELLED, or that of the run's failure."""
    if code == "WAITING":
        asked = _listed(str(each.text).rstrip(".") for each in pending)
        state = f"is not answered yet. It waits for a person: {asked}."
    elif code == "INTERRUPTED":
        state = "is not answered yet: the work on it was interrupted."
    elif code == "CANCELLED":
        state = "was cancelled, and will not be answered."
    else:
        state = f"was not answered: the work on it failed ({code})."
    # Other messages may have come since, so a run that was taken up again says which it is.
    message = record.opening.message
    quoted = message if len(message) <= _QUOTED_CHARS else message[:_QUOTED_CHARS] + "..."
    is_latest = code != "CANCELLED" and record.epoch <= 1
    which = "The message above" if is_latest else f'The message "{quoted}"'
    effects = [e for e in journal.effects.by_key.values() if not _is_private(journal, e)]
    told = f"{state}{_calls(effects)}"
    return _note(record, journal, f"{which} {told}", code, digest(told))


def of_failed_turns(record: RunRecord, journal: Journal) -> Passage | None:
    """For a run that completed: the calls of turns that it went on without."""

    def is_accounted_for(effect: Effect) -> bool:
        for request in effect.requests:
            ended = journal.ended.get(request.lineage[-1][1]) if request.lineage else None
            if not request.lineage or (isinstance(ended, Answered) and ended.event.status == "ok"):
                return True
        return _is_private(journal, effect)

    effects = [e for e in journal.effects.by_key.values() if not is_accounted_for(e)]
    if not effects:
        return None
    return _note(record, journal, f"A member gave no answer.{_calls(effects)}", "FAILED", "turns")


def history_note(record: RunRecord, journal: Journal, code: str) -> AppendHistory | None:
    """What someone other than the run's driver stores, if its message is in a history."""
    if record.conversation is None or record.opening.unchecked or record.opening.version == 1:
        return None
    if record.opening.fork is not None:
        return None
    if (end := journal.events.get("end")) and (end.status == "ok" or code != "CANCELLED"):
        return None  # its last word is stored already
    passages = [record.opening.as_passage(), stopped(record, journal, code)]
    return AppendHistory(record.group, record.conversation, record.id, passages)


def _note(record: RunRecord, journal: Journal, text: str, code: str, tag: str) -> Passage:
    speaker = start.actor_id if (start := journal.events.get("start")) else record.group
    return Passage((Message("assistant", text, speaker, failed=True, error_code=code),), tag=tag)


def _is_private(journal: Journal, effect: Effect) -> bool:
    asked = journal.begun.get(effect.lineage[-1][1]) if effect.lineage else None
    return asked is not None and "private" in asked.event.payload


def _calls(effects: Sequence[Effect]) -> str:
    made = _listed(spell(effect.call) for effect in effects if effect.state == "made")
    unsure = _listed(spell(effect.call) for effect in effects if effect.state != "made")
    return (made and f" These calls were made: {made}.") + (
        unsure and f" These calls may have been made: {unsure}."
    )


def _listed(items: Iterable[str]) -> str:
    return shortened("; ".join(shortened(i, _MAX_CALL_TOKENS) for i in items), _MAX_LIST_TOKENS)
