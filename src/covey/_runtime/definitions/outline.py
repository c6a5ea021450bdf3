"""Telling what has changed in a definition, from the few bytes that each run keeps of it.

An outline has a line for each member and group: its name, and a short digest of each of its parts.
"""

from collections.abc import Mapping
from typing import Any

from covey._runtime.definitions.digests import digest
from covey._trace.graph import canonical

_MOST_NAMED = 8
# In an outline, each part goes by its letter. Stored runs hold these.
_PARTS = {
    "c": "capabilities",
    "t": "tools",
    "o": "output type",
    "m": "memory blocks",
    "i": "instructions, model or code",
    "p": "pattern",
    "e": "members or their roles",
    "r": "contract",
    "l": "limits",
    "w": "liveness",
    "g": "guardrails",
}
_LETTERS = {part: letter for letter, part in _PARTS.items()}


def outline_of(parts: Mapping[str, Mapping[str, Any]]) -> str:
    """`parts` has plain data for each member's name and part. One that is empty is left out."""

    def marks(own: Mapping[str, Any]) -> str:
        return " ".join(
            [_LETTERS[p] + digest(canonical(d).decode(), 2) for p, d in own.items() if d]
        )

    return "\n".join(f"{name}\t{marks(own)}" for name, own in parts.items())


def _read(outline: str) -> dict[str, dict[str, str]]:
    lines = (line.rpartition("\t") for line in outline.split("\n"))
    return {name: {mark[0]: mark for mark in marks.split()} for name, _, marks in lines}


def changes_between(old: str, new: str) -> str:
    """In words, or nothing if the old one is unknown."""
    if not old:
        return ""
    was, now = _read(old), _read(new)
    found = [f"{name} was removed" for name in was if name not in now]
    found += [f"{name} was added" for name in now if name not in was]
    for name in (name for name in now if name in was):
        changed = (part for key, part in _PARTS.items() if was[name].get(key) != now[name].get(key))
        found += [f"the {part} of {name}" for part in changed]
    more = [f"and {len(found) - _MOST_NAMED} more"] if len(found) > _MOST_NAMED else []
    return "; ".join([*found[:_MOST_NAMED], *more])
