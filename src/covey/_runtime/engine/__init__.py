"""Drives one run. docs/architecture.md follows a turn and a side effect through these modules."""
