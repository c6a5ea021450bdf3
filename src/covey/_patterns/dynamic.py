"""Each message goes to whoever it addresses, or whoever a selector picks."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from covey._errors import Failure, UsageError
from covey._patterns.common import active, combined, named, require_member
from covey._patterns.selectors import BySupervisor, Selector, make_selector
from covey._runtime import Context, Member, Response
from covey._stored_names import stored_as


@stored_as("Dynamic")
@dataclasses.dataclass
class Dynamic:
    """A selector picks who answers, unless the message has `@all`, `@name` or a leading `name:`.

    Args:
        selector: "capability", "random", "load_balancing", "supervisor", or an async function of
            `(ctx, message, members)` that returns names.
        selector_config: The settings of a named selector, such as `count`.
        fallback: The member that is asked if the selector picks nobody.

    Raises:
        UsageError: An argument is wrong.
    """

    selector: str | Selector = "capability"
    _: dataclasses.KW_ONLY
    selector_config: Mapping[str, Any] | None = None
    fallback: str | None = None

    def __post_init__(self) -> None:
        self._select = make_selector(self.selector, self.selector_config or {})

    def validate(self, members: Sequence[Member]) -> None:
        """Check the pattern against its group, when the group is created.

        Args:
            members: The group's members.

        Raises:
            UsageError: `fallback` is not a member, or "supervisor" finds none with that role.
        """
        if self.fallback:
            require_member(self.fallback, members)
        if isinstance(self._select, BySupervisor) and all(m.role != "supervisor" for m in members):
            raise UsageError('the "supervisor" selector needs a member with role = "supervisor".')

    async def run(self, ctx: Context, message: str) -> Response | str:
        """Ask the members that are addressed or picked.

        Args:
            ctx: The group's context.
            message: What the group was asked.

        Returns:
            Their answer, or all of theirs.

        Raises:
            Failure: Nobody was picked (NO_MEMBER), or all who were picked failed.
        """
        chosen = _addressed(message, ctx.members) or await self._selected(ctx, message)
        asks = (ctx.ask(name, message) for name in chosen)
        return combined(await ctx.gather(*asks, keep_failures=True))

    async def _selected(self, ctx: Context, message: str) -> list[str]:
        members = active(ctx.members)
        if not members:
            raise Failure("no member is active", "NO_MEMBER")
        picked = await self._select(ctx, message, members)
        names = [picked] if isinstance(picked, str) else list(picked or ())
        if not all(isinstance(name, str) for name in names):
            raise UsageError(
                f"a selector returns members' names, but this one gave {picked!r:.80}."
            )
        if not names and not self.fallback:
            raise Failure(
                "the selector picked nobody for this message. Address a member with @name, or "
                'give the pattern a fallback = "name".',
                "NO_MEMBER",
            )
        spelled = (found.name if (found := named(name, members)) else name for name in names)
        return list(dict.fromkeys(spelled)) or [self.fallback or ""]


def _addressed(message: str, members: Sequence[Member]) -> list[str]:
    if "@" not in message and ":" not in message:
        return []
    by_folded = {member.name.casefold(): member.name for member in members}
    # The longest first, so that "@ann lee" is not taken for "@ann".
    names = "|".join(map(re.escape, sorted([*by_folded, "all"], key=len, reverse=True)))
    text = message.casefold()
    mentioned = re.findall(rf"(?<![\w@/])@({names})(?![\w@]|[-.]\w)", text)
    if "all" in mentioned:
        return [member.name for member in active(members)]
    opening = re.findall(rf"\A\s*({names}):(?!//)", text)
    return list(dict.fromkeys(by_folded[n] for n in (*opening, *mentioned) if n in by_folded))
