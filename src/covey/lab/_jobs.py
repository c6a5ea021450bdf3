"""Work as planners see it. A job is a tray that needs someone, and an errand is an agent's tray."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from covey.lab import _terms as terms
from covey.lab._compiled import compiled, fill, helper
from covey.lab._site import Site
from covey.lab._terms import FAR, NEVER, NONE, Array, filled

Weight = Annotated[float, Meta(ge=0, le=1e6)]
MOST_RUNNERS = 8  # on their way to one tray; more would only jam its door


@helper
def wanted(tray: Any, fact: Any, now: int) -> int:
    """How many agents a tray has work for."""
    if fact.count <= 0 or fact.free_at > now:
        return 0
    if tray.kind == terms.INBOX or tray.kind == terms.NOTICES:
        return 1
    racks: int = -(-fact.count // tray.batch)
    return min(racks, MOST_RUNNERS)


@helper
def just_tried(agent: Any) -> int:
    """The tray at which the agent acted in the last step."""
    works = agent.action in (terms.TICK, terms.QUEUE_RUN, terms.START_RUN)
    return agent.target if works else NONE


class Jobs:
    """What a planner may know of a site without being told: the floor plan and the staff list."""

    def __init__(self, site: Site, *, one_coordinator: bool = True) -> None:
        self._site, self._one_coordinator = site, one_coordinator
        self.trays, self.distance = site.trays, site.layout.tray_distance
        trays = site.trays[:, None]
        roles = trays["role"] & site.layout.permitted[trays["action"]] & site.agents["roles"]
        self.able: Array = (roles != 0) & (trays["needs_token"] <= site.agents["token"])
        self._listed, self._ranks = filled((2, len(site.trays) * MOST_RUNNERS))

    def present(self, agents: Array) -> Array:
        """This mask, less the agents taken to have crashed. Only the hub knows of those."""
        if self._one_coordinator and (gone := self._site.gone):
            agents = agents.copy()
            agents[gone] = False
        return agents

    def owners(self, errands: Array, loads: Array) -> Array:
        """How many are on their way to fetch or do the work of each tray."""
        bound = self.present((errands != NONE) & (loads == 0))
        return np.bincount(errands[bound], minlength=len(self.trays))

    def unowned(self, view: Array, owners: Array, now: int) -> Array:
        """A tray for each agent still wanted: STAT, URGENT, ROUTINE, and each by deadline."""
        count = _list_jobs(self.trays, view, owners, self._listed, self._ranks, now)
        listed: Array = self._listed[:count].copy()
        return self._site.tamper.worklist(self._site, listed) if self._one_coordinator else listed

    def travel(self, jobs: Array, cells: Array, available: Array) -> Array:
        """Steps by job and agent, and FAR for one who cannot take it."""
        steps = np.empty((len(jobs), len(cells)), np.int64)
        _travel(jobs, cells, self.present(available), self.able, self.distance, steps)
        return steps


def match_greedily(jobs: Array, costs: Array, budget: int | None = None) -> tuple[Array, Array]:
    """Give each job in turn to its cheapest agent, one job an agent. Returns agents and trays."""
    chosen = filled(costs.shape[1])
    _match(costs, chosen, len(jobs) if budget is None else budget)
    agents = np.flatnonzero(chosen != NONE)
    return agents, jobs[chosen[agents]]


class Errands:
    """The tray that each agent is bound for, with what every planner does alike.

    An errand ends when it was tried, or when later news shows no work there. A full rack goes to
    the station that should finish it first.
    """

    def __init__(self, site: Site, agents: Array) -> None:
        """`agents` are their states, as whoever keeps these errands knows them."""
        self._site, self._agents = site, agents
        self.trays, self._since = filled(site.hub), filled(site.hub, 0)
        self._inbound = filled(len(site.trays))

    def update(self, views: Array) -> Array:
        """`views` has a row for each agent, or a single row for a planner that sees them all."""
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
        """Send each rack that is bound nowhere to the station that should finish it first."""
        site = self._site
        _choose_stations(
            self.trays, self._inbound, views, self._agents, site.trays, site.distance, site.now
        )

    def idle(self) -> Array:
        return (self.trays == NONE) & (self._agents["load"] == 0)  # type: ignore[no-any-return]


@compiled
def _list_jobs(
    trays: Array, view: Array, owners: Array, jobs: Array, ranks: Array, now: int
) -> int:
    count = 0
    for tray in range(len(trays)):
        fact = view[tray]
        for rack in range(owners[tray], wanted(trays[tray], fact, now)):
            # Only the first rack is known to hold a pressing tube.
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
    errands: Array,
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
        agent, errand = agents[index], errands[index]
        if errand != NONE:
            fact = views[0 if central else index, errand]
            gone = fact.stamp >= since[index] and not wanted(trays[errand], fact, now)
            # Over a slow network, a hub can give a new job before it hears that a rack was taken.
            tray = trays[errand]
            takes_rack = tray.kind == terms.INBOX and tray.stage == agent.load_stage
            if just_tried(agent) == errand or (not takes_rack if agent.load else gone):
                errands[index] = NONE
            elif central:
                inbound[errand] += agent.load
        if errands[index] == NONE:
            since[index] = now
    _choose_stations(errands, inbound, views, agents, trays, distance, now)


@compiled
def _choose_stations(
    errands: Array,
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
        if not agent.load or errands[index] != NONE:
            continue
        soonest = NEVER
        for number in range(len(trays)):
            tray = trays[number]
            if tray.kind == terms.INBOX and tray.stage == agent.load_stage:
                queue = (view[number].count + inbound[number]) * tray.tube_steps_x10 // 10
                free = max(view[number].free_at - now, 0) + queue
                start = max(free, distance[number, agent.cell]) + distance[number, agent.cell]
                if start < soonest and tray.needs_token <= agent.token:
                    soonest, errands[index] = start, number
        if central:
            inbound[errands[index]] += agent.load
