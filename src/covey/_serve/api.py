"""covey's own routes: runs, their events, people's answers, and webhooks."""

import dataclasses
import json
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import Any, Literal
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from covey._config.sources import WebhookFeed
from covey._errors import UsageError, require_choice, suggest
from covey._runtime import Answer, File, RunFilter, RunRequest, RunSummary
from covey._serve.access import Access
from covey._serve.drives import CLIENT_PATIENCE
from covey._serve.inbox import Inbox, Item
from covey._serve.refusal import Refusal
from covey._serve.runs import Run
from covey._serve.status import list_groups
from covey._serve.wire import (
    KEEP_ALIVE,
    Endpoint,
    as_events,
    as_json,
    as_number,
    base_path,
    read_json,
    read_number,
    read_text,
)

_WAIT = {"?wait": "With true, the answer comes when the run has stopped."}
_LATEST = 100
_PAGE, _LARGEST_PAGE = 50, 500
_FILTERS = {
    "group": "Only runs of this group.",
    "status": "Only those with this status.",
    "conversation": "Only runs of this conversation.",
    "error_code": "Only those that failed with this code.",
    "waiting_for": "Only those that wait for an approval, a question or a doubt.",
    "search": "Words that are all in the id, conversation, message, answer or error code.",
}
_AFTER = "The id of the last event that was received."


class Upload(msgspec.Struct, forbid_unknown_fields=True):
    """An image, a PDF or a text."""

    data: bytes
    name: str | None = None
    media_type: str | None = None


class StoredFile(msgspec.Struct):
    name: str
    media_type: str
    size: int
    sha256: str


class HistoryMessage(msgspec.Struct):
    """A message or an answer. If a run stopped without answering, `note` is the code of why."""

    role: str
    text: str
    agent: str | None
    files: list[StoredFile]
    note: str | None


class NewRun(msgspec.Struct, forbid_unknown_fields=True):
    group: str
    message: str
    run_id: str | None = None
    conversation: str | None = None
    facts: dict[str, Any] | None = None
    files: list[Upload] | None = None


class Resumption(msgspec.Struct, forbid_unknown_fields=True):
    allow_changed: bool = False


class Reaction(Resumption):
    """`request` is the id of one of the run's `pending`. With it, a late answer is refused.

    `by` is who answers, for the record. A caller's own name takes its place.
    """

    request: str | None = None
    by: str | None = None


class Approval(Reaction):
    """`arguments` has new values for some of the call's. Give `request`, the id from `pending`."""

    arguments: dict[str, Any] | None = None


class Denial(Reaction):
    reason: str = ""


class Resolution(Reaction):
    """The `answer` to a question; or whether a call in doubt was `done`, with its `result`."""

    answer: str | None = None
    done: bool | None = None
    result: Any = None


class NewFork(msgspec.Struct, forbid_unknown_fields=True):
    """`at` is an event's id. Left out, steps are kept until the first whose input has changed."""

    at: str | None = None
    run_id: str | None = None


class RunPage(msgspec.Struct):
    """The newest first. While there is a `next`, give it as `cursor` for more."""

    runs: list[RunSummary]
    next: str | None


class Receipt(msgspec.Struct):
    run_id: str
    status: Literal["queued", "duplicate", "dropped"]


class GroupSummary(msgspec.Struct):
    name: str
    pattern: str
    members: list[str]
    description: str


class Api:
    def __init__(self, inboxes: Mapping[str, Inbox]) -> None:
        self._inboxes = inboxes

    def endpoints(self) -> list[Endpoint]:
        acts = [
            (self.approve, "Let a call go ahead", Approval),
            (self.deny, "Refuse a call or a question", Denial),
            (self.resolve, "Answer a question, or settle a call in doubt", Resolution),
            (self.resume, "Carry on with an interrupted or failed run", Resumption),
            (self.fork, "Start a new run from this one's record", NewFork),
            (self.cancel, "End a run for good", None),
        ]
        resuming = {"Last-Event-ID": _AFTER, "?after": _AFTER}
        item = {
            "Idempotency-Key": "The item's identity.",
            "?conversation": "The run's conversation.",
        }
        history = "/groups/{group}/history/{conversation}"
        latest = {"?latest": f"How many of the last messages. By default {_LATEST}."}
        paging = {f"?{name}": meaning for name, meaning in _FILTERS.items()} | {
            "?limit": f"By default {_PAGE}, and at most {_LARGEST_PAGE}.",
            "?cursor": "The `next` of the page before.",
        }
        calls = "/runs/{run_id}/model_calls"
        for_callers = [
            Endpoint("GET", "/runs", self.list_runs, "List runs", None, RunPage, paging),
            Endpoint(
                "GET",
                calls,
                self.model_calls,
                "Read a run's model calls",
                None,
                list[dict[str, Any]],
            ),
            Endpoint("GET", "/groups", self.groups, "List the groups", None, list[GroupSummary]),
            Endpoint(
                "GET",
                history,
                self.history,
                "Read a conversation",
                None,
                list[HistoryMessage],
                latest,
            ),
            Endpoint("POST", "/runs", self.start, "Start a run", NewRun, Run, _WAIT),
            Endpoint(
                *("GET", "/runs/{run_id}/events", self.events, "Stream a run's events"),
                options=resuming,
                streams=True,
            ),
            Endpoint("GET", "/runs/{run_id}/files/{sha256}", self.file, "Get one of a run's files"),
            Endpoint("GET", "/runs/{run_id}", self.read, "Read a run", None, Run, _WAIT),
            *(
                Endpoint("POST", f"/runs/{{run_id}}/{act.__name__}", act, does, takes, Run, _WAIT)
                for act, does, takes in acts
            ),
        ]
        return [
            *(dataclasses.replace(each, open_to="callers") for each in for_callers),
            Endpoint(
                "POST", "/sources/{source}", self.post_item, "Post to a webhook", str, Receipt, item
            ),
        ]

    async def groups(self, request: Request, access: Access) -> Response:
        return as_json(list_groups(access.groups))

    async def start(self, request: Request, access: Access) -> Response:
        waits, new = _waits(request), await read_json(request, NewRun)
        asked = RunRequest(
            message=new.message, run_id=new.run_id, conversation=new.conversation, facts=new.facts
        )
        if new.files:
            asked.files = [File(each.data, each.media_type, each.name) for each in new.files]
        return await self._show(request, access, await access.submit(new.group, asked), waits)

    async def _show(self, request: Request, access: Access, run_id: str, waits: bool) -> Response:
        run = await (access.stopped if waits else access.read)(run_id)
        place = {"Location": f"{base_path(request)}/runs/{quote(run.run_id, safe='')}"}
        return as_json(run, 202 if run.under_way else 200, place)

    async def read(self, request: Request, access: Access) -> Response:
        look = access.stopped if _waits(request) else access.read
        return as_json(await look(request.path_params["run_id"]))

    async def list_runs(self, request: Request, access: Access) -> Response:
        given, limit = request.query_params, read_number(request, "limit", _PAGE)
        known = [*_FILTERS, "limit", "cursor"]
        if unknown := next((name for name in given if name not in known), None):
            raise UsageError(f'There is no filter "{unknown:.40}". {suggest(unknown[:40], known)}')
        if not 1 <= limit <= _LARGEST_PAGE:
            raise UsageError(f"limit is from 1 to {_LARGEST_PAGE}, not {limit}.")
        wanted = RunFilter(**{name: given.get(name) or None for name in _FILTERS})
        runs, after = await access.list_runs(wanted, limit, given.get("cursor") or None)
        return as_json(RunPage([run.summary for run in runs], after))

    async def model_calls(self, request: Request, access: Access) -> Response:
        run, _ = await access.record(request.path_params["run_id"])
        return as_json(await access.model_calls(run), 200, {"Cache-Control": "no-store"})

    async def fork(self, request: Request, access: Access) -> Response:
        waits, new = _waits(request), await read_json(request, NewFork)
        run_id = await access.fork(request.path_params["run_id"], new.at, new.run_id)
        return await self._show(request, access, run_id, waits)

    async def history(self, request: Request, access: Access) -> Response:
        latest, names = read_number(request, "latest", _LATEST), request.path_params
        return as_json(
            [
                HistoryMessage(
                    each.role,
                    each.text,
                    each.agent,
                    [StoredFile(f.name, f.media_type, f.size, f.sha256) for f in each.files],
                    each.error_code,
                )
                for each in await access.history(names["group"], names["conversation"], latest)
            ]
        )

    async def file(self, request: Request, access: Access) -> Response:
        """Customers upload these, so a browser must never run one as a page of this site."""
        file, data = await access.file(request.path_params["run_id"], request.path_params["sha256"])
        name = quote(file.name or "file", safe="")
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "private",
        }
        return Response(data, 200, headers, "text/plain" if file.is_text else file.media_type)

    async def events(self, request: Request, access: Access) -> Response:
        run_id = request.path_params["run_id"]
        given = request.headers.get("Last-Event-ID") or request.query_params.get("after", "0")
        after = as_number("An event's id", given)
        if not await access.has_events_after(run_id, after):
            return Response(status_code=204)  # which tells an EventSource not to come back

        async def frames() -> AsyncIterator[str]:
            async for event in access.follow(run_id, after):
                if event is None:
                    yield KEEP_ALIVE
                else:
                    number, data = event
                    yield f"id: {number}\nevent: {json.loads(data)['type']}\ndata: {data}\n\n"

        return as_events(frames())

    async def _answer_and_resume(
        self, request: Request, access: Access, body: Resumption, answer: Answer | None
    ) -> Response:
        waits, run_id = _waits(request), request.path_params["run_id"]
        await access.resume(run_id, answer, allow_changed=body.allow_changed)
        return await self._show(request, access, run_id, waits)

    async def approve(self, request: Request, access: Access) -> Response:
        body = await read_json(request, Approval)
        answer = Answer.approve(body.request, body.arguments, body.by)
        return await self._answer_and_resume(request, access, body, answer)

    async def deny(self, request: Request, access: Access) -> Response:
        body = await read_json(request, Denial)
        answer = Answer.deny(body.request, body.reason, body.by)
        return await self._answer_and_resume(request, access, body, answer)

    async def resolve(self, request: Request, access: Access) -> Response:
        body = await read_json(request, Resolution)
        try:
            answer = Answer.resolve(body.request, body.answer, body.done, body.result, body.by)
        except UsageError as error:
            raise Refusal(409, "CONFLICT", str(error)) from None
        return await self._answer_and_resume(request, access, body, answer)

    async def resume(self, request: Request, access: Access) -> Response:
        return await self._answer_and_resume(
            request, access, await read_json(request, Resumption), None
        )

    async def cancel(self, request: Request, access: Access) -> Response:
        waits, run_id = _waits(request), request.path_params["run_id"]
        await access.cancel(run_id)
        return await self._show(request, access, run_id, waits)

    async def post_item(self, request: Request, access: Access) -> Response:
        name, inboxes = request.path_params["source"], self._inboxes
        inbox = inboxes.get(name)
        if inbox is None or not isinstance(feed := inbox.source.feed, WebhookFeed):
            hooks = [key for key in inboxes if isinstance(inboxes[key].source.feed, WebhookFeed)]
            raise Refusal(404, "NO_SOURCE", f'No webhook source "{name}". {suggest(name, hooks)}')
        if not (text := read_text(await request.body(), "The body")):
            raise UsageError("The body is empty. It is the message that the group gets.")
        identity = request.headers.get(feed.id_header) or secrets.token_hex(16)
        conversation = request.query_params.get("conversation", "").strip() or None
        item = Item(identity, text, conversation=conversation)
        if (status := await inbox.offer(item, CLIENT_PATIENCE)) is None:
            message = f"The queue of {name} holds {inbox.source.queue_size}, and is full."
            raise Refusal(429, "QUEUE_FULL", f"{message} Send the item again soon.")
        return as_json(Receipt(inbox.run_id(item), status), 202 if status == "queued" else 200)


def _waits(request: Request) -> bool:
    require_choice("wait", given := request.query_params.get("wait", "false"), ("true", "false"))
    return given == "true"
