"""The console: its page, and the data that only it needs. All of it is for operators."""

import hashlib
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from covey._report.console import console_page
from covey._report.run import prompt_of, run_data
from covey._runtime import Pending, RunFilter, RunRecord, group_spec, model_calls_of
from covey._serve.access import Access
from covey._serve.refusal import Refusal
from covey._serve.wire import Endpoint, as_json, read_number

_INBOX_RUNS = 50


def console_endpoints() -> list[Endpoint]:
    call = {"?call": "Give only the prompt of this model call, counting from 0."}
    cursor = {"?cursor": "The `next` of the page before."}
    return [
        Endpoint("GET", "/console", _page, "The console, for a browser", when_refused=_shell),
        Endpoint("GET", "/console/inbox", _inbox, "For the console alone", None, dict, cursor),
        Endpoint("GET", "/console/runs/{run_id}", _run, "For the console alone", None, dict, call),
    ]


def _shell(status: int = 200) -> Response:
    """The page holds no data. It is sent with a 401 too, since it is what asks for the token."""
    page, policy = console_page()
    headers = {
        "Content-Security-Policy": policy,
        "X-Frame-Options": "DENY",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-store",
    }
    return HTMLResponse(
        page, status, headers | ({"WWW-Authenticate": "Bearer"} if status == 401 else {})
    )


async def _page(request: Request, access: Access) -> Response:
    return _shell()


def _is_changed(access: Access, group: str, definition: str) -> bool:
    served = access.groups.get(group)
    return served is not None and group_spec(served).digest != definition


def _requests(access: Access, record: RunRecord) -> list[dict[str, Any]]:
    def shown(request: Pending) -> dict[str, Any]:
        # As text, because a script would round a long number.
        arguments = msgspec.json.format(msgspec.json.encode(request.arguments or {})).decode()
        return {
            **msgspec.structs.asdict(request),
            "arguments": arguments,
            "run_id": record.id,
            "group": record.group,
            "since": record.updated,
            "changed": _is_changed(access, record.group, record.opening.definition),
        }

    return [shown(request) for request in record.pending]


async def _inbox(request: Request, access: Access) -> Response:
    cursor = request.query_params.get("cursor")
    runs, after = await access.list_runs(RunFilter(status="waiting"), _INBOX_RUNS, cursor)
    requests = [each for run in runs for each in _requests(access, run.record)]
    return as_json({"requests": requests, "next": after})


async def _run(request: Request, access: Access) -> Response:
    run, status = await access.record(request.path_params["run_id"])
    if "call" in request.query_params:
        calls, index = await access.model_calls(run), read_number(request, "call", 0)
        if index >= len(calls):
            raise Refusal(404, "NO_RUN", f"The run has only {len(calls)} model calls.")
        return as_json(prompt_of(calls[index]), 200, {"Cache-Control": "no-store"})
    record, journal = run
    changed = _is_changed(access, record.group, record.opening.definition)
    # A journal only grows within an epoch, and whatever else changes a run changes its record.
    state = record.lease, record.updated, status, changed, len(journal.ended), len(journal.begun)
    version = hashlib.sha256(repr([state, len(journal.log)]).encode()).hexdigest()[:20]
    headers = {"ETag": f'"{version}"', "Cache-Control": "no-store"}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return Response(None, 304, headers)
    data = run_data(run, status, model_calls_of(journal, None))
    return as_json(
        {**data, "changed": changed, "requests": _requests(access, record)}, 200, headers
    )
