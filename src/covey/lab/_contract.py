"""The interfaces of a coordination method and of a kernel's parts, without the engine."""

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
    """The base class of coordination methods. Subclass it and write `propose_actions`.

    Examples:
        >>> class Wait(CoordinationMethod):
        ...     def propose_actions(self, obs, infos, t):
        ...         return {agent: {"action_type": "NOOP"} for agent in obs}
    """

    method_id = ""
    submission_shape = "action"
    # The router for {"job": tray} actions. `make_coordination_method` sets it.
    router_for_jobs: Any = None

    def reset(self, seed: int, policy: Any, scale_config: Mapping[str, Any]) -> None:
        """Prepare for an episode.

        Args:
            seed: The episode's seed.
            policy: The lab's data files, from `load_policy`.
            scale_config: The scale's settings, its `domain_id`, and the floor's `trays`.
        """

    def propose_actions(self, obs: Mapping[str, Any], infos: Mapping[str, Any], t: int) -> Actions:
        """Choose the agents' actions for one step.

        Args:
            obs: Each agent's observation, by name.
            infos: The outcome of each agent's last action.
            t: The step, from 0.

        Returns:
            An action for each agent. One that is left out does nothing.

        Raises:
            UsageError: The subclass defines neither this nor `step`.
        """
        raise UsageError(f"{type(self).__name__} must define propose_actions(obs, infos, t).")

    def step(self, context: "KernelContext") -> tuple[Actions, "CoordinationDecision | None"]:
        """Choose one step's actions. Override it to read the whole context, or to log a decision.

        The lab calls this in every step. By default it calls `propose_actions`.

        Args:
            context: Everything that the method may read in this step.

        Returns:
            The actions, and a decision to log with them or None.
        """
        return self.propose_actions(context.obs, context.infos, context.t), None

    def on_step_result(self, step_outputs: Mapping[str, Any]) -> None:
        """Receive the outcome of a step. By default it does nothing.

        Args:
            step_outputs: By agent, whether its action was `accepted`, and the `reason_code`.
        """

    def get_learning_metadata(self) -> dict[str, Any] | None:
        """Describe what the method has learnt. Results store it as `coordination.learning`.

        Returns:
            `enabled`, `checkpoint_sha`, `update_count` and any other keys, for the last episode.
            None if the method does not learn, or has not run yet.
        """
        return None

    def combine_submissions(
        self,
        submissions: Mapping[str, Mapping[str, Any]],
        obs: Mapping[str, Any],
        infos: Mapping[str, Any],
        t: int,
    ) -> Actions:
        """Combine the agents' submissions into one action for each agent.

        The rule depends on `submission_shape`:

        - "action": a submission is an action, and every agent acts.
        - "bid": it has `item`, `cost` and `action`. The lowest bidder for each item acts.
        - "vote": it has `vote` and `action`. Agents act if a majority of all agents voted alike.

        A submission with no `item` or `vote` is taken as a plain action.

        Args:
            submissions: By agent, for those that submitted.
            obs: Each agent's observation.
            infos: The outcome of each agent's last action.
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
            raise UsageError(f"A submitted {shape} lacks the key {error}. Add it.") from None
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
    """Everything that a method may read in one step.

    A kernel's allocator and scheduler run at the hub. In their context, every agent's entry holds
    what the hub has received over the network, which may be out of date.

    Attributes:
        obs: Each agent's observation, by name.
        infos: The outcome of each agent's last action, by name.
        t: The step, from 0.
        policy: The lab's data files, from `load_policy`.
        scale_config: The scale's settings, and a description of the floor and its `trays`.
        seed: The episode's seed.
        global_log: Each site's log of facts. Reading its `events()` makes a method all-seeing.
        view_snapshots: By agent, its replica of the trays' state, as an array.
        replicas: By agent, its replica as an object with a `snapshot()` method.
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
        """A random generator that depends only on the seed and the step."""
        self._rng = self._rng or random.Random(f"{self.seed}/{self.t}")
        return self._rng


def with_view(context: KernelContext, **known: Any) -> KernelContext:
    """Copy the context, with some fields replaced by another node's view. `rng` is shared."""
    other = object.__new__(KernelContext)  # several times quicker than `copy.copy`
    vars(other).update(vars(context), **known)
    return other


class Decision(NamedTuple):
    """The output of one part of a kernel: a `value`, and figures that `explain` it in the log."""

    value: Any
    explain: Mapping[str, Any] = {}


class AllocationDecision(Decision):
    """An allocator's output: the jobs that each agent owns.

    For the built-in schedulers, `value` is a list of trays for each agent: a dict by agent name,
    or a row for every agent in order. A tray is its name or its number, and -1 is none.
    """

    __slots__ = ()


class ScheduleDecision(Decision):
    """A scheduler's output: the tray that each agent goes to next.

    For the built-in routers, `value` is one tray for each agent: a dict by agent name, or a list
    in the agents' order. It is sent to the agents over the network.
    """

    __slots__ = ()


class RouteDecision(Decision):
    """A router's output. `value` maps each agent's name to its action."""

    __slots__ = ()


class CoordinationDecision(msgspec.Struct, frozen=True, tag_field="type", tag="COORD_DECISION"):
    """A kernel's log entry for one step, with a hash of what each part decided.

    Each hash includes the one before it. When two runs differ, the first hash that differs shows
    which part caused it.
    """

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
        """Decide which agent owns which jobs.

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
    """The network between a kernel's planner and its agents. Observations implement it."""

    def at_planner(self, context: KernelContext) -> KernelContext:
        """Return the context as the planner's node knows it."""

    def send_orders(self, schedule: Decision) -> Decision:
        """Send the schedule, and return it as the agents have received it."""


def compose_kernel(
    allocator: Allocator, scheduler: Scheduler, router: Router, method_id: str
) -> CoordinationMethod:
    """Make a method that runs three parts in turn, and logs a hash of what each decided.

    The allocator and the scheduler run at the hub. They see only what has arrived there over the
    network, and the schedule travels back over it. The router sees the agents directly. A part
    that has a `reset` method is reset before each episode.

    Args:
        allocator: Has `allocate(context)`, which returns an `AllocationDecision`.
        scheduler: Has `schedule(context, allocation)`, which returns a `ScheduleDecision`.
        router: Has `route(context, schedule)`, which returns a `RouteDecision`.
        method_id: The method's name in results.

    Returns:
        The method, for `run_benchmark` or a study.

    Raises:
        UsageError: A part lacks its method.

    Examples:
        >>> from covey.lab import AuctionAllocator, EDFScheduler, PIBTRouter
        >>> compose_kernel(AuctionAllocator(), EDFScheduler(), PIBTRouter(), "mine").method_id
        'mine'
    """
    for part, verb in ((allocator, "allocate"), (scheduler, "schedule"), (router, "route")):
        if isinstance(part, type) and inspect.isfunction(inspect.getattr_static(part, verb, None)):
            raise UsageError(
                f"{method_id}: pass an instance, {part.__name__}(), and not its class."
            )
        if not hasattr(part, verb):
            raise UsageError(f"{method_id}: {type(part).__name__} has no {verb}() method.")
    return Kernel(allocator, scheduler, router, method_id)


class Kernel(CoordinationMethod):
    """A method made of an allocator, a scheduler and a router. See `compose_kernel`."""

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
            # Copied from the planner's context, so that the router continues the same `rng`.
            own = {"view_snapshots": context.view_snapshots, "replicas": context.replicas}
            context = with_view(known, obs=context.obs, infos=context.infos, **own)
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
    """Hash `value` together with the previous hash. Arrays are hashed by their bytes, for speed."""
    data = value.tobytes() if hasattr(value, "tobytes") else _canonical(value)
    return blake2b(before.encode() + data, digest_size=8).hexdigest()


def _canonical(value: Any) -> bytes:
    return msgspec.json.encode(value, order="deterministic", enc_hook=as_json_value)


def as_json_value(value: Any) -> Any:
    """A msgspec `enc_hook` for what users' methods return: NumPy values, and any mapping."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UsageError(
        f"A method returned a value of type {type(value).__name__}, which cannot be logged. "
        "Use numbers, text, lists, dicts or arrays."
    )
