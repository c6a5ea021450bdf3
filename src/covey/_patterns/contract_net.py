"""A job is announced, members bid, and the best bid wins it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import msgspec

from covey._errors import Failure, UsageError, require_number, require_seconds
from covey._patterns.common import active, expertise, require_member
from covey._runtime import Context, Member, Response, tool
from covey._stored_names import stored_as

_ANNOUNCEMENT = """This job is being announced. Do not do it yet. Use the bid tool to say how well \
you could do it, from 0 (not at all) to 1."""


@tool(pure=True, ends_turn=True)
async def bid(confidence: Annotated[float, msgspec.Meta(ge=0, le=1)]) -> str:
    """Bid for the job. A confidence of 0 declines it."""
    return f"I bid {confidence:g}."


def _checked(member: str, offer: float) -> float:
    if not (isinstance(offer, int | float) and 0 <= offer <= 1):
        raise UsageError(f"bids.{member} must be a number from 0 to 1, but is {offer!r:.40}.")
    return offer


@stored_as("ContractNet")
@dataclasses.dataclass(kw_only=True)
class ContractNet:
    """The highest bid gets the job. If the winner is suspected or fails, the next bid does.

    A bid is from 0, which declines, to 1. A member with a model is asked for one, with its own
    tools withheld. Other members bid according to how well their capabilities match the job.

    Args:
        bids: Gives a member a fixed bid instead, or a function from the job to a bid.
        bid_timeout: Seconds for a model to bid in.
        job_timeout: Seconds for each winner, in place of `Limits.turn_timeout`.
        max_awards: The most winners that are tried.

    Raises:
        UsageError: An argument is wrong.
    """

    bids: Mapping[str, float | Callable[[str], float]] = dataclasses.field(default_factory=dict)
    bid_timeout: float = 60
    job_timeout: float | None = None
    max_awards: int = 3

    def __post_init__(self) -> None:
        require_seconds("bid_timeout", self.bid_timeout)
        require_number("max_awards", self.max_awards, least=1, whole=True)
        if self.job_timeout is not None:
            require_seconds("job_timeout", self.job_timeout)
        if not isinstance(self.bids, Mapping):
            raise UsageError("bids maps members' names to their bids.")
        for name, given in self.bids.items():
            if not callable(given):
                _checked(name, given)

    def validate(self, members: Sequence[Member]) -> None:
        """Check the pattern against its group, when the group is created.

        Args:
            members: The group's members.

        Raises:
            UsageError: A name in `bids` is not a member.
        """
        for name in self.bids:
            require_member(name, members)

    async def run(self, ctx: Context, message: str) -> Response:
        """Collect the bids, and award the job.

        Args:
            ctx: The group's context.
            message: What the group was asked.

        Returns:
            The winner's answer.

        Raises:
            Failure: Nobody bid (NO_MEMBER), or every winner failed.
        """
        members = active(ctx.members)
        offers = await ctx.gather(
            *(self._bid(ctx, m, message) for m in members), keep_failures=True
        )
        bids = {
            m.name: o for m, o in zip(members, offers, strict=True) if not isinstance(o, Failure)
        }
        ranked = sorted((name for name in bids if bids[name] > 0), key=lambda name: -bids[name])
        reasons = "".join(f"; {offer}" for offer in offers if isinstance(offer, Failure))
        failure = Failure(f"nobody bid for the job{reasons}", "NO_MEMBER")
        for winner in ranked[: self.max_awards]:
            try:
                return await ctx.ask(
                    winner, message, task="job", timeout=self.job_timeout, watch=True
                )
            except Failure as error:
                if error.code == "DENIED":  # a person's no is not for another member to overrule
                    raise
                failure = error
        raise failure

    async def _bid(self, ctx: Context, member: Member, job: str) -> float:
        if (given := self.bids.get(member.name)) is not None:
            return _checked(member.name, given(job)) if callable(given) else given
        if not member.uses_model:
            match = expertise(member, job)
            return 0.5 + 0.5 * match / (1 + match)
        answer = await ctx.ask(
            member,
            job,
            task=f"bid of {member.name}",
            timeout=self.bid_timeout,
            instructions=_ANNOUNCEMENT,
            tools=[bid],
            own_tools=False,
            output=str,
            watch=True,
        )
        if answer.action is None:
            raise Failure(f"its reply is not a bid: {answer.text:.80}", "BAD_REPLY", member.name)
        return float(answer.action.arguments["confidence"])
