"""Side effects: which were made, which are in doubt, and which a new call would repeat."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from typing import TYPE_CHECKING, Any

import msgspec

from covey._clock import until_done
from covey._errors import NotDone, describe
from covey._runtime.codec import ANY, Misfit
from covey._runtime.entries import Began, Called, Lineage, Resolved, Undone
from covey._runtime.journal import Journal
from covey._runtime.limits import backoff
from covey._runtime.result import Pending
from covey._runtime.shared import ReleaseClaim
from covey._runtime.tool import Tool
from covey._runtime.turn import Suspended, Turn, digest
from covey._runtime.watchdog import SPENDING, abandonable
from covey._trace.graph import Event, ToolCall, canonical

if TYPE_CHECKING:
    from covey._runtime.run import Run

_log = logging.getLogger("covey")

# Recorded steps replay without waiting, so this many rounds of the loop let every branch catch up.
_CATCH_UP_ROUNDS = 1000


class Effect:
    """One change to the world, however many calls and attempts ask for it."""

    def __init__(self, entry: Began | Called, *, inherited: bool) -> None:
        assert entry.effect is not None and entry.event.tool_call is not None
        self.key = entry.effect
        self.step = entry.key
        self.event = entry.event
        self.call: ToolCall = entry.event.tool_call
        self.lineage = entry.lineage
        self.in_doubt = type(entry) is Began
        self.undone = False
        # Made before this process took up the run, and not yet met again in the replay.
        self.unclaimed = self.inherited = inherited
        self.trouble = "the run stopped before it returned"
        self.turn: Turn | None = None
        self.tool: Tool[Any] | None = None
        self.tries = 0
        self.running: _Try | None = None

    def doubt(self, journal: Journal) -> Pending:
        return Pending(
            digest(f"doubt|{self.key}|{journal.times_undone.get(self.key, 0)}", 4),
            "doubt",
            self.event.actor_id,
            f"{spell(self.call)} may or may not have happened: {self.trouble.rstrip('.')}.",
            self.call.name,
            self.call.input_parameters,
        )


class _Try:
    """One run of a tool's body. It is never cancelled: its result is worth having, however late."""

    is_effect = True

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.over = False
        self.task: asyncio.Task[None]


def spell(call: ToolCall) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in call.input_parameters.items())
    return f"{call.name}({arguments})"


class Effects:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.all = {key: Effect(e, inherited=True) for key, e in run.journal.effects.items()}
        self.inherited = bool(self.all)
        # Attempts whose recorded answer was used, and those whose body is being run again.
        self.replayed: set[str] = set()
        self.entered: set[str] = set()

    def doubts(self) -> list[Pending]:
        return [effect.doubt(self._run.journal) for effect in self.all.values() if effect.in_doubt]

    async def catch_up(self, turn: Turn, tool: Tool[Any]) -> None:
        """On resume, let other branches meet their recorded effects before judging a new call."""
        for _ in range(_CATCH_UP_ROUNDS if self.inherited and tool.key is None else 0):
            if not any(self._is_stale(effect, turn) for effect in self._of(tool)):
                return
            await asyncio.sleep(0)

    def key_for(self, turn: Turn, tool: Tool[Any], arguments: dict[str, Any]) -> str:
        run_id = self._run.record.id
        if tool.key is not None:
            values = [arguments.get(name) for name in tool.key]
            return digest(canonical([run_id, tool.name, values]).decode(), 16)
        occurrence = 0
        while True:
            parts = [run_id, turn.task, tool.name, arguments, occurrence]
            key = digest(canonical(parts).decode(), 16)
            held = self.all.get(key)
            if held is None or held.unclaimed or held.lineage != turn.lineage:
                return key
            occurrence += 1

    def unmatched(self, turn: Turn, tool: Tool[Any]) -> Effect | None:
        """An earlier attempt's effect that a new call might be a rewording of."""
        if tool.key is None:
            failed = _failed_before(turn)
            for effect in self._of(tool):
                if (
                    _other_attempt(effect.lineage, turn.lineage)
                    or any(task in failed for task, _ in effect.lineage)
                    or self._is_stale(effect, turn)
                ):
                    return effect
        return None

    def _of(self, tool: Tool[Any]) -> list[Effect]:
        return [effect for effect in self.all.values() if effect.call.name == tool.name]

    def _is_stale(self, effect: Effect, turn: Turn) -> bool:
        """Whether the replay has gone another way than the one that made this effect."""
        if not effect.unclaimed or any(key in self.replayed for _, key in effect.lineage):
            return False
        if effect.lineage == turn.lineage:
            return True
        return bool(effect.lineage) and effect.lineage[-1][1] not in self.entered

    async def settle(self, effect: Effect, *, repeats: int) -> bool:
        """Wait for the effect, repeating it where that is safe. False if it stays in doubt."""
        run = self._run
        while effect.in_doubt:
            if effect.running is not None and await self._wait(effect, effect.running):
                continue
            verdict = run.journal.resolutions.get(effect.doubt(run.journal).id)
            if verdict is not None:
                return await self._accept(effect, verdict)
            if effect.tool is None or not effect.tool.idempotent or effect.tries > repeats:
                return False
            tries = effect.tries
            if tries:
                await asyncio.sleep(backoff(tries))
            if effect.in_doubt and effect.tries == tries:
                self.start(effect)
        return True

    async def _wait(self, effect: Effect, running: _Try) -> bool:
        """False once it has run out of time."""
        left = running.deadline - self._run.loop.time()
        if left > 0:
            await until_done(running.task, left)
        if running.task.done() or effect.running is not running or not effect.in_doubt:
            return left > 0
        effect.trouble = "it did not return in time"
        return False

    def start(self, effect: Effect) -> None:
        run, tool = self._run, effect.tool
        assert tool is not None
        turn = effect.turn or run.root
        seconds = tool.timeout or turn.timeout + turn.scene.limits.grace
        effect.tries += 1
        effect.running = running = _Try(run.loop.time() + seconds)
        running.task = run.loop.create_task(self._perform(effect, tool, turn, running))

    async def _perform(self, effect: Effect, tool: Tool[Any], turn: Turn, running: _Try) -> None:
        run = self._run
        SPENDING.set(running)
        run.live[running] = None
        try:
            ctx = run.context_for(turn, effect.key)
            body = run.world.run_tool(tool, ctx, effect.call.input_parameters)
            value = await abandonable(body, running)
            try:
                output = tool._returns.dump(value)
            except Misfit as error:
                effect.trouble = f"it returned, but not what its annotation says ({error})"
            else:
                self._made(effect, output)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            _log.debug("%s raised", tool.name, exc_info=error)
            effect.trouble = f"it raised {describe(error)}"
            # A repeat that did nothing says nothing about the try before it.
            if isinstance(error, NotDone) and effect.tries == 1 and not effect.inherited:
                with contextlib.suppress(Suspended):
                    await self._not_made(effect, f"{tool.name} was not done: {describe(error)}")
        finally:
            del run.live[running]
            if effect.running is running:
                effect.running = None

    def _made(self, effect: Effect, output: Any, **details: Any) -> None:
        if effect.in_doubt:
            effect.event = self._ended(effect, output, status="ok", **details)
            self._run.write(Called(effect.step, effect.event, effect.key, effect.lineage))
            effect.in_doubt = False

    async def _not_made(self, effect: Effect, error: str) -> None:
        effect.event = self._ended(effect, None, status="failed", code="NOT_DONE", error=error)
        entry = Called(effect.step, effect.event, effect.key, effect.lineage)
        await self._forget(effect, entry)

    async def _forget(self, effect: Effect, entry: Called | Undone) -> None:
        await self._run.commit(ReleaseClaim(effect.key), lambda _: entry)
        effect.in_doubt = False
        effect.undone = True
        self.all.pop(effect.key, None)

    def _ended(self, effect: Effect, output: Any, **details: Any) -> Event:
        return msgspec.structs.replace(
            effect.event,
            tool_call=ToolCall(effect.call.name, effect.call.input_parameters, output),
            payload={**effect.event.payload, **details},
            ended=self._run.now(),
        )

    async def _accept(self, effect: Effect, verdict: Resolved) -> bool:
        if not verdict.yes:
            await self._forget(effect, Undone(effect.step, effect.key))
            return True
        codec = effect.tool._returns if effect.tool else ANY
        given = verdict.value
        # The command cannot tell whether a person who types 42 means the number or the text.
        choices = ["Done, as a person confirmed.", None] if given is None else [given]
        if isinstance(given, str):
            with contextlib.suppress(msgspec.DecodeError):
                choices.append(msgspec.json.decode(given))
        for choice in choices:
            try:
                output = codec.dump(choice)
            except Misfit as error:
                effect.trouble = (
                    f"a person said that it did, but it needs a fitting result ({error})"
                )
            else:
                self._made(effect, output, resolved_by="person")
                return True
        return False

    async def wind_up(self, turn: Turn) -> bool:
        """Give the effects of a turn that is over their grace. False if one stays in doubt."""
        place = turn.lineage
        open_ = [e for e in self.all.values() if e.in_doubt and e.lineage[: len(place)] == place]
        self.hurry(open_, turn.scene.limits.grace)
        for effect in open_:
            if effect.running is not None:
                await self._wait(effect, effect.running)
        return not any(
            effect.in_doubt and not (effect.tool and effect.tool.idempotent)
            for effect in open_
            if not effect.unclaimed
        )

    def hurry(self, effects: list[Effect], grace: float) -> None:
        for effect in effects:
            if effect.running is not None:
                effect.running.over = True
                limit = self._run.loop.time() + grace
                effect.running.deadline = min(effect.running.deadline, limit)

    async def close(self, *, repeat: bool) -> None:
        """As the run stops: wait for what is under way, and repeat once what safely can be."""
        run = self._run
        for effect in [effect for effect in self.all.values() if effect.in_doubt]:
            if effect.tool is None and (agent := run.team._everyone.get(effect.event.actor_id)):
                effect.tool = run.tools_of(agent).get(effect.call.name)
            most = min(effect.tries, run.team.limits.retries) if repeat else -1
            await self.settle(effect, repeats=most)


def _failed_before(turn: Turn) -> set[str]:
    """Failed tasks that this turn may be doing over: itself, or for whoever asked it."""
    failed = {task for task, _, _ in turn.enter().failed_tasks}
    link: Turn | None = turn
    while link is not None:
        failed.update(link.follows)
        link = link.parent
    return failed


def _other_attempt(made_in: Lineage, here: Lineage) -> bool:
    for (task, attempt), (own_task, own_attempt) in zip(made_in, here, strict=False):
        if task != own_task:
            return False
        if attempt != own_attempt:
            return True
    return False
