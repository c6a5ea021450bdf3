"""Several proposers answer in turn, each hearing those before it. If they differ, they vote."""

import functools
from typing import Annotated, Any

from msgspec import Meta

from covey._patterns.voting import Voting
from covey._runtime import Group
from covey.lab._llm.planner import DISPATCH, LAB, ModelPlanner, admissible
from covey.lab._llm.replies import Plan
from covey.lab._site import Site
from covey.lab._terms import Array

_STANCES = ("the most pressing items", "the shortest walks", "the fullest trays")
_VOTE = LAB + "Vote for the plan that gets most done in the fewest steps."


class Debate(ModelPlanner):
    def __init__(
        self, site: Site, *, proposers: Annotated[int, Meta(ge=2, le=9)] = 3, **common: Any
    ) -> None:
        super().__init__(site, **common)
        self._seats = range(proposers)
        briefings = (f"{DISPATCH} You favour {_STANCES[n % len(_STANCES)]}." for n in self._seats)
        self._proposers = self.client.group(
            [self.client.agent(f"proposer_{n}", text, Plan) for n, text in enumerate(briefings)]
        )
        self._ballot = functools.cache(self._voters)

    def _voters(self, options: tuple[str, ...]) -> Group:
        voting = Voting(len(self._seats) // 2 + 1, options=options, tie_breaker="first_vote")
        voters = [self.client.agent(f"voter_{n}", _VOTE) for n in self._seats]
        return self.client.group(voters, voting)

    def decide(self, jobs: Array, travel: Array) -> None:
        site, client = self.site, self.client
        brief = {"jobs": self.job_list(jobs, travel), "notes": client.notes()}
        if not (result := client.consult("proposal_backend", self._proposers, brief)):
            return
        plans: list[dict[int, int]] = []
        for each in result.responses:
            plan = admissible(
                site, self.jobs.able, self.available(), each.output.assignments, client
            )
            plans += [plan] * (plan not in plans)
        chosen = plans[0]
        if len(plans) > 1:
            named = {f"plan_{number}": plan for number, plan in enumerate(plans, 1)}
            shown = {"plans": {name: self._describe(plan) for name, plan in named.items()}}
            vote = client.consult("vote_backend", self._ballot(tuple(named)), shown)
            chosen = named[vote.output] if vote else {}
        self.destinations.trays[list(chosen)] = list(chosen.values())

    def _describe(self, plan: dict[int, int]) -> dict[str, Any]:
        site, cells = self.site, self.agents["cell"]
        return {
            "assignments": {site.name(a): site.layout.tray_names[t] for a, t in plan.items()},
            "steps": sum(int(self.jobs.distance[t, cells[a]]) for a, t in plan.items()),
        }
