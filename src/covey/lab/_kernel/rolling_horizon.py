"""Rolling-horizon scheduling, as a time-indexed mixed-integer program solved by HiGHS.

Stations and agents are both treated as machines. The program gives each carried rack a station, and
orders each agent's jobs, by choosing the period in which each operation ends. All the work that a
machine ends by a period must fit into the time before it.

The solver is limited by nodes and not by time, so that runs are reproducible. Between two plans,
new work is scheduled by earliest deadline first.
"""

from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from covey.lab._jobs import Weight, accepts_rack
from covey.lab._kernel.edf import EarliestDeadlineFirst
from covey.lab._policy import Count
from covey.lab._site import Site
from covey.lab._terms import NONE, Array, filled

_PRIORITY_WEIGHT = np.array([4, 2, 1])


class _Option(NamedTuple):
    """One machine that could do one operation. Times are steps from now."""

    operation: int
    agent: int
    tray: int
    machine: int  # a tray, or the number of trays plus an agent
    backlog: float
    travel: float
    work: float
    due: float
    priority: int
    changes_plan: bool


class RollingHorizonScheduler(EarliestDeadlineFirst):
    def __init__(
        self,
        site: Site,
        *,
        plan_horizon_steps: Count = 120,
        replan_cadence_steps: Count = 15,
        periods: Annotated[int, Meta(ge=1, le=50)] = 3,
        node_limit: Count = 1,
        tardiness_weight: Weight = 1,
        throughput_weight: Weight = 1,
        violation_weight: Weight = 50,
        overhead_weight: Weight = 10,
        fairness_regularizer: Weight = 0.1,
    ) -> None:
        super().__init__(site)
        self._ends = np.linspace(0, plan_horizon_steps, periods + 1)[1:]
        self._cadence, self._node_limit = replan_cadence_steps, node_limit
        self._weights = tardiness_weight, throughput_weight, violation_weight, overhead_weight
        self._fairness = fairness_regularizer
        self._first = filled(site.num_agents)

    def schedule(self, owned: Array) -> Array:
        destinations = super().schedule(owned)
        if self.site.now % self._cadence == 0 and (options := self._options(owned, destinations)):
            self.site.tally["sched_replans"] += 1
            self._first[:] = NONE
            for option in self._solve(options):  # latest first, so the earliest is what remains
                is_rack = option.machine == option.tray
                (destinations if is_rack else self._first)[option.agent] = option.tray
        self._first[(owned != self._first[:, None]).all(axis=1)] = NONE
        planned = (self._first != NONE) & (self.agents["load"] == 0)
        destinations[planned] = self._first[planned]
        return destinations

    def _options(self, owned: Array, destinations: Array) -> list[_Option]:
        site, trays, facts = self.site, self.site.trays, self.view
        tube_steps = trays["tube_steps_x10"] / 10
        backlog = np.maximum(facts["free_at"] - site.now, 0) + facts["count"] * tube_steps
        options: list[_Option] = []
        for index, agent in enumerate(self.agents):
            walk, jobs = site.distance[:, agent["cell"]], owned[index][owned[index] != NONE]
            operation = options[-1].operation + 1 if options else 0
            if agent["load"]:
                urgency = agent["load_due"] - site.now, agent["load_priority"]
                for tray in np.flatnonzero(accepts_rack(trays, agent)).tolist():
                    timing = backlog[tray], walk[tray], agent["load"] * tube_steps[tray]
                    change = tray != destinations[index]
                    options.append(_Option(operation, index, tray, tray, *timing, *urgency, change))
            elif len(jobs) > 1:
                for number, tray in enumerate(jobs, operation):
                    urgency = facts["due"][tray] - site.now, facts["priority"][tray]
                    place = number, index, tray, len(trays) + index
                    options.append(_Option(*place, 0, 0, walk[tray] + 1, *urgency, False))
        return options

    def _solve(self, options: list[_Option]) -> list[_Option]:
        operation, _, _, machine, backlog, travel, work, due, priority, change = np.array(options).T
        _, first, machine = np.unique(machine, return_index=True, return_inverse=True)
        periods, machines = len(self._ends), len(first)
        # The last period lies beyond the horizon and takes whatever does not fit.
        earliest = np.maximum(travel, backlog) + work
        ends = np.append(self._ends, np.inf)
        option, period = np.nonzero(earliest[:, None] <= ends)
        finish = np.maximum(earliest[option], np.append(0, self._ends)[period])
        tardiness, throughput, violation, overhead = self._weights
        cost = (
            tardiness
            * _PRIORITY_WEIGHT[priority[option].astype(int)]
            * np.maximum(finish - due[option], 0)
            + throughput * (finish + travel[option])
            + violation * (period == periods)
            + overhead * change[option]
        )
        # A row for each machine and period. Its last row bounds the heaviest load, the last column.
        size = len(option)
        column, later = np.nonzero(period[:, None] <= np.arange(periods + 1))
        rows = np.append(
            machine[option[column]] * (periods + 1) + later,
            np.arange(machines) * (periods + 1) + periods,
        )
        columns = np.append(column, np.full(machines, size))
        loads = coo_array((np.append(work[option[column]], -np.ones(machines)), (rows, columns)))
        room = np.column_stack([np.maximum(self._ends - backlog[first, None], 0), -backlog[first]])
        once = coo_array(
            (np.ones(size), (operation[option].astype(int), np.arange(size))),
            shape=(options[-1].operation + 1, size + 1),
        )
        solved = milp(
            np.append(cost, self._fairness),
            constraints=[LinearConstraint(once, 1, 1), LinearConstraint(loads, ub=room.ravel())],
            integrality=np.append(np.ones(size), 0),
            bounds=Bounds(0, np.append(np.ones(size), np.inf)),
            options={"node_limit": self._node_limit, "mip_rel_gap": 0.05},
        )
        if solved.x is None:
            self.site.tally["sched_fallbacks"] += 1
            return []
        chosen = np.flatnonzero(solved.x[:size] > 0.5)
        latest_first = np.lexsort((due[option[chosen]], period[chosen]))[::-1]
        return [options[index] for index in option[chosen[latest_first]]]
