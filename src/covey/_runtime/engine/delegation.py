"""Asking a member: which task it is an attempt at, the turn, and the recorded answer."""

import asyncio
import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._errors import Failure, UsageError, suggest
from covey._runtime.definitions import events
from covey._runtime.definitions.codec import ANY, TEXT, Codec, Stored, TypeMismatch, as_text
from covey._runtime.definitions.member import Member, MemberSpec, Respond, spec_of
from covey._runtime.definitions.plain import read_json
from covey._runtime.definitions.result import Action, Response, Revised
from covey._runtime.definitions.signature import exact_of
from covey._runtime.definitions.tool import LeavingTool
from covey._runtime.definitions.turn import TurnInfo, TurnOptions
from covey._runtime.engine import guardrails, history
from covey._runtime.engine.concurrency import gather
from covey._runtime.engine.recorder import Suspended
from covey._runtime.engine.run_state import RunState
from covey._runtime.engine.steps import Step
from covey._runtime.engine.turn import Branch, FailedAsk, Turn
from covey._runtime.journal.entries import Answered, Asked, failure_of, failure_payload
from covey._runtime.journal.reading import response_of, typed_by
from covey._trace.graph import Event
from covey._watchdog import interruptible

# Members that answer without waiting would otherwise keep the loop from everything else.
_TURNS_AT_A_STRETCH = 64
_NOTHING = Stored(None)


def members_of(turn: TurnInfo) -> Sequence[Member]:
    """The members of the turn's group. Those that an operator has paused are not `active`."""
    paused = turn.run.overrides.paused.get(turn.group.name)
    if not paused:
        return turn.group.members
    members = [copy.copy(member) for member in turn.group.members]
    for member in members:
        member.active = member.active and member.name not in paused
    return members


def find_member(turn: TurnInfo, name: str) -> Member:
    group = turn.group
    member = group.by_name.get(name)
    if member is None:
        known = [m.name for m in group.members if m.role != "observer"]
        raise Failure(f'no member "{name}". {suggest(name, known)}', "UNKNOWN_MEMBER")
    if member.role == "observer":
        raise Failure("is an observer, and never answers", "UNAVAILABLE", name)
    if not member.active:
        raise Failure("is not active", "UNAVAILABLE", name)
    if (paused := turn.run.overrides.paused) and name in paused.get(group.name, ()):
        raise Failure("is paused", "UNAVAILABLE", name)
    if group.everyone[name] is turn.agent:
        raise Failure("cannot ask itself", "UNKNOWN_MEMBER", name)
    return member


async def ask(
    turn: Turn, member: Member, message: str, task: str | None, options: TurnOptions
) -> Response:
    """Give a member a turn, or take its answer from the journal. Raises `Failure`."""
    run, name = turn.run, member.name
    if not message.isascii():
        _require_unicode(message)
    delegation, ways_out = None, None
    if turn.scope.turn is turn:
        if turn.info.options.lent and options.own_tools and not options.private:
            options, ways_out = _with_ways_out(turn, options)
    else:
        delegation = _check_member_may_ask(turn, name, message, task)
        if delegation is not None:
            task = (turn.delegated or {}).get(delegation)
    step = Step(turn, f"ask {name}", message, True)
    branch, observing = step.branch, member.role == "observer"
    failed = branch.failed if task is None else ()
    task = _task_for(branch, name, message, task)
    if turn.raced is not None:
        turn.raced.append((branch.path, step.key))

    asked = run.journal.begun.get(step.key)
    if asked is None:
        if not observing:
            _check_limits(turn, name)
        payload: dict[str, Any] = {"task_id": task, "message": message}
        if options.private or turn.info.private:
            payload["private"] = True
        event = step.event("message" if observing else "delegation", payload, name)
        run.recorder.add(asked := Asked(step.key, event, turn.scope.budgets))
    task = asked.event.payload["task_id"]
    if delegation is not None:
        own_name = task.removeprefix(f"{turn.info.task}/")
        turn.delegated = {**(turn.delegated or {}), delegation: own_name}

    child, replayed = None, step.key in run.journal.ended
    listener = None if observing or options.private else turn.listener
    if listener:
        listener(events.AgentStarted(name, step.event_id, member.role, replayed))
    if replayed:
        run.identity.skipped.add(step.key)
    else:
        agent = turn.scope.group.everyone[name]
        child = Turn(run, turn, agent, message, options, step.key, step.event_id, task)
        if failed and all(earlier.message != message for earlier in failed):
            child.follows = [earlier.task for earlier in failed if earlier.task != task]
    answered = await step.perform(_attempt, child, branch, asked.event)
    if child is not None:
        run.turns_played += 1
        if run.turns_played % _TURNS_AT_A_STRETCH == 0:
            await asyncio.sleep(0)

    branch.returned(answered.event, asked.event.depends_on)
    if answered.event.payload["status"] != "ok":
        branch.failed += (FailedAsk(task, name, message),)
        failure = failure_of(answered.event)
        if listener:
            listener(events.Error(name, step.event_id, failure.message, failure.code, True))
        raise failure from getattr(child and child.outcome, "__cause__", None)
    response = _response(run, answered, options.output)
    if turn.scope.group.observers and not (observing or options.private):
        turn.scope.replies.append(response)
    if listener:
        if not (child and _was_streamed(child, response)):
            listener(events.TextChunk(name, step.event_id, response.text, True))
        listener(events.AgentCompleted(name, step.event_id, response))
    if ways_out and response.action and response.action.name in ways_out and not observing:
        turn.action = Action(ways_out[response.action.name], response.action.arguments)
        # Its words are for the next member. They would pass no guardrail, so they are left out.
        turn.finish("" if turn.scope.group.output_guardrails else response.text)
        turn.enter()
    return response


def _with_ways_out(turn: Turn, options: TurnOptions) -> tuple[TurnOptions, dict[str, str]]:
    """With the `LeavingTool`s that the group was lent, and for each name of one, the lender's."""
    lent, names, notes = dict(options.lent), {}, []
    for name, tool in turn.info.options.lent.items():
        if isinstance(tool, LeavingTool):
            tool = copy.copy(tool)
            while tool.name in lent:  # its own pattern lends one of that name
                tool.name += "_outside"
            lent[tool.name], names[tool.name] = tool, name
            if tool.name != name:
                notes.append(f"For these colleagues, that tool is called {tool.name}.")
    if not names:
        return options, {}
    parts = [options.instructions, turn.info.options.instructions, *notes]
    return replace(options, lent=lent, instructions="\n\n".join(filter(None, parts))), names


async def _attempt(child: Turn, branch: Branch, request: Event) -> Answered:
    run, info = child.run, child.info
    run.identity.entered.add(info.key)
    if info.options.files:
        await run.files.save(info.options.files)
    respond = info.agent.respond or pattern_of(child)
    if info.agent.toolsets and info.agent.name not in info.run.connected_tools:
        respond = functools.partial(_with_toolsets, child, respond)
    await child.play(respond)
    if isinstance(child.outcome, Suspended):
        raise branch.suspend()
    if run.journal.effects.in_doubt and not await run.effects.end_turn(info):
        raise branch.suspend()
    branch.turn.enter()

    value, declared_by, stored = child.outcome, None, _NOTHING
    payload: dict[str, Any] = {"request_id": request.event_id, "status": "ok"}
    if info.private or branch.turn.withheld:
        payload["withheld"] = True
    if not isinstance(value, Failure):
        try:
            stored, declared_by = stored_output(child, value)
            payload["output"] = stored.data
            if stored.files:
                await run.files.save(stored.files)
        except Failure as failure:
            value = failure
    if isinstance(value, Failure):
        payload.update(failure_payload(value, info.actor))
    event = reply_to(request, child.branch.frontier, payload, run.clock.wall_time())
    owner, action = "" if info.options.output else declared_by, child.action
    action_exact = None if action is None else exact_of(action.arguments)
    answered = Answered(info.key, event, action, owner, stored.exact, action_exact, stored.files)
    if info.run.conversation is not None and (added := history.after_turn(child, answered)):
        await run.recorder.commit(added, lambda _: answered)
    return answered


async def _with_toolsets(turn: Turn, respond: Respond, ctx: Any, message: str) -> Any:
    """Toolsets are connected within the turn, so one that is down fails only its agent."""
    agent, connected = turn.info.agent, turn.info.run.connected_tools
    with turn.waiting_for("its tools", math.inf):
        connected.setdefault(agent.name, await turn.run.executor.list_tools(agent))
    return await respond(ctx, message)


def reply_to(request: Event, after: tuple[str, ...], payload: Any, now: float) -> Event:
    """The event that ends the turn which `request` began."""
    kind: Any = "agent_result" if request.kind == "delegation" else "message"
    actor, asker = request.target_agent_id or "", request.actor_id
    return Event(f"{request.event_id}r", kind, actor, asker, after, None, payload, None, now)


def stored_output(turn: Turn, value: Any) -> tuple[Stored, str | None]:
    """What a turn returned, as data, and whose type it has if not the member's own."""
    codec, declared_by = turn.info.output, None
    if type(value) is Revised:
        return value.stored, value.typed_by
    if isinstance(value, Response):
        source = turn.run.answers.get(value.event_id)
        if source is not None:
            stored = Stored(source.event.payload["output"], source.exact, source.files)
            if codec is ANY:
                return stored, typed_by(source)
            owner = turn.run.info.group.everyone.get(typed_by(source))
            if source.exact and owner and owner.output.annotation == codec.annotation:
                return stored, None  # it has been validated as this very type
        value = value.text if codec is TEXT else value.output
    elif turn.action is not None and (value is None or isinstance(value, str)):
        # The action is the answer, so the declared type does not apply to the words beside it.
        codec, declared_by = ANY, ""
    try:
        return codec.store(value), declared_by
    except TypeMismatch as error:
        message = f"its answer does not fit its declared type: {error}"
        raise Failure(message, "BAD_OUTPUT", turn.info.actor) from None


def _response(run: RunState, answered: Answered, wanted: Codec | None) -> Response:
    run.answers[answered.event.event_id] = answered
    response, data = response_of(answered, run.info.group), answered.event.payload["output"]
    if wanted is None or (answered.action and (data is None or isinstance(data, str))):
        return response
    return replace(response, output=wanted.load(data, answered.exact))


def _was_streamed(child: Turn, response: Response) -> bool:
    info, said = child.info, child.last_reply
    if info.is_pattern or info.agent.answers_with_reply:
        return True
    if said is None:
        return False
    try:
        return said == response.text or read_json(said) == read_json(response.text)
    except (msgspec.DecodeError, RecursionError):
        return False


def _require_unicode(message: str) -> None:
    try:
        message.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"The message is not valid Unicode at position {error.start}.") from None


def _task_for(branch: Branch, member: str, message: str, given: str | None) -> str:
    """Unless told otherwise, asking again after a failure is another attempt at the same task.

    That errs towards doubt, never towards a side effect made twice.
    """
    prefix = f"{outer}/" if (outer := branch.turn.info.task) else ""
    task = None if given is None else prefix + given
    if failed := branch.failed:
        task = task or next(
            (earlier.task for earlier in failed if earlier.message == message),
            next((earlier.task for earlier in failed if earlier.member == member), None),
        )
        branch.failed = tuple(earlier for earlier in failed if earlier.task != task)
    return task or f"{prefix}{branch.path}{member}#{branch.count(member)}"


def _check_member_may_ask(turn: Turn, member: str, message: str, task: str | None) -> str | None:
    """Stop a member that asks the same again and again. For a model, name what it asks.

    A model does not say when it is trying again, so its asks with one name share one task.
    """
    turn.enter()
    wording = f"{member}\n{' '.join(message.casefold().split())}"
    _stop_repeats(turn, member, message, wording)
    if not turn.info.agent.models:
        return None
    # One task may go to many members at once, but not reply after reply.
    if task and turn.branch.count(f"{task}\n{turn.branch.frontier}") == 1:
        _stop_repeats(turn, "its team", message, f"\n{task}")
    return task or wording


def _stop_repeats(turn: Turn, member: str, message: str, wording: str) -> None:
    limit = turn.scope.limits.max_repeats
    if turn.branch.count(wording) > limit:
        raise turn.scope.abort(
            f"asked {member} the same thing more than {limit} times (max_repeats): {message:.80}",
            "LOOP",
            turn.info.actor,
        )


def _check_limits(turn: Turn, member: str) -> None:
    for budget, scope in turn.scope.bounds:
        limits = scope.limits
        if turn.run.journal.spent[budget].turns >= limits.max_turns:
            raise scope.abort(
                f"stopped before asking {member}: all {limits.max_turns} turns are used "
                "(max_turns)",
                "MAX_TURNS",
            )
        if len(turn.info.lineage) - len(scope.turn.info.lineage) >= limits.max_depth:
            chain, link = [member], turn
            while link is not scope.turn and link.parent is not None:
                chain.append(link.info.actor)
                link = link.parent
            raise scope.abort(
                f"delegation went deeper than {limits.max_depth} (max_depth): "
                f"{' -> '.join(reversed(chain))}",
                "MAX_DEPTH",
            )


def pattern_of(turn: Turn) -> Respond:
    """What a group does in its turn: it runs its pattern, and then shows its observers."""
    return functools.partial(_run_pattern, turn)


@interruptible
async def _run_pattern(turn: Turn, ctx: Any, message: str) -> Any:
    group = turn.scope.group
    if group.input_guardrails:
        turn.take_message(message := await guardrails.check(turn, "input", message))
        ctx = turn.run.make_context(turn.info, turn)
        if turn.parent is None:
            await history.admit_message(turn)
    try:
        answer = await group.pattern.run(ctx, message)
    except Failure:
        await _show_observers(turn)
        raise
    await _show_observers(turn)
    return await _checked(turn, answer) if group.output_guardrails else answer


async def _checked(turn: Turn, answer: Any) -> Any:
    """The answer as the output guardrails leave it. It is all that is streamed of the group."""
    stored, owner = stored_output(turn, answer)
    draft = as_text(stored.data)
    text = await guardrails.check(turn, "output", draft)
    if text != draft:
        typed = turn.run.info.group.everyone.get(owner or "")
        codec = typed.output if typed else turn.info.output
        try:
            data = text if isinstance(stored.data, str | None) else msgspec.json.decode(text)
        except msgspec.DecodeError:
            data = text
        try:
            author = answer.agent if isinstance(answer, Response) else None
            answer = Revised(codec.store(data), owner, author)
        except TypeMismatch as error:
            reason = f"a guardrail changed its answer, which no longer fits its type: {error}"
            raise Failure(reason, "BAD_OUTPUT", turn.info.actor) from None
    listener = turn.parent.listener if turn.parent else turn.run.listener
    if listener and not turn.info.private:
        listener(events.TextChunk(turn.info.actor, turn.info.event_id, text, True))
    return answer


async def _show_observers(turn: Turn) -> None:
    awake = [
        member
        for member in (members_of(turn.info) if turn.scope.group.observers else ())
        if member.role == "observer" and member.active and _can_act(turn, spec_of(member.agent))
    ]
    if awake and not turn.over:
        note = "You are observing. Nobody will read your reply."
        options = TurnOptions(instructions=note, seen=tuple(turn.scope.replies))
        looks = [ask(turn, m, turn.info.message, f"observe {m.name}", options) for m in awake]
        await gather(turn, looks, keep=True)


def _can_act(turn: Turn, agent: MemberSpec) -> bool:
    """A model with no tools could do nothing with what it saw, and the history keeps that."""
    run = turn.run.info
    remembers = agent.memory or turn.scope.group.memory or agent.name in run.overrides.shares
    return bool(agent.tools or agent.toolsets or remembers or not agent.models)
