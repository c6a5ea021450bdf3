"""Gives the sets in a value one order, so that its JSON is the same in every process.

Python orders a set by its members' hashes, and those of text differ from process to process. The
key of a side effect is made from its arguments' JSON, and must be found again on resume.
"""

import copy
import operator
from collections.abc import Iterator
from typing import Any

import msgspec

from covey._runtime.definitions import plain
from covey._runtime.definitions.snapshots import fields_of

_SCALARS = frozenset([str, int, float, bool, type(None)])


# These are still sets, because a model's serializers and computed fields may use them as such.
class _SortedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_as_json))


class _SortedFrozenSet(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_as_json))


def _as_json(member: Any) -> bytes:
    return plain.encode(member, in_order=True)


def with_sorted_sets(value: Any) -> Any:
    """A copy to be encoded, or `value` itself if it has no set that needs sorting."""
    try:
        return _sorted_in(value)
    except RecursionError:  # it refers to itself, which is for the encoder to accept or refuse
        return value


def _sorted_in(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, set | frozenset):
        # Numbers hash alike in every process, and stored keys were made from their order.
        if all(isinstance(member, int | float) for member in value):
            return value
        return (_SortedSet if isinstance(value, set) else _SortedFrozenSet)(map(_sorted_in, value))
    if isinstance(value, list | tuple):
        items = list(map(_sorted_in, value))
        if all(map(operator.is_, items, value)):
            return value
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        changed = _changed(value)
        return {**value, **changed} if changed else value
    names = [name for name in fields_of(type(value)) or () if name != "__pydantic_fields_set__"]
    if changed := _changed({name: getattr(value, name, None) for name in names}):
        value = copy.copy(value)
        is_struct = isinstance(value, msgspec.Struct)
        for name, item in changed.items():
            (msgspec.structs.force_setattr if is_struct else object.__setattr__)(value, name, item)
    return value


def _changed(items: dict[Any, Any]) -> dict[Any, Any]:
    return {key: new for key, old in items.items() if (new := _sorted_in(old)) is not old}
