"""The model gets a short prompt, and looks the jobs up through read-only tools."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from covey._runtime import tool
from covey.lab._llm.planner import DISPATCH, ModelPlanner, tray_state
from covey.lab._llm.replies import Plan
from covey.lab._site import Site
from covey.lab._terms import Array


class Agentic(ModelPlanner):
    def __init__(
        self, site: Site, *, tool_rounds: Annotated[int, Meta(ge=1, le=20)] = 5, **common: Any
    ) -> None:
        super().__init__(site, **common)
        self._listed: list[dict[str, Any]] = []

        @tool(pure=True)
        async def open_jobs() -> list[dict[str, Any]]:
            """The jobs that need someone, and the idle agents near each."""
            return self._listed

        @tool(pure=True)
        async def queues() -> list[dict[str, Any]]:
            """Every tray that holds items."""
            return [
                tray_state(site, self.facts, int(t)) for t in np.flatnonzero(self.facts["count"])
            ]

        instructions = f"{DISPATCH} Look with your tools first, in up to {tool_rounds} rounds."
        dispatcher = self.client.agent("dispatcher", instructions, Plan, tools=[open_jobs, queues])
        self._dispatcher = self.client.group([dispatcher], max_steps=tool_rounds + 1)

    def decide(self, jobs: Array, travel: Array) -> None:
        self._listed = self.job_list(jobs, travel)
        brief = {"open_jobs": len(jobs), "notes": self.client.notes()}
        if result := self.client.consult("proposal_backend", self._dispatcher, brief):
            self.carry_out(result.output.assignments)
