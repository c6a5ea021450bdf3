"""Rules on a trace."""
