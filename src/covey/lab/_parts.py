"""The built-in allocators, schedulers and routers, to give to `compose_kernel`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey._importing import import_object
from covey.lab._knobs import Knobs
from covey.lab._per_site import Allocators, Drivers, Schedulers
from covey.lab._routers.names import ROUTERS

# Imported on first use, because SciPy is slow to import and few methods need it.
ALLOCATORS = {
    "centralized": "covey.lab._kernel.centralized:GreedyAllocator",
    "auction": "covey.lab._kernel.auction:SiteAuction",
    "optimal": "covey.lab._kernel.optimal:LinearSumAllocator",
}
SCHEDULERS = {
    "edf": "covey.lab._kernel.edf:EarliestDeadlineFirst",
    "rolling_horizon": "covey.lab._kernel.rolling_horizon:RollingHorizonScheduler",
}


def _bound(part: object, make: Any, values: dict[str, Any]) -> Callable[..., Any]:
    knobs = Knobs(type(part).__name__, values)
    bound = knobs.bind(import_object(make, Path.cwd()) if isinstance(make, str) else make)
    knobs.refuse_unused()
    return bound


class CentralizedAllocator(Allocators):
    """A greedy allocator. The most urgent job goes first, to the nearest and least busy agent.

    Args:
        **knobs: `compute_budget`, `queue_depth` and `busy_steps`. See docs/lab-methods.md.

    Raises:
        UsageError: A parameter is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ALLOCATORS["centralized"], knobs))


class AuctionAllocator(Allocators):
    """A sealed-bid auction, priced by distance, load and crowding. False bids are ignored.

    Args:
        **knobs: `max_bids`, `congestion_price`, `queue_price`, `anomaly_ratio`,
            `containment_steps`, `queue_depth` and `busy_steps`. See docs/lab-methods.md.

    Raises:
        UsageError: A parameter is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ALLOCATORS["auction"], knobs))


class OptimalAllocator(Allocators):
    """An allocator that solves a linear sum assignment of idle agents to open jobs.

    Args:
        **knobs: `tube_worth`, `urgency` and `reassign`. See docs/lab-methods.md.

    Raises:
        UsageError: A parameter is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ALLOCATORS["optimal"], knobs))


class EDFScheduler(Schedulers):
    """Earliest deadline first. A loaded agent goes to the station that would finish soonest."""

    def __init__(self) -> None:
        super().__init__(_bound(self, SCHEDULERS["edf"], {}))


class ORScheduler(Schedulers):
    """A rolling-horizon integer program that gives racks to stations and orders each agent's jobs.

    Args:
        **knobs: `plan_horizon_steps`, `periods`, `replan_cadence_steps`, `node_limit`
            and the objective's weights. See docs/lab-methods.md.

    Raises:
        UsageError: A parameter is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, SCHEDULERS["rolling_horizon"], knobs))


class TrivialRouter(Drivers):
    """Shortest paths, and a random side-step when blocked.

    Args:
        **knobs: `side_step_rate`. See docs/lab-routing.md.

    Raises:
        UsageError: A parameter is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ROUTERS["trivial"], knobs))


class WHCARouter(Drivers):
    """Windowed cooperative A* over a reservation table.

    Args:
        **knobs: `window` and `replan_steps`. See docs/lab-routing.md.

    Raises:
        UsageError: A parameter is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ROUTERS["whca"], knobs))


class PIBTRouter(Drivers):
    """Priority inheritance with backtracking.

    Args:
        **knobs: `swap_rate`. See docs/lab-routing.md.

    Raises:
        UsageError: A parameter is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ROUTERS["pibt"], knobs))


class GuidedRouter(Drivers):
    """PIBT along paths that avoid congestion and oncoming traffic.

    Args:
        **knobs: `swap_rate`, `refresh_steps`, `contraflow_cost`, `crowding_cost`
            and `stall_cost`. See docs/lab-routing.md.

    Raises:
        UsageError: A parameter is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ROUTERS["guided"], knobs))
