"""Traces: a run's graph of events, and its conversion from and to other formats."""
