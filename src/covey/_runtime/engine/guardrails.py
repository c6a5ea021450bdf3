"""A group's guardrails: checking its message and its answer, and recording each decision."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from covey._errors import Failure
from covey._runtime.definitions.digests import digest
from covey._runtime.definitions.signature import name_of
from covey._runtime.engine.steps import Step
from covey._runtime.engine.turn import POSITION, Branch, Turn
from covey._runtime.journal.entries import Decided, Noted, failure_payload
from covey._watchdog import interruptible

Side = Literal["input", "output"]


async def check(turn: Turn, side: Side, text: str) -> str:
    """The text as the group's guardrails leave it. Raises `Failure` if one stops it.

    All of them together are one step, which holds only the final text. So what a later guardrail
    removes is not recorded by an earlier one, and a replay needs the original no longer.
    """
    step = Step(turn, f"{side} guardrails", digest(text) if side == "output" else "")
    entry = await step.perform(_run_all, step, side, text)
    checked, calls = entry.value
    for call in calls:  # a replay does not come to them, and must not take that for a change
        turn.run.identity.skip(call, turn.info.key)
    step.branch.frontier = tuple(entry.after)
    return text if checked is None else str(checked)


async def _run_all(step: Step, side: Side, original: str) -> Decided:
    """They work in a branch of their own, so that later steps' keys do not depend on theirs."""
    turn, position, text = step.turn, POSITION.get(), original
    group, branch = turn.scope.group, Branch(turn, step.after, f"{side}:")
    turn.raced = calls = turn.raced or []
    first_call, listener = len(calls), turn.listener
    turn.in_guardrail, turn.listener = True, None
    try:
        guardrails = group.input_guardrails if side == "input" else group.output_guardrails
        for number, guardrail in enumerate(guardrails):
            POSITION.set((branch, f"{step.key}.{number}", f"{side}.{number}"))
            text = await _run_one(turn, guardrail, side, text)
    finally:
        POSITION.set(position)
        turn.in_guardrail, turn.listener = False, listener
        step.branch.suspended = step.branch.suspended or branch.suspended
    turn.enter()
    value = [None if text == original else text, [key for _, key in calls[first_call:]]]
    return Decided(step.key, branch.frontier, value)


async def _run_one(turn: Turn, guardrail: Callable[..., Any], side: Side, text: str) -> str:
    run, name = turn.run, name_of(guardrail)
    step, what = Step(turn, "guardrail", has_event=True), f"the {side} guardrail {name}"

    def record(decision: str, **details: Any) -> None:
        event = step.event("message", {"guardrail": name, "on": side, "decision": decision})
        event = replace(event, depends_on=step.branch.frontier, payload=event.payload | details)
        run.recorder.add(Noted(step.key, event))
        step.returns(event)

    async def decide() -> str:
        # An abort ends the turn at once, so the decision is recorded in the guardrail's own task.
        try:
            verdict = await _call(guardrail, run.make_context(turn.info, turn), text)
            turn.enter()  # it may have swallowed its own abort, or its wait for a person
            if not isinstance(verdict, str | None):
                reason = f"{what} gave {type(verdict).__name__}. It must give text or None."
                raise Failure(reason, "GUARDRAIL_ERROR")
            (verdict or "").encode()
        except Failure as failure:
            record("blocked", **failure_payload(failure, turn.info.actor))
            raise
        except Exception as error:  # whose own words may quote the text that was not passed
            broken = Failure(f"{what} raised {type(error).__name__}", "GUARDRAIL_ERROR")
            record("blocked", **failure_payload(broken, turn.info.actor))
            raise broken from error
        record("passed" if verdict in (None, text) else "changed")
        return text if verdict is None else verdict

    try:
        with turn.waiting_for(what, None):
            return await run.work.within(turn.info.timeout, decide(), what)
    except Failure as failure:
        if failure.code == "TIMEOUT" and not turn.over:
            record("blocked", **failure_payload(failure, turn.info.actor))
        raise


@interruptible
async def _call(guardrail: Callable[..., Any], ctx: Any, text: str) -> Any:
    verdict = guardrail(ctx, text)
    return await verdict if inspect.isawaitable(verdict) else verdict
