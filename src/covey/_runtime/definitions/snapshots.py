"""A validated value as JSON from which it is made again without running any of its type's code.

Reading plain data back through the type would apply its validators a second time, draw its default
factories afresh, and lose what aliases, serializers and unions blur. A stored format:

    null, a number, text, a list     itself
    {"dict": {...}}                  a dict whose keys are text
    {"float": "nan"}                 a float that JSON lacks
    {"class": name, "value": ...}    a value of one of the kinds in `_KINDS`, or a record

Unlike a pickle, it imports nothing, and calls no constructor but those named here.
"""

import base64
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import ipaddress
import math
import operator
import re
import sys
import uuid
import zoneinfo
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec


class NoSnapshot(Exception):
    """The value holds something that cannot be made again, or its class has changed since."""


class _Kind(NamedTuple):
    """How a class's values are taken apart into simpler ones, and put together again."""

    classes: type | tuple[type, ...]
    parts: Callable[[Any], Any]
    make: Callable[[Any, Any], Any]


def _call(kind: Any, value: Any) -> Any:
    return kind(value)


def _time_parts(value: datetime.datetime | datetime.time) -> list[Any]:
    return [value.isoformat(), getattr(value.tzinfo, "key", None), value.fold]


def _make_time(kind: Any, parts: list[Any]) -> Any:
    text, zone, fold = parts
    value = kind.fromisoformat(text).replace(fold=fold)
    return value.replace(tzinfo=zoneinfo.ZoneInfo(zone)) if zone else value


def _pairs(mapping: Any) -> list[list[Any]]:
    return [list(pair) for pair in mapping.items()]


def _make_mapping(kind: Any, pairs: list[list[Any]]) -> Any:
    mapping = dict.__new__(kind)
    for key, item in pairs:
        mapping[key] = item
    return mapping


_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_WRITTEN_AS_TEXT = (
    *(decimal.Decimal, uuid.UUID, fractions.Fraction, complex, PurePath),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network),
)
# The first that fits is taken, so a class stands before its bases.
_KINDS = (
    _Kind(enum.Enum, operator.attrgetter("value"), _call),
    _Kind(_WRITTEN_AS_TEXT, str, _call),
    _Kind((datetime.datetime, datetime.time), _time_parts, _make_time),
    _Kind(datetime.date, str, lambda kind, text: kind.fromisoformat(text)),
    _Kind(
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda kind, parts: kind(days=parts[0], seconds=parts[1], microseconds=parts[2]),
    ),
    _Kind(
        (bytes, bytearray),
        lambda data: base64.b64encode(data).decode(),
        lambda kind, text: kind(base64.b64decode(text)),
    ),
    _Kind(str, str.__str__, str.__new__),
    _Kind(int, int, int.__new__),
    _Kind(float, float, float.__new__),
    _Kind(tuple, list, tuple.__new__),
    _Kind((set, frozenset), list, _call),
    _Kind(collections.deque, lambda q: [list(q), q.maxlen], lambda kind, parts: kind(*parts)),
    _Kind(
        collections.defaultdict,
        lambda mapping: [getattr(mapping.default_factory, "__name__", ""), _pairs(mapping)],
        lambda kind, parts: kind(_FACTORIES.get(parts[0]), parts[1]),
    ),
    _Kind(dict, _pairs, _make_mapping),
    _Kind(re.Pattern, lambda found: [found.pattern, found.flags], lambda _, p: re.compile(*p)),
)
_PYDANTIC_STATE = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


class Snapshots:
    """Takes and restores the snapshots of one annotation's values.

    Args:
        classes: Those that the annotation mentions. They need not be importable.
    """

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes = {_name_of(kind): kind for kind in classes}

    def take(self, value: Any) -> Any:
        """Raises `NoSnapshot`."""
        kind = type(value)
        if value is None or kind in (str, int, bool):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return [self.take(item) for item in value]
        if kind is dict and all(type(key) is str for key in value):
            return {"dict": {key: self.take(item) for key, item in value.items()}}
        if self._find(name := _name_of(kind)) is not kind:
            raise NoSnapshot
        parts = self.take(self._way_for(kind).parts(value))
        if isinstance(value, set | frozenset):  # its own order differs between processes
            parts.sort(key=repr)
        return {"class": name, "value": parts}

    def restore(self, snapshot: Any) -> Any:
        """Raises `NoSnapshot`."""
        if type(snapshot) is list:
            return [self.restore(item) for item in snapshot]
        if type(snapshot) is not dict:
            return snapshot
        if "dict" in snapshot:
            return {key: self.restore(item) for key, item in snapshot["dict"].items()}
        if "float" in snapshot:
            return float(snapshot["float"])
        kind = self._find(snapshot["class"])
        try:
            return self._way_for(kind).make(kind, self.restore(snapshot["value"]))
        except (TypeError, ValueError, LookupError) as error:
            raise NoSnapshot from error

    def _find(self, name: str) -> type:
        if found := self._classes.get(name):
            return found
        module, _, path = name.partition(":")
        owner: Any = sys.modules.get(module)
        for attribute in path.split("."):
            owner = getattr(owner, attribute, None)
        if isinstance(owner, type):
            return owner
        # A subclass made inside a function, or a script's class now that it is imported.
        pending = [kind for kind in self._classes.values() if fields_of(kind) is not None]
        while pending:
            if (kind := pending.pop()).__qualname__ == path:
                return kind
            pending += type.__subclasses__(kind)
        raise NoSnapshot

    def _way_for(self, kind: Any) -> _Kind:
        if way := _way_for(kind):
            return way
        if (
            kind in self._classes.values()
            and kind.__new__ is object.__new__
            and kind.__dictoffset__
        ):
            return _Kind(kind, vars, _make_object)  # one that a validator of the user's makes
        raise NoSnapshot


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


@functools.lru_cache(maxsize=1024)
def _way_for(kind: type) -> _Kind | None:
    if (fields := fields_of(kind)) is not None:
        parts = functools.partial(_record_parts, fields)
        return _Kind(kind, parts, functools.partial(_make_record, fields))
    if hasattr(kind, "get_secret_value"):
        return _Kind(kind, operator.methodcaller("get_secret_value"), _call)
    if kind is msgspec.UnsetType:
        return _Kind(kind, str, lambda *_: msgspec.UNSET)
    if kind.__module__.startswith("pydantic") and hasattr(kind, "unicode_string"):  # a URL
        return _Kind(kind, str, _call)
    return next((way for way in _KINDS if issubclass(kind, way.classes)), None)


def fields_of(kind: Any) -> tuple[str, ...] | None:
    """The attributes of a record: a model, a dataclass, a struct or an attrs class."""
    if hasattr(kind, "__pydantic_root_model__"):
        return (*kind.model_fields, *_PYDANTIC_STATE)
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return None


def _record_parts(fields: tuple[str, ...], record: Any) -> dict[str, Any]:
    """Its fields, and what `__post_init__` added to them, but no cached property."""
    kind = type(record)
    added = {k: item for k, item in getattr(record, "__dict__", {}).items() if not hasattr(kind, k)}
    return {**{name: getattr(record, name, None) for name in fields}, **added}


def _make_record(fields: tuple[str, ...], kind: Any, parts: dict[str, Any]) -> Any:
    if not parts.keys() >= set(fields):
        raise NoSnapshot
    if issubclass(kind, msgspec.Struct):
        record = _without_post_init(kind)(**{name: parts.pop(name) for name in fields})
        vars(object)["__class__"].__set__(record, kind)
        for name, item in parts.items():
            vars(record)[name] = item
        return record
    if getattr(kind, "__pydantic_root_model__", False):  # these are the class's, and always None
        del parts["__pydantic_extra__"]
        if parts["__pydantic_private__"] is None:
            del parts["__pydantic_private__"]
    return _make_object(kind, parts)


def _make_object(kind: Any, attributes: dict[str, Any]) -> Any:
    made = object.__new__(kind)
    for name, item in attributes.items():
        object.__setattr__(made, name, item)
    return made


@functools.lru_cache(maxsize=1024)
def _without_post_init(struct: Any) -> Any:
    """A struct can be made only by a constructor, and that runs `__post_init__`."""
    if not hasattr(struct, "__post_init__"):
        return struct
    return type(struct)(struct.__name__, (struct,), {"__post_init__": lambda _: None})
