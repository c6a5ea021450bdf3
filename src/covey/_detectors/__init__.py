"""Failure detectors, and the monitor that drives one."""
