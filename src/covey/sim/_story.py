"""A failure in a few plain lines: the fault, what followed, and the rule that was broken."""

import json

from covey._checks.contract import Violation
from covey._runtime import spell
from covey._trace.graph import Event
from covey.sim._faults import MISBEHAVIOUR
from covey.sim._trial import Trial

_MOST_EVENTS = 6
_ABOUT_STATE = ("lost_update", "double_write", "stale_check", "lost_effect", "leftover_state")
_FIXES = {
    "order": "Stop the run when the earlier step fails, or set enforce = true in the contract.",
    "at_most_once": "Give the tool key=[...], or set enforce = true in the contract.",
    "required": "Fail the run when that step fails, or have another member do it.",
    "double_effect": "Give the tool key=[...] with arguments that are the same on every try, or "
    "give both attempts the same task= name. If it is meant, name it in may_repeat.",
    "double_write": "Write it once the work has succeeded, in the pattern; or keep a set of what "
    "is done, so that a second write changes nothing. If it is meant, name it in may_repeat.",
    "stale_check": "Check and claim in one ctx.update_state, and act only if the claim is yours.",
    "lost_effect": "Mark the work as done after it is done, and give its tool key=[...].",
    "leftover_state": "Store when it expires, since a run that is cancelled cannot clean up.",
    "min_completed": 'Try again (on_failure="retry"), or add a fallback member or model.',
}


def tell(trial: Trial, violation: Violation) -> list[str]:
    lines = [f"fault: {fault} ({fault.name})" for fault in trial.faults]
    if trial.setup.unprotected:  # nothing is resumed, and only the last start has a journal
        crash = "the process is killed part way, and starts again from the top"
        lines = [f"fault: {crash} ({fault.name})" for fault in trial.faults]
    lines = lines or ["fault: none is needed"]
    seen: dict[str, None] = {}
    events = [(run, e) for run, journal in trial.journals.items() for e in journal.events.values()]
    if several := len(trial.runs) > 1:
        events.sort(key=lambda each: each[1].ended or each[1].started or 0)
    for run_id, event in events:
        line = _line(event, violation)
        if line and several:
            line = f"{run_id}: {line}"
        if line in seen and event.status != "failed":
            line = f"{line} again"
        if line:
            seen[line] = None
    followed = list(seen)
    if len(followed) > (most := _MOST_EVENTS * min(len(trial.runs), 2)):
        followed[2 : 3 - most] = ["..."]
    if trial.resumed:
        followed.insert(0, f"the run failed ({trial.error}), and was resumed with no more faults")
    lines += [f"then:  {line}" for line in followed]
    lines.append(f"broke: {violation}")
    if violation.check != "nondeterminism" and any(f.name in MISBEHAVIOUR for f in trial.faults):
        lines.append("       A model that does this breaks your rule, and nothing stops it.")
    if trial.setup.unprotected and violation.check == "double_effect":
        adoption = f"covey.adopt(agent, side_effecting={json.dumps([*trial.world.ledger.acts])})"
        lines.append(f"fix:   Run {adoption} in a group with a store.")
    elif fix := _FIXES.get(violation.check):
        lines.append(f"fix:   {fix}")
    return lines


def _line(event: Event, violation: Violation) -> str | None:
    who, error = event.actor_id, f"{event.detail('error')!s:.160}"
    if call := event.tool_call:
        if event.status == "failed":
            return f"{who}'s call failed: {error}"
        made = event.detail("key") and not event.detail("reused")
        return (
            f"{who} called {spell(call):.160}"
            if made or event.event_id == violation.event_id
            else None
        )
    if event.kind == "agent_result" and event.status == "failed":
        return None if event.detail("code") == "CANCELLED" else f"{who} failed: {error}"
    if event.kind == "state_update" and violation.check in _ABOUT_STATE:
        return f"{who} set {event.detail('key')} to {event.detail('value')!r:.80}"
    if event.event_id == "end" and event.status == "ok":
        return "the run ended as completed"
    if event.event_id == "end" and violation.check == "leftover_state":
        return f"the run failed: {error}"
    return None
