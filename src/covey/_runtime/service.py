"""`RunService`: all that can be done with runs, wherever they live.

`Group`, the command and the server use only this, so none of them asks which back end it is on.
"""

import abc
import dataclasses
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, TypeVar

from covey import _clock
from covey._errors import UsageError
from covey._runtime.definitions import events
from covey._runtime.definitions.codec import ANY, TypeMismatch, as_text
from covey._runtime.definitions.files import File, as_files, content_of
from covey._runtime.definitions.group import GroupSpec
from covey._runtime.definitions.limits import MAX_NAME_CHARS, MAX_TEXT_CHARS, require_length
from covey._runtime.definitions.outline import changes_between
from covey._runtime.definitions.result import Pending, Result
from covey._runtime.definitions.tool import signature_of
from covey._runtime.engine.forks import find_event
from covey._runtime.journal.account import RecordedCall, model_calls_of
from covey._runtime.journal.entries import Called, Prompted, Resolved
from covey._runtime.journal.journal import Journal
from covey._runtime.journal.prompts import children_of, names_in
from covey._runtime.journal.reading import result_of
from covey._runtime.storage.base import PATIENCE
from covey._runtime.storage.operations import (
    Forgotten,
    Operation,
    ReadFile,
    ReadTexts,
    StoreFile,
    holders_of,
)
from covey._runtime.storage.places import StorePlace
from covey._runtime.storage.records import ForkPoint, RunRecord

T = TypeVar("T")

_HOW_TO_ANSWER = {
    "approval": "approve or deny",
    "question": "resolve with an answer, or deny",
    "doubt": "resolve as done or not done",
}


class Taken(UsageError):
    """Something else is driving the run, or doing the job."""


@dataclasses.dataclass(frozen=True)
class TemporalAddress:
    """Where a Temporal service is. Groups on one `task_queue` share data as in one store."""

    address: str
    # If empty, TEMPORAL_NAMESPACE or Temporal's profile says, and else it is "default".
    namespace: str = ""
    task_queue: str = "covey"

    @classmethod
    def parse(cls, text: object) -> "TemporalAddress":
        """From "host:port", which may go on with "/namespace" and then "/task queue"."""
        address, *rest = text.split("/") if isinstance(text, str) else [""]
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and all(rest[-1:]) and len(rest) <= 2):
            raise UsageError(
                f'temporal must look like "127.0.0.1:7233" or "host:port/namespace/task_queue", '
                f"not {text!r}."
            )
        return cls(address, *rest)


@dataclasses.dataclass(kw_only=True)
class RunRequest:
    """What a caller asks for. With no `message`, the run must exist already."""

    message: str | None = None
    run_id: str | None = None
    conversation: str | None = None
    files: Sequence[File] | None = None
    facts: Mapping[str, Any] | None = None
    deps: Any = None
    allow_changed: bool = False
    origin: Mapping[str, str] | None = None
    # The last message that a new run may see, if its conversation is in another store.
    history_until: int | None = None
    # Whether the store has the bytes of `files` already, from when the run was accepted.
    files_are_stored: bool = False
    # `Opening.version`. It is 1 only as Temporal replays what the first release was asked.
    version: int = 2
    # How long to wait for a locked store before the run is accepted.
    patience: float = PATIENCE
    fork: ForkPoint | None = None

    def check(self) -> None:
        """Raises `UsageError` for what cannot be stored. It leaves `facts` as plain data."""
        for name in ("message", "run_id", "conversation"):
            value = getattr(self, name)
            if value is None:
                continue
            if not isinstance(value, str):
                raise UsageError(f"{name} must be text, not {type(value).__name__}.")
            if name != "message" and not value.strip():
                raise UsageError(f"{name} is empty. Give one, or leave it out.")
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise UsageError(
                    f"{name} is not valid Unicode at position {error.start}."
                ) from None
        if self.files is not None:
            self.files = as_files(self.files)
        if self.facts is not None:
            try:
                self.facts = ANY.dump(dict(self.facts))
            except (TypeMismatch, TypeError, ValueError) as error:
                raise UsageError(
                    f"facts must map names to plain data: {error}. Pass live objects as deps."
                ) from None

    def check_size(self) -> None:
        """For a new run only, since one that was stored before these limits must still resume."""
        to_a_tool = "Keep large data outside, and let a tool read it."
        require_length("The message", len(self.message or ""), MAX_TEXT_CHARS, to_a_tool)
        if self.facts:
            require_length("The set of facts", len(as_text(self.facts)), MAX_TEXT_CHARS, to_a_tool)
        for what, name in (
            ("The run id", self.run_id),
            ("The conversation's name", self.conversation),
        ):
            require_length(what, len(name or ""), MAX_NAME_CHARS, "Use a shorter one, or a hash.")

    def check_against(self, group: GroupSpec, record: RunRecord) -> None:
        """Raises `UsageError` unless this asks for the run that is stored, under its definition."""
        opening = record.opening
        if self.fork is not None and self.fork != opening.fork:
            raise UsageError(f'There is another run "{record.id}" already. Use a new run id.')
        is_same_message = self.message is None or opening.has_message(self.message)
        for what, was, now in (
            ("group", record.group, group.name),
            ("message", opening.message, None if is_same_message else self.message),
            ("set of files", opening.files, self.files),
            ("conversation", record.conversation, self.conversation),
            ("set of facts", opening.facts, self.facts),
        ):
            if now is not None and now != was:
                raise UsageError(
                    f'Run "{record.id}" was started with another {what}: {was!r:.200}. '
                    "Give the same to resume it, or use a new run id."
                )
        if opening.definition != group.digest and not (record.is_final or self.allow_changed):
            what = changes_between(opening.outline, group.outline)
            raise UsageError(
                f'The definition of "{group.name}" has changed since run "{record.id}" began'
                f"{what and f': {what}'}. To resume it anyway, keeping what it has done, "
                "pass --allow-changed (in Python, allow_changed=True)."
            )


def new_run_id() -> str:
    return f"run-{secrets.token_hex(8)}"


class Answer(NamedTuple):
    """What a person says to one request. Without an id, just one of the run's must fit."""

    request: str | None
    kinds: Collection[str]
    yes: bool
    value: Any = None
    by: str | None = None
    # With an approval: the arguments to change.
    arguments: Mapping[str, Any] | None = None

    @classmethod
    def approve(
        cls, request: str | None, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> "Answer":
        return cls(request, ["approval"], True, None, by, arguments)

    @classmethod
    def deny(cls, request: str | None, reason: str = "", by: str | None = None) -> "Answer":
        return cls(request, ["approval", "question"], False, reason, by)

    @classmethod
    def resolve(
        cls,
        request: str | None,
        answer: str | None = None,
        done: bool | None = None,
        result: Any = None,
        by: str | None = None,
    ) -> "Answer":
        if (answer is None) == (done is None) or (result is not None and not done):
            raise UsageError(
                "Give one of: the answer to a question; that a call in doubt was done, with its "
                "result if that matters; or that it was not done."
            )
        if done is None:
            return cls(request, ["question"], True, answer, by)
        return cls(request, ["doubt"], done, result, by)

    def entry_for(self, record: RunRecord) -> Resolved:
        """Raises `UsageError` unless the run waits for this answer now."""
        if record.status != "waiting" or record.outcome is None:
            state = "unfinished; resume it" if record.status == "running" else record.status
            raise UsageError(f'Run "{record.id}" is not waiting for anyone: it is {state}.')
        if not isinstance(self.arguments, Mapping | None):
            raise UsageError('arguments maps names to new values, such as {"amount": 50}.')
        if self.by is not None and not (isinstance(self.by, str) and self.by.strip()):
            raise UsageError(f"by is a person's name, not {self.by!r:.80}.")
        try:
            value, by, arguments = ANY.dump([self.value, self.by, self.arguments or None])
        except TypeMismatch as error:
            raise UsageError(f"That cannot be stored: {error}") from None
        size = len(as_text(value)) + len(as_text(arguments))
        require_length("The answer", size, MAX_TEXT_CHARS, "Shorten it.")
        require_length("The person's name", len(by or ""), MAX_NAME_CHARS, "Shorten it.")
        request = self._choose(record.id, record.outcome.pending)
        if request.has_expired(_clock.now()):
            raise UsageError(
                f'Request {request.id} of run "{record.id}" has expired (approval_timeout), which '
                "denies it. Resume the run, so that its agent sees the denial."
            )
        return Resolved(request.id, self.yes, value, by, arguments, at=_clock.now())

    def check_edit(self, group: GroupSpec, record: RunRecord) -> None:
        """Raises `UsageError` if the tool would refuse the edited call, while it can be put right.

        The engine checks again, also for the tools that are known only during a run.
        """
        if not self.arguments or record.outcome is None:
            return
        entry = self.entry_for(record)
        request = self._choose(record.id, record.outcome.pending)
        agent = group.everyone.get(request.agent)
        if agent is None or (tool := agent.tools.get(request.tool or "")) is None:
            return
        try:
            edited = {**(request.arguments or {}), **(entry.arguments or {})}
            signature_of(tool).parameters.check(edited)
        except TypeMismatch as error:
            raise UsageError(f"{tool.name}: {error} The call still waits.") from None

    def _choose(self, run_id: str, pending: Sequence[Pending]) -> Pending:
        fitting = [p for p in pending if p.kind in self.kinds and self.request in (None, p.id)]
        if len(fitting) == 1:
            return fitting[0]
        problem = "Say which request you mean" if fitting else "That answer fits no request"
        if self.request is not None and all(each.id != self.request for each in pending):
            problem += f': "{self.request:.40}" has been answered already, or is not one of them'
        listed = "".join(f"\n  {p.id}  {p.text} ({_HOW_TO_ANSWER[p.kind]})" for p in pending)
        raise UsageError(f'{problem}. Run "{run_id}" is waiting for:{listed}')


class StoredRun(NamedTuple):
    """A run as it was at one moment."""

    record: RunRecord
    journal: Journal

    def result(self, group: GroupSpec | None = None) -> Result:
        """With `group`, outputs have the types that it declares."""
        return result_of(self.record, self.journal, group)

    def file(self, sha256: str, *, of_tools: bool) -> File | None:
        """One that came with its message or is in its answer; or with `of_tools`, in a result."""
        record, ended = self.record, self.journal.ended.values() if of_tools else ()
        files = [*record.opening.files, *(record.outcome.files if record.outcome else ())]
        files += (file for entry in ended if isinstance(entry, Called) for file in entry.files)
        return next((file for file in files if file.sha256 == sha256), None)


class RunService(abc.ABC):
    """Runs, and the data that they share. Any method may raise `StoreError`."""

    # Where the store is, unless it is in memory or the runs are on Temporal.
    place: StorePlace | None = None
    # Whether a run goes on when the process that started it has gone.
    runs_outlive_caller = False

    @abc.abstractmethod
    async def start(
        self,
        group: GroupSpec,
        request: RunRequest,
        listener: events.Listener | None = None,
        on_queued: Callable[[], None] | None = None,
    ) -> Result:
        """Start or resume a run, and follow it until it stops. If it is over, give its result.

        Args:
            group: What to run.
            request: Which run.
            listener: Hears its events. The first comes once the run is in the store.
            on_queued: Is called if the run must first wait for its turn in its conversation.

        Raises:
            UsageError: The request does not fit the stored run, or something else drives that.
        """

    @abc.abstractmethod
    async def find(self, run_id: str) -> RunRecord | None: ...

    @abc.abstractmethod
    async def read(self, run_id: str) -> StoredRun | None: ...

    async def get(self, run_id: str) -> StoredRun:
        """As `read`, but raises `UsageError` if there is no such run."""
        found = await self.read(run_id)
        if found is None:
            raise await self.no_such_run(run_id)
        return found

    async def get_record(self, run_id: str) -> RunRecord:
        """As `find`, but raises `UsageError` if there is no such run."""
        record = await self.find(run_id)
        if record is None:
            raise await self.no_such_run(run_id)
        return record

    async def model_calls(self, run: StoredRun) -> list[RecordedCall]:
        """With their prompts, whose parts are in the journal or beside it in the store."""
        texts = dict(run.journal.texts)
        prompts = (e.prompt for _, e in run.journal.log if type(e) is Prompted and e.prompt)
        level, seen = {name for prompt in prompts for name in names_in(prompt)}, set[str]()
        while level and self.place is not None:
            if missing := sorted(level - texts.keys()):
                texts.update(await self.apply(ReadTexts(missing)))
            seen |= level
            level = {child for name in level for child in children_of(texts.get(name, b""))} - seen
        return model_calls_of(run.journal, texts)

    async def fork_request(
        self, group: GroupSpec, parent_id: str, at: str | None, run_id: str | None
    ) -> RunRequest:
        """What `start` takes to make a fork. `at` is an event's id or its number.

        Raises:
            UsageError: The group has no such run or event, or this back end cannot fork.
        """
        if self.runs_outlive_caller:
            raise UsageError(
                "Forking needs a store, and this group is on Temporal, where one run's workflow "
                "cannot read another's record."
            )
        RunRequest(run_id=parent_id).check()
        record, journal = await self.get(parent_id)
        RunRequest(allow_changed=True).check_against(group, record)
        opening = record.opening
        return RunRequest(
            message=opening.message,
            run_id=run_id,
            conversation=record.conversation,
            files=opening.files,
            facts=opening.facts,
            history_until=opening.history_until,
            fork=ForkPoint(parent_id, None if at is None else find_event(parent_id, journal, at)),
        )

    @abc.abstractmethod
    async def no_such_run(self, run_id: str) -> UsageError: ...

    @abc.abstractmethod
    async def is_retired(self, run_id: str) -> bool:
        """Whether a run with this id was deleted, so that the id cannot be used again."""

    @abc.abstractmethod
    async def status_of(self, record: RunRecord) -> str:
        """Its status, with "interrupted" for an unfinished run that nothing drives."""

    @abc.abstractmethod
    async def list_runs(
        self, *, group: str | None = None, status: str | None = None, limit: int | None = None
    ) -> list[RunRecord]:
        """The newest first. `status` is as `status_of` gives it."""

    @abc.abstractmethod
    async def answer(self, run_id: str, answer: Answer, *, patience: float = PATIENCE) -> None:
        """Record a person's answer, without resuming. Of two answers to one request, one counts.

        Raises:
            UsageError: The run does not wait for this answer, or no longer does.
        """

    @abc.abstractmethod
    async def cancel(self, run_id: str, *, patience: float = PATIENCE) -> None:
        """End a run for good. One that is running starts no more effects, and stops in a second.

        Raises:
            UsageError: There is no such run, or it has completed.
        """

    @abc.abstractmethod
    async def cancel_unstarted(self, group: GroupSpec, request: RunRequest) -> None:
        """Record as cancelled a run that was accepted and may have no record yet."""

    @abc.abstractmethod
    async def delete(self, run_ids: Sequence[str], *, force: bool = False) -> None:
        """Delete all of these runs or none. Only `force` deletes one that someone may need."""

    @abc.abstractmethod
    async def prune(
        self, *, older_than: float | None, keep: int, group: str | None, dry_run: bool = False
    ) -> list[str]:
        """Delete the settled runs that are that old, beyond the newest `keep`. Gives their ids."""

    @abc.abstractmethod
    async def forget(self, conversation: str) -> Forgotten: ...

    @abc.abstractmethod
    async def apply(self, operation: Operation[T], *, patience: float = PATIENCE) -> T:
        """Read or change what runs share, from outside any run."""

    async def store_files(self, run_id: str, request: RunRequest) -> None:
        """Store a new run's files, unless that has been done. Its record names only their hashes.

        Raises:
            UsageError: One is too large for this back end.
        """
        holders = holders_of(run_id, request.conversation)
        for file in () if request.files_are_stored else request.files or ():
            data = content.data if (content := content_of(file)) else None
            if (data := data or await self.apply(ReadFile(file.sha256))) is None:
                raise UsageError(f"{file} is not in the store. Make it again from its bytes.")
            await self.apply(StoreFile(file.sha256, data, holders), patience=request.patience)

    @abc.abstractmethod
    def alone(self, job: str, refusal: str) -> AbstractAsyncContextManager[None]:
        """Be the only process to do `job` with this store, or else raise `Taken(refusal)`."""

    async def is_still_alone(self, job: str) -> bool:
        """Inside `alone`: false if this process was taken for dead, and another has the job."""
        return True

    async def without_driver(self, run_ids: Sequence[str]) -> list[str]:
        """Those of these runs that no live process is driving, or about to."""
        return []

    @property
    def store_failures(self) -> int:
        """How many of this process's calls to the store have failed."""
        return 0


def nothing_to_cancel(run_id: str) -> UsageError:
    return UsageError(f'Run "{run_id}" has completed, so there is nothing to cancel.')


def started_event(group: GroupSpec, run_id: str, resumed: bool) -> events.Started:
    count = sum(member.active and member.role != "observer" for member in group.members)
    return events.Started(run_id, group.name, group.pattern_name, count, resumed)


def announce_end(
    group: GroupSpec, result: Result, seconds: float, listener: events.Listener
) -> None:
    if error := result.error:
        # A member's failure may quote what its model wrote.
        message = "it failed" if group.has_drafts and error.agent else error.message
        listener(events.Error(error.agent, None, message, error.code, False))
    changes = {
        event.payload["key"]: None if group.has_drafts else event.payload.get("value")
        for event in result.trace.events
        if event.kind == "state_update"
    }
    listener(events.Complete(group.name, group.pattern_name, seconds, result, changes))
