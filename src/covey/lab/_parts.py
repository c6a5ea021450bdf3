"""The built-in allocators, schedulers and routers, to give to `compose_kernel`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey._importing import import_object
from covey.lab._knobs import Knobs
from covey.lab._per_site import Allocators, Drivers, Schedulers
from covey.lab._routers.names import ROUTERS

# By reference, because SciPy is slow to import and few methods need it.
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
    """Greedy: the most pressing job first, to whoever is nearest and least busy.

    Args:
        **knobs: `compute_budget`, `queue_depth` and `busy_steps`. See the lab's docs.

    Raises:
        UsageError: A knob is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ALLOCATORS["centralized"], knobs))


class AuctionAllocator(Allocators):
    """A sealed-bid auction, priced by walk, load and crowding, with a screen for false bids.

    Args:
        **knobs: `max_bids`, `congestion_price`, `queue_price`, `anomaly_ratio`,
            `containment_steps`, `queue_depth` and `busy_steps`. See the lab's docs.

    Raises:
        UsageError: A knob is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ALLOCATORS["auction"], knobs))


class OptimalAllocator(Allocators):
    """A linear sum assignment of idle agents to open jobs.

    Args:
        **knobs: `tube_worth`, `urgency` and `reassign`. See the lab's docs.

    Raises:
        UsageError: A knob is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ALLOCATORS["optimal"], knobs))


class EDFScheduler(Schedulers):
    """Earliest deadline first. A rack in hand goes to the station that should finish it first."""

    def __init__(self) -> None:
        super().__init__(_bound(self, SCHEDULERS["edf"], {}))


class ORScheduler(Schedulers):
    """A rolling-horizon integer program that gives racks to stations and orders each agent's jobs.

    Args:
        **knobs: `plan_horizon_steps`, `periods`, `replan_cadence_steps`, `node_limit`
            and the objective's weights. See the lab's docs.

    Raises:
        UsageError: A knob is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, SCHEDULERS["rolling_horizon"], knobs))


class TrivialRouter(Drivers):
    """Shortest paths, and a random side-step when blocked.

    Args:
        **knobs: `side_step_rate`. See the lab's docs.

    Raises:
        UsageError: A knob is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ROUTERS["trivial"], knobs))


class WHCARouter(Drivers):
    """Windowed cooperative A* over a reservation table.

    Args:
        **knobs: `window` and `replan_steps`. See the lab's docs.

    Raises:
        UsageError: A knob is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ROUTERS["whca"], knobs))


class PIBTRouter(Drivers):
    """Priority inheritance with backtracking.

    Args:
        **knobs: `swap_rate`. See the lab's docs.

    Raises:
        UsageError: A knob is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ROUTERS["pibt"], knobs))


class GuidedRouter(Drivers):
    """PIBT along ways that avoid congestion and oncoming traffic.

    Args:
        **knobs: `swap_rate`, `refresh_steps`, `contraflow_cost`, `crowding_cost`
            and `stall_cost`. See the lab's docs.

    Raises:
        UsageError: A knob is unknown or out of range.
    """

    def __init__(self, **knobs: Any) -> None:
        super().__init__(_bound(self, ROUTERS["guided"], knobs))
