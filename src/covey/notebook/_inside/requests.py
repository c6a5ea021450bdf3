"""What covey asks of the kernel besides running cells. Questions and answers are JSON."""

import json
from typing import Any

from . import checkpoint, describe, loading, predictions
from .checkpoint import kernel_globals


def answer(request: str) -> "_Json":
    """Call one of this package's functions.

    Args:
        request: JSON of the function's name and its keyword arguments.

    Returns:
        Its result, in a form that the kernel sends as JSON.
    """
    name, arguments = json.loads(request)
    return _Json(_FUNCTIONS[name](**arguments))


class _Json:
    def __init__(self, value: Any) -> None:
        self._value = value

    def _repr_json_(self) -> dict[str, Any]:
        return {"value": self._value}


def _inspect_table(name: str) -> tuple[list[str], list[str]]:
    table = kernel_globals()[name]
    return loading.tidying(name, table), loading.doubts(table)


_FUNCTIONS: dict[str, Any] = {
    "describe": lambda **given: describe.describe_namespace(kernel_globals(), **given),
    "inspect_table": _inspect_table,
    "has_test_rows": lambda name, **at: predictions.has_test_rows(kernel_globals().get(name), **at),
    "fault_of": predictions.fault_of,
    "save": checkpoint.save,
    "restore": checkpoint.restore,
}
