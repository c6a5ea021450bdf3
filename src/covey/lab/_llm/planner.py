"""The base class of the LLM planners: when to ask the model, what to show it, and vetoes."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._llm.client import ModelClient
from covey.lab._llm.replies import Assignment
from covey.lab._methods.centralized_planner import CentralizedPlanner
from covey.lab._policy import Count
from covey.lab._site import Site
from covey.lab._terms import FAR, Array

LAB = "You dispatch agents in {setting}, to get its work done soon. "
DISPATCH = LAB + (
    "Jobs are listed most pressing first. Each has a tray, how many agents are wanted, and the "
    "idle agents who may do it, with their steps to it. Give each agent at most one tray."
)
_SPARE_CANDIDATES = 3


class ModelPlanner(CentralizedPlanner):
    """Asks the model when an idle agent could take a job, at most every `decision_steps`.

    If the model fails, no job is assigned, but loaded agents still deliver their racks.
    """

    def __init__(
        self,
        site: Site,
        *,
        model: Any = None,
        llm_agent: Any = None,
        decision_steps: Count = 6,
        calls_per_minute: Count = 60,
        model_detector: bool = False,
    ) -> None:
        super().__init__(site)
        self.client = ModelClient(site, model, llm_agent, calls_per_minute, model_detector)
        self._decision_steps, self._next_decision = decision_steps, 0

    @abstractmethod
    def decide(self, jobs: Array, travel: Array) -> None:
        """Assign destinations. Every job in `jobs` has an agent that could take it."""

    def plan(self, views: Array) -> None:
        if self.site.now >= self._next_decision:
            jobs, travel = self.worklist()
            if (possible := (travel < FAR).any(axis=1)).any():
                self._next_decision = self.site.now + self._decision_steps
                self.decide(jobs[possible], travel[possible])

    def job_list(self, jobs: Array, travel: Array) -> list[dict[str, Any]]:
        """The open jobs as the model is shown them, each with its nearest idle agents."""
        site, listed = self.site, []
        for tray, wanted in Counter(jobs.tolist()).items():
            steps = travel[np.argmax(jobs == tray)]
            nearest = steps.argsort(kind="stable")[: wanted + _SPARE_CANDIDATES]
            agents = {site.name(a): int(steps[a]) for a in nearest if steps[a] < FAR}
            listed.append(tray_state(site, self.facts, tray) | {"wanted": wanted, "agents": agents})
        return listed

    def carry_out(self, assignments: Iterable[Assignment]) -> None:
        """Give out the assignments that pass the shield."""
        safe = admissible(self.site, self.jobs.able, self.available(), assignments, self.client)
        self.destinations.trays[list(safe)] = list(safe.values())

    def available(self) -> Array:
        """Return a mask of the agents that are idle and not suspected of a crash."""
        return self.jobs.present(self.destinations.idle())


def tray_state(site: Site, view: Array, tray: int) -> dict[str, Any]:
    """A tray as the model is shown it."""
    return {
        "tray": site.layout.tray_names[tray],
        "items": int(view["count"][tray]),
        "priority": terms.PRIORITIES[view["priority"][tray]],
    }


def admissible(
    site: Site,
    able: Array,
    available: Array,
    assignments: Iterable[Assignment],
    client: ModelClient | None = None,
) -> dict[int, int]:
    """Return the valid assignments, as trays by agent. The others are logged as vetoes."""
    agents = {site.name(agent): agent for agent in range(site.num_agents)}
    trays, safe = site.layout.tray_names, dict[int, int]()
    for each in assignments:
        if each.agent not in agents or each.tray not in trays:
            objection = "BAD_ARGUMENT"
        elif (agent := agents[each.agent]) in safe or not available[agent]:
            objection = "AGENT_BUSY"
        elif not able[tray := trays.index(each.tray), agent]:
            objection = "RBAC_DENIED"
        else:
            safe[agent] = tray
            continue
        if client:
            client.veto(objection)
    return safe
