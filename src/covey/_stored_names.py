"""The names by which stored data knows covey's own code, so that it can be renamed and edited."""

from collections.abc import Callable
from typing import Any, TypeVar

C = TypeVar("C", bound=Callable[..., Any])

_names: dict[object, str] = {}


def stored_as(name: str) -> Callable[[C], C]:
    """Pin the name under which a class or a function enters a definition's digest.

    The name stands in for the source. Never change one.
    """

    def pin(code: C) -> C:
        _names[code] = name
        return code

    return pin


def stored_name(code: object) -> str | None:
    """The pinned name of exactly this class or function, or `None` for a user's or a subclass."""
    return _names.get(code)
