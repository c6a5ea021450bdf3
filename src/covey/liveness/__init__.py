"""Detecting that a peer is gone: failure detectors, a monitor, and scenarios that test them."""

from covey._detectors.detector import FailureDetector, Suspicion
from covey._detectors.fixed_timeout import FixedTimeout
from covey._detectors.monitor import Liveness, Monitor
from covey._detectors.phi_accrual import PhiAccrual
from covey.liveness._judging import ScenarioReport
from covey.liveness._running import run_scenario

__all__ = [
    "FailureDetector",
    "FixedTimeout",
    "Liveness",
    "Monitor",
    "PhiAccrual",
    "ScenarioReport",
    "Suspicion",
    "run_scenario",
]
