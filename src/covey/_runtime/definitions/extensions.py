"""What the packages above the runtime supply to it. `covey/__init__.py` fills these in.

The runtime cannot import them itself: they are built on it.
"""

from collections.abc import Callable
from typing import Any

from covey._runtime.definitions.messages import LanguageModel


class Extensions:
    # Turns "provider:name" into a model, and refuses what is no model.
    as_model: Callable[[object], LanguageModel]
    # Gives the `RunService` for a `TemporalAddress`.
    temporal_service: Callable[[Any], Any]
    # Gives the timer of a pattern that acts by itself, or `None` for any other pattern.
    timer_of: Callable[[object], Any]


extensions = Extensions()
