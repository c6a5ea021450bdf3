"""Run a group thousands of times on virtual time, under faults, with no key and no cost."""

from covey.sim._faults import FAULTS, Fault
from covey.sim._report import Coverage, Finding, Report
from covey.sim._simulate import replay, simulate

__all__ = ["FAULTS", "Coverage", "Fault", "Finding", "Report", "replay", "simulate"]
