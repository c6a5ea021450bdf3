"""The page of `covey check`. It holds the messages and arguments of the runs that it draws."""

from collections.abc import Sequence
from typing import Any

import msgspec

from covey._checks.checked_run import events_of, failure_of
from covey._report.graph import Mark, graph_of
from covey._report.page import page
from covey._trace.cases import AgentCase, AgentEvent
from covey._trace.causality import causal_order
from covey._trace.graph import Trace
from covey.audit._check_formats import cases_by_gap, states_by_rule, what_was_read
from covey.audit._checking import CaseVerdict, Verdict

_MOST_RUNS = 200
_MOST_EVENTS = 50_000


def check_page(verdict: Verdict, cases: Sequence[AgentCase], subject: str) -> str:
    """The page, with the graphs of the runs that have findings first.

    Args:
        verdict: What was found.
        cases: The runs, in the order of the verdict's.
        subject: What was checked, for the title.
    """
    pairs = sorted(
        zip(verdict.cases, cases, strict=True),
        key=lambda pair: (not pair[0].violations, pair[0].passed, not pair[0].unchecked),
    )
    runs, room = [], _MOST_EVENTS
    for judged, case in pairs[:_MOST_RUNS]:
        if room > 0:
            runs.append(_run(judged, case))
            room -= len(runs[-1]["graph"]["rows"])
    data = {
        "subject": subject,
        "passed": verdict.passed,
        "read": what_was_read(verdict),
        "total": len(cases),
        "failed": sum(not case.passed for case in verdict.cases),
        "partly": sum(bool(case.unchecked) for case in verdict.cases),
        "rules": [(name, dict(states)) for name, states in states_by_rule(verdict).items()],
        "gaps": [
            (check, gap.reason, gap.fix, len(having))
            for (check, gap), having in cases_by_gap(verdict).items()
        ],
        "unknown_tools": verdict.unknown_tools,
        "runs": runs,
    }
    return page("check", data, "graph")


def _run(judged: CaseVerdict, case: AgentCase) -> dict[str, Any]:
    events = [_drawable(event) for event in causal_order(events_of(case))]
    if not case.events:
        after = tuple(event.event_id for event in events[-1:])
        actor, said = events[0].actor_id if events else "the agent", {"output": case.actual_output}
        events.append(AgentEvent("end", "message", actor, None, after, None, said))
    ids = {event.event_id for event in events}
    # A violation with no event, such as a missing call, is marked on the last event.
    marks: list[Mark] = [
        (found.event_id if found.event_id in ids else events[-1].event_id, "broke", str(found))
        for found in judged.violations
    ]
    return {
        "id": judged.case_id,
        "source": judged.source,
        "status": judged.status,
        "passed": judged.passed,
        "reference": judged.reference,
        "findings": list(map(str, judged.violations)),
        "notes": list(map(str, judged.notes)),
        "unchecked": [rule.check for rule in judged.unchecked],
        "graph": graph_of(Trace(tuple(events)), marks=marks),
    }


def _drawable(event: AgentEvent) -> AgentEvent:
    """Convert a suite's event, whose payload may be anything, to the form that graphs need."""
    payload = dict(event.payload) if isinstance(event.payload, dict) else {}
    if not isinstance(event.payload, dict | None):
        payload["message"] = event.payload
    if (reason := failure_of(event)) is not None:
        reason = event.detail("error") or reason  # without the code, which is shown beside it
        payload = {"code": "FAILED", **payload, "status": "failed", "error": reason}
    if event.kind == "message" and "handoff" in payload:
        payload["message"] = f"hand off to {payload['handoff']}"
    elif event.kind == "delegation":
        payload.setdefault("message", payload.get("task", ""))
    elif event.tool_call is None and payload.get("output") is None and "message" not in payload:
        payload["output"] = ""
    if not isinstance(payload.get("request_id"), str):
        payload.pop("request_id", None)
    return msgspec.structs.replace(event, payload=payload)
