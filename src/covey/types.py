"""The types that stand in covey's public signatures."""

__all__: list[str] = []
