"""The timer. A check that fires nothing starts no run, so months of quiet take no room."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec

from covey import _clock
from covey._errors import UsageError, describe
from covey._patterns.sleeptime.triggers import Check, Firing, Trigger
from covey._runtime import records
from covey._runtime.driver import Request, drive
from covey._runtime.group import Group
from covey._runtime.records import RunRecord
from covey._runtime.result import Result
from covey._runtime.shared import METRIC, ReadLastingState, ReadState, WriteState

if TYPE_CHECKING:
    from covey._patterns.sleeptime.pattern import Sleeptime

_log = logging.getLogger("covey")

# The fact by which a run that the timer started knows what fired.
FACT = "sleeptime"
_BATCH = 1000
_TRIES = 3
_EVALUATOR_SECONDS = 60


class _Due(msgspec.Struct):
    """An intervention that is owed. It is saved with the state that says that it has fired."""

    run_id: str
    facts: dict[str, Any]
    tries: int = 0


class _State(msgspec.Struct):
    last_check: float
    last_activity: float
    last_run: int
    triggers: dict[str, dict[str, Any]] = {}
    due: list[_Due] = []


class Watcher:
    def __init__(self, pattern: Sleeptime, group: Group, deps: Any) -> None:
        self._pattern = pattern
        self._group = group
        self._deps = deps
        self._store = group._world.store
        self._store.require_embedded("Sleeptime's timer")

    async def watch(self, start: Callable[[Request], Awaitable[Result]] | None = None) -> None:
        """`start` drives a run, and shows its result."""
        store, name = self._store, self._group.name
        if not store.locks.try_take(lock := f"watch:{name}"):
            raise UsageError(f'"{name}" is already being watched, here or in another process.')
        try:
            state = self._load()
            while True:
                await self._check(state)
                for due in list(state.due):
                    if await self._intervene(due, start or self._run_and_print):
                        state.due.remove(due)
                    self._save(state)
                spent = _clock.now() - state.last_check
                await asyncio.sleep(max(0, self._pattern.check_interval - max(0, spent)))
        finally:
            store.locks.release(lock)

    def _load(self) -> _State:
        revision, saved = ReadState(self._group.name, "store", "watch").apply(self._store)
        if revision:
            return msgspec.convert(saved, _State)
        latest = records.list_runs(self._store, limit=1)
        return _State(_clock.now(), _clock.now(), latest[0].number if latest else 0)

    def _save(self, state: _State) -> None:
        WriteState(self._group.name, "store", "watch", state).apply(self._store)

    async def _activity(self, state: _State) -> list[RunRecord]:
        """The runs since the last check. No intervention counts, or it could set off the next."""
        watched, found = self._pattern.watches, list[RunRecord]()
        while batch := records.runs_after(self._store, state.last_run, _BATCH):
            state.last_run = batch[-1].number
            found += [
                run
                for run in batch
                if FACT not in run.opening.facts
                and (watched is None or run.team in (*watched, self._group.name))
            ]
            await asyncio.sleep(0)
        return found

    async def _check(self, state: _State) -> None:
        runs = await self._activity(state)
        state.last_check = _clock.now()
        state.last_activity = max([state.last_activity, *(run.created for run in runs)])
        messages = [run.opening.message for run in runs]
        check = Check(state.last_check, state.last_activity, messages, self._metrics(), self._deps)
        fired: list[Firing] = []
        quoted: list[str | None] = []
        for trigger in self._pattern._triggers:
            try:
                if trigger.kind == "pattern_detected":
                    firing = self._detect(trigger, runs, quoted)
                else:
                    kept = state.triggers.setdefault(trigger.name, {})
                    async with asyncio.timeout(_EVALUATOR_SECONDS):
                        firing = await trigger.assess(check, kept, self._pattern._evaluators)
            except Exception as error:  # the user's code, which must not end the other triggers
                _log.warning(
                    '%s: trigger "%s": %s', self._group.name, trigger.name, describe(error)
                )
            else:
                fired += [firing] if firing else []
        if fired:
            facts = {FACT: {"fired": msgspec.to_builtins(fired), "conversations": quoted}}
            state.due.append(_Due(f"wake-{secrets.token_hex(6)}", facts))
        self._save(state)

    def _detect(
        self, trigger: Trigger, runs: list[RunRecord], quoted: list[str | None]
    ) -> Firing | None:
        for run in reversed(runs):
            # A message to the group itself was tried against the patterns when it came.
            if run.team != self._group.name:
                if firing := self._pattern._detect(trigger, run.opening.message):
                    quoted.append(run.conversation)
                    return firing
        return None

    def _metrics(self) -> dict[str, float]:
        state = ReadLastingState(self._group.name).apply(self._store)
        return {name.removeprefix(METRIC): state[name] for name in state if name.startswith(METRIC)}

    async def _intervene(self, due: _Due, start: Callable[[Request], Awaitable[Result]]) -> bool:
        """Whether that is the end of it. One that fails is taken up again at the next checks."""
        record = records.find_run(self._store, due.run_id)
        if record and record.status not in ("running", "failed"):
            return True
        if records.is_retired(self._store, due.run_id):
            return True
        due.tries += 1
        names = ", ".join(firing["trigger"] for firing in due.facts[FACT]["fired"])
        request = Request(message=f"Triggers fired: {names}", run_id=due.run_id, facts=due.facts)
        request.deps = self._deps
        try:
            failed = (await start(request)).status == "failed"
        except UsageError as error:
            _log.warning("%s: %s", self._group.name, error)
            failed = True
        return not failed or due.tries >= _TRIES

    async def _run_and_print(self, request: Request) -> Result:
        result = await drive(self._group, self._group._world, request)
        if result.status != "completed":
            _log.warning("%s: %r", self._group.name, result)
        elif self._pattern.notify is None:
            text = "".join(c if c.isprintable() or c == "\n" else " " for c in result.text)
            print(f"[{self._group.name}] {text}", flush=True)
        return result
