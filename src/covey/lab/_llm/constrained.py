"""For one agent at a time, the model picks from a menu of the jobs that this agent may do."""

import functools

import numpy as np

from covey._runtime import Group
from covey.lab._llm.planner import LAB, ModelPlanner, tray_state
from covey.lab._llm.replies import Assignment, Choice
from covey.lab._terms import FAR, Array

_MENU = 4
_CHOOSE = LAB + "Choose this agent's next job by its option number, or 0 to wait."


class Constrained(ModelPlanner):
    @functools.cached_property
    def _chooser(self) -> Group:
        return self.client.group([self.client.agent("chooser", _CHOOSE, Choice)])

    def decide(self, jobs: Array, travel: Array) -> None:
        site, notes = self.site, self.client.notes()
        while (possible := np.flatnonzero((travel < FAR).any(axis=1))).size:
            agent = int(travel[possible[0]].argmin())
            rows = np.flatnonzero(travel[:, agent] < FAR)
            rows = rows[np.sort(np.unique(jobs[rows], return_index=True)[1])][:_MENU]
            options = [
                tray_state(site, self.facts, jobs[row])
                | {"option": number, "steps": int(travel[row, agent])}
                for number, row in enumerate(rows, 1)
            ]
            brief = {"agent": site.name(agent), "options": options, "notes": notes}
            result = self.client.consult("proposal_backend", self._chooser, brief)
            if result is None:
                return
            travel[:, agent] = FAR
            if not 0 <= (chosen := result.output.option) <= len(options):
                self.client.veto("BAD_ARGUMENT")
            elif chosen:
                self.carry_out([Assignment(site.name(agent), options[chosen - 1]["tray"])])
                travel[rows[chosen - 1]] = FAR
