"""What several patterns need: checking names, matching capabilities, joining answers."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from covey._errors import Failure, UsageError, suggest
from covey._runtime import Member, Response
from covey._words import is_unspaced, pieces_of, words_in

_ENDING = re.compile(r"(?<=\w{3})(ing|ed|es|(?<!s)s|e)$")
_DOUBLED = re.compile(r"([^\W\u0e00-\U0003134f])\1$")
_FILLER = frozenset(["a", "an", "and", "for", "in", "of", "on", "or", "the", "to"])


def require_member(name: str, members: Sequence[Member]) -> None:
    found = next((member for member in members if member.name == name), None)
    if found is None:
        raise UsageError(f'no member "{name}". {suggest(name, (m.name for m in members))}')
    if found.role == "observer":
        raise UsageError(f'"{name}" is an observer, and never answers. Give it another role.')


def apply_rules(pattern: Any, table: str, rules: Mapping[str, Any] | None) -> None:
    """Options may be given one by one, or as the table that a group file keeps them in."""
    known = [field.name for field in dataclasses.fields(pattern) if field.kw_only]
    if not isinstance(rules, Mapping | None):
        raise UsageError(f"{table} must be a table of options, but is {rules!r:.80}.")
    for name, value in (rules or {}).items():
        if name not in known:
            raise UsageError(f'{table}: no key "{name}". {suggest(name, known)}')
        setattr(pattern, name, value)


def active(members: Iterable[Member]) -> list[Member]:
    return [member for member in members if member.active]


def named(name: str, members: Iterable[Member]) -> Member | None:
    """The member that a model or a person means, whatever the letter case."""
    wanted = name.strip().removeprefix("@").casefold()
    return next((member for member in members if member.name.casefold() == wanted), None)


def words(text: str) -> set[str]:
    """Word stems, so that "Refund" meets "refunds" and "plan" meets "planning"."""
    stems = (_ENDING.sub("", word) for word in words_in(text))
    return {_DOUBLED.sub(r"\1", stem) for stem in stems if stem not in _FILLER}


def share_said(skill: set[str], said: set[str]) -> float:
    """The share of the words of `skill` that are among those `said`."""

    def share_of(word: str) -> float:
        if not is_unspaced(word):
            return word in said
        pieces = pieces_of(word)
        return sum(any(piece in run for run in said) for piece in pieces) / len(pieces)

    share = sum(map(share_of, sorted(skill))) / len(skill)
    # One pair of letters in common is often chance.
    return 0 if share < 0.5 and all(map(is_unspaced, skill)) else share


def expertise(member: Member, text: str) -> float:
    """Each capability, and the domain, adds the share of its words that the text has."""
    said = words(text)
    skills = (words(skill) for skill in {*member.capabilities, member.domain or ""})
    return round(sum(sorted(share_said(skill, said) for skill in skills if skill)), 6)


def roster(members: Iterable[Member]) -> str:
    lines = []
    for member in members:
        skills = ", ".join(filter(None, [member.domain, *member.capabilities]))
        about = "; ".join(filter(None, [member.description, skills and f"good at {skills}"]))
        lines.append(f"- {member.name}: {about}" if about else f"- {member.name}")
    return "\n".join(lines)


def combined(outcomes: Sequence[Response | Failure]) -> Response | str:
    """The answers that came, each under its member's name. With none, the first failure."""
    answers = [outcome for outcome in outcomes if isinstance(outcome, Response)]
    if not answers:
        raise next(outcome for outcome in outcomes if isinstance(outcome, Failure))
    if len(outcomes) == 1:
        return answers[0]
    return "\n\n".join(f"{answer.agent}: {answer.text}" for answer in answers)
