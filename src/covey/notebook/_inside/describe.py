"""The kernel's variables and functions, in words for the roles."""

import inspect
import sys
from collections import defaultdict
from typing import Any

from .loading import has_total, numbers_as_text

ENDS_IN_A_TOTAL = "; its last row is the total of the others"

_VARIABLES = 30
_FUNCTIONS = 40
_COLUMNS_IN_DETAIL = 40
_IPYTHONS_OWN = frozenset(["In", "Out", "exit", "quit", "get_ipython", "open"])


def describe_namespace(
    namespace: dict[str, Any], wanted: list[str], tables: list[str]
) -> dict[str, Any]:
    """Describe what the cells have made.

    Args:
        namespace: The kernel's globals.
        wanted: Names to describe, besides the newest.
        tables: The variables of the input tables.

    Returns:
        `variables` in words, the signatures of `functions`, all `columns` of each DataFrame, and
        the `rows` of each input table.
    """
    own = {
        name: value
        for name, value in namespace.items()
        if not (name.startswith("_") or name in _IPYTHONS_OWN or value is None)
    }
    code = [n for n, value in own.items() if inspect.isclass(value) or inspect.isroutine(value)]
    data = [name for name, value in own.items() if not (name in code or inspect.ismodule(value))]
    chosen = [*(name for name in wanted if namespace.get(name) is not None), *data[-_VARIABLES:]]
    defined = [name for name in code if getattr(own[name], "__module__", None) == "__main__"]
    frames = {n: namespace[n] for n in (*tables, *chosen) if _is_frame(namespace.get(n))}
    return {
        "variables": {name: _try_to_describe(namespace[name]) for name in dict.fromkeys(chosen)},
        "functions": [_signature(name, own[name]) for name in defined[-_FUNCTIONS:]],
        "columns": {name: _all_columns(frame) for name, frame in frames.items()},
        "rows": {name: len(frames[name]) for name in tables if name in frames},
    }


def _is_frame(value: Any) -> bool:
    return (pandas := sys.modules.get("pandas")) is not None and isinstance(value, pandas.DataFrame)


def _signature(name: str, value: Any) -> str:
    try:
        parameters = str(inspect.signature(value))
    except Exception:  # the repr of a default may raise anything
        parameters = "(...)"
    summary = str(value.__doc__ or "").strip().partition("\n")[0]
    keyword = "class" if inspect.isclass(value) else "def"
    return f"{keyword} {name}{parameters:.300}" + f"  # {summary:.100}" * bool(summary)


def _all_columns(frame: Any) -> str:
    by_type = defaultdict(list)
    for name, dtype in frame.dtypes.items():
        by_type[str(dtype)].append(f"{name!r:.200}")
    return "; ".join(f"{dtype}: {', '.join(names)}" for dtype, names in by_type.items())


def _try_to_describe(value: Any) -> str:
    try:
        return _describe(value)
    except Exception:  # a cell's own class may raise anything when it is looked at
        return type(value).__name__


def _describe(value: Any) -> str:
    if _is_frame(value):
        columns = [_column(*each) for each in value.iloc[:, :_COLUMNS_IN_DETAIL].items()]
        columns += ["..."] * (value.shape[1] > _COLUMNS_IN_DETAIL)
        size = f"{len(value)} rows, {value.shape[1]} columns"
        return f"DataFrame, {size}: {', '.join(columns)}{ENDS_IN_A_TOTAL * has_total(value)}"
    kind = type(value).__name__
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"{kind} of shape {shape}"
    if isinstance(value, list | tuple | dict | set | bytes | str) and len(value) > 200:
        return f"{kind} of length {len(value)}"
    return f"{kind} {' '.join(repr(value).split()):.200}"


def _column(name: Any, column: Any) -> str:
    about = f"{name!r:.60} {column.dtype}"
    if missing := column.isna().sum():
        about += f" ({missing} missing)"
    if (odd := numbers_as_text(column)) is not None:
        about += f" (looks like numbers, but is text because of cells such as {odd!r:.30})"
    return about
