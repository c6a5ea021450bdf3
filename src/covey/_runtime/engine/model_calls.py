"""Getting a model's reply: from the journal, or with retries, back-off and fallback models."""

import asyncio
import math
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from covey._errors import Failure, describe
from covey._runtime.definitions import events
from covey._runtime.definitions.digests import describe_code, digest
from covey._runtime.definitions.events import Listener
from covey._runtime.definitions.limits import Limits, Usage, backoff
from covey._runtime.definitions.messages import (
    HostedModel,
    LanguageModel,
    ModelError,
    ModelReply,
    ModelRequest,
)
from covey._runtime.definitions.result import Problem
from covey._runtime.engine.steps import Step
from covey._runtime.engine.turn import Turn
from covey._runtime.executor import ModelCall
from covey._runtime.journal.entries import Decided, Missed, Prompted, Replied, Spent
from covey._throttling import CIRCUIT_BREAKER_OPEN, RATE_LIMITED, CircuitBreaker, RateLimit

_REFUSED = ".refused"


async def complete(
    turn: Turn,
    models: Sequence[LanguageModel],
    request: ModelRequest,
    stream: bool = True,
    label: str = "",
) -> ModelReply:
    """The reply of the first of `models` to give one. Raises `Failure`."""
    step, info = Step(turn, "model", label), turn.info
    replayed = step.key in turn.run.journal.ended
    listener = turn.listener if stream else None
    if not replayed:
        _repeat_refusal(step)
        _check_budget(turn, more=True)
    work = _ask_models if turn.run.prompts is None else _ask_and_keep_prompt
    entry = await step.perform(work, step, models, request, listener)
    reply, replayed = entry.reply, replayed or entry.kept
    if stream:
        turn.last_reply = reply.message.text
    if replayed and listener and reply.message.text:
        listener(events.TextChunk(info.actor, info.event_id, reply.message.text, True))
    _check_budget(turn, more=False)
    return replace(reply, replayed=True) if replayed else reply


def _check_budget(turn: Turn, *, more: bool) -> None:
    """A reply's size is known only once it is paid for, so the check is made before and after."""
    for budget, scope in turn.scope.bounds:
        spent, limits = turn.run.journal.spent[budget], scope.limits
        if spent.tokens + more > limits.max_tokens:
            message = f"{spent.tokens:,} tokens are used, of {limits.max_tokens:,} (max_tokens)"
            raise scope.abort(message, "MAX_TOKENS")
        if spent.cost > limits.max_cost or (more and spent.cost == limits.max_cost > 0):
            message = f"${spent.cost:.4f} is spent, of ${limits.max_cost:g} (max_cost)"
            raise scope.abort(message, "MAX_COST")


async def _ask_and_keep_prompt(
    step: Step, models: Sequence[LanguageModel], request: ModelRequest, listener: Listener | None
) -> Replied:
    turn, run = step.turn, step.turn.run
    assert run.prompts is not None
    prompt = run.prompts.keep(request, private=turn.info.private, unchecked=run.is_unchecked)
    who, first = (turn.info.actor, turn.info.event_id), models[0]
    asked = Prompted(
        *(step.key, step.after, *who, run.clock.wall_time()),
        *(first.name, _settings_of(first), prompt, run.is_unchecked),
    )
    entry = run.fork.kept_reply(asked, step.key + _REFUSED) if run.fork else None
    _repeat_refusal(step)
    run.recorder.add(asked)
    if entry is None:
        entry = await _ask_models(step, models, request, listener)
    else:
        asker = entry.agent, entry.model
        run.requests_made[asker] = max(run.requests_made.get(asker, 0), entry.index + 1)
    if texts := run.prompts.take_unstored():
        await run.recorder.commit(texts, lambda _: entry)
    return entry


def _settings_of(model: LanguageModel) -> str:
    """Only a digest is kept, since settings may hold a key."""
    numbers = getattr(model, "temperature", None), getattr(model, "max_tokens", None)
    more = describe_code(getattr(model, "settings", None) or None)
    return digest(ascii([model.name, numbers, more]))


def _repeat_refusal(step: Step) -> None:
    if isinstance(refused := step.turn.run.journal.ended.get(step.key + _REFUSED), Decided):
        reasons, code, status, kind = refused.value
        error = ModelError(reasons, status=status, kind=kind)
        raise Failure(reasons, code, step.turn.info.actor) from error


def _note_miss(step: Step, model: LanguageModel, failure: Failure, then: str) -> None:
    if (run := step.turn.run).prompts is not None:
        error, now = Problem.of(failure).message, run.clock.wall_time()
        run.recorder.add(Missed(step.key, model.name, failure.code, error, now, then))


async def _ask_models(
    step: Step, models: Sequence[LanguageModel], request: ModelRequest, listener: Listener | None
) -> Replied:
    turn, actor = step.turn, step.turn.info.actor
    for message in request.messages:
        if message.files:
            await turn.run.files.load(message.files)
    silence = turn.info.limits.model_timeout if turn.run.executor.relays_progress else math.inf
    failures: list[Failure] = []
    with turn.waiting_for("its model", silence):
        for model in models:
            if failures:
                _report(turn, f"{failures[-1].message}; falling back to {model.name}", failures[-1])
            try:
                index, reply = await _with_retries(step, model, request, listener)
            except Failure as failure:
                is_last = turn.over or len(failures) + 1 == len(models)
                _note_miss(step, model, failure, "gave_up" if is_last else "fallback")
                turn.enter()  # a limit that was reached is no reason to try another model
                failures.append(failure)
            else:
                budgets, now = turn.scope.budgets, turn.run.clock.wall_time()
                priced = getattr(model, "input_price", None) is not None
                return Replied(
                    step.key, step.after, actor, model.name, index, reply, budgets, now, priced
                )
    reasons = "; ".join(failure.message for failure in failures)
    telling = max(reversed(failures), key=_blames_the_request)
    code, cause = telling.code, telling.__cause__
    if isinstance(cause, ModelError) and not cause.passing:
        # The caller may go on with another request, and a replay must too. If its turn fails
        # instead, the refusal is forgotten with that failure when the run is tried again.
        after = (*step.after, "end" if turn.parent is None else f"{turn.info.event_id}r")
        refusal = [reasons, code, cause.status, cause.kind]
        turn.run.recorder.add(Decided(step.key + _REFUSED, after, refusal))
    raise Failure(reasons, code, actor) from cause


def _blames_the_request(failure: Failure) -> int:
    """How surely a request with less would succeed. A fallback that is down must not hide that."""
    error = failure.__cause__
    if not isinstance(error, ModelError) or error.kind not in (None, "too_long", "refused"):
        return 0
    if error.kind == "too_long":
        return 2
    return int(error.kind == "refused" or error.status in (400, 413, 415, 422))


def _service_of(model: LanguageModel, limits: Limits) -> Hashable:
    """What the uses of a model that share a breaker and a rate limit have in common."""
    if isinstance(model, HostedModel):
        return model.name, model.base_url, limits
    try:
        return frozenset([model]), limits
    except TypeError:  # such as a dataclass that is not frozen
        return type(model), model.name, limits


async def _with_retries(
    step: Step, model: LanguageModel, request: ModelRequest, listener: Listener | None
) -> tuple[int, ModelReply]:
    turn = step.turn
    limits, breakers, now = turn.info.limits, turn.run.executor.breakers, turn.run.clock.loop.time
    tries, last = 0, ""
    while True:
        # Only a model that is failing has a breaker.
        breaker = breakers.get(_service_of(model, limits)) if breakers else None
        if breaker is not None and not breaker.allows(now()):
            raise Failure(
                f"{model.name} keeps failing, so it is left alone for "
                f"{limits.breaker_cooldown:g} s ({CIRCUIT_BREAKER_OPEN}){last}",
                CIRCUIT_BREAKER_OPEN,
            )
        if limits.requests_per_minute is not None:
            await _pace(turn, model, limits.requests_per_minute)
        tries += 1
        try:
            answer = await _try_once(turn, model, request, listener)
        except ModelError as error:
            service = _service_of(model, limits)
            if error.passing and error.status != 429:
                new = CircuitBreaker(
                    failures=limits.breaker_failures, cooldown=limits.breaker_cooldown
                )
                breakers.setdefault(service, new).failed(now())
            else:  # it refused this request, so it is up
                breakers.pop(service, None)
            if error.usage is not None:
                await _count_failed_reply(turn, error.usage)
            last = f"; the last error was: {describe(error)}"
            await _back_off(step, model, error, tries)
        else:
            if breakers:
                breakers.pop(_service_of(model, limits), None)
            return answer


async def _count_failed_reply(turn: Turn, usage: Usage) -> None:
    """It is no step, since a resumed run asks again, but it has been paid for."""
    turn.run.recorder.add(Spent(turn.info.key, turn.info.actor, usage, turn.scope.budgets))
    await turn.run.recorder.flush()
    _check_budget(turn, more=False)


async def _back_off(step: Step, model: LanguageModel, error: ModelError, tries: int) -> None:
    """Wait until the next try, or raise if there is to be none."""
    turn = step.turn
    wait = max(error.retry_after or 0, backoff(tries) * turn.run.executor.random.uniform(0.75, 1))
    message = f"{model.name}: {describe(error)}"
    failure = Failure(message, _code_of(error))
    if not error.passing:
        raise failure from error
    if tries > turn.info.limits.retries:
        raise Failure(f"{message} (tried {tries} times)", failure.code) from error
    if wait >= turn.deadline.seconds_left():
        raise Failure(f"{message} (no time to wait {wait:.3g} s)", failure.code) from error
    _note_miss(step, model, failure, "retry")
    _report(turn, f"{message}; trying again in {wait:.1f} s", failure)
    if error.status is None:  # silence, which is no sign of life
        await asyncio.sleep(wait)
    else:
        await _wait(turn, wait)


def _code_of(error: ModelError) -> str:
    if error.kind == "too_long":
        return "CONTEXT_OVERFLOW"
    if error.kind == "unsupported_file":
        return "UNSUPPORTED_FILE"
    return RATE_LIMITED if error.status == 429 and error.passing else "MODEL_ERROR"


async def _wait(turn: Turn, seconds: float) -> None:
    with turn.waiting_for("its model", math.inf):
        await asyncio.sleep(seconds)


async def _pace(turn: Turn, model: LanguageModel, per_minute: float) -> None:
    service = _service_of(model, turn.info.limits)
    limit = turn.run.executor.rate_limits.setdefault(service, RateLimit(per_minute=per_minute))
    longest = min(turn.deadline.seconds_left(), turn.info.timeout)
    wait = limit.reserve(turn.run.clock.loop.time(), max_wait=longest)
    if wait is None:
        raise Failure(
            f"{model.name}: at {per_minute:g} requests a minute, the turn would be over before "
            f"its request could go ({RATE_LIMITED})",
            RATE_LIMITED,
        )
    if wait:
        await _wait(turn, wait)


async def _try_once(
    turn: Turn, model: LanguageModel, request: ModelRequest, listener: Listener | None
) -> tuple[int, ModelReply]:
    run, info = turn.run, turn.info
    index = run.requests_made.get((info.actor, model.name), 0)
    run.requests_made[info.actor, model.name] = index + 1
    request = replace(request, index=index, timeout=info.limits.model_timeout)
    stream = _ReplyStream(turn, listener)
    reply = await run.executor.run_model(ModelCall(info, model, request, stream.on_chunk))
    if listener:
        stream.end()
    return index, _with_cut_calls_marked(reply) if reply.cut_short else reply


class _ReplyStream:
    """Passes on the chunks of one try at a reply, each of which is also a sign of life."""

    def __init__(self, turn: Turn, listener: Listener | None) -> None:
        self._turn = turn
        self._listener = listener
        # The kinds of chunk that have begun and not ended: true for reasoning, false for text.
        self._unfinished: dict[bool, None] = {}

    def on_chunk(self, text: str, reasoning: bool) -> None:
        self._turn.beat()
        if text and self._listener:
            if not reasoning and self._unfinished.pop(True, False) is None:
                self._emit("", True, True)
            self._unfinished[reasoning] = None
            self._emit(text, reasoning, False)

    def end(self) -> None:
        for reasoning in self._unfinished:
            self._emit("", reasoning, True)

    def _emit(self, text: str, reasoning: bool, final: bool) -> None:
        if self._listener and not self._turn.over:
            kind, info = events.ReasoningChunk if reasoning else events.TextChunk, self._turn.info
            self._listener(kind(info.actor, info.event_id, text, final))


def _with_cut_calls_marked(reply: ModelReply) -> ModelReply:
    """A call that was cut before its arguments looks like a whole one that takes the defaults."""
    calls = reply.message.calls
    marked = tuple(
        replace(call, cut_short=True) if n == len(calls) or call.arguments in ("", "{}") else call
        for n, call in enumerate(calls, 1)
    )
    return replace(reply, message=replace(reply.message, calls=marked))


def _report(turn: Turn, message: str, failure: Failure) -> None:
    if listener := turn.listener:
        listener(events.Error(turn.info.actor, turn.info.event_id, message, failure.code, True))
