"""Runs a group: turns, calls, limits and the journal that lets a run survive a crash."""
