"""Run a group thousands of times on virtual time, under faults, with no key and no cost."""

from covey.sim._faults import FAULTS, Fault
from covey.sim._report import Finding, Report
from covey.sim._search import replay, simulate

__all__ = ["FAULTS", "Fault", "Finding", "Report", "replay", "simulate"]
