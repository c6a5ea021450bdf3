"""Which side effect a call asks for, and whether it might be a rewording of another.

A call that the journal knows gets the effect that the journal gives it. For a new call, the answer
follows from the journal and from which of its calls this drive has come to. A live run and a replay
come to the same calls, so they get the same answers.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from covey._runtime.definitions.digests import digest
from covey._runtime.definitions.tool import AnyTool
from covey._runtime.definitions.turn import Lineage, TurnInfo
from covey._runtime.journal.effects import Effect, Request
from covey._runtime.journal.journal import Journal
from covey._trace.graph import ancestors, canonical


class EffectIdentity:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._index = journal.effects
        # By attempt and key, the effects that an attempt's calls have asked for in this drive.
        self._taken: dict[tuple[str, str], Effect] = {}
        self._met: set[str] = set()
        # By attempt and first key: the lowest occurrence that may be free, as of so many drops.
        self._lowest_free: dict[tuple[str, str], tuple[int, int]] = {}
        # By tool, the recorded requests that this drive has not yet come to.
        self._unmet: dict[str, dict[Request, Effect]] = {}
        for effect in self._index.by_key.values():
            self._expect(effect, effect.requests)
        # Attempts whose body is being run, and those that will not be: their answer is recorded,
        # or they lost a race.
        self.entered: set[str] = set()
        self.skipped: set[str] = set()

    def _expect(self, effect: Effect, requests: Collection[Request]) -> None:
        self._unmet.setdefault(effect.call.name, {}).update(dict.fromkeys(requests, effect))

    def meet(self, effect: Effect, attempt: str) -> None:
        """A call of this attempt has come to its effect, so a like call of it asks for another."""
        self._taken[attempt, effect.key] = effect
        self._met.add(effect.key)

    def skip(self, step: str, attempt: str) -> None:
        """A recorded ask or call of this attempt will not be made again."""
        self.skipped.add(step)
        if effect := self._index.by_step.get(step):
            self.meet(effect, attempt)

    def restart(self, attempt: str) -> None:
        """The attempt's body runs again from the top, as it would after a crash."""
        for (asker, key), effect in list(self._taken.items()):
            if asker == attempt:
                del self._taken[asker, key]
                self._expect(effect, [r for r in effect.requests if _attempt(r.lineage) == attempt])
        self._lowest_free.clear()

    def has_taken(self, attempt: str, key: str) -> bool:
        effect = self._taken.get((attempt, key))
        return effect is not None and effect.state != "not_made"

    def key_for(self, turn: TurnInfo, tool: AnyTool, arguments: Mapping[str, Any]) -> str:
        """The key of the effect that a new call asks for. Stored runs hold these keys.

        With `key=[...]`, those arguments alone identify it. Otherwise the n-th like call of any
        attempt at a task asks for the same effect as the n-th of every other attempt.
        """
        if tool.key is not None:
            return _key([turn.run.id, tool.name, [arguments.get(name) for name in tool.key]])
        parts = [turn.run.id, turn.task, tool.name, arguments]
        key = first = _key([*parts, 0])
        occurrence, drops = self._lowest_free.get((turn.key, first), (0, 0))
        if drops != self._index.dropped:
            occurrence = 0
        while self.has_taken(turn.key, key := _key([*parts, occurrence]) if occurrence else first):
            occurrence += 1
        self._lowest_free[turn.key, first] = occurrence, self._index.dropped
        return key

    def possible_original(
        self, turn: TurnInfo, tool: AnyTool, key: str, failed_tasks: Collection[str]
    ) -> Effect | None:
        """The earliest effect that a new call with this key might be a rewording of.

        That is an effect of the same tool which was asked for by another attempt at the caller's
        task, by a failed task that the caller may be doing over, or by code that has changed
        since; and which the caller's own attempt has not asked for in the same words.
        """
        if tool.key is not None:
            return None
        suspects = {
            effect.key
            for effect in (
                *self._of_other_attempts(turn.lineage, tool.name),
                *self._of_failed_tasks(failed_tasks, tool.name),
                *self.left_behind(turn, tool.name),
            )
            if not self._was_asked_beside(effect, key)
        }
        in_order = self._index.by_key.values() if suspects else ()
        return next((effect for effect in in_order if effect.key in suspects), None)

    def _of_other_attempts(self, lineage: Lineage, tool: str) -> Iterator[Effect]:
        for task, attempt in lineage:
            by_any, by_own = self._index.of_task(tool, task), self._index.of_attempt(tool, attempt)
            if len(by_any) > len(by_own):
                yield from (effect for key, effect in by_any.items() if key not in by_own)

    def _of_failed_tasks(self, failed: Collection[str], tool: str) -> Iterator[Effect]:
        for task in failed:
            for effect in self._index.of_task(tool, task).values():
                if all(any(t in failed for t, _ in r.lineage) for r in effect.requests):
                    yield effect

    def left_behind(self, turn: TurnInfo, tool: str) -> list[Effect]:
        """Recorded effects that the replay should have come to by now, and has not."""
        unmet, found = self._unmet.get(tool, {}), []
        for request, effect in list(unmet.items()):
            attempt = _attempt(request.lineage)
            if (
                effect.state == "not_made"
                or self.has_taken(attempt, effect.key)
                or any(key in self.skipped for _, key in request.lineage)
            ):
                del unmet[request]
            elif attempt == turn.key or (
                attempt and attempt not in self.entered and effect.key not in self._met
            ):
                found.append(effect)
        return found

    def _was_asked_beside(self, effect: Effect, key: str) -> bool:
        """Whether one attempt asked both for `effect` and, in vain, for `key`.

        They are then two things, unless it asked for `effect` after it heard of the refusal.
        """
        return any(
            any(not _are_rival_attempts(refused.lineage, r.lineage) for r in effect.requests)
            and refused.event not in ancestors(effect.event.depends_on, self._journal.events)
            for refused in self._index.not_done.get(key, ())
        )


def _key(parts: list[Any]) -> str:
    return digest(canonical(parts).decode(), 16)


def _attempt(lineage: Lineage) -> str:
    """The key of the turn that has this lineage. The outermost pattern's is empty."""
    return lineage[-1][1] if lineage else ""


def _are_rival_attempts(first: Lineage, second: Lineage) -> bool:
    """Whether the two turns are in different attempts at one task."""
    for (task, attempt), (other_task, other_attempt) in zip(first, second, strict=False):
        if attempt != other_attempt:
            return task == other_task
    return False
