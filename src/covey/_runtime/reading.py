"""A run's `Result`, made from its record and journal alone, so live and stored ones are alike."""

from typing import Any

from covey._runtime.asking import failure_of
from covey._runtime.codec import ANY, Misfit, as_text
from covey._runtime.effects import Effect
from covey._runtime.entries import Answered, Began
from covey._runtime.journal import Journal
from covey._runtime.records import RunRecord
from covey._runtime.result import Outcome, Problem, Response, Result
from covey._runtime.team import Team


def typed(team: Team | None, data: Any, typed_by: str | None) -> Any:
    """`data` as the type that a member declares, or with `None`, that the pattern does."""
    owner = team if typed_by is None or team is None else team._everyone.get(typed_by)
    try:
        return (owner._output if owner else ANY).load(data)
    except Misfit:  # the type has changed since this was recorded
        return ANY.load(data)


def result_of(record: RunRecord, journal: Journal, team: Team | None = None) -> Result:
    responses, failures = [], []
    for entry in journal.ended.values():
        if type(entry) is Answered and entry.event.kind == "agent_result":
            event = entry.event
            if event.payload["status"] != "ok":
                failures.append(failure_of(event))
                continue
            data, agent = event.payload["output"], event.actor_id
            output = typed(team, data, agent if entry.typed_by is None else entry.typed_by)
            responses.append(Response(agent, as_text(data), output, entry.action, event.event_id))
    outcome = _outcome_of(record, journal)
    output = typed(team, outcome.output, outcome.typed_by) if outcome.error is None else None
    return Result(record.id, outcome, output, responses, failures, journal.usage, journal.trace())


def _outcome_of(record: RunRecord, journal: Journal) -> Outcome:
    if record.outcome is not None and record.status not in ("running", "cancelled"):
        return record.outcome
    if record.status == "cancelled":
        error = Problem("CANCELLED", "a person cancelled the run")
    else:
        error = Problem("UNFINISHED", "the run has not finished")
    doubts = tuple(
        Effect(entry, inherited=True).doubt(journal)
        for entry in journal.effects.values()
        if type(entry) is Began
    )
    return Outcome("failed", error=error, pending=doubts)
