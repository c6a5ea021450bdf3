"""Running side effects' bodies, and settling those whose end is unknown.

What is known of an effect is in the journal. This holds only what a crash may lose: the tries of
this drive. A try starts only after a commit that the store has fenced.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from covey._clock import until_done
from covey._errors import Failure, NotDone, describe
from covey._runtime.definitions.codec import ANY, Stored, TypeMismatch
from covey._runtime.definitions.limits import backoff
from covey._runtime.definitions.result import Pending
from covey._runtime.definitions.tool import DIRECT_CALLS_ALLOWED, ErrorResult, signature_of
from covey._runtime.definitions.turn import TurnInfo
from covey._runtime.engine.deadlines import Deadline, RunClock, RunningWork
from covey._runtime.engine.files import RunFiles
from covey._runtime.engine.recorder import Recorder, Suspended
from covey._runtime.executor import Executor, ToolCall
from covey._runtime.journal.effects import MAY_STILL_LAND, STOPPED, Effect, call_digest
from covey._runtime.journal.entries import Called, Erred, Resolved, Undone
from covey._runtime.storage.operations import ReleaseClaim

_log = logging.getLogger("covey")


class _Try(Deadline):
    """One run of a tool's body. It is never cancelled: its result is worth having, however late."""

    __slots__ = ("task",)
    task: asyncio.Task[None]


class _Tries:
    """What this drive has done about one effect."""

    def __init__(self, reason_for_doubt: str) -> None:
        # Of the latest turn to ask for it. `None` if none has in this drive.
        self.call: ToolCall | None = None
        self.count = 0
        self.running: _Try | None = None
        self.began_here = False
        self.reason_for_doubt = reason_for_doubt

    @property
    def may_repeat(self) -> bool:
        return self.call is not None and self.call.tool.idempotent


class SideEffects:
    def __init__(
        self,
        recorder: Recorder,
        files: RunFiles,
        executor: Executor,
        clock: RunClock,
        work: RunningWork,
    ) -> None:
        self._recorder = recorder
        self._files = files
        self._index = recorder.journal.effects
        self._executor = executor
        self._clock = clock
        self._work = work
        self._tries: dict[Effect, _Tries] = {}

    def _tries_at(self, effect: Effect) -> _Tries:
        if effect not in self._tries:
            may_live = self._recorder.earlier_driver_may_live
            self._tries[effect] = _Tries(f"{STOPPED}. {MAY_STILL_LAND}" if may_live else STOPPED)
        return self._tries[effect]

    def doubts(self) -> list[Pending]:
        return [
            self._index.doubt_about(effect, self._tries_at(effect).reason_for_doubt)
            for effect in self._index.in_doubt.values()
        ]

    def begin(self, effect: Effect, call: ToolCall) -> None:
        """Run the body of an effect whose start has just been committed."""
        tries = self._tries_at(effect)
        tries.call, tries.began_here = call, True
        self._start(effect, tries, call)

    async def withdraw(self, effect: Effect) -> None:
        """Record that an effect never happened, so that it can begin again."""
        undone = Undone(effect.step, effect.key)
        await self._recorder.commit(ReleaseClaim(effect.key), lambda _: undone, closing=True)

    async def settle(self, effect: Effect, call: ToolCall | None, *, repeats: int) -> bool:
        """Wait for the effect, repeating it where that is safe. False if it stays in doubt.

        Args:
            effect: What to wait for.
            call: How to make it again, if the caller knows.
            repeats: How many tries may follow the first in this drive.
        """
        if effect.state != "in_doubt":
            return True
        tries = self._tries_at(effect)
        tries.call = call or tries.call
        while effect.state == "in_doubt":
            if tries.running is not None and await self._wait(effect, tries, tries.running):
                continue
            if answer := self._recorder.journal.answers.get(self._index.doubt_about(effect).id):
                return await self._recorder.exclusively(effect, self._accept(effect, answer))
            if tries.call is None or not tries.may_repeat or tries.count > repeats:
                return False
            count = tries.count
            if count:
                await asyncio.sleep(backoff(count))
            await self._recorder.check_lease()
            if effect.state == "in_doubt" and tries.count == count:  # or another caller was first
                self._start(effect, tries, tries.call)
        return True

    async def _wait(self, effect: Effect, tries: _Tries, running: _Try) -> bool:
        """False once the try has run out of time."""
        left = running.seconds_left()
        if left > 0:
            await self._clock.wait_for(running.task, left)
        if running.task.done() or tries.running is not running or effect.state != "in_doubt":
            return left > 0
        tries.reason_for_doubt = "it did not return in time, and may still be under way"
        return False

    def _start(self, effect: Effect, tries: _Tries, call: ToolCall) -> None:
        seconds = call.tool.timeout or call.turn.timeout + call.turn.limits.grace
        # Whoever asks for it again, it is the first call that is repeated.
        if call.arguments != effect.arguments:
            call = msgspec.structs.replace(call, arguments=effect.arguments)
        tries.count += 1
        tries.running = running = _Try(self._clock, seconds)
        running.task = self._clock.loop.create_task(self._perform(effect, tries, running, call))

    async def _perform(self, effect: Effect, tries: _Tries, running: _Try, call: ToolCall) -> None:
        DIRECT_CALLS_ALLOWED.set(True)
        try:
            with contextlib.suppress(Suspended):  # the drive has been told why
                await self._run_and_record(effect, tries, running, call)
        finally:
            if tries.running is running:
                tries.running = None

    async def _run_and_record(
        self, effect: Effect, tries: _Tries, running: _Try, call: ToolCall
    ) -> None:
        name = call.tool.name
        try:
            value = await self._work.under(running, self._executor.run_tool(call))
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            _log.debug("%s raised", name, exc_info=error)
            tries.reason_for_doubt = f"it raised {describe(error)}"
            # A repeat that did nothing says nothing about the try before it.
            if isinstance(error, NotDone | ErrorResult) and tries.count == 1 and tries.began_here:
                reason, code = f"{name} was not done: {describe(error)}", "NOT_DONE"
                if isinstance(error, ErrorResult):
                    reason, code = f"{name} failed: {describe(error)}", "TOOL_ERROR"
                    self._recorder.add(Erred(call_digest(effect.call), describe(error)))
                entry = self._ending(effect, Stored(None), status="failed", code=code, error=reason)
                await self._recorder.commit(ReleaseClaim(effect.key), lambda _: entry, closing=True)
            return
        try:
            output = signature_of(call.tool).returns.store(value)
        except TypeMismatch as error:
            tries.reason_for_doubt = f"it returned, but not what its annotation says ({error})"
        else:
            await self._record_made(effect, output)

    async def _record_made(self, effect: Effect, output: Stored, **details: Any) -> None:
        if output.files:
            try:
                await self._files.save(output.files)
            except Failure:  # it names a file that is gone, but the effect was made all the same
                output = Stored(output.data, output.exact)
        if effect.state == "in_doubt":
            self._recorder.add(self._ending(effect, output, status="ok", **details))
            await self._recorder.flush(closing=True)

    def _ending(self, effect: Effect, output: Stored, **details: Any) -> Called:
        event = msgspec.structs.replace(
            effect.event,
            tool_call=msgspec.structs.replace(effect.call, output=output.data),
            payload={**effect.event.payload, **details},
            ended=self._clock.wall_time(),
        )
        return Called(effect.step, event, effect.key, effect.lineage, output.exact, output.files)

    async def _accept(self, effect: Effect, answer: Resolved) -> bool:
        """Act on what a person said of an effect in doubt. False if it does not settle it."""
        if effect.state != "in_doubt":  # another caller has done so
            return True
        if not answer.yes:
            await self.withdraw(effect)
            return True
        tries, given = self._tries_at(effect), answer.value
        codec = signature_of(tries.call.tool).returns if tries.call else ANY
        # The command cannot tell whether a person who types 42 means the number or the text.
        choices = ["Done, as a person confirmed.", None] if given is None else [given]
        if isinstance(given, str):
            with contextlib.suppress(msgspec.DecodeError):
                choices.append(msgspec.json.decode(given))
        for choice in choices:
            try:
                output = codec.store(choice)
            except TypeMismatch as error:
                reason = f"a person said that it did, but it needs a fitting result ({error})"
                tries.reason_for_doubt = reason
            else:
                await self._record_made(effect, output, resolved_by="person", **answer.signed)
                return True
        return False

    async def end_turn(self, turn: TurnInfo) -> bool:
        """Give the effects of a turn that is over their grace. False if one needs a person."""
        depth = len(turn.lineage)
        own = [
            (effect, tries)
            for effect in self._index.in_doubt.values()
            if (tries := self._tries.get(effect))
            and tries.call is not None
            and tries.call.turn.lineage[:depth] == turn.lineage
        ]
        _hurry((tries for _, tries in own), turn.limits.grace)
        for effect, tries in own:
            if tries.running is not None:
                await self._wait(effect, tries, tries.running)
        return all(effect.state != "in_doubt" or tries.may_repeat for effect, tries in own)

    def hurry(self, grace: float) -> None:
        """Leave every try that is under way `grace` seconds at most."""
        _hurry(self._tries.values(), grace)

    async def end_drive(self, retries: int | None, call_for: Callable[[Effect], Any]) -> None:
        """Wait for what is under way, and repeat once what safely can be.

        Args:
            retries: The limit on repeats, or `None` to repeat nothing.
            call_for: Gives the `ToolCall`, if it can, for an effect that no turn has asked for.
        """
        for effect in list(self._index.in_doubt.values()):
            tries = self._tries_at(effect)
            repeats = -1 if retries is None else min(tries.count, retries)
            await self.settle(effect, tries.call or call_for(effect), repeats=repeats)

    async def finish_tries(self, until: float) -> None:
        """Wait for the tries under way, but not past this time of the loop."""
        for tries in list(self._tries.values()):
            if tries.running is not None and (left := until - self._clock.loop.time()) > 0:
                await until_done(tries.running.task, left)


def _hurry(every: Iterable[_Tries], grace: float) -> None:
    for tries in every:
        if (running := tries.running) is not None:
            running.over = True
            running.at = min(running.at, running.clock.time() + grace)
