"""A benchmark of coordination methods, in a hospital lab or a warehouse. See docs/lab.md."""

from importlib.util import find_spec as _find_spec

from covey._errors import missing_extra as _missing_extra

if not all(map(_find_spec, ("numba", "pettingzoo", "scipy"))):
    raise _missing_extra("lab", "The lab")

from covey.lab._benchmark import run_benchmark
from covey.lab._contract import (
    AllocationDecision,
    CoordinationDecision,
    CoordinationMethod,
    Decision,
    KernelContext,
    RouteDecision,
    ScheduleDecision,
    compose_kernel,
)
from covey.lab._env import LabEnv, get_domain_adapter_factory
from covey.lab._factory import make_coordination_method
from covey.lab._parts import (
    AuctionAllocator,
    CentralizedAllocator,
    EDFScheduler,
    GuidedRouter,
    OptimalAllocator,
    ORScheduler,
    PIBTRouter,
    TrivialRouter,
    WHCARouter,
)
from covey.lab._policy import load_policy
from covey.lab._routers.base import Traffic
from covey.lab._study.running import run_study
from covey.lab._study.summary import summarize_results

__all__ = [
    "AllocationDecision",
    "AuctionAllocator",
    "CentralizedAllocator",
    "CoordinationDecision",
    "CoordinationMethod",
    "Decision",
    "EDFScheduler",
    "GuidedRouter",
    "KernelContext",
    "LabEnv",
    "ORScheduler",
    "OptimalAllocator",
    "PIBTRouter",
    "RouteDecision",
    "ScheduleDecision",
    "Traffic",
    "TrivialRouter",
    "WHCARouter",
    "compose_kernel",
    "get_domain_adapter_factory",
    "load_policy",
    "make_coordination_method",
    "run_benchmark",
    "run_study",
    "summarize_results",
]
