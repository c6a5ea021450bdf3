"""Studies: run every combination of method, scale, injection and seed, and rank the methods."""
