"""Asking a member: the delegation, the attempt at a task, and the recorded answer."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from covey._detectors.monitor import Liveness
from covey._errors import Failure, UsageError, suggest
from covey._runtime import history, stream
from covey._runtime.codec import ANY, TEXT, Codec, Misfit, as_text
from covey._runtime.entries import Answered, Asked
from covey._runtime.member import Member
from covey._runtime.result import Problem, Response
from covey._runtime.team import Team
from covey._runtime.tool import as_tools
from covey._runtime.turn import Branch, Suspended, Turn
from covey._trace.graph import Event

if TYPE_CHECKING:
    from covey._runtime.run import Run

# Members that answer without waiting would otherwise keep the loop from everything else.
_TURNS_AT_A_STRETCH = 64
_usual_liveness = functools.cache(Liveness)


def find_member(turn: Turn, name: str) -> Member:
    team = turn.scene.team
    member = team._by_name.get(name)
    if member is None:
        known = [m.name for m in team.members if m.role != "observer"]
        raise Failure(f'no member "{name}". {suggest(name, known)}', "UNKNOWN_MEMBER")
    if member.role == "observer":
        raise Failure("is an observer, and never answers", "UNAVAILABLE", name)
    if not member.active:
        raise Failure("is not active", "UNAVAILABLE", name)
    if (paused := turn.run.standing.paused) and name in paused.get(team.name, ()):
        raise Failure("is paused", "UNAVAILABLE", name)
    if member.agent is turn.agent:
        raise Failure("cannot ask itself", "UNKNOWN_MEMBER", name)
    return member


async def ask(
    turn: Turn,
    member: Member,
    message: str,
    task: str | None = None,
    timeout: float | None = None,
    instructions: str = "",
    tools: Sequence[Any] = (),
    seen: Sequence[Response] = (),
    output: Codec | None = None,
    own_tools: bool = True,
    watch: bool = False,
) -> Response:
    run, scene, name = turn.run, turn.scene, member.name
    branch = turn.enter()
    if not message.isascii():
        message = _storable(message)
    delegation = None
    if scene.turn is not turn:
        wording = f"{name}\n{' '.join(message.casefold().split())}"
        _stop_repeats(turn, name, message, wording)
        if turn.agent._models:
            # One task may go to many members at once, but not reply after reply.
            if task and turn.branch.count(f"{task}\n{turn.branch.frontier}") == 1:
                _stop_repeats(turn, "its team", message, f"\n{task}")
            delegation = task or wording
            task = turn.delegated.get(delegation)
    key, event_id = turn.step(f"ask {name}", message, event=True)
    failed = branch.failed_tasks if task is None else ()
    task = _task_for(branch, name, message, task)
    observing = member.role == "observer"

    asked = run.journal.begun.get(key)
    if asked is None:
        if not observing:
            _check_limits(turn, name)
        event = Event(
            event_id,
            "message" if observing else "delegation",
            turn.actor,
            name,
            branch.frontier,
            payload={"task_id": task, "message": message},
            started=run.now(),
        )
        run.journal.add(asked := Asked(key, event, scene.budgets))
    task = asked.event.payload["task_id"]
    if delegation is not None:
        turn.delegated = {**turn.delegated, delegation: task.removeprefix(f"{turn.task}/")}

    answered = run.journal.ended.get(key)
    listener = None if observing else run.listener
    if listener:
        listener(stream.AgentStarted(name, event_id, member.role, answered is not None))
    cause = None
    if isinstance(answered, Answered):
        run.effects.replayed.add(key)
        streamed = False
    else:
        child = Turn(run, member.agent, message, key, event_id, task, turn)
        child.hard_timeout, child.instructions, child.own_tools = timeout, instructions, own_tools
        if failed and all(earlier[2] != message for earlier in failed):
            child.follows = [earlier[0] for earlier in failed if earlier[0] != task]
        if scene.liveness or watch or member.agent._is_remote:
            child.liveness = _liveness(scene.liveness, member)
        if tools:
            child.lent = as_tools(name, tools)[0]
        if seen:
            child.seen = seen[-history.window(child) :]
        if output is not None:
            child.output = output
        answered = await _attempt(child, branch, asked.event, declared=output is None)
        if isinstance(child.outcome, Failure):
            cause = child.outcome.__cause__
        streamed = bool(member.agent._models) or child.scene.turn is child
        run.turns_played += 1
        if run.turns_played % _TURNS_AT_A_STRETCH == 0:
            await asyncio.sleep(0)

    branch.returned(answered.event, asked.event.depends_on)
    if answered.event.payload["status"] != "ok":
        branch.failed_tasks += ((task, name, message),)
        failure = failure_of(answered.event)
        if listener:
            listener(stream.Error(name, event_id, failure.message, failure.code, True))
        raise failure from cause
    response = response_of(run, answered, output)
    if scene.team._observers and not observing:
        scene.replies.append(response)
    if listener:
        if not streamed:
            listener(stream.TextChunk(name, event_id, response.text, True))
        listener(stream.AgentCompleted(name, event_id, response))
    return response


def _liveness(chosen: Liveness | bool | None, member: Member) -> Liveness | None:
    """A group that is a member is not watched as a whole: its own members are."""
    if chosen is False or isinstance(member.agent, Team):
        return None
    return chosen if isinstance(chosen, Liveness) else _usual_liveness()


async def _attempt(child: Turn, branch: Branch, delegation: Event, *, declared: bool) -> Answered:
    run = child.run
    if run.effects.inherited:
        run.effects.entered.add(child.key)
    await child.play(run.context_for(child))
    if run.effects.all and not isinstance(child.outcome, Suspended):
        if not await run.effects.wind_up(child):
            raise branch.suspend()
    if isinstance(child.outcome, Suspended):
        raise branch.suspend()
    branch.turn.enter()

    answered = answer_of(child, delegation, declared=declared)
    if run.record.conversation is None:
        run.write(answered)
    else:
        await run.commit(history.after_turn(child, answered), lambda _: answered)
    return answered


def answer_of(child: Turn, delegation: Event, *, declared: bool = True) -> Answered:
    """The entry for a turn that is over."""
    value, typed_by = child.outcome, None
    payload: dict[str, Any] = {"request_id": delegation.event_id, "status": "ok"}
    if not isinstance(value, Failure):
        try:
            payload["output"], typed_by = stored_output(child, value)
        except Failure as failure:
            value = failure
    if isinstance(value, Failure):
        payload.update(failure_payload(value, child.actor))
    event = Event(
        f"{delegation.event_id}r",
        "agent_result" if delegation.kind == "delegation" else "message",
        child.actor,
        delegation.actor_id,
        child.branch.frontier,
        payload=payload,
        ended=child.run.now(),
    )
    return Answered(child.key, event, child.action, typed_by if declared else "")


def stored_output(turn: Turn, value: Any) -> tuple[Any, str | None]:
    """What a turn returned, as data, and whose type it has if not the member's own."""
    codec, typed_by = turn.output, None
    if isinstance(value, Response):
        source = turn.run.answers.get(value.event_id)
        if codec is ANY and source is not None:
            return source.event.payload["output"], _typed_by(source)
        value = value.text if codec is TEXT else value.output
    elif turn.action is not None and (value is None or isinstance(value, str)):
        # The action is the answer, so the declared type does not apply to the words beside it.
        codec, typed_by = ANY, ""
    try:
        return codec.dump(value), typed_by
    except Misfit as error:
        message = f"its answer does not fit its declared type: {error}"
        raise Failure(message, "BAD_OUTPUT", turn.actor) from None


def _typed_by(answered: Answered) -> str:
    return answered.event.actor_id if answered.typed_by is None else answered.typed_by


def response_of(run: Run, answered: Answered, codec: Codec | None = None) -> Response:
    event = answered.event
    data = event.payload["output"]
    run.answers[event.event_id] = answered
    if codec is None or (answered.action and (data is None or isinstance(data, str))):
        output = run.typed(data, _typed_by(answered))
    else:
        output = codec.load(data)
    return Response(event.actor_id, as_text(data), output, answered.action, event.event_id)


def failure_payload(failure: Failure, actor: str) -> dict[str, Any]:
    problem = Problem.of(failure)
    payload = {"status": "failed", "code": problem.code, "error": problem.message}
    return payload if problem.agent in (None, actor) else {**payload, "agent": problem.agent}


def failure_of(event: Event) -> Failure:
    payload = event.payload
    return Failure(payload["error"], payload["code"], payload.get("agent", event.actor_id))


def _storable(message: str) -> str:
    try:
        message.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"The message is not valid Unicode at position {error.start}.") from None
    return message


def _task_for(branch: Branch, member: str, message: str, given: str | None) -> str:
    """Unless told otherwise, asking again after a failure is another attempt at the same task.

    That errs towards doubt, never towards a side effect made twice.
    """
    prefix = f"{branch.turn.task}/" if branch.turn.task else ""
    task = None if given is None else prefix + given
    if failed := branch.failed_tasks:
        task = task or next(
            (earlier[0] for earlier in failed if earlier[2] == message),
            next((earlier[0] for earlier in failed if earlier[1] == member), None),
        )
        branch.failed_tasks = tuple(earlier for earlier in failed if earlier[0] != task)
    return task or f"{prefix}{branch.path}{member}#{branch.count(member)}"


def _stop_repeats(turn: Turn, member: str, message: str, wording: str) -> None:
    limit = turn.scene.limits.max_repeats
    if turn.branch.count(wording) > limit:
        raise turn.scene.abort(
            f"asked {member} the same thing more than {limit} times (max_repeats): {message:.80}",
            "LOOP",
            turn.actor,
        )


def _check_limits(turn: Turn, member: str) -> None:
    for budget, scene in turn.scene.bounds:
        limits = scene.limits
        if turn.run.journal.spent[budget].turns >= limits.max_turns:
            raise scene.abort(
                f"stopped before asking {member}: all {limits.max_turns} turns are used "
                "(max_turns)",
                "MAX_TURNS",
            )
        if len(turn.lineage) - len(scene.turn.lineage) >= limits.max_depth:
            chain, link = [member], turn
            while link is not scene.turn and link.parent is not None:
                chain.append(link.actor)
                link = link.parent
            raise scene.abort(
                f"delegation went deeper than {limits.max_depth} (max_depth): "
                f"{' -> '.join(reversed(chain))}",
                "MAX_DEPTH",
            )
