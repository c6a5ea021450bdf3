"""The simulated person, who tells the truth about every call in doubt but is not always helpful."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from covey._clock import now
from covey._errors import UsageError
from covey._runtime import Answer, Pending, RunService
from covey.sim._ledger import Act, Ledger
from covey.sim._repeats import repeated_acts
from covey.sim._world import SimWorld

_USUAL_SECONDS = 60
# A late answer takes from a quarter of an hour up to two days.
_LATE_SECONDS = 86_400


class Person:
    """`twin` gives what the same runs do without faults, which is how they know what was meant."""

    def __init__(
        self, world: SimWorld, service: RunService, answer: str, twin: Callable[[], Ledger]
    ) -> None:
        self.settled_a_doubt = False
        self._world = world
        self.service = service
        self._answer = answer
        self._twin = twin
        # By run, the answers that they will send a second time, once the run has moved on.
        self._duplicates: dict[str, list[Answer]] = {}

    async def attend(self, run_id: str, requests: Sequence[Pending]) -> None:
        """Answer all that a run waits for, or else cancel it."""
        faults = self._world.faults
        if fault := faults.roll("person.cancel", run_id):
            faults.fire(fault)
            await self.service.cancel(run_id)
            return
        fault_names, seconds = [], 0.0
        for request in requests:
            subject = request.tool or f"{request.agent}'s question"
            fault = faults.roll("person", subject, _LATE_SECONDS, request.kind)
            if fault and (fault.name, request.kind) != ("person.deny", "doubt"):
                faults.fire(fault)
                seconds = max(seconds, fault.seconds if fault.name == "person.late" else 0)
            fault_names.append(fault and fault.name)
        await asyncio.sleep(seconds or _USUAL_SECONDS)
        allowed: list[Act] = []
        for request, fault_name in zip(requests, fault_names, strict=True):
            if request.has_expired(now()):  # the run denies it by itself
                continue
            if request.kind == "doubt":
                answer = self._truth_about(run_id, request, allowed)
            elif fault_name == "person.deny":
                answer = Answer.deny(request.id)
            elif request.kind == "approval":
                answer = Answer.approve(request.id)
            else:
                answer = Answer.resolve(request.id, answer=self._answer)
            await self.service.answer(run_id, answer)
            if fault_name == "person.twice":
                self._duplicates.setdefault(run_id, []).append(answer)

    async def answer_again(self, run_id: str, requests: Sequence[Pending]) -> bool:
        """The run has stopped again, and an answer's second copy comes. True if it is taken."""
        for answer in self._duplicates.pop(run_id, ()):
            if any(request.id == answer.request for request in requests):
                continue  # it is the same question still, and is about to be answered anyway
            try:
                await self.service.answer(run_id, answer)
            except UsageError:
                continue
            return True
        return False

    def _truth_about(self, run_id: str, request: Pending, allowed: list[Act]) -> Answer:
        """`allowed` has the calls that they have just let go ahead, which are as good as done."""
        world, ledger = self._world, self._world.ledger
        self.settled_a_doubt = True
        effects = world.roots[run_id].journal.effects
        for effect in effects.by_key.values():
            if effects.doubt_about(effect).id == request.id:
                output = ledger.outputs.get(effect.key)
                return Answer.resolve(request.id, done=effect.key in ledger.outputs, result=output)
        # It has not begun. The question is whether an earlier call has done what it would do.
        assert request.tool is not None
        act = ledger.asked(run_id, request.tool, request.arguments or {})

        def of_this_run(acts: Iterable[Act]) -> list[Act]:
            return [
                a for a in acts if (a.origin.turn.run.id, a.call.name) == (run_id, request.tool)
            ]

        acts = of_this_run([*ledger.acts.get(request.tool, ()), *allowed])
        twins = of_this_run(self._twin().acts.get(request.tool, ()))
        act = act._replace()  # told from an earlier use of the same request by its identity
        done = any(a is act for _, a in repeated_acts([*acts, act], twins, world.was_abandoned))
        if not done:
            allowed.append(act)
        return Answer.resolve(request.id, done=done)
