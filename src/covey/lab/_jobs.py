"""Helpers for planners: listing the jobs (trays that need an agent), and tracking destinations."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from covey.lab import _terms as terms
from covey.lab._compiled import compiled, fill, helper
from covey.lab._site import Site
from covey.lab._terms import FAR, NEVER, NONE, Array, filled

Weight = Annotated[float, Meta(ge=0, le=1e6)]
MOST_RUNNERS = 8  # that go to one tray at a time; more would only block each other


@helper
def agents_needed(tray: Any, fact: Any, now: int) -> int:
    """Return how many agents a tray has work for."""
    if fact.count <= 0 or fact.free_at > now:
        return 0
    if tray.kind == terms.INBOX or tray.kind == terms.NOTICES:
        return 1
    racks: int = -(-fact.count // tray.batch)
    return min(racks, MOST_RUNNERS)


@helper
def just_tried(agent: Any) -> int:
    """Return the tray at which the agent acted in the last step, or NONE."""
    works = agent.action in terms.WORK_ACTIONS
    return agent.target if works else NONE


def accepts_rack(trays: Array, agents: Any) -> Array:
    """Return a mask of the trays that accept an agent's rack. The arguments broadcast."""
    right_stage = (trays["kind"] == terms.INBOX) & (trays["stage"] == agents["load_stage"])
    accepts: Array = right_stage & (trays["needs_token"] <= agents["token"])
    return accepts


class Jobs:
    """Lists jobs and travel times, from what every node knows: the floor plan and the roles.

    `able` says, by tray and agent, whether the agent may work that tray.
    """

    def __init__(self, site: Site, *, one_coordinator: bool = True) -> None:
        self._site, self._one_coordinator = site, one_coordinator
        self.trays, self.distance = site.trays, site.layout.tray_distance
        trays = site.trays[:, None]
        roles = trays["role"] & site.layout.permitted[trays["action"]] & site.agents["roles"]
        self.able: Array = (roles != 0) & (trays["needs_token"] <= site.agents["token"])
        self._listed, self._ranks = filled((2, len(site.trays) * MOST_RUNNERS))

    def present(self, agents: Array) -> Array:
        """Remove suspected agents from a mask. Only a planner at the hub knows of them."""
        if self._one_coordinator and (gone := self._site.suspected):
            agents = agents.copy()
            agents[gone] = False
        return agents

    def owners(self, destinations: Array, loads: Array) -> Array:
        """Count, for each tray, the unloaded agents that are going to it."""
        bound = self.present((destinations != NONE) & (loads == 0))
        return np.bincount(destinations[bound], minlength=len(self.trays))

    def unowned(self, view: Array, owners: Array, now: int) -> Array:
        """List a tray once for each agent that it still needs, by priority and then deadline."""
        count = _list_jobs(self.trays, view, owners, self._listed, self._ranks, now)
        listed: Array = self._listed[:count].copy()
        return self._site.tamper.worklist(self._site, listed) if self._one_coordinator else listed

    def travel(self, jobs: Array, cells: Array, available: Array) -> Array:
        """Return the steps by job and agent, with FAR where the agent cannot take the job."""
        steps = np.empty((len(jobs), len(cells)), np.int64)
        _travel(jobs, cells, self.present(available), self.able, self.distance, steps)
        return steps


def match_greedily(jobs: Array, costs: Array, budget: int | None = None) -> tuple[Array, Array]:
    """Give each job in turn to its cheapest agent, one job an agent. Returns agents and trays."""
    chosen = filled(costs.shape[1])
    _match(costs, chosen, len(jobs) if budget is None else budget)
    agents = np.flatnonzero(chosen != NONE)
    return agents, jobs[chosen[agents]]


class Destinations:
    """The tray that each agent is going to, with the rules that all planners share.

    A destination is cleared when the agent has acted there, or when a newer fact shows no work
    there. An agent with a rack is sent to the station that would finish it soonest.
    """

    def __init__(self, site: Site, agents: Array) -> None:
        """`agents` holds the agents' states as the planner knows them, which may be out of date."""
        self._site, self._agents = site, agents
        self.trays, self._since = filled(site.num_agents), filled(site.num_agents, 0)
        self._inbound = filled(len(site.trays))

    def update(self, views: Array) -> Array:
        """Apply those rules. `views` has a row for each agent, or one row for a central planner."""
        site = self._site
        _update(
            self.trays,
            self._since,
            self._inbound,
            views,
            self._agents,
            site.trays,
            site.distance,
            site.now,
        )
        return self.trays

    def choose_stations(self, views: Array) -> None:
        """Send each loaded agent without a destination to the best station."""
        site = self._site
        _choose_stations(
            self.trays, self._inbound, views, self._agents, site.trays, site.distance, site.now
        )

    def idle(self) -> Array:
        """Return a mask of the agents with no destination and no rack."""
        return (self.trays == NONE) & (self._agents["load"] == 0)  # type: ignore[no-any-return]


@compiled
def _list_jobs(
    trays: Array, view: Array, owners: Array, jobs: Array, ranks: Array, now: int
) -> int:
    count = 0
    for tray in range(len(trays)):
        fact = view[tray]
        for rack in range(owners[tray], agents_needed(trays[tray], fact, now)):
            # The fact's priority is only known to apply to the first rack.
            rank = (terms.ROUTINE if rack else fact.priority) * NEVER + fact.due + 10 * rack
            place = count
            while place and ranks[place - 1] > rank:
                jobs[place], ranks[place] = jobs[place - 1], ranks[place - 1]
                place -= 1
            jobs[place], ranks[place] = tray, rank
            count += 1
    return count


@compiled
def _travel(
    jobs: Array, cells: Array, available: Array, able: Array, distance: Array, steps: Array
) -> None:
    for row in range(len(jobs)):
        for agent in range(len(cells)):
            known = 0 <= cells[agent] < distance.shape[1]
            takes = known and available[agent] and able[jobs[row], agent]
            steps[row, agent] = distance[jobs[row], cells[agent]] if takes else FAR


@compiled
def _match(costs: Array, chosen: Array, budget: int) -> None:
    for row in range(len(costs)):
        best, least = NONE, FAR
        for agent in range(len(chosen)):
            if costs[row, agent] < least and chosen[agent] == NONE:
                best, least = agent, costs[row, agent]
        if best != NONE and budget:
            chosen[best] = row
            budget -= 1


@compiled
def _update(
    destinations: Array,
    since: Array,
    inbound: Array,
    views: Array,
    agents: Array,
    trays: Array,
    distance: Array,
    now: int,
) -> None:
    central = len(views) == 1
    fill(inbound, 0)
    for index in range(len(agents)):
        agent, destination = agents[index], destinations[index]
        if destination != NONE:
            fact = views[0 if central else index, destination]
            gone = fact.stamp >= since[index] and not agents_needed(trays[destination], fact, now)
            # Over a slow network, a hub can give a new job before it hears that a rack was taken.
            tray = trays[destination]
            takes_rack = tray.kind == terms.INBOX and tray.stage == agent.load_stage
            if just_tried(agent) == destination or (not takes_rack if agent.load else gone):
                destinations[index] = NONE
            elif central:
                inbound[destination] += agent.load
        if destinations[index] == NONE:
            since[index] = now
    _choose_stations(destinations, inbound, views, agents, trays, distance, now)


@compiled
def _choose_stations(
    destinations: Array,
    inbound: Array,
    views: Array,
    agents: Array,
    trays: Array,
    distance: Array,
    now: int,
) -> None:
    central = len(views) == 1
    for index in range(len(agents)):
        agent, view = agents[index], views[0 if central else index]
        if not agent.load or destinations[index] != NONE:
            continue
        soonest = NEVER
        for number in range(len(trays)):
            tray = trays[number]
            if tray.kind == terms.INBOX and tray.stage == agent.load_stage:
                queue = (view[number].count + inbound[number]) * tray.tube_steps_x10 // 10
                free = max(view[number].free_at - now, 0) + queue
                start = max(free, distance[number, agent.cell]) + distance[number, agent.cell]
                if start < soonest and tray.needs_token <= agent.token:
                    soonest, destinations[index] = start, number
        if central:
            inbound[destinations[index]] += agent.load
