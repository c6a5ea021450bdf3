"""Each group as an A2A agent. A task is a run, and a context is a conversation."""

import contextlib
import importlib.metadata
import json
import logging
from collections.abc import AsyncGenerator, Iterator
from typing import Any, NoReturn

from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils import errors
from google.protobuf.json_format import ParseDict

from covey._agents.a2a_client import REQUEST_KEY, request_named_in, text_of
from covey._errors import CoveyError, UsageError
from covey._runtime import (
    BINARY_TYPES,
    Answer,
    File,
    Group,
    RunRequest,
    StoreError,
    as_text,
    digest,
)
from covey._serve.access import Access
from covey._serve.refusal import Refusal
from covey._serve.runs import Run

# It would print every mistake of a client, who has been told already.
logging.getLogger("a2a").addHandler(logging.NullHandler())

_STATES = {
    "queued": a2a.TaskState.TASK_STATE_SUBMITTED,
    "running": a2a.TaskState.TASK_STATE_WORKING,
    "interrupted": a2a.TaskState.TASK_STATE_WORKING,
    "waiting": a2a.TaskState.TASK_STATE_INPUT_REQUIRED,
    "completed": a2a.TaskState.TASK_STATE_COMPLETED,
    "failed": a2a.TaskState.TASK_STATE_FAILED,
    "cancelled": a2a.TaskState.TASK_STATE_CANCELED,
}
_ENDED = ("completed", "failed", "cancelled")


def card_of(group: Group, url: str, *, has_token: bool) -> dict[str, Any]:
    about = group.description or f"A group of agents: {', '.join(m.name for m in group.members)}."
    tags = group.capabilities or [skill for m in group.members for skill in m.capabilities]
    card: dict[str, Any] = {
        "name": group.name,
        "description": about,
        "version": importlib.metadata.version("covey"),
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": version}
            for version in ("1.0", "0.3")
        ],
        "capabilities": {"streaming": True},
        "defaultInputModes": ["text/plain", "application/json", *BINARY_TYPES],
        "defaultOutputModes": ["text/plain"],
        "skills": [
            {
                "id": group.name,
                "name": group.name,
                "description": about,
                "tags": list(dict.fromkeys(tags)) or [group.name],
            }
        ],
    }
    if has_token:
        card["securitySchemes"] = {"token": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}}
        card["securityRequirements"] = [{"schemes": {"token": {}}}]
    return agent_card_to_dict(ParseDict(card, a2a.AgentCard()))


def dispatcher_for(access: Access, name: str, *, grace: float) -> JsonRpcDispatcher:
    return JsonRpcDispatcher(
        _Handler(access, name), enable_v0_3_compat=True, shutdown_grace_period=grace
    )


@contextlib.contextmanager
def _as_a2a_errors() -> Iterator[None]:
    try:
        yield
    except CoveyError as error:
        usage = 400 if isinstance(error, UsageError) else 500
        status = error.status if isinstance(error, Refusal) else usage
        if status == 404:
            raise errors.TaskNotFoundError(str(error)) from None
        if status in (400, 409):
            raise errors.InvalidParamsError(str(error)) from None
        details = {"code": "STORE_ERROR"} if isinstance(error, StoreError) else None
        details = {"code": error.code} if isinstance(error, Refusal) else details
        raise errors.InternalError(str(error), data=details) from None


def _status(run: Run, state: a2a.TaskState, text: str) -> a2a.TaskStatus:
    said = a2a.Message(
        message_id=digest(f"{run.run_id}|{text}"),
        task_id=run.run_id,
        context_id=run.conversation or run.run_id,
        role=a2a.Role.ROLE_AGENT,
        parts=[a2a.Part(text=text)],
    )
    return a2a.TaskStatus(state=state, message=said if text else None)


def _as_task(run: Run) -> a2a.Task:
    state, text = _STATES[run.status], run.error or ""
    if run.status == "waiting":
        questions = [each for each in run.pending if each.kind == "question"]
        text = questions[0].text if questions else " ".join(map(str, run.pending))
        # A calling agent may answer a question, but must not approve its own request.
        state = state if questions else a2a.TaskState.TASK_STATE_AUTH_REQUIRED
    task = a2a.Task(
        id=run.run_id, context_id=run.conversation or run.run_id, status=_status(run, state, text)
    )
    if run.status == "waiting":
        task.status.message.metadata[REQUEST_KEY] = (questions or run.pending)[0].id
    if run.status == "completed":
        task.artifacts.add(artifact_id="answer", parts=[a2a.Part(text=as_text(run.output))])
    return task


def _files_in(message: a2a.Message) -> list[File]:
    if any(part.WhichOneof("content") not in ("text", "data", "raw") for part in message.parts):
        raise errors.ContentTypeNotSupportedError("Send a file's bytes. No address is fetched.")
    try:
        return [File(p.raw, p.media_type, p.filename) for p in message.parts if p.HasField("raw")]
    except UsageError as error:
        raise errors.ContentTypeNotSupportedError(str(error)) from None


class _Handler(RequestHandler):
    def __init__(self, access: Access, name: str) -> None:
        self._access = access
        self._name = name

    async def _read(self, run_id: str) -> Run:
        run = await self._access.read(run_id)
        if run.group != self._name:
            raise errors.TaskNotFoundError(f'No run "{run_id}".')
        return run

    async def _take(self, params: a2a.SendMessageRequest) -> str:
        """The run's id comes from the message's, so a message that is sent twice runs once."""
        message = params.message
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        files = _files_in(message)
        text = text_of(part for part in message.parts if not part.HasField("raw"))
        if not message.task_id:
            run_id = f"a2a-{digest(repr([self._name, message.message_id]), 12)}"
            asked = RunRequest(
                message=text,
                run_id=run_id,
                conversation=message.context_id or run_id,
                files=files or None,
            )
            return await self._access.submit(self._name, asked)
        if files:
            raise errors.ContentTypeNotSupportedError("An answer to a question is text alone.")
        run = await self._read(message.task_id)
        question = next((each.id for each in run.pending if each.kind == "question"), None)
        if run.status != "waiting" or question is None:
            raise errors.UnsupportedOperationError(
                f"This task is {run.status}, and has asked no question. Leave out taskId to start "
                f"another. Approvals and calls in doubt are settled at /runs/{run.run_id}."
            )
        # An answer that names its question cannot slip on to the next one.
        answer = Answer.resolve(request_named_in(message) or question, text)
        await self._access.resume(run.run_id, answer)
        return run.run_id

    async def _updates(self, run: Run) -> AsyncGenerator[Any]:
        first = _as_task(run)
        seen, _ = await self._access.last_event(run.run_id)
        yield first
        if not run.under_way:
            return
        place: dict[str, Any] = {"task_id": first.id, "context_id": first.context_id}
        async for stored in self._access.follow(run.run_id, seen):
            if stored and (event := json.loads(stored[1]))["type"] == "agent_started":
                status = _status(run, _STATES["running"], f"{event['agent']} is at work.")
                yield a2a.TaskStatusUpdateEvent(**place, status=status)
        last = _as_task(await self._access.stopped(run.run_id))
        for artifact in last.artifacts:
            yield a2a.TaskArtifactUpdateEvent(**place, artifact=artifact, last_chunk=True)
        yield a2a.TaskStatusUpdateEvent(**place, status=last.status)

    @validate_request_params
    async def on_message_send(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> a2a.Task:
        with _as_a2a_errors():
            look = (
                self._access.read
                if params.configuration.return_immediately
                else self._access.stopped
            )
            return _as_task(await look(await self._take(params)))

    @validate_request_params
    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any]:
        with _as_a2a_errors():
            async for update in self._updates(await self._read(await self._take(params))):
                yield update

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any]:
        with _as_a2a_errors():
            if (run := await self._read(params.id)).status in _ENDED:
                raise errors.UnsupportedOperationError(f"This task is {run.status}. Use GetTask.")
            async for update in self._updates(run):
                yield update

    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        with _as_a2a_errors():
            return _as_task(await self._read(params.id))

    async def on_cancel_task(
        self, params: a2a.CancelTaskRequest, context: ServerCallContext
    ) -> a2a.Task:
        with _as_a2a_errors():
            if (run := await self._read(params.id)).status in ("completed", "failed"):
                raise errors.TaskNotCancelableError(f"This task has {run.status}.")
            await self._access.cancel(run.run_id)
            return _as_task(await self._read(run.run_id))

    async def on_list_tasks(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("Tasks are listed only by `covey runs list`.")

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("There is no extended card.")

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push
