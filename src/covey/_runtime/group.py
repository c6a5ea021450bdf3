"""`Group`: a definition, and a thin front for the `RunService` that keeps its runs."""

import asyncio
import contextlib
import math
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, cast

from covey._checks.contract import Contract
from covey._detectors.monitor import Liveness
from covey._errors import UsageError, require_number, suggest
from covey._runtime.definitions.events import GroupEvent
from covey._runtime.definitions.extensions import extensions
from covey._runtime.definitions.files import File
from covey._runtime.definitions.group import GroupSpec
from covey._runtime.definitions.limits import Limits
from covey._runtime.definitions.member import FromSpec, Member, Participant, spec_of
from covey._runtime.definitions.memory import Memory
from covey._runtime.definitions.messages import Message
from covey._runtime.definitions.result import Result
from covey._runtime.engine.context import Guardrail, Pattern
from covey._runtime.group_memory import GroupMemory
from covey._runtime.local_service import LocalRunService
from covey._runtime.service import Answer, RunRequest, RunService, TemporalAddress
from covey._runtime.storage.operations import (
    METRIC,
    Forgotten,
    ReadFile,
    ReadTranscript,
    SetPaused,
    WriteState,
)
from covey._runtime.storage.places import PostgresAddress, StorePlace, store_place
from covey._runtime.storage.records import RunRecord
from covey._stored_names import stored_as
from covey._threads import blocking


@stored_as("Group")
class Group(Participant):
    """Members, and the pattern by which they answer a message. A group can be a member of another.

    Args:
        name: The name under which its runs and data are stored.
        pattern: Who is asked what, such as `Pipeline([...])`.
        members: Agents and groups. Wrap one in `Member` to give it a role.
        description: Shown to a leader or a selector that chooses among members.
        capabilities: What it is good at.
        contract: What a correct run is.
        limits: The bounds on one run. A nested group uses the outer group's by default.
        liveness: If set, a member that shows no sign of life loses its turn before its deadline.
        memory: Blocks that every member sees.
        input_guardrails: Functions of `(ctx, text)`, sync or async, that check each message in
            turn. Each returns the text to use, or `None` to leave it, or calls `ctx.abort`.
        output_guardrails: Likewise, for the answer. With any, only checked text is streamed.
        store: Where runs are kept: a SQLite file, or "postgresql://host/database". Left out, they
            are kept in memory. A group that is a member uses the outer group's.
        temporal: "host:port". Runs then live in that Temporal service, served by `covey worker`.

    Raises:
        UsageError: The definition is wrong. The message names the part and the fix.

    Examples:
        >>> import asyncio, covey
        >>> @covey.agent
        ... async def echo(ctx, message):
        ...     return message.upper()
        >>> group = covey.Group("loud", covey.Pipeline(["echo"]), [echo])
        >>> asyncio.run(group.run("hello")).output
        'HELLO'
    """

    pattern = FromSpec[Pattern]()
    members = FromSpec[tuple[Member, ...]]()
    contract = FromSpec[Contract | None]()
    limits = FromSpec[Limits]()
    liveness = FromSpec[Liveness | bool | None]()

    def __init__(
        self,
        name: str,
        pattern: Pattern,
        members: Sequence[Participant | Member],
        *,
        description: str = "",
        capabilities: Sequence[str] = (),
        contract: Contract | None = None,
        limits: Limits | None = None,
        liveness: Liveness | bool | None = None,
        memory: Sequence[Memory] = (),
        input_guardrails: Sequence[Guardrail] = (),
        output_guardrails: Sequence[Guardrail] = (),
        store: str | os.PathLike[str] | PostgresAddress | None = None,
        temporal: str | None = None,
    ) -> None:
        super().__init__(
            GroupSpec(
                name,
                pattern,
                members,
                description=description,
                capabilities=capabilities,
                contract=contract,
                limits=limits,
                liveness=liveness,
                memory=memory,
                input_guardrails=input_guardrails,
                output_guardrails=output_guardrails,
            )
        )
        self.store = None if store in (None, ":memory:") else store_place(store or "")
        self._temporal = None if temporal is None else TemporalAddress.parse(temporal)
        self._service: RunService | None = None
        if self.store and self._temporal:
            raise UsageError(f'group "{name}": give store or temporal, not both.')
        for member in group_spec(self).everyone.values() if self._temporal else ():
            if reason := member.not_on_temporal:
                raise UsageError(f"{member.name} cannot run on Temporal: {reason}.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_service": None}

    async def run(
        self,
        message: str,
        *,
        run_id: str | None = None,
        conversation: str | None = None,
        files: Sequence[File] | None = None,
        facts: Mapping[str, Any] | None = None,
        deps: Any = None,
        allow_changed: bool = False,
    ) -> Result:
        """Answer a message.

        If this is cancelled, a side effect under way gets `Limits.grace` to finish, and the run can
        be resumed. While the store is locked or full, the run waits, which does not count against
        deadlines.

        Args:
            message: What to answer. At most 4,000,000 characters.
            run_id: A name for the run. Passing it again resumes the run, or returns its result.
            conversation: Runs with the same conversation share a history, and run one at a time.
                Without it, no history is kept.
            files: Up to 20 images, PDFs and texts that go with the message.
            facts: Trusted data that tools read from `ctx.facts`. It is recorded.
            deps: Live objects for tools. They are not journaled, so pass them again to resume.
            allow_changed: Resume even though the group's definition is no longer the same.

        Returns:
            How it ended: completed, failed, or waiting for a person. A failure is not raised.

        Raises:
            UsageError: An argument is wrong or too large, the id is that of another or a deleted
                run, something else drives the run, or its conversation stayed busy.
            StoreError: The store is damaged or gone, or stayed unavailable.
        """
        request = _request(message, run_id, conversation, files, facts, deps, allow_changed)
        return await service_of(self).start(group_spec(self), request)

    def stream(
        self,
        message: str,
        *,
        run_id: str | None = None,
        conversation: str | None = None,
        files: Sequence[File] | None = None,
        facts: Mapping[str, Any] | None = None,
        deps: Any = None,
        allow_changed: bool = False,
    ) -> AsyncGenerator[GroupEvent]:
        """Answer a message, and yield the run's events as they happen.

        Args:
            message: As for `run`.
            run_id: As for `run`.
            conversation: As for `run`.
            files: As for `run`.
            facts: As for `run`.
            deps: As for `run`.
            allow_changed: As for `run`.

        Returns:
            The events of `covey.events`. The last is `Complete`. Closing it early stops the run.

        Raises:
            UsageError: As for `run`, while it is read.
            StoreError: As for `run`, while it is read.
        """
        return self._stream(
            _request(message, run_id, conversation, files, facts, deps, allow_changed)
        )

    async def _stream(self, request: RunRequest) -> AsyncGenerator[GroupEvent]:
        # The run's limits bound this queue, and a slow reader must not use up members' time.
        events: asyncio.Queue[GroupEvent | None] = asyncio.Queue()
        started = service_of(self).start(group_spec(self), request, events.put_nowait)
        running = asyncio.ensure_future(started)
        running.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while (event := await events.get()) is not None:
                yield event
        finally:
            if running.cancel():
                with contextlib.suppress(asyncio.CancelledError):
                    await running
        running.result()

    async def resume(self, run_id: str, *, deps: Any = None, allow_changed: bool = False) -> Result:
        """Resume a run that was interrupted or is waiting, or retry a failed one.

        Args:
            run_id: Which run.
            deps: As for `run`.
            allow_changed: As for `run`.

        Returns:
            How it ended this time.

        Raises:
            UsageError: There is no such run, or as for `run`.
        """
        request = RunRequest(run_id=run_id, deps=deps, allow_changed=allow_changed)
        return await service_of(self).start(group_spec(self), request)

    async def fork(
        self, parent: str, *, at: str | None = None, run_id: str | None = None, deps: Any = None
    ) -> Result:
        """Start a new run from an earlier one's record, under this group's definition.

        A side effect that the parent made is answered from its record, and any other waits for
        approval. The parent, its conversation, state and memory are left as they are.

        Args:
            parent: The run to start from, however it ended.
            at: An event's id. Everything before it is reused. It runs again, as does the model call
                that chose it. Left out, steps are kept until the first whose input has changed.
            run_id: The fork's own id. Passing the same id again resumes it, or returns its result.
            deps: As for `run`.

        Returns:
            How the fork ended.

        Raises:
            UsageError: There is no such run or event, `run_id` is another run's, or the group is on
                Temporal.
        """
        request = await service_of(self).fork_request(group_spec(self), parent, at, run_id)
        request.deps = deps
        return await service_of(self).start(group_spec(self), request)

    async def approve(
        self,
        run_id: str,
        request: str | None = None,
        *,
        arguments: Mapping[str, Any] | None = None,
        by: str | None = None,
        deps: Any = None,
        allow_changed: bool = False,
    ) -> Result:
        """Let a call go ahead, and resume the run.

        Args:
            run_id: Which run.
            request: The `Pending.id` that was shown. Without it, a late answer goes to whatever the
                run waits for by then.
            arguments: New values for some of the call's arguments. The edited call is validated
                and checked against the contract again, and the model sees the change.
            by: Who approves, for the record.
            deps: As for `run`.
            allow_changed: As for `run`.

        Returns:
            How the run ended this time.

        Raises:
            UsageError: The run does not wait for that request, or no longer does; or the tool does
                not take the edited arguments.
        """
        given = Answer.approve(request, arguments, by)
        return await self._answer(run_id, given, deps, allow_changed)

    async def deny(
        self,
        run_id: str,
        request: str | None = None,
        *,
        reason: str = "",
        by: str | None = None,
        deps: Any = None,
        allow_changed: bool = False,
    ) -> Result:
        """Refuse a call or a question, and resume the run.

        Args:
            run_id: Which run.
            request: As for `approve`.
            reason: What the agent is told.
            by: As for `approve`.
            deps: As for `run`.
            allow_changed: As for `run`.

        Returns:
            How the run ended this time.

        Raises:
            UsageError: As for `approve`.
        """
        return await self._answer(run_id, Answer.deny(request, reason, by), deps, allow_changed)

    async def resolve(
        self,
        run_id: str,
        request: str | None = None,
        *,
        answer: str | None = None,
        done: bool | None = None,
        result: Any = None,
        by: str | None = None,
        deps: Any = None,
        allow_changed: bool = False,
    ) -> Result:
        """Answer a question or settle a call in doubt, and resume the run.

        Args:
            run_id: Which run.
            request: As for `approve`.
            answer: The answer to a question.
            done: Whether a call in doubt happened. If False, it runs now.
            result: With `done=True`, the result that the agent gets.
            by: As for `approve`.
            deps: As for `run`.
            allow_changed: As for `run`.

        Returns:
            How the run ended this time.

        Raises:
            UsageError: Both or neither of `answer` and `done` are given, or as for `approve`.
        """
        given = Answer.resolve(request, answer, done, result, by)
        return await self._answer(run_id, given, deps, allow_changed)

    async def _answer(self, run_id: str, answer: Answer, deps: Any, allow_changed: bool) -> Result:
        answer.check_edit(group_spec(self), await self._require_own(run_id, allow_changed))
        await service_of(self).answer(run_id, answer)
        return await self.resume(run_id, deps=deps, allow_changed=allow_changed)

    async def _require_own(self, run_id: str, allow_changed: bool) -> RunRecord:
        request = RunRequest(run_id=run_id, allow_changed=allow_changed)
        request.check()
        record = await service_of(self).get_record(run_id)
        request.check_against(group_spec(self), record)
        return record

    async def cancel(self, run_id: str) -> Result:
        """End a run permanently, wherever it is running. It starts no side effect after this.

        Args:
            run_id: Which run.

        Returns:
            Its result. Calls that are in doubt, or still under way, are in `pending`.

        Raises:
            UsageError: There is no such run, or it has completed.
        """
        await self._require_own(run_id, allow_changed=True)
        await service_of(self).cancel(run_id)
        return await self.result(run_id)

    async def result(self, run_id: str) -> Result:
        """Read a run's current result, without running it.

        Args:
            run_id: Which run.

        Returns:
            Its result. If it has not finished, `error` has the code UNFINISHED.

        Raises:
            UsageError: This group has no such run.
        """
        stored, spec = await service_of(self).get(run_id), group_spec(self)
        RunRequest(allow_changed=True).check_against(spec, stored.record)
        return stored.result(spec)

    async def history(self, conversation: str, *, latest: int | None = None) -> list[Message]:
        """Read a conversation's messages, as its user saw them.

        Args:
            conversation: Its name.
            latest: Return only this many of its last messages.

        Returns:
            The user's messages and the group's answers, oldest first. Where a run waited, failed or
            was cancelled, there is a note that has `failed` and an `error_code`.

        Raises:
            UsageError: An argument is wrong.
        """
        RunRequest(conversation=conversation or "").check()
        if latest is not None:
            require_number("latest", latest, whole=True)
        return await service_of(self).apply(ReadTranscript(self.name, conversation, latest))

    async def read_file(self, file: File) -> bytes:
        """Read the bytes of a file in a history or a result from the store.

        Args:
            file: The file.

        Returns:
            Its bytes.

        Raises:
            UsageError: The store does not have it, or no longer does.
        """
        if (data := await service_of(self).apply(ReadFile(file.sha256))) is None:
            raise UsageError(f"{file} is not in the store.")
        return data

    @property
    def memory(self) -> GroupMemory:
        """Read and share memory blocks from outside a run."""
        spec = group_spec(self)
        return GroupMemory(service_of(self), [spec, *spec.everyone.values()])

    def pause_member(self, name: str) -> None:
        """Leave a member out of the runs that start from now on, in any process.

        Args:
            name: The member's name.

        Raises:
            UsageError: There is no such member.
        """
        self._set_paused(name, True)

    def resume_member(self, name: str) -> None:
        """Undo `pause_member`.

        Args:
            name: The member's name.

        Raises:
            UsageError: There is no such member, or its definition makes it inactive.
        """
        self._set_paused(name, False)

    def _set_paused(self, name: str, paused: bool) -> None:
        members = group_spec(self).by_name
        if name not in members:
            raise UsageError(f'group "{self.name}": no member "{name}". {suggest(name, members)}')
        if not (paused or members[name].active):
            raise UsageError(f'"{name}" has active = false in its definition. Change it there.')
        blocking(service_of(self).apply(SetPaused(self.name, name, paused)))

    def report_metric(self, name: str, value: float) -> None:
        """Report the latest value of a metric, for a `Sleeptime` group's triggers.

        Args:
            name: The metric, as a `threshold_exceeded` trigger names it.
            value: A finite number.

        Raises:
            UsageError: The value is not a finite number, or no trigger reads that metric.
        """
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and math.isfinite(value)):
            raise UsageError(f'The metric "{name}" must be a number, but is {value!r}.')
        self._timer("reads metrics").require_metric(name)
        blocking(
            service_of(self).apply(WriteState(self.name, "store", METRIC + name, float(value)))
        )

    async def watch(self, *, deps: Any = None) -> None:
        """Check a `Sleeptime` group's triggers on its timer, until this is cancelled.

        Args:
            deps: Live objects for evaluators, and for the tools of the runs that it starts.

        Raises:
            UsageError: The pattern has no timer, or another process is watching.
        """
        await self._timer("has a timer").watch(self, deps)

    def _timer(self, feature: str) -> Any:
        timer = extensions.timer_of(self.pattern)
        if timer is None:
            raise UsageError(f'group "{self.name}": only the Sleeptime pattern {feature}.')
        return timer

    def forget(self, conversation: str) -> Forgotten:
        """Remove a conversation from the store, in every group: its runs, messages, files, memory.

        Args:
            conversation: Its name.

        Returns:
            How much was removed, and which shared memory blocks may still hold some of it.

        Raises:
            UsageError: One of its runs is running, or the group is on Temporal.
        """
        return blocking(service_of(self).forget(conversation))


# The rest of covey reaches a group's insides through these, so that they are not public.


def group_spec(group: Group) -> GroupSpec:
    return cast(GroupSpec, spec_of(group))


def temporal_address(group: Group) -> TemporalAddress | None:
    """Where its runs live, unless it has been given a store since."""
    return None if group.store else group._temporal  # noqa: SLF001


def service_of(group: Group) -> RunService:
    """It is made at first use, from where the group's runs are then kept."""
    if group._service is None:  # noqa: SLF001
        group._service = open_service(group.store or temporal_address(group))  # noqa: SLF001
    return group._service  # noqa: SLF001


def open_service(place: StorePlace | TemporalAddress | None) -> RunService:
    """For a store, for a Temporal service, or with `None`, for a new store in memory."""
    if isinstance(place, TemporalAddress):
        return cast(RunService, extensions.temporal_service(place))
    return LocalRunService.at(place)


def _request(
    message: str,
    run_id: str | None,
    conversation: str | None,
    files: Sequence[File] | None,
    facts: Mapping[str, Any] | None,
    deps: Any,
    allow_changed: bool,
) -> RunRequest:
    if message is None:
        raise UsageError("message must be text. To continue a run, use resume(run_id).")
    return RunRequest(
        message=message,
        run_id=run_id,
        conversation=conversation,
        files=files,
        facts=facts,
        deps=deps,
        allow_changed=allow_changed,
    )
