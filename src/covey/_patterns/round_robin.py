"""Members take turns."""

import dataclasses

from covey._errors import Failure, require_flags, require_number
from covey._runtime import Context, Member, Response
from covey._stored_names import stored_as

_UNAVAILABLE = ("SUSPECTED", "CIRCUIT_BREAKER_OPEN")


@stored_as("RoundRobin")
@dataclasses.dataclass
class RoundRobin:
    """Members reply in rotation, and the next message goes on from the next member.

    Args:
        turns: Replies to each message. Each member sees those before its own.
        skip_unavailable: Pass over a member that is inactive or cannot be reached. Without this,
            its turn fails.
        current_index: Where the rotation first starts.

    Raises:
        UsageError: An argument is wrong.
    """

    turns: int = 1
    _: dataclasses.KW_ONLY
    skip_unavailable: bool = True
    current_index: int = 0

    def __post_init__(self) -> None:
        require_flags(self, "skip_unavailable")
        require_number("turns", self.turns, least=1, whole=True)
        require_number("current_index", self.current_index, whole=True)

    async def run(self, ctx: Context, message: str) -> Response:
        """Ask the members whose turn it is.

        Args:
            ctx: The group's context.
            message: What the group was asked.

        Returns:
            The last reply.

        Raises:
            Failure: A member failed, or none is active (NO_MEMBER).
        """
        members = ctx.members
        seats = [
            n for n, member in enumerate(members) if member.active or not self.skip_unavailable
        ]
        if not seats:
            raise Failure("no member is active", "NO_MEMBER")

        def after_these_turns(index: int) -> int:
            first = sum(seat < index % len(members) for seat in seats)
            return (seats[(first + self.turns - 1) % len(seats)] + 1) % len(members)

        # All the turns are booked at once, so that runs in other processes take the ones after.
        following = await ctx.update_state("current_index", after_these_turns, self.current_index)
        position = sum(seat < following for seat in seats) - self.turns
        rotation = [members[seat] for seat in seats]
        replies: list[Response] = []
        while len(replies) < self.turns:
            position += await self._take_turn(ctx, message, rotation, position, replies)
        return replies[-1]

    async def _take_turn(
        self,
        ctx: Context,
        message: str,
        rotation: list[Member],
        position: int,
        replies: list[Response],
    ) -> int:
        """Add one reply, and return how many members it took."""
        tried = 0
        while True:
            member = rotation[(position + tried) % len(rotation)]
            tried += 1
            try:
                replies.append(await ctx.ask(member, message, seen=replies))
            except Failure as failure:
                passable = self.skip_unavailable and failure.code in _UNAVAILABLE
                if not passable or tried == len(rotation):
                    raise
            else:
                return tried
