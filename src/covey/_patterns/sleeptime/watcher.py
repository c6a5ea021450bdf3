"""The timer. A check that fires nothing starts no run, so months of quiet take no room."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from covey import _clock
from covey._errors import UsageError, describe
from covey._patterns.sleeptime.pattern import FACT, Sleeptime, triggers_of
from covey._patterns.sleeptime.triggers import Check, Firing, Trigger
from covey._runtime import (
    Conflict,
    Group,
    Result,
    RunRecord,
    RunRequest,
    RunService,
    StoreUnavailable,
    group_spec,
    service_of,
)
from covey._runtime import operations as op

_log = logging.getLogger("covey")

_BATCH = 1000
_TRIES = 3
_GUARDRAIL_SECONDS = 60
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


class Timer:
    """What `Group.watch` and `Group.report_metric` ask of a sleeptime pattern."""

    def __init__(self, pattern: Sleeptime) -> None:
        self._pattern = pattern

    def require_metric(self, name: str) -> None:
        triggers_of(self._pattern).require_metric(name)

    async def watch(self, group: Group, deps: Any) -> None:
        await Watcher(self._pattern, group, deps, service_of(group)).watch()


def timer_of(pattern: object) -> Timer | None:
    return Timer(pattern) if isinstance(pattern, Sleeptime) else None


class Watcher:
    def __init__(self, pattern: Sleeptime, group: Group, deps: Any, service: RunService) -> None:
        self.job = f"watch:{group.name}"
        self._pattern = pattern
        self._triggers = triggers_of(pattern)
        self._group = group
        self._deps = deps
        self._service = service
        self._revision = 0
        self._triggers.require_registered()

    async def watch(self) -> None:
        refusal = f'"{self._group.name}" is already being watched, here or in another process.'
        async with self._service.alone(self.job, refusal):
            await self.keep_time(self._run_and_print)

    async def keep_time(self, start: Callable[[RunRequest], Awaitable[Result]]) -> None:
        """For whoever is alone to do `job`. `start` drives a run, and shows its result."""
        state = await self._load()
        while True:
            try:
                try:
                    await self._check(state)
                    for due in list(state.due):
                        if await self._intervene(due, start):
                            state.due.remove(due)
                        await self._save(state)
                except Conflict:  # this process was paused, and another made the checks meanwhile
                    state = await self._load()
            except StoreUnavailable as error:  # what is due stays so, and is saved next time
                _log.warning("%s: %s; trying again at the next check.", self._group.name, error)
                state.last_check = _clock.now()
            spent = _clock.now() - state.last_check
            await asyncio.sleep(max(0, self._pattern.check_interval - max(0, spent)))

    async def _load(self) -> _State:
        read = op.ReadState(self._group.name, "store", "watch")
        self._revision, saved = await self._service.apply(read)
        if self._revision:
            return msgspec.convert(saved, _State)
        latest = await self._service.list_runs(limit=1)
        return _State(_clock.now(), _clock.now(), latest[0].number if latest else 0)

    async def _save(self, state: _State) -> None:
        saved = msgspec.to_builtins(state)
        write = op.WriteState(self._group.name, "store", "watch", saved, self._revision)
        if (revision := await self._service.apply(write)) is None:
            raise Conflict
        self._revision = revision

    async def _activity(self, state: _State) -> list[RunRecord]:
        """The runs since the last check. No intervention counts, or it could set off the next."""
        watched, found = self._pattern.watches, list[RunRecord]()
        while batch := await self._service.apply(op.ListRunsAfter(state.last_run, _BATCH)):
            # A message counts once its guardrails have passed it, which the next check will see.
            ready = list(itertools.takewhile(_is_past_guardrails, batch))
            state.last_run = ready[-1].number if ready else state.last_run
            found += [
                run
                for run in ready
                if FACT not in run.opening.facts
                and not (run.opening.unchecked or run.opening.fork)
                and (watched is None or run.group in (*watched, self._group.name))
            ]
            if len(ready) < len(batch):
                break
            await asyncio.sleep(0)
        return found

    async def _check(self, state: _State) -> None:
        runs = await self._activity(state)
        state.last_check = _clock.now()
        state.last_activity = max([state.last_activity, *(run.created for run in runs)])
        messages = [run.opening.message for run in runs]
        metrics = await self._metrics()
        check = Check(state.last_check, state.last_activity, messages, metrics, self._deps)
        fired: list[Firing] = []
        quoted: list[str | None] = []
        for trigger in self._triggers.all:
            try:
                if trigger.kind == "pattern_detected":
                    firing = self._detect(trigger, runs, quoted)
                else:
                    kept = state.triggers.setdefault(trigger.name, {})
                    async with asyncio.timeout(_EVALUATOR_SECONDS):
                        firing = await trigger.assess(check, kept, self._triggers.evaluators)
            except Exception as error:  # the user's code, which must not end the other triggers
                _log.warning(
                    '%s: trigger "%s": %s', self._group.name, trigger.name, describe(error)
                )
            else:
                fired += [firing] if firing else []
        if fired:
            facts = {FACT: {"fired": msgspec.to_builtins(fired), "conversations": quoted}}
            state.due.append(_Due(f"wake-{secrets.token_hex(6)}", facts))
        await self._save(state)

    def _detect(
        self, trigger: Trigger, runs: list[RunRecord], quoted: list[str | None]
    ) -> Firing | None:
        for run in reversed(runs):
            # A message to the group itself was tried against the patterns when it came.
            if run.group != self._group.name:
                if firing := self._triggers.detect(trigger, run.opening.message):
                    quoted.append(run.conversation)
                    return firing
        return None

    async def _metrics(self) -> dict[str, float]:
        state = await self._service.apply(op.ReadLastingState(self._group.name))
        return {n.removeprefix(op.METRIC): state[n] for n in state if n.startswith(op.METRIC)}

    async def _intervene(self, due: _Due, start: Callable[[RunRequest], Awaitable[Result]]) -> bool:
        """Whether that is the end of it. One that fails is taken up again at the next checks."""
        record = await self._service.find(due.run_id)
        if record and record.status not in ("running", "failed"):
            return True
        if await self._service.is_retired(due.run_id):
            return True
        due.tries += 1
        names = ", ".join(firing["trigger"] for firing in due.facts[FACT]["fired"])
        request = RunRequest(message=f"Triggers fired: {names}", run_id=due.run_id, facts=due.facts)
        request.deps = self._deps
        try:
            failed = (await start(request)).status == "failed"
        except UsageError as error:
            _log.warning("%s: %s", self._group.name, error)
            failed = True
        return not failed or due.tries >= _TRIES

    async def _run_and_print(self, request: RunRequest) -> Result:
        result = await self._service.start(group_spec(self._group), request)
        if result.status != "completed":
            _log.warning("%s: %r", self._group.name, result)
        elif self._pattern.notify is None:
            text = "".join(c if c.isprintable() or c == "\n" else " " for c in result.text)
            print(f"[{self._group.name}] {text}", flush=True)
        return result


def _is_past_guardrails(run: RunRecord) -> bool:
    """Or else it has been stopped by one, or has waited for them too long to hold up the rest."""
    is_being_checked = run.opening.unchecked and run.status == "running"
    return not is_being_checked or _clock.now() - run.created > _GUARDRAIL_SECONDS
