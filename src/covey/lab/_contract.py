"""What a coordination method is. Nothing here knows of the lab, so another domain can use it."""

import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple, Protocol

import msgspec

from covey._errors import UsageError, require_choice

Actions = Mapping[str, Mapping[str, Any]]


class CoordinationMethod:
    """Subclass this and write `propose_actions`. Every other method has a default."""

    method_id = ""
    submission_shape = "action"

    def reset(self, seed: int, policy: Any, scale_config: Mapping[str, Any]) -> None:
        """Called before each episode."""

    def propose_actions(self, obs: Mapping[str, Any], infos: Mapping[str, Any], t: int) -> Actions:
        """An action for each agent. One that is left out does nothing."""
        raise UsageError(f"{type(self).__name__} must define propose_actions(obs, infos, t).")

    def step(self, context: "KernelContext") -> tuple[Actions, "CoordinationDecision | None"]:
        """What the runner calls. Override it to have a decision logged with the actions."""
        return self.propose_actions(context.obs, context.infos, context.t), None

    def on_step_result(self, step_outputs: Mapping[str, Any]) -> None:
        """Called after each step, with what became of each agent's action."""

    def combine_submissions(
        self,
        submissions: Mapping[str, Mapping[str, Any]],
        obs: Mapping[str, Any],
        infos: Mapping[str, Any],
        t: int,
    ) -> Actions:
        """One joint action from what the agents submit, by `submission_shape`.

        action: the action itself. bid: `item`, `cost` and `action`; the lowest bid for each item
        acts. vote: `vote` and `action`; those who vote with a majority of all agents act. A
        submission that neither bids nor votes is an action that needs no one's consent.
        """
        shape = self.submission_shape
        require_choice("submission_shape", shape, ("action", "bid", "vote"))
        key = {"bid": "item", "vote": "vote"}.get(shape)
        rivals = {agent: each for agent, each in submissions.items() if key in each}
        try:
            winners = _lowest_bidders(rivals) if shape == "bid" else _majority(rivals, len(obs))
            chosen = {agent: rivals[agent]["action"] for agent in winners}
        except KeyError as error:
            raise UsageError(f"A {shape} must have {error}.") from None
        chosen |= {agent: each for agent, each in submissions.items() if agent not in rivals}
        return {agent: chosen.get(agent, {"action_index": 0}) for agent in obs}


def _lowest_bidders(bids: Mapping[str, Mapping[str, Any]]) -> list[str]:
    winners: dict[Any, str] = {}
    for agent in sorted(bids, key=lambda agent: (bids[agent]["cost"], agent)):
        winners.setdefault(bids[agent]["item"], agent)
    return list(winners.values())


def _majority(votes: Mapping[str, Mapping[str, Any]], electorate: int) -> list[str]:
    cast = {agent: _canonical(each["vote"]) for agent, each in votes.items()}
    counts = Counter(cast.values())
    return [agent for agent, vote in cast.items() if 2 * counts[vote] > electorate]


@dataclass(kw_only=True)
class KernelContext:
    """All that a method may read in one step."""

    obs: Mapping[str, Any]
    infos: Mapping[str, Any]
    t: int
    policy: Any = None
    scale_config: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    global_log: Any = None
    view_snapshots: Mapping[str, Any] | None = None
    _rng: random.Random | None = field(default=None, init=False, repr=False)

    @property
    def rng(self) -> random.Random:
        """For breaking ties. It depends on the seed and the step alone."""
        self._rng = self._rng or random.Random(f"{self.seed}/{self.t}")
        return self._rng


class Decision(NamedTuple):
    """What one part of a kernel decided, and a few figures that say why."""

    value: Any
    explain: Mapping[str, Any] = {}


class CoordinationDecision(msgspec.Struct, frozen=True, tag_field="type", tag="COORD_DECISION"):
    """Each hash covers the one before it, so the first that differs shows where two runs part."""

    method_id: str
    step_idx: int
    seed: int
    state_hash: str
    allocation_hash: str
    schedule_hash: str
    route_hash: str
    explain: dict[str, Mapping[str, Any]]


class Allocator(Protocol):
    def allocate(self, context: KernelContext) -> Decision:
        """Who owns which work."""


class Scheduler(Protocol):
    def schedule(self, context: KernelContext, allocation: Decision) -> Decision:
        """In what order, and where, it is done."""


class Router(Protocol):
    def route(self, context: KernelContext, schedule: Decision) -> Decision:
        """The actions that carry the schedule out."""


def compose_kernel(
    allocator: Allocator, scheduler: Scheduler, router: Router, method_id: str
) -> CoordinationMethod:
    """A method that runs the three parts in turn. A part with a `reset` is reset with it."""
    return _Kernel(allocator, scheduler, router, method_id)


class _Kernel(CoordinationMethod):
    def __init__(
        self, allocator: Allocator, scheduler: Scheduler, router: Router, method_id: str
    ) -> None:
        self.allocator, self.scheduler, self.router = allocator, scheduler, router
        self.method_id = method_id
        self._episode: dict[str, Any] = {}

    def reset(self, seed: int, policy: Any, scale_config: Mapping[str, Any]) -> None:
        self._episode = {"seed": seed, "policy": policy, "scale_config": scale_config}
        for part in (self.allocator, self.scheduler, self.router):
            if reset := getattr(part, "reset", None):
                reset(seed, policy, scale_config)

    def propose_actions(self, obs: Mapping[str, Any], infos: Mapping[str, Any], t: int) -> Actions:
        return self.step(KernelContext(obs=obs, infos=infos, t=t, **self._episode))[0]

    def step(self, context: KernelContext) -> tuple[Actions, CoordinationDecision]:
        state_hash = _hash("", context.obs)
        allocation = self.allocator.allocate(context)
        allocation_hash = _hash(state_hash, allocation.value)
        schedule = self.scheduler.schedule(context, allocation)
        schedule_hash = _hash(allocation_hash, schedule.value)
        route = self.router.route(context, schedule)
        hashes = (state_hash, allocation_hash, schedule_hash, _hash(schedule_hash, route.value))
        explain = {
            "allocation": allocation.explain,
            "schedule": schedule.explain,
            "route": route.explain,
        }
        return route.value, CoordinationDecision(
            self.method_id, context.t, context.seed, *hashes, explain
        )


def _hash(before: str, value: Any) -> str:
    """An array, or anything else with `tobytes`, is hashed without being spelled out."""
    data = value.tobytes() if hasattr(value, "tobytes") else _canonical(value)
    return sha256(before.encode() + data).hexdigest()[:16]


def _canonical(value: Any) -> bytes:
    return msgspec.json.encode(value, order="deterministic", enc_hook=_plain)


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value.tolist()
