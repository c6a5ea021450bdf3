"""Reading the declaration of roles and their actions, which is plain data so TOML can hold it."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any

from covey._errors import UsageError, require_names, require_number, suggest
from covey._runtime.codec import hints_of
from covey._runtime.member import Member
from covey._runtime.tool import Tool

# A name, names with their probabilities, or a function of the state that gives either.
Choice = str | Mapping[str, float] | Callable[..., Any]

# An action's function is handed these; the member gives its other arguments.
_SUPPLIED = ("ctx", "state")
_TEXT = Annotated[str, "Your work, or your reason."]


@dataclasses.dataclass(frozen=True)
class Action:
    tool: Tool[str]
    to: Choice
    states: tuple[str, ...]

    def read(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Recorded arguments, as the types that the action's function declares."""
        return self.tool._parameters.load(arguments)


@dataclasses.dataclass(frozen=True)
class Role:
    name: str
    actions: Mapping[str, Action]
    instructions: str
    members: tuple[str, ...]
    before: str | None

    def space(self, state: str) -> dict[str, Action]:
        return {n: a for n, a in self.actions.items() if not a.states or state in a.states}

    def able(self, members: Sequence[Member], roles: Collection[str]) -> list[Member]:
        """Those listed; else those with the role as name or capability; else the unspecialised."""
        if self.members:
            return [member for member in members if member.name in self.members]
        suited = [member for member in members if self.name.casefold() in _claims(member)]
        every_role = {role.casefold() for role in roles}
        return suited or [
            m for m in members if not (m.capabilities or m.domain or _claims(m) & every_role)
        ]


def _claims(member: Member) -> set[str]:
    return {each.casefold() for each in (member.name, member.domain or "", *member.capabilities)}


def read_role(name: str, declared: object) -> Role:
    place = f'role "{name}"'
    given = as_table(place, declared, ("actions", "instructions", "members", "before"))
    actions = given.get("actions")
    if isinstance(actions, list | tuple) and all(map(inspect.isroutine, actions)):
        actions = {function.__name__: function for function in actions}
    if not actions:
        raise UsageError(f'{place} has no actions. Add actions = {{ name = "next state" }}.')
    for key in ("instructions", "before"):
        if not isinstance(given.get(key, ""), str):
            raise UsageError(f"{place}: {key} must be text.")
    return Role(
        name,
        {
            action: _read_action(f'{place}: action "{action}"', action, each)
            for action, each in as_table(f"{place}: actions", actions).items()
        },
        given.get("instructions", ""),
        require_names(f"{place}: members", given.get("members", ())),
        given.get("before"),
    )


def _read_action(place: str, name: str, declared: object) -> Action:
    spelled_out = declared if isinstance(declared, Mapping) else {"to": declared}
    given = as_table(place, spelled_out, ("to", "description", "states"))
    if "to" not in given:
        raise UsageError(f'{place} leads nowhere. Add to = "next state".')
    to = given["to"]
    described = (inspect.getdoc(to) or "") if callable(to) else ""
    offered = Tool[str](
        _stand_in(name, to),
        name=name,
        description=str(given.get("description") or described or f"Take the action {name}."),
        pure=True,
        ends_turn=True,
    )
    return Action(offered, to, require_names(f"{place}: states", given.get("states", ())))


def _stand_in(name: str, to: Choice) -> Callable[..., Any]:
    """What the member calls only names the action.

    An answered turn is not replayed on resume, so the state must change outside it.
    """

    async def choose(**arguments: Any) -> str:
        text = next((value for value in arguments.values() if isinstance(value, str)), "")
        return f"{name}: {text}" if text else name

    if callable(to):
        hints = hints_of(to)
        parameters = [p for n, p in inspect.signature(to).parameters.items() if n not in _SUPPLIED]
    else:
        hints = {"text": _TEXT}
        parameters = [inspect.Parameter("text", inspect.Parameter.KEYWORD_ONLY, default="")]
    choose.__annotations__ = {p.name: hints.get(p.name, Any) for p in parameters} | {"return": str}
    choose.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return choose


def as_table(place: str, value: object, keys: Collection[str] = ()) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{place} must be a table, but is {value!r:.80}.")
    for key in value if keys else ():
        if key not in keys:
            raise UsageError(f'{place}: no key "{key}". {suggest(key, keys)}')
    return value


def odds_of(place: str, choice: object, kind: str, known: Collection[str]) -> dict[str, float]:
    """A name, or names with probabilities, checked and as the latter."""
    odds = {choice: 1.0} if isinstance(choice, str) else choice
    if not isinstance(odds, Mapping):
        raise UsageError(f"{place} must give a {kind}, or a table of probabilities: {choice!r:.80}")
    for name, chance in odds.items():
        if name not in known:
            raise UsageError(f'{place}: no {kind} "{name}". {suggest(name, known)}')
        require_number(f'{place}: the probability of "{name}"', chance)
    if not math.isclose(total := sum(odds.values()), 1, abs_tol=0.011):
        raise UsageError(f"{place}: the probabilities add up to {total:g}. Make that 1.")
    return {name: chance / total for name, chance in odds.items() if chance}
