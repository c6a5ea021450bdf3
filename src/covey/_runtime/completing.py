"""Getting a model's reply: from the journal, or with retries, back-off and fallback models."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence

import msgspec

from covey._errors import Failure, describe
from covey._runtime import stream
from covey._runtime.entries import Replied
from covey._runtime.guards import CIRCUIT_BREAKER_OPEN, RATE_LIMITED, CircuitBreaker, RateLimit
from covey._runtime.limits import backoff
from covey._runtime.messages import LanguageModel, ModelError, ModelReply, ModelRequest
from covey._runtime.turn import Turn


async def complete(
    turn: Turn, models: Sequence[LanguageModel], request: ModelRequest
) -> tuple[ModelReply, bool]:
    """The reply, and whether it came from the journal."""
    run = turn.run
    branch = turn.enter()
    key, _ = turn.step("model")
    entry = run.journal.ended.get(key)
    recorded = entry is not None
    if isinstance(entry, Replied):
        if run.listener and entry.reply.message.text:
            text = entry.reply.message.text
            run.listener(stream.TextChunk(turn.actor, turn.event_id, text, True))
    else:
        _check_budget(turn, more=True)
        after = branch.frontier
        with turn.waiting_for("its model", turn.scene.limits.model_timeout):
            model, index, reply = await _first_reply(turn, models, request)
        run.write(entry := Replied(key, after, turn.actor, model, index, reply, turn.scene.budgets))
    _check_budget(turn, more=False)
    return entry.reply, recorded


def _check_budget(turn: Turn, *, more: bool) -> None:
    """A reply's size is known only once it is paid for, so the check is made before and after."""
    for budget, scene in turn.scene.bounds:
        spent, limits = turn.run.journal.spent[budget], scene.limits
        if spent.tokens + more > limits.max_tokens:
            message = f"{spent.tokens:,} tokens are used, of {limits.max_tokens:,} (max_tokens)"
            raise scene.abort(message, "MAX_TOKENS")
        if spent.cost > limits.max_cost or (more and spent.cost == limits.max_cost > 0):
            message = f"${spent.cost:.4f} is spent, of ${limits.max_cost:g} (max_cost)"
            raise scene.abort(message, "MAX_COST")


async def _first_reply(
    turn: Turn, models: Sequence[LanguageModel], request: ModelRequest
) -> tuple[str, int, ModelReply]:
    failures: list[Failure] = []
    for model in models:
        if failures:
            _report(turn, f"{failures[-1].message}; falling back to {model.name}", failures[-1])
        try:
            return model.name, *await _with_retries(turn, model, request)
        except Failure as failure:
            failures.append(failure)
    reasons = "; ".join(failure.message for failure in failures)
    raise Failure(reasons, failures[-1].code, turn.actor) from failures[-1].__cause__


async def _with_retries(
    turn: Turn, model: LanguageModel, request: ModelRequest
) -> tuple[int, ModelReply]:
    run, limits = turn.run, turn.scene.limits
    world, clock = run.world, run.loop.time
    service = getattr(model, "_service", None) or model, limits
    breaker = world.breakers.get(service)
    if breaker is None:
        breaker = CircuitBreaker(failures=limits.breaker_failures, cooldown=limits.breaker_cooldown)
        world.breakers[service] = breaker
    tries, last = 0, ""
    while True:
        if not breaker.allows(clock()):
            raise Failure(
                f"{model.name} keeps failing, so it is left alone for "
                f"{limits.breaker_cooldown:g} s ({CIRCUIT_BREAKER_OPEN}){last}",
                CIRCUIT_BREAKER_OPEN,
            )
        if limits.requests_per_minute is not None:
            await _pace(turn, model, service, limits.requests_per_minute)
        tries += 1
        try:
            answer = await _try_once(turn, model, request)
        except ModelError as error:
            if error.passing and error.status != 429:
                breaker.failed(clock())
            else:  # it refused this request, so it is up
                breaker.succeeded()
            last = f"; the last error was: {describe(error)}"
            await _back_off(turn, model, error, tries)
        else:
            breaker.succeeded()
            return answer


async def _back_off(turn: Turn, model: LanguageModel, error: ModelError, tries: int) -> None:
    """Wait until the next try, or raise if there is to be none."""
    run = turn.run
    wait = max(error.retry_after or 0, backoff(tries) * run.world.random.uniform(0.75, 1))
    message = f"{model.name}: {describe(error)}"
    failure = Failure(message, RATE_LIMITED if error.status == 429 else "MODEL_ERROR")
    if not error.passing:
        raise failure from error
    if tries > turn.scene.limits.retries:
        raise Failure(f"{message} (tried {tries} times)", failure.code) from error
    if run.loop.time() + wait >= turn.deadline:
        raise Failure(f"{message} (no time to wait {wait:.3g} s)", failure.code) from error
    _report(turn, f"{message}; trying again in {wait:.1f} s", failure)
    if error.status is None:  # silence, which is no sign of life
        await asyncio.sleep(wait)
    else:
        await _wait(turn, wait)


async def _wait(turn: Turn, seconds: float) -> None:
    with turn.waiting_for("its model", math.inf):
        await asyncio.sleep(seconds)
    turn.doing = "its model"


async def _pace(turn: Turn, model: LanguageModel, service: object, per_minute: float) -> None:
    limit = turn.run.world.rate_limits.setdefault(service, RateLimit(per_minute=per_minute))
    now = turn.run.loop.time()
    wait = limit.reserve(now, max_wait=min(turn.deadline - now, turn.timeout))
    if wait is None:
        raise Failure(
            f"{model.name}: at {per_minute:g} requests a minute, the turn would be over before "
            f"its request could go ({RATE_LIMITED})",
            RATE_LIMITED,
        )
    if wait:
        await _wait(turn, wait)


async def _try_once(
    turn: Turn, model: LanguageModel, request: ModelRequest
) -> tuple[int, ModelReply]:
    run, listener = turn.run, turn.run.listener
    asker = turn.actor, model.name
    index = run.journal.requests_made.get(asker, 0)
    run.journal.requests_made[asker] = index + 1
    unfinished: dict[bool, None] = {}

    def emit(text: str, reasoning: bool, final: bool) -> None:
        if listener and not turn.over:
            kind = stream.ReasoningChunk if reasoning else stream.TextChunk
            listener(kind(turn.actor, turn.event_id, text, final))

    def on_chunk(text: str, reasoning: bool) -> None:
        if turn.pulse is not None:
            turn.pulse.beat()
        if text and listener:
            if not reasoning and unfinished.pop(True, False) is None:
                emit("", True, True)
            unfinished[reasoning] = None
            emit(text, reasoning, False)

    request = msgspec.structs.replace(request, index=index, timeout=turn.scene.limits.model_timeout)
    reply = await run.world.run_model(model, run.context_for(turn), request, on_chunk)
    for reasoning in unfinished:
        emit("", reasoning, True)
    return index, reply


def _report(turn: Turn, message: str, failure: Failure) -> None:
    if turn.run.listener:
        turn.run.listener(stream.Error(turn.actor, turn.event_id, message, failure.code, True))
