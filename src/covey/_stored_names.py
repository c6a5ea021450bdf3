"""The names by which stored data knows covey's own classes, so that a class can be renamed."""

from collections.abc import Callable
from typing import TypeVar

C = TypeVar("C", bound=type)

_names: dict[type, str] = {}


def stored_as(name: str) -> Callable[[C], C]:
    """Pin the name under which a class enters a group's definition digest. Never change one."""

    def pin(kind: C) -> C:
        _names[kind] = name
        return kind

    return pin


def stored_name(kind: type) -> str | None:
    """The pinned name of exactly this class, or `None` for a user's class or subclass."""
    return _names.get(kind)
