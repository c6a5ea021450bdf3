"""One agent is in charge of the conversation, until it passes it on."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from covey._errors import Failure, suggest
from covey._patterns.common import active, named, require_member, roster
from covey._runtime import Context, LeavingTool, Member, Response
from covey._stored_names import stored_as

_BRIEF = """If a colleague is better placed to answer, pass the conversation to them with the \
handoff tool.
{roster}"""


@stored_as("Handoff")
@dataclasses.dataclass
class Handoff:
    """Members get a `handoff` tool. Whoever answers stays in charge for the next message.

    A group that is a member passes the tool on to its own members.

    Args:
        start: The member that gets a conversation's first message.
    """

    start: str

    def validate(self, members: Sequence[Member]) -> None:
        """Check the pattern against its group, when the group is created.

        Args:
            members: The group's members.

        Raises:
            UsageError: `start` is not a member.
        """
        require_member(self.start, members)

    async def run(self, ctx: Context, message: str) -> Response:
        """Ask the member in charge, and follow its hand-offs.

        Args:
            ctx: The group's context.
            message: What the group was asked.

        Returns:
            The answer of the member that did not hand off.

        Raises:
            Failure: A member failed, or the hand-offs go round in a circle (LOOP).
        """
        members = active(ctx.members)
        stored = named(await ctx.get_state("in_charge", "", scope="conversation"), members)
        path = [stored.name if stored else self.start]
        passes: Counter[tuple[str, ...]] = Counter()
        notes: list[Response] = []
        while True:
            colleagues = _Colleagues([member for member in members if member.name != path[-1]])
            answer = await ctx.ask(
                path[-1],
                message,
                task="reply",
                instructions=_BRIEF.format(roster=roster(colleagues.members)),
                tools=[LeavingTool(colleagues.handoff, pure=True, ends_turn=True)],
                seen=notes,
            )
            if answer.action is None or answer.action.name != "handoff":
                return answer
            path.append(colleagues.find(answer.action.arguments["to"]).name)
            passes[tuple(path[-2:])] += 1
            if passes[tuple(path[-2:])] > ctx.limits.max_repeats:
                reason = f"hand-offs are going in a loop (max_repeats): {' -> '.join(path)}"
                raise Failure(reason, "LOOP")
            why = answer.action.arguments["reason"]
            said = answer.text if why in answer.text else f"{answer.text} ({why})".strip()
            notes.append(Response(answer.agent, said))
            await ctx.set_state("in_charge", path[-1], scope="conversation")


class _Colleagues:
    def __init__(self, members: list[Member]) -> None:
        self.members = members

    def find(self, name: str) -> Member:
        if found := named(name, self.members):
            return found
        hint = suggest(name, (member.name for member in self.members))
        raise Failure(f'no colleague "{name}". {hint}', "UNKNOWN_MEMBER")

    async def handoff(self, to: str, reason: str = "") -> str:
        """Pass the conversation to a colleague, who answers instead of you."""
        return f"Passing this to {self.find(to).name}. {reason}".strip()
