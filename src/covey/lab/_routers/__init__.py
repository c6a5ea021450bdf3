"""Routers move agents over a grid towards their goals. They know nothing of the work."""
