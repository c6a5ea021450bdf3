"""The side effects that a journal records, and the calls that asked for each.

All of this follows from the entries alone, by the same code in a live run and in a replay.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from covey._runtime.definitions.digests import digest
from covey._runtime.definitions.files import File
from covey._runtime.definitions.result import Pending
from covey._runtime.definitions.signature import Arguments
from covey._runtime.definitions.turn import Lineage
from covey._runtime.journal.entries import Began, Called
from covey._trace.graph import ToolCall, canonical

STOPPED = "the run stopped before it returned"
MAY_STILL_LAND = (
    "The process that made the call is only presumed lost, so the call may still land. "
    "Make sure that it has ended before you say that the call was not done"
)


class Request(NamedTuple):
    """A call that asked for an effect: its step, and the turn that made it."""

    step: str
    lineage: Lineage


class Effect:
    """One change to the world, however many calls and attempts ask for it.

    Its key, its call and its first request never change. Later requests are only added.
    """

    __slots__ = ("arguments", "call", "event", "exact", "files", "key", "requests", "state")

    def __init__(self, began: Began) -> None:
        assert began.event.tool_call is not None
        self.key = began.effect
        self.call = began.event.tool_call
        self.arguments = Arguments(self.call.input_parameters, began.exact)
        # The snapshot of its result, if there is one that needs it.
        self.exact: list[Any] | None = None
        self.files: tuple[File, ...] = ()
        # The event of the call that began it, with the result once there is one.
        self.event = began.event
        self.requests = [Request(began.key, began.lineage)]
        self.state: Literal["in_doubt", "made", "not_made"] = "in_doubt"

    @property
    def step(self) -> str:
        return self.requests[0].step

    @property
    def lineage(self) -> Lineage:
        return self.requests[0].lineage


def spell(call: ToolCall) -> str:
    """A call as Python would write it."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in call.input_parameters.items())
    return f"{call.name}({arguments})"


def call_digest(call: ToolCall) -> str:
    return digest(canonical([call.name, call.input_parameters]).decode())


class EffectIndex:
    """The effects that were made or may have been. One that is known not to have been is dropped.

    Every look-up takes the same time however many effects the run has.
    """

    def __init__(self) -> None:
        # In the order in which they began.
        self.by_key: dict[str, Effect] = {}
        self.by_step: dict[str, Effect] = {}
        self.in_doubt: dict[str, Effect] = {}
        # By key, the calls whose tool raised `NotDone`.
        self.not_done: dict[str, list[Called]] = {}
        # By `call_digest`, the error that a call was answered with, until it is asked for again.
        self.erred: dict[str, str] = {}
        self.dropped = 0
        self._times_undone: dict[str, int] = {}
        # By tool and task, and by tool and attempt, for every turn in each request's lineage.
        self._by_task: defaultdict[tuple[str, str], dict[str, Effect]] = defaultdict(dict)
        self._by_attempt: defaultdict[tuple[str, str], dict[str, Effect]] = defaultdict(dict)

    def of_task(self, tool: str, task: str) -> Mapping[str, Effect]:
        """Those that any attempt at the task asked for, itself or through other members."""
        return self._by_task.get((tool, task), {})

    def of_attempt(self, tool: str, attempt: str) -> Mapping[str, Effect]:
        """Those that this turn asked for, itself or through other members."""
        return self._by_attempt.get((tool, attempt), {})

    def doubt_about(self, effect: Effect, reason: str = STOPPED) -> Pending:
        """The question for a person. Each new try at the effect gets a new request id."""
        if error := effect.event.payload.get("earlier_error"):
            reason = f"the same call was made before, and its tool answered with an error: {error}"
        return Pending(
            digest(f"doubt|{effect.key}|{self._times_undone.get(effect.key, 0)}", 4),
            "doubt",
            effect.event.actor_id,
            f"{spell(effect.call)} may or may not have happened: {reason.rstrip('.')}.",
            effect.call.name,
            effect.call.input_parameters,
        )

    def begin(self, began: Began) -> None:
        effect = self.by_key[began.effect] = self.in_doubt[began.effect] = Effect(began)
        if self.erred:
            self.erred.pop(call_digest(effect.call), None)
        self._index(effect, effect.requests[0])

    def join(self, key: str, step: str, lineage: Lineage) -> None:
        effect = self.by_key.get(key)
        if effect is not None and self.by_step.get(step) is not effect:
            effect.requests.append(Request(step, lineage))
            self._index(effect, effect.requests[-1])

    def end(self, key: str, called: Called) -> None:
        effect = self.by_key.get(key)
        if effect is None:
            return
        if called.key != effect.step:
            self.join(key, called.key, called.lineage)
            return
        effect.event, effect.exact, effect.files = called.event, called.exact, called.files
        if called.event.status == "ok":
            effect.state = "made"
            self.in_doubt.pop(key, None)
        else:
            self.not_done.setdefault(key, []).append(called)
            self._drop(effect)

    def undo(self, key: str) -> Effect | None:
        """Drop an effect that never happened, unless its result has come meanwhile."""
        self._times_undone[key] = self._times_undone.get(key, 0) + 1
        effect = self.in_doubt.get(key)
        if effect is not None:
            self._drop(effect)
        return effect

    def _index(self, effect: Effect, request: Request) -> None:
        self.by_step[request.step] = effect
        for task, attempt in request.lineage:
            self._by_task[effect.call.name, task][effect.key] = effect
            self._by_attempt[effect.call.name, attempt][effect.key] = effect

    def _drop(self, effect: Effect) -> None:
        effect.state = "not_made"
        self.dropped += 1
        del self.by_key[effect.key]
        self.in_doubt.pop(effect.key, None)
        for request in effect.requests:
            self.by_step.pop(request.step, None)
            for task, attempt in request.lineage:
                self._by_task[effect.call.name, task].pop(effect.key, None)
                self._by_attempt[effect.call.name, attempt].pop(effect.key, None)
