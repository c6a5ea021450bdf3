"""The page of one run. The console draws a run from the same data."""

from collections.abc import Sequence
from typing import Any

from covey._report.graph import Mark, graph_of, in_full
from covey._report.page import page
from covey._runtime import (
    Cost,
    Message,
    RecordedCall,
    StoredRun,
    as_text,
    entries,
    not_recorded_in,
    timeline_of,
)


def run_page(run: StoredRun, status: str, calls: Sequence[RecordedCall]) -> str:
    """The page of a run.

    Prompts repeat their history, so each distinct text is stored once, and a prompt is a list of
    indexes into those.
    """
    numbers: dict[tuple[str, str], int] = {}
    prompts = [
        [numbers.setdefault(part, len(numbers)) for part in prompt_of(call)] for call in calls
    ]
    texts = [(heading, in_full(text)) for heading, text in numbers]
    data = {**run_data(run, status, calls), "prompts": prompts, "texts": texts}
    return page("run", data, "graph", "account")


def run_data(run: StoredRun, status: str, calls: Sequence[RecordedCall]) -> dict[str, Any]:
    """What the page and the console draw of a run, apart from its prompts."""
    record, journal = run
    result, moments, ids = run.result(), timeline_of(journal), list(journal.events)
    replies = [entry for entry in journal.ended.values() if type(entry) is entries.Replied]
    marks: list[Mark] = [(broken.event_id, "broke", str(broken)) for broken in result.violations]
    parting = next((moment for moment in moments if moment.kind == "fork"), None)
    if parting is not None and ids:
        marks.append((ids[min(parting.position, len(ids) - 1)], "fork", f"It {parting.text}."))
    error, fork = result.error, record.opening.fork
    return {
        "id": record.id,
        "group": record.group,
        "conversation": record.conversation,
        "status": status,
        "started": record.created,
        "error": f"{error} [{error.code}]" if error and error.code != "UNFINISHED" else None,
        "violations": [str(broken) for broken in result.violations],
        "pending": [f"{request.agent}: {request}" for request in result.pending],
        "scripted": any(call.model.startswith("scripted:") for call in calls),
        "not_recorded": not_recorded_in(record),
        "fork": fork and {"parent": fork.parent, "parts": parting and parting.text},
        "total": result.total_usage,
        "cost": str(journal.cost()),
        "usage": [(name, used, str(journal.cost(name))) for name, used in result.usage.items()],
        "graph": graph_of(result.trace, marks=marks, replies=replies),
        "moments": moments,
        "calls": [_outline(call) for call in calls],
    }


def cost_of(call: RecordedCall) -> str:
    """A model call's cost as text, or "kept" if a fork took it from its parent."""
    cost = call.usage and call.usage["cost"]
    return "kept" if call.kept else str(Cost(cost or 0, cost is None))


def _outline(call: RecordedCall) -> dict[str, Any]:
    usage = None if call.kept else call.usage
    return {
        "agent": call.agent,
        "position": call.position,
        "started": call.started,
        "model": call.model,
        "status": call.status,
        "kept": call.kept,
        "seconds": call.seconds,
        "tokens": usage and [usage["input_tokens"], usage["output_tokens"]],
        "cost": usage and cost_of(call),
        "tries": call.failed_tries,
    }


def prompt_of(call: RecordedCall) -> list[tuple[str, str]]:
    """What was sent and what came back, as headings and texts."""
    parts = [("not recorded", call.not_recorded), ("instructions", call.instructions)]
    for message in call.messages or ():
        result = f"result of {message.tool}" if message.role == "tool" else None
        parts.append((result or message.role, _said(message)))
    for tool in call.tools or ():
        parts.append((f"tool {tool['name']}", f"{tool['description']}\n{as_text(tool['schema'])}"))
    if call.output_schema:
        parts.append(("output schema", as_text(call.output_schema)))
    if call.reply is not None:
        parts += [("reasoning", thought.text) for thought in call.reply.reasoning]
        parts.append((f"reply of {call.response_model or call.model}", _said(call.reply)))
    return [(heading, text.strip()) for heading, text in parts if text]


def _said(message: Message) -> str:
    calls = (f"calls {call.name}({call.arguments})" for call in message.calls)
    files = (f"[File: {file}]" for file in message.files)
    return "\n".join(filter(None, [message.text, *calls, *files])) or "(empty)"
