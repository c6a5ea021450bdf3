"""Finding a failure detector by name, and making one."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey._detectors.detector import DetectorMaker, FailureDetector
from covey._detectors.fixed_timeout import FixedTimeout
from covey._detectors.phi_accrual import PhiAccrual
from covey._errors import UsageError, suggest
from covey._importing import import_object

ENTRY_POINTS = "covey.detectors"


def find_detector(name: str) -> DetectorMaker:
    """A built-in detector, one that a package offers as an entry point, or "module:name"."""
    known: dict[str, Any] = {"phi_accrual": PhiAccrual, "fixed_timeout": FixedTimeout}
    spelled = name.casefold().replace("-", "_")
    if found := known.get({"phi": "phi_accrual", "fixed": "fixed_timeout"}.get(spelled, spelled)):
        return found  # type: ignore[no-any-return]
    if ":" in name:
        return import_object(name, Path.cwd())  # type: ignore[no-any-return]
    from importlib.metadata import entry_points

    offered = {point.name: point for point in entry_points(group=ENTRY_POINTS)}
    if name not in offered:
        raise UsageError(f'No detector "{name}". {suggest(name, [*known, *offered])}')
    return offered[name].load()  # type: ignore[no-any-return]


def make_detector(maker: DetectorMaker, settings: Mapping[str, Any]) -> FailureDetector:
    """Call `maker` with `settings`, and raise `UsageError` unless that gives a detector."""
    name = getattr(maker, "__name__", repr(maker))
    if not callable(maker):
        raise UsageError(f"Each use needs a new detector. Pass its class or name, not {name}.")
    signature = inspect.signature(maker)
    try:
        signature.bind(**settings)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "nothing"
        raise UsageError(f"The detector {name}: {error}. Its settings are: {takes}.") from None
    made = maker(**settings)
    if not isinstance(made, FailureDetector):
        raise UsageError(
            f"{name} is not a detector. It needs the methods heartbeat, suspect, phi, report and "
            "known_peers."
        )
    return made
