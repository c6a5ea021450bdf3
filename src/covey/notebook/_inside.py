"""Runs inside the kernel's process, as a copy, so it imports nothing of covey's."""

import inspect
import resource
import sys
from typing import Any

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
        self._described = {name: _describe(namespace[name]) for name in chosen}

    def _repr_json_(self) -> dict[str, str]:
        return self._described


def _describe(value: Any) -> str:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        columns = [
            f"{name!r:.60} {column.dtype}"
            + (f" ({missing} missing)" if (missing := column.isna().sum()) else "")
            for name, column in value.iloc[:, :_COLUMNS].items()
        ]
        columns += ["..."] * (value.shape[1] > _COLUMNS)
        return f"DataFrame, {len(value)} rows, {value.shape[1]} columns: {', '.join(columns)}"
    kind = type(value).__name__
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"{kind} of shape {shape}"
    if isinstance(value, list | tuple | dict | set | bytes | str) and len(value) > 200:
        return f"{kind} of length {len(value)}"
    try:
        return f"{kind} {' '.join(repr(value).split()):.200}"
    except Exception:  # the cell's own class, with a broken __repr__
        return kind
