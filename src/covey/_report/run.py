"""The page of one run."""

from covey._report.graph import graph_of
from covey._report.page import page
from covey._runtime import Journal, Result, RunRecord, entries


def run_page(record: RunRecord, journal: Journal, result: Result, status: str) -> str:
    replies = [entry for entry in journal.ended.values() if type(entry) is entries.Replied]
    marks = [(broken.event_id, "broke", str(broken)) for broken in result.violations]
    error = result.error
    data = {
        "id": record.id,
        "group": record.group,
        "status": status,
        "started": record.created,
        "error": f"{error} [{error.code}]" if error and error.code != "UNFINISHED" else None,
        "violations": [str(broken) for broken in result.violations],
        "pending": [f"{request.agent}: {request}" for request in result.pending],
        "scripted": any(reply.model.startswith("scripted:") for reply in replies),
        "total": result.total_usage,
        "usage": list(result.usage.items()),
        "graph": graph_of(result.trace, marks=marks, replies=replies),
    }
    return page("run", data, "graph")
