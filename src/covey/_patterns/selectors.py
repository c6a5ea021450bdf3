"""The ways in which `Dynamic` picks who answers."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec

from covey._errors import Failure, UsageError, require_choice, require_number, suggest
from covey._patterns.common import expertise, named, roster, words
from covey._runtime import Context, Member, is_async, tool


class Selector(Protocol):
    async def __call__(
        self, ctx: Context, message: str, members: Sequence[Member], /
    ) -> str | Sequence[str] | None:
        """Choose who answers.

        Args:
            ctx: The pattern's context.
            message: What is to be answered.
            members: The active members.

        Returns:
            The name or names of those who should answer, or `None` for nobody.
        """


@dataclasses.dataclass
class AtRandom:
    count: int = 1

    async def __call__(self, ctx: Context, message: str, members: Sequence[Member]) -> list[str]:
        return sorted((member.name for member in members), key=lambda _: ctx.random())[: self.count]


@dataclasses.dataclass
class LeastRecentlyUsed:
    count: int = 1

    async def __call__(self, ctx: Context, message: str, members: Sequence[Member]) -> list[str]:
        names = [member.name for member in members]

        def use_the_oldest(recent: list[str]) -> list[str]:
            order = [n for n in names if n not in recent] + [n for n in recent if n in names]
            return order[self.count :] + order[: self.count]

        recent = await ctx.update_state("recent_selections", use_the_oldest, [])
        return list(recent[-self.count :])


@dataclasses.dataclass
class ByCapability:
    """Ranks members by how well they match the message and the wanted `capabilities`."""

    count: int = 1
    capabilities: str | list[str] = ""
    require_all: bool = False
    preferred_domain: str = ""

    async def __call__(self, ctx: Context, message: str, members: Sequence[Member]) -> list[str]:
        listed = self.capabilities
        wanted = [words(c) for c in (listed.split(",") if isinstance(listed, str) else listed) if c]
        scores = {}
        for member in members:
            skills = [words(skill) for skill in (*member.capabilities, member.domain) if skill]
            held = sum(skill in skills for skill in wanted)
            if wanted and held < (len(wanted) if self.require_all else 1):
                continue
            preferred = words(self.preferred_domain) in skills
            if score := expertise(member, message) + held + preferred:
                scores[member.name] = (score, preferred)
        return sorted(scores, key=scores.__getitem__, reverse=True)[: self.count]


@dataclasses.dataclass
class BySupervisor:
    """The member whose role is "supervisor" reads the message and chooses."""

    count: int = 1

    async def __call__(self, ctx: Context, message: str, members: Sequence[Member]) -> list[str]:
        chooser = next((member for member in members if member.role == "supervisor"), None)
        if chooser is None:
            raise Failure("no supervisor is active to choose who answers", "NO_MEMBER")
        brief = (
            f"Do not answer this message. Choose who should, at most {self.count}, with the "
            f"choose tool.\n{roster(members)}"
        )
        choose = tool(_Choice(members).choose, pure=True, ends_turn=True)
        for reminder in ("", "\nYour last reply did not name any of them."):
            answer = await ctx.ask(
                chooser,
                message,
                task="choose",
                instructions=brief + reminder,
                tools=[choose],
                own_tools=not chooser.uses_model,
            )
            chose = answer.action is not None and answer.action.name == "choose"
            said = re.split(r"[,\n]", answer.text.strip(" .*\"'`\n"))
            names = answer.action.arguments["members"] if answer.action and chose else said
            if chose or all(named(name, members) for name in names):
                return list(names[: self.count])
        return []


class _Choice:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members

    async def choose(self, members: list[str]) -> str:
        """Name who should answer."""
        for name in members:
            if named(name, self._members) is None:
                hint = suggest(name, (member.name for member in self._members))
                raise Failure(f'no member "{name}". {hint}', "UNKNOWN_MEMBER")
        return f"Passed to {', '.join(members) or 'nobody'}."


_SELECTORS: dict[str, Any] = {
    "capability": ByCapability,
    "random": AtRandom,
    "load_balancing": LeastRecentlyUsed,
    "supervisor": BySupervisor,
}


def make_selector(selector: str | Selector, config: Mapping[str, Any]) -> Selector:
    if callable(selector):
        if config:
            raise UsageError("selector_config is for the built-in selectors only.")
        if not is_async(selector):
            raise UsageError("a selector is `async def select(ctx, message, members)`.")
        return selector
    require_choice("selector", selector, _SELECTORS)
    kind = _SELECTORS[selector]
    known = [field.name for field in dataclasses.fields(kind)] + ["max_agents"]
    for key in config:
        if key not in known:
            raise UsageError(
                f'selector_config: "{selector}" has no key "{key}". {suggest(key, known)}'
            )
    if "count" in config and "max_agents" in config:
        raise UsageError("selector_config: count and max_agents are one setting. Keep one.")
    settings = {"count" if key == "max_agents" else key: value for key, value in config.items()}
    try:
        made = msgspec.convert(settings, kind, strict=False)  # files often give numbers as text
    except msgspec.ValidationError as error:
        raise UsageError(f"selector_config: {error}") from None
    require_number("selector_config.count", made.count, least=1, whole=True)
    chosen: Selector = made
    return chosen
