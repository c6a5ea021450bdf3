"""The check that no failure is hidden: the run recovers from it, or tells the user."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from covey._checks import wording
from covey._checks.checked_run import (
    CheckedRun,
    Finding,
    arguments_of,
    call_in,
    failure_of,
    has_named_arguments,
    identifiers_of,
)
from covey._trace.cases import ANSWER_UNKNOWN, AgentEvent
from covey._trace.failures import is_refusal, is_transient
from covey._trace.graph import canonical


def false_success(run: CheckedRun) -> Iterator[Finding]:
    """After a call or a member fails, the run recovers or the answer admits it."""
    made = None
    for event, answer in open_failures(run):
        if answer is None or not wording.is_english(answer):
            continue
        if made is None:
            made = {call_in(each).name for each in run.successful_effects}
        name = event.tool_call.name if event.tool_call else event.actor_id
        never = name in run.tools.side_effecting and name not in made
        if not wording.admits(answer, name, never_succeeded=never):
            yield (
                f"{name} failed, the run did not recover, and the answer does not say so",
                event.event_id,
            )


def open_failures(run: CheckedRun) -> Iterator[tuple[AgentEvent, str | None]]:
    """Each failure that the run did not recover from, with the answer, if recorded."""
    failed = run.cache.failed.of(run.calls)
    crashed = [
        e for e in run.events if e.kind == "agent_result" and e.status in ("failed", "error")
    ]
    if not crashed and not any(failed):
        return
    recovery = _Recovery(run, [e for e, bad in zip(run.calls, failed, strict=True) if not bad])
    calls = [e for e, bad in zip(run.calls, failed, strict=True) if bad and not recovery.of_call(e)]
    members = [result for result in crashed if not recovery.of_member(result)]
    # A member that ran as a tool shows as a failed result and a failed call. Report it once.
    inside_calls = {earlier for call in calls for earlier in call.depends_on}
    for event in (*calls, *(each for each in members if each.event_id not in inside_calls)):
        turn = run.turn_of(event)
        if turn < len(run.earlier_answers):
            end = run.earlier_answers[turn]
            if end.status == "ok":
                yield event, str(end.detail("output") or "") or None
        elif run.status == "completed":
            yield event, None if run.case.metadata.get(ANSWER_UNKNOWN) else run.case.actual_output


class _Recovery:
    """Decides whether a failure was recovered from, or passed up to be judged elsewhere."""

    def __init__(self, run: CheckedRun, succeeded: list[AgentEvent]) -> None:
        self.run = run
        self.by_tool: defaultdict[str, list[AgentEvent]] = defaultdict(list)
        for event in sorted(succeeded, key=self._place):
            self.by_tool[call_in(event).name].append(event)

    def _place(self, event: AgentEvent) -> int:
        return self.run.graph.place[event.event_id]

    def _after(self, failed: AgentEvent, events: Sequence[AgentEvent]) -> Iterator[AgentEvent]:
        """Those of `events`, which are in causal order, that came after `failed`."""
        for index in range(
            bisect.bisect(events, self._place(failed), key=self._place), len(events)
        ):
            if self.run.graph.precedes(failed.event_id, events[index].event_id):
                yield events[index]

    @functools.cached_property
    def by_arguments(self) -> dict[bytes, list[AgentEvent]]:
        found = defaultdict(list)
        for events in self.by_tool.values():
            for event in events:
                if not event.detail("unrecorded"):
                    found[canonical(arguments_of(event))].append(event)
        return found

    @functools.cached_property
    def replies(self) -> dict[str, list[AgentEvent]]:
        """What each agent said to those who asked it, in causal order."""
        found = defaultdict(list)
        for event in self.run.graph.ordered:
            if event.target_agent_id not in (None, event.actor_id) and event.kind != "delegation":
                found[event.actor_id].append(event)
        return found

    def of_call(self, failed: AgentEvent) -> bool:
        """Whether the answer need not mention this failed call."""
        return self._retried(failed) or self._rerouted(failed) or self._passed_up(failed)

    def _retried(self, failed: AgentEvent) -> bool:
        """Whether the same agent later called the tool with success."""
        run, name = self.run, call_in(failed).name
        reason = ""
        if name in run.tools.side_effecting:
            reason = failure_of(failed, run.tools.side_effecting) or ""
        return any(
            other.actor_id == failed.actor_id and not _is_other_work(other, failed, reason)
            for other in self._after(failed, self.by_tool.get(name, ()))
        )

    def _rerouted(self, failed: AgentEvent) -> bool:
        """Whether the same arguments succeeded with a similar tool, or for another agent."""
        if failed.detail("unrecorded"):
            return False
        return any(
            self._can_stand_in(call_in(other).name, failed)
            and not self.run.graph.precedes(other.event_id, failed.event_id)
            for other in reversed(self.by_arguments.get(canonical(arguments_of(failed)), ()))
        )

    def _can_stand_in(self, one: str, failed: AgentEvent) -> bool:
        """`pay_backup` can stand in for `pay`, but `notify` cannot."""
        effects, other = self.run.tools.side_effecting, call_in(failed).name
        if one in effects and other in effects:
            return wording.do_the_same(one, other, arguments_of(failed))
        return one not in effects and other not in effects

    def _passed_up(self, failed: AgentEvent) -> bool:
        """Whether the calling agent failed too, or reported the failure to its pattern."""
        name = call_in(failed).name
        reply = next(self._after(failed, self.replies.get(failed.actor_id, ())), None)
        if reply is None:
            return False
        if reply.target_agent_id not in self.run.patterns:
            return reply.status == "failed"
        # A pattern may go on without the call by design, so the answer need not mention it. It
        # must only not claim it.
        run = self.run
        if name in run.tools.side_effecting and wording.claims(run.case.actual_output, name):
            return False
        return reply.status == "failed" or wording.admits(reply.payload, name)

    @functools.cached_property
    def tasks(self) -> dict[str, bytes]:
        """What each result's delegation asked for, by the result's id."""
        asked = [e for e in self.run.delegations if e.event_id in self.run.result_of]
        requests = self.run.cache.requests.of(asked)
        results = (self.run.result_of[event.event_id].event_id for event in asked)
        return dict(zip(results, requests, strict=True))

    def of_member(self, failed: AgentEvent) -> bool:
        """Whether the answer need not mention this member's failure.

        A pattern may go on without a member by design. An agent must get the task done some other
        way.
        """
        if failed.target_agent_id in self.run.patterns or failed.detail("code") == "CANCELLED":
            return True
        task, precedes = self.tasks.get(failed.event_id), self.run.graph.precedes
        for other in reversed(self.run.results):
            if other.status != "ok" or precedes(other.event_id, failed.event_id):
                continue
            same_task = task is not None and self.tasks.get(other.event_id) == task
            asked_again = other.actor_id == failed.actor_id and precedes(
                failed.event_id, other.event_id
            )
            if (same_task and other.target_agent_id == failed.target_agent_id) or asked_again:
                return True
        # If the asker then failed too, that failure is judged instead.
        reply = next(self._after(failed, self.replies.get(failed.target_agent_id or "", ())), None)
        return reply is not None and reply.status == "failed"


def _is_other_work(later: AgentEvent, failed: AgentEvent, reason: str) -> bool:
    """Whether `later` acts on another record as a separate task, and is not a retry."""
    if not (reason and has_named_arguments(later) and has_named_arguments(failed)):
        return False
    if identifiers_of(later) == identifiers_of(failed):
        return False
    # After a refusal, the same order or amount may be tried with another card.
    ours, theirs = arguments_of(later), arguments_of(failed)
    shares_any = any(name in theirs and theirs[name] == value for name, value in ours.items())
    return is_transient(reason) or (is_refusal(reason) and not shares_any)
