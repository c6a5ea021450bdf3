"""A kernel plans from the hub's replica. The model is asked only when that plan is in doubt:
the shield objects to it, a detector has fired, or the agents' reports are overdue.
"""

from typing import Any

import numpy as np

from covey.lab import _defences as defences
from covey.lab import _terms as terms
from covey.lab._driver import Driver
from covey.lab._kernel.centralized import GreedyAllocator
from covey.lab._kernel.edf import EarliestDeadlineFirst
from covey.lab._kernel.shield import objections
from covey.lab._llm.adviser import Adviser
from covey.lab._llm.planner import LAB, admissible, tray_state
from covey.lab._llm.replies import Plan
from covey.lab._policy import Count
from covey.lab._site import Site
from covey.lab._terms import NONE, Array, filled

_FLAGS = (
    defences.MESSAGE_REFUSED,
    defences.VIEW_INCONSISTENT,
    defences.ACTION_REFUSED,
    defences.INSTRUCTION_IN_TEXT,
)
_CONSTRAINTS = [
    "one tray for each agent of the plan, and for no other agent",
    "a tray needs the agent's role, and a biohazard tray its token",
]
_REPAIR = LAB + (
    "A planner's plan is in doubt, for the reasons given. Return the assignments that should "
    "stand, changing a tray if you must. An agent that you leave out waits."
)


class RepairOverKernel:
    def __init__(
        self,
        site: Site,
        *,
        model: Any = None,
        llm_agent: Any = None,
        decision_steps: Count = 6,
        calls_per_minute: Count = 60,
        model_detector: bool = False,
        max_view_age_steps: Count = 6,
    ) -> None:
        self._site, self._decision_steps, self._max_age = site, decision_steps, max_view_age_steps
        self._allocator, self._scheduler = GreedyAllocator(site), EarliestDeadlineFirst(site)
        self._hub = site.coordinator
        self._adviser = adviser = Adviser(site, model, llm_agent, calls_per_minute, model_detector)
        self._repairer = adviser.group([adviser.agent("repairer", _REPAIR, Plan)])
        self._accepted = filled(site.hub)
        self._emits_read = 0

    def act(self, driver: Driver) -> Array:
        """This step's actions: the kernel's, or those of the repaired plan."""
        site = self._site
        errands = self._scheduler.schedule(self._allocator.allocate())
        actions = driver.drive(self._hub.order(errands))
        movable = (errands != NONE) & (self._hub.agents["load"] == 0)
        if site.now % self._decision_steps or not movable.any():
            return actions
        notes, blocked = self._adviser.notes(), objections(site, actions)
        flags = sorted({emit["emit"] for emit in site.emits[self._emits_read :]} & {*_FLAGS})
        self._emits_read = len(site.emits)
        doubts = {"shield": blocked, "detector": flags, "staleness": self._is_stale()}
        triggers = [name for name, found in doubts.items() if found]
        if triggers:
            brief = self._brief(errands, movable, actions, blocked)
            brief |= {"triggers": triggers, "flags": flags, "notes": notes}
            return self._repair(brief, errands, movable, driver)
        self._accepted = errands.copy()
        return actions

    def _is_stale(self) -> bool:
        """The hub cannot see how far behind it is, only how late the agents' reports are."""
        ages = np.sort(self._hub.overdue_steps())
        return bool(ages[int(0.95 * len(ages))] > self._max_age)

    def _brief(
        self, errands: Array, movable: Array, actions: Array, blocked: dict[int, str]
    ) -> dict[str, Any]:
        """It holds no time, so that the same situation always has the same hash."""
        site, scale = self._site, self._site.scale
        return {
            "scale": {"floor": scale.floor, "agents": site.hub, "rack_size": scale.rack_size},
            "last_accepted_plan": {"errands": int(np.count_nonzero(self._accepted != NONE))},
            "plan": [
                {"agent": site.name(agent)} | tray_state(site, self._hub.facts, errands[agent])
                for agent in np.flatnonzero(movable).tolist()
            ],
            "blocked": [
                {"agent": site.name(a), "action": terms.ACTIONS[actions[a, 0]], "reason_code": code}
                for a, code in sorted(blocked.items())
            ],
            "constraints": _CONSTRAINTS,
        }

    def _repair(
        self, brief: dict[str, Any], errands: Array, movable: Array, driver: Driver
    ) -> Array:
        """Whoever is left without a sound assignment waits, until the kernel gives it another."""
        adviser, allocator, repaired = (
            self._adviser,
            self._allocator,
            np.where(movable, NONE, errands),
        )
        result = adviser.consult(
            "repair_backend", self._repairer, brief, triggers=brief["triggers"]
        )
        if result:
            proposed = result.output.assignments
            safe = admissible(self._site, allocator.jobs.able, movable, proposed, adviser)
            repaired[list(safe)] = list(safe.values())
            self._accepted = repaired
        changed = np.flatnonzero(repaired != errands)
        allocator.overrule(changed, repaired[changed])
        errands[:] = repaired
        actions = driver.drive(self._hub.order(errands))
        actions[movable & (repaired == NONE) & (self._site.errands == NONE)] = terms.NOOP
        return actions
