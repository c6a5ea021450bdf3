"""Runs as Temporal workflows, with models and tools as activities."""
