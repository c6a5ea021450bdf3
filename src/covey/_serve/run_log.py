"""One line of JSON for each run that stops."""

import datetime
import json
import logging
from typing import Any

from covey._serve.callers import owner_of
from covey._serve.drives import RunStop

_log = logging.getLogger("covey.runs")


def line_for(stop: RunStop, *, with_text: bool) -> str:
    """Without `with_text` it has nothing that a customer, a model or a tool wrote but the id."""
    result, used = stop.result, stop.used
    fields: dict[str, Any] = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        "run_id": result.run_id,
        "group": stop.group.name,
        "caller": owner_of(result.run_id),
        "status": stop.status,
        "error_code": result.error and result.error.code,
        "waits_for": [each.kind for each in result.pending],
        "violations": len(result.violations),
        "seconds": round(stop.seconds, 3),
        "turns": used.turns,
        "input_tokens": used.input_tokens,
        "output_tokens": used.output_tokens,
        "cost": used.cost,
    }
    if with_text:
        said = result.to_dict()
        fields.update(message=stop.message, output=said["output"], error=said["error"])
    return json.dumps(fields)


def log_stop(stop: RunStop, *, with_text: bool) -> None:
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s", line_for(stop, with_text=with_text))
