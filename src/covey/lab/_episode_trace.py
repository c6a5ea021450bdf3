"""Writes an episode as a covey trace. Each assignment is a delegation, and its end is a result."""

from typing import Any

import numpy as np

from covey._trace.cases import PATTERN_ROLE, AgentCase, AgentEvent, AgentSpec
from covey._trace.graph import EventKind
from covey.lab import _terms as terms
from covey.lab._world import World

_COORDINATOR = "coordinator"


class TraceRecorder:
    """Call `stepped` after every step. Work with no declared destination is assigned when done."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._events: list[AgentEvent] = []
        self._open = terms.filled(len(world.names))
        self._latest: dict[int, str] = {}

    def stepped(self) -> None:
        """Record the assignments that began or ended in the last step."""
        world, agents = self._world, self._world.agents
        destinations = np.concatenate([site.destinations for site in world.sites])
        worked = np.isin(agents["action"], terms.WORK_ACTIONS) & (
            agents["reason"] != terms.BAD_ARGUMENT
        )
        bound = np.where(worked, agents["target"], destinations)
        for agent in np.flatnonzero(bound != self._open).tolist():
            self._close(agent, "WITHDRAWN", world.now - 1)
            if (tray := bound[agent]) != terms.NONE:
                self._open[agent] = tray
                self._add(agent, "delegation", world.now - 1, task=world.layout.tray_names[tray])
        for agent in np.flatnonzero(worked).tolist():
            self._close(agent, terms.REASONS[agents["reason"][agent]], world.now)

    def case(self, method_id: str, released: int) -> AgentCase:
        """Close what is still open, and return the whole episode as a case."""
        world = self._world
        for agent in range(len(world.names)):
            self._close(agent, "EPISODE_OVER", world.now)
        output, ends = f"{released} results released", tuple(self._latest.values())
        last = AgentEvent("end", "message", _COORDINATOR, None, ends, payload={"text": output})
        return AgentCase(
            case_id=f"{method_id}-seed-{world.seed}",
            input=f"Run the lab for {world.now} steps",
            actual_output=output,
            agents=(AgentSpec(_COORDINATOR, PATTERN_ROLE), *map(AgentSpec, world.names)),
            events=(*self._events, last),
            root_agent_id=_COORDINATOR,
        )

    def _close(self, agent: int, reason: str, step: int) -> None:
        if (tray := self._open[agent]) != terms.NONE:
            self._open[agent] = terms.NONE
            ending = {"status": "ok"} if reason == "OK" else {"status": "failed", "code": reason}
            name = self._world.layout.tray_names[tray]
            self._add(agent, "agent_result", step, output=name, **ending)

    def _add(self, agent: int, kind: EventKind, step: int, **payload: Any) -> None:
        name, seconds = self._world.names[agent], step * self._world.layout.process.step_s
        actor, target = (_COORDINATOR, name) if kind == "delegation" else (name, _COORDINATOR)
        after = (self._latest[agent],) if agent in self._latest else ()
        event_id = self._latest[agent] = f"e{len(self._events)}"
        self._events.append(
            AgentEvent(event_id, kind, actor, target, after, None, payload, seconds, seconds)
        )
