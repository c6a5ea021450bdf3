"""A kernel plans, and the model is asked to repair the plan only when it looks wrong.

That is when the shield objects to it, a detector has fired, or the agents' reports are overdue.
"""

from typing import Any

import numpy as np

from covey.lab import _defences as defences
from covey.lab import _terms as terms
from covey.lab._driver import Driver
from covey.lab._kernel.centralized import GreedyAllocator
from covey.lab._kernel.edf import EarliestDeadlineFirst
from covey.lab._kernel.shield import objections
from covey.lab._llm.client import ModelClient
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
        self._client = client = ModelClient(
            site, model, llm_agent, calls_per_minute, model_detector
        )
        self._repairer = client.group([client.agent("repairer", _REPAIR, Plan)])
        self._accepted = filled(site.num_agents)
        self._emits_read = 0

    def act(self, driver: Driver) -> Array:
        """This step's actions: the kernel's, or those of the repaired plan."""
        site = self._site
        destinations = self._scheduler.schedule(self._allocator.allocate())
        actions = driver.drive(self._hub.order(destinations))
        movable = (destinations != NONE) & (self._hub.agents["load"] == 0)
        if site.now % self._decision_steps or not movable.any():
            return actions
        notes, blocked = self._client.notes(), objections(site, actions)
        flags = sorted({emit["emit"] for emit in site.emits[self._emits_read :]} & {*_FLAGS})
        self._emits_read = len(site.emits)
        doubts = {"shield": blocked, "detector": flags, "staleness": self._is_stale()}
        triggers = [name for name, found in doubts.items() if found]
        if triggers:
            brief = self._brief(destinations, movable, actions, blocked)
            brief |= {"triggers": triggers, "flags": flags, "notes": notes}
            return self._repair(brief, destinations, movable, driver)
        self._accepted = destinations.copy()
        return actions

    def _is_stale(self) -> bool:
        """Whether reports are overdue. That is the hub's only sign of stale data."""
        ages = np.sort(self._hub.overdue_steps())
        return bool(ages[int(0.95 * len(ages))] > self._max_age)

    def _brief(
        self, destinations: Array, movable: Array, actions: Array, blocked: dict[int, str]
    ) -> dict[str, Any]:
        """Build the model's input. It has no timestamp, so equal states hash alike."""
        site, scale = self._site, self._site.scale
        return {
            "scale": {
                "floor": scale.floor,
                "agents": site.num_agents,
                "rack_size": scale.rack_size,
            },
            "last_accepted_plan": {"errands": int(np.count_nonzero(self._accepted != NONE))},
            "plan": [
                {"agent": site.name(agent)} | tray_state(site, self._hub.facts, destinations[agent])
                for agent in np.flatnonzero(movable).tolist()
            ],
            "blocked": [
                {"agent": site.name(a), "action": terms.ACTIONS[actions[a, 0]], "reason_code": code}
                for a, code in sorted(blocked.items())
            ],
            "constraints": _CONSTRAINTS,
        }

    def _repair(
        self, brief: dict[str, Any], destinations: Array, movable: Array, driver: Driver
    ) -> Array:
        """Apply the model's plan. An agent left without a valid assignment waits."""
        client, allocator, repaired = (
            self._client,
            self._allocator,
            np.where(movable, NONE, destinations),
        )
        result = client.consult("repair_backend", self._repairer, brief, triggers=brief["triggers"])
        if result:
            proposed = result.output.assignments
            safe = admissible(self._site, allocator.jobs.able, movable, proposed, client)
            repaired[list(safe)] = list(safe.values())
            self._accepted = repaired
        changed = np.flatnonzero(repaired != destinations)
        allocator.overrule(changed, repaired[changed])
        destinations[:] = repaired
        actions = driver.drive(self._hub.order(destinations))
        actions[movable & (repaired == NONE) & (self._site.destinations == NONE)] = terms.NOOP
        return actions
