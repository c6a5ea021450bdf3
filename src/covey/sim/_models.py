"""Answering a request to a model: from a script, a recording or the default, and under faults."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from covey._adopt.models import NATIVE
from covey._agents.scripted import estimate_usage, is_a_function
from covey._runtime import (
    Lineage,
    Message,
    ModelError,
    ModelReply,
    ModelRequest,
    OnChunk,
    ToolRequest,
    TurnView,
    as_text,
    current_step,
)
from covey.sim._cooperative import FAULTY, MEMBER_ARGUMENTS, Cooperative, calls_to_repeat, outcomes
from covey.sim._faults import MISBEHAVIOUR, Fault, unit
from covey.sim._world import SimWorld, has_failed, take_time

_CHUNKS_OF_A_SLOW_REPLY = 10


class Models:
    def __init__(self, world: SimWorld) -> None:
        self._world = world
        self._outages: dict[tuple[str, str], tuple[float, int]] = {}
        # The steps at which a script or a recording moved on: by run and key, whose and where.
        self._lines: dict[tuple[str, str], tuple[str, Lineage]] = {}

    async def reply(
        self, turn: TurnView, model: str, request: ModelRequest, on_chunk: OnChunk
    ) -> ModelReply:
        world, step = self._world, (turn.info.run.id, current_step()[1])
        self._lines.pop(step, None)
        if outage := self._outages.get((turn.info.actor, model)):
            self._refuse(*outage, asyncio.get_running_loop().time())
        fault = world.faults.roll("model", turn.info.actor, turn.info.timeout)
        if fault and fault.name == "model.cut_off":
            world.faults.fire(fault, turn.info.actor)
            cut = _cut_off(fault, request)
            return ModelReply(cut, estimate_usage(request, cut), cut_short=True)
        if fault and fault.name not in MISBEHAVIOUR:
            world.faults.fire(fault, turn.info.actor)
            await self._inject(fault, turn, model, request, on_chunk)
        elif fault and (message := _misbehave(fault, turn, request)):
            world.faults.fire(fault, turn.info.actor)
            return ModelReply(message, estimate_usage(request, message))
        reply = await self._proper_reply(turn, step, request, on_chunk)
        return _with_call_ids(reply) if reply.message.calls else reply

    def heal(self) -> None:
        self._outages.clear()

    def _refuse(self, until: float, status: int, now: float) -> None:
        if now <= until:
            raise ModelError(status=status, retry_after=until - now if status == 429 else None)

    async def _inject(
        self, fault: Fault, turn: TurnView, model: str, request: ModelRequest, on_chunk: OnChunk
    ) -> None:
        if fault.name == "model.slow":
            for _ in range(_CHUNKS_OF_A_SLOW_REPLY):
                await take_time(fault.seconds / _CHUNKS_OF_A_SLOW_REPLY)
                on_chunk("", True)
        elif fault.name == "model.overflow":
            reason = "the request is too long for the model's window (a simulated fault)"
            raise ModelError(reason, status=400, kind="too_long")
        elif fault.name in ("model.429", "model.500"):
            now, status = asyncio.get_running_loop().time(), int(fault.name[-3:])
            if fault.seconds:
                self._outages[turn.info.actor, model] = now + fault.seconds - 1e-6, status
            self._refuse(now + fault.seconds, status, now)
        else:
            if fault.name == "model.stall":
                on_chunk("I will", False)
            await asyncio.sleep(request.timeout)
            raise ModelError(f"it was silent for {request.timeout:g} s (model_timeout)")

    async def _proper_reply(
        self, turn: TurnView, step: tuple[str, str], request: ModelRequest, on_chunk: OnChunk
    ) -> ModelReply:
        world = self._world
        script = world.fakes.scripts.get(turn.info.actor)
        recorded = world.fakes.recording.replies.get(turn.info.actor, ())
        # A function sees errors and answers them itself. A list cannot, so it is helped.
        again = [] if script and is_a_function(script) else calls_to_repeat(world, turn)
        if script and not again:
            world.answered[turn.info.actor] = "script"
            line = self._next_line(turn)
            seen = replace(request, index=line, messages=_without_faults(request.messages))
            self._lines[step] = turn.info.actor, turn.info.lineage
            with world.guard.suspended():
                return await script.complete(seen, on_chunk)
        await take_time(unit(world.timing_seed, step) * min(2, turn.info.timeout / 100))
        if again:
            message = Message("assistant", calls=tuple(again))
        elif recorded and (line := self._next_line(turn)) < len(recorded):
            world.answered[turn.info.actor] = "recording"
            self._lines[step] = turn.info.actor, turn.info.lineage
            return recorded[line]
        else:
            world.answered.setdefault(turn.info.actor, "cooperative")
            message = Cooperative(world, turn, request).reply()
        on_chunk(message.text, False)
        return ModelReply(message, estimate_usage(request, message))

    def _next_line(self, turn: TurnView) -> int:
        """An attempt that failed gives its lines back, so that the next one says them again."""
        journal, run_id = turn.journal, turn.info.run.id
        return sum(
            run == run_id
            and agent == turn.info.actor
            and key in journal.ended
            and not has_failed(journal, lineage)
            for (run, key), (agent, lineage) in self._lines.items()
        )


def _with_call_ids(reply: ModelReply) -> ModelReply:
    calls = [replace(call, id=f"call{n}") for n, call in enumerate(reply.message.calls)]
    said = replace(reply.message, calls=tuple(calls))
    if NATIVE in (said.provider_data or ()):  # a recording's, which has the old ids
        said = replace(said, provider_data=None)
    return replace(reply, message=said)


def _cut_off(fault: Fault, request: ModelRequest) -> Message:
    """It ends in the middle of its words, or before the arguments of a call."""
    if not request.tools or fault.variant % 2:
        return Message("assistant", "I will")
    return Message("assistant", calls=(ToolRequest(request.tools[0].name, "", FAULTY),))


def _misbehave(fault: Fault, turn: TurnView, request: ModelRequest) -> Message | None:
    """A bad reply that comes before the proper one, if the fault can strike here."""
    call = None
    if fault.name == "model.malformed":
        if not request.tools or fault.variant % 2:
            return Message("assistant", "")
        call = ToolRequest(request.tools[0].name, '{"cut": "of')
    elif fault.name == "model.invented_tool":
        call = ToolRequest("no_such_tool")
    elif fault.name == "model.repeated_call":
        done = [each for each, tries in outcomes(turn.transcript).items() if tries[-1]]
        call = done[fault.variant % len(done)] if done else None
    else:
        for tool in turn.info.options.lent.values():
            for key in sorted(tool.schema["properties"].keys() & MEMBER_ARGUMENTS):
                name = ["nobody"] if key.endswith("s") else "nobody"
                required = dict.fromkeys(tool.schema["required"], "Do this.")
                call = ToolRequest(tool.name, as_text({**required, key: name}))
    return Message("assistant", calls=(replace(call, id=FAULTY),)) if call else None


def _without_faults(messages: Sequence[Message]) -> list[Message]:
    """A script did not write the bad replies, and would be confused by them."""
    kept: list[Message] = []
    for message in messages:
        ids = [message.call_id or "", *(call.id for call in message.calls)]
        if any(each.partition("_")[0] == FAULTY for each in ids):  # an adapter adds to an id
            continue
        if kept and kept[-1].role == "assistant" and kept[-1].failed:
            kept.pop()  # an empty reply, and this is the complaint about it
        else:
            kept.append(message)
    return kept
