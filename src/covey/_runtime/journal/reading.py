"""A run's `Result`, made from its record and journal alone, so live and stored ones are alike."""

from typing import Any

from covey._runtime.definitions.codec import ANY, TypeMismatch, as_text
from covey._runtime.definitions.group import GroupSpec
from covey._runtime.definitions.result import Action, Outcome, Problem, Response, Result
from covey._runtime.definitions.signature import Arguments
from covey._runtime.journal.entries import Answered, failure_of
from covey._runtime.journal.journal import Journal
from covey._runtime.storage.records import RunRecord


def typed(group: GroupSpec | None, data: Any, member: str | None, exact: Any = None) -> Any:
    """`data` as the type that a member declares, or with `None`, that the pattern does."""
    owner = group if member is None or group is None else group.everyone.get(member)
    try:
        return (owner.output if owner else ANY).load(data, exact)
    except TypeMismatch:  # the type has changed since this was recorded
        return ANY.load(data)


def typed_by(answered: Answered) -> str:
    """The member whose declared type an answer has."""
    return answered.event.actor_id if answered.typed_by is None else answered.typed_by


def response_of(answered: Answered, group: GroupSpec | None) -> Response:
    """A successful answer, with its output typed as far as `group` declares."""
    event = answered.event
    data = event.payload["output"]
    action = answered.action
    member = group and answered.typed_by is None and group.everyone.get(event.actor_id)
    if type(data) is str and member and member.output.annotation in (str, Any):
        if action is None and not answered.exact:  # as most answers are
            return Response(event.actor_id, data, data, None, event.event_id)
    output = typed(group, data, typed_by(answered), answered.exact)
    if action is not None and answered.action_exact:
        action = Action(action.name, Arguments(action.arguments, answered.action_exact))
    return Response(event.actor_id, as_text(data), output, action, event.event_id)


def result_of(record: RunRecord, journal: Journal, group: GroupSpec | None = None) -> Result:
    responses, failures = [], []
    for entry in journal.ended.values():
        if type(entry) is Answered and entry.event.kind == "agent_result":
            if entry.event.payload["status"] != "ok":
                failures.append(failure_of(entry.event))
            elif "withheld" not in entry.event.payload:
                responses.append(response_of(entry, group))
    outcome = _outcome_of(record, journal)
    output = (
        typed(group, outcome.output, outcome.typed_by, outcome.exact)
        if outcome.error is None
        else None
    )
    return Result(record.id, outcome, output, responses, failures, journal.usage, journal.trace())


def _outcome_of(record: RunRecord, journal: Journal) -> Outcome:
    if record.outcome is not None and record.status not in ("running", "cancelled"):
        return record.outcome
    if record.status == "cancelled":
        error = Problem("CANCELLED", "a person cancelled the run")
    else:
        error = Problem("UNFINISHED", "the run has not finished")
    doubts = tuple(map(journal.effects.doubt_about, journal.effects.in_doubt.values()))
    return Outcome("failed", error=error, pending=doubts)
