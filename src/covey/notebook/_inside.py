"""Runs inside the kernel's process, as a copy, so it imports nothing of covey's."""

import inspect
import math
import re
import resource
import sys
from typing import Any

ENDS_IN_A_TOTAL = "; its last row is the total of the others"

_TOTAL = re.compile(r"\b(totals?|totale|sum|summe|somme|gesamt)\b", re.IGNORECASE)
_VARIABLES = 30
_COLUMNS = 40
_IPYTHONS_OWN = frozenset(["In", "Out", "exit", "quit", "get_ipython", "open"])


def launch(connection_file: str, memory_bytes: int, file_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for kind, wanted in ((resource.RLIMIT_AS, memory_bytes), (resource.RLIMIT_FSIZE, file_bytes)):
        allowed = resource.getrlimit(kind)[1]
        limit = wanted if allowed == resource.RLIM_INFINITY else min(wanted, allowed)
        resource.setrlimit(kind, (limit, limit))
    from ipykernel.kernelapp import IPKernelApp

    IPKernelApp.launch_instance(["-f", connection_file, "--HistoryManager.enabled=False"])


class Variables:
    """The newest variables, and those `wanted`, in a form that the kernel sends as JSON."""

    def __init__(self, namespace: dict[str, Any], wanted: list[str]) -> None:
        names = [
            name
            for name, value in namespace.items()
            if not (name.startswith("_") or name in _IPYTHONS_OWN or value is None)
            and not (inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value))
        ]
        chosen = [*(n for n in wanted if namespace.get(n) is not None), *names[-_VARIABLES:]]
        self._described = {name: _try_to_describe(namespace[name]) for name in chosen}

    def _repr_json_(self) -> dict[str, str]:
        return self._described


def _has_total(table: Any) -> bool:
    if len(table) < 3 or not any(isinstance(c, str) and _TOTAL.search(c) for c in table.iloc[-1]):
        return False
    columns = (column for _, column in table.items() if column.dtype.kind in "if")
    numbers = (column.astype(float) for column in columns)
    return any(math.isclose(each.iloc[:-1].sum(), each.iloc[-1]) for each in numbers)


def _try_to_describe(value: Any) -> str:
    try:
        return _describe(value)
    except Exception:  # a cell's own class may raise anything when it is looked at
        return type(value).__name__


def _describe(value: Any) -> str:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        columns = [
            f"{name!r:.60} {column.dtype}"
            + (f" ({missing} missing)" if (missing := column.isna().sum()) else "")
            for name, column in value.iloc[:, :_COLUMNS].items()
        ]
        columns += ["..."] * (value.shape[1] > _COLUMNS)
        size = f"{len(value)} rows, {value.shape[1]} columns"
        return f"DataFrame, {size}: {', '.join(columns)}{ENDS_IN_A_TOTAL * _has_total(value)}"
    kind = type(value).__name__
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"{kind} of shape {shape}"
    if isinstance(value, list | tuple | dict | set | bytes | str) and len(value) > 200:
        return f"{kind} of length {len(value)}"
    return f"{kind} {' '.join(repr(value).split()):.200}"
