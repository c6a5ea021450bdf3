"""Members vote, and the votes are counted."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from covey._errors import (
    Failure,
    UsageError,
    require_choice,
    require_flags,
    require_names,
    require_number,
    require_seconds,
)
from covey._patterns.common import active, apply_rules, expertise, require_member
from covey._runtime import AnyTool, Context, Member, Response, tool
from covey._stored_names import stored_as

TieBreaker = Literal["no_decision", "first_vote", "random", "specific_agent"]


class _Vote(NamedTuple):
    at: tuple[float, int]
    voter: Member
    option: str


@stored_as("Voting")
@dataclasses.dataclass
class Voting:
    """All active members are asked at once, and the option with the most weight is the answer.

    Args:
        quorum: The fewest valid votes.
        options: What may be voted for. Without them, equal answers count together.
        voting_timeout: Seconds to vote in.
        tie_breaker: "no_decision", "first_vote", "random" or "specific_agent".
        tie_breaker_agent: Whose vote breaks a tie, under "specific_agent".
        weight_by_expertise: A vote weighs 1 plus how well the voter's capabilities match.
        voting_rules: The keyword options, as one table.

    Raises:
        UsageError: An argument is wrong.

    Examples:
        >>> pattern = Voting(2, options=["refund", "refuse"], tie_breaker="first_vote")
    """

    quorum: int
    _: dataclasses.KW_ONLY
    options: Sequence[str] = ()
    voting_timeout: float | None = None
    tie_breaker: TieBreaker = "no_decision"
    tie_breaker_agent: str | None = None
    weight_by_expertise: bool = False
    voting_rules: dataclasses.InitVar[Mapping[str, Any] | None] = None

    def __post_init__(self, voting_rules: Mapping[str, Any] | None) -> None:
        apply_rules(self, "voting_rules", voting_rules)
        given: Any = self.tie_breaker
        if isinstance(given, Mapping) and list(given) == ["specific_agent"]:
            self.tie_breaker, self.tie_breaker_agent = "specific_agent", given["specific_agent"]
        require_flags(self, "weight_by_expertise")
        require_number("quorum", self.quorum, least=1, whole=True)
        require_choice("tie_breaker", self.tie_breaker, get_args(TieBreaker))
        if (self.tie_breaker == "specific_agent") != bool(self.tie_breaker_agent):
            raise UsageError('tie_breaker = "specific_agent" and tie_breaker_agent go together.')
        if self.voting_timeout is not None:
            require_seconds("voting_timeout", self.voting_timeout)
        self.options = require_names("options", self.options)
        if len({_plain(option) for option in self.options} - {""}) < len(self.options):
            raise UsageError("options must differ in more than letter case and punctuation.")

    def validate(self, members: Sequence[Member]) -> None:
        """Check the pattern against its group, when the group is created.

        Args:
            members: The group's members.

        Raises:
            UsageError: `tie_breaker_agent` is not a member.
        """
        if self.tie_breaker_agent:
            require_member(self.tie_breaker_agent, members)

    async def run(self, ctx: Context, message: str) -> str:
        """Hold the vote.

        Args:
            ctx: The group's context.
            message: What the group was asked.

        Returns:
            The option that won.

        Raises:
            Failure: NO_QUORUM, or TIE under "no_decision".
        """
        voters = active(ctx.members)
        if len(voters) < self.quorum:
            reason = f"the quorum is {self.quorum}, but only {len(voters)} members can vote"
            raise Failure(reason, "NO_QUORUM")
        arrivals = itertools.count()
        ballots = (self._vote(ctx, each, message, tuple(self.options), arrivals) for each in voters)
        outcomes = await ctx.gather(*ballots, keep_failures=True)
        votes = sorted((o for o in outcomes if isinstance(o, _Vote)), key=lambda vote: vote.at)
        if len(votes) < self.quorum:
            missing = "; ".join(str(o) for o in outcomes if isinstance(o, Failure))
            raise Failure(
                f"no quorum: {len(votes)} of {self.quorum} votes ({missing})", "NO_QUORUM"
            )

        spelling: dict[str, str] = {}
        weights: dict[str, float] = {}
        for vote in votes:
            option = spelling.setdefault(_plain(vote.option), vote.option)
            bonus = expertise(vote.voter, message) if self.weight_by_expertise else 0
            weights[option] = round(weights.get(option, 0) + 1 + bonus, 6)
        most = max(weights.values())
        tied = [option for option, weight in weights.items() if weight == most]
        return tied[0] if len(tied) == 1 else await self._break_tie(ctx, message, tied, votes)

    async def _vote(
        self,
        ctx: Context,
        voter: Member,
        message: str,
        options: tuple[str, ...],
        arrivals: Iterator[int],
    ) -> _Vote:
        how = f"Vote for one of: {', '.join(options)}." if options else "Vote in a few words."
        timeout, opened = self.voting_timeout, ctx.now()
        for reminder in ("", " Your last reply was not a vote."):
            answer = await ctx.ask(
                voter,
                message,
                task=f"vote of {voter.name}",
                timeout=timeout,
                instructions=f"{how} Use the vote tool.{reminder}",
                tools=[_ballot(options)],
            )
            now = ctx.now()
            if option := _read_vote(answer, options):
                # Two votes can come within one tick of the clock.
                return _Vote((now, ctx.decide(lambda: next(arrivals))), voter, option)
            if timeout is not None and (timeout := timeout - (now - opened)) <= 0:
                break
        raise Failure(f"its reply is not a vote: {answer.text:.80}", "BAD_REPLY", voter.name)

    async def _break_tie(
        self, ctx: Context, message: str, tied: list[str], votes: list[_Vote]
    ) -> str:
        if self.tie_breaker == "first_vote":
            return tied[0]
        if self.tie_breaker == "random":
            return ctx.choice(tied)
        if self.tie_breaker == "no_decision":
            raise Failure(f"the vote is tied between {' and '.join(tied)}", "TIE")
        own = [_plain(vote.option) for vote in votes if vote.voter.name == self.tie_breaker_agent]
        for option in tied:
            if _plain(option) in own:
                return option
        judge = next(member for member in ctx.members if member.name == self.tie_breaker_agent)
        return (await self._vote(ctx, judge, message, tuple(tied), itertools.count())).option


@functools.lru_cache(maxsize=64)
def _ballot(options: tuple[str, ...]) -> AnyTool:
    async def vote(option: str, reason: str = "") -> str:
        """Cast your vote."""
        return f"{option}: {reason}" if reason else option

    if options:
        vote.__annotations__["option"] = Literal[options]
    return tool(vote, pure=True, ends_turn=True)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" .!*\"'`")


def _read_vote(answer: Response, options: Sequence[str]) -> str | None:
    """Only a reply that opens with an option, set apart, counts: "I do not approve" does not."""
    voted = answer.action is not None and answer.action.name == "vote"
    text = str(answer.action.arguments["option"]) if answer.action and voted else answer.text
    if not options:
        return text.strip() if _plain(text) else None
    opening = re.split(r"[.,:;!](?:\s|$)|\s[-(\u2013\u2014]|\n", text.strip(), maxsplit=1)[0]
    for candidate in (text, opening):
        for option in options:
            if _plain(option) == _plain(candidate):
                return option
    return None
