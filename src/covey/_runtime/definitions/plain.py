"""Any value as plain JSON data: what the record shows, and what a model or a person reads."""

import datetime
import decimal
import json
import math
import sys
from collections import deque
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import msgspec


class TypeMismatch(ValueError):
    """A value does not fit its annotation."""


class _LongNumber(float):
    """A number with more digits than a float holds. A `Decimal` argument is to get them all."""

    text: str


def _read_number(text: str) -> float:
    number = float(text)
    if len(text) < 16 or decimal.Decimal(text) == decimal.Decimal(repr(number)):
        return number
    long = _LongNumber(number)
    long.text = text
    return long


# For JSON that a model wrote. It raises `msgspec.DecodeError`.
read_json = msgspec.json.Decoder(float_hook=_read_number).decode


def _convert(value: Any) -> Any:
    """A value that msgspec does not know, as one that it does."""
    if type(value) is _LongNumber:
        return msgspec.Raw(value.text.encode())
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, PurePath):
        return str(value)
    library = type(value).__module__.partition(".")[0]
    if library == "pandas":
        return _from_pandas(value)
    if library == "numpy":
        return _from_numpy(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bool | None):  # only a mapping's key comes here
        return encode(value).decode()
    if isinstance(value, tuple):  # likewise
        return ", ".join(as_text(decode(encode(part))) for part in value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping | deque | range):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if library in ("ipaddress", "fractions", "pydantic", "pydantic_core"):
        return str(value)  # which for a secret is stars
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")


def _from_pandas(value: Any) -> Any:
    """With its labels. An index that only counts the rows says nothing, and is left out."""
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.Series):
        if _only_counts(value.index):
            return value.tolist()
        if value.index.is_unique and value.index.nlevels == 1:
            return dict(zip(map(_label, value.index), value.tolist(), strict=True))
        value = value.to_frame("value" if value.name is None else value.name)
    if isinstance(value, pandas.DataFrame):
        if not _only_counts(value.index):
            value = value.reset_index(allow_duplicates=True)
        names: list[str] = []
        for name in map(_label, value.columns):
            while name in names:
                name += "_"
            names.append(name)
        rows = value.itertuples(index=False, name=None)
        return [dict(zip(names, row, strict=True)) for row in rows]
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is pandas.NaT or value is pandas.NA:
        return None
    if isinstance(value, datetime.datetime | datetime.timedelta):
        return value.isoformat()  # type: ignore[union-attr]
    if isinstance(value, pandas.Period | pandas.Interval):
        return str(value)
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")


def _only_counts(index: Any) -> bool:
    return index.name is None and index.nlevels == 1 and list(index) == list(range(len(index)))


def _label(label: Any) -> str:
    parts = label if isinstance(label, tuple) else (label,)
    return ", ".join(as_text(decode(encode(part))) or "null" for part in parts if part != "")


def _from_numpy(value: Any) -> Any:
    kind = getattr(value, "dtype", None)
    if kind is None:
        raise TypeError(f"{type(value).__name__} cannot be stored as JSON")
    if value.ndim and (kind.names or kind.kind in "Mm"):
        return list(value)
    if kind.names:
        return {name: value[name] for name in kind.names}
    if kind.kind in "Mm":  # `tolist` would give nanoseconds
        return None if str(value) == "NaT" else str(value)
    return value.tolist()


_encode = msgspec.json.Encoder(enc_hook=_convert).encode
# Sets have no order of their own, and a key made from one must be the same in every process.
_encode_in_order = msgspec.json.Encoder(enc_hook=_convert, order="deterministic").encode
decode = msgspec.json.Decoder().decode


def encode(value: Any, in_order: bool = False) -> bytes:
    """Raises `TypeMismatch`."""
    try:
        if not in_order:
            return _encode(value)
        try:
            return _encode_in_order(value)
        except TypeError:  # msgspec sorts only keys that are text
            return _encode_in_order(decode(_encode(value)))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeMismatch(str(error)) from None


def with_non_finite(value: Any, text: bytes) -> Any:
    """`value` as plain data that keeps its NaN or infinity, which `text` has as null; or `None`."""
    if b"null" not in text:
        return None
    try:
        data = msgspec.to_builtins(value, enc_hook=_convert, str_keys=True)
    except TypeError:
        return None
    try:
        json.dumps(data, allow_nan=False)
    except ValueError:
        return data
    return None


def spell_infinity(data: Any) -> Any:
    """NaN is a missing value, and null says so. An infinity is not."""
    if isinstance(data, dict):
        return {key: spell_infinity(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [spell_infinity(item) for item in data]
    if type(data) is float and math.isinf(data):
        return "Infinity" if data > 0 else "-Infinity"
    return data


def is_plain(value: Any) -> bool:
    """Whether JSON could have given it."""
    if type(value) is list:
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    return value is None or type(value) in (str, int, float, bool, _LongNumber)


def as_text(data: Any) -> str:
    """Plain data as a model or a person reads it."""
    if isinstance(data, str):
        return data
    return "" if data is None else _encode(data).decode()
