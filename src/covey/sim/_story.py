"""A failure in a few plain lines: the fault, what followed, and the rule that was broken."""

from covey._checks.contract import Violation
from covey._runtime import spell
from covey._trace.graph import Event
from covey.sim._faults import MISBEHAVIOUR
from covey.sim._trial import Trial

_MOST_EVENTS = 6
_FIXES = {
    "order": "Stop the run when the earlier step fails, or set enforce = true in the contract.",
    "at_most_once": "Give the tool key=[...], or set enforce = true in the contract.",
    "required": "Fail the run when that step fails, or have another member do it.",
    "double_effect": "Give the tool key=[...], or give both attempts the same task= name.",
}


def tell(trial: Trial, violation: Violation) -> list[str]:
    lines = [f"fault: {fault} ({fault.name})" for fault in trial.faults]
    lines = lines or ["fault: none is needed"]
    seen: dict[str, None] = {}
    for event in trial.trace.events:
        line = _line(event, violation)
        if line in seen and event.status != "failed":
            line = f"{line} again"
        if line:
            seen[line] = None
    followed = list(seen)
    if len(followed) > _MOST_EVENTS:
        followed[2 : 3 - _MOST_EVENTS] = ["..."]
    if trial.resumed:
        followed.insert(0, f"the run failed ({trial.error}), and was resumed with no more faults")
    lines += [f"then:  {line}" for line in followed]
    lines.append(f"broke: {violation}")
    if violation.check != "nondeterminism" and any(f.name in MISBEHAVIOUR for f in trial.faults):
        lines.append("       A model that does this breaks your rule, and nothing stops it.")
    if fix := _FIXES.get(violation.check):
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
    if event.kind == "state_update" and violation.check == "lost_update":
        return f"{who} set {event.detail('key')} to {event.detail('value')!r:.80}"
    if event.event_id == "end" and event.status == "ok":
        return "the run ended as completed"
    return None
