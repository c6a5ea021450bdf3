"""Watching in the background, and waking an agent when a trigger fires."""
