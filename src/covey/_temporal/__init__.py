"""Runs as Temporal workflows, with models and tools as activities.

`service` is the caller's side. In a `worker`, each run is a `workflow` that drives the ordinary
runtime with its own `executor` and `storage`. Those send calls to `activities`, and shared data to
the workflows of `shared_state`. `wire` has all that crosses between them.
"""

import importlib.util

from covey._errors import missing_extra
from covey._runtime import RunService, TemporalAddress


def require_extra() -> None:
    if importlib.util.find_spec("temporalio") is None:
        raise missing_extra("temporal", "A group on Temporal")


def service_at(address: TemporalAddress) -> RunService:
    """The SDK is an extra, and slow to import, so it is loaded only here."""
    require_extra()
    from covey._temporal.service import TemporalRunService

    return TemporalRunService(address)
