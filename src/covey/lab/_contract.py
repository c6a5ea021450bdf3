"""What a coordination method is. Nothing here knows of the lab, so another domain can use it."""

import inspect
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol, cast

import msgspec

from covey._errors import UsageError, require_choice

Actions = Mapping[str, Mapping[str, Any]]


class CoordinationMethod:
    """A way to coordinate a fleet. Subclass it and write `propose_actions`."""

    method_id = ""
    submission_shape = "action"
    # The router that drives the agents whose action is a job. The factory sets it.
    router_for_jobs: Any = None

    def reset(self, seed: int, policy: Any, scale_config: Mapping[str, Any]) -> None:
        """Prepare for an episode.

        Args:
            seed: The episode's seed.
            policy: What `load_policy` gave.
            scale_config: The scale's settings, its `domain_id`, and the floor's `trays`.
        """

    def propose_actions(self, obs: Mapping[str, Any], infos: Mapping[str, Any], t: int) -> Actions:
        """Decide one step.

        Args:
            obs: Each agent's observation, by name.
            infos: What became of each agent's last action.
            t: The step, from 0.

        Returns:
            An action for each agent. One that is left out does nothing.

        Raises:
            UsageError: The subclass defines neither this nor `step`.
        """
        raise UsageError(f"{type(self).__name__} must define propose_actions(obs, infos, t).")

    def step(self, context: "KernelContext") -> tuple[Actions, "CoordinationDecision | None"]:
        """What the runner calls. Override it to read the whole context, or to log a decision.

        Args:
            context: All that may be read in this step.

        Returns:
            The actions, and a decision to log with them or None.
        """
        return self.propose_actions(context.obs, context.infos, context.t), None

    def on_step_result(self, step_outputs: Mapping[str, Any]) -> None:
        """Hear how a step went.

        Args:
            step_outputs: By agent, whether its action was `accepted`, and the `reason_code`.
        """

    def get_learning_metadata(self) -> dict[str, Any] | None:
        """Say what has been learnt. It is stored in the results, under `coordination.learning`.

        Returns:
            `enabled`, `checkpoint_sha`, `update_count` and any more, as of the latest episode.
            None for a method that does not learn, or that has not played yet.
        """
        return None

    def combine_submissions(
        self,
        submissions: Mapping[str, Mapping[str, Any]],
        obs: Mapping[str, Any],
        infos: Mapping[str, Any],
        t: int,
    ) -> Actions:
        """Make one joint action from what the agents submit, by `submission_shape`.

        action: the action itself. bid: `item`, `cost` and `action`; the lowest bid for each item
        acts. vote: `vote` and `action`; those who vote with a majority of all agents act. A
        submission that neither bids nor votes is an action that needs no one's consent.

        Args:
            submissions: By agent, for those that submitted.
            obs: Each agent's observation.
            infos: What became of each agent's last action.
            t: The step.

        Returns:
            An action for every agent.

        Raises:
            UsageError: The shape is unknown, or a bid or a vote lacks a field.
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
    """All that a method may read in one step.

    By agent, `view_snapshots` has its replica as an array, and `replicas` as an object with a
    `snapshot()`. A kernel's allocator and scheduler sit at the hub, so in their context every
    agent's entries are what the hub has heard.
    """

    obs: Mapping[str, Any]
    infos: Mapping[str, Any]
    t: int
    policy: Any = None
    scale_config: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    global_log: Any = None
    view_snapshots: Mapping[str, Any] | None = None
    replicas: Mapping[str, Any] | None = None
    _rng: random.Random | None = field(default=None, init=False, repr=False)

    @property
    def rng(self) -> random.Random:
        """For breaking ties. It depends on the seed and the step alone."""
        self._rng = self._rng or random.Random(f"{self.seed}/{self.t}")
        return self._rng


def seen_as(context: KernelContext, **known: Any) -> KernelContext:
    """The same step, and the same `rng`, with the fields that another node knows otherwise."""
    other = object.__new__(KernelContext)  # several times quicker than `copy.copy`
    vars(other).update(vars(context), **known)
    return other


class Decision(NamedTuple):
    """What one part of a kernel decided, and a few figures that say why."""

    value: Any
    explain: Mapping[str, Any] = {}


class AllocationDecision(Decision):
    """Who owns which work.

    For the built-in schedulers, `value` is a list of trays for each agent: a dict by agent name,
    or a row for every agent in order. A tray is its name or its number, and -1 is none.
    """

    __slots__ = ()


class ScheduleDecision(Decision):
    """What each agent does next.

    For the built-in routers, `value` is one tray for each agent: a dict by agent name, or a list
    in the agents' order. It is sent to the agents over the network.
    """

    __slots__ = ()


class RouteDecision(Decision):
    """The step's actions. `value` maps each agent's name to its action."""

    __slots__ = ()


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
        """Decide who owns which work.

        Args:
            context: The step, as the hub knows it.

        Returns:
            An `AllocationDecision`.
        """


class Scheduler(Protocol):
    def schedule(self, context: KernelContext, allocation: Decision) -> Decision:
        """Decide what each agent does next.

        Args:
            context: The step, as the hub knows it.
            allocation: What the allocator decided.

        Returns:
            A `ScheduleDecision`.
        """


class Router(Protocol):
    def route(self, context: KernelContext, schedule: Decision) -> Decision:
        """Decide the actions that carry the schedule out.

        Args:
            context: The step, as the agents know it.
            schedule: The schedule, as it has reached them.

        Returns:
            A `RouteDecision`.
        """


class PlannerLink(Protocol):
    """Observations that also have these put a network between a kernel's planner and its agents."""

    def at_planner(self, context: KernelContext) -> KernelContext:
        """The step as the planner's node knows it."""

    def send_orders(self, schedule: Decision) -> Decision:
        """The schedule as it reaches the agents."""


def compose_kernel(
    allocator: Allocator, scheduler: Scheduler, router: Router, method_id: str
) -> CoordinationMethod:
    """Make a method that runs three parts in turn, and logs a hash of what each decided.

    The allocator and the scheduler sit at the hub: they know what the network has brought there,
    and the schedule travels over it. The router is with the agents. A part that has a `reset` is
    reset with the method.

    Args:
        allocator: Has `allocate(context)`, which returns an `AllocationDecision`.
        scheduler: Has `schedule(context, allocation)`, which returns a `ScheduleDecision`.
        router: Has `route(context, schedule)`, which returns a `RouteDecision`.
        method_id: The method's name in results.

    Returns:
        The method, for `run_benchmark` or a study.

    Raises:
        UsageError: A part lacks its method.

    Example:
        >>> from covey.lab import AuctionAllocator, EDFScheduler, PIBTRouter
        >>> compose_kernel(AuctionAllocator(), EDFScheduler(), PIBTRouter(), "mine").method_id
        'mine'
    """
    for part, verb in ((allocator, "allocate"), (scheduler, "schedule"), (router, "route")):
        if isinstance(part, type) and inspect.isfunction(inspect.getattr_static(part, verb, None)):
            raise UsageError(f"{method_id}: give a part, {part.__name__}(), and not its class.")
        if not hasattr(part, verb):
            raise UsageError(f"{method_id}: {type(part).__name__} has no {verb}() method.")
    return Kernel(allocator, scheduler, router, method_id)


class Kernel(CoordinationMethod):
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
        link = cast(PlannerLink, context.obs) if hasattr(context.obs, "send_orders") else None
        known = link.at_planner(context) if link is not None else context
        allocation = _decided(self.allocator.allocate(known), "allocate")
        allocation_hash = _hash(state_hash, allocation.value)
        schedule = _decided(self.scheduler.schedule(known, allocation), "schedule")
        schedule_hash = _hash(allocation_hash, schedule.value)
        if link is not None:
            schedule = link.send_orders(schedule)
            # Made from the planner's, so that the router draws on from where its `rng` stands.
            own = {"view_snapshots": context.view_snapshots, "replicas": context.replicas}
            context = seen_as(known, obs=context.obs, infos=context.infos, **own)
        route = _decided(self.router.route(context, schedule), "route")
        hashes = (state_hash, allocation_hash, schedule_hash, _hash(schedule_hash, route.value))
        explain = {
            "allocation": allocation.explain,
            "schedule": schedule.explain,
            "route": route.explain,
        }
        return route.value, CoordinationDecision(
            self.method_id, context.t, context.seed, *hashes, explain
        )


def _decided(decision: Any, verb: str) -> Any:
    if not hasattr(decision, "explain"):
        raise UsageError(f"{verb}() must return a Decision, not {type(decision).__name__}.")
    return decision


def _hash(before: str, value: Any) -> str:
    """An array, or anything else with `tobytes`, is hashed without being spelled out."""
    data = value.tobytes() if hasattr(value, "tobytes") else _canonical(value)
    return blake2b(before.encode() + data, digest_size=8).hexdigest()


def _canonical(value: Any) -> bytes:
    return msgspec.json.encode(value, order="deterministic", enc_hook=_plain)


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value.tolist()
