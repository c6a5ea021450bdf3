"""A member that is an A2A agent somewhere else.

A job is one call to a tool. So it is journaled, simulated and run on Temporal like any other, and
the rules about side effects need no second form.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import re
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from covey._agents.mcp.session import expanded
from covey._agents.prompt import as_one_message, with_text_files
from covey._errors import Failure, NotDone, UsageError, missing_extra
from covey._runtime import (
    ANY,
    TEXT,
    Context,
    MemberSpec,
    Participant,
    RemoteLink,
    Tool,
    as_text,
    backoff,
    codec_for,
    without_files,
)
from covey._stored_names import stored_as

if TYPE_CHECKING:
    from a2a.types import Task

    from covey._agents.a2a_client import A2AConnection

_CLIENT = "covey._agents.a2a_client"
_MOST_RESTARTS = 20
_CANCEL_SECONDS = 1


async def import_a2a(module: str) -> Any:
    """The SDK takes a second to import, so that is done late, and off the loop."""
    os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")
    return await asyncio.to_thread(importlib.import_module, module)


class Paused(msgspec.Struct, frozen=True):
    """A task that asks a question, or else waits for something to be settled at its own end."""

    task: str
    text: str
    is_question: bool


@stored_as("Remote")
class Remote(Participant):
    """A member that is an A2A agent somewhere else. It is always watched for signs of life.

    Args:
        name: What patterns and other members call it.
        url: Its card is at `url`/.well-known/agent-card.json.
        headers: Sent with each request. `$NAME` in a value is read from the environment.
        description: Shown to a leader or a selector that chooses among members.
        capabilities: What it is good at.
        side_effecting: Its jobs change the world. A job with an unknown outcome then goes to a
            person, and not to another member.
        idempotent: It runs a message id only once, as `covey serve` does.

    Raises:
        UsageError: The address or a header is wrong, or the options do not fit together.

    Examples:
        >>> Remote("billing", url="http://127.0.0.1:8350/a2a/billing", side_effecting=True)
        <Remote billing>
    """

    def __init__(
        self,
        name: str,
        *,
        url: str,
        headers: Mapping[str, str] | None = None,
        description: str = "",
        capabilities: Sequence[str] = (),
        side_effecting: bool = False,
        idempotent: bool = False,
    ) -> None:
        if not isinstance(url, str) or not re.match(r"https?://[^\s/@?#]+(/[^\s?#]*)?\Z", url):
            raise UsageError(
                f'{name}: url must look like "http://127.0.0.1:8350/a2a/support", with no query '
                "or password. Give a token in headers."
            )
        if not all(isinstance(value, str) for value in (headers or {}).values()):
            raise UsageError(f"{name}: each of headers must be text.")
        if idempotent and not side_effecting:
            raise UsageError(f"{name}: idempotent needs side_effecting as well.")
        # Every remote member's tool has one name, and `member` tells their calls apart. So a job
        # that one may have done is in doubt when another is asked for it.
        self._tool = Tool(
            self._job, name="a2a", side_effecting=side_effecting, idempotent=idempotent
        )
        super().__init__(
            MemberSpec(
                name,
                self._respond,
                description=description,
                capabilities=capabilities,
                tools=[self._tool],
                remote=RemoteLink(self._connect, self._answers_probe),
            )
        )
        self.url = url
        self._headers = dict(headers or {})
        self._jobs: dict[asyncio.Task[str | Paused], Context] = {}

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[None]:
        self._read_headers()
        if not hasattr(sys.modules.get(_CLIENT), "A2AConnection"):
            try:
                await import_a2a(_CLIENT)
            except ImportError:
                raise missing_extra("serve", f'The remote member "{self.name}"') from None
        yield
        # The process may end with the run, before the agent has been told to stop.
        if leaving := [j for j, ctx in self._jobs.items() if ctx.cancelled and j.cancelling()]:
            await asyncio.wait(leaving, timeout=_CANCEL_SECONDS)

    def _read_headers(self) -> dict[str, str]:
        try:
            headers = {name: value.strip() for name, value in expanded(self._headers).items()}
        except (UsageError, ValueError) as error:
            raise UsageError(f"{self.name}: headers: {error}.") from None
        for name, value in headers.items():
            # The HTTP library's own complaint would quote the secret.
            if not (value.isascii() and value.isprintable()):
                raise UsageError(f"{self.name}: the header {name} must be one line of ASCII.")
        return headers

    async def _respond(self, ctx: Context, message: str) -> Any:
        output = codec_for(ctx.output_type)
        *earlier, last = map(without_files, with_text_files(ctx.messages))
        told = [ctx.instructions]
        if any(tool is not self._tool for tool in ctx.tools):
            told.append("You cannot call the tools that are named here, so reply in text.")
        if output not in (ANY, TEXT):
            told.append(f"Reply with JSON alone, which fits {as_text(output.schema)}")
        said = [("instructions", " ".join(told).strip()), *((m.role, m.text) for m in earlier)]
        text = as_one_message(said, last.text)
        reply = await ctx.call(self._tool, member=self.name, message=text)
        for _ in range(ctx.limits.max_steps):
            if not isinstance(reply, Paused):
                return reply if output in (ANY, TEXT) else _as_data(reply)
            note = "" if reply.is_question else f" Settle that at {self.url}, and then answer here."
            answer = await ctx.ask_person(reply.text + note)
            onward = (answer or "(nothing)") if reply.is_question else ""
            reply = await ctx.call(self._tool, member=self.name, message=onward, task=reply.task)
        raise Failure(f"it paused {ctx.limits.max_steps} times (max_steps)", "MAX_STEPS")

    def _connection(self) -> contextlib.aclosing[A2AConnection]:
        from covey._agents.a2a_client import A2AConnection

        return contextlib.aclosing(A2AConnection(self.url, self._read_headers()))

    async def _answers_probe(self) -> bool:
        async with self._connection() as connection:
            return await connection.is_reachable()

    async def _job(self, ctx: Context, member: str, message: str, task: str = "") -> str | Paused:
        """Send a message, unless it is empty and `task` is given, and wait for what comes of it."""
        # It gets a task of its own, since a turn that is over may not linger to cancel the job.
        job = asyncio.ensure_future(self._run_job(ctx, message, task))
        self._jobs[job] = ctx
        job.add_done_callback(self._jobs.pop)
        return await job

    async def _run_job(self, ctx: Context, message: str, task: str) -> str | Paused:
        from covey._agents.a2a_client import RemoteError, text_of

        notes = [""]

        def on_update(now: Task) -> None:
            note = text_of(now.status.message.parts)
            ctx.progress("" if note == notes[0] else note)
            notes[0] = note

        async with self._connection() as connection:
            begun = await self._begin(ctx, connection, message, task)
            on_update(begun)
            try:
                return self._outcome(
                    await connection.follow(begun, on_update, ctx.limits.turn_timeout)
                )
            except RemoteError as error:
                raise Failure(f"{self.url}: {error}", "REMOTE_ERROR") from None
            except asyncio.CancelledError:
                # If this whole process is stopping instead, the job is wanted again on resume.
                if ctx.cancelled:
                    await connection.cancel(begun.id)
                raise

    async def _begin(
        self, ctx: Context, connection: A2AConnection, message: str, task: str
    ) -> Task:
        from a2a.types import TaskState

        from covey._agents.a2a_client import RemoteError

        acts, key = self._tool.side_effecting, ctx.idempotency_key
        message_id, failures, restarts = key, 0, 0
        while True:
            try:
                if task and not message:
                    return await connection.get_task(task)
                begun = await connection.send(message, message_id, task)
            except RemoteError as error:
                failures += 1
                if error.is_transient and failures <= ctx.limits.retries:
                    if error.never_started or not acts:
                        await asyncio.sleep(backoff(failures))
                        continue
                reason = f"{self.url}: {error}"
                if acts and error.never_started:
                    raise NotDone(reason) from None
                raise Failure(
                    reason, "SUSPECTED" if error.is_transient else "REMOTE_ERROR"
                ) from None
            cancelled = begun.status.state == TaskState.TASK_STATE_CANCELED
            if not cancelled or acts or task or restarts == _MOST_RESTARTS:
                return begun
            # This job was given up before, and now a failed run is being tried again.
            message_id = f"{key}-{(restarts := restarts + 1)}"

    def _outcome(self, task: Task) -> str | Paused:
        from a2a.types import TaskState

        from covey._agents.a2a_client import answer_of, text_of

        state = TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
        if state == "completed":
            return answer_of(task)
        said = text_of(task.status.message.parts) or "It gave no reason."
        if state in ("input_required", "auth_required"):
            return Paused(task.id, said, state == "input_required")
        reason = f'its task "{task.id}" ended as {state}: {said}'
        if state == "rejected" and self._tool.side_effecting:
            raise NotDone(reason)
        raise Failure(reason, "REMOTE_ERROR")


def _as_data(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text
