"""A leader delegates, and makes one answer of the results."""

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

from covey._errors import Failure, UsageError, require_choice, require_number, suggest
from covey._patterns.common import active, apply_rules, expertise, named, require_member, roster
from covey._runtime import Context, Member, Response, tool
from covey._stored_names import stored_as

Strategy = Literal["capability", "round_robin", "least_busy", "random"]
Fallback = Literal["handle_self", "queue", "fail"]

_Task = Annotated[str, "What to do, with every detail that is needed."]
_Who = Annotated[str | None, "Who should do it. Left out, the best suited member does."]

_BRIEF = """You lead a team. Give its members work with the delegate tool; make several calls in \
one reply for work that can be done at once. Then write one answer from their results.
Your team:
{roster}"""


@stored_as("Supervisor")
@dataclasses.dataclass
class Supervisor:
    """The leader gets a `delegate` tool, and its own reply is the answer.

    The task of a member that is suspected goes to another who is suited to it and has its tools.

    Args:
        leader: The member that delegates.
        max_delegations_per_agent: The most tasks that one member works on at once.
        delegation_strategy: Who gets a task: "capability", under which the leader may also name
            someone, "round_robin", "least_busy" or "random".
        fallback_behavior: When nobody can take a task: "handle_self", "queue" or "fail".
        delegation_rules: The three options above, as one table.

    Raises:
        UsageError: An argument is wrong.

    Examples:
        >>> pattern = Supervisor("lead", delegation_strategy="least_busy")
    """

    leader: str
    _: dataclasses.KW_ONLY
    max_delegations_per_agent: int = 3
    delegation_strategy: Strategy = "capability"
    fallback_behavior: Fallback = "handle_self"
    delegation_rules: dataclasses.InitVar[Mapping[str, Any] | None] = None

    def __post_init__(self, delegation_rules: Mapping[str, Any] | None) -> None:
        apply_rules(self, "delegation_rules", delegation_rules)
        cap = self.max_delegations_per_agent
        require_number("max_delegations_per_agent", cap, least=1, whole=True)
        require_choice("delegation_strategy", self.delegation_strategy, get_args(Strategy))
        require_choice("fallback_behavior", self.fallback_behavior, get_args(Fallback))

    def validate(self, members: Sequence[Member]) -> None:
        """Check the pattern against its group, when the group is created.

        Args:
            members: The group's members.

        Raises:
            UsageError: The leader is not a member, or is remote.
        """
        require_member(self.leader, members)
        if any(m.name == self.leader and m.is_remote for m in members):
            raise UsageError(f'the leader "{self.leader}" is remote, so it could not delegate.')

    async def run(self, ctx: Context, message: str) -> Response:
        """Ask the leader, and carry out its delegations.

        Args:
            ctx: The group's context.
            message: What the group was asked.

        Returns:
            The leader's last reply.

        Raises:
            Failure: The leader failed, or nobody could take a task under "fail".
        """
        workers = [member for member in ctx.members if member.name != self.leader]
        dispatcher = _Dispatcher(
            self, workers, any(m.uses_model for m in ctx.members if m.name == self.leader)
        )
        by_name = self.delegation_strategy == "capability"
        delegate = tool(
            dispatcher.delegate if by_name else dispatcher.assign, name="delegate", pure=True
        )
        brief = _BRIEF.format(roster=roster(active(dispatcher.workers)))
        return await ctx.ask(self.leader, message, instructions=brief, tools=[delegate])


class _Dispatcher:
    """Hands out one message's tasks."""

    def __init__(self, rules: Supervisor, workers: list[Member], by_model: bool) -> None:
        self.rules = rules
        self.workers = workers
        self.by_model = by_model
        self.busy: Counter[str] = Counter()
        self.given: Counter[str] = Counter()
        self.freed = asyncio.Event()

    async def assign(self, ctx: Context, task: _Task) -> str:
        """Give a task to your team, and get its result."""
        return await self.delegate(ctx, task)

    async def delegate(self, ctx: Context, task: _Task, member: _Who = None) -> str:
        """Give a task to a member of your team, and get its result."""
        able = await self._able(ctx, task, member)
        gone: list[Member] = []
        while True:
            try:
                return await self._give(ctx, task, able, member)
            except Failure as failure:
                lost = named(failure.agent or "", self.workers)
                if failure.code != "SUSPECTED" or lost is None or lost in gone:
                    raise
                gone.append(lost)
                suited = await self._able(ctx, task, None)
                able = [
                    worker
                    for worker in dict.fromkeys([*suited, *_sharing_a_skill(gone[0], self.workers)])
                    if worker not in gone and worker.tool_names >= gone[0].tool_names
                ]
                if not able:
                    raise

    async def _give(self, ctx: Context, task: str, able: list[Member], member: str | None) -> str:
        if able and self.rules.fallback_behavior == "queue":
            while self._pick(able) is None:
                self.freed.clear()
                await self.freed.wait()
        # Who is busy depends on timing, so the choice is recorded.
        name = ctx.decide(lambda: self._pick(able))
        if name is None:
            reason = "everyone suited to it is busy" if able else "no active member is suited to it"
            if self.rules.fallback_behavior == "fail":
                ctx.abort(f"nobody could take a task, as {reason}: {task:.80}", code="NO_MEMBER")
            if self.rules.fallback_behavior == "queue":
                raise Failure(f"The task cannot be queued, as {reason}.", "UNKNOWN_MEMBER")
            return f"Not delegated, as {reason}. Do this task yourself."
        self.busy[name] += 1
        self.given[name] += 1
        # A task that is repeated is still one task, whoever the strategy gives it to this time.
        known_as = " ".join(f"{name if member else ''}: {task}".casefold().split())
        try:
            return (await ctx.ask(name, task, task=known_as if self.by_model else None)).text
        finally:
            self.busy[name] -= 1
            self.freed.set()

    async def _able(self, ctx: Context, task: str, member: str | None) -> list[Member]:
        """Who could take the task, the strategy's first choice first."""
        if member:
            if found := named(member, self.workers):
                return active([found])
            names = (worker.name for worker in active(self.workers))
            raise Failure(f'no member "{member}". {suggest(member, names)}', "UNKNOWN_MEMBER")
        workers = active(self.workers)
        strategy = self.rules.delegation_strategy
        if strategy == "capability":
            ranked = sorted(workers, key=lambda worker: -expertise(worker, task))
            suited = [worker for worker in ranked if expertise(worker, task)]
            return suited or [w for w in workers if not (w.capabilities or w.domain)]
        if strategy == "random":
            return sorted(workers, key=lambda _: ctx.random())
        if strategy == "round_robin" and workers:
            first = (await ctx.update_state("delegations", lambda n: n + 1, 0) - 1) % len(workers)
            return workers[first:] + workers[:first]
        return workers

    def _pick(self, able: list[Member]) -> str | None:
        free = [m.name for m in able if self.busy[m.name] < self.rules.max_delegations_per_agent]
        if self.rules.delegation_strategy == "least_busy":
            free.sort(key=lambda name: (self.busy[name], self.given[name]))
        return free[0] if free else None


def _sharing_a_skill(member: Member, workers: Sequence[Member]) -> list[Member]:
    skills = {*member.capabilities, member.domain} - {None}
    return [w for w in active(workers) if skills & {*w.capabilities, w.domain}]
