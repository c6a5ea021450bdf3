"""A Jupyter notebook that plans, runs and repairs itself. It needs the "notebook" extra."""

from covey.notebook._analyse import analyse

__all__ = ["analyse"]
