"""Reading the declaration of roles and their actions, which is plain data so TOML can hold it."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from covey._errors import UsageError, require_names, require_number, suggest
from covey._patterns.role_ports.action_tool import ActionTool
from covey._runtime import Member

# A name, names with their probabilities, or a function of the state that gives either.
Choice = str | Mapping[str, float] | Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Action:
    """`states` are those in which it is offered; none means all."""

    tool: ActionTool
    to: Choice
    states: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Role:
    """A role as declared, checked."""

    name: str
    actions: Mapping[str, Action]
    instructions: str
    members: tuple[str, ...]
    before: str | None
    on_prose: Callable[..., Any] | None

    def actions_in(self, state: str) -> dict[str, Action]:
        """Select the role's actions.

        Args:
            state: The state's name.

        Returns:
            Those that the role is offered there, by name.
        """
        return {n: a for n, a in self.actions.items() if not a.states or state in a.states}

    def able(self, members: Sequence[Member], roles: Collection[str]) -> list[Member]:
        """Find who may fill the role.

        Args:
            members: The candidates.
            roles: The names of all the pattern's roles.

        Returns:
            Those listed; else those with the role as name or capability; else the unspecialised.
        """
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
    """Check a role's declaration.

    Args:
        name: The role's name.
        declared: Its table.

    Returns:
        The role.

    Raises:
        UsageError: A key is unknown, missing or of the wrong type.
    """
    place = f'role "{name}"'
    given = as_table(place, declared, ("actions", "instructions", "members", "before", "on_prose"))
    if not (given.get("on_prose") is None or callable(given["on_prose"])):
        raise UsageError(f"{place}: on_prose must be a function, so declare it in Python.")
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
        given.get("on_prose"),
    )


def _read_action(place: str, name: str, declared: object) -> Action:
    spelled_out = declared if isinstance(declared, Mapping) else {"to": declared}
    given = as_table(place, spelled_out, ("to", "description", "states"))
    if "to" not in given:
        raise UsageError(f'{place} leads nowhere. Add to = "next state".')
    to = given["to"]
    described = (inspect.getdoc(to) or "") if callable(to) else ""
    description = str(given.get("description") or described or f"Take the action {name}.")
    states = require_names(f"{place}: states", given.get("states", ()))
    return Action(ActionTool(name, to, description), to, states)


def as_table(place: str, value: object, keys: Collection[str] = ()) -> Mapping[str, Any]:
    """Check that a value is a table.

    Args:
        place: What to call it in an error.
        value: The value.
        keys: If given, the only keys that it may have.

    Returns:
        The value.

    Raises:
        UsageError: It is no table, or has another key.
    """
    if not isinstance(value, Mapping):
        raise UsageError(f"{place} must be a table, but is {value!r:.80}.")
    for key in value if keys else ():
        if key not in keys:
            raise UsageError(f'{place}: no key "{key}". {suggest(key, keys)}')
    return value


def odds_of(place: str, choice: object, kind: str, known: Collection[str]) -> dict[str, float]:
    """Check a choice.

    Args:
        place: What to call it in an error.
        choice: A name, or names with probabilities.
        kind: What the names are: "state" or "role".
        known: The names that there are.

    Returns:
        The probability of each name that can be drawn.

    Raises:
        UsageError: A name is unknown, or the probabilities do not add up to 1.
    """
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
