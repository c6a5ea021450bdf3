"""What one caller may do with runs. Every route goes through this, whichever protocol it speaks."""

import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._error_codes import ErrorCode
from covey._errors import suggest
from covey._runtime import (
    Answer,
    File,
    Group,
    Listed,
    Message,
    Pending,
    RecordedCall,
    RunFilter,
    RunRequest,
    StoredRun,
    StoreError,
    StoreUnavailable,
    group_spec,
    new_run_id,
)
from covey._serve.callers import ANONYMOUS_OPERATOR, Caller, prefix_of
from covey._serve.refusal import Refusal
from covey._serve.runs import Run, Runs

_CODES_THAT_MAY_QUOTE_A_MODEL = frozenset(ErrorCode) - {"FAILED", "CANCELLED"}


class Access:
    """Checks one caller's rights, and puts their prefix on every run id and conversation.

    So another caller's run id names no run at all, and gives a 404.
    """

    def __init__(self, runs: Runs, caller: Caller) -> None:
        self.caller = caller
        self._runs = runs
        self._prefix = prefix_of(caller)

    def own(self, name: str) -> str:
        """What the store calls a run or a conversation that this caller has named."""
        return self._prefix + name.removeprefix(self._prefix)

    def require_operator(self, what: str) -> None:
        if not self.caller.operator:
            raise Refusal(403, "NOT_AN_OPERATOR", f"Only an operator may {what}.")

    @property
    def groups(self) -> Mapping[str, Group]:
        """Only groups are offered. An agent may be safe only under its group's contract."""
        return self._runs.server.served.groups

    def group(self, name: str) -> Group:
        if name not in self.groups:
            raise Refusal(404, "NO_GROUP", f'No group "{name:.200}". {suggest(name, self.groups)}')
        return self.groups[name]

    @contextlib.contextmanager
    def _hiding_store_errors(self) -> Iterator[None]:
        """A store's error says where the store is, which is not for customers to know."""
        try:
            yield
        except StoreError as error:
            if self.caller.operator:
                raise
            kind = StoreUnavailable if isinstance(error, StoreUnavailable) else StoreError
            raise kind("The server cannot use its store. Try again later.") from None

    async def submit(self, name: str, request: RunRequest) -> str:
        """Gives the run's full id. Raises `Refusal` if the request has facts that it may not."""
        self.group(name)
        request.check()
        if request.facts:
            self.require_operator("give facts")
        if fixed := sorted(self.caller.facts.keys() & (request.facts or {}).keys()):
            raise Refusal(403, "FIXED_FACT", f'The fact "{fixed[0]}" comes from your login.')
        if request.conversation is not None:
            request.conversation = self.own(request.conversation)
        is_new = request.run_id is None
        request.run_id = self.own(request.run_id or new_run_id())
        with self._hiding_store_errors():
            await self._runs.submit(
                name, request, self.caller.facts, is_new=is_new, prefix=self._prefix
            )
        return request.run_id

    def _shown(self, run: Run) -> Run:
        """A2A wants a conversation to keep the name that its client gave it."""
        run.conversation = run.conversation and run.conversation.removeprefix(self._prefix)
        if self._hides_drafts(run.group):
            return msgspec.convert(_without_drafts(msgspec.to_builtins(run)), Run)
        return run

    def _hides_drafts(self, name: str) -> bool:
        group = None if self.caller.operator else self.groups.get(name)
        return group is not None and group_spec(group).has_drafts

    async def file(self, run_id: str, sha256: str) -> tuple[File, bytes]:
        with self._hiding_store_errors():
            return await self._runs.file(self.own(run_id), sha256, of_tools=self.caller.operator)

    async def history(self, name: str, conversation: str, latest: int) -> list[Message]:
        """The note on an unfinished run lists its tool calls, so a customer gets only its code."""
        self.group(name)
        RunRequest(conversation=conversation).check()
        with self._hiding_store_errors():
            messages = await self._runs.history(name, self.own(conversation), latest)
        if self.caller.operator:
            return messages
        return [replace(each, text="") if each.failed else each for each in messages]

    async def read(self, run_id: str) -> Run:
        with self._hiding_store_errors():
            return self._shown(await self._runs.read(self.own(run_id)))

    async def list_runs(
        self, wanted: RunFilter, limit: int, cursor: str | None
    ) -> tuple[list[Listed], str | None]:
        """A caller who is no operator gets their own."""
        conversation = wanted.conversation and self.own(wanted.conversation)
        wanted = dataclasses.replace(wanted, conversation=conversation, prefix=self._prefix or None)
        with self._hiding_store_errors():
            runs, after = await self._runs.list_runs(wanted, limit, cursor)
        for _, run in runs:
            run.conversation = run.conversation and run.conversation.removeprefix(self._prefix)
            if self._hides_drafts(run.group):
                pending = _without_calls(msgspec.to_builtins(run.pending))
                run.pending, run.violations = msgspec.convert(pending, tuple[Pending, ...]), 0
        return runs, after

    async def _require_operator_on(self, run_id: str, what: str) -> None:
        """A 403 for the caller's own run, but a 404 for another's, which they must not learn of."""
        if not self.caller.operator:
            await self.read(run_id)
            self.require_operator(what)

    async def record(self, run_id: str) -> tuple[StoredRun, str]:
        """All that is stored of a run, and its status."""
        await self._require_operator_on(run_id, "read a run's prompts")
        return await self._runs.record(run_id)

    async def model_calls(self, run: StoredRun) -> list[RecordedCall]:
        return await self._runs.server.served.runs.model_calls(run)

    async def fork(self, parent: str, at: str | None, run_id: str | None) -> str:
        """Gives the fork's id."""
        await self._require_operator_on(parent, "fork a run")
        RunRequest(run_id=run_id).check()
        run_id = run_id or new_run_id()
        by = None if self.caller is ANONYMOUS_OPERATOR else self.caller.name
        await self._runs.fork(parent, at, run_id, by)
        return run_id

    async def stopped(self, run_id: str) -> Run:
        with self._hiding_store_errors():
            return self._shown(await self._runs.stopped(self.own(run_id)))

    async def cancel(self, run_id: str) -> None:
        with self._hiding_store_errors():
            await self._runs.cancel(self.own(run_id))

    async def resume(
        self, run_id: str, answer: Answer | None, *, allow_changed: bool = False
    ) -> None:
        """A caller who is no operator may answer questions, and try a failed run again."""
        if not self.caller.operator:
            run = await self.read(run_id)
            answer = answer and self._to_a_question(run, answer)
        if allow_changed:
            self.require_operator("resume a run whose group has changed")
        if answer is not None and self.caller is not ANONYMOUS_OPERATOR:
            answer = answer._replace(by=self.caller.name)
        with self._hiding_store_errors():
            await self._runs.resume(
                self.own(run_id), answer, allow_changed=allow_changed, prefix=self._prefix
            )

    def _to_a_question(self, run: Run, answer: Answer) -> Answer:
        meant = {each.kind for each in run.pending if answer.request in (None, each.id)}
        if "question" not in answer.kinds or (meant and "question" not in meant):
            self.require_operator("approve or deny a call, or settle one in doubt")
        # By the time that it is stored, the run may wait for something else.
        return answer._replace(kinds=["question"])

    async def has_events_after(self, run_id: str, number: int) -> bool:
        """Whether the run has events after this one, or may yet have."""
        runs, own = self._runs, self.own(run_id)
        await self.read(run_id)
        with self._hiding_store_errors():
            if await runs.has_more_to_come(own) or await runs.events.after(own, number):
                return True
        return (await self.read(run_id)).status == "interrupted"

    async def last_event(self, run_id: str) -> tuple[int, dict[str, Any]]:
        with self._hiding_store_errors():
            return await self._runs.events.last(self.own(run_id))

    async def follow(self, run_id: str, after: int = 0) -> AsyncIterator[tuple[int, str] | None]:
        with self._hiding_store_errors():
            async for event in self._runs.follow(self.own(run_id), after):
                yield event and (event[0], self._shown_event(event[1]))

    def _shown_event(self, data: str) -> str:
        """The last event has the whole result. The engine has left drafts out of the others."""
        if not self.caller.operator and '"execution_time"' in data:
            event = json.loads(data)
            if event["type"] == "complete" and self._hides_drafts(event["group"]):
                return json.dumps({**event, "result": _without_drafts(event["result"])})
        return data


def _without_calls(pending: list[dict[str, Any]]) -> list[dict[str, Any]]:
    blank = {"text": "A call waits for an operator.", "arguments": None}
    return [each if each["kind"] == "question" else each | blank for each in pending]


def _without_drafts(run: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, a violation and a member's error may all quote what a model wrote."""
    pending = _without_calls(run["pending"])
    # Any other failure is in the user's own words, as a guardrail's abort is.
    error = "it failed" if run["error_code"] in _CODES_THAT_MAY_QUOTE_A_MODEL else run["error"]
    return {**run, "pending": pending, "violations": [], "error": error}
