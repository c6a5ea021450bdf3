"""An event in one line, for the terminal and for pages alike."""

from covey._runtime import as_text, decision_in, spell
from covey._trace.graph import Event

_BRIEF = 160


def brief(value: object) -> str:
    """`value` as one short line."""
    text = " ".join(as_text(value).split())
    return text if len(text) <= _BRIEF else f"{text[: _BRIEF - 3]}..."


def _signature(event: Event) -> str:
    """Who answered the request for a call, and whether they edited its arguments."""
    edited = event.detail("edited") and f"edited to {brief(event.detail('edited'))}"
    who = event.detail("by") and f"by {brief(event.detail('by'))}"
    what = edited or (event.detail("approved") and who and "approved")
    return f" ({' '.join(filter(None, [what, who]))})" if what or who else ""


def caption(event: Event) -> str:
    """What happened in `event`, as one line."""
    if event.tool_call is not None:
        outcome = brief(event.detail("error") or event.tool_call.output)
        again = " (recorded, not run again)" if event.detail("reused") else ""
        again = " (kept from the parent)" if event.detail("kept") else again
        outcome = "in doubt" if event.status == "in_doubt" else outcome
        return f"{brief(spell(event.tool_call))} -> {outcome}{again}{_signature(event)}"
    if event.detail("guardrail"):
        return brief(decision_in(event))
    if event.status == "failed":
        return f"{event.detail('code')}: {brief(event.detail('error'))}{_signature(event)}"
    if event.kind == "state_update":
        return f"sets {event.detail('key')} to {brief(event.detail('value'))}"
    if event.kind == "delegation":
        return f"asks {event.target_agent_id}: {brief(event.detail('message'))}"
    if event.detail("joined"):
        return f"joins {event.detail('joined')} branches"
    verb = "is told" if "message" in event.payload else "answers"
    return f"{verb}: {brief(event.detail('message', event.detail('output')))}"
