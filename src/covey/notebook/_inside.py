"""Runs inside the kernel's process, as a copy, so it imports nothing of covey's."""

import inspect
import math
import os
import re
import resource
import sys
from pathlib import Path
from typing import Any

ENDS_IN_A_TOTAL = "; its last row is the total of the others"

_TOTAL = re.compile(r"\b(totals?|totale|sum|summe|somme|gesamt)\b", re.IGNORECASE)
_NEARLY_A_NUMBER = r"[^\w]{0,3}\d[\d.,\s']*[^\w]{0,3}"
_DATE = r"\d+\.\d+\.\d{4}"
_TASKS = 256
_SAMPLE = 1000
_VARIABLES = 30
_COLUMNS = 40
_IPYTHONS_OWN = frozenset(["In", "Out", "exit", "quit", "get_ipython", "open"])


def launch(connection_file: str, memory_bytes: int, file_bytes: int, confined: bool) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limits = {resource.RLIMIT_AS: memory_bytes, resource.RLIMIT_FSIZE: file_bytes}
    if confined and _tasks_are_counted_apart():
        limits[resource.RLIMIT_NPROC] = _TASKS
    for kind, wanted in limits.items():
        allowed = resource.getrlimit(kind)[1]
        limit = wanted if allowed == resource.RLIM_INFINITY else min(wanted, allowed)
        resource.setrlimit(kind, (limit, limit))
    # No debugger is ever attached, and the kernel starts sooner if it finds none.
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    from ipykernel.kernelapp import IPKernelApp

    IPKernelApp.launch_instance(["-f", connection_file, "--HistoryManager.enabled=False"])


def _tasks_are_counted_apart() -> bool:
    """Before Linux 5.14, or with no user namespace, all the user's other programs would count."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    users = Path("/proc/self/uid_map")
    return version >= (5, 14) and users.exists() and users.read_text().split()[2:] == ["1"]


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


def _numbers_as_text(column: Any) -> str:
    """One cell such as (17.75) or $5 makes text of a column, and a sum of it then joins strings."""
    if column.dtype.kind != "O":
        return ""
    cells = [cell.strip() for cell in column.head(_SAMPLE).dropna().astype(str)]
    near = [c for c in cells if re.fullmatch(_NEARLY_A_NUMBER, c) and not re.fullmatch(_DATE, c)]
    odd = next((c for c in cells if not re.fullmatch(r"[-+]?[0-9]+([.,][0-9]+)?", c)), None)
    if odd is None or 2 * len(near) <= len(cells):
        return ""
    return f" (looks like numbers, but is text because of cells such as {odd!r:.30})"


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
            + _numbers_as_text(column)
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
